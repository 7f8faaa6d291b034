"""`ForwardSelector`: validates the parameters, runs the search, and reports it by the user's column names."""

import math
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from knnkit.base import Estimator
from knnkit.kernels.metrics import get_metric
from knnkit.search.index import check_neighbor_count
from knnkit.selection.candidates import choose_shortlist_size, extract_candidate_values, make_shortlist
from knnkit.selection.leave_one_out import LeaveOneOutEvaluator, Subset
from knnkit.selection.objectives import OBJECTIVES, Objective
from knnkit.selection.sequential import (
    MAX_STEPS_WITHOUT_GAIN,
    SelectionStep,
    SequentialSearch,
    record_if_best,
    select_by_standard_error,
)
from knnkit.utils.arrays import Array, Ints, Matrix
from knnkit.utils.formatting import format_list
from knnkit.utils.indexing import take_columns
from knnkit.utils.parallel import get_thread_count
from knnkit.utils.progress import print_notice, track_progress
from knnkit.validation import check_choice, check_count, check_input, convert_to_pandas, encode_labels


class ForwardSelector(SelectorMixin, Estimator):
    """Select columns one at a time, each the one that most improves k-NN on those already selected [1]_.

    Ties between candidates are broken by margin, and then by column index. Under cosine distance the first
    column is selected by Euclidean distance. With more than 1,000 columns, only a shortlist is searched. It
    does not scale the columns: apply a `FeatureScaler` first, or use `Recipe`.

    Parameters
    ----------
    n_features : int or None, default=None
        The number of columns to keep, including the fixed ones. With None, the search stops three steps after
        its best score, and keeps the smallest subset within one standard error of that score.
    n_neighbors : int, default=5
    objective : {"accuracy", "balanced_accuracy", "margin"} or callable, default="accuracy"
        The named objectives use leave-one-out. A row's margin, from -1 to 1, is the mean of its own class's
        lead in the vote and of (miss - hit) / (miss + hit), the distances to its nearest row of another
        class and of its own. A callable is `objective(X_subset, y)`, and higher is better.
    floating : bool, default=False
        After each addition, remove columns while that gives the best subset of its size so far [2]_.
    fixed : sequence of int or str, default=()
        Indices or names of columns that are always kept.
    shortlist : int or None, default=None
        Search only this many columns, those that differ most between classes, and the fixed ones. A shorter
        list is faster, but may miss a column that matters only together with another. With None, all columns
        are searched if there are at most 1,000.
    metric : {"euclidean", "cosine", "manhattan", "hamming", "jaccard"}, default="euclidean"
    n_jobs : int, default=-1
        The number of threads; -1 is every core.

    Attributes
    ----------
    order_ : array of shape (n_selected,)
        The indices of the kept columns, in order of selection. `transform` keeps the order of `X`.
    history_ : DataFrame
        A row per step: `action`, `column`, `n_features`, `score`, `standard_error`, and whether the column
        is `kept`. These scores guided the selection, so they are optimistic estimates for new rows.
    subsets_ : dict
        For each size that was reached, the column indices of its best subset.
    shortlist_ : array of int or None
        The columns that were searched, unless all were.

    References
    ----------
    .. [1] Whitney (1971). A direct method of nonparametric measurement selection. IEEE Trans.
       Computers C-20(9), 1100-1103.
    .. [2] Pudil, Novovičová and Kittler (1994). Floating search methods in feature selection.
       Pattern Recognition Letters 15(11), 1119-1125.

    Examples
    --------
    >>> X = pd.DataFrame({"noise": [1, 5, 3, 2, 4, 6], "size": [1, 2, 3, 7, 8, 9]})
    >>> selector = ForwardSelector(n_neighbors=1).fit(X, list("aaabbb"))
    >>> selector.get_feature_names_out().tolist()
    ['size']
    """

    _stored_fields: ClassVar[dict[str, str]] = {
        "order": "order_",
        "history": "history_",
        "subsets": "subsets_",
        "shortlist": "shortlist_",
    }
    _requires_labels = True

    def __init__(
        self,
        n_features: int | None = None,
        *,
        n_neighbors: int = 5,
        objective: str | Callable[[Matrix, ArrayLike], float] = "accuracy",
        floating: bool = False,
        fixed: Iterable[int | str] = (),
        shortlist: int | None = None,
        metric: str = "euclidean",
        n_jobs: int | None = -1,
    ) -> None:
        self.n_features = n_features
        self.n_neighbors = n_neighbors
        self.objective = objective
        self.floating = floating
        self.fixed = fixed
        self.shortlist = shortlist
        self.metric = metric
        self.n_jobs = n_jobs

    def fit(self, X: Matrix, y: ArrayLike) -> Self:
        """Select columns of `X`, of shape (n_samples, n_features), and return the fitted selector."""
        self.__dict__.pop("order_", None)  # A failed fit must not leave an old selection for new columns.
        metric = get_metric(self.metric)
        get_thread_count(self.n_jobs)
        if not isinstance(self.floating, bool | np.bool_):
            raise ValueError(f"floating must be True or False, got floating={self.floating!r}.")
        if not callable(self.objective):
            check_choice("objective", self.objective, OBJECTIVES)
        X = convert_to_pandas(X)
        rows = check_input(self, X, reset=True)
        labels = encode_labels(y, rows.shape[0])[1]
        k = check_count("n_neighbors", self.n_neighbors)
        check_neighbor_count(k, len(labels), leave_one_out=True)
        if not labels.any():
            raise ValueError("y must have at least 2 classes to compare columns, got one class.")
        fixed_columns = self._resolve_fixed_columns()
        target_size = self._check_n_features(len(fixed_columns))

        candidates = self._choose_candidates(rows, labels, fixed_columns, target_size)
        values = extract_candidate_values(rows, candidates, metric)
        steps: list[SelectionStep] = []
        with track_progress("Selecting columns", target_size or len(candidates)) as advance:
            search = SequentialSearch(
                LeaveOneOutEvaluator(values, labels, k, self.n_jobs, lambda: advance(0)),
                metric,
                self._make_objective(X, rows, y, candidates),
                tuple(candidates.searchsorted(fixed_columns).tolist()),
                bool(self.floating),
            )
            for step in search.generate_steps(target_size):
                steps.append(step)
                advance(-1 if step.action == "remove" else 1)
        self._store_results(steps, candidates, len(fixed_columns), target_size)
        return self

    def transform(self, X: Matrix) -> Matrix:
        """Return the kept columns in their original order, with shape (n_samples, n_selected).

        Sparse input gives sparse output.
        """
        check_is_fitted(self, "order_")
        return take_columns(check_input(self, X, reset=False), np.sort(self.order_))

    def _get_support_mask(self) -> Array:
        check_is_fitted(self, "order_")
        mask = np.zeros(self.n_features_in_, bool)
        mask[self.order_] = True
        return mask

    def _check_n_features(self, fixed_count: int) -> int | None:
        if self.n_features is None:
            return None
        target_size = check_count("n_features", self.n_features)
        if target_size > self.n_features_in_:
            raise ValueError(
                f"n_features must be at most the {self.n_features_in_} feature(s) of X, "
                f"got n_features={target_size}. Select fewer columns."
            )
        if target_size < fixed_count:
            raise ValueError(
                f"n_features includes the {fixed_count} fixed columns, so it must be at least {fixed_count}, "
                f"got n_features={target_size}."
            )
        return target_size

    def _resolve_fixed_columns(self) -> list[int]:
        is_sequence = isinstance(self.fixed, Iterable) and not isinstance(self.fixed, str)
        names = self.column_names_ or []
        column_count = self.n_features_in_
        indices = []
        for column in self.fixed if is_sequence else [self.fixed]:
            if (
                isinstance(column, Integral)
                and not isinstance(column, bool)
                and 0 <= int(column) < column_count
            ):
                indices.append(int(column))
            elif isinstance(column, str) and names.count(column) == 1:
                indices.append(names.index(column))
            else:
                allowed = f"column indices from 0 to {column_count - 1}"
                if names:
                    allowed += f", or names that occur once among {format_list(map(repr, names))}"
                raise ValueError(f"fixed must hold {allowed}, got {column!r}.")
        return list(dict.fromkeys(indices))

    def _choose_candidates(
        self, rows: Matrix, labels: Ints, fixed_columns: list[int], target_size: int | None
    ) -> Ints:
        """Return the sorted columns to search, and set `shortlist_`."""
        column_count = rows.shape[1]
        if self.shortlist is None:
            required_count = target_size or len(fixed_columns) + MAX_STEPS_WITHOUT_GAIN
            candidate_count = choose_shortlist_size(len(labels), column_count, required_count)
        else:
            candidate_count = check_count("shortlist", self.shortlist, target_size or 1)
        self.shortlist_ = None
        if candidate_count >= column_count:
            return np.arange(column_count)
        shortlist = make_shortlist(rows, labels, candidate_count)
        self.shortlist_ = np.union1d(shortlist, np.array(fixed_columns, np.int64))
        if self.shortlist is None:
            print_notice(
                f"knnkit: selecting among the {candidate_count:,} of {column_count:,} columns "
                "that differ most by class."
            )
        return self.shortlist_

    def _make_objective(
        self, X: Matrix, rows: Matrix, y: ArrayLike, candidates: Ints
    ) -> Objective | Callable[[Subset], float]:
        objective = self.objective
        if not callable(objective):
            return OBJECTIVES[objective]

        def score_subset(subset: Subset) -> float:
            columns = np.sort(candidates[list(subset)])
            X_subset = X.iloc[:, columns] if isinstance(X, pd.DataFrame) else take_columns(rows, columns)
            score = objective(X_subset, y)
            if not isinstance(score, Real) or not math.isfinite(score):
                raise ValueError(
                    f"objective must return a finite number, got {score!r} for columns {columns.tolist()}."
                )
            return float(score)

        return score_subset

    def _store_results(
        self, steps: list[SelectionStep], candidates: Ints, fixed_count: int, target_size: int | None
    ) -> None:
        best_by_size: dict[int, SelectionStep] = {}
        for step in steps[max(fixed_count - 1, 0) :]:
            record_if_best(best_by_size, step)
        final_step = best_by_size[target_size] if target_size else select_by_standard_error(best_by_size)
        columns = candidates[[step.column for step in steps]].tolist()
        if self.column_names_:
            columns = [self.column_names_[column] for column in columns]
        self.history_ = pd.DataFrame(
            {
                "action": [step.action for step in steps],
                "column": columns,
                "n_features": [len(step.subset) for step in steps],
                "score": [step.score for step in steps],
                "standard_error": [step.standard_error for step in steps],
                "kept": [step.column in final_step.subset for step in steps],
            },
            pd.RangeIndex(1, len(steps) + 1, name="step"),
        )
        self.subsets_ = {size: candidates[list(step.subset)] for size, step in best_by_size.items()}
        self.order_ = candidates[list(final_step.subset)]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
