"""Float64 distances between sparse rows under any metric, from dense frequent columns and postings.

A pair's sums are each row's sums against a zero row, corrected in the columns that both rows have. Only the
first sum can cancel: the others are counts, or need no correction. In frequent columns, where a large
offset would be, the first sum is computed directly.
"""

from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.metrics import Metric, Sums, add_sums, needs_rescaling
from knnkit.kernels.simd import find_lowest_bit, load
from knnkit.kernels.top_k import CandidateBuffer, push_candidate
from knnkit.search.filters.base import Filter
from knnkit.search.filters.postings import (
    Postings,
    build_postings,
    estimate_query_postings,
    find_long_lists,
    shuffle_row_chunks,
)
from knnkit.search.sparse_rows import SparseRows
from knnkit.utils.arrays import Array, Csr, Floats, Ints, compute_offsets

_ROUNDING_PER_VALUE = 2.0**-50  # Bounds the first sum's error, relative to its uncorrected value.
_UNDERFLOW_ERROR = 1e-300
_MIN_SAFE_FRACTION = 0.25  # A sum that keeps this fraction of its uncorrected value has lost at most 2 bits.
_DENSE_COLUMN_THRESHOLD = 0.35  # The fraction of rows from which a column is faster if stored densely.
_MAX_POSTINGS_PER_ROW = 0.1  # With more postings per query, a vectorized scan of all rows is faster.
_BLOCK_ROWS = 512
_LANE_COUNT = 16
_NEEDS_EXACT_DISTANCE = -1.0


class _ColumnIndex(NamedTuple):
    """The rows by column. Column `c` is `dense_columns[slots[c]]`, or its postings if that slot is -1."""

    postings: Postings
    slots: Ints
    dense_columns: Floats
    row_sums: Floats  # Shape (3, row_count): each row's sums against a zero row.
    column_count: float


class _Corrections(NamedTuple):
    """One query's corrections to each row's sums, and its dense columns' values. Zero between queries."""

    first_corrections: Floats
    second_corrections: Floats
    dense_values: Floats


class _ErrorBounds(NamedTuple):
    rounding: float
    min_first_sum: float
    margin: float


class SparseFloat64Filter(Filter):
    """The filter for sparse rows under cosine distance, or any distance that grows with its first sum."""

    def __init__(self, rows: SparseRows, distinct_rows: Ints, metric: Metric, n_jobs: int | None) -> None:
        super().__init__(rows, shuffle_row_chunks(distinct_rows), metric, n_jobs)
        self._index = _build_index(metric, rows, self.row_order, n_jobs)
        self.postings = self._index.postings
        self._max_row_length = np.diff(rows.csr.indptr).max()
        row_count = len(distinct_rows)
        posting_count = estimate_query_postings(self.postings, rows, _DENSE_COLUMN_THRESHOLD * row_count)
        self._query_seconds = (row_count + posting_count) * 1e-9
        # `_scan_postings` needs a row's distance to depend on its norm alone unless it is in the postings.
        self._positions_by_norm = np.empty(0, np.int64)
        if not len(self._index.dense_columns) and posting_count < _MAX_POSTINGS_PER_ROW * row_count:
            self._positions_by_norm = self._index.row_sums[0].argsort()
            self._query_seconds = 1e-6 + posting_count * 1e-8

    def estimate_query_seconds(self) -> float:
        return self._query_seconds

    def push_candidates(self, queries: SparseRows, buffer: CandidateBuffer) -> None:
        rounding = float(self._max_row_length + np.diff(queries.csr.indptr).max() + 8) * _ROUNDING_PER_VALUE
        if self.metric.geometry == "sphere":  # A dot product may be negative, and its error is relative to 1.
            bounds = _ErrorBounds(rounding, -np.inf, 2 * self.metric.absolute_tolerance + rounding)
        else:
            bounds = _ErrorBounds(rounding, 0.0, 0.0)
        scratch = _make_scratch(self._index)
        arguments = self.metric, queries.csr, self._index, self.row_order, bounds, scratch
        if len(self._positions_by_norm):
            visit_marks = np.zeros(len(self.row_order), np.uint32)
            _scan_postings(*arguments, self._positions_by_norm, visit_marks, buffer)
        else:
            _scan_rows(*arguments, np.zeros(_BLOCK_ROWS), buffer)


class AllPairs:
    """Computes the distances from queries to all of `rows`."""

    def __init__(self, rows: SparseRows, metric: Metric) -> None:
        self._rows = rows
        self._metric = metric
        self._index = _build_index(metric, rows, np.arange(rows.row_count), n_jobs=1)

    def fill_distances(self, queries: SparseRows, out_distances: Floats) -> None:
        """Write an array of shape (query_count, row_count). A sum that would cancel is computed directly."""
        if self._metric.geometry is None:  # Its sums may cancel in any way.
            out_distances[:] = _NEEDS_EXACT_DISTANCE
        else:
            _fill_distance_matrix(
                self._metric, queries.csr, self._index, _make_scratch(self._index), out_distances
            )
        query_indices, row_indices = np.divmod(np.flatnonzero(out_distances < 0), self._rows.row_count)
        offsets = compute_offsets(np.bincount(query_indices, minlength=queries.row_count))
        distances = self._rows.compute_distances(self._metric, queries, offsets, row_indices)
        out_distances[query_indices, row_indices] = distances


