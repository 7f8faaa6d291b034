"""Finds the cheapest settings that reach a target recall.

Within its buckets the search is exact, so a neighbor is found if and only if it shares a bucket with the
query. A trial therefore assigns only sampled rows and their true neighbors to buckets, and builds no table.
"""

import bisect
import warnings

import numpy as np
import scipy.sparse as sp

from knnkit.kernels.projections import draw_projection, project_rows
from knnkit.kernels.ties import RELATIVE_TOLERANCE
from knnkit.search.approximate.partition import Assignments, Partition, SearchSettings, round_distance
from knnkit.search.approximate.scanner import BucketScanner
from knnkit.search.duplicates import NO_DUPLICATES
from knnkit.search.neighbor_lists import NeighborLists
from knnkit.search.pipeline import Candidates, SearchPipeline
from knnkit.utils.arrays import Array, Csr, Floats, Ints
from knnkit.utils.parallel import map_chunks

_MAX_EXTRA_TIES = 32  # Rows tied with the k-th to keep. Dropping the others can only lower the estimate.
_SAFETY_STANDARD_ERRORS = 1.0  # By how much an estimate must exceed the target.
_MAX_UNPROJECTED_COLUMNS = 64


class RecallEstimator:
    """Estimates the recall of settings on `sample_rows`, each searched against the scanner's other rows."""

    def __init__(self, scanner: BucketScanner, sample_rows: Ints, k: int, n_jobs: int | None) -> None:
        self.training_points = scanner.get_training_points()
        self.sample_size = len(sample_rows)
        self.k = k
        self.n_jobs = n_jobs
        rows = scanner.exact_filter.rows
        position_by_row = np.empty(rows.row_count, np.int64)
        position_by_row[scanner.row_order] = np.arange(len(scanner.row_order))
        # A row always finds its own duplicates, but new rows may have none, so tuning ignores them.
        l1_norms = rows.compute_row_statistics(n_jobs)[1]
        pipeline = SearchPipeline(scanner.exact_filter, scanner.row_order, NO_DUPLICATES, l1_norms)
        pipeline.equidistant_rows = None  # Every tied row counts as a true neighbor, so list whole ties.

        def list_pairs(candidates: Candidates) -> Ints:
            return _list_true_pairs(pipeline.sort_candidates(candidates, k), position_by_row)

        batches = pipeline.map_candidates(None, k, list_pairs, sample_rows, n_jobs)
        self.pair_queries, neighbor_positions, is_tied_with_kth = np.concatenate(batches, axis=1)
        self.is_tied_with_kth = is_tied_with_kth.astype(bool)
        unique_positions, self.pair_neighbors = np.unique(neighbor_positions, return_inverse=True)
        self.query_points = scanner.gather_points(position_by_row[sample_rows])
        self.neighbor_points = scanner.gather_points(unique_positions)
        self._hit_cache: dict[tuple[float, ...], Array] = {}

    def estimate_neighbor_distance(self) -> float:
        """Return the median nonzero distance between the points of true neighbors."""
        queries = self.query_points
        neighbors = self.neighbor_points
        if (
            isinstance(queries, Csr)
            or isinstance(neighbors, Csr)
            or neighbors.shape[1] > _MAX_UNPROJECTED_COLUMNS
        ):
            projection = draw_projection(
                _MAX_UNPROJECTED_COLUMNS, np.random.RandomState(0), _MAX_UNPROJECTED_COLUMNS**-0.5
            )
            queries = project_rows(queries, projection)
            neighbors = project_rows(neighbors, projection)
        distances = np.linalg.norm(queries[self.pair_queries] - neighbors[self.pair_neighbors], axis=1)
        return round_distance(np.median(distances[distances > 0])) if distances.any() else 1.0

    def estimate_recalls(self, partition_class: type[Partition], settings: SearchSettings) -> Floats:
        """Return each sampled row's recall. All rows tied with the k-th are equally good."""
        round_settings = [value for name, value in settings.items() if name != partition_class.ROUNDS_SETTING]

        def find_round_hits(round_index: int, _: int) -> Array:
            cache_key = (round_index, *round_settings)
            if cache_key not in self._hit_cache:
                partition = partition_class.draw_round(self.training_points, settings, round_index)
                self._hit_cache[cache_key] = self._find_hits(partition)
            return self._hit_cache[cache_key]

        def count_pairs(mask: Array) -> Ints:
            return np.bincount(self.pair_queries[mask], minlength=self.sample_size)

        round_count = int(settings[partition_class.ROUNDS_SETTING])
        is_hit = np.any(map_chunks(find_round_hits, round_count, 1, self.n_jobs, "Tuning"), axis=0)
        required_tie_counts = self.k - count_pairs(~self.is_tied_with_kth)
        tied_hit_counts = np.minimum(count_pairs(is_hit & self.is_tied_with_kth), required_tie_counts)
        return (count_pairs(is_hit & ~self.is_tied_with_kth) + tied_hit_counts) / self.k

    def _find_hits(self, partition: Partition) -> Array:
        """Return for each true pair whether the query visits a bucket that stores the neighbor."""

        def make_incidence_matrix(assignments: Assignments) -> sp.csr_array:
            shape = assignments.point_indices[-1] + 1, partition.bucket_count
            return sp.csr_array((np.ones(len(assignments.buckets), bool), tuple(assignments)), shape)

        visited = make_incidence_matrix(partition.assign_buckets(self.query_points, are_queries=True))
        stored = make_incidence_matrix(partition.assign_buckets(self.neighbor_points, are_queries=False))
        return np.diff(visited[self.pair_queries].multiply(stored[self.pair_neighbors]).indptr) > 0


