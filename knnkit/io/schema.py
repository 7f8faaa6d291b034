"""`FileSchema`, and how it and a file's groups and timestamps are attached to a feature matrix."""

import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
lazy import pandas as pd

from knnkit.utils.arrays import Array, Matrix

DEFAULT_FIRST_YEAR = 1969  # For two-digit years, as in strptime.

_ATTRIBUTE_KEY = "knnkit_schema"
_MAX_COMPARED_COLUMNS = 16


@dataclass(frozen=True, kw_only=True)
class FileSchema:
    """How a training file was read, so that later files get the same columns and classes.

    The field names are keys in model files, and must not change. None means unknown.

    Attributes
    ----------
    format : {"libsvm", "table"} or None
    width : int
        The number of features.
    classes, spellings : tuple
        The sorted classes, and the text of each in the file.
    labels_are_text : bool
        Whether labels are compared as text, so that "1.1" and "1.10" differ.
    index_base : {0, 1} or None
        The first index of LIBSVM text.
    columns, features : tuple or None
        The names of all of a table's columns in file order, and of those in `X`.
    text_columns, free_text_columns, date_columns : tuple
        The categorical, free-text and date features. All other features are numeric.
    duration_columns : tuple
        The numeric features that are written with time units, such as "2h 15m".
    first_years : mapping
        For each date feature, the first of the 100 years that a two-digit year stands for.
    categories : mapping
        The values of each categorical feature that has at most 10,000.
    label, id_column, group_column, time_column : str or None
        The columns with these roles, whether an option named them or they were detected.
    dropped : tuple of str
        The columns that are neither a feature nor the label.
    header, decimal, day_first, label_case, na_values
        The options of `read`, as given or detected.
    """

    format: Literal["libsvm", "table"] | None = None
    width: int = 0
    classes: tuple[Hashable, ...] = ()
    spellings: tuple[str, ...] = ()
    labels_are_text: bool = False
    label_case: str | None = None
    index_base: int | None = None
    header: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None
    na_values: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    features: tuple[Hashable, ...] | None = None
    text_columns: tuple[Hashable, ...] | None = None
    free_text_columns: tuple[Hashable, ...] = ()
    date_columns: tuple[Hashable, ...] = ()
    duration_columns: tuple[Hashable, ...] = ()
    first_years: Mapping[str, int] = field(default_factory=frozendict)
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=frozendict)
    label: str | None = None
    id_column: str | None = None
    group_column: str | None = None
    time_column: str | None = None
    dropped: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, object]:
        """Return the fields as a dict of JSON types: the value of `layout` and `layout_`."""
        return {item.name: _unfreeze_value(getattr(self, item.name)) for item in fields(self)}

    @classmethod
    def from_dict(cls, values: Mapping[str, object]) -> Self:
        """Invert `to_dict`. Absent keys, as in model format 1, get their defaults."""
        frozen_values = {name: _freeze_value(value) for name, value in values.items()}
        return cls(**frozen_values)  # type: ignore[arg-type]


class ZeroBasedRows(sparse.csr_array):
    """Rows of LIBSVM text with `index_base=0`. SciPy's slices and copies keep the class, not attributes."""

    def toarray(self, order: str | None = None, out: Array | None = None) -> Array:
        """Return the dense rows, which still record the index base."""
        rows = super().toarray(order, out)
        return rows.view(_ZeroBasedArray) if out is None else rows


class _ZeroBasedArray(np.ndarray):
    """The dense form of `ZeroBasedRows`."""

    def __array_wrap__(  # type: ignore[override]
        self, array: Array, context: object = None, return_scalar: bool = False
    ) -> Array:
        # The result of a reduction is no longer rows.
        if array.ndim == 2:
            return array.view(_ZeroBasedArray)
        return array[()] if return_scalar or not array.ndim else np.asarray(array)


class _Metadata(str):
    """A schema as JSON, with the groups and timestamps of the rows of `X` as attributes.

    It is a string because pandas compares `attrs` in `concat` and writes it as JSON in `to_parquet`.
    """

    X: Matrix = None
    groups: Array | None = None
    times: Array | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self  # pandas makes a deep copy of `attrs` in every operation.


