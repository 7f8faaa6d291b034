import datetime
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest

from knnkit import Recipe
from knnkit.io import get_schema, read
from tests.io.helpers import CSV, LABELS, ROWS, assert_read_error, get_rows

FRAME = pd.read_csv(io.StringIO(CSV), na_values="?")


def make_parquet(**columns):
    pyarrow.parquet.write_table(pa.table(columns), content := io.BytesIO())
    return content.getvalue()


WRITERS = {
    "pandas Parquet": FRAME.to_parquet,
    "pandas Feather": FRAME.to_feather,
    "Polars Parquet": pl.from_pandas(FRAME).write_parquet,
    "Polars Feather": pl.from_pandas(FRAME).write_ipc,
    "Polars categorical": pl.from_pandas(FRAME).cast({"color": pl.Categorical}).write_ipc,
    "Arrow stream": pl.from_pandas(FRAME).write_ipc_stream,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_read_detects_arrow_format_by_content(tmp_path, writer):
    WRITERS[writer](tmp_path / "data")

    data = read(tmp_path / "data")

    assert get_rows(data) == ROWS
    assert data.y.tolist() == LABELS


@pytest.mark.parametrize(
    ("cells", "dtype", "expected"),
    [
        (pa.array([1.125, 2], pa.float32()), "float32", [1.125, 2]),
        (pa.array([3, 3], pa.int16()), "int16", [3, 3]),
        (pa.array([3, None]), "float64", [3, None]),
        (pa.array([True, None]), "float64", [1, None]),
        (pa.array([Decimal("0.1"), None]), "float64", [0.1, None]),
        (pa.array(["007", "NA"]), "category", ["007", "NA"]),
        (pa.array([datetime.time(6), None]), "float64", [0.25, None]),
        (pa.array([datetime.timedelta(hours=36), None]), "float64", [1.5, None]),
        (pa.array([datetime.date(2024, 2, 1), None]), "datetime64[us]", [pd.Timestamp("2024-02-01"), None]),
        (pa.array([0, None], pa.timestamp("ns", "Asia/Tokyo")), "datetime64[us]", [pd.Timestamp(0), None]),
    ],
)
def test_read_parquet_keeps_column_type(write_file, cells, dtype, expected):
    data = read(write_file(make_parquet(x=cells, kind=["a", "b"])))

    assert data.X["x"].dtype == dtype
    assert get_rows(data) == [[value] for value in expected]


@pytest.mark.parametrize("labels", [["1.1", "1.10"], ["EU", "NA"], ["0", "1"], [0, 1], [False, True]])
def test_read_parquet_keeps_label_type(write_file, labels):
    assert repr(read(write_file(make_parquet(x=[0.5, 1], kind=labels))).y.tolist()) == repr(labels)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_read_parquet_expands_vectors_in_own_dtype(write_file, dtype):
    vectors = np.random.default_rng(0).normal(size=(300, 3)).astype(dtype)

    data = read(write_file(make_parquet(kind=["a", "b"] * 150, embedding=list(vectors))))

    assert data.feature_names == ["embedding[0]", "embedding[1]", "embedding[2]"]
    np.testing.assert_array_equal(data.X.to_numpy(), vectors, strict=True)


def test_read_parquet_reads_null_vector_as_missing_values(write_file):
    data = read(write_file(make_parquet(v=[[1.0, 2.0], None, [3.0, None]], kind=list("aba"))))

    assert get_rows(data) == [[1, 2], [None, None], [3, None]]


@pytest.mark.parametrize("is_fitted_on_frame", [True, False])
def test_read_like_matches_vector_column(write_file, is_fitted_on_frame):
    path = write_file(make_parquet(v=[[0.0, 1.0], [5.0, 9.0]], kind=["a", "b"]))
    X = pd.read_parquet(path)[["v"]] if is_fitted_on_frame else read(path).X
    model = Recipe(n_neighbors=1).fit(X, ["a", "b"])

    assert model.predict(read(path, like=model).X).tolist() == ["a", "b"]


UNSUPPORTED_CELLS = [[[1.0], [1.0, 2.0]], [{"a": 1}, {"a": 2}], [b"a", b"b"], [["a"], ["b"]]]


@pytest.mark.parametrize("cells", UNSUPPORTED_CELLS)
def test_read_parquet_rejects_unsupported_column(write_file, cells):
    assert_read_error(write_file(make_parquet(x=[0.5, 1], other=cells, kind=["a", "b"])), "'other'", "drop=")


def test_read_parquet_drops_unsupported_column(write_file):
    path = write_file(make_parquet(x=[0.5, 1], other=[b"a", b"b"], kind=["a", "b"]))

    assert read(path, drop="other").feature_names == ["x"]


def test_read_parquet_keeps_pandas_categories_of_integers(write_file):
    frame = pd.DataFrame({"code": pd.Categorical([10, 20]), "kind": pd.Categorical([0, 1])})

    data = read(write_file(frame.to_parquet()))

    assert data.X["code"].cat.categories.tolist() == ["10", "20"]
    assert data.y.tolist() == [0, 1]


def test_read_does_not_take_header_for_parquet_magic(write_file):
    assert read(write_file("PAR1,kind\n1,a\n2,b\n")).feature_names == ["PAR1"]


def test_read_parquet_treats_pandas_index_as_id(write_file):
    data = read(write_file(FRAME.set_axis(pd.Index([7, 3, 3, 2**60 + 1], name="ref")).to_parquet()))

    assert get_rows(data) == ROWS
    assert data.ids.tolist() == ["7", "3", "3", str(2**60 + 1)]


def test_read_parquet_reports_row_of_infinite_value(write_file):
    assert_read_error(write_file(make_parquet(x=[1, np.inf], kind=["a", "b"])), "row 2", "'x'", "'inf'")


def test_read_parquet_rejects_truncated_file(write_file):
    assert_read_error(write_file(FRAME.to_parquet()[:-20]), "Parquet")


def test_frame_with_groups_can_be_written_as_parquet(write_file):
    data = read(write_file(CSV), group_column="color")

    assert get_schema(pd.read_parquet(io.BytesIO(data.X.to_parquet()))) == data.schema


@pytest.mark.parametrize("write_frame", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather])
@pytest.mark.parametrize("frequency", ["M", "Q", "D"])
def test_read_converts_period_to_start_time(tmp_path, write_frame, frequency):
    periods = pd.PeriodIndex(["2024-04-01", None], freq=frequency)
    write_frame(pd.DataFrame({"period": periods, "kind": ["a", "b"]}), tmp_path / "data")

    assert get_rows(read(tmp_path / "data")) == [[pd.Timestamp("2024-04-01")], [None]]
