import datetime
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnkit import Recipe, load, save
from knnkit.preprocessing import (
    MAX_ONE_HOT,
    TableEncoder,
    UnknownCategoryWarning,
    ignore_unknown_categories,
    infer_table_types,
)

NEW_ROW = {"id": "x", "joined": "1970-01-06", "size": 3.0, "member": 0, "town": "Bern", "age": "41"}
NOTES = [
    f"the parcel came after day{index} and was {word}" for index, word in enumerate(["late", "fine"] * 10)
]
VECTORS = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


@pytest.fixture
def table():
    return pd.DataFrame(
        {
            "age": pd.array([20, None, 50, 30], "Int64"),
            "town": ["Oslo", "Bern", None, "Oslo"],
            "member": [True, True, None, False],
            "size": pd.Categorical([3, 1, 3, 3], categories=[9, 3, 1]),
            "joined": pd.to_datetime(["1970-01-02", "1970-01-04", "1970-01-11", None]),
        }
    )


@parametrize_with_checks([TableEncoder()])
def test_encoder_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("missing_value", [None, np.nan, pd.NA, pd.NaT, ""])
def test_encoder_imputes_all_missing_row(table, missing_value):
    row = pd.DataFrame([dict.fromkeys(table, missing_value)])
    assert TableEncoder().fit(table).transform(row).tolist() == [[30, 0, 0, 1, 1, 0, 0, 3]]


@pytest.mark.parametrize(
    "column",
    [
        [datetime.date(1970, 1, 2), None, datetime.date(1970, 1, 4)],
        pd.to_datetime(["1970-01-02 01:00+01:00", None, "1970-01-04 01:00+01:00"]),
        pd.PeriodIndex(["1970-01-02", None, "1970-01-04"], freq="D"),
        pd.to_timedelta([1, None, 3], "D"),
        ["1970-01-02", None, "1970-01-04"],
        pd.array([1, None, 3], "Float32"),
    ],
)
def test_encoder_converts_dates_and_durations_to_days(column):
    assert TableEncoder().fit_transform(pd.DataFrame({"a": column})).ravel().tolist() == [1, 2, 3]


def test_encoder_accepts_rows_as_dicts_or_series(table):
    encoder = TableEncoder().fit(table)
    expected = encoder.transform(table[:1])
    row = table.iloc[0]
    for queries in row, row.to_dict(), [row.to_dict()], table[:1].to_dict("list"):
        assert_array_equal(encoder.transform(queries), expected)


def test_encoder_accepts_lists_of_mixed_rows():
    encoder = TableEncoder().fit([[1, "a"], [3, "b"]])
    assert encoder.transform([[None, "b"]]).tolist() == [[2, 0, 1]]
    assert encoder.get_feature_names_out().tolist() == ["x0", "x1=a", "x1=b"]


@pytest.mark.parametrize("X", [np.eye(3, dtype=np.uint8), np.eye(3), sparse.csr_array(np.eye(3))])
def test_encoder_returns_finite_numbers_uncopied(X):
    assert TableEncoder().fit_transform(X) is X


@pytest.mark.parametrize("container", [np.array, sparse.csr_array, pd.DataFrame])
@pytest.mark.parametrize("row_count", [1, 30, 31])
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_encoder_imputes_training_median(container, row_count, missing_fraction):
    rng = np.random.default_rng(0)
    X = rng.normal(1, 1, (row_count, 20)) * (rng.random((row_count, 20)) < np.linspace(0, 1, 20))
    X[rng.random(X.shape) < missing_fraction] = np.nan
    filled = TableEncoder().fit(container(X)).transform(container(np.full((1, 20), np.nan)))
    assert_array_equal(sparse.csr_array(filled).toarray()[0], pd.DataFrame(X).median().fillna(0))


def test_encoder_imputes_hashed_columns():
    X = sparse.csr_array(([2, np.nan, 4], [3_999_999_999] * 3, [0, 1, 2, 3]), shape=(3, 4_000_000_000))
    encoder = TableEncoder()
    assert encoder.fit_transform(X).data.tolist() == [2, 3, 4]
    assert encoder.get_output_names([3_999_999_999]) == ["x3999999999"]


def test_encoder_computes_medians_of_bytes():
    X = np.array([[0, 0, 255], [0, 0, 254], [0, 7, 255], [9, 8, 3]], np.uint8)
    assert TableEncoder().fit(X).transform([[np.nan] * 3]).tolist() == [[0, 3.5, 254.5]]


def test_encoder_encodes_mixed_table(table):
    original = table.copy()

    assert TableEncoder().fit_transform(table).tolist() == [
        [20, 0, 1, 0, 1, 0, 1, 1],
        [30, 1, 0, 0, 1, 1, 0, 3],
        [50, 0, 0, 1, 1, 0, 1, 10],
        [30, 0, 1, 0, 0, 0, 1, 3],
    ]
    assert table.equals(original)