def attach_metadata(
    X: Matrix, schema: FileSchema, groups: Array | None = None, times: Array | None = None
) -> None:
    """Attach to `X`, in place, what `get_schema`, `get_groups` and `get_times` return."""
    metadata = _Metadata(json.dumps(vars(schema), default=_convert_for_json))
    if groups is not None or times is not None:
        metadata.X = X.copy(deep=False)
        metadata.groups = groups
        metadata.times = times
    _get_attributes(X)[_ATTRIBUTE_KEY] = metadata


def get_schema(X: Matrix) -> FileSchema | None:
    """Return the schema of the file that `X` was read from, or None."""
    if metadata := _get_attributes(X).get(_ATTRIBUTE_KEY):
        return _parse_schema(str(metadata))
    if isinstance(X, ZeroBasedRows | _ZeroBasedArray):
        return FileSchema(format="libsvm", width=X.shape[-1], index_base=0)
    return None


def get_groups(X: Matrix) -> Array | None:
    """Return the `group_column` values of the rows of `X`, with shape (n_samples,).

    `X` may be any selection of a file's rows that keeps their index. Otherwise the result is None.
    """
    return _get_row_values(X, "groups")


def get_times(X: Matrix) -> Array | None:
    """Return the timestamps (datetime64 or numbers) of the rows of `X`, as `get_groups` does groups."""
    return _get_row_values(X, "times")


def get_model_schema(model: object) -> FileSchema:
    """Return the schema for the input of a fitted model.

    The fitted attributes override the file's schema, because `X` or `y` may have been edited after reading.
    """
    if not hasattr(model, "n_features_in_"):
        raise ValueError(f"like must be a Dataset or a fitted model, got {type(model).__name__}.")
    schema = FileSchema.from_dict(getattr(model, "layout_", None) or {})
    classes = tuple(np.asarray(getattr(model, "classes_", ())).tolist())
    spellings = tuple(format_labels(np.array(classes, object), schema))
    schema = replace(schema, width=int(model.n_features_in_), classes=classes, spellings=spellings)
    if (names := getattr(model, "feature_names_in_", None)) is not None:
        schema = replace(schema, features=tuple(names))
    recipe = getattr(model, "best_recipe_", model)
    if schema.features is not None and (encoder := getattr(recipe, "steps_", {}).get("encode")):
        return encoder.update_schema(schema)
    return schema


def format_labels(labels: ArrayLike, schema: FileSchema | None) -> list[str]:
    """Return each label as the training file spelled it, such as "+1" for 1."""
    spellings = {} if schema is None else dict(zip(schema.classes, schema.spellings, strict=True))
    return [spellings.get(label) or str(label) for label in np.asarray(labels).tolist()]


@lru_cache(4)  # Each fold and each step asks for the same schema.
def _parse_schema(text: str) -> FileSchema:
    return FileSchema.from_dict(json.loads(text))


def _get_attributes(X: Matrix) -> dict[str, str]:
    return X.__dict__ if sparse.issparse(X) else getattr(X, "attrs", {})


def _get_row_values(X: Matrix, name: str) -> Array | None:
    metadata = _get_attributes(X).get(_ATTRIBUTE_KEY)
    if not isinstance(metadata, _Metadata) or (values := getattr(metadata, name)) is None:
        return None
    if not isinstance(X, pd.DataFrame) or X.index.dtype.kind not in "iu":
        return None
    row_indices = metadata.X.index.get_indexer(X.index)
    if (row_indices < 0).any() or not _has_same_rows(X, metadata.X, row_indices):
        return None
    return values[row_indices]


def _has_same_rows(X: pd.DataFrame, original: pd.DataFrame, row_indices: Array) -> bool:
    """Return whether `X` is these rows of `original`: `reset_index` gives other rows the same index.

    Some columns may have been edited, so one unchanged column that is not constant is enough.
    """
    names = X.columns.intersection(original.columns)
    for name in names[:: 1 + len(names) // _MAX_COMPARED_COLUMNS]:
        expected = original[name].array.take(row_indices)
        if isinstance(X[name], pd.Series) and expected.equals(X[name].array) and len(expected.unique()) > 1:
            return True
    return False


def _convert_for_json(value: object) -> object:
    # The classes of a model that was fitted in Python may have any type.
    return dict(value) if isinstance(value, Mapping) else str(value)


def _freeze_value(value: object) -> object:
    if isinstance(value, Mapping):
        return frozendict({key: _freeze_value(item) for key, item in value.items()})
    return tuple(value) if isinstance(value, list) else value


def _unfreeze_value(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _unfreeze_value(item) for key, item in value.items()}
    return list(value) if isinstance(value, tuple) else value
