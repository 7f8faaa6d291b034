import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline

from knnkit import Recipe, read
from knnkit.evaluation import CrossValidator, Vote
from tests.samples import make_blobs


@pytest.fixture
def validator():
    return CrossValidator(*make_blobs()[:2])


def predict_separately(recipe, validator, method):
    return cross_val_predict(recipe, *make_blobs()[:2], cv=validator.folds, method=method)[
        validator.test_rows
    ]


@pytest.mark.parametrize("vote", [Vote(), Vote("softmax", 0.3), Vote("distance", class_weight="balanced")])
def test_search_answers_any_vote_as_a_separate_fit(validator, vote):
    recipe = Recipe(n_neighbors=4, **vote._asdict())

    neighbors = validator.search(Recipe(), max_k=9)

    labels = validator.classes[neighbors.predict_codes([1, 4, 9], vote)[1]]
    assert_array_equal(labels, predict_separately(recipe, validator, "predict"))
    assert_allclose(
        neighbors.predict_probabilities(4, vote), predict_separately(recipe, validator, "predict_proba")
    )


def test_search_takes_a_recipe_per_fold(validator):
    X, y, _, _ = make_blobs()
    recipes = [Recipe(n_neighbors=k, normalize="none" if k % 2 else "std") for k in range(1, 6)]

    codes = validator.search(recipes).predict(recipes)

    expected = [
        recipe.fit(X[train], y[train]).predict(X[test])
        for recipe, (train, test) in zip(recipes, validator.folds, strict=True)
    ]
    assert_array_equal(validator.classes[codes], np.concatenate(expected))


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"n_neighbors": 9, "weights": "softmax", "temperature": 2, "class_weight": "balanced"}, True),
        ({"n_neighbors": 10}, False),
        ({"prune": True}, False),
    ],
)
def test_can_answer_only_changes_of_the_vote(validator, params, expected):
    assert validator.search(Recipe(), max_k=9).can_answer(Recipe(**params)) == expected


def test_predict_codes_rejects_k_beyond_the_search(validator):
    with pytest.raises(ValueError, match=r"at most 5.*n_neighbors=6"):
        validator.search(Recipe()).predict_codes([6], Vote())


def test_search_many_on_the_first_folds_gives_a_prefix(validator):
    (partial,) = validator.search_many([Recipe()], fold_count=2)

    codes = partial.predict(Recipe())

    assert_array_equal(codes, validator.search(Recipe()).predict(Recipe())[: validator.fold_stops[1]])
    assert validator.make_scorer("accuracy", 2).compute_score(codes) == np.mean(
        codes == validator.y_true[:48]
    )


def test_search_many_returns_the_error_of_an_invalid_recipe(validator):
    error, neighbors = validator.search_many([Recipe(select=99), Recipe()])

    assert "99" in str(error)
    assert len(neighbors.folds) == 5


def test_probabilities_are_zero_for_a_class_that_a_fold_lacks():
    validator = CrossValidator(np.arange(9.0)[:, None], list("abbbbcccc"), cv=3)

    for result in validator.predict([Recipe(n_neighbors=1), DummyClassifier()], probabilities=True):
        assert result.probabilities[validator.y_true == 0, 0].tolist() == [0]
        assert_allclose(result.probabilities.sum(axis=1), 1)


def test_predict_passes_the_groups_of_a_fold_to_a_model_that_takes_them():
    group_counts = []

    class GroupedClassifier(DummyClassifier):
        def fit(self, X, y, groups=None):
            group_counts.append(len(set(groups)))
            return super().fit(X, y)

    CrossValidator(*make_blobs()[:2], groups=np.arange(120) % 10).predict(
        [GroupedClassifier(), DummyClassifier()]
    )

    assert group_counts == [8] * 5


def test_fit_folds_keeps_the_feature_names_of_a_sparse_file(tmp_path):
    (tmp_path / "a.svm").write_text("".join(f"{row % 2} 1:{row} 7:{row % 2 + 1}\n" for row in range(20)))
    data = read(tmp_path / "a.svm")

    models = CrossValidator(data.X, data.y).fit_folds(Recipe(select=1))

    assert [model.selected_columns_ for model in models] == [["7"]] * 5


def test_predict_gives_a_foreign_model_the_original_container():
    texts = [f"{word} number{row}" for row, word in enumerate(["good", "bad"] * 10)]
    validator = CrossValidator(texts, np.arange(20) % 2)

    (result,) = validator.predict([make_pipeline(TfidfVectorizer(), Recipe())])

    assert_array_equal(result.codes, validator.y_true)


def test_folds_share_the_column_types_of_the_whole_table():
    # Only the last value shows that the day comes first, and one fold does not train on it.
    days = [*range(1, 13), 25]
    X = pd.DataFrame({"born": [f"{day:02}/03/1990" for day in days]})
    validator = CrossValidator(X, np.arange(13) % 2)

    for fold_index, (train, _) in enumerate(validator.folds):
        assert validator.get_fold(fold_index).X["born"].dt.day.tolist() == [days[row] for row in train]


@pytest.mark.parametrize("method", ["search", "search_many", "predict"])
def test_a_category_that_a_fold_lacks_does_not_warn(method):
    X = pd.DataFrame({"town": [*["Oslo", "Bern"] * 10, "Graz"], "age": np.arange(21.0)})
    validator = CrossValidator(X, np.arange(21) % 2)

    with warnings.catch_warnings(record=True, action="always") as caught:
        getattr(validator, method)(Recipe() if method == "search" else [Recipe()])

    assert caught == []
