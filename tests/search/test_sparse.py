"""The sparse filters, disjoint queries and sparse distances, against the naive search."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.preprocessing import normalize

from knnkit import KNNClassifier, nearest, sparse_distances
from knnkit.search.filters import inverted_index
from knnkit.search.filters.postings import build_postings
from knnkit.search.sparse_rows import SparseRows
from tests import naive
from tests.tables import METRICS


def make_documents(row_count, column_count=300, mean_length=3, skew=2.0, is_signed=False, seed=0):
    """Return dense word counts. A larger `skew` makes the first columns more frequent."""
    rng = np.random.default_rng(seed)
    rows = np.arange(row_count).repeat(rng.poisson(mean_length, row_count))
    columns = (column_count * rng.random(len(rows)) ** skew).astype(int)
    values = rng.choice([-1.0, 1.0], len(rows)) if is_signed else np.ones(len(rows))
    return sparse.coo_array((values, (rows, columns)), (row_count, column_count)).toarray()


def assert_matches_naive(X, queries, k, metric):
    """Compare neighbors and votes for `queries` and, in leave-one-out mode, for some training rows."""
    y = np.arange(len(X)) % 3
    model = KNNClassifier(k, metric=metric).fit(sparse.csr_array(X), y)
    assert isinstance(model.index_.rows, SparseRows)
    for model_queries, rows in (sparse.csr_array(queries), queries), (None, X[:12]):
        distances, neighbors = model.kneighbors(model_queries)
        probabilities = model.predict_proba(model_queries)
        for index, query in enumerate(rows):
            excluded_row = index if model_queries is None else None
            expected_distances, expected_rows = naive.find_nearest(X, query, k, metric, excluded_row)
            _, expected_votes = naive.compute_vote(X, y, query, k, metric, "uniform", None, excluded_row)
            assert_array_equal(neighbors[index], expected_rows)
            assert_allclose(distances[index], expected_distances, rtol=1e-12, atol=1e-13)
            assert_allclose(probabilities[index], expected_votes, atol=1e-8)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("k", [1, 10, 40])
def test_search_matches_naive_on_short_rows(metric, is_signed, k):
    X = make_documents(740, column_count=400, is_signed=is_signed)

    assert_matches_naive(X[40:], X[:40], k, metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("k", [3, 17])
def test_search_matches_naive_on_unit_rows_with_irregular_norms(metric, is_signed, k):
    X = normalize(make_documents(1540, skew=1.3, is_signed=is_signed))
    X[50:60] *= 0.9
    X[60:70] *= 1.2

    assert_matches_naive(X[40:], X[:40], k, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("has_distinct_norms", [False, True])
def test_search_matches_naive_on_disjoint_queries(metric, has_distinct_norms):
    X = make_documents(330, column_count=2000, skew=1, is_signed=True)
    if has_distinct_norms:
        X *= np.linspace(1, 2, len(X))[:, None]
    X[0] *= 1e12  # All rows tie for this query.

    assert_matches_naive(X[30:], X[:30], 5, metric)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("k", [3, 40])
def test_postings_scan_matches_naive(metric, is_signed, dtype, k):
    X = make_documents(
        2 * inverted_index.BLOCK_ROWS, column_count=120, mean_length=5, skew=1, is_signed=is_signed
    )
    X = normalize(X.astype(dtype))
    X[50:60] *= 0.9
    X[60:70] *= 1.2
    queries = X[45:65] * (np.arange(120) % 3 > 0)  # Shorter queries have few postings.

    _, neighbors = nearest(sparse.csr_array(X), sparse.csr_array(queries), k, metric)

    assert_array_equal(neighbors, [naive.find_nearest(X, query, k, metric)[1] for query in queries])


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [10, 100])
def test_search_matches_naive_across_blocks(metric, k):
    X = make_documents(2 * inverted_index.BLOCK_ROWS + 900, column_count=100, mean_length=8, skew=3)

    _, neighbors = nearest(sparse.csr_array(X[10:]), sparse.csr_array(X[:10]), k, metric)

    assert_array_equal(neighbors, [naive.find_nearest(X[10:], query, k, metric)[1] for query in X[:10]])


def test_build_postings_matches_csc_for_any_thread_count():
    X = sparse.random_array((4000, 500), density=0.1, format="csr", rng=0)
    row_order = np.random.default_rng(0).permutation(4000)[:3500]
    expected = X[row_order].tocsc()
    for n_jobs in 1, 3:
        postings = build_postings(SparseRows.copy_from(X, n_jobs), row_order, np.ones(3500), float, n_jobs)

        assert_array_equal(postings.offsets, expected.indptr)
        assert_array_equal(postings.entries["position"][: expected.nnz], expected.indices)
        assert_array_equal(postings.entries["value"][: expected.nnz], expected.data)


@pytest.mark.parametrize("metric", METRICS)
def test_distances_are_exact_when_column_hashes_collide(metric):
    X = make_documents(40, column_count=8, mean_length=5, skew=1)
    compact = sparse.csr_array(X)
    # These columns have equal low bits, and are few enough to keep their indices.
    wide_rows = sparse.csr_array((compact.data, compact.indices * 8192, compact.indptr), (40, 2**16))

    distances, _ = nearest(wide_rows, wide_rows, 40, metric)

    expected = np.sort([naive.compute_distances(X, query, metric) for query in X])
    assert_allclose(distances, expected / (8192 if metric == "hamming" else 1), atol=1e-13)


@pytest.mark.parametrize("column_count", [3, 2**24])
def test_sparse_distances_survive_underflow_beside_constant_column(column_count):
    X = sparse.csr_array([[3e-200, 1.0, 0.0], [0.0, 1.0, 4e-200]])
    X.resize(2, column_count)

    assert_allclose(sparse_distances(X, X[[1]]), [[5e-200], [0]], rtol=1e-14)
