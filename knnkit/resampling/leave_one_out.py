"""Leave-one-out votes on a shrinking training set, and the score that ranks suspect labels."""

from functools import partial
from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.resampling.base import make_row_keys
from knnkit.search.index import NeighborIndex
from knnkit.search.neighbor_counts import NeighborCounts, RowKeys, count_keys
from knnkit.search.neighbor_lists import NeighborLists
from knnkit.utils.arrays import Array, Floats, Ints
from knnkit.utils.parallel import map_chunks
from knnkit.voting import (
    VoteBuffers,
    VoteConfig,
    compute_vote_fractions,
    compute_vote_lead,
    make_vote_buffers,
    make_vote_config,
    select_class,
)

EXTRA_CACHE_RUNS = 1 << 21  # Cache capacity for long ties. An uncached row is searched again in each round.
_RUNS_PER_CHUNK = 200_000
_UNDECIDED = -1
# A few neighbors cannot tell a wrong label from a row where classes overlap.
_SCORE_NEIGHBOR_COUNT = 64
_FARTHEST_NEIGHBOR_WEIGHT = 0.1


class LeaveOneOutVotes(NamedTuple):
    """Arrays of shape (n_samples,). A margin is the label's votes less the most for another class, over k."""

    predicted_codes: Ints
    margins: Floats


class _NeighborBatch(NamedTuple):
    """The neighbors of `query_rows`, keyed by class code. An empty list is no longer usable."""

    query_rows: Ints
    neighbors: NeighborCounts
    sources: Ints  # For each run, its index in the mask that tells whether it is kept.


class IncrementalLeaveOneOut:
    """Classifies each kept row by the other kept rows. Duplicate rows of one class must be removed together.

    The first round caches more neighbors than the vote needs. Later rounds drop the removed rows from
    those lists, and search again only for the rows that have fewer than `k` left.
    """

    def __init__(self, index: NeighborIndex, class_codes: Ints, k: int, *, use_cache: bool) -> None:
        self._index = index
        self._class_codes = class_codes
        self._class_count = int(class_codes.max()) + 1
        self._k = k
        self._cached_neighbor_count = max(k, min(2 * k + 4, len(class_codes) - 1))
        self._cache: list[_NeighborBatch] = []
        self._should_fill_cache = use_cache

    def classify_rows(self, kept_mask: Array) -> LeaveOneOutVotes:
        """Return the votes of the rows in `kept_mask`, which starts with every row and may only lose rows."""
        row_count = len(kept_mask)
        votes = LeaveOneOutVotes(np.full(row_count, _UNDECIDED, np.int64), np.zeros(row_count))
        config = make_vote_config(np.bincount(self._class_codes[kept_mask], minlength=self._class_count))
        if self._should_fill_cache:
            self._fill_cache()
            self._should_fill_cache = False

        def vote_on_batch(batch: _NeighborBatch, source_mask: Array) -> None:
            max_run_count = int((batch.neighbors.stops - batch.neighbors.starts).max())
            buffers = make_vote_buffers(max_run_count, self._class_count)
            _fill_votes(batch, kept_mask, source_mask, self._k, config, buffers, votes)

        def vote_on_cache(start: int, stop: int) -> None:
            for batch in self._cache[start:stop]:
                vote_on_batch(batch, kept_mask)

        def vote_on_counts(query_rows: Ints, query_indices: Ints, neighbors: NeighborCounts) -> None:
            neighbors = neighbors._replace(stops=neighbors.stops.copy())  # The vote edits `stops`.
            batch = _NeighborBatch(query_rows[query_indices], neighbors, neighbors.keys.copy())
            vote_on_batch(batch, np.arange(self._class_count + 1) < self._class_count)

        cached_run_count = sum(len(batch.sources) for batch in self._cache)
        batches_per_chunk = _RUNS_PER_CHUNK * len(self._cache) // (cached_run_count + 1)
        map_chunks(vote_on_cache, len(self._cache), batches_per_chunk, self._index.n_jobs, "Voting")

        # Removed rows get a key of their own, so a tie of any size is one run per class.
        keys = RowKeys(np.where(kept_mask, self._class_codes, self._class_count))
        neighbor_count = self._k if kept_mask.all() else min(4 * self._cached_neighbor_count, row_count - 1)
        while len(undecided_rows := np.flatnonzero(kept_mask & (votes.predicted_codes == _UNDECIDED))):
            query_rows = undecided_rows if len(undecided_rows) < row_count else None
            vote = partial(vote_on_counts, undecided_rows)
            self._index.map_neighbor_counts(None, neighbor_count, keys, vote, query_rows)
            neighbor_count = min(4 * neighbor_count, row_count - 1)
        return votes

    def _fill_cache(self) -> None:
        row_keys = make_row_keys(self._index.duplicates, self._class_codes)
        capacity = EXTRA_CACHE_RUNS + 4 * self._cached_neighbor_count * len(self._class_codes)

        def cache_batch(lists: NeighborLists) -> None:
            nonlocal capacity
            if len(lists.remainder_distances):  # Listing these ties by row would take quadratic memory.
                return
            by_row = count_keys(lists, row_keys)
            if len(by_row.keys) > capacity:
                return
            capacity -= len(by_row.keys)  # A race between threads changes only which batches are cached.
            by_class = by_row._replace(
                stops=by_row.stops.copy(),  # The vote edits `stops`, which shares memory with `starts`.
                keys=self._class_codes[by_row.keys],
                own_keys=self._class_codes[lists.query_indices],
            )
            self._cache.append(_NeighborBatch(lists.query_indices, by_class, by_row.keys))

        self._index.map_neighbor_lists(None, self._cached_neighbor_count, cache_batch)


