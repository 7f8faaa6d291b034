"""The search over subsets: which column to add or remove, and when to stop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from knnkit.kernels.metrics import METRICS, Metric
from knnkit.kernels.ties import is_tied
from knnkit.selection.leave_one_out import LeaveOneOutEvaluator, Subset
from knnkit.selection.objectives import Objective, compute_mean_margin
from knnkit.utils.arrays import Floats, Ints

MAX_STEPS_WITHOUT_GAIN = 3
_SCORE_TOLERANCE = 1e-13  # A mean margin may cancel to about 0, where a relative test finds no tie.

type Action = Literal["fix", "add", "remove"]


class SelectionStep(NamedTuple):
    """A column that was fixed, added or removed, and the resulting subset."""

    action: Action
    column: int
    subset: Subset
    score: float
    standard_error: float


@dataclass
class SequentialSearch:
    """Sequential forward selection. `objective` is built in, or returns the score of one subset."""

    evaluator: LeaveOneOutEvaluator
    metric: Metric
    objective: Objective | Callable[[Subset], float]
    fixed_columns: Subset
    is_floating: bool

    def generate_steps(self, target_size: int | None) -> Iterator[SelectionStep]:
        """Yield steps up to `target_size` columns or, if None, until more columns bring no gain."""
        best_by_size: dict[int, SelectionStep] = {}
        subset: Subset = ()
        while len(subset) < (target_size or self.evaluator.column_count):
            addition = self._find_addition(subset)
            step: SelectionStep | None = addition
            while step:
                yield step
                record_if_best(best_by_size, step)
                subset = step.subset
                step = self._find_removal(subset, addition.column, best_by_size) if self.is_floating else None
            eligible_steps = [step for size, step in best_by_size.items() if size >= len(self.fixed_columns)]
            if target_size is None and eligible_steps:
                best_size = len(_find_best_step(eligible_steps).subset)
                if len(subset) >= best_size + MAX_STEPS_WITHOUT_GAIN:
                    return

    def _find_addition(self, subset: Subset) -> SelectionStep:
        if len(subset) < len(self.fixed_columns):
            return self._make_step("fix", subset, self.fixed_columns[len(subset)])
        columns = np.setdiff1d(np.arange(self.evaluator.column_count), subset)
        # The cosine of one column is only its sign.
        metric = METRICS["euclidean"] if not subset and self.metric.geometry == "sphere" else self.metric
        scores, standard_errors = self._score_candidates(subset, columns, metric)
        best_indices = _find_best_indices(scores)
        if len(best_indices) > 1:
            margins = self._compute_margins(subset, columns[best_indices], metric)
            best_indices = best_indices[_find_best_indices(margins)]
        index = best_indices[0]
        column = int(columns[index])
        if metric is not self.metric and isinstance(self.objective, Objective):
            return self._make_step("add", subset, column)  # Reports the score under the user's metric.
        return SelectionStep(
            "add", column, (*subset, column), float(scores[index]), float(standard_errors[index])
        )

    def _find_removal(
        self, subset: Subset, added_column: int, best_by_size: dict[int, SelectionStep]
    ) -> SelectionStep | None:
        """Return the best removal, if it leaves the best subset of its size so far."""
        columns = sorted(set(subset) - {added_column, *self.fixed_columns})
        if len(subset) < 3 or not columns:
            return None
        remainders = [tuple(other for other in subset[:-1] if other != column) for column in columns]
        steps = [self._make_step("remove", remainder, added_column) for remainder in remainders]
        best_indices = _find_best_indices(np.array([step.score for step in steps]))
        if not _is_better(steps[best_indices[0]].score, best_by_size[len(subset) - 1].score):
            return None
        if len(best_indices) > 1:
            margins = [
                self._compute_margins(remainders[index], np.array([added_column]), self.metric)
                for index in best_indices
            ]
            best_indices = best_indices[_find_best_indices(np.concatenate(margins))]
        return steps[best_indices[0]]._replace(column=columns[best_indices[0]])

    def _make_step(self, action: Action, subset: Subset, column: int) -> SelectionStep:
        scores, standard_errors = self._score_candidates(subset, np.array([column]), self.metric)
        return SelectionStep(action, column, (*subset, column), float(scores[0]), float(standard_errors[0]))

    def _score_candidates(self, subset: Subset, columns: Ints, metric: Metric) -> tuple[Floats, Floats]:
        if isinstance(self.objective, Objective):
            return self.evaluator.race_candidates(subset, columns, metric, self.objective)
        scores = np.zeros(len(columns))
        for index, column in enumerate(columns):
            scores[index] = self.objective((*subset, column))
            self.evaluator.report_progress()
        return scores, np.zeros(len(columns))

    def _compute_margins(self, subset: Subset, columns: Ints, metric: Metric) -> Floats:
        return compute_mean_margin(self.evaluator.compute_sums(subset, columns, metric, with_margins=True))[0]


def record_if_best(best_by_size: dict[int, SelectionStep], step: SelectionStep) -> None:
    """Store `step` if it is the first to reach the highest score of its subset size."""
    size = len(step.subset)
    if size not in best_by_size or _is_better(step.score, best_by_size[size].score):
        best_by_size[size] = step


def select_by_standard_error(best_by_size: dict[int, SelectionStep]) -> SelectionStep:
    """Return the smallest subset within one standard error of the highest score."""
    best_step = _find_best_step(list(best_by_size.values()))
    threshold = best_step.score - best_step.standard_error
    return next(step for step in best_by_size.values() if not _is_better(threshold, step.score))


def _find_best_step(steps: list[SelectionStep]) -> SelectionStep:
    return steps[_find_best_indices(np.array([step.score for step in steps]))[0]]


def _is_better(score: float, other_score: float) -> bool:
    return score > other_score and not is_tied(score, other_score, _SCORE_TOLERANCE)


def _find_best_indices(scores: Floats) -> Ints:
    best_score = scores.max()
    return np.flatnonzero([is_tied(score, best_score, _SCORE_TOLERANCE) for score in scores.tolist()])
