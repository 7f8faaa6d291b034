"""Validates numeric rows. Common inputs take a fast path, and scikit-learn handles the rest."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype
from scipy import sparse
from sklearn.utils import check_array

from knnkit.kernels.jit import kernel
from knnkit.utils.arrays import Array, Floats, Ints, Matrix, make_read_only
from knnkit.utils.formatting import format_list
from knnkit.utils.parallel import map_chunks
from knnkit.validation.frames import convert_to_pandas, is_sparse_frame

# The results of pandas' `infer_dtype` for values that convert to floats.
NUMBER_KINDS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_KERNEL_DTYPES = frozenset(map(np.dtype, "bBhHiIlLqQfd"))
_CHUNK_VALUES = 2**19
_MAX_RANK_SORT_LENGTH = 1000


def check_rows(
    X: Matrix, name: str = "X", *, allow_missing: bool = False, check_finite: bool = True
) -> Matrix:
    """Return finite rows, as a 2-D array or as float64 CSR with sorted indices and no stored zeros.

    Integer, float32 and float64 arrays keep their dtype and layout, and float16 becomes float32. The result
    may share memory with `X`, which is never modified. `allow_missing` accepts NaN. `check_finite=False`
    leaves the check of dense values to the caller.

    >>> check_rows([[1, 2], [3, 4]]).shape
    (2, 2)
    """
    if not (type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in _KERNEL_DTYPES):
        X = convert_to_pandas(X)
        if isinstance(X, pd.DataFrame):
            return check_rows(
                _convert_frame(X, name), name, allow_missing=allow_missing, check_finite=check_finite
            )
        if sparse.issparse(X):
            return _convert_to_canonical_csr(X, name, allow_missing)
        X = _convert_to_array(X, name)
    if check_finite and X.dtype.kind == "f" and not _is_finite(X, allow_missing):
        row, column = np.argwhere(~_get_finite_mask(X, allow_missing))[0]
        raise _make_non_finite_error(name, X[row, column], row, column)
    return X


def has_non_numbers(column: Array | pd.Series) -> bool:
    """Return whether a column holds strings, dates or other values of a kind that is not numeric."""
    kind = infer_dtype(column, skipna=True)
    if kind in ("mixed", "mixed-integer"):
        return any(isinstance(value, str | bytes | list | np.ndarray) for value in column)
    return kind not in NUMBER_KINDS


def _convert_frame(frame: pd.DataFrame, name: str) -> Matrix:
    if is_sparse_frame(frame):
        return frame.sparse.to_coo()
    values = frame.to_numpy()
    if values.dtype.kind in "biufc":
        return values
    _check_numeric([label for label, column in frame.items() if has_non_numbers(np.asarray(column))], name)
    return np.where(pd.isna(values), np.nan, values)


def _convert_to_array(X: Matrix, name: str) -> Array:
    if np.ma.is_masked(X):
        X = X.astype(float).filled(np.nan)
    if isinstance(X, list | tuple) and X:
        X = _convert_nested_lists(X, name)
    values = np.asarray(X) if isinstance(X, np.ndarray) else X
    if not (isinstance(values, np.ndarray) and values.ndim == 2 and values.size and values.dtype.kind != "c"):
        values = check_array(values, dtype=None, ensure_all_finite=False, input_name=name)
    if values.dtype.kind not in "biuf":
        _check_numeric(
            [column for column in range(values.shape[1]) if has_non_numbers(values[:, column])], name
        )
        values = np.where(pd.isna(values), np.nan, values)
    if values.dtype == bool:
        return values.view(np.uint8)
    if values.dtype in _KERNEL_DTYPES:
        return values
    return values.astype(np.float32 if values.dtype == np.float16 else np.float64)


def _convert_nested_lists(rows: Sequence[object], name: str) -> Array:
    try:
        values = np.asarray(rows)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length. Give each row every column.") from error
    # One string would convert every number to a string.
    return np.array(rows, object) if values.dtype.kind in "US" else values


def _check_numeric(non_numeric_columns: Sequence[Hashable], name: str) -> None:
    if non_numeric_columns:
        raise ValueError(
            f"{name} has columns that do not hold numbers: {format_list(map(repr, non_numeric_columns))}. "
            "Use knnkit.Recipe, which encodes categories, text, dates and vectors, or drop them."
        )


def _get_finite_mask(values: Array, allow_missing: bool) -> Array:
    return ~np.isinf(values) if allow_missing else np.isfinite(values)


def _is_finite(rows: Array, allow_missing: bool) -> bool:
    if rows.size <= _CHUNK_VALUES:
        return np.count_nonzero(_get_finite_mask(rows, allow_missing)) == rows.size  # Faster than `all`.
    if rows.flags.f_contiguous:  # Chunks of contiguous memory are read faster.
        rows = rows.T

    def check_chunk(start: int, stop: int) -> bool:
        return bool(_get_finite_mask(rows[start:stop], allow_missing).all())

    return all(map_chunks(check_chunk, len(rows), _CHUNK_VALUES // rows.shape[1], title="Validating"))


def _make_non_finite_error(name: str, value: float, row: int, column: int) -> ValueError:
    location = f"first in row {row}, column {column} (counting from 0)"
    if np.isnan(value):
        return ValueError(f"{name} contains NaN, {location}. Impute missing values, or use knnkit.Recipe.")
    return ValueError(
        f"{name} contains infinity, {location}. Replace it with a finite number, or drop the row."
    )


def _convert_to_canonical_csr(X: Matrix, name: str, allow_missing: bool) -> Matrix:
    if X.ndim != 2 or 0 in X.shape or X.dtype.kind == "c":
        check_array(X, accept_sparse=True, input_name=name)  # Raises with scikit-learn's message.
    if X.format == "csr" and _has_valid_indptr(X):
        if X.dtype != np.float64:
            X = type(X)((X.data.astype(np.float64), X.indices, X.indptr), shape=X.shape)
        if _is_canonical_csr(X):
            return X
        # scikit-learn's vectorizers return unsorted indices.
        rows = None if X.has_sorted_indices else _sort_short_rows(X)
        if rows is not None and _is_canonical_csr(rows):
            return rows
    rows = X.tocsr(copy=True)
    try:
        rows.check_format()
    except ValueError as error:
        raise ValueError(f"{name} is a corrupt sparse matrix: {error}.") from error
    rows.sum_duplicates()
    rows.data = rows.data.astype(np.float64, copy=False)
    rows.eliminate_zeros()
    finite_mask = _get_finite_mask(rows.data, allow_missing)
    if not finite_mask.all():
        entry = finite_mask.argmin()
        row = rows.indptr.searchsorted(entry, "right") - 1
        raise _make_non_finite_error(name, rows.data[entry], row, rows.indices[entry])
    return rows


def _has_valid_indptr(X: Matrix) -> bool:
    indptr = X.indptr
    has_valid_length = len(indptr) == X.shape[0] + 1 and len(X.data) == len(X.indices) == indptr[-1]
    return has_valid_length and indptr[0] == 0 and not np.count_nonzero(indptr[1:] < indptr[:-1])


def _is_canonical_csr(X: Matrix) -> bool:
    """SciPy's own flag goes stale when a caller modifies the arrays, and does not cover the values."""
    return all(_map_row_chunks(_has_canonical_rows, X, _CHUNK_VALUES, X.shape[1]))


