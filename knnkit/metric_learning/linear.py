"""Learns a linear map of the binned columns.

The map is an ensemble. Each member holds out its own validation rows, learns column weights on the others,
and starts from the map that reproduces those weights. All members stop at the step, and take the scale, with
the lowest mean validation loss. Their outputs are concatenated, and projected on their principal axes.
"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from knnkit.kernels.jit import kernel
from knnkit.kernels.simd import load, store
from knnkit.metric_learning.adam import AdamState, apply_gradient, make_adam_state
from knnkit.metric_learning.binning import BinnedSample
from knnkit.metric_learning.diagonal import DiagonalObjective, optimize_weights
from knnkit.metric_learning.loss import (
    VECTOR_LANES,
    Floats32,
    Ints32,
    NCABatch,
    allocate_batch,
    compute_loss_gradient,
    pad_columns,
    pad_to_vector,
)
from knnkit.metric_learning.products import (
    Csr32,
    convert_to_csr32,
    find_principal_axes,
    multiply_matrices,
    multiply_rows,
    multiply_transposed_rows,
)
from knnkit.metric_learning.training_sample import choose_batch_rows, draw_batches
from knnkit.utils.arrays import Floats, Ints
from knnkit.utils.parallel import map_chunks
from knnkit.utils.progress import track_progress

MEMBER_COUNT = 4
DEFAULT_COMPONENTS = 64
MAX_MEMBER_COMPONENTS = 32
DIAGONAL_STEPS = 30
LEARNING_RATE = 0.03
WEIGHT_DECAY = 6.0  # Per step, divided by the row count.
MAX_WEIGHT_DECAY = 0.04
NOISE_NORM = 1.5  # Of the Gaussian noise that is added to each point of a training batch.
MAX_BATCH_ROWS = 512
BATCH_ANCHORS = 128
# The steps after which the validation loss is computed. More rows allow more of them.
CHECKPOINTS = (10, 20, 35, 55, 80, 110, 150, 200, 260, 330, 420, 540, 700, 900)
MIN_STEP_LIMIT = 200
ROWS_PER_STEP = 15
MAX_CHECKPOINTS_WITHOUT_GAIN = 2
MIN_LOSS_GAIN = 0.002
VALIDATION_FRACTION = 0.2
MAX_VALIDATION_ROWS = 256
MAX_REFERENCE_ROWS = 768
SCALES = (1.0, 0.7, 0.5)  # An overfitted map is overconfident, which a smaller scale corrects.
_PRINCIPAL_AXES_ROWS = 1000


class _Problem(NamedTuple):
    """What a training step reads: `encoded @ basis @ params` are the points."""

    encoded: Csr32
    basis: Csr32
    labels: Ints32
    duplicate_groups: Ints32
    knot_indices: Ints
    noise: Floats32  # (2 * batch_rows, padded_component_count). Each step adds a window of it.
    member_components: int
    anchor_count: int
    learning_rate: float
    weight_decay: float


class _Member:
    """One map of the ensemble, with its own validation rows."""

    def __init__(
        self,
        binned: BinnedSample,
        objective: DiagonalObjective,
        member_index: int,
        member_components: int,
        random: np.random.Generator,
    ) -> None:
        sample = objective.sample
        row_count = len(sample.labels)
        part_count = max(round(1 / VALIDATION_FRACTION), row_count // MAX_VALIDATION_ROWS)
        is_held_out = sample.duplicate_groups % part_count == member_index
        self.training_rows = np.flatnonzero(~is_held_out)
        self.random = random
        self.step = 0
        weights, _ = optimize_weights(objective, self.training_rows, DIAGONAL_STEPS, random)
        if len(weights) > member_components:
            weighted_rows = sample.rows[:_PRINCIPAL_AXES_ROWS].copy()
            weighted_rows.data *= weights[weighted_rows.indices]
            axes = find_principal_axes(weighted_rows, member_components, random)
        else:
            axes = np.eye(len(weights), member_components)
        self.state = make_adam_state(pad_columns(binned.make_params(weights[:, None] * axes)))

        self.batch_rows = choose_batch_rows(len(self.training_rows), MAX_BATCH_ROWS)
        self.batch = allocate_batch(self.batch_rows, member_components)
        noise = random.standard_normal((2 * self.batch_rows, member_components), np.float32)
        self.problem = _Problem(
            encoded=binned.encoded,
            basis=binned.basis,
            labels=sample.labels,
            duplicate_groups=sample.duplicate_groups,
            knot_indices=np.arange(len(binned.knots.values)),
            noise=pad_columns(noise * (NOISE_NORM / math.sqrt(member_components))),
            member_components=member_components,
            anchor_count=min(BATCH_ANCHORS, self.batch_rows),
            learning_rate=LEARNING_RATE,
            weight_decay=min(WEIGHT_DECAY / row_count, MAX_WEIGHT_DECAY),
        )

        validation_rows = np.flatnonzero(is_held_out)[:MAX_VALIDATION_ROWS]
        self.validation_count = len(validation_rows)
        self.scored_rows = np.append(validation_rows, self.training_rows[:MAX_REFERENCE_ROWS])
        self.scored_batch = allocate_batch(len(self.scored_rows), member_components)
        sample.load_labels(self.scored_rows, self.scored_batch)
        self.scored_batch.duplicate_groups[: self.validation_count] = -1  # Only training rows vote.

    def train_until(self, step: int) -> tuple[Floats32, float, Floats]:
        """Return the knot vectors, the training loss, and the validation loss at each of `SCALES`."""
        batches = draw_batches(self.training_rows, self.batch_rows, step - self.step, self.random)
        vectors = np.empty((len(self.problem.knot_indices), self.state.params.shape[1]), np.float32)
        loss = _run_steps(self.problem, batches, self.step, self.state, self.batch, vectors)
        self.step = step
        multiply_rows(self.problem.basis, self.problem.knot_indices, self.state.averages, vectors)
        return vectors[:, : self.problem.member_components], loss, self._compute_validation_losses(vectors)

    def _compute_validation_losses(self, vectors: Floats32) -> Floats:
        losses = np.zeros(len(SCALES))
        if self.validation_count:
            batch = self.scored_batch
            multiply_rows(self.problem.encoded, self.scored_rows, vectors, batch.points)
            points = batch.points.copy()
            for index, scale in enumerate(SCALES):
                np.multiply(points, scale, out=batch.points)
                losses[index] = compute_loss_gradient(
                    batch, self.validation_count, self.problem.member_components, False
                )
        return losses


def learn_map(
    binned: BinnedSample, component_count: int, random: np.random.Generator, n_jobs: int | None
) -> tuple[Floats32, pd.DataFrame]:
    """Return the knots' vectors, of shape (knot_count, component_count), and the history of the losses."""
    row_count, column_count = binned.warped_sample.rows.shape
    member_components = min(pad_to_vector(column_count), MAX_MEMBER_COMPONENTS, component_count)
    member_components = max(member_components, math.ceil(component_count / MEMBER_COUNT))
    objective = DiagonalObjective(binned.warped_sample)
    randoms = random.spawn(MEMBER_COUNT)
    step_limit = max(MIN_STEP_LIMIT, row_count // ROWS_PER_STEP)
    checkpoints = [step for step in CHECKPOINTS if step <= step_limit]
    history = []
    best_loss = math.inf
    last_gain_index = 0
    with track_progress("Learning a metric", len(checkpoints)) as advance:
        members = map_chunks(
            lambda index, _: _Member(binned, objective, index, member_components, randoms[index]),
            MEMBER_COUNT,
            1,
            n_jobs,
        )
        for index, step in enumerate(checkpoints):
            member_vectors, losses, validation_losses = _train_members(members, step, n_jobs)
            history.append((step, losses, validation_losses.min()))
            gain = best_loss - validation_losses.min()
            if gain > 0:
                best_loss = validation_losses.min()
                vectors = member_vectors * (SCALES[validation_losses.argmin()] / math.sqrt(MEMBER_COUNT))
            if gain > MIN_LOSS_GAIN:
                last_gain_index = index
            # A map that overfits from its first checkpoint on does not recover.
            elif last_gain_index == 0 or index - last_gain_index >= MAX_CHECKPOINTS_WITHOUT_GAIN:
                break
            advance(1)
    if vectors.shape[1] > component_count:
        points = multiply_matrices(binned.encoded, vectors, _PRINCIPAL_AXES_ROWS)
        vectors = multiply_matrices(
            convert_to_csr32(vectors), find_principal_axes(points, component_count, random)
        )
    return np.ascontiguousarray(vectors), pd.DataFrame(history, columns=["step", "loss", "validation_loss"])


def _train_members(members: list[_Member], step: int, n_jobs: int | None) -> tuple[Floats32, float, Floats]:
    """Return the members' concatenated vectors and mean losses after `step` steps."""
    results = map_chunks(lambda index, _: members[index].train_until(step), len(members), 1, n_jobs)
    vectors, losses, validation_losses = zip(*results, strict=True)
    return np.hstack(vectors), float(np.mean(losses)), np.mean(validation_losses, axis=0)


@kernel
def _run_steps(
    problem: _Problem, batches: Ints, first_step: int, state: AdamState, batch: NCABatch, scratch: Floats32
) -> float:
    """Take one step for each row of `batches`, and return the mean loss. `scratch` has a row per knot."""
    step_count, batch_rows = batches.shape
    padded_component_count = scratch.shape[1]
    needs_gradient = np.bool_(True)  # A literal would compile a second specialization of the callee.
    loss = 0.0
    for step in range(step_count):
        row_indices = batches[step]
        multiply_rows(problem.basis, problem.knot_indices, state.params, scratch)
        multiply_rows(problem.encoded, row_indices, scratch, batch.points)
        noise_start = row_indices[0] % batch_rows * padded_component_count
        for offset in range(0, batch_rows * padded_component_count, VECTOR_LANES):
            noise = load(problem.noise, noise_start + offset, VECTOR_LANES)
            store(batch.points, offset, load(batch.points, offset, VECTOR_LANES) + noise)
        for position in range(batch_rows):
            batch.labels[position] = problem.labels[row_indices[position]]
            batch.duplicate_groups[position] = problem.duplicate_groups[row_indices[position]]
        loss += compute_loss_gradient(batch, problem.anchor_count, problem.member_components, needs_gradient)
        multiply_transposed_rows(problem.encoded, row_indices, batch.gradient, scratch)
        multiply_transposed_rows(problem.basis, problem.knot_indices, scratch, state.gradient)
        apply_gradient(state, first_step + step, problem.learning_rate, problem.weight_decay)
    return loss / step_count
