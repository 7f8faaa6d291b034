"""The one cross-validation loop, behind `compare`, `sweep`, `AutoKNN`, `knn` and the workbench."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.types import infer_dtype
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.utils.validation import has_fit_parameter

from knnkit.base import Estimator
from knnkit.classifier import KNNClassifier
from knnkit.evaluation.fold_cache import MAX_CACHE_BYTES, CachedFold, make_search_cache_key
from knnkit.evaluation.folds import CV, Fold, FoldPlan, Seed, encode_groups, plan_folds
from knnkit.evaluation.neighbors import CrossValidatedNeighbors, FoldNeighbors, Vote, expand_probabilities
from knnkit.io import get_groups, get_schema, get_times
from knnkit.io.schema import attach_metadata
from knnkit.preprocessing import ignore_unknown_categories, infer_table_types
from knnkit.recipe import Recipe
from knnkit.scoring import Scorer, encode_test_labels
from knnkit.utils.arrays import Array, Ints, Matrix
from knnkit.utils.indexing import count_rows, take_rows
from knnkit.utils.progress import track_progress
from knnkit.validation import NUMBER_KINDS, check_count, convert_labels, encode_labels
from knnkit.voting import compute_class_weights

DEFAULT_FOLD_COUNT = 5


class Predictions(NamedTuple):
    """One model's predictions of the test rows. The times count shared steps in full."""

    codes: Ints  # Shape (n_test_rows,): indices into `CrossValidator.classes`.
    probabilities: Array  # Shape (n_test_rows, n_classes), or (n_test_rows, 0) unless requested.
    fit_seconds: float
    predict_seconds: float

    def select_for(self, scorer: Scorer) -> Array:
        """Return the kind of predictions that `scorer` takes."""
        return self.probabilities if scorer.needs_probabilities else self.codes


