"""Scores recipes through a `CrossValidator`, and caches what a change of k or weighting can reuse."""

import copy
import functools
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple
from weakref import WeakSet

import numpy as np
import pandas as pd

from knnkit.evaluation import CrossValidator, Vote
from knnkit.evaluation.cross_validator import DEFAULT_FOLD_COUNT
from knnkit.evaluation.neighbors import CrossValidatedNeighbors
from knnkit.io import format_labels, get_schema
from knnkit.preprocessing import infer_table_types
from knnkit.recipe import Recipe
from knnkit.scoring import Interval, Scorer
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.utils.indexing import take_rows
from knnkit.validation import check_count
from knnkit.voting import WEIGHTINGS
from knnkit.widgets.source import DataSource

MAX_CURVE_POINTS = 30
MAX_PROBABILITY_CURVE_POINTS = 12  # Each point of such a curve sorts the probabilities of every class.


class FoldChoices(NamedTuple):
    """The recipe that `AutoKNN(scoring=scoring)` chose in each fold."""

    scoring: str
    recipes: list[Recipe]


class Settings(NamedTuple):
    """What to evaluate. With `fold_choices`, `recipe` is only what the controls show."""

    recipe: Recipe
    scoring: str
    fold_choices: FoldChoices | None = None

    @property
    def scored_recipes(self) -> Recipe | list[Recipe]:
        return self.recipe if self.fold_choices is None else self.fold_choices.recipes


@dataclass(eq=False)
class ScoreCurves:
    """One search's score as a function of k, cached per vote."""

    neighbors: CrossValidatedNeighbors
    scorer: Scorer
    _scores: dict[str, Floats] = field(default_factory=dict)

    @functools.cached_property
    def ks(self) -> Ints:
        max_k = self.neighbors.max_k
        point_count = MAX_PROBABILITY_CURVE_POINTS if self.scorer.needs_probabilities else MAX_CURVE_POINTS
        if max_k <= point_count:
            return np.arange(1, max_k + 1)
        return np.unique(np.geomspace(1, max_k, point_count).round().astype(np.int64))

    def compute_scores(self, vote: Vote) -> Floats:
        """Return the score at each of `ks`."""
        key = repr(vote)  # A dict of class weights is not hashable.
        if key not in self._scores:
            self._scores[key] = self.neighbors.compute_scores(self.scorer, self.ks.tolist(), vote)
        return self._scores[key]

    def compute_lowest_interval(self, vote: Vote) -> Interval:
        """Return the interval of the lowest score on the curve, which is usually the widest."""
        k = int(self.ks[self.compute_scores(vote).argmin()])
        return self.scorer.compute_interval(self.neighbors.predict_for(self.scorer, k, vote))


class EvaluationResult:
    """The outcome of some `Settings`. Arrays list the scored rows in their original order.

    Attributes
    ----------
    recipe : Recipe
    score : Interval
    y_true, y_pred : arrays of shape (n_rows,)
        Indices into `Evaluator.labels`.
    wrong : boolean array of shape (n_rows,)
    probabilities : array of shape (n_rows, n_classes)
    """

    def __init__(self, settings: Settings, curves: ScoreCurves, y_true: Ints, row_order: Ints) -> None:
        self.settings = settings
        self.recipe = settings.recipe
        self.curves = curves
        self.neighbors = curves.neighbors
        self._row_order = row_order
        codes = self.neighbors.predict(settings.scored_recipes)
        self.y_true = y_true
        self.y_pred = codes[row_order]
        self.wrong = self.y_pred != y_true
        needs_probabilities = curves.scorer.needs_probabilities
        self.score = curves.scorer.compute_interval(
            self._fold_probabilities if needs_probabilities else codes
        )

    @property
    def probabilities(self) -> Floats:
        return self._fold_probabilities[self._row_order]

    def get_fold_model(self, fold_index: int) -> Recipe:
        """Return one fold's fitted recipe, with the k and the vote that this result used in that fold."""
        recipes = self.settings.scored_recipes
        recipe = recipes if isinstance(recipes, Recipe) else recipes[fold_index]
        model = copy.copy(self.neighbors.models[fold_index])
        return model.set_params(n_neighbors=recipe.n_neighbors, **Vote.from_recipe(recipe)._asdict())

    def get_votes(self) -> list[Vote]:
        """Return a vote for each weighting that the metric allows. Softmax is included only if selected."""
        excluded = set()
        if any(fold.metric != "cosine" for fold in self.neighbors.folds):
            excluded.add("similarity")
        if self.recipe.weights != "softmax":
            excluded.add("softmax")
        vote = Vote.from_recipe(self.recipe)
        return [vote._replace(weights=name) for name in WEIGHTINGS if name not in excluded]

    def tabulate_scores(self) -> pd.DataFrame:
        """Return the score by weighting and k, in the format of `sweep`."""
        tables = [
            pd.DataFrame({"weights": vote.weights, "k": self.curves.ks}).assign(
                **{self.settings.scoring: self.curves.compute_scores(vote)}
            )
            for vote in self.get_votes()
        ]
        return pd.concat(tables, ignore_index=True)

    @functools.cached_property
    def _fold_probabilities(self) -> Floats:
        return self.neighbors.predict(self.settings.scored_recipes, probabilities=True)


