"""One query's nearest slots, for a block of candidates at once."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnkit.kernels.jit import inlined
from knnkit.kernels.metrics import Metric
from knnkit.kernels.simd import (
    Vector,
    load,
    make_aligned_zeros,
    maximum,
    minimum,
    prefetch,
    reduce_min,
    store,
    vectorize_lanes,
)
from knnkit.selection.blocks import BLOCK_SIZE, CandidateBlocks
from knnkit.selection.bounds import (
    UNKNOWN,
    MetricBounds,
    add_tie_tolerance,
    compute_key,
    compute_radius,
    get_kind,
)
from knnkit.utils.arrays import Array, Floats, Ints

_STRIDE = 16  # Neighbors that are tested against one threshold, without a branch.


class Query(NamedTuple):
    """The slot that is being classified, and the parameters of the search."""

    position: int
    norm: float  # Its partial distance from the origin.
    bounds: MetricBounds
    k: int
    with_margins: bool


class TopKState(NamedTuple):
    """What each block has found so far for one query."""

    keys: Floats  # Shape (n_blocks, k + 2, BLOCK_SIZE): the k smallest, then the nearest hit's and miss's.
    radii: Floats  # Shape (n_blocks,): a partial distance at which no row can be a neighbor.
    positions: NDArray[np.uint32]  # Shape (n_blocks, n_samples + 1): the slots that passed any lane's test.
    slot_keys: Floats  # Shape (n_blocks, n_samples + 1, BLOCK_SIZE): the keys of those slots.
    lengths: Ints  # Shape (n_blocks,): the used length of `positions`.
    partial_sums: Floats  # Shape (n_samples, 3): the metric's sums over the selected columns.
    pending_keys: Floats  # Shape (2, k * _STRIDE, BLOCK_SIZE): a double buffer for insertion.


def make_top_k_state(blocks: CandidateBlocks, k: int) -> TopKState:
    row_count, block_count, _ = blocks.values.shape
    return TopKState(
        make_aligned_zeros((block_count, k + 2, BLOCK_SIZE), float),
        np.empty(block_count),
        np.empty((block_count, row_count + 1), np.uint32),
        make_aligned_zeros((block_count, row_count + 1, BLOCK_SIZE), float),
        np.empty(block_count, np.int64),
        np.empty((row_count, 3)),
        make_aligned_zeros((2, k * _STRIDE, BLOCK_SIZE), float),
    )


@vectorize_lanes
@inlined
def _select_by_count(count: int, threshold: int, if_above: float, otherwise: float) -> float:
    return if_above if count > threshold else otherwise


@vectorize_lanes
@inlined
def _exclude_query(count: int, is_query: bool) -> np.int32:
    return np.int32(count - is_query)


@vectorize_lanes
@inlined
def _mask_key_by_label(is_hit: bool, label: int, query_label: int, key: float) -> float:
    return key if (label == query_label) == is_hit else np.inf


@inlined
def load_lanes(array: Array, row: int, column: int) -> Vector:
    return load(array, (row * array.shape[1] + column) * BLOCK_SIZE, BLOCK_SIZE)


@inlined
def store_lanes(array: Array, row: int, column: int, lanes: Vector) -> None:
    store(array, (row * array.shape[1] + column) * BLOCK_SIZE, lanes)


@inlined
def load_counts(blocks: CandidateBlocks, query: Query, block: int, position: int) -> Vector:
    """Return the number of rows in a slot, without the query itself."""
    return _exclude_query(load_lanes(blocks.counts, position, block), position == query.position)


@inlined
def _compute_keys(
    metric: Metric, blocks: CandidateBlocks, query: Query, partial_sums: Floats, block: int, position: int
) -> Vector:
    """Return a slot's key in each lane. `_insert_slots` masks the lanes in which the slot is empty."""
    index = np.uint64(position)
    sums = partial_sums[index, 0], partial_sums[index, 1], partial_sums[index, 2]
    query_values = load_lanes(blocks.values, query.position, block)
    return compute_key(metric, query.bounds, sums, query_values, load_lanes(blocks.values, position, block))


@inlined
def initialize_top_k(
    metric: Metric, blocks: CandidateBlocks, query: Query, state: TopKState, block: int, group: Ints
) -> None:
    """Start with the query's own group, where keys increase on both sides of its slot."""
    # A lane needs no neighbors if its candidate is abandoned, or the query's slot is empty in it.
    query_counts = minimum(
        load_lanes(blocks.counts, query.position, block),
        load(blocks.is_active, block * BLOCK_SIZE, BLOCK_SIZE),
    )
    thresholds = _select_by_count(query_counts, 0, np.inf, -np.inf)
    for rank in range(query.k + 2):
        store_lanes(state.keys, block, rank, thresholds)
    length = np.int64(0)  # A literal would make Numba compile each callee twice.
    for start, stop, step in ((query.position, group[1], 1), (query.position - 1, group[0] - 1, -1)):
        for position in range(start, stop, step):
            for term in range(3):
                state.partial_sums[position, term] = state.partial_sums[query.position, term]
            keys = _compute_keys(metric, blocks, query, state.partial_sums, block, position)
            if _select_by_count(load_counts(blocks, query, block, position), 0, keys, np.inf) < thresholds:
                state.positions[block, length] = position
                store_lanes(state.slot_keys, block, length, keys)
                _insert_slots(blocks, query, state, block, length, length + 1)
                length += 1
                thresholds = _compute_thresholds(query, state, block)
            elif position != query.position and get_kind(metric) != UNKNOWN:
                break
    state.lengths[block] = length
    state.radii[block] = _compute_block_radius(metric, blocks, query, block, thresholds)


