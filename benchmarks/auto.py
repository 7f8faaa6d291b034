"""`AutoKNN` beside a grid search.

`python -m benchmarks.auto DATA` prints the tables on public data sets in docs/techniques.md.
"""

import argparse
import functools
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, StandardScaler

from benchmarks.harness import Case, Measurement, format_seconds, load_dataset
from knnkit import AutoKNN, Recipe
from knnkit.auto import evidence_table
from knnkit.utils.arrays import Array, Matrix

SMALL_DATASETS = ("svmguide4", "vowel", "splice", "dna", "madelon", "svmguide1", "satimage")
LARGE_DATASETS = ("letter", "optdigits", "pendigits", "a9a", "w8a", "mnist")
TEXT_DATASETS = ("20news", "r8", "mr", "sms")
MIN_TEXT_ACCURACIES = {"20news": 0.75, "r8": 0.95}
MIN_SPEEDUP = 2


class FitResult(NamedTuple):
    accuracy: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.accuracy:.3f} in {format_seconds(self.seconds)}"


def generate_cases(data_directory: Path) -> Iterator[Case]:
    for name in SMALL_DATASETS:
        yield f"AutoKNN on {name}", partial(compare_with_grid_search, data_directory, [name])
    yield "AutoKNN, all seven", partial(compare_with_grid_search, data_directory, SMALL_DATASETS)
    for name, min_accuracy in MIN_TEXT_ACCURACIES.items():
        yield f"AutoKNN on {name}", partial(measure_accuracy, data_directory, name, min_accuracy)


def make_grid_search(is_text: bool = False) -> GridSearchCV:
    """Return the baseline. Sparse text cannot be centered, so it gets the nearest scalers that apply."""
    scalers = [StandardScaler(with_mean=not is_text), MaxAbsScaler() if is_text else MinMaxScaler()]
    grid = {
        "scale": ["passthrough", *scalers],
        "knn__n_neighbors": [1, 3, 5, 7, 9, 15, 25],
        "knn__weights": ["uniform", "distance"],
        "knn__metric": ["euclidean", "cosine"],
    }
    pipeline = Pipeline([("scale", "passthrough"), ("knn", KNeighborsClassifier())])
    return GridSearchCV(pipeline, grid, cv=StratifiedKFold(5, shuffle=True, random_state=0), n_jobs=2)


def fit_and_score(model: BaseEstimator, X: Matrix, y: Array, X_test: Matrix, y_test: Array) -> FitResult:
    """Return the model's test accuracy, and the time to fit it."""
    with warnings.catch_warnings(action="ignore"):
        start_time = time.perf_counter()
        model.fit(X, y)
        seconds = time.perf_counter() - start_time
        return FitResult(model.score(X_test, y_test), seconds)


def run_on_dataset(model: BaseEstimator, data_directory: Path, name: str) -> FitResult:
    return fit_and_score(model, *load_dataset(data_directory, name, dense=name not in TEXT_DATASETS))


@functools.cache
def warm_up(data_directory: Path) -> None:
    """Load our kernels, for narrow and for wide rows, and start the grid search's workers."""
    for name in ("svmguide4", "dna"):
        run_on_dataset(AutoKNN(), data_directory, name)
    run_on_dataset(make_grid_search(), data_directory, "svmguide4")


@functools.cache
def run_auto_knn(data_directory: Path, name: str) -> FitResult:
    warm_up(data_directory)
    return run_on_dataset(AutoKNN(), data_directory, name)


@functools.cache
def run_grid_search(data_directory: Path, name: str) -> FitResult:
    warm_up(data_directory)
    return run_on_dataset(make_grid_search(name in TEXT_DATASETS), data_directory, name)


def pool_results(results: Iterable[FitResult]) -> FitResult:
    """Return the mean accuracy and the total time."""
    accuracies, times = zip(*results, strict=True)
    return FitResult(float(np.mean(accuracies)), sum(times))


def compare_with_grid_search(data_directory: Path, names: Sequence[str]) -> Measurement:
    ours = pool_results(run_auto_knn(data_directory, name) for name in names)
    grid = pool_results(run_grid_search(data_directory, name) for name in names)
    speedup = grid.seconds / ours.seconds
    return Measurement(
        f"{ours}; GridSearchCV {grid}, {speedup:.1f} times as long",
        f"{MIN_SPEEDUP} times, and at most 0.02 less accurate",
        speedup >= MIN_SPEEDUP and ours.accuracy >= grid.accuracy - 0.02,
    )


def measure_accuracy(data_directory: Path, name: str, min_accuracy: float) -> Measurement:
    result = run_auto_knn(data_directory, name)
    return Measurement(str(result), f"{min_accuracy:.3f}", result.accuracy >= min_accuracy)


def format_markdown(table: pd.DataFrame) -> str:
    """Return a table of text, whose index names the data sets, as Markdown."""
    rows = [["Data", *table.columns], ["---"] * (1 + table.shape[1]), *table.itertuples()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.auto", description=__doc__)
    parser.add_argument(
        "data_directory", type=Path, help="holds the data sets that docs/performance.md lists"
    )
    all_names = (*SMALL_DATASETS, *LARGE_DATASETS, *TEXT_DATASETS)
    parser.add_argument("names", nargs="*", default=all_names, help="default: all")
    arguments = parser.parse_args()
    models = {name: AutoKNN() for name in arguments.names}
    rows = []
    for name, model in models.items():
        default_result = run_on_dataset(Recipe(), arguments.data_directory, name)
        auto_result = run_on_dataset(model, arguments.data_directory, name)
        rows.append(
            [str(model.best_recipe_), f"{default_result.accuracy:.3f}", f"{auto_result.accuracy:.3f}"]
        )
    choices = pd.DataFrame(rows, list(models), ["Chosen recipe", "`Recipe()`", "`AutoKNN()`"])
    print(
        format_markdown(evidence_table(models).drop(columns="pruning")), format_markdown(choices), sep="\n\n"
    )


if __name__ == "__main__":
    main()
