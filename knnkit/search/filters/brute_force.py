"""The filter for any metric, which computes every distance."""

import numpy as np

from knnkit.kernels.jit import kernel
from knnkit.kernels.metrics import Metric
from knnkit.kernels.top_k import CandidateBuffer, push_exact_distances
from knnkit.search.dense_rows import BLOCK_VALUES
from knnkit.search.filters.base import Filter, shuffle_by_stride
from knnkit.search.rows import Rows
from knnkit.search.sparse_rows import SparseRows
from knnkit.utils.arrays import Floats, Ints

_BLOCK_PAIRS = 1 << 14  # With fewer queries times rows in a block, the calls cost more than cache misses.


class BruteForceFilter(Filter[Rows]):
    """Computes the distances to one cache-sized block of rows at a time."""

    max_batch_size = 64

    def __init__(self, rows: Rows, distinct_rows: Ints, metric: Metric, n_jobs: int | None) -> None:
        super().__init__(rows, distinct_rows, metric, n_jobs)
        self.values_per_row = rows.column_count
        if isinstance(rows, SparseRows):
            self.values_per_row = 1 + len(rows.csr.data) // rows.row_count

    def estimate_query_seconds(self) -> float:
        value_seconds = 2.5e-10 if self.metric.p is None else 2e-8
        return len(self.row_order) * (4e-9 + self.values_per_row * value_seconds)

    def push_candidates(self, queries: Rows, buffer: CandidateBuffer) -> None:
        cached_row_count = min(1024, 1 + BLOCK_VALUES // 4 // self.values_per_row)
        step = max(cached_row_count, _BLOCK_PAIRS // queries.row_count)
        for start in shuffle_by_stride(np.arange(0, len(self.row_order), step)):
            block = self.row_order[start : start + step]
            offsets = np.arange(queries.row_count + 1) * len(block)
            rows = np.tile(block, queries.row_count)
            distances = self.rows.compute_distances(self.metric, queries, offsets, rows)  # type: ignore[arg-type]
            push_distance_lists(buffer, offsets, rows, distances, self.metric.absolute_tolerance)


@kernel
def push_distance_lists(
    buffer: CandidateBuffer, offsets: Ints, rows: Ints, distances: Floats, absolute_tolerance: float
) -> None:
    """Push to query `i` the `rows` from `offsets[i]` to `offsets[i + 1]`, at their exact `distances`."""
    for query in range(len(offsets) - 1):
        entries = slice(offsets[query], offsets[query + 1])
        push_exact_distances(buffer, query, rows[entries], distances[entries], absolute_tolerance)
