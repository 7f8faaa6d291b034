"""Locality-sensitive hashing as feature reduction."""

from typing import ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from knnkit.base import Estimator
from knnkit.kernels.metrics import get_metric
from knnkit.kernels.projections import RandomProjection, draw_projection, project_rows
from knnkit.preprocessing.statistics import CHUNK_VALUES
from knnkit.utils.arrays import Array, Csr, Floats, Matrix, make_read_only
from knnkit.utils.memory import check_memory
from knnkit.utils.parallel import get_thread_count, map_chunks
from knnkit.validation import check_choice, check_count, check_input

OUTPUTS = ("bits", "projections")
_MAX_THRESHOLD_SAMPLE_ROWS = 1024
_POOL_BYTES_PER_COMPONENT = 1100


class HashReducer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """Reduce rows to a few random hashes, which are similar for nearby rows.

    Rows may be dense, or sparse with billions of columns: the model's size depends on `n_components` alone.

    Parameters
    ----------
    n_components : int, default=256
        The number of output columns. The error of a distance falls with its square root.
    output : {"bits", "projections"}, default="bits"
        "bits" tells, as 0 or 1, on which side of each random hyperplane a row lies [1]_: search them with
        `metric="hamming"`. "projections" are Gaussian [2]_, and keep Euclidean and cosine distances.
    metric : str, default="cosine"
        The distance that bits stand for. Under "cosine" the hyperplanes pass through the origin, and the
        Hamming distance estimates the angle over π. Under the others they pass through the training rows,
        and it grows with the Euclidean distance.
    random_state : int, RandomState or None, default=0
    n_jobs : int, default=-1
        The number of threads; -1 is every core.

    Attributes
    ----------
    seed_ : int
        The seed of the directions.
    cuts_ : array of shape (n_components,)
        A bit is 1 where the projection is above this threshold.

    References
    ----------
    .. [1] Charikar (2002). Similarity estimation techniques from rounding algorithms. STOC, 380-388.
    .. [2] Datar, Immorlica, Indyk and Mirrokni (2004). Locality-sensitive hashing scheme based on p-stable
       distributions. Symposium on Computational Geometry, 253-262.

    Examples
    --------
    >>> right, up, far_right = HashReducer(4096).fit_transform([[1, 0], [0, 1], [9, 0]])
    >>> print((right != up).mean().round(1), (right != far_right).mean())
    0.5 0.0
    """

    _stored_fields: ClassVar[dict[str, str]] = {"output": "output_", "seed": "seed_", "cuts": "cuts_"}

    def __init__(
        self,
        n_components: int = 256,
        *,
        output: str = "bits",
        metric: str = "cosine",
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = -1,
    ) -> None:
        self.n_components = n_components
        self.output = output
        self.metric = metric
        self.random_state = random_state
        self.n_jobs = n_jobs

    def fit(self, X: Matrix, y: object = None) -> Self:
        """Draw the hash functions for `X`, of shape (n_samples, n_features), and return the reducer."""
        self.__dict__.pop("cuts_", None)
        component_count = check_count("n_components", self.n_components)
        check_memory(_POOL_BYTES_PER_COMPONENT * component_count, f"n_components={component_count}")
        self.output_ = check_choice("output", self.output, OUTPUTS)
        is_angular = get_metric(self.metric).geometry == "sphere"
        get_thread_count(self.n_jobs)
        rows = check_input(self, X, reset=True)
        self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        rng = np.random.RandomState(self.seed_)
        self.projection_ = draw_projection(component_count, rng, component_count**-0.5)
        if is_angular or self.output != "bits":
            self.cuts_ = np.zeros(component_count)
        else:
            self.cuts_ = self._draw_thresholds(rows, rng)
        return self

    def transform(self, X: Matrix) -> Array:
        """Return an array of shape (n_samples, n_components): uint8 bits, or float64 projections."""
        check_is_fitted(self, "cuts_")
        rows = check_input(self, X, reset=False)
        return self._project(rows, self.projection_, self.cuts_ if self.output_ == "bits" else None)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.cuts_)

    def _draw_thresholds(self, rows: Matrix, rng: np.random.RandomState) -> Floats:
        """Return a random quantile per direction. Hyperplanes through one point would measure only angles."""
        quantiles = rng.uniform(0.05, 0.95, self.projection_.direction_count)
        # The sample follows the values of the rows, so it does not depend on their order.
        order = self._project(rows, draw_projection(1, rng))[:, 0].argsort()
        sample = rows[order[:: 1 + len(order) // _MAX_THRESHOLD_SAMPLE_ROWS]]
        projections = np.sort(self._project(sample, self.projection_), axis=0)
        lower_ranks = (quantiles * (len(projections) - 1)).astype(int)
        upper_ranks = np.minimum(lower_ranks + 1, len(projections) - 1)
        components = np.arange(len(quantiles))
        return projections[lower_ranks, components] / 2 + projections[upper_ranks, components] / 2

    def _project(self, rows: Matrix, projection: RandomProjection, thresholds: Floats | None = None) -> Array:
        """Return the projections of `rows`, or with `thresholds` whether each is above its threshold."""
        row_count = rows.shape[0]
        dtype = np.dtype(np.float64 if thresholds is None else np.uint8)
        check_memory(row_count * projection.direction_count * dtype.itemsize, "Hashing")
        hashes = np.empty((row_count, projection.direction_count), dtype)

        def project_chunk(start: int, stop: int) -> None:
            projections = project_rows(_slice_rows(rows, start, stop), projection)
            if not np.isfinite(projections).all():
                raise ValueError("X has values too large to project in float64. Scale it with FeatureScaler.")
            hashes[start:stop] = projections if thresholds is None else projections > thresholds

        values_per_row = rows.size // row_count + projection.direction_count
        map_chunks(project_chunk, row_count, CHUNK_VALUES // (2 * values_per_row), self.n_jobs, "Hashing")
        return hashes

    def _export_fields(self) -> dict[str, object]:
        return super()._export_fields() | {"pools": self.projection_.pools, "salts": self.projection_.salts}

    def _import_fields(self, fields: dict[str, Array]) -> None:
        template = draw_projection(len(fields["cuts"]), np.random.RandomState(0))
        for name in ("pools", "salts"):  # Kernels do not check bounds.
            actual = fields[name]
            expected = getattr(template, name)
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                raise ValueError(f"{name} must have shape {expected.shape}, got {actual.shape}")
        self.projection_ = template._replace(pools=fields["pools"], salts=fields["salts"])
        super()._import_fields(fields)


def _slice_rows(rows: Matrix, start: int, stop: int) -> Array | Csr:
    if not sparse.issparse(rows):
        return rows[start:stop]
    indptr = rows.indptr[start : stop + 1]
    entries = slice(indptr[0], indptr[-1])
    indices = rows.indices[entries]
    if rows.shape[1] > 2**32:  # Mix in the high half, so that columns 2³² apart stay distinct.
        indices = indices + (indices >> 32) * 0x3C6EF35F
    return Csr(
        make_read_only(indptr - indptr[0], np.int64),
        make_read_only(indices, np.uint32),
        make_read_only(rows.data[entries]),
    )
