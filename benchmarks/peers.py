"""The peers' exact searches, as jobs. Each input is converted to the peer's fastest form untimed."""

import multiprocessing
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.sparse as sp
import similaripy
from pykdtree.kdtree import KDTree
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import normalize
from sparse_dot_topn import sp_matmul_topn
lazy import faiss

from benchmarks.harness import AgreementCheck, Comparison, Job, ReportedTime, measure_best_time
from knnkit import KNNClassifier, sparse_distances
from knnkit.utils.arrays import Array, Matrix
from knnkit.utils.parallel import get_thread_count

CHECKED_QUERY_COUNT = 200

onedal_python: Path | None = None  # Set by `--onedal-python`.


def make_search_comparison(
    X: Matrix,
    y: Array,
    queries: Matrix,
    k: int = 10,
    metric: str = "euclidean",
    target: float | None = 2,
    sparse: bool = False,
) -> Comparison:
    """Compare our `fit` and `predict` with each peer's build and search, which includes no vote."""
    peers = (make_sparse_peers if sparse else make_dense_peers)(X, queries, k, metric)
    model = KNNClassifier(k, metric=metric)
    return Comparison(
        lambda: model.fit(X, y).predict(queries), peers, target, make_neighbor_check(model, X, queries)
    )


def make_neighbor_check(model: KNNClassifier, X: Matrix, queries: Matrix) -> AgreementCheck:
    """Return a check that a peer's rows are never nearer than ours. It notes if most are farther."""
    if isinstance(X, pd.DataFrame):
        X = X.to_numpy()
        queries = queries.to_numpy()
    checked_queries = np.arange(0, queries.shape[0], 1 + queries.shape[0] // CHECKED_QUERY_COUNT)

    def check_neighbors(_: Array, peer_result: Matrix) -> bool | str:
        if sp.issparse(peer_result):
            if model.metric != "cosine":
                return True
            peer_result = sp.csr_array(peer_result)
        index = model.index_
        our_distances = index.find_nearest(queries[checked_queries].astype(float), model.n_neighbors)[0]
        relative_differences = []
        for query, ours in zip(checked_queries, our_distances, strict=True):
            rows = peer_result[[query]].nonzero()[1] if sp.issparse(peer_result) else peer_result[query]
            if len(rows):  # A peer that multiplies matrices lists only the rows that share a column.
                theirs = np.sort(sparse_distances(queries[[query]], X[rows], model.metric)[0])
                differences = theirs - ours[: len(theirs)]
                differences[np.abs(differences) <= index.metric.absolute_tolerance] = 0
                relative_differences.append(differences / max(ours[-1], 1e-9))
        if np.concatenate(relative_differences).min() <= -1e-9:
            return False
        is_within_float32_error = np.median([values.max() for values in relative_differences]) < 1e-3
        return bool(is_within_float32_error) or "finds farther rows"

    return check_neighbors


def make_dense_peers(X: Matrix, queries: Matrix, k: int, metric: str) -> dict[str, Job]:
    if sp.issparse(X):
        X = X.toarray()
        queries = queries.toarray()
    if metric == "jaccard":
        X = X != 0
        queries = queries != 0
    peers: dict[str, Job] = {"scikit-learn": lambda: _search_scikit_learn(X, queries, k, metric)}
    if metric in ("hamming", "jaccard"):
        return peers
    X32, queries32 = (
        np.ascontiguousarray(normalize(rows) if metric == "cosine" else rows, np.float32)
        for rows in (X, queries)
    )
    # On many rows with few columns, trees are far faster, and brute force takes minutes.
    if X32.shape[1] > 4 or len(X32) * len(queries32) < 1e9:
        faiss_metric = faiss.METRIC_L1 if metric == "manhattan" else faiss.METRIC_L2
        peers["faiss"] = lambda: faiss.knn(queries32, X32, k, faiss_metric)[1]
        if onedal_python and metric != "manhattan":
            peers["oneDAL"] = lambda: _search_onedal(X32, queries32, k)
    if X32.shape[1] <= 16 and metric != "manhattan":
        peers["pykdtree"] = lambda: KDTree(X32).query(queries32, k)[1].reshape(len(queries32), k)
    return peers


def make_sparse_peers(X: Matrix, queries: Matrix, k: int, metric: str) -> dict[str, Job]:
    """The two matrix multipliers rank by dot product, which is the cosine for normalized rows.

    They have no Euclidean distance, so for that metric they run the cosine job, and results are not compared.
    """
    X = sp.csr_array(X)
    queries = sp.csr_array(queries)
    peers: dict[str, Job] = {"scikit-learn": lambda: _search_scikit_learn(X, queries, k, metric)}
    if metric not in ("cosine", "euclidean"):
        return peers
    # sparse_dot_topn rejects `csr_array`.
    X32, queries32 = (sp.csr_matrix(normalize(rows), dtype=np.float32) for rows in (X, queries))
    suffix = "" if metric == "cosine" else " (cosine)"
    peers[f"similaripy{suffix}"] = lambda: similaripy.dot_product(
        queries32, X32.T.tocsr(), k=k, verbose=False
    )
    peers[f"sparse_dot_topn{suffix}"] = lambda: sp_matmul_topn(
        queries32, X32.T.tocsr(), k, n_threads=get_thread_count()
    )
    return peers


def _search_scikit_learn(X: Matrix, queries: Matrix, k: int, metric: str) -> ReportedTime:
    """scikit-learn is slower in a process that has loaded faiss, so it runs and times itself in another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_time_scikit_learn, X, queries, k, metric).result()


def _time_scikit_learn(X: Matrix, queries: Matrix, k: int, metric: str) -> ReportedTime:
    n_jobs = -1 if queries.shape[0] > 1000 else None  # Its thread pool costs 10 ms per call.
    search = NearestNeighbors(n_neighbors=k, metric=metric, n_jobs=n_jobs)
    return ReportedTime(*measure_best_time(lambda: search.fit(X).kneighbors(queries, return_distance=False)))


def _search_onedal(X: Array, queries: Array, k: int) -> ReportedTime:
    """oneDAL has no build for this Python version, so it runs and times itself in another process."""
    with tempfile.TemporaryDirectory() as directory:
        np.savez(Path(directory, "input.npz"), X=X, queries=queries)
        script = Path(__file__).with_name("onedal_search.py")
        subprocess.run([str(onedal_python), "-I", script, directory, str(k)], check=True)
        with np.load(Path(directory, "output.npz")) as output:
            return ReportedTime(float(output["seconds"]), output["rows"])