@inlined
def _insert_slots(
    blocks: CandidateBlocks, query: Query, state: TopKState, block: int, start: int, stop: int
) -> None:
    """Insert the keys of entries `start:stop` among the k smallest, once for each of their rows.

    No selected value is stored at the address that it came from: LLVM would use a masked store, which is
    very slow on AMD processors.
    """
    k = query.k
    pending_keys = state.pending_keys
    pending_count = 0
    hit_keys = load_lanes(state.keys, block, k)
    miss_keys = load_lanes(state.keys, block, k + 1)
    for index in range(start, stop):
        position = np.int64(state.positions[np.uint64(block), np.uint64(index)])
        counts = load_counts(blocks, query, block, position)
        prefetch(blocks.labels, (position * blocks.labels.shape[1] + block) * BLOCK_SIZE)
        keys = load_lanes(state.slot_keys, block, index) + _select_by_count(counts, 0, 0.0, np.inf)
        store_lanes(state.slot_keys, block, index, keys)
        if query.with_margins:
            labels = load_lanes(blocks.labels, position, block)
            query_labels = load_lanes(blocks.labels, query.position, block)
            hit_keys = minimum(hit_keys, _mask_key_by_label(True, labels, query_labels, keys))
            miss_keys = minimum(miss_keys, _mask_key_by_label(False, labels, query_labels, keys))
        for copy_count in range(1, k + 1):
            store_lanes(pending_keys, 0, pending_count, keys)
            pending_count += 1
            keys = _select_by_count(counts, copy_count, keys, np.inf)
            if not keys < load_lanes(state.keys, block, k - 1):
                break
    store_lanes(state.keys, block, k, hit_keys)
    store_lanes(state.keys, block, k + 1, miss_keys)
    # Each rank keeps the smallest key and passes the others on. In this order, it stays in a register.
    for rank in range(k):
        smallest_keys = load_lanes(state.keys, block, rank)
        for index in range(pending_count):
            keys = load_lanes(pending_keys, rank & 1, index)
            store_lanes(pending_keys, ~rank & 1, index, maximum(smallest_keys, keys))
            smallest_keys = minimum(smallest_keys, keys)
        store_lanes(state.keys, block, rank, smallest_keys)


@inlined
def _compute_thresholds(query: Query, state: TopKState, block: int) -> Vector:
    """Return the key in each lane from which a row cannot affect the result."""
    thresholds = load_lanes(state.keys, block, query.k - 1)
    if query.with_margins:
        thresholds = maximum(thresholds, load_lanes(state.keys, block, query.k))
        thresholds = maximum(thresholds, load_lanes(state.keys, block, query.k + 1))
    return add_tie_tolerance(query.bounds, thresholds)


@inlined
def _compute_block_radius(
    metric: Metric, blocks: CandidateBlocks, query: Query, block: int, thresholds: Vector
) -> float:
    query_values = load_lanes(blocks.values, query.position, block)
    return -reduce_min(compute_radius(metric, thresholds, query_values, query.norm) * -1.0)


@inlined
def push_neighbors(
    metric: Metric,
    blocks: CandidateBlocks,
    query: Query,
    state: TopKState,
    block: int,
    neighbors: Ints,
    lower_bounds: Floats,
) -> None:
    """Test `neighbors` up to the radius. `lower_bounds[i]` bounds the partial distances from `i` on."""
    length = state.lengths[block]
    start = 0
    while start < len(neighbors) and lower_bounds[start] < state.radii[block]:
        thresholds = _compute_thresholds(query, state, block)
        previous_length = length
        for index in range(start, min(start + _STRIDE, len(neighbors))):
            position = neighbors[np.uint64(index)]
            next_block_offset = (position * blocks.values.shape[1] + block + 1) * BLOCK_SIZE
            prefetch(blocks.values, next_block_offset)
            prefetch(blocks.counts, next_block_offset)
            keys = _compute_keys(metric, blocks, query, state.partial_sums, block, position)
            state.positions[np.uint64(block), np.uint64(length)] = position
            store_lanes(state.slot_keys, block, length, keys)
            length += (keys < thresholds) != 0
        start += _STRIDE
        if length > previous_length:
            _insert_slots(blocks, query, state, block, previous_length, length)
            thresholds = _compute_thresholds(query, state, block)
            state.radii[block] = _compute_block_radius(metric, blocks, query, block, thresholds)
    state.lengths[block] = length
