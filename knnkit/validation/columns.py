"""Records the columns that an estimator was fitted on, and matches later rows to them."""

import warnings
from collections.abc import Hashable

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from knnkit.utils.arrays import Matrix
from knnkit.validation.frames import convert_to_pandas
from knnkit.validation.rows import check_rows

_MAX_LISTED_NAMES = 5


def check_input(estimator: BaseEstimator, X: Matrix, *, reset: bool, check_finite: bool = True) -> Matrix:
    """Return `check_rows(X)`. Record its columns on `estimator` if `reset`, and otherwise match them."""
    X = convert_to_pandas(X)
    rows = check_rows(X if reset else match_columns(estimator, X), check_finite=check_finite)
    if reset:
        record_columns(estimator, X, rows.shape[1])
    else:
        check_width(estimator, rows.shape[1])
    return rows


def record_columns(estimator: BaseEstimator, X: Matrix, column_count: int) -> None:
    """Set `n_features_in_`, `column_names_`, and `feature_names_in_` if all names are strings.

    `column_names_` lists the names of a frame, of any type, and is otherwise None.
    """
    names = _get_column_names(X)
    estimator.n_features_in_ = int(column_count)
    estimator.column_names_ = names
    if names and all(isinstance(name, str) for name in names):
        estimator.feature_names_in_ = np.array(names, object)
    else:
        vars(estimator).pop("feature_names_in_", None)


def check_width(estimator: BaseEstimator, column_count: int) -> None:
    """Raise ValueError unless `column_count` is that of the training rows."""
    if column_count != estimator.n_features_in_:
        raise ValueError(
            f"X has {column_count} features, but {type(estimator).__name__} is expecting "
            f"{estimator.n_features_in_} features as input."
        )


def match_columns(estimator: BaseEstimator, X: Matrix, *, ignore_extra: bool = False) -> Matrix:
    """Return a pandas DataFrame with its columns in training order. Unnamed columns match by position."""
    fitted_names = getattr(estimator, "column_names_", None)
    names = _get_column_names(X)
    if names == fitted_names:
        return X
    if names is None or fitted_names is None:
        if any(isinstance(name, str) for name in names or fitted_names or ()):
            class_name = type(estimator).__name__
            warnings.warn(
                f"X has feature names, but {class_name} was fitted without feature names"
                if names
                else f"X does not have valid feature names, but {class_name} was fitted with feature names",
                stacklevel=4,
            )
        return X
    fitted_set = set(fitted_names)
    present_set = set(names)
    missing_names = [name for name in fitted_names if name not in present_set]
    unseen_names = [name for name in names if name not in fitted_set]
    if missing_names or (unseen_names and not ignore_extra):
        # scikit-learn's estimator checks match this wording.
        raise ValueError(
            "The feature names should match those that were passed during fit.\n"
            + _format_name_section("unseen at fit time", unseen_names)
            + _format_name_section("seen at fit time, yet now missing", missing_names)
        )
    if len(fitted_set) < len(fitted_names) or len(names) - len(unseen_names) > len(fitted_names):
        raise ValueError("X has duplicate column names, which cannot be matched. Make each name unique.")
    return convert_to_pandas(X).loc[:, fitted_names]


def _get_column_names(X: Matrix) -> list[Hashable] | None:
    X = convert_to_pandas(X)
    return X.columns.tolist() if isinstance(X, pd.DataFrame) else None


def _format_name_section(description: str, names: list[Hashable]) -> str:
    if not names:
        return ""
    listed_names = names if len(names) <= _MAX_LISTED_NAMES else [*names[:_MAX_LISTED_NAMES], "..."]
    return f"Feature names {description}:\n" + "".join(f"- {name}\n" for name in listed_names)
