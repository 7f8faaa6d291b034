"""The candidate columns in vector lanes, with repeated values counted once.

The rows of one group differ only in the candidate's value and in class, and each candidate is scored
separately. So each lane sorts the group by its own values, and keeps one *slot* per (value, class), with a
count. A binary column then needs two slots per class, whether the group has ten rows or a million.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.simd import make_aligned_zeros
from knnkit.kernels.sorting import sort_nearest
from knnkit.selection.kd_tree import LEAF_SIZE, KDTree
from knnkit.utils.arrays import Floats, Ints
from knnkit.utils.parallel import map_chunks

BLOCK_SIZE = 8  # Candidates in one vector.
_VALUES_PER_CHUNK = 32_000
_PADDING_VALUE = 2.0**240  # Far from every scaled value, yet small enough that no key becomes NaN.


class CandidateBlocks(NamedTuple):
    """The first three have shape (n_samples, n_blocks, BLOCK_SIZE). A lane's slots start with their group."""

    values: Floats  # `_PADDING_VALUE` at the positions that a lane does not use.
    labels: NDArray[np.int32]
    counts: NDArray[np.int32]  # 0 at those positions.
    padding_mask: Floats  # Shape (n_samples + LEAF_SIZE,): infinity if no lane uses the position, else 0.
    is_active: NDArray[np.int32]  # Shape (n_blocks * BLOCK_SIZE,): 0 for a candidate that is abandoned.


def build_candidate_blocks(
    get_columns: Callable[[slice], Floats], column_count: int, labels: Ints, tree: KDTree, n_jobs: int | None
) -> CandidateBlocks:
    """Return the slots of the candidates. `get_columns` returns a range of them as (n_columns, n_samples)."""
    row_count = len(labels)
    block_count = -(-column_count // BLOCK_SIZE)
    shape = row_count, block_count, BLOCK_SIZE
    blocks = CandidateBlocks(
        make_aligned_zeros(shape, float),
        make_aligned_zeros(shape, np.int32),
        make_aligned_zeros(shape, np.int32),
        np.full(row_count + LEAF_SIZE, np.inf),
        np.ones(block_count * BLOCK_SIZE, np.int32),
    )

    def fill_chunk(start: int, stop: int) -> None:
        # A block is built in contiguous arrays, since its lanes are far apart in the result.
        values = np.empty((row_count, BLOCK_SIZE))
        block_labels, counts = np.empty((2, row_count, BLOCK_SIZE), np.int32)
        block = blocks._replace(values=values, labels=block_labels, counts=counts)
        float_buffers = np.empty((2, row_count))
        integer_buffers = np.empty((2, row_count + 1), np.int64)
        for block_index in range(start, stop):
            columns = get_columns(slice(block_index * BLOCK_SIZE, (block_index + 1) * BLOCK_SIZE))
            block.values.fill(_PADDING_VALUE)
            block.labels.fill(0)
            block.counts.fill(0)
            _fill_block(columns, labels, tree, float_buffers, integer_buffers, block)
            blocks.values[:, block_index] = block.values
            blocks.labels[:, block_index] = block.labels
            blocks.counts[:, block_index] = block.counts

    map_chunks(fill_chunk, block_count, _VALUES_PER_CHUNK // (BLOCK_SIZE * row_count), n_jobs)
    return blocks


@kernel
def _fill_block(
    columns: Floats,
    labels: Ints,
    tree: KDTree,
    float_buffers: Floats,
    integer_buffers: Ints,
    out_block: CandidateBlocks,
) -> None:
    """Write the slots of `columns` to `out_block`, whose arrays have shape (n_samples, BLOCK_SIZE)."""
    values = float_buffers[0]
    sorted_labels = integer_buffers[0]
    for lane in range(len(columns)):
        for position in range(len(labels)):
            row = np.uint64(tree.rows[position])
            values[position] = columns[lane, row]
            sorted_labels[position] = labels[row]
        slot = 0
        for position in range(len(labels)):
            if position == tree.groups[position, 0]:
                stop = tree.groups[position, 1]
                if stop - position > 1:
                    _sort_group(values, sorted_labels, position, stop, float_buffers[1], integer_buffers[1])
                slot = position
            else:
                is_new_value = values[position] != values[position - 1]
                slot += is_new_value | (sorted_labels[position] != sorted_labels[position - 1])
            out_block.values[slot, lane] = values[position]
            out_block.labels[slot, lane] = sorted_labels[position]
            out_block.counts[slot, lane] += 1
            out_block.padding_mask[slot] = 0.0


@inlined
def _sort_group(values: Floats, labels: Ints, start: int, stop: int, keys: Floats, stack: Ints) -> None:
    """Sort `start:stop` by value, then by label. `keys` and `stack` are scratch."""
    sort_nearest(values, labels, start, stop, stop - start, 0.0, stack)
    while start < stop:
        run_stop = start + 1
        has_several_labels = False
        while run_stop < stop and values[run_stop] == values[start]:
            has_several_labels |= labels[run_stop] != labels[start]
            run_stop += 1
        if has_several_labels:
            for position in range(start, run_stop):
                keys[position] = labels[position]
            sort_nearest(keys, labels, start, run_stop, run_stop - start, 0.0, stack)
        start = run_stop
