"""The regressor, the neighbor graph, softmax weights, explanations, suspects and bagging, beside peers."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import softmax
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor, KNeighborsTransformer
from sklearn.preprocessing import scale

from benchmarks.harness import Case, Comparison, Measurement, format_seconds, measure_best_time
from knnkit import BaggedKNNClassifier, KNNClassifier, KNNRegressor, KNNTransformer
from knnkit.cli import main

ROW_COUNT = 50_000
COLUMN_COUNT = 64
QUERY_COUNT = 5_000
K = 10
REVIEW_SHAPE = (20_000, 16)
REVIEWED_SUSPECT_COUNT = 500
MAX_TIME_RATIO_TO_CLASSIFIER = 1.25
# Linear time gives 4 for four times the rows and queries, and quadratic time 16.
MAX_DISJOINT_TIME_RATIO = 8


def generate_cases(data_directory: Path) -> Iterator[Case]:
    shape = f"{ROW_COUNT:,} × {COLUMN_COUNT}, {QUERY_COUNT:,} queries"
    yield f"KNNRegressor, {shape}", compare_regressor
    yield f"KNNTransformer, {shape}", compare_transformer
    yield f"Softmax weights, {shape}", compare_softmax
    yield f"explain_predictions, {shape}", compare_explanations
    yield (
        "knn --suspects, CSV of {:,} × {} with 5% of the labels flipped".format(*REVIEW_SHAPE),
        compare_suspects,
    )
    yield f"Minkowski distance with p = 3, {ROW_COUNT:,} × {COLUMN_COUNT}, 100 queries", compare_minkowski
    yield f"KNNRegressor and KNNTransformer against KNNClassifier, {shape}", measure_time_ratios
    for model in BaggedKNNClassifier(metric="cosine"), KNNRegressor(metric="cosine"):
        title = f"{type(model).__name__}, sparse queries that tie with every row"
        yield title, partial(measure_disjoint_scaling, model)


def make_data() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return Gaussian training rows, their labels, and queries."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROW_COUNT, COLUMN_COUNT))
    return X, X[:, :4].argmax(axis=1), rng.standard_normal((QUERY_COUNT, COLUMN_COUNT))


def compare_regressor() -> Comparison:
    X, _, queries = make_data()
    y = X[:, :4].sum(axis=1)
    return Comparison(
        lambda: KNNRegressor(K).fit(X, y).predict(queries),
        {"scikit-learn": lambda: KNeighborsRegressor(K, n_jobs=-1).fit(X, y).predict(queries)},
        check_agreement=np.allclose,
    )


def compare_transformer() -> Comparison:
    X, _, queries = make_data()
    return Comparison(
        lambda: KNNTransformer(K).fit(X).transform(queries),
        {"scikit-learn": lambda: KNeighborsTransformer(n_neighbors=K, n_jobs=-1).fit(X).transform(queries)},
        check_agreement=lambda ours, theirs: np.array_equal(ours.indices, theirs.indices),
    )


def compare_softmax() -> Comparison:
    X, y, queries = make_data()
    peer = KNeighborsClassifier(K, weights=lambda distances: softmax(-distances, axis=1), n_jobs=-1)
    return Comparison(
        lambda: KNNClassifier(K, weights="softmax").fit(X, y).predict_proba(queries),
        {"scikit-learn": lambda: peer.fit(X, y).predict_proba(queries)},
        check_agreement=np.allclose,
    )


def compare_explanations() -> Comparison:
    X, y, queries = make_data()

    def tabulate_neighbors() -> pd.DataFrame:
        distances, rows = KNeighborsClassifier(K, n_jobs=-1).fit(X, y).kneighbors(queries)
        columns = {"train_row": rows.ravel(), "label": y[rows.ravel()], "distance": distances.ravel()}
        return pd.DataFrame({"query": np.arange(QUERY_COUNT).repeat(K), **columns, "vote": 1 / K})

    return Comparison(
        lambda: KNNClassifier(K).fit(X, y).explain_predictions(queries),
        {"scikit-learn's kneighbors": tabulate_neighbors},
        check_agreement=lambda ours, theirs: np.allclose(ours.to_numpy(float), theirs.to_numpy(float)),
    )


def compare_suspects() -> Comparison:
    rng = np.random.default_rng(0)
    X = rng.standard_normal(REVIEW_SHAPE).round(4)
    is_flipped = rng.random(len(X)) < 0.05
    directory = tempfile.TemporaryDirectory()  # The jobs refer to it, so it lasts as long as they do.
    table = pd.DataFrame(X).add_prefix("x").assign(label=(X[:, :4].sum(axis=1) > 0) ^ is_flipped)
    table.to_csv(Path(directory.name, "rows.csv"), index=False)

    def review_with_command() -> np.ndarray:
        review_path = Path(directory.name, "review.csv")
        with redirect_stdout(io.StringIO()):
            main([str(Path(directory.name, "rows.csv")), "--suspects", str(review_path)])
        return pd.read_csv(review_path)["row"].to_numpy() - 1

    def review_with_scikit_learn() -> np.ndarray:
        """Rank the rows by their own label's cross-validated probability, among as many neighbors."""
        rows = pd.read_csv(Path(directory.name, "rows.csv"))
        model = KNeighborsClassifier(64, weights="distance", n_jobs=-1)
        features = scale(rows.drop(columns="label"))
        probabilities = cross_val_predict(model, features, rows["label"], method="predict_proba")
        rows["score"] = np.where(rows["label"], probabilities[:, 0], probabilities[:, 1])
        suspects = rows[rows["score"] > 0.5].sort_values("score", ascending=False)
        suspects.to_csv(Path(directory.name, "review.csv"))
        return suspects.index.to_numpy()

    def describe_precision(ours: np.ndarray, theirs: np.ndarray) -> str:
        return (
            f"has {is_flipped[theirs[:REVIEWED_SUSPECT_COUNT]].mean():.0%} flips in its first "
            f"{REVIEWED_SUSPECT_COUNT}, and knnkit {is_flipped[ours[:REVIEWED_SUSPECT_COUNT]].mean():.0%}"
        )

    return Comparison(
        review_with_command, {"scikit-learn": review_with_scikit_learn}, check_agreement=describe_precision
    )


