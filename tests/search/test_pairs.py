import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from knnkit import nearest, sparse_distances
from knnkit.kernels.metrics import METRICS


def make_binary_rows(*column_lists):
    indptr = np.cumsum([0, *map(len, column_lists)])
    return sp.csr_array(
        (np.ones(indptr[-1]), np.concatenate(column_lists), indptr), (len(column_lists), 2**40)
    )


@pytest.mark.parametrize("metric", METRICS)
def test_sparse_distances_match_scipy(metric):
    rng = np.random.default_rng(0)
    A, B = rng.integers(-2, 3, (2, 30, 40)) * (rng.random((2, 30, 40)) < 0.4)
    if metric == "jaccard":
        A[0] = B[0] = 0
    expected = cdist(A, B, metric.replace("manhattan", "cityblock"))

    assert_allclose(sparse_distances(sp.csr_array(A), sp.coo_array(B), metric), expected, atol=1e-13)


def test_sparse_distances_are_exact_beside_large_offset():
    A = sp.csr_array([[1.7e9, 0, 0.25], [1.7e9, 0, 0]])

    assert sparse_distances(A, A).tolist() == [[0, 0.25], [0.25, 0]]


@pytest.mark.parametrize("density", [1, 0.01])
@pytest.mark.parametrize("p", [1.5, 3, np.inf])
def test_minkowski_distances_match_scipy(p, density):
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=(2, 80, 200)) * (rng.random((2, 80, 200)) < density)
    expected = cdist(queries, X, "minkowski", p=p)

    assert_allclose(nearest(X, queries, 4, "minkowski", p=p)[0], np.sort(expected)[:, :4])
    assert_allclose(sparse_distances(queries, X, "minkowski", p=p), expected)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_nearest_avoids_overflow_and_underflow_for_large_p(unit):
    distances, rows = nearest(np.array([[5, 5], [1, 4]]) * unit, [[0, 0]], 2, p=1000)

    assert rows.tolist() == [[1, 0]]
    assert_allclose(distances / unit, [[4, 5 * 2**0.001]])


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("euclidean", 2**0.5),
        ("cosine", 1 - 0.5**0.5),
        ("manhattan", 2),
        ("hamming", 2**-39),
        ("jaccard", 0.5),
    ],
)
def test_search_needs_no_memory_for_unused_columns(metric, expected):
    X = make_binary_rows([3, 2**39], [3, 7, 2**32 + 3], [9])
    queries = make_binary_rows(*[[3, 5, 6, 2**39]] * 3)

    distances, rows = nearest(X, queries, 1, metric)

    assert rows.tolist() == [[0]] * 3
    assert distances[0, 0] == pytest.approx(expected) == sparse_distances(queries, X, metric)[0, 0]


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_nearest_matches_columns_by_name(frame_class):
    table = frame_class({"a": [0, 5], "b": [5, 0]})

    assert_array_equal(nearest(table, table[["b", "a"]], 1)[1], [[0], [1]])


def test_sparse_distances_reject_different_column_names():
    with pytest.raises(ValueError, match=r"\['b', 'c'\]"):
        sparse_distances(pd.DataFrame({"a": [0], "b": [5]}), pd.DataFrame({"a": [0], "c": [5]}))


def test_nearest_rejects_different_column_count():
    with pytest.raises(ValueError, match=r"queries must have 2 columns.* got 3"):
        nearest(np.ones((2, 2)), np.ones((2, 3)), 1)


def test_sparse_distances_reject_different_column_count():
    with pytest.raises(ValueError, match=r"B must have 2 columns.* got 3"):
        sparse_distances(np.ones((2, 2)), np.ones((2, 3)))
