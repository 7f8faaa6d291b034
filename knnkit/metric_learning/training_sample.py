"""The rows that a metric is learned from, in an order that only their values and the seed decide."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from knnkit.kernels.content_hashes import compute_content_hashes
from knnkit.metric_learning.loss import Ints32, NCABatch
from knnkit.utils.arrays import Floats, Ints, Matrix
from knnkit.utils.indexing import compact_columns

# More rows than this are rarely drawn twice, so they would cost memory and change little.
MAX_ROWS = 50_000
MAX_NONZEROS = 4_000_000
MIN_ROWS = 512  # Overrides `MAX_NONZEROS`.
_MIN_BATCH_ROWS = 256
_MIN_BATCHES_PER_EPOCH = 3
_CONSTANT_TOLERANCE = 16 * np.finfo(np.float64).eps  # Relative to a column's magnitude.


class TrainingSample(NamedTuple):
    """Shuffled rows, without constant columns."""

    rows: sparse.csr_array  # (row_count, column_count)
    labels: Ints32  # (row_count,)
    duplicate_groups: Ints32  # (row_count,). Equal for duplicate rows, and numbered from 0.
    columns: Ints  # (column_count,). The input column behind each column of `rows`.
    ranges: Floats  # (column_count,). Maximum minus minimum.

    def load_labels(self, row_indices: Ints, batch: NCABatch) -> None:
        """Write the labels and duplicate groups of the rows at `row_indices` to `batch`."""
        batch.labels[: len(row_indices)] = self.labels[row_indices]
        batch.duplicate_groups[: len(row_indices)] = self.duplicate_groups[row_indices]

    def take_columns(self, column_indices: Ints) -> TrainingSample:
        """Return the sample with only the columns of `rows` at the ascending `column_indices`."""
        return self._replace(
            rows=self.rows[:, column_indices],
            columns=self.columns[column_indices],
            ranges=self.ranges[column_indices],
        )


def choose_batch_rows(row_count: int, max_batch_rows: int) -> int:
    """Return a batch size. Small batches cost less, and regularize a metric learned from few rows."""
    return min(max(row_count // _MIN_BATCHES_PER_EPOCH, _MIN_BATCH_ROWS), max_batch_rows, row_count)


def draw_batches(rows: Ints, batch_rows: int, batch_count: int, random: np.random.Generator) -> Ints:
    """Return random batches of `rows`, of shape (batch_count, batch_rows), with no repeat within a batch."""
    return rows[np.array([random.choice(len(rows), batch_rows, replace=False) for _ in range(batch_count)])]


def draw_sample(rows: Matrix, labels: Ints, seed: int) -> TrainingSample:
    """Return the sample of dense or CSR `rows`, whose classes are the codes `labels`."""
    if sparse.issparse(rows):
        columns, rows = compact_columns(rows)
        nonzero_count = rows.nnz
    else:
        columns = np.arange(rows.shape[1])
        nonzero_count = np.count_nonzero(rows)
    hashes = compute_content_hashes(rows, seed)
    class_hashes = np.zeros(labels.max() + 1, np.uint64)
    np.add.at(class_hashes, labels, hashes.rows)
    max_rows = np.clip(MAX_NONZEROS * len(labels) // max(1, nonzero_count), MIN_ROWS, MAX_ROWS)
    row_order = np.lexsort((class_hashes[labels], hashes.exact_rows, hashes.rows))
    # Sorting leaves duplicates adjacent, and the first rows must be a fair sample.
    row_order = row_order[np.random.default_rng(seed).permutation(len(row_order))[:max_rows]]
    duplicate_groups = pd.factorize(hashes.exact_rows[row_order])[0].astype(np.int32)

    by_column = sparse.csc_array(rows[row_order], dtype=np.float64)
    maxima = by_column.max(axis=0).toarray()
    minima = by_column.min(axis=0).toarray()
    with np.errstate(over="ignore"):
        ranges = maxima - minima
    if not np.isfinite(ranges).all():
        raise ValueError("X must have column ranges under 1.8e308. Scale it with FeatureScaler('maxabs').")
    is_variable = ranges > np.maximum(_CONSTANT_TOLERANCE * np.maximum(maxima, -minima), 1e-300)
    column_order = np.argsort(hashes.columns, kind="stable")
    column_order = column_order[is_variable[column_order]]
    return TrainingSample(
        rows=by_column[:, column_order].tocsr(),
        labels=labels[row_order].astype(np.int32),
        duplicate_groups=duplicate_groups,
        columns=columns[column_order].astype(np.int64),
        ranges=ranges[column_order],
    )
