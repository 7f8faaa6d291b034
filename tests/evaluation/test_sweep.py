import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import balanced_accuracy_score

from knnkit import KNNClassifier, Recipe, compare, sweep
from knnkit.scoring import SCORINGS
from tests.samples import make_blobs, make_people


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("has_test_rows", [False, True])
def test_sweep_equals_fitting_each_setting_separately(container, has_test_rows):
    X, y, queries, y_true = make_blobs()
    X = container((X / 2).round())  # Rounding makes ties.
    test = (container((queries / 2).round()), y_true) if has_test_rows else None

    table = sweep(
        X,
        y,
        ks=[7, 1, 2],
        metrics=["euclidean", "cosine"],
        weights=["uniform", "squared", "similarity"],
        scalings=["none", "minmax"],
        test=test,
    )

    assert len(table) == 2 * (2 + 3) * 3
    queries, y_true = test or (None, y)
    for row in table.itertuples():
        recipe = Recipe(normalize=row.scaling, metric=row.metric, weights=row.weights, n_neighbors=row.k)
        y_pred = recipe.fit(X, y).predict(queries)
        assert row.accuracy == np.mean(y_pred == y_true)
        assert row.balanced_accuracy == pytest.approx(balanced_accuracy_score(y_true, y_pred))


def test_sweep_resolves_its_defaults_for_a_small_raw_table():
    table = sweep(*make_people(20))

    assert table.columns.tolist() == ["scaling", "metric", "weights", "k", "accuracy", "balanced_accuracy"]
    assert set(zip(table["scaling"], table["metric"], strict=True)) == {("std", "euclidean")}
    assert table["k"].tolist() == [*range(1, 20)] * 2


def test_sweep_keeps_auto_apart_from_the_same_explicit_scaling():
    assert sweep(*make_people(), ks=1, weights="uniform", scalings=["auto", "std"])["scaling"].tolist() == [
        "auto",
        "std",
    ]


@pytest.mark.parametrize("scoring", SCORINGS)
def test_sweep_with_groups_equals_compare(scoring):
    X, y, _, _ = make_blobs()
    params = {"groups": np.arange(120) // 6, "scoring": scoring}

    table = sweep(X, y, ks=[3, 8], weights="softmax", temperatures=[0.2, 1], **params)

    recipes = [
        Recipe(n_neighbors=row.k, weights="softmax", temperature=row.temperature)
        for row in table.itertuples()
    ]
    expected = compare(recipes, X, y, **params)[["score", "low", "high"]]
    assert len(table) == 4
    assert table[[scoring, "low", "high"]].to_numpy().tolist() == expected.to_numpy().tolist()


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_sweep_leaves_out_the_copies_of_a_row(metric, container):
    rng = np.random.default_rng(0)
    distinct_rows = rng.normal(size=(30, 5))
    distinct_rows[0] = 0
    distinct_rows[1] = 2 * distinct_rows[2]  # At cosine distance 0, but not a copy.
    copy_codes = np.repeat(np.arange(30), rng.choice([1, 2, 3, 9], 30))
    X = distinct_rows[copy_codes]
    y = rng.integers(3, size=len(X))
    probabilities = np.empty((len(X), 3))
    for code in range(30):
        is_copy = copy_codes == code
        model = KNNClassifier(4, metric=metric).fit(X[~is_copy], y[~is_copy])
        probabilities[is_copy] = model.predict_proba(X[is_copy])

    table = sweep(
        container(X), y, ks=4, metrics=metric, weights="uniform", scalings="none", scoring="neg_log_loss"
    )

    expected = np.log(probabilities[np.arange(len(y)), y].clip(np.finfo(float).eps)).mean()
    assert table["neg_log_loss"].item() == pytest.approx(expected)


def test_sweep_scores_duplicated_noise_at_chance():
    rng = np.random.default_rng(0)

    table = sweep(rng.normal(size=(400, 4)).repeat(2, axis=0), rng.integers(2, size=400).repeat(2))

    assert table["accuracy"].between(0.42, 0.58).all()


def test_sweep_gives_the_true_score_where_copies_arise_by_chance():
    X = np.random.default_rng(0).integers(3, size=(600, 3))

    assert sweep(X, X.sum(axis=1) % 2, ks=5)["accuracy"].tolist() == [1, 1]


def test_sweep_keeps_large_test_labels_distinct_beside_a_missing_one():
    X = [[0], [1], [8]]
    y = [2**53, 2**53, 2**53 + 1]

    table = sweep(X, y, ks=1, test=(X, pd.Series([None, *y[1:]], dtype="Int64")))

    assert table["accuracy"].tolist() == [1, 1]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"ks": [0]}, "ks=0"),
        ({"ks": []}, r"ks=\[\]"),
        ({"ks": [120]}, "n_neighbors=120"),
        ({"weights": "similarity"}, r"weights='similarity'.*metrics=\['auto'\]"),
        ({"weights": "softmax", "temperatures": 0}, "temperature=0"),
        ({"scalings": ["z"]}, "'z'"),
        ({"scoring": "recall"}, "scoring='recall'"),
    ],
)
def test_sweep_rejects_invalid_parameters(params, message):
    with pytest.raises(ValueError, match=message):
        sweep(*make_blobs()[:2], **params)
