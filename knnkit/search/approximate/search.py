"""Builds a tuned approximate filter for a `NeighborIndex`, and measures its recall."""

import copy
from typing import NamedTuple

import numpy as np

from knnkit.kernels.metrics import Metric
from knnkit.search.approximate.buckets import BucketFilter
from knnkit.search.approximate.lsh import HashTable
from knnkit.search.approximate.partition import LARGE_ROW_COUNT, Partition, SearchSettings
from knnkit.search.approximate.quantized_scanner import QuantizedScanner
from knnkit.search.approximate.scanner import BucketScanner
from knnkit.search.approximate.spill_tree import SpillTree
from knnkit.search.approximate.tuning import RecallEstimator, is_nearer, tune_settings
from knnkit.search.dense_rows import DenseRows
from knnkit.search.duplicates import NO_DUPLICATES
from knnkit.search.filters.base import Filter
from knnkit.search.index import NeighborIndex, check_neighbor_count
from knnkit.search.pipeline import SearchPipeline
from knnkit.search.rows import Rows
from knnkit.utils.arrays import Floats, Ints, Matrix

PARTITIONS: dict[str, type[Partition]] = {"spill_tree": SpillTree, "lsh": HashTable}


class Audit(NamedTuple):
    """The accuracy and cost of a search on some queries."""

    recall: float  # The fraction of the returned rows that are no farther than the true k-th.
    rows_examined: float  # The mean per query.


class ApproximateSearch:
    """The `make_filter` argument for a `NeighborIndex` that may miss neighbors.

    `settings` must have passed the partition's `check_settings`, and contain a seed. The first call tunes
    the missing settings to find `target_recall` of the `k` nearest rows, and stores them in `settings`. So a
    second call, as after unpickling, builds the same filter without tuning.
    """

    def __init__(
        self, algorithm: str, settings: SearchSettings, k: int = 1, target_recall: float = 1.0
    ) -> None:
        self.partition_class = PARTITIONS[algorithm]
        self.settings = dict(settings)
        self.k = k
        self.target_recall = target_recall

    def __call__(self, rows: Rows, distinct_rows: Ints, metric: Metric, n_jobs: int | None) -> BucketFilter:
        distinct_rows = _sort_rows_by_hash(rows, distinct_rows)
        scanner: BucketScanner
        if isinstance(rows, DenseRows) and metric.geometry in ("l2", "sphere", "l1"):
            scanner = QuantizedScanner(rows, distinct_rows, metric, n_jobs)
        else:
            scanner = BucketScanner(rows, distinct_rows, metric, n_jobs)
        if set(self.settings) != set(self.partition_class.get_setting_names()):
            self.settings = self._tune_settings(scanner, n_jobs)
        return BucketFilter(scanner, self.partition_class, self.settings, n_jobs)

    def _tune_settings(self, scanner: BucketScanner, n_jobs: int | None) -> SearchSettings:
        row_count = len(scanner.row_order)
        if row_count == 1:
            return self.partition_class.get_default_settings(row_count, 1.0) | self.settings
        sample_rows = _draw_tuning_rows(scanner.row_order, self.k, int(self.settings["seed"]))
        estimator = RecallEstimator(scanner, sample_rows, min(self.k, row_count - 1), n_jobs)
        return tune_settings(self.partition_class, self.settings, estimator, self.target_recall)


def audit_search(index: NeighborIndex, queries: Matrix | None, k: int) -> Audit:
    """Compare the index's search with exact search. None means training rows that tuning did not use."""
    check_neighbor_count(k, index.rows.row_count, leave_one_out=queries is None)
    search = index.make_filter
    if not isinstance(search, ApproximateSearch):
        return Audit(1.0, float(index.rows.row_count))
    pipeline = index.prepare_pipeline(0)
    bucket_filter = copy.copy(pipeline.filter)
    assert isinstance(bucket_filter, BucketFilter)
    bucket_filter.examined_row_counts = []
    duplicates = pipeline.duplicates
    query_rows = None
    if queries is None:
        # As in tuning, a row's own duplicates would inflate the estimate, so they are ignored.
        duplicates = NO_DUPLICATES
        k = min(k, len(pipeline.distinct_rows) - 1)
        if k == 0:
            return Audit(1.0, 1.0)
        query_rows = _draw_audit_rows(bucket_filter, search, k)

    def find_distances(search_filter: Filter) -> Floats:
        audited = SearchPipeline(search_filter, pipeline.distinct_rows, duplicates, pipeline.l1_norms)
        return audited.find_nearest(queries, k, query_rows, index.n_jobs)[0]

    approximate_distances = find_distances(bucket_filter)
    exact_distances = find_distances(bucket_filter.get_exact_filter())
    kth_distances = exact_distances.max(axis=1, keepdims=True)
    is_miss = is_nearer(kth_distances, approximate_distances, index.metric.absolute_tolerance)
    return Audit(float(1 - is_miss.mean()), sum(bucket_filter.examined_row_counts) / len(is_miss))


def _sort_rows_by_hash(rows: Rows, row_indices: Ints) -> Ints:
    """Every random draw is from this order, so that the order of the training rows cannot affect it."""
    sorted_rows = rows.compute_row_statistics()[0].argsort()
    return sorted_rows[np.isin(sorted_rows, row_indices)]


def _draw_tuning_rows(row_order: Ints, k: int, seed: int) -> Ints:
    sample_size = min(_choose_sample_size(len(row_order), k), len(row_order) // 2)
    return row_order[np.random.default_rng(seed).choice(len(row_order), sample_size, replace=False)]


def _draw_audit_rows(bucket_filter: BucketFilter, search: ApproximateSearch, k: int) -> Ints:
    seed = int(search.settings["seed"])
    distinct_rows = bucket_filter.row_order
    tuning_rows = _draw_tuning_rows(distinct_rows, search.k, seed)
    unused_rows = _sort_rows_by_hash(bucket_filter.rows, distinct_rows[~np.isin(distinct_rows, tuning_rows)])
    sample_size = min(_choose_sample_size(len(distinct_rows), k), len(unused_rows))
    return np.random.default_rng(seed + 1).choice(unused_rows, sample_size, replace=False)


def _choose_sample_size(row_count: int, k: int) -> int:
    """One row's recall varies more if k is small. On large data, the samples take much of the fit time."""
    return max(1000 if row_count < LARGE_ROW_COUNT else 500, 3000 // k)
