import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from knnkit import Bootstrapper, KNNClassifier
from knnkit.datasets import make_fukunaga
from tests import naive
from tests.tables import METRICS, TABLES, make_continuous_table, make_hashed_table, make_tied_table


def compute_naive_means(X, y, n_neighbors, metric="euclidean"):
    means = X.copy()
    for row, center in enumerate(X):
        others = X[(y == y[row]) & (np.arange(len(y)) != row)]
        k = min(n_neighbors - 1, len(others))
        if k == 0:
            continue
        distances = naive.compute_distances(others, center, metric)
        weights = naive.compute_vote_fractions(distances, k, metric)
        tie_mask = naive.is_tied(distances, np.sort(distances)[k - 1], metric)
        if (naive.compute_distances(others[tie_mask], center, "jaccard") == 1).sum() > 2 * (k + 1):
            weights[tie_mask] = 0
        means[row] = (center + weights @ others) / (1 + weights.sum())
    return means


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("make_table", TABLES)
def test_bootstrapper_matches_naive(make_table, metric):
    X, y = make_table(1)
    y[:3] = 7, 8, 8  # Classes with fewer than `n_neighbors` rows.
    for n_neighbors in 1, 2, 5, 1000:
        means, labels = Bootstrapper(n_neighbors, metric=metric).fit_resample(X, y)

        assert_allclose(means, compute_naive_means(X, y, n_neighbors, metric), atol=1e-14)
        assert_array_equal(labels, y)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("make_table", TABLES)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_bootstrapper_ignores_order_class_names_storage_and_threads(make_table, metric, container):
    X, y = make_table(2, row_count=600)
    order = np.random.default_rng(2).permutation(len(y))
    expected = Bootstrapper(metric=metric, n_jobs=1).fit_resample(X, y)[0][order, ::-1]

    means, _ = Bootstrapper(metric=metric, n_jobs=3).fit_resample(container(X[order, ::-1]), -y[order])

    assert_array_equal(sparse.csr_array(means).toarray(), expected)


def test_bootstrapper_returns_canonical_csr():
    X = sparse.csr_array([[0.0, 1.0, 2.0], [3.0, -1.0, 0.0]])

    means, _ = Bootstrapper().fit_resample(X, [0, 0])

    assert means.indices.tolist() == [0, 2, 0, 2]


def test_bootstrapper_divides_last_rank_among_tied_rows():
    means, _ = Bootstrapper(2).fit_resample([[0, 0], [4, 0], [0, 4], [0, 4], [-4, 0]], [0] * 5)

    assert means[0].tolist() == [0, 1]


@pytest.mark.parametrize("metric", METRICS)
def test_bootstrapper_ignores_large_tie_of_disjoint_rows(metric):
    X = np.eye(100)
    X[0, 1] = 1  # Only the first two rows share a column.

    means, _ = Bootstrapper(metric=metric).fit_resample(X, np.zeros(100))

    assert_array_equal(means[:2], [X[:2].mean(axis=0)] * 2)
    assert_array_equal(means[2:], X[2:])


@pytest.mark.parametrize("metric", METRICS)
def test_bootstrapper_bounds_fill_in_of_hashed_rows(metric):
    X, y = make_hashed_table(0, row_count=2000)

    means, _ = Bootstrapper(metric=metric).fit_resample(X, y)

    assert means.nnz <= 15 * X.nnz


def test_bootstrapper_keeps_constant_column_exactly():
    X, y = make_continuous_table(3)
    X[:, 0] = 0.1

    means, _ = Bootstrapper(7, weights="random", random_state=0).fit_resample(X, y)

    assert (means[:, 0] == 0.1).all()


def test_random_weights_are_convex_and_on_nearest_rows():
    X = np.diag(np.arange(1.0, 201))  # A new row shows its weights, and the first rows are nearest to all.

    means, _ = Bootstrapper(3, weights="random", random_state=0).fit_resample(X, [0] * 200)

    weights = means / X.diagonal()
    nearest_weights = np.column_stack([weights.diagonal(), weights[:, :2]])[2:]
    assert_allclose(weights.sum(axis=1), 1)
    assert_allclose(nearest_weights.sum(axis=1), 1)
    assert nearest_weights.min() > 0
    assert nearest_weights.std() > 0.1
    assert_allclose(nearest_weights.mean(axis=0), 1 / 3, atol=0.04)


def test_resampled_centers_are_drawn_with_replacement_within_classes():
    X, y = make_tied_table(4, row_count=600)
    y[:2] = 8, 9
    bootstrapper = Bootstrapper(centres="resample", random_state=0)

    _, labels = bootstrapper.fit_resample(X, y)

    assert_array_equal(labels, y)
    assert len(set(bootstrapper.sample_indices_)) / 600 == pytest.approx(1 - 1 / np.e, abs=0.05)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("centres", ["each", "resample"])
@pytest.mark.parametrize("mode", ["replace", "append"])
def test_sample_indices_give_source_of_every_row(container, centres, mode):
    X, y = make_tied_table(6)
    bootstrapper = Bootstrapper(centres=centres, mode=mode, random_state=0)

    new_rows, labels = bootstrapper.fit_resample(container(X), y)

    sources = bootstrapper.sample_indices_
    old_count = len(y) if mode == "append" else 0
    expected = np.vstack([X[:old_count], compute_naive_means(X, y, 5)[sources[old_count:]]])
    assert_allclose(sparse.csr_array(new_rows).toarray(), expected, atol=1e-14)
    assert_array_equal(sources[:old_count], np.arange(old_count))
    assert_array_equal(labels, y[sources])


