"""Fits many recipes to one training set, and runs each step that they share only once."""

import copy
import functools
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator, clone

from knnkit.classifier import KNNClassifier
from knnkit.evaluation.copies import count_neighbors_without_copies, find_copies
from knnkit.neighbors import is_approximate
from knnkit.preprocessing import TableEncoder
from knnkit.recipe import Recipe
from knnkit.recipe.fitting import FittedStep, apply_transformer, fit_step, is_transformer
from knnkit.search.neighbor_counts import NeighborCounts
from knnkit.utils.arrays import Array, Ints, Matrix

MAX_CACHE_ENTRIES = 200
MAX_CACHE_BYTES = 5e8
VOTE_PARAMS = ("weights", "temperature", "class_weight")
_INDEX_SIZE_FACTOR = 2  # An index holds a copy of its rows, and a filter of about that size.


class FoldSearch(NamedTuple):
    """A fitted recipe and the test rows' neighbors. The times count shared steps in full."""

    model: Recipe
    neighbors: NeighborCounts
    fit_seconds: float
    search_seconds: float


@dataclass(eq=False)
class _CacheEntry:
    """A fitted step with its output for the test rows: transformed rows, or a classifier's neighbors."""

    fitted: FittedStep
    byte_count: int
    output: Matrix | NeighborCounts | None = None
    output_seconds: float = 0.0

    def store_output(self, compute_output: Callable[[], Matrix | NeighborCounts]) -> None:
        start_time = time.perf_counter()
        output = compute_output()
        self.output_seconds = time.perf_counter() - start_time
        self.byte_count += _estimate_cached_bytes(output) - _estimate_cached_bytes(self.output)
        self.output = output


