import base64
import html
import io
import re

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import sparse

from knnkit import AutoKNN, Recipe, write_libsvm
from knnkit.datasets import load_sample
from knnkit.evaluation.folds import make_folds
from knnkit.widgets import workbench


def open_inspector(*data, **options):
    bench = workbench(*data, **options)
    bench.view = "Inspector"
    assert bench.error is None
    return bench, bench.views["Inspector"]


def read_table(view):
    """Return the Inspector's table as text. Its first row is the inspected row."""
    headings, *rows = (
        [html.unescape(re.sub("<.*?>", "", cell)).strip() for cell in re.findall("<t[dh]>(.*?)</t[dh]>", row)]
        for row in re.findall("<tr>(.*?)</tr>", view.text.value)
    )
    return pd.DataFrame(rows, columns=headings[: len(rows[0])])


def read_voters(view):
    return read_table(view).loc[1:, ["Row", "Class", "Distance", "Vote"]].to_numpy().tolist()


def test_inspector_divides_last_vote_among_tied_rows():
    X = pd.DataFrame({"x": [0.5, 1, -1, 1, -1, 9]}, list("uvwxyz"))
    test = pd.DataFrame({"x": [0.0]}), ["a"]

    _, view = open_inspector(X, list("aabbba"), test=test, recipe=Recipe(normalize="none", n_neighbors=3))

    voters = read_table(view)[1:].set_index("index")
    assert voters["Vote"].to_dict() == {"u": "33%", "v": "17%", "w": "17%", "x": "17%", "y": "17%"}
    assert "adds 2 voters" in view.text.value
    assert "A tied vote" in view.text.value


def test_inspector_follows_weighting():
    recipe = Recipe(normalize="none", n_neighbors=2, weights="distance")
    bench, view = open_inspector([[1], [3], [9]], list("abb"), test=([[0]], ["b"]), recipe=recipe)
    assert read_voters(view) == [["0", "a", "1", "75%"], ["1", "b", "3", "25%"]]

    bench.controls["weights"].value = "squared"

    assert "90% for a, 10% for b" in view.text.value


def test_inspector_reports_that_tie_is_listed_in_part():
    _, view = open_inspector(np.ones((40, 1)), np.arange(40) % 2, test=([[1]], [0]))

    assert len(read_voters(view)) == 15
    assert "adds 35 voters. Only the first 15 voters are listed." in view.text.value


def test_inspector_summarizes_large_tie():
    _, view = open_inspector(np.ones((5000, 1)), np.arange(5000) % 10 < 3, test=([[1]], [True]))

    assert read_voters(view) == []
    assert "70% for False, 30% for True" in view.text.value
    assert "More than 100 rows tie" in view.text.value


def test_inspector_matches_explain_predictions_of_the_rows_fold(data):
    X, y = (part.set_axis(part.index + 1000) for part in data)
    recipe = Recipe(select=2, prune=True, n_neighbors=3, weights="distance")
    _, view = open_inspector(X, y, recipe=recipe)

    for number, (train, test) in enumerate(make_folds(X, y), 1):
        model = recipe.fit(X.iloc[train], y.iloc[train])
        expected = model.explain_predictions(X.iloc[test[:1]])
        view.row.value = X.index[test[0]]

        rows, labels, distances, _ = zip(*read_voters(view), strict=True)
        assert list(map(int, rows)) == expected.train_row.tolist()[: len(rows)]
        assert list(labels) == expected.label.tolist()[: len(rows)]
        assert list(map(float, distances)) == pytest.approx(expected.distance[: len(rows)].tolist(), 1e-3)
        assert f"fold {number}, whose settings are: {model}." in view.text.value
        assert f"Selected: {', '.join(model.selected_columns_)}." in view.text.value


def test_inspector_names_the_folds_own_choice_after_autoknn(data):
    X, y = data
    bench, view = open_inspector(X, y)
    train, test = make_folds(X, y)[-1]
    model = AutoKNN().fit(X.iloc[train], y.iloc[train]).best_recipe_

    bench.choose()
    bench.view = "Inspector"
    view.row.value = test[0]

    assert f"fold 5, whose settings are: {model}." in view.text.value
    assert len(read_voters(view)) == len(model.explain_predictions(X.iloc[test[:1]]))


