import numpy as np
import pytest
from imblearn.over_sampling import SMOTE
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import SpectralClustering
from sklearn.manifold import TSNE, Isomap, trustworthiness
from sklearn.neighbors import KNeighborsTransformer
from sklearn.pipeline import make_pipeline

from knnkit.graph import KNNTransformer

pytestmark = pytest.mark.filterwarnings("error::sklearn.exceptions.EfficiencyWarning")


@pytest.fixture
def X():
    return np.random.default_rng(0).normal(size=(80, 4))


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_fit_transform_matches_scikit_learn(X, mode):
    expected = KNeighborsTransformer(n_neighbors=4, mode=mode).fit_transform(X)

    graph = KNNTransformer(4, mode=mode).fit_transform(X)

    assert_array_equal(graph.indptr, expected.indptr)
    assert_array_equal(graph.indices, expected.indices)
    assert_allclose(graph.data, expected.data)


def test_get_feature_names_out_names_each_training_row(X):
    names = KNNTransformer().fit(X).get_feature_names_out()

    assert names.tolist() == [f"knntransformer{row}" for row in range(80)]


def test_fit_rejects_unknown_mode(X):
    with pytest.raises(ValueError, match="mode='weights'"):
        KNNTransformer(mode="weights").fit(X)


def test_transformer_in_tsne_preserves_neighborhoods(X):
    tsne = TSNE(metric="precomputed", init="random", perplexity=5, max_iter=300, random_state=0, n_jobs=1)

    embedding = make_pipeline(KNNTransformer(16), tsne).fit_transform(X)

    assert trustworthiness(X, embedding) > 0.85


def test_transformer_in_isomap_gives_scikit_learn_embedding(X):
    queries = X[:10] + 0.1
    expected = Isomap(n_neighbors=8).fit(X).transform(queries)

    pipeline = make_pipeline(KNNTransformer(8), Isomap(n_neighbors=8, metric="precomputed")).fit(X)

    assert_allclose(pipeline.transform(queries), expected, atol=1e-9)


def test_transformer_in_spectral_clustering_gives_scikit_learn_clusters(X):
    params = {"n_clusters": 3, "n_neighbors": 8, "random_state": 0}
    expected = SpectralClustering(affinity="nearest_neighbors", **params).fit_predict(X)

    clustering = SpectralClustering(affinity="precomputed_nearest_neighbors", **params)

    assert_array_equal(make_pipeline(KNNTransformer(8), clustering).fit_predict(X), expected)


def test_transformer_in_smote_gives_same_synthetic_rows(X):
    y = np.arange(80) < 20
    expected, _ = SMOTE(k_neighbors=5, random_state=0).fit_resample(X, y)

    resampled, _ = SMOTE(k_neighbors=KNNTransformer(6), random_state=0).fit_resample(X, y)

    assert_array_equal(resampled, expected)