class CrossValidator:
    """Evaluates models on rows that none of their steps was fitted on. Results list them fold after fold.

    Parameters
    ----------
    X, y
        The rows, as `Recipe` takes them, and their labels.
    cv : int, splitter or list of (train, test), default=5
        See `plan_folds`.
    prefer_leave_one_out : bool, default=False
        Without groups or times, use leave-one-out in place of `cv`. It takes only recipes with no step that
        uses labels.
    test : (X, y), optional
        Test rows, in place of folds. Those without a label are skipped.
    groups, times : arrays of shape (n_samples,), optional
        By default, those of the file that `X` was read from. With `test`, `groups` describes the test rows.
    random_state : int, RandomState or None, default=0
    max_bytes : float, default=5e8
        The size of all folds' caches together.

    Attributes
    ----------
    classes, class_sizes : arrays of shape (n_classes,)
        The sorted classes of `y`, and their row counts.
    labels : list
        `classes`, followed by the labels that occur only in `test`.
    folds : list of Fold
        Indices into `X`. With `test` there is one fold, whose `test` indices are into the test rows.
    test_rows, y_true : arrays of shape (n_test_rows,)
        Each tested row's index, and its label's index in `labels`. A splitter may test a row several times.
    fold_stops : array of shape (n_folds,)
        Where each fold's rows end in `y_true`.
    fold_kind : str
        "stratified", "groups", "time", "time_fallback" (stratified, since blocks of time would lack a class),
        "splitter", "leave_one_out" or "test".
    notes : tuple of str
        Sentences on how the folds were made, for a report.

    Examples
    --------
    >>> validator = CrossValidator([[0], [1], [2], [7], [8], [9]], list("aaabbb"), cv=3)
    >>> neighbors = validator.search(Recipe(n_neighbors=1), max_k=3)
    >>> neighbors.compute_scores(validator.make_scorer("f1"), [1, 3], Vote("distance")).tolist()
    [1.0, 1.0]
    """

    def __init__(
        self,
        X: Matrix,
        y: ArrayLike,
        *,
        cv: CV = DEFAULT_FOLD_COUNT,
        prefer_leave_one_out: bool = False,
        test: tuple[Matrix, ArrayLike] | None = None,
        groups: ArrayLike | None = None,
        times: ArrayLike | None = None,
        random_state: Seed = 0,
        max_bytes: float = MAX_CACHE_BYTES,
    ) -> None:
        self.classes, codes = encode_labels(y, count_rows(X))
        self.class_sizes = np.bincount(codes)
        self.labels = self.classes.tolist()
        self._raw_X = X
        self._X = X
        self._y = self.classes[codes]
        self._fit_params = {
            "groups": get_groups(X) if groups is None or test is not None else groups,
            "times": get_times(X) if times is None else times,
        }
        all_rows = np.arange(len(codes))
        if test is not None:
            self._test_X, labeled_rows, test_labels = _check_test_set(test, self.classes)
            self.labels, self.y_true = encode_test_labels(test_labels, self.classes)
            groups = get_groups(self._test_X) if groups is None else groups
            group_codes = None if groups is None else encode_groups(groups, count_rows(self._test_X))
            plan = FoldPlan([Fold(all_rows, labeled_rows)], "test", group_codes)
        elif prefer_leave_one_out and all(values is None for values in self._fit_params.values()):
            plan = FoldPlan([Fold(all_rows, all_rows)], "leave_one_out")
        else:
            self._X = infer_table_types(X)
            plan = plan_folds(self._X, self._y, cv, random_state, **self._fit_params)
        self.folds, self.fold_kind, self._groups, self.notes = plan
        self.test_rows = np.concatenate([fold.test for fold in self.folds])
        self.fold_stops = np.cumsum([len(fold.test) for fold in self.folds])
        if test is None:
            self.y_true = codes[self.test_rows]
        self._max_bytes = max_bytes
        self._cached_folds: dict[int, CachedFold] = {}
        if self.fold_kind == "leave_one_out":
            self._groups = self.get_fold(0).copy_codes

    def make_scorer(self, scoring: str, fold_count: int | None = None) -> Scorer:
        """Return the scorer of all test rows, or of those in the first `fold_count` folds."""
        stop = self.fold_stops[:fold_count][-1]
        test_rows = self.test_rows[:stop]
        # Repeated tests of one row are not independent, so each row is at least a group of its own.
        groups = test_rows if self._groups is None else self._groups[test_rows]
        repeat_count = len(test_rows) / np.count_nonzero(np.bincount(test_rows))
        return Scorer(scoring, self.y_true[:stop], self.class_sizes, groups, repeat_count)

    def get_fold(self, fold_index: int) -> CachedFold:
        """Return one fold's rows, with the cache of the steps that `search` and `search_many` have fitted."""
        if fold_index not in self._cached_folds:
            max_bytes = self._max_bytes / len(self.folds)
            self._cached_folds[fold_index] = self._make_fold(self._X, fold_index, max_bytes)
        return self._cached_folds[fold_index]

    def clear_cache(self) -> None:
        """Free the folds' rows and fitted steps."""
        self._cached_folds.clear()

    def search(self, recipe: Recipe | Sequence[Recipe], max_k: int = 1) -> CrossValidatedNeighbors:
        """Fit `recipe`, or a recipe per fold, in this process, and find the neighbors of the test rows.

        The result answers the recipe's own k, and up to `max_k` as far as the training rows allow.
        """
        recipes = [recipe] if isinstance(recipe, Recipe) else list(recipe)
        fold_recipes = recipes * len(self.folds) if isinstance(recipe, Recipe) else recipes
        if len(fold_recipes) != len(self.folds):
            raise ValueError(f"recipe must be one Recipe or a list of {len(self.folds)}, got {len(recipes)}.")
        jobs = (
            partial(self.get_fold(fold_index).search, self._complete_class_weights(each), max_k)
            for fold_index, each in enumerate(fold_recipes)
        )
        searches = self._run_jobs(jobs, len(self.folds), in_process=True)
        return CrossValidatedNeighbors(
            [FoldNeighbors.from_search(search, self.classes) for search in searches],
            [make_search_cache_key(each) for each in recipes],
            [search.model for search in searches],
        )

    def search_many(
        self, recipes: Sequence[Recipe], max_k: int = 1, fold_count: int | None = None
    ) -> list[CrossValidatedNeighbors | ValueError]:
        """Run `search` for each recipe through joblib, on all folds or on the first `fold_count`.

        A recipe that cannot be fitted in some fold gives its error. The results hold no fitted models.
        """
        recipes = [self._complete_class_weights(recipe) for recipe in recipes]
        fold_count = len(self.folds[:fold_count])
        jobs = (
            partial(_search_fold, self.get_fold(fold_index), recipes, max_k, self.classes)
            for fold_index in range(fold_count)
        )
        results: list[CrossValidatedNeighbors | ValueError] = []
        for folds in zip(*self._run_jobs(jobs, fold_count), strict=True):
            errors = [fold for fold in folds if isinstance(fold, ValueError)]
            results.append(errors[0] if errors else CrossValidatedNeighbors(list(folds)))
        return results

    def predict(self, models: Sequence[BaseEstimator], probabilities: bool = False) -> list[Predictions]:
        """Return each classifier's predictions. Folds run through joblib, and are freed when they finish.

        Recipes share their common steps. Another model gets the fold's `groups` and `times` if it takes them.
        """
        results: dict[int, Predictions] = {}
        # An estimator from another library gets the caller's own container, with no inferred column types.
        for is_foreign, X in ((False, self._X), (True, self._raw_X)):
            indices = [
                index for index, model in enumerate(models) if isinstance(model, Estimator) != is_foreign
            ]
            if indices:
                batch = [self._complete_class_weights(models[index]) for index in indices]
                results.update(zip(indices, self._predict_batch(batch, X, probabilities), strict=True))
        return [results[index] for index in range(len(models))]

    def fit_folds(self, model: BaseEstimator) -> list[BaseEstimator]:
        """Return a clone of `model` fitted to each fold's training rows, in this process."""
        jobs = (
            partial(_fit_clone, model, self.get_fold(fold_index), self._take_fit_params(fold_index))
            for fold_index in range(len(self.folds))
        )
        return self._run_jobs(jobs, len(self.folds), in_process=True)

    def _predict_batch(
        self, models: list[BaseEstimator], X: Matrix, probabilities: bool
    ) -> Iterator[Predictions]:
        jobs = (
            partial(
                _predict_fold,
                self._make_fold(X, fold_index, self._max_bytes),
                models,
                self._take_fit_params(fold_index),
                self.classes,
                probabilities,
            )
            for fold_index in range(len(self.folds))
        )
        for folds in zip(*self._run_jobs(jobs, len(self.folds)), strict=True):
            codes, fold_probabilities, fit_seconds, predict_seconds = zip(*folds, strict=True)
            yield Predictions(
                np.concatenate(codes),
                np.concatenate(fold_probabilities),
                sum(fit_seconds),
                sum(predict_seconds),
            )

    def _run_jobs[T](
        self, jobs: Iterable[Callable[[], T]], job_count: int, in_process: bool = False
    ) -> list[T]:
        """Run one job per fold, with a progress bar. Without folds, the steps show their own progress."""
        if self.fold_kind in ("test", "leave_one_out"):
            return [job() for job in jobs]

        def generate_jobs() -> Iterator[Callable[[], T]]:
            for job in jobs:
                yield job
                advance(1)

        with track_progress("Folds", job_count) as advance:
            if in_process:
                return [_run_in_fold(job) for job in generate_jobs()]
            return joblib.Parallel(batch_size=1)(joblib.delayed(_run_in_fold)(job) for job in generate_jobs())

    def _make_fold(self, X: Matrix, fold_index: int, max_bytes: float) -> CachedFold:
        if self.fold_kind == "leave_one_out":
            return CachedFold(X, self._y, None, max_bytes)
        train, test = self.folds[fold_index]
        if self.fold_kind == "test":
            is_complete = len(test) == count_rows(self._test_X)
            return CachedFold(
                X, self._y, self._test_X if is_complete else take_rows(self._test_X, test), max_bytes
            )
        training_rows = take_rows(X, train)
        # Indexing drops a sparse matrix's schema, and with it the feature names.
        if sparse.issparse(X) and (schema := get_schema(X)):
            attach_metadata(training_rows, schema)
        return CachedFold(training_rows, self._y[train], take_rows(X, test), max_bytes)

    def _take_fit_params(self, fold_index: int) -> dict[str, ArrayLike]:
        train = self.folds[fold_index].train
        return {
            name: take_rows(values, train) for name, values in self._fit_params.items() if values is not None
        }

    def _complete_class_weights(self, model: BaseEstimator) -> BaseEstimator:
        """Give every class a weight. A fold that lacks a class would reject a weight for that class alone."""
        if not (isinstance(model, Recipe | KNNClassifier) and isinstance(model.class_weight, dict)):
            return model
        weights = compute_class_weights(model.class_weight, self.classes, self.class_sizes)
        class_weight = dict(zip(self.classes.tolist(), weights.tolist(), strict=True))
        return clone(model).set_params(class_weight=class_weight)


