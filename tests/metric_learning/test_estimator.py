import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnkit import KNNClassifier, MetricLearner, Recipe, load, save
from knnkit.metric_learning import training_sample

for_each_kind = pytest.mark.parametrize("kind", ["diagonal", "full"])


def make_xor(row_count=400, noise_count=10, seed=0):
    """Return rows whose class depends only on the signs of columns 0 and 1."""
    X = np.random.default_rng(seed).normal(size=(row_count, 2 + noise_count))
    return X, (X[:, 0] * X[:, 1] > 0).astype(int)


def make_grid(row_count=150):
    """Return rows with few distinct values, so that zeros, ties and duplicates are common."""
    rng = np.random.default_rng(0)
    X = rng.integers(-1, 2, size=(row_count, 4)).astype(float)
    return X, (X[:, 0] + X[:, 1] + rng.integers(2, size=row_count)).astype(int) % 3


def make_documents(row_count, column_count, seed=0):
    """Return sparse rows of 20 random words, and one of the 5 words of their class among the first 10."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=row_count)
    class_words = 5 * y + rng.integers(5, size=row_count)
    words = np.column_stack([class_words, rng.integers(10, column_count, size=(row_count, 20))])
    arrays = np.ones(words.size), words.ravel(), np.arange(row_count + 1) * words.shape[1]
    return sparse.csr_array(arrays, (row_count, column_count)), y


def score_neighbors(learner, X_train, y_train, X_test, y_test):
    classifier = KNNClassifier(32, weights="softmax").fit(learner.transform(X_train), y_train)
    return classifier.score(learner.transform(X_test), y_test)


@parametrize_with_checks([MetricLearner(), MetricLearner("diagonal")])
def test_metric_learner_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@for_each_kind
def test_fit_finds_informative_columns_in_any_units(kind):
    units = 10.0 ** np.arange(-6, 6)
    X, y = make_xor()
    X_test, y_test = make_xor(seed=1)

    learner = MetricLearner(kind).fit(X * units + 100, y)

    assert learner.feature_importances_[:2].sum() > 0.7
    assert learner.feature_importances_.sum() == pytest.approx(1)
    assert score_neighbors(learner, X * units + 100, y, X_test * units + 100, y_test) > 0.9


def test_full_learns_an_oblique_direction_that_diagonal_cannot():
    X = np.random.default_rng(0).normal(size=(1000, 20))
    y = X.sum(axis=1) > 0
    split = X[:500], y[:500], X[500:], y[500:]

    full = score_neighbors(MetricLearner("full").fit(*split[:2]), *split)
    diagonal = score_neighbors(MetricLearner("diagonal").fit(*split[:2]), *split)

    assert full > diagonal + 0.05


@for_each_kind
@pytest.mark.parametrize("max_rows", [training_sample.MAX_ROWS, 100])
def test_fit_ignores_row_order_class_names_storage_and_threads(kind, max_rows, monkeypatch):
    monkeypatch.setattr(training_sample, "MAX_ROWS", max_rows)
    X, y = make_grid()
    order = np.random.default_rng(1).permutation(len(y))
    renamed = np.array(["z", "a", "m"])[y]

    expected = MetricLearner(kind, n_jobs=1).fit(X, y)
    actual = MetricLearner(kind, n_jobs=3).fit(sparse.csr_array(X[order]), renamed[order])

    assert_array_equal(
        sparse.csr_array(actual.transform(sparse.csr_array(X))).toarray(), expected.transform(X)
    )


@for_each_kind
def test_fit_ignores_column_order(kind):
    X, y = make_xor(100, 3)

    expected = MetricLearner(kind).fit(X, y).feature_importances_

    assert_allclose(MetricLearner(kind).fit(X[:, ::-1], y).feature_importances_[::-1], expected)


@for_each_kind
def test_fit_depends_on_random_state(kind):
    X, y = make_xor(200, 3)

    first = MetricLearner(kind, random_state=1).fit_transform(X, y)

    assert not np.array_equal(MetricLearner(kind, random_state=2).fit_transform(X, y), first)


@for_each_kind
def test_duplicates_are_not_neighbors(kind):
    rng = np.random.default_rng(0)
    X = np.repeat(rng.normal(size=(100, 3)), 3, axis=0)
    y = np.repeat(rng.integers(2, size=100), 3)

    history = MetricLearner(kind).fit(X, y).history_

    # A row that its duplicates voted for would have a loss near 0. Chance is log(2).
    assert history["validation_loss" if kind == "full" else "loss"].min() > 0.55


@for_each_kind
def test_fit_learns_beside_a_large_group_of_duplicates(kind):
    X, y = make_xor()
    padded_X = np.vstack([np.zeros((1000, X.shape[1])), X])
    padded_y = np.append(np.full(1000, 2), y)

    learner = MetricLearner(kind).fit(padded_X, padded_y)

    assert score_neighbors(learner, X, y, *make_xor(seed=1)) > 0.85


@for_each_kind
def test_constant_column_has_no_effect_on_new_rows(kind):
    X, y = make_xor(100, 2)
    X[:, 2] = np.where(y, 0.3, 0.1 + 0.2)
    shifted = X + np.array([0, 0, 1e6, 0])

    learner = MetricLearner(kind).fit(X, y)

    assert learner.feature_importances_[2] == 0
    assert_array_equal(learner.transform(shifted), learner.transform(X))


@for_each_kind
@pytest.mark.parametrize(
    ("X", "y"),
    [
        pytest.param([[0], [1]], "ab", id="two rows"),
        pytest.param([[0, 7], [1, 7], [5, 7]], "abc", id="one row per class"),
        pytest.param([[0, 1], [1, 0], [5, 5]], "aaa", id="one class"),
        pytest.param(np.ones((6, 2)), "aaaaaa", id="constant rows"),
        pytest.param(
            np.c_[np.r_[0:9, 50:59] * 1e200, np.arange(18) * 1e-200], "a" * 9 + "b" * 9, id="extremes"
        ),
    ],
)
def test_degenerate_data_keeps_its_nearest_neighbors(kind, X, y):
    points = MetricLearner(kind).fit_transform(X, list(y))

    assert "".join(KNNClassifier(1).fit(points, list(y)).predict(points)) == y


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_diagonal_transform_rejects_values_that_overflow(container):
    X, y = make_xor(100, 1)
    learner = MetricLearner("diagonal").fit(X * 1e-200, y)

    with pytest.raises(ValueError, match=r"X times weights_.*1e\+200"):
        learner.transform(container([[1e200, 0, 0]]))


def test_full_transform_clips_values_to_the_training_range():
    X, y = make_xor(100, 1)
    learner = MetricLearner("full").fit(X, y)

    points = learner.transform([[1e300] * 3, [-1e300] * 3])

    assert_array_equal(points, learner.transform([X.max(axis=0), X.min(axis=0)]))


def test_full_learns_from_a_column_with_an_outlier():
    X, y = make_xor(noise_count=3)
    X[0, 0] = 999_999

    learner = MetricLearner("full").fit(X, y)

    assert score_neighbors(learner, X, y, *make_xor(noise_count=3, seed=1)) > 0.85


@for_each_kind
def test_wide_sparse_rows_are_never_dense(kind):
    X, y = make_documents(2000, 100_000)
    MetricLearner(kind).fit_transform(X[:50], y[:50])  # Compiling would count toward the peak.
    tracemalloc.start()
    try:
        learner = MetricLearner(kind).fit(X, y)
        points = learner.transform(X)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak_bytes < 100e6  # Dense float32 rows take 800 MB.
    assert sparse.issparse(points) == (kind == "diagonal")
    assert set(learner.feature_importances_.argsort()[-10:]) == set(range(10))


@pytest.mark.parametrize(("n_components", "expected"), [(None, 64), (2, 2), (200, 200)])
def test_n_components_is_the_output_width(n_components, expected):
    X, y = make_xor(60, 3)

    learner = MetricLearner(n_components=n_components).fit(X, y)

    assert learner.transform(X).shape == (60, expected)
    assert len(learner.get_feature_names_out()) == expected


def test_diagonal_keeps_feature_names():
    X, y = make_xor(60, 0)

    learner = MetricLearner("diagonal").fit(pd.DataFrame(X, columns=["a", "b"]), y)

    assert learner.get_feature_names_out().tolist() == ["a", "b"]


@for_each_kind
def test_saved_recipe_predicts_the_same(kind, tmp_path):
    X, y = make_xor(100, 3)
    model = Recipe(learn_metric=kind, weights="softmax").fit(X, y)

    save(model, tmp_path / "model.knn")
    loaded = load(tmp_path / "model.knn")

    assert_array_equal(loaded.predict_proba(X + 0.1), model.predict_proba(X + 0.1))
    assert_array_equal(loaded.feature_importances_, model.feature_importances_)


def test_import_rejects_knots_that_do_not_match_the_components():
    fields = MetricLearner().fit(*make_xor(40, 0))._export_fields()

    with pytest.raises(ValueError, match="knot_offsets"):
        MetricLearner()._import_fields(fields | {"components": fields["components"][1:]})


@pytest.mark.parametrize(("name", "value"), [("kind", "linear"), ("n_components", 0), ("n_jobs", 0)])
def test_invalid_parameter_is_named_and_leaves_no_model(name, value):
    X, y = make_xor(20, 0)
    learner = MetricLearner().fit(X, y)

    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        learner.set_params(**{name: value}).fit(X, y)
    with pytest.raises(NotFittedError):
        learner.transform(X)
