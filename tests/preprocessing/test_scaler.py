import statistics
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import pdist
from sklearn import preprocessing
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnkit.preprocessing import SCALING_METHODS, FeatureScaler, TableEncoder, make_scaler

COLUMN_METHODS = ["std", "minmax", "maxabs", "auto"]
PEERS = {
    "std": preprocessing.StandardScaler(with_mean=False),
    "minmax": preprocessing.MinMaxScaler(),
    "maxabs": preprocessing.MaxAbsScaler(),
    "l2": preprocessing.Normalizer(),
    "tfidf": TfidfTransformer(),
}


def to_dense(X):
    return X.toarray() if sparse.issparse(X) else X


def make_ill_conditioned_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, 12)) * 10.0 ** rng.integers(-9, 9, 12)
    X[:, :3] = rng.normal(size=(row_count, 3)) + np.array([1.7e9, -1.7e9, 1.7e9])
    X[0, 2] = X[:, 3] = 0
    X[:, 4] = 0.1
    X[:, 5] = np.sort(rng.uniform(1, 9, row_count))
    X[:, 8:] *= rng.random((row_count, 4)) < 0.2
    return X


@parametrize_with_checks([FeatureScaler(), FeatureScaler("minmax"), FeatureScaler("tfidf")])
def test_scaler_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("container", [np.array, np.asfortranarray, sparse.csr_array])
@pytest.mark.parametrize("method", PEERS)
def test_scaler_matches_scikit_learn(method, container):
    train, test = np.random.default_rng(1).poisson(0.7, (2, 60, 9)) * 1.0
    test[0] = 0
    train[:, 1] -= 2
    queries = container(test)
    scaled = FeatureScaler(method).fit(container(train)).transform(queries)
    assert sparse.issparse(scaled) == sparse.issparse(queries)
    assert_allclose(to_dense(scaled), to_dense(PEERS[method].fit(train).transform(test)), atol=1e-14)
    assert_array_equal(to_dense(queries), test)


def test_std_is_accurate_to_last_digit():
    X = make_ill_conditioned_rows(500)
    assert_allclose(
        FeatureScaler().fit(X).scale_, [statistics.pstdev(column) or np.inf for column in X.T.tolist()], 5e-16
    )


@pytest.mark.parametrize("row_count", [40, 50_000])
@pytest.mark.parametrize("method", SCALING_METHODS)
def test_scaler_is_invariant_to_order_storage_and_shards(method, row_count):
    X = make_ill_conditioned_rows(row_count)
    expected = FeatureScaler(method).fit_transform(X)
    order = np.random.default_rng(2).permutation(row_count)
    assert_array_equal(FeatureScaler(method).fit_transform(X[order]), expected[order])
    assert_array_equal(FeatureScaler(method).fit_transform(sparse.csr_array(X)).toarray(), expected)
    scaler = FeatureScaler(method).partial_fit(X[:1]).partial_fit(sparse.csr_array(X[1:7]))
    assert_array_equal(scaler.merge(FeatureScaler(method).fit(X[7:])).transform(X), expected)


def test_minmax_fills_only_sparse_columns_with_nonzero_minimum():
    scaled = FeatureScaler("minmax").fit_transform(sparse.csr_array([[-1, 0], [0, 0], [3, 2]]))
    assert scaled.toarray().tolist() == [[0, 0], [0.25, 0], [1, 1]]
    assert scaled.nnz == 3


@pytest.mark.parametrize("magnitude", [1e200, 1e-200, 1e307, 1e-305])
@pytest.mark.parametrize("method", PEERS)
def test_scaler_is_invariant_to_extreme_magnitudes(method, magnitude):
    X = np.random.default_rng(4).uniform(-1, 1, (30, 4))
    scaler = FeatureScaler(method).fit(X[:9] * magnitude).partial_fit(X[9:] * magnitude)
    assert_allclose(scaler.transform(X * magnitude), FeatureScaler(method).fit_transform(X), atol=1e-14)


