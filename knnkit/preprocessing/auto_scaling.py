"""Resolves `auto` to a scaling and a metric, without labels. No choice depends on a constant column."""

from typing import NamedTuple

import numpy as np

from knnkit.kernels.column_statistics import MAX_SAFE_MAGNITUDE, MIN_SAFE_MAGNITUDE
from knnkit.preprocessing.statistics import UNIT_NORM_TOLERANCE, ColumnStatistics
from knnkit.utils.arrays import Array, Floats

# The distance between two categories. It is that of a balanced two-valued column under `std`.
MISMATCH_DISTANCE = 2.0

_MIN_TEXT_COLUMNS = 32
_MAX_TEXT_DENSITY = 0.05
# A small vocabulary is denser. Its small counts distinguish it from pixels.
_MAX_WORD_COUNT_DENSITY = 0.25
_MAX_MEAN_WORD_COUNT = 5
_MAX_TEXT_VALUE_RATIO = 30  # The 90th over the 10th percentile of the columns' typical non-zero values.
_MIN_SHARED_UNIT_COLUMNS = 16
_MIN_SHARED_UNIT_FRACTION = 0.75
_MAX_RARE_DENSITY = 0.01
# Ratios of a column's range to the median range. Similar columns establish a unit, and members share it.
_MAX_SIMILAR_RATIO = 1.5
_MIN_MEMBER_RATIO = 0.5
_MAX_MEMBER_RATIO = 4
# A pixel that mostly shows the background has a mean within this many deviations of an extreme.
_MAX_BACKGROUND_MARGIN = 0.5


class AutoChoice(NamedTuple):
    """A scaling method, its metric, and the columns that share one scale under "std"."""

    method: str
    metric: str
    shares_unit: Array | None = None


def resolve_auto(statistics: ColumnStatistics, is_category: Array, is_text: Array) -> AutoChoice:
    """Return the choice for rows with these statistics. The masks mark one-hot and TF-IDF columns."""
    varies = ~statistics.is_constant
    is_numeric = varies & ~is_category & ~is_text
    if not varies.any():
        return AutoChoice("std", "euclidean")
    if is_text[varies].all():
        return AutoChoice("none", "cosine")
    is_all_numeric = is_numeric[varies].all()
    if is_all_numeric and _is_text_like(statistics, varies):
        return AutoChoice("tfidf" if statistics.is_count[varies].all() else "l2", "cosine")
    if is_all_numeric and _has_unit_length_rows(statistics, varies):
        return AutoChoice("none", "cosine")
    shares_unit = _find_shared_unit(statistics, is_numeric)
    if is_all_numeric and _needs_no_scaling(statistics, varies, shares_unit):
        return AutoChoice("none", "euclidean")
    return AutoChoice("std", "euclidean", shares_unit)


def compute_auto_deviations(statistics: ColumnStatistics, shares_unit: Array) -> Floats:
    """Return the divisors of "std" under `auto`, where no rare value is magnified."""
    divisors = np.where(
        statistics.is_two_valued, statistics.ranges / MISMATCH_DISTANCE, statistics.deviations
    )
    if shares_unit.any():
        deviations = np.sort(statistics.deviations[shares_unit])  # Column order must not change the sum.
        divisors[shares_unit] = np.hypot.reduce(deviations / np.sqrt(len(deviations)))
    return divisors


def _is_text_like(statistics: ColumnStatistics, varies: Array) -> bool:
    """Return whether the rows are sparse like a bag of words, and are not a table with one-hot columns."""
    densities = statistics.nonzero_counts[varies] / statistics.row_count
    if len(densities) < _MIN_TEXT_COLUMNS or densities.mean() >= _MAX_WORD_COUNT_DENSITY:
        return False
    is_two_valued = statistics.is_two_valued[varies]
    if not is_two_valued.all() and _has_measurements(statistics, varies, densities):
        return False
    # One-hot rows have about the same number of non-zeros, and documents differ in length.
    norm_range = statistics.norm_range
    is_binary = is_two_valued.all() and statistics.is_count[varies].all()
    if is_binary and norm_range.maximum < 2 * norm_range.positive_minimum:
        return False
    if densities.mean() < _MAX_TEXT_DENSITY:
        return True
    if is_binary or not statistics.is_count[varies].all():
        return False
    return bool(statistics.means[varies].sum() <= _MAX_MEAN_WORD_COUNT * densities.sum())


