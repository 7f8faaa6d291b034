"""Weighted means of neighboring rows, computed as the center plus the mean difference from it.

A column in which the neighbors agree therefore keeps its value exactly. Dense and sparse rows add the same
terms in compensated sums, so neither storage nor the order of tied rows changes the result. Values are
halved and weights sum to at most 1, so no finite input overflows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.metrics import get_metric
from knnkit.kernels.ties import is_tied
from knnkit.resampling.base import make_row_keys
from knnkit.search.dense_rows import DenseRows
from knnkit.search.duplicates import find_duplicates
from knnkit.search.index import NeighborIndex
from knnkit.search.neighbor_counts import NeighborCounts, RowKeys, count_keys
from knnkit.search.neighbor_lists import NeighborLists
from knnkit.search.rows import Rows
from knnkit.search.sparse_rows import SparseRows
from knnkit.utils.arrays import Array, Csr, Floats, Ints, Matrix, compute_offsets, make_read_only
from knnkit.utils.indexing import locate_columns
from knnkit.utils.memory import check_memory
from knnkit.voting import compute_rank_weights

type RowBlock = tuple[Ints, Matrix]  # The output indices of some rows, and those rows.

_SUM, _ERROR, _CENTER = range(3)  # The fields of a sparse column's accumulator.
_BYTES_PER_VALUE = 36  # A value is held in its block, in the stacked blocks, and in row order.
# A tie gets no weight if it has more than this many rows per rank that share no column with the center.
_MAX_DISJOINT_ROWS_PER_RANK = 2


class _Combinations(NamedTuple):
    """A batch of new rows. Row `i` combines `centers[i]` with `rows[starts[i]:stops[i]]`."""

    centers: Ints
    starts: Ints
    stops: Ints
    rows: Ints
    weights: Floats  # One for each of `rows`.
    total_weights: Floats  # One for each center, whose own weight it includes.


@dataclass
class MemoryGuard:
    """Counts new sparse values, because a row receives the columns of every row that ties for a rank."""

    value_count: int = 0

    def add_values(self, value_count: int) -> None:
        """Raise MemoryLimitError if the values counted so far exceed the memory limit."""
        self.value_count += value_count
        check_memory(_BYTES_PER_VALUE * self.value_count, "Bootstrapping these sparse rows")


def average_neighbors(
    X: Matrix, centers: Ints, tail_weights: Floats, metric: str, n_jobs: int | None, guard: MemoryGuard
) -> list[RowBlock]:
    """Return the weighted mean of each center and its nearest other rows, in blocks stored like `X`.

    `tail_weights` has shape (len(centers), rank_count + 1), and `tail_weights[i, j]` is the total weight
    of the ranks above `j` in new row `i`. The center has rank 1.
    """
    # A constant column would hide that rows are disjoint. Only cosine and Jaccard distance depend on it.
    X_varying = _clear_constant_columns(X)
    depends_on_constants = get_metric(metric).geometry in ("sphere", "pattern")
    index = NeighborIndex(X if depends_on_constants else X_varying, metric, n_jobs)
    rows = _convert_rows(X, n_jobs)
    varying_rows = rows if X_varying is X else _convert_rows(X_varying, n_jobs)
    row_keys = _make_value_keys(index, rows)
    rank_count = tail_weights.shape[1] - 1
    weight_scale = 2.0 ** -rank_count.bit_length()  # A power of two causes no rounding.
    max_disjoint_count = _MAX_DISJOINT_ROWS_PER_RANK * rank_count

    def average_batch(lists: NeighborLists) -> RowBlock:
        # An unlisted remainder belongs to a tie that is listed beyond `max_disjoint_count`, and is dropped.
        neighbors = count_keys(lists._replace(remainder_distances=np.empty(0)), row_keys)
        batch = _Combinations(
            centers=centers[lists.query_indices],
            starts=neighbors.starts,
            stops=neighbors.stops.copy(),
            rows=neighbors.keys,
            weights=np.zeros(len(neighbors.keys)),
            total_weights=np.empty(len(neighbors.starts)),
        )
        disjoint_mask = _find_disjoint_runs(varying_rows, batch.centers, neighbors, max_disjoint_count)
        batch_weights = np.ascontiguousarray(tail_weights[lists.query_indices] * weight_scale)
        _fill_weights(neighbors, batch_weights, disjoint_mask, max_disjoint_count, batch)
        if isinstance(rows, SparseRows):
            means = _compute_sparse_means(rows, batch)
            guard.add_values(means.nnz)
        else:
            means = np.zeros((len(batch.centers), rows.column_count))
            _fill_dense_means(rows.matrix, batch, np.empty(rows.column_count), means)
        return lists.query_indices, means

    query_rows = None if np.array_equal(centers, np.arange(rows.row_count)) else centers
    return index.map_neighbor_lists(
        None, rank_count - 1, average_batch, query_rows, tied_row_count=max_disjoint_count + 2
    )


def stack_blocks(blocks: list[RowBlock]) -> Matrix:
    """Return the rows of all blocks as one matrix, ordered by output index."""
    output_indices = np.concatenate([indices for indices, _ in blocks])
    matrices = [matrix for _, matrix in blocks]
    if sparse.issparse(matrices[0]):
        stacked = sparse.vstack(matrices, format="csr") if len(matrices) > 1 else matrices[0]
        return stacked if (np.diff(output_indices) > 0).all() else stacked[output_indices.argsort()]
    stacked = np.empty((len(output_indices), matrices[0].shape[1]))
    for indices, matrix in blocks:
        stacked[indices] = matrix
    return stacked


def _convert_rows(X: Matrix, n_jobs: int | None) -> Rows:
    return SparseRows.copy_from(X, n_jobs) if sparse.issparse(X) else DenseRows(make_read_only(X, np.float64))


def _clear_constant_columns(X: Matrix) -> Matrix:
    """Return `X` with zeros in its constant columns, or `X` itself if those are all zeros already."""
    if not sparse.issparse(X):
        constant_mask = (X[0] == X).all(axis=0) & (X[0] != 0)
        return X * ~constant_mask if constant_mask.any() else X
    columns = X.indices[: X.indptr[1]]
    values = X.data[: X.indptr[1]]
    if not np.isin(values, X.data[X.indptr[-2] :]).any():  # The last row usually disproves them all.
        return X
    positions = locate_columns(columns, X.indices)
    is_match = X.data == np.append(values, np.nan)[positions]
    constant_mask = np.bincount(positions, is_match) == X.shape[0]
    if not constant_mask.any():
        return X
    cleared = X.copy()
    cleared.data[constant_mask[positions]] = 0
    cleared.eliminate_zeros()
    return cleared


def _make_value_keys(index: NeighborIndex, rows: Rows) -> RowKeys:
    """Return row indices as keys, equal only for rows with equal values."""
    value_codes = np.zeros(rows.row_count, np.int64)
    if index.metric.geometry == "pattern":  # The index's duplicates have equal zeros, but not equal values.
        _, duplicates = find_duplicates(rows, rows.compute_row_statistics()[0])
        has_duplicates = len(duplicates.representatives) > 0
        value_codes = duplicates.representatives if has_duplicates else np.arange(rows.row_count)
    return make_row_keys(index.duplicates, value_codes)


def _find_disjoint_runs(rows: Rows, centers: Ints, neighbors: NeighborCounts, max_row_count: int) -> Array:
    """Mark the runs that share no non-zero column with their center, in lists over `max_row_count` rows."""
    row_offsets = compute_offsets(neighbors.counts)
    long_list_mask = row_offsets[neighbors.stops] - row_offsets[neighbors.starts] > max_row_count
    run_counts = neighbors.stops - neighbors.starts
    run_mask = np.repeat(long_list_mask, run_counts)
    if run_mask.any():
        distances = rows.compute_distances(
            get_metric("jaccard"),
            rows.take_rows(centers[long_list_mask]),  # type: ignore[arg-type]
            compute_offsets(run_counts[long_list_mask]),
            neighbors.keys[run_mask],
        )
        run_mask[np.flatnonzero(run_mask)] = distances == 1
    return run_mask


@kernel
def _fill_weights(
    neighbors: NeighborCounts,
    tail_weights: Floats,
    disjoint_mask: Array,
    max_disjoint_count: int,
    out_batch: _Combinations,
) -> None:
    """Write the `weights`, `total_weights` and `stops` of `out_batch`."""
    distances = neighbors.distances
    for query_index in range(len(tail_weights)):
        start = neighbors.starts[query_index]
        neighbor_weights = tail_weights[query_index, 1:]
        stop = start + compute_rank_weights(
            neighbors, query_index, neighbor_weights, out_batch.weights[start:]
        )
        nearer_row_count = 0
        tie_start = start
        while not is_tied(distances[tie_start], distances[stop - 1], neighbors.absolute_tolerance):
            nearer_row_count += neighbors.counts[tie_start]
            tie_start += 1
        disjoint_count = 0
        for run_index in range(tie_start, stop):
            if disjoint_mask[run_index]:
                disjoint_count += neighbors.counts[run_index]
        total_weight = tail_weights[query_index, 0]
        if disjoint_count > max_disjoint_count:
            stop = tie_start
            total_weight -= neighbor_weights[nearer_row_count]
        out_batch.stops[query_index] = stop
        out_batch.total_weights[query_index] = total_weight


@inlined
def _add_difference(
    total: float, error: float, weight: float, value: float, center: float
) -> tuple[float, float]:
    """Add half of `weight * (value - center)` to `total`, and the rounding error of that to `error`."""
    term = weight * (value / 2 - center / 2)
    rounded_total = total + term
    rounded_term = rounded_total - total
    return rounded_total, error + ((total - (rounded_total - rounded_term)) + (term - rounded_term))


@inlined
def _compute_mean(total: float, error: float, center: float, total_weight: float) -> float:
    return 2 * (center / 2 + (total + error) / total_weight)


@kernel
def _fill_dense_means(matrix: Floats, batch: _Combinations, errors: Floats, out_means: Floats) -> None:
    """`errors` is scratch of shape (column_count,), and `out_means` starts as zeros."""
    for new_index in range(len(out_means)):
        center = matrix[batch.centers[new_index]]
        sums = out_means[new_index]
        for column in range(len(center)):
            errors[column] = 0.0
        for run_index in range(batch.starts[new_index], batch.stops[new_index]):
            neighbor = matrix[batch.rows[run_index]]
            weight = batch.weights[run_index]
            for column in range(len(center)):
                sums[column], errors[column] = _add_difference(
                    sums[column], errors[column], weight, neighbor[column], center[column]
                )
        total_weight = batch.total_weights[new_index]
        for column in range(len(center)):
            sums[column] = _compute_mean(sums[column], errors[column], center[column], total_weight)


def _compute_sparse_means(rows: SparseRows, batch: _Combinations) -> sparse.csr_array:
    center_count = len(batch.centers)
    column_count = rows.compact_column_count
    sources = np.concatenate([batch.centers, batch.rows])
    source_value_count = int((rows.csr.indptr[sources + 1] - rows.csr.indptr[sources]).sum())
    capacity = min(source_value_count, center_count * column_count)
    csr = Csr(np.zeros(center_count + 1, np.int64), np.empty(capacity, np.uint32), np.empty(capacity))
    _fill_sparse_means(rows.csr, batch, np.zeros((column_count, 3)), np.zeros(column_count, np.int64), csr)
    value_count = csr.indptr[-1]
    indices: Array = csr.indices[:value_count]
    if rows.used_columns is not None:
        indices = rows.used_columns[indices]
    # Much of scikit-learn rejects int64 indices.
    index_dtype = sparse.get_index_dtype(maxval=max(value_count, rows.column_count))
    arrays = csr.data[:value_count].copy(), indices.astype(index_dtype), csr.indptr.astype(index_dtype)
    means = sparse.csr_array(arrays, (center_count, rows.column_count))
    means.sort_indices()
    return means


@kernel
def _fill_sparse_means(
    csr: Csr, batch: _Combinations, accumulators: Floats, last_visits: Ints, out_means: Csr
) -> None:
    """`accumulators` has shape (column_count, 3), and is zero before and after each new row.

    Row visits are numbered from 1, and `last_visits[column]` is the last one with a value in that column.
    """
    visit = 0
    for new_index, center in enumerate(batch.centers):
        visit += 1
        center_visit = visit
        start = out_means.indptr[new_index]
        stop = start
        for entry in range(csr.indptr[center], csr.indptr[center + 1]):
            column = csr.indices[entry]
            accumulators[column, _CENTER] = csr.data[entry]
            last_visits[column] = visit
            out_means.indices[stop] = column
            stop += 1
        center_columns = out_means.indices[start:stop]
        for run_index in range(batch.starts[new_index], batch.stops[new_index]):
            neighbor = batch.rows[run_index]
            weight = batch.weights[run_index]
            visit += 1
            for entry in range(csr.indptr[neighbor], csr.indptr[neighbor + 1]):
                column = csr.indices[entry]
                if last_visits[column] < center_visit:
                    out_means.indices[stop] = column
                    stop += 1
                last_visits[column] = visit
                _accumulate_value(accumulators, column, csr.data[entry], weight)
            for column in center_columns:
                if last_visits[column] < visit:
                    _accumulate_value(accumulators, column, 0.0, weight)
        total_weight = batch.total_weights[new_index]
        out_means.indptr[new_index + 1] = _write_sparse_mean(
            accumulators, total_weight, start, stop, out_means
        )


@inlined
def _accumulate_value(accumulators: Floats, column: int, value: float, weight: float) -> None:
    fields = accumulators[column]
    fields[_SUM], fields[_ERROR] = _add_difference(
        fields[_SUM], fields[_ERROR], weight, value, fields[_CENTER]
    )


@inlined
def _write_sparse_mean(
    accumulators: Floats, total_weight: float, start: int, stop: int, out_means: Csr
) -> int:
    """Write the non-zero means of the columns `out_means.indices[start:stop]`, and return the row's end."""
    position = start
    for column in out_means.indices[start:stop]:
        fields = accumulators[column]
        mean = _compute_mean(fields[_SUM], fields[_ERROR], fields[_CENTER], total_weight)
        fields[_SUM] = fields[_ERROR] = fields[_CENTER] = 0.0
        out_means.indices[position] = column
        out_means.data[position] = mean
        position += mean != 0
    return position
