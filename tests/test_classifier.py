import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_wine
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import knnkit
from knnkit import FeatureScaler, KNNClassifier
from knnkit.kernels.metrics import METRICS
from tests.ties import measure_peak_bytes


@pytest.fixture(params=[(8, 0.5), (60, 0.06)], ids=["dense", "sparse"])
def binary_data(request):
    """Training rows, labels and queries with many ties."""
    column_count, density = request.param
    rng = np.random.default_rng(0)
    X, queries = (rng.random((2, 1500, column_count)) < density).astype(float)
    return X, rng.integers(3, size=len(X)), queries


def compute_probabilities(X, y, queries, metric, **params):
    return KNNClassifier(metric=metric, weights="distance", **params).fit(X, y).predict_proba(queries)


@pytest.mark.parametrize("metric", METRICS)
def test_predict_proba_ignores_row_and_column_order(binary_data, metric):
    X, y, queries = binary_data
    rng = np.random.default_rng(1)
    rows = rng.permutation(len(X))
    columns = rng.permutation(X.shape[1])

    probabilities = compute_probabilities(X[rows][:, columns], y[rows], queries[:, columns], metric)

    assert_array_equal(probabilities, compute_probabilities(X, y, queries, metric))


@pytest.mark.parametrize("metric", METRICS)
def test_predict_proba_ignores_storage(binary_data, metric):
    X, y, queries = binary_data

    probabilities = compute_probabilities(sparse.csr_array(X), y, sparse.csc_matrix(queries), metric)

    assert_array_equal(probabilities, compute_probabilities(X, y, queries, metric))


@pytest.mark.parametrize("metric", METRICS)
def test_predict_proba_ignores_threads_and_batches(binary_data, metric):
    X, y, queries = binary_data
    expected = compute_probabilities(X, y, queries, metric, n_jobs=1)

    assert_array_equal(compute_probabilities(X, y, queries, metric, n_jobs=5), expected)
    assert_array_equal(compute_probabilities(X, y, queries[7:8], metric), expected[7:8])


@pytest.mark.parametrize("metric", METRICS)
def test_predict_ignores_class_names(binary_data, metric):
    X, y, queries = binary_data
    model = KNNClassifier(metric=metric)

    assert_array_equal(2 - model.fit(X, 2 - y).predict(queries), model.fit(X, y).predict(queries))


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_fit_copies_training_data(binary_data, container):
    X, y, queries = binary_data
    X = container(X)
    model = KNNClassifier().fit(X, y)
    expected = model.predict_proba(queries)

    X *= 3
    y[:] = 0

    assert_array_equal(model.predict_proba(queries), expected)


def test_pickle_omits_processor_specific_filter(binary_data):
    X, y, queries = binary_data
    model = KNNClassifier().fit(X, y)
    expected = model.predict_proba(queries)

    pickled = pickle.dumps(model)

    assert b"knnkit.search.filters" not in pickled
    assert_array_equal(pickle.loads(pickled).predict_proba(queries), expected)


def test_grid_search_tunes_classifier_in_pipeline():
    grid = {"knnclassifier__n_neighbors": [1, 7], "knnclassifier__metric": ["euclidean", "manhattan"]}
    search = GridSearchCV(make_pipeline(FeatureScaler(), KNNClassifier()), grid)

    assert search.fit(*load_wine(return_X_y=True)).best_score_ > 0.94


