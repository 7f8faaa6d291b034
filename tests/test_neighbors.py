"""The behavior that KNNClassifier, KNNRegressor and KNNTransformer share."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import NearestNeighbors
from sklearn.utils.estimator_checks import parametrize_with_checks
from sklearn.utils.validation import check_is_fitted

from knnkit.classifier import KNNClassifier
from knnkit.graph import KNNTransformer
from knnkit.regressor import KNNRegressor

ESTIMATOR_CLASSES = [KNNClassifier, KNNRegressor, KNNTransformer]


@pytest.fixture
def data():
    """Training rows, labels and queries without tied distances."""
    rng = np.random.default_rng(0)
    return rng.normal(size=(120, 6)), rng.integers(3, size=120), rng.normal(size=(30, 6))


def find_nearest(X, queries, n_neighbors, metric="euclidean"):
    return KNNTransformer(n_neighbors, metric=metric).fit(X).kneighbors(queries)


@parametrize_with_checks([estimator_class() for estimator_class in ESTIMATOR_CLASSES])
def test_estimator_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "params",
    [
        {"metric": "minkowski"},
        {"metric": "minkowski", "p": 1},
        {"metric": "minkowski", "p": 3},
        {"p": 1},
        {"p": 1.5},
        {"p": np.inf},
        {"metric": "l1"},
        {"metric": "l2"},
        {"metric": "cityblock"},
        {"algorithm": "auto"},
        {"algorithm": "brute"},
        {"algorithm": "kd_tree"},
        {"algorithm": "ball_tree"},
    ],
    ids=str,
)
def test_kneighbors_matches_scikit_learn_under_its_parameter_names(data, params):
    X, y, queries = data
    expected_distances, expected_rows = NearestNeighbors(**params).fit(X).kneighbors(queries)

    distances, rows = KNNClassifier(**params).fit(X, y).kneighbors(queries)

    assert_array_equal(rows, expected_rows)
    assert_allclose(distances, expected_distances)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize("mode", ["connectivity", "distance"])
@pytest.mark.parametrize("leave_one_out", [False, True])
def test_kneighbors_graph_matches_scikit_learn(data, estimator_class, mode, leave_one_out):
    X, y, queries = data
    queries = None if leave_one_out else queries
    expected = NearestNeighbors().fit(X).kneighbors_graph(queries, 3, mode)

    graph = estimator_class().fit(X, y).kneighbors_graph(queries, 3, mode)

    assert type(graph) is type(expected)
    assert graph.shape == expected.shape
    assert_array_equal(graph.indices, expected.indices)
    assert_allclose(graph.data, expected.data)


def test_kneighbors_graph_follows_sparse_interface_setting(data):
    with config_context(sparse_interface="sparray"):
        graph = KNNTransformer().fit(data[0]).kneighbors_graph()

    assert isinstance(graph, sparse.csr_array)


def test_kneighbors_graph_sorts_tied_distances_exactly():
    graph = KNNTransformer().fit([[0.1 + 0.2], [-0.3]]).kneighbors_graph([[0]], 2, "distance")

    assert graph.indices.tolist() == [1, 0]
    assert graph.data.tolist() == [0.3, 0.1 + 0.2]


def test_kneighbors_graph_rejects_unknown_mode(data):
    with pytest.raises(ValueError, match="mode='weights'"):
        KNNTransformer().fit(data[0]).kneighbors_graph(mode="weights")


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
@pytest.mark.parametrize(("name", "value"), [("metric", "cosine"), ("p", 1), ("algorithm", "lsh")])
def test_set_params_of_index_requires_new_fit(data, estimator_class, name, value):
    X, y, queries = data
    model = estimator_class().fit(X, y).set_params(**{name: value})

    with pytest.raises(NotFittedError, match=f"now has {name}={value!r}"):
        model.kneighbors(queries)
    with pytest.raises(NotFittedError):
        check_is_fitted(model)


def test_set_params_of_approximate_search_requires_new_fit(data):
    model = KNNTransformer(algorithm="spill_tree").fit(data[0]).set_params(target_recall=0.5)

    with pytest.raises(NotFittedError, match=r"target_recall=0\.5"):
        model.kneighbors()


def test_set_params_of_approximate_search_leaves_exact_model_fitted(data):
    model = KNNTransformer().fit(data[0])
    expected = model.kneighbors()

    assert_array_equal(model.set_params(target_recall=0.5, random_state=3).kneighbors(), expected)


def test_failed_fit_leaves_model_unfitted(data):
    X, y, queries = data
    model = KNNClassifier().fit(X, y)
    with pytest.raises(ValueError, match="119"):
        model.fit(X, y[1:])

    with pytest.raises(NotFittedError):
        model.predict(queries)


@pytest.mark.parametrize("estimator_class", ESTIMATOR_CLASSES)
def test_pickle_keeps_minkowski_exponent(data, estimator_class):
    X, y, queries = data
    model = estimator_class(p=3).fit(X, y)

    assert_array_equal(pickle.loads(pickle.dumps(model)).kneighbors(queries), model.kneighbors(queries))


def test_audit_reports_full_recall_for_exact_search(data):
    assert KNNTransformer().fit(data[0]).audit() == (1, 120)


def test_kneighbors_lists_duplicates_as_each_others_neighbors():
    distances, rows = KNNTransformer(2).fit(np.ones((3, 2))).kneighbors()

    assert rows.tolist() == [[1, 2], [0, 2], [0, 1]]
    assert not distances.any()


def test_kneighbors_rejects_more_neighbors_than_rows():
    with pytest.raises(ValueError, match=r"n_samples=6.*n_neighbors=10"):
        KNNTransformer(10).fit(np.eye(6)).kneighbors(np.eye(6))


def test_kneighbors_rejects_all_rows_in_leave_one_out_mode():
    with pytest.raises(ValueError, match=r"at most 5.*n_neighbors=6"):
        KNNTransformer(6).fit(np.eye(6)).kneighbors()


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_kneighbors_is_exact_far_from_origin(container):
    X = np.zeros((200, 30))
    X[:, 4] = 1.7e9 + np.arange(200)
    query = X[7:8] + 0.25 * (np.arange(30) == 4)

    distances, rows = find_nearest(container(X), container(query), 1)

    assert (rows.item(), distances.item()) == (7, 0.25)


def test_kneighbors_puts_zero_rows_at_cosine_distance_one():
    distances, _ = find_nearest([[0, 0], [1, 1], [-1, -1]], [[0, 0], [2, 2]], 3, "cosine")

    assert distances.tolist() == [[1, 1, 1], [0, 1, 2]]


def test_kneighbors_keeps_direction_of_tiny_row():
    assert find_nearest([[1e-17, 2e-17], [1, 1]], [[1, 2]], 1, "cosine")[0].item() == 0


def test_kneighbors_does_not_wrap_uint8():
    X = np.array([[0, 0], [255, 255]], np.uint8)

    assert_allclose(find_nearest(X, X, 2)[0][:, 1], 255 * np.sqrt(2))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_kneighbors_sums_repeated_csr_entries_without_editing_input(dtype):
    indices = np.array([70, 0, 70, 1], dtype)
    X = sparse.csr_array(([1.0, 2, 3, 4], indices, np.array([0, 3, 4], dtype)), (2, 80))

    assert_allclose(find_nearest(X, X, 2)[0], [[0, 6]] * 2)
    assert X.indices.tolist() == [70, 0, 70, 1]
    assert X.data.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_kneighbors_rejects_values_whose_squares_are_out_of_range(data, scale):
    X, _, queries = data

    with pytest.raises(ValueError, match="range"):
        find_nearest(X * scale, queries * scale, 3)


@pytest.mark.parametrize("scale", [1e200, 1e-200])
def test_kneighbors_ignores_scale_under_cosine(data, scale):
    X, _, queries = data

    _, rows = find_nearest(X * scale, queries / scale, 3, "cosine")

    assert_array_equal(rows, find_nearest(X, queries, 3, "cosine")[1])
