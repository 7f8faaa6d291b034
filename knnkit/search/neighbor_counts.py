"""The input of voting: how many training rows of each key, such as a class, lie at each distance."""

from typing import Literal, NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.simd import prefetch
from knnkit.search.duplicates import NO_DUPLICATES, DuplicateGroups, get_representative
from knnkit.search.neighbor_lists import NO_REMAINDER, NeighborLists
from knnkit.utils.arrays import Floats, Ints, compute_offsets

type EarlyExit = Literal["plurality", "unanimity"]

_EMPTY = np.empty(0, np.int64)
_PREFETCH_ENTRIES = 12


class NeighborCounts(NamedTuple):
    """Runs of (distance, key, count), nearest first, which give the vote for every k up to `k`.

    Query `i` has the runs from `starts[i]` to `stops[i]`. They include the whole tie at the k-th row. They
    hold no row indices, so the order of the training rows cannot affect a vote.
    """

    starts: Ints
    stops: Ints
    distances: Floats
    keys: Ints
    counts: Ints
    own_keys: Ints  # In leave-one-out mode the key of each query's own row, otherwise -1.
    k: int
    absolute_tolerance: float

    def take_queries(self, queries: Ints | slice) -> NeighborCounts:
        """Return the counts of the selected queries. The runs are shared, not copied."""
        return self._replace(
            starts=np.ascontiguousarray(self.starts[queries]),
            stops=np.ascontiguousarray(self.stops[queries]),
            own_keys=np.ascontiguousarray(self.own_keys[queries]),
        )


class _GroupKeyCounts(NamedTuple):
    """The keys in each group of duplicates, to be read with `_get_key_span` and `_get_key_count`.

    `keys[row]` is the key of a row without duplicates, so that it takes one memory access. For a group it is
    `~position`, where `counts[position - row_count]` is the number of (key, count) entries that follow.
    """

    row_keys: Ints
    keys: Ints
    counts: Ints


class RowKeys:
    """A nonnegative integer key for each training row, such as its class code, prepared for counting."""

    def __init__(self, values: Ints) -> None:
        self.values = np.array(values, np.int64)
        self.key_sizes = np.bincount(self.values)
        self._ungrouped = _GroupKeyCounts(self.values, self.values, _EMPTY)
        self._cache = NO_DUPLICATES, self._ungrouped

    def __reduce__(self) -> tuple[type[RowKeys], tuple[Ints]]:
        return RowKeys, (self.values,)

    def count_by_group(self, duplicates: DuplicateGroups) -> _GroupKeyCounts:
        """Return the keys in each group of `duplicates`. The last result is cached."""
        if not len(duplicates.members):
            return self._ungrouped
        cached_duplicates, groups = self._cache
        if duplicates is not cached_duplicates:
            capacity = len(self.values) * 3 // 2  # A header for each group, and an entry for each row.
            keys = np.empty(len(self.values) + capacity, np.int64)
            groups = _GroupKeyCounts(self.values, keys, np.zeros(capacity, np.int64))
            _fill_group_keys(duplicates, np.full(len(self.key_sizes), -1), groups)
            self._cache = duplicates, groups
        return groups


@kernel
def _fill_group_keys(duplicates: DuplicateGroups, position_by_key: Ints, out: _GroupKeyCounts) -> None:
    row_count = len(out.row_keys)
    header = row_count
    for row in range(row_count):
        out.keys[row] = out.row_keys[row]
        if duplicates.offsets[row + 1] - duplicates.offsets[row] <= 1:
            continue
        stop = header + 1
        for member in range(duplicates.offsets[row], duplicates.offsets[row + 1]):
            key = out.row_keys[duplicates.members[member]]
            if position_by_key[key] < header:
                position_by_key[key] = stop
                out.keys[stop] = key
                stop += 1
            out.counts[position_by_key[key] - row_count] += 1
        out.keys[row] = ~header
        out.counts[header - row_count] = stop - header - 1
        header = stop


@inlined
def _get_key_span(groups: _GroupKeyCounts, row: int) -> tuple[int, int]:
    if not len(groups.counts) or groups.keys[np.uint64(row)] >= 0:
        return row, row + 1
    header = ~groups.keys[np.uint64(row)]
    return header + 1, header + 1 + groups.counts[np.uint64(header - len(groups.row_keys))]


@inlined
def _get_key_count(groups: _GroupKeyCounts, position: int, excluded_key: int) -> tuple[int, int]:
    """Return the key at a position of a key span, and its row count without one row of `excluded_key`."""
    key = groups.keys[np.uint64(position)]
    entry = position - len(groups.row_keys)
    row_count = groups.counts[np.uint64(entry)] if entry >= 0 else 1
    return key, row_count - (key == excluded_key)


