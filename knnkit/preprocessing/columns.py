"""Gives each column of a table its type, and converts it to numbers.

A dtype is final. Only string columns are inferred, by the function that the file readers use.
"""

from collections.abc import Collection, Hashable
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype, is_scalar
from scipy import sparse

from knnkit.io.schema import get_schema
from knnkit.utils.arrays import Floats, Ints, Matrix
from knnkit.validation import (
    NUMBER_KINDS,
    convert_to_pandas,
    has_non_numbers,
    is_sparse_frame,
    is_vector_column,
    stack_vectors,
)
lazy from knnkit.io.tables.column_types import (
    ColumnKind,
    ColumnType,
    convert_column,
    infer_categories,
    infer_column_type,
)
lazy from knnkit.io.text import BOOLEANS

_DATE_KINDS = ("datetime64", "datetime", "date", "period", "timedelta64", "timedelta")
# `pd.read_csv` reads these as missing values, and `read` as categories.
_PANDAS_MISSING_MARKERS = frozenset({"None", "null", "<NA>", "#NA", "NA"})
# The key of `DataFrame.attrs` that lists the free-text columns, which have no dtype of their own.
_FREE_TEXT_KEY = "knnkit_free_text_columns"


class FactorizedColumn(NamedTuple):
    """A column as codes into its distinct values, as strings. The last value is None, for the code -1."""

    codes: Ints
    values: list[str | None]


class TypedColumn(NamedTuple):
    """A column with its type, which is None for vectors. A categorical column is also factorized."""

    column_type: ColumnType | None
    column: pd.Series
    factorized: FactorizedColumn | None = None


def is_real_dtype(dtype: object) -> bool:
    """Return whether `dtype` is a NumPy boolean, integer or float, whose values need no inspection."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def convert_to_table(X: Matrix) -> pd.DataFrame | None:
    """Return `X` as a DataFrame if it must be encoded column by column, and None if it is numeric.

    A 1-D sequence of strings is one free-text column, and a Series of vectors is one vector column.
    """
    if isinstance(X, pd.DataFrame):
        is_numeric = all(isinstance(dtype, np.dtype) and dtype.kind in "biufc" for dtype in X.dtypes.values)
        return None if is_numeric or X.empty or is_sparse_frame(X) else X
    if isinstance(X, pd.Series) and is_vector_column(X):
        return X.to_frame(0)
    if isinstance(X, list | tuple | pd.Series):
        X = np.array(X, object)  # NumPy's own choice of dtype would convert a row's numbers to strings.
    if not isinstance(X, np.ndarray) or X.dtype.kind in "biufc" or not X.size:
        return None
    if X.ndim == 1 and infer_dtype(X.astype(object), skipna=True) == "string":
        table = pd.DataFrame(X.astype(object))
        table.attrs[_FREE_TEXT_KEY] = (0,)
        return table
    return pd.DataFrame(X) if X.ndim == 2 else None


def convert_named_rows(X: Matrix, column_names: list[Hashable] | None) -> Matrix:
    """Return a DataFrame for rows given as dicts or as a Series by column name, and other input unchanged.

    If there is one column, a string, or a 1-D sequence of strings or vectors, holds its values.
    """
    if isinstance(X, pd.DataFrame) or sparse.issparse(X):  # SciPy's DOK format is a dict too.
        return X
    if isinstance(X, str):
        X = [X]
    is_named_series = isinstance(X, pd.Series) and X.index.inferred_type == "string"
    if isinstance(X, dict) or (is_named_series and column_names and column_names[0] in X.index):
        is_one_row = any(map(is_scalar, dict(X).values()))
        return pd.DataFrame([X] if is_one_row else X)
    if isinstance(X, list) and X and isinstance(X[0], dict):
        return pd.DataFrame(X)
    if column_names and len(column_names) == 1:
        table = convert_to_table(X)
        if table is not None and table.shape[1] == 1:
            return table.set_axis(column_names, axis=1)
    return X


def expand_vector_columns(X: Matrix, column_names: list[Hashable] | None) -> Matrix:
    """Add the elements of each vector column `v` that training had as `v[0]`, `v[1]`, ..., as `read` does."""
    if not isinstance(X, pd.DataFrame) or not column_names or X.columns.tolist() == column_names:
        return X
    known_names = set(column_names)
    for name in X.columns:
        first_name = f"{name}[0]"
        if first_name in known_names and first_name not in X.columns and is_vector_column(X[name]):
            length = sum(str(known_name).startswith(f"{name}[") for known_name in known_names)
            element_names = [f"{name}[{index}]" for index in range(length)]
            X = pd.concat([X, pd.DataFrame(stack_vectors(X[name], length), X.index, element_names)], axis=1)
    return X


def infer_columns(table: pd.DataFrame) -> dict[int, TypedColumn]:
    """Return each column that is not plainly numeric with its type, by position."""
    schema = get_schema(table)
    free_text_names = table.attrs.get(_FREE_TEXT_KEY) or (schema and schema.free_text_columns) or ()
    positions = [position for position, dtype in enumerate(table.dtypes.values) if not is_real_dtype(dtype)]
    # `items` is several times faster per column than `iloc`.
    selected = table if len(positions) == table.shape[1] else table.take(positions, axis=1)
    return {
        position: _infer_column(column, name in free_text_names)
        for position, (name, column) in zip(positions, selected.items(), strict=True)
    }


def infer_table_types(X: Matrix) -> Matrix:
    """Return `X` with final column types, so that encoders fitted on subsets of its rows agree on them.

    A table gives a pandas DataFrame. Numeric arrays and sparse matrices are returned unchanged.
    """
    X = convert_to_pandas(X)
    table = convert_to_table(X)
    if table is None:
        return X
    columns = infer_columns(table)
    table = table.copy(deep=False)
    free_text_names = []
    for position, (column_type, column, factorized) in columns.items():
        if factorized and not isinstance(column.dtype, pd.CategoricalDtype):
            table.isetitem(position, pd.Categorical(factorized.values).take(factorized.codes))
        else:
            table.isetitem(position, column.array)
        if column_type and column_type.kind == "free_text":
            free_text_names.append(column.name)
    if free_text_names:
        table.attrs[_FREE_TEXT_KEY] = tuple(free_text_names)
    return table


def factorize_column(column: pd.Series) -> FactorizedColumn:
    """Return the codes of a column's rows, and the values that occur in it."""
    array = column.array
    if not isinstance(array, pd.Categorical):
        codes, values = array.factorize()
        return FactorizedColumn(codes, [*map(_format_category, values.tolist()), None])
    is_used = np.zeros(len(array.categories) + 1, bool)
    is_used[array.codes] = True
    used_codes = np.append(is_used[:-1].cumsum() - 1, -1)
    used_values = compress(array.categories.tolist(), is_used)
    return FactorizedColumn(used_codes[array.codes], [*map(_format_category, used_values), None])


