import pickle

import pytest
from numpy.testing import assert_array_equal

from knnkit import Bootstrapper, KNNClassifier, OutlierPruner, Recipe
from knnkit.evaluation import fold_cache
from knnkit.evaluation.fold_cache import CachedFold
from tests.samples import make_blobs


@pytest.fixture
def calls(monkeypatch):
    """The class names of the steps that are fitted, and "search" for each search of the test rows."""
    names = []
    fit_step = fold_cache.fit_step
    count_neighbors = KNNClassifier.count_neighbors

    def record_fit(previous, step):
        names.append(type(step).__name__)
        return fit_step(previous, step)

    def record_search(*arguments):
        names.append("search")
        return count_neighbors(*arguments)

    monkeypatch.setattr(fold_cache, "fit_step", record_fit)
    monkeypatch.setattr(KNNClassifier, "count_neighbors", record_search)
    return names


@pytest.mark.parametrize("max_bytes", [0, 5e4, 5e8])
def test_fit_equals_an_uncached_fit(max_bytes):
    X, y, queries, _ = make_blobs()
    fold = CachedFold(X, y, queries, max_bytes)

    for steps in ({}, {"prune": True}, {"prune": True, "bootstrap": 3}, {"normalize": "none"}, {}):
        for vote in ({"n_neighbors": 1}, {"n_neighbors": 6, "weights": "distance", "class_weight": {"a": 4}}):
            recipe = Recipe(**steps, **vote)
            assert_array_equal(
                fold.fit(recipe).predict_proba(queries), recipe.fit(X, y).predict_proba(queries)
            )


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"n_neighbors": 2, "weights": "distance", "class_weight": "balanced", "n_jobs": 1}, []),
        ({"prune": OutlierPruner()}, []),
        ({"n_neighbors": 9}, ["search"]),
        ({"bootstrap": 3}, ["Bootstrapper", "KNNClassifier", "search"]),
        ({"metric": "cosine"}, ["OutlierPruner", "KNNClassifier", "search"]),
        ({"normalize": "l2"}, ["FeatureScaler", "OutlierPruner", "KNNClassifier", "search"]),
    ],
)
def test_search_recomputes_only_the_steps_after_a_change(calls, params, expected):
    fold = CachedFold(*make_blobs()[:3])
    fold.search(Recipe(prune=True))
    calls.clear()

    fold.search(Recipe(prune=True).set_params(**params))
    fold.search(Recipe(prune=True))

    assert calls == expected


def test_search_evicts_later_steps_first_to_stay_within_max_bytes(calls):
    fold = CachedFold(*make_blobs()[:3], max_bytes=1e5)

    for neighbor_count in [*range(2, 30), 2]:
        fold.search(Recipe(bootstrap=neighbor_count))
        assert fold.byte_count <= 1e5

    assert calls.count("FeatureScaler") == 1
    assert calls.count("Bootstrapper") == 29


def test_search_matches_the_output_of_a_refitted_random_step():
    X, y, queries, _ = make_blobs()
    fold = CachedFold(X, y, queries, max_bytes=0)
    recipe = Recipe(bootstrap=Bootstrapper(weights="random"))

    for _ in range(2):
        rows, labels, transformed_queries = fold.transform(recipe)
        expected = KNNClassifier().fit(rows, labels).count_neighbors(transformed_queries)
        assert_array_equal(fold.search(recipe).neighbors.distances, expected.distances)
        fold.search(Recipe())


@pytest.mark.parametrize(
    ("params", "message"),
    [({"select": 99}, "99"), ({"n_neighbors": 500}, "500"), ({"weights": "similarity"}, "similarity")],
)
def test_search_works_after_an_error(params, message):
    X, y, queries, _ = make_blobs()
    fold = CachedFold(X, y, queries)
    with pytest.raises(ValueError, match=message):
        fold.search(Recipe(**params))

    assert_array_equal(fold.search(Recipe()).model.predict(queries), Recipe().fit(X, y).predict(queries))


def test_search_limits_max_k_to_the_training_rows():
    assert CachedFold(*make_blobs()[:3]).search(Recipe(), max_k=500).neighbors.k == 120


def test_search_rejects_leave_one_out_after_a_step_that_uses_labels():
    with pytest.raises(ValueError, match="prune"):
        CachedFold(*make_blobs()[:2]).search(Recipe(prune=True))


def test_pickle_omits_the_cache():
    fold = CachedFold(*make_blobs()[:3])
    expected = fold.search(Recipe()).neighbors

    restored = pickle.loads(pickle.dumps(fold))

    assert restored.byte_count == 0 < fold.byte_count
    assert_array_equal(restored.search(Recipe()).neighbors.distances, expected.distances)
