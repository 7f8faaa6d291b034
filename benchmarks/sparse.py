"""Sparse search on short texts and names: against peers, across threads, and under other settings."""

import functools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer, TfidfVectorizer

from benchmarks.harness import Case, Comparison, Measurement, format_seconds, measure_best_time
from benchmarks.peers import make_search_comparison
from knnkit import KNNClassifier
from knnkit.utils.arrays import Ints

type Dataset = tuple[sparse.csr_matrix, Ints, sparse.csr_matrix]  # Training rows, labels and queries.

VOCABULARY_SIZE = 60_000
STOP_WORD_COUNT = 40
TARGET_RATIOS = {"tf-idf texts": 2, "hashed texts": 2, "names": 3}


def generate_cases(data_directory: Path) -> Iterator[Case]:
    for name, target in TARGET_RATIOS.items():
        yield f"{name}, cosine", partial(compare_search, name, 10, "cosine", target)
    yield "tf-idf texts, cosine, k = 100", partial(compare_search, "tf-idf texts", 100, "cosine", None)
    yield "texts hashed to 2^24 columns, cosine", partial(compare_search, "wide texts", 10, "cosine", None)
    for metric in "cosine", "euclidean", "manhattan", "jaccard":
        yield (
            f"tf-idf texts, {metric}, two threads over one",
            partial(measure_scaling, "tf-idf texts", metric),
        )
    yield "tf-idf texts, one query", partial(measure_single_query, "tf-idf texts")


def make_texts(text_count: int, rng: np.random.Generator) -> list[str]:
    """Return headlines of about 6 words with Zipf frequencies and no stop words. 3% are duplicates."""
    words = np.array(["".join(letters) for letters in rng.choice(list("abcdefghij"), (VOCABULARY_SIZE, 9))])
    lengths = 2 + rng.poisson(4, text_count)
    ranks = STOP_WORD_COUNT * (VOCABULARY_SIZE / STOP_WORD_COUNT) ** rng.random(lengths.sum()) ** 1.25
    texts = [" ".join(text) for text in np.split(words[ranks.astype(int)], lengths.cumsum()[:-1])]
    for target, source in rng.integers(text_count, size=(text_count // 30, 2)):
        texts[target] = texts[source]
    return texts


def make_names(name_count: int, rng: np.random.Generator) -> list[str]:
    """Return first and last names of 2 or 3 syllables. Syllables and names have skewed frequencies."""
    onsets = ["", "ch", "br", "st", *"bdghjklmnprstvw"]
    syllables = [onset + vowel + coda for onset in onsets for vowel in "aeiou" for coda in ["", "", *"nrls"]]
    rng.shuffle(syllables)

    def sample_skewed(values: list[str], sample_count: int, skew: int) -> list[str]:
        return [values[index] for index in (len(values) * rng.random(sample_count) ** skew).astype(int)]

    names = ["".join(sample_skewed(syllables, length, 2)) for length in rng.integers(2, 4, 33_000)]
    first_names = sample_skewed(names[:3000], name_count, 3)
    last_names = sample_skewed(names[3000:], name_count, 2)
    return [f"{first} {last}" for first, last in zip(first_names, last_names, strict=True)]


@functools.lru_cache(maxsize=1)
def make_dataset(name: str) -> Dataset:
    """Return vectorized documents exactly as scikit-learn gives them, with random labels."""
    rng = np.random.default_rng(0)
    vectorizer = {
        "tf-idf texts": TfidfVectorizer(stop_words="english", ngram_range=(1, 2)),
        "hashed texts": HashingVectorizer(stop_words="english", ngram_range=(1, 2)),
        "wide texts": HashingVectorizer(stop_words="english", ngram_range=(1, 2), n_features=2**24),
        "names": TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 3)),
    }[name]
    documents = make_names(55_000, rng) if name == "names" else make_texts(118_000, rng)
    query_count = 5000 if name == "names" else 10_000
    X = vectorizer.fit_transform(documents[query_count:])
    return X, rng.integers(20, size=X.shape[0]), vectorizer.transform(documents[:query_count])


def compare_search(name: str, k: int, metric: str, target: float | None) -> Comparison:
    comparison = make_search_comparison(*make_dataset(name), k, metric, target, sparse=True)
    del comparison.peers["scikit-learn"]  # It is far slower than the others, and takes a minute.
    return comparison


def measure_scaling(name: str, metric: str) -> Measurement:
    X, y, queries = make_dataset(name)

    def classify_queries(n_jobs: int) -> None:
        KNNClassifier(10, metric=metric, n_jobs=n_jobs).fit(X, y).predict(queries)

    one_thread, two_threads = (measure_best_time(partial(classify_queries, n_jobs))[0] for n_jobs in (1, 2))
    speedup = one_thread / two_threads
    return Measurement(f"{speedup:.2f} times, to {format_seconds(two_threads)}", "1.9 times", speedup >= 1.9)


def measure_single_query(name: str) -> Measurement:
    X, y, queries = make_dataset(name)
    model = KNNClassifier(10, metric="cosine").fit(X, y)
    return Measurement(format_seconds(measure_best_time(partial(model.predict, queries[[0]]))[0]))
