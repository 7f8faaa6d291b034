"""Tokenizes a chunk of LIBSVM text into labels, indices and values.

The kernel converts a decimal of at most 15 digits, which takes one exact division. It defers other values
to Arrow's parser.
"""

import math
import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numba import int64, uint64
from numpy.typing import NDArray
lazy import pyarrow as pa

from knnkit.io.compression import find_line_number
from knnkit.io.errors import FileError, PathLike
from knnkit.io.limits import MAX_INDEX_DIGITS
from knnkit.io.text import NUMBER_PATTERN
from knnkit.kernels.jit import inlined, kernel
from knnkit.utils.arrays import Array, Floats, Ints
from knnkit.utils.formatting import quote_text

type Bytes = NDArray[np.uint8]

SPACE, NEWLINE, RETURN, HASH, COLON, MINUS, POINT, ZERO = b" \n\r#:-.0"
LETTER_Q, LETTER_I, LETTER_D = b"qid"
_POWERS_OF_TEN = np.array([float(10**power) for power in range(16)])  # 15 digits fit in 53 bits.
_ENTRY_PATTERN = re.compile(rb"[^\0- #:]*(?:: *[^\0- #:]+(?![^\0- #])|[^\0- #]*)")


class ScannedChunk(NamedTuple):
    """Rows as the text has them: indices in any order, and explicit zeros."""

    labels: list[bytes]  # The distinct labels. A row without one has b"".
    label_codes: NDArray[np.int32]
    row_offsets: Ints  # The byte offset of each row in the text.
    row_lengths: Ints
    indices: Array
    data: Floats


class _Buffers(NamedTuple):
    """The output arrays of `_scan_rows`."""

    label_lines: Bytes
    row_offsets: Ints
    row_lengths: Ints
    indices: Ints
    data: Floats  # NaN for a deferred value.
    deferred_lines: Bytes
    deferred_offsets: Ints  # The byte offset of each entry whose value is deferred.


def scan_chunk(path: PathLike, text: bytes, start: int, stop: int) -> ScannedChunk:
    """Scan the lines in `text[start:stop]`, which must end in a line break."""
    capacity = (stop - start) // 2 + 1  # No row or entry is shorter. Untouched pages use no memory.
    buffers = _Buffers(
        label_lines=np.empty(2 * capacity, np.uint8),
        row_offsets=np.empty(capacity, np.int64),
        row_lengths=np.empty(capacity, np.int64),
        indices=np.empty(capacity, np.int64),
        data=np.empty(capacity),
        deferred_lines=np.empty(2 * capacity, np.uint8),
        deferred_offsets=np.empty(capacity, np.int64),
    )
    error_offset, row_count, entry_count, label_bytes, deferred_count, deferred_bytes = _scan_rows(
        np.frombuffer(text, np.uint8)[:stop], start, buffers
    )
    data = buffers.data[:entry_count]
    indices = buffers.indices[:entry_count]
    if deferred_count:
        lines = buffers.deferred_lines[:deferred_bytes]
        data[np.isnan(data)] = _parse_deferred(path, text, buffers.deferred_offsets[:deferred_count], lines)
    if error_offset >= 0:
        raise _make_entry_error(path, text, error_offset)
    labels = buffers.label_lines[:label_bytes].tobytes().split(b"\n")[:-1]
    code_by_label = {label: code for code, label in enumerate(dict.fromkeys(labels))}
    # Copies release the unused capacity.
    return ScannedChunk(
        labels=list(code_by_label),
        label_codes=np.fromiter(map(code_by_label.__getitem__, labels), np.int32, row_count),
        row_offsets=buffers.row_offsets[:row_count].copy(),
        row_lengths=buffers.row_lengths[:row_count].copy(),
        indices=indices.astype(np.int32 if indices.max(initial=0) < 2**31 else np.int64),
        data=data.copy(),
    )


def _parse_deferred(path: PathLike, text: bytes, entry_offsets: Ints, lines: Bytes) -> Array:
    """Return the values in `lines`, which belong to the entries at `entry_offsets`."""
    with suppress(pa.ArrowInvalid):
        values = _parse_lines_with_arrow(lines)
        if np.isfinite(values).all():
            return values
    tokens = lines.tobytes().decode().split("\n")[:-1]
    for token, offset in zip(tokens, entry_offsets, strict=True):
        if not NUMBER_PATTERN.fullmatch(token) or math.isinf(float(token)):
            raise _make_entry_error(path, text, offset)
    return np.array(tokens, float)


def _parse_lines_with_arrow(lines: Bytes) -> Floats:
    # Buffers are passed directly, because `pa.array` and `to_numpy` import pandas.
    is_newline = lines == NEWLINE
    line_ends = np.flatnonzero(is_newline)
    offsets = np.append(0, line_ends - np.arange(len(line_ends)))
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(lines[~is_newline])]
    tokens = pa.Array.from_buffers(pa.large_string(), len(line_ends), buffers)
    return np.frombuffer(tokens.cast(pa.float64()).buffers()[1], np.float64, len(line_ends))


