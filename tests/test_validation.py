import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator

from knnkit.validation import (
    check_choice,
    check_count,
    check_fraction,
    check_input,
    check_rows,
    convert_labels,
    encode_labels,
)

ROWS = np.array([[0.0, 1, 2], [3, 0, 0]])


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float32, np.float64])
def test_check_rows_does_not_copy_arrays(dtype):
    X = ROWS.astype(dtype)
    assert check_rows(X) is X


@pytest.mark.parametrize(
    "X",
    [
        ROWS.tolist(),
        ROWS.astype(object),
        ROWS.astype(">f8"),
        np.ma.array(ROWS),
        pl.DataFrame(ROWS),
        pd.DataFrame(ROWS),
        pd.DataFrame(ROWS).astype({0: "Int64", 1: bool, 2: object}),
    ],
)
def test_check_rows_converts_dense_containers_to_array(X):
    rows = check_rows(X)
    assert type(rows) is np.ndarray and rows.dtype == np.float64
    assert_array_equal(rows, ROWS)


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_check_rows_converts_sparse_formats_to_float_csr(sparse_format):
    rows = check_rows(sparse.csr_array(ROWS.astype(np.int8)).asformat(sparse_format))
    assert (rows.format, rows.dtype, rows.nnz) == ("csr", np.float64, 3)
    assert_array_equal(rows.toarray(), ROWS)


def test_check_rows_keeps_wide_sparse_frame_sparse():
    frame = pd.DataFrame(np.eye(200)).astype(pd.SparseDtype(float, 0))
    assert check_rows(frame).nnz == 200


def test_check_rows_canonicalizes_a_copy():
    columns = [3_999_999_999, 5, 5, 7, 9, 9]
    X = sparse.csr_array(([1.0, 2, 3, 0, 4, -4], columns, [0, 6]), shape=(1, 4_000_000_000))
    X.has_canonical_format = True
    rows = check_rows(X)
    assert (rows.indices.tolist(), rows.data.tolist()) == ([5, 3_999_999_999], [5, 1])
    assert X.indices.tolist() == columns
    assert check_rows(rows) is rows


def test_check_rows_rejects_index_out_of_range():
    X = sparse.csr_array(ROWS)
    X.indices[1] = 3
    with pytest.raises(ValueError, match="X is a corrupt"):
        check_rows(X)


@pytest.mark.parametrize("container", [np.asfortranarray, sparse.csr_array, sparse.csc_array, pd.DataFrame])
@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_check_rows_locates_first_non_finite_value(container, value, description):
    X = np.zeros((4, 3))
    X[1, 2] = X[3, 0] = value
    with pytest.raises(ValueError, match=f"queries contains {description}, first in row 1, column 2"):
        check_rows(container(X), "queries")


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (pd.DataFrame({"age": [1], "town": ["x"], "zip": ["12"]}), "numbers: 'town', 'zip'.*Recipe"),
        (pd.DataFrame({"day": pd.to_datetime(["2020-01-01"])}), "'day'.*Recipe"),
        (pd.DataFrame({"a": pd.array([1, None]), "b": [1, 2]}), "NaN, first in row 1, column 0"),
        (np.ma.masked_equal(ROWS, 3), "NaN, first in row 1, column 0"),
        ([[1, "x"]], "numbers: 1"),
        ([[1, 2], [3]], "differ in length"),
        ([1, 2], "Reshape"),
        (np.empty((0, 2)), "0 sample"),
        (sparse.csr_array((2, 0)), "0 feature"),
        (ROWS * 1j, "Complex"),
    ],
)
def test_check_rows_rejects_invalid_input(X, message):
    with pytest.raises(ValueError, match=message):
        check_rows(X)


@pytest.mark.parametrize("names", [["a", "b", "c"], [0, 1, 2], [7, "b", 2]])
def test_check_input_matches_columns_by_name(names):
    model = BaseEstimator()
    frame = pd.DataFrame(ROWS, columns=names)
    check_input(model, frame, reset=True)
    assert hasattr(model, "feature_names_in_") == (names[0] == "a")
    assert_array_equal(check_input(model, frame.iloc[:, ::-1], reset=False), ROWS)
    with pytest.raises(ValueError, match=f"now missing:\n- {names[0]}"):
        check_input(model, frame.iloc[:, 1:], reset=False)


