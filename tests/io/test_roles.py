import copy
import pickle

import numpy as np
import pandas as pd
import pytest

from knnkit.io import get_groups, get_times, read, read_split
from tests.io.helpers import CSV, assert_read_error, make_csv

START = pd.Timestamp("2024-01-01")


def make_size(index):
    return index / 7


@pytest.mark.parametrize(
    "columns",
    [
        pytest.param({"anything": lambda i: 1001 + 5 * i}, id="first column"),
        pytest.param({"anything": lambda i: i * 7 % 30}, id="first column, shuffled"),
        pytest.param({"size": make_size, "sample_number": lambda i: 900 - 2 * i}, id="serial name"),
        pytest.param({"size": make_size, "caseID": lambda i: i**2}, id="id name"),
        pytest.param({"size": make_size, "id": lambda i: 2**60 + i}, id="long integers"),
        pytest.param({"anything": lambda i: 1001 + i + i // 4}, id="filtered rows"),
        pytest.param({"anything": lambda i: i - (i == 9)}, id="one repeated number"),
        pytest.param({"size": make_size, "serial": lambda i: "" if i == 5 else i}, id="one missing number"),
        pytest.param({"size": make_size, "S/N": lambda i: i}, id="abbreviation"),
        pytest.param({"size": make_size, "rownum": lambda i: i}, id="joined words"),
        pytest.param({"size": make_size, "CUSTOMERID": lambda i: i**2}, id="upper-case id name"),
        pytest.param({"size": make_size, "user_id": lambda i: i % 20}, id="duplicated rows"),
        pytest.param({"who": lambda i: f"Person {i}"}, id="text"),
    ],
)
def test_read_leaves_out_id(write_file, columns):
    name = list(columns)[-1]

    data = read(write_file(make_csv(**columns)))

    assert data.feature_names == ["size"]
    assert f"Left out as an id: {name!r}." in data.notes
    assert data.ids.tolist() == [str(columns[name](i)) for i in range(30)]
    assert data.times is None


@pytest.mark.parametrize(
    ("row_count", "columns"),
    [
        pytest.param(30, {"size": make_size, "dose": lambda i: 1 + i}, id="not first"),
        pytest.param(19, {"dose": lambda i: 1 + i}, id="few rows"),
        pytest.param(30, {"dose": lambda i: i**2}, id="uneven steps"),
        pytest.param(30, {"dose": lambda i: i // 2}, id="repeats"),
        pytest.param(30, {"size": lambda i: 1 + i}, id="only feature"),
        pytest.param(90, {"store_id": lambda i: i % 25}, id="key of a category"),
        pytest.param(30, {"size": make_size, "cook_time": lambda i: 1 + i}, id="qualified time"),
        pytest.param(30, {"size": make_size, "time": lambda i: i**2}, id="uneven time"),
        pytest.param(30, {"lifetime_value": lambda i: 10**9 + i**2}, id="range of Unix times"),
    ],
)
def test_read_keeps_integer_feature(write_file, row_count, columns):
    assert set(read(write_file(make_csv(row_count, **columns))).feature_names) == {*columns, "size"}


def test_read_keep_option_uses_id_as_feature(write_file):
    assert read(write_file(make_csv(n=lambda i: i)), keep="n").feature_names == ["n", "size"]


def test_read_rejects_table_of_only_ids(write_file):
    assert_read_error(write_file(make_csv(size=lambda i: f"p{i}")), "'size'", "keep=")


TIMESTAMPS = {
    "time of day": START + pd.to_timedelta(np.arange(30) ** 2 * 67 + 1, "min"),
    "days": pd.date_range(START, periods=30),
    "working days": pd.bdate_range(START, periods=30),
    "months, descending": pd.date_range(START, periods=30, freq="MS")[::-1],
}


@pytest.mark.parametrize("name", TIMESTAMPS)
def test_read_returns_timestamp_as_times(write_file, name):
    data = read(write_file(make_csv(when=TIMESTAMPS[name].__getitem__)))

    assert data.feature_names == ["size"]
    assert "Left out as a timestamp: 'when'." in data.notes
    assert list(data.times) == list(TIMESTAMPS[name])


def test_read_combines_date_and_time_columns_into_timestamp(write_file):
    hours = pd.date_range(START, periods=60, freq="h")
    content = make_csv(60, day=lambda i: hours[i].date(), hour=lambda i: hours[i].time())

    data = read(write_file(content))

    assert data.feature_names == ["size"]
    assert list(data.times) == list(hours)


HOURS = pd.date_range(START, periods=24, freq="h")


@pytest.mark.parametrize(
    "columns",
    [
        {"when": lambda i: HOURS[i // 3]},
        {"when": lambda i: HOURS[i % 24]},
        {"time": lambda i: int(HOURS[i // 3].timestamp())},
        {"day": lambda i: HOURS[i % 24].date(), "hour": lambda i: HOURS[i % 24].time()},
    ],
)
def test_read_returns_repeated_hours_as_times(write_file, columns):
    data = read(write_file(make_csv(72, **columns)))

    assert data.feature_names == ["size"]
    assert len(set(data.times)) == 24


@pytest.mark.parametrize(
    ("name", "dates"),
    [
        ("visit", HOURS[:6]),
        ("visit", TIMESTAMPS["days"]),
        ("visit", TIMESTAMPS["time of day"]),
        ("born", HOURS),
    ],
)
def test_read_keeps_other_repeated_dates_as_feature(write_file, name, dates):
    data = read(write_file(make_csv(90, **{name: lambda i: dates[i % len(dates)]})))

    assert data.feature_names == [name, "size"]


def test_read_keeps_unsorted_date_and_time_columns_as_features(write_file):
    content = make_csv(day=lambda i: f"2024-01-0{1 + i % 7}", hour=lambda i: f"10:{10 + i}")

    assert read(write_file(content)).feature_names == ["day", "hour", "size"]


def test_read_returns_unix_time_as_times(write_file):
    data = read(write_file(make_csv(size=make_size, created_at=lambda i: 1_700_000_000 + i**2)))

    assert data.feature_names == ["size"]
    assert data.times[3] == 1_700_000_009


@pytest.mark.parametrize(
    ("name", "make_cell"),
    [
        ("order_date", lambda i: f"{START + pd.Timedelta(days=i):%Y%m%d}"),
        ("time", lambda i: i / 10),
        ("timestamp", lambda i: i**2 / 10),
        ("month", lambda i: f"{2020 + i // 12}-{1 + i % 12:02}"),
        ("when", lambda i: f"{START + pd.Timedelta(hours=i):%Y%m%dT%H%M%S}"),
        ("when", lambda i: f"{START + pd.Timedelta(hours=i)} EST"),
    ],
)
def test_read_orders_rows_by_timestamp_that_is_not_a_date(write_file, name, make_cell):
    data = read(write_file(make_csv(size=make_size, **{name: make_cell})))

    assert data.feature_names == ["size"]
    assert (np.diff(data.times) > 0).all()


@pytest.mark.parametrize(
    ("name", "date_format"),
    [
        ("hired", "%Y-%m-%d"),
        ("hired", "%Y-%m-%dT00:00:00+01:00"),
        ("hired", "%Y-%m-%d 12:00"),
        ("birth_date", "%Y-%m-%d %m:%d"),
    ],
)
def test_read_keeps_personal_date_as_feature(write_file, name, date_format):
    dates = START - pd.to_timedelta(np.random.default_rng(0).integers(30_000, size=200), "D")

    data = read(write_file(make_csv(200, **{name: dates.strftime(date_format).__getitem__})))

    assert data.feature_names == [name, "size"]
    assert data.times is None


def test_read_gives_missing_time_that_of_previous_row(write_file):
    data = read(write_file(make_csv(4, week=[None, 2, None, 5].__getitem__)), time_column="week")

    assert data.feature_names == ["size"]
    assert data.times.tolist() == [2, 2, 2, 5]


def test_read_orders_time_column_of_months(write_file):
    content = make_csv(3, month=["2024-01", "2023-12", "2024-02"].__getitem__)

    assert read(write_file(content), time_column="month").times.argsort().tolist() == [1, 0, 2]


def test_read_rejects_time_column_of_words(write_file):
    assert_read_error(write_file(CSV), "time_column=", "'red'", line=2, time_column="color")


def test_read_returns_group_column_as_groups(write_file):
    data = read(write_file(CSV + "9,blue,9,\n"), group_column="color")

    assert data.feature_names == ["length", "mass"]
    assert data.groups.tolist() == ["red", "café", "red", "café"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("length,color,mass\n1,blue,2\n3,red,4\n", ["blue", "red"]),
        ("length,color,mass\n1,blue,2\n3,,4\n", None),
        ("length,mass\n1,2\n", None),
    ],
)
def test_read_like_returns_groups_if_every_row_has_one(write_file, content, expected):
    groups = read(write_file(content), like=read(write_file(CSV), group_column="color")).groups

    assert (None if groups is None else groups.tolist()) == expected


def test_read_rejects_missing_group(write_file):
    assert_read_error(write_file(CSV), "group_column=", "'mass'", line=3, group_column="mass")


def test_read_rejects_group_column_as_feature(write_file):
    assert_read_error(write_file(CSV), "keep=", "group_column=", group_column="color", keep="color")


IDS = ["007", "NA", "1.10", "12345678901234567890", " a, b", "=1+1", "", "007"]


def test_read_returns_id_column_verbatim(write_file):
    content = make_csv(len(IDS), ref=IDS.__getitem__)

    data = read(write_file(content), id_column="ref")

    assert data.feature_names == ["size"]
    assert data.ids.name == "ref"
    assert data.ids.tolist() == IDS


def test_read_split_accepts_id_column_only_in_test_file(write_file):
    paths = write_file(make_csv()), write_file(make_csv(len(IDS), ref=IDS.__getitem__))

    train, test = read_split(*paths, id_column="ref")

    assert "'ref' is not in this file" in repr(train)
    assert test.ids.tolist() == IDS


def test_read_like_finds_id_column_without_header(write_file):
    new = read(write_file("007,2,red,3\n008,1,red,4\n"), like=read(write_file(CSV)), id_column=1)

    assert new.ids.tolist() == ["007", "008"]
    assert new.X["length"].tolist() == [2, 1]


def test_read_like_rejects_absent_id_column(write_file):
    assert_read_error(write_file(CSV), "id_column=", "'ref'", like=read(write_file(CSV)), id_column="ref")


@pytest.fixture
def grouped_data(write_file):
    content = make_csv(who=lambda i: f"s{i % 5}", when=TIMESTAMPS["days"].__getitem__, mass=lambda i: i % 7)
    return read(write_file(content), group_column="who")


def test_get_groups_follows_selected_rows(grouped_data):
    assert get_groups(grouped_data.X.iloc[[7, 1, 3]]).tolist() == ["s2", "s1", "s3"]


def test_get_times_survives_edited_column(grouped_data):
    assert list(get_times(grouped_data.X.assign(size=0))) == list(TIMESTAMPS["days"])


@pytest.mark.parametrize("copy_frame", [copy.deepcopy, lambda X: pickle.loads(pickle.dumps(X))])
def test_get_groups_survives_copy(grouped_data, copy_frame):
    assert get_groups(copy_frame(grouped_data.X)).tolist() == grouped_data.groups.tolist()


def test_get_groups_returns_none_for_renumbered_rows(grouped_data):
    assert get_groups(grouped_data.X[::-1].reset_index(drop=True)) is None


def test_get_groups_returns_none_for_array(grouped_data):
    assert get_groups(grouped_data.X.to_numpy()) is None
