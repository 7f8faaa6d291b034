"""Delimited text: values separated by tabs, semicolons, commas, bars or spaces.

Python's `csv` module defines the result, and gives the line numbers for errors. Arrow splits the text
instead, in parallel, if all data rows have one width.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial, reduce
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from knnkit.io import limits
from knnkit.io.compression import count_lines
from knnkit.io.errors import FileError, PathLike
from knnkit.io.options import Options, normalize_name
from knnkit.io.schema import FileSchema
from knnkit.io.tables.column import Column, Table, transpose_rows
from knnkit.io.tables.raw_table import RawTable, is_filled
from knnkit.io.text import is_number
from knnkit.utils.parallel import map_chunks

if TYPE_CHECKING:
    from _csv import Reader

_DELIMITERS = "\t;,| "  # In order of preference.
_NO_DELIMITER = "\x1f"
_SAMPLE_LINES = 100
_SAMPLE_CHARACTERS = 1 << 20
_BLOCK_BYTES = 1 << 22
_MAX_BLOCK_BYTES = 2**31 - 8  # Arrow's block size is an int32.
_WIDE_COLUMN_COUNT = 400  # Blocks grow with the width, because each column of a block has a fixed cost.
_DELIMITER_HINT_PATTERN = re.compile(r'"?sep=(.)"?\s*')  # Excel's first line.
_DOUBLE_QUOTED_PATTERN = re.compile(r'"[^"]*"')
# A field that starts with a quote, and does not end with its closing quote.
_LITERAL_QUOTE_PATTERN = re.compile(rb'"(?<![^\t\r\n]")(?:[^"]|"")*+(?:"(?=[ ]*(?:[\t\r\n]|\Z))|("|\Z))')


class _Dialect(NamedTuple):
    delimiter: str  # A space stands for any run of spaces and tabs.
    quote: str | None = '"'
    escape: str | None = None


def read_delimited(path: PathLike, content: bytes, options: Options, schema: FileSchema | None) -> Table:
    """Split UTF-8 text into columns. `schema` is that of the training file, if these are new rows."""
    dialect = _detect_dialect(content, options, schema)
    raw_table = RawTable(path, partial(_iterate_rows, path, content, dialect), options, schema)
    limits.check_table_size(path, count_lines(content), len(raw_table.names))
    cells = _split_with_arrow(raw_table, content, dialect)
    if cells is None:
        cells = transpose_rows((row for _, row in raw_table.iterate_data_rows()), len(raw_table.names))
    columns = [
        Column(name, raw_table.make_row_error, text_cells, na_values=options.get_na_values())
        for name, text_cells in zip(raw_table.names, cells, strict=False)
    ]
    return raw_table.make_table(columns)


def _detect_dialect(content: bytes, options: Options, schema: FileSchema | None) -> _Dialect:
    sample = _sample_lines(content)
    delimiters = options.delimiter or _DELIMITERS
    if options.delimiter is None and sample:
        if match := _DELIMITER_HINT_PATTERN.fullmatch(sample[0]):
            delimiters = match[1] if match[1].isascii() and match[1] not in "\"'" else delimiters
        elif schema is not None and _is_single_column(sample[0], schema):
            delimiters = _NO_DELIMITER
    dialects = [_detect_quoting(content, sample, delimiter) for delimiter in delimiters]
    dialect = max(dialects, key=partial(_score_dialect, sample))
    # Many writers of tab-separated text, or of one message per line, never quote.
    if dialect in (_Dialect("\t"), _Dialect(_NO_DELIMITER)) and any(
        match[1] is not None for match in _LITERAL_QUOTE_PATTERN.finditer(content)
    ):
        return dialect._replace(quote=None)
    return dialect


def _is_single_column(first_line: str, schema: FileSchema) -> bool:
    """Return whether new rows hold only the model's one feature, whose values may have commas and spaces."""
    if schema.features is None or len(schema.features) > 1:
        return False
    if normalize_name(first_line.replace('"', "")) == normalize_name(schema.features[0]):
        return True
    # A first line without the feature's name is a message, unless it has the label beside it.
    first_cells = {normalize_name(cell.strip('"')) for cell in re.split("[\t;,|]", first_line.strip())}
    known_cells = set(map(normalize_name, [*schema.features, *schema.spellings]))
    return bool(schema.free_text_columns) and "\t" not in first_line and first_cells.isdisjoint(known_cells)


