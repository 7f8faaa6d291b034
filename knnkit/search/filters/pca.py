"""Projects wide int16 points onto their leading principal axes, plus the norm of the residual.

For any matrix A of norm at most 1, x -> (Ax, Bx) with BᵀB = I - AᵀA preserves all distances, and
|Bx|² = |x|² - |Ax|². So distances between the points (Ax, |Bx|) are lower bounds, whether or not the axes
are accurate or orthogonal. Here A is an integer matrix divided by its norm, which makes Ax and |x|² exact.
"""

import numpy as np

from knnkit.kernels.jit import kernel
from knnkit.kernels.simd import load, zeros_like
from knnkit.search.filters.quantizer import GRID_RADIUS, GridPoints
from knnkit.search.filters.tile import (
    PANEL_ROWS,
    TILE_QUERIES,
    compute_tile,
    fill_panels,
    make_panels,
    store_tile,
)
from knnkit.utils.arrays import Array, Floats

_COLUMN_COUNTS = (32, 64, 96, 128, 192)
_PROBE_COUNT = 64


class PCAProjection:
    """Projects onto `axes`, of shape (n_features, n_axes). `tolerance` bounds the added distance error."""

    def __init__(self, axes: Array) -> None:
        self.column_count = axes.shape[1] + 1
        integer_axes = np.zeros((self.column_count, len(axes)), np.int16)
        integer_axes[:-1] = np.rint(axes.T * GRID_RADIUS)
        float_axes = integer_axes.astype(np.float64)
        self.norm = float(np.sqrt(np.linalg.eigvalsh(float_axes @ float_axes.T)[-1])) * (1 + 1e-9)
        self.panels = make_panels(*integer_axes.shape)
        fill_panels(integer_axes.view(np.int32), 0, self.panels)
        self.tolerance = np.sqrt(self.column_count) + 2.0

    def project_points(self, points: GridPoints) -> tuple[Array, Array]:
        """Return the projected int16 coordinates and their squared norms.

        `points` must be padded to a multiple of `TILE_QUERIES` rows.
        """
        coordinates = np.empty((len(points.coordinates), self.column_count), np.int16)
        squared_norms = np.empty(len(coordinates), np.int32)
        products = np.empty((TILE_QUERIES, self.column_count), np.int32)
        pairs = points.coordinates.view(np.int32)
        _project(
            pairs, points.squared_norms, self.panels, 1 / self.norm, products, coordinates, squared_norms
        )
        return coordinates, squared_norms


def fit_projection(coordinates: Array, recheck_cost: float = 5) -> PCAProjection | None:
    """Return the projection that makes the search of a quantized sample cheapest, or None if none helps.

    `recheck_cost` is the cost of one column of a row that passes the tile, in columns of the tile.
    """
    full_column_count = coordinates.shape[1]
    column_counts = [count for count in _COLUMN_COUNTS if 2 * count <= full_column_count]
    sample = coordinates.astype(np.float32) / np.float32(GRID_RADIUS)
    axes = _compute_principal_axes(sample[::2], column_counts[-1] - 1)
    held_out = sample[1::2]
    components = held_out @ axes
    squared_norms = np.einsum("ij,ij->i", held_out, held_out)
    nearest_distances = _compute_probe_distances(held_out).min(axis=1, keepdims=True)

    def estimate_cost(column_count: int) -> float:
        leading = components[:, : column_count - 1]
        residuals = np.sqrt(np.maximum(squared_norms - np.einsum("ij,ij->i", leading, leading), 0))
        lower_bounds = _compute_probe_distances(np.column_stack([leading, residuals]))
        passing_fraction = np.mean(lower_bounds < nearest_distances) - 1 / len(held_out)
        return float(column_count + passing_fraction * full_column_count * recheck_cost)

    best_cost, best_count = min((estimate_cost(count), count) for count in column_counts)
    return PCAProjection(axes[:, : best_count - 1]) if best_cost < 0.7 * full_column_count else None


def _compute_principal_axes(sample: Array, axis_count: int) -> Array:
    """Run one round of subspace iteration from sample rows, then find the exact axes in that subspace."""
    basis = (sample.T @ (sample @ sample[:axis_count].T)).astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ basis)
    norms = np.sqrt(np.maximum(eigenvalues, eigenvalues[-1] * 1e-12) + 1e-300)
    basis = (basis @ (eigenvectors / norms)).astype(np.float32)
    components = sample @ basis
    return basis @ np.linalg.eigh(components.T @ components)[1][:, ::-1]


def _compute_probe_distances(points: Array) -> Floats:
    """Return the squared distances from the first `_PROBE_COUNT` points to the others."""
    squared_norms = np.einsum("ij,ij->i", points, points)
    products = 2 * points[:_PROBE_COUNT] @ points[_PROBE_COUNT:].T
    return squared_norms[:_PROBE_COUNT, None] + squared_norms[_PROBE_COUNT:] - products


@kernel(reorder_sums=True)
def _project(
    pairs: Array,
    squared_norms: Array,
    panels: Array,
    factor: float,
    products: Array,
    out_coordinates: Array,
    out_squared_norms: Array,
) -> None:
    column_count = out_coordinates.shape[1]
    zeros = zeros_like(load(products, 0, PANEL_ROWS))
    for first_row in range(0, len(pairs), TILE_QUERIES):
        for panel in range(len(panels)):
            tile = compute_tile(pairs, first_row, panels, panel, zeros, False)
            store_tile(products, panel * PANEL_ROWS, column_count, tile)
        for slot in range(TILE_QUERIES):
            row = first_row + slot
            projected_square = 0.0
            rounded_square = 0.0
            for axis in range(column_count):
                component = products[slot, axis] * factor
                rounded = np.rint(component)
                projected_square += component * component
                rounded_square += rounded * rounded
                out_coordinates[row, axis] = np.int32(rounded)
            residual = np.rint(np.sqrt(max(squared_norms[row] - projected_square, 0.0)))
            out_coordinates[row, column_count - 1] = np.int32(residual)
            out_squared_norms[row] = rounded_square + residual * residual
