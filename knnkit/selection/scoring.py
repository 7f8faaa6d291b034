"""From one query's nearest slots to its hit and its margin, for each candidate of a block."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnkit.kernels.jit import inlined
from knnkit.kernels.metrics import Metric
from knnkit.kernels.simd import extract_lane, find_lowest_bit, load, store, vectorize_lanes, zeros_like
from knnkit.kernels.sorting import sort_nearest
from knnkit.search.neighbor_counts import NeighborCounts
from knnkit.selection.blocks import BLOCK_SIZE, CandidateBlocks
from knnkit.selection.bounds import add_tie_tolerance, convert_key_to_distance
from knnkit.selection.top_k import Query, TopKState, load_counts, load_lanes
from knnkit.utils.arrays import Floats, Ints
from knnkit.voting import (
    VoteBuffers,
    VoteConfig,
    compute_vote_fractions,
    compute_vote_lead,
    make_vote_buffers,
    select_class,
)


class LeaveOneOutResults(NamedTuple):
    """The result of each slot."""

    hits: NDArray[np.uint8]  # Shape (n_blocks, n_samples), with one bit per lane. A skipped lane is a hit.
    margins: Floats  # Shape (n_blocks, n_samples, BLOCK_SIZE), or empty.


class LaneVoteBuffers(NamedTuple):
    """Scratch arrays for the votes of one block."""

    keys: Floats  # Shape (n_samples + 1, BLOCK_SIZE): the keys of the slots that vote in any lane.
    positions: Ints  # The positions of those slots.
    stack: Ints
    neighbors: NeighborCounts  # The voters of one lane.
    vote_buffers: VoteBuffers


def make_lane_vote_buffers(
    row_count: int, k: int, class_count: int, absolute_tolerance: float
) -> LaneVoteBuffers:
    capacity = row_count + 1
    positions, stack, labels, counts = np.empty((4, capacity), np.int64)
    starts, stops, own_keys = np.zeros((3, 1), np.int64)
    neighbors = NeighborCounts(
        starts, stops, np.empty(capacity), labels, counts, own_keys, k, absolute_tolerance
    )
    vote_buffers = make_vote_buffers(row_count, class_count)
    return LaneVoteBuffers(np.empty((capacity, BLOCK_SIZE)), positions, stack, neighbors, vote_buffers)


@vectorize_lanes
@inlined
def _count_voters(key: float, threshold: float, label: int, required_label: int, count: int) -> float:
    return float(count) if (key < threshold) & (label == required_label) else 0.0


@inlined
def score_query(
    metric: Metric,
    blocks: CandidateBlocks,
    query: Query,
    state: TopKState,
    block: int,
    config: VoteConfig,
    buffers: LaneVoteBuffers,
    out_results: LeaveOneOutResults,
) -> None:
    """Count the voters of the query's own class. Only a close result, or a margin, needs the full vote."""
    k = query.k
    query_labels = load_lanes(blocks.labels, query.position, block)
    thresholds = add_tie_tolerance(query.bounds, load_lanes(state.keys, block, k - 1))
    slot_count = np.int64(0)
    for index in range(state.lengths[block]):
        keys = load_lanes(state.slot_keys, block, index)
        store(buffers.keys, slot_count * BLOCK_SIZE, keys)
        buffers.positions[np.uint64(slot_count)] = state.positions[np.uint64(block), np.uint64(index)]
        slot_count += (keys < thresholds) != 0
    voter_counts = zeros_like(thresholds)
    same_class_counts = zeros_like(thresholds)
    for index in range(slot_count):
        position = buffers.positions[np.uint64(index)]
        keys = load(buffers.keys, index * BLOCK_SIZE, BLOCK_SIZE)
        counts = load_counts(blocks, query, block, position)
        labels = load_lanes(blocks.labels, position, block)
        voter_counts = voter_counts + _count_voters(keys, thresholds, 0, 0, counts)
        same_class_counts = same_class_counts + _count_voters(keys, thresholds, labels, query_labels, counts)
    # No voter has more than one vote, and the winner has at least k / n_classes.
    hit_mask = voter_counts - same_class_counts < k / 2
    miss_mask = same_class_counts * len(config.class_sizes) < k
    undecided_mask = (thresholds >= 0) & ~(0 if query.with_margins else hit_mask | miss_mask)
    neighbors = buffers.neighbors
    while undecided_mask:
        lane = find_lowest_bit(undecided_mask)
        undecided_mask &= undecided_mask - 1
        query_label = blocks.labels[query.position, block, lane]
        neighbors.own_keys[0] = query_label
        threshold = extract_lane(thresholds, lane)
        has_tie = extract_lane(voter_counts, lane) > k
        _list_voters(metric, blocks, query, block, lane, threshold, has_tie, slot_count, buffers)
        run_count = compute_vote_fractions(neighbors, 0, k, buffers.vote_buffers.vote_fractions)
        winner = select_class(neighbors, 0, run_count, config, buffers.vote_buffers)
        hit_mask |= (winner == query_label) << lane
        if query.with_margins:
            hit_distance = convert_key_to_distance(metric, query.bounds, state.keys[block, k, lane])
            miss_distance = convert_key_to_distance(metric, query.bounds, state.keys[block, k + 1, lane])
            vote_margin = compute_vote_lead(
                neighbors.keys[:run_count], query_label, buffers.vote_buffers.votes
            )
            margin = (vote_margin / k + _compute_distance_margin(hit_distance, miss_distance)) / 2
            out_results.margins[block, query.position, lane] = margin
    out_results.hits[block, query.position] = hit_mask


@inlined
def _list_voters(
    metric: Metric,
    blocks: CandidateBlocks,
    query: Query,
    block: int,
    lane: int,
    threshold: float,
    has_tie: bool,
    slot_count: int,
    buffers: LaneVoteBuffers,
) -> None:
    """Write one lane's voters to `buffers.neighbors`. Their order matters only with a tie at the k-th."""
    neighbors = buffers.neighbors
    distances = neighbors.distances
    positions = neighbors.counts  # Each position is replaced by its count below.
    run_count = np.int64(0)
    for index in range(slot_count):
        distances[np.uint64(run_count)] = buffers.keys[index, lane]
        positions[np.uint64(run_count)] = buffers.positions[index]
        run_count += buffers.keys[index, lane] < threshold
    for run in range(run_count):
        distances[run] = convert_key_to_distance(metric, query.bounds, distances[run])
    if has_tie:
        k = min(query.k, run_count)
        run_count = sort_nearest(
            distances, positions, np.int64(0), run_count, k, neighbors.absolute_tolerance, buffers.stack
        )
    for run in range(run_count):
        position = np.uint64(positions[run])
        neighbors.keys[run] = blocks.labels[position, block, lane]
        neighbors.counts[run] = blocks.counts[position, block, lane] - (positions[run] == query.position)
    neighbors.stops[0] = run_count


@inlined
def _compute_distance_margin(hit_distance: float, miss_distance: float) -> float:
    if hit_distance == np.inf:  # The query is the only row of its class.
        return -1.0
    if miss_distance == hit_distance:
        return 0.0
    return (miss_distance - hit_distance) / (miss_distance + hit_distance)
