"""Weka's ARFF and KEEL's variant of it: attribute declarations, then dense or sparse rows.

Tokens follow Weka's `ArffLoader`: commas and whitespace separate them, "%" starts a comment, quoted text has
backslash escapes, and only an unquoted "?" is a missing value.
"""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from knnkit.io import limits
from knnkit.io.compression import count_lines
from knnkit.io.errors import FileError, PathLike
from knnkit.io.options import Options
from knnkit.io.tables.column import Column, Table, make_unique_names, transpose_rows
from knnkit.io.tables.dates import convert_to_dates
from knnkit.io.tables.numbers import convert_to_numbers
from knnkit.utils.arrays import Array
from knnkit.utils.formatting import format_count, format_list, quote_text

_TOKEN_PATTERN = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|%.*|[^\0- ,%'"{}]+|[{}'"]""")
_SPECIAL_CHARACTER_PATTERN = re.compile(r"""[%'"{}]""")
_ESCAPE_PATTERN = re.compile(r"\\([0-3][0-7]{2}|[0-7]{1,2}|.)")
_ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_MISSING_TOKENS = ("?", "<null>")  # The second is KEEL's.
_DATE_FIELD_PATTERN = re.compile(r"'((?:[^']|'')*)'|([A-Za-z])\2*|%")
# Java's SimpleDateFormat letters as strptime directives. The longest key that starts a field applies.
_DATE_DIRECTIVES = {
    "y": "%Y", "yy": "%y", "yyy": "%Y", "M": "%m", "MMM": "%b", "MMMM": "%B", "d": "%d", "D": "%j",
    "E": "%a", "EEEE": "%A", "H": "%H", "h": "%I", "K": "%I", "m": "%M", "s": "%S", "S": "%f",
    "a": "%p", "z": "%Z", "Z": "%z", "X": "%z",
}  # fmt: skip


@dataclass
class _Attribute:
    name: str
    type: str  # "numeric", "nominal", "string" or "date".
    nominal_tokens: Sequence[str] = ()
    date_format: str | None = None  # None is ISO 8601.

    @property
    def default_token(self) -> str:
        """The value of an attribute that a sparse row omits."""
        if self.type == "nominal" and self.nominal_tokens:
            return self.nominal_tokens[0]
        return "0" if self.type == "numeric" else "?"


def read_arff(path: PathLike, content: bytes, options: Options) -> Table:
    """Read UTF-8 ARFF text. Every column has its declared type."""
    lines = _iterate_token_lines(path, content)
    attributes, inputs, outputs = _parse_header(path, lines)
    limits.check_table_size(path, count_lines(content) - len(attributes), len(attributes))
    defaults = [attribute.default_token for attribute in attributes]
    line_numbers: list[int] = []
    notes: list[str] = []

    def iterate_rows() -> Iterator[list[str]]:
        for line, tokens in lines:
            if len(tokens) > 3 and tokens[-3] == "{" and tokens[-1] == "}":
                notes[:] = ["Instance weights are ignored."]
                del tokens[-3:]
            line_numbers.append(line)
            yield _parse_row(path, line, tokens, defaults)

    def make_row_error(row_index: int, problem: str, remedy: str) -> FileError:
        return FileError(path, f"{problem} {remedy}", line_numbers[row_index])

    names = make_unique_names(attribute.name for attribute in attributes)
    columns = []
    for name, attribute, tokens in zip(
        names, attributes, transpose_rows(iterate_rows(), len(names)), strict=False
    ):
        column = Column(name, make_row_error, _decode_tokens(tokens))
        columns.append(_apply_declaration(column, attribute))
        columns[-1].na_values = options.get_na_values()
    return Table(
        path,
        columns,
        notes=notes,
        declared_label=outputs[0] if outputs else None,
        metadata_names=[name for name in names if name not in inputs] if inputs else outputs,
    )


