import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from knnkit.search import NeighborIndex
from knnkit.search.merge import count_by_row, extract_nearest_rows, merge_counts
from knnkit.search.neighbor_counts import concatenate_counts
from knnkit.voting import make_vote_config, predict_probabilities
from tests import naive


def make_sharded_rows(seed):
    """Return rows with many ties, queries, and the sorted row ids of four shards."""
    rng = np.random.default_rng(seed)
    X, queries = np.split(0.1 * rng.integers(3, size=(145, 3)), [120])
    return X, queries, [np.sort(shard) for shard in np.split(rng.permutation(120), [1, 4, 50])]


def count_shard_rows(X, row_ids, queries, k, metric="euclidean"):
    k = min(k, len(row_ids))
    batches = NeighborIndex(X[row_ids], metric).map_neighbor_lists(
        queries, k, lambda lists: (lists.query_indices, count_by_row(lists, row_ids)), tied_row_count=k + 1
    )
    return concatenate_counts(batches)


def merge_shards(shard_counts, k):
    return functools.reduce(functools.partial(merge_counts, k=k), shard_counts)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [1, 7, 120])
def test_merge_counts_gives_votes_of_all_rows(metric, k):
    X, queries, shards = make_sharded_rows(k)
    y = np.arange(120) % 4
    shard_counts = [
        NeighborIndex(X[shard], metric).count_neighbors(queries, min(k, len(shard)), y[shard])
        for shard in shards
    ]

    probabilities = predict_probabilities(merge_shards(shard_counts, k), k, make_vote_config(np.bincount(y)))

    assert_allclose(
        probabilities, [naive.compute_vote(X, y, query, k, metric)[1] for query in queries], atol=1e-9
    )


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("k", [1, 7, 120])
def test_merge_counts_gives_nearest_of_all_rows(metric, k):
    X, queries, shards = make_sharded_rows(k)
    shard_counts = [count_shard_rows(X, shard, queries, k, metric) for shard in shards]

    distances, rows = extract_nearest_rows(merge_shards(shard_counts, k))

    expected_distances, expected_rows = zip(
        *(naive.find_nearest(X, query, k, metric) for query in queries), strict=True
    )
    assert_array_equal(rows, expected_rows)
    assert_allclose(distances, expected_distances, atol=1e-12)


def test_merge_counts_cuts_chain_of_near_ties_at_merged_kth_row():
    X = 1 + 0.6e-10 * np.array([[2.0], [1], [0], [-1]])
    shard_counts = [
        count_shard_rows(X, shard, np.zeros((1, 1)), 1) for shard in (np.arange(3), np.array([3]))
    ]

    assert extract_nearest_rows(merge_shards(shard_counts, 1))[1].tolist() == [[2]]


def test_count_by_row_keeps_first_k_rows_of_large_tie():
    X = np.random.default_rng(0).permuted(np.tile([1.0, 0.0], (2000, 8)), axis=1)

    counts = count_shard_rows(X, np.arange(10, 2000), np.zeros((1, 16)), 3)

    assert sorted(counts.keys) == [10, 11, 12]