def _build_index(metric: Metric, rows: SparseRows, row_order: Ints, n_jobs: int | None) -> _ColumnIndex:
    row_count = len(row_order)
    postings = build_postings(rows, row_order, np.ones(row_count), np.float64, n_jobs)
    frequent_columns = find_long_lists(postings, _DENSE_COLUMN_THRESHOLD * row_count)
    index = _ColumnIndex(
        postings,
        slots=np.full(rows.compact_column_count, -1),
        dense_columns=np.zeros((len(frequent_columns), row_count)),
        row_sums=np.empty((3, row_count)),
        column_count=float(rows.column_count),
    )
    index.slots[frequent_columns] = np.arange(len(frequent_columns))
    _fill_index(metric, rows.csr, row_order, index)
    return index


def _make_scratch(index: _ColumnIndex) -> _Corrections:
    dense_column_count, row_count = index.dense_columns.shape
    return _Corrections(np.zeros(row_count), np.zeros(row_count), np.zeros(dense_column_count))


@inlined
def _add_terms(sums: Sums, terms: Sums, slot: int) -> Sums:
    """Add one column's terms against zero, but for the first sum of a dense column."""
    return add_sums(sums, (terms[0] if slot < 0 else 0.0, terms[1], terms[2]))


@kernel
def _fill_index(metric: Metric, csr: Csr, row_order: Ints, out_index: _ColumnIndex) -> None:
    """Write the `dense_columns` and `row_sums` of `out_index`."""
    for position, row in enumerate(row_order):
        sums = 0.0, 0.0, 0.0
        for entry in range(np.uint64(csr.indptr[row]), np.uint64(csr.indptr[row + 1])):
            slot = out_index.slots[csr.indices[entry]]
            sums = _add_terms(sums, metric.terms(0.0, csr.data[entry]), slot)
            if slot >= 0:
                out_index.dense_columns[slot, position] = csr.data[entry]
        for sum_index in range(3):
            out_index.row_sums[sum_index, position] = sums[sum_index]


@inlined
def _add_correction(
    metric: Metric, query_value: float, row_value: float, position: int, is_dense: bool, scratch: _Corrections
) -> None:
    pair_terms = metric.terms(query_value, row_value)
    query_terms = metric.terms(query_value, 0.0)
    row_terms = metric.terms(0.0, row_value)
    first_correction = pair_terms[0] if is_dense else pair_terms[0] - query_terms[0] - row_terms[0]
    scratch.first_corrections[position] += first_correction
    if pair_terms[1] != query_terms[1] + row_terms[1]:  # Compiled away for a metric with one sum.
        scratch.second_corrections[position] += pair_terms[1] - query_terms[1] - row_terms[1]


@kernel
def _add_corrections(
    metric: Metric, queries: Csr, query: int, index: _ColumnIndex, scratch: _Corrections
) -> Sums:
    """Write each row's corrections to `scratch`, and return the query's sums against a zero row."""
    offsets, entries = index.postings
    query_sums = 0.0, 0.0, 0.0
    for entry in range(queries.indptr[query], queries.indptr[query + 1]):
        column = queries.indices[entry]
        value = queries.data[entry]
        slot = index.slots[column]
        query_sums = _add_terms(query_sums, metric.terms(value, 0.0), slot)
        if slot >= 0:
            scratch.dense_values[slot] = value
            continue
        for cursor in range(np.uint64(offsets[column]), np.uint64(offsets[column + 1])):
            _add_correction(metric, value, entries[cursor].value, entries[cursor].position, False, scratch)
    for slot in range(len(index.dense_columns)):
        value = scratch.dense_values[slot]
        row_values = index.dense_columns[slot]
        for position in range(len(row_values)):
            _add_correction(metric, value, row_values[position], position, True, scratch)
        scratch.dense_values[slot] = 0.0
    return query_sums


@inlined
def _compute_pair_sums(
    query_sums: Sums, index: _ColumnIndex, scratch: _Corrections, position: int
) -> tuple[Sums, float]:
    """Return a pair's sums, and its first sum before correction."""
    row = np.uint64(position)  # An unsigned index needs no check for wraparound.
    row_sums = index.row_sums[0, row], index.row_sums[1, row], index.row_sums[2, row]
    uncorrected_sums = add_sums(query_sums, row_sums)
    corrections = scratch.first_corrections[row], scratch.second_corrections[row], 0.0
    return add_sums(uncorrected_sums, corrections), uncorrected_sums[0]


