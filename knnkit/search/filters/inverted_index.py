"""The filter for sparse rows under Euclidean and cosine distance. It ranks by the score `q·x - |x|²/2`.

A query with few postings visits only the rows in them. Any other query scores all rows, a cache-sized block
at a time: frequent columns from dense panels in vector lanes, and the other columns from their postings.
Both then bound the k-th highest score by lanewise maxima, and push only the rows that can reach the bound.

Rows are scaled to a norm of at most 1, or exactly 1 for cosine. For a query with m values, a float32 score
takes m + 4 roundings of 2⁻²⁴, each on at most |q||x| + |x|²/2. Another 12 cover the use of one bias for rows
of nearly equal norm. That bounds the error of a squared distance.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.metrics import Metric
from knnkit.kernels.simd import (
    LANES,
    add_product,
    count_bits,
    extract_lane,
    find_lowest_bit,
    load,
    make_aligned_zeros,
    maximum,
    prefetch,
    store,
)
from knnkit.kernels.ties import RELATIVE_TOLERANCE
from knnkit.kernels.top_k import CandidateBuffer, push_candidate
from knnkit.search.filters.base import Filter, get_euclidean_margin
from knnkit.search.filters.postings import (
    Postings,
    build_postings,
    estimate_query_postings,
    find_long_lists,
    shuffle_row_chunks,
)
from knnkit.search.filters.sparse_float64 import SparseFloat64Filter
from knnkit.search.sparse_rows import SparseRows
from knnkit.utils.arrays import Array, Csr, Floats, Ints
from knnkit.utils.parallel import map_chunks

BLOCK_ROWS = 8192
PANEL_ROWS = 8 * LANES  # Eight registers of sums keep both multipliers busy.
PANEL_COLUMN_THRESHOLD = 0.1  # The fraction of rows from which a column is faster in a panel.
_GROUP_QUERIES = 8  # The queries that share each panel while it is in the cache.
_MAX_POSTINGS_PER_ROW = 0.18  # With more postings, a query is faster if it scores all rows.
_MAX_IRREGULAR_ROWS = 256
_BIAS_TOLERANCE = 2.0**-21  # Above the rounding of rows that were normalized in float32.
_SELECTION_LANES = 32
_UNROLL = np.uint64(4)
_PREFETCH_DISTANCE = np.uint64(48)
_LOWEST_SCORE = -1e38  # Above the -inf that pads the scores.
_MAX_QUERY_NORM = 1e30  # A longer query is equally far from all rows, and would overflow float32.


class _InvertedIndex(NamedTuple):
    """The scaled rows, by position in `row_order`."""

    row_order: Ints
    norms: Floats
    biases: Array  # -|x|²/2, the score of a row that shares no column with the query. Padded with -inf.
    postings: Postings
    # After L2 normalization, all but a few rows have one bias.
    regular_bias: float
    irregular_rows: Ints


class _Panels(NamedTuple):
    """The columns that have more than `min_length` postings, stored densely."""

    values: Array  # Shape (panel_count, slot_count, PANEL_ROWS).
    slots: Array  # Shape (column_count,).
    min_length: int


class _Queries(NamedTuple):
    csr: Csr
    factors: Floats  # The scale of each query.
    norms: Floats  # After scaling.
    roundings: Floats  # The relative error bound of each query's scores.
    margin: float


class _Plan(NamedTuple):
    """Scratch with one item per query entry, in the order of processing, and one per query.

    `_scan_blocks` puts a query's panel columns last, from `splits[query]` on.
    """

    splits: Ints
    cursors: Array  # Into the postings, or into a panel.
    stops: Array
    values: Array
    thresholds: Floats  # For each query, the score below which a row is pruned.


class InvertedIndexFilter(Filter):
    """Prunes by float32 scores. `postings` holds the scaled rows."""

    max_batch_size = 1024

    def __init__(self, rows: SparseRows, distinct_rows: Ints, metric: Metric, n_jobs: int | None) -> None:
        super().__init__(rows, shuffle_row_chunks(distinct_rows), metric, n_jobs)
        row_count = len(distinct_rows)
        norms = rows.compute_l2_norms(n_jobs)
        self._scale = 1.0 if metric.geometry == "sphere" else 1 / max(norms.max(), 1e-150)
        factors, norms = self._scale_norms(norms[self.row_order])
        self.postings = build_postings(rows, self.row_order, factors, np.float32, n_jobs)
        biases = make_aligned_zeros((-(-row_count // PANEL_ROWS) * PANEL_ROWS,), np.float32)
        biases[:row_count] = norms * norms * -0.5
        biases[row_count:] = -np.inf
        sample = np.sort(biases[: row_count : 1 + row_count // 64])
        regular_bias = float(sample[len(sample) // 2])
        irregular_rows = np.flatnonzero(
            np.abs(biases[:row_count] - regular_bias) > -regular_bias * _BIAS_TOLERANCE
        )
        self._index = _InvertedIndex(
            self.row_order, norms, biases, self.postings, regular_bias, irregular_rows
        )
        self._panels = _build_panels(self.postings, row_count, n_jobs)
        posting_count = estimate_query_postings(self.postings, rows, self._panels.min_length)
        self._query_seconds = 1e-6 + posting_count * 1e-9 + row_count * 5e-11

    def estimate_query_seconds(self) -> float:
        return self._query_seconds

    def push_candidates(self, queries: SparseRows, buffer: CandidateBuffer) -> None:
        csr = queries.csr
        scaled_queries = _Queries(
            csr,
            *self._scale_norms(queries.compute_l2_norms()),
            roundings=np.expm1((csr.indptr[1:] - csr.indptr[:-1] + 16) * 2.0**-24),
            margin=get_euclidean_margin(self.metric) * self._scale,
        )
        plan = _Plan(
            splits=np.empty(queries.row_count, np.int64),
            cursors=np.empty(len(csr.data), np.uint64),
            stops=np.empty(len(csr.data), np.uint64),
            values=np.empty(len(csr.data), np.float32),
            thresholds=np.full(queries.row_count, _LOWEST_SCORE),
        )
        # Within one block, scoring all rows costs too little to repay compiling a second scan.
        if len(self.row_order) > BLOCK_ROWS and len(self._index.irregular_rows) <= _MAX_IRREGULAR_ROWS:
            sums = np.zeros(len(self.row_order), np.float32)
            score_count = int(len(sums) * _MAX_POSTINGS_PER_ROW) + _MAX_IRREGULAR_ROWS + _SELECTION_LANES
            _scan_postings(scaled_queries, self._index, plan, sums, np.empty(score_count, np.float32), buffer)
        if len(remaining := np.flatnonzero(plan.thresholds == _LOWEST_SCORE)):
            # The extra lanes keep the queries' scores from competing for the same cache sets.
            score_count = min(BLOCK_ROWS, len(self._index.biases)) + 16
            scores = make_aligned_zeros((min(_GROUP_QUERIES, len(remaining)), score_count), np.float32)
            _scan_blocks(scaled_queries, remaining, self._index, self._panels, plan, scores, buffer)

    def refine_filters(self, queries: SparseRows) -> Iterator[tuple[Ints, Filter]]:
        """Use float64 where a large offset or an outlier makes the float32 bounds too loose."""
        yield np.arange(queries.row_count), self._float64_filter

    @cached_property
    def _float64_filter(self) -> Filter:
        return SparseFloat64Filter(self.rows, self.row_order, self.metric, 1)

    def _scale_norms(self, norms: Floats) -> tuple[Floats, Floats]:
        """Return each row's scale factor, and its norm after scaling."""
        if self.metric.geometry == "sphere":
            # A zero row counts as a unit row that shares no column, so its distance is 1.
            return 1 / np.where(norms > 0, norms, 1), np.ones(len(norms))
        scaled_norms = norms * self._scale
        factors = np.where(scaled_norms < _MAX_QUERY_NORM, self._scale, 0.0)
        return factors, np.minimum(scaled_norms, _MAX_QUERY_NORM)


