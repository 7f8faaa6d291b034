"""Small training sets for the tests of resampling and bagging."""

import numpy as np
from scipy import sparse

METRICS = ["euclidean", "cosine", "manhattan", "hamming", "jaccard"]


def make_tied_table(seed, row_count=90, column_count=4, class_count=3):
    """Return rows on a small grid, with duplicates and zero rows, and noisy labels."""
    rng = np.random.default_rng(seed)
    X = rng.choice([0, 0, 0.1, 0.7], size=(row_count, column_count))
    noise_mask = rng.random(row_count) < 0.3
    y = np.where(noise_mask, rng.integers(class_count, size=row_count), (X > 0).sum(axis=1) % class_count)
    return X, y


def make_continuous_table(seed, row_count=90, column_count=4):
    """Return rows without ties, in two overlapping classes."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    return X, (X[:, 0] + rng.normal(size=row_count) > 0).astype(int)


def make_wide_table(seed, row_count=90, column_count=200):
    """Return rows that are mostly zero, which the search stores as sparse."""
    rng = np.random.default_rng(seed)
    shape = row_count, column_count
    X = rng.choice([-0.3, 0.3, 1.1], size=shape) * (rng.random(shape) < 0.015)
    return X, rng.integers(2, size=row_count)


def make_hashed_table(seed, row_count):
    """Return sparse binary rows of 6 to 8 values, almost none of which share a column, and random labels."""
    rng = np.random.default_rng(seed)
    indptr = np.append(0, rng.integers(6, 9, size=row_count).cumsum())
    X = sparse.csr_array(
        (np.ones(indptr[-1]), rng.integers(2**24, size=indptr[-1]), indptr), (row_count, 2**24)
    )
    X.sum_duplicates()
    return X, rng.integers(2, size=row_count)


TABLES = [make_tied_table, make_continuous_table, make_wide_table]
