"""The `AutoKNN` classifier: it validates the parameters, runs the search, and fits the chosen recipe."""

from collections.abc import Hashable
from numbers import Integral
from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from knnkit.auto.candidates import Candidate, CandidateEvaluator
from knnkit.auto.report import format_report_html, format_report_text
from knnkit.auto.search import StagedSearch, format_class_weight
from knnkit.base import Estimator
from knnkit.evaluation import CrossValidator
from knnkit.evaluation.folds import CV, Seed, check_row_values, order_rows_by_hash
from knnkit.io import FileSchema, get_groups, get_times
from knnkit.recipe import Recipe
from knnkit.recipe.fitting import FittedStep
from knnkit.scoring import SCORINGS
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.utils.indexing import count_rows, take_rows
from knnkit.utils.parallel import get_thread_count
from knnkit.validation import check_choice, check_count, convert_to_pandas, encode_labels, record_columns


class AutoKNN(ClassifierMixin, Estimator):
    """Choose a `Recipe` by cross-validation on the training rows, and keep the evidence.

    The search goes in stages: scaling, metric, a learned metric, and selection or bootstrapping where they
    are likely to help. Each stage tries many values of k and several weightings. It takes whatever `Recipe`
    takes. Folds run through joblib, so `joblib.parallel_config` can distribute them.

    Parameters
    ----------
    scoring : str, default="accuracy"
        Or "balanced_accuracy", "f1" or "f1_macro", which also tune `class_weight`; or "roc_auc",
        "average_precision" or "neg_log_loss".
    cv : int, splitter or list of (train, test), default=5
        An integer gives folds that ignore row order: of whole groups, of blocks of time, or stratified.
        A splitter or a list is used as it is, with no sampling.
    max_rows : int or None, default=5000
        With more rows, the search uses a stratified sample of about this size. A larger sample detects
        smaller gains. The chosen recipe is always fitted to all rows.
    random_state : int, RandomState or None, default=0
        Seeds the sample and the folds.
    n_jobs : int, default=-1
        Threads; -1 is every core.

    Attributes
    ----------
    best_recipe_ : Recipe
        The chosen recipe, fitted to all `n_rows_` rows.
    results_ : DataFrame
        A row per candidate: its `stage` and parameters (`select_k` is the selector's `n_neighbors`); its
        `score` over `rows` rows; that score `smoothed` over the adjacent k; `fit_seconds` and
        `predict_seconds`; and whether it was `chosen`. These scores guided the choice, so the best is
        optimistically biased.
    evidence_ : DataFrame
        A row per technique: the `verdict` ("helped", "hurt", "no evidence", or "not tried" with a `note`),
        the `setting` that was compared `against` another, whether the chosen recipe `used` that setting,
        the `gain` with its 95% interval (`gain_low`, `gain_high`) over `rows` rows, and the `time_ratio`.
    notes_ : list of str
        Sentences on how the folds were made and scored.
    feature_importances_ : Series
        Those of `best_recipe_`, if it learns a metric.

    Examples
    --------
    >>> from knnkit.datasets import load_sample
    >>> model = AutoKNN().fit(*load_sample("wine"))
    >>> model.evidence_.loc["normalization", "verdict"]
    'helped'
    """

    _stored_fields: ClassVar[dict[str, str]] = {
        "recipe": "best_recipe_",
        "results": "results_",
        "evidence": "evidence_",
        "rows_seen": "n_rows_",
        "notes": "notes_",
    }
    _allows_missing = True

    def __init__(
        self,
        *,
        scoring: str = "accuracy",
        cv: CV = 5,
        max_rows: int | None = 5000,
        random_state: Seed = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.scoring = scoring
        self.cv = cv
        self.max_rows = max_rows
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(
        self, X: Matrix, y: ArrayLike, groups: ArrayLike | None = None, times: ArrayLike | None = None
    ) -> Self:
        """Search for a recipe, fit it to all rows, and return self.

        `X` has shape (n_samples, n_features), and the other arguments (n_samples,). Rows with equal `groups`
        share a fold, and `times` gives folds of contiguous times. By default, both are those of the file
        that `X` was read from.
        """
        self.__dict__.pop("best_recipe_", None)  # A failed fit must leave the model unfitted.
        check_choice("scoring", self.scoring, SCORINGS)
        if self.max_rows is not None:
            check_count("max_rows", self.max_rows, 2)
        get_thread_count(self.n_jobs)
        X = convert_to_pandas(X)
        if not hasattr(X, "shape") and hasattr(X, "__array__"):
            X = np.asarray(X)
        classes, codes = encode_labels(y, count_rows(X))
        validator = self._make_validator(X, classes, codes, groups, times)
        evaluator = CandidateEvaluator(validator, self.scoring, self.n_jobs)
        search = StagedSearch(evaluator, FittedStep(X, codes))
        choice = search.run()
        validator.clear_cache()
        recipe = choice.make_recipe(self.n_jobs).fit(X, classes[codes])

        record_columns(self, X, recipe.n_features_in_)
        self.n_rows_ = len(codes)
        self.results_ = _tabulate_candidates(evaluator, choice)
        self.evidence_ = pd.DataFrame(search.effects.values(), pd.Index(search.effects, name="technique"))
        self.notes_ = list(validator.notes)
        if (positive_code := evaluator.make_scorer().positive_code) is not None:
            self.notes_.append(f"The positive class is {validator.labels[positive_code]!r}.")
        self.best_recipe_ = recipe
        return self

    def predict(self, X: Matrix) -> Array:
        """Return the classes, of shape (n_queries,)."""
        return self._get_recipe(X).predict(X)

    def predict_proba(self, X: Matrix) -> Floats:
        """Return the fractions of the vote, of shape (n_queries, n_classes), in the order of `classes_`."""
        return self._get_recipe(X).predict_proba(X)

    def kneighbors(self, X: Matrix, n_neighbors: int | None = None) -> tuple[Floats, Ints]:
        """Return distances and training positions of shape (n_queries, n_neighbors), as `Recipe` does."""
        return self._get_recipe(X).kneighbors(X, n_neighbors)

    def explain_predictions(self, X: Matrix) -> pd.DataFrame:
        """Return a row for each neighbor that votes, as `Recipe.explain_predictions` does."""
        return self._get_recipe(X).explain_predictions(X)

    def report(self) -> str:
        """Return the chosen recipe, and each technique's verdict, gain and cost in time."""
        check_is_fitted(self)
        return format_report_text(self)

    def report_html(self) -> str:
        """Return `report` as escaped HTML. A notebook shows this for a fitted model."""
        check_is_fitted(self)
        return format_report_html(self)

    @property
    def classes_(self) -> Array:
        return self.best_recipe_.classes_

    @property
    def feature_importances_(self) -> pd.Series:
        return self.best_recipe_.feature_importances_

    @property
    def schema_(self) -> FileSchema | None:
        return self.best_recipe_.schema_

    @property
    def layout_(self) -> dict[str, object] | None:
        return self.best_recipe_.layout_

    @property
    def text_columns_(self) -> list[Hashable]:
        return self.best_recipe_.text_columns_

    @property
    def free_text_columns_(self) -> list[Hashable]:
        return self.best_recipe_.free_text_columns_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "best_recipe_")

    def _make_validator(
        self, X: Matrix, classes: Array, codes: Ints, groups: ArrayLike | None, times: ArrayLike | None
    ) -> CrossValidator:
        row_count = len(codes)
        if row_count < 2:
            raise ValueError("X must have at least 2 rows to cross-validate, got n_samples=1.")
        groups = get_groups(X) if groups is None else groups
        times = get_times(X) if times is None else times
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        cv = self.cv
        if isinstance(cv, Integral):
            if self.max_rows is not None and row_count > self.max_rows:
                rows = _draw_stratified_sample(X, codes, self.max_rows, seed)
                X = take_rows(X, rows)
                codes = codes[rows]
                if groups is not None:
                    groups = take_rows(check_row_values("groups", groups, row_count), rows)
                if times is not None:
                    times = take_rows(check_row_values("times", times, row_count), rows)
            cv = min(check_count("cv", cv, 2), len(codes))
        return CrossValidator(X, classes[codes], cv=cv, groups=groups, times=times, random_state=seed)

    def _get_recipe(self, X: Matrix | None) -> Recipe:
        check_is_fitted(self)
        if X is None:
            raise ValueError(
                "X=None (leave-one-out) would be optimistically biased, because the recipe was chosen on the "
                "training rows. Pass other rows, or use knnkit.compare."
            )
        return self.best_recipe_

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        if not self.__sklearn_is_fitted__():
            return super()._repr_mimebundle_(**options)
        return {"text/plain": self.report(), "text/html": self.report_html()}


