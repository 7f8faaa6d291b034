"""Learns one weight per column."""

import numpy as np
from scipy import sparse

from knnkit.kernels.jit import kernel
from knnkit.metric_learning.adam import apply_gradient, make_adam_state
from knnkit.metric_learning.loss import (
    BLOCK_ANCHORS,
    Floats32,
    NCABatch,
    allocate_batch,
    compute_loss_gradient,
    compute_pair_weights,
)
from knnkit.metric_learning.training_sample import TrainingSample, choose_batch_rows, draw_batches
from knnkit.utils.arrays import Csr, Floats, Ints, make_read_only
from knnkit.utils.parallel import map_chunks

RUN_COUNT = 4  # Independent runs, one per thread, whose log weights are averaged.
STEP_COUNT = 40
LEARNING_RATE = 0.15
MAX_BATCH_ROWS = 768
MIN_ANCHORS = 64
ROWS_PER_ANCHOR = 6
# The prior of each log weight is heavy-tailed: it holds noise columns together, and lets a few stand out.
PENALTY = 32.0  # The curvature at 0, divided by the row count.
PENALTY_WIDTH = 0.5
_MAX_INITIAL_DEVIATION = 6.0  # Of a point, over all columns.
_INITIAL_SCALES = (1.0, 3.0)
_MIN_DEVIATION = 0.1  # Of a column's range. Standardizing would let a rare indicator dominate the distance.
# A sample that is at least this wide and this sparse is never made dense.
_MIN_SPARSE_COLUMNS = 200
_MAX_SPARSE_DENSITY = 0.15


