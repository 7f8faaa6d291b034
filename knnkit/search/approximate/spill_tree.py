"""The hybrid spill tree [1]_.

A node splits its rows at their median along the line between two distant rows. Its children share the rows
within `tau` of that plane, and a query descends into one child only. If a child would hold more than
`MAX_CHILD_FRACTION` of the rows, or the tree would exceed `MAX_GROWTH`, the children do not overlap, and a
query within `tau` of the plane visits both. In both cases it finds every row within `tau` of itself.

The planes are chosen on a sample, and then all rows are assigned to leaves.

.. [1] Liu, Moore, Gray and Yang (2004). An investigation of practical approximate nearest neighbor
   algorithms. Advances in Neural Information Processing Systems 17.
"""

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.projections import draw_projection, project_rows
from knnkit.kernels.sorting import quickselect
from knnkit.search.approximate.partition import (
    LARGE_ROW_COUNT,
    Assignments,
    Partition,
    Points,
    SearchSettings,
    TrainingPoints,
    round_distance,
)
from knnkit.utils.arrays import Array, Csr, Floats, Ints, make_read_only

MAX_CHILD_FRACTION = 0.7  # The paper's ρ.
MAX_GROWTH = 1.25  # The most copies of the average row in one tree.
_SAMPLES_PER_LEAF = 32
_PIVOT_CANDIDATES = 32  # The rows among which the distant pair is chosen.
_MAX_DEPTH = 64


class Nodes(NamedTuple):
    """A node's children are `left_children[node]` and the next index. A leaf has 0 there."""

    left_children: Ints
    normals: Floats
    thresholds: Floats
    is_overlapping: Array


