"""`sweep` against one search, and `compare` against scikit-learn's model selection and separate fits."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import Case, Comparison, Measurement, format_seconds, load_dataset, measure_best_time
from knnkit import KNNClassifier, Recipe, compare, sweep
from knnkit.evaluation.folds import make_folds

SWEEP_METRICS = {"vowel": "euclidean", "letter": "euclidean", "dna": "euclidean", "20news": "cosine"}
WEIGHTS = ["uniform", "distance"]
GRID_KS = [1, 5, 9, 25]
VOWEL_ROWS_PER_SPEAKER = 66


def generate_cases(data_directory: Path) -> Iterator[Case]:
    for name, metric in SWEEP_METRICS.items():
        yield f"sweep of 25 k and 2 weightings, {name}", partial(measure_sweep, data_directory, name, metric)
    yield "compare 8 votes on 5 folds, satimage", partial(compare_votes, data_directory, "accuracy")
    for scoring in ("f1", "roc_auc", "average_precision", "neg_log_loss"):
        yield f"compare 8 votes by {scoring}, satimage", partial(compare_votes, data_directory, scoring)
    yield "compare 8 votes on folds of speakers, vowel", partial(compare_grouped_votes, data_directory)
    yield "compare 6 recipes that share selection, splice", partial(compare_shared_steps, data_directory)


def measure_sweep(data_directory: Path, name: str, metric: str) -> Measurement:
    """Time `sweep` beside one leave-one-out search, both on unscaled rows."""
    X, y, _, _ = load_dataset(data_directory, name, dense=metric == "euclidean")
    jobs = (
        lambda: sweep(X, y, ks=range(1, 26), weights=WEIGHTS, metrics=metric, scalings="none"),
        lambda: KNNClassifier(25, metric=metric).fit(X, y).kneighbors(),
    )
    for job in jobs:
        job()
    sweep_seconds, search_seconds = (measure_best_time(job)[0] for job in jobs)
    ratio = sweep_seconds / search_seconds
    value = f"{format_seconds(sweep_seconds)}, {ratio:.2f} times one search with k = 25"
    return Measurement(value, "at most 2 times", ratio <= 2)


def compare_votes(data_directory: Path, scoring: str) -> Comparison:
    X, y, _, _ = load_dataset(data_directory, "satimage", dense=True)
    if scoring != "accuracy":
        y = y == 4  # The rarest class against the others.
    search = make_grid_search(make_folds(X, y), scoring)
    return Comparison(
        lambda: compare(make_vote_recipes(), X, y, scoring=scoring)["score"],
        {"scikit-learn": lambda: search.fit(X, y).cv_results_["mean_test_score"]},
        check_agreement=has_similar_scores,
    )


def compare_grouped_votes(data_directory: Path) -> Comparison:
    X, y, _, _ = load_dataset(data_directory, "vowel", dense=True)
    speakers = np.arange(len(y)) // VOWEL_ROWS_PER_SPEAKER
    search = make_grid_search(GroupKFold(4), "accuracy")
    return Comparison(
        lambda: compare(make_vote_recipes(), X, y, cv=GroupKFold(4), groups=speakers)["score"],
        {"scikit-learn": lambda: search.fit(X, y, groups=speakers).cv_results_["mean_test_score"]},
        check_agreement=has_similar_scores,
    )


def compare_shared_steps(data_directory: Path) -> Comparison:
    X, y, _, _ = load_dataset(data_directory, "splice", dense=True)
    recipes = [Recipe(select=6, bootstrap=size, n_neighbors=k) for size in (None, 5) for k in (1, 5, 9)]
    folds = make_folds(X, y)

    def fit_separately():
        return [np.mean(cross_val_predict(recipe, X, y, cv=folds) == y) for recipe in recipes]

    return Comparison(
        lambda: compare(recipes, X, y)["score"].tolist(),
        {"cross_val_predict": fit_separately},
        check_agreement=np.array_equal,
    )


def make_vote_recipes() -> list[Recipe]:
    return [Recipe(normalize="std", n_neighbors=k, weights=weights) for k in GRID_KS for weights in WEIGHTS]


def make_grid_search(cv: object, scoring: str) -> GridSearchCV:
    grid = {"kneighborsclassifier__n_neighbors": GRID_KS, "kneighborsclassifier__weights": WEIGHTS}
    pipeline = make_pipeline(StandardScaler(), KNeighborsClassifier())
    return GridSearchCV(pipeline, grid, scoring=scoring, cv=cv, n_jobs=-1, refit=False)


def has_similar_scores(scores: np.ndarray, peer_scores: np.ndarray) -> bool:
    """scikit-learn breaks tied votes by label, and averages over folds where `compare` pools them."""
    return np.allclose(scores, peer_scores, atol=0.02)