@kernel
def _fill_votes(
    batch: _NeighborBatch,
    kept_mask: Array,
    source_mask: Array,
    k: int,
    config: VoteConfig,
    buffers: VoteBuffers,
    out_votes: LeaveOneOutVotes,
) -> None:
    """Write the vote of each kept query row that still has `k` neighbors, and empty the other lists."""
    neighbors = batch.neighbors
    for query_index, row in enumerate(batch.query_rows):
        start = neighbors.starts[query_index]
        if not kept_mask[row] or _drop_removed_neighbors(batch, query_index, source_mask) < k:
            neighbors.stops[query_index] = start
            continue
        run_count = compute_vote_fractions(neighbors, query_index, k, buffers.vote_fractions)
        out_votes.predicted_codes[row] = select_class(neighbors, query_index, run_count, config, buffers)
        voter_codes = neighbors.keys[start : start + run_count]
        out_votes.margins[row] = (
            compute_vote_lead(voter_codes, neighbors.own_keys[query_index], buffers.votes) / k
        )


@inlined
def _drop_removed_neighbors(batch: _NeighborBatch, query_index: int, source_mask: Array) -> int:
    """Compact one query's runs in place, and return the number of rows that remain in them."""
    neighbors = batch.neighbors
    stop = neighbors.starts[query_index]
    row_count = 0
    for run_index in range(neighbors.starts[query_index], neighbors.stops[query_index]):
        if not source_mask[batch.sources[run_index]]:
            continue
        if stop < run_index:
            batch.sources[stop] = batch.sources[run_index]
            neighbors.distances[stop] = neighbors.distances[run_index]
            neighbors.keys[stop] = neighbors.keys[run_index]
            neighbors.counts[stop] = neighbors.counts[run_index]
        row_count += neighbors.counts[stop]
        stop += 1
    neighbors.stops[query_index] = stop
    return row_count


def compute_suspect_scores(index: NeighborIndex, class_codes: Ints, query_rows: Ints) -> Floats:
    """Return a score from 0 to 1 for each of `query_rows`, high where its neighbors contradict its label.

    The neighbors' weights fall linearly with distance, so the score is continuous in the data.
    """
    scores = np.empty(len(query_rows))
    k = min(_SCORE_NEIGHBOR_COUNT, len(class_codes) - 1)
    class_count = int(class_codes.max()) + 1

    def score_batch(query_indices: Ints, neighbors: NeighborCounts) -> None:
        buffers = make_vote_buffers(int((neighbors.stops - neighbors.starts).max()), class_count)
        _fill_scores(neighbors, query_indices, buffers, scores)

    if len(query_rows):
        index.map_neighbor_counts(None, k, class_codes, score_batch, query_rows)
    return scores


@kernel
def _fill_scores(
    neighbors: NeighborCounts, query_indices: Ints, buffers: VoteBuffers, out_scores: Floats
) -> None:
    for query_index, output_index in enumerate(query_indices):
        start = neighbors.starts[query_index]
        run_count = compute_vote_fractions(neighbors, query_index, neighbors.k, buffers.vote_fractions)
        distances = neighbors.distances[start : start + run_count]
        voter_codes = neighbors.keys[start : start + run_count]
        # One abstaining vote orders the rows whose neighbors are unanimous, by how near those are.
        total_vote = 1.0
        for run_index in range(run_count):
            relative_distance = distances[run_index] / distances[-1] if distances[-1] > 0 else 0.0
            weight = 1 - (1 - _FARTHEST_NEIGHBOR_WEIGHT) * relative_distance
            vote = buffers.vote_fractions[run_index] * weight
            buffers.votes[voter_codes[run_index]] += vote
            total_vote += vote
        lead = compute_vote_lead(voter_codes, neighbors.own_keys[query_index], buffers.votes)
        out_scores[output_index] = (1 - lead / total_vote) / 2
        for class_code in voter_codes:
            buffers.votes[class_code] = 0.0
