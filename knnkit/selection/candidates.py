"""The columns that the search may choose from: all of them, or a shortlist of very wide data."""

import numpy as np
from scipy import sparse

from knnkit.kernels.metrics import Metric
from knnkit.utils.arrays import Floats, Ints, Matrix
from knnkit.utils.indexing import take_columns
from knnkit.utils.memory import check_memory

# Data with more than MAX_CANDIDATES columns is shortlisted, to about _TARGET_VALUE_COUNT values.
MAX_CANDIDATES = 1000
MIN_CANDIDATES = 250
_TARGET_VALUE_COUNT = 2_000_000
_SCORE_DIGITS = 10  # Scores are in [0, 1]. Further digits could depend on the order of the rows.
# Cosine multiplies four values, and the product must stay within float64.
_MAX_EXPONENT = 230
_MAX_MAGNITUDE_RATIO = 1e140


def choose_shortlist_size(row_count: int, column_count: int, required_count: int) -> int:
    """Return the number of columns to search, in order to select `required_count`."""
    if column_count <= MAX_CANDIDATES:
        return column_count
    affordable_count = min(_TARGET_VALUE_COUNT // row_count, MAX_CANDIDATES)
    return min(column_count, max(MIN_CANDIDATES, affordable_count, 2 * required_count))


def make_shortlist(rows: Matrix, labels: Ints, shortlist_size: int) -> Ints:
    """Return the sorted indices of the columns in which the class explains most of the variance."""
    if sparse.issparse(rows):  # Hashed features leave most columns unused.
        columns = np.union1d(rows.indices, np.arange(shortlist_size))
        scores = _compute_explained_variance(take_columns(rows, columns).tocsc(), labels)
    else:
        columns = np.arange(rows.shape[1])
        step = max(1, _TARGET_VALUE_COUNT // len(rows))
        chunks = (sparse.csc_array(rows[:, start : start + step], dtype=float) for start in columns[::step])
        scores = np.concatenate([_compute_explained_variance(chunk, labels) for chunk in chunks])
    return np.sort(columns[np.argsort(-scores.round(_SCORE_DIGITS), kind="stable")[:shortlist_size]])


def extract_candidate_values(rows: Matrix, columns: Ints, metric: Metric) -> Floats:
    """Return `columns` with shape (n_columns, n_samples), in a unit at which no distance overflows."""
    check_memory(16 * rows.shape[0] * len(columns), f"Selecting among {len(columns):,} columns")
    transposed = take_columns(rows, columns).T
    values = np.ascontiguousarray(transposed.toarray() if sparse.issparse(transposed) else transposed, float)
    if metric.geometry in ("equality", "pattern", None):  # An unknown distance may depend on the unit.
        return values
    magnitudes = np.maximum(values.max(axis=1), -values.min(axis=1))
    max_magnitude = magnitudes.max()
    if metric.geometry == "sphere":  # Rows are normalized, so a column's smallest value matters too.
        magnitudes = np.abs(values).min(axis=1, where=values != 0, initial=max_magnitude)
    is_too_small = (magnitudes > 0) & (magnitudes < max_magnitude / _MAX_MAGNITUDE_RATIO)
    if is_too_small.any():
        index = is_too_small.argmax()
        raise ValueError(
            f"The magnitudes in X must be within a factor of {_MAX_MAGNITUDE_RATIO:g} for "
            f"metric={metric.name!r}, got {magnitudes[index]:.3g} in column {columns[index]} and "
            f"{max_magnitude:.3g} elsewhere. Scale X with FeatureScaler, or round such values to 0."
        )
    # A power of two changes no digit, and so no score.
    return np.ldexp(values, _MAX_EXPONENT - np.frexp(max_magnitude)[1], out=values)


def _compute_explained_variance(columns: sparse.csc_array, labels: Ints) -> Floats:
    """Return a score per column that ranks as the F statistic of a one-way analysis of variance does."""
    row_count, column_count = columns.shape
    entry_counts = np.diff(columns.indptr)
    class_sizes = np.bincount(labels)
    entry_columns = np.repeat(np.arange(column_count), entry_counts)
    minima = columns.min(axis=0).toarray().ravel()
    ranges = columns.max(axis=0).toarray().ravel() - minima
    origins = np.where(entry_counts == row_count, minima, 0.0)  # Keeps the digits of a column far from 0.
    values = (columns.data - origins[entry_columns]) / np.where(ranges > 0, ranges, 1.0)[entry_columns]
    class_sums = sparse.csr_array(
        (values, (entry_columns, labels[columns.indices])), shape=(column_count, len(class_sizes))
    )
    mean_correction = np.bincount(entry_columns, values, column_count) ** 2 / row_count
    between_classes = class_sums.power(2) @ (1 / class_sizes) - mean_correction
    total = np.bincount(entry_columns, values**2, column_count) - mean_correction
    return np.divide(between_classes, total, out=np.zeros(column_count), where=ranges > 0)
