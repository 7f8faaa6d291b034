"""LIBSVM files, which the workers read with one schema."""

import glob
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle
from operator import attrgetter

import numpy as np
from distributed import Client, Future
from scipy import sparse

from knnkit.distributed.blocks import Block, make_block
from knnkit.distributed.waiting import gather_results, get_thread_counts
from knnkit.io import Dataset, FileSchema, libsvm, read
from knnkit.io.errors import FileError, PathLike, format_option
from knnkit.io.labels import Labels, assign_classes
from knnkit.io.options import Options
from knnkit.utils.arrays import Array, Ints
from knnkit.utils.formatting import format_count, format_list, quote_text

type Paths = PathLike | Sequence[PathLike]


@dataclass(eq=False, repr=False)
class TrainingFiles:
    """The metadata of a `Dataset`, for training files whose rows are on the workers."""

    paths: list[str]
    shape: tuple[int, int]
    classes: Array
    class_sizes: Ints
    notes: list[str]
    schema: FileSchema

    def __repr__(self) -> str:
        shape_text = f"{format_count(self.shape[0], 'row')}, {format_count(self.shape[1], 'feature')}"
        return "\n  ".join(
            [f"Dataset from {format_count(len(self.paths), 'file')}: {shape_text}", *self.notes]
        )


def submit_file_blocks(
    client: Client, patterns: Paths, test_path: PathLike | None, options: Options
) -> tuple[list[Future], TrainingFiles, Dataset | None]:
    """Return a task that reads a `Block` from each file, the files' metadata, and the test file's rows."""
    patterns = [patterns] if isinstance(patterns, str | os.PathLike) else patterns
    options.reject_table_options(patterns[0])
    if options.format not in (None, "libsvm"):
        raise ValueError(f"A cluster reads LIBSVM text only, got {format_option('format', options.format)}.")
    expansion = client.submit(
        _expand_patterns, [os.fspath(pattern) for pattern in patterns], os.getcwd(), pure=False
    )
    (paths,) = gather_results(client, [expansion])
    if test_path is not None and os.path.realpath(test_path) in map(os.path.realpath, paths):
        raise FileError(test_path, "the test file is among the training files. Use a narrower pattern.")
    parsed_files = [
        client.submit(_parse_file, path, options, workers=[worker], allow_other_workers=True, pure=False)
        for path, worker in zip(paths, cycle(get_thread_counts(client) or client.nthreads()))
    ]
    summaries = gather_results(client, client.map(attrgetter("summary"), parsed_files, pure=False))
    if not any(summary.label_counts for summary in summaries):
        raise FileError(
            paths[0], "no training file has a row with a label. Check that the files are complete."
        )
    schema = libsvm.infer_schema(summaries, index_base=options.index_base, label_case=options.label_case)
    schema = replace(schema, na_values=options.get_na_values())
    blocks = client.map(_convert_to_block, parsed_files, schema=schema, pure=False)
    train = _describe_files(summaries, schema)
    if test_path is None:
        return blocks, train, None
    empty_train = Dataset(sparse.coo_array(train.shape), None, [], [], schema, paths[0])
    return blocks, train, read(test_path, like=empty_train, **asdict(options))


def _expand_patterns(patterns: list[str], directory: str) -> list[str]:
    """Return the matching paths as a worker sees them. Relative paths start from the client's `directory`."""
    paths = []
    for pattern in map(os.path.expanduser, patterns):
        is_literal = os.path.exists(os.path.join(directory, pattern))
        matches = [pattern] if is_literal else sorted(glob.glob(pattern, root_dir=directory))
        if not matches:
            raise FileError(pattern, "no file matches. Check the path, and that the workers can access it.")
        paths += [os.path.join(directory, match) for match in matches]
    return paths


def _parse_file(path: PathLike, options: Options) -> libsvm.Shard:
    try:
        return libsvm.read_shard(path, options.encoding, options.get_na_values())
    except FileError as error:
        if error.line != 1:
            raise
        # An error in the first line often means that the file is a table.
        raise FileError(path, f"{error.problem} A cluster reads LIBSVM text only.", 1) from error


def _convert_to_block(parsed_file: libsvm.Shard, schema: FileSchema) -> Block | None:
    if not parsed_file.summary.label_counts:
        return None
    dataset = libsvm.apply_schema(parsed_file, schema, training=True)
    assert dataset.y is not None
    return make_block(dataset.X, dataset.y, dataset.path)


def _describe_files(summaries: list[libsvm.Summary], schema: FileSchema) -> TrainingFiles:
    paths = [os.fspath(summary.path) for summary in summaries]
    text_counts = sum((summary.label_counts for summary in summaries), Counter[str]())
    labels, notes = assign_classes(Labels(paths[0], list(text_counts), np.arange(len(text_counts))), schema)
    classes, class_codes = np.unique(np.asarray(labels), return_inverse=True)
    class_sizes = np.bincount(class_codes, list(text_counts.values())).astype(np.int64)
    sizes = (f"{quote_text(name)} {size:,}" for name, size in zip(schema.spellings, class_sizes, strict=True))
    notes.insert(0, f"Labels, with {format_count(len(classes), 'class')}: {format_list(sizes)}.")
    if schema.index_base == 0:
        notes.append("Indices start at 0.")
    row_count = text_counts.total()
    if unlabeled_count := sum(summary.row_count for summary in summaries) - row_count:
        notes.append(f"{format_count(unlabeled_count, 'row')} without a label: left out.")
    return TrainingFiles(paths, (row_count, schema.width), classes, class_sizes, notes, schema)
