"""Converts rows to the points that a partition divides, and scans buckets for any rows and metric."""

from typing import NamedTuple

import numpy as np

from knnkit.kernels.column_statistics import normalize_rows
from knnkit.kernels.jit import kernel
from knnkit.kernels.metrics import Metric
from knnkit.kernels.top_k import CandidateBuffer
from knnkit.search.approximate.partition import Assignments, Points, TrainingPoints
from knnkit.search.dense_rows import DenseRows
from knnkit.search.filters import choose_exact_filter
from knnkit.search.filters.base import Filter
from knnkit.search.filters.brute_force import push_distance_lists
from knnkit.search.rows import MAX_L1_NORM, Rows
from knnkit.utils.arrays import Array, Csr, Floats, Ints, compute_offsets, make_read_only


class BucketTable(NamedTuple):
    """One round's buckets. Bucket `b` has `positions[offsets[b]:offsets[b + 1]]` of `row_order`."""

    offsets: Ints
    positions: Array
    scanner_arrays: tuple[Array, ...]


type Visits = list[tuple[BucketTable, Assignments]]  # For each round, the buckets that the queries visit.


class BucketScanner:
    """Computes the exact distance to each row of a bucket."""

    exact_filter: Filter
    bytes_per_row = 4  # In one table.
    seconds_per_row = 2e-7

    def __init__(self, rows: Rows, distinct_rows: Ints, metric: Metric, n_jobs: int | None) -> None:
        make_filter = choose_exact_filter(rows, len(distinct_rows), metric)
        self.exact_filter = make_filter(rows, distinct_rows, metric, n_jobs)
        self.row_order = distinct_rows
        self.max_batch_size = 1 + 2**21 // len(distinct_rows)

    def get_training_points(self) -> TrainingPoints:
        is_angular = self.exact_filter.metric.geometry in ("sphere", "pattern")
        return TrainingPoints(len(self.row_order), is_angular, self.gather_points)

    def gather_points(self, positions: Ints) -> Points:
        """Return the points of the training rows at these `positions` of `row_order`."""
        return _convert_to_points(self.exact_filter.rows, self.row_order[positions], self.exact_filter.metric)

    def prepare_queries(self, queries: Rows) -> tuple[Points, object]:
        """Return the queries as points, and in the form that `scan_buckets` takes."""
        return _convert_to_points(queries, np.arange(queries.row_count), self.exact_filter.metric), queries

    def build_table_arrays(self, positions: Array) -> tuple[Array, ...]:
        """Return the `scanner_arrays` of a table that holds the rows at `positions`."""
        return ()

    def scan_buckets(self, queries: Rows, visits: Visits, buffer: CandidateBuffer) -> int:
        """Push the rows in each query's buckets, or all rows if those are fewer than k.

        Returns the number of rows examined for all the queries together.
        """
        is_candidate = np.zeros((queries.row_count, len(self.row_order)), bool)
        for table, assignments in visits:
            _mark_candidates(assignments, table.offsets, table.positions, is_candidate)
        is_candidate[np.count_nonzero(is_candidate, axis=1) < buffer.k] = True
        offsets = compute_offsets(np.count_nonzero(is_candidate, axis=1))
        rows = self.row_order[np.flatnonzero(is_candidate) % len(self.row_order)]
        metric = self.exact_filter.metric
        distances = self.exact_filter.rows.compute_distances(metric, queries, offsets, rows)
        push_distance_lists(buffer, offsets, rows, distances, metric.absolute_tolerance)
        return len(rows)


def _convert_to_points(rows: Rows, row_indices: Ints, metric: Metric) -> Points:
    normalize = metric.geometry == "sphere"
    if isinstance(rows, DenseRows):
        return _convert_values(rows.gather_points(row_indices, normalize), metric)
    source_starts = rows.csr.indptr[row_indices]
    lengths = rows.csr.indptr[row_indices + 1] - source_starts
    indptr = compute_offsets(lengths)
    entries = np.arange(indptr[-1]) + np.repeat(source_starts - indptr[:-1], lengths)
    values = _convert_values(rows.csr.data[entries], metric)
    if normalize:
        normalize_rows(indptr, values, values)
    return Csr(make_read_only(indptr), make_read_only(rows.csr.indices[entries]), make_read_only(values))


def _convert_values(values: Floats, metric: Metric) -> Floats:
    if metric.geometry == "pattern":
        return (values != 0).astype(np.float64)
    return values.clip(-MAX_L1_NORM, MAX_L1_NORM)  # Hamming distance accepts values whose squares overflow.


@kernel
def _mark_candidates(assignments: Assignments, offsets: Ints, positions: Array, out_mask: Array) -> None:
    for index in range(len(assignments.buckets)):
        bucket = assignments.buckets[index]
        for position in positions[offsets[bucket] : offsets[bucket + 1]]:
            out_mask[assignments.point_indices[index], position] = True
