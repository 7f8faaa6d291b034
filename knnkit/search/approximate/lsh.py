"""Locality-sensitive hashing: a table of buckets, each identified by `bits` hashes.

For angles, a hash is the side of a random hyperplane [1]_. Otherwise it is the interval, `width` long, that
holds a Gaussian (2-stable) projection [2]_. A query also probes the nearest other buckets [3]_.

.. [1] Charikar (2002). Similarity estimation techniques from rounding algorithms. STOC, 380-388.
.. [2] Datar, Immorlica, Indyk and Mirrokni (2004). Locality-sensitive hashing scheme based on p-stable
   distributions. Symposium on Computational Geometry, 253-262.
.. [3] Lv, Josephson, Wang, Charikar and Li (2007). Multi-probe LSH. VLDB, 950-961.
"""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.projections import draw_projection, project_rows
from knnkit.search.approximate.partition import (
    Assignments,
    Partition,
    Points,
    SearchSettings,
    TrainingPoints,
    round_distance,
)
from knnkit.utils.arrays import Array, Floats, Ints


class HashTable(Partition):
    """A point's key is a randomly weighted sum of its hashes, and the key's high bits are its bucket."""

    ROUNDS_SETTING = "tables"
    DISTANCE_SETTING = "width"
    INTEGER_MINIMA: ClassVar = {"tables": 1, "bits": 0, "probes": 1}

    def __init__(
        self, points: TrainingPoints, settings: SearchSettings, random_state: np.random.RandomState
    ) -> None:
        hash_count = int(settings["bits"])
        self.is_angular = points.is_angular
        self.probe_count = min(int(settings["probes"]), 2 ** min(hash_count, 16))
        self.width = max(settings["width"], 1e-150)
        self.projection = draw_projection(hash_count, random_state)
        # A smaller `bits` draws a prefix of these values.
        random_values = random_state.randint(2**62, size=(hash_count, 2), dtype=np.int64)
        self.shifts = random_values[:, 0] / 2**62
        self.weights = random_values[:, 1].view(np.uint64) * np.uint64(4) + 1
        self.bucket_bits = max(10, points.point_count.bit_length())
        self.bucket_count = 1 << self.bucket_bits

    def assign_buckets(self, points: Points, are_queries: bool) -> Assignments:
        projections = np.ascontiguousarray(project_rows(points, self.projection))
        probe_count = self.probe_count if are_queries else 1
        keys = np.empty((len(projections), probe_count), np.uint64)
        costs = np.empty((2, probe_count))
        key_offsets = np.empty((2, probe_count), np.uint64)
        _fill_keys(
            projections, self.is_angular, self.width, self.shifts, self.weights, costs, key_offsets, keys
        )
        buckets: Ints = (keys.ravel() >> np.uint64(64 - self.bucket_bits)).view(np.int64)
        return Assignments(np.arange(len(projections)).repeat(probe_count), buckets)

    @staticmethod
    def get_default_settings(point_count: int, neighbor_distance: float) -> SearchSettings:
        return {"bits": 12, "tables": 4, "probes": 32, "width": round_distance(3 * neighbor_distance)}

    @staticmethod
    def get_tuning_grid(neighbor_distance: float) -> dict[str, Sequence[float]]:
        return {"bits": range(32, -1, -1), "probes": range(1, 65), "tables": range(1, 33)}


@kernel
def _fill_keys(
    projections: Floats,
    is_angular: bool,
    width: float,
    shifts: Floats,
    weights: Array,
    costs: Floats,
    key_offsets: Array,
    out_keys: Array,
) -> None:
    """Write each point's key, then the keys of the buckets at the smallest squared distance from it."""
    for point in range(len(projections)):
        key = np.uint64(0)
        probe_count = 1
        costs[0, 0] = 0.0
        key_offsets[0, 0] = 0
        for bit in range(len(weights)):
            if is_angular:
                margin = projections[point, bit]
                interval = np.int64(margin > 0)
                is_boundary_above = interval == 0
            else:
                position = max(-1e18, min(projections[point, bit] / width + shifts[bit], 1e18))
                interval = np.int64(np.floor(position))
                is_boundary_above = position - interval > 0.5
                margin = position - interval - is_boundary_above
            key += np.uint64(interval) * weights[bit]
            if out_keys.shape[1] > 1:
                key_offset = weights[bit] if is_boundary_above else np.uint64(0) - weights[bit]
                probe_count = _add_boundary(
                    costs, key_offsets, bit % 2, probe_count, margin * margin, key_offset
                )
        for probe in range(out_keys.shape[1]):
            out_keys[point, probe] = key + key_offsets[len(weights) % 2 if probe else 0, probe]


@inlined
def _add_boundary(
    costs: Floats, key_offsets: Array, source: int, probe_count: int, cost: float, key_offset: int
) -> int:
    """Merge the sorted probes in row `source` with the same probes across one more boundary.

    The result goes to the other row. Returns its length.
    """
    target = 1 - source
    uncrossed = crossed = 0
    merged_count = min(2 * probe_count, costs.shape[1])
    for probe in range(merged_count):
        if uncrossed < probe_count and not costs[source, uncrossed] > costs[source, crossed] + cost:
            costs[target, probe] = costs[source, uncrossed]
            key_offsets[target, probe] = key_offsets[source, uncrossed]
            uncrossed += 1
        else:
            costs[target, probe] = costs[source, crossed] + cost
            key_offsets[target, probe] = key_offsets[source, crossed] + key_offset
            crossed += 1
    return merged_count
