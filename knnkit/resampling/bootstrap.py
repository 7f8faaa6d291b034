"""Bootstrapping for k-NN: smooth each class by averaging every row with its nearest rows of that class."""

from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.extensions import ExtensionDtype
from scipy import sparse
from sklearn.utils import check_random_state
lazy import narwhals.stable.v2 as nw

from knnkit.resampling.averaging import MemoryGuard, RowBlock, average_neighbors, stack_blocks
from knnkit.resampling.base import Resampler, take_labels
from knnkit.search.index import NeighborIndex
from knnkit.utils.arrays import Floats, Ints, Matrix, compute_offsets
from knnkit.utils.parallel import map_chunks
from knnkit.utils.progress import track_progress
from knnkit.validation import check_choice

# From this many row pairs times columns, a class is searched by all threads.
_PARALLEL_CLASS_THRESHOLD = 300_000_000


class Bootstrapper(Resampler):
    """Make new training rows, each a weighted mean of a center row and its nearest same-class rows [1]_.

    Rows tied for a rank divide its weight, so the default is deterministic and independent of row order.
    A tie gets no weight if over `2 * n_neighbors` of its rows share no non-zero column with the center,
    apart from columns that are constant in the class.
    The gain in accuracy depends on the data: measure it with `compare`.

    Parameters
    ----------
    n_neighbors : int, default=5
        The number of rows in each mean, the center included. A smaller class uses all of its rows.
    weights : {"mean", "random"}, default="mean"
        Equal weights, or uniform random weights divided by their sum.
    centres : {"each", "resample"}, default="each"
        Use each row as a center once, or sample the centers from each class with replacement.
    mode : {"replace", "append"}, default="replace"
        Whether the new rows replace the input rows or follow them.
    metric : {"euclidean", "cosine", "manhattan", "hamming", "jaccard"}, default="euclidean"
    random_state : int, RandomState or None, default=None
    n_jobs : int, default=-1
        The number of threads; -1 uses every core.

    Attributes
    ----------
    sample_indices_ : ndarray of shape (n_samples_new,)
        For each row that `fit_resample` returned, the position in `X` of its center, or of the row itself.

    References
    ----------
    .. [1] Hamamoto, Uchimura and Tomita (1997). A bootstrap technique for nearest neighbor classifier
       design. IEEE Trans. Pattern Analysis and Machine Intelligence 19(1), 73-79.

    Examples
    --------
    >>> X, y = Bootstrapper(2).fit_resample([[0], [2], [8], [5]], ["a", "a", "a", "b"])
    >>> X.ravel()
    array([1., 1., 5., 5.])
    """

    _stored_fields: ClassVar[dict[str, str]] = {"centres": "sample_indices_"}

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: str = "mean",
        centres: str = "each",
        mode: str = "replace",
        metric: str = "euclidean",
        random_state: int | np.random.RandomState | None = None,
        n_jobs: int | None = -1,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.centres = centres
        self.mode = mode
        self.metric = metric
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: Matrix, y: ArrayLike) -> Self:
        """Validate the parameters and the data, and return self. Only `fit_resample` makes rows."""
        self._validate_choices()
        self._validate_input(X, y)
        return self

    def fit_resample(self, X: Matrix, y: ArrayLike) -> tuple[Matrix, Matrix]:
        """Return rows of shape (n_samples_new, n_features) and their labels, in the input's container types.

        `n_samples_new` is `n_samples`, or twice that with `mode="append"`. Float columns keep their dtype,
        and other columns become float64. With pandas input, a new row has the index label of its center.
        """
        self._validate_choices()
        rows, _, class_codes = self._validate_input(X, y)
        rng = check_random_state(self.random_state)
        row_count = len(class_codes)
        class_sizes = np.bincount(class_codes)
        class_offsets = compute_offsets(class_sizes)
        rows_by_class = class_codes.argsort(kind="stable")
        centers = np.arange(row_count)
        if self.centres == "resample":
            # Sampling by row, not by class, makes the result independent of the class names.
            centers = rows_by_class[class_offsets[class_codes] + rng.randint(class_sizes[class_codes])]
        rank_count = min(int(self.n_neighbors), int(class_sizes.max()))
        tail_weights = self._make_tail_weights(row_count, rank_count, rng)
        class_members = np.split(rows_by_class, class_offsets[1:-1])
        try:
            blocks = self._average_classes(rows, class_members, centers, tail_weights)
        except ValueError:
            # An index of all rows reports an out-of-range row by its position in `X`, not in its class.
            NeighborIndex(rows, self.metric, self.n_jobs)
            raise
        if self.mode == "append":
            blocks = [(indices + row_count, means) for indices, means in blocks]
            blocks.insert(0, (np.arange(row_count), rows))
            centers = np.concatenate([np.arange(row_count), centers])
        self.sample_indices_ = centers
        return _convert_like(X, stack_blocks(blocks), centers), take_labels(y, centers)

    def _validate_choices(self) -> None:
        check_choice("weights", self.weights, ("mean", "random"))
        check_choice("centres", self.centres, ("each", "resample"))
        check_choice("mode", self.mode, ("replace", "append"))

    def _make_tail_weights(self, row_count: int, rank_count: int, rng: np.random.RandomState) -> Floats:
        """Return the total weight of each new row's ranks above 0, 1, ..., `rank_count`."""
        shape = row_count, rank_count + 1
        if self.weights == "mean":
            return np.broadcast_to(np.arange(rank_count, -1.0, -1), shape)
        sums = np.zeros(shape)
        np.cumsum(1 - rng.random_sample((row_count, rank_count)), axis=1, out=sums[:, 1:])
        return sums[:, ::-1]

    def _average_classes(
        self, rows: Matrix, class_members: list[Ints], centers: Ints, tail_weights: Floats
    ) -> list[RowBlock]:
        """Return all new rows. A large class uses every thread, and small classes use one thread each."""
        guard = MemoryGuard()

        def average_class(members: Ints, n_jobs: int | None) -> list[RowBlock]:
            rank_count = min(int(self.n_neighbors), len(members))
            if rank_count == 1:
                return [(members, rows[centers[members]])]
            class_centers = members.searchsorted(centers[members])
            class_weights = tail_weights[members, -rank_count - 1 :]
            blocks = average_neighbors(
                rows[members], class_centers, class_weights, self.metric, n_jobs, guard
            )
            return [(members[indices], means) for indices, means in blocks]

        row_length = rows.nnz / len(centers) if sparse.issparse(rows) else rows.shape[1]
        blocks: list[RowBlock] = []
        small_classes = []
        with track_progress("Bootstrapping", len(centers)) as advance:
            for members in sorted(class_members, key=len, reverse=True):
                if len(members) ** 2 * (row_length + 16) > _PARALLEL_CLASS_THRESHOLD:
                    blocks += average_class(members, self.n_jobs)
                    advance(len(members))
                else:
                    small_classes.append(members)

        def average_small_class(start: int, _stop: int) -> list[RowBlock]:
            return average_class(small_classes[start], 1)

        for class_blocks in map_chunks(
            average_small_class, len(small_classes), 1, self.n_jobs, "Bootstrapping"
        ):
            blocks += class_blocks
        return blocks


