import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

from knnkit.datasets import make_word_counts
from knnkit.preprocessing import FeatureScaler

RNG = np.random.default_rng(0)
WORD_COUNTS = make_word_counts(200, 900, length=20, random_state=0)[0].toarray()
ONE_HOT = np.hstack([np.eye(50)[RNG.integers(50, size=200)] for _ in range(4)])
EMBEDDINGS = normalize(RNG.normal(size=(200, 12)))

# The rows, and the expected method and metric.
CASES = {
    "word_counts": (WORD_COUNTS, "tfidf", "cosine"),
    "small_vocabulary": (WORD_COUNTS[:, :60], "tfidf", "cosine"),
    "word_presence": (np.sign(WORD_COUNTS), "tfidf", "cosine"),
    "tfidf": (TfidfTransformer().fit_transform(WORD_COUNTS).toarray(), "l2", "cosine"),
    "signed_hashes": (WORD_COUNTS * RNG.choice([-1, 1], 900), "l2", "cosine"),
    "narrow_tfidf": (TfidfTransformer().fit_transform(WORD_COUNTS[:, 3:13]).toarray(), "none", "cosine"),
    "embeddings": (EMBEDDINGS, "none", "cosine"),
    "float16_embeddings": (EMBEDDINGS.astype(np.float16), "none", "cosine"),
    "pixels": (load_digits().data, "none", "euclidean"),
    "one_hot": (ONE_HOT, "none", "euclidean"),
    "one_hot_and_measurement": (np.c_[ONE_HOT, RNG.integers(20, 80, 200)], "std", "euclidean"),
    "one_hot_and_sparse_amount": (
        np.c_[ONE_HOT, np.arange(200) * 50 * (np.arange(200) % 3 == 0)],
        "std",
        "euclidean",
    ),
    "counts_and_income": (np.c_[WORD_COUNTS, RNG.integers(20_000, 90_000, 200)], "std", "euclidean"),
    "sparse_mixed_units": (WORD_COUNTS[:, 100:] * np.geomspace(0.01, 1000, 800), "std", "euclidean"),
    "measurements": (load_breast_cancer().data, "std", "euclidean"),
    "graded_scales": (RNG.normal(size=(200, 30)) * np.linspace(1, 10, 30), "std", "euclidean"),
    "tiny_pixels": (load_digits().data * 1e-200, "std", "euclidean"),
}


@pytest.mark.parametrize("container", [np.asarray, lambda X: sparse.csr_array(X.astype(float))])
@pytest.mark.parametrize("case", CASES)
def test_auto_chooses_method_and_metric_from_values(case, container):
    X, method, metric = CASES[case]

    scaler = FeatureScaler("auto").fit(container(X))

    assert (scaler.method_, scaler.metric_) == (method, metric)


@pytest.mark.parametrize("value", [0, 1, -0.3, 1e9])
@pytest.mark.parametrize("case", CASES)
def test_auto_ignores_constant_columns(case, value):
    X = CASES[case][0]
    constants = np.full((len(X), 40), value, float)
    constants[0] = np.nextafter(value, 0)
    expected = FeatureScaler("auto").fit(X)

    scaler = FeatureScaler("auto").fit(np.c_[X, constants])

    assert scaler.metric_ == expected.metric_
    assert_array_equal(scaler.transform(np.c_[X, constants + 7]), np.c_[expected.transform(X), 0 * constants])


@pytest.mark.parametrize("case", CASES)
def test_auto_on_shards_equals_one_fit(case):
    X = CASES[case][0].astype(float)
    expected = FeatureScaler("auto").fit(X)

    scaler = FeatureScaler("auto").partial_fit(X[:1]).partial_fit(sparse.csr_array(X[1:7]))
    scaler.merge(FeatureScaler("auto").fit(X[7:]))

    assert (scaler.method_, scaler.metric_) == (expected.method_, expected.metric_)
    assert_array_equal(scaler.scale_, expected.scale_)


@pytest.mark.parametrize("values", [(0, 1), (1, 2), (-0.1, 0.7), (1e9, 1e9 + 1)])
@pytest.mark.parametrize("minority_count", [1, 10, 100, 199])
def test_auto_gives_two_valued_column_mismatch_distance_2(values, minority_count):
    column = np.where(np.arange(200) < minority_count, *values)

    scaled = FeatureScaler("auto").fit_transform(np.c_[column, RNG.normal(size=(200, 20))])

    assert np.ptp(scaled[:, 0]) == pytest.approx(2)


def test_auto_pools_pixels_beside_a_measurement():
    pixels = load_digits().data
    income = RNG.normal(50_000, 9000, len(pixels))

    divisors = FeatureScaler("auto").fit(np.c_[income, pixels]).scale_

    varies = pixels.std(axis=0) > 0
    assert divisors[0] == pytest.approx(income.std())
    assert_allclose(divisors[1:][varies], np.sqrt(pixels.var(axis=0)[varies].mean()))


def test_auto_scales_long_tailed_column_apart_from_columns_of_equal_range():
    long_tailed = np.append(100, RNG.normal(10, 2, 499))

    divisors = FeatureScaler("auto").fit(np.c_[long_tailed, RNG.uniform(0, 100, (500, 20))]).scale_

    assert divisors[0] == pytest.approx(long_tailed.std())


def test_auto_scales_rare_indicator_apart_from_shared_unit():
    indicator = np.arange(500) < 20

    assert FeatureScaler("auto").fit(np.c_[indicator, RNG.uniform(0, 100, (500, 20))]).scale_[0] == 0.5


def test_auto_drops_columns_absent_from_sparse_training_rows():
    training_rows = sparse.csr_array(WORD_COUNTS)
    training_rows.resize(200, 2**30)
    queries = training_rows + sparse.csr_array(([9.0], ([0], [2**29])), shape=training_rows.shape)
    scaler = FeatureScaler("auto").fit(training_rows)

    assert (scaler.transform(queries) != scaler.transform(training_rows)).nnz == 0


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("X", [EMBEDDINGS, RNG.normal(size=(200, 64))])
def test_auto_keeps_embedding_values(X, dtype):
    scaled = FeatureScaler("auto").fit_transform(X.astype(dtype))

    assert scaled.dtype == np.float32
    assert_array_equal(scaled, X.astype(dtype))
