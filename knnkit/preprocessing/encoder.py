"""Encodes a raw table, with categories, text, dates, vectors and missing values, as numbers."""

import contextlib
import os
import warnings
from collections.abc import Hashable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, Self, cast

import numpy as np
import pandas as pd
import sklearn
from scipy import sparse
from sklearn.base import TransformerMixin
from sklearn.utils.validation import check_is_fitted

from knnkit.base import Estimator
from knnkit.io.schema import FileSchema, get_schema
from knnkit.preprocessing.columns import (
    FactorizedColumn,
    convert_named_rows,
    convert_to_days,
    convert_to_floats,
    convert_to_table,
    expand_vector_columns,
    factorize_column,
    infer_columns,
    is_real_dtype,
    match_categories,
)
from knnkit.preprocessing.imputation import compute_nonzero_medians, impute_missing
from knnkit.preprocessing.statistics import CHUNK_VALUES
from knnkit.preprocessing.text import EMPTY_TOKEN, make_vectorizer, vectorize_texts
from knnkit.utils.arrays import Array, Floats, Ints, Matrix, compute_offsets
from knnkit.utils.formatting import format_list, quote_text
from knnkit.utils.memory import check_memory
from knnkit.utils.parallel import map_chunks
from knnkit.validation import (
    check_rows,
    check_width,
    convert_to_pandas,
    match_columns,
    record_columns,
    stack_vectors,
)
lazy from knnkit.io.tables.column_types import ColumnType
lazy from knnkit.io.tables.dates import compute_first_year

MAX_ONE_HOT = 10_000  # For all categorical columns together.
_MIN_SPARSE_ONE_HOT = 500  # With this many one-hot columns, the output is CSR.
# A warning is attributed to the first caller outside these.
_LIBRARY_DIRECTORIES = (f"{Path(__file__).parents[1]}{os.sep}", f"{Path(sklearn.__file__).parent}{os.sep}")
_ignores_unknown_categories = ContextVar("ignores_unknown_categories", default=False)


class UnknownCategoryWarning(UserWarning):
    """New rows hold a category that the training rows lack."""


@contextlib.contextmanager
def ignore_unknown_categories() -> Iterator[None]:
    """Suppress `UnknownCategoryWarning` in this thread. `warnings.catch_warnings` is not thread-safe."""
    with _ignores_unknown_categories.set(True):
        yield


