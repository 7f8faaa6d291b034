"""What the search maximizes. To add an objective, write its function and add it to `OBJECTIVES`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knnkit.utils.arrays import Floats, Ints


class LeaveOneOutSums(NamedTuple):
    """Leave-one-out results summed over each class's rows, with shape (n_subsets, n_classes)."""

    hits: Floats
    margins: Floats
    squared_margins: Floats
    class_sizes: Ints  # Shape (n_classes,).


class Objective(NamedTuple):
    """`compute_scores(sums)` returns each subset's score and its standard error.

    Unless it needs margins, a score must not decrease as hits increase: the search relies on that bound.
    """

    compute_scores: Callable[[LeaveOneOutSums], tuple[Floats, Floats]]
    needs_margins: bool = False  # Margins take longer to compute, so they are NaN unless requested.


def compute_accuracy(sums: LeaveOneOutSums) -> tuple[Floats, Floats]:
    row_count = sums.class_sizes.sum()
    accuracies = sums.hits.sum(axis=1) / row_count
    return accuracies, np.sqrt(accuracies * (1 - accuracies) / row_count)


def compute_balanced_accuracy(sums: LeaveOneOutSums) -> tuple[Floats, Floats]:
    recalls = sums.hits / sums.class_sizes
    variances = recalls * (1 - recalls) / sums.class_sizes
    return recalls.mean(axis=1), np.sqrt(variances.sum(axis=1)) / len(sums.class_sizes)


def compute_mean_margin(sums: LeaveOneOutSums) -> tuple[Floats, Floats]:
    row_count = sums.class_sizes.sum()
    means = sums.margins.sum(axis=1) / row_count
    variances = sums.squared_margins.sum(axis=1) / row_count - means**2
    return means, np.sqrt(variances.clip(0) / row_count)


OBJECTIVES = {
    "accuracy": Objective(compute_accuracy),
    "balanced_accuracy": Objective(compute_balanced_accuracy),
    "margin": Objective(compute_mean_margin, needs_margins=True),
}
