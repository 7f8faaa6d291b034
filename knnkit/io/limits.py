"""Size limits for files. docs/files.md states the same values."""

from knnkit.io.errors import FileError, PathLike
from knnkit.utils.memory import MemoryLimitError, check_memory

MAX_DECOMPRESSED_BYTES = 8 << 30
MAX_LINE_BYTES = 64 << 20
MAX_INDEX_DIGITS = 18
MAX_TABLE_COLUMNS = 100_000
MAX_CLASSES = 100_000

_BYTES_PER_TABLE_ROW = 64  # Label codes, classes and row numbers.


def check_read_memory(path: PathLike, byte_count: int) -> None:
    """Raise FileError if `byte_count` exceeds the memory limit of this process."""
    try:
        check_memory(byte_count, "reading it")
    except MemoryLimitError as error:
        raise FileError(path, str(error)) from None


def check_table_size(path: PathLike, row_count: int, column_count: int, bytes_per_cell: int = 24) -> None:
    """Raise FileError if a table has too many columns, or would not fit in memory."""
    if column_count > MAX_TABLE_COLUMNS:
        problem = f"a table may have at most {MAX_TABLE_COLUMNS:,} columns, got {column_count:,}."
        raise FileError(path, f"{problem} Write wide data as LIBSVM text.")
    check_read_memory(path, row_count * (column_count * bytes_per_cell + _BYTES_PER_TABLE_ROW))
