"""Sparse rows as the search stores them, and their exact distances."""

import math
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.metrics import (
    Metric,
    Sums,
    add_rescaled_difference,
    add_sums,
    finish_rescaled,
    needs_rescaling,
)
from knnkit.kernels.simd import prefetch
from knnkit.search.dense_rows import RowSelection, compute_column_hash
from knnkit.utils.arrays import Array, Csr, Floats, Ints, Matrix, compute_offsets, make_read_only
from knnkit.utils.indexing import compact_columns, locate_columns
from knnkit.utils.parallel import map_chunks

_VALUES_PER_CHUNK = 1 << 17
_MIN_HASH_SLOTS = 1 << 12
_DIRECT_SLOTS_PER_PAIR = 16  # A slot per column halves a pair's time, but each slot must be zeroed.
_PREFETCH_PAIRS = 6


class SparseRows:
    """Rows in CSR format. `matrix` holds the original training rows, and is None for queries.

    If most columns are empty, `csr.indices` are positions in `used_columns`, so that arrays with one entry
    per column stay small. A query's other columns all get the index `len(used_columns)`.
    """

    def __init__(
        self, csr: Csr, column_count: int, used_columns: Ints | None, matrix: sp.csr_array | None = None
    ) -> None:
        self.csr = csr
        self.column_count = column_count
        self.used_columns = used_columns
        self.matrix = matrix
        self.row_count = len(csr.indptr) - 1
        self.compact_column_count = column_count if used_columns is None else len(used_columns) + 1
        self._statistics: Floats | None = None

    @classmethod
    def copy_from(cls, X: Matrix, n_jobs: int | None) -> Self:
        """Return a copy of a dense array or a canonical CSR matrix."""
        matrix = _copy_matrix(X, n_jobs) if sp.issparse(X) else _make_matrix(_find_nonzeros(X), X.shape[1])
        # `compact_columns` would keep a matrix this narrow, but only after listing all of its columns.
        used_columns, compact = (None, matrix) if X.shape[1] <= 2 * matrix.nnz else compact_columns(matrix)
        csr = _make_csr(matrix.indptr, compact.indices, matrix.data)
        return cls(csr, X.shape[1], None if compact is matrix else used_columns, matrix)

    def convert_queries(self, X: Matrix, selection: RowSelection) -> SparseRows:
        """Return the selected rows of `X`, with the column indices of these rows."""
        indptr, indices, data = _select_rows(X, selection) if sp.issparse(X) else _find_nonzeros(X[selection])
        if self.used_columns is not None:
            indices = locate_columns(self.used_columns, indices).astype(np.uint32)
        return SparseRows(_make_csr(indptr, indices, data), self.column_count, self.used_columns)

    def binarize(self) -> SparseRows:
        """Return these rows with 1 for each non-zero value."""
        return self._replace_values(np.ones(len(self.csr.data)))

    def scale_by_power_of_two(self, exponents: Array) -> SparseRows:
        """Return these rows, with row `i` multiplied by `2 ** exponents[i]`."""
        return self._replace_values(np.ldexp(self.csr.data, np.repeat(exponents, np.diff(self.csr.indptr))))

    def _replace_values(self, values: Floats) -> SparseRows:
        csr = self.csr._replace(data=make_read_only(values))
        return SparseRows(csr, self.column_count, self.used_columns, self.matrix)

    def take_rows(self, row_indices: Ints) -> SparseRows:
        csr = _make_csr(*_select_rows(self.csr, row_indices))
        return SparseRows(csr, self.column_count, self.used_columns)

    def make_zero_row(self) -> SparseRows:
        """Return one query with no non-zero value."""
        csr = _make_csr(np.zeros(2), self.csr.indices[:0], self.csr.data[:0])
        return SparseRows(csr, self.column_count, self.used_columns)

    def compute_row_statistics(self, n_jobs: int | None = 1) -> tuple[Floats, Floats]:
        """Return each row's hash, which its duplicates share, and its L1 norm."""
        row_hashes, l1_norms, _ = self._get_statistics(n_jobs)
        return row_hashes, l1_norms

    def compute_l2_norms(self, n_jobs: int | None = 1) -> Floats:
        return self._get_statistics(n_jobs)[2]

    def _get_statistics(self, n_jobs: int | None) -> Floats:
        if self._statistics is None:
            statistics = np.empty((3, self.row_count))
            chunk_size = _VALUES_PER_CHUNK * self.row_count // (len(self.csr.data) + 1)

            def fill_chunk(start: int, stop: int) -> None:
                _fill_statistics(self.csr, start, stop, statistics)

            map_chunks(fill_chunk, self.row_count, chunk_size, n_jobs, "Indexing")
            self._statistics = statistics
        return self._statistics

    def are_equal(self, first_rows: Ints, second_rows: Ints) -> Array:
        """Return a mask that is true where row `first_rows[i]` equals row `second_rows[i]`."""
        equal_mask = np.empty(len(first_rows), bool)
        _compare_rows(self.csr, first_rows, second_rows, equal_mask)
        return equal_mask

    def compute_distances(
        self, metric: Metric, queries: SparseRows, offsets: Ints, row_indices: Ints
    ) -> Floats:
        """Return the distances from each query `i` to the rows `row_indices[offsets[i]:offsets[i + 1]]`."""
        value_count = len(queries.csr.data)
        slot_count = _MIN_HASH_SLOTS + 128 * value_count // len(offsets)
        is_direct = self.compact_column_count <= slot_count + _DIRECT_SLOTS_PER_PAIR * len(row_indices)
        if is_direct:
            slot_count = self.compact_column_count
        table = _QueryTable(
            heads=np.zeros(1 << slot_count.bit_length(), np.uint32),
            columns=np.zeros(value_count + 1, np.uint32),
            links=np.zeros(value_count + 1, np.uint32),
            row_values=np.zeros(value_count + 1),
            is_direct=is_direct,
        )
        distances = np.empty(len(row_indices))
        arguments = metric, queries.csr, self.csr
        if _fill_distances(*arguments, float(self.column_count), offsets, row_indices, table, distances):
            unused_column = self.column_count if self.used_columns is None else len(self.used_columns)
            _fill_rescaled_distances(*arguments, unused_column, offsets, row_indices, distances)
        return distances


