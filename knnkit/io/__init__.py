"""Reading and writing files. docs/files.md describes the formats and their limits."""

from knnkit.io.dataset import Dataset
from knnkit.io.errors import FileError
from knnkit.io.reading import read, read_split
from knnkit.io.schema import FileSchema, format_labels, get_groups, get_schema, get_times
from knnkit.io.writing import write_libsvm, write_table

__all__ = [
    "Dataset",
    "FileError",
    "FileSchema",
    "format_labels",
    "get_groups",
    "get_schema",
    "get_times",
    "read",
    "read_split",
    "write_libsvm",
    "write_table",
]
