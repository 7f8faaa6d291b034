"""The loss of neighborhood components analysis on one batch, and its gradient.

The first rows of a batch are its anchors, and every row is a candidate neighbor. An anchor gives each
candidate a vote proportional to exp(-distance), and its loss is -log of the vote for its own class.
Duplicates of an anchor do not vote. Anchors are processed in blocks that stay in the cache, so no matrix
of all pairs is stored.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.simd import add_product, load, minimum, reduce_min, store, zeros_like

type Floats32 = NDArray[np.float32]
type Ints32 = NDArray[np.int32]

VECTOR_LANES = 16  # Widths of points and lengths of batches are padded to a multiple of this.
BLOCK_ANCHORS = 64
_TILE_ROWS = 4
# Added to each squared distance. It bounds the gradient at distance 0, and exceeds float32 cancellation.
SQUARED_DISTANCE_OFFSET = np.float32(1e-2)
VOTE_OFFSET = np.float32(1e-4)  # Bounds the loss of an anchor whose class has no candidate.
_MAX_EXPONENT = np.float32(24)  # Smaller votes than exp(-24) are 0, which avoids subnormal products.
_EXCLUDED = np.float32(1e15)  # The distance of a duplicate or of padding.
_ZERO = np.float32(0)
_ONE = np.float32(1)


class NCABatch(NamedTuple):
    """The buffers of one batch. `capacity` is its row count, padded to a multiple of `VECTOR_LANES`."""

    points: Floats32  # (capacity, column_count). Padding rows are 0.
    gradient: Floats32  # (capacity, column_count)
    labels: Ints32  # (capacity,)
    duplicate_groups: Ints32  # (capacity,). It is -1 for padding.
    squared_norms: Floats32  # (capacity,)
    weight_sums: Floats32  # (capacity,)
    votes: Floats32  # (capacity,)
    transposed_points: Floats32  # (column_count, stride)
    pairs: Floats32  # (BLOCK_ANCHORS, stride)


def pad_to_vector(length: int) -> int:
    """Round `length` up to a multiple of `VECTOR_LANES`."""
    return math.ceil(length / VECTOR_LANES) * VECTOR_LANES


def pad_columns(matrix: np.ndarray) -> Floats32:
    """Return a float32 copy of `matrix`, with zero columns up to a multiple of `VECTOR_LANES`."""
    padded = np.zeros((len(matrix), pad_to_vector(matrix.shape[1])), np.float32)
    padded[:, : matrix.shape[1]] = matrix
    return padded


def allocate_batch(row_count: int, column_count: int) -> NCABatch:
    """Return zeroed buffers for `row_count` points of `column_count` columns."""
    capacity = pad_to_vector(row_count)
    column_count = pad_to_vector(column_count)
    # An odd number of cache lines, so that consecutive rows map to different cache sets.
    stride = capacity | VECTOR_LANES
    return NCABatch(
        points=np.zeros((capacity, column_count), np.float32),
        gradient=np.zeros((capacity, column_count), np.float32),
        labels=np.full(capacity, -1, np.int32),
        duplicate_groups=np.full(capacity, -1, np.int32),
        squared_norms=np.zeros(capacity, np.float32),
        weight_sums=np.zeros(capacity, np.float32),
        votes=np.zeros(capacity, np.float32),
        transposed_points=np.zeros((column_count, stride), np.float32),
        pairs=np.zeros((BLOCK_ANCHORS, stride), np.float32),
    )


@kernel
def _add_matrix_product(
    left: Floats32,
    row_stride: int,
    inner_stride: int,
    right: Floats32,
    out: Floats32,
    row_count: int,
    inner_count: int,
    column_count: int,
) -> None:
    """Add `left @ right` to `out`. Element (i, j) of `left` is at `i * row_stride + j * inner_stride`."""
    out_stride = out.shape[1]
    for row in range(0, row_count, _TILE_ROWS):
        for column in range(0, column_count, VECTOR_LANES):
            target = row * out_stride + column
            sum0 = load(out, target, VECTOR_LANES)
            sum1 = load(out, target + out_stride, VECTOR_LANES)
            sum2 = load(out, target + 2 * out_stride, VECTOR_LANES)
            sum3 = load(out, target + 3 * out_stride, VECTOR_LANES)
            for inner in range(inner_count):
                vector = load(right, inner * right.shape[1] + column, VECTOR_LANES)
                source = row * row_stride + inner * inner_stride
                sum0 = add_product(sum0, vector, left.flat[np.uint64(source)])
                sum1 = add_product(sum1, vector, left.flat[np.uint64(source + row_stride)])
                sum2 = add_product(sum2, vector, left.flat[np.uint64(source + 2 * row_stride)])
                sum3 = add_product(sum3, vector, left.flat[np.uint64(source + 3 * row_stride)])
            store(out, target, sum0)
            store(out, target + out_stride, sum1)
            store(out, target + 2 * out_stride, sum2)
            store(out, target + 3 * out_stride, sum3)


@inlined
def _compute_vote(excess: np.float32) -> np.float32:
    """Return exp(-excess), as a Taylor polynomial of -excess / 32 squared 5 times, which vectorizes."""
    x = min(excess, _MAX_EXPONENT) * np.float32(-1 / 32)
    vote = _ONE + x * (_ONE + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * np.float32(1 / 24))))
    for _ in range(5):
        vote *= vote
    return vote if excess < _MAX_EXPONENT else _ZERO


@kernel(reorder_sums=True)
def compute_pair_weights(
    batch: NCABatch, first_anchor: int, anchor_count: int, needs_gradient: bool
) -> float:
    """Return the anchors' total loss. If `needs_gradient`, turn the dot products `batch.pairs` into weights.

    A pair's weight is the derivative of the loss with respect to half of its squared distance. It is also
    added to `batch.weight_sums` for both rows.
    """
    labels = batch.labels
    groups = batch.duplicate_groups
    norms = batch.squared_norms
    votes = batch.votes
    weight_sums = batch.weight_sums
    capacity = len(labels)
    loss = 0.0
    for block_row in range(anchor_count):
        anchor = first_anchor + block_row
        pairs = batch.pairs[block_row]
        label = labels[anchor]
        group = groups[anchor]
        norm = norms[anchor]
        for row in range(capacity):
            squared_distance = max(norm + norms[row] - (pairs[row] + pairs[row]), _ZERO)
            distance = np.sqrt(squared_distance + SQUARED_DISTANCE_OFFSET)
            pairs[row] = _EXCLUDED if (groups[row] == group) | (groups[row] < 0) else distance
        lane_minima = load(pairs, 0, VECTOR_LANES)
        for row in range(0, capacity, VECTOR_LANES):
            lane_minima = minimum(lane_minima, load(pairs, row, VECTOR_LANES))
        nearest = reduce_min(lane_minima)
        total = _ZERO
        correct = _ZERO
        for row in range(capacity):
            vote = _compute_vote(pairs[row] - nearest)
            votes[row] = vote
            total += vote
            correct += vote if labels[row] == label else _ZERO
        probability = correct / total
        loss -= math.log(probability + VOTE_OFFSET)
        if not needs_gradient:
            continue
        scale = _ONE / (total * (probability + VOTE_OFFSET))
        hit_scale = (_ONE - probability) * scale
        miss_scale = -probability * scale
        anchor_sum = _ZERO
        for row in range(capacity):
            weight = votes[row] * (hit_scale if labels[row] == label else miss_scale) / pairs[row]
            pairs[row] = weight
            weight_sums[row] += weight
            anchor_sum += weight
        weight_sums[anchor] += anchor_sum
    return loss


@kernel(reorder_sums=True)
def compute_loss_gradient(
    batch: NCABatch, anchor_count: int, column_count: int, needs_gradient: bool
) -> float:
    """Return the mean loss of the first `anchor_count` points, and write its gradient to `batch.gradient`.

    Columns of `batch.points` from `column_count` on must be 0.
    """
    points = batch.points
    gradient = batch.gradient
    pairs = batch.pairs
    transposed = batch.transposed_points
    capacity, padded_column_count = points.shape
    stride = pairs.shape[1]
    one = np.int64(1)  # A literal would compile a second specialization of the callee.
    for row in range(capacity):
        norm = _ZERO
        for column in range(padded_column_count):
            norm += points[row, column] * points[row, column]
            gradient[row, column] = 0
        for column in range(column_count):
            transposed[column, row] = points[row, column]
        batch.squared_norms[row] = norm
        batch.weight_sums[row] = 0
    loss = 0.0
    for start in range(0, anchor_count, BLOCK_ANCHORS):
        block_rows = min(BLOCK_ANCHORS, anchor_count - start)
        anchors = points[start:]
        fill_zeros(pairs, 0)
        _add_matrix_product(
            anchors, padded_column_count, one, transposed, pairs, block_rows, column_count, capacity
        )
        loss += compute_pair_weights(batch, start, block_rows, needs_gradient)
        if needs_gradient:
            fill_zeros(pairs, block_rows * stride)  # The last tile can extend past the anchors.
            _add_matrix_product(
                pairs, stride, one, points, gradient[start:], block_rows, capacity, padded_column_count
            )
            _add_matrix_product(
                pairs, one, stride, anchors, gradient, capacity, block_rows, padded_column_count
            )
    if needs_gradient:
        scale = np.float32(1 / anchor_count)
        for row in range(capacity):
            weight_sum = batch.weight_sums[row]
            for column in range(padded_column_count):
                gradient[row, column] = scale * (weight_sum * points[row, column] - gradient[row, column])
    return loss / anchor_count


@inlined
def fill_zeros(array: Floats32, start: int) -> None:
    """Set a padded array, taken as flat, to 0 from `start` on."""
    for offset in range(start, array.size, VECTOR_LANES):
        store(array, offset, zeros_like(load(array, offset, VECTOR_LANES)))
