"""The `MetricLearner` transformer."""

from typing import ClassVar, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from knnkit.base import Estimator
from knnkit.metric_learning.binning import BinnedSample, Knots, encode_rows
from knnkit.metric_learning.diagonal import learn_weights
from knnkit.metric_learning.linear import DEFAULT_COMPONENTS, learn_map
from knnkit.metric_learning.loss import Floats32
from knnkit.metric_learning.products import multiply_matrices
from knnkit.metric_learning.training_sample import TrainingSample, draw_sample
from knnkit.utils.arrays import Array, Floats, Ints, Matrix, compute_offsets
from knnkit.utils.indexing import locate_columns, take_columns
from knnkit.utils.memory import check_memory
from knnkit.utils.parallel import get_thread_count, map_chunks
from knnkit.validation import check_choice, check_count, check_input, encode_labels

KINDS = ("diagonal", "full")
MAX_MAPPED_COLUMNS = 4096  # A step of "full" updates every parameter, so its time grows with the columns.
_BLOCK_VALUES = 2**18


class MetricLearner(TransformerMixin, Estimator):
    """Learn a transformation under which the Euclidean neighbors of a row share its class.

    It minimizes the log loss of a softmax vote over distances [1]_, on random batches [2]_, so the time is
    bounded for any number of rows. The output's scale suits `weights="softmax"` with `temperature=1`.
    Duplicates of a row never count as its neighbors.

    Parameters
    ----------
    kind : {"full", "diagonal"}, default="full"
        "diagonal" multiplies each column by a weight, and keeps sparse rows sparse. "full" splits each
        column into quantile bins, and learns a linear map of those to dense rows. It uses the 4,096
        columns of most weight, and clips a value to its column's training range.
    n_components : int, optional
        The number of output columns of "full", by default 64. "diagonal" ignores it.
    random_state : int, RandomState or None, default=0
        Seeds the batches. Row order, class names, storage and `n_jobs` do not change the result.
    n_jobs : int, default=-1
        Threads; -1 is every core. Fitting uses at most four.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (n_features_in_,)
        Each column's fraction of the variance that the columns add to the output.
    history_ : DataFrame
        The mean batch `loss` by `step`. For "full" it also has the `validation_loss`, whose minimum is kept.
    columns_ : ndarray of shape (n_columns,)
        The input columns in use, ascending. Constant columns are not among them.
    weights_ : ndarray of shape (n_columns,) or None
        For "diagonal", the weight of each of `columns_`.
    components_ : ndarray of shape (n_knots, n_components) or None
        For "full", the vector of each bin edge.

    References
    ----------
    .. [1] Goldberger, Roweis, Hinton and Salakhutdinov (2004). Neighbourhood components analysis. NIPS.
    .. [2] Ye, Yin, Zhan and Chao (2025). Revisiting nearest neighbor for tabular data. ICLR.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(300, 5))
    >>> learner = MetricLearner("diagonal").fit(X, X[:, 3] > 0)
    >>> print(learner.feature_importances_.argmax())
    3
    """

    _stored_fields: ClassVar[dict[str, str]] = {
        "columns": "columns_",
        "weights": "weights_",
        "knot_offsets": "_knot_offsets",
        "knot_values": "_knot_values",
        "components": "components_",
        "variances": "_variances",
        "history": "history_",
    }
    _requires_labels = True

    n_features_in_: int
    columns_: Ints
    weights_: Floats | None
    components_: Floats32 | None

    def __init__(
        self,
        kind: str = "full",
        *,
        n_components: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.kind = kind
        self.n_components = n_components
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: Matrix, y: ArrayLike) -> Self:
        """Learn from `X` of shape (n_samples, n_features) and its class labels `y`, and return self."""
        self.__dict__.pop("history_", None)  # A failed fit must not leave a model that seems fitted.
        check_choice("kind", self.kind, KINDS)
        if self.n_components is not None:
            check_count("n_components", self.n_components)
        get_thread_count(self.n_jobs)
        rows = check_input(self, X, reset=True)
        _, labels = encode_labels(y, rows.shape[0])
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        sample = draw_sample(rows, labels, seed)
        self.weights_ = None
        self.components_ = None
        self._knot_offsets = np.zeros(1, np.int64)
        self._knot_values = np.zeros(0)
        fit_kind = self._fit_diagonal if self.kind == "diagonal" else self._fit_full
        self.history_ = fit_kind(sample, np.random.default_rng(seed))
        return self

    def transform(self, X: Matrix) -> Matrix:
        """Return float64 rows of shape (n_samples, n_components), or for "diagonal" like `X`."""
        check_is_fitted(self)
        rows = check_input(self, X, reset=False)
        if self.components_ is not None:
            return self._map_rows(rows, self.components_)
        try:
            with np.errstate(over="raise"):
                return self._weight_columns(rows)
        except FloatingPointError:
            raise ValueError(
                f"X times weights_ must be under 1.8e308, got magnitudes up to {abs(rows).max():.3g} in X. "
                "Drop those rows, or use kind='full', which clips them."
            ) from None

    @property
    def feature_importances_(self) -> Floats:
        check_is_fitted(self)
        importances = np.zeros(self.n_features_in_)
        importances[self.columns_] = self._variances / (self._variances.sum() or 1)
        return importances

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the input names for "diagonal", and "metriclearner0", "metriclearner1"... for "full"."""
        check_is_fitted(self)
        mixin = OneToOneFeatureMixin if self.components_ is None else ClassNamePrefixFeaturesOutMixin
        return mixin.get_feature_names_out(self, input_features)

    @property
    def _n_features_out(self) -> int:
        return self.n_features_in_ if self.components_ is None else self.components_.shape[1]

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "history_")

    def _fit_diagonal(self, sample: TrainingSample, random: np.random.Generator) -> pd.DataFrame:
        weights, variances, losses = learn_weights(sample, random, self.n_jobs)
        order = np.argsort(sample.columns)
        self.columns_ = sample.columns[order]
        self.weights_ = weights[order]
        self._variances = variances[order]
        return pd.DataFrame({"step": np.arange(1, len(losses) + 1), "loss": losses})

    def _fit_full(self, sample: TrainingSample, random: np.random.Generator) -> pd.DataFrame:
        component_count = self.n_components or DEFAULT_COMPONENTS
        if not len(sample.columns):
            self.columns_ = sample.columns
            self.components_ = np.zeros((0, component_count), np.float32)
            self._variances = np.zeros(0)
            return pd.DataFrame(columns=["step", "loss", "validation_loss"], dtype=float)
        if len(sample.columns) > MAX_MAPPED_COLUMNS:
            _, variances, _ = learn_weights(sample, random, self.n_jobs)
            sample = sample.take_columns(np.sort(np.argsort(-variances, kind="stable")[:MAX_MAPPED_COLUMNS]))
        binned = BinnedSample(sample)
        vectors, history = learn_map(binned, component_count, random, self.n_jobs)
        # Training orders the columns by content. The model keeps them in the order of the input.
        order = np.argsort(sample.columns)
        knot_counts = np.diff(binned.knots.offsets)
        knot_order = np.argsort(np.repeat(sample.columns, knot_counts), kind="stable")
        self.columns_ = sample.columns[order]
        self._knot_offsets = compute_offsets(knot_counts[order])
        self._knot_values = binned.knots.values[knot_order]
        self.components_ = vectors[knot_order]
        self._variances = binned.compute_variances(vectors)[order]
        return history

    def _weight_columns(self, rows: Matrix) -> Matrix:
        weights = np.append(np.asarray(self.weights_), 0)
        if not sparse.issparse(rows):
            return rows * weights[locate_columns(self.columns_, np.arange(rows.shape[1]))]
        weighted_rows = rows.copy()
        weighted_rows.data *= weights[locate_columns(self.columns_, rows.indices)]
        weighted_rows.eliminate_zeros()
        return weighted_rows

    def _map_rows(self, rows: Matrix, components: Floats32) -> Floats:
        row_count = rows.shape[0]
        check_memory(8 * row_count * components.shape[1], f"Mapping to n_components={components.shape[1]}")
        points = np.zeros((row_count, components.shape[1]))
        if not len(self.columns_):
            return points
        knots = Knots(self._knot_offsets, self._knot_values)

        def map_block(start: int, stop: int) -> None:
            block = sparse.csr_array(take_columns(rows[start:stop], self.columns_))
            points[start:stop] = multiply_matrices(encode_rows(block, knots), components)

        values_per_row = rows.size // row_count + components.shape[1]
        map_chunks(map_block, row_count, _BLOCK_VALUES // values_per_row, self.n_jobs, "Mapping rows")
        return points

    def _import_fields(self, fields: dict[str, object]) -> None:
        super()._import_fields(fields)
        if self.components_ is None:
            return
        # Kernels do not check bounds.
        offsets = self._knot_offsets
        is_consistent = (
            offsets.dtype == np.int64
            and offsets.shape == (len(self.columns_) + 1,)
            and offsets[0] == 0
            and (np.diff(offsets) >= 2).all()
            and self._knot_values.shape == (offsets[-1],) == self.components_.shape[:-1]
        )
        if not is_consistent:
            raise ValueError("knot_offsets must match the shapes of columns, knot_values and components")
