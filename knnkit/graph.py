"""Unsupervised neighbor search, and the k-nearest neighbors graph as a transformer."""

from typing import Self

from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from knnkit.neighbors import GRAPH_MODES, NeighborsEstimator, RandomSeed
from knnkit.utils.arrays import Matrix
from knnkit.validation import check_choice, check_input


class KNNTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NeighborsEstimator):
    """Find the nearest training rows of each query, and transform queries into a sparse graph of them.

    It replaces scikit-learn's `KNeighborsTransformer`, and `NearestNeighbors` for k-nearest queries. The
    graph suits estimators that take `metric="precomputed"`. Of tied rows, the lowest indices are listed.

    Parameters
    ----------
    n_neighbors : int, default=5
        With `mode="distance"`, `transform` stores one more, since a training row is its own nearest neighbor.
    mode : {"distance", "connectivity"}, default="distance"
        Whether `transform` stores distances or ones.
    metric, p, algorithm, target_recall, algorithm_params, random_state, n_jobs
        As for `KNNClassifier`.

    Attributes
    ----------
    n_samples_fit_, index_, settings_, recall_, rows_examined_
        As for `KNNClassifier`.

    Examples
    --------
    >>> KNNTransformer(1).fit_transform([[0], [1], [3]]).toarray()
    array([[0., 1., 0.],
           [1., 0., 0.],
           [0., 2., 0.]])
    """

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        metric: str = "euclidean",
        p: float = 2,
        mode: str = "distance",
        algorithm: str = "exact",
        target_recall: float = 0.95,
        algorithm_params: dict[str, float] | None = None,
        random_state: RandomSeed = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.p = p
        self.mode = mode
        self.algorithm = algorithm
        self.target_recall = target_recall
        self.algorithm_params = algorithm_params
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: Matrix, y: object = None) -> Self:
        """Index a copy of `X`, of shape (n_samples, n_features). `y` is ignored. Return self."""
        self._start_fit()
        check_choice("mode", self.mode, GRAPH_MODES)
        rows = check_input(self, X, reset=True)
        self._n_features_out = rows.shape[0]
        self._fit_index(rows, self.algorithm_params)
        return self

    def transform(self, X: Matrix) -> sparse.csr_matrix | sparse.csr_array:
        """Return the CSR graph from each query to its neighbors, with shape (n_queries, n_samples_fit_)."""
        _, k = self._validate_query(None, None)
        return self.kneighbors_graph(X, k + 1 if self.mode == "distance" else k, self.mode)
