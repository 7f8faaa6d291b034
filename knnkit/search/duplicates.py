"""Groups identical training rows. The search sees one representative per group, so a large tie is cheap."""

from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.search.dense_rows import BLOCK_VALUES, DenseRows
from knnkit.search.rows import Rows
from knnkit.utils.arrays import Array, Floats, Ints, compute_offsets

_MAX_UNSAMPLED_ROWS = 1 << 16
_SAMPLE_STRIDE = 17


class DuplicateGroups(NamedTuple):
    """`representatives[row]` is the first row that equals `row`.

    A representative's group is `members[offsets[row]:offsets[row + 1]]`, in increasing order. All three
    arrays are empty if there are no duplicates, so kernels read them through the functions below.
    """

    representatives: Ints
    offsets: Ints
    members: Ints


NO_DUPLICATES = DuplicateGroups(*np.empty((3, 0), np.int64))


@inlined
def get_representative(duplicates: DuplicateGroups, row: int) -> int:
    """Return the representative of `row`, or -1 if `row` is -1."""
    return duplicates.representatives[row] if len(duplicates.members) and row >= 0 else row


@inlined
def get_group_span(duplicates: DuplicateGroups, representative: int) -> tuple[int, int]:
    """Return the start and stop of a group's positions, for `get_group_member`."""
    if len(duplicates.members):
        return duplicates.offsets[representative], duplicates.offsets[representative + 1]
    return representative, representative + 1


@inlined
def get_group_member(duplicates: DuplicateGroups, position: int) -> int:
    return duplicates.members[position] if len(duplicates.members) else position


def find_duplicates(rows: Rows, row_hashes: Floats) -> tuple[Ints, DuplicateGroups]:
    """Return the representatives in increasing order, and their groups.

    `row_hashes` is from `rows.compute_row_statistics()`. A missed duplicate costs only time.
    """
    row_indices = np.arange(rows.row_count)
    # Only large groups are worth finding, and a sample shows whether there are any.
    if rows.row_count > _MAX_UNSAMPLED_ROWS and not _match_hashes(row_hashes[::_SAMPLE_STRIDE])[1]:
        return row_indices, NO_DUPLICATES
    representatives, repeat_count = _match_hashes(row_hashes)
    if not repeat_count:
        return row_indices, NO_DUPLICATES
    repeated_rows = np.flatnonzero(representatives != row_indices)
    step = 1 + BLOCK_VALUES // rows.column_count if isinstance(rows, DenseRows) else repeat_count
    for start in range(0, repeat_count, step):
        chunk = repeated_rows[start : start + step]
        collisions = chunk[~rows.are_equal(chunk, representatives[chunk])]
        representatives[collisions] = collisions
    offsets = compute_offsets(np.bincount(representatives, minlength=rows.row_count))
    members = np.empty_like(representatives)
    sort_by_bucket(representatives, row_indices, offsets.copy(), members)
    return np.flatnonzero(representatives == row_indices), DuplicateGroups(representatives, offsets, members)


def _match_hashes(row_hashes: Floats) -> tuple[Ints, int]:
    """Return the first index of each hash, and the number of hashes that repeat an earlier one."""
    first_indices = np.empty(len(row_hashes), np.int64)
    hash_table = np.zeros(1 << (2 * len(row_hashes)).bit_length(), np.uint32)
    hash_bits = np.ascontiguousarray(row_hashes).view(np.uint64)
    return first_indices, _fill_first_indices(hash_bits, hash_table, first_indices)


@kernel
def _fill_first_indices(hashes: Array, hash_table: Array, out_indices: Ints) -> int:
    """`hash_table` uses linear probing. A slot holds an index plus 1, or 0 if it is empty."""
    mask = np.uint64(len(hash_table) - 1)
    repeat_count = 0
    for index in range(len(hashes)):
        bits = hashes[index]
        slot = ((bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(31)) & mask
        while hash_table[slot] and hashes[hash_table[slot] - 1] != bits:
            slot = (slot + np.uint64(1)) & mask
        if hash_table[slot]:
            repeat_count += 1
        else:
            hash_table[slot] = index + 1
        out_indices[index] = hash_table[slot] - 1
    return repeat_count


@kernel
def sort_by_bucket(buckets: Ints, items: Ints, cursors: Ints, out_items: Array) -> None:
    """Counting-sort `items` by their `buckets`. `cursors` starts as each bucket's offset, and is changed."""
    for index in range(len(items)):
        out_items[cursors[buckets[index]]] = items[index]
        cursors[buckets[index]] += 1
