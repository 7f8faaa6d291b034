"""Selects rows of any container, and columns of sparse matrices of any width."""

import numpy as np
from scipy import sparse
lazy import narwhals.stable.v2 as nw
lazy import pandas as pd

from knnkit.utils.arrays import Array, Ints, Matrix

# An array with one entry per column is cheaper than a sort of the indices, up to about this width.
_MAX_UNCOMPACTED_COLUMNS = 2**16


def count_rows(data: Matrix) -> int:
    """Return the number of rows of a matrix or frame, or the length of a sequence."""
    return data.shape[0] if hasattr(data, "shape") else len(data)


def take_rows(data: Matrix, row_indices: Ints) -> Matrix:
    """Return a copy of some rows or labels, in the container type of `data`. A tuple gives a list."""
    if isinstance(data, np.ndarray):
        return data[row_indices]
    if sparse.issparse(data):
        return data.tocsr()[row_indices].asformat(data.format)
    if isinstance(data, list | tuple):  # An array would convert the numbers of a mixed row to strings.
        return [data[row_index] for row_index in row_indices]
    if isinstance(data, pd.DataFrame | pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return data.take(row_indices)
    frame = nw.from_native(data, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(frame, nw.DataFrame | nw.Series):
        return frame[row_indices].to_native()
    return np.asarray(data)[row_indices]


def compact_columns(rows: sparse.csr_array) -> tuple[Ints, sparse.csr_array]:
    """Return sorted column indices that include every non-zero column, and `rows` with only those columns.

    The number of columns is then O(nnz), even for hashed features. If it already is, all columns are
    kept and `rows` itself is returned. Otherwise the result shares `data` and `indptr` with `rows`.
    """
    if rows.shape[1] <= max(2 * rows.nnz, _MAX_UNCOMPACTED_COLUMNS):
        return np.arange(rows.shape[1]), rows
    columns, indices = _factorize_indices(rows.indices, rows.shape[1])
    arrays = rows.data, indices.astype(rows.indptr.dtype, copy=False), rows.indptr
    return columns.astype(np.int64), sparse.csr_array(arrays, shape=(rows.shape[0], len(columns)))


def locate_columns(columns: Ints, indices: Array) -> Ints:
    """Return the position of each of `indices` in the sorted `columns`, or `len(columns)` if it is absent."""
    positions = columns.searchsorted(indices)
    positions[np.append(columns, -1)[positions] != indices] = len(columns)
    return positions


def take_columns(rows: Matrix, columns: Ints) -> Matrix:
    """Return `rows[:, columns]` for sorted `columns`. Unlike SciPy, it allocates nothing per input column."""
    if not sparse.issparse(rows):
        return rows[:, columns]
    positions = locate_columns(columns, rows.indices)
    entries = np.flatnonzero(positions < len(columns))
    index_dtype = sparse.get_index_dtype(maxval=max(len(entries), len(columns)))
    indices = positions[entries].astype(index_dtype)
    indptr = entries.searchsorted(rows.indptr).astype(index_dtype)
    return sparse.csr_array((rows.data[entries], indices, indptr), shape=(rows.shape[0], len(columns)))


def _factorize_indices(indices: Array, column_count: int) -> tuple[Array, Array]:
    """Return the sorted distinct `indices`, and the position of each index among them."""
    if not 0 < len(indices) < 2**32 or column_count > 2**31:
        return np.unique(indices, return_inverse=True)
    # NumPy sorts (index, entry) pairs packed in integers much faster than it computes an argsort.
    keys = indices.astype(np.int64) << 32
    keys |= np.arange(len(indices))
    keys.sort()
    sorted_indices = keys >> 32
    is_first = np.append(True, sorted_indices[1:] != sorted_indices[:-1])
    positions = np.empty_like(indices)
    positions[keys & 0xFFFFFFFF] = is_first.cumsum() - 1
    return sorted_indices[is_first], positions