def _run_in_fold[T](job: Callable[[], T]) -> T:
    with ignore_unknown_categories():  # A fold may lack a rare category, which is no fault of the data.
        return job()


def _fit_clone(model: BaseEstimator, fold: CachedFold, fit_params: dict[str, ArrayLike]) -> BaseEstimator:
    fit_params = {name: values for name, values in fit_params.items() if has_fit_parameter(model, name)}
    return clone(model).fit(fold.X, fold.y, **fit_params)


def _search_fold(
    fold: CachedFold, recipes: Sequence[Recipe], max_k: int, classes: Array
) -> list[FoldNeighbors | ValueError]:
    results: list[FoldNeighbors | ValueError] = []
    for recipe in recipes:
        try:
            results.append(FoldNeighbors.from_search(fold.search(recipe, max_k), classes))
        except ValueError as error:
            results.append(error)
    return results


def _predict_fold(
    fold: CachedFold,
    models: Sequence[BaseEstimator],
    fit_params: dict[str, ArrayLike],
    classes: Array,
    probabilities: bool,
) -> list[Predictions]:
    results = {}
    indices_by_search: dict[Hashable, list[int]] = {}
    for index, model in enumerate(models):
        if type(model) is Recipe:
            check_count("n_neighbors", model.n_neighbors)
            indices_by_search.setdefault(make_search_cache_key(model), []).append(index)
        else:
            results[index] = _fit_and_predict(model, fold, fit_params, classes, probabilities)
    for indices in indices_by_search.values():
        recipe = max((models[index] for index in indices), key=lambda each: each.n_neighbors)
        neighbors = FoldNeighbors.from_search(fold.search(recipe), classes)
        for index in indices:
            results[index] = _count_votes(models[index], neighbors, probabilities)
    return [results[index] for index in range(len(models))]


