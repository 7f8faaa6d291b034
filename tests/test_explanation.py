import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal

from knnkit import KNNClassifier
from tests.ties import (
    METRICS_AND_WEIGHTS,
    make_disjoint_rows,
    make_grid_rows,
    make_short_sparse_rows,
    measure_peak_bytes,
)


def sum_votes(voters, model):
    votes = np.zeros((voters["query"].max() + 1, len(model.classes_)))
    np.add.at(votes, (voters["query"], model.classes_.searchsorted(voters["label"])), voters["vote"])
    return votes


def test_explain_predictions_lists_voters_by_query_and_distance():
    model = KNNClassifier(2).fit([[0], [2], [-2], [9]], ["a", "b", "a", "c"])

    voters = model.explain_predictions([[0], [8]])

    assert voters.to_dict("list") == {
        "query": [0, 0, 0, 1, 1],
        "train_row": [0, 1, 2, 3, 1],
        "label": ["a", "b", "a", "c", "b"],
        "distance": [0, 2, 2, 1, 6],
        "vote": [0.5, 0.25, 0.25, 0.5, 0.5],
    }
    assert voters["train_row"].dtype == "Int64"


@pytest.mark.parametrize(("metric", "weights"), METRICS_AND_WEIGHTS)
@pytest.mark.parametrize("make_rows", [make_grid_rows, make_short_sparse_rows])
@pytest.mark.parametrize(("n_neighbors", "class_weight"), [(3, None), (3, {0: 0, 1: 0}), (390, "balanced")])
def test_explain_predictions_votes_add_up_to_predict_proba(
    metric, weights, make_rows, n_neighbors, class_weight
):
    rng = np.random.default_rng(0)
    model = KNNClassifier(n_neighbors, metric=metric, weights=weights, class_weight=class_weight)
    model.fit(make_rows(rng, 400), rng.integers(3, size=400))

    for queries in make_rows(rng, 60), None:
        voters = model.explain_predictions(queries)

        assert_allclose(sum_votes(voters, model), model.predict_proba(queries), atol=1e-11)
        kth_distances = model.kneighbors(queries)[0][:, -1]
        assert_allclose(voters.groupby("query")["distance"].max(), kth_distances, atol=1e-12)


@pytest.mark.parametrize("algorithm", ["exact", "lsh"])
def test_explain_predictions_lists_rows_of_kneighbors_without_ties(algorithm):
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=(2, 300, 8))
    y = rng.integers(3, size=300)
    model = KNNClassifier(algorithm=algorithm).fit(X, y)
    distances, rows = model.kneighbors(queries)

    voters = model.explain_predictions(queries)

    assert_array_equal(voters["train_row"], rows.ravel())
    assert_array_equal(voters["label"], y[rows.ravel()])
    assert_array_equal(voters["distance"], distances.ravel())


def test_explain_predictions_excludes_leave_one_out_query_from_its_duplicates():
    voters = KNNClassifier(1).fit(np.ones((3, 2)), [0, 1, 1]).explain_predictions()

    assert voters["train_row"].tolist() == [1, 2, 0, 2, 0, 1]


@pytest.mark.parametrize("is_disjoint", [False, True])
def test_explain_predictions_lists_every_row_of_tie_of_100(is_disjoint):
    X, queries = make_disjoint_rows(100, 20) if is_disjoint else (np.ones((100, 1)), np.zeros((20, 1)))

    voters = KNNClassifier().fit(X, np.arange(100) % 2).explain_predictions(queries)

    assert voters["train_row"].tolist() == list(range(100)) * 20
    assert_allclose(voters["vote"], 0.01)


def test_explain_predictions_summarizes_tie_of_101_by_class():
    # The tied distances differ in their last bit.
    X = np.array([0.1, *[0.3] * 50, *[-0.1 - 0.2] * 51])[:, None]
    y = ["c", *["a", "b"] * 50, "b"]

    voters = KNNClassifier(2).fit(X, y).explain_predictions([[0]])

    assert voters["train_row"].isna().tolist() == [False, True, True]
    assert voters["label"].tolist() == ["c", "a", "b"]
    assert_allclose(voters["vote"], [0.5, 25 / 101, 25.5 / 101])


def test_explain_predictions_handles_disjoint_queries_in_linear_memory():
    X, queries = make_disjoint_rows(50_000, 2000)
    model = KNNClassifier(metric="cosine").fit(X, np.arange(50_000) % 10 < 3)
    model.explain_predictions(queries[:20])

    voters, peak_bytes = measure_peak_bytes(lambda: model.explain_predictions(queries))

    assert_allclose(voters["vote"], np.tile([0.7, 0.3], 2000))
    assert peak_bytes < 100e6


def test_explain_predictions_takes_other_k_and_weighting_without_new_fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50, 3))
    y = rng.integers(3, size=50)
    other = KNNClassifier(9, weights="softmax", temperature=0.2).fit(X, y)

    voters = KNNClassifier().fit(X, y).explain_predictions(None, 9, other.get_vote_config())

    assert_frame_equal(voters, other.explain_predictions())
