"""Column statistics and row norms that do not depend on row order, storage or sharding.

A sum is a double-double (value, rounding error) of about 30 digits, so its first 16 digits are the same in
any order [1]_. Each term is exact: it is (value - shift) * factor, where the shift is non-zero only if the
subtraction cannot round, and the factor is a power of two that keeps squares in range. Both follow from
the column's minimum and maximum.

.. [1] Dekker (1971). A floating-point technique for extending the available precision.
   Numerische Mathematik 18, 224-242.
"""

import math

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.utils.arrays import Array, Csr, Floats, Ints

type DoubleDouble = tuple[float, float]

# The rows of a statistics table, which has one column per data column. A column of zeros has all zeros.
NONZERO_COUNT, MINIMUM, MAXIMUM, HAS_FRACTION, SUM, SUM_ERROR, SQUARES, SQUARES_ERROR = range(8)
STATISTIC_COUNT = 8

# Squares of magnitudes in this range, and their rounding errors, neither overflow nor underflow.
MIN_SAFE_MAGNITUDE = 1e-100
MAX_SAFE_MAGNITUDE = 1e100


@kernel
def accumulate_dense(rows: Floats, with_sums: bool, shifts: Floats, factors: Floats, table: Floats) -> None:
    """Fill a zeroed `table`. `shifts` and `factors` are scratch arrays of shape (n_columns,)."""
    for column in range(rows.shape[1]):
        table[MINIMUM, column] = table[MAXIMUM, column] = rows[0, column]
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            _observe_value(table, column, rows[row, column])
    if not with_sums:
        return
    for column in range(rows.shape[1]):
        shifts[column], factors[column] = _get_shift_and_factor(table, column)
    for row in range(len(rows)):
        for column in range(rows.shape[1]):
            _add_term(table, column, (rows[row, column] - shifts[column]) * factors[column])


@kernel
def accumulate_sparse(rows: Csr, start: int, stop: int, with_sums: bool, table: Floats) -> None:
    """Fill columns `start` to `stop` of a zeroed `table`.

    A column with implicit zeros has no shift, so they add nothing to its sums.
    """
    row_count = len(rows.indptr) - 1
    for column in range(start, stop):
        table[MINIMUM, column] = math.inf
        table[MAXIMUM, column] = -math.inf
    # Plain sums are exact for small integers such as word counts, which then need no second pass.
    for row in range(row_count):
        for entry in range(_find_entry(rows, row, start), _find_entry(rows, row, stop)):
            column = rows.indices[entry]
            value = rows.data[entry]
            table[NONZERO_COUNT, column] += 1.0
            table[MINIMUM, column] = min(table[MINIMUM, column], value)
            table[MAXIMUM, column] = max(table[MAXIMUM, column], value)
            if value == np.floor(value):
                table[SUM, column] += value
                table[SQUARES, column] += value * value
            else:
                table[HAS_FRACTION, column] = 1.0
    has_exact_sums = True
    for column in range(start, stop):
        if table[NONZERO_COUNT, column] < row_count:
            table[MINIMUM, column] = min(table[MINIMUM, column], 0.0)
            table[MAXIMUM, column] = max(table[MAXIMUM, column], 0.0)
        has_exact_sums &= table[HAS_FRACTION, column] == 0 and table[SQUARES, column] < 2.0**50
        shift, _ = _get_shift_and_factor(table, column)
        table[SQUARES, column] -= shift * (2 * table[SUM, column] - row_count * shift)
        table[SUM, column] -= row_count * shift
    if has_exact_sums:
        return
    for column in range(start, stop):
        table[SUM, column] = table[SQUARES, column] = 0.0
    for row in range(row_count if with_sums else 0):
        for entry in range(_find_entry(rows, row, start), _find_entry(rows, row, stop)):
            shift, factor = _get_shift_and_factor(table, rows.indices[entry])
            _add_term(table, rows.indices[entry], (rows.data[entry] - shift) * factor)


@kernel
def count_nonzeros(indices: Array, out_counts: Floats) -> None:
    """Add the number of entries in each column to `out_counts`. `np.bincount` would copy `indices` first."""
    for entry in range(len(indices)):
        out_counts[indices[entry]] += 1


@kernel
def merge_tables(table: Floats, row_count: int, other: Floats, other_row_count: int) -> None:
    """Update `table` to also describe the rows that `other` describes."""
    for column in range(table.shape[1]):
        minimum = min(table[MINIMUM, column], other[MINIMUM, column])
        maximum = max(table[MAXIMUM, column], other[MAXIMUM, column])
        shift, factor = _choose_shift_and_factor(minimum, maximum)
        total, squares = _convert_sums(table, column, row_count, shift, factor)
        other_total, other_squares = _convert_sums(other, column, other_row_count, shift, factor)
        table[NONZERO_COUNT, column] += other[NONZERO_COUNT, column]
        table[MINIMUM, column] = minimum
        table[MAXIMUM, column] = maximum
        table[HAS_FRACTION, column] = max(table[HAS_FRACTION, column], other[HAS_FRACTION, column])
        table[SUM, column], table[SUM_ERROR, column] = _add(total, other_total)
        table[SQUARES, column], table[SQUARES_ERROR, column] = _add(squares, other_squares)


