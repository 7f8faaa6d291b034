import ast

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import f1_score, get_scorer
from sklearn.model_selection import (
    GroupKFold,
    RepeatedStratifiedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_predict,
)
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnkit import AutoKNN, Recipe, load, read, save
from knnkit.datasets import load_sample
from knnkit.scoring import PROBABILITY_SCORINGS, SCORINGS

TIME_COLUMNS = ["fit_seconds", "predict_seconds", "time_ratio"]


def assert_same_search(actual, expected):
    for name in ("results_", "evidence_"):
        assert_frame_equal(
            getattr(actual, name).drop(columns=TIME_COLUMNS, errors="ignore"),
            getattr(expected, name).drop(columns=TIME_COLUMNS, errors="ignore"),
            check_exact=True,
        )


def make_grid(row_count=90):
    """Return rows with few distinct values, so that ties and duplicates are common."""
    rng = np.random.default_rng(0)
    X = rng.integers(3, size=(row_count, 4)).astype(float)
    return X, (X[:, 0] + X[:, 1] + rng.integers(2, size=row_count)).astype(int) // 2


def make_subjects():
    """Return 6 similar rows for each of 40 subjects, whose labels are random, and each row's subject."""
    rng = np.random.default_rng(0)
    subjects = np.repeat(np.arange(40), 6)
    X = rng.normal(size=(40, 5))[subjects] + rng.normal(scale=0.05, size=(240, 5))
    return X, (rng.permutation(40) % 2)[subjects], subjects


def get_chosen_result(model):
    (result,) = model.results_[model.results_.chosen].itertuples()
    return result


@parametrize_with_checks([AutoKNN(cv=2)])
def test_auto_knn_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_results_equal_scores_of_separately_fitted_recipes(scoring):
    X, y = make_grid()
    y = (y == 2).astype(int)
    folds = list(GroupKFold(3).split(X, y, np.arange(len(y)) % 7))

    results = AutoKNN(cv=folds, scoring=scoring).fit(X, y).results_

    assert set(results.stage) == {"normalization", "metric", "metric learning"}
    for result in results.groupby("stage").sample(1, random_state=0).itertuples():
        class_weight = {"none": None, "balanced": "balanced"}.get(result.class_weight, result.class_weight)
        recipe = Recipe(
            normalize=result.normalize,
            learn_metric=None if result.learn_metric == "none" else result.learn_metric,
            n_neighbors=result.n_neighbors,
            metric=result.metric,
            weights=result.weights,
            temperature=result.temperature,
            class_weight=ast.literal_eval(class_weight) if "{" in result.class_weight else class_weight,
        )
        if scoring in PROBABILITY_SCORINGS:
            predictions = cross_val_predict(recipe, X, y, cv=folds, method="predict_proba")[:, 1]
        else:
            predictions = cross_val_predict(recipe, X, y, cv=folds)
        scorer = get_scorer(scoring)
        metric_params = {"average": "macro"} if scoring == "f1_macro" else {}
        assert result.score == pytest.approx(
            scorer._sign * scorer._score_func(y, predictions, **metric_params)
        )


def test_best_recipe_is_fitted_to_all_rows_after_a_search_on_a_sample():
    X, y = load_sample("wine")

    model = AutoKNN(max_rows=60).fit(X, y)

    chosen = get_chosen_result(model)
    assert 60 <= chosen.rows <= 63
    assert chosen.n_neighbors == model.best_recipe_.n_neighbors
    assert_array_equal(model.predict_proba(X), clone(model.best_recipe_).fit(X, y).predict_proba(X))
    assert f"{chosen.rows} of the 178" in " ".join(model.report().split())


def test_sample_keeps_a_class_with_one_row():
    X, y = make_grid(200)
    y[0] = 9

    model = AutoKNN(max_rows=40, scoring="balanced_accuracy").fit(X, y)

    assert model.results_.score.max() <= 0.75  # A class of one row is never predicted in its fold.


@pytest.mark.parametrize("params", [{}, {"max_rows": 50}, {"scoring": "balanced_accuracy"}])
def test_fit_ignores_row_order_storage_and_threads(params):
    X, y = make_grid()
    order = np.random.default_rng(1).permutation(len(y))

    shuffled = AutoKNN(n_jobs=1, **params).fit(sparse.csr_array(X[order]), y[order])

    assert_same_search(shuffled, AutoKNN(**params).fit(X, y))


def test_fit_ignores_class_names_and_column_order():
    X, y = load_sample("wine")
    renamed = y.map({"class_0": 9, "class_1": 2, "class_2": 5})

    reordered = AutoKNN(max_rows=100).fit(X[X.columns[::-1]], renamed)

    assert_same_search(reordered, AutoKNN(max_rows=100).fit(X, y))


def test_random_state_changes_the_folds():
    first = AutoKNN(random_state=3).fit(*make_grid())

    assert not first.results_.score.equals(AutoKNN(random_state=4).fit(*make_grid()).results_.score)


def test_folds_run_on_a_dask_cluster():
    distributed = pytest.importorskip("distributed")
    X, y = make_grid()

    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as client:
        with joblib.parallel_config(backend="dask"):
            model = AutoKNN().fit(X, y)
        assert client.cluster.scheduler.n_tasks >= 5

    assert_same_search(model, AutoKNN().fit(X, y))


def test_duplicated_noise_scores_at_chance():
    rng = np.random.default_rng(2)
    X = np.repeat(rng.normal(size=(200, 10)), 2, axis=0)
    y = np.repeat(rng.permutation(200) % 2, 2)

    assert AutoKNN().fit(X, y).results_.score.max() < 0.63


