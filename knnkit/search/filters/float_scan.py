"""The filter for a few queries on dense rows. It reads the stored rows, so it costs nothing to build.

Squared Euclidean distances are summed in float32, or in float64 if the rows need it. No term is negative, so
the rounding error is relative in any order of summation. With `distance` as the square root of a sum,

    distance / error_factor - margin  <=  true distance  <=  distance * error_factor + margin.

`margin` covers underflow and the rounding of the query. Cosine distance is searched on normalized rows.
"""

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.simd import (
    CACHE_LINE_BYTES,
    Vector,
    add_adjacent_lanes,
    add_product,
    extract_lane,
    find_lowest_bit,
    load,
    make_aligned_zeros,
    prefetch,
    zeros_like,
)
from knnkit.kernels.top_k import CandidateBuffer, collect_candidates, make_candidate_buffer, push_candidate
from knnkit.search.dense_rows import DenseRows, fill_points
from knnkit.search.filters.base import Filter, get_euclidean_margin
from knnkit.search.filters.brute_force import push_distance_lists
from knnkit.utils.arrays import Array, Floats, Ints
from knnkit.utils.parallel import map_chunks

_PANEL_ROWS = 8  # Also the lanes of a vector, so that the sums of a panel reduce to one vector.
_CHUNK_VALUES = 1 << 21
_MAX_CHUNK_PAIRS = 1 << 20  # A chunk's buffer can log every pair of a query and a row, so it never overflows.
_MIN_OVERFLOWED_DISTANCE = 1e19  # A lower bound on a distance whose square is infinite in float32.


class FloatScanFilter(Filter[DenseRows]):
    """Finds the candidates of each chunk of rows in a thread, and pushes them at their exact distances."""

    max_batch_size = 64

    def estimate_query_seconds(self) -> float:
        return 0.0  # Threads divide the rows. Dividing the queries too would read the rows repeatedly.

    def push_candidates(self, queries: DenseRows, buffer: CandidateBuffer) -> None:
        matrix = self.rows.matrix
        column_count = self.rows.column_count
        padded_count = column_count + -column_count % _PANEL_ROWS
        normalize = self.metric.geometry == "sphere"
        precision = np.finfo(np.promote_types(matrix.dtype, np.float32))
        exact_points = queries.gather_points(np.arange(queries.row_count), normalize)
        points = make_aligned_zeros((queries.row_count, padded_count), precision.dtype)
        with np.errstate(over="ignore"):  # A query that overflows gets an infinite margin.
            points[:, :column_count] = exact_points
        error_factor = (1 + float(precision.eps)) ** (column_count + 4)
        margins = np.linalg.norm(exact_points - points[:, :column_count], axis=1) * error_factor
        margins += get_euclidean_margin(self.metric) + (column_count * float(precision.tiny)) ** 0.5

        def scan_chunk(start: int, stop: int) -> tuple[Ints, Ints, Floats]:
            chunk_buffer = make_candidate_buffer(len(points), buffer.k, len(points) * (stop - start))
            panel = make_aligned_zeros((_PANEL_ROWS, padded_count), points.dtype)
            chunk = self.row_order[start:stop]
            _scan_rows(points, margins, error_factor, matrix, chunk, normalize, panel, chunk_buffer)
            offsets, rows = collect_candidates(chunk_buffer)
            return offsets, rows, self.rows.compute_distances(self.metric, queries, offsets, rows)

        step = min(_CHUNK_VALUES // column_count, _MAX_CHUNK_PAIRS // len(points))
        for distance_lists in map_chunks(scan_chunk, len(self.row_order), step, self.n_jobs, "Searching"):
            push_distance_lists(buffer, *distance_lists, self.metric.absolute_tolerance)


@kernel
def _scan_rows(
    queries: Array,
    margins: Floats,
    error_factor: float,
    matrix: Array,
    rows: Ints,
    normalize: bool,
    panel: Array,
    buffer: CandidateBuffer,
) -> None:
    """Copy a few `rows` at a time to `panel`, and compare every query with them."""
    line_values = CACHE_LINE_BYTES // matrix.itemsize
    prefetch_step = 1 + panel.size // len(queries)
    for start in range(0, len(rows), _PANEL_ROWS):
        panel_rows = rows[start : start + _PANEL_ROWS]
        fill_points(matrix, panel_rows, normalize, panel)
        next_offset = prefetch_stop = (panel_rows[-1] + 1) * matrix.shape[1]
        for query in range(len(queries)):
            # Each query prefetches a part of the next panel, so that memory reads overlap the arithmetic.
            prefetch_stop += prefetch_step
            while next_offset < prefetch_stop:
                prefetch(matrix, next_offset)
                next_offset += line_values
            sums = _compute_squared_distances(queries[query], panel)
            threshold = ((buffer.limits[query] + margins[query]) * error_factor) ** 2
            row_mask = (sums <= threshold) & (1 << len(panel_rows)) - 1
            while row_mask:
                lane = find_lowest_bit(row_mask)
                row_mask &= row_mask - 1
                distance = np.sqrt(np.float64(extract_lane(sums, lane)))
                lower = (distance if distance < np.inf else _MIN_OVERFLOWED_DISTANCE) / error_factor
                upper = distance * error_factor + margins[query]
                push_candidate(buffer, query, panel_rows[lane], lower - margins[query], upper)


@inlined
def _compute_squared_distances(query: Array, panel: Array) -> Vector:
    """Return a lane for each row of `panel`. The rows share each load of `query`."""
    sums0 = sums1 = sums2 = sums3 = sums4 = sums5 = sums6 = sums7 = zeros_like(load(query, 0, _PANEL_ROWS))
    stride = len(query)
    for column in range(0, stride, _PANEL_ROWS):
        values = load(query, column, _PANEL_ROWS)
        sums0 = _add_squares(sums0, values, panel, column)
        sums1 = _add_squares(sums1, values, panel, column + stride)
        sums2 = _add_squares(sums2, values, panel, column + 2 * stride)
        sums3 = _add_squares(sums3, values, panel, column + 3 * stride)
        sums4 = _add_squares(sums4, values, panel, column + 4 * stride)
        sums5 = _add_squares(sums5, values, panel, column + 5 * stride)
        sums6 = _add_squares(sums6, values, panel, column + 6 * stride)
        sums7 = _add_squares(sums7, values, panel, column + 7 * stride)
    first_half = add_adjacent_lanes(add_adjacent_lanes(sums0, sums1), add_adjacent_lanes(sums2, sums3))
    second_half = add_adjacent_lanes(add_adjacent_lanes(sums4, sums5), add_adjacent_lanes(sums6, sums7))
    return add_adjacent_lanes(first_half, second_half)


@inlined
def _add_squares(sums: Vector, query_values: Vector, panel: Array, offset: int) -> Vector:
    differences = query_values - load(panel, offset, _PANEL_ROWS)
    return add_product(sums, differences, differences)
