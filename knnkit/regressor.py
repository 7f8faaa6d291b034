"""The k-nearest neighbors regressor.

Tied rows divide their votes equally, so a prediction needs only the sum of the targets at each distance.
Those sums are compensated: the order of the training rows does not change their rounding, and the sum over a
tie of nearly all rows can be taken as the total minus the other rows, without cancellation.
"""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array

from knnkit.kernels.jit import inlined, kernel
from knnkit.neighbors import NeighborsEstimator, RandomSeed
from knnkit.search.duplicates import DuplicateGroups, get_representative
from knnkit.search.neighbor_counts import NeighborCounts, RowKeys, count_keys
from knnkit.search.neighbor_lists import NeighborLists
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.validation import check_input
from knnkit.voting import check_weights, compute_run_votes, make_vote_config

# A rounded sum, and its rounding error.
type _Sum = tuple[float, float]


class KNNRegressor(MultiOutputMixin, RegressorMixin, NeighborsEstimator):
    """Predict the weighted mean of the targets of each query's nearest training rows.

    Rows tied with the k-th divide the remaining weight equally, so the result does not depend on the order of
    the training rows. In every query method, `X=None` means leave-one-out.

    Parameters
    ----------
    n_neighbors, metric, p, weights, temperature
        As for `KNNClassifier`.
    algorithm, target_recall, algorithm_params, random_state, n_jobs
        As for `KNNClassifier`.

    Attributes
    ----------
    targets_ : array of shape (n_samples,) or (n_samples, n_outputs)
    n_samples_fit_, index_, settings_, recall_, rows_examined_
        As for `KNNClassifier`.

    Examples
    --------
    >>> KNNRegressor(2).fit([[0], [1], [-1]], [10, 20, 40]).predict([[0]])
    array([20.])
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        metric: str = "euclidean",
        p: float = 2,
        weights: str = "uniform",
        temperature: float = 1.0,
        algorithm: str = "exact",
        target_recall: float = 0.95,
        algorithm_params: dict[str, float] | None = None,
        random_state: RandomSeed = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.p = p
        self.weights = weights
        self.temperature = temperature
        self.algorithm = algorithm
        self.target_recall = target_recall
        self.algorithm_params = algorithm_params
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: Matrix, y: ArrayLike) -> Self:
        """Index a copy of `X`, with `y` of shape (n_samples,) or (n_samples, n_outputs). Return self."""
        self._start_fit()
        check_weights(self.weights, self._get_metric().name, self.temperature)
        rows = check_input(self, X, reset=True)
        self.targets_ = _check_targets(y, rows.shape[0])
        # With one key for all rows, a run is all the rows at one distance.
        self._distance_keys = RowKeys(np.zeros(rows.shape[0], np.int64))
        self._target_sums = _TargetSums(self.targets_.reshape(rows.shape[0], -1))
        self._fit_index(rows, self.algorithm_params)
        return self

    def predict(self, X: Matrix | None = None) -> Floats:
        """Return the predictions, with shape (n_queries,) or (n_queries, n_outputs), as `y` had."""
        queries, k = self._validate_query(X, None)
        check_weights(self.weights, self.index_.metric.name, self.temperature)
        config = make_vote_config(np.array([self.n_samples_fit_]), self.weights, None, self.temperature)
        targets = self._target_sums.targets
        query_count = self.n_samples_fit_ if queries is None else queries.shape[0]
        predictions = np.empty((query_count, targets.shape[1]))

        def predict_batch(lists: NeighborLists) -> None:
            runs = count_keys(lists, self._distance_keys)
            run_votes = compute_run_votes(runs, k, config)
            group_sums = self._target_sums.sum_duplicates(lists.duplicates)
            mask_sum = self._target_sums.sum_mask(lists.remainder_mask)
            _fill_means(lists, runs, run_votes, targets, group_sums, mask_sum, predictions)

        self.index_.map_neighbor_lists(queries, k, predict_batch)
        return predictions.reshape(query_count, *self.targets_.shape[1:])


def _check_targets(y: ArrayLike, row_count: int) -> Floats:
    if y is None:
        raise ValueError("KNNRegressor requires y to be passed, but the target y is None.")
    try:
        targets = check_array(y, dtype=np.float64, order="C", copy=True, ensure_2d=False, input_name="y")
    except ValueError as error:
        raise ValueError(f"y must hold finite numbers; for labels, use KNNClassifier. {error}") from error
    if len(targets) != row_count:
        raise ValueError(f"y must have one target for each of the {row_count} rows of X, got {len(targets)}.")
    return targets


class _TargetSums:
    """The targets, with shape (n_samples, n_outputs), and their sums, whose last axis is a `_Sum`."""

    def __init__(self, targets: Floats) -> None:
        self.targets = targets
        self._cache: tuple[DuplicateGroups, Floats] | None = None
        self._total = self._sum_by_group(np.zeros(len(targets), np.int64), 1)[0]

    def __reduce__(self) -> tuple[type[Self], tuple[Floats]]:
        return type(self), (self.targets,)

    def sum_duplicates(self, duplicates: DuplicateGroups) -> Floats:
        """Return the sums by representative row, with shape (n_samples, n_outputs, 2). The last is cached."""
        cache = self._cache
        if cache is None or cache[0] is not duplicates:  # The index finds its duplicates on demand.
            row_count = len(self.targets)
            groups = duplicates.representatives if len(duplicates.members) else np.arange(row_count)
            cache = self._cache = duplicates, self._sum_by_group(groups, row_count)
        return cache[1]

    def sum_mask(self, mask: Array) -> Floats:
        """Return the sum over a `remainder_mask`, with shape (n_outputs, 2)."""
        return self._sum_by_group(mask.astype(np.int64), 2)[1] if len(mask) else self._total

    def _sum_by_group(self, groups: Ints, group_count: int) -> Floats:
        sums = np.zeros((group_count, self.targets.shape[1], 2))
        _fill_group_sums(groups, self.targets, sums)
        return sums


@inlined
def _add_compensated(total: _Sum, value: float, value_error: float) -> _Sum:
    """Knuth's TwoSum."""
    rounded = total[0] + value
    added = rounded - total[0]
    error = (total[0] - (rounded - added)) + (value - added)
    return rounded, total[1] + value_error + error