def decide_votes(
    offsets: Ints,
    rows: Ints,
    excluded_rows: Ints,
    duplicates: DuplicateGroups,
    keys: RowKeys,
    k: int,
    early_exit: EarlyExit,
) -> Ints:
    """Return for each query the key that wins its vote whatever its candidates' distances are, or -1.

    Query `i` has the candidates `rows[offsets[i]:offsets[i + 1]]`. Those of a decided query are removed in
    place. "plurality" assumes equal votes: the leading key must stay ahead if every surplus candidate that
    is dropped has that key. "unanimity" requires that all candidates have one key.
    """
    decided_keys = np.empty(len(excluded_rows), np.int64)
    groups = keys.count_by_group(duplicates)
    key_counts = np.zeros(len(keys.key_sizes), np.int64)
    needs_unanimity = early_exit == "unanimity"
    _fill_decided_keys(
        offsets, rows, excluded_rows, duplicates, groups, k, needs_unanimity, key_counts, decided_keys
    )
    return decided_keys


@kernel
def _fill_decided_keys(
    offsets: Ints,
    rows: Ints,
    excluded_rows: Ints,
    duplicates: DuplicateGroups,
    groups: _GroupKeyCounts,
    k: int,
    needs_unanimity: bool,
    key_counts: Ints,
    out_keys: Ints,
) -> None:
    """`key_counts` is scratch, and is all zero between queries."""
    stop = 0
    for query in range(len(out_keys)):
        start = stop
        stop = offsets[query + 1]
        for entry in range(stop, min(stop + _PREFETCH_ENTRIES, len(rows))):
            prefetch(groups.keys, rows[np.uint64(entry)])
        excluded_row = excluded_rows[query]
        own_representative = get_representative(duplicates, excluded_row)
        row_count = leader_count = runner_up_count = 0
        leader = -1
        for entry in range(np.uint64(start), np.uint64(stop)):
            excluded_key = groups.row_keys[excluded_row] if rows[entry] == own_representative else -1
            for position in range(*_get_key_span(groups, rows[entry])):
                key, added_count = _get_key_count(groups, position, excluded_key)
                row_count += added_count
                key_count = key_counts[np.uint64(key)] + added_count
                key_counts[np.uint64(key)] = key_count
                runner_up_count = max(runner_up_count, min(key_count, leader_count) if key != leader else 0)
                leader = key if key_count > leader_count else leader
                leader_count = max(leader_count, key_count)
        kept_stop = offsets[query]
        for entry in range(np.uint64(start), np.uint64(stop)):
            for position in range(*_get_key_span(groups, rows[entry])):
                key_counts[np.uint64(groups.keys[np.uint64(position)])] = 0
            rows[np.uint64(kept_stop)] = rows[entry]
            kept_stop += 1
        has_plurality = not needs_unanimity and leader_count - (row_count - k) > runner_up_count
        is_decided = has_plurality or runner_up_count == 0
        out_keys[query] = leader if is_decided else -1
        offsets[query + 1] = offsets[query] if is_decided else kept_stop


def count_keys(lists: NeighborLists, keys: RowKeys, decided_keys: Ints | None = None) -> NeighborCounts:
    """Return the counts of each query's neighbors by distance and key.

    A query that has a key in `decided_keys`, from `decide_votes`, gets one run: k rows at distance 0.
    """
    if decided_keys is None:
        decided_keys = _EMPTY
    groups = keys.count_by_group(lists.duplicates)
    query_count = len(lists.starts)
    capacity = len(lists.rows)
    if len(groups.counts):
        keys_or_headers = groups.keys.take(lists.rows)
        capacity += int(groups.counts[~keys_or_headers[keys_or_headers < 0] - len(keys.values)].sum())
    capacity += len(decided_keys)
    counts = allocate_counts(np.empty(query_count, np.int64), capacity, lists.k, lists.absolute_tolerance)
    _fill_counts(lists, groups, decided_keys, np.empty(len(keys.key_sizes), np.int64), counts)
    counts = trim_counts(counts)
    if len(lists.remainder_distances):
        return _add_remainder(counts, lists, keys)
    return counts


def allocate_counts(own_keys: Ints, capacity: int, k: int, absolute_tolerance: float) -> NeighborCounts:
    """Return uninitialized runs for a kernel to fill. Writing `stops[i]` also sets `starts[i + 1]`."""
    offsets = np.zeros(len(own_keys) + 1, np.int64)
    distances = np.empty(capacity)
    keys = np.empty(capacity, np.int64)
    counts = np.empty(capacity, np.int64)
    return NeighborCounts(offsets[:-1], offsets[1:], distances, keys, counts, own_keys, k, absolute_tolerance)


def trim_counts(counts: NeighborCounts) -> NeighborCounts:
    """Drop the unused capacity of the filled result of `allocate_counts`."""
    starts, stops, distances, keys, row_counts, own_keys, k, absolute_tolerance = counts
    run_count = int(stops[-1])
    is_mostly_unused = len(distances) > 2 * run_count + 64  # A large tie shrinks to a few runs.
    used = np.arange(run_count) if is_mostly_unused else slice(run_count)  # Indexing by an array copies.
    return NeighborCounts(
        starts, stops, distances[used], keys[used], row_counts[used], own_keys, k, absolute_tolerance
    )


