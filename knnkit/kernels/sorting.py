"""In-place selection and sorting of float keys, each of which carries an integer item."""

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.simd import count_bits, extract_lane, load
from knnkit.kernels.ties import is_tied
from knnkit.utils.arrays import Floats, Ints

_SHORT_RANGE_LENGTH = 16


@kernel
def quickselect(keys: Floats, items: Ints, start: int, stop: int, position: int) -> None:
    """Partition `start:stop` so that `position` has its sorted key, with no larger key before it."""
    while stop - start > 1:
        middle, is_constant = _partition(keys, items, start, stop)
        if position >= middle:
            start = middle
        elif is_constant:
            return
        else:
            stop = middle


@kernel
def sort_nearest(
    keys: Floats, items: Ints, start: int, stop: int, k: int, absolute_tolerance: float, stack: Ints
) -> int:
    """Sort the `k` smallest keys of `start:stop`, and those tied with the k-th, to the front of that range.

    Returns the end of the sorted keys, which may include more. `stack` is scratch of `stop - start + 1`.
    """
    kth_position = start + k - 1
    depth = 0
    stack[0] = stop
    while depth >= 0:
        stop = stack[depth]
        if stop - start > _SHORT_RANGE_LENGTH:
            middle, is_constant = _partition(keys, items, start, stop)
            if not is_constant:
                depth += 1
                stack[depth] = middle
                continue
            start = middle
        else:
            _sort_short_range(keys, items, start, stop)
            start = stop
            depth -= 1
        if start > kth_position and not is_tied(keys[start - 1], keys[kth_position], absolute_tolerance):
            break
    return start


@inlined
def _sort_short_range(keys: Floats, items: Ints, start: int, stop: int) -> None:
    """Move each key to its rank, which a vector comparison gives without a branch."""
    if start + _SHORT_RANGE_LENGTH > len(keys):
        return _sort_by_insertion(keys, items, start, stop)
    old_keys = load(keys, start, _SHORT_RANGE_LENGTH)
    old_items = load(items, start, _SHORT_RANGE_LENGTH)
    range_mask = (1 << stop - start) - 1
    for lane in range(_SHORT_RANGE_LENGTH):
        if lane == stop - start:
            break
        key = extract_lane(old_keys, lane)
        smaller_mask = (old_keys < key) & range_mask
        earlier_mask = (old_keys <= key) & (1 << lane) - 1
        position = np.uint64(start + count_bits(np.uint64(smaller_mask | earlier_mask)))
        keys[position] = key
        items[position] = extract_lane(old_items, lane)


@inlined
def _sort_by_insertion(keys: Floats, items: Ints, start: int, stop: int) -> None:
    for position in range(start + 1, stop):
        key = keys[position]
        item = items[position]
        while position > start and keys[position - 1] > key:
            keys[position] = keys[position - 1]
            items[position] = items[position - 1]
            position -= 1
        keys[position] = key
        items[position] = item


@inlined
def _partition(keys: Floats, items: Ints, start: int, stop: int) -> tuple[int, bool]:
    """Move small keys to the front. Returns where they end, and whether they are all equal."""
    quarter = (stop - start) >> 2
    first = keys[start + quarter]
    second = keys[(start + stop) >> 1]
    third = keys[stop - 1 - quarter]
    pivot = max(min(first, second), min(max(first, second), third))
    middle = _partition_below(keys, items, start, stop, pivot)
    if middle > start:
        return middle, False
    middle = _partition_below(keys, items, start, stop, np.nextafter(pivot, np.inf))
    return max(middle, start + 1), True


@inlined
def _partition_below(keys: Floats, items: Ints, start: int, stop: int, pivot: float) -> int:
    middle = np.uint64(start)
    for position in range(np.uint64(start), np.uint64(stop)):
        # An unconditional swap costs less than an unpredictable branch.
        key = keys[position]
        keys[position], keys[middle] = keys[middle], key
        items[position], items[middle] = items[middle], items[position]
        middle += np.uint64(key < pivot)
    return np.int64(middle)  # type: ignore[return-value]
