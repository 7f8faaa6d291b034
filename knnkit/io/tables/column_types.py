"""Type inference and conversion, for the columns of a file and the string columns of a DataFrame alike."""

import re
from collections.abc import Collection, Hashable, Mapping
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from knnkit.io.schema import DEFAULT_FIRST_YEAR
from knnkit.io.tables.column import Column, make_column
from knnkit.io.tables.dates import (
    convert_to_dates,
    detect_day_first,
    detect_first_year,
    has_dates,
    match_date,
)
from knnkit.io.tables.numbers import (
    convert_to_durations,
    convert_to_numbers,
    detect_decimal_marks,
    has_unit_durations,
    is_boolean,
)
from knnkit.io.text import (
    BOOLEANS,
    MISSING_MARKERS,
    get_missing_markers,
    is_na_among_codes,
    is_number,
    match_normalized,
    normalize_text,
    parse_duration,
    parse_unit_duration,
)
from knnkit.utils.arrays import Array
from knnkit.utils.formatting import format_count, format_list, quote_text

_CODE_PATTERN = re.compile(r"[A-Z].*[0-9].*")
_ANNOTATED_NUMBER_PATTERN = re.compile(
    r"\([$€£]?[\d.,]+\)|[\d.,]+-|-?[\d.,]+ [^\d\s]{1,6}|-?\d+[.,]\d+[^\d\s]{1,6}|[$€£][\d.,]+[^\d\s+]{1,6}"
    r"|\d+(?!st|nd|rd|th|[ap]m)[g-z][a-z]{1,3}"  # Not an ordinal, an hour or a hexadecimal code.
)
_HOUSE_NUMBER_PATTERN = re.compile(r"\d+\w?,? ")
TEXT_NAME_PATTERN = re.compile(
    r"(?:.*[_ ])?(?:text|message|review|headline|query|tweet|sentence)s?", re.IGNORECASE
)
_MIN_TEXT_VALUES = 4
_MIN_REPEATED_TEXT_VALUES = 100  # Fewer sentences that repeat are the answers to a question.
_MAX_SCALE_LEVELS = 6
_MIN_WORD_COUNT = 10  # Fewer words among numbers are typing errors.
_MIN_MEASUREMENT_VALUES = 21
_MIN_CODE_LENGTH = 2  # Beside "M" and "F", "NA" is a missing value.
# Mean numbers of words in a column's values.
_MIN_SENTENCE_WORDS = 3
_MAX_NAME_WORDS = 6
_MAX_ADDRESS_WORDS = 14

type ColumnKind = Literal["number", "duration", "date", "category", "free_text"]
type ColumnValues = Array | pd.api.extensions.ExtensionArray


class ColumnType(NamedTuple):
    """The type of a column, with the conventions that its training values proved."""

    kind: ColumnKind
    decimal: str | None = None
    day_first: bool | None = None
    first_year: int = DEFAULT_FIRST_YEAR


def infer_column_type(values: pd.Series) -> ColumnType:
    """Return the type that `read` gives a column with these strings or mixed objects.

    >>> infer_column_type(pd.Series(["1,5", "?", "2"]))
    ColumnType(kind='number', decimal=',', day_first=None, first_year=1969)
    """
    column = _wrap_series(values)
    match kind := infer_kind(column):
        case "number":
            marks = detect_decimal_marks([column])
            return ColumnType(kind, decimal=marks.pop() if len(marks) == 1 else None)
        case "date":
            return ColumnType(
                kind, day_first=detect_day_first([column]), first_year=detect_first_year(column)
            )
    return ColumnType(kind)


def infer_categories(name: str, spellings: list[str]) -> list[str | None] | None:
    """Return the category of each distinct string of a column, with None for a missing value.

    This is a shortcut for a column of short words. For any other, it returns None: use `infer_column_type`.
    """
    texts = list(map(normalize_text, spellings))
    values = set(texts) - MISSING_MARKERS
    if is_na_among_codes(texts, _MIN_CODE_LENGTH) or all(text.lower() in BOOLEANS for text in values):
        return None
    if not all(map(_is_plain_word, values)) or (TEXT_NAME_PATTERN.fullmatch(name) and " " in "".join(values)):
        return None
    return [text if text in values else None for text in texts]


