"""Atomic writers for predictions, tables and LIBSVM text."""

import bz2
import gzip
import lzma
import os
import re
import secrets
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from compression import zstd
from contextlib import contextmanager, nullcontext
from functools import partial
from io import BufferedIOBase
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
lazy import pandas as pd

from knnkit.io.errors import FileError, PathLike
from knnkit.io.schema import FileSchema, format_labels, get_schema
from knnkit.io.text import MISSING_MARKERS, NUMBER_PATTERN
from knnkit.utils.arrays import Matrix
from knnkit.utils.formatting import quote_text

_COMPRESSORS: dict[str, Callable[[IO[bytes]], BufferedIOBase]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0),
    ".bz2": partial(bz2.open, mode="wb"),
    ".xz": partial(lzma.open, mode="wb"),
    # Without the checksum, a corrupt file could decompress to other numbers.
    ".zst": partial(zstd.open, mode="wb", options={zstd.CompressionParameter.checksum_flag: True}),
}
_INVALID_LIBSVM_LABEL_PATTERN = re.compile(r"[\0- #,]|[0-9]:|^(qid)?:")
# Spreadsheets split at semicolons or tabs in some locales.
_NEEDS_QUOTES_PATTERN = re.compile(r'[,;"\t\r\n]|^ ')
_MAX_SYMLINK_DEPTH = 40


@contextmanager
def atomic_write(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a binary file that replaces `path` only if the block exits without an exception.

    A pipe, a device or an open descriptor such as /dev/stdout is written directly.
    """
    try:
        if (descriptor := _find_descriptor(path)) is not None:
            sys.stdout.flush()
            # Opening the path again would truncate a redirected file, and ignore its offset.
            with open(descriptor, "wb", closefd=False) as file:
                yield file
        elif os.path.exists(path) and not os.path.isfile(path):
            with open(path, "wb") as file:
                yield file
        else:
            with _replace_file(Path(os.path.realpath(path))) as file:
                yield file
    except OSError as error:
        raise FileError(path, f"cannot be written ({error.strerror}). Choose another path.") from error


def check_output(path: PathLike, input_paths: Iterable[PathLike]) -> None:
    """Raise FileError if `path` has no directory, or is one of `input_paths` under any name."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        raise FileError(path, "cannot be written. Name a file in a directory that exists.")
    for input_path in input_paths:
        is_link = os.path.exists(path) and os.path.exists(input_path) and os.path.samefile(path, input_path)
        if is_link or os.path.realpath(path) == os.path.realpath(input_path):
            problem = f"writing here would overwrite {os.fspath(input_path)}. Choose another name."
            raise FileError(path, problem)


def write_predictions(path: PathLike, predictions: ArrayLike, schema: FileSchema | None = None) -> None:
    """Write one line per prediction, spelled as in the training file, with no header.

    In a .csv or .tsv file, labels are escaped as in `write_table`.
    """
    labels = format_labels(predictions, schema)
    is_spreadsheet = not {".csv", ".tsv"}.isdisjoint(Path(os.fspath(path).lower()).suffixes)
    lines = {}
    for label in set(labels):
        needs_escape = is_spreadsheet or re.search("[\r\n]", label)
        lines[label] = (_escape_cell(label) if needs_escape else label) + "\n"
    _write_lines(path, map(lines.__getitem__, labels))


def write_table(path: PathLike, frame: pd.DataFrame) -> None:
    """Write `frame` as CSV with a header and no index. A missing value is an empty cell.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. A `path` that ends in .tsv is
    tab-separated, and one that ends in .gz, .bz2, .xz or .zst is compressed.
    """
    delimiter = "\t" if ".tsv" in Path(os.fspath(path).lower()).suffixes else ","
    header = [_escape_cell(str(name)) for name in frame.columns]
    columns = [_escape_column(column) for _, column in frame.items()]
    rows = chain([header], zip(*columns, strict=True))
    # A blank line is not a row, so a single empty cell is quoted.
    _write_lines(path, ((delimiter.join(row) or '""') + "\n" for row in rows))


def write_libsvm(path: PathLike, X: Matrix, y: ArrayLike | None) -> None:
    """Write LIBSVM text that reads back to the same values and width.

    Parameters
    ----------
    path : str or path
        A name that ends in .gz, .bz2, .xz or .zst is compressed.
    X : array, DataFrame or sparse array of shape (n_samples, n_features)
        Finite numbers. Indices start at 1, unless `X` was read from a file whose indices start at 0.
    y : array of shape (n_samples,) or None
        Numbers or single words.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_libsvm(path := pathlib.Path(directory, "rows.svm"), [[0.5, 0], [0, 2]], ["a", "b"])
    ...     path.read_text().splitlines()
    ['a 1:0.5', 'b 2:2']
    """
    schema = get_schema(X)
    index_base = 0 if schema is not None and schema.index_base == 0 else 1
    rows = _convert_to_finite_csr(path, X)
    labels = _format_libsvm_labels(path, y, rows.shape[0])
    _write_lines(path, _format_libsvm_lines(rows, labels, index_base))


def _find_descriptor(path: PathLike) -> int | None:
    """Return N if `path` is /dev/fd/N or a symbolic link to it, such as /dev/stdout."""
    link = Path(path)
    for _ in range(_MAX_SYMLINK_DEPTH):
        if link.name.isdecimal() and os.path.realpath(link.parent) == os.path.realpath("/dev/fd"):
            return int(link.name)
        if not link.is_symlink():
            break
        link = link.parent / link.readlink()
    return None


@contextmanager
def _replace_file(target: Path) -> Iterator[IO[bytes]]:
    temporary_path = target.with_name(f".knnkit-{secrets.token_hex(8)}.part")
    try:
        with open(temporary_path, "xb") as file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)


