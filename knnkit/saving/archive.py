"""The model file: a zip archive of one JSON document, which comes first, and NumPy arrays."""

import json
import os
import zipfile
from tokenize import TokenError

import numpy as np

from knnkit.base import Estimator
from knnkit.io.compression import DECOMPRESSION_ERRORS, ZIP_MAGIC
from knnkit.io.errors import FileError, PathLike
from knnkit.io.writing import atomic_write
from knnkit.saving.estimators import deserialize_model, serialize_model
from knnkit.saving.values import decode_value, encode_value
from knnkit.utils.arrays import Array
from knnkit.utils.memory import MemoryLimitError, check_memory
from knnkit.utils.version import __version__

FORMAT_VERSION = 2
_DOCUMENT_NAME = "knnkit-model.json"
_FIRST_NAME_OFFSET = 30  # Where a zip file stores its first member's name.
_MEMORY_PER_JSON_BYTE = 10  # The bytes, the text and its strings, at up to 4 bytes per character.
_MEMORY_PER_JSON_VALUE = 200  # For a list or a dict, which `json` and `decode_value` both build.
_MEMORY_PER_ARRAY_BYTE = 3  # The array, the index's copy of it, and the filter.
# `save` does not compress, and a real document that was compressed later shrinks far less than this.
_MAX_COMPRESSION_RATIO = 100
# What corrupt content raises. NumPy parses an array's header as Python, hence the last two.
_CONTENT_ERRORS = (
    *DECOMPRESSION_ERRORS,
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    MemoryError,
    RecursionError,
    SyntaxError,
    TokenError,
)


def save(model: Estimator, path: PathLike) -> None:
    """Write a fitted `Recipe` or `AutoKNN` to one file, atomically.

    The file holds the encoded training rows and their index labels, so it is as private as they are.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from knnkit import Recipe
    >>> model = Recipe(n_neighbors=1).fit([[0], [9]], ["a", "b"])
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "model.knn")
    ...     save(model, path)
    ...     load(path).predict([[7]]).tolist()
    ['b']
    """
    arrays: dict[str, Array] = {}
    stored_model = encode_value(serialize_model(model), arrays)
    document = {"format": FORMAT_VERSION, "written_by": __version__, "model": stored_model}
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open(_DOCUMENT_NAME, "w") as member:
            member.write(json.dumps(document, allow_nan=False).encode())
        for name, array in arrays.items():
            with archive.open(name, "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def load(path: PathLike) -> Estimator:
    """Return the `Recipe` or `AutoKNN` that `save` wrote. No code in the file runs, and the index is rebuilt.

    Raises
    ------
    FileError
        A ValueError that says whether the file is missing, damaged, too large, newer or not a model.
    """
    try:
        has_model_header = _has_model_header(path)
    except OSError as error:
        raise FileError(path, f"cannot be opened ({error.strerror}). Check the path.") from error
    if not has_model_header:
        raise FileError(path, "this is not a knnkit model. Give a file written by save or knn --save.")
    try:
        with zipfile.ZipFile(path) as archive:
            return _read_model(path, archive)
    except FileError:
        raise
    except MemoryLimitError as error:
        raise FileError(path, str(error)) from error
    except _CONTENT_ERRORS as error:
        cause = f"{type(error).__name__}: {error}"
        raise FileError(
            path, f"the model is truncated or damaged ({cause}). Copy or save it again."
        ) from error


def is_model_file(path: PathLike) -> bool:
    """Return whether `path` is a model file, even a truncated one. A pipe is left unread."""
    return os.path.isfile(path) and os.access(path, os.R_OK) and _has_model_header(path)


def _has_model_header(path: PathLike) -> bool:
    with open(path, "rb") as file:
        header = file.read(_FIRST_NAME_OFFSET + len(_DOCUMENT_NAME))
    return header.startswith(ZIP_MAGIC) and header[_FIRST_NAME_OFFSET:] == _DOCUMENT_NAME.encode()


def _read_document(archive: zipfile.ZipFile) -> bytes:
    """Return the JSON document, if there is enough memory to parse it and to load the arrays."""
    document = archive.getinfo(_DOCUMENT_NAME)
    if document.file_size > _MAX_COMPRESSION_RATIO * document.compress_size:
        raise ValueError(
            f"{document.compress_size:,} bytes would expand to {document.file_size:,} bytes of JSON in memory"
        )
    array_bytes = sum(member.file_size for member in archive.infolist()) - document.file_size
    byte_count = _MEMORY_PER_JSON_BYTE * document.file_size + _MEMORY_PER_ARRAY_BYTE * array_bytes
    check_memory(byte_count, "Loading the model")
    content = archive.read(_DOCUMENT_NAME)
    max_value_count = sum(map(content.count, b"[{,:"))
    check_memory(byte_count + _MEMORY_PER_JSON_VALUE * max_value_count, "Loading the model")
    return content


def _read_model(path: PathLike, archive: zipfile.ZipFile) -> Estimator:
    content = _read_document(archive)
    document = json.loads(content)
    version = document["format"]
    if version > FORMAT_VERSION:
        raise FileError(
            path,
            f"the model has format {version}, and knnkit {__version__} reads up to format {FORMAT_VERSION}. "
            "Upgrade knnkit.",
        )

    def read_array(name: str) -> Array:
        with archive.open(name) as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            if member.read(1):  # The checksum is verified only at the end of the member.
                raise ValueError(f"{name} is longer than its header declares")
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    return deserialize_model(decode_value(document["model"], read_array), version)
