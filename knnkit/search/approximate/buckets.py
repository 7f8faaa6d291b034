"""The approximate filter: it pushes to a query the rows that share a bucket with it in any round."""

import numpy as np

from knnkit.kernels.top_k import CandidateBuffer
from knnkit.search.approximate.partition import Partition, SearchSettings
from knnkit.search.approximate.scanner import BucketScanner, BucketTable
from knnkit.search.dense_rows import BLOCK_VALUES, DenseRows
from knnkit.search.duplicates import sort_by_bucket
from knnkit.search.filters.base import Filter
from knnkit.search.rows import Rows
from knnkit.utils.arrays import Ints, Matrix, compute_offsets
from knnkit.utils.memory import check_memory
from knnkit.utils.parallel import map_chunks

_ASSIGN_ROWS = 2048


class BucketFilter(Filter[Rows]):
    """`rounds` holds a partition and its table for each round."""

    examined_row_counts: list[int] | None = None  # If set, each batch appends its number of rows examined.

    def __init__(
        self,
        scanner: BucketScanner,
        partition_class: type[Partition],
        settings: SearchSettings,
        n_jobs: int | None,
    ) -> None:
        super().__init__(scanner.exact_filter.rows, scanner.row_order, scanner.exact_filter.metric, n_jobs)
        self.scanner = scanner
        self.max_batch_size = scanner.max_batch_size
        self.n_jobs = n_jobs
        round_count = int(settings[partition_class.ROUNDS_SETTING])
        byte_count = round_count * len(self.row_order) * (scanner.bytes_per_row + 16)
        check_memory(byte_count, f"{partition_class.ROUNDS_SETTING}={round_count}")

        def build_round(round_index: int, _: int) -> tuple[Partition, BucketTable]:
            partition = partition_class.draw_round(scanner.get_training_points(), settings, round_index)
            return partition, _build_table(scanner, partition)

        self.rounds = map_chunks(build_round, round_count, 1, n_jobs, "Indexing")
        # The mean size of a row's own buckets, summed over the rounds.
        bucket_sizes = [np.diff(table.offsets) for _, table in self.rounds]
        self.expected_row_count = sum(float(sizes @ sizes) / sizes.sum() for sizes in bucket_sizes)

    def get_exact_filter(self) -> Filter:
        return self.scanner.exact_filter

    def estimate_query_seconds(self) -> float:
        return 3e-6 * len(self.rounds) + 4 * self.expected_row_count * self.scanner.seconds_per_row

    def order_queries(self, X: Matrix) -> Ints | None:
        """Sort by each query's own bucket in the first round, so that a batch's queries share buckets."""
        if X.shape[0] < 4 * self.max_batch_size or not isinstance(self.rows, DenseRows):
            return None
        first_partition = self.rounds[0][0]

        def find_own_buckets(start: int, stop: int) -> Ints:
            points = self.scanner.prepare_queries(self.rows.convert_queries(X, slice(start, stop)))[0]
            query_indices, buckets = first_partition.assign_buckets(points, are_queries=True)
            return buckets[np.searchsorted(query_indices, np.arange(stop - start))]

        step = 1 + BLOCK_VALUES // self.rows.column_count
        return np.concatenate(
            map_chunks(find_own_buckets, X.shape[0], step, self.n_jobs, "Sorting")
        ).argsort()

    def push_candidates(self, queries: Rows, buffer: CandidateBuffer) -> None:
        points, prepared_queries = self.scanner.prepare_queries(queries)
        visits = [
            (table, partition.assign_buckets(points, are_queries=True)) for partition, table in self.rounds
        ]
        examined_count = self.scanner.scan_buckets(prepared_queries, visits, buffer)  # type: ignore[arg-type]
        if self.examined_row_counts is not None:
            self.examined_row_counts.append(examined_count)


def _build_table(scanner: BucketScanner, partition: Partition) -> BucketTable:
    row_count = len(scanner.row_order)
    position_chunks = []
    bucket_chunks = []
    for start in range(0, row_count, _ASSIGN_ROWS):
        points = scanner.gather_points(np.arange(start, min(start + _ASSIGN_ROWS, row_count)))
        assignments = partition.assign_buckets(points, are_queries=False)
        position_chunks.append(assignments.point_indices + start)
        bucket_chunks.append(assignments.buckets)
    buckets = np.concatenate(bucket_chunks)
    offsets = compute_offsets(np.bincount(buckets, minlength=partition.bucket_count))
    positions = np.empty(len(buckets), np.uint32)
    sort_by_bucket(buckets, np.concatenate(position_chunks), offsets.copy(), positions)
    return BucketTable(offsets, positions, scanner.build_table_arrays(positions))
