"""`sweep`: every k and weighting from one search."""

import itertools
from collections.abc import Iterable
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from knnkit.evaluation.comparing import annotate_scores
from knnkit.evaluation.cross_validator import DEFAULT_FOLD_COUNT, CrossValidator
from knnkit.evaluation.folds import CV, Seed
from knnkit.evaluation.neighbors import CrossValidatedNeighbors, Vote
from knnkit.recipe import Recipe
from knnkit.scoring import Scorer
from knnkit.utils.arrays import Array, Matrix
from knnkit.validation import check_count
from knnkit.voting import check_weights

DEFAULT_MAX_K = 25


def sweep(
    X: Matrix,
    y: ArrayLike,
    *,
    ks: Iterable[int] | int | None = None,
    metrics: Iterable[str] | str = "auto",
    weights: Iterable[str] | str = ("uniform", "distance"),
    temperatures: Iterable[float] | float = 1.0,
    scalings: Iterable[str] | str = "auto",
    scoring: str | None = None,
    cv: CV | None = None,
    test: tuple[Matrix, ArrayLike] | None = None,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
    random_state: Seed = 0,
    n_jobs: int | None = -1,
) -> pd.DataFrame:
    """Score every combination of scaling, metric, weighting and k, with one search per scaling and metric.

    Parameters
    ----------
    X, y
        Training rows, as `Recipe` takes them, and their labels.
    ks : int or list of int, optional
        By default 1 to 25, or as many as the rows allow.
    metrics, weights, scalings : str or list of str
        "similarity" weights are combined only with cosine distance. "auto" is reported as its choice.
    temperatures : float or list of float, default=1.0
        For "softmax" weights.
    scoring : str, optional
        A score to report with its 95% interval, as in `compare`.
    cv : int, splitter or list of (train, test), optional
        Folds, as in `compare`. By default each row is classified by the others [1]_, without its own copies.
        With groups or times, the default is 5.
    test, groups, times, random_state
        As in `compare`.
    n_jobs : int, default=-1
        The number of threads; -1 is every core.

    Returns
    -------
    DataFrame
        A row per setting: `scaling`, `metric`, `weights`, `k`, `accuracy` and `balanced_accuracy`. "softmax"
        adds `temperature`. `scoring` adds a column of that name, with `low` and `high`. `attrs` is as in
        `compare`. The best of many scores is an optimistic estimate of that setting's score on new rows.

    References
    ----------
    .. [1] Lachenbruch and Mickey (1968). Estimation of error rates in discriminant analysis. Technometrics
       10(1), 1-11.

    Examples
    --------
    >>> sweep([[0], [1], [2], [8], [9]], list("aaabb"), ks=[1, 3], weights="uniform").round(2)
      scaling     metric  weights  k  accuracy  balanced_accuracy
    0     std  euclidean  uniform  1       1.0                1.0
    1     std  euclidean  uniform  3       0.6                0.5
    """
    k_values = None if ks is None else [check_count("ks", k) for k in _list_values("ks", ks)]
    votes = _make_votes(_list_values("weights", weights), _list_values("temperatures", temperatures))
    scalings = _list_values("scalings", scalings)
    metrics = _list_values("metrics", metrics)
    validator = CrossValidator(
        X,
        y,
        cv=DEFAULT_FOLD_COUNT if cv is None else cv,
        prefer_leave_one_out=cv is None,
        test=test,
        groups=groups,
        times=times,
        random_state=random_state,
        max_bytes=0,
    )
    scorers = {name: validator.make_scorer(name) for name in ("accuracy", "balanced_accuracy")}
    interval_scorer = None
    if scoring is not None:
        interval_scorer = validator.make_scorer(scoring)
        interval_scorer.check_defined()
    blocks = {}
    for scaling, metric in itertools.product(scalings, metrics):
        recipe = Recipe(normalize=scaling, metric=metric, n_neighbors=max(k_values or [1]), n_jobs=n_jobs)
        neighbors = validator.search(recipe, DEFAULT_MAX_K if k_values is None else 1)
        fitted_metrics = {model.metric_ for model in neighbors.models}
        search_settings = {
            "scaling": _name_choice(scaling, {model.normalize_ for model in neighbors.models}, scalings),
            "metric": _name_choice(metric, fitted_metrics, []),
        }
        block_ks = k_values or list(range(1, neighbors.max_k + 1))
        for vote in votes:
            if vote.weights != "similarity" or fitted_metrics == {"cosine"}:
                settings = search_settings | {"weights": vote.weights}
                columns = {name: np.full(len(block_ks), value, object) for name, value in settings.items()}
                if any(each.weights == "softmax" for each in votes):
                    temperature = vote.temperature if vote.weights == "softmax" else np.nan
                    columns["temperature"] = np.full(len(block_ks), temperature, float)
                columns |= _score_vote(neighbors, block_ks, vote, scorers, interval_scorer)
                blocks[search_settings["scaling"], search_settings["metric"], vote] = columns
    if Vote("similarity") in votes and all(vote.weights != "similarity" for _, _, vote in blocks):
        raise ValueError(f"weights='similarity' requires 'cosine' among the metrics, got metrics={metrics}.")
    table = {name: np.concatenate([block[name] for block in blocks.values()]) for name in columns}
    return annotate_scores(pd.DataFrame(table, copy=False), validator, interval_scorer or scorers["accuracy"])


def _make_votes(weightings: list[str], temperatures: list[float]) -> list[Vote]:
    votes = []
    for weighting in weightings:
        for temperature in temperatures if weighting == "softmax" else [1.0]:
            check_weights(weighting, "cosine", temperature)
            votes.append(Vote(weighting, temperature))
    return votes


def _name_choice(requested: str, fold_choices: set[str], explicit_names: list[str]) -> str:
    """Return what "auto" chose, unless the folds disagree or that name stands for another setting."""
    if requested == "auto" and len(fold_choices) == 1 and fold_choices.isdisjoint(explicit_names):
        return next(iter(fold_choices))
    return requested


def _score_vote(
    neighbors: CrossValidatedNeighbors,
    ks: list[int],
    vote: Vote,
    scorers: dict[str, Scorer],
    interval_scorer: Scorer | None,
) -> dict[str, Array]:
    """Return the column `k` and the score columns, each of shape (len(ks),)."""
    codes = neighbors.predict_codes(ks, vote)
    columns = {"k": np.array(ks)} | {name: scorer.compute_scores(codes) for name, scorer in scorers.items()}
    if interval_scorer is not None:
        predictions: Iterable[Array] = codes
        if interval_scorer.needs_probabilities:
            predictions = (neighbors.predict_probabilities(k, vote) for k in ks)
        intervals = np.array([interval_scorer.compute_interval(each) for each in predictions])
        columns |= zip((interval_scorer.scoring, "low", "high"), intervals.T, strict=True)
    return columns


def _list_values[T](name: str, values: Iterable[T] | T) -> list[T]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [cast(T, values)]
    if not (unique_values := list(dict.fromkeys(values))):
        raise ValueError(f"{name} must have at least one value, got {name}={values!r}.")
    return unique_values
