"""`compare`: recipes side by side, on the same folds or test rows."""

from collections.abc import Hashable, Iterable, Mapping

import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from knnkit.evaluation.cross_validator import CrossValidator
from knnkit.evaluation.folds import CV, Seed
from knnkit.scoring import Scorer
from knnkit.utils.arrays import Matrix
from knnkit.utils.progress import print_notice

_COLUMNS = ("score", "low", "high", "gain", "gain_low", "gain_high", "fit_seconds", "predict_seconds")


def compare(
    recipes: Iterable[BaseEstimator] | Mapping[Hashable, BaseEstimator],
    X: Matrix,
    y: ArrayLike,
    *,
    cv: CV = 5,
    test: tuple[Matrix, ArrayLike] | None = None,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
    scoring: str = "accuracy",
    random_state: Seed = 0,
) -> pd.DataFrame:
    """Score recipes on the same rows, and compare each with the first.

    Every step is fitted again in each fold, once for all the recipes that share it. The predictions of all
    folds are pooled and scored together. Folds run through joblib, so `joblib.parallel_config` can distribute
    them over processes or a Dask cluster.

    Parameters
    ----------
    recipes : list, or dict by name
        Recipes, or any other scikit-learn classifiers.
    X, y
        Training rows, as `Recipe` takes them, and their labels.
    cv : int, splitter or list of (train, test), default=5
        An integer gives stratified folds that depend on neither row order nor class names, and that keep the
        copies of a row together.
    test : (X, y), optional
        Rows to score in place of folds.
    groups : array of shape (n_samples,), optional
        A group stays within one fold, and the intervals resample groups. With `test`, these are the groups of
        the test rows. By default, the group column of the file that `X` was read from.
    times : array of shape (n_samples,), optional
        Without groups, the folds are contiguous blocks of these values. By default, the file's timestamps.
    scoring : str, default="accuracy"
        Or "balanced_accuracy", "f1", "f1_macro", "roc_auc", "average_precision" or "neg_log_loss". With two
        classes, the positive class is the rarer one in `y`. With more, scores are macro averages.
    random_state : int, RandomState or None, default=0
        Seeds the folds.

    Returns
    -------
    DataFrame of shape (n_recipes, 8)
        `score` with its 95% interval (`low`, `high`); `gain` over the first recipe on the same rows, which is
        significant if its interval (`gain_low`, `gain_high`) excludes 0; and `fit_seconds` and
        `predict_seconds`, summed over the folds as if no step were shared. `attrs` holds the
        `positive_class`, and `notes` on the folds.

    Examples
    --------
    >>> from knnkit import Recipe
    >>> from knnkit.datasets import load_sample
    >>> table = compare({"raw": Recipe(normalize="none"), "std": Recipe()}, *load_sample("wine"))
    >>> bool(table.loc["std", "gain_low"] > 0.15)
    True
    """
    names, models = _name_models(recipes)
    validator = CrossValidator(X, y, cv=cv, test=test, groups=groups, times=times, random_state=random_state)
    scorer = validator.make_scorer(scoring)
    scorer.check_defined()
    results = validator.predict(models, scorer.needs_probabilities)
    baseline = results[0].select_for(scorer)
    records = [
        (
            *scorer.compute_interval(result.select_for(scorer)),
            *scorer.compute_gain(result.select_for(scorer), baseline),
            result.fit_seconds,
            result.predict_seconds,
        )
        for result in results
    ]
    table = pd.DataFrame(records, pd.Index(names, name="recipe", tupleize_cols=False), _COLUMNS)
    return annotate_scores(table, validator, scorer)


def annotate_scores(table: pd.DataFrame, validator: CrossValidator, scorer: Scorer) -> pd.DataFrame:
    """Record the positive class and the notes on the folds in `table`, and return it."""
    table.attrs = {"positive_class": None, "notes": validator.notes}
    if scorer.positive_code is not None:
        table.attrs["positive_class"] = validator.labels[scorer.positive_code]
        table.columns.name = f"positive class: {validator.labels[scorer.positive_code]}"
    if validator.fold_kind == "time_fallback":
        print_notice(validator.notes[0])
    return table


def _name_models(
    recipes: Iterable[BaseEstimator] | Mapping[Hashable, BaseEstimator],
) -> tuple[list[Hashable], list[BaseEstimator]]:
    if hasattr(recipes, "fit"):
        recipes = [recipes]
    models = list(recipes.values() if isinstance(recipes, Mapping) else recipes)
    if not models or not all(hasattr(model, "fit") for model in models):
        raise ValueError(f"recipes must be a non-empty list or dict of classifiers, got {models!r}.")
    if isinstance(recipes, Mapping):
        return list(recipes), models
    return [" ".join(str(model).split()) for model in models], models
