"""One worker's part of the training rows. All of this module runs on the workers."""

from typing import Literal, NamedTuple

import numpy as np
from distributed import get_worker
from scipy import sparse

from knnkit.distributed.blocks import Block, count_bytes
from knnkit.kernels.metrics import Metric
from knnkit.preprocessing import FeatureScaler
from knnkit.search.index import NeighborIndex
from knnkit.search.merge import count_by_row
from knnkit.search.neighbor_counts import NeighborCounts, RowKeys, concatenate_counts
from knnkit.search.neighbor_lists import NeighborLists
from knnkit.utils.arrays import Array, Ints, Matrix
from knnkit.validation import check_rows

# Whether a shard counts its rows by class code or by index among all training rows.
type ShardKeys = Literal["class", "row"]


class Shard:
    """An index of some blocks. `first_rows` holds each one's offset among all training rows."""

    def __init__(
        self,
        blocks: list[Block],
        first_rows: Ints,
        classes: Array,
        scaler: FeatureScaler | None,
        metric: Metric,
    ) -> None:
        row_indices = []
        class_codes = []
        for first_row, block in zip(first_rows, blocks, strict=True):
            row_indices.append(first_row + np.arange(len(block.class_codes)))
            class_codes.append(classes.searchsorted(block.classes)[block.class_codes])
        self.row_indices = np.concatenate(row_indices)
        self.class_keys = RowKeys(np.concatenate(class_codes))
        rows = _stack_rows([block.rows for block in blocks])
        if scaler is not None:
            rows = check_rows(scaler.transform(rows))
        self.index = NeighborIndex(rows, metric, _resolve_thread_count(-1))

    def __sizeof__(self) -> int:
        return count_bytes(self.index.matrix)  # For Dask's memory accounting.


class QueryBatch(NamedTuple):
    """Queries and, if they are training rows, their indices among all training rows."""

    rows: Matrix
    row_indices: Ints | None = None


def take_training_queries(shard: Shard, row_indices: Ints) -> QueryBatch:
    """Return some of the shard's own rows, as leave-one-out queries for all shards."""
    return QueryBatch(shard.index.matrix[shard.row_indices.searchsorted(row_indices)], row_indices)


def search_shard(
    shard: Shard, batch: QueryBatch, k: int, keys: ShardKeys, n_jobs: int | None
) -> NeighborCounts | None:
    """Count the shard's nearest rows by `keys`. Return None if its only row is the query itself."""
    queries = batch.rows
    query_rows = None
    available_row_count = len(shard.row_indices)
    if batch.row_indices is not None and batch.row_indices[0] in shard.row_indices:
        queries = None
        query_rows = shard.row_indices.searchsorted(batch.row_indices)
        available_row_count -= 1
    k = min(k, available_row_count)
    if not k:
        return None
    shard.index.n_jobs = _resolve_thread_count(n_jobs)
    if keys == "class":
        return shard.index.count_neighbors(queries, k, shard.class_keys, query_rows)

    def count_rows(lists: NeighborLists) -> tuple[Ints, NeighborCounts]:
        return lists.query_indices, count_by_row(lists, shard.row_indices)

    batches = shard.index.map_neighbor_lists(queries, k, count_rows, query_rows, tied_row_count=k + 1)
    return concatenate_counts(batches)


def _resolve_thread_count(n_jobs: int | None) -> int | None:
    """Count a negative `n_jobs` from the worker's threads, since other workers may share its machine."""
    if n_jobs is not None and n_jobs < 0:
        return max(1, get_worker().state.nthreads + 1 + n_jobs)
    return n_jobs


def _stack_rows(parts: list[Matrix]) -> Matrix:
    if len(parts) == 1:
        return parts[0]
    if any(map(sparse.issparse, parts)):
        return sparse.vstack(list(map(sparse.csr_array, parts)), "csr", np.float64)
    return np.concatenate(parts)