@pytest.mark.parametrize("params", [{}, {"max_rows": 150}, {"cv": GroupKFold(4)}])
def test_groups_keep_a_subject_in_one_fold(params):
    X, y, subjects = make_subjects()

    assert AutoKNN(**params).fit(X, y, groups=subjects).results_.score.max() < 0.8


def test_groups_default_to_those_of_the_file(tmp_path):
    X, y, subjects = make_subjects()
    pd.DataFrame(X).add_prefix("x").assign(subject=subjects, label=y).to_csv(tmp_path / "a.csv", index=False)
    data = read(tmp_path / "a.csv", group_column="subject")

    model = AutoKNN(max_rows=200).fit(data.X, data.y)

    assert_same_search(model, AutoKNN(max_rows=200).fit(data.X.to_numpy(), data.y, groups=subjects))
    assert "40 groups" in " ".join(model.report().split())


def test_times_give_contiguous_folds():
    X, y, subjects = make_subjects()

    assert AutoKNN(max_rows=200).fit(X, y, times=subjects).results_.score.max() < 0.8


def test_groups_of_the_wrong_length_raise_before_sampling():
    with pytest.raises(ValueError, match=r"groups.*\(90,\).*\(91,\)"):
        AutoKNN(max_rows=30).fit(*make_grid(), groups=np.arange(91))


@pytest.mark.parametrize(
    "cv",
    [TimeSeriesSplit(3), ShuffleSplit(1, random_state=0), RepeatedStratifiedKFold(n_splits=2, n_repeats=2)],
    ids=type,
)
def test_model_with_a_splitter_is_saved_and_loaded(cv, tmp_path):
    X, y = make_grid()
    model = AutoKNN(cv=cv).fit(X, y)

    save(model, tmp_path / "model.knn")

    assert_array_equal(load(tmp_path / "model.knn").predict(X), model.predict(X))


def test_loaded_model_has_the_same_report_and_predictions(tmp_path):
    X, y = load_sample("iris")
    y = np.where(y == "versicolor", "yes", "no")
    X = X.assign(town=["Oslo", "Bern"] * 75).mask(np.arange(750).reshape(150, 5) % 11 == 0)
    model = AutoKNN(scoring="f1").fit(X, y)

    save(model, tmp_path / "model.knn")
    loaded = load(tmp_path / "model.knn")

    assert_same_search(loaded, model)
    assert loaded.report() == model.report()
    assert "'yes'" in loaded.report()
    assert_array_equal(loaded.predict(X[X.columns[::-1]]), model.predict(X))


@pytest.mark.parametrize("scoring", ["f1", "f1_macro", "balanced_accuracy"])
def test_class_weight_is_tuned_for_a_rare_class(scoring):
    rng = np.random.default_rng(3)
    y = (np.arange(4000) % 12 == 0).astype(int)
    X = rng.normal(size=(4000, 2)) + y[:, None]

    tuned = AutoKNN(scoring=scoring).fit(X[:700], y[:700])

    unweighted = clone(tuned.best_recipe_).set_params(class_weight=None).fit(X[:700], y[:700])
    assert tuned.evidence_.loc["class weights", "used"]
    assert f1_score(y[700:], tuned.predict(X[700:])) > f1_score(y[700:], unweighted.predict(X[700:])) + 0.05


def test_explanations_are_those_of_the_best_recipe():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(150, 8))).add_prefix("x").add_prefix("r", axis=0)
    model = AutoKNN(cv=3).fit(X, X.x0 + X.x1 > 0)

    assert_array_equal(model.kneighbors(X[:3], 2), model.best_recipe_.kneighbors(X[:3], 2))
    assert_frame_equal(model.explain_predictions(X[:3]), model.best_recipe_.explain_predictions(X[:3]))
    assert_series_equal(model.feature_importances_, model.best_recipe_.feature_importances_)


@pytest.mark.parametrize(
    ("X", "y"),
    [
        pytest.param([[0], [1]], "ab", id="two rows"),
        pytest.param([[0, 7], [1, 7], [5, 7]], "abc", id="one row per class"),
        pytest.param([[0, 1], [1, 0], [5, 5]], "aaa", id="one class"),
        pytest.param(np.c_[np.r_[0:10, 50:60], np.ones(20)], "a" * 10 + "b" * 10, id="constant column"),
        pytest.param(
            np.c_[np.r_[0:10, 50:60] * 1e200, np.arange(20) * 1e-200], "a" * 10 + "b" * 10, id="extremes"
        ),
        pytest.param(
            pd.DataFrame({"size": np.r_[0:10, 50:60], "note": ["x"] + [None] * 19}),
            "a" * 10 + "b" * 10,
            id="nearly empty column",
        ),
    ],
)
def test_degenerate_data_is_predicted_correctly(X, y):
    model = AutoKNN().fit(X, list(y))

    assert "".join(model.predict(X)) == y
    assert model.report().startswith(f"Chosen: {model.best_recipe_}")


def test_identical_rows_predict_the_largest_class():
    assert AutoKNN().fit(np.ones((30, 3)), list("aab") * 10).predict([[1, 1, 1]]).tolist() == ["a"]


@pytest.mark.parametrize(
    ("name", "value"), [("scoring", "recall"), ("cv", 1), ("cv", "5"), ("max_rows", 0), ("n_jobs", 0)]
)
def test_invalid_parameter_is_named_and_leaves_no_model(name, value):
    model = AutoKNN().fit([[0], [1]], [0, 1])

    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        model.set_params(**{name: value}).fit(*make_grid())
    with pytest.raises(NotFittedError):
        model.report()


@pytest.mark.parametrize("method", ["predict", "predict_proba", "kneighbors", "explain_predictions"])
def test_leave_one_out_raises(method):
    with pytest.raises(ValueError, match="X=None"):
        getattr(AutoKNN().fit([[0], [1]], [0, 1]), method)(None)
