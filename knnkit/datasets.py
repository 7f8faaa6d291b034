"""Sample data that needs no network. Loaders and `make_` functions return `(X, y)`."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn import datasets

from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.utils.indexing import count_rows
from knnkit.validation import check_choice, check_count, check_fraction, convert_to_pandas, encode_labels

type Seed = int | np.random.Generator | None

SAMPLES = ("iris", "wine", "breast_cancer", "digits")

# The second class's means and variances. The first class is standard normal.
_FUKUNAGA = {
    "I-I": ([2.56, 0, 0, 0, 0, 0, 0, 0], [1.0] * 8),
    "I-4I": ([0.0] * 8, [4.0] * 8),
    "I-Lambda": (
        [3.86, 3.10, 0.84, 0.84, 1.64, 1.08, 0.26, 0.01],
        [8.41, 12.06, 0.12, 0.22, 1.49, 1.77, 0.35, 2.73],
    ),
}
BAYES_ERRORS = {"I-I": 0.100, "I-4I": 0.090, "I-Lambda": 0.018}


def load_sample(name: str) -> tuple[pd.DataFrame, pd.Series]:
    """Return one of `SAMPLES`, the UCI sets that scikit-learn bundles, with named columns and classes.

    The 64 columns of "digits" are 8 by 8 images.

    >>> X, y = load_sample("iris")
    >>> X.shape, X.columns[0], y[0]
    ((150, 4), 'sepal length (cm)', 'setosa')
    """
    bunch = getattr(datasets, f"load_{check_choice('name', name, SAMPLES)}")()
    X = pd.DataFrame(bunch.data, columns=list(map(str, bunch.feature_names)))
    return X, pd.Series(np.asarray(bunch.target_names)[bunch.target].tolist(), name="class")


def make_fukunaga(
    problem: str = "I-I", n_per_class: int = 100, *, random_state: Seed = None
) -> tuple[Floats, Ints]:
    """Draw two Gaussian classes in 8 columns [1]_. `BAYES_ERRORS` has the minimum error rates.

    Parameters
    ----------
    problem : {"I-I", "I-4I", "I-Lambda"}
        The classes differ in mean, in variance, or in both. "I-Λ" is "I-Lambda".

    References
    ----------
    .. [1] Fukunaga (1990). Introduction to Statistical Pattern Recognition, 2nd edition.

    Examples
    --------
    >>> make_fukunaga("I-4I", 32, random_state=0)[0].shape
    (64, 8)
    """
    means, variances = _FUKUNAGA[check_choice("problem", str(problem).replace("Λ", "Lambda"), _FUKUNAGA)]
    rng = np.random.default_rng(random_state)
    y = rng.permutation(np.repeat([0, 1], check_count("n_per_class", n_per_class, 1)))
    X = rng.normal(size=(len(y), 8))
    X[y == 1] = X[y == 1] * np.sqrt(variances) + means
    return X, y


def make_word_counts(
    n_rows: int = 1000,
    n_words: int = 5000,
    *,
    n_classes: int = 4,
    length: int = 60,
    topical: float = 0.2,
    random_state: Seed = None,
) -> tuple[sparse.csr_array, Ints]:
    """Draw documents of about `length` words, as CSR counts whose frequencies follow Zipf's law.

    A fraction `topical` of the words come from the class's own ranking of the vocabulary, and the rest from
    a ranking that all classes share.
    """
    check_count("n_rows", n_rows)
    check_count("n_words", n_words)
    check_count("n_classes", n_classes)
    check_count("length", length)
    rng = np.random.default_rng(random_state)
    y = rng.permutation(np.arange(n_rows) % n_classes)
    rows = np.repeat(np.arange(n_rows), np.ceil(rng.gamma(3, length / 3, n_rows)).astype(int))
    is_topical = rng.random(len(rows)) < check_fraction("topical", topical)
    # Ranks start later for topic words, since no single one is as common as "the".
    first_ranks = np.where(is_topical, 10, 1)
    words = (first_ranks * (1 + n_words / first_ranks) ** rng.random(len(rows)) - first_ranks).astype(int)
    rankings = np.array([rng.permutation(n_words) for _ in range(n_classes)])
    words[is_topical] = rankings[y[rows[is_topical]], words[is_topical]]
    indices = rows.astype(np.int32), words.astype(np.int32)  # Much of scikit-learn rejects int64 indices.
    return sparse.csr_array((np.ones(len(rows)), indices), shape=(n_rows, n_words)), y


def add_label_noise(y: ArrayLike, share: float = 0.2, *, random_state: Seed = None) -> Array | pd.Series:
    """Return a copy of `y` in which the fraction `share` of the labels, drawn at random, is another class.

    With one seed, a larger fraction keeps the changes of a smaller one.

    >>> y = np.arange(100) % 3
    >>> int((add_label_noise(y, 0.2, random_state=0) != y).sum())
    20
    """
    classes, codes = encode_labels(y, count_rows(y))
    change_count = round(check_fraction("share", share) * len(codes))
    if change_count and len(classes) < 2:
        raise ValueError(f"y must have at least 2 classes for share={share}, got one class.")
    rng = np.random.default_rng(random_state)
    changed_rows = rng.permutation(len(codes))[:change_count]
    codes[changed_rows] += 1 + (rng.random(change_count) * (len(classes) - 1)).astype(int)
    noisy = classes[codes % len(classes)]
    return pd.Series(noisy, y.index, y.dtype, y.name) if isinstance(y, pd.Series) else noisy


def add_noise_columns(X: Matrix, n_columns: int, *, scale: float = 1.0, random_state: Seed = None) -> Matrix:
    """Return `X` followed by uninformative Gaussian columns, which a DataFrame names "noise_0" and so on."""
    X = convert_to_pandas(X)
    shape = np.shape(X)[0], check_count("n_columns", n_columns, 0)
    noise = np.random.default_rng(random_state).normal(0, scale, shape)
    if isinstance(X, pd.DataFrame):
        names = (f"noise_{index}" for index in range(X.shape[1] + n_columns))
        new_names = [name for name in names if name not in X.columns][:n_columns]
        return pd.concat([X, pd.DataFrame(noise, X.index, new_names)], axis=1)
    return sparse.hstack([X, noise], format="csr") if sparse.issparse(X) else np.hstack([X, noise])
