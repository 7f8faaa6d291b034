"""Detects and encodes rows that are grayscale images."""

import base64
import math

import numpy as np
import pandas as pd
from PIL import Image
from scipy import sparse

from knnkit.utils.arrays import Floats, Ints, Matrix
from knnkit.utils.indexing import take_rows
from knnkit.widgets.canvas import encode_png

type ImageShape = tuple[int, int]

_SIDE_LENGTHS = range(8, 129)
_SAMPLE_ROWS = 200
_MIN_CORRELATION_MARGIN = 0.15


def resolve_image_shape(X: Matrix, image_shape: ImageShape | bool | None) -> ImageShape | None:
    """Validate `image_shape` or, if it is None, detect square images. Returns None for other rows."""
    if image_shape is False:
        return None
    row_count, column_count = X.shape
    dtypes = X.dtypes if isinstance(X, pd.DataFrame) else [X.dtype]
    is_numeric = all(map(pd.api.types.is_numeric_dtype, dtypes))
    if image_shape is not None:
        shape = np.asarray(image_shape)
        if shape.shape != (2,) or shape.min() < 1 or shape.prod() < column_count or not is_numeric:
            raise ValueError(
                f"image_shape must be a (height, width) that holds all {column_count:,} features, which must "
                f"be numeric, got image_shape={image_shape!r}."
            )
        return int(shape[0]), int(shape[1])
    side = math.isqrt(column_count)
    if side not in _SIDE_LENGTHS or side**2 != column_count or not is_numeric:
        return None
    pixels = _take_pixels(X, np.arange(0, row_count, row_count // _SAMPLE_ROWS + 1))
    pixels -= pixels.mean(axis=0)
    horizontal, vertical, distant = (
        np.sum(pixels[:, lag:] * pixels[:, :-lag]) for lag in (1, side, side // 2)
    )
    # A pixel correlates more with the pixels beside and below it than with one half a line away.
    # A spectrum fails this test.
    threshold = max(distant, 0) + _MIN_CORRELATION_MARGIN * np.sum(pixels**2)
    return (side, side) if min(horizontal, vertical) > threshold else None


def make_image_urls(X: Matrix, row_indices: Ints, shape: ImageShape) -> list[str]:
    """Return these rows as `data:` URLs of PNG images, with the largest values darkest."""
    if not len(row_indices):
        return []
    pixels = _take_pixels(X, row_indices)
    pixels = np.pad(pixels, [(0, 0), (0, math.prod(shape) - X.shape[1])])  # LIBSVM text omits trailing zeros.
    levels = 255 - 255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    pngs = (encode_png(Image.fromarray(image)) for image in levels.astype(np.uint8).reshape(-1, *shape))
    return ["data:image/png;base64," + base64.b64encode(png).decode() for png in pngs]


def _take_pixels(X: Matrix, row_indices: Ints) -> Floats:
    rows = take_rows(X, row_indices)
    frame = pd.DataFrame(rows.toarray() if sparse.issparse(rows) else rows)
    return frame.astype(float).fillna(0).to_numpy(copy=True)
