"""`RawTable`: the rows of delimited text or of a worksheet, and their conversion to named columns."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from knnkit.io import limits
from knnkit.io.errors import FileError, PathLike, format_option
from knnkit.io.options import Options
from knnkit.io.schema import FileSchema
from knnkit.io.tables.column import Column, Table, format_cell, make_unique_names
from knnkit.io.tables.header import MAX_TITLE_ROWS, HeaderDetector, TextRow, count_used_cells
from knnkit.io.text import is_number, normalize_text
from knnkit.utils.formatting import format_count

# The first rows are read until both counts are reached.
_MIN_HEAD_ROWS = 64
_MIN_HEAD_CELLS = 5000
_MIN_DETECTION_ROWS = 30
_TOTALS_NAMES = ("total", "totals", "grand total")

type Row = Sequence[object]  # Strings, or a worksheet's typed cells with None for empty ones.


class RawTable:
    """Finds the header and the width of a table from its first rows.

    `iterate_rows()` yields each row with its line number, including titles and rows of empty cells. `schema`
    is that of the training file, if these are new rows.

    Attributes
    ----------
    names : list of str
        The unique column names.
    head : list of list of str
        The first data rows.
    required_width : int
        Cells after this many may be absent from a row.
    keeps_empty_rows : bool
        Whether an empty row above a data row is a sample, so that each new row gets its prediction.
    """

    def __init__(
        self,
        path: PathLike,
        iterate_rows: Callable[[], Iterable[tuple[int, Row]]],
        options: Options,
        schema: FileSchema | None,
    ) -> None:
        self.path = path
        self.keeps_empty_rows = schema is not None
        self._iterate_rows = iterate_rows
        rows, line_numbers = _read_head(iterate_rows())
        if not rows:
            raise FileError(path, "the table has no rows. Check that it was saved completely.")
        max_length = max(map(len, rows[:MAX_TITLE_ROWS]))
        limits.check_table_size(path, 1, max_length)
        sample = rows[: max(_MIN_DETECTION_ROWS, _MIN_HEAD_CELLS // max_length)]
        sample = [list(map(normalize_text, row)) for row in sample]
        if markers := set(options.get_na_values() or ()) - {""}:
            sample = [["?" if text in markers else text for text in row] for row in sample]
        detector = HeaderDetector(path, sample, line_numbers, _get_known_names(options, schema))
        start, self.has_header = detector.find_start(options.header)
        self._notes = [f"Skipped {format_count(start, 'line')} above the table."] if start else []
        self.head = rows[start + 1 :] if self.has_header else rows[start:]
        if not self.head:
            problem = "the table has no rows below its header. Check that it was saved completely."
            raise FileError(path, problem, line_numbers[-1])

        row_length = Counter(map(len, self.head)).most_common(1)[0][0]
        if self.has_header:
            names = _parse_column_names(rows[start], self.head, row_length)
            self.required_width = count_used_cells(names)
            self._first_line = line_numbers[start] + 1
        else:
            names = [""] * row_length
            self.required_width = max(count_used_cells(row) for row in self.head if len(row) == row_length)
            self._first_line = line_numbers[start] if start else 1
            self._notes.append("No header: the first row is data.")
        self.names = make_unique_names(names)

    def iterate_data_rows(self) -> Iterator[tuple[int, Row]]:
        """Yield each data row with its line number, cut or padded to the table's width."""
        column_count = len(self.names)
        empty_lines: list[int] = []
        for line, row in self._iterate_rows():
            if line < self._first_line:
                continue
            if not is_filled(row):
                if self.keeps_empty_rows:
                    empty_lines.append(line)
                continue
            while empty_lines:
                yield empty_lines.pop(0), [None] * column_count
            if len(row) != column_count:
                if len(row) < self.required_width or is_filled(row[column_count:]):
                    raise self._make_width_error(line, len(row))
                row = [*row[:column_count], *[None] * (column_count - len(row))]
            yield line, row

    def make_row_error(self, row_index: int, problem: str, remedy: str) -> FileError:
        """Return an error at the line of a data row."""
        line, _ = next(islice(self.iterate_data_rows(), row_index, None))
        return FileError(self.path, f"{problem} {remedy}", line)

    def make_table(self, columns: list[Column]) -> Table:
        """Return the Table of these columns. Raises FileError if the last row holds totals."""
        first = columns[0]
        last_text = "" if first.text_cells is None else normalize_text(first.text_cells[-1].as_py() or "")
        if last_text.strip(" :").lower() in _TOTALS_NAMES and first.counts[last_text] == 1:
            raise self.make_row_error(len(first) - 1, "this row holds totals, not a sample.", "Delete it.")
        return Table(self.path, columns, self.has_header, self._notes)

    def _make_width_error(self, line: int, cell_count: int) -> FileError:
        problem = (
            f"the row has {format_count(cell_count, 'value')}, and the "
            f"{'header' if self.has_header else 'table'} has {format_count(self.required_width, 'column')}."
        )
        if self.has_header and all(len(row) > len(self.names) for row in self.head):
            remedy = (
                f"Name every column in the header, or check the delimiter ({format_option('delimiter')})."
            )
        else:
            remedy = "Write ? for a missing value, and put quotes around a value that holds the delimiter."
        return FileError(self.path, f"{problem} {remedy}", line)


def is_filled(row: Row) -> bool:
    """Return whether any cell holds more than whitespace."""
    for cell in row:  # noqa: SIM110 (`any` is three times slower, and this runs for each row.)
        if cell.strip() if isinstance(cell, str) else cell is not None:
            return True
    return False


def _read_head(numbered_rows: Iterable[tuple[int, Row]]) -> tuple[list[TextRow], list[int]]:
    """Return the first rows that are not empty, as text, and their line numbers."""
    rows: list[TextRow] = []
    line_numbers = []
    for line, row in numbered_rows:
        if is_filled(row):
            rows.append([cell if isinstance(cell, str) else format_cell(cell) for cell in row])
            line_numbers.append(line)
            if len(rows) >= _MIN_HEAD_ROWS and len(rows) * len(row) >= _MIN_HEAD_CELLS:
                break
    return rows, line_numbers


def _get_known_names(options: Options, schema: FileSchema | None) -> Sequence[object]:
    if schema is not None:
        return schema.columns or schema.features or range(schema.width)
    if isinstance(options.label, str) and options.label not in ("first", "last"):
        return [] if is_number(options.label) else [options.label]
    return []


def _parse_column_names(header: TextRow, rows: list[TextRow], row_length: int) -> list[str]:
    names = list(map(normalize_text, header))
    # NumPy writes a header as a comment.
    if names[0] == "#" and len(names) > row_length:
        del names[0]
    elif names[0].startswith("# "):
        names[0] = names[0].removeprefix("#").strip()
    if len(names) == row_length - 1 and _has_row_names(rows):
        names.insert(0, "")
    return names


def _has_row_names(rows: list[TextRow]) -> bool:
    """Return whether rows start with distinct integers or words, which R leaves out of the header."""
    names = [row[0].strip() for row in rows]
    if len(set(names)) < len(names) or not any(row[-1].strip() for row in rows):
        return False
    return all(name.isdecimal() or not is_number(name) for name in names)
