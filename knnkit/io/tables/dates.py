"""Conversion of a column to dates: 2024-12-31, 31.12.2024, 12/31/24 or 31 Dec 2024, with an optional time."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa

from knnkit.io.errors import format_option
from knnkit.io.schema import DEFAULT_FIRST_YEAR
from knnkit.io.tables.column import Column
from knnkit.io.text import convert_to_24_hours
from knnkit.utils.arrays import Array
from knnkit.utils.formatting import quote_text

BIRTH_NAME_PATTERN = re.compile(r"birth|(?<![a-z])(?:dob|born|bday)(?![a-z])", re.IGNORECASE)

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH_NAME = rf"(?P<month>{'|'.join(_MONTHS)})[a-z]{{0,6}}\.?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_DAY = r"(?P<day>[0-3]?\d)(?:st|nd|rd|th|\.)?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6},? )?"
_TIME = (
    r"(?:(?:[T:]|,? +)(?P<hour>\d\d?)(?P<minutes>:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<meridiem>[AP]M)?"
    r" ?(?:UTC|GMT|(?P<zone>Z|[+-]\d\d(?::?\d\d)?))?)?"
)
_FLAGS = re.IGNORECASE | re.ASCII
# With a two-digit year, only slashes or zero padding distinguish a date from a version such as 1.2.10.
_AMBIGUOUS_ORDER_PATTERN = re.compile(
    rf"(?=\d+/|\d\d.\d\d|.{{3,6}}\d{{4}})(?P<day>[0-3]?\d)([-/.])(?P<month>[0-3]?\d)\2{_YEAR}{_TIME}", _FLAGS
)
_DATE_PATTERNS = (
    re.compile(rf"(?P<year>\d{{4}})[-/.](?P<month>[01]?\d)[-/.](?P<day>[0-3]?\d){_TIME}", _FLAGS),
    _AMBIGUOUS_ORDER_PATTERN,
    re.compile(rf"{_WEEKDAY}{_DAY}[ /-]{_MONTH_NAME}[ ,/-]+{_YEAR}{_TIME}", _FLAGS),
    re.compile(rf"(?P<day>[0-3]\d){_MONTH_NAME}{_YEAR}{_TIME}", _FLAGS),  # SAS and Stata: 31DEC2024.
    re.compile(rf"{_WEEKDAY}{_MONTH_NAME} {_DAY},? {_YEAR}{_TIME}", _FLAGS),
    re.compile(rf"{_WEEKDAY}{_MONTH_NAME} +{_DAY}{_TIME} {_YEAR}", _FLAGS),  # C's ctime.
    # Without a day, the name must be exact: "Marathon 2019" is not in March.
    re.compile(
        r"(?=(?:...|(?:jan|febr)uary|march|april|ju(?:ne|ly)|august|sept|(?:septem|octo|novem|decem)ber)\b)"
        rf"{_MONTH_NAME}[ ,/-]+(?P<day>)(?P<year>[12]\d{{3}}){_TIME}",
        _FLAGS,
    ),
)
_ISO_DATE_PATTERN = re.compile(r"\d{4}-\d\d-\d\d")
_FIRST_BIRTH_YEAR = 1930  # As in Excel.
_MIN_CENTURY_GAP = 5  # Years between the latest two-digit year of a column and its earliest.


def has_dates(column: Column) -> bool:
    """Return whether most of a column's values are dates. `convert_to_dates` reports the others."""
    if column.text_cells is None:
        return pa.types.is_timestamp(column.typed_cells.type)
    if column.plain_numbers or not (dates := list(filter(match_date, column.sample))):
        return False
    counts = column.counts if len(column.sample) == len(column.counts) else Counter(column.sample)
    return 2 * sum(counts[text] for text in dates) > counts.total()


def match_date(text: str) -> re.Match[str] | None:
    """Return the match of the first date pattern that `text` has, or None."""
    return next(filter(None, (pattern.fullmatch(text) for pattern in _DATE_PATTERNS)), None)


def detect_day_first(columns: Iterable[Column]) -> bool | None:
    """Return whether the day precedes the month, if dates such as 31/12/2024 prove exactly one order."""
    orders = set()
    for column in columns:
        if column.text_cells is None or not any(map(_AMBIGUOUS_ORDER_PATTERN.fullmatch, column.sample)):
            continue
        for match in filter(None, map(_AMBIGUOUS_ORDER_PATTERN.fullmatch, column.counts)):
            if int(match["day"]) > 12:
                orders.add(True)
            if int(match["month"]) > 12:
                orders.add(False)
    return orders.pop() if len(orders) == 1 else None


