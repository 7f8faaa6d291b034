"""Encodes each column by linear interpolation between its quantile knots (Gorishniy et al., 2022).

A linear map of this encoding gives each knot a vector, and a row the sum over columns of its interpolated
vectors. A column's origin, the knot nearest to 0, has the zero vector, so zeros stay implicit.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from knnkit.kernels.jit import kernel
from knnkit.metric_learning.loss import Floats32
from knnkit.metric_learning.products import Csr32
from knnkit.metric_learning.training_sample import TrainingSample
from knnkit.utils.arrays import Floats, Ints, compute_offsets, make_read_only

MIN_BINS = 8
MAX_BINS = 24
ROWS_PER_BIN = 150
WIDE_COLUMNS = 200  # From this many columns on, finer bins cost more time than they gain.
WIDE_BINS = 2
RANK_FRACTION = 0.7  # How far the initial map moves each column toward its ranks, which tames skew.
_QUANTILE_ROWS = 4096
_MIN_RELATIVE_RANGE = 1e-100  # Prevents underflow.


class Knots(NamedTuple):
    """The ascending knots of column `j` are `values[offsets[j]:offsets[j + 1]]`. It has two or more."""

    offsets: Ints
    values: Floats

    def find_origins(self) -> Ints:
        """Return the index of each column's origin: the knot at 0, or else the one nearest to it."""
        negative_counts = np.add.reduceat(self.values < 0, self.offsets[:-1])
        return np.minimum(self.offsets[:-1] + negative_counts, self.offsets[1:] - 1)


