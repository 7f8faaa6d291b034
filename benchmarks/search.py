"""`fit` and `predict` with k = 10 on public data."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp

from benchmarks.harness import Case, Comparison, Measurement, load_dataset, measure_best_time
from benchmarks.peers import make_search_comparison
from knnkit import KNNClassifier, Recipe
from knnkit.kernels.simd import LANES

WIDE_ROWS_TARGET = 2 if LANES == 16 else 1.5
SPEEDUP_TARGET = 1.9
# (name, k, metric, scaling, correct test rows). The first two are the published 1-NN results.
KNOWN_RESULTS = [
    ("optdigits", 1, "euclidean", "none", 1761),
    ("pendigits", 1, "euclidean", "none", 3419),
    ("dna", 5, "euclidean", "none", 978),
    ("dna", 5, "cosine", "none", 922),
    ("svmguide4", 1, "euclidean", "none", 91),
    ("svmguide4", 1, "euclidean", "std", 206),
    ("splice", 5, "euclidean", "std", 1560),
]


def generate_cases(data_directory: Path) -> Iterator[Case]:
    def compare_sparse(name: str, metric: str, target: float) -> Comparison:
        X, y, queries, _ = load_dataset(data_directory, name)
        return make_search_comparison(X, y, queries, metric=metric, target=target, sparse=True)

    def compare_dense(
        name: str, target: float, metric: str = "euclidean", as_csr: bool = False
    ) -> Comparison:
        X, y, queries, _ = load_dataset(data_directory, name, dense=True)
        if as_csr:
            X = sp.csr_array(X, dtype=float)
            queries = sp.csr_array(queries, dtype=float)
        return make_search_comparison(X, y, queries, metric=metric, target=target)

    for name in "20news", "r8", "mr":
        for metric in "cosine", "euclidean":
            yield f"{name}, {metric}", partial(compare_sparse, name, metric, 4)
    for name, metric in ("sms", "cosine"), ("w8a", "cosine"), ("r8", "manhattan"):
        yield f"{name}, {metric}", partial(compare_sparse, name, metric, 2)
    for name, target in ("mnist", 6), ("letter", 2), ("satimage", 2), ("a9a", WIDE_ROWS_TARGET), ("w8a", 2):
        yield f"{name}, array", partial(compare_dense, name, target)
        yield f"{name}, CSR", partial(compare_dense, name, target, as_csr=True)
    for name in "madelon", "svmguide1":
        yield f"{name}, array", partial(compare_dense, name, 1)
    for name, metric in (
        ("letter", "cosine"),
        ("letter", "manhattan"),
        ("splice", "hamming"),
        ("dna", "hamming"),
        ("dna", "jaccard"),
    ):
        yield f"{name}, {metric}", partial(compare_dense, name, 2, metric)
    for column_count, target in (64, 2.5), (256, WIDE_ROWS_TARGET):
        yield (
            f"Gaussian, 50,000 × {column_count}, 5,000 queries",
            partial(compare_gaussian, column_count, target),
        )
    for name, metric in ("letter", "euclidean"), ("r8", "cosine"), ("mnist", "euclidean"):
        yield f"Two threads over one, {name}", partial(measure_thread_speedup, data_directory, name, metric)
    for name, k, metric, scaling, expected_count in KNOWN_RESULTS:
        recipe = Recipe(normalize=scaling, n_neighbors=k, metric=metric)
        title = f"Correct rows of {name}, k = {k}, {metric}, {scaling}"
        yield title, partial(count_correct_rows, data_directory, name, recipe, expected_count)


def count_correct_rows(data_directory: Path, name: str, recipe: Recipe, expected_count: int) -> Measurement:
    X, y, queries, y_true = load_dataset(data_directory, name)
    correct_count = int((recipe.fit(X, y).predict(queries) == y_true).sum())
    return Measurement(
        f"{correct_count:,} of {len(y_true):,}", f"{expected_count:,}", correct_count == expected_count
    )


def compare_gaussian(column_count: int, target: float) -> Comparison:
    X, queries = np.split(np.random.default_rng(0).standard_normal((55_000, column_count)), [50_000])
    return make_search_comparison(X, np.arange(len(X)) % 10, queries, target=target)


def measure_thread_speedup(data_directory: Path, name: str, metric: str) -> Measurement:
    """The serial fraction follows from Amdahl's law, so it includes contention for memory and the GIL."""
    X, y, queries, _ = load_dataset(data_directory, name, dense=metric != "cosine")

    def measure_seconds(n_jobs: int) -> float:
        model = KNNClassifier(10, metric=metric, n_jobs=n_jobs)
        model.fit(X, y).predict(queries)
        return measure_best_time(lambda: model.fit(X, y).predict(queries))[0]

    speedup = measure_seconds(1) / measure_seconds(2)
    value = f"{speedup:.2f} times as fast; serial fraction {max(2 / speedup - 1, 0):.1%}"
    return Measurement(value, f"{SPEEDUP_TARGET:g}", speedup >= SPEEDUP_TARGET)