def test_encoder_names_output_columns(table):
    encoder = TableEncoder().fit(table)

    assert encoder.text_columns_ == ["town", "size"]
    assert encoder.get_output_names([7, 1, 3, 6]) == ["joined", "town=Bern", "town is missing", "size=3"]
    assert encoder.get_source_columns().tolist() == [0, 1, 1, 1, 2, 3, 3, 4]


def test_encoder_is_invariant_to_row_order(table):
    assert_array_equal(TableEncoder().fit(table[::-1]).transform(table), TableEncoder().fit_transform(table))


@pytest.mark.parametrize(
    "convert",
    [pl.DataFrame, pl.LazyFrame, pa.table, lambda data: pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)],
)
def test_encoder_gives_same_rows_for_every_frame_library(convert):
    data = {
        "count": [1, None, 4],
        "member": [True, None, False],
        "town": ["Oslo", None, "Bern"],
        "day": [datetime.date(2020, 1, 2), None, datetime.date(2020, 3, 4)],
        "duration": [datetime.timedelta(hours=6), None, datetime.timedelta(2)],
        "vector": [[1.0, 2.0], None, [3.0, 5.0]],
    }
    expected = TableEncoder().fit_transform(pd.DataFrame(data))

    encoder = TableEncoder().fit(convert(data))

    assert_array_equal(encoder.transform(convert(dict(reversed(data.items())))), expected)


def test_encoder_converts_new_row_to_training_types(table):
    assert TableEncoder().fit(table).transform(NEW_ROW).tolist() == [[41, 1, 0, 0, 0, 0, 1, 5]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"age": "old"}, "'age'.*'old'"),
        ({"age": pd.Timestamp("2020-01-01")}, "'age'.*2020-01-01"),
        ({"joined": "soon"}, "'joined'.*'soon'"),
        ({"joined": 2020}, "'joined'.*2020"),
        ({"age": np.inf}, "infinity"),
    ],
)
def test_encoder_rejects_value_of_other_type(table, change, message):
    with pytest.raises(ValueError, match=message):
        TableEncoder().fit(table).transform(NEW_ROW | change)


def test_encoder_rejects_absent_column(table):
    with pytest.raises(ValueError, match="missing:\n- town"):
        TableEncoder().fit(table).transform(table.drop(columns="town"))


@pytest.mark.parametrize("dtype", ["str", "category"])
@pytest.mark.parametrize(("training_value", "query_value"), [(" red", "red"), ("red", "red ")])
def test_encoder_ignores_whitespace_around_categories(training_value, query_value, dtype):
    encoder = TableEncoder().fit(pd.DataFrame({"color": [training_value, "tan"]}, dtype=dtype))

    assert encoder.transform(pd.DataFrame({"color": [query_value]}, dtype=dtype)).tolist() == [[1, 0]]


def test_encoder_warns_of_unknown_category(table):
    encoder = TableEncoder().fit(table)

    with pytest.warns(UnknownCategoryWarning, match="'town'.*'Rome'"):
        rows = encoder.transform(NEW_ROW | {"town": "Rome"})

    assert rows[0, 1:4].tolist() == [0, 0, 0]


def test_ignore_unknown_categories_suppresses_warning(table):
    with warnings.catch_warnings(record=True, action="always") as records, ignore_unknown_categories():
        TableEncoder().fit(table).transform(NEW_ROW | {"town": "Rome"})

    assert records == []


def test_encoder_infers_type_of_strings_but_not_of_categories():
    codes = [f"{index}.5" for index in range(30)]

    encoder = TableEncoder().fit(pd.DataFrame({"weight": codes, "code": pd.Categorical(codes)}))

    assert encoder.text_columns_ == ["code"]


def test_encoder_rejects_word_in_numeric_string_column():
    weights = [f"{index}.5" for index in range(30)]

    with pytest.raises(ValueError, match=r"'weight'.*'heavy'"):
        TableEncoder().fit(pd.DataFrame({"weight": [*weights, "heavy"]}))


def test_encoder_parses_new_dates_in_training_format():
    encoder = TableEncoder().fit(pd.DataFrame({"day": ["31/01/1970", "02/01/1970"]}))

    assert encoder.transform({"day": "03/01/1970"}).tolist() == [[2]]


def test_encoder_returns_sparse_rows_for_many_categories():
    table = pd.DataFrame({"code": [f"n{index:05}" for index in range(600)]})

    assert_array_equal(TableEncoder().fit_transform(table).toarray(), np.eye(600))


