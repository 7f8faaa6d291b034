"""`fit` and `predict` on generated rows of many shapes, with k = 10 unless the title says otherwise."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import faiss
import numba
import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.metrics import pairwise_distances
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize

from benchmarks.harness import Case, Comparison, Measurement, measure_best_time
from benchmarks.peers import make_search_comparison
from knnkit import KNNClassifier, sparse_distances
from knnkit.kernels.simd import add_pair_products, load
from knnkit.search.filters.tile import PANEL_ROWS, TILE_QUERIES, store_tile
from knnkit.utils.arrays import Array, Floats, Matrix


def make_gaussian(row_count: int, column_count: int) -> Floats:
    return np.random.default_rng(row_count + column_count).standard_normal((row_count, column_count))


def sort_farthest_first(X: Floats) -> Floats:
    return X[np.argsort(-np.square(X).sum(axis=1))]


def add_outlier(X: Floats) -> Floats:
    X[0] *= 1e9
    return X


def add_zero_rows(X: Floats) -> Floats:
    X[::10] = 0
    return X


def make_sorted_clusters() -> Floats:
    clusters = np.concatenate([np.arange(50_000) // 5000, np.arange(5000) % 10])
    return make_gaussian(55_000, 20) + 100 * make_gaussian(10, 20)[clusters]


def make_category_codes() -> Floats:
    return np.random.default_rng(0).integers(12, size=(22_000, 200)).astype(float)


def make_embeddings(row_count: int) -> Array:
    """Return normalized float32 rows of 384 columns with a shared mean and a decaying spectrum."""
    rotation = np.linalg.qr(make_gaussian(384, 384))[0]
    components = make_gaussian(row_count, 384) / np.sqrt(np.arange(10, 394))
    return normalize(components @ rotation + 0.05).astype(np.float32)


def make_documents(
    row_count: int, word_count: int, vocabulary_size: int = 50_000, zipf_exponent: float = 1.0
) -> sp.csr_array:
    frequencies = np.arange(1, vocabulary_size + 1) ** -zipf_exponent
    rng = np.random.default_rng(word_count)
    indices = rng.choice(vocabulary_size, row_count * word_count, p=frequencies / frequencies.sum())
    indptr = np.arange(row_count + 1, dtype=np.int32) * word_count
    X = sp.csr_array((np.ones(len(indices)), indices.astype(np.int32), indptr), (row_count, vocabulary_size))
    X.sum_duplicates()
    return X


def make_unscaled_table(row_count: int) -> Floats:
    """Return integers in the tens and in the hundred thousands, beside one-hot categories."""
    rng = np.random.default_rng(row_count)
    integers = rng.integers(0, [70, 16, 40, 400_000], (row_count, 4))
    one_hot_blocks = [np.eye(size)[rng.zipf(1.5, row_count) % size] for size in (9, 16, 7, 15, 6, 42)]
    return np.hstack([integers, *one_hot_blocks])


def make_case(
    title: str,
    make_rows: Callable[[], Matrix],
    query_count: int,
    class_count: int = 10,
    k: int = 10,
    metric: str = "euclidean",
    target: float | None = 2,
) -> Case:
    """Return a case with random labels, whose queries are the last rows of `make_rows()`."""

    def set_up() -> Comparison:
        rows = make_rows()
        X = rows[:-query_count]
        y = np.random.default_rng(0).integers(class_count, size=X.shape[0])
        return make_search_comparison(X, y, rows[-query_count:], k, metric, target, sp.issparse(X))

    return title, set_up


def generate_cases(data_directory: Path) -> Iterator[Case]:
    yield from generate_size_cases()
    yield from generate_distribution_cases()
    yield from generate_document_cases()
    yield "Ten times the rows; ten times the queries (from 50,000 × 64 and 2,000)", measure_growth
    yield "The int16 tile: a whole `predict` on one thread, 20,000 × 512", measure_tile_rate


def generate_size_cases() -> Iterator[Case]:
    yield "One query at a time, 200 times, 2,000 × 20", partial(compare_single_queries, 2000, 20, 0.33)
    yield "One query at a time, 200 times, 20,000 × 30", partial(compare_single_queries, 20_000, 30, 2)
    for row_count, column_count, query_count, target in (
        (150, 4, 50, None),
        (1000, 20, 300, 1),
        (100_000, 2, 100_000, 1.5),
        (200_000, 2, 100_000, 1.5),
        (100_000, 3, 100_000, 1.5),
        (100_000, 5, 20_000, 1.5),
        (100_000, 10, 20_000, 1.5),
        (1_000_000, 3, 100_000, 1.5),
        (1_000_000, 32, 2000, 2),
        (10_000, 5000, 2000, 1.5),
        (50_000, 20, 100, None),
    ):
        title = f"{row_count:,} × {column_count:,}, {query_count:,} queries"
        yield make_case(
            title, partial(make_gaussian, row_count + query_count, column_count), query_count, target=target
        )
    title = "200,000 × 128, float32, 20 queries"
    yield make_case(title, lambda: make_gaussian(200_020, 128).astype(np.float32), 20, target=1)
    title = "1,500 × 384 embeddings, 1,000 queries, cosine"
    yield make_case(title, partial(make_embeddings, 2500), 1000, metric="cosine", target=1.5)


def generate_distribution_cases() -> Iterator[Case]:
    make_table = partial(make_gaussian, 55_000, 20)
    title = "50,000 × 20, 5,000 queries"
    for k in 1, 100, 1000:
        yield make_case(f"{title}, k = {k:,}", make_table, 5000, k=k)
    yield make_case(f"{title}, 1,000 classes", make_table, 5000, class_count=1000)
    variants: dict[str, Callable[[], Matrix]] = {
        "a DataFrame": lambda: pd.DataFrame(make_table()),
        "float32": lambda: make_table().astype(np.float32),
        "uint8": lambda: (make_table() * 30 + 128).clip(0, 255).astype(np.uint8),
        "skewed columns": lambda: np.exp(2 * make_table()),
        "column scales from 1 to 10⁶": lambda: make_table() * np.logspace(0, 6, 20),
        "one far outlier": lambda: add_outlier(make_table()),
        "sorted farthest first": lambda: sort_farthest_first(make_table()),
        "10 tight clusters, sorted": make_sorted_clusters,
        "three values per column": lambda: np.rint(make_table() / 2).clip(-1, 1),
    }
    for name, make_rows in variants.items():
        yield make_case(f"{title}, {name}", make_rows, 5000)
    yield make_case(
        f"{title}, 10% zero rows, cosine", lambda: add_zero_rows(make_table()), 5000, metric="cosine"
    )
    yield make_case(
        "20,000 × 200 category codes, 2,000 queries, hamming", make_category_codes, 2000, metric="hamming"
    )
    for metric in "euclidean", "cosine", "manhattan":
        title = f"20,000 × 99, unscaled and one-hot, 4,000 queries, {metric}"
        yield make_case(title, partial(make_unscaled_table, 24_000), 4000, metric=metric)


def generate_document_cases() -> Iterator[Case]:
    for title, make_rows, query_count, target in (
        ("30,000 documents of 8 words", partial(make_documents, 35_000, 8), 5000, 4),
        ("5,000 documents of 3,000 words", partial(make_documents, 6000, 3000), 1000, 4),
        (
            "100,000 rows of 20 in 2²⁰ hashed columns",
            partial(make_documents, 105_000, 20, 2**20, 0.0),
            5000,
            2,
        ),
        ("20,000 rows of 3 rare words", partial(make_documents, 22_000, 3, 200_000, 0.3), 2000, None),
    ):
        yield make_case(
            f"{title}, {query_count:,} queries", make_rows, query_count, metric="cosine", target=target
        )
    yield "`sparse_distances`, 2,000 × 2,000 documents of 100 words", compare_all_pairs


def compare_single_queries(row_count: int, column_count: int, target: float) -> Comparison:
    X = make_gaussian(row_count, column_count)
    y = np.arange(row_count) % 3
    queries = make_gaussian(200, column_count)[:, None]
    model = KNNClassifier(11).fit(X, y)
    peer_model = KNeighborsClassifier(11).fit(X, y)
    X32 = X.astype(np.float32)
    queries32 = queries.astype(np.float32)
    peers = {
        "scikit-learn": lambda: [peer_model.predict(query) for query in queries],
        "faiss": lambda: [faiss.knn(query, X32, 11) for query in queries32],
    }
    return Comparison(lambda: [model.predict(query) for query in queries], peers, target)


def compare_all_pairs() -> Comparison:
    X = make_documents(2000, 100)
    peers = {"scikit-learn": lambda: pairwise_distances(X, X.copy(), "cosine")}
    return Comparison(lambda: sparse_distances(X, X, "cosine"), peers, check_agreement=np.allclose)


def measure_growth() -> Measurement:
    def measure_seconds(row_count: int, query_count: int) -> float:
        X = make_gaussian(row_count, 64)
        y = np.arange(row_count) % 10
        queries = make_gaussian(query_count, 64)
        return measure_best_time(lambda: KNNClassifier(10).fit(X, y).predict(queries))[0]

    base_seconds = measure_seconds(50_000, 2000)
    row_ratio = measure_seconds(500_000, 2000) / base_seconds
    query_ratio = measure_seconds(50_000, 20_000) / base_seconds
    value = f"{row_ratio:.1f}; {query_ratio:.1f} times the time"
    return Measurement(value, "about 10", max(row_ratio, query_ratio) < 12)


def measure_tile_rate() -> Measurement:
    X = make_gaussian(20_000, 512)
    queries = make_gaussian(4800, 512)
    model = KNNClassifier(1, n_jobs=1).fit(X, np.arange(len(X)) % 2)
    rate = X.size * len(queries) / measure_best_time(lambda: model.predict(queries))[0] / 1e9
    values = np.arange(TILE_QUERIES * PANEL_ROWS, dtype=np.int32)
    round_count = 10_000_000
    peak_seconds = measure_best_time(lambda: _multiply_in_registers(values, round_count))[0]
    peak_rate = 2 * len(values) * round_count / peak_seconds / 1e9
    return Measurement(
        f"{rate:.0f} multiply-adds per ns: {rate / peak_rate:.0%} of the peak, {peak_rate:.0f}"
    )


@numba.njit
def _multiply_in_registers(values: Array, round_count: int) -> None:
    """Run the tile's arithmetic without reading memory."""
    sums0 = load(values, 0, PANEL_ROWS)
    sums1 = load(values, PANEL_ROWS, PANEL_ROWS)
    sums2 = load(values, 2 * PANEL_ROWS, PANEL_ROWS)
    sums3 = load(values, 3 * PANEL_ROWS, PANEL_ROWS)
    sums4 = load(values, 4 * PANEL_ROWS, PANEL_ROWS)
    sums5 = load(values, 5 * PANEL_ROWS, PANEL_ROWS)
    for _ in range(round_count):
        sums0 = add_pair_products(sums0, sums0, sums0)
        sums1 = add_pair_products(sums1, sums1, sums1)
        sums2 = add_pair_products(sums2, sums2, sums2)
        sums3 = add_pair_products(sums3, sums3, sums3)
        sums4 = add_pair_products(sums4, sums4, sums4)
        sums5 = add_pair_products(sums5, sums5, sums5)
    store_tile(values, 0, PANEL_ROWS, (sums0, sums1, sums2, sums3, sums4, sums5))
