import os
import pickle

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError

from knnkit import FeatureScaler, KNNClassifier, Recipe
from knnkit.distributed import DaskKNNClassifier, connect, index
from knnkit.distributed.blocks import submit_array_blocks
from knnkit.utils.progress import redirect_progress
from tests import naive

UNEVEN_CHUNK_SIZES = (150, 0, 2, 47, 1)


def make_grid_data(seed=0):
    """Return rows on a small grid, so that ties span the shards. Only the last row has class "d"."""
    rng = np.random.default_rng(seed)
    X, queries = np.split(rng.integers(3, size=(240, 4)).astype(float), [200])
    return X, np.append(rng.choice(["a", "b", "c"], 199), "d"), queries


def split_rows(X, chunk_sizes=UNEVEN_CHUNK_SIZES, container=np.asarray):
    return da.from_array(X, (chunk_sizes, -1)).map_blocks(container)


def assert_same_results(model, local_model, queries):
    assert_array_equal(model.predict(queries), local_model.predict(queries))
    assert_allclose(model.predict_proba(queries), local_model.predict_proba(queries), atol=1e-12)
    distances, rows = model.kneighbors(queries)
    expected_distances, expected_rows = local_model.kneighbors(queries)
    assert_array_equal(rows, expected_rows)
    assert_allclose(distances, expected_distances, atol=1e-12)


@pytest.fixture
def model(client):
    X, y, _ = make_grid_data()
    return DaskKNNClassifier().fit(split_rows(X, (100, 100)), y)


@pytest.mark.parametrize(
    ("container", "params"),
    [
        (np.asarray, {}),
        (np.asarray, {"p": 3, "weights": "softmax", "temperature": 0.3, "algorithm": "brute"}),
        (sparse.csr_array, {"weights": "distance", "class_weight": "balanced"}),
        (sparse.csr_matrix, {"metric": "cosine", "weights": "similarity", "class_weight": {"a": 3}}),
    ],
)
def test_fit_on_uneven_and_empty_blocks_matches_local_model(client, monkeypatch, container, params):
    monkeypatch.setattr(index, "MAX_SHARD_BYTES", 1)  # One shard per block.
    X, y, queries = make_grid_data()
    local_model = KNNClassifier(7, **params).fit(X, y)

    model = DaskKNNClassifier(7, **params).fit(split_rows(X, container=container), da.from_array(y, 64))

    assert len(model.index_.shards) == 4
    assert_same_results(model, local_model, container(queries))
    assert_same_results(model, local_model, None)


def test_fit_keeps_row_indices_of_blocks_in_one_shard(client, monkeypatch):
    monkeypatch.setattr(index, "MAX_BATCH_BYTES", 300)  # All but the last batch are too large to send twice.
    X, y, queries = make_grid_data(1)

    model = DaskKNNClassifier(4).fit(da.from_array(X, (25, 3)), list(y))

    assert len(model.index_.shards) == 2
    assert_same_results(model, KNNClassifier(4).fit(X, y), queries)


def test_predict_takes_dask_queries_with_empty_chunk(model):
    X, y, queries = make_grid_data()

    assert_array_equal(model.predict(split_rows(queries, (30, 0, 10))), naive.predict(X, y, queries, 5))


def test_kneighbors_graph_matches_local_model(model):
    X, y, queries = make_grid_data()
    expected = KNNClassifier().fit(X, y).kneighbors_graph(queries)

    assert_array_equal(model.kneighbors_graph(queries).toarray(), expected.toarray())


def test_audit_reports_exact_search(model):
    assert model.audit() == (1, 200)


def test_set_params_of_vote_applies_without_new_fit(model):
    X, y, queries = make_grid_data()
    params = {"n_neighbors": 9, "class_weight": "balanced", "weights": "softmax"}

    assert_same_results(model.set_params(**params), KNNClassifier(**params).fit(X, y), queries)


def test_set_params_of_scaling_requires_new_fit(model):
    with pytest.raises(NotFittedError, match="normalize='std'"):
        model.set_params(normalize="std").predict(None)


