"""LIBSVM text: `label index:value ...`.

One of several files does not determine the index base, the width or the classes. So each file is parsed
into a shard, `infer_schema` combines the summaries of the training shards, and `apply_schema` converts each.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from knnkit.io import limits
from knnkit.io.compression import convert_to_utf8, count_lines, find_line_number, read_decompressed
from knnkit.io.dataset import Dataset, make_dataset
from knnkit.io.errors import FileError, PathLike, format_option
from knnkit.io.labels import Labels, check_label_case, infer_classes, is_continuous, make_labels
from knnkit.io.libsvm_scanner import ScannedChunk, scan_chunk
from knnkit.io.schema import FileSchema, ZeroBasedRows
from knnkit.io.text import normalize_text
from knnkit.utils import memory
from knnkit.utils.arrays import Ints
from knnkit.utils.formatting import format_count, quote_text
from knnkit.utils.parallel import map_chunks

_CHUNK_BYTES = 1 << 21
# Peak memory beside the text: each array exists per chunk and concatenated.
_BYTES_PER_ROW = 64
_BYTES_PER_ENTRY = 40
_LINE_BREAK_PATTERN = re.compile(rb"[\r\n]")


class Summary(NamedTuple):
    """What `infer_schema` needs from a shard."""

    path: PathLike
    row_count: int
    has_index_zero: bool
    max_index: int
    label_counts: Counter[str]


class Shard(NamedTuple):
    """One parsed file. Column `j` of `X` is the file's index `j`."""

    X: sparse.csr_array
    labels: Labels
    summary: Summary


def read_shard(
    path: PathLike, encoding: str | None = None, na_values: Collection[str] | None = None
) -> Shard:
    """Read one of several LIBSVM files that form a data set."""
    return parse_shard(
        path, convert_to_utf8(path, read_decompressed(path), encoding), na_values, training=True
    )


def parse_shard(path: PathLike, text: bytes, na_values: Collection[str] | None, *, training: bool) -> Shard:
    """Parse UTF-8 text."""
    if not text.endswith(b"\n"):
        text += b"\n"
    _check_parse_memory(path, text)

    def scan(start: int, stop: int) -> ScannedChunk:
        return scan_chunk(path, text, _find_line_start(text, start), _find_line_start(text, stop))

    chunks = map_chunks(scan, len(text), _CHUNK_BYTES, title="Reading")
    max_index = max(int(chunk.indices.max(initial=0)) for chunk in chunks)
    index_dtype = np.int32 if max(max_index, len(text)) < 2**31 - 1 else np.int64
    indices = np.concatenate([chunk.indices for chunk in chunks], dtype=index_dtype)
    indptr = np.concatenate([[0], *(chunk.row_lengths for chunk in chunks)]).cumsum(dtype=index_dtype)
    data = np.concatenate([chunk.data for chunk in chunks])
    row_offsets = np.concatenate([chunk.row_offsets for chunk in chunks])
    label_texts, label_codes = _merge_labels(chunks)

    labels = make_labels(path, label_texts, label_codes, na_values, None if training else ())
    X = sparse.csr_array((data, indices, indptr), shape=(len(label_codes), max_index + 1))
    _check_single_labels(labels, text, row_offsets)
    _sort_indices(path, X, text, row_offsets)
    summary = Summary(path, X.shape[0], not indices.all(), max_index, labels.count_values())
    if not X.data.all():
        X.eliminate_zeros()
    return Shard(X, labels, summary)


def infer_schema(
    summaries: Sequence[Summary], *, index_base: int | None = None, label_case: str | None = None
) -> FileSchema:
    """Return the index base, the width and the classes of the training shards."""
    path = summaries[0].path
    if index_base is None:
        index_base = 0 if any(summary.has_index_zero for summary in summaries) else 1
    elif index_base == 1:
        for summary in summaries:
            _reject_index_zero(summary, f"Use {format_option('index_base', 0)}.")
    counts: Counter[str] = Counter()
    for summary in summaries:
        counts.update(summary.label_counts)
    if is_continuous(counts, is_named=True):
        problem = f"the target is continuous, with {len(counts):,} distinct values. Bin it into classes."
        raise FileError(path, problem)
    feature_count = max(summary.max_index for summary in summaries) + 1 - index_base
    if feature_count == 0:
        raise FileError(path, "there are no features. Give a table, or rows like 'label index:value ...'.", 1)
    schema = FileSchema(format="libsvm", width=feature_count, index_base=index_base, label_case=label_case)
    schema = infer_classes(path, counts, schema, "number")
    check_label_case(path, schema)
    return schema