class CachedFold:
    """Training rows and test rows, with a cache of the steps fitted to them.

    A step is cached under its parameters and the step before it, so a change recomputes only the later steps.
    Do not modify the rows, or any result, while the fold is in use.

    Parameters
    ----------
    X, y
        The training rows and their labels.
    queries : optional
        The test rows. Without them, each training row is classified by the others, without its copies.
    max_bytes : float, default=5e8
        Above this size, the least recently used steps are evicted. Those of the latest recipe always stay.

    Examples
    --------
    >>> fold = CachedFold([[0], [1], [2], [9]], ["a", "a", "a", "b"], [[8]])
    >>> fold.search(Recipe(n_neighbors=1), max_k=3).neighbors.keys.tolist()
    [1, 0, 0]
    """

    def __init__(
        self,
        X: Matrix,
        y: Array,
        queries: Matrix | None = None,
        max_bytes: float = MAX_CACHE_BYTES,
    ) -> None:
        self.X = X
        self.y = y
        self.queries = queries
        self.max_bytes = max_bytes
        self._source = FittedStep(X, y)
        self._entries: OrderedDict[Hashable, _CacheEntry] = OrderedDict()

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # A worker process starts with an empty cache.
        return CachedFold, (self.X, self.y, self.queries, self.max_bytes)

    @property
    def byte_count(self) -> int:
        """The approximate size of the cached steps."""
        return sum(entry.byte_count for entry in self._entries.values())

    @functools.cached_property
    def copy_codes(self) -> Ints | None:
        """The result of `find_copies` for leave-one-out, or None if there are test rows."""
        if self.queries is not None:
            return None
        encoded = self._entries[self._ensure_cached(self._source, TableEncoder())].fitted
        return find_copies(encoded.rows, encoded.step)

    def fit(self, recipe: Recipe) -> Recipe:
        """Return a fitted copy of `recipe`."""
        return self._fit_steps(recipe)[0]

    def transform(self, recipe: Recipe) -> tuple[Matrix, Array, Matrix | None]:
        """Return the training rows, their labels and the test rows, as the recipe's classifier gets them."""
        model, entries = self._fit_steps(recipe)
        fitted = entries[-1].fitted
        return fitted.rows, np.asarray(fitted.labels), self._transform_queries(model, entries)

    def search(self, recipe: Recipe, max_k: int = 1) -> FoldSearch:
        """Search for the recipe's `n_neighbors`, and for up to `max_k` as far as the training rows allow."""
        model, entries = self._fit_steps(recipe)
        classifier = model.classifier_
        k = int(model.n_neighbors)
        # Asked for more than the k that it is tuned for, an approximate search may find other rows.
        if not is_approximate(model.algorithm):
            k = max(k, min(int(max_k), len(classifier.labels_) - self._count_excluded_rows()))
        entry = entries[-1]
        if entry.output is None or entry.output.k < k:
            queries = self._transform_queries(model, entries)
            if (copy_codes := self.copy_codes) is None:
                entry.store_output(lambda: classifier.count_neighbors(queries, k))
            else:
                rows = entry.fitted.rows
                entry.store_output(lambda: count_neighbors_without_copies(classifier, rows, copy_codes, k))
            self._evict_entries(len(entries))
        assert entry.output is not None
        fit_seconds = sum(entry.fitted.seconds for entry in entries)
        search_seconds = sum(entry.output_seconds for entry in entries)
        return FoldSearch(model, entry.output, fit_seconds, search_seconds)

    def _count_excluded_rows(self) -> int:
        if self.queries is not None:
            return 0
        return 1 if self.copy_codes is None else int(np.bincount(self.copy_codes).max())

    def _ensure_cached(self, previous: FittedStep, step: BaseEstimator) -> Hashable:
        """Fit `step` to the output of `previous` unless that is cached, and return its cache key."""
        is_classifier = isinstance(step, KNNClassifier)
        key = previous, make_search_cache_key(step) if is_classifier else _make_cache_key(step)
        if key not in self._entries:
            fitted = fit_step(previous, step)
            byte_count = _estimate_cached_bytes(fitted.rows)
            if is_classifier:
                byte_count *= _INDEX_SIZE_FACTOR
            elif fitted.rows is previous.rows:
                byte_count = 0
            self._entries[key] = _CacheEntry(fitted, byte_count)
        return key

    def _fit_steps(self, recipe: Recipe) -> tuple[Recipe, list[_CacheEntry]]:
        used_entries: dict[Hashable, _CacheEntry] = {}

        def fit_cached_step(previous: FittedStep, step: BaseEstimator) -> FittedStep:
            key = self._ensure_cached(previous, step)
            used_entries[key] = self._entries[key]
            return used_entries[key].fitted

        try:
            model = clone(recipe).fit_with(fit_cached_step, self._source)
        finally:
            for key in reversed(used_entries):  # A step must outlast those that depend on it.
                self._entries.move_to_end(key)
            self._evict_entries(len(used_entries))
        # The cached classifier may vote differently. A shallow copy shares its index.
        vote_params = {name: getattr(model, name) for name in ("n_neighbors", "n_jobs", *VOTE_PARAMS)}
        model.steps_["classify"] = copy.copy(model.classifier_).set_params(**vote_params)
        return model, list(used_entries.values())

    def _transform_queries(self, model: Recipe, entries: list[_CacheEntry]) -> Matrix | None:
        if self.queries is None:
            return model.transform_queries(None)  # Raises if a step has used the labels.
        queries = self.queries
        for entry in entries:
            if is_transformer(entry.fitted.step):
                if entry.output is None:
                    entry.store_output(functools.partial(apply_transformer, entry.fitted.step, queries))
                queries = entry.output
        return queries

    def _evict_entries(self, min_entry_count: int) -> None:
        while len(self._entries) > min_entry_count and (
            len(self._entries) > MAX_CACHE_ENTRIES or self.byte_count > self.max_bytes
        ):
            self._entries.popitem(last=False)


def make_search_cache_key(model: Recipe | KNNClassifier) -> Hashable:
    """Return a key that is equal for models whose neighbor searches give the same result."""
    # An approximate index is tuned for `n_neighbors`, so only exact search can ignore it.
    if is_approximate(model.algorithm):
        return _make_cache_key(model, *VOTE_PARAMS)
    return _make_cache_key(model, *VOTE_PARAMS, "n_neighbors")


def _make_cache_key(value: object, *ignored_params: str) -> Hashable:
    """Return a key that is equal for estimators, or parameter values, that behave the same."""
    if hasattr(value, "get_params"):
        params = value.get_params(deep=False)
        for name in (*ignored_params, "n_jobs"):
            params.pop(name, None)
        return id(type(value)), _make_cache_key(params)
    if isinstance(value, dict):
        return frozenset((name, _make_cache_key(item)) for name, item in value.items())
    if isinstance(value, list | tuple | np.ndarray):
        return tuple(map(_make_cache_key, value))
    return (type(value), value) if isinstance(value, Hashable) else object()


def _estimate_cached_bytes(value: Matrix) -> int:
    if sparse.issparse(value):
        value = value.data, value.indices, value.indptr
    return (
        sum(map(_estimate_cached_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)
    )
