"""Encoding and scaling against scikit-learn, and the accuracy of the default `Recipe` on tables."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import preprocessing
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import knnkit
from benchmarks.harness import Case, Comparison, Measurement, load_dataset
from knnkit.datasets import make_word_counts
from knnkit.preprocessing import TableEncoder, ignore_unknown_categories
from knnkit.utils.arrays import Array, Matrix

PEER_SCALERS = {
    "std": preprocessing.StandardScaler(with_mean=False),
    "minmax": preprocessing.MinMaxScaler(),
    "maxabs": preprocessing.MaxAbsScaler(),
    "l2": preprocessing.Normalizer(),
    "tfidf": TfidfTransformer(),
}
MIN_TABLE_ACCURACY = 0.79


def generate_cases(data_directory: Path) -> Iterator[Case]:
    for method in ("std", "minmax", "maxabs", "l2"):
        yield (
            f"Scale mnist as float64, {method}",
            functools.partial(compare_scalers, data_directory, "mnist", method),
        )
    for method in ("std", "maxabs", "l2", "tfidf"):
        yield f"Scale 20news, {method}", functools.partial(compare_scalers, data_directory, "20news", method)
    yield "Encode 100,000 rows of 10 numbers and 10 categories", compare_encoders
    yield "Free text: fit 20,000 messages, predict 2,000", compare_text_classifiers
    yield "Vector column: fit 20,000 × 384, predict 2,000", compare_vector_classifiers
    yield "Model file of 20,000 × 384 float16 embeddings", measure_embedding_file
    # CSV files whose last column is `label`, such as those of UCI++.
    if paths := sorted(data_directory.with_name("tables").glob("*.csv.xz")):
        yield f"Mean accuracy of Recipe() on {len(paths)} tables", functools.partial(measure_accuracy, paths)


def is_close(ours: Matrix, theirs: Matrix) -> bool:
    return abs(ours - theirs).max() < 1e-8


def has_same_predictions(ours: Array, theirs: Array) -> bool:
    """Allow for tied neighbors and votes, which scikit-learn resolves by row and label order."""
    return bool(np.mean(ours == theirs) > 0.98)


def compare_scalers(data_directory: Path, name: str, method: str) -> Comparison:
    X = load_dataset(data_directory, name)[0].astype(float)
    # scikit-learn keeps a constant column, and knnkit sets it to 0.
    is_kept = np.isfinite(knnkit.FeatureScaler().fit(X).scale_)
    return Comparison(
        lambda: knnkit.FeatureScaler(method).fit_transform(X),
        {"scikit-learn": lambda: PEER_SCALERS[method].fit_transform(X)},
        check_agreement=lambda ours, theirs: is_close(ours[:, is_kept], theirs[:, is_kept]),
    )


def compare_encoders() -> Comparison:
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(rng.normal(size=(100_000, 10))).add_prefix("number")
    categories = pd.DataFrame(rng.choice(list("abcdefgh"), numbers.shape)).add_prefix("category")
    table = numbers.mask(numbers > 2).join(categories)
    peer = make_column_transformer(
        (SimpleImputer(strategy="median"), numbers.columns),
        (preprocessing.OneHotEncoder(sparse_output=False), categories.columns),
    )
    return Comparison(
        lambda: TableEncoder().fit_transform(table),
        {"scikit-learn": lambda: peer.fit_transform(table)},
        check_agreement=is_close,
    )


def compare_text_classifiers() -> Comparison:
    counts, y = make_word_counts(22_000, n_classes=2, length=25, random_state=0)
    documents = np.split(counts.indices, counts.indptr[1:-1])
    texts = [" ".join(f"word{index}" for index in document) for document in documents]
    peer = make_pipeline(TfidfVectorizer(), KNeighborsClassifier(metric="cosine", n_jobs=-1))
    return Comparison(
        lambda: knnkit.Recipe().fit(texts[2000:], y[2000:]).predict(texts[:2000]),
        {"scikit-learn": lambda: peer.fit(texts[2000:], y[2000:]).predict(texts[:2000])},
        check_agreement=has_same_predictions,
    )


def make_embeddings(row_count: int, dtype: type) -> tuple[pd.DataFrame, Array]:
    vectors = preprocessing.normalize(np.random.default_rng(0).normal(size=(row_count, 384)))
    return pd.DataFrame({"embedding": list(vectors.astype(dtype))}), vectors[:, 0] > 0


def compare_vector_classifiers() -> Comparison:
    table, y = make_embeddings(22_000, np.float32)
    peer = make_pipeline(
        preprocessing.FunctionTransformer(lambda rows: np.stack(rows["embedding"].tolist())),
        KNeighborsClassifier(n_jobs=-1),
    )
    return Comparison(
        lambda: knnkit.Recipe().fit(table[2000:], y[2000:]).predict(table[:2000]),
        {"scikit-learn": lambda: peer.fit(table[2000:], y[2000:]).predict(table[:2000])},
        target=1,
        check_agreement=has_same_predictions,
    )


def measure_embedding_file() -> Measurement:
    table, y = make_embeddings(20_000, np.float16)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.knn")
        knnkit.save(knnkit.Recipe().fit(table, y), path)
        bytes_per_value = path.stat().st_size / (len(table) * 384)
    return Measurement(f"{bytes_per_value:.2f} bytes per value", "2.1", bytes_per_value <= 2.1)


def measure_accuracy(paths: list[Path]) -> Measurement:
    scores = []
    for path in paths:
        X = pd.read_csv(path)
        y = X.pop("label")
        X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, stratify=y, random_state=0)
        with ignore_unknown_categories():
            scores.append(knnkit.Recipe().fit(X_train, y_train).score(X_test, y_test))
    accuracy = float(np.mean(scores))
    return Measurement(f"{accuracy:.1%}", f"{MIN_TABLE_ACCURACY:.0%}", accuracy >= MIN_TABLE_ACCURACY)