def test_fit_distributes_blocks_that_start_on_one_worker(client):
    X, y, _ = make_grid_data()
    worker = min(client.nthreads())
    chunks = client.scatter(np.split(X, 4), workers=[worker], hash=False)
    rows = da.concatenate([da.from_delayed(chunk, (50, 4), float) for chunk in chunks])
    with dask.annotate(workers=[worker]):
        blocks = submit_array_blocks(client, rows, y)
    model = DaskKNNClassifier()

    model._fit_blocks(client, blocks)

    assert {workers[0] for workers in client.who_has(model.index_.shards).values()} == set(client.nthreads())


def test_predict_proba_divides_vote_tied_across_shards(client):
    model = DaskKNNClassifier(1).fit(split_rows(np.array([[1], [-1], [1], [-1]]), (1, 3)), list("abbb"))

    assert model.predict_proba([[0]]).tolist() == [[0.25, 0.75]]


def test_fit_takes_chunks_of_unknown_size(client):
    X, y, queries = make_grid_data(2)
    rows = da.from_array(X, (50, -1))
    mask = rows[:, 0] > 0

    model = DaskKNNClassifier().fit(rows[mask], da.from_array(y, 50)[mask])

    assert_array_equal(model.predict(queries), naive.predict(X[X[:, 0] > 0], y[X[:, 0] > 0], queries, 5))


@pytest.mark.parametrize("method", ["std", "minmax", "tfidf"])
def test_fit_learns_scaling_from_all_blocks(client, method):
    X, y, queries = make_grid_data(3)
    X[:100] *= [1, 50, -3, 0]
    scaler = FeatureScaler(method).fit(X)
    expected = KNNClassifier().fit(scaler.transform(X), y).predict(scaler.transform(queries))

    model = DaskKNNClassifier(normalize=method).fit(split_rows(X, (20,) * 10, sparse.csr_array), y)

    assert_array_equal(model.scaler_.scale_, scaler.scale_)
    assert_array_equal(model.predict(queries), expected)


@pytest.mark.parametrize("kind", ["mixed", "unit_length", "pixels"])
def test_fit_resolves_auto_as_recipe_does(client, kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(240, 64))
    if kind == "mixed":
        X[:, 0] = np.arange(240) % 50 == 0  # Two-valued, though constant in some blocks.
        X[:, 1] = np.arange(240) // 200  # Constant in training only.
        X[:, 2] = np.arange(240) // 20 % 3  # Constant in each block.
    elif kind == "unit_length":
        X /= np.linalg.norm(X, axis=1, keepdims=True)
    else:
        X = np.clip(X * rng.uniform(1, 200, 64), 0, 255).round()
    X, queries = np.split(X, [200])
    y = rng.integers(3, size=200)
    recipe = Recipe(weights="distance").fit(X, y)

    model = DaskKNNClassifier(metric="auto", normalize="auto", weights="distance")
    model.fit(split_rows(X, (20,) * 10), y)

    assert (model.metric_, model.normalize_) == (recipe.metric_, recipe.normalize_)
    assert_allclose(model.predict_proba(queries), recipe.predict_proba(queries), atol=1e-12)


def test_p_overrides_auto_metric_as_in_recipe(client):
    X = np.random.default_rng(0).normal(size=(200, 8))
    X /= np.linalg.norm(X, axis=1, keepdims=True)  # With p=2, "auto" is cosine.
    y = np.arange(200) % 2

    model = DaskKNNClassifier(metric="auto", normalize="auto", p=1).fit(split_rows(X), y)

    assert_allclose(model.kneighbors(X[:9])[0], Recipe(p=1).fit(X, y).kneighbors(X[:9])[0])


def test_predict_does_not_copy_shard_to_idle_worker(client, monkeypatch):
    monkeypatch.setattr(index, "MAX_BATCH_ROWS", 4)
    X, y, queries = make_grid_data()
    model = DaskKNNClassifier().fit(split_rows(X, (200,)), y)
    locations = client.who_has(model.index_.shards)

    model.predict(queries)

    assert client.who_has(model.index_.shards) == locations


