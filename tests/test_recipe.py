import copy
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnkit import (
    Bootstrapper,
    FeatureScaler,
    ForwardSelector,
    HashReducer,
    KNNClassifier,
    MetricLearner,
    OutlierPruner,
    Recipe,
    read,
)
from knnkit.datasets import make_word_counts
from knnkit.recipe.steps import STEPS
from tests.samples import make_blobs, make_people

X_TRAIN, Y_TRAIN, X_TEST, Y_TEST = make_blobs()


def make_noisy_people():
    X, y = make_people()
    y.loc["p7"] = "no" if y["p7"] == "yes" else "yes"
    return X, y


@parametrize_with_checks([Recipe()])
def test_recipe_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_constructor_rejects_unknown_keyword():
    with pytest.raises(TypeError, match="'selection'"):
        Recipe(selection=3)


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_step_table_offers_only_valid_choices(step):
    for _, argument in step.make_choices(3):
        step.check_argument(argument)
        assert type(step.make_estimator(argument, metric="cosine")).__name__ == step.class_name


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_predict_proba_equals_manually_chained_steps(metric, container):
    reducer = HashReducer(3, output="projections")
    model = Recipe(
        normalize="maxabs",
        select=4,
        learn_metric="diagonal",
        reduce=reducer,
        prune=True,
        bootstrap=3,
        metric=metric,
    ).fit(container(X_TRAIN), Y_TRAIN)

    X, y, queries = X_TRAIN, Y_TRAIN, X_TEST
    for step in (
        FeatureScaler("maxabs"),
        ForwardSelector(4, metric=metric),
        MetricLearner("diagonal"),
        reducer,
    ):
        X = step.fit_transform(X, y)
        queries = step.transform(queries)
    for step in OutlierPruner(metric=metric), Bootstrapper(3, metric=metric):
        X, y = step.fit_resample(X, y)
    expected = KNNClassifier(metric=metric).fit(X, y).predict_proba(queries)

    assert list(model.steps_) == ["encode", "normalize", *STEPS, "classify"]
    assert_allclose(model.predict_proba(container(X_TEST)), expected)


def test_str_of_unfitted_recipe_shows_auto():
    assert str(Recipe()) == "normalize auto, 5-NN, auto metric, uniform votes"


@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csr_array.toarray])
def test_str_shows_auto_choices_for_word_counts(container):
    X, y = make_word_counts(100, 3000, random_state=0)

    model = Recipe().fit(container(sparse.csr_array(X)), y)

    assert str(model) == "normalize tfidf (auto), 5-NN, cosine (auto), uniform votes"


def test_auto_metric_is_euclidean_for_table_with_many_categories():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"age": rng.integers(18, 80, 3000), "town": [f"t{i % 1200}" for i in range(3000)]})

    model = Recipe().fit(table, table["age"] > 50)

    assert (model.normalize_, model.metric_) == ("std", "euclidean")


def test_repr_is_one_line_that_rebuilds_the_recipe():
    selector = ForwardSelector(3, objective="balanced_accuracy", floating=True, metric="manhattan")
    recipe = Recipe(select=selector, prune=OutlierPruner(max_rounds=1), bootstrap=4, class_weight="balanced")

    assert "\n" not in str(recipe) + repr(recipe)
    assert str(eval(repr(recipe))) == str(recipe)


@pytest.mark.parametrize(
    ("params", "expected_metric"),
    [
        ({"reduce": 32}, "hamming"),
        ({"reduce": 32, "p": np.inf}, "hamming"),
        ({"reduce": 32, "bootstrap": 3}, "manhattan"),
        ({"reduce": 32, "metric": "cosine"}, "cosine"),
        ({"reduce": HashReducer(4, output="projections")}, "euclidean"),
        ({"learn_metric": "full"}, "euclidean"),
    ],
)
def test_auto_metric_follows_the_steps(params, expected_metric):
    model = Recipe(**params).fit(X_TRAIN, Y_TRAIN)

    assert model.metric_ == expected_metric
    assert model.score(X_TEST, Y_TEST) > 0.5


@pytest.mark.parametrize("p", [1, 3])
def test_p_applies_under_the_default_metric(p):
    distances, rows = Recipe(normalize="none", p=p).fit(X_TRAIN, Y_TRAIN).kneighbors(X_TEST, 1)

    assert_allclose(distances[:, 0], np.linalg.norm(X_TRAIN[rows[:, 0]] - X_TEST, p, axis=1))


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"p": 3}, "minkowski p 3"),
        ({"p": 3, "learn_metric": "full"}, "minkowski p 3"),
        ({"p": 3, "reduce": 32}, "hamming (auto)"),
        ({"p": 1, "metric": "euclidean"}, "minkowski p 1"),
        ({"p": 3, "metric": "cosine"}, "cosine"),
        ({"p": 1, "metric": "l2"}, "l2"),
    ],
)
def test_str_shows_p_only_where_it_applies(params, expected):
    assert f"5-NN, {expected}, uniform" in str(Recipe(**params).fit(X_TRAIN, Y_TRAIN))


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"select": 2, "learn_metric": "diagonal", "prune": True}, [0, 1]),
        ({"learn_metric": "full"}, None),
        ({"learn_metric": LinearDiscriminantAnalysis()}, None),
        ({"reduce": 8}, None),
    ],
)
def test_get_source_columns_is_none_after_a_step_that_mixes_columns(params, expected):
    assert Recipe(**params).fit(X_TRAIN[:, :2], Y_TRAIN).get_source_columns() == expected