def convert_column(
    values: pd.Series, column_type: ColumnType, categories: Collection[str] | None = None
) -> pd.Series:
    """Return `values` as float64, datetime64, category or str, as `read` converts a column of this type.

    `categories` are the training values of a categorical column. Raises ValueError for an invalid value.
    """
    column = _wrap_series(values)
    converted: ColumnValues
    match column_type.kind:
        case "number":
            marks = detect_decimal_marks([column]) or set(column_type.decimal or "")
            converted = convert_to_numbers(column, None, marks).astype(float, copy=False)
        case "duration":
            converted = convert_to_durations(column).astype(float, copy=False)
        case "date":
            if (day_first := detect_day_first([column])) is None:
                day_first = column_type.day_first
            converted = convert_to_dates(column, day_first, column_type.first_year)
        case "category":
            converted, _ = convert_to_categories(column, categories)
        case _:
            converted = convert_to_strings(column)
    return pd.Series(converted, values.index, name=values.name, copy=False)


def infer_kind(column: Column) -> ColumnKind:
    """Return a column's kind. Converting it then reports any value that does not fit."""
    if column.text_cells is None:
        return "date" if has_dates(column) else "number"
    if column.declared_type == "nominal":
        return "category"
    if column.declared_type is None and has_unit_durations(column):
        return "duration"
    if column.declared_type is None and _has_numbers(column):
        return "number"
    if has_dates(column):
        return "date"
    return "free_text" if is_free_text(column) else "category"


def is_free_text(column: Column) -> bool:
    """Return whether a column holds sentences, as opposed to categories, names or addresses."""
    has_repeats = 2 * len(column.counts) <= column.counts.total()
    if len(column.counts) < (_MIN_REPEATED_TEXT_VALUES if has_repeats else _MIN_TEXT_VALUES):
        return False
    texts = column.sample
    # Chinese and Japanese have no spaces between words.
    if sum(not character.isascii() for text in texts for character in text) > 20 * len(texts):
        return True
    words = [word for text in texts for word in text.split()]
    if TEXT_NAME_PATTERN.fullmatch(column.name) and len(words) > 1.5 * len(texts):
        return True
    is_lower_case = 2 * sum(word[0].islower() for word in words) > len(words)
    min_words = _MIN_SENTENCE_WORDS if is_lower_case and not has_repeats else _MAX_NAME_WORDS + 1
    if len(words) < min_words * len(texts):
        return False
    # An address is short, and starts with a number or has one among capitalized words.
    find_number = _HOUSE_NUMBER_PATTERN.match if is_lower_case else re.compile(r"\d").search
    numbered_count = sum(map(bool, map(find_number, texts)))
    return len(words) > _MAX_ADDRESS_WORDS * len(texts) or numbered_count < 0.9 * len(texts)


def convert_to_categories(
    column: Column, known_values: Collection[str] | None = None, label_case: str | None = None
) -> tuple[pd.Categorical, list[str]]:
    """Return a column as a Categorical with sorted categories, and notes.

    `known_values` are the categories of training. A value that resembles one of them is replaced by it.
    """
    markers = _get_text_markers(column)
    texts = column.texts
    findings = {}
    if known_values is not None:
        known = set(known_values)
        markers -= known
        spellings = column.factorized[0]
        texts = [
            spelling if spelling in known else text for spelling, text in zip(spellings, texts, strict=True)
        ]
        unknown = sorted(set(texts) - known - markers)
        similar = {}
        if unknown and column.declared_type != "nominal":
            similar = match_normalized(unknown, known, label_case)
        texts = [similar.get(text, text) for text in texts]
        findings = {
            "read as the category that they resemble": [
                f"{quote_text(text)} as {quote_text(value)}" for text, value in similar.items()
            ],
            "unknown to training": [quote_text(text) for text in unknown if text not in similar],
        }
    elif "NA" in markers and column.na_values is None and is_na_among_codes(texts, _MIN_CODE_LENGTH):
        markers -= {"NA"}
        findings = {"read as a code, not as a missing value": ["'NA'"]}
    categories = sorted(set(texts) - markers - {""})
    code_by_text = {text: code for code, text in enumerate(categories)}
    codes = np.array([code_by_text.get(text, -1) for text in texts], np.int32)[column.codes]
    notes = [
        f"Values of {quote_text(column.name)} {finding}: {format_list(phrases)}."
        for finding, phrases in findings.items()
        if phrases
    ]
    return pd.Categorical.from_codes(codes, pd.Index(categories, "str"), validate=False), notes


def convert_to_strings(column: Column) -> pd.api.extensions.ExtensionArray:
    """Return a column with the `str` dtype, and NaN for missing values."""
    markers = _get_text_markers(column)
    return pd.array([None if text in markers else text for text in column.texts], "str").take(column.codes)