def _make_entry_error(path: PathLike, text: bytes, offset: int) -> FileError:
    entry = next(_ENTRY_PATTERN.finditer(text, offset))[0].decode(errors="replace")
    index, colon, value = entry.partition(":")
    if not colon:
        problem = f"{quote_text(entry)} is not index:value. Write a row as one label, then index:value pairs."
    elif not (index.isascii() and index.isdigit()):
        problem = f"the index in {quote_text(entry)} must be a non-negative integer. Number the features."
    elif len(index) > MAX_INDEX_DIGITS:
        problem = f"an index may have at most {MAX_INDEX_DIGITS} digits, got {quote_text(index)}."
    elif not value:
        problem = f"feature {index} has no value. Write a number after the colon, or remove the entry."
    else:
        problem = f"feature {index} must be a finite number such as 0.5, got {quote_text(value.strip())}."
    return FileError(path, problem, find_line_number(text, offset))


@kernel
def _scan_rows(text: Bytes, position: int, out: _Buffers) -> tuple[int, int, int, int, int, int]:
    """Scan from `position` to the end of `text`, or to the first invalid entry.

    Returns the offset of that entry or -1, and the used lengths: rows, entries, label bytes, deferred values
    and deferred bytes. No loop reads past the final line break.
    """
    label_lines, row_offsets, row_lengths, indices, data, deferred_lines, deferred_offsets = out
    row_count = 0
    entry_count = 0
    label_bytes = 0
    deferred_count = 0
    deferred_bytes = 0
    error_offset = -1
    while position < len(text) and error_offset < 0:
        position = _skip_blanks(text, position)
        if not _is_token_end(text[position]):
            row_offsets[row_count] = position
            label_end = _find_label_end(text, position)
            label_bytes = _append_line(text, position, label_end, label_lines, label_bytes)
            first_entry = entry_count
            position = _skip_query_id(text, _skip_blanks(text, label_end))
            while not _is_token_end(text[position]):
                index, digit_count, colon = _parse_digits(text, position, 0)
                if not 0 < digit_count <= MAX_INDEX_DIGITS or text[colon] != COLON:
                    error_offset = position
                    break
                value_start = colon + 1
                while text[uint64(value_start)] == SPACE:  # Fixed-width writers pad values.
                    value_start += 1
                value, value_end = _parse_short_decimal(text, value_start)
                if math.isnan(value):
                    deferred_bytes = _append_line(
                        text, value_start, value_end, deferred_lines, deferred_bytes
                    )
                    deferred_offsets[deferred_count] = position
                    deferred_count += 1
                indices[entry_count] = index
                data[entry_count] = value
                entry_count += 1
                position = _skip_blanks(text, value_end)
            row_lengths[row_count] = entry_count - first_entry
            row_count += 1
        while not _is_line_end(text[position]):
            position += 1
        position += 1
    return error_offset, row_count, entry_count, label_bytes, deferred_count, deferred_bytes


@inlined
def _parse_short_decimal(text: Bytes, start: int) -> tuple[float, int]:
    """Return the value of the token at `start`, or NaN if it is not a short decimal, and its end."""
    is_negative = text[start] == MINUS
    mantissa, integer_digits, end = _parse_digits(text, start + is_negative, 0)
    fraction_digits = 0
    if text[end] == POINT:
        mantissa, fraction_digits, end = _parse_digits(text, end + 1, mantissa)
    if not (0 < integer_digits + fraction_digits < len(_POWERS_OF_TEN) and _is_token_end(text[end])):
        return math.nan, _find_token_end(text, end)
    return (-mantissa if is_negative else mantissa) / _POWERS_OF_TEN[fraction_digits], end


@inlined
def _parse_digits(text: Bytes, start: int, number: int) -> tuple[int, int, int]:
    """Return `number` with the digits at `start` appended, their count and their end."""
    position = start
    while uint64(text[uint64(position)]) - uint64(ZERO) < uint64(10):
        number = number * 10 + int64(text[uint64(position)]) - ZERO
        position += 1
    return number, position - start, position


@inlined
def _append_line(text: Bytes, start: int, stop: int, out_lines: Bytes, length: int) -> int:
    """Append `text[start:stop]` and a newline to `out_lines[:length]`, and return the new length."""
    for offset in range(stop - start):
        out_lines[uint64(length + offset)] = text[uint64(start + offset)]
    out_lines[length + stop - start] = NEWLINE
    return length + stop - start + 1


@inlined
def _find_label_end(text: Bytes, start: int) -> int:
    """Return the end of a row's label, which is `start` if the first token is already an entry."""
    position = _parse_digits(text, start, 0)[2]
    if text[position] == COLON or _skip_query_id(text, start) > start:
        return start
    return _find_token_end(text, position)


@inlined
def _skip_query_id(text: Bytes, position: int) -> int:
    if (
        text[position] == LETTER_Q
        and text[position + 1] == LETTER_I
        and text[position + 2] == LETTER_D
        and text[position + 3] == COLON
    ):
        return _skip_blanks(text, _find_token_end(text, position))
    return position


@inlined
def _find_token_end(text: Bytes, position: int) -> int:
    while not _is_token_end(text[position]):
        position += 1
    return position


@inlined
def _skip_blanks(text: Bytes, position: int) -> int:
    while text[uint64(position)] <= SPACE and not _is_line_end(text[uint64(position)]):
        position += 1
    return position


@inlined
def _is_token_end(byte: int) -> bool:
    return byte <= SPACE or byte == HASH


@inlined
def _is_line_end(byte: int) -> bool:
    return (byte == NEWLINE) | (byte == RETURN)