def concatenate_ranges(starts: Array, lengths: Array) -> tuple[Ints, Ints]:
    """Return `(offsets, values)`, where `values[offsets[i]:offsets[i + 1]]` counts up from `starts[i]`."""
    offsets = compute_offsets(lengths)
    return offsets, (starts - offsets[:-1]).repeat(lengths) + np.arange(offsets[-1])


def _select_rows(csr: Csr | sp.csr_array, selection: RowSelection) -> tuple[Array, Array, Array]:
    """Return `(indptr, indices, data)` of some rows. SciPy's indexing has a high fixed cost."""
    entries: RowSelection
    if isinstance(selection, slice):
        indptr = csr.indptr[selection.start : selection.stop + 1]
        entries = slice(indptr[0], indptr[-1])
        indptr = indptr - indptr[0]
    else:
        starts = csr.indptr[selection]
        indptr, entries = concatenate_ranges(starts, csr.indptr[selection + 1] - starts)
    return indptr, csr.indices[entries], csr.data[entries]


def _make_csr(indptr: Array, indices: Array, data: Array) -> Csr:
    if indices.dtype == np.int32:
        indices = indices.view(np.uint32)
    return Csr(
        make_read_only(indptr, np.int64), make_read_only(indices, np.uint32), make_read_only(data, np.float64)
    )


def _make_matrix(csr: Csr, column_count: int) -> sp.csr_array:
    # With an int64 `indptr`, SciPy would widen `indices` too.
    indptr = csr.indptr.astype(sp.get_index_dtype(maxval=len(csr.data)))
    return sp.csr_array((csr.data, csr.indices.view(np.int32), indptr), (len(indptr) - 1, column_count))


def _copy_matrix(X: Matrix, n_jobs: int | None) -> sp.csr_array:
    data = np.empty_like(X.data)
    indices = np.empty_like(X.indices)

    def copy_chunk(start: int, stop: int) -> None:
        data[start:stop] = X.data[start:stop]
        indices[start:stop] = X.indices[start:stop]

    map_chunks(copy_chunk, len(data), 4 * _VALUES_PER_CHUNK, n_jobs, "Indexing")
    return sp.csr_array((data, indices, X.indptr.copy()), X.shape)


