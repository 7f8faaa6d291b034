"""The interface of a filter, and the helpers that filters share."""

import math
from collections.abc import Iterator

import numpy as np

from knnkit.kernels.metrics import Metric
from knnkit.kernels.top_k import CandidateBuffer
from knnkit.search.rows import Rows
from knnkit.utils.arrays import Ints, Matrix

_GOLDEN_FRACTION = 0.6180339887


class Filter[AnyRows: Rows]:
    """Prunes training rows, so that few need an exact distance. An exact filter never changes a result.

    It considers only the `distinct_rows` of `rows`. `row_order` lists them in the filter's own order.
    """

    max_batch_size = 256  # The most queries to pass to `push_candidates` at a time.

    def __init__(self, rows: AnyRows, distinct_rows: Ints, metric: Metric, n_jobs: int | None) -> None:
        self.rows = rows
        self.row_order = distinct_rows
        self.metric = metric
        self.n_jobs = n_jobs

    def push_candidates(self, queries: AnyRows, buffer: CandidateBuffer) -> None:
        """Push each row that is within a query's limit, once, and as few other rows as is cheap.

        If the buffer overflows, it may stop and set `entry_count` to an estimate of the total.
        """
        raise NotImplementedError

    def estimate_query_seconds(self) -> float:
        """Return the approximate time of one query, which sets the size of the batches."""
        raise NotImplementedError

    def estimate_push_count(self, k: int) -> int:
        """Return a number of pushes that few queries exceed, which sets the capacity of the buffer."""
        return 512 + 16 * k

    def refine_filters(self, queries: AnyRows) -> Iterator[tuple[Ints, Filter]]:
        """Split queries for which too few rows were pruned. Yields their positions, and a tighter filter."""
        yield np.arange(queries.row_count), self

    def order_queries(self, X: Matrix) -> Ints | None:
        """Return an order in which consecutive queries read the same memory, or None if it saves no time."""
        return None

    def get_exact_filter(self) -> Filter:
        """Return an exact filter of the same rows."""
        return self


def shuffle_by_stride(rows: Ints) -> Ints:
    """Return `rows` in golden-ratio strides, so that sorted data cannot keep a query's limit loose."""
    stride = int(len(rows) * _GOLDEN_FRACTION) + 1
    while math.gcd(stride, len(rows)) != 1:
        stride += 1
    positions = np.arange(0, len(rows) * stride, stride)
    positions -= positions // len(rows) * len(rows)  # NumPy vectorizes division, but not the remainder.
    return rows.take(positions)


def get_euclidean_margin(metric: Metric) -> float:
    """Return what a Euclidean upper bound must add for the exact distance's error and absolute tolerance.

    Unit vectors at Euclidean distance `e` have cosine distance `e² / 2`, so 1e-5 covers 5e-11 of it. For
    other metrics only underflow matters.
    """
    return 1e-5 if metric.geometry == "sphere" else 1e-150
