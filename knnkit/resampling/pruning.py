"""Outlier pruning: repeatedly remove the training rows that their neighbors misclassify."""

import itertools
from collections.abc import Callable
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from knnkit.kernels.ties import RELATIVE_TOLERANCE
from knnkit.resampling.base import Resampler, take_labels
from knnkit.resampling.leave_one_out import IncrementalLeaveOneOut, LeaveOneOutVotes, compute_suspect_scores
from knnkit.search.index import NeighborIndex
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.utils.indexing import take_rows
from knnkit.validation import check_count, check_fraction

type _ScoreFunction = Callable[[Ints], Floats]  # Returns the suspect scores of some row indices.


class _RoundRecord(NamedTuple):
    """A row of `history_`. The field names are its columns."""

    round: int
    rows: int
    accuracy: float
    wrong: int
    removed: int = 0
    held_by_floor: int = 0


class OutlierPruner(Resampler):
    """Remove the rows that the other rows misclassify [1]_, and repeat [2]_ up to a target accuracy.

    No class is reduced below `n_neighbors` rows. If that floor or `max_removed` allows only some of the
    misclassified rows to be removed, the lowest margin goes first, and then the highest score. Rows that tie
    in both go or stay together.
    Pruning helps with noisy labels, and often lowers accuracy on clean data: measure it with `compare`.

    Parameters
    ----------
    n_neighbors : int, default=3
        The number of neighbors that vote on each row. A row never votes on itself.
    target_accuracy : float, default=0.9
        Stop once this fraction of the remaining rows is classified correctly. With 0, nothing is removed.
    max_removed : float, default=0.5
        The largest fraction of the rows that may be removed.
    max_rounds : int or None, default=None
        One round with `target_accuracy=1` is Wilson's editing.
    metric : {"euclidean", "cosine", "manhattan", "hamming", "jaccard"}, default="euclidean"
    n_jobs : int, default=-1
        The number of threads; -1 uses every core.

    Attributes
    ----------
    sample_indices_ : ndarray of shape (n_samples_new,)
        The positions of the kept rows, in ascending order.
    removed_in_ : ndarray of shape (n_samples,)
        The round, from 1, in which each row was removed, or 0 if it is kept.
    suspects_ : DataFrame
        Each row that was misclassified in any round, under its index label in `X` or its position, sorted by
        lowest `margin` and then highest `score`. `label` is its class. `voted` and `margin` are from its last
        misclassification: the margin is the votes for the label less those for the class voted, over
        `n_neighbors`. `round` is that of its removal, and missing if it is kept. `score`, from 0 to 1,
        measures how strongly its 64 nearest rows of `X` contradict its label.
    history_ : DataFrame
        For each `round`: the `rows` at its start, their `accuracy`, and how many were `wrong`, `removed`
        and `held_by_floor`. This accuracy guides the pruning, so it is optimistically biased.
    stop_reason_ : {"nothing_wrong", "target_accuracy", "max_removed", "class_floor", "max_rounds"}

    References
    ----------
    .. [1] Wilson (1972). Asymptotic properties of nearest neighbor rules using edited data. IEEE Trans.
       Systems, Man, and Cybernetics 2(3), 408-421.
    .. [2] Tomek (1976). An experiment with the edited nearest-neighbor rule. IEEE Trans. Systems, Man, and
       Cybernetics 6(6), 448-452.

    Examples
    --------
    >>> pruner = OutlierPruner()
    >>> X, y = pruner.fit_resample([[0], [1], [2], [3], [4], [10], [11], [12]], list("aabaabbb"))
    >>> pruner.suspects_.round(2)
      label voted  margin  round  score
    2     b     a    -1.0      1   0.79
    """

    _stored_fields: ClassVar[dict[str, str]] = {
        "kept": "sample_indices_",
        "removed_in": "removed_in_",
        "suspects": "suspects_",
        "history": "history_",
        "stop_reason": "stop_reason_",
    }

    def __init__(
        self,
        n_neighbors: int = 3,
        *,
        target_accuracy: float = 0.9,
        max_removed: float = 0.5,
        max_rounds: int | None = None,
        metric: str = "euclidean",
        n_jobs: int | None = -1,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.target_accuracy = target_accuracy
        self.max_removed = max_removed
        self.max_rounds = max_rounds
        self.metric = metric
        self.n_jobs = n_jobs

    def fit(self, X: Matrix, y: ArrayLike) -> Self:
        """Find the rows to remove from `X`, of shape (n_samples, n_features), and return self."""
        check_fraction("target_accuracy", self.target_accuracy)
        check_fraction("max_removed", self.max_removed)
        if self.max_rounds is not None:
            check_count("max_rounds", self.max_rounds)
        rows, classes, class_codes = self._validate_input(X, y)
        index = NeighborIndex(rows, self.metric, self.n_jobs)
        compute_scores = partial(compute_suspect_scores, index, class_codes)
        last_errors = self._run_rounds(index, class_codes, compute_scores)
        self.sample_indices_ = np.flatnonzero(self.removed_in_ == 0)
        row_labels = X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(len(class_codes))
        self._make_suspects = partial(
            _make_suspect_table,
            classes,
            class_codes,
            last_errors,
            self.removed_in_,
            row_labels,
            compute_scores,
        )
        self.__dict__.pop("suspects_", None)
        return self

    def fit_resample(self, X: Matrix, y: ArrayLike) -> tuple[Matrix, Matrix]:
        """Return the kept rows and their labels, in the input's container types. Lists give arrays."""
        kept_rows = self.fit(X, y).sample_indices_
        rows = np.asarray(X) if isinstance(X, list | tuple) else X
        return take_rows(rows, kept_rows), take_labels(y, kept_rows)

    @cached_property
    def suspects_(self) -> pd.DataFrame:
        """The misclassified rows. Their scores take another search, which cross-validation never needs."""
        suspects = self._make_suspects()
        self.__dict__.pop("_make_suspects", None)  # Releases the index.
        return suspects

    def _run_rounds(
        self, index: NeighborIndex, class_codes: Ints, compute_scores: _ScoreFunction
    ) -> LeaveOneOutVotes:
        """Set `removed_in_`, `history_` and `stop_reason_`. Return each row's last wrong vote, if any."""
        row_count = len(class_codes)
        k = int(self.n_neighbors)
        quota = int(self.max_removed * row_count + 1e-9)  # 0.29 × 100 is just under 29.
        is_single_round = self.max_rounds == 1 or self.target_accuracy == 0 or quota == 0
        classifier = IncrementalLeaveOneOut(index, class_codes, k, use_cache=not is_single_round)
        removal_rounds = np.zeros(row_count, np.int64)
        last_errors = LeaveOneOutVotes(class_codes.copy(), np.zeros(row_count))
        history = []
        for round_number in itertools.count(1):
            kept_mask = removal_rounds == 0
            kept_count = int(kept_mask.sum())
            votes = classifier.classify_rows(kept_mask)
            wrong_rows = np.flatnonzero(kept_mask & (votes.predicted_codes != class_codes))
            last_errors.predicted_codes[wrong_rows] = votes.predicted_codes[wrong_rows]
            last_errors.margins[wrong_rows] = votes.margins[wrong_rows]
            accuracy = (kept_count - len(wrong_rows)) / kept_count
            record = _RoundRecord(round_number, kept_count, accuracy, len(wrong_rows))
            if accuracy >= self.target_accuracy * (1 - RELATIVE_TOLERANCE):
                history.append(record)
                stop_reason = "target_accuracy" if record.wrong else "nothing_wrong"
                break
            class_quotas = np.bincount(class_codes[kept_mask]) - k
            select = partial(_select_within_quota, margins=votes.margins, compute_scores=compute_scores)
            removable = select(wrong_rows, class_codes[wrong_rows], class_quotas)
            removed = select(removable, np.zeros_like(removable), np.array([quota]))
            removal_rounds[removed] = round_number
            quota -= len(removed)
            history.append(record._replace(removed=len(removed), held_by_floor=record.wrong - len(removable)))
            if stop_reason := self._get_reached_limit(history[-1], quota):
                break
        columns = map(np.array, zip(*history, strict=True))  # pandas converts a list of records slowly.
        self.history_ = pd.DataFrame(dict(zip(_RoundRecord._fields, columns, strict=True)), copy=False)
        self.removed_in_ = removal_rounds
        self.stop_reason_ = stop_reason
        return last_errors

    def _get_reached_limit(self, record: _RoundRecord, quota: int) -> str:
        """Return the `stop_reason_` after a round of removals, or "" to continue."""
        if record.held_by_floor == record.wrong:
            return "class_floor"
        if quota == 0 or record.removed + record.held_by_floor < record.wrong:
            return "max_removed"
        return "max_rounds" if record.round == self.max_rounds else ""


def _rank_values(values: Floats) -> Ints:
    """Return dense ranks from 0, lowest value first. Tied values have one rank."""
    unique_values, inverse = np.unique(values, return_inverse=True)
    steps = np.diff(unique_values, prepend=unique_values[:1]) > RELATIVE_TOLERANCE
    return np.cumsum(steps, dtype=np.int64)[inverse]


def _rank_suspects(margins: Floats, scores: Floats) -> Ints:
    """Return dense ranks from 0, by lowest margin and then highest score."""
    keys = _rank_values(margins) * len(scores) + _rank_values(-scores)
    return np.unique(keys, return_inverse=True)[1]


def _select_within_quota(
    rows: Ints, groups: Ints, quotas: Ints, margins: Floats, compute_scores: _ScoreFunction
) -> Ints:
    """Return at most `quotas[group]` of each group's `rows`, worst first, with no tie split."""
    row_quotas = quotas[groups]
    selected_mask = np.bincount(groups)[groups] <= row_quotas
    ranked_mask = ~selected_mask & (row_quotas > 0)
    if ranked_mask.any():
        group_keys = groups[ranked_mask] * len(rows)
        ranked_rows = rows[ranked_mask]
        keys = group_keys + _rank_suspects(margins[ranked_rows], compute_scores(ranked_rows))
        sorted_keys = np.sort(keys)
        cumulative_counts = sorted_keys.searchsorted(keys, "right") - sorted_keys.searchsorted(group_keys)
        selected_mask[ranked_mask] = cumulative_counts <= row_quotas[ranked_mask]
    return rows[selected_mask]


def _make_suspect_table(
    classes: Array,
    class_codes: Ints,
    last_errors: LeaveOneOutVotes,
    removal_rounds: Ints,
    row_labels: pd.Index,
    compute_scores: _ScoreFunction,
) -> pd.DataFrame:
    rows = np.flatnonzero(last_errors.predicted_codes != class_codes)
    scores = compute_scores(rows)
    order = _rank_suspects(last_errors.margins[rows], scores).argsort(kind="stable")
    rows = rows[order]
    columns = {
        "label": classes[class_codes[rows]],
        "voted": classes[last_errors.predicted_codes[rows]],
        "margin": last_errors.margins[rows].round(12) + 0.0,  # Removes rounding noise and the sign of -0.
        "round": pd.arrays.IntegerArray(removal_rounds[rows], removal_rounds[rows] == 0),
        "score": scores[order].round(12),
    }
    return pd.DataFrame(columns, index=row_labels.take(rows), copy=False)