def test_fit_clones_configured_steps_and_resolves_only_their_auto_metric():
    pruner = OutlierPruner()

    model = Recipe(prune=pruner, bootstrap=Bootstrapper(metric="auto"), metric="cosine").fit(X_TRAIN, Y_TRAIN)

    assert model.steps_["prune"].metric == "euclidean"
    assert model.steps_["bootstrap"].metric == "cosine"
    assert not hasattr(pruner, "history_")


@pytest.mark.parametrize("transform_output", ["default", "pandas"])
def test_fitted_attributes_use_column_names_and_index_labels(transform_output):
    X, y = make_noisy_people()

    with config_context(transform_output=transform_output):
        model = Recipe(select=1, prune=True).fit(X, y)
        assert model.score(X, y) == 59 / 60

    assert model.selected_columns_ == ["town=Oslo"]
    assert model.suspects_["label"].to_dict() == {"p7": y["p7"]}
    assert model.text_columns_ == ["town"]


@pytest.mark.parametrize("fixed", ["height", ["height"], [2]])
def test_fixed_takes_input_names_and_positions(fixed):
    model = Recipe(select=ForwardSelector(2, fixed=fixed)).fit(*make_people())

    assert model.selected_columns_ == ["height", "town=Oslo"]


@pytest.mark.parametrize("column", ["weight", 3, "town=Rome"])
def test_fixed_rejects_unknown_column(column):
    with pytest.raises(ValueError, match=f"fixed.*{column!r}"):
        Recipe(select=ForwardSelector(2, fixed=[column])).fit(*make_people())


def test_selected_columns_of_libsvm_file_are_its_indices(tmp_path):
    path = tmp_path / "rows.svm"
    path.write_text("".join(f"{i % 2} 1:{i % 3} 3:{i % 2}\n" for i in range(30)))
    data = read(path)

    assert Recipe(select=1).fit(data.X, data.y).selected_columns_ == ["3"]
    assert Recipe(select=ForwardSelector(1, fixed="1")).fit(data.X, data.y).selected_columns_ == ["1"]


@pytest.mark.parametrize("params", [{"learn_metric": "diagonal"}, {"learn_metric": "full", "select": 2}])
def test_feature_importances_report_a_categorical_column_whole(params):
    importances = Recipe(**params).fit(*make_people()).feature_importances_

    assert importances.index.tolist() == ["age", "town", "height"]
    assert importances.idxmax() == "town"
    assert importances.sum() == pytest.approx(1)


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas])
def test_predict_matches_columns_by_name(container):
    X, y = make_people()
    model = Recipe().fit(container(X), y.to_numpy())

    reordered = container(X[X.columns[::-1]].assign(extra=1))

    assert_array_equal(model.predict_proba(reordered), model.predict_proba(X))


def test_leave_one_out_equals_that_of_the_classifier():
    expected = KNNClassifier().fit(FeatureScaler().fit_transform(X_TRAIN), Y_TRAIN).predict()

    assert_array_equal(Recipe().fit(X_TRAIN, Y_TRAIN).predict(), expected)


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("select", 2),
        ("learn_metric", "diagonal"),
        ("reduce", LinearDiscriminantAnalysis()),
        ("prune", True),
        ("bootstrap", 3),
    ],
)
def test_leave_one_out_is_rejected_after_a_step_that_used_labels(name, argument):
    model = Recipe(**{name: argument}).fit(X_TRAIN, Y_TRAIN)

    with pytest.raises(ValueError, match=f"X=None.*{name}"):
        model.predict_proba()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("normalize", "z"),
        ("select", "many"),
        ("select", True),
        ("select", 0.5),
        ("select", ForwardSelector),
        ("learn_metric", 2),
        ("reduce", -1),
        ("prune", 3),
        ("prune", "no"),
        ("bootstrap", True),
        ("metric", "l3"),
        ("weights", "similarity"),
        ("n_neighbors", 0),
        ("p", 0.5),
        ("algorithm", "faiss"),
    ],
)
def test_fit_names_invalid_parameter_and_leaves_model_unfitted(name, value):
    model = Recipe().fit(X_TRAIN, Y_TRAIN).set_params(**{name: value})

    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        model.fit(X_TRAIN, Y_TRAIN)
    with pytest.raises(NotFittedError):
        model.predict(X_TRAIN)


