"""Converts labels to arrays, and encodes them as class indices."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.extensions import ExtensionArray
from pandas.api.types import infer_dtype
from scipy import sparse
from sklearn.utils import column_or_1d

from knnkit.utils.arrays import Array, Ints
from knnkit.validation.frames import convert_to_pandas
from knnkit.validation.rows import NUMBER_KINDS


def convert_labels(y: ArrayLike | None) -> Array:
    """Return labels as an array of shape (n_samples,), with no value rounded or converted to a string.

    Missing labels and mixed types are kept. Lists, nullable dtypes and `StringDType` give an object array.

    >>> convert_labels([2**53 + 1, None, "a"]).tolist()
    [9007199254740993, None, 'a']
    """
    labels = _extract_label_column(y, warn=False)
    return np.asarray(labels.astype(object)) if isinstance(labels, ExtensionArray) else labels


def encode_labels(y: ArrayLike | None, row_count: int) -> tuple[Array, Ints]:
    """Return the sorted classes, in the type of the labels, and the class index of each of `row_count` rows.

    >>> encode_labels(["b", "a", "b"], 3)
    (array(['a', 'b'], dtype='<U1'), array([1, 0, 1]))
    """
    labels = _extract_label_column(y, warn=True)
    if len(labels) != row_count:
        raise ValueError(
            f"Inconsistent numbers of samples: X has {row_count} rows, y has {len(labels)} labels. "
            "Pass one label per row."
        )
    codes, unique_labels = pd.factorize(labels)
    if row_count and codes.min() < 0:
        raise ValueError(f"y has a missing label (NaN) in row {codes.argmin()}. Label or drop such rows.")
    classes = _check_classes(np.asarray(unique_labels))
    if classes.dtype == object and isinstance(y, list | tuple) and isinstance(classes[0], str):
        classes = classes.astype(str)
    order = classes.argsort()
    return classes[order], order.argsort().astype(np.int64, copy=False)[codes]


def _extract_label_column(y: ArrayLike | None, *, warn: bool) -> Array | ExtensionArray:
    """Return `y` in one dimension. `warn` emits scikit-learn's warning for a column vector."""
    if y is None:
        raise ValueError("This step requires y to be passed, but the target y is None.")
    if sparse.issparse(y):
        raise ValueError("y must be a 1-D array with one label per row, got a sparse matrix.")
    labels = convert_to_pandas(y)
    if isinstance(labels, pd.Series | pd.Index):
        labels = labels.values
    if isinstance(labels, ExtensionArray):
        return labels
    if isinstance(labels, np.ma.MaskedArray) and np.ma.is_masked(labels):
        labels = np.ma.filled(labels.astype(object), np.nan)
    # NumPy would convert the mixed labels of a list to strings, and its large integers to floats.
    labels = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    if labels.dtype.kind == "T":  # A model file cannot store `StringDType` without pickle.
        labels = labels.astype(object)
    elif not labels.dtype.isnative:
        labels = labels.astype(labels.dtype.newbyteorder())
    return labels if labels.ndim == 1 else column_or_1d(labels, warn=warn)


def _check_classes(classes: Array) -> Array:
    """Return `classes` with Python numbers in their NumPy dtype. Raise ValueError unless discrete."""
    if classes.dtype == object and infer_dtype(classes) not in ("string", "bytes", "date"):
        if infer_dtype(classes) not in NUMBER_KINDS:
            type_names = ", ".join(sorted({type(label).__name__ for label in classes}))
            raise ValueError(
                f"Unknown label type: y must hold only numbers or only strings, got {type_names}. "
                "Convert it, for example with y.astype(str)."
            )
        typed_classes = np.array(classes.tolist())
        if typed_classes.tolist() == classes.tolist():
            classes = typed_classes
    if classes.dtype.kind == "c":
        raise ValueError("Complex data not supported: y must hold class labels.")
    if classes.dtype.kind == "f":
        is_integer = np.isfinite(classes) & (classes == np.floor(classes))
        if not is_integer.all():
            raise ValueError(
                f"Unknown label type: continuous. y must hold integers or strings, got "
                f"{classes[is_integer.argmin()]}. Pass y.astype(str) for classes, or use KNNRegressor."
            )
    return classes