def _count_votes(recipe: Recipe, neighbors: FoldNeighbors, needs_probabilities: bool) -> Predictions:
    start_time = time.perf_counter()
    vote = Vote.from_recipe(recipe)
    codes = neighbors.predict(recipe.n_neighbors, vote, probabilities=False)
    probabilities = np.empty((len(codes), 0))
    if needs_probabilities:
        probabilities = neighbors.predict_probabilities(recipe.n_neighbors, vote)
    predict_seconds = neighbors.search_seconds + time.perf_counter() - start_time
    return Predictions(codes, probabilities, neighbors.fit_seconds, predict_seconds)


def _fit_and_predict(
    model: BaseEstimator,
    fold: CachedFold,
    fit_params: dict[str, ArrayLike],
    classes: Array,
    needs_probabilities: bool,
) -> Predictions:
    start_time = time.perf_counter()
    model = _fit_clone(model, fold, fit_params)
    fit_time = time.perf_counter()
    codes = encode_test_labels(model.predict(fold.queries), classes)[1]
    probabilities = np.empty((len(codes), 0))
    if needs_probabilities:
        class_codes = encode_test_labels(model.classes_, classes)[1]
        probabilities = expand_probabilities(model.predict_proba(fold.queries), class_codes, len(classes))
    return Predictions(codes, probabilities, fit_time - start_time, time.perf_counter() - fit_time)


def _check_test_set(test: tuple[Matrix, ArrayLike], classes: Array) -> tuple[Matrix, Ints, Array]:
    """Return the test rows, the indices of those that have a label, and those labels."""
    if not (isinstance(test, tuple | list) and len(test) == 2) or test[1] is None:
        raise ValueError(f"test must be a pair (X, y) of rows and their labels, got {type(test).__name__}.")
    queries, y = test
    labels = convert_labels(y)
    if len(labels) != count_rows(queries):
        raise ValueError(
            f"test must have one label per row, got {count_rows(queries)} rows and {len(labels)} labels."
        )
    labeled_rows = np.flatnonzero(pd.notna(labels))
    if not len(labeled_rows):
        raise ValueError(f"test must have at least one labeled row, got {len(labels)} rows with no label.")
    labels = labels[labeled_rows]
    kinds = infer_dtype(labels), infer_dtype(classes)
    if "string" in kinds and any(kind in NUMBER_KINDS for kind in kinds):
        raise ValueError(
            f"The labels of test and y must have the same type, got {kinds[0]} in test and {kinds[1]} in y. "
            "Convert one of them."
        )
    return queries, labeled_rows, labels
