"""Disjoint queries, which share a column with so few rows that their k-th neighbor may be in a huge tie.

The search lists the rows outside that tie, and counts the others without computing their distances.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import kernel
from knnkit.kernels.metrics import Metric
from knnkit.search.filters.base import Filter
from knnkit.search.filters.inverted_index import InvertedIndexFilter
from knnkit.search.filters.postings import Postings, get_list_lengths
from knnkit.search.filters.sparse_float64 import SparseFloat64Filter
from knnkit.search.rows import Rows
from knnkit.search.sparse_rows import SparseRows, concatenate_ranges
from knnkit.utils.arrays import Array, Csr, Floats, Ints

_EQUAL_NORM_TOLERANCE = 1e-14  # Far inside a tie, but above the rounding of normalized rows.
_DISTINCT_NORM_TOLERANCE = 1e-8  # On squared distances, and far outside a tie.
_EXTRA_SHORT_ROWS = 32


class DisjointCandidates(NamedTuple):
    """Query `i` lists `rows[offsets[i]:offsets[i + 1]]`. Its unlisted rows in `tie_mask` are all at distance
    `tie_distances[i]`, and any other unlisted row is beyond its k-th neighbor. An empty mask means every row.
    """

    offsets: Ints
    rows: Ints
    tie_distances: Floats
    tie_mask: Array


class _Tie(NamedTuple):
    """Rows of equal `norm`, in ascending order. The `shorter_rows` precede them, and `next_norm` follows."""

    rows: Ints
    norm: float
    shorter_rows: Ints
    next_norm: float | None


class EquidistantRows:
    """Under cosine distance, a zero query is at distance 1 from every row."""

    def __init__(self, distinct_rows: Ints) -> None:
        self._distinct_rows = distinct_rows

    @cached_property
    def _sorted_rows(self) -> Ints:
        return np.sort(self._distinct_rows, kind="stable")  # Linear if they are already sorted.

    def find_disjoint_queries(self, queries: Rows, k: int) -> Ints:
        """Return the indices of the queries to give to `list_candidates`."""
        return np.flatnonzero(queries.compute_row_statistics()[1] == 0)

    def list_candidates(self, queries: Rows, k: int, tied_row_count: int) -> DisjointCandidates:
        """Return the rows outside each query's tie, and at least the first `tied_row_count` within it."""
        rows = self._sorted_rows[:tied_row_count]
        offsets = np.arange(queries.row_count + 1) * len(rows)
        tie_distances = np.ones(queries.row_count)
        return DisjointCandidates(offsets, np.tile(rows, queries.row_count), tie_distances, np.empty(0, bool))