def _detect_quoting(content: bytes, sample: list[str], delimiter: str) -> _Dialect:
    """Choose a single quote if it encloses values, and no value starts with another or unclosed quote."""
    boundary = r"\s" if delimiter == " " else re.escape(delimiter) + r"\n"
    start = rf"(?<![^{boundary}]) *"
    text = "".join(sample)
    if "'" not in text:
        return _Dialect(delimiter)
    value = r"'(?:(?:\\.|[^'\n])*+|(?:[^'\n]|'')*+)'"
    remainder, quoted_count = re.subn(rf"{start}{value} *(?![^{boundary}])", "", text)
    if not quoted_count or re.search(rf"{start}['\"]", remainder):
        return _Dialect(delimiter)
    # Weka and MySQL write 'it\'s'. At the end of a value, as in 'C:\', a backslash is literal.
    has_escapes = re.search(rf"\\' *+[^{re.escape(delimiter)}\r\n]".encode(), content)
    return _Dialect(delimiter, "'", "\\" if has_escapes else None)


def _score_dialect(sample: list[str], dialect: _Dialect) -> tuple[float, float]:
    """Return the number of rows with the most frequent width, and the fraction of their cells in numbers."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(_make_reader(sample, dialect))
    width_counts = Counter(len(row) for row in reversed(rows) if len(row) > 1)
    if not width_counts:
        return 0, 0
    column_count, row_count = width_counts.most_common(1)[0]
    texts = [text.strip() for row in rows[-20:] if len(row) == column_count for text in row[:200]]
    if dialect.delimiter == " " and (2 * row_count <= len(rows) or _has_other_delimiter(texts, sample[-1])):
        return -1, 0
    return row_count, sum(map(is_number, texts)) / max(len(texts), 1)


def _has_other_delimiter(texts: list[str], line: str) -> bool:
    """Return whether splitting at spaces left delimiters that are neither in numbers nor in quotes."""
    unquoted_line = _DOUBLE_QUOTED_PATTERN.sub("", line)
    return any(
        delimiter in unquoted_line and any(delimiter in text and not is_number(text) for text in texts)
        for delimiter in ",;|"
    )


def _sample_lines(content: bytes) -> list[str]:
    sample = []
    character_count = 0
    for line in islice(filter(str.strip, _iterate_lines(content)), _SAMPLE_LINES):
        sample.append(line)
        character_count += len(line)
        if character_count > _SAMPLE_CHARACTERS and len(sample) > 4:
            break
    return [line for line in sample if not line.startswith("#")] or sample


def _iterate_lines(content: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8")


def _make_reader(lines: Iterable[str], dialect: _Dialect) -> Reader:
    if dialect.delimiter == " ":
        lines = (line.strip().replace("\t", " ") + "\n" for line in lines)
    else:
        lines = (line if line.strip(" \n") else "\n" for line in lines)
    return csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quotechar=dialect.quote,
        escapechar=dialect.escape,
        skipinitialspace=True,
    )


def _iterate_rows(path: PathLike, content: bytes, dialect: _Dialect) -> Iterator[tuple[int, list[str]]]:
    """Yield each row that is neither a blank line nor a comment, with its line number."""
    # The reader treats the end of the file as a closing quote. An extra blank line reveals that.
    reader = _make_reader(chain(_iterate_lines(content), ["\n"]), dialect)
    row: list[str] = []
    line = 1
    next_line = 1
    recent_widths = (0, -1)
    with suppress(csv.Error):
        for row in reader:
            line = next_line
            next_line = reader.line_num + 1
            if row and (dialect.delimiter == _NO_DELIMITER or not _is_comment(row, recent_widths)):
                if is_filled(row):
                    recent_widths = (recent_widths[1], len(row))
                yield line, row
        if not row:
            return
        next_line = line
    problem = f"a quote is never closed, or a value has more than {csv.field_size_limit():,} characters."
    raise FileError(path, f"{problem} Close the quote, or shorten the value.", next_line)


def _is_comment(row: list[str], recent_widths: tuple[int, int]) -> bool:
    if len(row) == 1 and row[0].startswith("```"):  # The fence of a table that was pasted from Markdown.
        return True
    # A row of the table's width is data: "#1" and "#ff0000" are values.
    return row[0].startswith("#") and recent_widths[0] == recent_widths[1] != len(row)


def _split_with_arrow(raw_table: RawTable, content: bytes, dialect: _Dialect) -> list[pa.ChunkedArray] | None:
    """Return the columns, or None for a comment, a row of another width, an escape or an unpaired quote."""
    column_count = len(raw_table.head[0])
    is_ragged = any(len(row) != column_count for row in raw_table.head)
    if is_ragged or dialect.escape or column_count < max(2, raw_table.required_width):
        return None
    first_line, _ = next(raw_table.iterate_data_rows())
    line_breaks = islice(re.finditer(rb"\r\n?|\n", content), first_line - 1)
    start = max((match.end() for match in line_breaks), default=0)
    block_bytes = _BLOCK_BYTES * (1 + column_count // _WIDE_COLUMN_COUNT)
    if not (spans := _split_blocks(content, start, block_bytes, dialect)):
        return None

    def parse(index: int, _: int) -> pa.Table:
        return _parse_block(content[spans[index]], column_count, dialect)

    try:
        table = pa.concat_tables(map_chunks(parse, len(spans), 1, title="Reading"))
    except pa.ArrowInvalid:
        return None
    if any(column.null_count < len(column) for column in table.columns[len(raw_table.names) :]):
        return None
    if all(column.null_count for column in table.columns):
        has_value = reduce(pc.or_, map(pc.is_valid, table.columns)).to_numpy()
        if raw_table.keeps_empty_rows:
            has_value = np.logical_or.accumulate(has_value[::-1])[::-1]
        table = table.filter(has_value)
    return table.columns


def _split_blocks(content: bytes, start: int, block_bytes: int, dialect: _Dialect) -> list[slice] | None:
    """Return spans of about `block_bytes` that end at line breaks outside quotes, or None."""
    spans = []
    quote = (dialect.quote or "\0").encode()
    while start < len(content):
        stop = content.find(b"\n", start + block_bytes) + 1 or len(content)
        quote_count = content.count(quote, start, stop) if content.find(quote, start, stop) >= 0 else 0
        while quote_count % 2 and (closing := content.find(quote, stop)) >= 0:
            stop = content.find(b"\n", closing) + 1 or len(content)
            quote_count += content.count(quote, closing, stop)
        if quote_count % 2 or stop - start > _MAX_BLOCK_BYTES:
            return None
        spans.append(slice(start, stop))
        start = stop
    return spans


def _parse_block(block: bytes, column_count: int, dialect: _Dialect) -> pa.Table:
    block = _remove_padding(block, dialect)
    names = list(map(str, range(column_count)))
    return pyarrow.csv.read_csv(
        pa.BufferReader(block),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(block) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=dialect.delimiter, quote_char=dialect.quote or False, newlines_in_values=True
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


def _remove_padding(block: bytes, dialect: _Dialect) -> bytes:
    """Return `block` with LF line breaks, and without the spaces that the `csv` reader skips."""
    if b"\r" in block:
        block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    is_space_delimited = dialect.delimiter == " "
    if not is_space_delimited and b" " not in block:
        return block
    codes = np.frombuffer(b"\n" + block + b"\n", np.uint8).copy()
    is_blank = codes == ord(" ")
    if is_space_delimited:
        is_blank |= codes == ord("\t")
    offsets = np.flatnonzero(is_blank)
    if dialect.quote and dialect.quote.encode() in block:
        quote_offsets = np.flatnonzero(codes == ord(dialect.quote))
        offsets = offsets[quote_offsets.searchsorted(offsets) % 2 == 0]
    if is_space_delimited:
        # The last blank of a run is the delimiter, unless the run starts or ends a line.
        codes[offsets] = ord(" ")
        is_padding = is_blank[offsets + 1] | (codes[offsets + 1] == ord("\n"))
    else:
        is_padding = np.zeros(len(offsets), bool)
    run_starts = np.maximum.accumulate(np.where(is_blank[offsets - 1], 0, offsets))
    preceding_codes = codes[run_starts - 1]
    is_padding |= (preceding_codes == ord("\n")) | (preceding_codes == ord(dialect.delimiter))
    return (np.delete(codes, offsets[is_padding]) if is_padding.any() else codes).tobytes()
