"""Conversion of a column to numbers, and detection of its decimal mark."""

import math
import re
from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa

from knnkit.io.errors import format_option
from knnkit.io.tables.column import Column, PlainNumbers
from knnkit.io.text import (
    BOOLEANS,
    CURRENCY_PATTERN,
    NUMBER_PATTERN,
    is_decimal_mark_proof,
    is_number,
    parse_duration,
    parse_number,
    parse_unit_duration,
)
from knnkit.utils.arrays import Array, Floats
from knnkit.utils.formatting import quote_text

_FINITE_NUMBERS = "finite numbers"
_THOUSANDS_PATTERN = re.compile(r"-?[1-9][0-9]?\.[0-9]{3}")
_MINUTES_PATTERN = re.compile(r"(?:2[4-9]|[3-5][0-9]):[0-5][0-9]")


def is_boolean(column: Column) -> bool:
    """Return whether a column holds only true and false, which are read as 1 and 0."""
    return all(text.lower() in BOOLEANS for text in column.counts)


def detect_decimal_marks(columns: Iterable[Column]) -> set[str]:
    """Return the decimal marks that text cells prove: "1,5" and "1.000.500" do, and "1,500" does not."""
    marks: set[str] = set()
    for column in columns:
        if column.text_cells is None:
            continue
        part = column.text_part
        if part.plain_numbers and not part.plain_numbers.decimal:
            continue
        texts = part.head_texts if part.plain_numbers else part.counts
        marks |= {mark for mark in {".", ","} - marks if _is_mark_proven(texts, mark)}
    return marks


def convert_to_numbers(column: Column, decimal: str | None, table_marks: set[str]) -> Array:
    """Return a column's numbers, with shape (n_samples,) and NaN for missing values.

    `decimal` is the user's option, and `table_marks` are the marks that the whole table proves. Typed cells
    keep their value and dtype. Times of day and durations are in days.
    """
    if column.typed_cells is None or pa.types.is_timestamp(column.typed_cells.type):
        values = _parse_text_cells(column, decimal, table_marks)
    else:
        values = _get_typed_numbers(column)
        if column.text_cells is not None:
            parsed_values = _parse_text_cells(column.text_part, decimal, table_marks)
            values = np.where(np.isnan(values), parsed_values, values)
    missing_numbers = [float(text) for text in column.na_values or () if NUMBER_PATTERN.fullmatch(text)]
    if missing_numbers and (is_missing := np.isin(values, missing_numbers)).any():
        values = np.where(is_missing, np.nan, values)
    return np.require(values, requirements="W")  # Arrow's own buffers are read-only.


def has_unit_durations(column: Column) -> bool:
    """Return whether most texts are like "2h 15m" or "45m". One needs two units: "45m" may be in meters."""
    if column.plain_numbers or not any(parse_unit_duration(text, 2) for text in column.sample):
        return False
    return 2 * sum(parse_unit_duration(text) is not None for text in column.sample) > len(column.sample)


def convert_to_durations(column: Column) -> Array:
    """Return durations such as "2h 15m" in days, with shape (n_samples,) and NaN for missing values."""
    if column.text_cells is None:
        return convert_to_numbers(column, None, set())
    days = {"0": 0.0} | dict.fromkeys(column.missing_markers, math.nan)
    for text in column.texts:
        if text not in days:
            if (value := parse_duration(text) if ":" in text else parse_unit_duration(text)) is None:
                raise column.make_type_error(text, "durations such as 2h 15m")
            days[text] = value
    return np.array([days[text] for text in column.texts])[column.codes]


def _get_typed_numbers(column: Column) -> Array:
    cells = column.typed_cells
    if pa.types.is_duration(cells.type):
        return cells.to_numpy() / np.timedelta64(1, "D")
    if pa.types.is_boolean(cells.type) and cells.null_count:
        cells = cells.cast(pa.float64())
    values = cells.to_numpy()
    if (is_infinite := np.isinf(values)).any():
        raise column.make_type_error(str(values[is_infinite][0]), _FINITE_NUMBERS)
    return values