class SparseEquidistantRows(EquidistantRows):
    """The distance to a row with no shared column grows with the row's norm, its distance from zero.

    So a query's neighbors are among the rows in its postings and the rows of smallest norm.
    """

    def __init__(self, search_filter: InvertedIndexFilter | SparseFloat64Filter, distinct_rows: Ints) -> None:
        super().__init__(distinct_rows)
        self._filter = search_filter
        self._metric = search_filter.metric
        self._ties: dict[int, _Tie] = {}

    def find_disjoint_queries(self, queries: SparseRows, k: int) -> Ints:  # type: ignore[override]
        posting_counts = np.empty(queries.row_count, np.int64)
        visit_marks = np.zeros(len(self._distinct_rows), np.uint32)
        _count_postings(queries.csr, self._filter.postings, k, visit_marks, posting_counts)
        disjoint = np.flatnonzero(posting_counts >= 0)
        if not len(disjoint) or (tie := self._get_tie(k)).next_norm is None:
            return disjoint
        # The longer rows are irrelevant if k rows share no column and are nearer beyond the tie tolerance.
        has_enough_rows = posting_counts[disjoint] + k <= len(tie.shorter_rows) + len(tie.rows)
        max_distances = self._compute_norms(queries)[disjoint] + tie.next_norm
        is_separated = tie.next_norm**2 - tie.norm**2 > _DISTINCT_NORM_TOLERANCE * max_distances**2
        return disjoint[has_enough_rows & is_separated]

    def list_candidates(self, queries: SparseRows, k: int, tied_row_count: int) -> DisjointCandidates:  # type: ignore[override]
        tie = self._get_tie(k)
        postings = self._filter.postings
        row_count = self._filter.rows.row_count
        list_starts = postings.offsets[queries.csr.indices].astype(np.int64)
        list_offsets, cursors = concatenate_ranges(
            list_starts, get_list_lengths(postings, queries.csr.indices)
        )
        posting_counts = np.diff(list_offsets[queries.csr.indptr])
        # A pair is `query_index * row_count + row`, so one sort groups the pairs and exposes repeats.
        query_keys = np.arange(queries.row_count + 1) * row_count
        shared_rows = self._filter.row_order[postings.entries["position"][cursors]]
        parts = [query_keys[:-1].repeat(posting_counts) + shared_rows]
        parts.append((query_keys[:-1, None] + tie.shorter_rows).ravel())
        if tied_row_count:  # Each posting may take one row out of the tie.
            tied_counts = np.minimum(posting_counts + tied_row_count, len(tie.rows))
            _, tie_indices = concatenate_ranges(np.zeros_like(tied_counts), tied_counts)
            parts.append(query_keys[:-1].repeat(tied_counts) + tie.rows[tie_indices])
        pairs = np.sort(np.concatenate(parts))
        pairs = pairs[np.diff(pairs, prepend=-1) > 0]
        tie_mask = np.zeros(0 if tie.next_norm is None else row_count, bool)
        if len(tie_mask):
            tie_mask[tie.rows] = True
        tie_distances = self._compute_tie_distances(queries, tie)
        return DisjointCandidates(pairs.searchsorted(query_keys), pairs % row_count, tie_distances, tie_mask)

    def _compute_tie_distances(self, queries: SparseRows, tie: _Tie) -> Floats:
        if self._metric.geometry == "sphere":
            return np.ones(queries.row_count)
        combine = {"l2": np.hypot, "pattern": np.maximum}.get(str(self._metric.geometry), np.add)
        return combine(self._compute_norms(queries), tie.norm)

    def _get_tie(self, k: int) -> _Tie:
        """Return the rows that have the norm of a row somewhat beyond the k-th shortest."""
        if self._metric.geometry == "sphere":
            return _Tie(self._sorted_rows, 1.0, np.empty(0, np.int64), None)
        if k not in self._ties:
            rows, norms = self._rows_by_norm
            norm = norms[min(2 * k + _EXTRA_SHORT_ROWS, len(norms) - 1)]
            # A zero row is as far as any other, except from a zero query.
            if self._metric.geometry == "pattern":
                norm = norms[-1]
            start = norms.searchsorted(norm * (1 - _EQUAL_NORM_TOLERANCE))
            stop = norms.searchsorted(norm * (1 + _EQUAL_NORM_TOLERANCE), "right")
            next_norm = norms[stop] if stop < len(norms) else None
            self._ties[k] = _Tie(np.sort(rows[start:stop]), norm, rows[:start], next_norm)
        return self._ties[k]

    @cached_property
    def _rows_by_norm(self) -> tuple[Ints, Floats]:
        norms = self._compute_norms(self._filter.rows)[self._distinct_rows]
        order = norms.argsort()
        return self._distinct_rows[order], norms[order]

    def _compute_norms(self, rows: SparseRows) -> Floats:
        zero_row = rows.make_zero_row()
        return rows.compute_distances(
            self._metric, zero_row, np.array([0, rows.row_count]), np.arange(rows.row_count)
        )


def make_equidistant_rows(
    search_filter: Filter, distinct_rows: Ints, metric: Metric
) -> EquidistantRows | None:
    """Return the handler of disjoint queries for this filter, or None if there can be none."""
    if isinstance(search_filter, InvertedIndexFilter | SparseFloat64Filter):
        return SparseEquidistantRows(search_filter, distinct_rows)
    return EquidistantRows(distinct_rows) if metric.geometry == "sphere" else None


@kernel
def _count_postings(queries: Csr, postings: Postings, k: int, visit_marks: Array, out_counts: Ints) -> None:
    """Write each query's posting count, or -1 if `k` rows share a column with it and agree in sign there.

    `visit_marks` is scratch with one zero per row.
    """
    offsets, entries = postings
    for query in range(len(out_counts)):
        posting_count = 0
        similar_row_count = 0
        for entry in range(queries.indptr[query], queries.indptr[query + 1]):
            column = queries.indices[entry]
            for cursor in range(offsets[column], offsets[column + 1]):
                posting_count += 1
                position = entries[cursor].position
                has_same_sign = (entries[cursor].value > 0) == (queries.data[entry] > 0)
                if visit_marks[position] <= query and has_same_sign:
                    visit_marks[position] = query + 1
                    similar_row_count += 1
                    if similar_row_count == k:
                        break
            if similar_row_count == k:
                break
        out_counts[query] = -1 if similar_row_count == k else posting_count
