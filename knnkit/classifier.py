"""The k-nearest neighbors classifier, and the voting methods that it shares with the Dask classifier."""

import copy
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin

from knnkit.io.schema import FileSchema, get_schema
from knnkit.neighbors import APPROXIMATE_ALGORITHMS, IndexedEstimator, NeighborsEstimator, RandomSeed
from knnkit.search.neighbor_counts import EarlyExit, NeighborCounts, RowKeys, concatenate_counts
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.validation import check_input, encode_labels
from knnkit.voting import (
    ClassWeight,
    VoteConfig,
    check_weights,
    compute_class_weights,
    make_vote_config,
    predict_probabilities,
    select_classes,
)
lazy from knnkit.explanation import list_voters

ALGORITHMS = ("exact", *APPROXIMATE_ALGORITHMS)


class VotingMixin(ClassifierMixin, IndexedEstimator):
    """Classification by the neighbors' vote, on any `SearchIndex`.

    The vote's parameters are read at each call, so `set_params` changes them without a new fit.
    """

    weights: str
    temperature: float
    class_weight: ClassWeight
    classes_: Array
    class_sizes_: Ints
    schema_: FileSchema | None
    _class_keys: object  # The `keys` by which `index_` counts rows by class.
    _cached_vote: tuple[tuple[str, float, ClassWeight], VoteConfig, EarlyExit]

    @property
    def class_weights_(self) -> Floats:
        """The weight of each class under `class_weight`, with shape (n_classes,)."""
        return compute_class_weights(self.class_weight, self.classes_, self.class_sizes_)

    @property
    def layout_(self) -> dict[str, object] | None:
        """`schema_` as a dict, or None if the training rows were not read from a file."""
        return None if self.schema_ is None else self.schema_.to_dict()

    def predict(self, X: Matrix | None = None) -> Array:
        """Return the label that wins each query's vote, with shape (n_queries,)."""
        queries, k = self._validate_query(X, None)
        config = self.get_vote_config()

        def vote(query_indices: Ints, neighbors: NeighborCounts) -> tuple[Ints, Ints]:
            return query_indices, select_classes(neighbors, k, config)

        early_exit = self._cached_vote[2]
        batches = self.index_.map_neighbor_counts(queries, k, self._class_keys, vote, early_exit=early_exit)
        class_codes = np.empty(sum(len(query_indices) for query_indices, _ in batches), np.int64)
        for query_indices, batch_codes in batches:
            class_codes[query_indices] = batch_codes
        return self.classes_[class_codes]

    def predict_proba(self, X: Matrix | None = None) -> Floats:
        """Return the fraction of the votes for each of `classes_`, with shape (n_queries, n_classes)."""
        queries, k = self._validate_query(X, None)
        config = self.get_vote_config()
        return predict_probabilities(self._count_by_class(queries, k, "unanimity"), k, config, self.n_jobs)

    def count_neighbors(self, X: Matrix | None = None, n_neighbors: int | None = None) -> NeighborCounts:
        """Return the neighbors by distance and class, from which `knnkit.voting` votes for any smaller k."""
        return self._count_by_class(*self._validate_query(X, n_neighbors), early_exit=None)

    def get_vote_config(self) -> VoteConfig:
        """Return this model's vote parameters, in the form that `knnkit.voting` takes."""
        self._check_fitted()
        if self._cached_vote[0] != (self.weights, self.temperature, self.class_weight):
            self._cache_vote_config(self.index_.metric.name)
        return self._cached_vote[1]

    def _cache_vote_config(self, metric_name: str) -> None:
        """Validate and convert the vote's parameters, which is too slow to repeat for each single query."""
        check_weights(self.weights, metric_name, self.temperature)
        config = make_vote_config(self.class_sizes_, self.weights, self.class_weights_, self.temperature)
        is_unweighted = self.weights == "uniform" and config.class_weights.min() == 1
        params = self.weights, self.temperature, copy.copy(self.class_weight)
        self._cached_vote = params, config, "plurality" if is_unweighted else "unanimity"

    def _count_by_class(self, queries: Matrix | None, k: int, early_exit: EarlyExit | None) -> NeighborCounts:
        batches = self.index_.map_neighbor_counts(
            queries, k, self._class_keys, lambda *batch: batch, early_exit=early_exit
        )
        return concatenate_counts(batches)


