"""Learned metrics beside a random forest and scikit-learn's neighborhood components analysis.

`python -m benchmarks.metric_learning TABLES` prints the accuracy table of docs/techniques.md. TABLES is a
directory of CSV files whose class is in the column `label`.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.neighbors import NeighborhoodComponentsAnalysis
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks.auto import fit_and_score, format_markdown
from benchmarks.harness import Case, Measurement, format_seconds, load_dataset, measure_time_and_memory
from knnkit import AutoKNN, KNNClassifier, MetricLearner, Recipe

FOREST_TREES = 200
NCA_ROWS = 5000
MIN_NCA_SPEEDUP = 30
MAX_EXTRA_BYTES = 1e9


def generate_cases(data_directory: Path) -> Iterator[Case]:
    for name in ("svmguide4", "splice", "satimage", "letter"):
        yield f"Learned metric on {name}", partial(compare_with_forest, data_directory, name)
    yield f"MetricLearner on {NCA_ROWS:,} rows of letter", partial(compare_with_nca, data_directory)
    for kind in ("diagonal", "full"):
        yield f"MetricLearner({kind!r}), 1,000,000 × 50", partial(measure_million_rows, kind)


def make_learned_recipe() -> Recipe:
    return Recipe(learn_metric="full", weights="softmax", n_neighbors=32)


def make_forest() -> RandomForestClassifier:
    return RandomForestClassifier(FOREST_TREES, random_state=0, n_jobs=-1)


def compare_with_forest(data_directory: Path, name: str) -> Measurement:
    split = load_dataset(data_directory, name, dense=True)
    fit_and_score(make_learned_recipe(), *split)
    ours = fit_and_score(make_learned_recipe(), *split)
    forest = fit_and_score(make_forest(), *split)
    return Measurement(f"{ours}; random forest {forest}", "no slower", ours.seconds <= forest.seconds)


def compare_with_nca(data_directory: Path) -> Measurement:
    X, y, X_test, y_test = load_dataset(data_directory, "letter", dense=True)
    split = X[:NCA_ROWS], y[:NCA_ROWS], X_test, y_test
    learners = MetricLearner(), MetricLearner(), NeighborhoodComponentsAnalysis(random_state=0)
    pipelines = [make_pipeline(StandardScaler(), learner, KNNClassifier()) for learner in learners]
    _, ours, theirs = (fit_and_score(pipeline, *split) for pipeline in pipelines)  # The first loads kernels.
    speedup = theirs.seconds / ours.seconds
    return Measurement(
        f"{ours}; NeighborhoodComponentsAnalysis {theirs}, {speedup:.0f} times as long",
        f"{MIN_NCA_SPEEDUP} times, and as accurate",
        speedup >= MIN_NCA_SPEEDUP and ours.accuracy >= theirs.accuracy,
    )


def measure_million_rows(kind: str) -> Measurement:
    X, y = make_classification(1_000_000, 50, n_informative=10, n_classes=4, random_state=0)
    MetricLearner(kind).fit_transform(X[:100], y[:100])
    seconds, peak_bytes = measure_time_and_memory(lambda: MetricLearner(kind).fit_transform(X, y))
    return Measurement(
        f"fit_transform in {format_seconds(seconds)}, with {peak_bytes / 1e6:.0f} MB above the input",
        f"{MAX_EXTRA_BYTES / 1e6:,.0f} MB",
        peak_bytes <= MAX_EXTRA_BYTES,
    )


def make_table_models() -> dict[str, BaseEstimator]:
    encoder = make_column_transformer(
        (SimpleImputer(strategy="median"), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    return {
        "`Recipe()`": Recipe(),
        "Random forest": make_pipeline(encoder, make_forest()),
        "Learned metric": make_learned_recipe(),
        "`AutoKNN()`": AutoKNN(),
    }


def evaluate_table(path: Path, split_count: int) -> Iterator[tuple[str, str, float, float]]:
    """Yield (table, model, accuracy in percent, fit seconds) for each model and 70:30 split."""
    X = pd.read_csv(path)
    y = X.pop("label")
    for seed in range(split_count):
        X_train, X_test, y_train, y_test = train_test_split(
            X, y, test_size=0.3, stratify=y, random_state=seed
        )
        for name, model in make_table_models().items():
            result = fit_and_score(model, X_train, y_train, X_test, y_test)
            yield path.name.partition(".")[0], name, 100 * result.accuracy, result.seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.metric_learning", description=__doc__)
    parser.add_argument("table_directory", type=Path)
    parser.add_argument("--splits", type=int, default=3, help="the number of random splits of each table")
    arguments = parser.parse_args()
    paths = sorted(arguments.table_directory.glob("*.csv*"))
    results = pd.DataFrame(
        [row for path in paths for row in evaluate_table(path, arguments.splits)],
        columns=["table", "model", "accuracy", "seconds"],
    )
    accuracies = results.pivot_table("accuracy", "table", "model", sort=False)
    gains = accuracies.sub(accuracies["Random forest"], axis=0).round(6)
    table = accuracies.map("{:.1f}".format)
    table.loc["**Mean**"] = accuracies.mean().map("{:.2f}".format)
    table.loc["Tables ahead of the forest"] = (gains > 0).sum().astype(str)
    table.loc["Tables behind it"] = (gains < 0).sum().astype(str)
    table.loc["Mean time to fit"] = results.groupby("model")["seconds"].mean().map(format_seconds)
    print(format_markdown(table))


if __name__ == "__main__":
    main()
