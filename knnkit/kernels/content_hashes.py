"""Hashes of a matrix's rows and columns that do not depend on their order, or on dense or sparse storage."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from knnkit.kernels.jit import inlined, kernel
from knnkit.utils.arrays import Ints, Matrix, make_read_only

type Hashes = NDArray[np.uint64]

# Each round tells more columns apart by their rows, and more rows by their columns.
_ROUND_COUNT = 4
_BLOCK_VALUES = 2**18


class ContentHashes(NamedTuple):
    """`rows` and `columns` depend on the values alone, so they can collide in a symmetric table.

    `exact_rows` also depends on the column order, and is equal only for duplicate rows.
    """

    rows: Hashes
    columns: Hashes
    exact_rows: Hashes


def compute_content_hashes(rows: Matrix, seed: int) -> ContentHashes:
    """Hash a dense or CSR matrix. Memory is proportional to its row count plus its column count."""
    row_hashes = np.full(rows.shape[0], seed, np.uint64)
    column_hashes = np.zeros(rows.shape[1], np.uint64)
    for _ in range(_ROUND_COUNT):
        row_hashes, column_hashes = _refine_hashes(rows, row_hashes, column_hashes)
    return ContentHashes(row_hashes, column_hashes, compute_exact_row_hashes(rows, seed))


def compute_exact_row_hashes(rows: Matrix, seed: int) -> Hashes:
    """Return `ContentHashes.exact_rows` alone, of shape (row_count,), in one pass."""
    seeds = np.full(rows.shape[0], seed, np.uint64)
    return _refine_hashes(rows, seeds, np.arange(rows.shape[1], dtype=np.uint64))[0]


def _refine_hashes(rows: Matrix, row_keys: Hashes, column_keys: Hashes) -> tuple[Hashes, Hashes]:
    row_hashes = row_keys.copy()
    column_hashes = column_keys.copy()

    def add_block(block: slice, indptr: Ints, indices: Ints, values: Matrix) -> None:
        _add_entry_hashes(
            make_read_only(indptr, np.int64),
            make_read_only(indices, np.int64),
            make_read_only(values, np.float64).ravel().view(np.uint64),
            row_keys[block],
            column_keys,
            row_hashes[block],
            column_hashes,
        )

    if sparse.issparse(rows):
        add_block(slice(None), rows.indptr, rows.indices, rows.data)
        return row_hashes, column_hashes
    row_count, column_count = rows.shape
    block_rows = min(row_count, 1 + _BLOCK_VALUES // column_count)
    indptr = np.arange(block_rows + 1) * column_count
    indices = np.tile(np.arange(column_count), block_rows)
    for start in range(0, row_count, block_rows):
        block = slice(start, start + block_rows)
        add_block(block, indptr, indices, rows[block])
    return row_hashes, column_hashes


@inlined
def _mix_bits(bits: np.uint64) -> np.uint64:
    """The finalizer of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@kernel
def _add_entry_hashes(
    indptr: Ints,
    indices: Ints,
    value_bits: Hashes,
    row_keys: Hashes,
    column_keys: Hashes,
    out_rows: Hashes,
    out_columns: Hashes,
) -> None:
    """Add a hash of each nonzero entry to its row and to its column. Integer sums ignore order."""
    for row in range(len(row_keys)):
        for entry in range(indptr[row], indptr[row + 1]):
            # The shift drops the sign bit, so that -0.0 counts as zero.
            if value_bits[entry] << np.uint64(1):
                entry_hash = _mix_bits(
                    _mix_bits(value_bits[entry] + row_keys[row]) + column_keys[indices[entry]]
                )
                out_rows[row] += entry_hash
                out_columns[indices[entry]] += entry_hash
