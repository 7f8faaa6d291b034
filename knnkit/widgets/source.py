"""Converts each form of the workbench's input to a `DataSource`."""

import copy
import functools
import os
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import joblib
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from knnkit.datasets import SAMPLES, load_sample
from knnkit.flags import format_flag
from knnkit.io import Dataset, get_schema, read, read_split
from knnkit.utils.arrays import Matrix
from knnkit.utils.formatting import format_count, format_list
from knnkit.validation import convert_labels, convert_to_pandas
from knnkit.widgets.expressions import Imports, format_expression

_ACCEPTED_FORMS = "a path, a pair of paths, a Dataset, a data frame with label=, or (X, y)"
_FRAME_OPTIONS = ("label", "drop", "group_column", "time_column")
_MAX_JAVASCRIPT_INTEGER = 2**53
_MAX_SAMPLE_ROWS = 2000


@dataclass(eq=False)
class LabeledRows:
    """Training rows or test rows, with what identifies each row to the user."""

    X: Matrix
    y: ArrayLike  # Test labels may be missing.
    title: str
    numbers: pd.Index  # Unique integers. Rows that were dropped for having no label leave gaps.
    numbering: str  # A phrase that says what `numbers` are.
    ids: pd.Series | None = None
    groups: ArrayLike | None = None
    times: ArrayLike | None = None

    def get_fit_params(self) -> dict[str, ArrayLike]:
        """Return `groups` and `times`, as far as they are set. A file's own are attached to `X`."""
        return {name: values for name in ("groups", "times") if (values := getattr(self, name)) is not None}


@dataclass(eq=False)
class DataSource:
    """The workbench's data, and the code that loads the same data."""

    train: LabeledRows
    test: LabeledRows | None = None
    notes: list[str] = field(default_factory=list)
    label_column: Hashable = None
    # Without a file or a sample, the code calls `get_data`.
    imports: Imports = field(default_factory=list)
    load_statement: str = ""
    compare_arguments: str = ""
    argv: list[str] = field(default_factory=list)  # The files and reading flags of `knn`, if there are files.

    def get_compare_params(self) -> dict[str, Matrix]:
        """Return the data as keyword arguments of `compare` and `CrossValidator`."""
        params = {"X": self.train.X, "y": self.train.y}
        if self.test is None:
            return params | self.train.get_fit_params()
        return params | {"test": (self.test.X, self.test.y), "groups": self.test.groups}


_sources_by_key: WeakValueDictionary[str, DataSource] = WeakValueDictionary()


def get_data(key: str) -> dict[str, Matrix]:
    """Return a copy of the in-memory data of a workbench in this process, as keyword arguments of `compare`.

    `key` is a hash of the data, which the workbench's Python code contains.
    """
    if key not in _sources_by_key:
        raise ValueError(
            f"key must identify the data of a workbench in this kernel, got key={key!r}. "
            "Run the cell that creates the workbench, and copy its code again."
        )
    return copy.deepcopy(_sources_by_key[key].get_compare_params())


def make_source(
    data: Sequence[object], test: object, groups: ArrayLike | None, options: dict[str, object]
) -> DataSource:
    """Convert the arguments of `workbench`."""
    options = {name: value for name, value in options.items() if value is not None}
    parts = list(data[0] if len(data) == 1 and isinstance(data[0], tuple | list) else data)
    parts = [convert_to_pandas(part) for part in parts]
    if len(parts) == 2 and not _is_test_data(parts[1], options):
        parts = [tuple(parts)]
    if test is not None:
        parts.append(convert_to_pandas(test))
    # Later edits of the caller's data must not reach the cached steps.
    source = _convert_parts(copy.deepcopy(parts), options)
    if groups is not None:
        (source.test or source.train).groups = convert_labels(groups).copy()
        source.argv = []
    if groups is not None or not source.load_statement:
        key = joblib.hash(source.get_compare_params())[:8]
        _sources_by_key[key] = source
        source.imports = [("knnkit.widgets", "get_data")]
        source.load_statement = f"panel_data = get_data({key!r})  # The rows that this workbench was given."
        source.compare_arguments = "**panel_data"
    return source