def detect_first_year(column: Column) -> int:
    """Return the first of the 100 years that a training column's two-digit years stand for.

    The default moves back if it would split the years, and they have a gap at least twice as wide elsewhere.
    """
    default = _FIRST_BIRTH_YEAR if BIRTH_NAME_PATTERN.search(column.name) else DEFAULT_FIRST_YEAR
    if column.text_cells is None or not any(map(_get_short_year, column.sample)):
        return default
    texts = {
        _expand_year(int(digits), default): text
        for text in column.counts
        if (digits := _get_short_year(text))
    }
    years = sorted(texts)
    gaps = {default: years[0] + 100 - years[-1]}
    for previous_year, year in pairwise(years):
        if year >= 2000 and year - previous_year >= 2 * gaps[default]:
            gaps[year - 100] = year - previous_year
    first_year = max(gaps, key=gaps.__getitem__)
    if gaps[first_year] < _MIN_CENTURY_GAP:
        raise column.make_error(
            texts[years[-1]],
            f"the century of {quote_text(texts[years[-1]])} is ambiguous, because the two-digit years of "
            f"column {quote_text(column.name)} span about 100 years.",
            f"Write the years with four digits, or name the column in {format_option('drop')}.",
        )
    return first_year


def compute_first_year(dates: Array) -> int:
    """Return the first of the 100 years around the training `dates`, for the two-digit years of new rows."""
    dates = dates[~np.isnat(dates)]
    if not len(dates):
        return DEFAULT_FIRST_YEAR
    first, last = np.array([dates.min(), dates.max()], "datetime64[Y]").astype(int) + 1970
    # A longer span has sentinel values, such as 9999-12-31.
    if last - first >= 100:
        first = last = np.sort(dates)[len(dates) // 2].astype("datetime64[Y]").astype(int) + 1970
    return int(first + last) // 2 - 49


def convert_to_dates(column: Column, day_first: bool | None, first_year: int = DEFAULT_FIRST_YEAR) -> Array:
    """Return datetime64[us] values, with shape (n_samples,) and NaT for missing ones. Zones become UTC.

    A two-digit year is one of the 100 years from `first_year`.
    """
    if column.typed_cells is None or not pa.types.is_timestamp(column.typed_cells.type):
        return _parse_text_cells(column, day_first, first_year)
    dates = column.typed_cells.to_numpy().astype("datetime64[us]")
    if column.text_cells is None:
        return dates
    return np.where(np.isnat(dates), _parse_text_cells(column.text_part, day_first, first_year), dates)


def _get_short_year(text: str) -> str | None:
    match = None if _ISO_DATE_PATTERN.match(text) else match_date(text)
    return match["year"] if match and len(match["year"]) == 2 else None


def _expand_year(short_year: int, first_year: int) -> int:
    return first_year + (short_year - first_year) % 100


def _parse_text_cells(column: Column, day_first: bool | None, first_year: int) -> Array:
    texts = np.array([None if text in column.missing_markers else text for text in column.texts], object)
    if all(map(_ISO_DATE_PATTERN.match, column.sample)):
        dates = _parse_iso_dates(texts)
    else:
        dates = np.full(len(texts), "NaT", "datetime64[us]")
    is_pending = np.isnat(dates) & pd.notna(texts)
    dates[is_pending] = _parse_iso_dates(
        _format_iso(column, text, day_first, first_year) for text in texts[is_pending]
    )
    if len(invalid_texts := texts[is_pending & np.isnat(dates)]):
        raise column.make_type_error(invalid_texts[0], "dates")
    return dates[column.codes]


def _parse_iso_dates(texts: Iterable[str | None]) -> Array:
    # pandas would accept "now", "today" and a year alone.
    index = pd.Index([text if text and len(text) >= len("yyyy-mm-dd") else None for text in texts], object)
    dates = pd.to_datetime(index, format="ISO8601", utc=True, errors="coerce", cache=False)
    return dates.tz_localize(None).to_numpy("datetime64[us]", copy=True)


def _format_iso(column: Column, text: str, day_first: bool | None, first_year: int) -> str | None:
    if not (match := match_date(text)):
        return None
    day = int(match["day"] or 1)
    month = int(match["month"]) if match["month"].isdigit() else _MONTHS.index(match["month"].lower()) + 1
    if match.re is _AMBIGUOUS_ORDER_PATTERN and day != month:
        if day_first is None and max(day, month) <= 12:
            raise column.make_error(
                text,
                f"{quote_text(text)}, in column {quote_text(column.name)}, may have the day or the "
                "month first.",
                f"Use {format_option('day_first', True)} or {format_option('day_first', False)}. "
                f"If these are not dates, name the column in {format_option('text')}.",
            )
        if not (day > 12 if day_first is None else day_first):
            day, month = month, day
    year = int(match["year"])
    if len(match["year"]) == 2:
        year = _expand_year(year, first_year)
    hour = convert_to_24_hours(int(match["hour"] or 0), match["meridiem"])
    minutes = (match["minutes"] or ":00").replace(",", ".")
    return f"{year:04}-{month:02}-{day:02}T{hour:02}{minutes}{match['zone'] or ''}"