def _has_measurements(statistics: ColumnStatistics, varies: Array, densities: Floats) -> bool:
    """Return whether sparse rows have columns in other units, of which cosine sees only the largest."""
    is_two_valued = statistics.is_two_valued[varies]
    is_dense = densities > 0.5
    indicator_density = densities[~is_dense & is_two_valued].sum()
    if (is_dense & ~is_two_valued).any() and indicator_density > 0.8 * densities[~is_dense].sum():
        return True
    with np.errstate(over="ignore", invalid="ignore"):
        # The root mean square of each column's non-zeros.
        typical_values = np.hypot(statistics.means, statistics.deviations)[varies] / np.sqrt(densities)
        weights = typical_values * densities
        heaviest = weights.argmax()
        is_dense[heaviest] = True
        low, high = np.percentile(typical_values, [10, 90], method="nearest")
        # No word, not even "the", outweighs all of the infrequent words together.
        return bool(weights[heaviest] > weights[~is_dense].sum() or high > _MAX_TEXT_VALUE_RATIO * low)


def _has_unit_length_rows(statistics: ColumnStatistics, varies: Array) -> bool:
    """Return whether each row has norm 1 or 0, as embeddings and TF-IDF rows do, and is not just one-hot."""
    norm_range = statistics.norm_range
    deviation = max(abs(norm_range.positive_minimum - 1), abs(norm_range.maximum - 1))
    return deviation <= UNIT_NORM_TOLERANCE and not statistics.is_count[varies].all()


def _find_shared_unit(statistics: ColumnStatistics, is_numeric: Array) -> Array:
    """Return the mask of columns that share a unit, such as pixels: many columns with a similar range."""
    is_measurement = is_numeric & ~statistics.is_two_valued
    ranges = statistics.ranges
    measurement_count = np.count_nonzero(is_measurement)
    if measurement_count < _MIN_SHARED_UNIT_COLUMNS:
        return np.zeros_like(is_numeric)
    with np.errstate(all="ignore"):
        ratios = ranges / np.median(ranges[is_measurement])
    is_similar = is_measurement & (ratios >= 1 / _MAX_SIMILAR_RATIO) & (ratios <= _MAX_SIMILAR_RATIO)
    # A column that is mostly 0, such as a border pixel, rarely attains the range of its unit. If it has
    # two values, it must be rarer still, or it would include indicator columns.
    densities = (statistics.nonzero_counts - 1) / statistics.row_count
    is_rare = is_numeric & (densities < np.where(is_measurement, 0.5, _MAX_RARE_DENSITY)) & (ratios <= 1)
    is_rare &= np.median(statistics.minima[is_measurement]) == 0
    similar_count = np.count_nonzero(is_similar)
    required_count = _MIN_SHARED_UNIT_FRACTION * np.count_nonzero(is_similar | (is_measurement & ~is_rare))
    if similar_count < max(_MIN_SHARED_UNIT_COLUMNS, required_count):
        return np.zeros_like(is_numeric)
    # Outliers can give a low-variance column the same range. The pooled scale would underweight it.
    deviations = statistics.deviations
    margins = np.minimum(statistics.means - statistics.minima, statistics.maxima - statistics.means)
    is_narrow = (deviations < _MIN_MEMBER_RATIO * np.median(deviations[is_similar])) & (
        margins > _MAX_BACKGROUND_MARGIN * deviations
    )
    is_member = (ratios >= _MIN_MEMBER_RATIO) & (ratios <= _MAX_MEMBER_RATIO) & ~is_narrow
    return is_rare | (is_measurement & is_member)


def _needs_no_scaling(statistics: ColumnStatistics, varies: Array, shares_unit: Array) -> bool:
    """Return whether all columns would get one divisor. Omitting it keeps their dtype and exact values."""
    ranges = statistics.ranges[varies]
    has_one_divisor = shares_unit[varies].all() or (
        statistics.is_two_valued[varies].all() and ranges.min() == ranges.max()
    )
    is_safe = ranges.min() > MIN_SAFE_MAGNITUDE and statistics.magnitudes[varies].max() < MAX_SAFE_MAGNITUDE
    return bool(has_one_divisor and is_safe)
