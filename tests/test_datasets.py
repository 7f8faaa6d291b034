import numpy as np
import pytest
from scipy import sparse
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.naive_bayes import MultinomialNB

from knnkit import datasets


@pytest.mark.parametrize(("name", "n_classes"), list(zip(datasets.SAMPLES, [3, 3, 2, 10], strict=True)))
def test_load_sample_returns_named_columns_and_classes(name, n_classes):
    X, y = datasets.load_sample(name)
    assert (len(y), y.nunique()) == (len(X), n_classes)
    assert all(type(column) is str for column in X.columns)


@pytest.mark.parametrize(("problem", "error"), datasets.BAYES_ERRORS.items())
def test_make_fukunaga_attains_bayes_error(problem, error):
    X, y = datasets.make_fukunaga(problem, 100_000, random_state=0)
    assert 1 - QuadraticDiscriminantAnalysis().fit(X, y).score(X, y) == pytest.approx(error, abs=0.0015)


def test_make_word_counts_is_sparse_and_informative():
    X, y = datasets.make_word_counts(random_state=0)
    assert X.shape == (1000, 5000) and X.nnz < 60 * 1000
    assert X.sum() / 1000 == pytest.approx(60, rel=0.1)
    assert MultinomialNB().fit(X[:700], y[:700]).score(X[700:], y[700:]) > 0.8
    assert (datasets.make_word_counts(random_state=0)[0] != X).nnz == 0


def test_add_label_noise_nests_changes_across_fractions():
    y = datasets.load_sample("iris")[1][::-1]
    light_noise, heavy_noise = (datasets.add_label_noise(y, share, random_state=0) for share in (0.1, 0.4))
    assert ((light_noise != y).sum(), (heavy_noise != y).sum()) == (15, 60)
    assert heavy_noise[light_noise != y].equals(light_noise[light_noise != y])


def test_add_label_noise_rejects_percentage():
    with pytest.raises(ValueError, match="share=20"):
        datasets.add_label_noise([0, 1], 20)


def test_add_noise_columns_keeps_container_type():
    X = datasets.load_sample("iris")[0]
    frame = datasets.add_noise_columns(X, 2, random_state=0)
    assert datasets.add_noise_columns(frame, 1).columns[4:].tolist() == ["noise_0", "noise_1", "noise_2"]
    assert np.array_equal(datasets.add_noise_columns(X.to_numpy(), 2, random_state=0), frame)
    assert np.array_equal(datasets.add_noise_columns(sparse.csr_array(X), 2, random_state=0).toarray(), frame)
