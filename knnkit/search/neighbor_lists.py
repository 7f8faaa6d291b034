"""The sorted neighbors of a batch of queries, and the k nearest rows that follow from them."""

from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.sorting import sort_nearest
from knnkit.kernels.ties import is_tied
from knnkit.search.duplicates import DuplicateGroups, get_group_member, get_group_span, get_representative
from knnkit.utils.arrays import Array, Floats, Ints

NO_REMAINDER = np.empty(0)
ALL_ROWS = np.empty(0, bool)


class NeighborLists(NamedTuple):
    """For each query, the training rows up to its k-th nearest, and all that are tied with the k-th.

    Query `i` has `rows` and `distances` from `starts[i]` to `stops[i]`, nearest first. Each row represents
    its group of `duplicates`, except `excluded_rows[i]` (-1 if none). A row that represents none is omitted.

    `remainder_distances` is empty, except for a batch of disjoint queries. There, a list may hold fewer or
    more rows than k. Each unlisted row in `remainder_mask` is at `remainder_distances[i]`, and the other
    unlisted rows are beyond the k-th. An empty mask means all rows.
    """

    query_indices: Ints  # Each query's index in the whole search.
    excluded_rows: Ints
    starts: Ints
    stops: Ints
    rows: Ints
    distances: Floats
    duplicates: DuplicateGroups
    k: int
    absolute_tolerance: float
    remainder_distances: Floats = NO_REMAINDER
    remainder_mask: Array = ALL_ROWS


def truncate_to_top_k(lists: NeighborLists) -> None:
    """Sort each query's rows in place by distance, and move its stop to the end of the tie at the k-th."""
    if len(lists.rows):
        _truncate_lists(lists, np.empty(len(lists.rows) + 1, np.int64))


@inlined
def _count_represented_rows(lists: NeighborLists, query: int, row: int) -> int:
    start, stop = get_group_span(lists.duplicates, row)
    return stop - start - (row == get_representative(lists.duplicates, lists.excluded_rows[query]))


@kernel
def _truncate_lists(lists: NeighborLists, stack: Ints) -> None:
    rows = lists.rows
    distances = lists.distances
    for query in range(len(lists.starts)):
        start = lists.starts[query]
        stop = lists.stops[query]
        if start == stop:
            continue
        required_count = lists.k + (lists.excluded_rows[query] >= 0)
        stop = sort_nearest(distances, rows, start, stop, required_count, lists.absolute_tolerance, stack)
        kept_stop = start
        row_count = 0
        kth_distance = 0.0
        for entry in range(np.uint64(start), np.uint64(stop)):
            if row_count < lists.k:
                kth_distance = distances[entry]
            elif not is_tied(distances[entry], kth_distance, lists.absolute_tolerance):
                break
            group_size = _count_represented_rows(lists, query, rows[entry])
            rows[np.uint64(kept_stop)] = rows[entry]
            distances[np.uint64(kept_stop)] = distances[entry]
            kept_stop += group_size > 0
            row_count += group_size
        lists.stops[query] = kept_stop


def fill_nearest(lists: NeighborLists, out_distances: Floats, out_rows: Ints) -> None:
    """Write each query's k nearest rows, with tied rows in order of row index.

    The outputs have shape (n_queries, k), and are indexed by `lists.query_indices`.
    """
    capacity = len(lists.rows)
    if len(lists.duplicates.members):
        capacity = min(capacity * (lists.k + 1), len(lists.duplicates.members))
    tied_rows = np.empty(capacity)
    tied_entries = np.empty(capacity, np.int64)
    stack = np.empty(capacity + 1, np.int64)
    _write_nearest_rows(lists, tied_rows, tied_entries, stack, out_distances, out_rows)


@kernel
def _write_nearest_rows(
    lists: NeighborLists,
    tied_rows: Floats,
    tied_entries: Ints,
    stack: Ints,
    out_distances: Floats,
    out_rows: Ints,
) -> None:
    distances = lists.distances
    tolerance = lists.absolute_tolerance
    for query in range(len(lists.starts)):
        query_index = lists.query_indices[query]
        entry = lists.starts[query]
        kth_distance = _find_kth_distance(lists, query)
        rank = 0
        while rank < lists.k:
            tie_distance = distances[entry]
            is_last_tie = is_tied(tie_distance, kth_distance, tolerance)
            tied_count = 0
            while entry < lists.stops[query]:
                if is_tied(distances[entry], kth_distance, tolerance) != is_last_tie:
                    break
                if not is_last_tie and not is_tied(distances[entry], tie_distance, tolerance):
                    break
                group_start, group_stop = get_group_span(lists.duplicates, lists.rows[entry])
                for position in range(group_start, min(group_stop, group_start + lists.k + 1)):
                    row = get_group_member(lists.duplicates, position)
                    if row != lists.excluded_rows[query]:
                        tied_rows[tied_count] = row
                        tied_entries[tied_count] = entry
                        tied_count += 1
                entry += 1
            output_count = min(tied_count, lists.k - rank)
            if tied_count > 1:
                sort_nearest(tied_rows, tied_entries, 0, tied_count, output_count, 0.0, stack)
            for index in range(output_count):
                out_rows[query_index, rank] = tied_rows[index]
                out_distances[query_index, rank] = distances[tied_entries[index]]
                rank += 1


@inlined
def _find_kth_distance(lists: NeighborLists, query: int) -> float:
    entry = lists.starts[query]
    row_count = 0
    while row_count < lists.k:
        row_count += _count_represented_rows(lists, query, lists.rows[entry])
        entry += 1
    return lists.distances[entry - 1]
