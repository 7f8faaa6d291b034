"""Rules that recognize the label, the ids and the timestamps among a training table's columns."""

import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa

from knnkit.io.labels import MANY_CLASSES, is_continuous
from knnkit.io.tables.column import Column
from knnkit.io.tables.dates import BIRTH_NAME_PATTERN, has_dates
from knnkit.io.text import SECONDS_PER_DAY
from knnkit.utils.arrays import Array

LABEL_NAMES = ("class", "label", "target", "y")

# Months, quarters, weeks, and times in a form that `dates` does not parse. They sort as text.
_SORTABLE_TIME_PATTERN = re.compile(
    r"(?:19|20)\d\d(?:[-/]\d\d|[- ]?Q[1-4]|-?W\d\d|-?[01]\d-?[0-3]\d[T_ ][0-2]\d[\d:.]* ?[A-Z]{0,4})"
)

_ENTITY_NAMES = (
    "account|case|client|customer|employee|entry|item|line|member|obs|order|participant|patient|product"
    "|record|respondent|row|run|sample|student|subject|transaction|trial|user"
)
_KEY_NAME_PATTERN = re.compile(rf"(?i:(?:.*[_ .-]|{_ENTITY_NAMES})?id)|.*[a-z]I[dD]")
_ID_NAME_PATTERN = re.compile(
    rf"(?i:unnamed: \d+|index|idx|level_0|row|row_?names?|no\.?|#|id[_ .-].*)|{_KEY_NAME_PATTERN.pattern}"
)
# These names also occur for measurements, such as "atomic_number".
_SERIAL_NAME_PATTERN = re.compile(
    rf"(?i:(?:.*[_ ./-]|id|serial|{_ENTITY_NAMES})?"
    rf"(?:n|no|nr|nbr|num|number|#|serial|seq|sequence|counter|code|key|ref|index|{_ENTITY_NAMES})\.?"
    r"|.+id)|.*[a-z](?:No|Nr|Num|Number|Index)"
)
_UNIX_TIME_NAME_PATTERN = re.compile(
    r"(?<!life)time|epoch|date|^ts$|_(?:ts|at)$|created|updated", re.IGNORECASE
)
# A qualified time, such as "cook_time", is a measurement.
_CLOCK_NAME_PATTERN = re.compile(
    r"(?:.*[_ .-])?date(?:[_ ]?time)?|(?:time|ts)(?:[_ ][(\[]?m?s\w*\W?)?", re.IGNORECASE
)
_DIGITS_PATTERN = re.compile(r"\d+(?:[.,]\d+)*")
# In a form, each integer is 0 and each decimal is 1.
_MEASUREMENT_FORM_PATTERN = re.compile(
    r"""(?:PT)?(?:-?[01]\ ?(?:[^\W\d_]{1,7}|[°'"′″]\w?)\ ?)+  # 1h 23m, 5'11"
    | 0\ ?[a-z/ ]{1,7}0?                    # 80 sq ft, 80 m2
    | \D{0,6}1(?:\W{1,3}1\W?|\w\W0|\W?\w{0,3})  # ~0.5, 4.5 ± 0.2, [4.5, 2.5]
    | \W?[$€£¥₹]\ ?[01]\D{0,6}              # $15k, ($20)
    | 0:0(?::[01])?(?:Z|[+-]0:0)            # 12:30:00+01:00
    """,
    re.VERBOSE,
)
_RATIO_PATTERN = re.compile(r"[1-9]\d\d?/[1-9]\d\d?")  # A blood pressure, for example.
_MAX_MEASUREMENT_FORMS = 8
_MIN_DISTINCT_FRACTION = 0.9
_MIN_DISTINCT_INTEGER_FRACTION = 0.95
_MIN_DISTINCT_KEY_FRACTION = 0.4  # A key repeats in duplicated rows. With fewer values, it is a category.
_MIN_SERIAL_STEP_FRACTION = 0.6  # A filter or a train-test split leaves larger steps.
_MIN_ID_ROWS = 8  # With fewer rows, the values of any column may all differ.
_MIN_SERIAL_ROWS = 20
_MIN_REPEATED_TIMES = 20
_MAX_MIDNIGHT_OFFSETS = 2  # In UTC, local midnight depends on daylight saving time.
_UNIX_SECONDS_RANGE = (6e8, 4e9)  # From 1989 to 2096.


