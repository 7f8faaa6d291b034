"""Excel and OpenDocument workbooks. Numbers, dates and times keep their cell type."""

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from operator import itemgetter
from typing import cast
from xml.etree import ElementTree

from python_calamine import (
    CalamineError,
    CalamineWorkbook,
    MergedCellsNotSupported,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from knnkit.io import limits
from knnkit.io.compression import DECOMPRESSION_ERRORS, ZIP_MAGIC
from knnkit.io.errors import FileError, PathLike, format_option
from knnkit.io.options import Options, find_column
from knnkit.io.schema import FileSchema
from knnkit.io.tables.column import Table, make_column
from knnkit.io.tables.raw_table import RawTable, is_filled
from knnkit.utils.formatting import format_list, quote_text

_BYTES_PER_CELL = 64
_FILLED_CELL_PATTERN = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,9})([0-9]{1,12})"[^>]*(?<!/)>')
_ODS_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"

type SheetRows = list[list[object]]
type CellRange = tuple[tuple[int, int], tuple[int, int]]  # The first and the last (row, column), from 0.


def read_workbook(path: PathLike, content: bytes, options: Options, schema: FileSchema | None) -> Table:
    """Read the sheet that `options` names, or the one visible sheet with a table. Row numbers are lines."""
    try:
        if content.startswith(ZIP_MAGIC):
            _check_sheet_sizes(path, content)
        book = CalamineWorkbook.from_filelike(io.BytesIO(content))
        sheets = {name: _read_sheet(book, name, content) for name in _select_sheet_names(path, book, options)}
    except (CalamineError, ElementTree.ParseError, *DECOMPRESSION_ERRORS) as error:
        problem = f"this is not a readable workbook ({error}). Save it again, without a password."
        raise FileError(path, problem) from error
    names = [name for name, (rows, _) in sheets.items() if any(map(is_filled, rows))]
    names = [name for name in names if _has_table(sheets[name][0])] or names
    if len(names) > 1:
        problem = f"several sheets hold tables: {format_list(map(quote_text, names))}."
        raise FileError(path, f"{problem} Name one with {format_option('sheet')}.")
    rows, first_line = sheets[names[0]] if names else ([], 1)
    raw_table = RawTable(path, lambda: enumerate(rows, first_line), options, schema)
    cells_by_column = zip(*(row for _, row in raw_table.iterate_data_rows()), strict=True)
    columns = [
        make_column(name, cells, raw_table.make_row_error, options.get_na_values())
        for name, cells in zip(raw_table.names, cells_by_column, strict=True)
    ]
    table = raw_table.make_table(columns)
    table.notes.insert(0, f"Sheet {quote_text(names[0])}.")
    return table


def _select_sheet_names(path: PathLike, book: CalamineWorkbook, options: Options) -> list[str]:
    if options.sheet is not None:
        return [book.sheet_names[find_column(path, book.sheet_names, options.sheet, "sheet")]]
    return [
        sheet.name
        for sheet in book.sheets_metadata
        if sheet.visible == SheetVisibleEnum.Visible and sheet.typ == SheetTypeEnum.WorkSheet
    ]


def _has_table(rows: SheetRows) -> bool:
    return len(rows[0]) > 1 and len(list(islice(filter(is_filled, rows), 2))) > 1


def _check_sheet_sizes(path: PathLike, content: bytes) -> None:
    """Check first, because calamine allocates a sheet's bounding box, and aborts the process on failure."""
    archive = zipfile.ZipFile(io.BytesIO(content))
    for name in archive.namelist():
        if "worksheets/" in name and (references := _FILLED_CELL_PATTERN.findall(archive.read(name))):
            last_column = max(set(map(itemgetter(0), references)), key=lambda text: (len(text), text))
            column_count = 0
            for letter in last_column:
                column_count = column_count * 26 + letter - ord("A") + 1
            row_count = max(map(int, set(map(itemgetter(1), references))))
            limits.check_table_size(path, row_count, column_count, _BYTES_PER_CELL)


def _read_sheet(book: CalamineWorkbook, name: str, content: bytes) -> tuple[SheetRows, int]:
    """Return a sheet's used range, with merged cells filled, and the 1-based number of its first row."""
    try:
        sheet = book.get_sheet_by_name(name, load_merged_cells=True)
        merged_ranges = sheet.merged_cell_ranges
    except MergedCellsNotSupported:
        sheet = book.get_sheet_by_name(name, load_merged_cells=False)
        merged_ranges = list(_iterate_ods_merged_ranges(content, name))
    rows = cast(SheetRows, sheet.to_python(skip_empty_area=True, empty_as_none=True))
    row_offset, column_offset = sheet.start or (0, 0)
    for (top, left), (bottom, right) in merged_ranges:
        if top >= row_offset and left >= column_offset:
            merged_rows = rows[top - row_offset : bottom - row_offset + 1]
            _fill_range(merged_rows, slice(left - column_offset, right - column_offset + 1))
    return rows, row_offset + 1


def _fill_range(rows: SheetRows, columns: slice) -> None:
    """Copy the first cell of a merged range to its other cells, unless it is a title across columns."""
    if not rows or not (cells := rows[0][columns]):
        return
    if len(cells) > 1 and not is_filled([*rows[0][: columns.start], *rows[0][columns.stop :]]):
        return
    for row in rows:
        row[columns] = [cells[0]] * len(cells)


def _iterate_ods_merged_ranges(content: bytes, sheet_name: str) -> Iterator[CellRange]:
    """Yield the merged ranges of an OpenDocument sheet, which calamine does not report."""

    def get_count(element: ElementTree.Element, name: str) -> int:
        value = element.get(f"{_ODS_NAMESPACE}number-{name}", "1")
        return int(value) if value.isdecimal() else 1

    document = zipfile.ZipFile(io.BytesIO(content)).read("content.xml")
    if b"-spanned" not in document:
        return
    for sheet in ElementTree.fromstring(document).iter(f"{_ODS_NAMESPACE}table"):
        if sheet.get(f"{_ODS_NAMESPACE}name") != sheet_name:
            continue
        top = 0
        for row in sheet.iter(f"{_ODS_NAMESPACE}table-row"):
            left = 0
            for cell in row:
                last_cell = (
                    top + get_count(cell, "rows-spanned") - 1,
                    left + get_count(cell, "columns-spanned") - 1,
                )
                if last_cell != (top, left):
                    yield (top, left), last_cell
                left += get_count(cell, "columns-repeated")
            top += get_count(row, "rows-repeated")
