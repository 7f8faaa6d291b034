"""The main kernel: finds a query's neighbors in the selected columns once, and tests them in every block."""

from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.metrics import Metric, add_sums
from knnkit.kernels.simd import (
    extract_lane,
    find_lowest_bit,
    load,
    maximum,
    minimum,
    store,
    vectorize_lanes,
    zeros_like,
)
from knnkit.selection.blocks import CandidateBlocks
from knnkit.selection.bounds import ADDITIVE, MetricBounds, get_kind
from knnkit.selection.kd_tree import BOX_LANES, LEAF_SIZE, ROOT, KDTree
from knnkit.selection.scoring import LaneVoteBuffers, LeaveOneOutResults, score_query
from knnkit.selection.top_k import Query, TopKState, initialize_top_k, push_neighbors
from knnkit.utils.arrays import Floats, Ints
from knnkit.voting import VoteConfig

_NEIGHBORS_PER_BLOCK = 16  # The more blocks share a list of neighbors, the longer it is worth making.
_MAX_NEIGHBORS_PER_ROUND = 256
_MIN_BLOCKS_TO_SORT = 3
_BUCKET_COUNT = 32


class TraversalBuffers(NamedTuple):
    """Scratch arrays for the traversal of the tree."""

    stack_nodes: Ints
    stack_distances: Floats  # The partial distance to the box of each node on the stack.
    partial_distances: Floats  # By position.
    neighbors: Ints  # Positions within the radius.
    sorted_neighbors: Ints
    lower_bounds: Floats  # The least partial distance from each sorted neighbor on, or 0 if unsorted.
    bucket_offsets: Ints
    query_point: Floats  # Padded as the boxes are.


def make_traversal_buffers(tree: KDTree) -> TraversalBuffers:
    row_count = len(tree.rows)
    stack_nodes, neighbors, sorted_neighbors = np.empty((3, row_count + 1), np.int64)
    stack_distances, partial_distances, lower_bounds = np.zeros((3, row_count + LEAF_SIZE))
    bucket_offsets = np.empty(_BUCKET_COUNT + 2, np.int64)
    return TraversalBuffers(
        stack_nodes,
        stack_distances,
        partial_distances,
        neighbors,
        sorted_neighbors,
        lower_bounds,
        bucket_offsets,
        np.zeros(max(tree.boxes.shape[2], BOX_LANES)),
    )


@kernel
def classify_leave_one_out(
    metric: Metric,
    tree_metric: Metric,
    bounds: MetricBounds,
    tree: KDTree,
    blocks: CandidateBlocks,
    config: VoteConfig,
    with_margins: bool,
    query_positions: Ints,
    active_blocks: Ints,
    buffers: TraversalBuffers,
    state: TopKState,
    vote_buffers: LaneVoteBuffers,
    out_results: LeaveOneOutResults,
) -> None:
    """Classify the slots at `query_positions` by all other rows, in each of `active_blocks`."""
    round_size = min(_NEIGHBORS_PER_BLOCK * len(active_blocks), _MAX_NEIGHBORS_PER_ROUND)
    for position in query_positions:
        norm = 0.0
        for column in range(len(tree.points)):
            buffers.query_point[column] = tree.points[column, position]
            norm += tree_metric.terms(tree.points[column, position], 0.0)[0]
        query = Query(position, norm, bounds, vote_buffers.neighbors.k, with_margins)
        _compute_partial_sums(metric, tree.points, position, position, state.partial_sums)
        for block in active_blocks:
            initialize_top_k(metric, blocks, query, state, block, tree.groups[position])
        buffers.stack_nodes[0] = ROOT
        buffers.stack_distances[0] = 0.0
        depth = np.int64(1)
        while depth:
            radius = -np.inf
            for block in active_blocks:
                radius = max(radius, state.radii[block])
            depth, neighbor_count = _collect_neighbors(
                tree_metric, tree, blocks, position, radius, depth, round_size, buffers
            )
            neighbors = buffers.neighbors[:neighbor_count]
            for neighbor in neighbors:
                if get_kind(metric) == ADDITIVE:
                    state.partial_sums[np.uint64(neighbor), 0] = buffers.partial_distances[
                        np.uint64(neighbor)
                    ]
                else:
                    _compute_partial_sums(metric, tree.points, position, neighbor, state.partial_sums)
            if blocks.values.shape[1] >= _MIN_BLOCKS_TO_SORT:
                _sort_by_buckets(buffers, neighbor_count)
                neighbors = buffers.sorted_neighbors[:neighbor_count]
            for block in active_blocks:
                push_neighbors(metric, blocks, query, state, block, neighbors, buffers.lower_bounds)
        for block in active_blocks:
            if state.lengths[block]:
                score_query(metric, blocks, query, state, block, config, vote_buffers, out_results)