class TableEncoder(TransformerMixin, Estimator):
    """Encode categories one-hot, free text as TF-IDF, dates in days, and vectors as one column per element.

    A category that is unseen in training is all zeros, so it is equally far from every training category. A
    missing value becomes the training median, or in a categorical column a category of its own. New
    DataFrames and dicts are matched by column name, and their extra columns are ignored. Numeric rows
    without missing values are returned unchanged, dense or sparse.

    Attributes
    ----------
    text_columns_, free_text_columns_ : list
        The names of the categorical and of the free-text columns, or their positions if they have none.
    categories_ : list of list
        The sorted values of each categorical column, as strings. None, for a missing value, is last.
    category_positions_, date_positions_ : list of int
        The positions of the categorical and of the date columns in the input.
    vectorizers_, vector_lengths_ : dict
        By input position: the `TfidfVectorizer` of a free-text column, and the length of a vector column.
    median_columns_, medians_ : ndarray
        The input columns whose median is not 0, counted after vectors are expanded, and those medians.

    Examples
    --------
    >>> table = pd.DataFrame({"age": [20, None, 40], "town": ["Oslo", "Bern", "Oslo"]})
    >>> encoder = TableEncoder().fit(table)
    >>> encoder.transform(table).tolist()
    [[20.0, 0.0, 1.0], [30.0, 1.0, 0.0], [40.0, 0.0, 1.0]]
    >>> encoder.get_feature_names_out().tolist()
    ['age', 'town=Bern', 'town=Oslo']
    """

    _stored_fields: ClassVar[dict[str, str]] = {
        "text_names": "text_columns_",
        "text_positions": "category_positions_",
        "categories": "categories_",
        "normalizes_categories": "normalizes_categories_",
        "date_positions": "date_positions_",
        "string_formats": "string_formats_",
        "vector_lengths": "vector_lengths_",
        "median_columns": "median_columns_",
        "medians": "medians_",
    }

    _allows_missing = True

    n_features_in_: int
    column_names_: list[Hashable] | None

    def fit(self, X: Matrix, y: object = None) -> Self:
        """Learn the column types, categories, vocabularies and medians of `X`, and return the encoder."""
        self._fit_values(X)
        return self

    def fit_transform(self, X: Matrix, y: object = None) -> Matrix:
        """Fit to `X`, and return it encoded."""
        return self._assemble_rows(*self._fit_values(X))

    def transform(self, X: Matrix) -> Matrix:
        """Return finite rows of shape (n_samples, n_outputs), as an array or CSR."""
        check_is_fitted(self, "medians_")
        X = convert_named_rows(convert_to_pandas(X), self.column_names_)
        X = match_columns(self, expand_vector_columns(X, self.column_names_), ignore_extra=True)
        table = convert_to_table(X)
        if table is None:
            rows = check_rows(X, allow_missing=True)
            if self.n_features_in_ == 1 and rows.shape[1] == self.vector_lengths_.get(0):
                return self._assemble_rows(rows, {})
            check_width(self, rows.shape[1])
            if not (self.has_expanded_columns() or self.date_positions_):
                return self._assemble_rows(rows, {})
            table = pd.DataFrame(X.toarray() if sparse.issparse(X) else X)
        check_width(self, table.shape[1])
        return self._assemble_rows(self._convert_table(table, {}), self._vectorize_table(table, fit=False))

    @property
    def free_text_columns_(self) -> list[Hashable]:
        names = self.column_names_ or range(self.n_features_in_)
        return [names[position] for position in self.vectorizers_]

    def has_expanded_columns(self) -> bool:
        """Return whether the output columns differ from the input columns."""
        return bool(self.category_positions_ or self.vectorizers_ or self.vector_lengths_)

    def get_source_columns(self, outputs: Iterable[int] | None = None) -> Ints:
        """Return the input position of each of these output columns (default: all)."""
        output_indices = self._get_output_indices(outputs)
        if not self.has_expanded_columns():
            return output_indices
        return self._compute_output_offsets().searchsorted(output_indices, "right") - 1

    def get_output_names(self, outputs: Iterable[int] | None = None) -> list[str]:
        """Return names such as "age", "town=Oslo", "note:late" or "vector[3]" for these output columns."""
        return self._format_names(self._get_output_indices(outputs), self.column_names_)

    def get_output_ranges(self, positions: list[int]) -> tuple[tuple[int, int], ...]:
        """Return the (start, stop) of the output columns of each input position."""
        offsets = self._compute_output_offsets().tolist() if positions else []
        return tuple((offsets[position], offsets[position + 1]) for position in positions)

    def get_feature_names_out(self, input_features: Iterable[str] | None = None) -> Array:
        """Return the names of all output columns, as an object array."""
        output_indices = self._get_output_indices(None)
        names: list[Hashable] | None = self.column_names_ if input_features is None else list(input_features)
        if names is not None and len(names) != self.n_features_in_:
            raise ValueError(f"input_features should have length equal to {self.n_features_in_}.")
        if hasattr(self, "feature_names_in_") and names != self.column_names_:
            raise ValueError("input_features is not equal to feature_names_in_.")
        return np.array(self._format_names(output_indices, names), object)

    def update_schema(self, schema: FileSchema) -> FileSchema:
        """Return `schema` with what the encoder learned, so that a file is read as the training frame was."""
        categories = {}
        if self.normalizes_categories_:
            for name, values in zip(self.text_columns_, self.categories_, strict=True):
                categories[str(name)] = tuple(value for value in values if value is not None)
        names = self.column_names_ or range(self.n_features_in_)
        types = {
            names[position]: ColumnType(*fields)
            for position, fields in self.string_formats_.items()
            if fields
        }
        marks = {schema.decimal, *(column_type.decimal for column_type in types.values())} - {None}
        orders = {schema.day_first, *(column_type.day_first for column_type in types.values())} - {None}
        first_years = {str(name): types[name].first_year for name in types if types[name].kind == "date"}
        return replace(
            schema,
            text_columns=tuple(self.text_columns_),
            free_text_columns=tuple(self.free_text_columns_),
            duration_columns=tuple(name for name in types if types[name].kind == "duration"),
            first_years=frozendict(first_years),
            categories=frozendict(categories | dict(schema.categories)),
            decimal=marks.pop() if len(marks) == 1 else schema.decimal,
            day_first=orders.pop() if len(orders) == 1 else schema.day_first,
        )

    def _fit_values(self, X: Matrix) -> tuple[Matrix, dict[int, sparse.csr_array]]:
        """Fit, and return the arguments of `_assemble_rows`."""
        self.__dict__.pop("medians_", None)
        X = convert_to_pandas(X)
        table = convert_to_table(X)
        columns = self._fit_column_types(table)
        if table is None:
            values = check_rows(X, allow_missing=True)
            text_rows = {}
        else:
            values = self._convert_table(table, columns)
            text_rows = self._vectorize_table(table, fit=True)
        record_columns(self, X, (values if table is None else table).shape[1])
        if isinstance(X, pd.DataFrame) and not sparse.issparse(values):
            self._record_file_formats(X)
            self._record_empty_columns(values)
        self.median_columns_, self.medians_ = compute_nonzero_medians(values)
        return values, text_rows

    def _fit_column_types(self, table: pd.DataFrame | None) -> dict[int, Floats]:
        """Record the type of each column, and return the numbers of the columns that this converted."""
        self.text_columns_: list[Hashable] = []
        self.category_positions_: list[int] = []
        self.categories_: list[list[str | None]] = []
        self.normalizes_categories_ = True
        self.date_positions_: list[int] = []
        self.string_formats_: dict[int, tuple | None] = {}  # The fields of a `ColumnType`.
        self.vector_lengths_: dict[int, int] = {}
        self.vectorizers_ = {}
        converted = {}
        typed_columns = {} if table is None else infer_columns(table)
        for position, (column_type, column, factorized) in typed_columns.items():
            if column_type is None:
                converted[position] = stack_vectors(column)
                self.vector_lengths_[position] = converted[position].shape[1]
            elif column_type.kind == "free_text":
                self.vectorizers_[position] = make_vectorizer()
            elif factorized:
                converted[position] = self._fit_categories(position, column.name, factorized)
            else:
                if column_type.kind == "date":
                    self.date_positions_.append(position)
                self.string_formats_[position] = tuple(column_type)
                converted[position] = self._convert_column(position, column)
                if column_type.kind == "date":
                    first_year = compute_first_year(converted[position].astype("datetime64[D]"))
                    self.string_formats_[position] = tuple(column_type._replace(first_year=first_year))
        self._check_one_hot_count()
        return converted

    def _fit_categories(self, position: int, name: Hashable, factorized: FactorizedColumn) -> Array:
        codes, values = factorized
        categories: list[str | None] = [*sorted({value for value in values if value is not None})]
        if codes.min() < 0 or None in values[:-1]:
            categories.append(None)
        self.text_columns_.append(name)
        self.category_positions_.append(position)
        self.categories_.append(categories)
        return self._index_categories(name, values, categories)[codes]

    def _record_file_formats(self, table: pd.DataFrame) -> None:
        """Parse the strings of new rows with the number and date formats of the training file."""
        if (schema := get_schema(table)) is None:
            return
        for position in self.date_positions_:
            if first_year := schema.first_years.get(table.columns[position]):
                self.string_formats_[position] = tuple(ColumnType("date", None, schema.day_first, first_year))
        if schema.decimal == ",":
            for position in np.flatnonzero(list(map(is_real_dtype, table.dtypes.values))).tolist():
                self.string_formats_[position] = tuple(ColumnType("number", decimal=","))
        if schema.duration_columns:
            for position in np.flatnonzero(table.columns.isin(schema.duration_columns)).tolist():
                self.string_formats_[position] = tuple(ColumnType("duration"))

    def _record_empty_columns(self, values: Array) -> None:
        """Give a column without training values no format. New rows may hold any type in it."""
        offsets = self._compute_value_offsets(self.n_features_in_)[:-1]
        for position in np.flatnonzero(np.isnan(values[0, offsets])).tolist():
            if np.isnan(values[:, offsets[position]]).all():
                self.string_formats_[position] = None

    def _check_one_hot_count(self) -> None:
        counts = [len(categories) for categories in self.categories_]
        if sum(counts) > MAX_ONE_HOT:
            name = self.text_columns_[np.argmax(counts)]
            raise ValueError(
                f"One-hot encoding would create {sum(counts):,} columns, and the limit is {MAX_ONE_HOT:,}. "
                f"Column {name!r} has {max(counts):,} distinct values: drop it, or group its rare values."
            )

    def _convert_table(self, table: pd.DataFrame, converted: dict[int, Floats]) -> Array:
        """Return a number or NaN per cell: a category's index or -1, 0 for text, each element of a vector."""
        is_real = np.array([is_real_dtype(dtype) for dtype in table.dtypes.values])
        is_real[
            [*self.category_positions_, *self.date_positions_, *self.vectorizers_, *self.vector_lengths_]
        ] = False
        offsets = self._compute_value_offsets(table.shape[1])
        values = np.zeros((len(table), offsets[-1]), order="C" if self.vector_lengths_ else "F")
        if is_real.any():
            values[:, offsets[:-1][is_real]] = table.take(np.flatnonzero(is_real), axis=1).to_numpy(
                np.float64
            )
        for position in np.flatnonzero(~is_real).tolist():
            if position in self.vectorizers_:
                continue
            column = converted.get(position)
            if column is None:
                column = self._convert_column(position, table.iloc[:, position])
            if table.shape[1] == 1 and self.vector_lengths_:  # Embeddings keep their dtype.
                return check_rows(column, allow_missing=True)
            values[:, offsets[position] : offsets[position + 1]] = column.reshape(len(table), -1)
        return check_rows(values, allow_missing=True)

    def _convert_column(self, position: int, column: pd.Series) -> Array:
        if position in self.vector_lengths_:
            return stack_vectors(column, self.vector_lengths_[position])
        if position in self.category_positions_:
            codes, values = factorize_column(column)
            categories = self.categories_[self.category_positions_.index(position)]
            return self._index_categories(column.name, values, categories)[codes]
        is_date = position in self.date_positions_
        string_format = self.string_formats_.get(position, ("date" if is_date else "number",))
        if string_format is None:
            return np.full(len(column), np.nan)
        convert = convert_to_days if is_date else convert_to_floats
        return convert(column, ColumnType(*string_format))

    def _index_categories(
        self, name: Hashable, values: list[str | None], categories: list[str | None]
    ) -> Array:
        """Return the index of each value in `categories`, or -1, and warn of unknown values."""
        indices = {category: index for index, category in enumerate(categories)}
        if self.normalizes_categories_:
            values = match_categories(values, indices)
        unknown_values = [value for value in values if value is not None and value not in indices]
        if unknown_values and not _ignores_unknown_categories.get():
            warnings.warn(
                f"Column {name!r} has categories that are not in the training rows: "
                f"{format_list(map(quote_text, unknown_values), 5)}. They match no training row.",
                UnknownCategoryWarning,
                skip_file_prefixes=_LIBRARY_DIRECTORIES,
            )
        return np.array([indices.get(value, -1) for value in values])

    def _vectorize_table(self, table: pd.DataFrame, *, fit: bool) -> dict[int, sparse.csr_array]:
        return {
            position: vectorize_texts(vectorizer, table.iloc[:, position], fit=fit)
            for position, vectorizer in self.vectorizers_.items()
        }

    def _assemble_rows(self, values: Matrix, text_rows: dict[int, sparse.csr_array]) -> Matrix:
        """Return the output rows, from those of `_convert_table` and `_vectorize_table`."""
        values = impute_missing(values, self.median_columns_, self.medians_)
        if not (self.category_positions_ or text_rows):
            return values
        output_offsets = self._compute_output_offsets()
        value_offsets = self._compute_value_offsets(self.n_features_in_)
        shifts = np.repeat((output_offsets - value_offsets)[:-1], np.diff(value_offsets))
        first_outputs = np.arange(values.shape[1]) + shifts
        is_category = np.zeros(values.shape[1], bool)
        is_category[value_offsets[self.category_positions_]] = True
        shape = len(values), int(output_offsets[-1])
        if not text_rows and sum(map(len, self.categories_)) < _MIN_SPARSE_ONE_HOT:
            return _expand_dense(values, first_outputs, is_category, shape)
        rows = _expand_sparse(values, first_outputs, is_category, shape)
        for position, block in text_rows.items():
            rows += sparse.csr_array(
                (block.data, block.indices + output_offsets[position], block.indptr), shape
            )
        return rows

    def _compute_value_offsets(self, input_count: int) -> Ints:
        widths = np.ones(input_count, np.int64)
        widths[list(self.vector_lengths_)] = list(self.vector_lengths_.values())
        return compute_offsets(widths)

    def _compute_output_offsets(self) -> Ints:
        widths = np.diff(self._compute_value_offsets(self.n_features_in_))
        widths[self.category_positions_] = [len(categories) for categories in self.categories_]
        widths[list(self.vectorizers_)] = [len(vectorizer.idf_) for vectorizer in self.vectorizers_.values()]
        return compute_offsets(widths)

    def _get_output_indices(self, outputs: Iterable[int] | None) -> Ints:
        check_is_fitted(self, "medians_")
        if outputs is not None:
            return np.fromiter(outputs, np.int64)
        output_count = (
            self._compute_output_offsets()[-1] if self.has_expanded_columns() else self.n_features_in_
        )
        check_memory(64 * output_count, f"Listing {output_count:,} columns")
        return np.arange(output_count)

    def _format_names(self, output_indices: Ints, input_names: list[Hashable] | None) -> list[str]:
        suffixes = {
            position: [" is missing" if category is None else f"={category}" for category in categories]
            for position, categories in zip(self.category_positions_, self.categories_, strict=True)
        }
        for position, vectorizer in self.vectorizers_.items():
            words = vectorizer.get_feature_names_out()
            suffixes[position] = [" is empty" if word == EMPTY_TOKEN else f":{word}" for word in words]
        for position, length in self.vector_lengths_.items():
            suffixes[position] = [f"[{index}]" for index in range(length)]
        offsets = self._compute_output_offsets().tolist() if suffixes else []
        names = []
        for output, position in zip(
            output_indices, self.get_source_columns(output_indices).tolist(), strict=True
        ):
            name = f"x{position}" if input_names is None else str(input_names[position])
            if position in suffixes:
                name += suffixes[position][output - offsets[position]]
            names.append(name)
        return names

    def _export_fields(self) -> dict[str, object]:
        vocabularies = {
            position: (vectorizer.get_feature_names_out().tolist(), vectorizer.idf_)
            for position, vectorizer in self.vectorizers_.items()
        }
        return super()._export_fields() | {"vocabularies": vocabularies}

    def _import_fields(self, fields: dict[str, object]) -> None:
        vocabularies = cast("dict[int, tuple[list[str], Floats]]", fields["vocabularies"])
        self.vectorizers_ = {
            position: make_vectorizer(words, idf) for position, (words, idf) in vocabularies.items()
        }
        super()._import_fields(fields)


