"""Scans the buckets of dense rows with the int16 tile. A table stores its buckets as consecutive panels.

Checking a row at full width is a random memory access, which costs far more than the tile. So the rows that
pass the tile are queued, then checked best score first, several at a time so that the reads overlap.
"""

import threading
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.metrics import Metric
from knnkit.kernels.simd import find_lowest_bit, load, make_aligned_zeros
from knnkit.kernels.sorting import sort_nearest
from knnkit.kernels.top_k import CandidateBuffer
from knnkit.search.approximate.partition import Assignments
from knnkit.search.approximate.scanner import BucketScanner, BucketTable, Visits
from knnkit.search.dense_rows import DenseRows
from knnkit.search.filters.pca import PCAProjection, fit_projection
from knnkit.search.filters.quantized import (
    MAX_SCORE,
    MIN_SCORE,
    QuantizedFilter,
    QuantizedQueries,
    QuantizedRows,
    compute_grid_distance,
    compute_score_threshold,
    push_grid_distance,
    score_panel,
)
from knnkit.search.filters.tile import (
    PANEL_ROWS,
    TILE_QUERIES,
    fill_panels,
    has_passing_score,
    make_panels,
    store_tile,
)
from knnkit.utils.arrays import Array, Floats, Ints
from knnkit.utils.parallel import map_chunks

_MAX_VISITED_BITS = 2**28  # Per thread, with one bit for each query and row.
_PARTITION_AXES = 30  # Along later principal axes, neighbors differ almost as much as random rows.
_QUEUE_CAPACITY = 256
_CHECK_BATCH_SIZE = 16
_TRANSPOSE_ROWS = 2048
_RECHECK_COST = 24  # Higher than in exact search, whose rechecks are of consecutive rows.
_BLAS_LIMIT_LOCK = threading.Lock()


class _ScanState(NamedTuple):
    """A batch of queries during its scan of the buckets."""

    queries: QuantizedQueries
    rows: QuantizedRows
    score_thresholds: Array
    visited: Array  # A bit for each row and query, since the two may share several buckets.
    queue_lengths: Ints
    queue_costs: Floats  # Negated scores, of shape (query_count, _QUEUE_CAPACITY).
    queue_positions: Ints
    # Scratch.
    tile_pairs: Array
    tile_thresholds: Array
    scores: Array
    stack: Ints
    distances: Floats


def _fit_reproducible_projection(coordinates: Array) -> PCAProjection | None:
    """The buckets depend on the last bits of the axes, which depend on the number of BLAS threads."""
    # The limit is process-wide. Without the lock, one thread could restore the limit that another had set.
    with _BLAS_LIMIT_LOCK, threadpool_limits(1, "blas"):
        return fit_projection(coordinates, _RECHECK_COST)


