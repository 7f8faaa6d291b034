"""Merges the results of two searches for the same queries in different training rows.

Lists of nearest rows are represented as counts whose keys are row ids, so one merge serves both results.
"""

import numpy as np

from knnkit.kernels.jit import kernel
from knnkit.kernels.sorting import sort_nearest
from knnkit.kernels.ties import is_tied
from knnkit.search.duplicates import NO_DUPLICATES, get_group_member, get_group_span
from knnkit.search.neighbor_counts import NeighborCounts, allocate_counts, trim_counts, write_run
from knnkit.search.neighbor_lists import NeighborLists, fill_nearest
from knnkit.utils.arrays import Floats, Ints


def merge_counts(first: NeighborCounts, second: NeighborCounts, k: int) -> NeighborCounts:
    """Return the counts for both sets of rows together. Each input must reach its k-th row or its last.

    No row is lost: neither input's k-th row is nearer than the merged k-th, so each holds all of its rows
    that are tied with the merged k-th.
    """
    capacity = sum(int((counts.stops - counts.starts).sum()) for counts in (first, second))
    own_keys = np.maximum(first.own_keys, second.own_keys)
    merged = allocate_counts(own_keys, capacity, k, first.absolute_tolerance)
    _fill_merged(first, second, merged)
    return trim_counts(merged)


def count_by_row(lists: NeighborLists, row_ids: Ints) -> NeighborCounts:
    """Return counts whose keys are `row_ids`, which must increase with the row index.

    `lists` must come from a search with `tied_row_count=k + 1`. Of the rows at one distance only the first k
    are kept, since no later one can be among the k nearest.
    """
    capacity = len(lists.rows)
    if len(lists.duplicates.members):
        group_sizes = lists.duplicates.offsets[lists.rows + 1] - lists.duplicates.offsets[lists.rows]
        capacity = int(np.minimum(group_sizes, lists.k + 1).sum())
    counts = allocate_counts(np.full(len(lists.starts), -1), capacity, lists.k, lists.absolute_tolerance)
    _fill_row_runs(lists, np.empty(capacity), np.empty(capacity + 1, np.int64), counts)
    counts = trim_counts(counts)
    return counts._replace(keys=row_ids[counts.keys])


def extract_nearest_rows(counts: NeighborCounts) -> tuple[Floats, Ints]:
    """Return `(distances, row_ids)`, each of shape (n_queries, k), from the counts of `count_by_row`."""
    query_count = len(counts.starts)
    lists = NeighborLists(
        query_indices=np.arange(query_count),
        excluded_rows=np.full(query_count, -1),
        starts=counts.starts,
        stops=counts.stops,
        rows=counts.keys,
        distances=counts.distances,
        duplicates=NO_DUPLICATES,
        k=counts.k,
        absolute_tolerance=counts.absolute_tolerance,
    )
    distances = np.empty((query_count, counts.k))
    row_ids = np.empty((query_count, counts.k), np.int64)
    fill_nearest(lists, distances, row_ids)
    return distances, row_ids


@kernel
def _fill_merged(first: NeighborCounts, second: NeighborCounts, out: NeighborCounts) -> None:
    run_count = 0
    for query in range(len(out.stops)):
        first_run = first.starts[query]
        second_run = second.starts[query]
        row_count = 0
        kth_distance = 0.0
        while first_run < first.stops[query] or second_run < second.stops[query]:
            if second_run == second.stops[query] or (
                first_run < first.stops[query] and first.distances[first_run] <= second.distances[second_run]
            ):
                write_run(
                    out, run_count, first.distances[first_run], first.keys[first_run], first.counts[first_run]
                )
                first_run += 1
            else:
                write_run(
                    out,
                    run_count,
                    second.distances[second_run],
                    second.keys[second_run],
                    second.counts[second_run],
                )
                second_run += 1
            if row_count < out.k:
                kth_distance = out.distances[run_count]
            elif not is_tied(out.distances[run_count], kth_distance, out.absolute_tolerance):
                break
            row_count += out.counts[run_count]
            run_count += 1
        out.stops[query] = run_count


@kernel
def _fill_row_runs(lists: NeighborLists, sort_keys: Floats, stack: Ints, out: NeighborCounts) -> None:
    run_count = 0
    for query in range(len(lists.starts)):
        entry = lists.starts[query]
        while entry < lists.stops[query]:
            distance = lists.distances[entry]
            first_run = run_count
            while entry < lists.stops[query] and lists.distances[entry] == distance:
                group_start, group_stop = get_group_span(lists.duplicates, lists.rows[entry])
                for position in range(group_start, min(group_stop, group_start + lists.k + 1)):
                    row = get_group_member(lists.duplicates, position)
                    if row != lists.excluded_rows[query]:
                        sort_keys[run_count] = row
                        write_run(out, run_count, distance, row, 1)
                        run_count += 1
                entry += 1
            if run_count - first_run > lists.k:
                sort_nearest(sort_keys, out.keys, first_run, run_count, lists.k, 0.0, stack)
                run_count = first_run + lists.k
        out.stops[query] = run_count
