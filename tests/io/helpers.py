"""Sample tables and assertions for the reader tests."""

import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

from knnkit.io import FileError, read

HEADER = "length,color,mass,kind\n"
BODY = "1.5,red,1200,a\n2.25,café,?,b\n.5,red,30,a\n4,café,41,b\n"
CSV = HEADER + BODY
ROWS = [[1.5, "red", 1200], [2.25, "café", None], [0.5, "red", 30], [4, "café", 41]]
LABELS = ["a", "b", "a", "b"]


def get_rows(data):
    """Return the features of a table as lists, with None for missing values."""
    return data.X.astype(object).where(data.X.notna(), None).to_numpy().tolist()


def make_csv(row_count=30, **make_cells):
    """Return CSV text with a column per function of the row index, then `size` and the label `kind`."""
    columns = {name: list(map(make_cell, range(row_count))) for name, make_cell in make_cells.items()}
    columns.setdefault("size", np.arange(row_count) / 7)
    columns.setdefault("kind", np.resize(["a", "b"], row_count))
    return pd.DataFrame(columns).to_csv(index=False)


def make_workbook(merged_ranges=(), hidden_sheets=(), **rows_by_sheet):
    """Return an xlsx file. `merged_ranges` apply to the last sheet."""
    book = openpyxl.Workbook()
    for name, rows in rows_by_sheet.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
        if name in hidden_sheets:
            sheet.sheet_state = "hidden"
    for cell_range in merged_ranges:
        sheet.merge_cells(cell_range)
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def assert_read_error(path, *fragments, line=None, **options):
    """Assert that `read` raises a FileError whose problem has each fragment, at `line` if it is given."""
    with pytest.raises(FileError) as caught:
        read(path, **options)
    assert [fragment for fragment in fragments if fragment not in caught.value.problem] == [], caught.value
    if line is not None:
        assert caught.value.line == line, caught.value
