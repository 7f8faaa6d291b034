"""Gaussian random projections of rows of any width, with no columns × components matrix.

Each group of 32 components has a pool of Gaussian numbers. A column's 32 weights are a window into that
pool, times a sign, and a hash of the column index chooses both. A row's terms are added in column order,
so its projection is the same to the last bit whether it is dense or sparse, alone or in a batch.
"""

from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import kernel
from knnkit.kernels.simd import add_product, load, store
from knnkit.utils.arrays import Array, Csr, Floats, make_read_only

GROUP_SIZE = 32
_WINDOW_BITS = 12  # So that a pool fits the L1 cache.
_WINDOW_COUNT = 1 << _WINDOW_BITS
_POOL_SIZE = _WINDOW_COUNT + GROUP_SIZE


class RandomProjection(NamedTuple):
    """`direction_count` random directions, as one pool of weights and one hash salt per group."""

    pools: Floats
    salts: Array
    direction_count: int


def draw_projection(
    direction_count: int, rng: np.random.RandomState, deviation: float = 1.0
) -> RandomProjection:
    """Draw `direction_count` directions whose weights have this standard deviation."""
    group_count = -(-direction_count // GROUP_SIZE)
    salts = rng.randint(2**63, size=group_count, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
    return RandomProjection(
        rng.normal(scale=deviation, size=(group_count, _POOL_SIZE)), salts, direction_count
    )


def project_rows(rows: Array | Csr, projection: RandomProjection) -> Floats:
    """Return the dot product of each row with each direction, with shape (n_rows, direction_count)."""
    pools = make_read_only(projection.pools)
    salts = make_read_only(projection.salts)
    out = np.empty((len(rows.indptr) - 1 if isinstance(rows, Csr) else len(rows), len(pools) * GROUP_SIZE))
    if isinstance(rows, Csr):
        _project_sparse(rows, pools, salts, out)
    else:
        scratch = np.empty(rows.shape[1], np.uint32), np.empty(rows.shape[1])
        _project_dense(make_read_only(rows, np.float64), pools, salts, *scratch, out)
    return out[:, : projection.direction_count]


@kernel
def _project_sparse(rows: Csr, pools: Floats, salts: Array, out: Floats) -> None:
    for row in range(len(out)):
        entries = slice(rows.indptr[row], rows.indptr[row + 1])
        _project_row(rows.indices[entries], rows.data[entries], pools, salts, out[row])


@kernel
def _project_dense(
    rows: Floats, pools: Floats, salts: Array, columns: Array, values: Floats, out: Floats
) -> None:
    for row in range(len(out)):
        nonzero_count = np.uint64(0)
        for column in range(rows.shape[1]):
            columns[nonzero_count] = column
            values[nonzero_count] = rows[row, column]  # The next value overwrites a zero.
            nonzero_count += np.uint64(rows[row, column] != 0)
        _project_row(columns[:nonzero_count], values[:nonzero_count], pools, salts, out[row])


@kernel
def _project_row(columns: Array, values: Floats, pools: Floats, salts: Array, out: Floats) -> None:
    for component in range(len(out)):
        out[component] = 0.0
    for group, salt in enumerate(salts):
        sums = load(out, group * GROUP_SIZE, GROUP_SIZE)
        for entry in range(len(columns)):
            column = np.uint64(columns[entry])
            # An odd stride gives each column in a run of `_WINDOW_COUNT` its own window. Runs are offset.
            shift = (column >> np.uint64(_WINDOW_BITS)) * salt >> np.uint64(64 - _WINDOW_BITS)
            window = np.int64((column * np.uint64(GROUP_SIZE + 1) + shift) & np.uint64(_WINDOW_COUNT - 1))
            mixed = column * salt
            sign = 1 | np.int64((mixed ^ (mixed >> np.uint64(32))) * salt) >> 63
            sums = add_product(
                sums, load(pools, group * _POOL_SIZE + window, GROUP_SIZE), values[entry] * sign
            )
        store(out, group * GROUP_SIZE, sums)