class BinnedSample:
    """A training sample with its knots, and the parameters of a map of them.

    Attributes
    ----------
    knots : Knots
    encoded : Csr32 of shape (row_count, knot_count)
    basis : Csr32 of shape (knot_count, param_count)
        Turns parameters into knot vectors. A parameter is the increment over one bin, so that a step moves
        all the knots beyond that bin alike.
    warped_sample : TrainingSample
        The sample with each column moved toward its ranks.
    """

    def __init__(self, sample: TrainingSample) -> None:
        row_count, column_count = sample.rows.shape
        bin_count = min(max(MIN_BINS, row_count // ROWS_PER_BIN), MAX_BINS)
        self.knots = _compute_knots(sample.rows, WIDE_BINS if column_count >= WIDE_COLUMNS else bin_count)
        self.encoded = encode_rows(sample.rows, self.knots)
        offsets, values = self.knots
        knot_count = len(values)
        knot_indices = np.arange(knot_count)
        origins = self.knots.find_origins()
        self._columns = np.repeat(np.arange(column_count), np.diff(offsets))
        self._masses = np.bincount(self.encoded.indices, self.encoded.data, knot_count) / row_count
        self._masses[origins] = np.maximum(0, 1 - np.add.reduceat(self._masses, offsets[:-1]))

        fractions = (values - values[origins][self._columns]) / sample.ranges[self._columns]
        ranks = np.cumsum(self._masses) - self._masses / 2
        ranks -= ranks[origins][self._columns]
        rank_scales = np.sqrt(
            self.compute_variances(fractions[:, None]) / self.compute_variances(ranks[:, None])
        )
        positions = (1 - RANK_FRACTION) * fractions + RANK_FRACTION * ranks * rank_scales[self._columns]
        positions *= np.maximum(sample.ranges / sample.ranges.max(), _MIN_RELATIVE_RANGE)[self._columns]
        encoded_rows = sparse.csr_array(self.encoded[::-1], (row_count, knot_count))
        warped_rows = encoded_rows @ sparse.csr_array((positions, (knot_indices, self._columns)))
        warped_ranges = positions[offsets[1:] - 1] - positions[offsets[:-1]]
        self.warped_sample = sample._replace(rows=warped_rows.sorted_indices(), ranges=warped_ranges)

        signed_steps = knot_indices - origins[self._columns]
        self._bin_ends = np.flatnonzero(signed_steps)
        self._increments = (positions - positions[knot_indices - np.sign(signed_steps)])[self._bin_ends]
        self.basis = self._make_basis(signed_steps)

    def make_params(self, column_vectors: Floats) -> Floats:
        """Return the parameters of the map `warped_sample.rows @ column_vectors`."""
        return self._increments[:, None] * column_vectors[self._columns[self._bin_ends]]

    def compute_variances(self, knot_vectors: Floats | Floats32) -> Floats:
        """Return the variance that each column adds to the output of a map, from its knots' vectors."""
        starts = self.knots.offsets[:-1]
        means = np.add.reduceat(self._masses[:, None] * knot_vectors, starts)
        squares = ((knot_vectors - means[self._columns]) ** 2).sum(axis=1)
        return np.add.reduceat(self._masses * squares, starts)

    def _make_basis(self, signed_steps: Ints) -> Csr32:
        """A knot's vector is the sum of the bins from its origin to it."""
        knot_count = len(signed_steps)
        path_lengths = np.abs(signed_steps)
        indptr = compute_offsets(path_lengths)
        path_knots = np.repeat(np.arange(knot_count), path_lengths)
        steps_back = np.arange(indptr[-1]) - indptr[path_knots]
        bin_ends = path_knots - np.sign(signed_steps)[path_knots] * steps_back
        return Csr32(
            indptr, self._bin_ends.searchsorted(bin_ends).astype(np.int32), np.ones(len(bin_ends), np.float32)
        )


def encode_rows(rows: sparse.csr_array, knots: Knots) -> Csr32:
    """Return the interpolation coefficients of `rows`, of shape (row_count, knot_count), without origins.

    A value beyond its column's knots counts as the nearest knot.
    """
    encoded = Csr32(
        np.zeros(rows.shape[0] + 1, np.int64),
        np.empty(2 * rows.nnz, np.int32),
        np.empty(2 * rows.nnz, np.float32),
    )
    _encode_entries(
        make_read_only(rows.indptr, np.int64),
        make_read_only(rows.indices, np.int64),
        make_read_only(rows.data, np.float64),
        Knots(make_read_only(knots.offsets), make_read_only(knots.values)),
        knots.find_origins(),
        encoded,
    )
    entry_count = encoded.indptr[-1]
    return Csr32(encoded.indptr, encoded.indices[:entry_count], encoded.data[:entry_count])


def _compute_knots(rows: sparse.csr_array, bin_count: int) -> Knots:
    """Return each column's extremes, the quantiles of its nonzeros, and 0 if it is within the range."""
    minima = rows.min(axis=0).toarray()
    maxima = rows.max(axis=0).toarray()
    head = rows[:_QUANTILE_ROWS].tocoo()
    sorted_values = np.append(head.data[np.lexsort((head.data, head.col))], 0)
    counts = np.bincount(head.col, minlength=rows.shape[1])
    ranks = counts[:, None] * np.arange(1, bin_count) // bin_count
    quantiles = np.where(counts[:, None], sorted_values[compute_offsets(counts)[:-1, None] + ranks], 0)
    grid = np.sort(np.column_stack([minima, maxima, np.clip(0, minima, maxima), quantiles]))
    is_distinct = np.diff(grid, prepend=-np.inf) > 0
    return Knots(compute_offsets(is_distinct.sum(axis=1)), grid[is_distinct])


@kernel
def _encode_entries(
    indptr: Ints, indices: Ints, data: Floats, knots: Knots, origins: Ints, out: Csr32
) -> None:
    values = knots.values
    length = 0
    for row in range(len(indptr) - 1):
        for entry in range(indptr[row], indptr[row + 1]):
            column = indices[entry]
            lower = knots.offsets[column]
            while lower + 2 < knots.offsets[column + 1] and values[lower + 1] <= data[entry]:
                lower += 1
            fraction = (data[entry] - values[lower]) / (values[lower + 1] - values[lower])
            if fraction < 1 and lower != origins[column]:
                out.indices[length] = lower
                out.data[length] = 1 - fraction if fraction > 0 else 1
                length += 1
            if fraction > 0 and lower + 1 != origins[column]:
                out.indices[length] = lower + 1
                out.data[length] = fraction if fraction < 1 else 1
                length += 1
        out.indptr[row + 1] = length
