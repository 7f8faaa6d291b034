"""Scores candidate recipes on the same folds. One neighbor search per fold serves every k and vote."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knnkit.evaluation import CrossValidator, Vote
from knnkit.evaluation.neighbors import CrossValidatedNeighbors
from knnkit.recipe import Recipe
from knnkit.recipe.steps import StepArgument
from knnkit.scoring import Scorer
from knnkit.utils.arrays import Array, Floats
from knnkit.voting import ClassWeight

KS = (1, 3, 5, 7, 9, 13, 17, 25, 35, 49)
LARGE_KS = (69, 99, 139, 199)
# A weight of w on the positive class is a decision threshold of 1 / (1 + w).
_POSITIVE_WEIGHTS = (1.4, 2.0, 3.0, 4.5, 7.0, 10.0)
_COSINE_TEMPERATURE = 0.05  # Cosine distances are at most 2.
_SCORE_DIGITS = 10  # Further digits of a score could depend on the order of the classes.


class Search(NamedTuple):
    """The parameters of `Recipe` that decide which rows are neighbors."""

    normalize: str
    metric: str
    select: StepArgument = None
    learn_metric: str | None = None
    bootstrap: int | None = None

    def has_step(self) -> bool:
        """Return whether the recipe has an optional step."""
        return self != Search(self.normalize, self.metric)


class Candidate(NamedTuple):
    """A recipe with its cross-validated score, which may cover only the first folds."""

    stage: str
    search: Search
    n_neighbors: int
    vote: Vote
    score: float
    smoothed_score: float
    fold_scores: Floats  # Shape (fold_count,). Also smoothed, and 0 where the score is undefined.
    neighbors: CrossValidatedNeighbors

    @property
    def fold_count(self) -> int:
        """The number of folds that `score` covers."""
        return len(self.neighbors.folds)

    def make_recipe(self, n_jobs: int | None) -> Recipe:
        """Return the candidate as an unfitted `Recipe`."""
        return Recipe(
            **self.search._asdict(), **self.vote._asdict(), n_neighbors=self.n_neighbors, n_jobs=n_jobs
        )


class CandidateEvaluator:
    """Evaluates searches under every vote, and keeps the latest `candidates` of each search."""

    def __init__(self, validator: CrossValidator, scoring: str, n_jobs: int | None) -> None:
        self.validator = validator
        self.scoring = scoring
        self.n_jobs = n_jobs
        self.make_scorer().check_defined()
        self._fold_scorers = [
            Scorer(scoring, y_true, validator.class_sizes)
            for y_true in np.split(validator.y_true, validator.fold_stops[:-1])
        ]
        self.class_weights = self._list_class_weights()
        self.max_k = max(1, min(len(fold.train) for fold in validator.folds) // 2)
        self.candidates: dict[Search, list[Candidate]] = {}
        self.fit_errors: dict[str, str] = {}  # For each stage, the first error of a recipe that failed.

    def evaluate(
        self, stage: str, searches: Sequence[Search], ks: Sequence[int], fold_count: int | None = None
    ) -> list[Candidate]:
        """Return a candidate for each search, vote and k, scored on the first `fold_count` folds."""
        ks = [k for k in ks if k <= self.max_k]
        results = self.validator.search_many(list(map(self._make_recipe, searches)), ks[-1], fold_count)
        candidates = []
        for search, neighbors in zip(searches, results, strict=True):
            if isinstance(neighbors, ValueError):
                self.fit_errors.setdefault(stage, str(neighbors))
                continue
            votes = self._list_votes(search)
            scores = np.array([self._compute_scores(neighbors, ks, vote) for vote in votes])
            smoothed = _smooth_scores(scores)
            # At k = 1 the weightings mostly coincide, and the plainest should then win.
            is_equivalent = (scores[:, 0] == scores[0, 0]).all(axis=1)
            smoothed[is_equivalent, 0] = smoothed[is_equivalent, 0].max(axis=0)
            self.candidates[search] = [
                Candidate(
                    stage,
                    search,
                    ks[k_index],
                    votes[vote_index],
                    float(scores[vote_index, k_index, 0]),
                    float(smoothed[vote_index, k_index, 0]),
                    smoothed[vote_index, k_index, 1:],
                    neighbors,
                )
                for vote_index, k_index in np.ndindex(scores.shape[:2])
            ]
            candidates += self.candidates[search]
        return candidates

    def select_per_fold(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Return, for each fold, the candidate with the best score on the other folds."""
        if len(self.validator.folds) == 1:
            return [select_best(candidates)]
        fold_scores = np.array([candidate.fold_scores for candidate in candidates])
        other_scores = (fold_scores.sum(axis=1, keepdims=True) - fold_scores).round(_SCORE_DIGITS)
        return [candidates[index] for index in other_scores.argmax(axis=0)]

    def fit_first_fold(self, search: Search) -> Recipe:
        """Return the recipe of `search`, fitted to the first fold's training rows."""
        return self.validator.get_fold(0).fit(self._make_recipe(search))

    def make_scorer(self, fold_count: int | None = None) -> Scorer:
        """Return the scorer of all test rows, or of those in the first `fold_count` folds."""
        return self.validator.make_scorer(self.scoring, fold_count)

    def count_rows(self, fold_count: int) -> int:
        """Return the number of test rows in the first `fold_count` folds."""
        return int(self.validator.fold_stops[fold_count - 1])

    def _make_recipe(self, search: Search) -> Recipe:
        return Recipe(**search._asdict(), n_neighbors=1, n_jobs=self.n_jobs)

    def _compute_scores(self, neighbors: CrossValidatedNeighbors, ks: Sequence[int], vote: Vote) -> Floats:
        """Return scores of shape (len(ks), 1 + fold_count): of the folds together, and then of each."""
        scorer = self.make_scorer(len(neighbors.folds))
        if scorer.needs_probabilities:
            predictions = np.array([neighbors.predict_probabilities(k, vote) for k in ks])
        else:
            predictions = neighbors.predict_codes(ks, vote)
        scores = [scorer.compute_scores(predictions)]
        by_fold = np.split(predictions, self.validator.fold_stops[: len(neighbors.folds) - 1], axis=1)
        for fold_index, fold_predictions in enumerate(by_fold):
            scores.append(self._fold_scorers[fold_index].compute_scores(fold_predictions))
        return np.nan_to_num(np.column_stack(scores)).round(_SCORE_DIGITS)

    def _list_votes(self, search: Search) -> list[Vote]:
        """Return the votes to try, the plainest first."""
        votes = [Vote("uniform")]
        if search.learn_metric:
            votes += [Vote("softmax"), Vote("softmax", 0.5), Vote("softmax", 2.0)]
        elif search.metric == "cosine":
            votes += [Vote("squared"), Vote("similarity"), Vote("softmax", _COSINE_TEMPERATURE)]
        else:
            votes += [Vote("distance"), Vote("squared")]
        return [vote._replace(class_weight=weights) for weights in self.class_weights for vote in votes]

    def _list_class_weights(self) -> list[ClassWeight]:
        classes = self.validator.classes.tolist()
        if self.scoring == "balanced_accuracy":
            return [None, "balanced"]
        if self.scoring not in ("f1", "f1_macro"):
            return [None]
        sizes = self.validator.class_sizes
        if len(classes) == 2:
            rare_class = classes[int(sizes[1] <= sizes[0])]
            return [None, *({rare_class: weight} for weight in _POSITIVE_WEIGHTS)]
        half_balanced = np.sqrt(sizes.max() / sizes).round(2).tolist()
        return [None, dict(zip(classes, half_balanced, strict=True)), "balanced"]


def select_best(candidates: Sequence[Candidate]) -> Candidate:
    """Return the candidate with the highest smoothed score. On a tie, the first one is the plainest."""
    return max(candidates, key=lambda candidate: candidate.smoothed_score)


def predict_folds(candidates: Sequence[Candidate], scorer: Scorer) -> Array:
    """Return the predictions that `scorer` takes, with `candidates[i]` predicting fold `i`."""
    return np.concatenate(
        [
            candidate.neighbors.folds[index].predict(
                candidate.n_neighbors, candidate.vote, scorer.needs_probabilities
            )
            for index, candidate in enumerate(candidates)
        ]
    )


def _smooth_scores(scores: Floats) -> Floats:
    """Average each score with those of the adjacent k, along axis 1, so that no lucky spike wins."""
    padded = np.concatenate([scores[:, :1], scores, scores[:, -1:]], axis=1)
    return (scores / 2 + (padded[:, :-2] + padded[:, 2:]) / 4).round(_SCORE_DIGITS)