class QuantizedScanner(BucketScanner):
    """Its points are those of the tile: the leading principal components, if there is a projection."""

    exact_filter: QuantizedFilter
    seconds_per_row = 3e-9

    def __init__(self, rows: DenseRows, distinct_rows: Ints, metric: Metric, n_jobs: int | None) -> None:
        self.exact_filter = QuantizedFilter(
            rows, distinct_rows, metric, n_jobs, make_projection=_fit_reproducible_projection
        )
        self.row_order = self.exact_filter.row_order
        panels, biases = self.exact_filter.quantized_rows[:2]
        pairs = np.empty((len(panels), PANEL_ROWS, panels.shape[1]), np.int32)

        def transpose_chunk(start: int, stop: int) -> None:
            pairs[start:stop] = panels[start:stop].transpose(0, 2, 1)

        map_chunks(transpose_chunk, len(panels), 512, n_jobs)
        self.pairs = pairs.reshape(-1, panels.shape[1])
        self.bytes_per_row = self.pairs[0].nbytes + 8
        self.max_batch_size = max(24, min(2048, _MAX_VISITED_BITS // len(distinct_rows)))
        all_positions = np.arange(len(distinct_rows), dtype=np.uint32)
        self.all_rows_table = BucketTable(np.array([0, len(distinct_rows)]), all_positions, (panels, biases))

    def gather_points(self, positions: Ints) -> Floats:
        return self._convert_to_data_units(self.pairs.take(positions, axis=0))

    def prepare_queries(self, queries: DenseRows) -> tuple[Floats, QuantizedQueries]:  # type: ignore[override]
        quantized = self.exact_filter.quantize_queries(queries)
        return self._convert_to_data_units(quantized.pairs[: queries.row_count]), quantized

    def _convert_to_data_units(self, pairs: Array) -> Array:
        columns = slice(_PARTITION_AXES if self.exact_filter.projection else None)
        return pairs.view(np.int16)[:, columns] * (1 / self.exact_filter.quantizer.scale)

    def build_table_arrays(self, positions: Array) -> tuple[Array, Array]:
        panels = make_panels(len(positions), 2 * self.pairs.shape[1])
        for start in range(0, len(positions), _TRANSPOSE_ROWS):
            fill_panels(self.pairs.take(positions[start : start + _TRANSPOSE_ROWS], axis=0), start, panels)
        biases = make_aligned_zeros((len(panels) * PANEL_ROWS,), np.int32)
        biases[: len(positions)] = self.exact_filter.quantized_rows.biases.take(positions)
        return panels, biases

    def scan_buckets(  # type: ignore[override]
        self, queries: QuantizedQueries, visits: Visits, buffer: CandidateBuffer
    ) -> int:
        query_count = len(buffer.limits)
        state = self._make_scan_state(queries, query_count)

        def scan_table(table: BucketTable, assignments: Assignments) -> int:
            keys = np.sort(assignments.buckets * query_count + assignments.point_indices)
            unique_keys = keys[np.diff(keys, prepend=-1) > 0]  # Far faster than `np.unique`.
            buckets, query_indices = np.divmod(unique_keys, query_count)
            _scan_buckets(state, table, buckets, query_indices, buffer)
            return int((table.offsets[buckets + 1] - table.offsets[buckets]).sum())

        # A query's own bucket comes first, so that few rows of the other buckets pass its limit.
        (first_table, (query_indices, buckets)), *later_visits = visits
        is_own = np.diff(query_indices, prepend=-1) > 0
        examined_count = scan_table(first_table, Assignments(query_indices[is_own], buckets[is_own]))
        examined_count += scan_table(first_table, Assignments(query_indices[~is_own], buckets[~is_own]))
        examined_count += sum(scan_table(*visit) for visit in later_visits)
        incomplete = np.flatnonzero(buffer.limits == np.inf)  # These queries have fewer than k candidates.
        if len(incomplete):
            examined_count += scan_table(
                self.all_rows_table, Assignments(incomplete, np.zeros_like(incomplete))
            )
        return examined_count

    def _make_scan_state(self, queries: QuantizedQueries, query_count: int) -> _ScanState:
        return _ScanState(
            queries,
            self.exact_filter.quantized_rows,
            score_thresholds=np.full(query_count, MIN_SCORE, np.int32),
            visited=np.zeros((len(self.row_order), -(-query_count // 8)), np.uint8),
            queue_lengths=np.zeros(query_count, np.int64),
            queue_costs=np.empty((query_count, _QUEUE_CAPACITY)),
            queue_positions=np.empty((query_count, _QUEUE_CAPACITY), np.int64),
            tile_pairs=np.zeros_like(queries.pairs[:TILE_QUERIES]),
            tile_thresholds=np.empty(TILE_QUERIES, np.int32),
            scores=make_aligned_zeros((TILE_QUERIES, PANEL_ROWS), np.int32),
            stack=np.empty(_QUEUE_CAPACITY + 1, np.int64),
            distances=np.empty(_CHECK_BATCH_SIZE),
        )


@kernel
def _scan_buckets(
    state: _ScanState, table: BucketTable, buckets: Ints, query_indices: Ints, buffer: CandidateBuffer
) -> None:
    """Push to each query the rows of its bucket. `buckets` is sorted, so queries share tiles."""
    start = 0
    for stop in range(1, len(buckets) + 1):
        bucket = buckets[start]
        if stop == len(buckets) or buckets[stop] != bucket or stop - start == TILE_QUERIES:
            _queue_rows(state, table, bucket, query_indices[start:stop], buffer)
            start = stop
    for query in range(len(state.queue_lengths)):
        _flush_queue(state, query, buffer)


@inlined
def _queue_rows(
    state: _ScanState, table: BucketTable, bucket: int, query_indices: Ints, buffer: CandidateBuffer
) -> None:
    """Queue the rows of one bucket that pass the tile, for up to six queries."""
    panels, biases = table.scanner_arrays
    thresholds = state.tile_thresholds
    scores = state.scores
    for slot in range(TILE_QUERIES):
        thresholds[slot] = MAX_SCORE
    for slot in range(len(query_indices)):
        thresholds[slot] = state.score_thresholds[query_indices[slot]]
        for pair in range(state.tile_pairs.shape[1]):
            state.tile_pairs[slot, pair] = state.queries.pairs[query_indices[slot], pair]
    start = table.offsets[bucket]
    stop = table.offsets[bucket + 1]
    for panel in range(start // PANEL_ROWS, -(-stop // PANEL_ROWS)):
        tile = score_panel(state.tile_pairs, 0, panels, biases, panel, state.rows.is_manhattan)
        if not has_passing_score(tile, thresholds, 0):
            continue
        store_tile(scores, 0, PANEL_ROWS, tile)
        for slot in range(len(query_indices)):
            query = query_indices[slot]
            row_mask = load(scores, slot * PANEL_ROWS, PANEL_ROWS) >= thresholds[slot]
            length = state.queue_lengths[query]
            while row_mask:
                lane = find_lowest_bit(row_mask)
                row_mask &= row_mask - 1
                entry = panel * PANEL_ROWS + lane
                if start <= entry < stop:
                    state.queue_costs[query, length] = -scores[slot, lane]
                    state.queue_positions[query, length] = table.positions[entry]
                    length += 1
            state.queue_lengths[query] = length
            if length + PANEL_ROWS > _QUEUE_CAPACITY:
                _flush_queue(state, query, buffer)
                thresholds[slot] = state.score_thresholds[query]


@kernel
def _flush_queue(state: _ScanState, query: int, buffer: CandidateBuffer) -> None:
    """Push the unvisited rows of a query's queue, and raise its score threshold."""
    costs = state.queue_costs[query]
    positions = state.queue_positions[query]
    length = state.queue_lengths[query]
    state.queue_lengths[query] = 0
    query_bit = 1 << (query & 7)
    sort_nearest(costs, positions, 0, length, length + 1, 0.0, state.stack)
    for start in range(0, length, _CHECK_BATCH_SIZE):
        if -costs[start] < state.score_thresholds[query]:
            break
        new_count = 0
        for entry in range(start, min(start + _CHECK_BATCH_SIZE, length)):
            visited_bits = state.visited[positions[entry], query >> 3]
            state.visited[positions[entry], query >> 3] = visited_bits | query_bit
            costs[new_count] = costs[entry]
            positions[new_count] = positions[entry]
            new_count += (visited_bits & query_bit == 0) & (-costs[entry] >= state.score_thresholds[query])
        for entry in range(new_count):
            score = -costs[entry]
            state.distances[entry] = compute_grid_distance(
                state.queries, query, state.rows, positions[entry], score
            )
        for entry in range(new_count):
            if state.distances[entry] - state.queries.tolerance <= buffer.limits[query]:
                push_grid_distance(
                    buffer, state.queries, query, state.rows, positions[entry], state.distances[entry]
                )
        state.score_thresholds[query] = compute_score_threshold(
            buffer, state.queries, query, state.rows.is_manhattan
        )