def _convert_parts(parts: list, options: dict[str, object]) -> DataSource:
    """Convert the training data and, if there are two parts, the test data."""
    if len(parts) in (1, 2):
        if all(isinstance(part, str | os.PathLike) for part in parts):
            paths = [os.path.abspath(os.path.expanduser(path)) for path in parts]
            return _add_file_code(_convert_datasets(_read_files(paths, options)), paths, options)
        if all(isinstance(part, pd.DataFrame) for part in parts):
            return _convert_frames(parts, options)
        if options:
            name, value = next(iter(options.items()))
            raise ValueError(f"{name} applies only to a path or a data frame, got {name}={value!r}. Omit it.")
        if all(isinstance(part, Dataset) for part in parts):
            return _add_dataset_code(_convert_datasets(parts), parts)
        if all(isinstance(part, tuple | list) and len(part) == 2 for part in parts):
            titles = ["Your rows", "the test data"]
            rows = [_convert_pair(X, y, title) for (X, y), title in zip(parts, titles, strict=False)]
            return _add_sample_code(_combine_rows(rows, []))
    type_names = format_list(type(part).__name__ for part in parts) or "no argument"
    raise ValueError(f"data must be {_ACCEPTED_FORMS}, with test in the same form, got {type_names}.")


def _read_files(paths: list[str], options: dict[str, object]) -> Sequence[Dataset]:
    if len(paths) == 2:
        return read_split(paths[0], paths[1], **options)
    return [read(paths[0], **options)]  # type: ignore[arg-type]  # `read` validates its options.


def _convert_datasets(datasets: Sequence[Dataset]) -> DataSource:
    train = datasets[0]
    if train.y is None:
        raise ValueError(f"The training data must have labels, got none in {train.path}. Pass label=.")
    notes = list(train.notes)
    for test in datasets[1:]:
        notes += [f"{os.path.basename(test.path)}: {note}" for note in test.notes]
    rows = []
    for dataset in datasets:
        part = _convert_pair(dataset.X, dataset.y, os.path.basename(dataset.path))
        if dataset.row_numbers is not None and len(dataset.row_numbers) == len(part.numbers):
            part.numbers = pd.Index(dataset.row_numbers - 1)
            part.numbering = "data rows of the file, counted from 0"
            part.ids = dataset.ids
        rows.append(part)
    return _combine_rows(rows, notes, train.schema.label)


def _convert_frames(frames: list[pd.DataFrame], options: dict[str, object]) -> DataSource:
    for name, value in options.items():
        if name not in _FRAME_OPTIONS:
            raise ValueError(
                f"{name} applies only to a file, got {name}={value!r} with a data frame, which takes "
                f"{', '.join(_FRAME_OPTIONS)}."
            )
    label = options.get("label")
    named_columns = [("label", label)]
    named_columns += [(name, options[name]) for name in ("group_column", "time_column") if name in options]
    named_columns += [("drop", column) for column in _convert_to_list(options.get("drop", []))]
    for name, column in named_columns:
        if column not in frames[0].columns:
            column_list = format_list(map(repr, frames[0].columns), 20)
            raise ValueError(f"{name} must be one of the columns {column_list}, got {name}={column!r}.")
    notes = []
    rows: list[LabeledRows] = []
    for frame, title in zip(frames, ["Your table", "the test data"], strict=False):
        numbers, numbering, ids = _number_rows(frame)
        if not rows and (is_unlabeled := frame[label].isna().to_numpy()).any():
            notes.append(f"{format_count(is_unlabeled.sum(), 'row')} without a label: left out.")
            frame = frame[~is_unlabeled]
            numbers = numbers[~is_unlabeled]
            ids = None if ids is None else ids[~is_unlabeled]
        X = frame.drop(columns=[column for _, column in named_columns], errors="ignore")
        groups = frame.get(options.get("group_column"))
        times = frame.get(options.get("time_column"))
        rows.append(LabeledRows(X, frame.get(label), title, numbers, numbering, ids, groups, times))
    return _combine_rows(rows, notes, label)


def _convert_pair(X: Matrix, y: Matrix, title: str) -> LabeledRows:
    X = convert_to_pandas(X)
    if sparse.issparse(X):
        X = X.tocsr()
    elif not hasattr(X, "shape"):
        X = np.array(X, object)
    return LabeledRows(X, convert_to_pandas(y), title, *_number_rows(X))


