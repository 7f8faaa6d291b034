"""The contract that both resamplers share."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnkit import Bootstrapper, FeatureScaler, KNNClassifier, OutlierPruner
from tests.tables import METRICS, make_continuous_table, make_hashed_table, make_tied_table, make_wide_table

each_resampler = pytest.mark.parametrize("resampler_class", [Bootstrapper, OutlierPruner])


def measure_peak_bytes(resampler, X, y):
    resampler.fit_resample(X[:300], y[:300])  # Loads the kernels.
    tracemalloc.start()
    try:
        resampler.fit_resample(X, y)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@parametrize_with_checks([Bootstrapper(), OutlierPruner()])
def test_resampler_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@each_resampler
def test_resampler_runs_in_each_fold_of_imbalanced_learn_pipeline(resampler_class):
    pipeline = pytest.importorskip("imblearn.pipeline").make_pipeline(resampler_class(), KNNClassifier(1))
    X, y = make_continuous_table(1, row_count=200)
    expected = [
        KNNClassifier(1).fit(*resampler_class().fit_resample(X[train], y[train])).score(X[test], y[test])
        for train, test in StratifiedKFold().split(X, y)
    ]

    assert cross_val_score(pipeline, X, y).tolist() == expected


@each_resampler
def test_fit_resample_keeps_pandas_index_columns_and_categories(resampler_class):
    X, y = make_tied_table(2)
    index = pd.date_range("2020-01-01", periods=len(y), name="day")[::-1]
    frame = pd.DataFrame(X, index, ["a", "b", 3, "d"])
    labels = pd.Series(pd.Categorical.from_codes(y, ["z", "y", "x", "unused"]), index, name="kind")
    resampler = resampler_class()

    new_frame, new_labels = resampler.fit_resample(frame, labels)

    expected_rows = resampler_class().fit_resample(X, y)[0]
    expected = pd.DataFrame(expected_rows, index.take(resampler.sample_indices_), frame.columns)
    pd.testing.assert_frame_equal(new_frame, expected)
    pd.testing.assert_series_equal(new_labels, labels.iloc[resampler.sample_indices_])


@each_resampler
@pytest.mark.parametrize("column_count", [20, 200])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fit_resample_keeps_sparse_frame_dtypes(resampler_class, column_count, dtype):
    X, y = make_wide_table(3, column_count=column_count)
    X = X.astype(dtype)
    frame = pd.DataFrame(X, index=np.arange(len(y))[::-1]).astype(pd.SparseDtype(dtype, 0.0))

    new_frame, _ = resampler_class().fit_resample(frame, y)

    assert new_frame.dtypes.tolist() == frame.dtypes.tolist()
    assert_array_equal(new_frame.to_numpy(), resampler_class().fit_resample(X, y)[0])


@each_resampler
@pytest.mark.parametrize(
    "container", [sparse.csr_matrix, sparse.csc_array, sparse.coo_matrix, sparse.lil_array]
)
def test_fit_resample_keeps_sparse_format(resampler_class, container):
    X, y = make_wide_table(4)

    new_rows, _ = resampler_class().fit_resample(container(X), y)

    assert type(new_rows) is container
    assert_array_equal(new_rows.toarray(), resampler_class().fit_resample(X, y)[0])


@each_resampler
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, sparse.coo_array])
def test_fit_resample_keeps_float32(resampler_class, container):
    X, y = make_wide_table(4)

    new_rows, _ = resampler_class().fit_resample(container(X.astype(np.float32)), y)

    assert new_rows.dtype == np.float32


@each_resampler
def test_fit_resample_keeps_polars_containers(resampler_class):
    polars = pytest.importorskip("polars")
    X, y = make_continuous_table(5, column_count=2)
    frame = polars.DataFrame({"narrow": X[:, 0].astype(np.float32), "wide": X[:, 1]})

    new_frame, new_labels = resampler_class().fit_resample(frame, polars.Series("label", y))

    expected_rows, expected_labels = resampler_class().fit_resample(frame.to_numpy(), y)
    assert new_frame.schema == frame.schema
    assert_allclose(new_frame.to_numpy(), expected_rows, rtol=1e-7)
    assert new_labels.equals(polars.Series("label", expected_labels), check_names=True)


@each_resampler
def test_fit_resample_keeps_large_integer_labels_distinct(resampler_class):
    X, y = make_continuous_table(5)

    _, labels = resampler_class().fit_resample(X.tolist(), [2**53 + int(label) for label in y])

    assert set(labels.tolist()) == {2**53, 2**53 + 1}


@pytest.mark.parametrize(
    "resampler", [Bootstrapper(1), Bootstrapper(mode="append"), OutlierPruner(target_accuracy=0)]
)
def test_fit_resample_returns_copies(resampler):
    X, y = make_continuous_table(6)
    X.flags.writeable = False
    y.flags.writeable = False

    new_rows, new_labels = resampler.fit_resample(X, y)

    assert not np.shares_memory(new_rows, X)
    assert not np.shares_memory(new_labels, y)


@each_resampler
@pytest.mark.parametrize(("name", "value"), [("n_neighbors", 0), ("metric", "other"), ("n_jobs", 0)])
def test_fit_resample_rejects_invalid_parameter(resampler_class, name, value):
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        resampler_class(**{name: value}).fit_resample(*make_continuous_table(0))


@each_resampler
def test_fit_resample_uses_linear_memory_on_duplicate_rows(resampler_class):
    X = np.full((50_000, 2), 0.1)
    y = np.arange(50_000) % 10 < 3

    assert measure_peak_bytes(resampler_class(), X, y) < 60e6


@each_resampler
@pytest.mark.parametrize("metric", METRICS)
def test_fit_resample_uses_linear_memory_on_disjoint_rows(resampler_class, metric):
    X, y = make_hashed_table(0, row_count=4000)

    assert measure_peak_bytes(resampler_class(metric=metric, n_jobs=2), X, y) < 20e6


def test_resampling_ignores_row_order_with_many_duplicates():
    rng = np.random.default_rng(7)
    X = rng.integers(3, size=(5000, 3)) * [0.1, 7.3, 1e3]
    y = ((X > 0).sum(axis=1) + (rng.random(5000) < 0.3)) % 3
    queries = np.vstack([np.unique(X, axis=0), rng.integers(5, size=(200, 3)) * [0.05, 3.65, 500]])

    def predict_probabilities(order):
        scaler = FeatureScaler("std").fit(X[order])
        pruned_rows, pruned_labels = OutlierPruner().fit_resample(scaler.transform(X[order]), y[order])
        assert len(pruned_labels) < 5000
        model = KNNClassifier().fit(*Bootstrapper().fit_resample(pruned_rows, pruned_labels))
        return model.predict_proba(scaler.transform(queries))

    expected = predict_probabilities(np.arange(5000))
    for _ in range(4):
        assert_array_equal(predict_probabilities(rng.permutation(5000)), expected)
