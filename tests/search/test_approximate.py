import json
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

from knnkit import KNNClassifier
from knnkit.search.approximate import search, spill_tree
from tests import naive

each_algorithm = pytest.mark.parametrize("algorithm", ["spill_tree", "lsh"])
TINY_BUCKET_SETTINGS = {
    "spill_tree": {"tau": 0, "rounds": 1, "leaf_size": 2},
    "lsh": {"bits": 30, "tables": 1, "probes": 1},
}


def make_low_rank_rows(row_count, column_count=20):
    """Return training rows and 500 queries."""
    rng = np.random.default_rng(0)
    return np.split(rng.normal(size=(row_count + 500, 7)) @ rng.normal(size=(7, column_count)), [row_count])


def make_topic_rows(row_count):
    """Return mostly zero training rows and 200 queries."""
    rng = np.random.default_rng(1)
    topics = rng.random((20, 300)) < 0.04
    rows = topics[rng.integers(20, size=row_count + 200)] * rng.integers(3, size=(row_count + 200, 300))
    return np.split(rows, [row_count])


def fit_model(X, algorithm, k=5, **params):
    return KNNClassifier(k, algorithm=algorithm, **params).fit(X, np.arange(X.shape[0]) % 3)


def measure_recall(model, X, queries):
    """Return the true recall, after asserting that each query gets k rows at their true distances."""
    hits = []
    for query, distances, rows in zip(queries, *model.kneighbors(queries), strict=True):
        expected = naive.compute_distances(X, query, model.metric)
        assert len(set(rows)) == model.n_neighbors
        assert np.allclose(distances, expected[rows], rtol=1e-9, atol=1e-12)
        hits.append(distances <= np.sort(expected)[len(rows) - 1] + 1e-9)
    return np.mean(hits)


@each_algorithm
@pytest.mark.parametrize(("metric", "target"), [("euclidean", 0.7), ("cosine", 0.95), ("manhattan", 0.9)])
def test_tuning_reaches_and_reports_target_recall(algorithm, metric, target):
    X, queries = make_low_rank_rows(4000)
    model = fit_model(X, algorithm, metric=metric, target_recall=target)

    recall = measure_recall(model, X, queries)

    assert target - 0.03 < recall < target + 0.15
    assert recall == pytest.approx(model.recall_, abs=0.03)
    assert recall == pytest.approx(model.audit(queries).recall)
    assert 5 < model.rows_examined_ < len(X) / 2


@each_algorithm
@pytest.mark.parametrize("metric", ["cosine", "euclidean", "jaccard", "hamming"])
def test_tuning_reaches_target_recall_on_sparse_rows(algorithm, metric):
    X, queries = make_topic_rows(800)
    model = fit_model(sp.csr_array(X), algorithm, metric=metric)

    assert measure_recall(model, X, queries) > max(0.92, model.recall_ - 0.03)


@each_algorithm
def test_tuning_and_recall_ignore_duplicates(algorithm):
    X, queries = make_low_rank_rows(1000)
    X = X.repeat(6, axis=0)
    model = fit_model(X, algorithm, target_recall=0.8)

    assert 0.77 < model.recall_ < measure_recall(model, X, queries[:200]) + 0.03


def test_tuning_warns_if_settings_exclude_target():
    with pytest.warns(UserWarning, match=r"target_recall=0\.95"):
        fit_model(make_low_rank_rows(1000)[0], "lsh", algorithm_params={"bits": 32, "tables": 1, "width": 1})


@each_algorithm
def test_search_is_exact_for_disjoint_queries(algorithm):
    model = fit_model(sp.eye_array(300, format="csr"), algorithm, metric="cosine")

    assert model.recall_ == 1
    assert_allclose(model.predict_proba(np.zeros((1, 300))), 1 / 3)


@each_algorithm
def test_search_reaches_recall_on_principal_axes(algorithm):
    X, queries = make_low_rank_rows(9000, 100)

    assert measure_recall(fit_model(X, algorithm), X, queries[:100]) > 0.9


@each_algorithm
@pytest.mark.parametrize("make_rows", [make_low_rank_rows, make_topic_rows])
def test_search_returns_k_rows_from_tiny_buckets(algorithm, make_rows):
    X, queries = make_rows(300)
    model = fit_model(X, algorithm, k=40, algorithm_params=TINY_BUCKET_SETTINGS[algorithm])

    assert measure_recall(model, X, np.vstack([queries[:20], 1e4 * queries[:2]])) > 0
    assert (model.kneighbors(return_distance=False) != np.arange(300)[:, None]).all()


@each_algorithm
def test_search_ignores_storage(algorithm):
    X, queries = make_topic_rows(800)

    assert_array_equal(
        fit_model(X, algorithm).kneighbors(queries), fit_model(sp.csr_array(X), algorithm).kneighbors(queries)
    )


