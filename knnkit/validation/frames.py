"""Converts the frames of any library to pandas, and columns of vectors to matrices."""

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from scipy import sparse

from knnkit.utils.arrays import Array, Matrix

# A narrower frame is cheaper to make dense than to convert to CSR.
_MIN_SPARSE_FRAME_COLUMNS = 101
_UNCONVERTED_TYPES = (np.ndarray, pd.DataFrame, pd.Series, list, tuple)


def convert_to_pandas(data: Matrix) -> Matrix:
    """Return a frame or series of any library that narwhals supports as pandas, and other input unchanged.

    A lazy frame is collected.
    """
    if isinstance(data, _UNCONVERTED_TYPES) or sparse.issparse(data):
        return data
    frame = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    return frame.to_pandas() if isinstance(frame, nw.DataFrame | nw.Series) else data


def is_sparse_frame(frame: pd.DataFrame) -> bool:
    """Return whether `frame` is wide and stores only its non-zeros."""
    return frame.shape[1] >= _MIN_SPARSE_FRAME_COLUMNS and all(
        isinstance(dtype, pd.SparseDtype) and dtype.fill_value == 0 for dtype in frame.dtypes
    )


def is_vector_column(column: pd.Series) -> bool:
    """Return whether the first value of `column` that is not missing is a list, tuple or array."""
    if column.dtype.kind != "O" or isinstance(column.dtype, pd.StringDtype | pd.CategoricalDtype):
        return False
    first_value = next((value for value in column.array if pd.isna(value) is not True), None)
    return isinstance(first_value, np.ndarray | list | tuple)


def stack_vectors(column: pd.Series, length: int | None = None) -> Array:
    """Return a column of numeric vectors as an array of shape (n_rows, length), in their own dtype.

    A missing vector gives a row of NaN. `length` defaults to the length of the first vector.
    """
    is_present = column.notna().to_numpy()
    present = column[is_present]
    vectors = [np.asarray(vector) for vector in present]
    if length is None:
        length = max(vectors[0].size, 1)
    for label, vector in zip(present.index, vectors, strict=True):
        if vector.shape != (length,) or vector.dtype.kind not in "biuf":
            raise ValueError(
                f"Column {column.name!r} must hold numeric vectors of length {length}, got shape "
                f"{vector.shape} and dtype {vector.dtype} in row {label}. Correct the row or drop the column."
            )
    stacked = np.array(vectors).reshape(len(vectors), length)
    if is_present.all():
        return stacked
    rows = np.full((len(column), length), np.nan, np.result_type(stacked.dtype, np.float16))
    rows[is_present] = stacked
    return rows
