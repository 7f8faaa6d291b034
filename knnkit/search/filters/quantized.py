"""The filter for dense rows: int16 tiles, whose scores are compared with a threshold while in registers.

A row's score is `q·x - |x|²/2`, or its negated Manhattan distance, so nearer rows score higher. Cosine
distance is searched as Euclidean distance between normalized rows.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
lazy from scipy.spatial.distance import cdist

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.metrics import Metric
from knnkit.kernels.simd import count_bits, find_lowest_bit, load, make_aligned_zeros, maximum, store
from knnkit.kernels.top_k import CandidateBuffer, push_candidate
from knnkit.search.dense_rows import BLOCK_VALUES, DenseRows
from knnkit.search.filters.base import Filter, get_euclidean_margin, shuffle_by_stride
from knnkit.search.filters.pca import PCAProjection, fit_projection
from knnkit.search.filters.quantizer import Quantizer, compute_radii
from knnkit.search.filters.tile import (
    PANEL_ROWS,
    TILE_QUERIES,
    Tile,
    compute_tile,
    fill_panels,
    has_passing_score,
    make_panels,
    store_tile,
    sum_pair_products,
)
from knnkit.utils.arrays import Array, Floats, Ints
from knnkit.utils.parallel import get_thread_count, map_chunks

# Scores lie between -1.5 and 0.5 times the grid's squared radius, so a difference of two fits in int32.
MIN_SCORE = -1_550_000_000
MAX_SCORE = 550_000_000
_PADDING_SCORE = -(10**9)  # Low, but subtracting a Manhattan distance cannot overflow it.
MIN_PCA_ROWS = 8000  # With fewer rows, finding the axes takes longer than they save.
_MIN_PCA_COLUMNS = 96
_MAX_PCA_COLUMNS = 50_000
_PCA_SAMPLE_ROWS = 1536
_MIN_LOCAL_GRID_QUERIES = 4
_BLOCK_BYTES = 96 * 1024  # These panels stay in the second-level cache while all queries pass over them.
_FIRST_BLOCK_BYTES = 192 * 1024
_FIRST_BLOCK_ROWS_PER_NEIGHBOR = 384


class QuantizedRows(NamedTuple):
    """The training rows on the grid, in the filter's `row_order`."""

    panels: Array  # What the tile reads: the projected points, if there is a projection.
    biases: Array  # -|x|²/2 of the points in `panels`.
    clipping_errors: Floats
    full_pairs: Array  # The points before projection. Empty if there is no projection.
    full_squared_norms: Array
    row_order: Ints
    is_manhattan: bool


class QuantizedQueries(NamedTuple):
    """Queries on the grid, padded to whole tiles. The fields correspond to those of `QuantizedRows`."""

    pairs: Array  # int16 coordinates viewed as int32.
    squared_norms: Array
    clipping_errors: Floats
    full_pairs: Array
    full_squared_norms: Array
    tolerance: float  # Bounds the rounding error of a grid distance.
    tile_tolerance: float  # The same for a distance between projected points.


class _Scratch(NamedTuple):
    score_thresholds: Array  # One per query.
    scores: Array  # A row per query of the tile. An odd number of panels avoids cache set conflicts.
    stored_panels: Array  # The panels of the current block that are in `scores`.
    passing_indices: Array  # Indices of `stored_panels`.
    maxima: Array


def can_use_pca(row_count: int, column_count: int, metric: Metric) -> bool:
    """Return whether a projection may speed up many queries. Saved approximate indexes depend on this."""
    is_large = row_count >= MIN_PCA_ROWS and _MIN_PCA_COLUMNS <= column_count <= _MAX_PCA_COLUMNS
    return is_large and metric.geometry != "l1"


