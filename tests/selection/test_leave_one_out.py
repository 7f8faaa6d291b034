"""The kernel's sums for every candidate, against the naive implementation and against the classifier."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from knnkit import KNNClassifier
from knnkit.kernels.metrics import METRICS
from knnkit.selection import leave_one_out
from knnkit.selection.objectives import OBJECTIVES
from tests.selection import naive

GENERATORS = {
    "continuous": lambda rng, shape: rng.normal(size=shape) * rng.uniform(0.1, 10, shape[1]),
    "grid": lambda rng, shape: rng.integers(-2, 3, shape) / 10,  # Its ties hold only within rounding.
    "binary": lambda rng, shape: rng.integers(2, size=shape) * 1.0,
    "sparse": lambda rng, shape: rng.exponential(size=shape) * (rng.random(shape) < 0.15),
    "copies": lambda rng, shape: rng.normal(size=(12, shape[1]))[rng.integers(12, size=shape[0])],
    "mixed": lambda rng, shape: np.where(
        np.arange(shape[1]) % 2, rng.normal(size=shape), rng.integers(2, size=shape)
    ),
}


def make_data(kind, row_count, column_count, class_count=3):
    """Return rows of one of `GENERATORS`, with noisy labels that depend on columns 1 and 4."""
    rng = np.random.default_rng(row_count)
    X = GENERATORS[kind](rng, (row_count, column_count))
    y = (np.digitize(X[:, 1] + X[:, 4], [0.01, 1]) + (rng.random(row_count) < 0.3)) % class_count
    y[:class_count] = range(class_count)
    return X, y


def compute_sums(X, y, k, subset, metric, with_margins, n_jobs=-1):
    columns = np.setdiff1d(np.arange(X.shape[1]), subset)
    evaluator = leave_one_out.LeaveOneOutEvaluator(np.ascontiguousarray(X.T), y, k, n_jobs, lambda: None)
    return columns, evaluator.compute_sums(subset, columns, METRICS[metric], with_margins)


def assert_sums_match_naive(X, y, k, subset, metric):
    columns, sums = compute_sums(X, y, k, subset, metric, with_margins=True)
    assert_array_equal(compute_sums(X, y, k, subset, metric, with_margins=False)[1].hits, sums.hits)
    tolerance = 1e-3 if metric == "cosine" else 1e-9  # A cosine distance of 1e-9 has few significant digits.
    for index, column in enumerate(columns):
        hits, margins = naive.compute_hits_and_margins(X[:, [*subset, column]], y, k, metric)
        assert_array_equal(sums.hits[index], np.bincount(y, hits))
        assert_allclose(sums.margins[index], np.bincount(y, margins), atol=tolerance)
        assert_allclose(sums.squared_margins[index], np.bincount(y, margins**2), atol=tolerance)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", GENERATORS)
def test_compute_sums_matches_naive(kind, metric):
    X, y = make_data(kind, 90, 10)

    for k, subset in [(4, ()), (1, (4,)), (5, (2, 0, 1, 6))]:
        assert_sums_match_naive(X, y, k, subset, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["continuous", "grid", "sparse"])
def test_compute_sums_matches_the_classifier_in_a_deep_tree(kind, metric):
    X, y = make_data(kind, 1000, 20, class_count=2)

    columns, sums = compute_sums(X, y, 5, (1, 7, 3), metric, with_margins=False)

    for index, column in enumerate(columns):
        y_pred = KNNClassifier(metric=metric).fit(X[:, [1, 7, 3, column]], y).predict(None)
        assert_array_equal(sums.hits[index], np.bincount(y, y_pred == y))


@pytest.mark.parametrize("k", [1, 11])
def test_compute_sums_handles_a_class_of_one_row(k):
    X, y = make_data("grid", 12, 5, class_count=2)
    y[-1] = 2

    assert_sums_match_naive(X, y, k, (0,), "euclidean")


def test_compute_sums_ignores_batches_threads_and_row_order(monkeypatch):
    X, y = make_data("mixed", 700, 30)
    expected = compute_sums(X, y, 5, (0, 3), "euclidean", with_margins=True, n_jobs=1)[1]
    monkeypatch.setattr(leave_one_out, "_MAX_BATCH_VALUES", 1)
    monkeypatch.setattr(leave_one_out, "_MIN_CHUNK_QUERY_BLOCKS", 1)

    sums = compute_sums(X[::-1], y[::-1], 5, (0, 3), "euclidean", with_margins=True, n_jobs=3)[1]

    for array, expected_array in zip(sums, expected, strict=True):
        assert_array_equal(array, expected_array)


@pytest.mark.parametrize("kind", ["continuous", "grid", "sparse"])
def test_compute_sums_ignores_the_other_candidates_of_a_block(kind):
    # With one selected column of few values, groups are large and lanes have different numbers of slots.
    X, y = make_data(kind, 1500, 9)
    X[:, 0] = np.random.default_rng(0).integers(40, size=1500) / 100
    X[:, 2] = 0

    columns, sums = compute_sums(X, y, 5, (0,), "euclidean", with_margins=False)

    for index, column in enumerate(columns):
        expected = compute_sums(X[:, [0, column]], y, 5, (0,), "euclidean", with_margins=False)[1]
        assert_array_equal(sums.hits[index], expected.hits[0])


@pytest.mark.parametrize("objective", ["accuracy", "balanced_accuracy"])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("kind", ["continuous", "sparse"])
def test_race_candidates_scores_the_best_exactly_and_bounds_the_others(kind, metric, objective, monkeypatch):
    monkeypatch.setattr(leave_one_out, "_MIN_RACE_ROWS", 0)
    X, y = make_data(kind, 900, 50)
    X[:, 49] = X[:, 4]  # The last batch ties with the best candidate.
    columns, sums = compute_sums(X, y, 5, (1,), metric, with_margins=False)
    expected = OBJECTIVES[objective].compute_scores(sums)[0]
    evaluator = leave_one_out.LeaveOneOutEvaluator(np.ascontiguousarray(X.T), y, 5, -1, lambda: None)

    scores = evaluator.race_candidates((1,), columns, METRICS[metric], OBJECTIVES[objective])[0]

    assert scores.max() == expected.max()
    assert columns[scores == scores.max()].tolist() == [4, 49]
    assert (scores >= expected).all()
    if kind == "continuous":
        assert (scores > expected).any()  # Some candidates were abandoned.