def _parse_text_cells(column: Column, decimal: str | None, table_marks: set[str]) -> Floats:
    if column.plain_numbers and _is_mark_certain(column, column.plain_numbers, decimal, table_marks):
        return column.plain_numbers.values
    mark = decimal or _choose_decimal_mark(column, table_marks)
    if is_boolean(column):
        values = [BOOLEANS.get(text.lower(), math.nan) for text in column.texts]
    else:
        _check_units(column)
        values = [_parse_value(column, text, mark) for text in column.texts]
    return np.array(values, float)[column.codes]


def _parse_value(column: Column, text: str, decimal: str) -> float:
    if text in column.missing_markers:
        return math.nan
    value = parse_number(text, decimal)
    if value is None:
        value = parse_duration(text)
    if value is None or not math.isfinite(value):
        raise column.make_type_error(text, _FINITE_NUMBERS)
    return value


def _check_units(column: Column) -> None:
    """Raise an error if a column mixes currencies, times and numbers, or h:mm:ss and mm:ss."""
    joined_texts = "\n".join(column.counts)
    currencies = list(dict.fromkeys(CURRENCY_PATTERN.findall(joined_texts)))
    if len(currencies) > 1:
        text = next(text for text in column.counts if currencies[1] in CURRENCY_PATTERN.findall(text))
        raise column.make_type_error(text, f"amounts in one currency ({currencies[0]})")
    if ":" not in joined_texts:
        return
    times = [text for text in column.counts if parse_duration(text) is not None]
    others = [text for text in column.counts if text != "0" and is_number(text)]
    if times and others:
        if len(times) <= len(others):
            raise column.make_type_error(times[0], _FINITE_NUMBERS)
        raise column.make_type_error(others[0], "times such as 12:30")
    if any(text.count(":") == 2 for text in times):
        for text in filter(_MINUTES_PATTERN.fullmatch, times):
            raise column.make_type_error(text, "durations in one form (h:mm:ss)")


def _is_mark_proven(texts: Iterable[str], mark: str) -> bool:
    return any(is_decimal_mark_proof(text, mark) for text in texts)


def _is_mark_certain(
    column: Column, numbers: PlainNumbers, decimal: str | None, table_marks: set[str]
) -> bool:
    """Return whether `numbers` has the right decimal mark, without a pass over all of the column's texts."""
    if not numbers.decimal or decimal:
        return numbers.decimal in ("", decimal)
    if _is_mark_proven(column.head_texts, numbers.decimal):
        return True
    if numbers.decimal == "," or "," in table_marks:
        return table_marks == {numbers.decimal} == {","}
    large_values = numbers.values[np.abs(numbers.values) >= 100]
    return not len(large_values) or bool((large_values % 1).any())  # See `_may_group_thousands`.


def _choose_decimal_mark(column: Column, table_marks: set[str]) -> str:
    """Return the mark that the column proves, or else the table. Without proof, a point is decimal."""
    texts = column.counts
    joined_texts = "".join(texts)
    if "," not in joined_texts and "." not in joined_texts:
        return "."
    column_marks = {mark for mark in ".," if _is_mark_proven(texts, mark)}
    if "," not in joined_texts and not column_marks and table_marks != {","} and _may_group_thousands(texts):
        raise _make_mark_error(column, ".")
    for marks in (column_marks, table_marks):
        if len(marks) == 1:
            return min(marks)
    if any("," in text and is_number(text) for text in texts):
        raise _make_mark_error(column, ",")
    return "."


def _may_group_thousands(texts: Collection[str]) -> bool:
    """Return whether values are like 735, 1.065 and 990, where 1.065 as a decimal would be an outlier."""
    if not all(_THOUSANDS_PATTERN.fullmatch(text) for text in texts if "." in text):
        return False
    digit_counts = [len(text.lstrip("-")) for text in texts if "." not in text]
    return max(digit_counts, default=0) == 3 and 2 * digit_counts.count(3) > len(digit_counts)


def _make_mark_error(column: Column, mark: str) -> ValueError:
    text = next(text for text in column.counts if mark in text and is_number(text))
    return column.make_error(
        text,
        f"the {mark!r} in {quote_text(text)}, in column {quote_text(column.name)}, may be a decimal mark or "
        "a thousands separator.",
        f"Name the decimal mark: {format_option('decimal', ',')} or {format_option('decimal', '.')}",
    )