def _convert_like(X: Matrix, means: Matrix, centers: Ints) -> Matrix:
    """Return float64 `means` in the container type and float dtypes of `X`."""
    if sparse.issparse(X):
        return type(X)(means, dtype=_get_float_dtype(X.dtype))
    if isinstance(X, np.ndarray):
        return means.astype(_get_float_dtype(X.dtype), copy=False)
    if isinstance(X, pd.DataFrame):
        return _make_pandas_frame(X, means, centers)
    frame = nw.from_native(X, eager_only=True, pass_through=True)
    if not isinstance(frame, nw.DataFrame):
        return means
    schema = {name: dtype if dtype.is_float() else nw.Float64() for name, dtype in frame.schema.items()}
    return nw.from_numpy(means, schema, backend=frame.implementation).to_native()


def _make_pandas_frame(X: pd.DataFrame, means: Matrix, centers: Ints) -> pd.DataFrame:
    if sparse.issparse(means):
        # Some pandas versions fill the absent entries of float columns with NaN.
        frame = pd.DataFrame.sparse.from_spmatrix(means).fillna(0.0)
    else:
        frame = pd.DataFrame(means, copy=False)
    dtypes = [_get_float_dtype(dtype) for dtype in X.dtypes]
    if dtypes != frame.dtypes.tolist():
        # The columns are still positions here, because the names of `X` may repeat.
        frame = frame.astype(dtypes[0] if len(set(dtypes)) == 1 else dict(enumerate(dtypes)))
    frame.index = X.index.take(centers)
    frame.columns = X.columns
    return frame


def _get_float_dtype(dtype: np.dtype | ExtensionDtype) -> np.dtype | ExtensionDtype:
    """Return `dtype` if it is a float type, and otherwise float64 with the same sparsity."""
    if dtype.kind == "f":
        return dtype
    return pd.SparseDtype(float, 0.0) if isinstance(dtype, pd.SparseDtype) else np.dtype(float)
