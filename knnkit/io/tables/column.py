"""`Column` and `Table`: a file's cells, before their types are inferred."""

import datetime
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from itertools import batched
from numbers import Real
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from knnkit.io.errors import FileError, PathLike, format_option
from knnkit.io.labels import Labels, count_codes, make_labels
from knnkit.io.options import ColumnName, find_column
from knnkit.io.schema import FileSchema
from knnkit.io.text import MISSING_MARKERS, NUMBER_PATTERN, normalize_text
from knnkit.utils.arrays import Array, Floats
from knnkit.utils.formatting import quote_text
from knnkit.utils.parallel import map_chunks

_HEAD_ROWS = 64
_SAMPLE_SIZE = 1000
_CELLS_PER_TASK = 200_000
_BATCH_CELLS = 1 << 18
_PLAIN_NUMBERS_PATTERN = re.compile(rf"(?:{NUMBER_PATTERN.pattern}\n)++")
_ARROW_TYPES = {
    bool: pa.bool_(),
    float: pa.float64(),
    datetime.datetime: pa.timestamp("us"),
    datetime.timedelta: pa.duration("us"),
}

type Cell = str | bool | float | datetime.datetime | datetime.timedelta | None
# Takes a row index, a problem, and a remedy in terms of the options of `read`.
type ErrorFactory = Callable[[int, str, str], ValueError]


class PlainNumbers(NamedTuple):
    """A text column in which every value is a finite number with no grouping or symbol."""

    values: Floats
    decimal: str  # The decimal mark, or "" if no value has one.


