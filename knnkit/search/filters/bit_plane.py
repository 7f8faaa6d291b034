"""The filter for dense rows under Hamming and Jaccard distance. It compares 64 columns at once.

A value's code is its rank among the training values, and each bit of the codes has a plane of 64-bit words.
Two rows differ in a column if any plane differs, or if no training row has the query's value.
"""

import numpy as np

from knnkit.kernels.jit import kernel
from knnkit.kernels.metrics import Metric
from knnkit.kernels.simd import count_bits
from knnkit.kernels.top_k import CandidateBuffer, push_exact_distances
from knnkit.search.dense_rows import BLOCK_VALUES, DenseRows
from knnkit.search.filters.base import Filter, shuffle_by_stride
from knnkit.search.filters.brute_force import BruteForceFilter
from knnkit.utils.arrays import Array, Floats, Ints
from knnkit.utils.parallel import map_chunks

_BLOCK_ROWS = 512
_WORD_BITS = 64
_SAMPLE_VALUES = 4096
_MAX_UNIQUE_VALUES = 2048  # In the sample. Where values seldom repeat, ranking them costs more than it saves.


def make_equality_filter(rows: DenseRows, distinct_rows: Ints, metric: Metric, n_jobs: int | None) -> Filter:
    """Return a `BitPlaneFilter` if the values repeat, and otherwise a `BruteForceFilter`."""
    if len(_sample_unique_values(rows)) <= _MAX_UNIQUE_VALUES:
        return BitPlaneFilter(rows, distinct_rows, metric, n_jobs)
    return BruteForceFilter(rows, distinct_rows, metric, n_jobs)


class BitPlaneFilter(Filter[DenseRows]):
    """Computes every distance from population counts. `words` has shape (word, plane, row)."""

    def __init__(self, rows: DenseRows, distinct_rows: Ints, metric: Metric, n_jobs: int | None) -> None:
        super().__init__(rows, shuffle_by_stride(distinct_rows), metric, n_jobs)
        self.values = np.arange(2.0) if metric.geometry == "pattern" else _sample_unique_values(rows)
        words = _pack_bit_planes(rows, self.values, n_jobs)
        has_unseen_value = words[:, :, -1].any(axis=1)
        if has_unseen_value.any():
            self.values = np.union1d(self.values, rows.matrix[has_unseen_value])
            words = _pack_bit_planes(rows, self.values, n_jobs)
        self.words = np.ascontiguousarray(words[self.row_order, :, :-1].transpose(1, 2, 0))
        self.nonzero_counts = _count_nonzeros(words)[self.row_order]

    def estimate_query_seconds(self) -> float:
        return (2 * len(self.row_order) + self.words.size) * 1e-10

    def push_candidates(self, queries: DenseRows, buffer: CandidateBuffer) -> None:
        if self.metric.geometry == "pattern":
            queries = queries.binarize()
        query_words = _pack_bit_planes(queries, self.values, n_jobs=1)
        _scan_planes(
            self.metric,
            query_words,
            _count_nonzeros(query_words),
            self.words,
            self.nonzero_counts,
            self.row_order,
            float(queries.column_count),
            np.zeros(_BLOCK_ROWS, np.uint64),
            np.empty(_BLOCK_ROWS, np.int64),
            np.empty(_BLOCK_ROWS),
            buffer,
        )


def _sample_unique_values(rows: DenseRows) -> Floats:
    return np.unique(rows.matrix[:: 1 + rows.matrix.size // _SAMPLE_VALUES].astype(np.float64))


def _pack_bit_planes(rows: DenseRows, values: Floats, n_jobs: int | None) -> Array:
    """Return words of shape (row, word, plane). An extra last plane marks what is not among `values`."""
    plane_count = max(1, (len(values) - 1).bit_length())
    padded_values = np.append(values, np.full(2**plane_count - len(values), np.inf))
    words = np.empty((rows.row_count, -(-rows.column_count // _WORD_BITS), plane_count + 1), np.uint64)

    def encode_chunk(start: int, stop: int) -> None:
        _fill_planes(
            rows.matrix[start:stop], padded_values, np.empty(_WORD_BITS, np.uint64), words[start:stop]
        )

    map_chunks(encode_chunk, rows.row_count, 8 * BLOCK_VALUES // rows.column_count, n_jobs, "Indexing")
    return words


def _count_nonzeros(words: Array) -> Ints:
    """Only Jaccard distance uses the result, and its codes are 0 and 1."""
    return np.bitwise_count(words[:, :, 0]).sum(axis=1, dtype=np.int64)


@kernel
def _fill_planes(matrix: Array, values: Floats, codes: Array, out_words: Array) -> None:
    """Each step of a binary search in `values` gives one bit of the code, and so one plane."""
    plane_count = out_words.shape[2] - 1
    for row in range(len(matrix)):
        for word in range(out_words.shape[1]):
            segment = matrix[row][_WORD_BITS * word : _WORD_BITS * (word + 1)]
            for column in range(len(segment)):
                codes[column] = 0
            for plane in range(plane_count):
                bits = 0
                step = np.uint64(len(values) >> plane + 1)
                for column in range(len(segment)):
                    is_in_upper_half = values[codes[column] + step] <= segment[column]
                    codes[column] += step * np.uint64(is_in_upper_half)
                    bits |= is_in_upper_half << column
                out_words[row, word, plane] = bits
            bits = 0
            for column in range(len(segment)):
                bits |= (values[codes[column]] != segment[column]) << column
            out_words[row, word, plane_count] = bits


@kernel
def _scan_planes(
    metric: Metric,
    query_words: Array,
    query_nonzero_counts: Ints,
    words: Array,
    nonzero_counts: Ints,
    row_order: Ints,
    column_count: float,
    mismatch_masks: Array,
    mismatch_counts: Ints,
    distances: Floats,
    buffer: CandidateBuffer,
) -> None:
    """`mismatch_masks` accumulates the differences in all planes but the first, and is zero between words."""
    plane_count = words.shape[1]
    for start in range(0, len(row_order), _BLOCK_ROWS):
        rows = row_order[start : start + _BLOCK_ROWS]
        row_nonzero_counts = nonzero_counts[start:]
        for query in range(len(query_words)):
            for index in range(len(rows)):
                mismatch_counts[index] = 0
            for word in range(len(words)):
                for plane in range(1, plane_count):
                    query_word = query_words[query, word, plane]
                    row_words = words[word, plane][start:]
                    for index in range(len(rows)):
                        mismatch_masks[index] |= query_word ^ row_words[index]
                query_word = query_words[query, word, 0]
                row_words = words[word, 0][start:]
                unseen_value_mask = query_words[query, word, plane_count]
                for index in range(len(rows)):
                    mask = query_word ^ row_words[index] | unseen_value_mask
                    if plane_count > 1:
                        mask |= mismatch_masks[index]
                        mismatch_masks[index] = 0
                    mismatch_counts[index] += count_bits(mask)
            query_nonzero_count = query_nonzero_counts[query]
            for index in range(len(rows)):
                union_count = (query_nonzero_count + row_nonzero_counts[index] + mismatch_counts[index]) >> 1
                # AVX2 converts only 32-bit integers to floats in vectors.
                sums = float(np.int32(mismatch_counts[index])), float(np.int32(union_count)), 0.0
                distances[index] = metric.finish(sums, column_count)
            push_exact_distances(buffer, query, rows, distances, 0.0)
