"""The statistics of training rows that scaling needs. Those of separate shards can be merged."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse

from knnkit.kernels.column_statistics import (
    HAS_FRACTION,
    MAXIMUM,
    MINIMUM,
    NONZERO_COUNT,
    STATISTIC_COUNT,
    accumulate_dense,
    accumulate_sparse,
    compute_moments,
    count_nonzeros,
    merge_tables,
)
from knnkit.utils.arrays import Array, Csr, Floats, Ints, Matrix, make_read_only
from knnkit.utils.indexing import compact_columns
from knnkit.utils.parallel import get_thread_count, map_chunks

CHUNK_VALUES = 2**18
# Covers unit-length rows that were stored as float16, or printed with three decimals.
UNIT_NORM_TOLERANCE = 0.01
_FLOAT64_ROUNDING = 16 * np.finfo(np.float64).eps
_FLOAT32_ROUNDING = 4 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class NormRange:
    """The extremes of the squared row norms over the non-constant columns. The default means unknown."""

    minimum: float = 0.0
    positive_minimum: float = 0.0
    maximum: float = np.inf

    def shift(self, offset: float) -> NormRange:
        """Return the range after `offset` is added to every squared norm."""
        if offset == 0:
            return self
        return NormRange(self.minimum + offset, self.minimum + offset, self.maximum + offset)

    def merge(self, other: NormRange) -> NormRange:
        """Return the range of both sets of rows."""
        return NormRange(
            min(self.minimum, other.minimum),
            min(self.positive_minimum, other.positive_minimum),
            max(self.maximum, other.maximum),
        )


@dataclass
class ColumnStatistics:
    """Statistics of `row_count` rows. Each array has one entry per element of `columns`.

    Columns that `columns` omits hold only zeros. `knnkit.kernels.column_statistics` defines `table`,
    whose trailing rows may be omitted if they are not needed.
    """

    columns: Ints
    table: Floats
    row_count: int
    norm_range: NormRange = NormRange()

    @property
    def nonzero_counts(self) -> Floats:
        return self.table[NONZERO_COUNT]

    @property
    def minima(self) -> Floats:
        return self.table[MINIMUM]

    @property
    def maxima(self) -> Floats:
        return self.table[MAXIMUM]

    @cached_property
    def magnitudes(self) -> Floats:
        return np.maximum(self.maxima, -self.minima)

    @cached_property
    def ranges(self) -> Floats:
        """The maximum minus the minimum, which is infinite if it overflows."""
        with np.errstate(over="ignore"):
            return self.maxima - self.minima

    @property
    def means(self) -> Floats:
        return self._moments[0] + self.minima

    @property
    def deviations(self) -> Floats:
        return self._moments[1]

    @property
    def is_count(self) -> Array:
        """Whether a column holds only non-negative integers."""
        return (self.minima >= 0) & (self.table[HAS_FRACTION] == 0)

    @cached_property
    def is_constant(self) -> Array:
        """Whether a column's values are equal up to rounding, in float32 if they are float32 values."""
        is_constant = self.ranges <= _FLOAT64_ROUNDING * self.magnitudes
        # Large integers that differ by 1 are as close, but they were not rounded.
        is_close = (self.ranges <= _FLOAT32_ROUNDING * self.magnitudes) & (self.ranges < 1) & ~is_constant
        if is_close.any():
            extremes = self.table[MINIMUM : MAXIMUM + 1, is_close]
            is_constant[is_close] = (extremes == extremes.astype(np.float32)).all(axis=0)
        return is_constant

    @cached_property
    def is_two_valued(self) -> Array:
        """Whether a column holds only its extremes: its variance then attains the Bhatia-Davis bound."""
        with np.errstate(all="ignore"):
            fractions = self._moments[0] / self.ranges
            slack = fractions * (1 - fractions) - (self.deviations / self.ranges) ** 2
        return (slack < 1e-14) & (self.deviations > 0) & np.isfinite(self.ranges) & ~self.is_constant

    @cached_property
    def _moments(self) -> Floats:
        moments = np.empty((2, len(self.columns)))
        compute_moments(self.table, self.row_count, moments[0], moments[1])
        return moments

    def merge(self, other: ColumnStatistics) -> ColumnStatistics:
        """Return the statistics of both sets of rows."""
        columns = np.union1d(self.columns, other.columns)
        table = self._expand_table(columns)
        merge_tables(table, self.row_count, other._expand_table(columns), other.row_count)
        merged = ColumnStatistics(columns, table, self.row_count + other.row_count)
        merged.norm_range = self._extend_norm_range(merged).merge(other._extend_norm_range(merged))
        return merged

    def _expand_table(self, columns: Ints) -> Floats:
        table = np.zeros((STATISTIC_COUNT, len(columns)))
        table[: len(self.table), columns.searchsorted(self.columns)] = self.table
        return table

    def _extend_norm_range(self, merged: ColumnStatistics) -> NormRange:
        """Return `norm_range` with the columns that are constant in these rows but not in `merged`."""
        if self.norm_range == NormRange():
            return self.norm_range
        is_added = self.is_constant & ~merged.is_constant[merged.columns.searchsorted(self.columns)]
        with np.errstate(over="ignore"):
            return self.norm_range.shift(np.square(self.maxima[is_added]).sum())


