"""Every filter against the naive search and vote, on numerically difficult data."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from knnkit.kernels.metrics import METRICS
from knnkit.search import NeighborIndex, dense_rows, pipeline
from knnkit.search import index as index_module
from knnkit.search.dense_rows import DenseRows
from knnkit.search.filters import float_scan, quantized
from knnkit.search.filters.bit_plane import BitPlaneFilter
from knnkit.search.filters.brute_force import BruteForceFilter
from knnkit.search.filters.float_scan import FloatScanFilter
from knnkit.search.filters.inverted_index import InvertedIndexFilter
from knnkit.search.filters.kd_tree import KDTreeFilter
from knnkit.search.filters.quantized import QuantizedFilter
from knnkit.search.filters.sparse_float64 import SparseFloat64Filter
from knnkit.search.neighbor_counts import concatenate_counts
from knnkit.search.sparse_rows import SparseRows
from knnkit.voting import WEIGHTINGS, make_vote_config, predict_class_codes, predict_probabilities
from tests import naive

GEOMETRIC_METRICS = ["euclidean", "cosine", "manhattan"]
FILTER_CASES = [
    *[(DenseRows, QuantizedFilter, metric) for metric in GEOMETRIC_METRICS],
    *[(DenseRows, KDTreeFilter, metric) for metric in GEOMETRIC_METRICS],
    *[(DenseRows, FloatScanFilter, metric) for metric in ("euclidean", "cosine")],
    *[(DenseRows, BitPlaneFilter, metric) for metric in ("hamming", "jaccard")],
    *[(DenseRows, BruteForceFilter, metric) for metric in ("hamming", "cosine")],
    *[(SparseRows, InvertedIndexFilter, metric) for metric in ("euclidean", "cosine")],
    *[(SparseRows, SparseFloat64Filter, metric) for metric in METRICS],
    (SparseRows, BruteForceFilter, "cosine"),
]
DISTORTIONS = [
    "duplicates",
    "zero_rows",
    "outliers",
    "offset",
    "column_scales",
    "sparsity",
    "clusters",
    "tiny_values",
    "near_ties",
    "far_query",
]
BOUNDARY_SIZES = [1, 2, 3, 5, 6, 7, 15, 16, 17, 31, 32, 33, 63, 64, 65, 96, 97, 255, 256, 257, 300]


def make_rows(rng, row_count, column_count, level_count, distortions):
    """Return rows of `level_count` integer values (Gaussian if 0), with the named distortions."""
    shape = row_count, column_count
    X = rng.integers(level_count, size=shape).astype(float) if level_count else rng.normal(size=shape)
    if "sparsity" in distortions:
        X *= rng.random(shape) < rng.random(column_count) ** 4
    if "clusters" in distortions:
        X = X * 1e-6 + rng.normal(size=(3, column_count))[rng.integers(3, size=row_count)]
    if "near_ties" in distortions:
        X *= 1 + rng.choice([0, 1e-12, 1e-8], (row_count, 1))
    if "column_scales" in distortions:
        X *= 10.0 ** rng.integers(-6, 7, column_count)
    if "offset" in distortions:
        X[:, 0] += 1.7e9
    if "outliers" in distortions:
        X[rng.random(row_count) < 0.02] *= 1e7
    if "far_query" in distortions:
        X[-1] = X[-1] * 1e40 + 1e3
    if "zero_rows" in distortions:
        X[rng.random(row_count) < 0.2] = 0
    if "duplicates" in distortions:
        X = np.where(rng.random((row_count, 1)) < 0.5, X[rng.integers(row_count, size=row_count) // 4], X)
    return X * 1e-30 if "tiny_values" in distortions else X


def assert_matches_naive(index, X, queries, k, weights="uniform", checked_queries=None):
    """Compare distances, rows and votes. Returns the number of queries whose rows and votes were skipped."""
    metric = index.metric.name
    is_cosine = metric == "cosine"
    labels = np.random.default_rng(0).integers(3, size=len(X))
    config = make_vote_config(np.bincount(labels), weights)
    distances, rows = index.find_nearest(queries, k)
    counts = index.count_neighbors(queries, k, labels)
    smaller_k = (k + 1) // 2
    probabilities = predict_probabilities(counts, k, config)
    predictions, smaller_k_predictions = predict_class_codes(counts, [k, smaller_k], config)
    early_exit = "plurality" if weights == "uniform" else "unanimity"
    batches = index.map_neighbor_counts(queries, k, labels, lambda *batch: batch, early_exit=early_exit)
    assert_array_equal(predict_class_codes(concatenate_counts(batches), [k], config)[0], predictions)
    assert_array_equal(probabilities.argmax(axis=1), predictions)
    skipped_count = 0
    for query_index in checked_queries or range(len(rows)):
        query = (X if queries is None else queries)[query_index]
        leave_out = query_index if queries is None else None
        expected = naive.compute_distances(X, query, metric)
        assert_allclose(
            distances[query_index], expected[rows[query_index]], 1e-12, 1.1e-13 if is_cosine else 0
        )
        if is_cosine and ((expected > 2e-14) & (expected < 1e-9)).any():
            skipped_count += 1  # The last bit of a sum decides which of these rows are tied.
            continue
        assert rows[query_index].tolist() == naive.find_nearest(X, query, k, metric, leave_out)[1]
        label, expected = naive.compute_vote(X, labels, query, k, metric, weights, leave_out=leave_out)
        assert_allclose(
            probabilities[query_index, np.unique(labels)], expected, atol=1e-6 if is_cosine else 1e-9
        )
        assert predictions[query_index] == label
        label, _ = naive.compute_vote(X, labels, query, smaller_k, metric, weights, leave_out=leave_out)
        assert smaller_k_predictions[query_index] == label
    return skipped_count


def count_candidates(index, queries, k):
    """Return the mean number of rows per query that get an exact distance."""
    return sum(index.map_neighbor_lists(queries, k, lambda lists: len(lists.rows))) / len(queries)


@pytest.mark.parametrize(("container", "make_filter", "metric"), FILTER_CASES)
def test_filter_matches_naive(container, make_filter, metric, monkeypatch):
    monkeypatch.setattr(index_module, "choose_container", lambda X, metric: container)
    skipped_counts = []

    @settings(max_examples=120, deadline=None, derandomize=True, database=None)
    @given(
        seed=st.integers(0, 2**32),
        row_count=st.sampled_from(BOUNDARY_SIZES[1:]),
        column_count=st.sampled_from(BOUNDARY_SIZES[:15]),
        query_count=st.sampled_from([0, 1, 5, 6, 7, 17]),
        k=st.sampled_from([1, 2, 3, 5, 15, 16, 17, 40, 300]),
        level_count=st.sampled_from([0, 2, 3, 10]),
        distortions=st.sets(st.sampled_from(DISTORTIONS), max_size=4),
        weights=st.sampled_from([name for name in WEIGHTINGS if name != "similarity" or metric == "cosine"]),
    )
    def check_example(seed, row_count, column_count, query_count, k, level_count, distortions, weights):
        if weights == "softmax" and "far_query" in distortions:
            weights = "uniform"  # At distance 1e40, the rounding of a distance exceeds the temperature.
        rows = make_rows(
            np.random.default_rng(seed), row_count + query_count, column_count, level_count, distortions
        )
        X, queries = np.split(rows, [row_count])
        index = NeighborIndex(sp.csr_array(X) if seed % 2 else X, metric, make_filter=make_filter)
        if query_count:
            skipped_count = assert_matches_naive(index, X, queries, min(k, row_count), weights)
        else:
            checked_queries = range(0, row_count, 1 + row_count // 8)
            skipped_count = assert_matches_naive(
                index, X, None, min(k, row_count - 1), weights, checked_queries
            )
        skipped_counts.append(skipped_count)

    check_example()
    assert skipped_counts.count(0) >= len(skipped_counts) / 2


@pytest.mark.parametrize("distortions", [[], *[[name] for name in DISTORTIONS]], ids=str)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_quantized_filter_matches_naive_on_principal_axes(metric, distortions, monkeypatch):
    monkeypatch.setattr(quantized, "MIN_PCA_ROWS", 0)
    rng = np.random.default_rng(1)
    X, queries = np.split(make_rows(rng, 1213, 12, 3, distortions) @ rng.normal(size=(12, 131)), [1200])
    index = NeighborIndex(X, metric, make_filter=QuantizedFilter)

    assert distortions or index.prepare_pipeline(0).filter.projection is not None
    assert_matches_naive(index, X, queries, 7)


@pytest.mark.parametrize("scale", [1, 1e-22, 1e19])  # Squares of the last two leave the range of float32.
@pytest.mark.parametrize("distortion", DISTORTIONS)
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_float_scan_filter_matches_naive_on_float32_chunks(metric, distortion, scale, monkeypatch):
    monkeypatch.setattr(index_module, "choose_container", lambda X, metric: DenseRows)
    monkeypatch.setattr(dense_rows, "BLOCK_VALUES", 1000)
    monkeypatch.setattr(float_scan, "_CHUNK_VALUES", 4000)
    rows = make_rows(np.random.default_rng(0), 305, 37, 0, [distortion]) * scale
    X = rows[:300].astype(np.float32)
    index = NeighborIndex(X, metric, make_filter=FloatScanFilter)

    assert index.matrix.dtype == np.float32
    assert_matches_naive(index, X.astype(float), rows[300:], 7)


@pytest.mark.parametrize("k", [1, 10, 100])
@pytest.mark.parametrize("metric", GEOMETRIC_METRICS)
def test_quantized_filter_matches_naive_beyond_first_block(metric, k):
    X, queries = np.split(np.random.default_rng(k).standard_t(2, (9013, 30)), [9000])

    assert assert_matches_naive(NeighborIndex(X, metric), X, queries, k) == 0


@pytest.mark.parametrize("metric", GEOMETRIC_METRICS)
@pytest.mark.parametrize("distortion", ["drift", "missing_value_code", "row_norms"])
def test_quantized_filter_refines_grid_that_prunes_too_little(distortion, metric):
    rng = np.random.default_rng(5)
    X = rng.normal(size=(8300, 20))
    if distortion == "drift":
        X[8000:] += 10
    elif distortion == "row_norms":
        X *= rng.lognormal(0, 4, (len(X), 1))
    else:
        X[:, 0] = np.where(rng.random(len(X)) < 0.3, -99_999, 0)
    X, queries = np.split(X, [8000])
    index = NeighborIndex(X, metric)

    assert_matches_naive(index, X, queries, 5, checked_queries=range(0, 300, 10))
    assert count_candidates(index, queries, 5) < 1000


@pytest.mark.parametrize("metric", GEOMETRIC_METRICS)
def test_kd_tree_matches_naive_with_sorted_queries(metric):
    X, queries = np.split(np.random.default_rng(2).integers(-40, 40, (80_000, 3)).astype(float), [70_000])
    index = NeighborIndex(X, metric, make_filter=KDTreeFilter)

    assert index.prepare_pipeline(0).filter.order_queries(queries) is not None
    assert assert_matches_naive(index, X, queries, 20, checked_queries=range(0, len(queries), 1500)) == 0


@pytest.mark.parametrize("values", [(0, 1), (-1.5, -0.0, 0.0, 1e300), range(17)], ids=str)
def test_bit_plane_filter_handles_rare_and_unseen_values(values):
    rng = np.random.default_rng(3)
    X = rng.choice(values, (1100, 130)).astype(float)
    # The sample of values skips these rows.
    X[1, ::2] = 0.25
    X[-1, -1] = -7
    queries = np.vstack([X[[1, -1]], rng.choice([*values, -9, 0.5, 1e301], (9, 130))])

    assert_matches_naive(NeighborIndex(X, "hamming", make_filter=BitPlaneFilter), X, queries, 6)


@pytest.mark.parametrize(("metric", "offset"), [("euclidean", 1e3), ("euclidean", 1.7e9), ("cosine", 1e4)])
def test_inverted_index_refines_to_float64_for_large_offset(metric, offset):
    rng = np.random.default_rng(6)
    X = rng.random((3040, 200)) * (rng.random((3040, 200)) < 0.04)
    X[:, 0] = offset + rng.random(len(X))
    X, queries = np.split(X, [3000])
    index = NeighborIndex(X, metric)

    assert_matches_naive(index, X, queries, 5)
    assert count_candidates(index, queries, 5) < 100


@pytest.mark.parametrize("max_entries", [100, 3000, 1 << 20])
def test_pipeline_retries_after_buffer_overflow(max_entries, monkeypatch):
    monkeypatch.setattr(pipeline, "MAX_BUFFER_ENTRIES", max_entries)
    X = np.eye(1500)  # Every row is tied with every other.
    X[:, 0] = 1  # With a shared column, the tie must be listed.

    assert assert_matches_naive(NeighborIndex(X, "cosine"), X, None, 2, checked_queries=[0, 700, 1499]) == 0


@pytest.mark.parametrize(("divisor", "dtype"), [(1, np.uint8), (4, np.float32), (3, np.float64)])
def test_dense_rows_use_narrowest_exact_dtype(divisor, dtype):
    X = np.random.default_rng(4).integers(256, size=(4400, 960)).astype(float)
    X[-1] /= divisor
    index = NeighborIndex(X, "euclidean")

    assert index.matrix.dtype == dtype
    assert_matches_naive(index, X, X[-3:] + 0.1, 3)
