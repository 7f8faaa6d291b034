"""The neighbors of every test row of a cross-validation, from which any vote can be counted."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, cast

import numpy as np

from knnkit.evaluation.fold_cache import FoldSearch, make_search_cache_key
from knnkit.recipe import Recipe
from knnkit.scoring import Scorer, encode_test_labels
from knnkit.search.neighbor_counts import NeighborCounts
from knnkit.utils.arrays import Array, Floats, Ints
from knnkit.voting import (
    ClassWeight,
    VoteConfig,
    check_weights,
    compute_class_weights,
    make_vote_config,
    predict_class_codes,
    predict_probabilities,
)


class Vote(NamedTuple):
    """The parameters of `Recipe` that can change without a new search, apart from `n_neighbors`."""

    weights: str = "uniform"
    temperature: float = 1.0
    class_weight: ClassWeight = None

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Return the vote that `recipe` uses."""
        return cls(recipe.weights, recipe.temperature, cast(ClassWeight, recipe.class_weight))


@dataclass(frozen=True, eq=False)
class FoldNeighbors:
    """The neighbors of one fold's test rows. It holds no training rows, so it is cheap to pickle."""

    counts: NeighborCounts
    classes: Array  # Of all folds together. Results are codes into this array.
    class_codes: Ints  # The code of each class that this fold's classifier has.
    class_sizes: Ints  # The number of that classifier's training rows in each of them.
    metric: str
    n_jobs: int | None
    fit_seconds: float
    search_seconds: float

    @classmethod
    def from_search(cls, search: FoldSearch, classes: Array) -> Self:
        """Extract what a vote needs from a fitted recipe and its search."""
        model = search.model
        return cls(
            search.neighbors,
            classes,
            encode_test_labels(model.classes_, classes)[1],
            model.classifier_.class_sizes_,
            model.metric_,
            model.n_jobs,
            search.fit_seconds,
            search.search_seconds,
        )

    def make_vote_config(self, vote: Vote) -> VoteConfig:
        """Return `vote` in the form that `knnkit.voting` takes for this fold's classifier."""
        check_weights(vote.weights, self.metric, vote.temperature)
        class_sizes = np.zeros(len(self.classes), np.int64)
        class_sizes[self.class_codes] = self.class_sizes
        class_weights = compute_class_weights(vote.class_weight, self.classes, class_sizes)[self.class_codes]
        return make_vote_config(self.class_sizes, vote.weights, class_weights, vote.temperature)

    def predict_codes(self, ks: Sequence[int], vote: Vote) -> Ints:
        """Return class codes, with shape (len(ks), n_test_rows)."""
        self._check_k(max(ks))
        codes = predict_class_codes(self.counts, ks, self.make_vote_config(vote), self.n_jobs)
        return codes if len(self.class_codes) == len(self.classes) else self.class_codes[codes]

    def predict_probabilities(self, k: int, vote: Vote) -> Floats:
        """Return probabilities, with shape (n_test_rows, n_classes)."""
        self._check_k(k)
        probabilities = predict_probabilities(self.counts, k, self.make_vote_config(vote), self.n_jobs)
        return expand_probabilities(probabilities, self.class_codes, len(self.classes))

    def predict(self, k: int, vote: Vote, probabilities: bool) -> Array:
        """Return class codes of shape (n_test_rows,), or probabilities."""
        return self.predict_probabilities(k, vote) if probabilities else self.predict_codes([int(k)], vote)[0]

    def _check_k(self, k: int) -> None:
        if k > self.counts.k:
            raise ValueError(
                f"n_neighbors must be at most {self.counts.k}, the number of training rows that the search "
                f"could return, got n_neighbors={k}."
            )


@dataclass(frozen=True, eq=False)
class CrossValidatedNeighbors:
    """One search per fold. Results list the test rows fold after fold, as `CrossValidator.y_true` does."""

    folds: list[FoldNeighbors]
    search_keys: list[Hashable] = field(default_factory=list)
    models: list[Recipe] = field(default_factory=list)  # Each fold's fitted recipe, after `search` only.

    @property
    def max_k(self) -> int:
        """The largest k that every fold can answer."""
        return min(fold.counts.k for fold in self.folds)

    @property
    def fit_seconds(self) -> float:
        """The time to fit the recipe in all folds, as if no step were shared."""
        return sum(fold.fit_seconds for fold in self.folds)

    @property
    def search_seconds(self) -> float:
        """The time to transform the test rows and find their neighbors, in all folds."""
        return sum(fold.search_seconds for fold in self.folds)

    def can_answer(self, recipe: Recipe | Sequence[Recipe]) -> bool:
        """Return whether `recipe`, or a recipe per fold, differs from the searched one only in its vote."""
        recipes = [recipe] if isinstance(recipe, Recipe) else recipe
        search_keys = [make_search_cache_key(each) for each in recipes]
        return search_keys == self.search_keys and max(each.n_neighbors for each in recipes) <= self.max_k

    def predict(self, recipe: Recipe | Sequence[Recipe], probabilities: bool = False) -> Array:
        """Return class codes, or probabilities, under the k and vote of `recipe` or of a recipe per fold."""
        recipes = [recipe] * len(self.folds) if isinstance(recipe, Recipe) else recipe
        return np.concatenate(
            [
                fold.predict(each.n_neighbors, Vote.from_recipe(each), probabilities)
                for fold, each in zip(self.folds, recipes, strict=True)
            ]
        )

    def predict_codes(self, ks: Sequence[int], vote: Vote) -> Ints:
        """Return class codes, with shape (len(ks), n_test_rows)."""
        fold_codes = [fold.predict_codes(ks, vote) for fold in self.folds]
        return fold_codes[0] if len(fold_codes) == 1 else np.concatenate(fold_codes, axis=1)

    def predict_probabilities(self, k: int, vote: Vote) -> Floats:
        """Return probabilities, with shape (n_test_rows, n_classes)."""
        return np.concatenate([fold.predict_probabilities(k, vote) for fold in self.folds])

    def predict_for(self, scorer: Scorer, k: int, vote: Vote) -> Array:
        """Return the kind of predictions that `scorer` takes: class codes or probabilities."""
        return np.concatenate([fold.predict(k, vote, scorer.needs_probabilities) for fold in self.folds])

    def compute_scores(self, scorer: Scorer, ks: Sequence[int], vote: Vote) -> Floats:
        """Return the score of each k, with shape (len(ks),)."""
        if scorer.needs_probabilities:
            return np.array([scorer.compute_score(self.predict_probabilities(k, vote)) for k in ks])
        return scorer.compute_scores(self.predict_codes(ks, vote))


def expand_probabilities(probabilities: Floats, class_codes: Ints, class_count: int) -> Floats:
    """Return `probabilities`, whose columns are `class_codes`, with zeros for the other classes."""
    expanded = np.zeros((len(probabilities), class_count))
    expanded[:, class_codes] = probabilities
    return expanded
