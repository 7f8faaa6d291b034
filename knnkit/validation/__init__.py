"""Validates and converts the parameters, rows and labels that callers pass."""

from knnkit.validation.arguments import check_choice, check_count, check_fraction
from knnkit.validation.columns import check_input, check_width, match_columns, record_columns
from knnkit.validation.frames import convert_to_pandas, is_sparse_frame, is_vector_column, stack_vectors
from knnkit.validation.labels import convert_labels, encode_labels
from knnkit.validation.rows import NUMBER_KINDS, check_rows, has_non_numbers

__all__ = [
    "NUMBER_KINDS",
    "check_choice",
    "check_count",
    "check_fraction",
    "check_input",
    "check_rows",
    "check_width",
    "convert_labels",
    "convert_to_pandas",
    "encode_labels",
    "has_non_numbers",
    "is_sparse_frame",
    "is_vector_column",
    "match_columns",
    "record_columns",
    "stack_vectors",
]
