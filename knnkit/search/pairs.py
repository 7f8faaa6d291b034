"""The public functions that search and compute distances without an estimator."""

import numpy as np

from knnkit.kernels.metrics import get_metric
from knnkit.search.dense_rows import BLOCK_VALUES
from knnkit.search.filters.sparse_float64 import AllPairs
from knnkit.search.index import NeighborIndex
from knnkit.search.rows import ensure_safe_range
from knnkit.search.sparse_rows import SparseRows
from knnkit.utils.arrays import Floats, Ints, Matrix
from knnkit.utils.memory import check_memory
from knnkit.utils.parallel import map_chunks
from knnkit.validation import check_count, check_rows, convert_to_pandas


def nearest(
    X: Matrix,
    queries: Matrix | None,
    k: int,
    metric: str = "euclidean",
    *,
    p: float = 2,
    n_jobs: int | None = -1,
) -> tuple[Floats, Ints]:
    """Find each query's `k` nearest rows of `X`, exactly.

    Parameters
    ----------
    X : array, DataFrame or sparse array of shape (n_samples, n_features)
    queries : array, DataFrame or sparse array of shape (n_queries, n_features), or None
        With None, each row of `X` is searched against the others.
    k : int
    metric : {"euclidean", "cosine", "manhattan", "hamming", "jaccard", "minkowski"}, default="euclidean"
    p : float, default=2
        The Minkowski exponent, at least 1. It also applies under the default metric.
    n_jobs : int, default=-1
        The number of threads; -1 is every core.

    Returns
    -------
    distances, rows : arrays of shape (n_queries, k)
        The nearest row comes first, and tied rows are in order of row index.

    Examples
    --------
    >>> nearest([[0, 0], [3, 4], [6, 8]], [[6, 8]], k=2)
    (array([[0., 5.]]), array([[2, 1]]))
    """
    k = check_count("k", k)
    if queries is not None:
        queries = check_rows(_align_columns(queries, X), "queries")
    return NeighborIndex(check_rows(X), get_metric(metric, p), n_jobs).find_nearest(queries, k)


def sparse_distances(
    A: Matrix, B: Matrix, metric: str = "euclidean", *, p: float = 2, n_jobs: int | None = -1
) -> Floats:
    """Return the distance from each row of `A` to each row of `B`, by merging their nonzero values.

    The result has shape (len(A), len(B)). To find neighbors, `nearest` takes far less time and memory.
    The other parameters are those of `nearest`.

    Examples
    --------
    >>> sparse_distances([[0, 3, 0]], [[4, 0, 0], [0, 3, 0]])
    array([[5., 0.]])
    """
    resolved_metric = get_metric(metric, p)
    B = check_rows(_align_columns(B, A), "B")
    A = check_rows(A, "A")
    if A.shape[1] != B.shape[1]:
        raise ValueError(f"B must have {A.shape[1]} columns, as A does, got {B.shape[1]}.")
    check_memory(8 * A.shape[0] * B.shape[0], f"A matrix of {A.shape[0]:,} by {B.shape[0]:,} distances")
    rows = SparseRows.copy_from(B, n_jobs)
    rows = ensure_safe_range(rows, rows.compute_row_statistics()[1], resolved_metric)
    all_pairs = AllPairs(rows, resolved_metric)
    distances = np.empty((A.shape[0], B.shape[0]))

    def fill_chunk(start: int, stop: int) -> None:
        queries = rows.convert_queries(A, slice(start, stop))
        l1_norms = queries.compute_row_statistics()[1]
        queries = ensure_safe_range(queries, l1_norms, resolved_metric, np.arange(start, stop))
        all_pairs.fill_distances(queries, distances[start:stop])

    map_chunks(fill_chunk, A.shape[0], 2 * BLOCK_VALUES // B.shape[0], n_jobs, "Computing distances")
    return distances


def _align_columns(table: Matrix, reference: Matrix) -> Matrix:
    """Return `table` with its columns in the order of `reference`, if both are DataFrames."""
    if not (hasattr(table, "columns") and hasattr(reference, "columns")):
        return table
    table = convert_to_pandas(table)
    column_names = list(convert_to_pandas(reference).columns)
    if list(table.columns) == column_names:
        return table
    if unmatched_names := set(table.columns) ^ set(column_names):
        raise ValueError(
            f"Both tables must have the same columns, but only one has {sorted(unmatched_names, key=str)}."
        )
    return table[column_names]
