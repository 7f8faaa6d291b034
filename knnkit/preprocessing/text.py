"""Encodes a free-text column as TF-IDF rows of unit length."""

import functools
from collections.abc import Callable

import pandas as pd
from scipy import sparse
lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.preprocessing import normalize

from knnkit.utils.arrays import Floats
from knnkit.validation import check_rows

# The token of a text without words. As an all-zero row, it would be the nearest neighbor of most rows.
EMPTY_TOKEN = ""


def make_vectorizer(vocabulary: list[str] | None = None, idf: Floats | None = None) -> TfidfVectorizer:
    """Return an unfitted vectorizer, or a fitted one if `vocabulary` and `idf` are given."""
    vectorizer = TfidfVectorizer(analyzer=_tokenize_text, vocabulary=vocabulary, norm=None)
    if idf is not None:
        vectorizer.idf_ = idf
    return vectorizer


def vectorize_texts(vectorizer: TfidfVectorizer, column: pd.Series, *, fit: bool) -> sparse.csr_array:
    """Return one row per text, with shape (n_texts, n_words). `fit` learns the vocabulary and idf first."""
    texts = [str(text) for text in column.astype(object).fillna("").tolist()]
    rows = sparse.csr_array(vectorizer.fit_transform(texts) if fit else vectorizer.transform(texts))
    # This sorts the indices, so that the last bit of a norm does not depend on `fit`.
    return normalize(check_rows(rows), copy=False)


def _tokenize_text(text: str) -> list[str]:
    return _get_default_analyzer()(text) or [EMPTY_TOKEN]


@functools.cache
def _get_default_analyzer() -> Callable[[str], list[str]]:
    return TfidfVectorizer().build_analyzer()