def is_text_id(column: Column, *, has_header: bool = False) -> bool:
    """Return whether nearly every value of a text column is distinct."""
    row_count = column.counts.total()
    has_id_name = _ID_NAME_PATTERN.fullmatch(column.name) or _is_saved_index(column, has_header=has_header)
    min_rows = 2 if has_id_name else _MIN_ID_ROWS
    return row_count >= min_rows and len(column.counts) >= _MIN_DISTINCT_FRACTION * row_count


def is_unparsed_measurement(column: Column) -> bool:
    """Return whether a column of distinct texts holds quantities with units, and so is not an id."""
    if _ID_NAME_PATTERN.fullmatch(column.name):
        return False
    if all(map(_RATIO_PATTERN.fullmatch, column.sample)):
        return True
    forms = {
        _DIGITS_PATTERN.sub(lambda match: "1" if len(re.findall("[.,]", match[0])) == 1 else "0", text)
        for text in column.sample
    }
    return len(forms) <= _MAX_MEASUREMENT_FORMS and all(map(_MEASUREMENT_FORM_PATTERN.fullmatch, forms))


def is_numeric_id(column: Column, values: Array, *, is_first: bool, has_header: bool) -> bool:
    """Return whether a numeric column is a saved index, an id by its name, or a serial number."""
    is_index = _is_saved_index(column, has_header=has_header)
    has_id_name = _ID_NAME_PATTERN.fullmatch(column.name)
    may_be_serial = len(values) >= _MIN_SERIAL_ROWS and (
        is_first or _SERIAL_NAME_PATTERN.fullmatch(column.name)
    )
    if not (is_index or has_id_name or may_be_serial):
        return False
    values = values[pd.notna(values)]
    if values.dtype.kind == "b" or not len(values) or not (values == np.round(values)).all():
        return False
    if is_index:
        return True
    distinct_values = np.unique(values)
    # Long ids may differ only in digits that a float drops.
    is_exact = float(np.abs(values).max()) < 2**53
    distinct_count = len(distinct_values if is_exact else column.counts)
    if distinct_count < _MIN_DISTINCT_INTEGER_FRACTION * len(column):
        has_many_values = distinct_count >= max(_MIN_SERIAL_ROWS, _MIN_DISTINCT_KEY_FRACTION * len(column))
        return has_many_values and bool(_KEY_NAME_PATTERN.fullmatch(column.name))
    if has_id_name or not is_exact:
        return True
    steps = np.diff(distinct_values)
    return bool(np.mean(steps == steps.min()) >= _MIN_SERIAL_STEP_FRACTION)


def find_timestamps(columns: list[Column], arrays: dict[Column, Array]) -> dict[Column, Array | None]:
    """Return the timestamp columns with their times. `arrays` has the values of date and number columns."""
    timestamps = {
        column: arrays.get(column) for column in columns if _is_timestamp(column, arrays.get(column))
    }
    # A date and a time of day in adjacent columns are one timestamp, if it orders the rows or repeats.
    for date_column, time_column in pairwise(columns):
        dates = arrays.get(date_column)
        if (
            dates is not None
            and dates.dtype.kind == "M"
            and _has_clock_times(time_column, arrays.get(time_column))
        ):
            times = dates + pd.to_timedelta(arrays[time_column], "D").round("ms").to_numpy("m8[us]")
            order = pd.Index(times).dropna()
            is_sorted = order.is_monotonic_increasing or order.is_monotonic_decreasing
            has_repeats = order.nunique() < _MIN_DISTINCT_FRACTION * len(order)
            if (is_sorted or has_repeats) and _is_timestamp(date_column, times):
                timestamps |= {date_column: times, time_column: times}
    return timestamps


def has_sortable_times(column: Column) -> bool:
    """Return whether a text column holds times, such as 2024-Q1, whose order is that of their text."""
    return all(map(_SORTABLE_TIME_PATTERN.fullmatch, column.counts))


def is_label_candidate(column: Column) -> bool:
    """Return whether a column holds classes, as opposed to measurements, ids, dates or nothing."""
    # The first values settle most numeric columns, without counting all of their values.
    if column.plain_numbers and is_continuous(Counter(column.head_texts), is_named=True):
        return False
    counts = column.counts
    if not counts or column.declared_type == "nominal":
        return bool(counts) and not (len(counts) > MANY_CLASSES and is_text_id(column))
    # These two names, unlike "target" and "y", are seldom given to a measurement.
    is_named = column.name.lower() in ("class", "label")
    if column.declared_type is None and has_continuous_values(counts, is_named=is_named):
        return False
    if is_named:
        return not (len(counts) > MANY_CLASSES and is_text_id(column))
    return not _has_mostly_singletons(counts) and not has_dates(column)