@dataclass(eq=False)
class Column:
    """One column. A cell is in `text_cells` or in `typed_cells`, and is null in the other.

    Either array is None if no cell is in it. Typed cells are numbers, booleans, timestamps without a zone,
    or durations. `declared_type` is set if the file declares the text's type, which excludes numbers.
    """

    name: str
    make_row_error: ErrorFactory
    text_cells: pa.ChunkedArray = None
    typed_cells: pa.ChunkedArray = None
    declared_type: Literal["nominal", "string"] | None = None
    na_values: tuple[str, ...] | None = None
    source: Column | None = None  # The text that `typed_cells` was parsed from, which ids keep.

    def __len__(self) -> int:
        return len(self.typed_cells if self.text_cells is None else self.text_cells)

    @cached_property
    def text_part(self) -> Self:
        """The column without its typed cells."""
        return self if self.typed_cells is None else replace(self, typed_cells=None)

    @cached_property
    def factorized(self) -> tuple[list[str], Array]:
        """The distinct cells exactly as spelled, with "" for null, and each row's index among them."""
        spellings = [""]
        codes = np.zeros(len(self), np.int32)
        for cells in (self.text_cells, self.typed_cells):
            if cells is not None and cells.null_count < len(cells):
                encoded = pc.dictionary_encode(_widen_float16(cells)).combine_chunks()
                codes += encoded.indices.fill_null(-len(spellings)).to_numpy() + len(spellings)
                spellings += _format_cells(encoded.dictionary)
        return spellings, codes

    @property
    def codes(self) -> Array:
        """Each row's index in `texts`."""
        return self.factorized[1]

    @cached_property
    def texts(self) -> list[str]:
        """The spellings of `factorized`, normalized unless the file declares them as nominal values."""
        spellings = self.factorized[0]
        return spellings if self.declared_type == "nominal" else list(map(normalize_text, spellings))

    @cached_property
    def missing_markers(self) -> frozenset[str]:
        """The texts that are missing values for type inference, and among numbers or dates."""
        return (frozenset({""}) if self.declared_type else MISSING_MARKERS).union(self.na_values or ())

    @cached_property
    def counts(self) -> Counter[str]:
        """The number of rows with each text that is not missing."""
        return count_codes(self.texts, self.codes, self.missing_markers)

    @cached_property
    def head_texts(self) -> list[str]:
        """The distinct texts of the first text cells, without missing values."""
        head = self.text_cells[:_HEAD_ROWS]
        if head.null_count == len(head):
            head = self.text_cells.drop_null()[:_HEAD_ROWS]
        texts = map(str.strip, filter(None, dict.fromkeys(head.to_pylist())))
        return [text for text in texts if text not in self.missing_markers]

    @cached_property
    def sample(self) -> list[str]:
        """At most 1,000 of the distinct texts."""
        if self.plain_numbers:
            return self.head_texts
        return list(self.counts)[:: 1 + len(self.counts) // _SAMPLE_SIZE]

    @cached_property
    def plain_numbers(self) -> PlainNumbers | None:
        """The values, if Arrow can parse all cells. It creates no Python string for them."""
        if self.typed_cells is not None or self.declared_type:
            return None
        head = self.head_texts
        if not _PLAIN_NUMBERS_PATTERN.fullmatch("\n".join(head).replace(",", ".") + "\n"):
            return None
        cells = self.text_cells
        marks = [mark for mark in ".," if _has_character(cells, mark)]
        if len(marks) > 1:
            return None
        if marks == [","]:
            cells = pc.replace_substring(cells, ",", ".")
        values = _cast_to_floats(cells, self.missing_markers)
        if values is None or np.isinf(values).any():
            return None
        return PlainNumbers(values, "".join(marks))

    @property
    def is_empty(self) -> bool:
        """Whether every cell is empty."""
        if self.typed_cells is not None:
            return self.typed_cells.null_count == len(self) and self.text_cells is None
        return not self.head_texts and not any(self.texts)

    def make_labels(self, path: PathLike, schema: FileSchema | None = None) -> Labels:
        """Return the column as labels. `schema` is that of the training file, if this is a test file."""
        na_values = self.missing_markers if self.declared_type else self.na_values
        return make_labels(
            path, self.texts, self.codes, na_values, None if schema is None else schema.spellings
        )

    def make_ids(self) -> pd.Series:
        """Return the cells exactly as spelled, with shape (n_samples,)."""
        spellings, codes = (self if self.source is None else self.source).factorized
        return pd.Series(pd.array(spellings, "str").take(codes), name=self.name)

    def make_error(self, text: str, problem: str, remedy: str) -> ValueError:
        """Return an error at the first row that holds `text`."""
        return self.make_row_error(int(np.argmax(self.codes == self.texts.index(text))), problem, remedy)

    def make_type_error(self, text: str, expected: str) -> ValueError:
        """Return the error for a `text` in a column of numbers or dates."""
        return self.make_error(
            text,
            f"column {quote_text(self.name)} must hold {expected}, got {quote_text(text)}.",
            f"Correct the value, or name it in {format_option('na_values')} if it is missing. Or name the "
            f"column in {format_option('drop')}, or in {format_option('text')} if it is categorical.",
        )


@dataclass
class Table:
    """A file's columns, with what the file declares about them."""

    path: PathLike
    columns: list[Column]
    has_header: bool = True
    notes: list[str] = field(default_factory=list)
    declared_label: str | None = None
    # Columns that are no features by declaration, such as a pandas index.
    metadata_names: list[str] = field(default_factory=list)
    # For each column of vectors, its elements. `columns` holds a placeholder.
    vectors: dict[Column, list[Column]] = field(default_factory=dict)
    # For each column that cannot be converted, the reason. `columns` holds a placeholder.
    problems: dict[Column, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.columns or not len(self.columns[0]):
            raise FileError(self.path, "the table has no rows. Check that it was saved completely.")

    def find_column(self, column: ColumnName, option_name: str) -> Column:
        """Return the column that an option names. Raises FileError if there is none."""
        names = [other.name for other in self.columns]
        return self.columns[find_column(self.path, names, column, option_name)]

    def is_blank(self, column: Column) -> bool:
        """Return whether a column has neither a name nor values, as after a trailing delimiter."""
        is_unnamed = column.name.startswith("column ") and column.name[len("column ") :].isdecimal()
        return is_unnamed and column not in self.vectors and column.is_empty

    def expand_vectors(self, columns: Iterable[Column]) -> list[Column]:
        """Return `columns` with each column of vectors replaced by its elements."""
        return [element for column in columns for element in self.vectors.get(column, [column])]

    def check_supported(self, columns: Iterable[Column]) -> None:
        """Raise FileError if one of `columns` cannot be converted."""
        for column in columns:
            if column in self.problems:
                problem = f"column {quote_text(column.name)} {self.problems[column]}."
                raise FileError(self.path, f"{problem} Convert it, or name it in {format_option('drop')}.")


def make_column(
    name: str, cells: Sequence[object], make_row_error: ErrorFactory, na_values: tuple[str, ...] | None = None
) -> Column:
    """Return a column of Python objects, with None for missing values.

    Cells of the most frequent type other than str keep their type, and the others become text.
    """
    types = set(map(type, cells))
    if not types <= {str, float, type(None)}:
        cells = list(map(convert_cell, cells))
        types = set(map(type, cells))
    types.discard(type(None))
    column = Column(name, make_row_error, na_values=na_values)
    if types <= {str}:
        column.text_cells = pa.chunked_array([cells], pa.large_string())
    elif len(types) == 1:
        column.typed_cells = pa.chunked_array([cells], _ARROW_TYPES[types.pop()])
    else:
        type_counts = Counter(map(type, cells))
        main_type = max(_ARROW_TYPES, key=type_counts.__getitem__)
        typed_cells = [cell if type(cell) is main_type else None for cell in cells]
        text_cells = [None if type(cell) is main_type else format_cell(cell) for cell in cells]
        column.typed_cells = pa.chunked_array([typed_cells], _ARROW_TYPES[main_type])
        column.text_cells = pa.chunked_array([text_cells], pa.large_string())
    return column


def transpose_rows(rows: Iterable[Sequence[object]], column_count: int) -> list[pa.ChunkedArray]:
    """Return the columns of rows of strings. Only one batch of rows is held as Python objects."""
    batches = [
        [pa.array(cells, pa.string()) for cells in zip(*batch, strict=True)]
        for batch in batched(rows, max(256, _BATCH_CELLS // column_count), strict=False)
    ]
    return [pa.chunked_array(chunks) for chunks in zip(*batches, strict=True)]


def make_unique_names(names: Iterable[str]) -> list[str]:
    """Return `names` with "column N" for an empty one, and with a suffix for a duplicate."""
    unique_names: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or f"column {number}"
        while name in unique_names:
            name += f" (column {number})"
        unique_names[name] = None
    return list(unique_names)


def parse_in_parallel(columns: Sequence[Column]) -> None:
    """Fill each text column's cached `plain_numbers` or `factorized`. Arrow releases the GIL for both."""
    columns = [column for column in columns if column.typed_cells is None]

    def parse(start: int, stop: int) -> None:
        for column in columns[start:stop]:
            _ = column.plain_numbers or column.factorized

    if columns:
        map_chunks(parse, len(columns), _CELLS_PER_TASK // len(columns[0]), title="Reading")


def convert_cell(cell: object) -> Cell:
    """Return a cell as one of the built-in types of `Cell`. A time with a zone becomes UTC."""
    match cell:
        case None:
            return None
        case bool() | np.bool_():
            return bool(cell)
        case datetime.timedelta() | np.timedelta64():
            return pd.Timedelta(cell).to_pytimedelta()
        case Real() | Decimal():
            return float(cell)
        case datetime.time():
            return datetime.datetime.combine(datetime.date.min, cell, None) - datetime.datetime.min
        case datetime.date() | np.datetime64():
            timestamp = pd.Timestamp(cell)
            return (timestamp.tz_convert(None) if timestamp.tz else timestamp).to_pydatetime(warn=False)
        case _:
            return str(cell)


def format_cell(cell: object) -> str:
    """Return a cell as text, for a name, a label, a category or an id. 3.0 is "3"."""
    match cell:
        case None:
            return ""
        case float() | np.floating():
            if cell.is_integer() and abs(float(cell)) < 2**63:
                return str(int(cell))
            return "" if np.isnan(cell) else str(cell)
        case datetime.datetime():
            return str(cell).removesuffix(" 00:00:00")
        case datetime.timedelta():
            return str(cell).zfill(len("hh:mm:ss"))
        case _:
            return str(cell)


def _format_cells(cells: pa.Array) -> list[str]:
    if pa.types.is_floating(cells.type):
        return list(map(format_cell, cells.to_numpy()))  # NumPy prints a float32 at its own precision.
    if pa.types.is_temporal(cells.type) or pa.types.is_boolean(cells.type):
        return list(map(format_cell, cells.to_pylist()))
    return cells.cast(pa.large_string()).to_numpy(zero_copy_only=False).tolist()


def _widen_float16(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    return cells.cast(pa.float32()) if cells.type == pa.float16() else cells


def _has_character(cells: pa.ChunkedArray, character: str) -> bool:
    """Search the character buffers, which is many times faster than a search in each cell."""
    buffers = (chunk.buffers()[2] for chunk in cells.chunks)
    return any(character.encode() in buffer.to_pybytes() for buffer in buffers if buffer is not None)


def _cast_to_floats(cells: pa.ChunkedArray, missing_markers: Iterable[str]) -> Floats | None:
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()).to_numpy()
    cells = pc.ascii_trim_whitespace(cells)
    is_missing = pc.is_in(cells, pa.array(missing_markers, cells.type))
    with suppress(pa.ArrowInvalid):
        return pc.if_else(is_missing, pa.scalar(None, cells.type), cells).cast(pa.float64()).to_numpy()
    return None