@kernel
def _fill_counts(
    lists: NeighborLists, groups: _GroupKeyCounts, decided_keys: Ints, run_by_key: Ints, out: NeighborCounts
) -> None:
    for key in range(len(run_by_key)):
        run_by_key[key] = -1
    run_count = 0
    for query in range(len(lists.starts)):
        excluded_row = lists.excluded_rows[query]
        own_representative = get_representative(lists.duplicates, excluded_row)
        own_key = groups.row_keys[excluded_row] if excluded_row >= 0 else -1
        out.own_keys[query] = own_key
        if len(decided_keys) and decided_keys[query] >= 0:
            write_run(out, run_count, 0.0, decided_keys[query], lists.k)
            run_count += 1
        distance = -1.0
        first_run = run_count  # The first run at `distance`.
        for entry in range(np.uint64(lists.starts[query]), np.uint64(lists.stops[query])):
            row = lists.rows[entry]
            if lists.distances[entry] != distance:
                distance = lists.distances[entry]
                first_run = run_count
            for position in range(*_get_key_span(groups, row)):
                key, added_count = _get_key_count(
                    groups, position, own_key if row == own_representative else -1
                )
                if run_by_key[np.uint64(key)] >= first_run:
                    out.counts[run_by_key[key]] += added_count
                elif added_count:
                    run_by_key[np.uint64(key)] = run_count
                    write_run(out, run_count, distance, key, added_count)
                    run_count += 1
        out.stops[query] = run_count


@inlined
def write_run(out: NeighborCounts, run: int, distance: float, key: int, row_count: int) -> None:
    out.distances[np.uint64(run)] = distance
    out.keys[np.uint64(run)] = key
    out.counts[np.uint64(run)] = row_count


def _count_remainder(listed: NeighborCounts, lists: NeighborLists, keys: RowKeys) -> Ints:
    """Return the number of unlisted rows in the remainder, with shape (n_queries, n_keys)."""
    queries = np.arange(len(listed.starts))
    key_sizes = keys.key_sizes
    is_own_row_tied = lists.excluded_rows >= 0
    if len(mask := lists.remainder_mask):
        key_sizes = np.bincount(keys.values[mask], minlength=len(key_sizes))
        is_own_row_tied &= mask[lists.excluded_rows]
        is_tied = mask[lists.rows]
        offsets = compute_offsets(is_tied)
        tied_lists = lists._replace(
            starts=offsets[lists.starts],
            stops=offsets[lists.stops],
            rows=lists.rows[is_tied],
            distances=lists.distances[is_tied],
            remainder_distances=NO_REMAINDER,
        )
        listed = count_keys(tied_lists, keys)
    remainders = np.tile(key_sizes, (len(queries), 1))
    np.subtract.at(remainders, (np.repeat(queries, listed.stops - listed.starts), listed.keys), listed.counts)
    remainders[queries, listed.own_keys] -= is_own_row_tied
    return remainders


def _add_remainder(listed: NeighborCounts, lists: NeighborLists, keys: RowKeys) -> NeighborCounts:
    """Add to the counts of the listed rows a run for each key in the remainder."""
    queries = np.arange(len(listed.starts))
    remainders = _count_remainder(listed, lists, keys)
    remainder_queries, remainder_keys = np.nonzero(remainders)
    run_queries = np.concatenate([np.repeat(queries, listed.stops - listed.starts), remainder_queries])
    distances = np.concatenate([listed.distances, lists.remainder_distances[remainder_queries]])
    order = np.lexsort((distances, run_queries))
    offsets = compute_offsets(np.bincount(run_queries, minlength=len(queries)))
    return listed._replace(
        starts=offsets[:-1],
        stops=offsets[1:],
        distances=distances[order],
        keys=np.concatenate([listed.keys, remainder_keys])[order],
        counts=np.concatenate([listed.counts, remainders[remainder_queries, remainder_keys]])[order],
    )


def concatenate_counts(batches: list[tuple[Ints, NeighborCounts]]) -> NeighborCounts:
    """Return the counts of all queries, from pairs of a batch's query indices and its counts."""
    query_count = sum(len(query_indices) for query_indices, _ in batches)
    starts, stops, own_keys = np.empty((3, query_count), np.int64)
    offset = 0
    for query_indices, batch in batches:
        starts[query_indices] = batch.starts + offset
        stops[query_indices] = batch.stops + offset
        own_keys[query_indices] = batch.own_keys
        offset += len(batch.distances)
    return batches[0][1]._replace(
        starts=starts,
        stops=stops,
        own_keys=own_keys,
        distances=np.concatenate([batch.distances for _, batch in batches]),
        keys=np.concatenate([batch.keys for _, batch in batches]),
        counts=np.concatenate([batch.counts for _, batch in batches]),
    )
