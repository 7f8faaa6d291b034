"""Finds the copies of a row, which must not be on both sides of a validation split."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse

from knnkit.classifier import KNNClassifier
from knnkit.kernels.content_hashes import compute_exact_row_hashes
from knnkit.kernels.jit import kernel
from knnkit.preprocessing import TableEncoder
from knnkit.search.neighbor_counts import NeighborCounts, concatenate_counts
from knnkit.utils.arrays import Array, Ints, Matrix, compute_offsets
from knnkit.utils.indexing import compact_columns, take_rows

# A table with this few combinations of values repeats them, even if evenly, as a factorial design does.
_MAX_FACTORIAL_COMBINATIONS = 100
_MIN_CONTINUOUS_VALUES = 20
_SAMPLE_ROWS = 30
# Correlated columns give up to this many times the equal pairs that `_is_oversampled` predicts.
_MAX_CHANCE_PAIR_RATIO = 2
_MAX_OVERSAMPLING_FACTOR = 4  # Rows per distinct row.


def find_copies(rows: Matrix, encoder: TableEncoder, row_hashes: Array | None = None) -> Ints | None:
    """Return a code that is equal for equal rows, or None if there are no copies or they arise by chance.

    `rows` is the output of `encoder`, and `row_hashes` is equal exactly for equal rows. Copies arise by
    chance if the columns have fewer combinations of values than the row count squared. Such copies are
    independent samples, which new data will contain too. That excludes tables with two continuous columns,
    and tables whose rows repeat too regularly or too often.
    """
    if row_hashes is None:
        row_hashes = compute_exact_row_hashes(compact_columns(rows)[1] if sparse.issparse(rows) else rows, 0)
    codes, unique_hashes = pd.factorize(row_hashes)
    if len(unique_hashes) == len(codes):
        return None
    # Each column that varies at least doubles the combinations. That bound is enough for wide tables.
    sample = rows[:_SAMPLE_ROWS]
    varying_columns = np.unique((sample[1:] != sample[:-1]).nonzero()[1])
    if 2 ** len(np.unique(encoder.get_source_columns(varying_columns))) >= len(codes) ** 2:
        return codes
    columns = []
    combination_count = 1
    continuous_column_count = 0
    for column in _factorize_columns(rows, encoder):
        value_count = int(column.max()) + 1
        combination_count *= value_count
        if value_count > 1:
            columns.append(column)
        if value_count >= max(_MIN_CONTINUOUS_VALUES, len(unique_hashes) / 2):
            continuous_column_count += 1
        if combination_count >= len(codes) ** 2 or continuous_column_count == 2:
            return codes
    if combination_count <= _MAX_FACTORIAL_COMBINATIONS:
        return None
    return codes if _is_replicated(np.bincount(codes)) or _is_oversampled(codes, columns) else None


def _factorize_columns(rows: Matrix, encoder: TableEncoder) -> Iterator[Ints]:
    """Yield a code for each row's value, in each input column that is not all zeros."""
    used_columns = np.unique(rows.indices) if sparse.issparse(rows) else np.flatnonzero(rows.any(axis=0))
    source_columns = encoder.get_source_columns(used_columns)
    boundaries = [*np.unique(source_columns, return_index=True)[1], len(used_columns)]
    for start, stop in itertools.pairwise(boundaries):
        block = rows[:, used_columns[start] : used_columns[stop - 1] + 1]
        if stop - start > 1 and (block != 0).sum() <= rows.shape[0]:  # The one-hot columns of a category.
            yield pd.factorize(compute_exact_row_hashes(block, 0))[0]
            continue
        for column in used_columns[start:stop]:
            values = block if stop - start == 1 else rows[:, column : column + 1]
            yield pd.factorize((values.toarray() if sparse.issparse(values) else values).ravel())[0]