def make_frame(
    values: Mapping[Hashable, ColumnValues], counted_rows: Array | bool = True
) -> tuple[pd.DataFrame, list[str]]:
    """Return converted columns as a DataFrame, and a note on the missing values in `counted_rows`, a mask."""
    X = pd.DataFrame(values, copy=False)
    missing_counts = {}
    is_incomplete = np.zeros(len(X), bool)
    for name, column_values in values.items():
        if (is_missing := pd.isna(column_values)).any() and (is_missing := is_missing & counted_rows).any():
            missing_counts[name] = int(np.count_nonzero(is_missing))
            is_incomplete |= is_missing
    if not missing_counts:
        return X, []
    names = sorted(missing_counts, key=missing_counts.__getitem__, reverse=True)
    total = format_count(sum(missing_counts.values()), "missing value")
    details = format_list(f"{quote_text(name)} {missing_counts[name]:,}" for name in names)
    return X, [f"{total} in {format_count(int(is_incomplete.sum()), 'row')}: {details}."]


def _get_text_markers(column: Column) -> frozenset[str]:
    return column.missing_markers if column.declared_type else get_missing_markers(column.na_values)


@lru_cache(1024)  # The columns of a table often share their values.
def _is_plain_word(text: str) -> bool:
    """Return whether `text` cannot be a number, a date or a sentence."""
    if not text.isascii() or len(text.split()) >= _MIN_SENTENCE_WORDS or parse_unit_duration(text, 2):
        return False
    return not (_is_numeric_text(text) or match_date(text) or _ANNOTATED_NUMBER_PATTERN.fullmatch(text))


def _is_numeric_text(text: str) -> bool:
    return is_number(text) or parse_duration(text) is not None


def _has_numbers(column: Column) -> bool:
    if column.plain_numbers:
        return True
    if not column.counts:  # Under `na_values`, a default marker such as "NULL" can be a category.
        return _get_text_markers(column).issuperset(column.texts)
    if is_boolean(column):
        return True
    # Many values such as "40.9 mm", "(0.5)" or "0.5-" are measurements that need an edit, not ids.
    sample = column.sample
    numeric_count = sum(map(_is_numeric_text, sample))
    annotated_count = sum(
        bool(_ANNOTATED_NUMBER_PATTERN.fullmatch(text)) and not is_number(text) for text in sample
    )
    if len(sample) >= _MIN_MEASUREMENT_VALUES and numeric_count + annotated_count >= 0.9 * len(sample):
        return True
    if not numeric_count:
        return False

    counts = column.counts
    non_numeric_texts = [text for text in counts if not _is_numeric_text(text)]
    if not non_numeric_texts:
        return True
    non_numeric_row_count = sum(counts[text] for text in non_numeric_texts)
    if len(counts) <= _MAX_SCALE_LEVELS:
        is_open_ended = all(is_number(text.removesuffix("+")) for text in non_numeric_texts)  # 1, 2, 3+
        if is_open_ended or non_numeric_row_count >= max(_MIN_WORD_COUNT, counts.total() / 5):  # 2, 4, more
            return False
    code_count = sum(map(bool, map(_CODE_PATTERN.fullmatch, non_numeric_texts)))
    # Tickets such as 113803 and PC 17599.
    if code_count >= max(_MIN_WORD_COUNT, 0.9 * len(non_numeric_texts)):
        return False
    has_mostly_numeric_rows = 2 * non_numeric_row_count <= counts.total()
    return has_mostly_numeric_rows or len(counts) > 4 * len(non_numeric_texts)


def _wrap_series(values: pd.Series) -> Column:
    def make_row_error(row_index: int, problem: str, _: str) -> ValueError:
        return ValueError(
            f"In row {values.index[row_index]}, {problem} Correct the value, or give the column a numeric, "
            "datetime or category dtype before fitting."
        )

    name = str(values.name)
    if isinstance(values.dtype, pd.CategoricalDtype) and values.cat.categories.dtype == "str":
        values = values.astype("str")
    if isinstance(values.dtype, pd.StringDtype):
        return Column(name, make_row_error, text_cells=pa.chunked_array(pa.array(values, pa.large_string())))
    if values.dtype.kind in "biuf":
        return Column(name, make_row_error, typed_cells=pa.chunked_array(pa.array(values)))
    return make_column(name, values.astype(object).where(values.notna(), None).tolist(), make_row_error)
