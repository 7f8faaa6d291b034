"""Stores dense training rows in the float width of the input, although scaling has made them float64."""

import numpy as np

from knnkit.preprocessing import FeatureScaler
from knnkit.utils.arrays import Array, Floats, Matrix
from knnkit.utils.memory import check_memory


def compact_rows(rows: Matrix, scaler: FeatureScaler) -> Matrix | dict[str, Array]:
    """Return `rows` in the narrowest float type that restores them exactly.

    If only their values before column scaling fit such a type, return the arguments of `expand_rows`.
    """
    if not isinstance(rows, np.ndarray) or rows.dtype.kind != "f":
        return rows
    with np.errstate(all="ignore"):
        for dtype in np.float16, np.float32:
            # One row is enough to reject most data without a copy.
            if all(np.array_equal(part.astype(dtype, copy=False), part) for part in (rows[:1], rows)):
                return rows.astype(dtype, copy=False)
            if _unscale_rows(rows[:1], scaler, dtype) and (stored := _unscale_rows(rows, scaler, dtype)):
                return stored
    return rows


def expand_rows(values: Array, offsets: Floats, divisors: Floats) -> Floats:
    """Return the scaled rows, with the shape of `values`: (n_samples, n_features)."""
    check_memory(2 * 8 * values.size, "Scaling the model's rows")  # These rows, and the index's copy.
    rows = values - offsets
    rows /= divisors
    return rows


def _unscale_rows(rows: Floats, scaler: FeatureScaler, dtype: type[np.floating]) -> dict[str, Array] | None:
    if len(scaler.scale_) != rows.shape[1]:
        return None
    values = rows * np.nan_to_num(scaler.scale_, posinf=0)  # A constant column has an infinite divisor.
    values += scaler.offset_
    stored = {"values": values.astype(dtype), "offsets": scaler.offset_, "divisors": scaler.scale_}
    np.subtract(stored["values"], scaler.offset_, out=values)
    values /= scaler.scale_
    return stored if np.array_equal(values, rows) else None
