"""Estimators as nested plain values, and back. Each class declares its own fields: see `Estimator`."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
lazy from sklearn import model_selection

from knnkit.base import Estimator
from knnkit.classifier import KNNClassifier
from knnkit.preprocessing import FeatureScaler, TableEncoder
from knnkit.recipe import Recipe
from knnkit.recipe.steps import STEPS
from knnkit.saving.migration import migrate_fields
from knnkit.saving.rows import compact_rows, expand_rows
from knnkit.saving.values import deserialize_table, serialize_table
from knnkit.validation import record_columns
lazy from knnkit.auto import AutoKNN

# The stored names are part of the file format.
_CORE_CLASSES: dict[str, Callable[[], type[Estimator]]] = {
    "AutoKNN": lambda: AutoKNN,
    "Recipe": lambda: Recipe,
    "Encoder": lambda: TableEncoder,
    "FeatureScaler": lambda: FeatureScaler,
    "KNNClassifier": lambda: KNNClassifier,
}
# The keys that mark a stored dict as an estimator, a DataFrame, an Index or a cross-validation splitter.
_ESTIMATOR_KEY = "estimator"
_TABLE_KEY = "table_of"
_INDEX_KEY = "index_of"
_SPLITTER_KEY = "splitter"
# Their keys are the user's column names and labels, which must not be mistaken for the keys above.
_VERBATIM_FIELDS = ("layout", "class_weight")


def serialize_model(model: Estimator) -> dict[str, Any]:
    """Return a fitted `Recipe` or `AutoKNN` as values that `encode_value` takes."""
    if type(model).__name__ not in ("Recipe", "AutoKNN"):
        raise ValueError(f"model must be a fitted Recipe or AutoKNN, got {type(model).__name__}.")
    check_is_fitted(model)
    return _serialize_estimator(model, is_fitted=True)


def deserialize_model(stored: dict[str, Any], version: int) -> Estimator:
    """Invert `serialize_model`, for a file of format `version`."""
    class_name = stored[_ESTIMATOR_KEY]
    model = _get_class(class_name)(**_deserialize_fields(stored["settings"], version))
    if "fitted" not in stored:
        return model
    fields = _deserialize_fields(stored["fitted"], version)
    if version == 1:
        fields = migrate_fields(class_name, fields)
    if isinstance(model, KNNClassifier) and isinstance(fields["rows"], dict):
        fields["rows"] = expand_rows(**fields["rows"])
    model._import_fields(fields)
    empty_table = None
    if fields["column_names"] is not None:
        empty_table = pd.DataFrame(columns=pd.Index(fields["column_names"], object, tupleize_cols=False))
    record_columns(model, empty_table, fields["width"])
    return model


def _get_class(class_name: str) -> type[Estimator]:
    class_getters = _CORE_CLASSES | {step.class_name: step.get_class for step in STEPS.values()}
    if class_name not in class_getters:
        raise ValueError(f"A model file holds only knnkit's own steps, got {class_name}. Use pickle instead.")
    return class_getters[class_name]()


def _serialize_estimator(estimator: BaseEstimator, is_fitted: bool) -> dict[str, Any]:
    class_name = "Encoder" if type(estimator) is TableEncoder else type(estimator).__name__
    if type(estimator) is not _get_class(class_name):
        raise ValueError(
            f"A model file holds only knnkit's own steps, got {type(estimator)}. Use pickle instead."
        )
    params = estimator._export_params() if is_fitted else estimator.get_params(deep=False)
    stored: dict[str, Any] = {_ESTIMATOR_KEY: class_name, "settings": _serialize_value(params)}
    if is_fitted:
        fields = {"width": estimator.n_features_in_, "column_names": estimator.column_names_}
        stored["fitted"] = _serialize_value(fields | estimator._export_fields(), is_fitted=True)
    if is_fitted and isinstance(estimator, Recipe):
        classifier_fields = stored["fitted"]["steps"]["classify"]["fitted"]
        classifier_fields["rows"] = compact_rows(classifier_fields["rows"], estimator.steps_["normalize"])
    return stored


def _serialize_value(value: object, is_fitted: bool = False) -> object:
    """Return `value` with its estimators, tables and splitters as dicts. `is_fitted` is for estimators."""
    if isinstance(value, dict):
        return {key: _serialize_value(item, is_fitted) for key, item in value.items()}
    if isinstance(value, pd.DataFrame):
        return {_TABLE_KEY: serialize_table(value, _serialize_value)}
    if isinstance(value, pd.Index):
        return {_INDEX_KEY: serialize_table(pd.DataFrame(index=value), _serialize_value)}
    if hasattr(value, "get_params"):
        return _serialize_estimator(value, is_fitted)
    if hasattr(value, "get_n_splits"):
        return _serialize_splitter(value)
    # Prediction needs no random generator, consumed iterator or function, and loading must run no code.
    if isinstance(value, np.random.RandomState | np.random.Generator | Iterator):
        return None
    if callable(value):
        return getattr(value, "__name__", repr(value))
    return value


def _serialize_splitter(splitter: object) -> dict[str, object] | str:
    """Return a scikit-learn splitter's name and parameters, or only the name of another splitter."""
    class_name = type(splitter).__name__
    if getattr(model_selection, class_name, None) is not type(splitter):
        return class_name
    attributes = vars(splitter) | getattr(splitter, "cvargs", {})  # Repeated splitters keep `n_splits` there.
    params = {name: attributes[name] for name in inspect.signature(type(splitter)).parameters}
    return {_SPLITTER_KEY: class_name, "settings": _serialize_value(params)}


def _deserialize_fields(fields: dict[str, Any], version: int) -> dict[str, Any]:
    return {
        name: value if name in _VERBATIM_FIELDS else _deserialize_value(value, version)
        for name, value in fields.items()
    }


def _deserialize_value(value: object, version: int) -> object:
    if not isinstance(value, dict):
        return value
    for key in (_TABLE_KEY, _INDEX_KEY):
        if key in value:
            table = deserialize_table(value[key], lambda cell: _deserialize_value(cell, version))
            return table if key == _TABLE_KEY else table.index
    if _ESTIMATOR_KEY in value:
        return deserialize_model(value, version)
    if _SPLITTER_KEY in value:
        splitter_class = getattr(model_selection, value[_SPLITTER_KEY])
        if not hasattr(splitter_class, "get_n_splits"):
            raise ValueError(f"{value[_SPLITTER_KEY]} is not a cross-validation splitter")
        return splitter_class(**value["settings"])
    return _deserialize_fields(value, version)