@pytest.mark.parametrize("method", [*PEERS, "auto"])
def test_scaler_memory_is_linear_in_nonzeros(method):
    narrow = sparse.csr_array([[1.0, 0, -2, 0], [3, 0, 0, 0], [0, 0, 5, 0], [1, 7, 0, 2]])
    columns = np.array([3, 70, 3_000_000_000, 3_999_999_999])[narrow.indices]
    wide = sparse.csr_array((narrow.data, columns, narrow.indptr), shape=(4, 4_000_000_000))
    expected = FeatureScaler(method).fit(narrow[:3]).transform(narrow)
    FeatureScaler(method).fit(wide).partial_fit(wide).transform(wide)  # Compiling allocates too.
    tracemalloc.start()
    scaled = FeatureScaler(method).fit(wide[:2]).partial_fit(wide[2:3]).transform(wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_array_equal(scaled.data, expected.data)
    assert peak < 1e6


@pytest.mark.parametrize("method", PEERS)
def test_scaler_fitted_on_compacted_columns_scales_dense_rows(method):
    X = sparse.random_array((20, 70_000), density=0.0003, rng=5, format="csr")
    scaler = FeatureScaler(method).fit(X[:10])
    assert_array_equal(scaler.transform(X.toarray()), scaler.transform(X).toarray())


def test_scaler_matches_frame_columns_by_name():
    frame = pd.DataFrame({"a": [1, 3], "b": [0, 8]}, index=[7, 9])
    scaled = FeatureScaler().set_output(transform="pandas").fit(frame).transform(frame[["b", "a"]])
    assert scaled.to_dict() == {"a": {7: 1, 9: 3}, "b": {7: 0, 9: 2}}


def test_scaler_is_unfitted_after_failed_fit():
    scaler = FeatureScaler("minmax").fit([[1], [3]])
    with pytest.raises(ValueError, match="range"):
        scaler.fit([[0, 1e308], [0, -1e308]])
    with pytest.raises(ValueError, match="not fitted"):
        scaler.transform([[1, 2]])


@pytest.mark.parametrize("offset", [0, 10**6, 10**9])
def test_std_of_sparse_integers_equals_dense(offset):
    X = np.random.default_rng(0).integers(-3, 4, size=(200, 6)) + np.array([0, 0, 0, offset, -offset, 9])
    rows, expected = sparse.csr_array(X), FeatureScaler().fit(X).scale_
    assert_array_equal(FeatureScaler().fit(rows).scale_, expected)
    assert_array_equal(FeatureScaler().fit(rows[:70]).partial_fit(rows[70:]).scale_, expected)


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
@pytest.mark.parametrize("method", COLUMN_METHODS)
@pytest.mark.parametrize(
    "values", [(0, 0), (-7, -7), (0.3, 0.1 + 0.2), (np.float32(0.3), np.nextafter(np.float32(0.3), 1))]
)
def test_scaler_zeroes_constant_column(values, method, container):
    scaler = FeatureScaler(method).fit(container(np.c_[values, [1, 3]]))

    scaled = scaler.transform(container(np.float32([[0.3, 3], [1e30, 3]])))

    assert to_dense(scaled)[:, 0].tolist() == [0, 0]


@pytest.mark.parametrize("values", [(1e-200, 3e-200), (1e9, 1e9 + 0.001), (20240102, 20240104)])
def test_std_scales_column_with_small_real_variation(values):
    assert np.ptp(FeatureScaler().fit_transform(np.reshape(values, (2, 1)))) == pytest.approx(2, rel=1e-3)


def test_std_of_large_sparse_rows_equals_dense():
    rng = np.random.default_rng(0)
    X = rng.poisson(1, (9000, 100)).astype(float)
    X[:, 70:] *= rng.random(30)

    assert_array_equal(FeatureScaler().fit(sparse.csr_array(X)).scale_, FeatureScaler().fit(X).scale_)


@pytest.mark.parametrize("method", SCALING_METHODS)
def test_scaler_accepts_all_zero_sparse_rows(method):
    assert FeatureScaler(method).fit_transform(sparse.csr_array((3, 100_000))).nnz == 0


@pytest.mark.parametrize(
    "params", [{"method": "zscore"}, {"category_ranges": (3,)}, {"text_ranges": ((2, 1),)}]
)
def test_scaler_rejects_invalid_parameter(params):
    with pytest.raises(ValueError, match=f"got {next(iter(params))}="):
        FeatureScaler(**params).fit([[1]])


def test_merge_rejects_other_method():
    with pytest.raises(ValueError, match="method='std', got 'l2'"):
        FeatureScaler().fit([[1]]).merge(FeatureScaler("l2").fit([[1]]))


def encode_and_scale(table, method):
    encoder = TableEncoder()
    rows = encoder.fit_transform(table)
    return to_dense(make_scaler(method, encoder).fit_transform(rows))


@pytest.mark.parametrize("method", SCALING_METHODS)
def test_make_scaler_gives_equal_distance_to_every_category_mismatch(method):
    table = pd.DataFrame({"town": ["rare", None, "small", "small", *["common"] * 96]})

    distances = pdist(encode_and_scale(table, method)[[0, 1, 2, 4]])

    assert_allclose(distances, 2 if method in ("std", "auto") else np.sqrt(2))


@pytest.mark.parametrize("method", COLUMN_METHODS)
def test_make_scaler_zeroes_one_valued_category(method):
    table = pd.DataFrame({"site": ["north"] * 3, "age": [1, 2, 4]})

    assert encode_and_scale(table, method)[:, 0].tolist() == [0, 0, 0]


@pytest.mark.parametrize("method", COLUMN_METHODS)
def test_make_scaler_gives_text_the_variance_of_other_columns(method):
    rng = np.random.default_rng(0)
    notes = [f"the parcel came after day{index} and was late" for index in range(40)]
    table = pd.DataFrame({"age": rng.normal(40, 9, 40), "weight": rng.random(40), "note": notes})

    scaled = encode_and_scale(table, method)

    assert scaled[:, 2:].var(axis=0).sum() == pytest.approx(scaled[:, :2].var(axis=0).sum())