def apply_schema(shard: Shard, schema: FileSchema, *, training: bool) -> Dataset:
    """Return a shard with the columns and classes of `schema`. Values in other columns are left out."""
    notes = []
    index_base = schema.index_base
    if index_base is None:
        remedy = f"Give the first index of the training file with {format_option('index_base')}."
        _reject_index_zero(shard.summary, remedy)
        index_base = 1
        schema = replace(schema, index_base=index_base)
        notes.append("The model does not record an index base, so indices start at 1, as is standard.")
    data = shard.X.data
    indices = shard.X.indices - index_base
    indptr = shard.X.indptr
    max_index = index_base + schema.width - 1
    if shard.summary.max_index > max_index or (index_base and shard.summary.has_index_zero):
        is_known = (indices >= 0) & (indices < schema.width)
        data = data[is_known]
        indices = indices[is_known]
        indptr = np.append(0, is_known.cumsum())[indptr].astype(indptr.dtype)
        if len(data) < len(is_known):
            value_count = format_count(len(is_known) - len(data), "value")
            notes.append(f"Left out {value_count} outside the training indices, {index_base} to {max_index}.")
    if index_base == 0:
        notes.append("Indices start at 0.")
    array_class = sparse.csr_array if index_base else ZeroBasedRows
    X = array_class((data, indices, indptr), shape=(shard.summary.row_count, schema.width))
    return make_dataset(shard.summary.path, X, shard.labels, schema, notes, training=training)


def _check_parse_memory(path: PathLike, text: bytes) -> None:
    # Counting takes a pass over the text, which is needless if even one row per 2 bytes would fit.
    if len(text) * _BYTES_PER_ROW > memory.get_memory_limit():
        array_bytes = count_lines(text) * _BYTES_PER_ROW + text.count(b":") * _BYTES_PER_ENTRY
        limits.check_read_memory(path, 2 * len(text) + array_bytes)


def _find_line_start(text: bytes, offset: int) -> int:
    """Return the first offset at or after `offset` where a line starts."""
    return next(_LINE_BREAK_PATTERN.finditer(text, offset - 1)).end() if offset else 0


def _merge_labels(chunks: list[ScannedChunk]) -> tuple[list[str], Ints]:
    """Return the distinct labels of all chunks, and each row's index among them."""
    code_by_text: dict[str, int] = {}
    codes = []
    for chunk in chunks:
        texts = (normalize_text(label.decode()) for label in chunk.labels)
        merged_codes = np.array(
            [code_by_text.setdefault(text, len(code_by_text)) for text in texts], np.int32
        )
        codes.append(merged_codes[chunk.label_codes])
    return list(code_by_text), np.concatenate(codes)


def _reject_index_zero(summary: Summary, remedy: str) -> None:
    if summary.has_index_zero:
        raise FileError(summary.path, f"index 0 appears, but the index base is 1. {remedy}")


def _check_single_labels(labels: Labels, text: bytes, row_offsets: Ints) -> None:
    for code, label in enumerate(labels.texts):
        if re.search(r"[0-9]:", label):
            problem = f"{quote_text(label)} is neither a label nor index:value. Separate them with spaces."
        elif "," in label:
            problem = f"more than one label in a row ({quote_text(label)}). Give each row one label."
        else:
            continue
        offset = row_offsets[np.argmax(labels.codes == code)]
        raise FileError(labels.path, problem, find_line_number(text, offset))


def _sort_indices(path: PathLike, X: sparse.csr_array, text: bytes, row_offsets: Ints) -> None:
    """Sort the indices of each row in place, and raise FileError if a row repeats one."""
    if X.has_canonical_format:
        return
    X.sort_indices()
    duplicate_entries = np.setdiff1d(np.flatnonzero(X.indices[1:] == X.indices[:-1]) + 1, X.indptr)
    if len(duplicate_entries):
        row_index = np.searchsorted(X.indptr, duplicate_entries[0]) - 1
        problem = f"feature {X.indices[duplicate_entries[0]]} appears twice. Give each feature one value."
        raise FileError(path, problem, find_line_number(text, row_offsets[row_index]))
