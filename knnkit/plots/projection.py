"""Projection of rows on their first two principal components."""

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.preprocessing import normalize

from knnkit.utils.arrays import Floats, Matrix
from knnkit.utils.indexing import compact_columns
from knnkit.validation import check_rows

AXIS_NAMES = ("first principal axis", "second principal axis")
_LATENT_DIMENSIONS = 10


def flatten(rows: Matrix) -> pd.DataFrame:
    """Return numeric `rows` on their two principal axes, scaled so that the first has variance 1.

    >>> flatten([[0, 0, 0], [2, 2, 2]]).abs().round().to_numpy().tolist()
    [[1.0, 0.0], [1.0, 0.0]]
    """
    points = project_rows(check_rows(rows))
    return pd.DataFrame(points / (points[:, 0].std() or 1), columns=AXIS_NAMES)


def project_rows(rows: Matrix, *, by_angle: bool = False) -> Floats:
    """Return the first two principal components, up to scale, with shape (n_samples, 2).

    `by_angle` ignores the rows' lengths, as cosine distance does.
    """
    if sparse.issparse(rows):
        _, rows = compact_columns(sparse.csr_array(rows))
        if min(rows.shape) <= _LATENT_DIMENSIONS:
            rows = rows.toarray()
    points = np.zeros((rows.shape[0], 2))
    if _is_constant(rows):
        return points
    rows = rows.astype(float) / abs(rows).max()
    if by_angle:
        rows = normalize(rows)
        if min(rows.shape) > _LATENT_DIMENSIONS and not _is_constant(rows):
            # Without the second normalization, the first axis of text would only show document length.
            rows = normalize(TruncatedSVD(_LATENT_DIMENSIONS, n_iter=3, random_state=0).fit_transform(rows))
    if not _is_constant(rows):
        component_count = min(2, *rows.shape)
        points[:, :component_count] = PCA(component_count, random_state=0).fit_transform(rows)
    # Orienting by skewness keeps a small change in the rows from flipping an axis.
    return points * np.where((points**3).sum(axis=0) < 0, -1, 1)


def _is_constant(rows: Matrix) -> bool:
    """Return whether all rows are equal, in which case PCA would divide by a variance of 0."""
    return rows.shape[1] == 0 or (rows.max(axis=0) - rows.min(axis=0)).max() == 0
