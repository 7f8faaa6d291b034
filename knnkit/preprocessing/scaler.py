"""`FeatureScaler`, and its configuration for the output of a `TableEncoder`."""

import math
from collections.abc import Hashable
from typing import ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from knnkit.base import Estimator
from knnkit.kernels.column_statistics import divide_sparse, normalize_rows
from knnkit.preprocessing.auto_scaling import MISMATCH_DISTANCE, compute_auto_deviations, resolve_auto
from knnkit.preprocessing.encoder import TableEncoder
from knnkit.preprocessing.statistics import (
    CHUNK_VALUES,
    ColumnStatistics,
    compute_column_statistics,
    view_as_unsigned,
)
from knnkit.utils.arrays import Array, Floats, Matrix, make_read_only
from knnkit.utils.indexing import locate_columns
from knnkit.utils.memory import check_memory
from knnkit.utils.parallel import map_chunks
from knnkit.validation import check_choice, check_input, check_width

SCALING_METHODS = ("std", "minmax", "maxabs", "l2", "tfidf", "none", "auto")
_COLUMN_METHODS = ("std", "minmax", "maxabs")
_ROW_METHODS = ("l2", "tfidf")

type ColumnRanges = tuple[tuple[int, int], ...]


class FeatureScaler(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """Scale dense or sparse rows. Sparse rows stay sparse, and their implicit entries count as zeros.

    Parameters
    ----------
    method : str, default="std"
        - "std": divide by the column's population standard deviation, without centering.
        - "minmax": (v - min) / (max - min). Sparse columns whose minimum is not 0 become dense.
        - "maxabs": divide by the column's largest absolute value.
        - "l2": divide each row by its Euclidean norm.
        - "tfidf": multiply by ln((1 + rows) / (1 + non-zeros of the column)) + 1, then apply "l2".
        - "none": keep the values.
        - "auto": "tfidf" or "l2" for text-like rows, "none" for unit-length rows and for columns that all
          share a unit, and otherwise "std". There, a two-valued column is divided by half of its range, and
          columns that share a unit by their pooled standard deviation.

        Under the first three and "auto", a column that is constant in training, up to rounding, becomes 0.
    category_ranges : tuple of (start, stop), default=()
        One-hot columns. Their scale does not depend on the frequency of a category.
    text_ranges : tuple of (start, stop), default=()
        TF-IDF columns. They share one scale, which gives them the total variance of the other columns.

    Attributes
    ----------
    method_ : str
        The method in use, with "auto" resolved.
    metric_ : {"euclidean", "cosine"} or None
        The metric that "auto" chose. None under the other methods.
    columns_ : ndarray of shape (n_columns,)
        The columns described: all, or only the non-zero ones if sparse rows have far more than they use.
    offset_, scale_ : ndarray of shape (n_columns,)
        The value subtracted from each of `columns_`, and its divisor. A constant column's is infinite.

    Examples
    --------
    >>> FeatureScaler("minmax").fit_transform([[1, 10], [3, 30], [2, 50]]).tolist()
    [[0.0, 0.0], [1.0, 0.5], [0.5, 1.0]]
    """

    _stored_fields: ClassVar[dict[str, str]] = {
        "method": "method_",
        "columns": "columns_",
        "offsets": "offset_",
        "divisors": "scale_",
        "default_divisor": "default_scale_",
        "rows_seen": "n_samples_seen_",
    }

    n_features_in_: int
    column_names_: list[Hashable] | None

    def __init__(
        self, method: str = "std", *, category_ranges: ColumnRanges = (), text_ranges: ColumnRanges = ()
    ) -> None:
        self.method = method
        self.category_ranges = category_ranges
        self.text_ranges = text_ranges

    def fit(self, X: Matrix, y: object = None) -> Self:
        """Compute the column statistics of `X`, of shape (n_samples, n_features), and return the scaler."""
        self._fit_rows(X)
        return self

    def fit_transform(self, X: Matrix, y: object = None) -> Matrix:
        """Fit to `X`, and return it scaled."""
        return self._scale_rows(self._fit_rows(X))

    def partial_fit(self, X: Matrix, y: object = None) -> Self:
        """Update the statistics with more rows. The result equals one fit on all rows so far."""
        if not hasattr(self, "method_"):
            return self.fit(X)
        return self.merge(FeatureScaler(**self.get_params()).fit(check_input(self, X, reset=False)))

    def merge(self, other: FeatureScaler) -> Self:
        """Update the statistics with those of `other`, which was fitted on other rows, and return `self`."""
        check_is_fitted(self, "method_")
        check_is_fitted(other, "method_")
        check_width(self, other.n_features_in_)
        if self.fitted_method_ != other.fitted_method_:
            raise ValueError(
                f"other must be fitted with method={self.fitted_method_!r}, got {other.fitted_method_!r}."
            )
        if self.column_names_ and other.column_names_ and self.column_names_ != other.column_names_:
            raise ValueError("other must be fitted on the same column names, in the same order.")
        self._set_statistics(self.statistics_.merge(other.statistics_))
        return self

    def transform(self, X: Matrix) -> Matrix:
        """Return the scaled rows as a float64 array or CSR. Under "none" they keep their dtype."""
        check_is_fitted(self, "method_")
        return self._scale_rows(check_input(self, X, reset=False))

    def _fit_rows(self, X: Matrix) -> Matrix:
        """Fit, and return the validated rows."""
        self.__dict__.pop("method_", None)  # A failed fit must not leave old statistics beside new columns.
        rows = check_input(self, X, reset=True)
        method = self.fitted_method_ = check_choice("method", self.method, SCALING_METHODS)
        needs_variances = self.text_ranges and method in _COLUMN_METHODS
        self._set_statistics(compute_column_statistics(rows, "std" if needs_variances else method))
        return rows

    def _set_statistics(self, statistics: ColumnStatistics) -> None:
        is_category = _make_column_mask("category_ranges", self.category_ranges, statistics)
        is_text = _make_column_mask("text_ranges", self.text_ranges, statistics)
        method = self.fitted_method_
        drops_constants = method in (*_COLUMN_METHODS, "auto")
        shares_unit = None
        self.metric_ = None
        if method == "auto":
            method, self.metric_, shares_unit = resolve_auto(statistics, is_category, is_text)
        if shares_unit is None:
            divisors = _compute_divisors(method, statistics)
        else:
            divisors = compute_auto_deviations(statistics, shares_unit)
        # Two categories differ in two one-hot columns.
        divisors[is_category] = math.sqrt(2) / MISMATCH_DISTANCE if method == "std" else 1
        divisors[is_text] = 1
        self.offset_ = np.zeros(len(divisors))
        self.default_scale_ = float(_invert_idf(0, statistics.row_count)) if method == "tfidf" else 1.0
        if drops_constants:
            # The deviation of subnormal values can underflow to 0.
            divisors[statistics.is_constant | (divisors == 0)] = np.inf
            self.default_scale_ = np.inf
        if method in _COLUMN_METHODS and is_text.any():
            divisors[is_text] *= _compute_text_divisor(statistics.deviations / divisors, is_text)
        if method == "minmax":
            np.copyto(self.offset_, statistics.minima, where=~statistics.is_constant & ~is_text)
        self.scale_ = divisors
        self.statistics_ = statistics
        self.columns_ = statistics.columns
        self.n_samples_seen_ = statistics.row_count
        self.method_ = method

    def _scale_rows(self, rows: Matrix) -> Matrix:
        if self.method_ == "none" and self.default_scale_ == 1:
            return rows
        return self._scale_sparse(rows) if sparse.issparse(rows) else self._scale_dense(rows)

    def _scale_dense(self, rows: Array) -> Array:
        column_count = rows.shape[1]
        offsets = self._expand_to_all_columns(self.offset_, 0.0)
        divisors = self._expand_to_all_columns(self.scale_, self.default_scale_)
        if self.method_ == "none":
            is_kept = np.isfinite(divisors)
            return rows * is_kept if rows.compress(~is_kept, axis=1).any() else rows
        scaled = np.empty(rows.shape)

        def scale_chunk(start: int, stop: int) -> None:
            source = rows[start:stop]
            target = scaled[start:stop]
            if self.method_ == "minmax":
                source = np.subtract(source, offsets, out=target)
            if self._has_divisors():
                source = np.divide(source, divisors, out=target)
            if self.method_ in _ROW_METHODS:
                indptr = np.arange(0, target.size + 1, column_count)
                normalize_rows(indptr, make_read_only(source, np.float64).ravel(), target.ravel())

        map_chunks(scale_chunk, len(rows), CHUNK_VALUES // column_count, title="Scaling")
        return scaled

    def _scale_sparse(self, rows: sparse.csr_array) -> sparse.csr_array:
        if self.method_ == "minmax" and self.offset_.any():
            rows = rows - self._tile_offsets(rows)
        indptr = rows.indptr.astype(np.int64)
        positions = rows.indices
        divisors = self.scale_
        if self._has_divisors() and len(divisors) < rows.shape[1]:
            positions = locate_columns(self.columns_, rows.indices)
            divisors = np.append(divisors, self.default_scale_)
        data = np.empty(rows.nnz)
        indices = np.empty_like(rows.indices)

        def scale_chunk(start: int, stop: int) -> bool:
            entries = slice(indptr[start], indptr[stop])
            indices[entries] = rows.indices[entries]
            source = make_read_only(rows.data)
            has_zero = False
            if self._has_divisors():
                chunk_positions = view_as_unsigned(positions[entries])
                has_zero = divide_sparse(
                    chunk_positions, source[entries], make_read_only(divisors), data[entries]
                )
                source = make_read_only(data)
            if self.method_ in _ROW_METHODS:
                normalize_rows(indptr[start : stop + 1], source, data)
            return has_zero

        chunk_rows = CHUNK_VALUES * rows.shape[0] // (rows.nnz + 1)
        has_zero = any(map_chunks(scale_chunk, rows.shape[0], chunk_rows, title="Scaling"))
        scaled = type(rows)((data, indices, rows.indptr.copy()), shape=rows.shape)
        if has_zero:
            scaled.eliminate_zeros()
        return scaled

    def _has_divisors(self) -> bool:
        return self.method_ != "l2" or self.default_scale_ != 1

    def _expand_to_all_columns(self, values: Floats, default: float) -> Floats:
        if len(values) == self.n_features_in_:
            return values
        expanded = np.full(self.n_features_in_, default)
        expanded[self.columns_] = values
        return expanded

    def _tile_offsets(self, rows: sparse.csr_array) -> sparse.csr_array:
        """Return a matrix of the type and shape of `rows`, in which each row is `offset_`."""
        row_count = rows.shape[0]
        positions = np.flatnonzero(self.offset_)
        check_memory(40 * row_count * len(positions), f"minmax on {len(positions):,} sparse columns")
        data = np.tile(self.offset_[positions], row_count)
        indices = np.tile(self.columns_[positions], row_count)
        return type(rows)((data, indices, np.arange(row_count + 1) * len(positions)), shape=rows.shape)


def make_scaler(method: str, encoder: TableEncoder) -> FeatureScaler:
    """Return an unfitted scaler for the output of a fitted `encoder`."""
    return FeatureScaler(
        method,
        category_ranges=encoder.get_output_ranges(encoder.category_positions_),
        text_ranges=encoder.get_output_ranges(list(encoder.vectorizers_)),
    )


def choose_metric(rows: Matrix, encoder: TableEncoder, scaler: FeatureScaler | None = None) -> str:
    """Return the `auto` metric for `rows`, the unscaled output of `encoder`.

    A `scaler` that was fitted on `rows` with method="auto" saves a pass over them.
    """
    return getattr(scaler, "metric_", None) or str(make_scaler("auto", encoder).fit(rows).metric_)


def _make_column_mask(name: str, ranges: ColumnRanges, statistics: ColumnStatistics) -> Array:
    if not len(ranges):
        return np.zeros(len(statistics.columns), bool)
    bounds = np.ravel(ranges)
    if np.shape(ranges)[1:] != (2,) or bounds.dtype.kind not in "iu" or (bounds[1:] < bounds[:-1]).any():
        raise ValueError(f"{name} must be increasing (start, stop) pairs of integers, got {name}={ranges!r}.")
    return bounds.searchsorted(statistics.columns, "right") % 2 == 1


def _compute_divisors(method: str, statistics: ColumnStatistics) -> Floats:
    match method:
        case "std":
            return statistics.deviations.copy()
        case "maxabs":
            return statistics.magnitudes.copy()
        case "minmax":
            if np.isinf(statistics.ranges).any():
                raise ValueError("method='minmax' needs column ranges under 1.8e308. Use method='maxabs'.")
            return statistics.ranges.copy()
        case "tfidf":
            return _invert_idf(statistics.nonzero_counts, statistics.row_count)
    return np.ones(len(statistics.columns))


def _invert_idf(nonzero_counts: Floats | int, row_count: int) -> Floats:
    return 1 / (np.log((1 + row_count) / (1 + nonzero_counts)) + 1)


def _compute_text_divisor(deviations: Floats, is_text: Array) -> float:
    """Return the divisor that gives the text columns the same total variance as the other columns."""
    text_variance = math.fsum(deviations[is_text] ** 2)
    other_variance = math.fsum(deviations[~is_text] ** 2)
    return math.sqrt(text_variance / other_variance) if text_variance and other_variance else 1.0