def test_random_draws_depend_only_on_seed():
    X, _ = make_tied_table(5, row_count=600, column_count=8)
    y = np.arange(600) % 9

    def draw_rows(rows, labels, seed, n_jobs):
        bootstrapper = Bootstrapper(weights="random", centres="resample", random_state=seed, n_jobs=n_jobs)
        return bootstrapper.fit_resample(rows, labels)[0]

    assert_array_equal(draw_rows(sparse.csr_array(X), -y, 1, 3).toarray(), draw_rows(X, y, 1, 1))
    assert not np.allclose(draw_rows(X, y, 2, 1), draw_rows(X, y, 1, 1))


def test_bootstrapper_averages_small_integers_without_overflow():
    means, _ = Bootstrapper().fit_resample(np.array([[0], [255]], np.uint8), [0, 0])

    assert means.tolist() == [[127.5], [127.5]]


def test_bootstrapper_widens_only_non_float_columns():
    dtypes = ["float32", "int64", "Float32", "bool", pd.SparseDtype(int, 0)]
    frame = pd.concat([pd.Series([0, 1], dtype=dtype) for dtype in dtypes], axis=1)

    means, _ = Bootstrapper().fit_resample(frame, [0, 0])

    assert means.dtypes.tolist() == ["float32", "float64", "Float32", "float64", pd.SparseDtype(float, 0.0)]
    assert (means.to_numpy() == 0.5).all()


def test_bootstrapper_keeps_column_indices_beyond_int32():
    X = sparse.csr_array(([2.0, 4.0, 6.0], [3, 4_000_000_000, 3], [0, 2, 3]), (2, 4_000_000_001))

    means, _ = Bootstrapper(mode="append").fit_resample(X, [0, 0])

    assert means.indices[-2:].tolist() == [3, 4_000_000_000]
    assert means.data[-2:].tolist() == [4, 2]


def test_bootstrapper_reduces_error_on_fukunaga_problem():
    test_set = make_fukunaga("I-I", 500, random_state=100)
    training_sets = [make_fukunaga("I-I", 32, random_state=seed) for seed in range(20)]

    def compute_mean_error(datasets):
        return np.mean([1 - KNNClassifier(1).fit(X, y).score(*test_set) for X, y in datasets])

    assert compute_mean_error(training_sets) == pytest.approx(0.19, abs=0.025)
    bootstrapped_sets = [Bootstrapper().fit_resample(X, y) for X, y in training_sets]
    assert compute_mean_error(bootstrapped_sets) == pytest.approx(0.14, abs=0.025)


@pytest.mark.parametrize("name", ["weights", "centres", "mode"])
def test_bootstrapper_rejects_invalid_choice(name):
    with pytest.raises(ValueError, match=f"{name}='other'"):
        Bootstrapper(**{name: "other"}).fit_resample(*make_continuous_table(0))


def test_bootstrapper_reports_out_of_range_row_by_input_position():
    with pytest.raises(ValueError, match=r"row 3\b"):
        Bootstrapper().fit_resample([[0], [1], [2], [1e200]], [0, 0, 1, 1])


def test_bootstrapper_accepts_uint8_n_neighbors():
    X, y = make_fukunaga("I-I", 300, random_state=0)

    assert_array_equal(Bootstrapper(np.uint8(5)).fit_resample(X, y)[0], Bootstrapper(5).fit_resample(X, y)[0])


def test_bootstrapper_gives_same_rows_for_parallel_class(monkeypatch):
    X = np.random.default_rng(0).normal(size=(230, 3))
    y = np.repeat([2, 0, 1], [10, 200, 20])
    expected = Bootstrapper(n_jobs=1).fit_resample(X, y)[0]
    monkeypatch.setattr("knnkit.resampling.bootstrap._PARALLEL_CLASS_THRESHOLD", 100_000)

    assert_array_equal(Bootstrapper(n_jobs=2).fit_resample(X, y)[0], expected)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("metric", METRICS)
def test_bootstrapper_drops_tie_that_shares_only_a_constant_column(metric, container):
    X = np.column_stack([np.full(100, 3.0), np.eye(100)])

    means, _ = Bootstrapper(metric=metric).fit_resample(container(X), np.arange(100) % 2)

    assert_array_equal(sparse.csr_array(means).toarray(), X)


def test_bootstrapper_rejects_fill_in_beyond_memory_limit(monkeypatch):
    frequent_column = np.arange(1000)[:, None] >= 10  # All but one row of each class tie through it.
    X = sparse.hstack([frequent_column, sparse.eye_array(1000)], format="csr")
    monkeypatch.setattr("knnkit.utils.memory.get_memory_limit", lambda: 1e6)

    with pytest.raises(ValueError, match=r"Bootstrapping.*GB"):
        Bootstrapper(metric="cosine").fit_resample(X, np.arange(1000) % 10)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("metric", ["cosine", "hamming"])
def test_bootstrapper_averages_largest_floats_without_overflow(metric, container):
    X = np.random.default_rng(0).uniform(-1.99, 1.99, (12, 3))
    y = np.zeros(12)
    scale = 2.0**1023

    means, _ = Bootstrapper(9, metric=metric).fit_resample(container(X * scale), y)

    expected = Bootstrapper(9, metric=metric).fit_resample(X, y)[0] * scale
    assert_array_equal(sparse.csr_array(means).toarray(), expected)
