"""`Dataset`, the result of reading a file."""

import os
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import overload

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
lazy import pandas as pd

from knnkit.io.errors import PathLike
from knnkit.io.labels import Labels, assign_classes
from knnkit.io.schema import FileSchema, attach_metadata, format_labels
from knnkit.utils.arrays import Array, Ints, Matrix
from knnkit.utils.formatting import format_count, format_list, quote_text

type Ids = pd.Series  # A dataclass evaluates its annotations, but not an alias, so pandas loads later.


@dataclass(eq=False, repr=False)
class Dataset:
    """The rows of a file, ready for `fit` or `predict`. Its `repr` shows how the file was read.

    Attributes
    ----------
    X : scipy.sparse.csr_array or pandas.DataFrame of shape (n_samples, n_features)
        CSR for LIBSVM text. A table's dtypes are numeric, `category`, `datetime64`, or `str` for free text.
    y : ndarray of shape (n_samples,) or None
        Integers if every label is one, and otherwise strings. None if no row has a label. A test row
        without a label holds None.
    feature_names : sequence of str
        The column names, or the indices of LIBSVM text.
    notes : list of str
        The label column, its classes, and whatever was left out, missing or unknown.
    schema : FileSchema
        How the training file was read. `layout` is the same as a dict.
    path : str
    ids : pandas.Series of shape (n_samples,) or None
        `id_column` as the file spelled it. For a training file, the default is the first detected id.
    groups, times : ndarray of shape (n_samples,) or None
        The `group_column`, and a training file's `time_column` or detected timestamp.
    row_numbers : ndarray of shape (n_samples,)
        The 1-based position of each row among the file's data rows.
    """

    X: Matrix
    y: Array | None
    feature_names: Sequence[Hashable]
    notes: list[str]
    schema: FileSchema
    path: str
    ids: Ids | None = None
    groups: Array | None = None
    times: Array | None = None
    row_numbers: Ints | None = None

    @property
    def layout(self) -> dict[str, object]:
        """`schema` as a dict."""
        return self.schema.to_dict()

    @property
    def labelled(self) -> Array:
        """A boolean mask of shape (n_samples,), true where a row has a label."""
        if self.y is None or self.y.dtype != object:
            return np.full(self.X.shape[0], self.y is not None)
        return np.array([label is not None for label in self.y], bool)

    def spell(self, labels: ArrayLike) -> list[str]:
        """Return labels, such as predictions, as the training file spelled them: "+1" for 1."""
        return format_labels(labels, self.schema)

    def __repr__(self) -> str:
        shape_text = f"{format_count(self.X.shape[0], 'row')}, {format_count(self.X.shape[1], 'feature')}"
        return "\n  ".join([f"Dataset from {os.path.basename(self.path)}: {shape_text}", *self.notes])


@dataclass(frozen=True)
class IndexNames(Sequence[str]):
    """Feature indices as strings, created on demand: hashed features have billions of columns."""

    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> IndexNames: ...
    def __getitem__(self, index: int | slice) -> str | IndexNames:
        return IndexNames(self.indices[index]) if isinstance(index, slice) else str(self.indices[index])

    def __eq__(self, other: object) -> bool:
        if isinstance(other, IndexNames):
            return self.indices == other.indices
        return isinstance(other, list) and len(other) == len(self) and other == list(self)


def make_dataset(
    path: PathLike,
    X: Matrix,
    labels: Labels | None,
    schema: FileSchema,
    notes: Iterable[str],
    *,
    training: bool,
    ids: Ids | None = None,
    groups: Array | None = None,
    times: Array | None = None,
) -> Dataset:
    """Return the Dataset of a file. Training rows without a label are removed, and test rows never are."""
    y = None
    row_numbers = np.arange(1, X.shape[0] + 1)
    label_notes = ["No labels."]
    if labels is not None and (has_label := labels.get_present_mask()).any():
        unlabeled_count = len(has_label) - int(np.count_nonzero(has_label))
        if training and unlabeled_count:
            X = X[has_label]
            labels = labels._replace(codes=labels.codes[has_label])
            row_numbers = row_numbers[has_label]
            ids = None if ids is None else ids[has_label]
            groups = None if groups is None else groups[has_label]
            times = None if times is None else times[has_label]
        y, label_notes = assign_classes(labels, schema)
        label_notes.insert(0, _describe_classes(labels, schema))
        if unlabeled_count:
            outcome = "left out" if training else "predicted, but not scored"
            notes = [*notes, f"{format_count(unlabeled_count, 'row')} without a label: {outcome}."]
    attach_metadata(X, schema, groups, times)
    if sparse.issparse(X):
        index_base = schema.index_base or 0
        names: Sequence[Hashable] = IndexNames(range(index_base, index_base + X.shape[1]))
    else:
        names = list(X.columns)
    return Dataset(
        X, y, names, [*label_notes, *notes], schema, os.fspath(path), ids, groups, times, row_numbers
    )


def _describe_classes(labels: Labels, schema: FileSchema) -> str:
    # Each distinct label is converted once, which is faster than counting the classes of all rows.
    text_counts = labels.count_values()
    classes, _ = assign_classes(Labels(labels.path, list(text_counts), np.arange(len(text_counts))), schema)
    class_counts: Counter[Hashable] = Counter()
    for value, count in zip(np.asarray(classes).tolist(), text_counts.values(), strict=True):
        class_counts[value] += count
    sizes = [
        f"{quote_text(spelling)} {class_counts[value]:,}"
        for value, spelling in zip(schema.classes, schema.spellings, strict=True)
        if class_counts[value]
    ]
    source = "Labels" if schema.label is None else f"Label column {quote_text(schema.label)}"
    summary = f"{source}, with {format_count(len(sizes), 'class')}"
    return f"{summary}: {format_list(sizes)}." if sizes else f"{summary}."