class Evaluator:
    """Evaluates `Settings` on the test rows of `source` or, if it has none, by cross-validation.

    Attributes
    ----------
    scored : LabeledRows
        The test rows, or the training rows.
    scored_rows, y_true : arrays of shape (n_rows,)
        The sorted positions in `scored` of the rows that have a label, and their indices into `labels`.
    labels, class_names
        Each class's label, and its spelling in the file.
    """

    _instances: ClassVar[WeakSet[Evaluator]] = WeakSet()
    # `_create_validator` resets these for each seed.
    validator: CrossValidator
    _seed: int
    _row_order: Ints  # Sorts the validator's fold-by-fold results by row.
    _curves: ScoreCurves | None
    _default_curves: ScoreCurves | None

    def __init__(self, source: DataSource, max_k: int) -> None:
        # Running a cell again leaves its previous panel alive, which would keep its fitted steps.
        for evaluator in self._instances:
            evaluator.validator.clear_cache()
        self.source = source
        self.scored = source.test or source.train
        row_count = source.train.X.shape[0]
        if source.test is None and row_count < 2:
            raise ValueError(f"data must have at least 2 rows to cross-validate, got n_samples={row_count}.")
        self.cv = min(DEFAULT_FOLD_COUNT, max(row_count, 2))
        self._create_validator(0)
        self._instances.add(self)
        self.scored_rows = self.validator.test_rows[self._row_order]
        self.y_true = self.validator.y_true[self._row_order]
        self.labels = pd.Series(self.validator.labels).to_numpy()
        self.class_names = format_labels(np.array(self.validator.labels, object), get_schema(source.train.X))
        self.max_k = min(check_count("max_k", max_k), *(len(fold.train) for fold in self.validator.folds))

    def set_random_state(self, random_state: object) -> None:
        """Make the folds follow a recipe's seed, as those of `knn` do."""
        seed = check_count("random_state", random_state, 0)
        if seed != self._seed and self.source.test is None:
            self._create_validator(seed)

    def count_encoded_columns(self) -> int:
        """Return the smallest number of encoded columns in any fold. A fold may lack a rare category."""
        folds = map(self.validator.get_fold, range(len(self.validator.folds)))
        return min(fold.fit(Recipe(n_neighbors=1)).classifier_.n_features_in_ for fold in folds)

    def is_cached(self, settings: Settings) -> bool:
        """Return whether `evaluate` would only count votes."""
        is_same_scoring = self._curves is not None and self._curves.scorer.scoring == settings.scoring
        return is_same_scoring and self._has_neighbors(settings)

    def evaluate(self, settings: Settings) -> EvaluationResult:
        """Fit and search as far as `settings` differ from earlier ones, and score the predictions."""
        self.set_random_state(settings.recipe.random_state if settings.fold_choices is None else 0)
        scorer = self.get_scorer(settings.scoring)
        if self._curves is None or not self._has_neighbors(settings):
            self._curves = ScoreCurves(self.validator.search(settings.scored_recipes, self.max_k), scorer)
        elif self._curves.scorer is not scorer:
            self._curves = ScoreCurves(self._curves.neighbors, scorer)
        return EvaluationResult(settings, self._curves, self.y_true, self._row_order)

    def get_scorer(self, scoring: str) -> Scorer:
        if scoring not in self._scorers:
            scorer = self.validator.make_scorer(scoring)
            scorer.check_defined()
            self._scorers[scoring] = scorer
        return self._scorers[scoring]

    def get_default_curves(self, scoring: str) -> ScoreCurves:
        """Return the curves of `Recipe()`."""
        if self._default_curves is None or self._default_curves.scorer.scoring != scoring:
            neighbors = self.validator.search(Recipe(n_neighbors=1, random_state=self._seed), self.max_k)
            self._default_curves = ScoreCurves(neighbors, self.get_scorer(scoring))
        return self._default_curves

    def compute_chance_score(self, scoring: str) -> float:
        """Return the score of always predicting the majority class, or the class frequencies."""
        if scoring not in self._chance_scores:
            scorer = self.get_scorer(scoring)
            sizes = self.validator.class_sizes
            prediction = sizes / sizes.sum() if scorer.needs_probabilities else sizes.argmax()
            predictions = np.broadcast_to(prediction, (len(self.y_true), *np.shape(prediction)))
            self._chance_scores[scoring] = scorer.compute_score(predictions)
        return self._chance_scores[scoring]

    def compute_score_and_gain(
        self, scoring: str, predictions: Array, baseline: Array
    ) -> tuple[Interval, Interval]:
        """Return the score of `predictions` and its gain over `baseline`. Both are in row order."""
        scorer = self.get_scorer(scoring)
        fold_order = self._row_order.argsort()
        predictions = predictions[fold_order]
        return scorer.compute_interval(predictions), scorer.compute_gain(predictions, baseline[fold_order])

    def take_queries(self, row_indices: Ints) -> Matrix:
        """Return some scored rows, with the column types that the folds' models were fitted on."""
        return take_rows(self._typed_X, self.scored_rows[row_indices])

    def find_fold(self, row_index: int) -> int:
        """Return the index of the fold that tests the scored row `row_index`."""
        return int(self.validator.fold_stops.searchsorted(self._row_order[row_index], "right"))

    @functools.cached_property
    def _typed_X(self) -> Matrix:
        return infer_table_types(self.scored.X) if self.source.test is None else self.scored.X

    def _has_neighbors(self, settings: Settings) -> bool:
        return self._curves is not None and self._curves.neighbors.can_answer(settings.scored_recipes)

    def _create_validator(self, seed: int) -> None:
        self.validator = CrossValidator(**self.source.get_compare_params(), cv=self.cv, random_state=seed)
        self._seed = seed
        self._row_order = self.validator.test_rows.argsort()
        self._scorers: dict[str, Scorer] = {}
        self._chance_scores: dict[str, float] = {}
        self._curves = None
        self._default_curves = None
