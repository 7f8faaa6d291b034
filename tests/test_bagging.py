import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnkit import BaggedKNNClassifier
from tests import naive
from tests.tables import METRICS, make_continuous_table, make_tied_table, make_wide_table
from tests.ties import make_disjoint_rows, measure_peak_bytes


def average_resamples(distances, y, resamples, k):
    """Return the mean of k-NN's probabilities over resamples, each an array of row indices."""
    votes = [
        np.bincount(y[rows], naive.compute_vote_fractions(distances[rows], k, "euclidean"), y.max() + 1)
        for rows in resamples
    ]
    return np.mean(votes, axis=0) / k


def compute_naive_probabilities(X, y, query, k, draw_count, metric):
    """Weight every rank by its binomial tail, without truncation."""
    distances = naive.compute_distances(X, query, metric)
    rank_fractions = np.arange(len(y) + 1) / len(y)
    rank_weights = np.diff(np.mean([stats.binom.sf(j, draw_count, rank_fractions) for j in range(k)], axis=0))
    is_tied = naive.is_tied(distances[:, None], np.sort(distances), metric)
    return np.bincount(y, is_tied @ rank_weights / is_tied.sum(axis=1))


@parametrize_with_checks([BaggedKNNClassifier()])
def test_bagged_classifier_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("k", [1, 2, 4])
def test_predict_proba_equals_mean_over_every_resample(k):
    X = np.array([[1], [-1], [1], [2], [4]])
    y = np.array([0, 1, 1, 2, 0])
    resamples = np.array(list(itertools.product(range(5), repeat=4)))

    probabilities = BaggedKNNClassifier(k, max_samples=4).fit(X, y).predict_proba([[0]])

    assert_allclose(probabilities[0], average_resamples(np.abs(X[:, 0]), y, resamples, k))


@pytest.mark.parametrize("k", [1, 5])
def test_predict_proba_approximates_random_resampling(k):
    X, y = make_tied_table(1, 203, 6)
    resamples = np.random.default_rng(1).integers(200, size=(2000, 100))
    expected = [
        average_resamples(naive.compute_distances(X, query, "euclidean"), y, resamples, k)
        for query in X[200:]
    ]

    probabilities = BaggedKNNClassifier(k).fit(X[:200], y[:200]).predict_proba(X[200:])

    assert_allclose(probabilities, expected, atol=0.03)


def test_rank_weights_follow_formula_up_to_truncation():
    weights = BaggedKNNClassifier().fit(*make_continuous_table(2, 1000)).rank_weights_
    ranks = np.arange(1, len(weights) + 1)

    assert_allclose(weights, (1 - (ranks - 1) / 1000) ** 500 - (1 - ranks / 1000) ** 500)
    assert 1 - weights.sum() <= 1e-9 < 1 - weights[:-1].sum()


def test_rank_weights_follow_set_params():
    model = BaggedKNNClassifier().fit([[0], [1]], ["a", "b"])

    assert_allclose(model.set_params(max_samples=2).rank_weights_, [0.75, 0.25])


def test_set_params_of_metric_requires_new_fit():
    model = BaggedKNNClassifier().fit([[0], [1]], ["a", "b"]).set_params(metric="cosine")

    with pytest.raises(NotFittedError, match="metric='cosine'"):
        model.predict([[0]])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("make_table", [make_tied_table, make_continuous_table, make_wide_table])
@pytest.mark.parametrize(("k", "container"), [(1, np.asarray), (3, sparse.csr_array)])
def test_predict_proba_matches_naive(make_table, metric, k, container):
    X, y = make_table(3)
    queries, _ = make_table(4, 12)
    expected = [compute_naive_probabilities(X, y, query, k, 45, metric) for query in queries]
    model = BaggedKNNClassifier(k, metric=metric).fit(container(X), y)

    probabilities = model.predict_proba(container(queries))

    assert_allclose(probabilities, expected, atol=2e-9)
    assert_array_equal(model.predict(queries), probabilities.argmax(axis=1))


def test_predict_proba_without_queries_is_leave_one_out():
    X, y = make_tied_table(5, 41)
    expected = [
        compute_naive_probabilities(np.delete(X, row, 0), np.delete(y, row), X[row], 1, 20, "euclidean")
        for row in range(41)
    ]

    assert_allclose(BaggedKNNClassifier().fit(X, y).predict_proba(), expected, atol=2e-9)


@pytest.mark.parametrize("metric", METRICS)
def test_predict_ignores_row_order_class_names_storage_and_threads(metric):
    X, y = make_tied_table(6, 500)
    queries, _ = make_tied_table(7, 500)
    order = np.random.default_rng(6).permutation(len(y))
    expected = BaggedKNNClassifier(metric=metric, n_jobs=1).fit(X, y)

    model = BaggedKNNClassifier(metric=metric, n_jobs=3).fit(sparse.csc_array(X[order]), -y[order])

    assert_array_equal(-model.predict(queries), expected.predict(queries))
    assert_allclose(model.predict_proba(queries)[:, ::-1], expected.predict_proba(queries), atol=1e-11)


def test_predict_proba_gives_class_frequencies_for_duplicate_rows():
    model = BaggedKNNClassifier().fit(np.ones((50_000, 2)), np.arange(50_000) % 10 < 3)

    assert_allclose(model.predict_proba(np.zeros((2000, 2))), np.tile([0.7, 0.3], (2000, 1)))


@pytest.mark.parametrize("metric", ["cosine", "euclidean"])
def test_predict_proba_counts_disjoint_queries_in_linear_memory(metric):
    X, queries = make_disjoint_rows(50_000, 2000)
    model = BaggedKNNClassifier(metric=metric).fit(X, np.arange(50_000) % 10 < 3)
    model.predict_proba(queries[:20])

    probabilities, peak_bytes = measure_peak_bytes(lambda: model.predict_proba(queries))

    assert_allclose(probabilities, np.tile([0.7, 0.3], (2000, 1)))
    assert peak_bytes < 20e6


def test_predict_matches_columns_by_name_after_pickling():
    X, y = make_continuous_table(8)
    frame = pd.DataFrame(X, columns=list("abcd"))
    model = BaggedKNNClassifier().fit(frame, y)

    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(frame[list("dcba")]), model.predict(frame))


@pytest.mark.parametrize("max_samples", [0, 0.0, 1.5, "half", True, np.nan, 2])
def test_fit_names_invalid_max_samples(max_samples):
    with pytest.raises(ValueError, match=f"max_samples={max_samples!r}"):
        BaggedKNNClassifier(3, max_samples=max_samples).fit(*make_continuous_table(0))


def test_predict_proba_with_huge_resamples_uses_nearest_row_only():
    model = BaggedKNNClassifier(3, max_samples=10**12).fit([[0], [1], [2]], list("abb"))

    assert_allclose(model.predict_proba([[0.1]]), [[1, 0]])
