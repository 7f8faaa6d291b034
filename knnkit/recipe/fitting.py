"""Fits one step of a `Recipe`, and applies it to queries."""

import time
from dataclasses import dataclass

from numpy.typing import ArrayLike
from sklearn import config_context
from sklearn.base import BaseEstimator

from knnkit.utils.arrays import Matrix


@dataclass(eq=False)
class FittedStep:
    """An estimator, its fit time, and the training rows and labels that it outputs.

    A chain starts with the caller's rows and labels, and `step=None`.
    """

    rows: Matrix
    labels: ArrayLike
    step: BaseEstimator = None
    seconds: float = 0.0


def fit_step(previous: FittedStep, step: BaseEstimator) -> FittedStep:
    """Fit a transformer, a resampler or a classifier to the output of `previous`."""
    rows = previous.rows
    labels = previous.labels
    start_time = time.perf_counter()
    if hasattr(step, "fit_resample"):
        rows, labels = step.fit_resample(rows, labels)
    elif is_transformer(step):
        with config_context(transform_output="default"):  # Arrays, whatever output the user has configured.
            rows = step.fit_transform(rows, labels)
    else:
        step.fit(rows, labels)
    return FittedStep(rows, labels, step, time.perf_counter() - start_time)


def apply_transformer(step: BaseEstimator, queries: Matrix) -> Matrix:
    """Return `queries` transformed by a fitted step, as an array or a sparse array."""
    with config_context(transform_output="default"):
        return step.transform(queries)


def is_transformer(step: BaseEstimator) -> bool:
    """Return whether queries pass through this step. A resampler changes only the training rows."""
    return hasattr(step, "transform")
