"""Blocks of training rows, which stay on the workers, and their metadata, which reaches the client."""

import copy
import functools
from itertools import batched
from typing import NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Client, Future
from numpy.typing import ArrayLike
from scipy import sparse

from knnkit.preprocessing import FeatureScaler
from knnkit.utils.arrays import Array, Ints, Matrix
from knnkit.validation import check_rows, encode_labels

_SCALERS_PER_MERGE = 8


class Block(NamedTuple):
    """Validated rows, the classes that occur among them, and each row's index into those classes."""

    rows: Matrix
    classes: Array
    class_codes: Ints


class BlockMetadata(NamedTuple):
    """All that the client knows of a block."""

    row_count: int
    column_count: int
    byte_count: int
    classes: Array
    class_sizes: Ints


def make_block(X: Matrix, y: ArrayLike, source_name: str) -> Block | None:
    """Validate some training rows and their labels. Return None if there are no rows."""
    if not X.shape[0]:
        return None
    try:
        return Block(check_rows(X), *encode_labels(y, X.shape[0]))
    except ValueError as error:
        raise ValueError(f"In {source_name}: {error}") from error


def describe_block(block: Block | None) -> BlockMetadata | None:
    """Return a block's metadata, or None for an empty block."""
    if block is None:
        return None
    row_count, column_count = block.rows.shape
    class_sizes = np.bincount(block.class_codes)
    return BlockMetadata(row_count, column_count, count_bytes(block.rows), block.classes, class_sizes)


def count_bytes(rows: Matrix) -> int:
    """Return the size of a dense array's values, or of a CSR array's values and column indices."""
    return rows.data.nbytes + rows.indices.nbytes if sparse.issparse(rows) else rows.nbytes


def submit_array_blocks(client: Client, X: da.Array, y: da.Array | ArrayLike) -> list[Future]:
    """Return a task that computes a `Block` for each chunk of rows."""
    X = merge_column_chunks(_compute_chunk_sizes(X))
    if isinstance(y, da.Array):
        labels = _compute_chunk_sizes(y)
        if labels.shape[1:] == (1,):
            labels = labels[:, 0]
        if labels.shape != X.shape[:1]:
            raise ValueError(
                f"y must have one label for each of the {X.shape[0]} rows of X, got shape {labels.shape}."
            )
        labels = labels.rechunk(X.chunks[:1])
    else:
        classes, class_codes = encode_labels(y, X.shape[0])
        labels = da.from_array(classes[class_codes], X.chunks[:1], name=False)
    chunks = zip(X.to_delayed().ravel(), labels.to_delayed(), strict=True)
    tasks = [dask.delayed(make_block)(*chunk, f"block {index}") for index, chunk in enumerate(chunks)]
    return client.compute(tasks)


def merge_column_chunks(X: da.Array) -> da.Array:
    """Return `X` in chunks that each span all columns."""
    if X.ndim != 2:
        raise ValueError(f"X must have shape (n_samples, n_features), got shape {X.shape}.")
    return X if X.numblocks[1] == 1 else X.rechunk({1: -1})


def submit_scaler_fit(client: Client, blocks: list[Future], method: str) -> Future:
    """Return a task that fits a `FeatureScaler` to all blocks.

    The blocks' scalers are merged on the workers, since each is as wide as the data.
    """
    scalers = client.map(_fit_scaler, blocks, method=method, pure=False)
    while len(scalers) > 1:
        groups = batched(scalers, _SCALERS_PER_MERGE, strict=False)
        scalers = [client.submit(_merge_scalers, list(group), pure=False) for group in groups]
    return scalers[0]


def _compute_chunk_sizes(array: da.Array) -> da.Array:
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def _fit_scaler(block: Block, method: str) -> FeatureScaler:
    return FeatureScaler(method).fit(block.rows)


def _merge_scalers(scalers: list[FeatureScaler]) -> FeatureScaler:
    # Into a copy, since Dask may run a task again on the same inputs.
    return functools.reduce(FeatureScaler.merge, scalers[1:], copy.copy(scalers[0]))