def test_fit_releases_blocks(client):
    X, y, _ = make_grid_data()
    earlier_keys = client.who_has().keys()

    model = DaskKNNClassifier().fit(split_rows(X), y)
    model.predict(None)

    stored_keys = {key for key, workers in client.who_has().items() if workers} - earlier_keys
    assert not [key for key in stored_keys if "block" in str(key)]


@pytest.fixture
def private_client():
    """A cluster for one test, so that no other test waits for a killed worker to restart."""
    with connect("local", n_workers=2, threads_per_worker=1) as client:
        yield client


def test_predict_survives_death_of_worker(private_client, monkeypatch):
    monkeypatch.setattr(index, "MAX_BATCH_ROWS", 4)
    X, y, queries = make_grid_data()
    model = DaskKNNClassifier().fit(split_rows(X, (100, 100)), y)
    shard = model.index_.shards[0]
    worker = private_client.who_has([shard])[shard.key][0]
    pid = private_client.run(os.getpid, workers=[worker])[worker]

    def kill_worker(title, completed_count, total_count):
        if completed_count == 8:
            psutil.Process(pid).kill()

    with redirect_progress(kill_worker):
        predictions = model.predict(queries)

    assert worker not in private_client.nthreads()
    assert_array_equal(predictions, naive.predict(X, y, queries, 5))


def test_fit_raises_error_of_failed_chunk(client):
    X = da.from_delayed(dask.delayed(int)("four"), (4, 2), float)

    with pytest.raises(ValueError, match="four"):
        DaskKNNClassifier(1).fit(X, [0, 1, 0, 1])


def test_predict_rejects_more_neighbors_than_rows(model):
    with pytest.raises(ValueError, match=r"n_samples=200.*n_neighbors=201"):
        model.set_params(n_neighbors=201).predict(np.zeros((1, 4)))


def test_predict_rejects_other_column_count(model):
    with pytest.raises(ValueError, match="has 3 features"):
        model.predict(np.zeros((1, 3)))


def test_predict_raises_error_of_worker(model):
    with pytest.raises(ValueError, match="range"):
        model.predict(np.full((1, 4), 1e200))


def test_pickle_rejects_fitted_model(model):
    with pytest.raises(ValueError, match="cannot be saved"):
        pickle.dumps(model)


def test_fit_rejects_other_label_count(client):
    X, y, _ = make_grid_data()

    with pytest.raises(ValueError, match=r"200 rows of X, got shape \(199,\)"):
        DaskKNNClassifier().fit(split_rows(X), da.from_array(y[1:]))


def test_fit_rejects_local_array():
    with pytest.raises(ValueError, match=r"X must be a Dask array.*got ndarray"):
        DaskKNNClassifier().fit(np.eye(2), [0, 1])


def test_fit_rejects_approximate_algorithm():
    with pytest.raises(ValueError, match="algorithm='lsh'"):
        DaskKNNClassifier(algorithm="lsh").fit(da.eye(2), [0, 1])


def test_fit_names_block_with_nan_and_leaves_model_unfitted(model):
    X, y, queries = make_grid_data()
    X[151, 2] = np.nan

    with pytest.raises(ValueError, match=r"In block 2: X contains NaN.*row 1, column 2"):
        model.fit(split_rows(X), y)
    with pytest.raises(NotFittedError):
        model.predict(queries)


def test_group_blocks_leaves_balanced_blocks_on_their_workers():
    assert index.group_blocks([5] * 4, list("abba"), {"a": 1, "b": 1}) == [("a", [0, 3]), ("b", [1, 2])]


def test_group_blocks_balances_bytes_per_thread():
    assert index.group_blocks([5] * 4, list("aaaa"), {"a": 1, "b": 3}) == [("a", [0]), ("b", [1, 2, 3])]
