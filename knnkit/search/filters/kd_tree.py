"""The filter for rows with few columns: a k-d tree that holds a node's sixteen children in one vector.

Rows are ordered by median splits, so that each run of 16, 16², ... rows has a small bounding box. A query
visits the nearest box first, and prunes the boxes beyond its limit. All arithmetic is float64, so a row's
sum of terms, such as its squared distance, is both of its bounds.
"""

import itertools
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.metrics import METRICS, Metric
from knnkit.kernels.simd import find_lowest_bit, load, make_aligned_zeros, maximum, reduce_min, store
from knnkit.kernels.sorting import quickselect
from knnkit.kernels.top_k import CandidateBuffer, push_candidate_lanes
from knnkit.search.dense_rows import DenseRows
from knnkit.search.filters.base import Filter, get_euclidean_margin
from knnkit.utils.arrays import Floats, Ints, Matrix, compute_offsets, make_read_only
from knnkit.utils.parallel import map_chunks

FANOUT = 16
_MIN_THREAD_ROWS = 20_000
_MIN_SORTED_VALUES = 1 << 17  # From this size the tree exceeds the cache, so sorting the queries saves time.


class Tree(NamedTuple):
    """Arrays of shape (node, column, lane). Lane `i` of node `n` bounds its child `FANOUT * n + i`."""

    leaves: Floats
    box_minima: Floats
    box_maxima: Floats
    level_offsets: Ints  # The first node of each level in the box arrays, from the bottom up.


class KDTreeFilter(Filter[DenseRows]):
    max_batch_size = 2048

    def __init__(self, rows: DenseRows, distinct_rows: Ints, metric: Metric, n_jobs: int | None) -> None:
        self.normalize = metric.geometry == "sphere"
        points = self._get_points(rows, distinct_rows)
        order = _order_by_splits(points, FANOUT, n_jobs)
        super().__init__(rows, distinct_rows[order], metric, n_jobs)
        self.tree = _build_tree(points, order, n_jobs)

    def _get_points(self, rows: DenseRows, row_indices: Ints | None = None) -> Floats:
        if row_indices is None:
            row_indices = np.arange(rows.row_count)
        if len(row_indices) == rows.row_count and not self.normalize:
            return make_read_only(rows.matrix, np.float64)
        return make_read_only(rows.gather_points(row_indices, self.normalize))

    def estimate_query_seconds(self) -> float:
        return 1e-7 * 1.7**self.rows.column_count

    def estimate_push_count(self, k: int) -> int:
        # Few rows pass. A buffer of several megabytes would cause page faults in every batch.
        return 64 + 6 * k

    def order_queries(self, X: Matrix) -> Ints | None:
        if self.tree.leaves.size < _MIN_SORTED_VALUES or X.shape[0] < 4 * self.max_batch_size:
            return None
        queries = DenseRows(np.asarray(X.toarray() if sp.issparse(X) else X, np.float64))
        return _order_by_splits(self._get_points(queries), FANOUT**2, self.n_jobs)

    def push_candidates(self, queries: DenseRows, buffer: CandidateBuffer) -> None:
        level_count = len(self.tree.level_offsets)
        _traverse_tree(
            METRICS["euclidean"] if self.normalize else self.metric,
            self._get_points(queries),
            self.tree,
            self.row_order,
            get_euclidean_margin(self.metric) ** 2,
            make_aligned_zeros((level_count, FANOUT), np.float64),
            np.empty(level_count, np.int64),
            buffer,
        )


