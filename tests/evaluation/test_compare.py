import joblib
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    GroupKFold,
    RepeatedStratifiedKFold,
    ShuffleSplit,
    TimeSeriesSplit,
    cross_val_predict,
    cross_val_score,
)

from knnkit import FeatureScaler, Recipe, compare, read
from knnkit.evaluation.folds import make_folds
from tests.samples import make_blobs, make_people

SCORE_COLUMNS = ["score", "low", "high", "gain", "gain_low", "gain_high"]


def make_subjects():
    """Return 10 similar rows for each of 40 subjects, whose labels are random."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), 10)
    X = rng.normal(size=(40, 5))[groups] + 0.05 * rng.normal(size=(400, 5))
    return X, rng.permutation(40)[groups] % 2, groups


def get_interval_width(table):
    return (table["high"] - table["low"]).item()


def test_compare_equals_separate_cross_validation():
    X, y, _, _ = make_blobs()
    models = [
        Recipe(normalize="none"),
        Recipe(select=3, prune=True),
        DummyClassifier(),
        Recipe(n_neighbors=9),
    ]

    table = compare(models, X, y)

    expected = np.array(
        [np.mean(cross_val_predict(model, X, y, cv=make_folds(X, y)) == y) for model in models]
    )
    assert table["score"].tolist() == expected.tolist()
    assert table["gain"].to_numpy() == pytest.approx(expected - expected[0])
    assert table.eval("low < score < high and gain_low <= gain <= gain_high and fit_seconds > 0").all()


def test_compare_names_rows_by_recipe_and_leaves_the_recipes_unfitted():
    recipe = Recipe(normalize="none")

    assert compare([recipe], *make_blobs()[:2]).index.tolist() == [str(recipe)]
    assert not hasattr(recipe, "steps_")


@pytest.mark.parametrize("model", [Recipe(), LogisticRegression(max_iter=1000)], ids=["recipe", "other"])
@pytest.mark.parametrize(
    "scoring", ["balanced_accuracy", "f1", "f1_macro", "roc_auc", "average_precision", "neg_log_loss"]
)
def test_compare_on_test_rows_equals_scikit_learn(scoring, model):
    X, y, queries, y_true = make_blobs()
    expected = metrics.get_scorer(scoring)(model.fit(X, y == "a"), queries, y_true == "a")

    table = compare([model], X, y == "a", test=(queries, y_true == "a"), scoring=scoring)

    assert table["score"].item() == pytest.approx(expected)


def test_compare_scores_and_names_the_rarer_class():
    X, y, _, _ = make_blobs()
    y = np.where(y == "a", "fraud", "valid")
    y_pred = cross_val_predict(Recipe(), X, y, cv=make_folds(X, y))

    table = compare([Recipe()], X, y, scoring="f1")

    assert table["score"].item() == pytest.approx(metrics.f1_score(y, y_pred, pos_label="fraud"))
    assert table.attrs["positive_class"] == "fraud"
    assert "fraud" in table.to_string()


def test_compare_fits_a_shared_step_once_per_fold(monkeypatch):
    scalers = []
    fit_transform = FeatureScaler.fit_transform

    def record_fit(scaler, *arguments):
        scalers.append(scaler)
        return fit_transform(scaler, *arguments)

    monkeypatch.setattr(FeatureScaler, "fit_transform", record_fit)

    compare(
        [Recipe(), Recipe(prune=True), Recipe(bootstrap=3), Recipe(metric="cosine")], *make_blobs()[:2], cv=3
    )

    assert len(scalers) == 3


def test_compare_scores_selection_on_noise_at_chance():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 500))
    y = rng.permutation(100) % 2

    assert compare([Recipe(select=5)], X, y)["score"].item() == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("copies_share_labels", [True, False])
def test_compare_scores_duplicated_noise_at_chance(copies_share_labels):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4)).repeat(2, axis=0)
    y = rng.integers(2, size=300).repeat(2) if copies_share_labels else np.arange(600) % 2

    assert compare([Recipe(n_neighbors=1)], X, y)["score"].item() == pytest.approx(0.5, abs=0.08)


def test_compare_gives_the_true_score_where_copies_arise_by_chance():
    X = np.random.default_rng(0).integers(3, size=(600, 3))

    assert compare([Recipe()], X, X.sum(axis=1) % 2)["score"].item() == 1


def test_compare_with_groups_does_not_recognize_subjects():
    X, y, groups = make_subjects()

    grouped = compare([Recipe()], X, y, groups=groups)

    assert compare([Recipe()], X, y)["score"].item() > 0.95
    assert grouped["low"].item() < 0.5 < grouped["high"].item()


def test_compare_with_groups_resamples_groups():
    X, y, groups = make_subjects()
    folds = list(GroupKFold().split(X, y, groups))

    grouped = compare([Recipe()], X, y, cv=GroupKFold(), groups=groups)

    assert get_interval_width(grouped) > 2 * get_interval_width(compare([Recipe()], X, y, cv=folds))


def test_compare_uses_the_group_column_of_a_file(tmp_path):
    X, y, groups = make_subjects()
    pd.DataFrame(X, columns=list("abcde")).assign(subject=groups, label=y).to_csv(
        tmp_path / "a.csv", index=False
    )
    data = read(tmp_path / "a.csv", group_column="subject")

    table = compare([Recipe()], data.X, data.y)

    expected = compare([Recipe()], data.X.to_numpy(), y, groups=groups)
    pd.testing.assert_frame_equal(table[SCORE_COLUMNS], expected[SCORE_COLUMNS])


def test_compare_reports_a_fallback_from_blocks_of_time(capsys, monkeypatch):
    monkeypatch.delenv("KNNKIT_QUIET", raising=False)

    table = compare([Recipe()], make_blobs()[0], np.arange(120) < 10, times=np.arange(120))

    assert table.attrs["notes"][0] in capsys.readouterr().err


@pytest.mark.parametrize(
    "cv",
    [
        TimeSeriesSplit(3),
        RepeatedStratifiedKFold(n_repeats=2, random_state=0),
        ShuffleSplit(8, random_state=0),
    ],
    ids=lambda cv: type(cv).__name__,
)
def test_compare_follows_any_splitter(cv):
    X, y, _, _ = make_blobs()

    assert compare([Recipe()], X, y, cv=cv)["score"].item() == pytest.approx(
        cross_val_score(Recipe(), X, y, cv=cv).mean()
    )


def test_compare_does_not_narrow_the_interval_by_repeating_folds():
    X, y, _, _ = make_blobs()
    folds = make_folds(X, y)

    repeated = compare([Recipe()], X, y, cv=folds * 4)

    assert 1 <= get_interval_width(repeated) / get_interval_width(compare([Recipe()], X, y, cv=folds)) < 1.03


def test_compare_does_not_narrow_the_interval_by_repeating_shuffles():
    X, y, _, _ = make_blobs()

    table = compare(
        [Recipe(n_neighbors=1)], X, y, cv=RepeatedStratifiedKFold(n_splits=2, n_repeats=6, random_state=0)
    )

    single_test_width = np.ptp(
        stats.binomtest(round(120 * table["score"].item()), 120).proportion_ci(method="wilson")
    )
    assert get_interval_width(table) == pytest.approx(single_test_width, rel=0.03)


def test_compare_ignores_row_order_and_class_names():
    X, y = make_people()
    y.iloc[::4] = "maybe"
    recipes = [Recipe(), Recipe(prune=True, bootstrap=3)]

    table = compare(recipes, X[::-1], y.map({"yes": 0, "no": 2, "maybe": 1})[::-1])

    pd.testing.assert_frame_equal(table[SCORE_COLUMNS], compare(recipes, X, y)[SCORE_COLUMNS])


def test_compare_counts_a_class_of_one_row_as_wrong():
    X = [[0], [1], [2], [3], [20], [21], [22], [23], [99]]

    assert compare([Recipe(n_neighbors=1)], X, list("aaaabbbbc"))["score"].item() == 8 / 9


def test_compare_counts_unknown_test_labels_as_wrong_and_skips_missing_ones():
    test = [[0], [9], [9], [0]], [0, "other", None, 0]

    assert (
        compare([Recipe(n_neighbors=1)], [[0], [1], [8], [9]], [0, 0, 1, 1], test=test)["score"].item()
        == 2 / 3
    )


def test_compare_runs_folds_through_joblib():
    batch_sizes = []

    class CountingBackend(joblib.parallel.ThreadingBackend):
        def batch_completed(self, batch_size, duration):
            batch_sizes.append(batch_size)

    X, y, _, _ = make_blobs()
    recipes = [Recipe(), Recipe(prune=True)]

    with joblib.parallel_config(CountingBackend(), n_jobs=2):
        table = compare(recipes, X, y)

    assert sum(batch_sizes) == 5
    pd.testing.assert_frame_equal(table[SCORE_COLUMNS], compare(recipes, X, y)[SCORE_COLUMNS])


def test_compare_accepts_a_small_numpy_integer_as_n_neighbors():
    recipes = [Recipe(n_neighbors=3), Recipe(n_neighbors=np.uint8(3))]

    assert compare(recipes, *make_blobs()[:2])["gain"].tolist() == [0, 0]


def test_compare_accepts_a_weight_for_a_class_of_one_row():
    X = np.random.default_rng(0).normal(size=(41, 3))
    y = np.repeat(["a", "b", "c"], [25, 15, 1])
    recipes = [Recipe(class_weight=weights) for weights in ({"a": 1, "b": 1, "c": 9}, {"c": 9})]

    assert compare(recipes, X, y)["score"].nunique() == 1


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"recipes": []}, r"recipes .*\[\]"),
        ({"recipes": [Recipe(class_weight={"z": 9})]}, "class_weight .*'z'"),
        ({"recipes": [Recipe(), Recipe(n_neighbors=0)]}, "n_neighbors=0"),
        ({"scoring": "recall"}, "scoring='recall'"),
        ({"scoring": "roc_auc", "test": (np.zeros((2, 6)), ["a", "a"])}, "scoring='roc_auc'"),
        ({"test": np.zeros((2, 6))}, "test .*ndarray"),
        ({"test": (np.zeros((3, 6)), ["a"])}, "test .*3 rows and 1 labels"),
        ({"test": (np.zeros((1, 6)), [None])}, "test .*no label"),
        ({"test": (np.zeros((1, 6)), [1])}, "integer in test and string in y"),
    ],
)
def test_compare_rejects_invalid_parameters(params, message):
    X, y, _, _ = make_blobs()

    with pytest.raises(ValueError, match=message):
        compare(**{"recipes": [Recipe()], "X": X, "y": y} | params)
