"""A k-d tree of the rows in the selected columns, in which equal rows form groups."""

from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.sorting import quickselect
from knnkit.utils.arrays import Floats, Ints

LEAF_SIZE = 32
BOX_LANES = 4  # Columns of a bounding box in one vector.
_NO_NODE = 0  # Splitting continues within a leaf to find its groups, and stores no nodes there.
ROOT = 1


class KDTree(NamedTuple):
    """A tree that never splits a group. A leaf has at most `LEAF_SIZE` positions, or else one group."""

    rows: Ints  # Shape (n_samples,): the row at each position.
    points: Floats  # Shape (n_columns, n_samples + LEAF_SIZE). The padding is for the last vector load.
    groups: Ints  # Shape (n_samples, 2): where each position's group starts and stops.
    nodes: Ints  # Shape (n_nodes, 3): start, stop and the first of two adjacent children (0 for a leaf).
    boxes: Floats  # Shape (n_nodes, 2, n_padded_columns): the minima and the maxima, padded with zeros.


def build_kd_tree(columns: Floats) -> KDTree:
    """Build the tree of `columns`, of shape (n_columns, n_samples). Row order does not affect its shape."""
    column_count, row_count = columns.shape
    tree = KDTree(
        np.arange(row_count),
        np.zeros((column_count, row_count + LEAF_SIZE)),
        np.empty((row_count, 2), np.int64),
        np.empty((2 * row_count, 3), np.int64),
        np.zeros((2 * row_count, 2, -(-column_count // BOX_LANES) * BOX_LANES)),
    )
    _split_nodes(columns, tree, np.empty(row_count), np.empty((row_count + 1, 3), np.int64))
    tree.points[:, :row_count] = columns.take(tree.rows, axis=1)
    return tree


@kernel
def _split_nodes(columns: Floats, tree: KDTree, keys: Floats, stack: Ints) -> None:
    rows = tree.rows
    _set_range(stack, 0, 0, len(rows), ROOT)
    depth = 1
    next_node = ROOT + 1
    while depth:
        depth -= 1
        start = stack[depth, 0]
        stop = stack[depth, 1]
        node = stack[depth, 2]
        split_column = _compute_box(columns, rows[start:stop], tree.boxes[node])
        child = next_node if split_column >= 0 and stop - start > LEAF_SIZE else _NO_NODE
        _set_range(tree.nodes, node, start, stop, child)
        if split_column < 0:
            for position in range(start, stop):
                tree.groups[position, 0] = start
                tree.groups[position, 1] = stop
            continue
        for position in range(start, stop):
            keys[position] = columns[split_column, rows[position]]
        middle = _partition_near_median(keys, rows, start, stop)
        second_child = _NO_NODE
        if child != _NO_NODE:
            second_child = child + 1
            next_node += 2
        _set_range(stack, depth, middle, stop, second_child)
        _set_range(stack, depth + 1, start, middle, child)
        depth += 2


@inlined
def _set_range(out_ranges: Ints, index: int, start: int, stop: int, node: int) -> None:
    out_ranges[index, 0] = start
    out_ranges[index, 1] = stop
    out_ranges[index, 2] = node


@inlined
def _compute_box(columns: Floats, rows: Ints, out_box: Floats) -> int:
    """Write the bounding box of `rows`, and return its longest column, or -1 if the rows are all equal."""
    longest_column = -1
    max_extent = 0.0
    for column in range(len(columns)):
        low = np.inf
        high = -np.inf
        for row in rows:
            low = min(low, columns[column, np.uint64(row)])
            high = max(high, columns[column, np.uint64(row)])
        out_box[0, column] = low
        out_box[1, column] = high
        if high - low > max_extent:
            longest_column = column
            max_extent = high - low
    return longest_column


@inlined
def _partition_near_median(keys: Floats, rows: Ints, start: int, stop: int) -> int:
    """Move low keys before high ones, and return the change of key that is nearest to the middle."""
    middle = (start + stop) >> 1
    quickselect(keys, rows, start, stop, middle)
    median = keys[middle]
    equal_start = middle
    equal_stop = middle + 1
    for position in range(middle - 1, start - 1, -1):
        if keys[position] == median:
            equal_start -= 1
            keys[position], keys[equal_start] = keys[equal_start], median
            rows[position], rows[equal_start] = rows[equal_start], rows[position]
    for position in range(middle + 1, stop):
        if keys[position] == median:
            keys[position], keys[equal_stop] = keys[equal_stop], median
            rows[position], rows[equal_stop] = rows[equal_stop], rows[position]
            equal_stop += 1
    if equal_stop == stop or (equal_start > start and middle - equal_start <= equal_stop - middle):
        return equal_start
    return equal_stop