def _build_tree(points: Floats, order: Ints, n_jobs: int | None) -> Tree:
    leaf_count = -(-len(points) // FANOUT)
    node_counts = [-(-leaf_count // FANOUT)]
    while node_counts[-1] > 1:
        node_counts.append(-(-node_counts[-1] // FANOUT))
    column_count = points.shape[1]
    tree = Tree(
        leaves=make_aligned_zeros((leaf_count, column_count, FANOUT), np.float64),
        box_minima=make_aligned_zeros((sum(node_counts), column_count, FANOUT), np.float64),
        box_maxima=make_aligned_zeros((sum(node_counts), column_count, FANOUT), np.float64),
        level_offsets=compute_offsets(node_counts),
    )
    # An unused lane is infinite, so it is far from every query.
    tree.leaves[-1] = tree.box_minima[:] = tree.box_maxima[:] = np.inf

    def fill_chunk(start: int, stop: int) -> None:
        _fill_leaves(points, order[start:stop], tree.leaves[start // FANOUT :])

    map_chunks(fill_chunk, len(order), 1 << 16, n_jobs, "Indexing")
    child_minima = child_maxima = tree.leaves
    for start, stop in itertools.pairwise(tree.level_offsets):
        _fill_boxes(child_minima, child_maxima, tree.box_minima[start:stop], tree.box_maxima[start:stop])
        child_minima = tree.box_minima[start:stop]
        child_maxima = tree.box_maxima[start:stop]
    return tree


def _order_by_splits(points: Floats, leaf_size: int, n_jobs: int | None) -> Ints:
    """Return the order of the points after recursive median splits, down to ranges of `leaf_size`."""
    order = np.arange(len(points))
    keys = np.empty(len(points))
    boundaries = [0, len(points)]

    def split_once(part: int, _: int) -> int:
        return _split_range(points, order, keys, boundaries[part], boundaries[part + 1])

    def split_fully(part: int, _: int) -> None:
        stack = np.empty(128, np.int64)
        _split_recursively(points, order, keys, boundaries[part], boundaries[part + 1], leaf_size, stack)

    while len(boundaries) <= 8 and len(points) >= _MIN_THREAD_ROWS * (len(boundaries) - 1):
        boundaries = sorted(boundaries + map_chunks(split_once, len(boundaries) - 1, 1, n_jobs, "Indexing"))
    map_chunks(split_fully, len(boundaries) - 1, 1, n_jobs, "Indexing")
    return order


@kernel
def _split_range(points: Floats, order: Ints, keys: Floats, start: int, stop: int) -> int:
    """Partition `order[start:stop]` on its widest column, between two nodes, and return the boundary."""
    length = stop - start
    node_size = 1
    while node_size * FANOUT < length:
        node_size *= FANOUT
    middle = start + ((length + node_size - 1) // node_size + 1) // 2 * node_size
    widest_column = 0
    widest_range = -1.0
    for column in range(points.shape[1]):
        low = high = points[order[start], column]
        for position in range(start, stop, 1 + length // 32):
            value = points[np.uint64(order[position]), column]
            low = min(low, value)
            high = max(high, value)
        if high - low > widest_range:
            widest_column = column
            widest_range = high - low
    for position in range(start, stop):
        keys[position] = points[np.uint64(order[position]), widest_column]
    quickselect(keys, order, start, stop, middle)
    return middle


@kernel
def _split_recursively(
    points: Floats, order: Ints, keys: Floats, start: int, stop: int, leaf_size: int, stack: Ints
) -> None:
    depth = 0
    stack[0] = stop
    while depth >= 0:
        if stack[depth] - start > leaf_size:
            stack[depth + 1] = _split_range(points, order, keys, start, stack[depth])
            depth += 1
        else:
            start = stack[depth]
            depth -= 1


@kernel
def _fill_leaves(points: Floats, order: Ints, out_leaves: Floats) -> None:
    for position in range(len(order)):
        for column in range(points.shape[1]):
            out_leaves[position // FANOUT, column, position % FANOUT] = points[order[position], column]


@kernel
def _fill_boxes(child_minima: Floats, child_maxima: Floats, out_minima: Floats, out_maxima: Floats) -> None:
    """Write the bounding box of each child node, ignoring its infinite lanes."""
    for child in range(len(child_minima)):
        for column in range(child_minima.shape[1]):
            high = -np.inf
            for value in child_maxima[child, column]:
                high = max(high, value if value < np.inf else -np.inf)
            out_maxima[child // FANOUT, column, child % FANOUT] = high
            low = reduce_min(load(child_minima[child, column], 0, FANOUT))
            out_minima[child // FANOUT, column, child % FANOUT] = low


@kernel
def _traverse_tree(
    metric: Metric,
    queries: Floats,
    tree: Tree,
    row_order: Ints,
    margin: float,
    lower_bounds: Floats,
    nodes: Ints,
    buffer: CandidateBuffer,
) -> None:
    """`lower_bounds[level]` holds the sums to the boxes of `nodes[level]`, and infinity for visited boxes."""
    root_level = len(tree.level_offsets) - 2
    column_count = queries.shape[1]
    for query in range(len(queries)):
        point = queries[query]
        limit = np.inf
        level = root_level
        nodes[level] = 0
        _fill_box_bounds(metric, point, tree, tree.level_offsets[level], level, lower_bounds)
        while level <= root_level:
            box_bounds = load(lower_bounds, level * FANOUT, FANOUT)
            if not box_bounds < limit:
                level += 1
                continue
            lane = find_lowest_bit(box_bounds <= reduce_min(box_bounds))
            lower_bounds[level, lane] = np.inf
            child = nodes[level] * FANOUT + lane
            if level:
                level -= 1
                nodes[level] = child
                _fill_box_bounds(metric, point, tree, tree.level_offsets[level] + child, level, lower_bounds)
                continue
            sums = metric.terms(load(tree.leaves, child * column_count * FANOUT, FANOUT), point[0])[0]
            for column in range(1, column_count):
                values = load(tree.leaves, (child * column_count + column) * FANOUT, FANOUT)
                sums = sums + metric.terms(values, point[column])[0]
            row_mask = sums < limit
            if row_mask:
                store(lower_bounds, (root_level + 1) * FANOUT, sums)
                rows = row_order[child * FANOUT :]
                limit = push_candidate_lanes(
                    buffer, query, rows, lower_bounds[root_level + 1], row_mask, margin
                )


@inlined
def _fill_box_bounds(
    metric: Metric, point: Floats, tree: Tree, node: int, level: int, out_bounds: Floats
) -> None:
    for column in range(len(point)):
        offset = (node * len(point) + column) * FANOUT
        below = load(tree.box_minima, offset, FANOUT) - point[column]
        above = (load(tree.box_maxima, offset, FANOUT) - point[column]) * -1.0
        sums = metric.terms(maximum(maximum(below, above), 0.0), 0.0)[0]
        store(out_bounds, level * FANOUT, sums + load(out_bounds, level * FANOUT, FANOUT) if column else sums)