def tune_settings(
    partition_class: type[Partition],
    user_settings: SearchSettings,
    estimator: RecallEstimator,
    target_recall: float,
) -> SearchSettings:
    """Move each setting not in `user_settings`, in turn, to its cheapest value that reaches the target."""
    neighbor_distance = estimator.estimate_neighbor_distance()
    point_count = estimator.training_points.point_count
    settings = partition_class.get_default_settings(point_count, neighbor_distance) | user_settings

    def reaches_target(changes: SearchSettings) -> bool:
        recalls = estimator.estimate_recalls(partition_class, settings | changes)
        standard_error = recalls.std() / np.sqrt(len(recalls))
        return bool(recalls.mean() - _SAFETY_STANDARD_ERRORS * standard_error >= target_recall)

    grid = partition_class.get_tuning_grid(neighbor_distance)
    grid = {name: values for name, values in grid.items() if name not in user_settings}
    for name, values in grid.items():
        if reaches_target({}) and settings[name] in values:
            values = values[: values.index(settings[name]) + 1]
        index = bisect.bisect_left(
            values, True, hi=len(values) - 1, key=lambda value: reaches_target({name: value})
        )
        settings[name] = values[index]
    if grid and not reaches_target({}):
        recall = estimator.estimate_recalls(partition_class, settings).mean()
        warnings.warn(
            f"The search may miss target_recall={target_recall}: its best estimated recall is {recall:.3f}, "
            f"with {settings}. Set fewer algorithm_params, or use algorithm='exact'.",
            stacklevel=8,
        )
    return settings


def _list_true_pairs(lists: NeighborLists, position_by_row: Ints) -> Ints:
    """Return shape (3, n_pairs): the query, the neighbor's position, and whether it is tied with the k-th."""
    pairs = []
    for query, start, stop in zip(lists.query_indices, lists.starts, lists.stops, strict=True):
        distances = lists.distances[start:stop]
        positions = position_by_row[lists.rows[start:stop]]
        is_tied_with_kth = ~is_nearer(distances, distances[lists.k - 1], lists.absolute_tolerance)
        kept = np.lexsort((positions, is_tied_with_kth))[: lists.k + _MAX_EXTRA_TIES]
        pairs.append(np.stack([np.full(len(kept), query), positions[kept], is_tied_with_kth[kept]]))
    return np.concatenate(pairs, axis=1)


def is_nearer(distances: Floats, other_distances: Floats, absolute_tolerance: float) -> Array:
    """Return where `distances` is less than `other_distances`, and not tied with it."""
    return other_distances - distances > np.maximum(RELATIVE_TOLERANCE * other_distances, absolute_tolerance)