def _number_rows(X: Matrix) -> tuple[pd.Index, str, pd.Series | None]:
    """Return the `numbers`, `numbering` and `ids` of `LabeledRows`."""
    ids = None
    if isinstance(X, pd.DataFrame | pd.Series):
        index = X.index
        if index.dtype.kind in "iu" and index.is_unique and (abs(index) < _MAX_JAVASCRIPT_INTEGER).all():
            return index, "labels of the table's index", None
        ids = pd.Series(index.to_flat_index(), name=index.name or "index")
    return pd.RangeIndex(X.shape[0]), "positions, counted from 0", ids


def _combine_rows(rows: list[LabeledRows], notes: list[str], label_column: Hashable = None) -> DataSource:
    source = DataSource(rows[0], None, notes, label_column)
    for test in rows[1:]:
        if test.y is not None and pd.notna(convert_labels(test.y)).any():
            source.test = test
        else:
            notes.append("The test rows have no labels, so the training rows are cross-validated.")
    return source


def _add_file_code(source: DataSource, paths: list[str], options: dict[str, object]) -> DataSource:
    if source.test is None:
        paths = paths[:1]
    keywords = [f"{name}={format_expression(value, [])}" for name, value in options.items()]
    arguments = ", ".join([*map(repr, paths), *keywords])
    if source.test is None:
        source.imports = [("knnkit", "read")]
        source.load_statement = f"data = read({arguments})"
        source.compare_arguments = "data.X, data.y"
    else:
        source.imports = [("knnkit", "read_split")]
        source.load_statement = f"train, test = read_split({arguments})"
        source.compare_arguments = "train.X, train.y, test=(test.X, test.y)"
    source.argv = [*paths, *_format_reading_flags(options)]
    return source


def _add_dataset_code(source: DataSource, datasets: list[Dataset]) -> DataSource:
    """Refer to the files only if they give these rows: a `Dataset` may be edited, or need other options."""
    paths = [os.path.abspath(dataset.path) for dataset in datasets]
    schema = datasets[0].schema
    options: dict[str, object] = {
        name: column for name in ("label", "group_column", "time_column") if (column := getattr(schema, name))
    }
    if dropped := [column for column in schema.dropped if column not in options.values()]:
        options["drop"] = dropped
    try:
        is_unchanged = all(map(os.path.isfile, paths)) and all(
            _is_equal(dataset.X, reread.X) and _is_equal(dataset.y, reread.y)
            for dataset, reread in zip(datasets, _read_files(paths, options), strict=True)
        )
    except ValueError:
        is_unchanged = False
    return _add_file_code(source, paths, options) if is_unchanged else source


def _add_sample_code(source: DataSource) -> DataSource:
    train = source.train
    if source.test is None and isinstance(train.X, pd.DataFrame) and len(train.X) <= _MAX_SAMPLE_ROWS:
        for name in SAMPLES:
            X, y = _load_cached_sample(name)
            if get_schema(train.X) is None and _is_equal(train.X, X) and _is_equal(train.y, y):
                train.title = name
                source.imports = [("knnkit.datasets", "load_sample")]
                source.compare_arguments = "*sample"
                source.load_statement = f"sample = load_sample({name!r})"
    return source


_load_cached_sample = functools.cache(load_sample)


def _is_equal(first: Matrix, second: Matrix) -> bool:
    if sparse.issparse(second):
        names = ("shape", "indptr", "indices", "data")
        return all(np.array_equal(getattr(first, name, ()), getattr(second, name)) for name in names)
    return second.equals(first) if isinstance(second, pd.DataFrame) else np.array_equal(first, second)


def _format_reading_flags(options: dict[str, object]) -> list[str]:
    argv = []
    for name, value in options.items():
        if isinstance(value, bool | np.bool_):
            argv.append(format_flag(name if value else f"no_{name}"))
            continue
        for text in map(str, _convert_to_list(value) or ([""] if name == "na_values" else [])):
            argv += [f"{format_flag(name)}={text}"] if text.startswith("-") else [format_flag(name), text]
    return argv


def _convert_to_list(value: object) -> list[object]:
    return list(value) if pd.api.types.is_list_like(value) else [value]  # type: ignore[call-overload]


def _is_test_data(second: object, options: dict[str, object]) -> bool:
    """Return whether the second of two arguments is test data, rather than the labels of the first."""
    if isinstance(second, tuple | list):
        return len(second) == 2 and (len(getattr(second[0], "shape", ())) == 2 or np.ndim(second[0]) == 2)
    return isinstance(second, str | os.PathLike | Dataset) or (
        isinstance(second, pd.DataFrame) and bool(options)
    )
