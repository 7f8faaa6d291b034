"""The index of the training rows, through which every estimator searches."""

import threading
from collections.abc import Callable
from functools import cached_property

import numpy as np

from knnkit.kernels.metrics import Metric, get_metric
from knnkit.search.duplicates import DuplicateGroups, find_duplicates
from knnkit.search.filters import FilterFactory, choose_exact_filter
from knnkit.search.neighbor_counts import (
    EarlyExit,
    NeighborCounts,
    RowKeys,
    concatenate_counts,
    count_keys,
    decide_votes,
)
from knnkit.search.neighbor_lists import NeighborLists
from knnkit.search.pipeline import Candidates, SearchPipeline, count_queries
from knnkit.search.rows import choose_container, ensure_safe_range
from knnkit.utils.arrays import Floats, Ints, Matrix
from knnkit.validation import check_rows


def check_neighbor_count(n_neighbors: int, n_samples: int, *, leave_one_out: bool) -> None:
    """Raise ValueError if a query has fewer than `n_neighbors` training rows available."""
    max_neighbors = n_samples - 1 if leave_one_out else n_samples
    if n_neighbors > max_neighbors:
        mode = " in leave-one-out mode (X=None)" if leave_one_out else ""
        raise ValueError(
            f"n_neighbors must be at most {max_neighbors} for n_samples={n_samples}{mode}, "
            f"got n_neighbors={n_neighbors}. Use fewer neighbors or more training rows."
        )


