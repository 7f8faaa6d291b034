"""Pruning, bootstrapping and bagging: their speed, and their effect on accuracy."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from imblearn.under_sampling import EditedNearestNeighbours
from numpy.typing import ArrayLike
from sklearn.ensemble import BaggingClassifier
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

from benchmarks.harness import Case, Comparison, Measurement, format_seconds, load_dataset, measure_best_time
from knnkit import BaggedKNNClassifier, Bootstrapper, FeatureScaler, KNNClassifier, OutlierPruner
from knnkit.datasets import add_label_noise, make_fukunaga
from knnkit.utils.arrays import Array, Matrix
from knnkit.utils.parallel import get_thread_count

type LabeledRows = tuple[Matrix, Array]
type Sampler = Bootstrapper | OutlierPruner
type Percentages = tuple[int, int]  # Without and with a sampler.

TEXT_DATASETS = ("r8", "20news")
TOLERANCE_POINTS = 2
PRUNED_DATASETS = [
    ("letter", 0),
    ("letter", 0.2),
    ("satimage", 0),
    ("svmguide1", 0),
    ("splice", 0),
    ("r8", 0),
]


def generate_cases(data_directory: Path) -> Iterator[Case]:
    for name, noise in PRUNED_DATASETS:
        title = f"{name}, {noise:.0%} wrong labels" if noise else name
        yield f"Prune {title}: one round", partial(compare_single_round, data_directory, name, noise)
        yield f"Prune {title}: all rounds", partial(measure_all_rounds, data_directory, name, noise)
    for name in "letter", "dna", "r8":
        yield f"Bootstrap {name}", partial(compare_bootstrap, data_directory, name)
    yield "Bag satimage, against 10 resamples", partial(compare_bagging, data_directory, "satimage")
    measure = partial(measure_accuracy_change, data_directory)
    yield (
        "1-NN on letter, 20% wrong labels, pruned",
        partial(measure, "letter", OutlierPruner(), (77, 92), 0.2),
    )
    for target, expected in (0.9, None), (1, (72, 55)):
        pruner = OutlierPruner(target_accuracy=target)
        yield f"1-NN on splice, pruned to {target:.0%}", partial(measure, "splice", pruner, expected)
    for name, expected in ("dna", (74, 86)), ("splice", (71, 82)), ("satimage", None), ("letter", None):
        yield f"1-NN on {name}, bootstrapped", partial(measure, name, Bootstrapper(), expected)
    yield "1-NN on I-I, 32 rows a class, bootstrapped", measure_small_sample_error


def load_scaled(data_directory: Path, name: str, noise: float = 0) -> tuple[LabeledRows, LabeledRows]:
    """Return the training and test sets under `std` or, for text, tf-idf. `noise` flips training labels."""
    X, y, X_test, y_test = load_dataset(data_directory, name, dense=name not in TEXT_DATASETS)
    scaler = FeatureScaler("tfidf" if name in TEXT_DATASETS else "std").fit(X)
    noisy_labels = add_label_noise(y, noise, random_state=0)
    return (scaler.transform(X), noisy_labels), (scaler.transform(X_test), y_test)


def get_dataset_metric(name: str) -> str:
    return "cosine" if name in TEXT_DATASETS else "euclidean"


def make_full_pruner(name: str, max_rounds: int | None) -> OutlierPruner:
    return OutlierPruner(
        target_accuracy=1, max_removed=1, max_rounds=max_rounds, metric=get_dataset_metric(name)
    )


def compare_single_round(data_directory: Path, name: str, noise: float) -> Comparison:
    # Text rows have unit norm, so the peer's Euclidean order is the cosine order.
    (X, y), _ = load_scaled(data_directory, name, noise)
    peer = EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode", n_jobs=get_thread_count())
    return Comparison(
        lambda: make_full_pruner(name, 1).fit_resample(X, y),
        {"imbalanced-learn": lambda: peer.fit_resample(X, y)},
        target=4,
        # The peer gives a tied vote to the first label, so it keeps slightly different rows.
        check_agreement=lambda ours, theirs: abs(len(ours[1]) - len(theirs[1])) < 0.05 * len(y),
    )


def measure_all_rounds(data_directory: Path, name: str, noise: float) -> Measurement:
    (X, y), _ = load_scaled(data_directory, name, noise)
    pruner = make_full_pruner(name, None)
    seconds, _ = measure_best_time(partial(pruner.fit_resample, X, y))
    single_round_seconds, _ = measure_best_time(partial(make_full_pruner(name, 1).fit_resample, X, y))
    ratio = seconds / single_round_seconds
    value = f"{len(pruner.history_)} rounds in {format_seconds(seconds)}: {ratio:.1f} times one round"
    return Measurement(value, "at most 3 times", ratio <= 3)


def compare_bootstrap(data_directory: Path, name: str) -> Comparison:
    """No library has this step, so the peer is built on scikit-learn's search."""
    (X, y), _ = load_scaled(data_directory, name)

    def average_with_scikit_learn() -> list[Matrix]:
        search = NearestNeighbors(n_neighbors=5, n_jobs=-1 if name in TEXT_DATASETS else None)
        class_rows = (X[y == label] for label in np.unique(y))
        return [search.fit(rows).kneighbors_graph(rows) @ rows / 5 for rows in class_rows]

    bootstrapper = Bootstrapper(metric=get_dataset_metric(name))
    return Comparison(lambda: bootstrapper.fit_resample(X, y), {"scikit-learn": average_with_scikit_learn})


def compare_bagging(data_directory: Path, name: str) -> Comparison:
    (X, y), (queries, _) = load_scaled(data_directory, name)
    peer = BaggingClassifier(KNeighborsClassifier(1), max_samples=0.5, random_state=0)
    return Comparison(
        lambda: BaggedKNNClassifier().fit(X, y).predict(queries),
        {"scikit-learn": lambda: peer.fit(X, y).predict(queries)},
        check_agreement=lambda ours, theirs: np.mean(ours == theirs) > 0.9,
    )


def measure_accuracy_change(
    data_directory: Path, name: str, sampler: Sampler, expected: Percentages | None, noise: float = 0
) -> Measurement:
    accuracies = compute_accuracies(sampler, *load_scaled(data_directory, name, noise))
    return describe_change("accuracy", accuracies, expected)


def measure_small_sample_error() -> Measurement:
    test_set = make_fukunaga("I-I", 1000, random_state=100)
    training_sets = (make_fukunaga("I-I", 32, random_state=seed) for seed in range(100))
    accuracies = [
        compute_accuracies(Bootstrapper(), training_set, test_set) for training_set in training_sets
    ]
    return describe_change("error", 100 - np.mean(accuracies, axis=0), (19, 14))


def compute_accuracies(sampler: Sampler, training_set: LabeledRows, test_set: LabeledRows) -> list[float]:
    """Return the accuracy of 1-NN in percent, without and with the sampler."""
    training_sets = training_set, sampler.fit_resample(*training_set)
    return [100 * KNNClassifier(1).fit(X, y).score(*test_set) for X, y in training_sets]


def describe_change(quantity: str, percentages: ArrayLike, expected: Percentages | None) -> Measurement:
    before, after = np.asarray(percentages)
    value = f"{quantity} {before:.1f}% to {after:.1f}%"
    if expected is None:
        return Measurement(value)
    is_met = np.allclose([before, after], expected, rtol=0, atol=TOLERANCE_POINTS)
    return Measurement(value, f"about {expected[0]}% to {expected[1]}%", is_met)