def compare_minkowski() -> Comparison:
    X, y, queries = make_data()
    return Comparison(
        lambda: KNNClassifier(K, p=3).fit(X, y).predict_proba(queries[:100]),
        {
            "scikit-learn": lambda: (
                KNeighborsClassifier(K, p=3, n_jobs=-1).fit(X, y).predict_proba(queries[:100])
            )
        },
        target=None,
        check_agreement=np.allclose,
    )


def measure_time_ratios() -> Measurement:
    X, y, queries = make_data()
    classifier_seconds, _ = measure_best_time(lambda: KNNClassifier(K).fit(X, y).predict(queries))
    regressor_seconds, _ = measure_best_time(lambda: KNNRegressor(K).fit(X, y).predict(queries))
    transformer_seconds, _ = measure_best_time(lambda: KNNTransformer(K).fit(X).transform(queries))
    return Measurement(
        f"classifier {format_seconds(classifier_seconds)}, regressor {format_seconds(regressor_seconds)}, "
        f"transformer {format_seconds(transformer_seconds)}",
        f"at most {MAX_TIME_RATIO_TO_CLASSIFIER} times the classifier's",
        max(regressor_seconds, transformer_seconds) <= MAX_TIME_RATIO_TO_CLASSIFIER * classifier_seconds,
    )


def measure_disjoint_scaling(model: BaggedKNNClassifier | KNNRegressor) -> Measurement:
    def measure_seconds(row_count: int) -> float:
        identity = sparse.eye_array(2 * row_count, format="csr")
        X = identity[:row_count]
        queries = identity[row_count:]
        return measure_best_time(lambda: model.fit(X, np.arange(row_count) % 3).predict(queries))[0]

    small_seconds = measure_seconds(25_000)
    large_seconds = measure_seconds(100_000)
    return Measurement(
        f"{format_seconds(small_seconds)} for 25,000 rows and queries, "
        f"{format_seconds(large_seconds)} for 100,000",
        "linear",
        large_seconds <= MAX_DISJOINT_TIME_RATIO * small_seconds,
    )
