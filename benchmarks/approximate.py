"""Approximate search for the 10 nearest rows, against exact search, hnswlib and faiss.

``python -m benchmarks.approximate DATA [TABLE ...]`` prints the tables of docs/approximate.md.
"""

import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import faiss
import hnswlib
import numpy as np
import scipy.sparse as sp
from sklearn.model_selection import train_test_split

from benchmarks.harness import Case, Measurement, format_seconds, load_dataset, measure_best_time
from knnkit import FeatureScaler, KNNClassifier, Recipe
from knnkit.utils.arrays import Array, Floats, Matrix
from knnkit.utils.parallel import get_thread_count

K = 10
MIN_RECALL = 0.9
TARGET_RECALL = 0.92  # The test digits have other writers, and no shifted copies among the training rows.
PIXEL_SHIFTS = [(0, 0), (0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (1, -1), (-1, 1), (-1, -1)]
FULL_ROW_COUNT = 540_000
ALGORITHMS = ("spill_tree", "lsh")
TEXT_DATASETS = ("r8", "sms", "20news")
TUNING_QUERY_COUNT = 500  # A peer's setting is chosen on these queries, outside the timing.

type ProblemName = int | str  # An integer is that many rows of shifted mnist.
type PeerSearch = Callable[[Array, int], Array]  # Takes queries and an effort. Returns squared distances.


class Problem(NamedTuple):
    X: Matrix
    y: Array
    queries: Matrix
    metric: str


class SearchRun(NamedTuple):
    fit_seconds: float
    query_seconds: float
    distances: Floats


def generate_cases(data_directory: Path) -> Iterator[Case]:
    title = f"mnist shifted to {FULL_ROW_COUNT:,}"
    yield f"{title}: query time, against exact search", partial(compare_with_exact, data_directory)
    for name, build_peer, target in (
        ("hnswlib", build_hnsw, 2),
        ("faiss LSH", build_faiss_lsh, 2),
        ("faiss IVF", build_faiss_ivf, None),
    ):
        yield (
            f"{title}: build + query, {name}",
            partial(compare_with_peer, data_directory, build_peer, target),
        )


@functools.lru_cache(maxsize=1)
def load_problem(data_directory: Path, name: ProblemName) -> Problem:
    if isinstance(name, int):
        X, y, queries, _ = load_dataset(data_directory, "mnist")
        padded = np.pad(X.reshape(-1, 28, 28), ((0, 0), (1, 1), (1, 1)))
        shifted = [padded[:, 1 + down : 29 + down, 1 + right : 29 + right] for down, right in PIXEL_SHIFTS]
        rows = np.concatenate(shifted[: -(-name // len(X))]).reshape(-1, 784)[:name]
        return Problem(rows, np.resize(y, name), queries.reshape(-1, 784), "euclidean")
    if name.startswith("Gaussian"):
        row_count, column_count = map(int, name.removeprefix("Gaussian").replace(",", "").split("×"))
        rows = np.random.default_rng(0).standard_normal((row_count + 10_000, column_count))
        return Problem(rows[:row_count], np.arange(row_count) % 10, rows[row_count:], "euclidean")
    X, y, queries, _ = load_dataset(data_directory, name)
    if name not in TEXT_DATASETS:
        return Problem(X, y, queries, "euclidean")
    scaler = FeatureScaler("tfidf").fit(X)
    return Problem(scaler.transform(X), y, scaler.transform(queries), "cosine")


@functools.cache
def run_search(data_directory: Path, name: ProblemName, algorithm: str) -> SearchRun:
    """Time one algorithm. Its fit time includes the work that exact search defers to the first queries."""
    X, y, queries, metric = load_problem(data_directory, name)
    model = KNNClassifier(K, metric=metric, algorithm=algorithm, target_recall=TARGET_RECALL)
    model.fit(X[:9000], y[:9000]).kneighbors(queries)  # Loads the kernels.
    fit_seconds = measure_best_time(lambda: model.fit(X, y).index_.prepare_pipeline(queries.shape[0]))[0]
    return SearchRun(fit_seconds, *measure_best_time(lambda: model.kneighbors(queries)[0]))


def compute_recall(data_directory: Path, distances: Floats) -> float:
    """Return the recall of `distances`, for the first queries of the full problem."""
    kth_distances = run_search(data_directory, FULL_ROW_COUNT, "exact").distances[: len(distances), -1:]
    return float(np.mean(distances <= kth_distances * (1 + 1e-6) + 1e-12))


def format_run(data_directory: Path, run: SearchRun) -> str:
    recall = compute_recall(data_directory, run.distances)
    times = f"fit {format_seconds(run.fit_seconds)}, query {format_seconds(run.query_seconds)}"
    return f"{times}, recall {recall:.3f}"


def compare_with_exact(data_directory: Path) -> Measurement:
    exact_run = run_search(data_directory, FULL_ROW_COUNT, "exact")
    descriptions = [f"exact: {format_run(data_directory, exact_run)}"]
    best_speedup = 0.0
    for algorithm in ALGORITHMS:
        run = run_search(data_directory, FULL_ROW_COUNT, algorithm)
        speedup = exact_run.query_seconds / run.query_seconds
        descriptions.append(
            f"{algorithm}: {format_run(data_directory, run)} ({speedup:.2g}× as fast per query)"
        )
        if compute_recall(data_directory, run.distances) >= MIN_RECALL:
            best_speedup = max(best_speedup, speedup)
    return Measurement("; ".join(descriptions), "3", best_speedup >= 3)


def compare_with_peer(
    data_directory: Path, build_peer: Callable[[Array], PeerSearch], target: float | None
) -> Measurement:
    """Build the peer once, give it the least effort that reaches `MIN_RECALL`, and time its queries."""
    problem = load_problem(data_directory, FULL_ROW_COUNT)
    rows = problem.X.astype(np.float32)
    queries = problem.queries.astype(np.float32)
    start = time.perf_counter()
    search = build_peer(rows)
    fit_seconds = time.perf_counter() - start
    for effort in np.unique(np.geomspace(1, 2000, 35).astype(int)).tolist():
        if (
            compute_recall(data_directory, np.sqrt(search(queries[:TUNING_QUERY_COUNT], effort)))
            >= MIN_RECALL
        ):
            break
    query_seconds, squared_distances = measure_best_time(lambda: search(queries, effort))
    peer_run = SearchRun(fit_seconds, query_seconds, np.sqrt(squared_distances))
    our_seconds = np.inf
    for algorithm in ALGORITHMS:
        run = run_search(data_directory, FULL_ROW_COUNT, algorithm)
        if compute_recall(data_directory, run.distances) >= MIN_RECALL:
            our_seconds = min(our_seconds, run.fit_seconds + run.query_seconds)
    ratio = (fit_seconds + query_seconds) / our_seconds
    peer_description = format_run(data_directory, peer_run)
    value = f"knnkit {format_seconds(our_seconds)}; peer: {peer_description} (knnkit is {ratio:.2g}× as fast)"
    return Measurement(value, f"{target:g}" if target else "", ratio >= (target or 0))


def build_hnsw(rows: Array) -> PeerSearch:
    """Use a far smaller graph than the default (M = 16, ef_construction = 200), as building dominates."""
    index = hnswlib.Index("l2", rows.shape[1])
    index.init_index(len(rows), M=8, ef_construction=24)
    index.add_items(rows, num_threads=get_thread_count())

    def search(queries: Array, effort: int) -> Array:
        index.set_ef(effort)
        return index.knn_query(queries, K, num_threads=get_thread_count())[1]

    return search


def build_faiss_lsh(rows: Array) -> PeerSearch:
    """Use 256 bits with trained thresholds, and rank the best `effort × K` rows by true distance."""
    index = faiss.IndexRefineFlat(faiss.IndexLSH(rows.shape[1], 256, True, True))
    index.train(rows[::50])
    index.add(rows)

    def search(queries: Array, effort: int) -> Array:
        index.k_factor = effort
        return index.search(queries, K)[0]

    return search


def build_faiss_ivf(rows: Array) -> PeerSearch:
    index = faiss.index_factory(rows.shape[1], "IVF512,Flat")
    index.train(rows[::25])
    index.add(rows)

    def search(queries: Array, effort: int) -> Array:
        index.nprobe = effort
        return index.search(queries, K)[0]

    return search


def generate_crossover_table(data_directory: Path) -> Iterator[list[str]]:
    yield ["Data", "Exact, per query", "Spill tree", "LSH", "Tree's extra fit time", "Break-even"]
    for name in 180_000, 60_000, 10_000, "Gaussian, 500,000 × 3", "Gaussian, 100,000 × 64", "letter", "r8":
        exact_run, tree_run, lsh_run = (
            run_search(data_directory, name, key) for key in ("exact", *ALGORITHMS)
        )
        X, _, queries, _ = load_problem(data_directory, name)
        extra_fit_seconds = tree_run.fit_seconds - exact_run.fit_seconds
        saved_seconds = (exact_run.query_seconds - tree_run.query_seconds) / queries.shape[0]
        label = "mnist" if isinstance(name, int) else name.split(",")[0]
        yield [
            f"{label}, {X.shape[0]:,} × {X.shape[1]:,}",
            f"{exact_run.query_seconds / queries.shape[0] * 1e6:.3g} µs",
            *(f"{exact_run.query_seconds / run.query_seconds:.2g}×" for run in (tree_run, lsh_run)),
            format_seconds(extra_fit_seconds),
            f"{round(extra_fit_seconds / saved_seconds, -3):,.0f} queries" if saved_seconds > 0 else "never",
        ]


def generate_recall_table(data_directory: Path) -> Iterator[list[str]]:
    """The two files are shuffled together, since some test files have other writers or speakers."""
    yield [
        "Data",
        *(f"{name}: {column}" for name in ALGORITHMS for column in ("`recall_`", "test", "examined")),
    ]
    for name in "a9a", "dna", "letter", "madelon", "mnist", "pendigits", "r8", "sms", "vowel":
        X, _, queries, metric = load_problem(data_directory, name)
        rows = sp.vstack([X, queries]) if sp.issparse(X) else np.vstack([X, queries])
        X, queries = train_test_split(rows, test_size=min(queries.shape[0], 2000), random_state=0)
        cells = [name]
        for algorithm in ALGORITHMS:
            model = KNNClassifier(K, metric=metric, algorithm=algorithm).fit(X, np.arange(X.shape[0]) % 2)
            recall, examined_count = model.audit(queries)
            cells += [f"{model.recall_:.3f}", f"{recall:.3f}", f"{examined_count / X.shape[0]:.0%}"]
        yield cells


def generate_bits_table(data_directory: Path) -> Iterator[list[str]]:
    bit_counts = 64, 256, 1024, 4096
    yield ["Data", "Not reduced", *(f"{count:,} bits" for count in bit_counts)]
    for name in "optdigits", "letter", "r8", "20news":
        X, y, queries, y_true = load_dataset(data_directory, name)
        scores = [Recipe(reduce=count).fit(X, y).score(queries, y_true) for count in (None, *bit_counts)]
        yield [name, *(f"{score:.1%}" for score in scores)]


def main() -> None:
    os.environ["KNNKIT_QUIET"] = "1"
    tables = {
        "crossover": generate_crossover_table,
        "recalls": generate_recall_table,
        "bits": generate_bits_table,
    }
    for title in sys.argv[2:] or tables:
        for row_index, cells in enumerate(tables[title](Path(sys.argv[1]))):
            print(f"| {' | '.join(cells)} |", flush=True)
            if row_index == 0:
                print("|---" * len(cells) + "|")
        print()


if __name__ == "__main__":
    main()