def test_grid_search_with_scikit_learn_grid_gives_its_scores():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 4))
    y = X[:, 0] + rng.normal(size=90) > 0
    grid = {
        "n_neighbors": np.arange(1, 6, 4),
        "weights": ["uniform", "distance"],
        "p": [1, 2, 3],
        "algorithm": ["auto", "ball_tree", "kd_tree", "brute"],
    }
    expected = GridSearchCV(KNeighborsClassifier(), grid, cv=2).fit(X, y)

    search = GridSearchCV(KNNClassifier(), grid, cv=2, error_score="raise").fit(X, y)

    assert_allclose(search.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"])


@pytest.mark.parametrize(
    "params",
    [
        {"n_neighbors": 40},
        {"weights": "distance"},
        {"temperature": 0.1},
        {"class_weight": {0: 9}},
        {"class_weight": "balanced"},
    ],
    ids=str,
)
def test_set_params_of_vote_applies_without_new_fit(params):
    X, y = load_wine(return_X_y=True)
    model = KNNClassifier(weights="softmax", temperature=30).fit(X, y)
    before = model.predict_proba()

    probabilities = model.set_params(**params).predict_proba()

    assert not np.allclose(probabilities, before)
    assert_array_equal(probabilities, model.fit(X, y).predict_proba())


def test_predict_follows_class_weight_edited_in_place():
    model = KNNClassifier(3, class_weight={"b": 1}).fit([[1], [2], [3]], list("aab"))

    model.class_weight["b"] = 5

    assert model.predict([[0]]).tolist() == ["b"]


def test_save_rejects_classifier_whose_metric_changed(tmp_path):
    recipe = knnkit.Recipe().fit(*load_wine(return_X_y=True))
    recipe.classifier_.set_params(metric="cosine")

    with pytest.raises(NotFittedError, match="metric='cosine'"):
        knnkit.save(recipe, tmp_path / "model.knn")


def test_predict_proba_counts_large_tie_in_little_memory():
    model = KNNClassifier().fit(np.ones((50_000, 4)), np.where(np.arange(50_000) % 10 < 3, "a", "b"))
    model.predict_proba([[0] * 4])

    probabilities, peak_bytes = measure_peak_bytes(lambda: model.predict_proba(np.zeros((1000, 4))))

    assert_allclose(probabilities[:, 0], 0.3)
    assert peak_bytes < 20e6


def test_kneighbors_lists_first_rows_of_large_tie():
    model = KNNClassifier(2).fit(np.ones((50_000, 4)), np.arange(50_000) % 2)

    assert model.kneighbors(return_distance=False)[[0, 1, -1]].tolist() == [[1, 2], [0, 2], [0, 1]]


def test_kneighbors_searches_many_sparse_rows_in_little_memory():
    rng = np.random.default_rng(0)
    row_count = 200_000
    columns = rng.integers(2**20, size=10 * row_count)
    X = sparse.csr_array((rng.random(10 * row_count), columns, np.arange(row_count + 1) * 10))
    model = KNNClassifier(3, metric="cosine")

    (_, rows), peak_bytes = measure_peak_bytes(lambda: model.fit(X, np.zeros(row_count)).kneighbors(X))

    assert_array_equal(rows[:, 0], np.arange(row_count))
    assert peak_bytes < 500e6


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_predict_proba_gives_duplicate_of_query_whole_distance_vote(metric):
    X = np.random.default_rng(0).random((50, 300), np.float32)
    model = KNNClassifier(metric=metric, weights="distance").fit(X, np.arange(50))

    assert_array_equal(model.predict_proba(X), np.eye(50))


@pytest.mark.parametrize(
    "labels",
    [np.array([2**53, 2**53 + 1]), np.array(["x", "y"]), np.array([True, False]), pd.Categorical([7, 3])],
)
def test_predict_keeps_label_dtype(labels):
    predictions = KNNClassifier(1).fit([[0], [1]], labels).predict([[0], [1]])

    assert predictions.tolist() == list(labels)
    assert predictions.dtype == np.asarray(labels).dtype


@pytest.mark.parametrize("names", [["a", "b"], [0, 1]])
def test_predict_matches_columns_by_name(names):
    table = pd.DataFrame([[0, 5], [5, 0]], columns=names)

    assert KNNClassifier(1).fit(table, ["p", "q"]).predict(table[names[::-1]]).tolist() == ["p", "q"]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_fit_names_first_non_finite_value(value, container):
    X = np.ones((5, 4))
    X[[2, 4], [3, 0]] = value

    with pytest.raises(ValueError, match="row 2, column 3"):
        KNNClassifier(1).fit(container(X), np.arange(5))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_neighbors", 0),
        ("n_neighbors", 2.5),
        ("metric", "taxi"),
        ("p", 0.5),
        ("weights", "similarity"),
        ("temperature", 0),
        ("temperature", np.nan),
        ("temperature", "hot"),
        ("class_weight", {"a": -1}),
        ("class_weight", {"a": "heavy"}),
        ("class_weight", {"c": 2}),
        ("algorithm", "cover_tree"),
        ("target_recall", 95),
        ("n_jobs", 0),
    ],
)
def test_fit_names_invalid_parameter_and_value(name, value):
    with pytest.raises(ValueError) as raised:
        KNNClassifier(**{name: value}).fit([[0], [1]], ["a", "b"])

    assert f"{name}={value!r}" in str(raised.value)
