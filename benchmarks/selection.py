"""Forward selection beside scikit-learn's, and on data too large for that."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.harness import (
    Case,
    Comparison,
    Measurement,
    format_seconds,
    load_dataset,
    measure_time_and_memory,
)
from knnkit import FeatureScaler, ForwardSelector, KNNClassifier
from knnkit.datasets import make_fukunaga
from knnkit.utils.arrays import Array

# The 0-based columns that Guyon built madelon's classes from.
MADELON_COLUMNS = {
    *(28, 48, 64, 105, 128, 153, 241, 281, 318, 336),
    *(338, 378, 433, 442, 451, 453, 455, 472, 475, 493),
}
COLUMN_COUNTS = {"optdigits": 10, "splice": 3, "dna": 2, "pendigits": 5, "svmguide1": 3}


def generate_cases(data_directory: Path) -> Iterator[Case]:
    for name, column_count in COLUMN_COUNTS.items():
        yield f"Select {column_count} columns of {name}", partial(compare_on_dataset, data_directory, name)
    yield "Select 3 of 4 Gaussian columns, 50,000 rows", compare_on_few_columns
    yield "Select from madelon: test accuracy", partial(measure_madelon, data_directory)
    measure = partial(measure_large_dataset, data_directory)
    yield "Select 20 columns of 20news, tf-idf", partial(measure, "20news", None, "tfidf", "cosine", 60)
    yield (
        "Select 20 columns of 10,000 rows of mnist",
        partial(measure, "mnist", 10_000, "none", "euclidean", 16),
    )


def compare_on_dataset(data_directory: Path, name: str) -> Comparison:
    X, y, _, _ = load_dataset(data_directory, name, dense=True)
    return make_comparison(X, y, COLUMN_COUNTS[name], 50 if name == "optdigits" else 20)


def compare_on_few_columns() -> Comparison:
    """The worst case: few candidates share the search, and one selected column prunes few rows."""
    X, y = make_fukunaga("I-I", 25_000, random_state=0)
    return make_comparison(X[:, :4], y, 3, 20)


def make_comparison(X: Array, y: Array, column_count: int, target: float) -> Comparison:
    peer = SequentialFeatureSelector(
        KNeighborsClassifier(), n_features_to_select=column_count, cv=5, n_jobs=2
    )
    return Comparison(
        lambda: ForwardSelector(column_count).fit(X, y), {"scikit-learn": lambda: peer.fit(X, y)}, target
    )


def measure_madelon(data_directory: Path) -> Measurement:
    X, y, X_test, y_test = load_dataset(data_directory, "madelon", dense=True)
    selector = ForwardSelector().fit(X, y)
    accuracy = KNNClassifier().fit(selector.transform(X), y).score(selector.transform(X_test), y_test)
    relevant_count = len(MADELON_COLUMNS.intersection(selector.order_))
    return Measurement(
        f"{accuracy:.1%}, {relevant_count} of {len(selector.order_)} relevant",
        "88%, all relevant",
        accuracy >= 0.88 and relevant_count == len(selector.order_),
    )


def measure_large_dataset(
    data_directory: Path, name: str, row_count: int | None, scaling: str, metric: str, target_seconds: float
) -> Measurement:
    X, y, _, _ = load_dataset(data_directory, name)
    X = FeatureScaler(scaling).fit_transform(X[:row_count])
    y = y[:row_count]
    ForwardSelector(2, metric=metric).fit(X[::50], y[::50])
    seconds, peak_bytes = measure_time_and_memory(lambda: ForwardSelector(20, metric=metric).fit(X, y))
    return Measurement(
        f"{format_seconds(seconds)}, {peak_bytes / 1e6:.0f} MB",
        f"{target_seconds} s, 1 GB",
        seconds < target_seconds and peak_bytes < 1e9,
    )