@each_algorithm
def test_search_ignores_batching(algorithm):
    X, _ = make_low_rank_rows(9000)
    model = fit_model(X, algorithm)

    assert_array_equal(model.kneighbors(X)[1][::90], model.kneighbors(X[::90])[1])


@each_algorithm
def test_search_ignores_row_order_and_threads(algorithm):
    X, queries = make_low_rank_rows(2000)
    order = np.random.default_rng(2).permutation(len(X))
    model = fit_model(X, algorithm, target_recall=0.6)
    shuffled_model = fit_model(X[order], algorithm, target_recall=0.6, n_jobs=1)

    assert shuffled_model.settings_ == model.settings_
    assert shuffled_model.recall_ == model.recall_
    assert_array_equal(order[shuffled_model.kneighbors(queries)[1]], model.kneighbors(queries)[1])


def test_search_ignores_blas_thread_count():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(8000, 400)) / np.arange(1, 401)
    settings = {"tau": 0, "rounds": 1, "leaf_size": 64, "dimensions": 64}
    neighbors = []
    for thread_count in 1, 2:
        with threadpool_limits(thread_count, "blas"):
            neighbors.append(fit_model(X, "spill_tree", algorithm_params=settings).kneighbors()[1])

    assert_array_equal(*neighbors)


@each_algorithm
def test_search_depends_on_random_state(algorithm):
    X, _ = make_low_rank_rows(2000)
    first, second = (fit_model(X, algorithm, target_recall=0.6, random_state=seed) for seed in (0, 1))

    assert first.recall_ != second.recall_


@each_algorithm
def test_search_is_rebuilt_from_settings_without_tuning(algorithm, monkeypatch):
    X, queries = make_low_rank_rows(1500)
    model = fit_model(X, algorithm, target_recall=0.6, random_state=None)
    monkeypatch.delattr(search, "tune_settings")

    refitted_model = fit_model(X, algorithm, algorithm_params=json.loads(json.dumps(model.settings_)))

    for rebuilt_model in refitted_model, pickle.loads(pickle.dumps(model)):
        assert_array_equal(rebuilt_model.kneighbors(queries), model.kneighbors(queries))
        assert rebuilt_model.recall_ == model.recall_


@each_algorithm
def test_search_counts_all_identical_rows(algorithm):
    model = KNNClassifier(algorithm=algorithm).fit(np.ones((50_000, 4)), np.arange(50_000) % 10 < 3)

    assert_allclose(model.predict_proba([[0, 1, 2, 3]]), [[0.7, 0.3]])


@each_algorithm
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("row_count", [1, 2, 3, 6])
def test_search_handles_k_equal_to_row_count(algorithm, row_count):
    model = fit_model(np.arange(row_count)[:, None] ** 2, algorithm, k=row_count)

    assert model.kneighbors([[-1]])[1].tolist() == [list(range(row_count))]


@pytest.mark.parametrize("tau", [0.3, 1.0, 3.0])
def test_spill_tree_finds_every_row_within_tau(tau):
    X, queries = np.random.default_rng(3).normal(scale=8, size=(2, 3000, 2))
    model = fit_model(X, "spill_tree", algorithm_params={"tau": tau, "rounds": 1, "leaf_size": 16})
    expected = fit_model(X, "exact").kneighbors(queries)[0]
    is_within_tau = expected < 0.99 * tau

    assert_allclose(model.kneighbors(queries)[0][is_within_tau], expected[is_within_tau])


@pytest.mark.parametrize("tau", [0.3, 3.0])
def test_spill_tree_bounds_its_growth(tau):
    X = np.random.default_rng(3).normal(scale=8, size=(3000, 2))
    model = fit_model(X, "spill_tree", algorithm_params={"tau": tau, "rounds": 1, "leaf_size": 16})

    [(_, table)] = model.index_.prepare_pipeline(0).filter.rounds

    assert len(X) < len(table.positions) <= spill_tree.MAX_GROWTH * len(X)


def test_lsh_trades_work_for_recall_with_more_tables():
    X, _ = make_low_rank_rows(2000)
    one_table, six_tables = (
        fit_model(X, "lsh", algorithm_params={"bits": 4, "probes": 2, "tables": count}) for count in (1, 6)
    )

    assert one_table.recall_ < six_tables.recall_
    assert one_table.rows_examined_ < six_tables.rows_examined_


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"target_recall": 95}, "target_recall=95"),
        ({"algorithm_params": {"tables": 3}}, "algorithm_params.*tau.*'tables'"),
        ({"algorithm_params": {"tau": -1}}, "tau=-1"),
        ({"algorithm_params": {"rounds": 0}}, "rounds=0"),
        ({"algorithm_params": 3}, "algorithm_params=3"),
    ],
)
def test_fit_rejects_invalid_search_params(params, message):
    with pytest.raises(ValueError, match=message):
        fit_model(np.eye(8), "spill_tree", **params)