def has_continuous_values(counts: Counter[str], *, is_named: bool) -> bool:
    """Return whether a label column is a continuous target, such as decimals or integer prices."""
    if is_continuous(counts, is_named=is_named):
        return True
    if not _has_mostly_singletons(counts) or not all(text.removeprefix("-").isdecimal() for text in counts):
        return False
    numbers = list(map(float, counts))
    return max(numbers) - min(numbers) >= 2 * len(numbers)


def _is_timestamp(column: Column, values: Array | None) -> bool:
    """Return whether a column's times identify the rows. `values` are its dates or numbers, if it has any."""
    is_date = values is None or values.dtype.kind == "M"
    if not (is_date or _UNIX_TIME_NAME_PATTERN.search(column.name)):
        return False
    if BIRTH_NAME_PATTERN.search(column.name):
        return False
    if values is None:
        return is_text_id(column) and has_sortable_times(column)
    values = values[pd.notna(values)]
    distinct_values = np.unique(values)
    if len(values) < _MIN_ID_ROWS:
        return False
    if len(distinct_values) < _MIN_DISTINCT_FRACTION * len(values):
        return _is_intraday_series(distinct_values)
    if is_date:
        return _has_times_of_day(values) or _is_evenly_spaced(distinct_values)
    if "timestamp" in column.name.lower() or _find_unix_scale(distinct_values):
        return True
    # Such as 20241231, or the seconds of a recording.
    is_clock = len(values) >= _MIN_SERIAL_ROWS and _CLOCK_NAME_PATTERN.fullmatch(column.name)
    return bool(is_clock) and _is_evenly_spaced(distinct_values)


def _has_clock_times(column: Column, values: Array | None) -> bool:
    if values is None or values.dtype.kind != "f" or (np.abs(values) > 1).any():
        return False
    if column.text_cells is None:
        return pa.types.is_duration(column.typed_cells.type)
    return any(":" in text for text in column.head_texts)


def _has_times_of_day(dates: Array) -> bool:
    """Return whether most dates have a time of day, other than local midnight or noon in all rows."""
    times_of_day = dates - dates.astype("datetime64[D]")
    is_mostly_set = 2 * np.count_nonzero(times_of_day) >= len(dates)
    return bool(is_mostly_set) and len(pd.unique(times_of_day)) > _MAX_MIDNIGHT_OFFSETS


def _is_evenly_spaced(sorted_values: Array) -> bool:
    # The tolerances admit calendar months, and working days with holidays.
    steps = np.diff(sorted_values).astype(float)
    return bool(np.mean(np.abs(steps / np.median(steps) - 1) < 0.12) >= 0.7)


def _is_intraday_series(sorted_times: Array) -> bool:
    """Return whether many dates or Unix times are evenly spaced, at less than a day."""
    if len(sorted_times) < _MIN_REPEATED_TIMES or not _is_evenly_spaced(sorted_times):
        return False
    second = np.timedelta64(1, "s") if sorted_times.dtype.kind == "M" else _find_unix_scale(sorted_times)
    return second is not None and bool(np.median(np.diff(sorted_times) / second) < SECONDS_PER_DAY)


def _find_unix_scale(sorted_values: Array) -> float | None:
    """Return the units per second if the values are Unix times, or None."""
    low, high = _UNIX_SECONDS_RANGE
    first, last = sorted_values[[0, -1]].tolist()
    return next(
        (scale for scale in (1, 1e3, 1e6, 1e9) if low <= first / scale and last / scale <= high), None
    )


def _has_mostly_singletons(counts: Counter[str]) -> bool:
    """Return whether there are many values, and either most occur once or they average under 3 rows."""
    singleton_count = sum(count == 1 for count in counts.values())
    return len(counts) > MANY_CLASSES and (
        2 * singleton_count > len(counts) or counts.total() < 3 * len(counts)
    )


def _is_saved_index(column: Column, *, has_header: bool) -> bool:
    """Return whether a header gives the first column no name, as pandas and R do for row names."""
    return has_header and column.name == "column 1"
