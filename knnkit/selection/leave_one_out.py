"""Leave-one-out results of the selected columns with each candidate added."""

import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import kernel
from knnkit.kernels.metrics import Metric
from knnkit.selection.blocks import BLOCK_SIZE, CandidateBlocks, build_candidate_blocks
from knnkit.selection.bounds import MetricBounds, get_tree_metric, normalize_columns
from knnkit.selection.kd_tree import KDTree, build_kd_tree
from knnkit.selection.objectives import LeaveOneOutSums, Objective
from knnkit.selection.scoring import LeaveOneOutResults, make_lane_vote_buffers
from knnkit.selection.top_k import make_top_k_state
from knnkit.selection.traversal import classify_leave_one_out, make_traversal_buffers
from knnkit.utils.arrays import Floats, Ints
from knnkit.utils.parallel import get_thread_count, map_chunks
from knnkit.voting import make_vote_config

_MAX_BATCH_VALUES = 4_000_000  # Candidates times rows, at 16 bytes each, and 8 more per thread.
_MAX_CHUNK_PAIRS = 30_000_000  # Queries times rows times blocks, which is the work if nothing is pruned.
_MIN_CHUNK_QUERY_BLOCKS = 1000  # Queries times blocks that are worth a thread.
_PILOT_SIZE = 2 * BLOCK_SIZE  # The candidates that start a race, on all rows.
_MIN_RACE_ROWS = 3000  # With fewer, the stages cost more than they save.
_MAX_STAGES = 20  # How often a batch is checked for candidates to abandon.
_MIN_STAGE_ROWS = 200
_RACE_TOLERANCE = 1e-9  # Above the tolerance of tied scores, so that no tied candidate is abandoned.

type Subset = tuple[int, ...]


class _CandidateBatch(NamedTuple):
    """Candidates that share one traversal of the tree, with their results so far."""

    metric: Metric
    with_margins: bool
    tree: KDTree
    blocks: CandidateBlocks
    positions: Ints  # Those that any lane uses.
    results: LeaveOneOutResults
    sums: Floats  # Shape (n_candidates, n_classes, 3): misses, margins and squared margins.
    thread_state: threading.local