def _is_oversampled(copy_codes: Ints, columns: list[Ints]) -> bool:
    """Return whether far more pairs of rows are equal than the pairs that differ in one column predict.

    Rows that agree in all other columns by chance agree in the last one about as often as any two rows do.
    Oversampling adds equal pairs, but no such near pairs.
    """
    row_count = len(copy_codes)
    # Redundant columns leave no near pairs either. With few distinct rows, that is the likelier cause.
    if row_count > _MAX_OVERSAMPLING_FACTOR * (copy_codes.max() + 1):
        return False
    equal_pair_count = _count_equal_pairs(copy_codes)
    value_counts = [column.max() + 1 for column in columns]
    strides = np.cumprod([1, *value_counts[:-1]])
    combinations = strides @ np.array(columns)
    chance_pair_count = 0.0
    for column, stride in zip(columns, strides, strict=True):
        near_pair_count = _count_equal_pairs(combinations - stride * column) - equal_pair_count
        match_count = _count_equal_pairs(column)
        match_odds = match_count / (math.comb(row_count, 2) - match_count)
        chance_pair_count = max(chance_pair_count, near_pair_count * match_odds)
    noise = 3 * math.sqrt(chance_pair_count + 1)
    return equal_pair_count > _MAX_CHANCE_PAIR_RATIO * chance_pair_count + noise


def _count_equal_pairs(keys: Ints) -> int:
    counts = np.unique_counts(keys).counts
    return int(counts @ (counts - 1)) // 2


def _is_replicated(copy_counts: Ints) -> bool:
    """Return whether one number of copies is too common to come from independent sampling.

    For samples from any distribution, the number f[m] of rows that occur m times satisfies
    m * f[m]**2 <= (m + 1) * f[m - 1] * f[m + 1] in expectation, by the Cauchy-Schwarz inequality.
    """
    frequencies = np.append(np.bincount(copy_counts), 0)
    noise = 3 * np.sqrt(frequencies)
    lower = (frequencies - noise).clip(0)
    upper = frequencies + noise + 3
    m = np.arange(2, len(frequencies) - 1)
    return bool((m * lower[m] ** 2 > (m + 1) * upper[m - 1] * upper[m + 1]).any())


def count_neighbors_without_copies(
    classifier: KNNClassifier, rows: Matrix, copy_codes: Ints, k: int
) -> NeighborCounts:
    """Return the neighbors of each of the classifier's training `rows`, without that row and its copies."""
    copy_counts = np.bincount(copy_codes)
    if k > len(copy_codes) - copy_counts.max():
        raise ValueError(
            f"n_neighbors must be at most {len(copy_codes) - copy_counts.max()} for n_samples="
            f"{len(copy_codes)}, since {copy_counts.max()} copies of a row are left out together, "
            f"got n_neighbors={k}."
        )
    members = copy_codes.argsort()
    offsets = compute_offsets(copy_counts)
    # Each distinct row is searched once, in a batch whose rows have similar numbers of copies.
    size_classes = np.ceil(np.log2(copy_counts) / 2)
    batches = []
    for size_class in np.unique(size_classes):
        codes = np.flatnonzero(size_classes == size_class)
        queries = take_rows(rows, members[offsets[codes]])
        batches.append((codes, classifier.count_neighbors(queries, int(k + copy_counts[codes].max()))))
    neighbors = concatenate_counts(batches)
    excess_counts = np.zeros(len(classifier.classes_), np.int64)
    _subtract_copies(neighbors, offsets, classifier.labels_[members], excess_counts)
    return neighbors._replace(
        starts=neighbors.starts[copy_codes],
        stops=neighbors.stops[copy_codes],
        own_keys=np.array(classifier.labels_, np.int64),
        k=k,
    )


@kernel
def _subtract_copies(
    neighbors: NeighborCounts, offsets: Ints, copy_labels: Ints, excess_counts: Ints
) -> None:
    """Remove each query's copies from its runs, in place. No row of a class is nearer than its copies."""
    for query in range(len(neighbors.starts)):
        for label in copy_labels[offsets[query] : offsets[query + 1]]:
            excess_counts[label] += 1
        stop = neighbors.starts[query]
        for run in range(neighbors.starts[query], neighbors.stops[query]):
            label = neighbors.keys[run]
            removed_count = min(excess_counts[label], neighbors.counts[run])
            excess_counts[label] -= removed_count
            if removed_count < neighbors.counts[run]:
                neighbors.distances[stop] = neighbors.distances[run]
                neighbors.keys[stop] = label
                neighbors.counts[stop] = neighbors.counts[run] - removed_count
                stop += 1
        neighbors.stops[query] = stop