class SpillTree(Partition):
    """Each leaf is a bucket, identified by its node index."""

    ROUNDS_SETTING = "rounds"
    DISTANCE_SETTING = "tau"
    INTEGER_MINIMA: ClassVar = {"rounds": 1, "leaf_size": 1, "dimensions": 1}

    def __init__(
        self, points: TrainingPoints, settings: SearchSettings, random_state: np.random.RandomState
    ) -> None:
        self.tau = settings["tau"]
        self.dimensions = int(settings["dimensions"])
        self.projection = draw_projection(self.dimensions, random_state, self.dimensions**-0.5)
        leaf_size = int(settings["leaf_size"])
        sample_leaf_size = min(leaf_size, _SAMPLES_PER_LEAF)
        sample_size = max(1, points.point_count * sample_leaf_size // leaf_size)
        sample_positions = _draw_segment_sample(points.point_count, sample_size, random_state)
        sample = self._reduce_dimensions(points.gather_points(sample_positions))
        capacity = 1 + int(8 * MAX_GROWTH * sample_size / sample_leaf_size)
        nodes = Nodes(
            left_children=np.zeros(capacity, np.int64),
            normals=np.zeros((capacity, sample.shape[1])),
            thresholds=np.zeros(capacity),
            is_overlapping=np.zeros(capacity, bool),
        )
        members = np.empty((2, int(MAX_GROWTH * sample_size)), np.int64)
        members[0, :sample_size] = np.arange(sample_size)
        spans = np.zeros((capacity, 2), np.int64)
        spans[0, 1] = sample_size
        projections = np.empty(sample_size)
        self.bucket_count = _build_nodes(
            sample, self.tau, sample_leaf_size, members, spans, projections, nodes
        )
        self.nodes = Nodes._make(array[: self.bucket_count].copy() for array in nodes)

    def assign_buckets(self, points: Points, are_queries: bool) -> Assignments:
        points = self._reduce_dimensions(points)
        capacity = 4 * len(points)
        stack = np.empty(_MAX_DEPTH + 1, np.int64)
        while True:
            assignments = Assignments(*np.empty((2, capacity), np.int64))
            length = _find_leaves(points, self.nodes, self.tau, are_queries, stack, assignments)
            if length <= capacity:
                return Assignments(assignments.point_indices[:length], assignments.buckets[:length])
            capacity = length

    def _reduce_dimensions(self, points: Points) -> Floats:
        if isinstance(points, Csr) or points.shape[1] > self.dimensions:
            points = project_rows(points, self.projection)
        return make_read_only(points)

    @staticmethod
    def get_default_settings(point_count: int, neighbor_distance: float) -> SearchSettings:
        return {
            "tau": round_distance(0.1 * neighbor_distance),
            "rounds": 4 if point_count < LARGE_ROW_COUNT else 2,  # Each round holds a copy of the rows.
            "leaf_size": max(32, math.isqrt(point_count)),
            "dimensions": 64,
        }

    @staticmethod
    def get_tuning_grid(neighbor_distance: float) -> dict[str, Sequence[float]]:
        tau_values = map(round_distance, neighbor_distance * np.geomspace(0.01, 4, 62))
        return {"tau": [0.0, *tau_values], "rounds": range(1, 17)}


def _draw_segment_sample(total: int, sample_size: int, random_state: np.random.RandomState) -> Ints:
    """Return one index from each of `sample_size` equal segments of `range(total)`, in random order."""
    boundaries = np.arange(sample_size + 1) * total // sample_size
    return random_state.permutation(random_state.randint(boundaries[:-1], boundaries[1:], dtype=np.int64))


@kernel
def _build_nodes(
    points: Floats,
    tau: float,
    leaf_size: int,
    members: Ints,
    spans: Ints,
    projections: Floats,
    out_nodes: Nodes,
) -> int:
    """Split level by level, and return the number of nodes.

    A node's rows are its span of `members[depth % 2]`, and its children's rows go in the other row.
    """
    level_start = 0
    node_count = 1
    spare_capacity = members.shape[1] - len(points)
    for depth in range(_MAX_DEPTH):
        level = range(level_start, node_count)
        level_start = node_count
        child_members = members[1 - depth % 2]
        child_member_count = 0
        for node in level:
            rows = members[depth % 2][spans[node, 0] : spans[node, 1]]
            if len(rows) <= leaf_size or node_count + 2 > len(spans):
                continue
            if not _choose_split_direction(points, rows, out_nodes.normals[node]):
                continue
            for index in range(len(rows)):
                projections[index] = _compute_dot_product(points[rows[index]], out_nodes.normals[node])
            threshold = _find_median_threshold(projections, rows)
            left_count = right_count = 0
            for index in range(len(rows)):
                left_count += projections[index] - threshold <= tau
                right_count += projections[index] - threshold > -tau
            shared_count = left_count + right_count - len(rows)
            is_balanced = max(left_count, right_count) <= MAX_CHILD_FRACTION * len(rows)
            is_overlapping = is_balanced and shared_count <= spare_capacity
            overlap = tau if is_overlapping else 0.0
            spare_capacity -= shared_count if is_overlapping else 0
            out_nodes.left_children[node] = node_count
            out_nodes.thresholds[node] = threshold
            out_nodes.is_overlapping[node] = is_overlapping
            for is_right in (False, True):
                spans[node_count, 0] = child_member_count
                for index in range(len(rows)):
                    offset = projections[index] - threshold
                    if offset > -overlap if is_right else offset <= overlap:
                        child_members[child_member_count] = rows[index]
                        child_member_count += 1
                spans[node_count, 1] = child_member_count
                node_count += 1
    return node_count


@inlined
def _choose_split_direction(points: Floats, rows: Ints, out_normal: Floats) -> bool:
    """Write the unit vector between two distant rows. Returns False if all the rows are at one point."""
    step = 1 + len(rows) // _PIVOT_CANDIDATES
    first = _find_farthest_row(points, rows, rows[0], step)
    if first == rows[0]:
        step = 1
        first = _find_farthest_row(points, rows, rows[0], step)
    second = _find_farthest_row(points, rows, first, step)
    length = np.sqrt(_compute_squared_distance(points[first], points[second]))
    if length == 0:
        return False
    for column in range(len(out_normal)):
        out_normal[column] = (points[second, column] - points[first, column]) / length
    return True


@inlined
def _find_farthest_row(points: Floats, rows: Ints, origin: int, step: int) -> int:
    farthest_row = origin
    largest_distance = 0.0
    for index in range(0, len(rows), step):
        distance = _compute_squared_distance(points[rows[index]], points[origin])
        if distance > largest_distance:
            farthest_row = rows[index]
            largest_distance = distance
    return farthest_row


@inlined
def _find_median_threshold(projections: Floats, rows: Ints) -> float:
    """Return a value between the median and the next distinct projection, so that no row lies on it."""
    middle = (len(rows) - 1) // 2
    quickselect(projections, rows, 0, len(rows), middle)
    median = projections[middle]
    lower = -np.inf
    higher = np.inf
    for index in range(len(rows)):
        lower = max(lower, projections[index] if projections[index] < median else -np.inf)
        higher = min(higher, projections[index] if projections[index] > median else np.inf)
    return (median + (higher if higher < np.inf else lower)) / 2


@kernel
def _find_leaves(
    points: Floats, nodes: Nodes, tau: float, are_queries: bool, stack: Ints, out: Assignments
) -> int:
    """List each point's leaves, and return the number of entries, which may exceed the capacity of `out`."""
    length = 0
    for point in range(len(points)):
        stack[0] = 0
        stack_size = 1
        while stack_size:
            stack_size -= 1
            node = stack[stack_size]
            while nodes.left_children[node]:
                offset = _compute_dot_product(points[point], nodes.normals[node]) - nodes.thresholds[node]
                # Near the plane, rows enter both overlapping children, and queries both disjoint children.
                stack[stack_size] = nodes.left_children[node] + (offset <= 0)
                stack_size += (-tau < offset) & (offset <= tau) & (nodes.is_overlapping[node] != are_queries)
                node = nodes.left_children[node] + (offset > 0)
            if length < len(out.buckets):
                out.point_indices[length] = point
                out.buckets[length] = node
            length += 1
    return length


@kernel(reorder_sums=True)
def _compute_dot_product(a: Floats, b: Floats) -> float:
    total = 0.0
    for column in range(len(a)):
        total += a[column] * b[column]
    return total


@kernel(reorder_sums=True)
def _compute_squared_distance(a: Floats, b: Floats) -> float:
    total = 0.0
    for column in range(len(a)):
        total += (a[column] - b[column]) ** 2
    return total
