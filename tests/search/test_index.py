import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

from knnkit.kernels.metrics import get_metric
from knnkit.search import NeighborIndex
from knnkit.search.approximate import ApproximateSearch
from knnkit.search.filters.brute_force import BruteForceFilter
from knnkit.search.filters.float_scan import FloatScanFilter
from knnkit.search.filters.kd_tree import KDTreeFilter
from knnkit.search.filters.quantized import QuantizedFilter
from knnkit.search.index import check_neighbor_count
from tests import naive


def make_low_rank_rows(row_count):
    rng = np.random.default_rng(0)
    return rng.normal(size=(row_count, 5)) @ rng.normal(size=(5, 100))


def get_filter(index):
    return index.prepare_pipeline(0).filter


def list_runs(counts):
    """Return each query's runs as (distance, key, count)."""
    runs = list(zip(counts.distances, counts.keys, counts.counts, strict=True))
    return [sorted(runs[start:stop]) for start, stop in zip(counts.starts, counts.stops, strict=True)]


def test_check_neighbor_count_names_limit_and_value():
    with pytest.raises(ValueError, match=r"n_neighbors must be at most 5 for n_samples=6.*n_neighbors=6"):
        check_neighbor_count(6, 6, leave_one_out=True)


def test_index_builds_faster_filters_as_queries_accumulate():
    X = np.random.default_rng(0).normal(size=(2000, 2))
    index = NeighborIndex(X, "euclidean")
    filter_classes = []
    first_rows = []
    for query_count in 1, 10, 500:
        first_rows.append(index.find_nearest(X[:query_count], 5)[1][0].tolist())
        filter_classes.append(type(get_filter(index)))

    assert filter_classes == [BruteForceFilter, QuantizedFilter, KDTreeFilter]
    assert first_rows == [naive.find_nearest(X, X[0], 5, "euclidean")[1]] * 3


def test_index_quantizes_wide_rows_only_for_many_queries():
    X = make_low_rank_rows(11_000)
    index = NeighborIndex(X, "euclidean")

    scanned_rows = index.find_nearest(X[:10], 5)[1]
    assert type(get_filter(index)) is FloatScanFilter
    quantized_rows = index.find_nearest(X[:100], 5)[1]
    assert type(get_filter(index)) is QuantizedFilter
    assert_array_equal(scanned_rows, quantized_rows[:10])


def test_index_finds_principal_axes_only_for_many_queries():
    X = make_low_rank_rows(9000)
    index = NeighborIndex(X, "euclidean")

    index.find_nearest(X[:20], 1)
    assert get_filter(index).projection is None
    index.find_nearest(X[:2000], 1)
    assert get_filter(index).projection is not None


def test_index_gives_same_rows_to_threads_while_filter_changes():
    X = np.random.default_rng(0).integers(30, size=(3000, 2)).astype(float)
    expected = NeighborIndex(X, "euclidean").find_nearest(X[:300], 7)[1]
    index = NeighborIndex(X, "euclidean")

    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda query: index.find_nearest(query[None], 7)[1][0], X[:300]))

    assert_array_equal(rows, expected)


@pytest.mark.parametrize(
    "make_filter",
    [
        QuantizedFilter,
        ApproximateSearch("lsh", {"bits": 4, "probes": 1, "tables": 1, "width": 1.0, "seed": 0}),
    ],
    ids=["exact", "approximate"],
)
def test_index_leaves_blas_thread_pools_unchanged_after_concurrent_builds(make_filter):
    X = make_low_rank_rows(9000)
    previous_counts = [library["num_threads"] for library in threadpool_info()]

    with ThreadPoolExecutor(4) as pool:
        indexes = list(pool.map(lambda _: NeighborIndex(X, "euclidean", 1, make_filter), range(8)))

    assert get_filter(indexes[0]).get_exact_filter().projection is not None
    assert [library["num_threads"] for library in threadpool_info()] == previous_counts


def test_index_keeps_p_when_pickled():
    index = NeighborIndex(np.array([[1.0, 2.0]]), get_metric("minkowski", 3))

    distances, _ = pickle.loads(pickle.dumps(index)).find_nearest(np.zeros((1, 2)), 1)

    assert distances[0, 0] == pytest.approx(9 ** (1 / 3))


@pytest.mark.parametrize("column_count", [2, 12, 300], ids=["kd_tree", "quantized", "sparse"])
@pytest.mark.parametrize("p", [1, 2, 3])
@pytest.mark.parametrize("unit", [1e-155, 1e-200, 1e-305])
def test_find_nearest_resolves_tiny_differences_beside_large_column(unit, p, column_count):
    rng = np.random.default_rng(0)
    values = rng.random(500)
    X = np.zeros((500, column_count))
    X[:, 0] = 1 + np.arange(500) % 2
    X[:, 1] = values * unit
    X, queries = np.split(X, [300])
    differences = np.abs(values[300:, None] - values[:300]) + 10 * (queries[:, :1] != X[:, 0])

    distances, rows = NeighborIndex(X, get_metric("minkowski", p)).find_nearest(queries, 3)

    assert_array_equal(rows, differences.argsort(axis=1)[:, :3])
    assert_allclose(distances / unit, np.sort(differences, axis=1)[:, :3], 1e-6)


@pytest.mark.parametrize("value", [1e-200, 1e200])
def test_index_rejects_training_rows_outside_range(value):
    with pytest.raises(ValueError, match=r"1e-135 to 1e\+150, got 1e[+-]200 in training row 1"):
        NeighborIndex(np.array([[0.0], [value]]), "euclidean")


@pytest.mark.parametrize("container", [np.array, sp.csr_array])
def test_count_neighbors_counts_tie_of_disjoint_query(container):
    X = container(np.eye(100)[[0, 0, *range(1, 99)]])
    queries = container(np.array([np.zeros(100), np.eye(100)[0], np.eye(100)[99]]))

    counts = NeighborIndex(X, "cosine").count_neighbors(queries, 5, np.arange(100) % 2)

    whole_tie = [(1, 0, 50), (1, 1, 50)]
    assert list_runs(counts) == [whole_tie, [(0, 0, 1), (0, 1, 1), (1, 0, 49), (1, 1, 49)], whole_tie]


@pytest.mark.parametrize(
    ("early_exit", "expected_run_counts"),
    [(None, [3, 3, 3]), ("unanimity", [1, 3, 3]), ("plurality", [1, 1, 3])],
)
def test_map_neighbor_counts_skips_distances_of_decided_votes(early_exit, expected_run_counts):
    X = np.array([1.0, 2, 3, 11, 12, 13, 21, 22, 23])[:, None]
    keys = np.array([0, 0, 0, 0, 1, 1, 0, 1, 2])

    [run_counts] = NeighborIndex(X, "euclidean").map_neighbor_counts(
        np.array([[0.0], [10], [20]]),
        3,
        keys,
        lambda _, counts: counts.stops - counts.starts,
        early_exit=early_exit,
    )

    assert run_counts.tolist() == expected_run_counts


@pytest.mark.parametrize("metric", ["euclidean", "jaccard"])
@pytest.mark.parametrize("fill_value", [0.0, 1.0], ids=["sparse_rows", "dense_rows"])
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("row_count", [10, 70_000])
def test_index_rejects_non_finite_training_value(row_count, value, name, fill_value, metric):
    X = np.full((row_count, 64), fill_value, np.float32)
    X[-1, 5] = value

    with pytest.raises(ValueError, match=f"X contains {name}, first in row {row_count - 1}, column 5"):
        NeighborIndex(X, metric)
