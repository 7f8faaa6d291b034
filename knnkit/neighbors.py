"""The base classes of the estimators that search a fitted index."""

import copy
from collections.abc import Callable
from numbers import Real
from typing import ClassVar, Protocol

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from knnkit.base import Estimator
from knnkit.kernels.metrics import Metric, get_metric
from knnkit.search.index import NeighborIndex
from knnkit.search.neighbor_counts import EarlyExit, NeighborCounts
from knnkit.utils.arrays import Floats, Ints, Matrix
from knnkit.utils.parallel import get_thread_count
from knnkit.validation import check_choice, check_count, check_input
lazy from knnkit.search.approximate import PARTITIONS, ApproximateSearch, Audit, audit_search

# The names after the first are scikit-learn's. The index chooses its own exact method under all of them.
EXACT_ALGORITHMS = ("exact", "auto", "brute", "kd_tree", "ball_tree")
# The keys of `PARTITIONS`, which exact search does not import.
APPROXIMATE_ALGORITHMS = ("spill_tree", "lsh")
ALGORITHM_NAMES = (*EXACT_ALGORITHMS, *APPROXIMATE_ALGORITHMS)
GRAPH_MODES = ("connectivity", "distance")

type RandomSeed = int | np.random.RandomState | None


def is_approximate(algorithm: str) -> bool:
    """Return whether `algorithm` names an approximate search."""
    return algorithm in APPROXIMATE_ALGORITHMS


class SearchIndex[Queries, Keys](Protocol):
    """An index in this process or on a cluster. `queries=None` is leave-one-out."""

    metric: Metric
    n_jobs: int | None

    def find_nearest(self, queries: Queries | None, k: int) -> tuple[Floats, Ints]:
        """Return the distances and row indices of the `k` nearest rows, each with shape (n_queries, k)."""

    def map_neighbor_counts[Result](
        self,
        queries: Queries | None,
        k: int,
        keys: Keys,
        function: Callable[[Ints, NeighborCounts], Result],
        *,
        early_exit: EarlyExit | None = None,
    ) -> list[Result]:
        """Return `function(query_indices, counts)` for each batch of queries, with rows counted by `keys`."""


class IndexedEstimator(Estimator):
    """An estimator with an `index_`. It counts as unfitted once a parameter of that index changes."""

    index_: SearchIndex
    n_neighbors: int
    n_jobs: int | None
    n_samples_fit_: int
    _index_param_names: ClassVar[tuple[str, ...]]
    _fitted_index_params: dict[str, object] | None = None

    def __sklearn_is_fitted__(self) -> bool:
        return self._fitted_index_params == self._get_index_params()

    def _get_index_params(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self._index_param_names}

    def _start_fit(self) -> None:
        """Discard the index, so that a failed fit cannot leave old rows beside new targets."""
        self.__dict__.pop("index_", None)
        self._fitted_index_params = None
        check_count("n_neighbors", self.n_neighbors)
        get_thread_count(self.n_jobs)

    def _finish_fit(self) -> None:
        self._fitted_index_params = {
            name: copy.copy(value) if isinstance(value, dict) else value
            for name, value in self._get_index_params().items()
        }

    def _check_fitted(self) -> None:
        if self.__sklearn_is_fitted__():  # Several times quicker than `check_is_fitted`, which builds tags.
            return
        for name, fitted_value in (self._fitted_index_params or {}).items():
            if getattr(self, name) != fitted_value:
                raise NotFittedError(
                    f"This {type(self).__name__} was fitted with {name}={fitted_value!r}, but now has "
                    f"{name}={getattr(self, name)!r}. Call 'fit' again."
                )
        check_is_fitted(self)

    def _validate_query(self, X: Matrix | None, n_neighbors: int | None) -> tuple[Matrix | None, int]:
        """Return the queries in the form that `index_` takes, and the number of neighbors."""
        self._check_fitted()
        k = check_count("n_neighbors", self.n_neighbors if n_neighbors is None else n_neighbors)
        self.index_.n_jobs = self.n_jobs
        return None if X is None else self._prepare_queries(X), k

    def _prepare_queries(self, X: Matrix) -> Matrix:
        return check_input(self, X, reset=False)