@pytest.mark.parametrize("is_file", [False, True])
def test_inspector_numbers_rows_of_the_input_when_labels_are_missing(table, is_file, tmp_path):
    table.loc[[0, 1, 50], "kind"] = None
    table.to_csv(tmp_path / "trees.csv", index=False)
    _, view = open_inspector(tmp_path / "trees.csv" if is_file else table, label="kind")

    view.row.value = 119
    rows = read_table(view)
    assert rows["Row"][0] == "this row (119)"
    assert rows["noise"].astype(float).tolist() == table["noise"][[119, *map(int, rows["Row"][1:])]].tolist()

    view.row.value = 50
    assert "has no label" in view.text.value


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("euclidean", "column 1 80%, column 0 20%"),
        ("manhattan", "column 1 67%, column 0 33%"),
        ("hamming", "column 0 50%, column 1 50%"),
        ("jaccard", "column 1 100%"),
        ("cosine", "column 1 76%, column 2 24%"),
    ],
)
def test_inspector_splits_distance_by_column(metric, expected, container):
    X = container(np.array([[2.0, 2.0, 1.0]]))
    test = container(np.array([[1.0, 0.0, 1.0]])), ["a"]

    _, view = open_inspector(
        X, ["a"], test=test, recipe=Recipe(normalize="none", n_neighbors=1, metric=metric)
    )

    assert read_table(view)["Largest contributions"][1] == expected


@pytest.mark.parametrize("learn_metric", [None, "diagonal", "full"])
def test_inspector_attributes_distance_to_the_only_differing_feature(data, learn_metric):
    X, y = data
    X = pd.concat([X[1:], X[1:2].assign(town="Graz")], ignore_index=True)
    y = pd.concat([y[1:], y[1:2]], ignore_index=True)
    recipe = Recipe(learn_metric=learn_metric, n_neighbors=120)

    _, view = open_inspector(X, y, test=(X[-1:].assign(size=X["size"][0] + 0.01), y[-1:]), recipe=recipe)

    assert read_table(view).loc[1, ["Row", "Largest contributions"]].tolist() == ["119", "size 100%"]


def test_inspector_estimates_contributions_of_narrow_sparse_rows():
    X = np.random.default_rng(0).normal(size=(40, 3))
    test = sparse.csr_array(X[:1] + np.array([0, 0.001, 0])), [0]

    _, view = open_inspector(
        sparse.csr_array(X), np.arange(40) % 2, test=test, recipe=Recipe(learn_metric="full")
    )

    assert read_table(view).loc[1, ["Row", "Largest contributions"]].tolist() == ["0", "column 1 100%"]


def test_inspector_names_libsvm_features_by_file_index(tmp_path):
    X = sparse.csr_array(np.column_stack([np.ones(20), np.zeros(20), np.arange(20.0) ** 2]))
    write_libsvm(tmp_path / "rows.svm", X, np.arange(20) // 10)

    _, view = open_inspector(tmp_path / "rows.svm", recipe=Recipe(normalize="none", select=1))

    assert set(read_table(view)["Largest contributions"][1:]) == {"feature 3 100%"}
    assert "Selected: 3." in view.text.value


def test_inspector_shows_free_text_of_neighbors():
    rng = np.random.default_rng(0)
    words = [f"word{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"]
    table = pd.DataFrame(
        {"message": [" ".join(rng.choice(words, 12)) for _ in range(60)], "spam": [0, 1] * 30}
    )

    _, view = open_inspector(table, label="spam")

    voters = read_table(view)[1:]
    assert voters["message"].tolist() == table["message"][voters["Row"].astype(int)].tolist()
    assert voters["Largest contributions"].str.startswith("message:word").all()


def test_inspector_buttons_cycle_through_errors(data):
    bench, view = open_inspector(data)
    errors = np.flatnonzero(bench.predictions != bench.truth).tolist()

    visited = []
    for _ in errors:
        visited.append(view.row.value)
        view.next_button.click()
    view.previous_button.click()

    assert visited == errors
    assert view.row.value == errors[-1]
    assert f"error {len(errors)} of {len(errors)}" in view.text.value


@pytest.fixture(scope="module")
def digits():
    return [part[:300] for part in load_sample("digits")]


def test_inspector_detects_square_images(digits):
    _, view = open_inspector(*digits)

    pngs = re.findall('base64,(.*?)"', view.text.value)
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(pngs[0]))))
    assert len(pngs) == 6
    assert pixels.shape == (8, 8)
    assert np.corrcoef(pixels.ravel(), digits[0].iloc[view.row.value])[0, 1] < -0.99


def test_inspector_obeys_image_shape(digits):
    X, y = digits

    assert "<img" not in open_inspector(X, y, image_shape=False)[1].text.value
    assert "<img" in open_inspector(X.iloc[:, :62], y, image_shape=(8, 8))[1].text.value


@pytest.mark.parametrize(
    "transform", [np.asarray, lambda noise: noise.cumsum(axis=1)], ids=["noise", "spectra"]
)
def test_inspector_rejects_square_rows_that_are_not_images(transform):
    X = transform(np.random.default_rng(0).normal(size=(60, 64)))

    assert "<img" not in open_inspector(X, np.arange(60) % 2)[1].text.value