def _iterate_token_lines(path: PathLike, content: bytes) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the tokens of each line that has any. Quoted tokens keep their quotes."""
    for line, text in enumerate(io.TextIOWrapper(io.BytesIO(content), encoding="utf-8"), 1):
        if text.isascii() and not _SPECIAL_CHARACTER_PATTERN.search(text):
            tokens = text.replace(",", " ").split()
        else:
            tokens = _TOKEN_PATTERN.findall(text)
            if tokens and tokens[-1].startswith("%"):
                tokens.pop()
            if "'" in tokens or '"' in tokens:
                raise FileError(
                    path, "a quote is never closed. Close it, or escape it with a backslash.", line
                )
        if tokens:
            yield line, tokens


def _parse_header(
    path: PathLike, lines: Iterator[tuple[int, list[str]]]
) -> tuple[list[_Attribute], list[str], list[str]]:
    """Consume the lines up to "@data". Return the attributes, and the names of KEEL's inputs and outputs."""
    attributes = []
    inputs: list[str] = []
    outputs: list[str] = []
    for line, (keyword, *arguments) in lines:
        match keyword.lower():
            case "@relation":
                pass
            case "@attribute" if len(arguments) > 1:
                attributes.append(_parse_attribute(path, line, arguments))
            case "@inputs" | "@input":
                inputs += map(_unquote, arguments)
            case "@outputs" | "@output":
                outputs += map(_unquote, arguments)
            case "@data" if attributes and not arguments:
                return attributes, inputs, outputs
            case _:
                text = quote_text(" ".join([keyword, *arguments]))
                problem = f"expected '@attribute NAME TYPE' or '@data', got {text}."
                raise FileError(path, f"{problem} Correct the line.", line)
    raise FileError(path, "there is no '@data' line. Check that the file was saved completely.")


def _parse_attribute(path: PathLike, line: int, tokens: list[str]) -> _Attribute:
    name = _unquote(tokens[0])
    type_name = _unquote(tokens[1]).lower().partition("[")[0]  # KEEL appends a range: real[0, 1].
    if type_name == "{" and tokens[-1] == "}":
        return _Attribute(name, "nominal", nominal_tokens=tokens[2:-1])
    if type_name in ("numeric", "real", "integer"):
        return _Attribute(name, "numeric")
    if type_name == "date" and len(tokens) > 2:
        return _Attribute(name, "date", date_format=_convert_date_format(path, line, _unquote(tokens[2])))
    if type_name in ("string", "date"):
        return _Attribute(name, type_name)
    raise FileError(
        path,
        f"the type of attribute {quote_text(name)} must be numeric, real, integer, string, date or "
        f"{{value, ...}}, got {quote_text(' '.join(tokens[1:]))}. Put quotes around a name with spaces, and "
        "flatten a relational attribute.",
        line,
    )


def _convert_date_format(path: PathLike, line: int, java_format: str) -> str:
    def convert_field(match: re.Match[str]) -> str:
        if not match[2]:
            literal = match[0] if match[1] is None else match[1].replace("''", "'") or "'"
            return literal.replace("%", "%%")
        if not (keys := [key for key in _DATE_DIRECTIVES if match[0].startswith(key)]):
            problem = f"the date format {quote_text(java_format)} has the unsupported field {match[0]!r}."
            raise FileError(path, f"{problem} Write the dates as yyyy-MM-dd HH:mm:ss.", line)
        return _DATE_DIRECTIVES[max(keys, key=len)]

    return _DATE_FIELD_PATTERN.sub(convert_field, java_format)


