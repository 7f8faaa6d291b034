import datetime
import io
import zipfile

import openpyxl
import pytest

from knnkit.io import read
from knnkit.utils import memory
from tests.io.helpers import HEADER, LABELS, ROWS, assert_read_error, get_rows, make_workbook

TABLE = [HEADER.strip().split(","), *([*row, label] for row, label in zip(ROWS, LABELS, strict=True))]
OFFSET_TABLE = [["Survey"], [], *([None, *row] for row in TABLE)]


def make_column_workbook(cells):
    return make_workbook(Data=[["x", "kind"], *([cell, "a"] for cell in cells)])


def test_read_workbook_finds_table_below_title(write_file):
    data = read(write_file(make_workbook(Notes=[["Read me"]], Data=OFFSET_TABLE)))

    assert get_rows(data) == ROWS
    assert data.y.tolist() == LABELS


def test_read_workbook_rejects_several_tables(write_file):
    assert_read_error(write_file(make_workbook(One=TABLE, Two=TABLE)), "'One', 'Two'", "sheet=")


def test_read_workbook_skips_hidden_sheet(write_file):
    content = make_workbook(hidden_sheets=["Lists"], Lists=[[1, 2], [3, 4]], Data=TABLE)

    assert get_rows(read(write_file(content))) == ROWS


def test_read_workbook_reads_named_hidden_sheet(write_file):
    content = make_workbook(hidden_sheets=["Data"], Lists=[[1, 2], [3, 4]], Data=TABLE)

    assert get_rows(read(write_file(content), sheet="Data")) == ROWS


def test_read_workbook_fills_merged_cells(write_file):
    rows = [["Survey"], ["x", "z", "kind"], [1, None, "a"], [2, 3, None], [4, 5, "b"]]

    data = read(write_file(make_workbook(merged_ranges=["A1:C1", "A3:B3", "C3:C4"], Data=rows)))

    assert get_rows(data) == [[1, 1], [2, 3], [4, 5]]
    assert data.y.tolist() == ["a", "a", "b"]


def test_read_opendocument_fills_merged_cells(write_file):
    def make_cell(text, attributes=""):
        paragraph = f"<text:p>{text}</text:p>"
        return f'<table:table-cell office:value-type="string" {attributes}>{paragraph}</table:table-cell>'

    rows = [
        make_cell("x") + make_cell("kind"),
        make_cell("1") + make_cell("a", 'table:number-rows-spanned="2"'),
        make_cell("2") + "<table:covered-table-cell/>",
    ]
    prefixes = ("office", "table", "text")
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in prefixes
    )
    sheet = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
            f'<table:table table:name="S">{sheet}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )

    assert read(write_file(content.getvalue())).y.tolist() == ["a", "a"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ([datetime.time(6), datetime.time(18), "12:00"], [0.25, 0.75, 0.5]),
        ([datetime.timedelta(hours=36), None], [1.5, None]),
        ([True, False, None], [1, 0, None]),
        ([1.125, "2,5", "?", "#DIV/0!"], [1.125, 2.5, None, None]),
        ([datetime.date(2024, 2, 1), "2024-03-01"], [datetime.datetime(2024, month, 1) for month in (2, 3)]),
        (["red", 7, "red", "blue"], ["red", "7", "red", "blue"]),
    ],
)
def test_read_workbook_keeps_cell_types(write_file, cells, expected):
    assert get_rows(read(write_file(make_column_workbook(cells)))) == [[value] for value in expected]


def test_read_like_does_not_apply_decimal_comma_to_number_cell(write_file):
    train = read(write_file("x;kind\n0,15;a\n1,25;b\n"))

    assert get_rows(read(write_file(make_column_workbook([1.125])), like=train)) == [[1.125]]


def test_read_workbook_reports_row_of_invalid_cell(write_file):
    content = make_workbook(Data=[*OFFSET_TABLE, [None, "tall", "red", 1, "a"]])

    assert_read_error(write_file(content), "'length'", "'tall'", line=8)


def test_read_workbook_rejects_truncated_file(write_file):
    assert_read_error(write_file(make_workbook(Data=TABLE)[:-40]), "truncated")


def test_read_workbook_rejects_huge_range_before_allocating(write_file, monkeypatch):
    book = openpyxl.Workbook()
    book.active["A1"] = 1
    book.active["XFD1048576"] = 1
    book.save(content := io.BytesIO())
    monkeypatch.setattr(memory, "get_memory_limit", lambda: 10**9)

    assert_read_error(write_file(content.getvalue()), "memory", "1.00 GB")