def _find_nonzeros(matrix: Array) -> Csr:
    matrix = make_read_only(matrix, None if matrix.dtype in (np.uint8, np.float32) else np.float64)
    row_lengths = np.empty(len(matrix), np.int64)
    _count_nonzeros(matrix, row_lengths)
    indptr = compute_offsets(row_lengths)
    indices = np.empty(indptr[-1] + 1, np.uint32)
    data = np.empty(indptr[-1] + 1)
    _fill_nonzeros(matrix, indices, data)
    return Csr(indptr, indices[:-1], data[:-1])


@kernel
def _count_nonzeros(matrix: Array, out_counts: Ints) -> None:
    for row in range(len(matrix)):
        nonzero_count = 0
        for column in range(matrix.shape[1]):
            nonzero_count += matrix[row, column] != 0
        out_counts[row] = nonzero_count


@kernel
def _fill_nonzeros(matrix: Array, out_indices: Array, out_data: Floats) -> None:
    """The outputs need one extra entry, because a zero is written and then overwritten."""
    entry = np.uint64(0)
    for row in range(len(matrix)):
        for column in range(matrix.shape[1]):
            out_indices[entry] = column
            out_data[entry] = matrix[row, column]
            entry += np.uint64(matrix[row, column] != 0)


@kernel
def _fill_statistics(csr: Csr, start: int, stop: int, out_statistics: Floats) -> None:
    """Write the hashes, L1 norms and L2 norms of some rows to an array of shape (3, row_count)."""
    for row in range(start, stop):
        row_hash = 0.0
        l1_norm = 0.0
        squared_norm = 0.0
        for entry in range(np.uint64(csr.indptr[row]), np.uint64(csr.indptr[row + 1])):
            value = csr.data[entry]
            row_hash += value * compute_column_hash(csr.indices[entry])
            l1_norm += abs(value)
            squared_norm += value * value
        out_statistics[0, row] = row_hash
        out_statistics[1, row] = l1_norm
        out_statistics[2, row] = math.sqrt(squared_norm)


@kernel
def _compare_rows(csr: Csr, first_rows: Ints, second_rows: Ints, out_equal_mask: Array) -> None:
    for pair in range(len(first_rows)):
        first = csr.indptr[first_rows[pair]]
        second = csr.indptr[second_rows[pair]]
        length = csr.indptr[first_rows[pair] + 1] - first
        is_equal = length == csr.indptr[second_rows[pair] + 1] - second
        while is_equal and length:
            length -= 1
            is_equal = csr.indices[first + length] == csr.indices[second + length]
            is_equal &= csr.data[first + length] == csr.data[second + length]
        out_equal_mask[pair] = is_equal


class _QueryTable(NamedTuple):
    """A chained hash table from a column to its position in one query, counted from 1. 0 means absent.

    Unlike the steps of a merge of two sorted rows, its lookups do not wait for each other.
    """

    heads: Array  # Indexed by a column's low bits. All zero between queries.
    columns: Array  # This and the following are indexed by position.
    links: Array
    row_values: Floats  # A training row's values in the query's columns. All zero between rows.
    is_direct: bool  # Whether each column has a head of its own, so that none collide.


@inlined
def _find_position(table: _QueryTable, column: int) -> int:
    position = table.heads[column & np.uint32(len(table.heads) - 1)]
    while table.links[position] and table.columns[position] != column:
        position = table.links[position]
    return np.uint64(position) * np.uint64(table.columns[position] == column)  # type: ignore[return-value]


@inlined
def _pair_value(metric: Metric, table: _QueryTable, position: int, value: float) -> Sums:
    """Store a row's value at its position in the query, or return its terms if the query lacks the column."""
    table.row_values[position] = value
    return metric.terms(0.0, value * np.float64(position == 0))


