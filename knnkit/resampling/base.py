"""What the resamplers share: input validation, output containers, and keys that identify rows."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from knnkit.base import Estimator
from knnkit.kernels.metrics import get_metric
from knnkit.search.duplicates import DuplicateGroups
from knnkit.search.neighbor_counts import RowKeys
from knnkit.utils.arrays import Array, Ints, Matrix
from knnkit.utils.indexing import take_rows
from knnkit.utils.parallel import get_thread_count
from knnkit.validation import check_count, check_input, convert_labels, encode_labels


class Resampler(Estimator):
    """A step whose `fit_resample` changes the training rows, as in imbalanced-learn. Queries bypass it."""

    _requires_labels = True

    n_neighbors: int
    metric: str
    n_jobs: int | None

    def _validate_input(self, X: Matrix, y: ArrayLike) -> tuple[Matrix, Array, Ints]:
        """Return the validated rows, the sorted classes, and each row's class code."""
        check_count("n_neighbors", self.n_neighbors)
        get_metric(self.metric)
        get_thread_count(self.n_jobs)
        rows = check_input(self, X, reset=True)
        return rows, *encode_labels(y, rows.shape[0])


def take_labels(y: ArrayLike, row_indices: Ints) -> Matrix:
    """Return some labels in the container type of `y`. A list or tuple gives an array."""
    return take_rows(convert_labels(y) if isinstance(y, list | tuple) else y, row_indices)


def make_row_keys(duplicates: DuplicateGroups, class_codes: Ints) -> RowKeys:
    """Return keys that are row indices. Duplicate rows of one class have the index of one of them."""
    row_indices = np.arange(len(class_codes))
    if not len(duplicates.representatives):
        return RowKeys(row_indices)
    group_codes, groups = pd.factorize(duplicates.representatives * (class_codes.max() + 1) + class_codes)
    group_rows = np.empty(len(groups), np.int64)
    group_rows[group_codes] = row_indices
    return RowKeys(group_rows[group_codes])