class KNeighborsMixin(IndexedEstimator):
    """scikit-learn's `kneighbors` and `kneighbors_graph`, on any `SearchIndex`."""

    def kneighbors(
        self, X: Matrix | None = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[Floats, Ints] | Ints:
        """Return the distances and indices of the nearest training rows, each of shape (n_queries, k).

        Tied rows are in order of index. With `return_distance=False`, only the indices are returned.
        With `X=None`, the queries are the training rows, and no row is its own neighbor.
        """
        queries, k = self._validate_query(X, n_neighbors)
        distances, row_indices = self.index_.find_nearest(queries, k)
        return (distances, row_indices) if return_distance else row_indices

    def kneighbors_graph(
        self, X: Matrix | None = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> sparse.csr_matrix | sparse.csr_array:
        """Return the result of `kneighbors` as a CSR graph of shape (n_queries, n_samples_fit_).

        Each row stores `n_neighbors` values, nearest first: ones for `mode="connectivity"`, or the distances,
        zeros included, for `mode="distance"`. The class follows scikit-learn's `sparse_interface` setting.
        """
        check_choice("mode", mode, GRAPH_MODES)
        distances, row_indices = self.kneighbors(X, n_neighbors)
        query_count, k = distances.shape
        if mode == "connectivity":
            values = np.ones_like(distances)
        else:
            # Tied rows are in order of index, but scikit-learn requires exactly ascending distances.
            unsorted = np.flatnonzero((distances[:, 1:] < distances[:, :-1]).any(axis=1))
            order = distances[unsorted].argsort(axis=1, kind="stable")
            for array in distances, row_indices:
                array[unsorted] = np.take_along_axis(array[unsorted], order, axis=1)
            values = distances
        # Through `csr_matrix`, which narrows the indices to the 32 bits that SciPy's graph routines take.
        graph = sparse.csr_matrix(
            (values.ravel(), row_indices.ravel(), np.arange(query_count + 1) * k),
            shape=(query_count, self.n_samples_fit_),
        )
        return sparse.csr_array(graph) if get_config()["sparse_interface"] == "sparray" else graph


class NeighborsEstimator(KNeighborsMixin):
    """An estimator whose exact or approximate index is in this process."""

    index_: NeighborIndex
    metric: str
    p: float
    algorithm: str
    target_recall: float
    algorithm_params: dict[str, float] | None
    random_state: RandomSeed
    _index_param_names = ("algorithm", "metric", "p")

    def audit(self, X: Matrix | None = None, n_neighbors: int | None = None) -> Audit:
        """Return the search's `recall` and `rows_examined` for the queries `X`, against exact search.

        With `X=None`, the queries are a sample of the training rows.
        """
        queries, k = self._validate_query(X, n_neighbors)
        return audit_search(self.index_, queries, k)

    def _get_index_params(self) -> dict[str, object]:
        params = super()._get_index_params()
        if self.algorithm not in EXACT_ALGORITHMS:
            for name in "target_recall", "algorithm_params", "random_state":
                params[name] = getattr(self, name)
        return params

    def _start_fit(self) -> None:
        super()._start_fit()
        check_choice("algorithm", self.algorithm, ALGORITHM_NAMES)
        if not isinstance(self.target_recall, Real) or not 0 < self.target_recall <= 1:
            raise ValueError(
                f"target_recall must be above 0 and at most 1, got target_recall={self.target_recall!r}. "
                "The default is 0.95."
            )

    def _get_metric(self) -> Metric:
        return get_metric(self.metric, self.p)

    def _fit_index(self, rows: Matrix, search_settings: dict[str, float] | None) -> None:
        """Index the validated `rows`, and tune the settings of an approximate search that are not given."""
        k = int(self.n_neighbors)
        self.n_samples_fit_ = rows.shape[0]
        search = None
        if is_approximate(self.algorithm):
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
            settings = {"seed": seed} | PARTITIONS[self.algorithm].check_settings(search_settings)
            search = ApproximateSearch(self.algorithm, settings, k, self.target_recall)
        self.index_ = NeighborIndex(rows, self._get_metric(), self.n_jobs, make_filter=search)
        self.settings_ = {} if search is None else dict(search.settings)
        self.recall_ = 1.0
        self.rows_examined_ = float(self.n_samples_fit_)
        if search is not None and k < self.n_samples_fit_:
            self.recall_, self.rows_examined_ = audit_search(self.index_, None, k)
        self._finish_fit()
