"""The choice between the two row containers, and the range of values that both accept."""

import numpy as np
import scipy.sparse as sp

from knnkit.kernels.metrics import Metric
from knnkit.search.dense_rows import STORAGE_DTYPES, DenseRows
from knnkit.search.sparse_rows import SparseRows
from knnkit.utils.arrays import Array, Floats, Ints, Matrix

type Rows = DenseRows | SparseRows

MAX_L1_NORM = 1e150
MIN_L1_NORM = 1e-135
_MAX_COSINE_L1_NORM = 1e50
_MIN_SPARSE_COLUMNS = 48
_MAX_DENSIFY_BYTES = 150e6  # What converting sparse input to dense may cost, beyond the input's own size.


def choose_container(X: Matrix, metric: Metric) -> type[Rows]:
    """Return the container in which the training rows `X` are searched fastest. It depends on the values."""
    row_count, column_count = X.shape
    is_sparse = sp.issparse(X)
    if column_count >= _MIN_SPARSE_COLUMNS:
        if is_sparse:
            density = X.nnz / (row_count * column_count)
        else:
            sample = X[:: 1 + row_count // 256]
            density = np.count_nonzero(sample != 0) / sample.size
        # Only `InvertedIndexFilter` vectorizes frequent columns, so it stays faster up to a higher density.
        max_density = 0.15 if metric.geometry in ("l2", "sphere") else 0.02
        if density < max_density:
            return SparseRows
    if is_sparse:
        dense_bytes = row_count * column_count * (_estimate_item_size(X.data) + 2)  # With the int16 copy.
        if dense_bytes > 24 * X.nnz + _MAX_DENSIFY_BYTES:
            return SparseRows
    return DenseRows


def _estimate_item_size(values: Array) -> int:
    sample = values[:: 1 + len(values) // 1024]
    with np.errstate(all="ignore"):
        return next(dtype.itemsize for dtype in STORAGE_DTYPES if (sample.astype(dtype) == sample).all())


def ensure_safe_range[AnyRows: Rows](
    rows: AnyRows, l1_norms: Floats, metric: Metric, query_indices: Ints | None = None
) -> AnyRows:
    """Return `rows`, rescaled if cosine distance needs it, or raise ValueError if they are out of range.

    `query_indices` numbers the rows for the error message. None means that they are training rows.
    """
    if metric.geometry in ("equality", "pattern"):
        return rows
    largest_row = l1_norms.argmax()
    largest_norm = l1_norms[largest_row]
    if metric.geometry == "sphere":
        if largest_norm <= _MAX_COSINE_L1_NORM and l1_norms[l1_norms.argmin()] >= 1 / _MAX_COSINE_L1_NORM:
            return rows
        is_tiny = (l1_norms > 0) & (l1_norms < 1 / _MAX_COSINE_L1_NORM)
        is_extreme = is_tiny | (l1_norms > _MAX_COSINE_L1_NORM)
        if not is_extreme.any():
            return rows
        # Scaling by a power of two is exact, so it changes no cosine.
        exponents = np.where(is_extreme, -np.frexp(np.minimum(l1_norms, 1e308))[1], 0)
        return rows.scale_by_power_of_two(exponents)  # type: ignore[return-value]
    if query_indices is None:
        if largest_norm == 0 or MIN_L1_NORM <= largest_norm <= MAX_L1_NORM:
            return rows
        location = f"training row {largest_row}"
    elif largest_norm <= MAX_L1_NORM:
        return rows
    else:
        location = f"query row {query_indices[largest_row]}"
    raise ValueError(
        f"With metric={metric.name!r}, the largest sum of absolute values in a row must be in the range "
        f"{MIN_L1_NORM:g} to {MAX_L1_NORM:g}, got {largest_norm:.3g} in {location}. "
        "Scale the data first, with FeatureScaler."
    )
