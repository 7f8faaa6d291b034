"""Rounds points to an int16 grid, on which distances are exact integers.

Points are centered and scaled so that nearly all lie in a ball, or for Manhattan distance in a cube. Points
outside are clipped onto it, which never increases a distance. The length of that move is the clipping error.
In grid steps, with `tolerance` as the sum of two points' rounding errors,

    grid distance - tolerance  <=  true distance  <=  grid distance + tolerance + both clipping errors.
"""

from typing import NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.simd import CACHE_LINE_BYTES, prefetch
from knnkit.search.dense_rows import DenseRows
from knnkit.utils.arrays import Array, Floats, Ints

GRID_RADIUS = 30_000.0  # Keeps q·x - |x|²/2 within int32, with a margin for rounding.
_PREFETCH_ROWS = 12


class GridPoints(NamedTuple):
    """Quantized rows. `coordinates` and `squared_norms` may end with rows of zeros as padding."""

    coordinates: Array  # int16, with an even number of columns.
    squared_norms: Array  # int32, and 0 for Manhattan distance.
    clipping_errors: Floats
    rounding_errors: Floats


class Quantizer:
    """Maps the ball or cube of `radius` around `center` to the grid. `scale` is grid steps per data unit."""

    def __init__(self, center: Floats, radius: float, is_manhattan: bool) -> None:
        self.center = np.array(center)
        self.radius = max(float(radius), 1e-150)
        self.is_manhattan = is_manhattan
        self.column_count = len(center) + len(center) % 2
        grid_radius = min(GRID_RADIUS / 2, 2**29 / len(center)) if is_manhattan else GRID_RADIUS
        self.scale = grid_radius / self.radius

    @classmethod
    def from_sample(cls, sample: Floats, is_manhattan: bool) -> Quantizer:
        """Return a quantizer whose grid covers points like `sample`."""
        columns = sample[:63].T.copy()
        columns.sort()
        center = columns[:, columns.shape[1] // 2].copy()
        radii = np.sort(compute_radii(sample, center, is_manhattan))
        median, percentile_99, largest = (
            radii[(len(radii) - 1) * percent // 100] for percent in (50, 99, 100)
        )
        # A far outlier must not make the grid coarse for the other points.
        return cls(center, min(1.2 * largest + 2 * (largest - median), 4 * percentile_99), is_manhattan)

    def quantize_rows(self, rows: DenseRows, row_indices: Ints, normalize: bool, multiple: int) -> GridPoints:
        """Return the given rows on the grid, padded to a `multiple` of rows. `normalize` is for cosine."""
        padded_count = -(-len(row_indices) // multiple) * multiple
        points = GridPoints(
            coordinates=np.zeros((padded_count, self.column_count), np.int16),
            squared_norms=np.zeros(padded_count, np.int32),
            clipping_errors=np.empty(len(row_indices)),
            rounding_errors=np.empty(len(row_indices)),
        )
        if self.is_manhattan:
            _quantize_in_cube(rows.matrix, row_indices, self.center, self.radius, self.scale, points)
        else:
            _quantize_in_ball(
                rows.matrix, row_indices, normalize, self.center, self.radius, self.scale, points
            )
        return points


def compute_radii(points: Floats, center: Floats, is_manhattan: bool) -> Floats:
    """Return for each point the radius of the smallest ball or cube around `center` that contains it."""
    offsets = points - center
    if is_manhattan:
        return np.abs(offsets).max(axis=1)
    return np.sqrt(np.einsum("ij,ij->i", offsets, offsets))


@inlined
def _subtract_center(value: float, factor: float, center: float) -> float:
    return value * factor - center  # In its own function, so that `reorder_sums` does not apply to it.


@inlined
def _prefetch_row(matrix: Array, row_indices: Ints, index: int) -> None:
    if index < len(row_indices):
        for column in range(
            0, min(matrix.shape[1], 1024 // matrix.itemsize), CACHE_LINE_BYTES // matrix.itemsize
        ):
            prefetch(matrix, row_indices[index] * matrix.shape[1] + column)


@kernel(reorder_sums=True)
def _quantize_in_ball(
    matrix: Array,
    row_indices: Ints,
    normalize: bool,
    center: Floats,
    radius: float,
    scale: float,
    out: GridPoints,
) -> None:
    for index in range(len(row_indices)):
        _prefetch_row(matrix, row_indices, index + _PREFETCH_ROWS)
        row = np.uint64(row_indices[index])
        squared_norm = 0.0
        if normalize:
            for column in range(len(center)):
                squared_norm += np.float64(matrix[row, column]) ** 2
        row_factor = 1 / np.sqrt(squared_norm) if squared_norm > 0 else 1.0
        factor = scale
        out.clipping_errors[index] = 0.0
        for is_clipped in (False, True):  # Nearly all rows are inside the ball, and need only one pass.
            squared_error = 0.0
            squared_grid_norm = 0.0
            for column in range(len(center)):
                coordinate = (
                    _subtract_center(np.float64(matrix[row, column]), row_factor, center[column]) * factor
                )
                rounded = np.rint(coordinate)
                out.coordinates[index, column] = np.int32(rounded)
                squared_error += (coordinate - rounded) ** 2
                squared_grid_norm += rounded * rounded
            out.rounding_errors[index] = np.sqrt(squared_error)
            if is_clipped or np.sqrt(squared_grid_norm) + out.rounding_errors[index] <= GRID_RADIUS:
                out.squared_norms[index] = squared_grid_norm
                break
            squared_length = 0.0
            for column in range(len(center)):
                squared_length += (
                    _subtract_center(np.float64(matrix[row, column]), row_factor, center[column]) ** 2
                )
            length = max(np.sqrt(squared_length), radius)
            factor = scale * (radius / length)
            out.clipping_errors[index] = (length - radius) * scale


@kernel(reorder_sums=True)
def _quantize_in_cube(
    matrix: Array, row_indices: Ints, center: Floats, radius: float, scale: float, out: GridPoints
) -> None:
    for index in range(len(row_indices)):
        _prefetch_row(matrix, row_indices, index + _PREFETCH_ROWS)
        row = np.uint64(row_indices[index])
        clipping_error = 0.0
        rounding_error = 0.0
        for column in range(len(center)):
            offset = _subtract_center(np.float64(matrix[row, column]), 1.0, center[column])
            clipped = max(-radius, min(offset, radius))
            rounded = np.rint(clipped * scale)
            out.coordinates[index, column] = np.int32(rounded)
            clipping_error += abs(offset - clipped)
            rounding_error += abs(clipped * scale - rounded)
        out.clipping_errors[index] = clipping_error * scale
        out.rounding_errors[index] = rounding_error
