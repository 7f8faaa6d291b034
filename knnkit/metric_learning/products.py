"""Products of a sparse matrix and a narrow dense one, in float32.

BLAS is not used, because its rounding can depend on its thread count.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from knnkit.kernels.jit import kernel
from knnkit.kernels.simd import add_product, load, store, zeros_like
from knnkit.metric_learning.loss import VECTOR_LANES, Floats32, Ints32, fill_zeros, pad_columns
from knnkit.utils.arrays import Floats, Ints, Matrix

_POWER_ITERATIONS = 2
_RANK_TOLERANCE = 1e-10  # On squared norms.


class Csr32(NamedTuple):
    """A CSR matrix in the types that the kernels take."""

    indptr: Ints
    indices: Ints32
    data: Floats32


def convert_to_csr32(matrix: Matrix) -> Csr32:
    """Return a dense or sparse matrix as `Csr32`. A dense one keeps its zeros, which is faster."""
    if not sparse.issparse(matrix):
        row_count, column_count = matrix.shape
        indices = np.tile(np.arange(column_count, dtype=np.int32), row_count)
        return Csr32(np.arange(row_count + 1) * column_count, indices, matrix.astype(np.float32).ravel())
    rows = sparse.csr_array(matrix)
    return Csr32(rows.indptr.astype(np.int64), rows.indices.astype(np.int32), rows.data.astype(np.float32))


def multiply_matrices(matrix: Csr32, vectors: np.ndarray, row_count: int | None = None) -> Floats32:
    """Return `matrix[:row_count] @ vectors`."""
    row_indices = np.arange(len(matrix.indptr) - 1)[:row_count]
    padded_vectors = pad_columns(vectors)
    product = np.empty((len(row_indices), padded_vectors.shape[1]), np.float32)
    multiply_rows(matrix, row_indices, padded_vectors, product)
    return product[:, : vectors.shape[1]]


def find_principal_axes(rows: Matrix, axis_count: int, random: np.random.Generator) -> Floats:
    """Return orthonormal axes of shape (column_count, axis_count) that span most of the rows' variance.

    This is randomized subspace iteration. Axes beyond the rank of `rows` are 0.
    """
    matrix = convert_to_csr32(rows)
    row_count, column_count = rows.shape
    axes = random.standard_normal((column_count, axis_count))
    for _ in range(_POWER_ITERATIONS):
        scores = multiply_matrices(matrix, axes)
        scores = pad_columns(scores - scores.mean(axis=0))
        loadings = np.empty((column_count, scores.shape[1]), np.float32)
        multiply_transposed_rows(matrix, np.arange(row_count), scores, loadings)
        axes = np.array(loadings[:, :axis_count].T, np.float64, order="C").T
        _orthonormalize_rows(axes.T)
    return axes


@kernel(reorder_sums=True)
def _orthonormalize_rows(axes: Floats) -> None:
    """Apply Gram-Schmidt in place. A row that depends on the earlier ones becomes 0."""
    axis_count, length = axes.shape
    for index in range(axis_count):
        removed_square = 0.0
        for earlier in range(index + 1):
            product = 0.0
            for column in range(length):
                product += axes[index, column] * axes[earlier, column]
            if earlier < index:
                removed_square += product * product
                for column in range(length):
                    axes[index, column] -= product * axes[earlier, column]
        scale = 1 / np.sqrt(product) if product > _RANK_TOLERANCE * removed_square else 0.0
        for column in range(length):
            axes[index, column] *= scale


@kernel
def multiply_rows(matrix: Csr32, row_indices: Ints, vectors: Floats32, out: Floats32) -> None:
    """Write `matrix[row_indices] @ vectors` to the first rows of `out`. Widths are padded."""
    padded_column_count = vectors.shape[1]
    for position in range(len(row_indices)):
        start = np.uint64(matrix.indptr[row_indices[position]])
        stop = np.uint64(matrix.indptr[row_indices[position] + 1])
        for column in range(0, padded_column_count, VECTOR_LANES):
            total = zeros_like(load(out, 0, VECTOR_LANES))
            for entry in range(start, stop):
                vector = load(vectors, matrix.indices[entry] * padded_column_count + column, VECTOR_LANES)
                total = add_product(total, vector, matrix.data[entry])
            store(out, position * padded_column_count + column, total)


@kernel
def multiply_transposed_rows(matrix: Csr32, row_indices: Ints, vectors: Floats32, out: Floats32) -> None:
    """Write `matrix[row_indices].T @ vectors[:len(row_indices)]` to `out`. Widths are padded."""
    padded_column_count = vectors.shape[1]
    fill_zeros(out, 0)
    for position in range(len(row_indices)):
        start = np.uint64(matrix.indptr[row_indices[position]])
        stop = np.uint64(matrix.indptr[row_indices[position] + 1])
        for column in range(0, padded_column_count, VECTOR_LANES):
            vector = load(vectors, position * padded_column_count + column, VECTOR_LANES)
            for entry in range(start, stop):
                target = matrix.indices[entry] * padded_column_count + column
                store(out, target, add_product(load(out, target, VECTOR_LANES), vector, matrix.data[entry]))