@inlined
def _prefetch_rows(train: Csr, rows: Ints, pair: int) -> None:
    """Prefetch the entries of an upcoming row, and the offset of a later one."""
    prefetch(train.indptr, rows[min(pair + 2 * _PREFETCH_PAIRS, len(rows) - 1)])
    start = train.indptr[rows[min(pair + _PREFETCH_PAIRS, len(rows) - 1)]]
    prefetch(train.indices, start)
    prefetch(train.data, start)
    prefetch(train.data, start + 8)


@kernel(reorder_sums=True)
def _sum_terms(metric: Metric, query_values: Floats, row_values: Floats) -> Sums:
    first_sum = second_sum = third_sum = 0.0
    for position in range(len(query_values)):
        terms = metric.terms(query_values[position], row_values[position])
        first_sum += terms[0]
        second_sum += terms[1]
        third_sum += terms[2]
    return first_sum, second_sum, third_sum


@kernel
def _fill_distances(
    metric: Metric,
    queries: Csr,
    train: Csr,
    column_count: float,
    offsets: Ints,
    rows: Ints,
    table: _QueryTable,
    out_distances: Floats,
) -> bool:
    """Write -1 where a sum may have underflowed or overflowed, and return whether one did."""
    needs_second_pass = False
    slot_mask = np.uint32(len(table.heads) - 1)
    for query in range(len(offsets) - 1):
        if offsets[query] == offsets[query + 1]:
            continue
        query_start = queries.indptr[query]
        query_length = queries.indptr[query + 1] - query_start
        for position in range(1, query_length + 1):
            column = queries.indices[query_start + position - 1]
            head = table.heads[column & slot_mask]
            if not head or table.columns[head] != column:  # Unused columns share one index.
                table.columns[position] = column
                table.links[position] = head
                table.heads[column & slot_mask] = position
        query_values = queries.data[query_start : query_start + query_length]
        row_values = table.row_values[1 : query_length + 1]
        for pair in range(offsets[query], offsets[query + 1]):
            _prefetch_rows(train, rows, pair)
            row_start = np.uint64(train.indptr[rows[pair]])
            row_stop = np.uint64(train.indptr[rows[pair] + 1])
            sums = 0.0, 0.0, 0.0
            if table.is_direct:  # LLVM would not move this test out of one loop.
                for entry in range(row_start, row_stop):
                    match = table.heads[train.indices[entry]]
                    sums = add_sums(sums, _pair_value(metric, table, match, train.data[entry]))
            else:
                for entry in range(row_start, row_stop):
                    match = _find_position(table, train.indices[entry])
                    sums = add_sums(sums, _pair_value(metric, table, match, train.data[entry]))
            sums = add_sums(sums, _sum_terms(metric, query_values, row_values))
            out_distances[pair] = metric.finish(sums, column_count)
            if needs_rescaling(metric, sums):
                out_distances[pair] = -1.0
                needs_second_pass = True
            for position in range(len(row_values)):
                row_values[position] = 0.0
        for position in range(query_length):
            table.heads[queries.indices[query_start + position] & slot_mask] = 0
    return needs_second_pass


@kernel
def _fill_rescaled_distances(
    metric: Metric,
    queries: Csr,
    train: Csr,
    unused_column: int,
    offsets: Ints,
    rows: Ints,
    out_distances: Floats,
) -> None:
    """Compute each distance that is -1 again, by a merge. Only a query's `unused_column` is out of order."""
    for query in range(len(offsets) - 1):
        for pair in range(offsets[query], offsets[query + 1]):
            if out_distances[pair] >= 0:
                continue
            state = 0.0, 0.0
            row_entry = train.indptr[rows[pair]]
            row_stop = train.indptr[rows[pair] + 1]
            for entry in range(queries.indptr[query], queries.indptr[query + 1]):
                column = queries.indices[entry]
                difference = queries.data[entry]
                while row_entry < row_stop and train.indices[row_entry] <= column < unused_column:
                    if train.indices[row_entry] == column:
                        difference -= train.data[row_entry]
                    else:
                        state = add_rescaled_difference(metric, state, train.data[row_entry])
                    row_entry += 1
                state = add_rescaled_difference(metric, state, difference)
            for entry in range(row_entry, row_stop):
                state = add_rescaled_difference(metric, state, train.data[entry])
            out_distances[pair] = finish_rescaled(metric, state)
