"""Bagged k-NN in closed form: the mean vote over all bootstrap resamples, with no resampling."""

import bisect
from numbers import Integral, Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincc
from sklearn.base import ClassifierMixin

from knnkit.kernels.jit import kernel
from knnkit.neighbors import IndexedEstimator
from knnkit.search.index import NeighborIndex
from knnkit.search.neighbor_counts import NeighborCounts, RowKeys
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.validation import check_count, check_input, encode_labels
from knnkit.voting import (
    VoteBuffers,
    VoteConfig,
    allocate_probabilities,
    compute_rank_weights,
    make_buffers_for,
    make_vote_config,
    select_class,
    write_probabilities,
)

MAX_TRUNCATED_WEIGHT = 1e-9  # The total weight of the far ranks that are not searched.


class BaggedKNNClassifier(ClassifierMixin, IndexedEstimator):
    """Classify by k-NN's vote fractions, averaged over every bootstrap resample of the training rows [1]_.

    That average is a vote weighted by rank. With one neighbor and m draws from n rows, the i-th nearest row
    has weight (1 - (i - 1)/n)^m - (1 - i/n)^m. Tied rows divide the weight of their ranks equally. Far ranks
    with a total weight of at most 1e-9 are omitted. In `predict` and `predict_proba`, `X=None` means
    leave-one-out.

    Parameters
    ----------
    n_neighbors : int, default=1
        The number of neighbors that vote in each resample.
    max_samples : float or int, default=0.5
        The number of draws in a resample: a fraction of the rows (rounded down, but at least 1), or a count.
        Fewer draws smooth more, and need a deeper search.
    metric, n_jobs
        As for `KNNClassifier`.

    Attributes
    ----------
    classes_, class_sizes_ : array of shape (n_classes,)
    rank_weights_ : array of shape (n_ranks,)
        The weight of the nearest training row, the second nearest, and so on up to the last rank searched.

    References
    ----------
    .. [1] Steele (2009). Exact bootstrap k-nearest neighbor learners. Machine Learning 74(3), 235-255.

    Examples
    --------
    >>> model = BaggedKNNClassifier(max_samples=2).fit([[0], [1]], ["a", "b"])
    >>> model.predict_proba([[0.1]])
    array([[0.75, 0.25]])
    """

    _index_param_names = ("metric",)

    def __init__(
        self,
        n_neighbors: int = 1,
        *,
        max_samples: float = 0.5,
        metric: str = "euclidean",
        n_jobs: int | None = -1,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.max_samples = max_samples
        self.metric = metric
        self.n_jobs = n_jobs

    @property
    def rank_weights_(self) -> Floats:
        """The weight of each rank under the current parameters, with shape (n_ranks,)."""
        return -np.diff(self._compute_tail_weights(self.n_samples_fit_))

    def fit(self, X: Matrix, y: ArrayLike) -> Self:
        """Index a copy of `X`, of shape (n_samples, n_features), with the labels `y`. Return self."""
        self._start_fit()
        rows = check_input(self, X, reset=True)
        self.n_samples_fit_ = rows.shape[0]
        self.classes_, class_codes = encode_labels(y, self.n_samples_fit_)
        self.class_sizes_ = np.bincount(class_codes)
        self._class_keys = RowKeys(class_codes)
        self._count_draws(self.n_samples_fit_)
        self.index_ = NeighborIndex(rows, self.metric, self.n_jobs)
        self._finish_fit()
        return self

    def predict(self, X: Matrix | None = None) -> Array:
        """Return the label with the largest mean fraction of each query's votes, with shape (n_queries,)."""
        class_codes, _ = self._vote(X, with_probabilities=False)
        return self.classes_[class_codes]

    def predict_proba(self, X: Matrix | None = None) -> Floats:
        """Return each class's mean fraction of the votes, with shape (n_queries, n_classes)."""
        return self._vote(X, with_probabilities=True)[1]

    def _vote(self, X: Matrix | None, with_probabilities: bool) -> tuple[Ints, Floats]:
        queries, _ = self._validate_query(X, None)
        config = make_vote_config(self.class_sizes_)
        available_row_count = self.n_samples_fit_ - 1 if queries is None else self.n_samples_fit_
        tail_weights = self._compute_tail_weights(max(1, available_row_count))
        query_count = self.n_samples_fit_ if queries is None else queries.shape[0]
        class_codes = np.empty(query_count, np.int64)
        probabilities = allocate_probabilities(query_count, len(self.classes_) if with_probabilities else 0)

        def vote_batch(query_indices: Ints, neighbors: NeighborCounts) -> None:
            buffers = make_buffers_for(neighbors, config)
            _fill_rank_votes(
                neighbors, query_indices, tail_weights, config, buffers, class_codes, probabilities
            )

        self.index_.map_neighbor_counts(queries, len(tail_weights) - 1, self._class_keys, vote_batch)
        return class_codes, probabilities

    def _compute_tail_weights(self, row_count: int) -> Floats:
        """Return the total weight of the ranks above 0, 1, 2, ..., up to the last rank searched."""
        draw_count = self._count_draws(row_count)
        nearer_draws = np.arange(float(self.n_neighbors))

        def compute_tails(ranks: Ints | int) -> Floats:
            # The (j + 1)-th neighbor has a higher rank if at most j draws fall on these ranks. `betaincc` is
            # that binomial tail, for any number of draws.
            fractions = np.asarray(ranks)[..., None] / row_count
            return betaincc(nearer_draws + 1, draw_count - nearer_draws, fractions).mean(axis=-1)

        max_rank = bisect.bisect_left(
            range(row_count), True, key=lambda rank: float(compute_tails(rank)) <= MAX_TRUNCATED_WEIGHT
        )
        return compute_tails(np.arange(max_rank + 1))

    def _count_draws(self, row_count: int) -> int:
        """Validate `max_samples`, and return the size of a resample of `row_count` rows."""
        if isinstance(self.max_samples, Integral):
            draw_count = check_count("max_samples", self.max_samples)
        elif isinstance(self.max_samples, Real) and 0 < self.max_samples <= 1:
            draw_count = max(1, int(float(self.max_samples) * row_count + 1e-9))  # 0.29 * 100 is below 29.
        else:
            raise ValueError(
                "max_samples must be a fraction above 0 and at most 1, or an integer count, "
                f"got max_samples={self.max_samples!r}."
            )
        if draw_count < self.n_neighbors:
            raise ValueError(
                f"n_neighbors must be at most the {draw_count} draws of max_samples={self.max_samples!r} for "
                f"n_samples={row_count}, got n_neighbors={self.n_neighbors}. Lower it, or raise max_samples."
            )
        return draw_count


@kernel
def _fill_rank_votes(
    neighbors: NeighborCounts,
    query_indices: Ints,
    tail_weights: Floats,
    config: VoteConfig,
    buffers: VoteBuffers,
    out_codes: Ints,
    out_probabilities: Floats,
) -> None:
    for position, query_index in enumerate(query_indices):
        run_count = compute_rank_weights(neighbors, position, tail_weights, buffers.vote_fractions)
        winner = select_class(neighbors, position, run_count, config, buffers)
        out_codes[query_index] = winner
        if out_probabilities.shape[1]:
            write_probabilities(
                neighbors, position, run_count, winner, buffers.votes, out_probabilities[query_index]
            )
