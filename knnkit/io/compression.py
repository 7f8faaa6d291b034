"""Decompression of a file, and decoding of its bytes to UTF-8."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from compression import zstd
from contextlib import ExitStack
from functools import partial
from typing import cast

from knnkit.io import limits
from knnkit.io.errors import FileError, PathLike, format_option
from knnkit.utils.formatting import format_list, quote_text

ZIP_MAGIC = b"PK\x03\x04"
BINARY_FORMAT_PATTERN = re.compile(
    rb"(?P<workbook>PK\x03\x04|\xd0\xcf\x11\xe0)"
    rb"|(?P<parquet>PAR1[\x00-\x08\x0e-\x1f])"
    rb"|(?P<feather>ARROW1\0\0|FEA1\0|\xff\xff\xff\xff)"
)
DECOMPRESSION_ERRORS = (
    EOFError,
    OSError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
    zipfile.BadZipFile,
    RuntimeError,
)

_BLOCK_BYTES = 1 << 20
_MIN_MEMORY_PER_BYTE = 4  # Each reader checks its own, larger estimate before it parses.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # For `zstd --long`.
_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], io.BufferedIOBase]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(zstd.open, options=_ZSTD_OPTIONS),
}
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "mimetype"}


def read_decompressed(path: PathLike) -> bytes:
    """Return a file's bytes, decompressed if they are gzip, bzip2, xz, Zstandard or a zip of one file."""
    content = io.BytesIO()  # It grows in place, whereas joining blocks needs twice the memory.
    with ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise FileError(path, f"cannot be opened ({error.strerror}). Check the path.") from error
        try:
            _copy_blocks(path, stack.enter_context(_open_decompressed(path, file)), content)
        except DECOMPRESSION_ERRORS as error:
            problem = f"the file is truncated or corrupt ({error}). Copy or download it again."
            raise FileError(path, problem, find_line_number(content.getvalue())) from error
    return content.getvalue()


def convert_to_utf8(path: PathLike, content: bytes, encoding: str | None) -> bytes:
    """Return `content` as valid UTF-8 with no byte-order mark."""
    remedy = f"Save it as UTF-8, or name its encoding with {format_option('encoding')} (cp1252, utf-16, ...)."
    if encoding is not None or not content.isascii():
        try:
            content = content.decode(encoding or "utf-8").encode().removeprefix(codecs.BOM_UTF8)
        except (UnicodeDecodeError, UnicodeEncodeError) as error:
            problem = f"this is not {encoding or 'UTF-8'} text. {remedy}"
            raise FileError(path, problem, find_line_number(content, error.start)) from error
        except LookupError as error:
            raise FileError(path, f"there is no encoding {quote_text(encoding)}. {remedy}") from error
    if (offset := content.find(0)) >= 0:
        raise FileError(path, f"text must not have a zero byte. {remedy}", find_line_number(content, offset))
    return content


def find_line_number(text: bytes, offset: int | None = None) -> int:
    """Return the 1-based number of the line at a byte offset. The default is the end of `text`."""
    return 1 + text.count(b"\n", 0, offset) + text.count(b"\r", 0, offset) - text.count(b"\r\n", 0, offset)


def count_lines(text: bytes) -> int:
    """Return the approximate number of lines, faster than `find_line_number`."""
    return max(text.count(b"\n"), text.count(b"\r") if b"\r" in text else 0)


def _open_decompressed(path: PathLike, file: io.BufferedReader) -> io.BufferedIOBase:
    prefix = file.peek(8)
    for magic, open_stream in _DECOMPRESSORS.items():
        if re.match(magic, prefix):
            return open_stream(file)
    return _open_zip_member(path, file) if prefix.startswith(ZIP_MAGIC) else file


def _open_zip_member(path: PathLike, file: io.BufferedReader) -> io.BufferedIOBase:
    """Open an archive's only member. A workbook, which is also a zip, is returned unchanged."""
    archive = zipfile.ZipFile(file)
    _check_size(path, sum(member.file_size for member in archive.infolist()))
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX/" not in name]
    if _WORKBOOK_MEMBERS.intersection(names):
        file.seek(0)
        return file
    if len(names) != 1:
        problem = f"a zip archive must hold one file, got {len(names)}: {format_list(map(quote_text, names))}"
        raise FileError(path, f"{problem}. Extract it, and name one file.")
    return cast(io.BufferedIOBase, archive.open(names[0]))


def _copy_blocks(path: PathLike, stream: io.BufferedIOBase, out_content: io.BytesIO) -> None:
    """Copy to the end, and check the limits after each block, so that a small archive cannot fill memory."""
    byte_count = 0
    line_start = 0
    is_binary = False
    while block := stream.read1(_BLOCK_BYTES):
        if not byte_count:
            is_binary = bool(BINARY_FORMAT_PATTERN.match(block))
        out_content.write(block)
        if (line_end := block.rfind(b"\n")) >= 0 or (line_end := block.rfind(b"\r")) >= 0:
            line_start = byte_count + line_end + 1
        byte_count += len(block)
        if not is_binary and byte_count - line_start > limits.MAX_LINE_BYTES:
            problem = f"a line may have at most {limits.MAX_LINE_BYTES >> 20} MiB. Write one row per line."
            raise FileError(path, problem, find_line_number(out_content.getvalue()))
        if byte_count >= _BLOCK_BYTES:
            _check_size(path, byte_count)


def _check_size(path: PathLike, byte_count: int) -> None:
    if byte_count > limits.MAX_DECOMPRESSED_BYTES:
        problem = f"a file may have at most {limits.MAX_DECOMPRESSED_BYTES / 2**30:g} GiB when decompressed."
        raise FileError(path, f"{problem} Split it into shards.")
    limits.check_read_memory(path, byte_count * _MIN_MEMORY_PER_BYTE)
