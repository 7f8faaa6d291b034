"""Choosing a recipe for a data set.

`estimator` is `AutoKNN`. Its `search` goes stage by stage, and scores `candidates` on the same folds.
`evidence` estimates the effect of each technique, and `report` formats it.
"""

from knnkit.auto.estimator import AutoKNN
from knnkit.auto.report import evidence_table

__all__ = ["AutoKNN", "evidence_table"]