def _sort_short_rows(X: Matrix) -> Matrix | None:
    """Return a copy with sorted indices, or None if rows are long. A duplicate index leaves a stored zero."""
    # A rank sort is quadratic in the row length, but it vectorizes and releases the GIL.
    if np.square(np.diff(X.indptr), dtype=np.float64).sum() > _MAX_RANK_SORT_LENGTH * len(X.data):
        return None
    indices = np.zeros(len(X.indices), X.indices.dtype)
    data = np.zeros(len(X.data))
    _map_row_chunks(_sort_rows_by_rank, X, _CHUNK_VALUES // 4, indices, data)
    return type(X)((data, indices, X.indptr), shape=X.shape)


def _map_row_chunks[Result](
    function: Callable[..., Result], X: Matrix, chunk_values: int, *arguments: object
) -> list[Result]:
    """Return `function(indptr, indices, data, *arguments)` for chunks of rows of about `chunk_values`."""
    indptr = make_read_only(X.indptr, np.int64)
    indices = make_read_only(X.indices)
    data = make_read_only(X.data)

    def call_on_chunk(start: int, stop: int) -> Result:
        return function(indptr[start : stop + 1], indices, data, *arguments)

    chunk_rows = chunk_values * X.shape[0] // (len(data) + 1)
    return map_chunks(call_on_chunk, X.shape[0], chunk_rows, title="Validating")


@kernel
def _sort_rows_by_rank(
    indptr: Ints, indices: Array, data: Floats, out_indices: Array, out_data: Floats
) -> None:
    for row in range(len(indptr) - 1):
        start = indptr[row]
        columns = indices[start : indptr[row + 1]]
        for entry in range(len(columns)):
            rank = np.int32(0)
            for other_entry in range(len(columns)):
                rank = np.int32(rank + (columns[other_entry] < columns[entry]))
            out_indices[np.uint64(start + rank)] = columns[entry]
            out_data[np.uint64(start + rank)] = data[np.uint64(start + entry)]


@kernel
def _has_canonical_rows(indptr: Ints, indices: Array, data: Floats, column_count: int) -> bool:
    """Return whether each row has increasing indices in range, and finite non-zero values."""
    # Counting over all entries at once vectorizes, even if rows are short.
    expected_descent_count = 0
    for row in range(len(indptr) - 1):
        start = indptr[row]
        if indptr[0] < start < indptr[row + 1]:
            expected_descent_count += indices[start] <= indices[start - 1]
    columns = indices[indptr[0] : indptr[-1]]
    next_columns = columns[1:]
    descent_count = 0
    for entry in range(len(next_columns)):
        descent_count += next_columns[entry] <= columns[entry]
    values = data[indptr[0] : indptr[-1]]
    is_valid = descent_count == expected_descent_count
    for entry in range(len(values)):
        is_valid &= (columns[entry] >= 0) & (columns[entry] < column_count)
        is_valid &= (values[entry] != 0) & (abs(values[entry]) < math.inf)
    return is_valid