def _expand_dense(values: Floats, first_outputs: Ints, is_category: Array, shape: tuple[int, int]) -> Floats:
    """Copy each column of `values` to its output column, or for a category index set one of several to 1."""
    check_memory(8 * shape[0] * shape[1], "One-hot encoding")
    rows = np.zeros(shape)

    def expand_chunk(start: int, stop: int) -> None:
        source = values[start:stop]
        target = rows[start:stop]
        target[:, first_outputs[~is_category]] = source[:, ~is_category]
        indices = source[:, is_category].astype(np.int64)
        outputs = first_outputs[is_category] + np.maximum(indices, 0)
        target[np.arange(stop - start)[:, None], outputs] = indices >= 0

    map_chunks(expand_chunk, len(values), CHUNK_VALUES // shape[1], title="Encoding")
    return rows


def _expand_sparse(
    values: Floats, first_outputs: Ints, is_category: Array, shape: tuple[int, int]
) -> sparse.csr_array:
    """Return the result of `_expand_dense` as CSR."""
    data = np.array(values, order="C")
    data[:, is_category] = values[:, is_category] >= 0
    indices = np.tile(first_outputs, (len(values), 1))
    indices[:, is_category] += values[:, is_category].clip(0).astype(np.int64)
    indptr = np.arange(len(values) + 1) * values.shape[1]
    rows = sparse.csr_array((data.ravel(), indices.ravel(), indptr), shape=shape)
    rows.eliminate_zeros()
    return rows
