import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnkit import HashReducer


@parametrize_with_checks(
    [HashReducer(), HashReducer(40, metric="euclidean"), HashReducer(output="projections")]
)
def test_reducer_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("column_count", [3, 200, 10_000])
def test_bits_estimate_angles(column_count):
    X = np.random.default_rng(0).random((25, column_count)) - 0.3
    angles = np.arccos(1 - pdist(X, "cosine")) / np.pi
    assert_allclose(pdist(HashReducer(4096).fit_transform(X), "hamming"), angles, atol=0.04)


@pytest.mark.parametrize("column_count", [3, 200, 10_000])
def test_projections_preserve_distances(column_count):
    X = np.random.default_rng(0).random((25, column_count)) - 0.3
    assert_allclose(pdist(HashReducer(2000, output="projections").fit_transform(X)), pdist(X), rtol=0.08)


def test_euclidean_bits_follow_distance_far_from_the_origin():
    X = 1e6 + np.random.default_rng(1).normal(size=(200, 2))
    bits = HashReducer(512, metric="euclidean").fit_transform(X)
    assert np.corrcoef(pdist(bits, "hamming"), pdist(X))[0, 1] > 0.85


@pytest.mark.parametrize("params", [{}, {"metric": "euclidean"}, {"output": "projections"}])
def test_reducer_is_invariant_to_storage_order_and_batch(params):
    X = sp.random_array((1500, 60), density=0.2, rng=np.random.default_rng(2), format="csr")
    expected = HashReducer(45, **params).fit_transform(X)
    model = HashReducer(45, **params).fit(X.toarray()[::-1])
    assert_array_equal(model.transform(X.toarray()), expected)
    assert_array_equal(model.transform(X[[7]]), expected[[7]])


def test_reducer_size_is_independent_of_column_count():
    columns = [3, 3 + 2**12, 4_000_000_000, 3 + 2**32]
    X = sp.csr_array((np.ones(4), (np.arange(4), columns)), (4, 2**33))
    model = HashReducer(512).fit(X)
    assert_allclose(pdist(model.transform(X), "hamming"), 0.5, atol=0.1)
    assert len(pickle.dumps(model)) < 1e6


def test_reducer_hashes_follow_seed():
    first, again, other = (HashReducer(random_state=seed).fit_transform(np.eye(3)) for seed in (1, 1, 2))
    assert_array_equal(first, again)
    assert (first != other).any()


@pytest.mark.parametrize("params", [{"n_components": 0}, {"output": "bytes"}, {"metric": "near"}])
def test_reducer_rejects_invalid_parameter(params):
    with pytest.raises(ValueError, match=next(iter(params))):
        HashReducer(**params).fit(np.eye(3))


def test_reducer_rejects_overflow():
    with pytest.raises(ValueError, match="too large"):
        HashReducer(8).fit_transform(np.full((2, 500), 1e308))