@pytest.mark.parametrize(
    ("y", "kind"),
    [
        ([2**53 + 1, 2**53, 2**53 + 1], "i"),
        ([2**63 + 1, -1, 2**63 + 1], "O"),
        (pd.Series([2**53 + 1, 2**53, 2**53 + 1], dtype="Int64"), "i"),
        (["b", "a", "b"], "U"),
        (np.array(["b", "a", "b"]), "U"),
        (pd.Series(["b", "a", "b"]), "O"),
        (np.array(["b", "a", "b"], np.dtypes.StringDType()), "O"),
        (pl.Series(["b", "a", "b"]), "O"),
        (pl.Series(["b", "a", "b"], dtype=pl.Categorical), "O"),
        ([True, False, True], "b"),
        (pd.Series([True, False, True], dtype="boolean"), "b"),
        (pd.Categorical([5, 3, 5], categories=[9, 5, 3]), "i"),
        (np.array([2.0, 1, 2]), "f"),
    ],
)
def test_encode_labels_keeps_type(y, kind):
    classes, codes = encode_labels(y, 3)
    assert classes.dtype.kind == kind
    assert codes.tolist() == [1, 0, 1]
    assert classes[codes].tolist() == list(y)


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", np.nan], "missing label .* row 1"),
        (pd.Categorical(["a", None]), "missing label"),
        ([0.5, 1], "continuous"),
        ([np.inf, 1], "continuous"),
        ([1, "1"], "int, str"),
        ([1, 2, 3], "2 rows, y has 3"),
        (np.eye(2), "1d array"),
        (None, "y is None"),
    ],
)
def test_encode_labels_rejects_invalid_labels(y, message):
    with pytest.raises(ValueError, match=message):
        encode_labels(y, 2)


def test_check_rows_locates_non_finite_value_in_later_chunk():
    X = np.zeros((300_000, 8), np.float32)
    X[200_000, 5] = X[-1, 0] = np.nan
    with pytest.raises(ValueError, match="row 200000, column 5"):
        check_rows(X)


def test_encode_labels_treats_masked_label_as_missing():
    with pytest.raises(ValueError, match=r"missing label .* row 1"):
        encode_labels(np.ma.masked_equal([1, -9, 2], -9), 3)


@pytest.mark.parametrize("value", [True, "0.5", None, np.nan, -0.1, 50])
def test_check_fraction_rejects_invalid_value(value):
    with pytest.raises(ValueError, match=f"noise={value!r}"):
        check_fraction("noise", value)


@pytest.mark.parametrize("value", [0, 2.0, True, "3"])
def test_check_count_rejects_invalid_value(value):
    with pytest.raises(ValueError, match=f"k={value!r}"):
        check_count("k", value)


def test_check_count_converts_numpy_integer():
    assert type(check_count("k", np.int32(3))) is int


def test_check_choice_rejects_array_of_options():
    with pytest.raises(ValueError, match="a, b, got mode=array"):
        check_choice("mode", np.array(["a", "b"]), ("a", "b"))


@pytest.mark.parametrize("indices", [[1, 0, 2], [1, 1, 2]])
def test_check_rows_canonicalizes_row_after_empty_row(indices):
    X = sparse.csr_array(([1.0, 2, 3], indices, [0, 0, 2, 2, 3]), shape=(4, 3))

    rows = check_rows(X)

    assert rows is not X
    assert_array_equal(rows.toarray(), X.toarray())


@pytest.mark.parametrize("container", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table])
def test_check_input_matches_columns_of_any_frame_library(container):
    model = BaseEstimator()
    check_input(model, container({"a": [1], "b": [2]}), reset=True)

    assert check_input(model, container({"b": [2], "a": [1]}), reset=False).tolist() == [[1, 2]]


def test_check_input_rejects_reordered_duplicate_names():
    model = BaseEstimator()
    frame = pd.DataFrame(ROWS, columns=list("aab"))
    check_input(model, frame, reset=True)

    with pytest.raises(ValueError, match="duplicate column names"):
        check_input(model, frame.iloc[:, ::-1], reset=False)


def test_check_input_warns_of_unnamed_columns():
    model = BaseEstimator()
    check_input(model, pd.DataFrame(ROWS, columns=list("abc")), reset=True)

    with pytest.warns(UserWarning, match="does not have valid feature names"):
        check_input(model, ROWS, reset=False)


def test_check_input_clears_names_on_reset():
    model = BaseEstimator()
    check_input(model, pd.DataFrame(ROWS, columns=list("abc")), reset=True)

    check_input(model, ROWS, reset=True)

    assert not hasattr(model, "feature_names_in_")


def test_check_input_rejects_other_column_count():
    model = BaseEstimator()
    check_input(model, ROWS, reset=True)

    with pytest.raises(ValueError, match="X has 2 features, but BaseEstimator is expecting 3"):
        check_input(model, ROWS[:, :2], reset=False)


@pytest.mark.parametrize("y", [[2**53 + 1, None], pd.Series([2**53 + 1, None], dtype="Int64")])
def test_convert_labels_keeps_large_integer_beside_missing_label(y):
    labels = convert_labels(y)

    assert labels[0] == 2**53 + 1
    assert pd.isna(labels[1])
