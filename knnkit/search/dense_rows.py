"""The container for dense rows, and their exact distances."""

from typing import Self

import numpy as np
import scipy.sparse as sp

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.metrics import Metric, add_rescaled_difference, finish_rescaled, needs_rescaling
from knnkit.utils.arrays import Array, Floats, Ints, Matrix, make_read_only
from knnkit.utils.parallel import map_chunks

type RowSelection = slice | Ints
type RowStatistics = tuple[Floats, Floats]  # The hash and the L1 norm of each row.

BLOCK_VALUES = 1 << 17  # Values to process at a time, so that a block stays in the cache.
STORAGE_DTYPES = (np.dtype(np.uint8), np.dtype(np.float32), np.dtype(np.float64))
_MIN_NARROWED_VALUES = 1 << 22  # From this size, a narrower dtype saves more time than it takes to compile.


class DenseRows:
    """Rows as a read-only, C-ordered `matrix` of float64, or of a narrower dtype that holds them exactly."""

    def __init__(self, matrix: Array, statistics: RowStatistics | None = None) -> None:
        self.matrix = make_read_only(matrix)
        self.row_count, self.column_count = matrix.shape
        self._statistics = statistics

    @classmethod
    def copy_from(cls, X: Matrix, n_jobs: int | None) -> Self:
        """Return a container with its own copy of the training rows `X`."""
        value_count = X.shape[0] * X.shape[1]
        if sp.issparse(X):
            values = _copy_narrowest(X.data, n_jobs) if value_count >= _MIN_NARROWED_VALUES else X.data
            return cls(sp.csr_array((values, X.indices, X.indptr), X.shape).toarray())
        if value_count >= _MIN_NARROWED_VALUES:
            statistics = np.empty(len(X)), np.empty(len(X))
            return cls(_copy_narrowest(X, n_jobs, statistics), statistics)
        keeps_dtype = X.dtype == np.float32 and value_count >= BLOCK_VALUES
        return cls(np.array(X, np.float32 if keeps_dtype else np.float64, order="C"))

    def convert_queries(self, X: Matrix, selection: RowSelection) -> DenseRows:
        """Return the selected rows of `X` in the form that `compute_distances` takes."""
        if not isinstance(X, np.ndarray):
            queries = X[selection].toarray()
        elif isinstance(selection, np.ndarray) and X.flags.c_contiguous:
            queries = X.take(selection, axis=0)  # Faster than indexing, but it copies other layouts whole.
        else:
            queries = X[selection]
        return DenseRows(np.ascontiguousarray(queries, np.float64))

    def binarize(self) -> DenseRows:
        """Return these rows with 1 for each nonzero value."""
        return DenseRows((self.matrix != 0).view(np.uint8))

    def take_rows(self, row_indices: Ints) -> DenseRows:
        return DenseRows(self.matrix[row_indices])

    def compute_row_statistics(self, n_jobs: int | None = 1) -> RowStatistics:
        """Return `(row_hashes, l1_norms)`, each of shape (row_count,). Equal rows have equal hashes."""
        if self._statistics is None:
            row_hashes = np.empty(self.row_count)
            l1_norms = np.empty(self.row_count)

            def fill_chunk(start: int, stop: int) -> None:
                scratch = np.empty(self.column_count)
                _fill_statistics(self.matrix, start, stop, scratch, row_hashes, l1_norms)

            map_chunks(fill_chunk, self.row_count, 8 * BLOCK_VALUES // self.column_count, n_jobs, "Indexing")
            self._statistics = row_hashes, l1_norms
        return self._statistics

    def scale_by_power_of_two(self, exponents: Array) -> DenseRows:
        """Return these rows with row `i` multiplied by `2 ** exponents[i]`."""
        return DenseRows(np.ldexp(self.matrix.astype(np.float64), exponents[:, None]))

    def are_equal(self, first_rows: Ints, second_rows: Ints) -> Array:
        """Return for each `i` whether row `first_rows[i]` equals row `second_rows[i]`."""
        return (self.matrix.take(first_rows, axis=0) == self.matrix.take(second_rows, axis=0)).all(axis=1)

    def gather_points(self, row_indices: Ints, normalize: bool) -> Floats:
        """Return the given rows as float64, divided by their L2 norms if `normalize`."""
        points = np.empty((len(row_indices), self.column_count))
        fill_points(self.matrix, row_indices, normalize, points)
        return points

    def compute_distances(self, metric: Metric, queries: DenseRows, offsets: Ints, rows: Ints) -> Floats:
        """Return the exact distance of each of `rows` from its query.

        Query `i` has `rows[offsets[i]:offsets[i + 1]]`.
        """
        distances = np.empty(len(rows))
        _fill_distances(metric, queries.matrix, self.matrix, offsets, rows, distances)
        return distances


def _copy_narrowest(values: Array, n_jobs: int | None, out_statistics: RowStatistics | None = None) -> Array:
    """Return a C-ordered copy in the first of `STORAGE_DTYPES` that holds every value exactly.

    `out_statistics` is filled from each chunk of the copy while that is in the cache.
    """
    step = max(1, 2 * BLOCK_VALUES * len(values) // max(1, values.size))
    probe_stop = min(step // 8 + 1, len(values))

    def copy_chunk(start: int, stop: int) -> bool:
        with np.errstate(all="ignore"):
            copy[start:stop] = values[start:stop]
        # Every accepted dtype counts as a safe cast to float64, so the last of `STORAGE_DTYPES` cannot fail.
        if not np.can_cast(values.dtype, copy.dtype) and (copy[start:stop] != values[start:stop]).any():
            return False
        if out_statistics:
            _fill_statistics(make_read_only(copy), start, stop, np.empty(copy.shape[1]), *out_statistics)
        return True

    for dtype in STORAGE_DTYPES:
        copy = np.empty(values.shape, dtype)
        if copy_chunk(0, probe_stop) and all(map_chunks(copy_chunk, len(values), step, n_jobs)):
            break
    return copy


@inlined
def compute_column_hash(column: int) -> float:
    """Return a column's pseudorandom weight in a row's hash. Saved approximate indexes depend on it."""
    mixed = np.uint32(np.uint32(column + 1) * np.uint32(0x9E3779B1))
    mixed = np.uint32(np.uint32(mixed ^ (mixed >> np.uint32(15))) * np.uint32(0x85EBCA6B))
    return np.float64(np.int32(mixed)) * 2.0**-31


@kernel(reorder_sums=True)
def _fill_statistics(
    matrix: Array, start: int, stop: int, weights: Floats, out_hashes: Floats, out_l1_norms: Floats
) -> None:
    for column in range(len(weights)):
        weights[column] = compute_column_hash(column)
    for row in range(np.uint64(start), np.uint64(stop)):
        row_hash = 0.0
        l1_norm = 0.0
        for column in range(len(weights)):
            value = np.float64(matrix[row, column])
            row_hash += value * weights[column]
            l1_norm += abs(value)
        out_hashes[row] = row_hash
        out_l1_norms[row] = l1_norm


@kernel(reorder_sums=True)
def fill_points(matrix: Array, rows: Ints, normalize: bool, out_points: Array) -> None:
    """Copy `matrix[rows]` to the first rows of `out_points`, divided by their L2 norms if `normalize`."""
    for index in range(len(rows)):
        values = matrix[rows[index]]
        if not normalize:
            for column in range(len(values)):
                out_points[index, column] = values[column]
            continue
        squared_norm = 0.0
        for column in range(len(values)):
            squared_norm += np.float64(values[column]) ** 2
        factor = 1 / np.sqrt(squared_norm) if squared_norm > 0 else 1.0
        for column in range(len(values)):
            out_points[index, column] = values[column] * factor


@kernel(reorder_sums=True)
def _fill_distances(
    metric: Metric, queries: Floats, matrix: Array, offsets: Ints, rows: Ints, out_distances: Floats
) -> None:
    column_count = matrix.shape[1]
    for query in range(len(queries)):
        for entry in range(np.uint64(offsets[query]), np.uint64(offsets[query + 1])):
            row = np.uint64(rows[entry])
            first_sum = second_sum = third_sum = 0.0
            for column in range(column_count):
                terms = metric.terms(queries[query, column], np.float64(matrix[row, column]))
                first_sum += terms[0]
                second_sum += terms[1]
                third_sum += terms[2]
            sums = first_sum, second_sum, third_sum
            out_distances[entry] = metric.finish(sums, float(column_count))
            if needs_rescaling(metric, sums):
                state = 0.0, 0.0
                for column in range(column_count):
                    state = add_rescaled_difference(
                        metric, state, queries[query, column] - matrix[row, column]
                    )
                out_distances[entry] = finish_rescaled(metric, state)
