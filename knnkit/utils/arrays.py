"""The array types that kernels take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

type Array = NDArray[Any]
type Floats = NDArray[np.float64]
type Ints = NDArray[np.int64]
# An array, a data frame or a SciPy sparse array. pandas and SciPy ship no types to build a union from.
type Matrix = Any


class Csr(NamedTuple):
    """Sparse rows: row `i` is `indices` and `data` from `indptr[i]` to `indptr[i + 1]`."""

    indptr: Ints
    indices: NDArray[np.uint32]
    data: Floats


def make_read_only(array: Array, dtype: DTypeLike | None = None) -> Array:
    """Return a C-ordered, read-only view, so that a kernel compiles once for all of a caller's arrays."""
    view = np.ascontiguousarray(array, dtype).view()
    view.flags.writeable = False
    return view


def compute_offsets(lengths: Array | list[int]) -> Ints:
    """Return the offsets, of shape (n + 1,), of `n` consecutive segments with these `lengths`."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
