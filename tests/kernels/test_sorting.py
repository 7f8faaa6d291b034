import numpy as np
import pytest
from numpy.testing import assert_array_equal

from knnkit.kernels.sorting import quickselect, sort_nearest

pytestmark = [
    pytest.mark.parametrize("level_count", [1, 3, 10**6]),
    pytest.mark.parametrize(("length", "k"), [(1, 1), (17, 17), (1000, 1), (1000, 400), (1000, 1000)]),
]


def test_quickselect_partitions_at_kth_key(level_count, length, k):
    original_keys = np.random.default_rng(0).integers(level_count, size=length).astype(float)
    keys = original_keys.copy()
    items = np.arange(length)

    quickselect(keys, items, 0, length, k - 1)

    assert keys[k - 1] == keys[:k].max() == np.sort(original_keys)[k - 1]
    assert_array_equal(keys, original_keys[items])


def test_sort_nearest_sorts_through_tie_at_kth_key(level_count, length, k):
    original_keys = np.random.default_rng(0).integers(level_count, size=length).astype(float)
    expected = np.sort(original_keys)
    keys = original_keys.copy()
    items = np.arange(length)

    stop = sort_nearest(keys, items, 0, length, k, 0.0, np.empty(length + 1, np.int64))

    assert stop >= np.sum(expected <= expected[k - 1])
    assert_array_equal(keys[:stop], expected[:stop])
    assert_array_equal(keys, original_keys[items])
