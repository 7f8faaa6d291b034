import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from knnkit.kernels import simd
from knnkit.kernels.simd import add_pair_products, load, store


@pytest.mark.parametrize("uses_portable_form", [False, True])
def test_add_pair_products_matches_numpy(uses_portable_form, monkeypatch):
    if uses_portable_form:
        monkeypatch.setattr(simd, "_IS_X86", False)

    @numba.njit  # Not a kernel, whose cache would ignore the patch.
    def add_products(totals, a, b):
        store(totals, 0, add_pair_products(load(totals, 0, 32), load(a, 0, 32), load(b, 0, 32)))

    a, b = np.random.default_rng(0).integers(-30_000, 30_000, (2, 64), np.int16)
    totals = np.arange(32, dtype=np.int32)

    add_products(totals, a.view(np.int32), b.view(np.int32))

    assert_array_equal(totals, np.arange(32) + (a.astype(int) * b).reshape(32, 2).sum(axis=1))
