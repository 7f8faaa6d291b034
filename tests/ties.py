"""Rows with large ties, and a measure of the memory that a search of them takes."""

import tracemalloc

import numpy as np
from scipy import sparse

from knnkit.voting import WEIGHTINGS

# Under cosine a disjoint query ties with all other rows, and under the other metrics with the shortest rows.
METRICS_AND_WEIGHTS = [
    *(("cosine", weights) for weights in WEIGHTINGS),
    ("euclidean", "distance"),
    ("hamming", "uniform"),
]


def measure_peak_bytes(function):
    """Return the function's result, and the peak of its allocations."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def make_disjoint_rows(row_count, query_count):
    """Return unit rows with a column each, and queries that share no column with them, so all rows tie."""
    identity = sparse.eye_array(row_count + query_count, format="csr")
    return identity[:row_count], identity[row_count:]


def make_grid_rows(rng, row_count):
    """Return rows with duplicates, zero rows and negative cosines."""
    return rng.integers(-1, 2, (row_count, 2)) * 0.1


def make_short_sparse_rows(rng, row_count):
    """Return rows of which many share no column with any other, and some are duplicates."""
    distinct_count = row_count * 4 // 5
    shape = distinct_count, 900
    rows = sparse.random_array(shape, density=0.002, rng=rng, format="csr", data_sampler=rng.standard_normal)
    return rows[np.arange(row_count) % distinct_count]