def _parse_row(path: PathLike, line: int, tokens: list[str], defaults: list[str]) -> list[str]:
    if tokens[0] != "{":
        if len(tokens) == len(defaults):
            return tokens
        raise FileError(
            path,
            f"the row has {format_count(len(tokens), 'value')}, and the header declares "
            f"{format_count(len(defaults), 'attribute')}. Write ? for a missing value, and put quotes around "
            "a value with spaces or commas.",
            line,
        )
    index_tokens = tokens[1:-1:2]
    if tokens[-1] == "}" and len(tokens) % 2 == 0 and all(map(str.isdecimal, index_tokens)):
        indices = [int(token[:12]) for token in index_tokens]
        if len(set(indices)) == len(indices) and max(indices, default=0) < len(defaults):
            row = defaults.copy()
            for index, token in zip(indices, tokens[2:-1:2], strict=True):
                row[index] = token
            return row
    problem = f"a sparse row must be {{index value, ...}}, with distinct indices below {len(defaults)}."
    raise FileError(path, problem, line)


def _unquote(token: str) -> str:
    def decode_escape(match: re.Match[str]) -> str:
        return chr(int(match[1], 8)) if match[1][0] in "01234567" else _ESCAPES.get(match[1], match[1])

    return _ESCAPE_PATTERN.sub(decode_escape, token[1:-1]) if token[0] in "'\"" else token


def _decode_tokens(tokens: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return the values of one attribute's tokens, with null for missing ones."""
    values = pc.if_else(pc.is_in(tokens, pa.array(_MISSING_TOKENS)), pa.scalar(None, tokens.type), tokens)
    if not pc.any(pc.or_(pc.starts_with(tokens, "'"), pc.starts_with(tokens, '"'))).as_py():
        return values
    encoded = pc.dictionary_encode(values).combine_chunks()
    distinct_values = pa.array(map(_unquote, encoded.dictionary.to_pylist()), pa.large_string())
    return pa.chunked_array([distinct_values.take(encoded.indices)])


def _apply_declaration(column: Column, attribute: _Attribute) -> Column:
    """Return a column of text cells with its declared type. Raises FileError for a value that lacks it."""
    if attribute.type == "numeric":
        values = convert_to_numbers(column, ".", set())
    elif attribute.type == "date":
        values = _parse_dates(column, attribute.date_format)
        if "%y" in (attribute.date_format or ""):  # The century is chosen later, as for any text column.
            texts = pa.array(pd.DatetimeIndex(values).strftime("%d %b %y %H:%M:%S.%f"), pa.large_string())
            return Column(column.name, column.make_row_error, pa.chunked_array([texts]), source=column)
    elif attribute.type == "nominal":
        column.declared_type = "nominal"
        _check_nominal_values(column, list(map(_unquote, attribute.nominal_tokens)))
        return column
    else:
        column.declared_type = "string"
        return column
    typed_cells = pa.chunked_array([pa.array(values)])
    return Column(column.name, column.make_row_error, typed_cells=typed_cells, source=column)


def _check_nominal_values(column: Column, declared_values: list[str]) -> None:
    if undeclared_values := column.counts.keys() - declared_values:
        text = min(undeclared_values, key=column.texts.index)
        raise column.make_error(
            text,
            f"attribute {quote_text(column.name)} must be one of its declared values "
            f"({format_list(map(quote_text, declared_values))}), got {quote_text(text)}.",
            "Correct the value, or declare it.",
        )


def _parse_dates(column: Column, date_format: str | None) -> Array:
    if date_format is None:
        return convert_to_dates(column, None)
    texts = pd.Index(column.texts, object)
    try:
        # Java ignores text after a date, such as a zone that the format lacks.
        dates = pd.to_datetime(texts, format=date_format, exact=False, utc=True, errors="coerce")
    except ValueError, re.PatternError:  # The format repeats a field, for example.
        dates = pd.DatetimeIndex([None] * len(texts), tz="UTC")
    if len(invalid_texts := texts[dates.isna() & (texts != "")]):
        raise column.make_error(
            invalid_texts[0],
            f"attribute {quote_text(column.name)} must hold dates in its declared format ({date_format}), "
            f"got {quote_text(invalid_texts[0])}.",
            "Correct the value or the format.",
        )
    return dates.tz_localize(None).to_numpy("datetime64[us]")[column.codes]