@inlined
def _compute_partial_sums(
    metric: Metric, points: Floats, position: int, neighbor: int, out_sums: Floats
) -> None:
    sums = 0.0, 0.0, 0.0
    for column in range(len(points)):
        sums = add_sums(sums, metric.terms(points[column, position], points[column, np.uint64(neighbor)]))
    out_sums[neighbor, 0], out_sums[neighbor, 1], out_sums[neighbor, 2] = sums


@vectorize_lanes
@inlined
def _compute_term(tree_metric: Metric, query_value: float, value: float) -> float:
    return tree_metric.terms(query_value, value)[0]


@inlined
def _collect_neighbors(
    tree_metric: Metric,
    tree: KDTree,
    blocks: CandidateBlocks,
    position: int,
    radius: float,
    depth: int,
    required_count: int,
    buffers: TraversalBuffers,
) -> tuple[int, int]:
    """Resume the traversal, nearer boxes first, until `required_count` rows within `radius` are found.

    Returns the new stack depth, and the number of positions written to `buffers.neighbors`.
    """
    points = tree.points
    neighbor_count = 0
    while depth and neighbor_count < required_count:
        depth -= 1
        if buffers.stack_distances[depth] >= radius:
            continue
        node = np.uint64(buffers.stack_nodes[depth])
        child = tree.nodes[node, 2]
        if child:
            first_distance = _compute_box_distance(tree_metric, tree.boxes, buffers.query_point, child)
            second_distance = _compute_box_distance(tree_metric, tree.boxes, buffers.query_point, child + 1)
            buffers.stack_nodes[depth] = child + (first_distance <= second_distance)
            buffers.stack_distances[depth] = max(first_distance, second_distance)
            buffers.stack_nodes[depth + 1] = child + (first_distance > second_distance)
            buffers.stack_distances[depth + 1] = min(first_distance, second_distance)
            depth += 2
            continue
        start = tree.nodes[node, 0]
        stop = tree.nodes[node, 1]
        group_start = tree.groups[position, 0]
        group_stop = tree.groups[position, 1]
        while (
            start < stop and not blocks.padding_mask[start] and (start != group_start or stop != group_stop)
        ):
            distances = load(blocks.padding_mask, start, LEAF_SIZE)
            for column in range(len(points)):
                values = load(points, column * points.shape[1] + start, LEAF_SIZE)
                distances = distances + _compute_term(
                    tree_metric, points[column, np.uint64(position)], values
                )
            within_mask = (distances < radius) & (1 << min(stop - start, LEAF_SIZE)) - 1
            if within_mask:
                store(buffers.partial_distances, start, distances)
            while within_mask:
                neighbor = start + find_lowest_bit(within_mask)
                buffers.neighbors[np.uint64(neighbor_count)] = neighbor
                neighbor_count += (neighbor < group_start) | (neighbor >= group_stop)
                within_mask &= within_mask - 1
            start += LEAF_SIZE
    return depth, neighbor_count


@inlined
def _compute_box_distance(tree_metric: Metric, boxes: Floats, point: Floats, node: int) -> float:
    column_count = boxes.shape[2]
    terms = zeros_like(load(point, 0, BOX_LANES))
    for column in range(0, column_count, BOX_LANES):
        values = load(point, column, BOX_LANES)
        minima = load(boxes, 2 * node * column_count + column, BOX_LANES)
        maxima = load(boxes, (2 * node + 1) * column_count + column, BOX_LANES)
        terms = terms + _compute_term(tree_metric, values, minimum(maximum(values, minima), maxima))
    distance = 0.0
    for lane in range(BOX_LANES):
        distance += extract_lane(terms, lane)
    return distance


@inlined
def _sort_by_buckets(buffers: TraversalBuffers, neighbor_count: int) -> None:
    """Sort the neighbors approximately, by counting. `lower_bounds` accounts for the remaining disorder."""
    neighbors = buffers.neighbors[:neighbor_count]
    distances = buffers.partial_distances
    offsets = buffers.bucket_offsets
    max_distance = 1e-300
    for neighbor in neighbors:
        max_distance = max(max_distance, distances[np.uint64(neighbor)])
    scale = (_BUCKET_COUNT - 1) / max_distance
    for bucket in range(len(offsets)):
        offsets[bucket] = 0
    for neighbor in neighbors:
        offsets[np.uint64(np.int64(distances[np.uint64(neighbor)] * scale) + 1)] += 1
    for bucket in range(_BUCKET_COUNT):
        offsets[bucket + 1] += offsets[bucket]
    for neighbor in neighbors:
        bucket_index = np.uint64(np.int64(distances[np.uint64(neighbor)] * scale))
        buffers.sorted_neighbors[np.uint64(offsets[bucket_index])] = neighbor
        offsets[bucket_index] += 1
    lower_bound = np.inf
    for index in range(neighbor_count - 1, -1, -1):
        lower_bound = min(lower_bound, distances[np.uint64(buffers.sorted_neighbors[np.uint64(index)])])
        buffers.lower_bounds[np.uint64(index)] = lower_bound
