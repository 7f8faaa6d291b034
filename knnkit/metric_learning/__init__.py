"""Learned metrics, by mini-batch neighborhood components analysis.

`estimator` is `MetricLearner`. It draws a canonical `training_sample` of the rows, learns one weight per
column in `diagonal`, and for `kind="full"` starts from those weights to learn a map of the `binning` in
`linear`. Both stages minimize the `loss` with `adam`.
"""

from knnkit.metric_learning.estimator import MetricLearner

__all__ = ["MetricLearner"]
