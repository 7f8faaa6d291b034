"""The exact filters, and the choice among them. The dense ones load on first use, for a faster start."""

import math
from collections.abc import Callable

from knnkit.kernels.metrics import Metric
from knnkit.search.dense_rows import DenseRows
from knnkit.search.filters.base import Filter
from knnkit.search.filters.brute_force import BruteForceFilter
from knnkit.search.filters.inverted_index import InvertedIndexFilter
from knnkit.search.filters.sparse_float64 import SparseFloat64Filter
from knnkit.search.rows import Rows
from knnkit.search.sparse_rows import SparseRows
from knnkit.utils.arrays import Ints
lazy from knnkit.search.filters.bit_plane import make_equality_filter
lazy from knnkit.search.filters.float_scan import FloatScanFilter
lazy from knnkit.search.filters.kd_tree import KDTreeFilter
lazy from knnkit.search.filters.quantized import QuantizedFilter, can_use_pca

type FilterFactory = Callable[..., Filter]  # It takes the arguments of `Filter`.

_MAX_BRUTE_FORCE_QUERIES = 2  # Up to this many, computing every distance costs less than building a filter.
_MAX_SCAN_QUERIES = 32  # Quantizing wide float32 rows costs as much as scanning them for this many.
_MIN_SCAN_VALUES = 1 << 20  # Fewer values are quantized so quickly that the scan is not worth compiling.
_MIN_KD_TREE_QUERIES = 128
_MIN_PCA_QUERIES = 128  # Projecting the rows costs as much as searching for this many.
_MIN_PCA_PAIRS = 10_000_000  # Finding the axes costs as much as comparing this many queries and rows.


def choose_exact_filter(
    rows: Rows, distinct_count: int, metric: Metric, query_count: float = math.inf
) -> FilterFactory:
    """Return the exact filter that is fastest to build and run for `query_count` queries."""
    if (
        isinstance(rows, DenseRows)
        and metric.geometry in ("l2", "sphere")
        and _prefers_scan(rows, query_count)
    ):
        return FloatScanFilter
    if metric.geometry is None or query_count <= _MAX_BRUTE_FORCE_QUERIES:
        return BruteForceFilter
    if isinstance(rows, SparseRows):
        return InvertedIndexFilter if metric.geometry in ("l2", "sphere") else SparseFloat64Filter
    if metric.geometry in ("equality", "pattern"):
        return make_equality_filter
    has_few_columns = rows.column_count <= 24 and distinct_count >= 64 * 2**rows.column_count
    if has_few_columns and query_count >= _MIN_KD_TREE_QUERIES:
        return KDTreeFilter
    repays_pca = (query_count - _MIN_PCA_QUERIES) * distinct_count >= _MIN_PCA_PAIRS
    if repays_pca and can_use_pca(distinct_count, rows.column_count, metric):
        return QuantizedFilter
    return _make_filter_without_pca


def _prefers_scan(rows: DenseRows, query_count: float) -> bool:
    max_query_count = _MAX_SCAN_QUERIES // 2 if rows.matrix.itemsize == 8 else _MAX_SCAN_QUERIES
    return rows.matrix.size >= _MIN_SCAN_VALUES and query_count <= min(max_query_count, rows.column_count / 3)


def _make_filter_without_pca(
    rows: DenseRows, distinct_rows: Ints, metric: Metric, n_jobs: int | None
) -> Filter:
    return QuantizedFilter(rows, distinct_rows, metric, n_jobs, make_projection=None)