class LeaveOneOutEvaluator:
    """Evaluates subsets of `values`, of shape (n_columns, n_samples). `labels` are class codes."""

    def __init__(
        self, values: Floats, labels: Ints, k: int, n_jobs: int | None, report_progress: Callable[[], None]
    ) -> None:
        self.values = values
        self.labels = np.array(labels, np.int64)
        self.k = k
        self.n_jobs = n_jobs
        self.report_progress = report_progress
        self.column_count = len(values)
        self._config = make_vote_config(np.bincount(labels))
        self._priorities = np.zeros(len(values))  # Higher for a column that lasted longer in the latest race.
        self._cached_tree: tuple[tuple[Subset, Metric], KDTree] | None = None

    def compute_sums(
        self, subset: Subset, columns: Ints, metric: Metric, with_margins: bool
    ) -> LeaveOneOutSums:
        """Return the results of `subset` with each of `columns` added in turn."""
        sums = np.zeros((len(columns), len(self._config.class_sizes), 3))
        batch_size = self._get_batch_size()
        for start in range(0, len(columns), batch_size):
            batch = self._make_batch(subset, columns[start : start + batch_size], metric, with_margins)
            self._classify(batch, batch.positions)
            sums[start : start + batch_size] = batch.sums
        return self._convert_sums(sums, with_margins)

    def race_candidates(
        self, subset: Subset, columns: Ints, metric: Metric, objective: Objective
    ) -> tuple[Floats, Floats]:
        """Return the score and standard error of `subset` with each of `columns` added in turn.

        A candidate is abandoned once it could not reach the best score even if all its remaining rows were
        hits. Its result is then that upper bound. The most promising candidates run first, and set the score
        to reach. The others start with the rows that those missed, so most are abandoned early.
        """
        if objective.needs_margins or len(columns) < 2 * _PILOT_SIZE or len(self.labels) < _MIN_RACE_ROWS:
            return objective.compute_scores(
                self.compute_sums(subset, columns, metric, objective.needs_margins)
            )
        scores = np.empty(len(columns))
        standard_errors = np.empty(len(columns))
        order = np.argsort(-self._priorities[columns], kind="stable")
        batch_size = self._get_batch_size()
        boundaries = [0, *range(min(_PILOT_SIZE, batch_size), len(columns), batch_size), len(columns)]
        best_score = -np.inf
        miss_counts = np.zeros(len(self.labels), np.int64)
        for start, stop in itertools.pairwise(boundaries):
            indices = order[start:stop]
            batch = self._make_batch(subset, columns[indices], metric, with_margins=False)
            positions = batch.positions[np.argsort(-miss_counts[batch.positions], kind="stable")]
            is_active = batch.blocks.is_active[: len(indices)]
            stage_count = min(_MAX_STAGES, len(positions) // _MIN_STAGE_ROWS + 1) if start else 1
            survived_fractions = np.zeros(len(indices))
            for stage_positions in np.array_split(positions, stage_count):
                self._classify(batch, stage_positions)
                upper_bounds, errors = objective.compute_scores(
                    self._convert_sums(batch.sums, with_margins=False)
                )
                survived_fractions += is_active / stage_count
                is_active[:] = upper_bounds > best_score - _RACE_TOLERANCE
                if not is_active.any():
                    break
            scores[indices] = upper_bounds
            standard_errors[indices] = errors
            best_score = max(best_score, upper_bounds.max())
            self._priorities[columns[indices]] = survived_fractions + upper_bounds
            if not start:
                miss_counts = np.bitwise_count(~batch.results.hits).sum(axis=0, dtype=np.int64)
        return scores, standard_errors

    def _get_batch_size(self) -> int:
        return BLOCK_SIZE * max(1, _MAX_BATCH_VALUES // (BLOCK_SIZE * len(self.labels)))

    def _convert_sums(self, sums: Floats, with_margins: bool) -> LeaveOneOutSums:
        misses, margins, squared_margins = sums.transpose(2, 0, 1)
        if not with_margins:
            margins = squared_margins = np.full_like(misses, np.nan)
        class_sizes = self._config.class_sizes
        return LeaveOneOutSums(class_sizes - misses, margins, squared_margins, class_sizes)

    def _make_batch(
        self, subset: Subset, columns: Ints, metric: Metric, with_margins: bool
    ) -> _CandidateBatch:
        selected = self.values[list(subset)]
        if self._cached_tree is None or self._cached_tree[0] != (subset, metric):
            self._cached_tree = (subset, metric), build_kd_tree(normalize_columns(metric, selected, selected))
        tree = self._cached_tree[1]

        def get_columns(indices: slice) -> Floats:
            return normalize_columns(metric, self.values[columns[indices]], selected)

        blocks = build_candidate_blocks(get_columns, len(columns), self.labels, tree, self.n_jobs)
        row_count, block_count, _ = blocks.values.shape
        results = LeaveOneOutResults(
            np.full((block_count, row_count), 0xFF, np.uint8),
            np.zeros((block_count, row_count if with_margins else 0, BLOCK_SIZE)),
        )
        sums = np.zeros((len(columns), len(self._config.class_sizes), 3))
        positions = np.flatnonzero(blocks.padding_mask == 0)
        return _CandidateBatch(
            metric, with_margins, tree, blocks, positions, results, sums, threading.local()
        )

    def _classify(self, batch: _CandidateBatch, positions: Ints) -> None:
        """Classify the slots at `positions` for the active candidates, and update `batch.sums`."""
        active_blocks = np.unique(np.flatnonzero(batch.blocks.is_active[: len(batch.sums)]) // BLOCK_SIZE)
        metric = batch.metric
        row_count = len(self.labels)
        calling_thread = threading.current_thread()
        local = batch.thread_state

        def classify_chunk(start: int, stop: int) -> None:
            if not hasattr(local, "buffers"):
                class_count = len(self._config.class_sizes)
                local.buffers = (
                    make_traversal_buffers(batch.tree),
                    make_top_k_state(batch.blocks, self.k),
                    make_lane_vote_buffers(row_count, self.k, class_count, metric.absolute_tolerance),
                )
            classify_leave_one_out(
                metric,
                get_tree_metric(metric),
                MetricBounds(len(batch.tree.points) + 1.0, metric.absolute_tolerance),
                batch.tree,
                batch.blocks,
                self._config,
                batch.with_margins,
                positions[start:stop],
                active_blocks,
                *local.buffers,
                batch.results,
            )
            if threading.current_thread() is calling_thread:
                self.report_progress()

        even_size = len(positions) // (4 * get_thread_count(self.n_jobs))
        min_size = _MIN_CHUNK_QUERY_BLOCKS // len(active_blocks)
        max_size = _MAX_CHUNK_PAIRS // (len(batch.positions) * len(active_blocks))
        map_chunks(classify_chunk, len(positions), min(max(even_size, min_size), max_size), self.n_jobs)
        _sum_by_class(batch.blocks, batch.results, positions, active_blocks, batch.sums)


@kernel
def _sum_by_class(
    blocks: CandidateBlocks,
    results: LeaveOneOutResults,
    positions: Ints,
    active_blocks: Ints,
    out_sums: Floats,
) -> None:
    """Add each candidate's misses, margins and squared margins by class, in the order of `positions`."""
    for block in active_blocks:
        for position in positions:
            for lane in range(min(BLOCK_SIZE, len(out_sums) - block * BLOCK_SIZE)):
                count = blocks.counts[position, block, lane]
                sums = out_sums[block * BLOCK_SIZE + lane, np.uint64(blocks.labels[position, block, lane])]
                sums[0] += count * (1 - (results.hits[block, position] >> lane & 1))
                if results.margins.shape[1]:
                    margin = results.margins[block, position, lane]
                    sums[1] += count * margin
                    sums[2] += count * margin * margin
