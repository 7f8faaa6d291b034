"""The top-k buffer that every filter feeds. It keeps each row that may be among a query's k nearest.

A filter pushes a row with a lower and an upper bound on its distance, in any unit. The k-th smallest upper
bound, widened by the tie tolerance, is the query's limit. A row whose lower bound exceeds it is pruned.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.simd import Vector, find_lowest_bit, load, maximum, minimum, shift_lanes_up, store
from knnkit.kernels.sorting import quickselect
from knnkit.kernels.ties import RELATIVE_TOLERANCE
from knnkit.utils.arrays import Floats, Ints

_VECTOR_LENGTH = 16  # Up to this k, a query's smallest upper bounds are one sorted vector.
_LIMIT_FACTOR = 1 + 4 * RELATIVE_TOLERANCE  # The tie tolerance, plus the rounding of a float64 distance.


class CandidateBuffer(NamedTuple):
    """The candidates of a batch of queries. Build it with `make_candidate_buffer`."""

    k: int
    limits: Floats  # Shape (query_count,).
    upper_bounds: Floats  # A row per query: sorted if k is small, else a buffer that is halved when full.
    upper_bound_counts: Ints
    scratch: Ints
    # A log of the rows that were within the limit when pushed. `entry_count[0]` may exceed `capacity`.
    capacity: int
    entry_count: Ints
    entries: NDArray[np.uint32]  # Shape (capacity, 2): the query and the row.
    lower_bounds: Floats


def make_candidate_buffer(query_count: int, k: int, capacity: int) -> CandidateBuffer:
    """Return an empty buffer that logs up to `capacity` candidates for all its queries together."""
    bound_count = _VECTOR_LENGTH if k <= _VECTOR_LENGTH else 2 * k
    limits = np.empty(query_count)
    limits.fill(np.inf)
    upper_bounds = np.empty((query_count, bound_count))
    upper_bounds.fill(np.inf)
    return CandidateBuffer(
        k,
        limits,
        upper_bounds,
        upper_bound_counts=np.zeros(query_count, np.int64),
        scratch=np.empty(bound_count, np.int64),
        capacity=capacity,
        entry_count=np.zeros(1, np.int64),
        entries=np.empty((capacity, 2), np.uint32),
        lower_bounds=np.empty(capacity),
    )


@inlined
def push_candidate(buffer: CandidateBuffer, query: int, row: int, lower: float, upper: float) -> float:
    """Push a row with bounds `lower` and `upper`, at most once per query, and return the query's limit."""
    limit = buffer.limits[query]
    if lower > limit:
        return limit
    buffer.entry_count[0] = _log_entry(buffer, buffer.entry_count[0], query, row, lower)
    k = buffer.k
    upper_bounds = buffer.upper_bounds
    if k <= _VECTOR_LENGTH:
        offset = query * _VECTOR_LENGTH
        store(upper_bounds, offset, _insert_sorted(load(upper_bounds, offset, _VECTOR_LENGTH), upper))
        limit = upper_bounds[query, k - 1] * _LIMIT_FACTOR
    elif upper * _LIMIT_FACTOR < limit:
        bound_count = buffer.upper_bound_counts[query] + 1
        upper_bounds[query, bound_count - 1] = upper
        if bound_count == k or bound_count == 2 * k:
            limit = _select_limit(upper_bounds[query], buffer.scratch, bound_count, k)
            bound_count = k
        buffer.upper_bound_counts[query] = bound_count
    buffer.limits[query] = limit
    return limit