class NeighborIndex:
    """A copy of the training rows `X`, arranged for finding neighbors. It holds no labels.

    `X` and all queries must have passed `check_rows`, but `X` may skip `check_finite`. In every method,
    `queries=None` searches each training row against the others, and `query_rows` restricts that to the
    given rows.

    By default the search is exact, and a filter is built only when the queries so far repay it. The choice
    of filter changes no result. `make_filter` replaces that choice, and is called at once.
    """

    def __init__(
        self,
        X: Matrix,
        metric: str | Metric,
        n_jobs: int | None = -1,
        make_filter: FilterFactory | None = None,
    ) -> None:
        self.metric = metric if isinstance(metric, Metric) else get_metric(metric)
        self.n_jobs = n_jobs
        self.make_filter = make_filter
        self._original_rows = choose_container(X, self.metric).copy_from(X, n_jobs)
        rows = self._original_rows
        if not np.isfinite(rows.compute_row_statistics(n_jobs)[1].max()):
            check_rows(X)  # Raises for NaN or infinity, but not for a norm that overflowed.
        if self.metric.geometry == "pattern":  # Rows with the same zeros become duplicates.
            rows = rows.binarize()
        self._unscaled_rows = rows
        self._row_hashes, self._l1_norms = rows.compute_row_statistics(n_jobs)
        self.rows = ensure_safe_range(rows, self._l1_norms, self.metric)
        self._lock = threading.Lock()
        self._query_count = 0
        self._pipelines: dict[FilterFactory, SearchPipeline] = {}
        if make_filter is not None:
            self.prepare_pipeline(0)

    def __reduce__(self) -> tuple[type[NeighborIndex], tuple[object, ...]]:
        # A filter's memory layout suits one processor, so it is rebuilt.
        return NeighborIndex, (self.matrix, self.metric, self.n_jobs, self.make_filter)

    @property
    def matrix(self) -> Matrix:
        """The values of `X`, exactly, as an array or a `csr_array`. The dtype may differ."""
        return self._original_rows.matrix

    @property
    def duplicates(self) -> DuplicateGroups:
        """The groups of identical training rows."""
        return self._grouped_rows[1]

    @cached_property
    def _grouped_rows(self) -> tuple[Ints, DuplicateGroups]:
        return find_duplicates(self._unscaled_rows, self._row_hashes)

    def prepare_pipeline(self, query_count: int) -> SearchPipeline:
        """Return the pipeline for `query_count` more queries, after building it if they repay that."""
        with self._lock:
            self._query_count += query_count
            distinct_rows, duplicates = self._grouped_rows
            make_filter = self.make_filter or choose_exact_filter(
                self.rows, len(distinct_rows), self.metric, self._query_count
            )
            if make_filter not in self._pipelines:
                self._pipelines.clear()  # Free the previous filter's memory first.
                search_filter = make_filter(self.rows, distinct_rows, self.metric, self.n_jobs)
                self._pipelines[make_filter] = SearchPipeline(
                    search_filter, distinct_rows, duplicates, self._l1_norms
                )
            pipeline = self._pipelines[make_filter]
            pipeline.filter.n_jobs = self.n_jobs  # It may have changed since the filter was built.
            return pipeline

    def find_nearest(
        self, queries: Matrix | None, k: int, query_rows: Ints | None = None
    ) -> tuple[Floats, Ints]:
        """Return `(distances, row_indices)`, each of shape (n_queries, k).

        The nearest row comes first, and tied rows are in order of row index.
        """
        return self._start_search(queries, k, query_rows).find_nearest(
            queries, int(k), query_rows, self.n_jobs
        )

    def count_neighbors(
        self, queries: Matrix | None, k: int, keys: RowKeys | Ints, query_rows: Ints | None = None
    ) -> NeighborCounts:
        """Return each query's neighbors counted by distance and key, which serves every vote up to `k`."""
        batches = self.map_neighbor_counts(queries, k, keys, lambda *batch: batch, query_rows)
        return concatenate_counts(batches)

    def map_neighbor_counts[Result](
        self,
        queries: Matrix | None,
        k: int,
        keys: RowKeys | Ints,
        function: Callable[[Ints, NeighborCounts], Result],
        query_rows: Ints | None = None,
        *,
        early_exit: EarlyExit | None = None,
    ) -> list[Result]:
        """Return `function(query_indices, counts)` for batches of the queries. It is called in threads.

        With `early_exit`, a query whose vote `decide_votes` can decide gets no exact distances. Its counts
        are then valid only for that vote, with exactly this `k`.
        """
        pipeline = self._start_search(queries, k, query_rows)
        row_keys = keys if isinstance(keys, RowKeys) else RowKeys(keys)
        row_keys.count_by_group(pipeline.duplicates)  # Fill the cache before the threads need it.
        k = int(k)

        def count_batch(candidates: Candidates) -> Result:
            batch, offsets, rows, remainder_distances, _ = candidates
            decided_keys = None
            if early_exit is not None and not len(remainder_distances):
                decided_keys = decide_votes(
                    offsets, rows, batch.excluded_rows, pipeline.duplicates, row_keys, k, early_exit
                )
            lists = pipeline.sort_candidates(candidates, k)
            return function(batch.query_indices, count_keys(lists, row_keys, decided_keys))

        return pipeline.map_candidates(queries, k, count_batch, query_rows, self.n_jobs)

    def map_neighbor_lists[Result](
        self,
        queries: Matrix | None,
        k: int,
        function: Callable[[NeighborLists], Result],
        query_rows: Ints | None = None,
        *,
        tied_row_count: int = 0,
    ) -> list[Result]:
        """Return `function(lists)` for batches of the queries, in any order. It is called in threads.

        A disjoint query is tied with nearly all rows. The first `tied_row_count` or more rows of that tie are
        listed, and the others are the remainder that `NeighborLists` describes.
        """
        pipeline = self._start_search(queries, k, query_rows)

        def sort_batch(candidates: Candidates) -> Result:
            return function(pipeline.sort_candidates(candidates, int(k)))

        return pipeline.map_candidates(queries, int(k), sort_batch, query_rows, self.n_jobs, tied_row_count)

    def _start_search(self, queries: Matrix | None, k: int, query_rows: Ints | None) -> SearchPipeline:
        check_neighbor_count(k, self.rows.row_count, leave_one_out=queries is None)
        if queries is not None and queries.shape[1] != self.rows.column_count:
            raise ValueError(
                f"queries must have {self.rows.column_count} columns, as the training rows do, "
                f"got {queries.shape[1]}."
            )
        return self.prepare_pipeline(count_queries(queries, query_rows, self.rows.row_count))