@inlined
def _bound_distance(
    metric: Metric, pair_sums: tuple[Sums, float], column_count: float, bounds: _ErrorBounds, sign: float
) -> float:
    """Return a lower bound on a pair's distance for `sign=-1`, and an upper bound for `sign=1`."""
    sums, uncorrected_sum = pair_sums
    error = uncorrected_sum * bounds.rounding + _UNDERFLOW_ERROR
    first_sum = max(sums[0] + sign * error, bounds.min_first_sum)
    return metric.finish((first_sum, sums[1], sums[2]), column_count) + sign * bounds.margin


@inlined
def _clear_corrections(scratch: _Corrections, start: int, stop: int) -> None:
    for position in range(np.uint64(start), np.uint64(stop)):
        scratch.first_corrections[position] = 0.0
        scratch.second_corrections[position] = 0.0


@kernel
def _scan_rows(
    metric: Metric,
    queries: Csr,
    index: _ColumnIndex,
    row_order: Ints,
    bounds: _ErrorBounds,
    scratch: _Corrections,
    lower_bounds: Floats,
    buffer: CandidateBuffer,
) -> None:
    """Push each query's candidates. `lower_bounds` is scratch for one block of rows."""
    for query in range(len(queries.indptr) - 1):
        query_sums = _add_corrections(metric, queries, query, index, scratch)
        limit = np.inf
        for block_start in range(0, len(row_order), _BLOCK_ROWS):
            block_length = min(_BLOCK_ROWS, len(row_order) - block_start)
            for offset in range(block_length):
                pair_sums = _compute_pair_sums(query_sums, index, scratch, block_start + offset)
                lower_bounds[offset] = _bound_distance(metric, pair_sums, index.column_count, bounds, -1.0)
            for start in range(0, block_length, _LANE_COUNT):
                mask = load(lower_bounds, start, _LANE_COUNT) <= limit
                while mask:
                    offset = start + find_lowest_bit(mask)
                    mask &= mask - 1
                    if offset < block_length:
                        pair_sums = _compute_pair_sums(query_sums, index, scratch, block_start + offset)
                        upper = _bound_distance(metric, pair_sums, index.column_count, bounds, 1.0)
                        row = row_order[block_start + offset]
                        limit = push_candidate(buffer, query, row, lower_bounds[offset], upper)
            _clear_corrections(scratch, block_start, block_start + block_length)


@kernel
def _scan_postings(
    metric: Metric,
    queries: Csr,
    index: _ColumnIndex,
    row_order: Ints,
    bounds: _ErrorBounds,
    scratch: _Corrections,
    positions_by_norm: Ints,
    visit_marks: Array,
    buffer: CandidateBuffer,
) -> None:
    """Push the rows in each query's postings, then the others by norm until one is beyond its limit.

    `visit_marks` is scratch with one zero per row.
    """
    offsets, entries = index.postings
    for query in range(len(queries.indptr) - 1):
        query_sums = _add_corrections(metric, queries, query, index, scratch)
        limit = np.inf
        for entry in range(queries.indptr[query], queries.indptr[query + 1]):
            column = queries.indices[entry]
            for cursor in range(np.uint64(offsets[column]), np.uint64(offsets[column + 1])):
                position = entries[cursor].position
                if visit_marks[position] > query:
                    continue
                visit_marks[position] = query + 1
                pair_sums = _compute_pair_sums(query_sums, index, scratch, position)
                scratch.first_corrections[position] = 0.0
                scratch.second_corrections[position] = 0.0
                lower = _bound_distance(metric, pair_sums, index.column_count, bounds, -1.0)
                if lower <= limit:
                    upper = _bound_distance(metric, pair_sums, index.column_count, bounds, 1.0)
                    limit = push_candidate(buffer, query, row_order[position], lower, upper)
        for other_position in positions_by_norm:
            if visit_marks[other_position] > query:
                continue
            pair_sums = _compute_pair_sums(query_sums, index, scratch, other_position)
            lower = _bound_distance(metric, pair_sums, index.column_count, bounds, -1.0)
            if lower > limit:
                break
            upper = _bound_distance(metric, pair_sums, index.column_count, bounds, 1.0)
            limit = push_candidate(buffer, query, row_order[other_position], lower, upper)


@kernel
def _fill_distance_matrix(
    metric: Metric, queries: Csr, index: _ColumnIndex, scratch: _Corrections, out_distances: Floats
) -> None:
    query_count, row_count = out_distances.shape
    for query in range(query_count):
        query_sums = _add_corrections(metric, queries, query, index, scratch)
        for row in range(row_count):
            sums, uncorrected_sum = _compute_pair_sums(query_sums, index, scratch, row)
            is_accurate = abs(sums[0]) >= _MIN_SAFE_FRACTION * uncorrected_sum
            is_accurate &= not needs_rescaling(metric, sums)
            distance = metric.finish(sums, index.column_count)
            out_distances[query, row] = distance if is_accurate else _NEEDS_EXACT_DISTANCE
        _clear_corrections(scratch, 0, row_count)
