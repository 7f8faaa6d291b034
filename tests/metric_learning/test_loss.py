import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from scipy.special import softmax

from knnkit.metric_learning import diagonal, loss
from knnkit.metric_learning.training_sample import draw_sample

STEP = 1e-5


def compute_naive_loss(points, labels, groups, anchor_count):
    squared_distances = cdist(points[:anchor_count], points, "sqeuclidean")
    logits = -np.sqrt(squared_distances + float(loss.SQUARED_DISTANCE_OFFSET))
    logits[groups[:anchor_count, None] == groups] = -np.inf
    is_same_class = labels[:anchor_count, None] == labels
    probabilities = (softmax(logits, axis=1) * is_same_class).sum(axis=1)
    return -np.log(probabilities + float(loss.VOTE_OFFSET)).mean()


def compute_finite_differences(function, params):
    gradient = np.zeros_like(params)
    for index in np.ndindex(params.shape):
        shift = np.zeros_like(params)
        shift[index] = STEP
        gradient[index] = (function(params + shift) - function(params - shift)) / (2 * STEP)
    return gradient


def run_kernel(points, labels, groups, anchor_count, needs_gradient=True):
    row_count, column_count = points.shape
    batch = loss.allocate_batch(row_count, column_count)
    batch.points[:row_count, :column_count] = points
    batch.labels[:row_count] = labels
    batch.duplicate_groups[:row_count] = groups
    value = loss.compute_loss_gradient(batch, anchor_count, column_count, needs_gradient)
    return value, batch.gradient[:row_count, :column_count]


# The shapes cover a partial tile, an exact vector, two blocks of anchors and two vectors of columns.
@pytest.mark.parametrize(
    ("row_count", "anchor_count", "column_count"), [(7, 7, 1), (32, 5, 16), (70, 67, 3), (21, 9, 18)]
)
def test_loss_gradient_matches_finite_differences(row_count, anchor_count, column_count):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(row_count, column_count))
    labels = rng.integers(3, size=row_count)
    groups = np.arange(row_count) // 2

    value, gradient = run_kernel(points, labels, groups, anchor_count)

    def compute_loss(shifted_points):
        return compute_naive_loss(shifted_points, labels, groups, anchor_count)

    assert value == pytest.approx(compute_loss(points), rel=1e-4)
    assert_allclose(gradient, compute_finite_differences(compute_loss, points), rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("is_sparse", [False, True])
def test_diagonal_gradient_matches_finite_differences(is_sparse):
    rng = np.random.default_rng(1)
    X = sparse.random_array((70, 260 if is_sparse else 9), density=0.08 if is_sparse else 0.7, rng=rng)
    sample = draw_sample(X.tocsr(), rng.integers(3, size=70), seed=0)
    objective = diagonal.DiagonalObjective(sample)
    log_weights = rng.normal(scale=0.3, size=len(sample.columns))

    value, gradient = objective.compute_gradient(
        np.exp(log_weights), np.arange(70), objective.allocate_batch(70)
    )

    def compute_loss(shifted_log_weights):
        points = sample.rows.toarray() / sample.ranges * np.exp(shifted_log_weights)
        return compute_naive_loss(points, sample.labels, sample.duplicate_groups, diagonal.MIN_ANCHORS)

    assert objective.is_sparse == is_sparse
    assert value == pytest.approx(compute_loss(log_weights), rel=1e-4)
    assert_allclose(gradient, compute_finite_differences(compute_loss, log_weights), rtol=2e-3, atol=1e-5)


def test_loss_is_the_same_without_the_gradient():
    points = np.random.default_rng(3).normal(size=(90, 4))
    arguments = (points, np.arange(90) % 3, np.arange(90), 70)

    assert run_kernel(*arguments, needs_gradient=False)[0] == run_kernel(*arguments)[0]


def test_loss_gradient_is_zero_if_no_anchor_has_a_neighbor_of_its_class():
    points = np.random.default_rng(2).normal(size=(5, 2))

    value, gradient = run_kernel(points, np.arange(5), np.arange(5), 5)

    assert value == pytest.approx(-np.log(loss.VOTE_OFFSET))
    assert not gradient.any()