class KNNClassifier(VotingMixin, NeighborsEstimator):
    """Classify each query by the vote of its nearest training rows [1]_.

    The result does not depend on the order of the training rows. Rows tied with the k-th divide the
    remaining votes, and a tied vote goes to the class whose voters are nearer. The features must be numeric,
    and are not scaled; `Recipe` encodes and scales them. In every query method, `X=None` means leave-one-out:
    the queries are the training rows, and no row is its own neighbor.

    Parameters
    ----------
    n_neighbors : int, default=5
    metric : str, default="euclidean"
        "euclidean" ("l2"), "manhattan" ("l1", "cityblock"), "minkowski", "cosine", "hamming" or "jaccard".
    p : float, default=2
        The Minkowski exponent, at least 1, for `metric="minkowski"` and the default metric. Values other than
        1 and 2 compute the distance to every training row.
    weights : {"uniform", "distance", "squared", "similarity", "softmax"}, default="uniform"
        A neighbor at distance d has a vote of 1, 1/d, 1/d², its cosine (for `metric="cosine"` only), or
        exp(-(d - nearest distance) / temperature).
    temperature : float, default=1.0
        The scale of `weights="softmax"`, in units of distance. A lower value favors the nearest rows.
    class_weight : dict, "balanced" or None, default=None
        Multiplies the votes of each class. "balanced" gives every class the same total weight.
    algorithm : {"exact", "spill_tree", "lsh"}, default="exact"
        The last two are approximate, so they may miss a neighbor. They are faster on hundreds of thousands
        of dense, wide rows. scikit-learn's "auto", "brute", "kd_tree" and "ball_tree" all mean "exact".
    target_recall : float, default=0.95
        The fraction of the true neighbors that `fit` tunes an approximate search to find.
    algorithm_params : dict or None, default=None
        Fixed settings of an approximate search: "tau", "rounds", "leaf_size" and "dimensions" for
        the spill tree; "tables", "bits", "probes" and "width" for LSH. A fitted model's `settings_` rebuild
        the same search.
    random_state : int, RandomState or None, default=0
        Seeds an approximate search's trees or hashes, and the sample that tunes it.
    n_jobs : int or None, default=-1
        The number of threads. -1 uses every core, and None one.

    Attributes
    ----------
    classes_, class_sizes_, class_weights_ : array of shape (n_classes,)
        The sorted labels, with the number of training rows and the weight of each.
    labels_ : array of shape (n_samples,)
        Each training row's index into `classes_`.
    n_samples_fit_ : int
    schema_ : FileSchema or None
        How the training file was read, for `read(path, like=model)`.
    index_ : NeighborIndex
        The model's own copy of the training rows.
    settings_ : dict
        Every setting of an approximate search, tuned or given. Empty for exact search.
    recall_ : float
        The fraction of the true neighbors found at `fit`, for sampled training rows not used in tuning.
    rows_examined_ : float
        The mean number of rows examined for those queries. Exact search counts as examining every row.

    Notes
    -----
    On a fitted model, a new `n_neighbors`, `weights`, `temperature`, `class_weight` or `n_jobs` applies at
    once. After a change to a parameter of the index, such as `metric`, queries raise `NotFittedError`.

    References
    ----------
    .. [1] Cover and Hart (1967). Nearest neighbor pattern classification. IEEE Trans. Information Theory
       13(1), 21-27.

    Examples
    --------
    >>> model = KNNClassifier(1).fit([[1], [-1], [1], [-1]], ["a", "b", "b", "b"])
    >>> model.predict_proba([[0]])
    array([[0.25, 0.75]])
    """

    _class_keys: RowKeys
    _stored_fields: ClassVar[dict[str, str]] = {"recall": "recall_", "search_settings": "settings_"}

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        metric: str = "euclidean",
        p: float = 2,
        weights: str = "uniform",
        temperature: float = 1.0,
        class_weight: ClassWeight = None,
        algorithm: str = "exact",
        target_recall: float = 0.95,
        algorithm_params: dict[str, float] | None = None,
        random_state: RandomSeed = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.p = p
        self.weights = weights
        self.temperature = temperature
        self.class_weight = class_weight
        self.algorithm = algorithm
        self.target_recall = target_recall
        self.algorithm_params = algorithm_params
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: Matrix, y: ArrayLike) -> Self:
        """Index a copy of `X`, of shape (n_samples, n_features), with the labels `y`. Return self."""
        self._fit(X, y, self.algorithm_params)
        return self

    def explain_predictions(
        self, X: Matrix | None = None, n_neighbors: int | None = None, config: VoteConfig | None = None
    ) -> pd.DataFrame:
        """Return the training rows that vote on each query, sorted by query and then by distance.

        Parameters
        ----------
        X : array, DataFrame or sparse matrix of shape (n_queries, n_features), or None
        n_neighbors : int or None, default=None
            Replaces the model's `n_neighbors`.
        config : VoteConfig or None, default=None
            Replaces the model's weighting. See `knnkit.voting.make_vote_config`.

        Returns
        -------
        DataFrame
            One row per voter: `query` (a position in `X`), `train_row` (a position in the training rows),
            `label`, `distance` and `vote`. A query's votes for a label add up to its `predict_proba`. A tie
            of more than 100 training rows is one row per class, in which `train_row` is missing.
        """
        queries, k = self._validate_query(X, n_neighbors)
        config = self.get_vote_config() if config is None else config
        return list_voters(self.index_, queries, k, self._class_keys, self.classes_, config)

    def _fit(self, X: Matrix, y: ArrayLike, search_settings: dict[str, float] | None) -> None:
        self._start_fit()
        metric = self._get_metric()
        rows = check_input(self, X, reset=True, check_finite=False)  # The index checks while it copies.
        self.classes_, self.labels_ = encode_labels(y, rows.shape[0])
        self.schema_ = get_schema(X)
        self.class_sizes_ = np.bincount(self.labels_)
        self._class_keys = RowKeys(self.labels_)
        self._cache_vote_config(metric.name)
        self._fit_index(rows, search_settings)

    def _export_fields(self) -> dict[str, Any]:
        # Both raise if `set_params` left parameters that would not load as this model.
        self._validate_query(None, None)
        self.get_vote_config()
        rows = self.index_.matrix
        return super()._export_fields() | {"rows": rows, "classes": self.classes_, "labels": self.labels_}

    def _import_fields(self, fields: dict[str, Any]) -> None:
        """Rebuild the index for this processor. An approximate index reuses its tuned settings."""
        self._fit(fields["rows"], fields["classes"][fields["labels"]], fields["search_settings"] or None)
        super()._import_fields(fields)
