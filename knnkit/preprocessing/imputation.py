"""Replaces missing values (NaN) with the training medians. Implicit sparse entries are zeros, not missing."""

import numpy as np
from scipy import sparse

from knnkit.kernels.column_statistics import count_nonzeros
from knnkit.preprocessing.statistics import CHUNK_VALUES, view_as_unsigned
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.utils.indexing import compact_columns, locate_columns
from knnkit.utils.parallel import map_chunks


def compute_nonzero_medians(rows: Matrix) -> tuple[Ints, Floats]:
    """Return the columns whose median is not 0, and those medians. An all-missing column has median 0."""
    columns, values = _select_half_nonzero_columns(rows)
    medians = np.zeros(len(columns))
    dtype = np.result_type(values.dtype, np.float32)  # NumPy partitions floats with SIMD.

    def compute_chunk(start: int, stop: int) -> None:
        medians[start:stop] = _compute_row_medians(np.array(values[:, start:stop].T, dtype, order="C"))

    map_chunks(compute_chunk, len(columns), max(8, CHUNK_VALUES // len(values)), title="Computing medians")
    return columns[medians != 0], medians[medians != 0]


def impute_missing(rows: Matrix, columns: Ints, medians: Floats) -> Matrix:
    """Return `rows` itself if no value is missing, and otherwise a copy with the medians filled in."""
    if rows.dtype.kind != "f":
        return rows
    values = rows.data if sparse.issparse(rows) else rows
    if not values.size or not np.isnan(values.min()):
        return rows
    missing_mask = np.isnan(values)
    medians = np.append(medians, 0)
    if not sparse.issparse(rows):
        return np.where(missing_mask, medians[locate_columns(columns, np.arange(rows.shape[1]))], rows)
    imputed = rows.copy()
    imputed.data[missing_mask] = medians[locate_columns(columns, rows.indices[missing_mask])]
    imputed.eliminate_zeros()
    return imputed


def _compute_row_medians(rows: Array) -> Floats:
    """Return the median of each row, ignoring NaN. `rows` is reordered in place."""
    if np.isnan(rows).any():
        counts = np.count_nonzero(~np.isnan(rows), axis=1)
        rows.sort(axis=1)  # NaN sorts last.
        rows[counts == 0] = 0
        row_indices = np.arange(len(rows))
        lower = rows[row_indices, (counts - 1) // 2]
        upper = rows[row_indices, counts // 2]
    else:
        length = rows.shape[1]
        rows.partition(length // 2, axis=1)
        lower = rows[:, : (length + 1) // 2].max(axis=1)
        upper = rows[:, length // 2]
    return lower.astype(np.float64) / 2 + upper.astype(np.float64) / 2


def _select_half_nonzero_columns(rows: Matrix) -> tuple[Ints, Array]:
    """Return the indices and dense values of columns, including every one whose median is not 0."""
    if sparse.issparse(rows):
        columns, rows = compact_columns(rows)
        counts = np.zeros(len(columns))
        count_nonzeros(view_as_unsigned(rows.indices), counts)
        positions = np.flatnonzero(2 * counts >= rows.shape[0])
        return columns[positions], rows[:, positions].toarray()
    if rows.itemsize > 1:
        return np.arange(rows.shape[1]), rows
    # Counting is nearly free for one-byte values, and excludes most pixels and indicator columns.
    columns = np.flatnonzero(rows.astype(bool).sum(axis=0, dtype=np.uint32) >= len(rows) / 2)
    return columns, rows.take(columns, axis=1)