@kernel
def _fill_group_sums(groups: Ints, targets: Floats, out_sums: Floats) -> None:
    for row_index, group in enumerate(groups):
        for output in range(targets.shape[1]):
            total = out_sums[group, output, 0], out_sums[group, output, 1]
            total = _add_compensated(total, targets[row_index, output], 0.0)
            out_sums[group, output, 0], out_sums[group, output, 1] = total


@inlined
def _subtract_listed(total: _Sum, lists: NeighborLists, position: int, targets: Floats, sums: Floats) -> _Sum:
    """Return the sum over one query's remainder, from the `total` over `lists.remainder_mask`."""
    mask = lists.remainder_mask
    excluded_row = lists.excluded_rows[position]
    excluded_group = get_representative(lists.duplicates, excluded_row)
    is_excluded_row_included = excluded_row >= 0 and (not len(mask) or mask[excluded_row])
    for group in lists.rows[lists.starts[position] : lists.stops[position]]:
        if not len(mask) or mask[group]:
            total = _add_compensated(total, -sums[group, 0], -sums[group, 1])
            is_excluded_row_included &= group != excluded_group
    return _add_compensated(total, -targets[excluded_row] if is_excluded_row_included else 0.0, 0.0)


@kernel
def _fill_means(
    lists: NeighborLists,
    runs: NeighborCounts,
    run_votes: Floats,
    targets: Floats,
    group_sums: Floats,
    mask_sum: Floats,
    out_means: Floats,
) -> None:
    for output in range(targets.shape[1]):
        total = mask_sum[output, 0], mask_sum[output, 1]
        _fill_output_means(
            lists, runs, run_votes, targets[:, output], group_sums[:, output], total, out_means[:, output]
        )


@inlined
def _fill_output_means(
    lists: NeighborLists,
    runs: NeighborCounts,
    run_votes: Floats,
    targets: Floats,
    group_sums: Floats,
    mask_sum: _Sum,
    out_means: Floats,
) -> None:
    """Write each query's weighted mean of one output. `group_sums` has shape (n_samples, 2)."""
    for position, query_index in enumerate(lists.query_indices):
        excluded_row = lists.excluded_rows[position]
        excluded_group = get_representative(lists.duplicates, excluded_row)
        is_remainder_pending = len(lists.remainder_distances) > 0
        entry = lists.starts[position]
        weighted_sum = 0.0
        total_vote = 0.0
        for run_index in range(runs.starts[position], runs.stops[position]):
            distance = runs.distances[run_index]
            run_sum = 0.0, 0.0
            if is_remainder_pending and distance == lists.remainder_distances[position]:
                is_remainder_pending = False
                run_sum = _subtract_listed(mask_sum, lists, position, targets, group_sums)
            while entry < lists.stops[position] and lists.distances[entry] == distance:
                group = lists.rows[entry]
                run_sum = _add_compensated(run_sum, group_sums[group, 0], group_sums[group, 1])
                if group == excluded_group:
                    run_sum = _add_compensated(run_sum, -targets[excluded_row], 0.0)
                entry += 1
            weighted_sum += run_votes[run_index] / runs.counts[run_index] * (run_sum[0] + run_sum[1])
            total_vote += run_votes[run_index]
        out_means[query_index] = weighted_sum / total_vote
