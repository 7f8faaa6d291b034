import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from knnkit.utils.indexing import compact_columns, locate_columns, take_columns, take_rows

HASHED_ROWS = sparse.csr_array(([1.0, 2, 3], [7, 3_999_999_999, 7], [0, 2, 3]), shape=(2, 4_000_000_000))


@pytest.mark.parametrize(
    "data",
    [
        np.array([5, 6, 7]),
        np.ma.array([5, 6, 7]),
        [5, 6, 7],
        pd.Series([5, 6, 7], index=[2, 1, 0]),
        pd.DataFrame({"a": [5, 6, 7]}),
        pl.Series([5, 6, 7]),
        pl.DataFrame({"a": [5, 6, 7]}),
        pa.table({"a": [5, 6, 7]}),
        sparse.coo_array([[5], [6], [7]]),
    ],
)
def test_take_rows_keeps_container_type(data):
    taken = take_rows(data, np.array([2, 0]))

    assert type(taken) is type(data)
    assert np.ravel(taken.toarray() if sparse.issparse(taken) else np.asarray(taken)).tolist() == [7, 5]


def test_compact_columns_drops_unused_hashed_columns():
    columns, rows = compact_columns(HASHED_ROWS)

    assert columns.tolist() == [7, 3_999_999_999]
    assert rows.toarray().tolist() == [[1, 2], [3, 0]]


def test_locate_columns_maps_absent_index_to_length():
    assert locate_columns(np.array([3, 8]), np.array([8, 0, 3, 5, 9])).tolist() == [1, 2, 0, 2, 2]


def test_take_columns_selects_from_hashed_rows():
    assert take_columns(HASHED_ROWS, np.array([5, 3_999_999_999])).toarray().tolist() == [[0, 2], [0, 0]]


@pytest.mark.parametrize("density", [0, 1e-5])
def test_compact_columns_equals_selection_of_used_columns(density):
    X = sparse.random_array((50, 2**20), density=density, format="csr", rng=0)
    X = sparse.vstack([X, X])

    columns, rows = compact_columns(X)

    assert columns.tolist() == sorted(set(X.indices))
    assert rows.toarray().tolist() == X[:, columns].toarray().tolist()