def _write_lines(path: PathLike, lines: Iterable[str]) -> None:
    compress = _COMPRESSORS.get(Path(path).suffix.lower(), nullcontext)
    with atomic_write(path) as file, compress(file) as stream:
        stream.writelines(line.encode() for line in lines)


def _escape_column(column: pd.Series) -> list[str]:
    cells = column.astype("str").fillna("").tolist()
    if column.dtype.kind in "biufM":
        return cells
    escaped_cells = {cell: _escape_cell(cell) for cell in set(cells)}
    return [escaped_cells[cell] for cell in cells]


def _escape_cell(text: str) -> str:
    if text.lstrip().startswith(("=", "+", "-", "@")) and not NUMBER_PATTERN.fullmatch(text):
        text = "'" + text
    if _NEEDS_QUOTES_PATTERN.search(text):
        text = '"' + text.replace('"', '""') + '"'
    return text


def _convert_to_finite_csr(path: PathLike, X: Matrix) -> sparse.csr_array:
    try:
        X = X if sparse.issparse(X) else np.asarray(X)
        if X.ndim != 2 or X.dtype.kind == "c":
            raise ValueError(f"got ndim={X.ndim} and dtype={X.dtype}")
        rows = sparse.csr_array(X.astype(np.float64))
    except (TypeError, ValueError) as error:
        problem = f"X must be a matrix of real numbers ({error}). Encode text as numbers."
        raise FileError(path, problem) from error
    rows.sum_duplicates()
    rows.eliminate_zeros()
    if not (is_finite := np.isfinite(rows.data)).all():
        entry_index = np.argmin(is_finite)
        row_index = np.searchsorted(rows.indptr, entry_index, "right") - 1
        raise FileError(
            path,
            f"X must be finite, got {rows.data[entry_index]} at row {row_index}, column "
            f"{rows.indices[entry_index]}. Impute missing values: LIBSVM text cannot hold them.",
        )
    return rows


def _format_libsvm_labels(path: PathLike, y: ArrayLike | None, row_count: int) -> list[str]:
    if y is None:
        return ["?"] * row_count
    if np.shape(y) != (row_count,):
        raise FileError(path, f"y must have shape ({row_count},), one label per row, got {np.shape(y)}.")
    labels = np.asarray(y).tolist()
    for label in set(labels):
        if isinstance(label, str) and (
            label in MISSING_MARKERS or _INVALID_LIBSVM_LABEL_PATTERN.search(label)
        ):
            raise FileError(
                path,
                f"a label in y must be one word without ',', ':' or '#', and not a missing-value marker, "
                f"got {quote_text(label)}. Rename the class.",
            )
    return ["?" if label is None else str(label) for label in labels]


def _format_libsvm_lines(rows: sparse.csr_array, labels: list[str], index_base: int) -> Iterator[str]:
    # An explicit zero in the first row preserves the index base and the width if those columns are empty.
    edge_columns = {0, rows.shape[1] - 1} if index_base == 0 else {rows.shape[1] - 1}
    explicit_zeros = [
        (column + index_base, 0.0) for column in edge_columns if column >= 0 and column not in rows.indices
    ]
    indptr = rows.indptr.tolist()
    indices = rows.indices.astype(np.int64) + index_base
    for label, start, stop in zip(labels, indptr, indptr[1:], strict=False):
        entries = list(zip(indices[start:stop].tolist(), rows.data[start:stop].tolist(), strict=True))
        if explicit_zeros:
            entries = sorted(entries + explicit_zeros)
            explicit_zeros = []
        text = (" %d:%r" * len(entries) + " ") % tuple(chain.from_iterable(entries))
        yield label + text.replace(".0 ", " ").removesuffix(" ") + "\n"
