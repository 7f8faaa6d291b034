import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from knnkit import ForwardSelector, KNNClassifier, Recipe, compare, experiments, read
from knnkit.datasets import BAYES_ERRORS, load_sample
from tests.samples import make_people


@pytest.fixture
def timed_dataset(tmp_path):
    """A file of 40 rows in order of time, whose label follows a drifting feature."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "time": pd.date_range("2026-01-01 08:30", periods=40, freq="7h"),
            "level": (np.arange(40) + rng.random(40)).round(2),
            "label": np.where(np.arange(40) // 4 % 2, "high", "low"),
        }
    )
    table.to_csv(tmp_path / "timed.csv", index=False)
    return read(tmp_path / "timed.csv")


@pytest.mark.parametrize("normalize", ["auto", "std", "minmax", "none"])
def test_as_numbers_equals_rows_that_recipe_searches(normalize):
    X, y = make_people()
    X = X.assign(constant=3.0, is_member=np.arange(len(X)) < 5)

    rows = experiments.as_numbers(X, normalize)

    assert_allclose(rows, Recipe(normalize=normalize).fit(X, y).transform_queries(X))
    assert rows.index.equals(X.index)


@pytest.mark.parametrize(("first_index", "expected"), [(1, ["7", "1"]), (0, ["7", "0"])])
def test_get_feature_names_gives_libsvm_indices_after_sampling(first_index, expected, tmp_path):
    path = tmp_path / "rows.svm"
    path.write_text("".join(f"{row % 2} {first_index}:{row} 7:{9 * row}\n" for row in range(1, 9)))
    data = read(path)
    X, _ = experiments.sample_rows(data.X, data.y, 4)

    columns = experiments.distance_shares(experiments.as_numbers(X, "none")).index

    assert experiments.get_feature_names(X, columns) == expected


def test_get_feature_names_keeps_names():
    assert experiments.get_feature_names(make_people()[0], ["town=Oslo", "age"]) == ["town=Oslo", "age"]


def test_hold_out_stratifies_and_keeps_every_row():
    (X_train, _), (X_test, y_test) = experiments.hold_out(*load_sample("iris"))

    assert sorted([*X_train.index, *X_test.index]) == list(range(150))
    assert y_test.value_counts().tolist() == [10, 10, 10]


def test_hold_out_tests_latest_rows_of_timed_file(timed_dataset):
    _, (X_test, _) = experiments.hold_out(timed_dataset.X, timed_dataset.y)

    assert X_test.index.tolist() == list(range(32, 40))


@pytest.mark.parametrize(("max_rows", "expected_class_size"), [(120, 40), (1000, 50)])
def test_sample_rows_stratifies_up_to_max_rows(max_rows, expected_class_size):
    X, y = experiments.sample_rows(*load_sample("iris"), max_rows)

    assert y.value_counts().tolist() == [expected_class_size] * 3
    assert X.index.is_unique


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_distance_shares_match_all_pairs_and_omit_constant_column(container):
    rows = np.random.default_rng(0).random((20, 4)) * [1, 0, 5, 2] + [0, 7, 0, 0]
    squared_differences = ((rows[:, None] - rows) ** 2).sum(axis=(0, 1))

    fractions = experiments.distance_shares(container(rows))

    assert fractions.index.tolist() == [2, 3, 0]
    assert_allclose(fractions, squared_differences[[2, 3, 0]] / squared_differences.sum())


def test_error_by_size_approaches_bayes_error():
    errors = experiments.error_by_size({"k": Recipe(n_neighbors=15)}, "I-I", [8, 1000], draws=5)["k"]

    assert errors[8] > errors[1000] == pytest.approx(BAYES_ERRORS["I-I"], abs=0.025)


def test_accuracy_under_noise_changes_only_training_labels():
    recipes = {"plain": Recipe(), "pruned": Recipe(prune=True)}

    accuracies = experiments.accuracy_under_noise(recipes, *load_sample("breast_cancer"), [0, 1])

    assert_allclose(accuracies.loc[1], 1 - accuracies.loc[0])  # Two classes, with every label swapped.


def test_accuracy_under_noise_uses_folds_of_compare(timed_dataset):
    recipes = {"1-NN": Recipe(n_neighbors=1)}

    accuracies = experiments.accuracy_under_noise(recipes, timed_dataset.X, timed_dataset.y, [0])

    assert_allclose(accuracies.loc[0], compare(recipes, timed_dataset.X, timed_dataset.y)["score"])


def test_selection_scores_match_compare_on_new_rows():
    X, y = load_sample("iris")
    expected = compare([Recipe(select=ForwardSelector(count)) for count in (1, 2, 3)], X, y)["score"]

    assert_allclose(experiments.selection_scores(X, y, 3)["new rows"], expected)


def test_selection_scores_stop_at_feature_count_of_narrowest_fold():
    X, y = make_people(20)
    X.loc["p0", "town"] = "Riga"  # The fold that tests this row has one feature fewer.
    feature_count = experiments.as_numbers(X).shape[1]

    scores = experiments.selection_scores(X, y, feature_count)

    assert scores.index.tolist() == list(range(1, feature_count))


@pytest.mark.parametrize("algorithm", ["spill_tree", "lsh"])
def test_search_quality_matches_neighbors_found(algorithm):
    X = np.random.default_rng(0).normal(size=(1000, 6))
    train, test = experiments.hold_out(X, X[:, 0] > 0)
    model = KNNClassifier(algorithm=algorithm, target_recall=0.7).fit(*train)
    neighbors = model.kneighbors(test[0])[1]
    exact_neighbors = KNNClassifier().fit(*train).kneighbors(test[0])[1]
    expected_recall = (neighbors[:, :, None] == exact_neighbors[:, None]).any(axis=2).mean()

    quality = experiments.search_quality(model, *test)

    assert quality["recall"] == pytest.approx(expected_recall)
    assert quality["accuracy"] == model.score(*test)
    assert 0 < quality["rows examined"] < 1