def compute_column_statistics(rows: Matrix, method: str) -> ColumnStatistics:
    """Return the statistics that a scaling `method` needs, for rows from `check_rows`."""
    row_count = int(rows.shape[0])
    if method in ("l2", "none"):
        return ColumnStatistics(np.empty(0, np.int64), np.zeros((STATISTIC_COUNT, 0)), row_count)
    with_sums = method in ("std", "auto")
    if sparse.issparse(rows):
        columns, rows = compact_columns(rows)
        if method == "tfidf":
            table = np.zeros((NONZERO_COUNT + 1, len(columns)))
            count_nonzeros(view_as_unsigned(rows.indices), table[NONZERO_COUNT])
        else:
            table = np.zeros((STATISTIC_COUNT, len(columns)))
            _fill_sparse_table(rows, with_sums, table)
    else:
        columns = np.arange(rows.shape[1])
        table = _compute_dense_table(rows, with_sums)
    statistics = ColumnStatistics(columns, table, row_count)
    # `auto` reads the norms only of unit-length or binary rows, and a larger value excludes both.
    if (
        method == "auto"
        and (statistics.is_constant | (statistics.magnitudes <= 1 + UNIT_NORM_TOLERANCE)).all()
    ):
        statistics.norm_range = _compute_norm_range(rows, ~statistics.is_constant)
    return statistics


def view_as_unsigned(indices: Array) -> Array:
    """Return column indices as uint32, so that kernels compile once and skip negative-index handling."""
    return make_read_only(indices.view(np.uint32) if indices.itemsize == 4 else indices, np.uint32)


def _fill_sparse_table(rows: sparse.csr_array, with_sums: bool, table: Floats) -> None:
    """Give each thread a range of columns. With ranges of rows, each would need a table of full width."""
    csr = Csr(
        make_read_only(rows.indptr, np.int64), view_as_unsigned(rows.indices), make_read_only(rows.data)
    )
    # Each chunk searches every row for its range, which pays only if rows are long.
    chunk_count = min(get_thread_count(), rows.nnz // CHUNK_VALUES, rows.nnz // (8 * rows.shape[0]))
    chunk_columns = -(-rows.shape[1] // max(chunk_count, 1))

    def accumulate_chunk(start: int, stop: int) -> None:
        accumulate_sparse(csr, start, stop, with_sums, table)

    map_chunks(accumulate_chunk, rows.shape[1], chunk_columns, title="Scaling")


def _compute_dense_table(rows: Array, with_sums: bool) -> Floats:
    column_count = rows.shape[1]

    def accumulate_chunk(start: int, stop: int) -> tuple[Floats, int, int]:
        table = np.zeros((STATISTIC_COUNT, column_count))
        shifts, factors = np.empty((2, column_count))
        accumulate_dense(make_read_only(rows[start:stop], np.float64), with_sums, shifts, factors, table)
        return table, start, stop

    chunk_rows = max(CHUNK_VALUES // column_count, 128)  # A merge costs as much as tens of rows.
    (table, _, _), *other_chunks = map_chunks(accumulate_chunk, len(rows), chunk_rows, title="Scaling")
    for other_table, start, stop in other_chunks:
        merge_tables(table, start, other_table, stop - start)
    return table


def _compute_norm_range(rows: Matrix, is_included: Array) -> NormRange:
    def compute_chunk(start: int, stop: int) -> Floats:
        chunk = rows[start:stop] if is_included.all() else rows[start:stop] * is_included
        return np.einsum("ij,ij->i", chunk, chunk, dtype=np.float64)

    if sparse.issparse(rows):
        squares = np.square(rows.data * is_included[rows.indices])
        norms = sparse.csr_array((squares, rows.indices, rows.indptr), shape=rows.shape).sum(axis=1)
    else:
        chunk_rows = CHUNK_VALUES // rows.shape[1]
        norms = np.concatenate(map_chunks(compute_chunk, len(rows), chunk_rows, title="Scaling"))
    return NormRange(norms.min(), norms.min(initial=np.inf, where=norms > 0), norms.max())