class QuantizedFilter(Filter[DenseRows]):
    """Scans all rows with the int16 tile, on the principal axes that `make_projection` chooses, if any."""

    max_batch_size = 960

    def __init__(
        self,
        rows: DenseRows,
        distinct_rows: Ints,
        metric: Metric,
        n_jobs: int | None,
        quantizer: Quantizer | None = None,
        make_projection: Callable[[Array], PCAProjection | None] | None = fit_projection,
    ) -> None:
        super().__init__(rows, shuffle_by_stride(distinct_rows), metric, n_jobs)
        self.normalize = metric.geometry == "sphere"
        self.make_projection = make_projection
        self.quantizer = quantizer or Quantizer.from_sample(self._sample_points(), metric.geometry == "l1")
        self.projection: PCAProjection | None = None
        if make_projection and can_use_pca(len(distinct_rows), rows.column_count, metric):
            sample = self.quantizer.quantize_rows(rows, self.row_order[:_PCA_SAMPLE_ROWS], self.normalize, 1)
            self.projection = make_projection(sample.coordinates)

        # The projection takes whole tiles of rows.
        multiple = 3 * PANEL_ROWS if self.projection else PANEL_ROWS
        padded_count = -(-len(distinct_rows) // multiple) * multiple
        full_count = padded_count if self.projection else 0
        self.quantized_rows = QuantizedRows(
            panels=make_panels(padded_count, (self.projection or self.quantizer).column_count),
            biases=make_aligned_zeros((padded_count,), np.int32),
            clipping_errors=np.empty(len(distinct_rows)),
            full_pairs=make_aligned_zeros((full_count, self.quantizer.column_count // 2), np.int32),
            full_squared_norms=np.empty(full_count, np.int32),
            row_order=self.row_order,
            is_manhattan=self.quantizer.is_manhattan,
        )
        chunk_count = 1 + padded_count * rows.column_count // (2 * BLOCK_VALUES)
        if chunk_count > 1:  # Give each thread the same number of chunks.
            chunk_count += -chunk_count % get_thread_count(n_jobs)
        step = -(-padded_count // multiple // chunk_count) * multiple
        rounding_errors = map_chunks(
            lambda start, stop: self._store_chunk(start, stop, multiple),
            len(distinct_rows),
            step,
            n_jobs,
            "Indexing",
        )
        self.quantized_rows.biases[len(distinct_rows) :] = _PADDING_SCORE
        self.max_rounding_error = max(rounding_errors)

    def _sample_points(self) -> Floats:
        sample_size = min(512, max(128, BLOCK_VALUES // self.rows.column_count))
        return self.rows.gather_points(self.row_order[:sample_size], self.normalize)

    def _store_chunk(self, start: int, stop: int, multiple: int) -> float:
        """Quantize the rows `row_order[start:stop]`, and return their largest rounding error."""
        stored = self.quantized_rows
        points = self.quantizer.quantize_rows(self.rows, self.row_order[start:stop], self.normalize, multiple)
        coordinates = points.coordinates
        squared_norms = points.squared_norms
        padded_stop = start + len(coordinates)
        if self.projection:
            stored.full_pairs[start:padded_stop] = coordinates.view(np.int32)
            stored.full_squared_norms[start:padded_stop] = squared_norms
            coordinates, squared_norms = self.projection.project_points(points)
        fill_panels(coordinates.view(np.int32), start, stored.panels)
        stored.biases[start:padded_stop] = -(squared_norms >> 1)
        stored.clipping_errors[start:stop] = points.clipping_errors
        return float(points.rounding_errors.max())

    def estimate_query_seconds(self) -> float:
        return self.quantized_rows.panels.size * 2e-11

    def quantize_queries(self, queries: DenseRows) -> QuantizedQueries:
        points = self.quantizer.quantize_rows(
            queries, np.arange(queries.row_count), self.normalize, TILE_QUERIES
        )
        rounding_errors = points.rounding_errors
        tolerance = self.max_rounding_error + float(rounding_errors[rounding_errors.argmax()]) + 2.0
        tile_tolerance = tolerance
        coordinates = points.coordinates
        squared_norms = points.squared_norms
        if self.projection:
            coordinates, squared_norms = self.projection.project_points(points)
            tile_tolerance += self.projection.tolerance
        return QuantizedQueries(
            coordinates.view(np.int32),
            squared_norms,
            points.clipping_errors + get_euclidean_margin(self.metric) * self.quantizer.scale,
            points.coordinates.view(np.int32),
            points.squared_norms,
            tolerance,
            tile_tolerance,
        )

    def push_candidates(self, queries: DenseRows, buffer: CandidateBuffer) -> None:
        quantized_queries = self.quantize_queries(queries)
        panels = self.quantized_rows.panels
        # A longer first block gives a tighter first limit, but it must fit in the cache.
        useful_count = (buffer.k + 2) * _FIRST_BLOCK_ROWS_PER_NEIGHBOR // PANEL_ROWS
        panel_count = min(len(panels), useful_count, 1 + _FIRST_BLOCK_BYTES // panels.strides[0])
        scratch = _Scratch(
            score_thresholds=np.empty(len(quantized_queries.pairs), np.int32),
            scores=np.empty((TILE_QUERIES, (panel_count | 1) * PANEL_ROWS), np.int32),
            stored_panels=np.empty(panel_count, np.int32),
            passing_indices=np.empty(panel_count, np.int32),
            maxima=np.empty(3 * buffer.k + 2 * PANEL_ROWS, np.int32),
        )
        _scan_panels(quantized_queries, self.quantized_rows, scratch, buffer)

    def refine_filters(self, queries: DenseRows) -> Iterator[tuple[Ints, Filter]]:
        """Give a local grid to queries that lie outside this grid, or in a cluster that it cannot resolve."""
        is_manhattan = self.quantizer.is_manhattan
        points = queries.gather_points(np.arange(queries.row_count), self.normalize)
        sample_distances = cdist(
            points, self._sample_points()[:128], "chebyshev" if is_manhattan else "euclidean"
        )
        neighbor_radii = np.sort(sample_distances, axis=1)[:, :3].max(axis=1)
        is_outside = compute_radii(points, self.quantizer.center, is_manhattan) > self.quantizer.radius
        is_pending = is_outside | (64 * neighbor_radii < self.quantizer.radius)
        keeps_grid = ~is_pending
        while is_pending.any():
            center_query = np.flatnonzero(is_pending)[neighbor_radii[is_pending].argmin()]
            radius = 8 * neighbor_radii[center_query]
            radii = compute_radii(points, points[center_query], is_manhattan)
            is_in_group = is_pending & (radii + 2 * neighbor_radii <= radius)
            is_pending &= ~is_in_group
            if is_in_group.sum() < _MIN_LOCAL_GRID_QUERIES:
                keeps_grid |= is_in_group
                continue
            quantizer = Quantizer(points[center_query], radius, is_manhattan)
            local_filter = QuantizedFilter(
                self.rows, self.row_order, self.metric, 1, quantizer, self.make_projection
            )
            yield np.flatnonzero(is_in_group), local_filter
        if keeps_grid.any():
            yield np.flatnonzero(keeps_grid), self


@kernel
def _scan_panels(
    queries: QuantizedQueries, rows: QuantizedRows, scratch: _Scratch, buffer: CandidateBuffer
) -> None:
    """Scan block by block. The first block is as long as `scratch` holds."""
    query_count = len(buffer.limits)
    thresholds = scratch.score_thresholds
    for query in range(len(thresholds)):
        thresholds[query] = MIN_SCORE if query < query_count else MAX_SCORE
    panel_count = len(rows.panels)
    block_panels = min(max(1, _BLOCK_BYTES // rows.panels.strides[0]), len(scratch.stored_panels))
    first_panel = 0
    stop_panel = len(scratch.stored_panels)
    while first_panel < panel_count:
        if buffer.entry_count[0] > buffer.capacity:
            buffer.entry_count[0] = buffer.entry_count[0] * panel_count // first_panel
            return
        for first_query in range(0, query_count, TILE_QUERIES):
            stored_count = 0
            for panel in range(first_panel, stop_panel):
                tile = score_panel(
                    queries.pairs, first_query, rows.panels, rows.biases, panel, rows.is_manhattan
                )
                if has_passing_score(tile, thresholds, first_query):
                    store_tile(scratch.scores, stored_count * PANEL_ROWS, scratch.scores.shape[1], tile)
                    scratch.stored_panels[np.uint64(stored_count)] = panel
                    stored_count += 1
            if stored_count:
                for query in range(first_query, min(first_query + TILE_QUERIES, query_count)):
                    scores = scratch.scores[query - first_query]
                    _push_scores(queries, query, rows, scores, stored_count, scratch, buffer)
        first_panel = stop_panel
        stop_panel = min(stop_panel + block_panels, panel_count)


@inlined
def _push_scores(
    queries: QuantizedQueries,
    query: int,
    rows: QuantizedRows,
    scores: Array,
    stored_count: int,
    scratch: _Scratch,
    buffer: CandidateBuffer,
) -> None:
    """Push the rows of the stored panels whose `scores` reach the query's threshold.

    A query without a threshold takes its best k or so first. Their limit usually prunes all the others.
    """
    threshold = scratch.score_thresholds[query]
    min_score = threshold
    max_score = MAX_SCORE
    if threshold == MIN_SCORE:
        min_score = _estimate_kth_score(scores, stored_count, buffer.k, scratch.maxima)
    while True:
        # Listing the panels first avoids a branch that cannot be predicted.
        passing_count = 0
        for index in range(stored_count):
            scratch.passing_indices[np.uint64(passing_count)] = index
            passing_count += (load(scores, index * PANEL_ROWS, PANEL_ROWS) >= min_score) != 0
        for passing in range(passing_count):
            index = scratch.passing_indices[passing]
            panel_scores = load(scores, index * PANEL_ROWS, PANEL_ROWS)
            row_mask = (panel_scores >= max(min_score, threshold)) & (panel_scores <= max_score)
            while row_mask:
                lane = find_lowest_bit(row_mask)
                row_mask &= row_mask - 1
                position = scratch.stored_panels[np.uint64(index)] * PANEL_ROWS + lane
                if position < len(rows.row_order):
                    score = scores[np.uint64(index * PANEL_ROWS + lane)]
                    distance = compute_grid_distance(queries, query, rows, position, score)
                    push_grid_distance(buffer, queries, query, rows, position, distance)
            threshold = compute_score_threshold(buffer, queries, query, rows.is_manhattan)
        if threshold >= min_score:
            break
        max_score = min_score - 1
        min_score = threshold
    scratch.score_thresholds[query] = threshold


@inlined
def _estimate_kth_score(scores: Array, panel_count: int, k: int, maxima: Array) -> int:
    """Return a score that slightly more than `k` rows reach, by bisecting the maxima of groups of rows."""
    vector_count = min(len(maxima) // PANEL_ROWS, panel_count)
    for vector in range(vector_count):
        group_maxima = load(scores, vector * PANEL_ROWS, PANEL_ROWS)
        for panel in range(vector + vector_count, panel_count, vector_count):
            group_maxima = maximum(group_maxima, load(scores, panel * PANEL_ROWS, PANEL_ROWS))
        store(maxima, vector * PANEL_ROWS, group_maxima)
    low = high = maxima[0]
    for group in range(vector_count * PANEL_ROWS):
        low = min(low, maxima[group])
        high = max(high, maxima[group])
    while high - low > 1:
        middle = (low + high) >> 1
        group_count = 0
        for vector in range(vector_count):
            group_count += count_bits(np.uint64(load(maxima, vector * PANEL_ROWS, PANEL_ROWS) >= middle))
        high = middle if group_count <= k else high
        low = middle if group_count > k else low
        if k < group_count <= k + 2 + k // 8:
            break
    return low


@inlined
def score_panel(
    query_pairs: Array, first_query: int, panels: Array, biases: Array, panel: int, is_manhattan: bool
) -> Tile:
    """Return the scores of a panel's rows for the six queries from `first_query` on."""
    panel_biases = load(biases, panel * PANEL_ROWS, PANEL_ROWS)
    if is_manhattan:  # Two calls with constants, so that neither loop contains a branch.
        return compute_tile(query_pairs, first_query, panels, panel, panel_biases, True)
    return compute_tile(query_pairs, first_query, panels, panel, panel_biases, False)


@inlined
def compute_score_threshold(
    buffer: CandidateBuffer, queries: QuantizedQueries, query: int, is_manhattan: bool
) -> int:
    """Return the score below which a row is beyond the query's limit."""
    radius = buffer.limits[query] + queries.tile_tolerance
    score = -radius if is_manhattan else (queries.squared_norms[query] - radius * radius) / 2
    return int(max(score - 1, MIN_SCORE))


@inlined
def compute_grid_distance(
    queries: QuantizedQueries, query: int, rows: QuantizedRows, position: int, score: int
) -> float:
    """Return the distance between the quantized query and row, to within one grid step."""
    if rows.is_manhattan:
        return -float(score)
    if len(rows.full_pairs):
        product = sum_pair_products(queries.full_pairs[query], rows.full_pairs[position])
        return np.sqrt(
            float(queries.full_squared_norms[query]) + rows.full_squared_norms[position] - 2.0 * product
        )
    return np.sqrt(max(queries.squared_norms[query] - 2.0 * score, 0.0))


@inlined
def push_grid_distance(
    buffer: CandidateBuffer,
    queries: QuantizedQueries,
    query: int,
    rows: QuantizedRows,
    position: int,
    distance: float,
) -> None:
    """Push the row at `position` with the bounds that follow from its grid distance."""
    clipping_error = rows.clipping_errors[np.uint64(position)] + queries.clipping_errors[np.uint64(query)]
    upper = distance + queries.tolerance + clipping_error
    push_candidate(buffer, query, rows.row_order[np.uint64(position)], distance - queries.tolerance, upper)
