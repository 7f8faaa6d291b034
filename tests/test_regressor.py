import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import KNeighborsRegressor

from knnkit import KNNClassifier
from knnkit.regressor import KNNRegressor
from tests.ties import (
    METRICS_AND_WEIGHTS,
    make_disjoint_rows,
    make_grid_rows,
    make_short_sparse_rows,
    measure_peak_bytes,
)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
@pytest.mark.parametrize("target_shape", [(200,), (200, 1), (200, 3)])
def test_predict_matches_scikit_learn_without_ties(weights, target_shape):
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=(2, 200, 5))
    y = rng.normal(size=target_shape)
    expected = KNeighborsRegressor(weights=weights).fit(X, y)

    model = KNNRegressor(weights=weights).fit(X, y)

    assert_allclose(model.predict(queries), expected.predict(queries), strict=True)
    assert_allclose(model.predict(None), expected.predict(None), strict=True)


def test_predict_divides_remaining_weight_among_tied_rows():
    model = KNNRegressor(2).fit([[0], [1], [1], [-1]], [10, 0, 30, 60])

    assert model.predict([[0]]).tolist() == [(10 + 30) / 2]


@pytest.mark.parametrize(("metric", "weights"), METRICS_AND_WEIGHTS)
@pytest.mark.parametrize("make_rows", [make_grid_rows, make_short_sparse_rows])
@pytest.mark.parametrize("n_neighbors", [4, 195])
def test_predict_of_indicators_matches_classifier_probabilities(metric, weights, make_rows, n_neighbors):
    rng = np.random.default_rng(0)
    X = make_rows(rng, 200)
    y = rng.integers(3, size=200)
    params = {"n_neighbors": n_neighbors, "metric": metric, "weights": weights}
    classifier = KNNClassifier(**params).fit(X, y)

    model = KNNRegressor(**params).fit(X, np.eye(3)[y])

    for queries in make_rows(rng, 200), None:
        assert_allclose(model.predict(queries), classifier.predict_proba(queries), atol=1e-11)


@pytest.mark.parametrize("make_rows", [make_grid_rows, make_short_sparse_rows])
def test_predict_ignores_row_order_to_last_bit(make_rows):
    rng = np.random.default_rng(0)
    X = make_rows(rng, 200)
    y = rng.normal(size=200)
    queries = make_rows(rng, 200)
    order = rng.permutation(200)
    model = KNNRegressor(metric="cosine", weights="distance")

    assert_array_equal(model.fit(X[order], y[order]).predict(queries), model.fit(X, y).predict(queries))


def test_predict_leaves_no_trace_of_own_target_in_leave_one_out_mode():
    model = KNNRegressor(1).fit(np.ones((3, 2)), [1e20, 1, 2])

    assert model.predict(None)[0] == 1.5


def test_predict_averages_disjoint_queries_in_linear_memory():
    X, queries = make_disjoint_rows(50_000, 2000)
    y = np.random.default_rng(0).random(50_000)
    model = KNNRegressor(metric="cosine").fit(X, y)
    model.predict(queries[:20])

    predictions, peak_bytes = measure_peak_bytes(lambda: model.predict(queries))

    assert_allclose(predictions, y.mean())
    assert peak_bytes < 20e6


def test_set_params_of_vote_applies_without_new_fit():
    model = KNNRegressor(1).fit([[1], [3]], [0, 4])

    assert_allclose(model.set_params(n_neighbors=2, weights="distance").predict([[0]]), [1])


def test_fit_copies_targets():
    y = np.array([1.0, 2.0])
    model = KNNRegressor(1).fit([[0], [1]], y)

    y[:] = 0

    assert model.predict([[0], [1]]).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", "b"], "y must hold finite numbers"),
        ([1, np.nan], "y contains NaN"),
        ([1], "2 rows of X, got 1"),
    ],
)
def test_fit_rejects_invalid_targets(y, message):
    with pytest.raises(ValueError, match=message):
        KNNRegressor(1).fit([[0], [1]], y)