@pytest.mark.parametrize(
    "params", [{"n_neighbors": 80}, {"weights": "softmax", "temperature": 0.1}, {"class_weight": {"a": 9}}]
)
def test_set_params_applies_vote_parameters_to_fitted_model(params):
    expected = Recipe(**params).fit(X_TRAIN, Y_TRAIN)

    model = Recipe().fit(X_TRAIN, Y_TRAIN).set_params(**params)

    assert str(model) == str(expected)
    assert_array_equal(model.predict_proba(X_TEST), expected.predict_proba(X_TEST))


def test_str_keeps_fitted_values_of_parameters_that_need_refitting():
    model = Recipe(select=ForwardSelector(2)).fit(X_TRAIN, Y_TRAIN)
    expected = str(model)

    model.set_params(metric="cosine", prune=True, select__n_features=4)

    assert str(model) == expected


def test_set_params_leaves_shallow_copies_unchanged():
    model = Recipe().fit(X_TRAIN, Y_TRAIN)

    copy.copy(model).set_params(n_neighbors=9)

    assert model.classifier_.n_neighbors == 5


def test_kneighbors_gives_positions_in_training_rows_after_pruning():
    model = Recipe(normalize="none", prune=True).fit(X_TRAIN, Y_TRAIN)

    distances, rows = model.kneighbors(X_TEST, 3)

    assert len(model.classifier_.labels_) < len(X_TRAIN)
    assert_allclose(distances, np.linalg.norm(X_TRAIN[rows] - X_TEST[:, None], axis=2))


@pytest.mark.parametrize("params", [{}, {"prune": True, "bootstrap": Bootstrapper(3, mode="append")}])
def test_explain_predictions_names_voters_by_training_index(params):
    X, y = make_noisy_people()

    voters = Recipe(**params).fit(X, y).explain_predictions(X[:9])

    assert voters.columns.tolist() == ["query", "train_row", "label", "distance", "vote"]
    assert voters["label"].tolist() == y[voters["train_row"]].tolist()


def test_explain_predictions_votes_add_up_to_predict_proba():
    model = Recipe(weights="distance", class_weight="balanced", bootstrap=2).fit(X_TRAIN, Y_TRAIN)

    votes = model.explain_predictions(X_TEST).pivot_table("vote", "query", "label", "sum", fill_value=0)

    assert_allclose(votes, model.predict_proba(X_TEST), atol=1e-9)


@pytest.mark.parametrize(
    "index",
    [pd.Index(range(2**60, 2**60 + 151)), pd.MultiIndex.from_product([["site"], range(151)])],
    ids=["integers", "tuples"],
)
def test_explain_predictions_leaves_train_row_missing_only_in_large_tie(index):
    X = pd.DataFrame({"x": [0.0] * 150 + [1.0]}, index)
    model = Recipe(n_neighbors=2).fit(X, [0] * 150 + [1])

    train_rows = model.explain_predictions(X[-1:])["train_row"]

    assert train_rows[0] == index[-1]
    assert train_rows.isna().tolist() == [False, True]


def test_predict_ignores_row_order_through_scaling_pruning_and_bootstrapping():
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(5000, 3)) * [0.1, 0.7, 1e3]
    y = (X[:, 0] * 10 + rng.normal(size=5000) > 1).astype(int)
    queries = np.vstack([np.unique(X, axis=0), rng.random((50, 3)) * [0.2, 1.4, 2e3]])
    recipe = Recipe(normalize="std", prune=True, bootstrap=5)
    expected = recipe.fit(X, y).predict(queries)
    assert len(recipe.classifier_.labels_) < 5000

    for _ in range(3):
        order = rng.permutation(5000)
        assert_array_equal(recipe.fit(X[order], y[order]).predict(queries), expected)


def test_pickled_model_is_unaffected_by_editing_training_rows():
    X = X_TRAIN.copy()
    model = Recipe(normalize="none").fit(X, Y_TRAIN)
    expected = model.predict(X_TEST)

    X[:] = 0

    assert_array_equal(pickle.loads(pickle.dumps(model)).predict(X_TEST), expected)


def test_recipe_works_in_text_pipeline():
    texts = ["the cat purrs", "a cat naps", "the dog barks", "a dog digs"]

    model = make_pipeline(TfidfVectorizer(), Recipe(n_neighbors=1)).fit(texts, list("ccdd"))

    assert model.predict(["my dog barks", "my cat naps"]).tolist() == ["d", "c"]


def test_grid_search_sets_parameters_of_steps():
    search = GridSearchCV(Recipe(prune=OutlierPruner()), {"prune__n_neighbors": [1, 5]}, cv=2)

    search.fit(pd.DataFrame(X_TRAIN), Y_TRAIN)

    assert search.best_estimator_.steps_["prune"].n_neighbors == search.best_params_["prune__n_neighbors"]