@inlined
def push_candidate_lanes(
    buffer: CandidateBuffer, query: int, rows: Ints, lower_bounds: Floats, mask: int, margin: float
) -> float:
    """Push the rows whose bits are set in `mask`, and return the query's limit.

    Each row's upper bound is its lower bound plus `margin`.
    """
    if buffer.k > _VECTOR_LENGTH:
        while mask:
            lane = find_lowest_bit(mask)
            push_candidate(buffer, query, rows[lane], lower_bounds[lane], lower_bounds[lane] + margin)
            mask &= mask - 1
        return buffer.limits[query]
    # Updating the limit only at the end keeps the bounds in registers, and the loop free of branches.
    upper_bounds = load(buffer.upper_bounds, query * _VECTOR_LENGTH, _VECTOR_LENGTH)
    entry_count = buffer.entry_count[0]
    while mask:
        index = np.uint64(find_lowest_bit(mask))
        upper_bounds = _insert_sorted(upper_bounds, lower_bounds[index] + margin)
        entry_count = _log_entry(buffer, entry_count, query, rows[index], lower_bounds[index])
        mask &= mask - 1
    store(buffer.upper_bounds, query * _VECTOR_LENGTH, upper_bounds)
    buffer.entry_count[0] = entry_count
    limit = buffer.upper_bounds[query, buffer.k - 1] * _LIMIT_FACTOR
    buffer.limits[query] = limit
    return limit


@inlined
def _log_entry(buffer: CandidateBuffer, entry_count: int, query: int, row: int, lower: float) -> int:
    """Append an entry if the log has space, and return the new entry count."""
    if entry_count < buffer.capacity:
        entry = np.uint64(entry_count)
        buffer.entries[entry, 0] = query
        buffer.entries[entry, 1] = row
        buffer.lower_bounds[entry] = lower
    return entry_count + 1


@inlined
def _insert_sorted(sorted_values: Vector, value: float) -> Vector:
    # With the minimum outermost, LLVM would store the result with a mask, which is slow on AMD processors.
    return maximum(shift_lanes_up(sorted_values, 0.0), minimum(sorted_values, value))


@kernel
def _select_limit(upper_bounds: Floats, scratch: Ints, bound_count: int, k: int) -> float:
    """Move the `k` smallest bounds to the front, and return the limit that they give."""
    quickselect(upper_bounds, scratch, 0, bound_count, k - 1)
    return upper_bounds[k - 1] * _LIMIT_FACTOR


@kernel
def push_exact_distances(
    buffer: CandidateBuffer, query: int, rows: Ints, distances: Floats, absolute_tolerance: float
) -> None:
    """Push rows whose `distances` are exact."""
    limit = buffer.limits[query]
    for start in range(0, len(rows), _VECTOR_LENGTH):
        if start + _VECTOR_LENGTH <= len(rows):
            mask = load(distances, start, _VECTOR_LENGTH) <= limit
        else:
            mask = (1 << len(rows) - start) - 1
        if mask:
            limit = push_candidate_lanes(
                buffer, query, rows[start:], distances[start:], mask, absolute_tolerance
            )


def collect_candidates(buffer: CandidateBuffer) -> tuple[Ints, Ints]:
    """Return `(offsets, rows)`. Query `i` has `rows[offsets[i]:offsets[i + 1]]` within its final limit."""
    offsets = np.zeros(len(buffer.limits) + 2, np.int64)
    rows = np.empty(buffer.entry_count[0], np.int64)
    kept_count = _group_by_query(buffer, offsets, rows)
    return offsets[:-1], rows[:kept_count]


@kernel
def _group_by_query(buffer: CandidateBuffer, out_offsets: Ints, out_rows: Ints) -> int:
    """Counting-sort the entries that are within the final limits, and return their number."""
    limits = buffer.limits
    entries = buffer.entries
    for query in range(len(limits)):
        bound_count = buffer.upper_bound_counts[query]
        if bound_count > buffer.k:
            limits[query] = _select_limit(buffer.upper_bounds[query], buffer.scratch, bound_count, buffer.k)
    kept_count = np.uint64(0)
    for entry in range(len(out_rows)):
        query = entries[entry, 0]
        entries[kept_count, 0] = query
        entries[kept_count, 1] = entries[entry, 1]
        kept_count += np.uint64(buffer.lower_bounds[entry] <= limits[query])
    counts = out_offsets[2:]
    cursors = out_offsets[1:]
    for entry in range(kept_count):
        counts[entries[entry, 0]] += 1
    for query in range(len(limits)):
        counts[query] += cursors[query]
    for entry in range(kept_count):
        query = entries[entry, 0]
        out_rows[np.uint64(cursors[query])] = entries[entry, 1]
        cursors[query] += 1
    return np.int64(kept_count)  # type: ignore[return-value]
