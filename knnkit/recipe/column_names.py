"""Translates between the user's column names and the indices of the encoded columns."""

from collections.abc import Hashable, Iterable
from numbers import Integral

import numpy as np

from knnkit.io import FileSchema
from knnkit.preprocessing import TableEncoder
from knnkit.utils.arrays import Ints


class ColumnNames:
    """The column names of a fitted encoder's input and output. `schema` gives LIBSVM features their index."""

    def __init__(self, encoder: TableEncoder, schema: FileSchema | None) -> None:
        self.encoder = encoder
        self.index_base = None if schema is None else schema.index_base

    def name_inputs(self, input_indices: Ints) -> list[Hashable]:
        """Return names such as "age", or "17" for a LIBSVM index. An unnamed column gives its position."""
        if self.encoder.column_names_ is not None:
            return [self.encoder.column_names_[index] for index in input_indices]
        if self.index_base is None:
            return input_indices.tolist()
        return [str(index + self.index_base) for index in input_indices.tolist()]

    def name_outputs(self, output_indices: Ints) -> list[Hashable]:
        """Return names as `name_inputs` does, and such as "town=Oslo" for an expanded column."""
        if self.encoder.has_expanded_columns():
            return list(self.encoder.get_output_names(output_indices))
        return self.name_inputs(output_indices)

    def find_outputs(self, columns: str | int | Iterable[str | int]) -> tuple[int, ...]:
        """Return the encoded indices of names or input positions. A categorical column has several."""
        output_indices = []
        for column in [columns] if isinstance(columns, str | int | np.integer) else columns:
            matches = self._find_column(column)
            if not matches:
                raise ValueError(
                    f"fixed must hold column names or positions from 0 to {self.encoder.n_features_in_ - 1}, "
                    f"got {column!r}."
                )
            output_indices += matches
        return tuple(output_indices)

    def _find_column(self, column: str | int) -> list[int]:
        input_names = self.encoder.column_names_ or []
        if isinstance(column, str):
            if column in input_names:
                column = input_names.index(column)
            elif self.index_base is not None and column.isdecimal():
                column = int(column) - self.index_base
            else:
                output_names = self.encoder.get_output_names() if self.encoder.has_expanded_columns() else []
                return [index for index, name in enumerate(output_names) if name == column]
        if self.encoder.has_expanded_columns():
            return np.flatnonzero(self.encoder.get_source_columns() == column).tolist()
        is_in_range = isinstance(column, Integral) and 0 <= column < self.encoder.n_features_in_
        return [column] if is_in_range else []