def test_encoder_rejects_too_many_categories():
    table = pd.DataFrame({"code": [f"n{index:05}" for index in range(MAX_ONE_HOT + 1)]})

    with pytest.raises(ValueError, match=r"10,000.*'code' has 10,001"):
        TableEncoder().fit(table)


@pytest.mark.parametrize(
    "container", [list, np.array, pd.Series, pl.Series, lambda texts: pd.DataFrame({"note": texts})]
)
def test_encoder_matches_tfidf_vectorizer(container):
    queries = ["a late parcel", "unknown words"]

    rows = TableEncoder().fit(container(NOTES)).transform(queries)

    assert_allclose(rows.toarray(), TfidfVectorizer().fit(NOTES).transform(queries).toarray())


def test_encoder_gives_missing_text_unit_length():
    encoder = TableEncoder()

    rows = encoder.fit_transform(pd.DataFrame({"note": [*NOTES, None]}))

    assert rows[[-1]].data.tolist() == [1]
    assert encoder.get_output_names(rows[[-1]].indices) == ["note is empty"]


def test_encoder_keeps_column_order_around_text_and_vectors():
    table = pd.DataFrame({"vector": [[1, 2]] * 20, "note": NOTES, "town": ["Oslo", "Bern"] * 10, "age": 7})
    encoder = TableEncoder().fit(table)

    row = encoder.transform({"vector": [3, 4], "note": "late", "town": "Oslo", "age": 5})

    assert dict(zip(encoder.get_output_names(row.indices), row.data, strict=True)) == {
        "vector[0]": 3,
        "vector[1]": 4,
        "note:late": 1,
        "town=Oslo": 1,
        "age": 5,
    }


def test_recipe_classifies_text_after_save_and_load(tmp_path):
    model = Recipe(weights="distance").fit(pd.DataFrame({"note": NOTES}), ["late", "fine"] * 10)
    queries = ["my parcel was late", "all fine on day1"]
    save(model, tmp_path / "text.knn")

    loaded = load(tmp_path / "text.knn")

    assert loaded.metric_ == "cosine"
    assert loaded.predict(queries).tolist() == ["late", "fine"]
    assert_array_equal(loaded.predict_proba(queries), model.predict_proba(queries))


@pytest.mark.parametrize(
    "queries", [pd.DataFrame({"vector": list(VECTORS)}), pd.Series(list(VECTORS)), VECTORS]
)
def test_encoder_expands_vector_column_in_own_dtype(queries):
    rows = TableEncoder().fit(pd.DataFrame({"vector": list(VECTORS)})).transform(queries)

    assert rows.dtype == np.float32
    assert_array_equal(rows, VECTORS)


def test_encoder_rejects_vectors_of_unequal_length():
    with pytest.raises(ValueError, match=r"'vector'.*length 2.*\(3,\).*row 1"):
        TableEncoder().fit(pd.DataFrame({"vector": [[1, 2], [1, 2, 3]]}))


def test_infer_table_types_fixes_types_for_row_subsets():
    table = infer_table_types(pd.DataFrame({"note": NOTES, "size": ["1", "2", *["small", "large"] * 9]}))

    encoder = TableEncoder().fit(table[:2])

    assert (encoder.free_text_columns_, encoder.text_columns_) == (["note"], ["size"])


@pytest.mark.parametrize("dtype", ["str", object, "category"])
def test_encoder_accepts_any_value_in_column_without_training_values(dtype):
    encoder = TableEncoder().fit(pd.DataFrame({"remark": pd.Series([None, None], dtype=dtype)}))

    with pytest.warns(UnknownCategoryWarning, match="'remark'"):
        assert encoder.transform({"remark": "late"}).tolist() == [[0]]


@pytest.mark.parametrize("values", [[True, False, None, True], ["TRUE", "FALSE", None, "TRUE"]])
@pytest.mark.parametrize("dtype", [object, "category"])
def test_encoder_converts_booleans_to_numbers(values, dtype):
    table = pd.DataFrame({"member": values}, dtype=dtype)

    assert TableEncoder().fit(table).transform(table).ravel().tolist() == [1, 0, 1, 1]


@pytest.mark.parametrize("missing_value", [np.nan, "?"])
def test_encoder_ignores_strings_in_numeric_column_without_training_values(missing_value):
    encoder = TableEncoder().fit(pd.DataFrame({"remark": [missing_value] * 2, "age": [20, 30]}))

    assert encoder.transform({"remark": "late", "age": 25}).tolist() == [[0, 25]]


def test_encoder_transforms_string_as_one_text():
    encoder = TableEncoder().fit(NOTES)

    assert_array_equal(encoder.transform(NOTES[0]).toarray(), encoder.transform(NOTES[:1]).toarray())