class DiagonalObjective:
    """The loss of a sample as a function of its column weights.

    `rows`, `deviations` and all weights here are for columns that are divided by their ranges.
    """

    def __init__(self, sample: TrainingSample) -> None:
        self.sample = sample
        rows = sample.rows.copy()
        rows.data /= sample.ranges[rows.indices]
        row_count, column_count = rows.shape
        means = rows.sum(axis=0) / row_count
        zero_counts = row_count - np.bincount(rows.indices, minlength=column_count)
        squares = np.bincount(rows.indices, (rows.data - means[rows.indices]) ** 2, column_count)
        self.deviations = np.sqrt((squares + zero_counts * means**2) / row_count)
        density = rows.nnz / (row_count * column_count)
        self.is_sparse = column_count >= _MIN_SPARSE_COLUMNS and density < _MAX_SPARSE_DENSITY
        self.rows = rows if self.is_sparse else (rows.toarray() - means).astype(np.float32)
        self.initial_weights = self._choose_initial_weights()

    def allocate_batch(self, row_count: int) -> NCABatch:
        """Return the buffers for `compute_gradient`. Each thread needs its own."""
        return allocate_batch(row_count, 0 if self.is_sparse else self.rows.shape[1])

    def compute_gradient(
        self, weights: Floats, row_indices: Ints, batch: NCABatch
    ) -> tuple[float, Floats | Floats32]:
        """Return the loss on the rows at `row_indices`, and its gradient for the logs of `weights`."""
        self.sample.load_labels(row_indices, batch)
        anchor_count = min(max(len(row_indices) // ROWS_PER_ANCHOR, MIN_ANCHORS), len(row_indices))
        if self.is_sparse:
            rows = self.rows[row_indices]
            rows.data *= weights[rows.indices]
            gradient = np.zeros(len(weights))
            postings = _convert_to_csr(rows.tocsc())
            loss = _compute_sparse_gradient(_convert_to_csr(rows), postings, batch, anchor_count, gradient)
            return loss, gradient
        dense_gradient = np.zeros(len(weights), np.float32)
        loss = _compute_dense_gradient(
            self.rows, weights.astype(np.float32), row_indices, batch, anchor_count, dense_gradient
        )
        return loss, dense_gradient

    def _choose_initial_weights(self) -> Floats:
        """Keep the caller's relative scales or standardize, whichever has the lower loss."""
        input_weights = self.sample.ranges / self.sample.ranges.max()
        standardized_weights = 1 / np.maximum(self.deviations, _MIN_DEVIATION)
        deviation = min(self._compute_point_deviation(standardized_weights), _MAX_INITIAL_DEVIATION)
        candidates = [
            weights * (scale * deviation / self._compute_point_deviation(weights))
            for weights in (input_weights, standardized_weights)
            for scale in _INITIAL_SCALES
        ]
        row_indices = np.arange(min(MAX_BATCH_ROWS, self.rows.shape[0]))
        batch = self.allocate_batch(len(row_indices))
        return min(candidates, key=lambda weights: self.compute_gradient(weights, row_indices, batch)[0])

    def _compute_point_deviation(self, weights: Floats) -> float:
        return float(np.sqrt(np.sum((weights * self.deviations) ** 2)))


def learn_weights(
    sample: TrainingSample, random: np.random.Generator, n_jobs: int | None
) -> tuple[Floats, Floats, Floats]:
    """Return each column's weight, each weighted column's variance, and the loss at each step."""
    if not len(sample.columns):
        return np.zeros(0), np.zeros(0), np.zeros(0)
    objective = DiagonalObjective(sample)
    all_rows = np.arange(len(sample.labels))
    randoms = random.spawn(RUN_COUNT)
    runs = map_chunks(
        lambda run, _: optimize_weights(objective, all_rows, STEP_COUNT, randoms[run]),
        RUN_COUNT,
        1,
        n_jobs,
        "Learning a metric",
    )
    run_weights, losses = zip(*runs, strict=True)
    weights = np.prod(np.power(run_weights, 1 / RUN_COUNT), axis=0)
    return weights, (weights * sample.ranges * objective.deviations) ** 2, np.mean(losses, axis=0)


def optimize_weights(
    objective: DiagonalObjective, training_rows: Ints, step_count: int, random: np.random.Generator
) -> tuple[Floats, list[float]]:
    """Return the weights for the sample's own units after one run, and the loss at each step."""
    initial_weights = objective.initial_weights
    state = make_adam_state(np.zeros((1, len(initial_weights) + 1)))
    log_factors = state.params[0, :-1]
    log_scale = state.params[0, -1:]  # Common to all columns, and not penalized.
    penalty = PENALTY / len(training_rows)
    batch_rows = choose_batch_rows(len(training_rows), MAX_BATCH_ROWS)
    batch = objective.allocate_batch(batch_rows)
    weights = initial_weights
    losses = []
    for step, row_indices in enumerate(draw_batches(training_rows, batch_rows, step_count, random)):
        loss, gradient = objective.compute_gradient(weights, row_indices, batch)
        state.gradient[0, :-1] = gradient + penalty * log_factors / (1 + (log_factors / PENALTY_WIDTH) ** 2)
        state.gradient[0, -1] = gradient.sum()
        apply_gradient(state, step, LEARNING_RATE * min(1, 2 * (1 - step / step_count)), 0.0)
        weights = initial_weights * np.exp(log_factors + log_scale)
        losses.append(loss)
    return weights / objective.sample.ranges, losses


def _convert_to_csr(matrix: sparse.csr_array | sparse.csc_array) -> Csr:
    return Csr(
        make_read_only(matrix.indptr, np.int64),
        make_read_only(matrix.indices, np.uint32),
        make_read_only(matrix.data),
    )


@kernel
def _compute_dense_gradient(
    rows: Floats32,
    weights: Floats32,
    row_indices: Ints,
    batch: NCABatch,
    anchor_count: int,
    out_gradient: Floats32,
) -> float:
    """Return the mean loss of `rows[row_indices]`, and add its log-weight gradient to `out_gradient`."""
    points = batch.points
    point_gradient = batch.gradient
    for position in range(len(row_indices)):
        row = rows[row_indices[position]]
        for column in range(len(weights)):
            points[position, column] = row[column] * weights[column]
    loss = compute_loss_gradient(batch, anchor_count, len(weights), np.bool_(True))
    for position in range(len(row_indices)):
        for column in range(len(weights)):
            out_gradient[column] += points[position, column] * point_gradient[position, column]
    return loss


@kernel
def _compute_sparse_gradient(
    rows: Csr, postings: Csr, batch: NCABatch, anchor_count: int, out_gradient: Floats
) -> float:
    """Return the mean loss of sparse `rows`, and add its gradient for the log weights to `out_gradient`.

    `postings` is the transpose of `rows`. A pair adds `pair_weight * (x - y)**2` to a column's gradient.
    """
    row_count = len(rows.indptr) - 1
    needs_gradient = np.bool_(True)  # A literal would compile a second specialization of the callee.
    for row in range(row_count):
        squared_norm = 0.0
        for entry in range(rows.indptr[row], rows.indptr[row + 1]):
            squared_norm += rows.data[entry] * rows.data[entry]
        batch.squared_norms[row] = squared_norm
        batch.weight_sums[row] = 0
    loss = 0.0
    for start in range(0, anchor_count, BLOCK_ANCHORS):
        block_rows = min(BLOCK_ANCHORS, anchor_count - start)
        for block_row in range(block_rows):
            pairs = batch.pairs[block_row]
            for row in range(len(pairs)):
                pairs[row] = 0
            for entry in range(rows.indptr[start + block_row], rows.indptr[start + block_row + 1]):
                column = rows.indices[entry]
                for posting in range(postings.indptr[column], postings.indptr[column + 1]):
                    pairs[postings.indices[posting]] += rows.data[entry] * postings.data[posting]
        loss += compute_pair_weights(batch, start, block_rows, needs_gradient)
        for block_row in range(block_rows):
            pairs = batch.pairs[block_row]
            for entry in range(rows.indptr[start + block_row], rows.indptr[start + block_row + 1]):
                column = rows.indices[entry]
                cross_term = 0.0
                for posting in range(postings.indptr[column], postings.indptr[column + 1]):
                    cross_term += pairs[postings.indices[posting]] * postings.data[posting]
                out_gradient[column] -= 2 * rows.data[entry] * cross_term / anchor_count
    for row in range(row_count):
        weight_sum = batch.weight_sums[row] / anchor_count
        for entry in range(rows.indptr[row], rows.indptr[row + 1]):
            out_gradient[rows.indices[entry]] += weight_sum * rows.data[entry] * rows.data[entry]
    return loss / anchor_count