@kernel
def compute_moments(table: Floats, row_count: int, out_means: Floats, out_deviations: Floats) -> None:
    """Write each column's mean minus its minimum, and its population standard deviation."""
    for column in range(table.shape[1]):
        shift, factor = _get_shift_and_factor(table, column)
        total = table[SUM, column], table[SUM_ERROR, column]
        squares = table[SQUARES, column], table[SQUARES_ERROR, column]
        scatter = _add(_multiply(squares, (float(row_count), 0.0)), _multiply(total, (-total[0], -total[1])))
        out_means[column] = (total[0] + total[1]) / row_count / factor + (shift - table[MINIMUM, column])
        out_deviations[column] = math.sqrt(max(scatter[0] + scatter[1], 0.0)) / row_count / factor


@kernel
def divide_sparse(indices: Array, data: Floats, divisors: Floats, out_data: Floats) -> bool:
    """Divide each entry by the divisor of its column, and return whether any result is 0."""
    has_zero = False
    for entry in range(len(data)):
        quotient = data[entry] / divisors[indices[entry]]
        out_data[entry] = quotient
        has_zero |= quotient == 0
    return has_zero


@kernel
def normalize_rows(indptr: Ints, data: Floats, out_data: Floats) -> None:
    """Write each row divided by its Euclidean norm. `out_data` may be `data` itself."""
    for row in range(len(indptr) - 1):
        source = data[indptr[row] : indptr[row + 1]]
        target = out_data[indptr[row] : indptr[row + 1]]
        factor = 1.0
        norm = _compute_norm(source, factor)
        if not MIN_SAFE_MAGNITUDE < norm < MAX_SAFE_MAGNITUDE:
            factor = 2.0**600 if norm < 1 else 2.0**-600
            norm = _compute_norm(source, factor)
        divisor = norm if norm > 0 else 1.0
        for entry in range(len(source)):
            target[entry] = source[entry] * factor / divisor


@inlined
def _compute_norm(values: Floats, factor: float) -> float:
    total = 0.0, 0.0
    for entry in range(len(values)):
        total = _add(total, ((values[entry] * factor) ** 2, -0.0))
    return math.sqrt(total[0] + total[1])


@inlined
def _observe_value(table: Floats, column: int, value: float) -> None:
    table[NONZERO_COUNT, column] += 1.0 if value != 0 else 0.0
    table[MINIMUM, column] = min(table[MINIMUM, column], value)
    table[MAXIMUM, column] = max(table[MAXIMUM, column], value)
    table[HAS_FRACTION, column] = max(table[HAS_FRACTION, column], 1.0 if value != np.floor(value) else 0.0)


@inlined
def _find_entry(rows: Csr, row: int, column: int) -> np.uint64:
    """Return the position of the first entry of `row` at or after `column`."""
    position = rows.indptr[row]
    length = rows.indptr[row + 1] - position
    while length > 0:
        is_before = rows.indices[np.uint64(position + length // 2)] < column
        position += (length + 1) // 2 if is_before else 0
        length //= 2
    return np.uint64(position)


@inlined
def _add_term(table: Floats, column: int, term: float) -> None:
    total = _add((table[SUM, column], table[SUM_ERROR, column]), (term, -0.0))
    squares = _add((table[SQUARES, column], table[SQUARES_ERROR, column]), _multiply_exactly(term, term))
    table[SUM, column], table[SUM_ERROR, column] = total
    table[SQUARES, column], table[SQUARES_ERROR, column] = squares


@inlined
def _get_shift_and_factor(table: Floats, column: int) -> tuple[float, float]:
    return _choose_shift_and_factor(table[MINIMUM, column], table[MAXIMUM, column])


@inlined
def _choose_shift_and_factor(minimum: float, maximum: float) -> tuple[float, float]:
    # Floats within a factor of 2 of each other subtract exactly (Sterbenz's lemma).
    shift = minimum if maximum <= 2 * minimum or minimum >= 2 * maximum else 0.0
    magnitude = max(abs(minimum), abs(maximum))
    if magnitude > MAX_SAFE_MAGNITUDE:
        return shift, 2.0**-680
    return shift, 2.0**680 if 0 < magnitude < MIN_SAFE_MAGNITUDE else 1.0


@inlined
def _convert_sums(
    table: Floats, column: int, row_count: int, shift: float, factor: float
) -> tuple[DoubleDouble, DoubleDouble]:
    """Return a column's sum and sum of squares under another shift and factor."""
    old_shift, old_factor = _get_shift_and_factor(table, column)
    ratio = factor / old_factor if table[SQUARES, column] else 0.0
    offset = (old_shift - shift) * factor
    old_total = table[SUM, column] * ratio, table[SUM_ERROR, column] * ratio
    old_squares = table[SQUARES, column] * ratio * ratio, table[SQUARES_ERROR, column] * ratio * ratio
    total = _add(old_total, _multiply_exactly(float(row_count), offset))
    return total, _add(old_squares, _multiply(_add(old_total, total), (offset, 0.0)))


@inlined
def _add(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    total = a[0] + b[0]
    rounded_b = total - a[0]
    return total, a[1] + ((a[0] - (total - rounded_b)) + (b[0] - rounded_b) + b[1])


@inlined
def _multiply(a: DoubleDouble, b: DoubleDouble) -> DoubleDouble:
    product, error = _multiply_exactly(a[0], b[0])
    return product, error + (a[0] * b[1] + a[1] * b[0] + a[1] * b[1])


@inlined
def _multiply_exactly(a: float, b: float) -> DoubleDouble:
    a_high, a_low = _split_mantissa(a)
    b_high, b_low = _split_mantissa(b)
    product = a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


@inlined
def _split_mantissa(value: float) -> DoubleDouble:
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high