def _build_panels(postings: Postings, row_count: int, n_jobs: int | None) -> _Panels:
    min_length = int(PANEL_COLUMN_THRESHOLD * row_count)
    columns = find_long_lists(postings, min_length)
    values = make_aligned_zeros((-(-row_count // PANEL_ROWS), len(columns), PANEL_ROWS), np.float32)
    panels = _Panels(values, np.zeros(len(postings.offsets), np.uint32), min_length)
    panels.slots[columns] = np.arange(len(columns))

    def fill_chunk(start: int, stop: int) -> None:
        _fill_panels(postings, columns[start:stop], panels)

    map_chunks(fill_chunk, len(columns), (1 << 19) // row_count, n_jobs, "Indexing")
    return panels


@kernel
def _fill_panels(postings: Postings, columns: Ints, out_panels: _Panels) -> None:
    for index in range(len(columns)):
        column = columns[index]
        slot = out_panels.slots[column]
        for cursor in range(postings.offsets[column], postings.offsets[column + 1]):
            posting = postings.entries[cursor]
            out_panels.values[posting.position // PANEL_ROWS, slot, posting.position % PANEL_ROWS] = (
                posting.value
            )


@kernel
def _scan_postings(
    queries: _Queries, index: _InvertedIndex, plan: _Plan, sums: Array, scores: Array, buffer: CandidateBuffer
) -> None:
    """Push the candidates of each query whose few postings hold all its neighbors, and set its threshold.

    `sums` has one zero per row, before and after. `scores` receives one score per posting.
    """
    entries = index.postings.entries
    for query in range(len(queries.norms)):
        list_count = _plan_postings(queries, query, index.postings, len(sums), plan)
        if list_count == 0:
            continue
        score_count = _score_postings(index, plan, list_count, sums, scores)
        store(scores, score_count, load(index.biases, 0, _SELECTION_LANES) - np.inf)
        threshold = _estimate_threshold(queries, query, scores, score_count, buffer.k, index.regular_bias)
        if np.float32(threshold) <= index.regular_bias:  # A row outside the postings may be a neighbor.
            continue
        plan.thresholds[query] = threshold
        list_index = -1
        list_stop = np.int64(len(index.irregular_rows))  # In `scores`.
        for start in range(0, score_count, _SELECTION_LANES):
            mask = load(scores, start, _SELECTION_LANES) >= threshold
            while mask:
                lane = start + find_lowest_bit(mask)
                mask &= mask - 1
                while lane >= list_stop:
                    list_index += 1
                    list_stop += np.int64(plan.stops[list_index] - plan.cursors[list_index])
                if list_index < 0:
                    position = index.irregular_rows[lane]
                else:
                    position = entries[np.int64(plan.stops[list_index]) - list_stop + lane].position
                _push_row(queries, query, index, position, scores[lane], buffer)


@inlined
def _score_postings(
    index: _InvertedIndex, plan: _Plan, list_count: int, sums: Array, out_scores: Array
) -> int:
    """Write the scores of the irregular rows and then of each planned posting, and return their number."""
    entries = index.postings.entries
    irregular_count = len(index.irregular_rows)
    # The longest list is added while it is read back, unless irregular rows need their sums before.
    for list_index in range(0 if irregular_count else 1, list_count):
        value = plan.values[list_index]
        plan.values[list_index] = 0
        for cursor in range(plan.cursors[list_index], plan.stops[list_index]):
            sums[entries[cursor].position] += value * entries[cursor].value
    # Only a row's first visit finds its sum. Later visits score like a row with no shared column.
    for score_index in range(irregular_count):
        position = index.irregular_rows[score_index]
        out_scores[score_index] = sums[position] + index.biases[position]
        sums[position] = 0
    score_count = irregular_count
    regular_bias = np.float32(index.regular_bias)
    for list_index in range(list_count):
        value = plan.values[list_index]
        list_entries = entries[plan.cursors[list_index] : plan.stops[list_index]]
        list_scores = out_scores[score_count:]
        for offset in range(len(list_entries)):
            position = list_entries[offset].position
            list_scores[offset] = sums[position] + value * list_entries[offset].value + regular_bias
            sums[position] = 0
        score_count += len(list_entries)
    return score_count


@inlined
def _plan_postings(queries: _Queries, query: int, postings: Postings, row_count: int, out_plan: _Plan) -> int:
    """Start the plan with the query's lists, longest first. Return their number, or 0 if too long."""
    csr = queries.csr
    list_count = 0
    posting_count = np.int64(0)
    longest_list = 0
    max_length = np.int64(0)
    for entry in range(np.uint64(csr.indptr[query]), np.uint64(csr.indptr[query + 1])):
        start = np.int64(postings.offsets[csr.indices[entry]])
        stop = np.int64(postings.offsets[csr.indices[entry] + 1])
        posting_count += stop - start
        if posting_count > row_count * _MAX_POSTINGS_PER_ROW:
            return 0
        prefetch(postings.entries, start)
        out_plan.cursors[list_count] = start
        out_plan.stops[list_count] = stop
        out_plan.values[list_count] = csr.data[entry] * queries.factors[query]
        is_longest = stop - start > max_length
        longest_list = list_count if is_longest else longest_list
        max_length = stop - start if is_longest else max_length
        list_count += int(stop > start)
    if list_count:
        _swap_with_first(out_plan.cursors, longest_list)
        _swap_with_first(out_plan.stops, longest_list)
        _swap_with_first(out_plan.values, longest_list)
    return list_count


@inlined
def _swap_with_first(array: Array, index: int) -> None:
    array[0], array[index] = array[index], array[0]


@kernel
def _scan_blocks(
    queries: _Queries,
    query_indices: Ints,
    index: _InvertedIndex,
    panels: _Panels,
    plan: _Plan,
    scores: Array,
    buffer: CandidateBuffer,
) -> None:
    """Score all rows for some queries. `scores` is scratch with one row for each query of a group."""
    for query in query_indices:
        _fill_plan(queries, query, index.postings, panels, plan)
    row_count = len(index.row_order)
    for block_start in range(0, row_count, BLOCK_ROWS):
        block_length = min(BLOCK_ROWS, row_count - block_start)
        for group_start in range(0, len(query_indices), _GROUP_QUERIES):
            if buffer.entry_count[0] > buffer.capacity:  # Extrapolate the count for the caller's retry.
                scanned_fraction = (block_start + block_length * group_start / len(query_indices)) / row_count
                buffer.entry_count[0] /= max(scanned_fraction, 1 / len(query_indices))
                return
            group_length = min(_GROUP_QUERIES, len(query_indices) - group_start)
            for offset in range(0, block_length, PANEL_ROWS):
                for member in range(group_length):
                    query = query_indices[group_start + member]
                    sums = load(index.biases, block_start + offset, PANEL_ROWS)
                    panel_start = (block_start + offset) * panels.values.shape[1]
                    for entry in range(
                        np.uint64(plan.splits[query]), np.uint64(queries.csr.indptr[query + 1])
                    ):
                        column = load(panels.values, panel_start + np.int64(plan.cursors[entry]), PANEL_ROWS)
                        sums = add_product(sums, column, plan.values[entry])
                    store(scores, member * scores.shape[1] + offset, sums)
            for member in range(group_length):
                query = query_indices[group_start + member]
                _add_postings(queries, query, index, plan, block_start, scores[member])
                threshold = plan.thresholds[query]
                if threshold <= _LOWEST_SCORE:
                    threshold = _estimate_threshold(
                        queries, query, scores[member], block_length, buffer.k, index.regular_bias
                    )
                for start in range(0, block_length, _SELECTION_LANES):
                    mask = load(scores, member * scores.shape[1] + start, _SELECTION_LANES) >= threshold
                    while mask:
                        lane = start + find_lowest_bit(mask)
                        mask &= mask - 1
                        _push_row(queries, query, index, block_start + lane, scores[member, lane], buffer)
                plan.thresholds[query] = max(
                    threshold, _compute_threshold(queries, query, buffer.limits[query])
                )


@inlined
def _fill_plan(queries: _Queries, query: int, postings: Postings, panels: _Panels, out_plan: _Plan) -> None:
    csr = queries.csr
    split = csr.indptr[query]
    panel_entry = csr.indptr[query + 1] - 1
    for entry in range(np.uint64(split), np.uint64(csr.indptr[query + 1])):
        column = csr.indices[entry]
        start = np.int64(postings.offsets[column])
        stop = np.int64(postings.offsets[column + 1])
        panel_mask = (panels.min_length - (stop - start)) >> 63  # A branch here would be unpredictable.
        target = np.uint64(split + (panel_mask & (panel_entry - split)))
        panel_offset = panels.slots[np.uint64(column & panel_mask)] * PANEL_ROWS
        out_plan.cursors[target] = start + (panel_mask & (panel_offset - start))
        out_plan.stops[target] = stop
        out_plan.values[target] = csr.data[entry] * queries.factors[query]
        split += 1 + panel_mask
        panel_entry += panel_mask
    out_plan.splits[query] = split


@inlined
def _add_postings(
    queries: _Queries, query: int, index: _InvertedIndex, plan: _Plan, block_start: int, out_scores: Array
) -> None:
    """Add the query's postings within one block to its scores, and advance its cursors past them."""
    entries = index.postings.entries
    first_position = np.uint64(block_start)
    block_stop = np.uint64(block_start + BLOCK_ROWS)
    for entry in range(np.uint64(queries.csr.indptr[query]), np.uint64(plan.splits[query])):
        cursor = plan.cursors[entry]
        stop = plan.stops[entry]
        value = plan.values[entry]
        # Positions ascend, so one test covers several postings, which LLVM then unrolls.
        while cursor + _UNROLL <= stop and entries[cursor + _UNROLL - np.uint64(1)].position < block_stop:
            prefetch(entries, cursor + _PREFETCH_DISTANCE)
            for offset in range(_UNROLL):
                posting = entries[cursor + offset]
                out_scores[posting.position - first_position] += value * posting.value
            cursor += _UNROLL
        while cursor < stop and entries[cursor].position < block_stop:
            out_scores[entries[cursor].position - first_position] += value * entries[cursor].value
            cursor += np.uint64(1)
        plan.cursors[entry] = cursor


@inlined
def _estimate_threshold(
    queries: _Queries, query: int, scores: Array, score_count: int, k: int, regular_bias: float
) -> float:
    """Return a score below which no row is among the query's `k` nearest, or tied with them."""
    kth_score = _bound_kth_score(scores, score_count, k)
    max_disjoint_score = regular_bias * (1 - 2 * _BIAS_TOLERANCE)
    if kth_score <= max_disjoint_score:  # All disjoint rows would pass, so examine the few better scores.
        lowest_score = np.inf
        better_count = 0
        for score_index in range(score_count):
            if scores[score_index] > max_disjoint_score:
                lowest_score = min(lowest_score, scores[score_index])
                better_count += 1
        if better_count >= k:
            kth_score = lowest_score
    norm = queries.norms[query]
    squared_distance = max(norm * norm - 2.0 * kth_score, 0.0)
    # The triangle inequality bounds the norms of those k rows. The factor 2 covers a rounding of up to 1%.
    max_norm = 2 * (norm + math.sqrt(squared_distance)) + 1e-15
    error = _bound_error(queries, query, min(max_norm, 1.0) if queries.roundings[query] < 0.01 else 1.0)
    limit = (math.sqrt(squared_distance + error) + queries.margin) * (1 + 4 * RELATIVE_TOLERANCE)
    return _compute_threshold(queries, query, limit)


@inlined
def _bound_kth_score(scores: Array, score_count: int, k: int) -> float:
    """Return a score that at least `k` of `scores` reach, or -inf. Their last vector is padded with -inf.

    The maxima of different lanes are different rows. For a large `k`, each of several interleaved sets of
    vectors supplies its part of the `k` rows.
    """
    set_count = (2 * k - 1) // _SELECTION_LANES + 1
    required_count = (k - 1) // set_count + 1
    stride = set_count * _SELECTION_LANES
    if score_count <= stride - _SELECTION_LANES:
        return -np.inf
    bound = np.inf
    for set_start in range(0, stride, _SELECTION_LANES):
        maxima = load(scores, set_start, _SELECTION_LANES)
        for start in range(set_start + stride, score_count, stride):
            maxima = maximum(maxima, load(scores, start, _SELECTION_LANES))
        set_bound = -np.inf
        for lane in range(_SELECTION_LANES):
            value = extract_lane(maxima, lane)
            set_bound = max(set_bound, value if count_bits(maxima >= value) >= required_count else -np.inf)
        bound = min(bound, set_bound)
    return bound


@inlined
def _push_row(
    queries: _Queries, query: int, index: _InvertedIndex, position: int, score: float, buffer: CandidateBuffer
) -> None:
    squared_distance = queries.norms[query] * queries.norms[query] - 2.0 * score
    error = _bound_error(queries, query, index.norms[position])
    lower = math.sqrt(max(squared_distance - error, 0.0))
    upper = math.sqrt(squared_distance + error) + queries.margin
    push_candidate(buffer, query, index.row_order[position], lower, upper)


@inlined
def _compute_threshold(queries: _Queries, query: int, limit: float) -> float:
    """Return the lowest score of a row within distance `limit`, with a margin for rounding it to float32."""
    norm = queries.norms[query]
    score = (norm * norm - limit * limit - _bound_error(queries, query, min(norm + limit, 1.0))) / 2
    return max(score - abs(score) * 2.0**-23, _LOWEST_SCORE)


@inlined
def _bound_error(queries: _Queries, query: int, row_norm: float) -> float:
    """Bound a squared distance's error from float32 rounding, the query's float64 norm, and underflow."""
    norm = queries.norms[query]
    return queries.roundings[query] * (row_norm * (2 * norm + row_norm) + 1e-8 * norm * norm + 1e-30)
