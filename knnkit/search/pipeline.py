"""Runs a filter on batches of queries in threads, and sorts the candidates by exact distance."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from knnkit.kernels.top_k import collect_candidates, make_candidate_buffer
from knnkit.search.dense_rows import DenseRows
from knnkit.search.disjoint_queries import make_equidistant_rows
from knnkit.search.duplicates import DuplicateGroups
from knnkit.search.filters.base import Filter
from knnkit.search.neighbor_lists import (
    ALL_ROWS,
    NO_REMAINDER,
    NeighborLists,
    fill_nearest,
    truncate_to_top_k,
)
from knnkit.search.rows import Rows, ensure_safe_range
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.utils.parallel import get_thread_count, map_chunks

MAX_BUFFER_ENTRIES = 1 << 20  # Per thread, unless one query needs more.
_REFINE_THRESHOLD = 1 / 32  # The fraction of rows passing from which a tighter filter is worth building.
_MIN_THREAD_SECONDS = 0.001
_MAX_BATCH_SECONDS = 0.1  # Bounds the delay of Ctrl-C and of the progress bar.


class SearchBatch(NamedTuple):
    """Some queries, their indices in the whole search, and the training row that each excludes (or -1)."""

    queries: Rows
    query_indices: Ints
    excluded_rows: Ints

    def take_queries(self, positions: Ints) -> SearchBatch:
        """Return the queries at increasing `positions` of this batch."""
        if len(positions) == len(self.query_indices):
            return self
        queries = self.queries.take_rows(positions)
        return SearchBatch(queries, self.query_indices[positions], self.excluded_rows[positions])


class Candidates(NamedTuple):
    """Query `i` of `batch` has the candidates `rows[offsets[i]:offsets[i + 1]]`, in any order."""

    batch: SearchBatch
    offsets: Ints
    rows: Ints
    remainder_distances: Floats = NO_REMAINDER  # This and the mask are as in `NeighborLists`.
    remainder_mask: Array = ALL_ROWS


class SearchPipeline:
    """A built filter, and all else that a search needs. It is immutable, so threads can share it.

    `distinct_rows` are the representatives of `duplicates`. A truncated tie keeps the first of them.
    """

    def __init__(
        self, search_filter: Filter, distinct_rows: Ints, duplicates: DuplicateGroups, l1_norms: Floats
    ) -> None:
        self.filter = search_filter
        self.rows = search_filter.rows
        self.metric = search_filter.metric
        self.distinct_rows = distinct_rows
        self.duplicates = duplicates
        self.l1_norms = l1_norms
        self.equidistant_rows = make_equidistant_rows(
            search_filter.get_exact_filter(), distinct_rows, self.metric
        )
        # Filters underestimate the cosine distance of a zero row, so it must not count towards their k.
        self.zero_row_count = 0
        if self.metric.geometry == "sphere":
            self.zero_row_count = int(np.count_nonzero(l1_norms[distinct_rows] == 0))

    def find_nearest(
        self, X: Matrix | None, k: int, query_rows: Ints | None, n_jobs: int | None
    ) -> tuple[Floats, Ints]:
        """Return the result of `NeighborIndex.find_nearest`."""
        shape = count_queries(X, query_rows, self.rows.row_count), k
        distances = np.empty(shape)
        rows = np.empty(shape, np.int64)

        def fill_batch(candidates: Candidates) -> None:
            fill_nearest(self.sort_candidates(candidates, k), distances, rows)

        self.map_candidates(X, k, fill_batch, query_rows, n_jobs, tied_row_count=k + 1)
        return distances, rows

    def map_candidates[Result](
        self,
        X: Matrix | None,
        k: int,
        function: Callable[[Candidates], Result],
        query_rows: Ints | None,
        n_jobs: int | None,
        tied_row_count: int = 0,
    ) -> list[Result]:
        """Return `function(candidates)` for each batch, as in `NeighborIndex.map_neighbor_lists`."""
        leave_one_out = X is None
        query_count = count_queries(X, query_rows, self.rows.row_count)
        matrix = self.rows.matrix if X is None else X
        order = self.filter.order_queries(matrix) if query_rows is None else None
        filter_k = min(k + leave_one_out + self.zero_row_count, len(self.distinct_rows))

        def search_chunk(start: int, stop: int) -> list[Result]:
            query_indices = np.arange(start, stop) if order is None else order[start:stop]
            source_rows = query_indices if query_rows is None else np.array(query_rows[start:stop], np.int64)
            is_contiguous = order is None and query_rows is None
            queries = self.rows.convert_queries(matrix, slice(start, stop) if is_contiguous else source_rows)
            queries = ensure_safe_range(
                queries, queries.compute_row_statistics()[1], self.metric, source_rows
            )
            excluded_rows = source_rows if leave_one_out else np.array([-1]).repeat(stop - start)
            batch = SearchBatch(queries, query_indices, excluded_rows)
            return list(map(function, self._generate_candidates(batch, filter_k, tied_row_count)))

        batch_size = self._choose_batch_size(query_count, filter_k, n_jobs)
        chunks = map_chunks(search_chunk, query_count, batch_size, n_jobs, "Searching")
        return [result for chunk in chunks for result in chunk]

    def sort_candidates(self, candidates: Candidates, k: int) -> NeighborLists:
        """Compute the candidates' exact distances, and return each query's `k` nearest with their ties."""
        batch, offsets, rows, remainder_distances, remainder_mask = candidates
        rows = rows[: offsets[-1]]
        distances = (
            self.rows.compute_distances(self.metric, batch.queries, offsets, rows)
            if len(rows)
            else np.empty(0)
        )
        lists = NeighborLists(
            batch.query_indices,
            batch.excluded_rows,
            offsets[:-1],
            offsets[1:].copy(),
            rows,
            distances,
            self.duplicates,
            k,
            self.metric.absolute_tolerance,
            remainder_distances,
            remainder_mask,
        )
        truncate_to_top_k(lists._replace(k=self.rows.row_count) if len(remainder_distances) else lists)
        return lists

    def _generate_candidates(self, batch: SearchBatch, k: int, tied_row_count: int) -> Iterator[Candidates]:
        equidistant = self.equidistant_rows
        if equidistant is not None and len(disjoint := equidistant.find_disjoint_queries(batch.queries, k)):
            disjoint_batch = batch.take_queries(disjoint)
            offsets, rows, distances, mask = equidistant.list_candidates(
                disjoint_batch.queries, k, tied_row_count
            )
            if len(mask) and len(self.duplicates.members):
                mask = mask[self.duplicates.representatives]
            yield Candidates(disjoint_batch, offsets, rows, distances, mask)
            if disjoint_batch is batch:
                return
            batch = batch.take_queries(np.delete(np.arange(len(batch.query_indices)), disjoint))
        yield from _run_filter(self.filter, batch, k, self.filter.estimate_push_count(k), may_refine=True)

    def _choose_batch_size(self, query_count: int, k: int, n_jobs: int | None) -> int:
        if query_count <= 1:
            return 1
        query_seconds = self.filter.estimate_query_seconds() + (k + 4) * 1e-7
        max_size = min(
            self.filter.max_batch_size,
            max(_MAX_BATCH_SECONDS / query_seconds, 24),
            MAX_BUFFER_ENTRIES // (12 * k),
        )
        if isinstance(self.rows, DenseRows):
            max_size = min(max_size, MAX_BUFFER_ENTRIES // self.rows.column_count)
        total_seconds = query_count * query_seconds
        thread_count = min(get_thread_count(n_jobs), 1 + int(total_seconds / _MIN_THREAD_SECONDS))
        # Batches are equal, and a thread gets up to 4 if they stay long, so that all threads finish together.
        balanced_count = min(4, total_seconds / (8 * _MIN_THREAD_SECONDS * thread_count))
        batches_per_thread = math.ceil(max(balanced_count, query_count / (max(max_size, 1) * thread_count)))
        return math.ceil(query_count / (batches_per_thread * thread_count))


def count_queries(X: Matrix | None, query_rows: Ints | None, row_count: int) -> int:
    """Return the number of queries in a search of `row_count` training rows."""
    if query_rows is not None:
        return len(query_rows)
    return row_count if X is None else X.shape[0]


def _run_filter(
    search_filter: Filter, batch: SearchBatch, k: int, entries_per_query: int, may_refine: bool = False
) -> Iterator[Candidates]:
    """Yield the batch's candidates in bounded memory. After an overflow, retry in smaller batches."""
    query_count = len(batch.query_indices)
    capacity = max(min(query_count * entries_per_query, MAX_BUFFER_ENTRIES), entries_per_query)
    buffer = make_candidate_buffer(query_count, k, capacity)
    search_filter.push_candidates(batch.queries, buffer)
    entry_count = int(buffer.entry_count[0])
    if entry_count <= capacity:
        yield Candidates(batch, *collect_candidates(buffer))
        return
    del buffer
    row_count = len(search_filter.row_order)
    pushes_per_query = entry_count // query_count + 1
    groups = [(np.arange(query_count), search_filter)]
    should_refine = may_refine and pushes_per_query > _REFINE_THRESHOLD * row_count + 16 * k
    for positions, next_filter in search_filter.refine_filters(batch.queries) if should_refine else groups:
        next_entries = (
            min(2 * pushes_per_query, row_count) if next_filter is search_filter else entries_per_query
        )
        step = max(1, MAX_BUFFER_ENTRIES // next_entries)
        for start in range(0, len(positions), step):
            yield from _run_filter(
                next_filter, batch.take_queries(positions[start : start + step]), k, next_entries
            )
