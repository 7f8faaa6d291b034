"""The int16 tile: it scores six queries against a panel of rows, with every sum in a register."""

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.simd import (
    LANES,
    Vector,
    add_pair_products,
    extract_lane,
    load,
    make_aligned_zeros,
    maximum,
    store,
    subtract_from_folded_max,
    subtract_pairs_abs,
    zeros_like,
)
from knnkit.utils.arrays import Array

TILE_QUERIES = 6  # With two registers per query, AVX2 has the four left that the operands need.
PANEL_ROWS = 2 * LANES

type Tile = tuple[Vector, Vector, Vector, Vector, Vector, Vector]


def make_panels(row_count: int, column_count: int) -> Array:
    """Return zeros for int16 rows of even `column_count`, as int32 of shape (panel, column pair, lane)."""
    return make_aligned_zeros((-(-row_count // PANEL_ROWS), column_count // 2, PANEL_ROWS), np.int32)


@kernel
def fill_panels(pairs: Array, start: int, out_panels: Array) -> None:
    """Transpose int16 rows, viewed as int32 `pairs`, into the panels from position `start` on."""
    for row in range(len(pairs)):
        panel = np.uint64((start + row) // PANEL_ROWS)
        lane = np.uint64((start + row) % PANEL_ROWS)
        for pair in range(pairs.shape[1]):
            out_panels[panel, pair, lane] = pairs[row, pair]


@inlined
def _add_pair(
    scores: Vector, row_pairs: Vector, query_pair: int, is_manhattan: bool, minus_ones: int
) -> Vector:
    if is_manhattan:
        return add_pair_products(scores, subtract_pairs_abs(row_pairs, query_pair), minus_ones)
    return add_pair_products(scores, row_pairs, query_pair)


@inlined
def compute_tile(
    queries: Array, first_query: int, panels: Array, panel: int, biases: Vector, is_manhattan: bool
) -> Tile:
    """Return `biases` plus the dot products, or minus the Manhattan distances, for six queries.

    `queries` holds int16 rows viewed as int32, and the six are those from `first_query` on.
    """
    scores0 = scores1 = scores2 = scores3 = scores4 = scores5 = biases
    pair_count = panels.shape[1]
    query = np.uint64(first_query)
    # The int32 -1 is two int16 of -1. If it is a constant, LLVM replaces the multiply with slower shuffles.
    minus_ones = 3 - panels.itemsize
    for pair in range(pair_count):
        row_pairs = load(panels, (panel * pair_count + pair) * PANEL_ROWS, PANEL_ROWS)
        scores0 = _add_pair(scores0, row_pairs, queries[query, pair], is_manhattan, minus_ones)
        scores1 = _add_pair(scores1, row_pairs, queries[query + np.uint64(1), pair], is_manhattan, minus_ones)
        scores2 = _add_pair(scores2, row_pairs, queries[query + np.uint64(2), pair], is_manhattan, minus_ones)
        scores3 = _add_pair(scores3, row_pairs, queries[query + np.uint64(3), pair], is_manhattan, minus_ones)
        scores4 = _add_pair(scores4, row_pairs, queries[query + np.uint64(4), pair], is_manhattan, minus_ones)
        scores5 = _add_pair(scores5, row_pairs, queries[query + np.uint64(5), pair], is_manhattan, minus_ones)
    return scores0, scores1, scores2, scores3, scores4, scores5


@inlined
def store_tile(out_scores: Array, offset: int, stride: int, tile: Tile) -> None:
    """Write the six vectors from a flat `offset` on, `stride` values apart."""
    store(out_scores, offset, tile[0])
    store(out_scores, offset + stride, tile[1])
    store(out_scores, offset + 2 * stride, tile[2])
    store(out_scores, offset + 3 * stride, tile[3])
    store(out_scores, offset + 4 * stride, tile[4])
    store(out_scores, offset + 5 * stride, tile[5])


@inlined
def has_passing_score(tile: Tile, score_thresholds: Array, first_query: int) -> bool:
    """Return whether any of the six queries has a score at or above its threshold.

    Each score minus its threshold must fit in int32. One comparison of the maximum is faster than six.
    """
    query = np.uint64(first_query)
    excess = subtract_from_folded_max(tile[0], score_thresholds[query])
    excess = maximum(excess, subtract_from_folded_max(tile[1], score_thresholds[query + np.uint64(1)]))
    excess = maximum(excess, subtract_from_folded_max(tile[2], score_thresholds[query + np.uint64(2)]))
    excess = maximum(excess, subtract_from_folded_max(tile[3], score_thresholds[query + np.uint64(3)]))
    excess = maximum(excess, subtract_from_folded_max(tile[4], score_thresholds[query + np.uint64(4)]))
    excess = maximum(excess, subtract_from_folded_max(tile[5], score_thresholds[query + np.uint64(5)]))
    return (excess >= 0) != 0


@inlined
def sum_pair_products(a_pairs: Array, b_pairs: Array) -> int:
    """Return the dot product of two int16 rows viewed as int32, which must fit in int32."""
    vector_stop = len(a_pairs) // LANES * LANES
    total = 0
    if vector_stop:
        sums = zeros_like(load(a_pairs, 0, LANES))
        for pair in range(0, vector_stop, LANES):
            sums = add_pair_products(sums, load(a_pairs, pair, LANES), load(b_pairs, pair, LANES))
        for lane in range(LANES):
            total += extract_lane(sums, lane)
    for pair in range(np.uint64(vector_stop), np.uint64(len(a_pairs))):
        a = a_pairs[pair]
        b = b_pairs[pair]
        total += np.int16(a) * np.int16(b) + (a >> 16) * (b >> 16)
    return total
