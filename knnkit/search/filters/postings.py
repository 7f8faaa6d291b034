"""Sparse rows transposed to posting lists, which both sparse filters search."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from knnkit.kernels.jit import kernel
from knnkit.kernels.simd import prefetch
from knnkit.search.filters.base import shuffle_by_stride
from knnkit.search.sparse_rows import SparseRows
from knnkit.utils.arrays import Array, Csr, Floats, Ints
from knnkit.utils.parallel import get_thread_count, map_chunks

_MIN_VALUES_PER_THREAD = 50_000
_SHUFFLED_CHUNK_ROWS = 64
_PREFETCH_DISTANCE = np.uint64(24)


class Postings(NamedTuple):
    """Column `c` has the records `entries[offsets[c]:offsets[c + 1]]`, in ascending order of `position`.

    A record's `position` is an index into the filter's `row_order`, and its `value` is that row's.
    """

    offsets: Array
    entries: Array


def shuffle_row_chunks(rows: Ints) -> Ints:
    """Return `rows` with chunks shuffled, so that any long range is a sample but reads stay sequential."""
    chunk_count = len(rows) // _SHUFFLED_CHUNK_ROWS
    chunks = rows[: chunk_count * _SHUFFLED_CHUNK_ROWS].reshape(chunk_count, _SHUFFLED_CHUNK_ROWS)
    if chunk_count < 2:
        return rows
    return np.append(chunks[shuffle_by_stride(np.arange(chunk_count))], rows[chunks.size :])


def build_postings(
    rows: SparseRows, row_order: Ints, factors: Floats, dtype: DTypeLike, n_jobs: int | None
) -> Postings:
    """Return the postings of the rows in `row_order`, with row `row_order[i]` multiplied by `factors[i]`."""
    value_count = len(rows.csr.data)
    column_count = rows.compact_column_count
    # Each thread counts, and then fills, its own segment of every list. That costs a cursor per column.
    max_thread_count = 1 + value_count // max(_MIN_VALUES_PER_THREAD, column_count // 2)
    chunk_size = math.ceil(len(row_order) / min(get_thread_count(n_jobs), max_thread_count))
    offset_dtype = np.uint32 if value_count < 2**32 else np.uint64
    cursors = np.zeros((math.ceil(len(row_order) / chunk_size), column_count + 1), offset_dtype)
    entries = np.empty(value_count, [("position", np.uint32), ("value", dtype)])

    def count_chunk(start: int, stop: int) -> None:
        _count_columns(rows.csr, row_order[start:stop], cursors[start // chunk_size, 1:])

    def fill_chunk(start: int, stop: int) -> None:
        _fill_entries(rows.csr, row_order, factors, start, stop, cursors[start // chunk_size, 1:], entries)

    map_chunks(count_chunk, len(row_order), chunk_size, n_jobs, "Indexing")
    _accumulate_counts(cursors)
    map_chunks(fill_chunk, len(row_order), chunk_size, n_jobs, "Indexing")
    # The last thread's cursors are now the ends of the lists.
    return Postings(cursors[-1] if len(cursors) <= 2 else cursors[-1].copy(), entries)


def find_long_lists(postings: Postings, min_length: float) -> Ints:
    """Return the columns that have more than `min_length` postings."""
    # Every such list holds an entry whose index is a multiple of the stride, so few columns need a test.
    stride = max(int(min_length), 1)
    sampled_entries = np.arange(0, postings.offsets[-1], stride, dtype=postings.offsets.dtype)
    columns = np.unique(postings.offsets.searchsorted(sampled_entries, "right") - 1)
    return columns[get_list_lengths(postings, columns) > min_length]


def get_list_lengths(postings: Postings, columns: Array) -> Ints:
    return postings.offsets[1:][columns].astype(np.int64) - postings.offsets[columns].astype(np.int64)


def estimate_query_postings(postings: Postings, rows: SparseRows, max_length: float) -> float:
    """Return the mean posting count of a query like `rows`, counting at most `max_length` per list."""
    sampled_columns = rows.csr.indices[:: 1 + len(rows.csr.indices) // 256]
    lengths = np.minimum(get_list_lengths(postings, sampled_columns), max_length)
    return float(lengths.sum()) / max(len(lengths), 1) * len(rows.csr.indices) / rows.row_count


@kernel
def _count_columns(csr: Csr, rows: Ints, out_counts: Array) -> None:
    for index in range(len(rows)):
        for entry in range(np.uint64(csr.indptr[rows[index]]), np.uint64(csr.indptr[rows[index] + 1])):
            out_counts[csr.indices[entry]] += 1


@kernel
def _accumulate_counts(counts: Array) -> None:
    """Replace each count by the sum of those before it, in column-major order."""
    total = np.uint64(0)
    for column in range(counts.shape[1]):
        thread = 0
        while thread < len(counts):
            thread_count = counts[thread, column]
            counts[thread, column] = total
            total += thread_count
            thread += 1


@kernel
def _fill_entries(
    csr: Csr, row_order: Ints, factors: Floats, start: int, stop: int, cursors: Array, out_entries: Array
) -> None:
    last_entry = np.uint64(max(len(csr.indices) - 1, 0))
    for position in range(start, stop):
        row = row_order[position]
        factor = factors[position]
        for entry in range(np.uint64(csr.indptr[row]), np.uint64(csr.indptr[row + 1])):
            # The cursor and then the record are both cache misses.
            prefetch(cursors, csr.indices[min(entry + _PREFETCH_DISTANCE + _PREFETCH_DISTANCE, last_entry)])
            prefetch(out_entries, cursors[csr.indices[min(entry + _PREFETCH_DISTANCE, last_entry)]])
            column = csr.indices[entry]
            cursor = cursors[column]
            cursors[column] = cursor + 1
            out_entries[cursor].position = position
            out_entries[cursor].value = csr.data[entry] * factor