def _draw_stratified_sample(X: Matrix, codes: Ints, sample_size: int, seed: int) -> Ints:
    """Return the indices of the same fraction of each class, rounded up so that no class is lost."""
    order = order_rows_by_hash(X, codes, seed)
    ranks_in_class = pd.Series(order).groupby(codes[order]).cumcount().to_numpy()
    class_sizes = np.bincount(codes)[codes[order]]
    return np.sort(order[ranks_in_class * len(codes) < class_sizes * sample_size])


def _tabulate_candidates(evaluator: CandidateEvaluator, choice: Candidate) -> pd.DataFrame:
    """Return `results_`, in plain values that can be saved."""
    return pd.DataFrame(
        {
            "stage": candidate.stage,
            "normalize": candidate.search.normalize,
            "select": candidate.search.select is not None,
            "select_k": getattr(candidate.search.select, "n_neighbors", 0),
            "learn_metric": candidate.search.learn_metric or "none",
            "prune": False,  # Keeps the columns equal to those of a format-1 model.
            "bootstrap": candidate.search.bootstrap or 0,
            "n_neighbors": candidate.n_neighbors,
            "metric": candidate.search.metric,
            "weights": candidate.vote.weights,
            "temperature": candidate.vote.temperature,
            "class_weight": format_class_weight(candidate.vote.class_weight),
            "score": candidate.score,
            "smoothed": candidate.smoothed_score,
            "rows": evaluator.count_rows(candidate.fold_count),
            "fit_seconds": candidate.neighbors.fit_seconds,
            "predict_seconds": candidate.neighbors.search_seconds,
            "chosen": candidate is choice,
        }
        for candidates in evaluator.candidates.values()
        for candidate in candidates
    )
