import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from knnkit import KNNClassifier
from knnkit.voting import WEIGHTINGS, predict_class_codes
from tests import naive


def fit_classifier(values, labels, n_neighbors, **params):
    return KNNClassifier(n_neighbors, **params).fit(np.reshape(values, (len(labels), -1)), list(labels))


def test_predict_proba_divides_tied_vote_in_every_row_order():
    for rows in itertools.permutations(zip([1, -1, 1, -1], "abbb", strict=True)):
        values, labels = zip(*rows, strict=True)

        assert fit_classifier(values, labels, 1).predict_proba([[0]]).tolist() == [[0.25, 0.75]]


def test_predict_proba_gives_tied_rows_only_remaining_votes():
    model = fit_classifier([1, 2, 2, -2, -2], "abbbc", 3)

    assert_allclose(model.predict_proba([[0]]), [[1 / 3, 1 / 2, 1 / 6]])


@pytest.mark.parametrize(("difference", "expected"), [(5e-11, [0.5, 0.5]), (5e-10, [1, 0])])
def test_predict_proba_ties_distances_within_relative_tolerance(difference, expected):
    model = fit_classifier([1, -1 - difference], "ab", 1)

    assert_allclose(model.predict_proba([[0]]), [expected], atol=1e-9)


@pytest.mark.parametrize("labels", ["ab", "ba"])
def test_predict_breaks_vote_tie_by_distance(labels):
    assert fit_classifier([-1, 2], labels, 2).predict([[0]]).tolist() == [labels[0]]


@pytest.mark.parametrize("labels", ["ab", "ba"])
def test_predict_proba_keeps_winner_of_tied_vote_as_argmax(labels):
    model = fit_classifier([-1, 2], labels, 2)

    probabilities = model.predict_proba([[0]])

    assert model.classes_[probabilities.argmax()] == labels[0]
    assert_allclose(probabilities, 0.5, atol=1e-9)


def test_predict_breaks_vote_and_distance_tie_by_class_size():
    assert fit_classifier([-1, 1, 9], "abb", 2).predict([[0]]).tolist() == ["b"]


def test_predict_breaks_class_size_tie_by_label_order():
    assert fit_classifier([-1, 1], "ba", 2).predict([[0]]).tolist() == ["a"]


def test_predict_excludes_leave_one_out_query_from_class_size():
    assert fit_classifier([0, -1, 1, 9], "aabb", 2).predict(None)[0] == "b"


@pytest.mark.parametrize(("weights", "expected"), [("distance", 2 / 3), ("squared", 4 / 5)])
@pytest.mark.parametrize("scale", [1e-130, 1, 1e140])
def test_inverse_distance_weights_ignore_scale(weights, expected, scale):
    model = fit_classifier([scale, 2 * scale], "ab", 2, weights=weights)

    assert model.predict_proba([[0]])[0, 0] == pytest.approx(expected)


def test_inverse_distance_weights_count_only_rows_at_distance_zero():
    model = fit_classifier([0, 0, 0, 1e-9], "abbc", 4, weights="distance")

    assert_allclose(model.predict_proba([[0]]), [[1 / 3, 2 / 3, 0]])


@pytest.mark.parametrize(("query", "expected"), [([2, 0], [1 / 1.6, 0.6 / 1.6, 0]), ([0, 0], [1 / 3] * 3)])
def test_similarity_weights_are_positive_cosines_or_else_uniform(query, expected):
    model = fit_classifier([[1, 0], [3, 4], [-1, 0]], "abc", 3, metric="cosine", weights="similarity")

    assert_allclose(model.predict_proba([query]), [expected])


@pytest.mark.parametrize("temperature", [0.1, 1, 50])
@pytest.mark.parametrize("offset", [0, 1e6])
def test_softmax_weights_decay_from_nearest_distance(temperature, offset):
    model = fit_classifier(offset + np.array([0, 1, 3]), "abc", 3, weights="softmax", temperature=temperature)
    votes = np.exp(-np.array([0, 1, 3]) / temperature)

    assert_allclose(model.predict_proba([[0]]), [votes / votes.sum()])


def test_softmax_weights_are_equal_for_tied_rows_at_low_temperature():
    model = fit_classifier([0.3, -0.1 - 0.2, 1], "abc", 3, weights="softmax", temperature=1e-300)

    assert_allclose(model.predict_proba([[0]]), [[0.5, 0.5, 0]])


def test_softmax_weights_do_not_underflow_behind_class_of_weight_zero():
    model = fit_classifier([0, 5000], "ab", 2, weights="softmax", class_weight={"a": 0})

    assert model.predict_proba([[0]]).tolist() == [[0, 1]]


@pytest.mark.parametrize(("class_weight", "expected"), [({"b": 6}, [0.25, 0.75]), ("balanced", [0.5, 0.5])])
def test_class_weights_multiply_votes(class_weight, expected):
    model = fit_classifier([1, 2, 3], "aab", 3, class_weight=class_weight)

    assert_allclose(model.predict_proba([[0]]), [expected])


def test_class_weights_are_dropped_if_all_votes_would_be_zero():
    model = fit_classifier([1, 2, 3], "bba", 2, class_weight={"b": 0})

    assert model.predict_proba([[0]]).tolist() == [[0, 1]]


@pytest.mark.parametrize("weights", WEIGHTINGS)
def test_class_weighted_vote_matches_naive(weights):
    rng = np.random.default_rng(0)
    X, queries = rng.integers(-1, 2, (2, 80, 3))
    y = rng.integers(4, size=80)
    class_weight = {0: 0, 1: 0.5, 2: 2}
    expected = [naive.compute_vote(X, y, query, 4, "cosine", weights, class_weight) for query in queries]

    model = KNNClassifier(4, metric="cosine", weights=weights, class_weight=class_weight).fit(X, y)

    assert_array_equal(model.predict(queries), [label for label, _ in expected])
    assert_allclose(model.predict_proba(queries), [row for _, row in expected], atol=1e-9)


@pytest.mark.parametrize("weights", WEIGHTINGS)
@pytest.mark.parametrize("value_count", [3, 1000])
def test_predict_class_codes_matches_separate_searches_for_unordered_ks(weights, value_count):
    rng = np.random.default_rng(1)
    X = rng.integers(-1, value_count, (300, 4))
    y = rng.integers(3, size=300)
    params = {"metric": "cosine", "weights": weights, "temperature": 0.01, "class_weight": {0: 3}}
    model = KNNClassifier(**params).fit(X, y)
    ks = [*range(1, 31), 7, 2]

    class_codes = predict_class_codes(model.count_neighbors(None, 30), ks, model.get_vote_config())

    expected = [model.set_params(n_neighbors=k).predict_proba().argmax(axis=1) for k in ks]
    assert_array_equal(class_codes, expected)