def match_categories(values: list[str | None], categories: Collection[str | None]) -> list[str | None]:
    """Replace each of `values` with the training category that it stands for, or None if it means missing."""
    values = [value if value is None or value in categories else value.strip() for value in values]
    if all(value is None or value in categories for value in values):
        return values
    known_values = [category for category in categories if category is not None]
    matches = convert_column(pd.Series(values, dtype=object), ColumnType("category"), known_values)
    markers = _PANDAS_MISSING_MARKERS.difference(categories) if None in categories else ()
    return [None if pd.isna(match) or match in markers else match for match in matches]


def convert_to_floats(column: pd.Series, column_type: ColumnType) -> Floats:
    """Return a column as floats, with NaN for missing values."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.isna().all():
        return np.full(len(column), np.nan)
    if column.dtype.kind == "c" or infer_dtype(column, skipna=True) in _DATE_KINDS:
        raise _make_type_error(column, "real numbers")
    column = column.astype(object)
    if has_non_numbers(column):
        column = convert_column(column, column_type)
    return column.to_numpy(na_value=np.nan).astype(np.float64)


def convert_to_days(column: pd.Series, column_type: ColumnType) -> Floats:
    """Return durations in days, and dates in days since 1970 (UTC), with NaN for missing values."""
    if column.isna().all():
        return np.full(len(column), np.nan)
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(object)
    kind = infer_dtype(column, skipna=True)
    if kind in NUMBER_KINDS:
        raise _make_type_error(column, "dates")
    if kind.startswith("timedelta"):
        return pd.to_timedelta(column).to_numpy("m8[us]") / np.timedelta64(1, "D")
    if kind == "period":
        column = column.infer_objects().dt.to_timestamp()
    elif kind not in _DATE_KINDS:
        column = convert_column(column, column_type)
    dates = pd.to_datetime(column, utc=True).dt.tz_localize(None)
    return dates.to_numpy("datetime64[us]").astype("m8[us]") / np.timedelta64(1, "D")


def _infer_column(column: pd.Series, is_free_text: bool) -> TypedColumn:
    if is_vector_column(column):
        return TypedColumn(None, column)
    if kind := _get_declared_kind(column, is_free_text):
        return TypedColumn(ColumnType(kind), column, factorize_column(column) if kind == "category" else None)
    codes, values = factorize_column(column)
    # A column with no values accepts any value in new rows if it is categorical.
    categories = (
        infer_categories(str(column.name), [value or "" for value in values]) if any(values) else values
    )
    if categories:
        return TypedColumn(ColumnType("category"), column, FactorizedColumn(codes, categories))
    column_type = infer_column_type(column)
    column = convert_column(column, column_type)
    return TypedColumn(
        column_type, column, factorize_column(column) if column_type.kind == "category" else None
    )


def _get_declared_kind(column: pd.Series, is_free_text: bool) -> ColumnKind | None:
    """Return the kind that a column's dtype or Python objects imply, or None if it must be inferred."""
    if isinstance(column.dtype, pd.ArrowDtype) and str(column.dtype).startswith("dictionary"):
        return "category"
    if isinstance(column.dtype, pd.CategoricalDtype):
        # ARFF has no boolean type, and declares {true, false} as categories.
        categories = column.dtype.categories
        if len(categories) == 2 and all(str(categories[index]).lower() in BOOLEANS for index in (0, 1)):
            return "number"
        return "category"
    kind = infer_dtype(column, skipna=True)
    if kind in _DATE_KINDS:
        return "date"
    if kind == "string":
        return "free_text" if is_free_text else None
    if kind in ("interval", "bytes") or (column.dtype == object and column.isna().all()):
        return "category"
    if kind in NUMBER_KINDS or (kind.startswith("mixed") and not has_non_numbers(column)):
        return "number"
    return None


def _format_category(value: object) -> str | None:
    # One missing value converts a column of integers to floats, so 3.0 must equal 3.
    if isinstance(value, float | np.floating) and value.is_integer():
        value = int(value)
    return str(value) or None


def _make_type_error(column: pd.Series, expected: str) -> ValueError:
    values = column.dropna()
    return ValueError(
        f"Column {column.name!r} must hold {expected}, got {values.iloc[0]} in row {values.index[0]}. "
        "Correct or empty such values, or train with the column as a category."
    )
