"""`read` and `read_split`: detect a file's format from its content, and call that format's reader."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from knnkit.io.compression import BINARY_FORMAT_PATTERN, convert_to_utf8, read_decompressed
from knnkit.io.dataset import Dataset
from knnkit.io.errors import FileError, PathLike, format_option
from knnkit.io.options import ColumnName, ColumnSelection, Options
from knnkit.io.schema import FileSchema, get_model_schema
from knnkit.utils.parallel import map_chunks

# LIBSVM text needs Numba and tables need pandas, so each reader is imported on first use.
lazy import knnkit.io.libsvm as libsvm
lazy from knnkit.io.tables.apply_schema import make_test_dataset
lazy from knnkit.io.tables.arff import read_arff
lazy from knnkit.io.tables.arrow import read_arrow
lazy from knnkit.io.tables.delimited import read_delimited
lazy from knnkit.io.tables.infer_schema import make_training_dataset
lazy from knnkit.io.tables.workbook import read_workbook

_TEXT_FORMATS = (None, "libsvm", "csv", "arff")
_ARFF_PATTERN = re.compile(rb"(?:\s|%[^\r\n]*+)*+@(?:relation|attribute)\s", re.IGNORECASE)
_JSON_PATTERN = re.compile(rb'\s*\[?\s*\{\s*"')
_LINE_PATTERN = re.compile(rb"#[^\r\n]*|([^\s#][^\r\n#]*)")
_LIBSVM_ENTRY_PATTERN = re.compile(rb"(?:qid|-?[0-9.]+):[^,;:]*(?:,[0-9]+)?")
_VALUE_PADDING_PATTERN = re.compile(rb"(?<=[0-9]:) +(?=[^\s:]+(?!\S))")
_DATE_PATTERN = re.compile(rb"[0-9]([-/.])\w{1,3}\1[0-9]")
_TIME_PATTERN = re.compile(rb"[0-2]?[0-9]:[0-5][0-9]")
_MAX_SAMPLED_LINES = 10_000
_DECISIVE_LINES = 16

type _Shard = libsvm.Shard  # NamedTuple evaluates its annotations, but not an alias, so Numba loads later.


class _LoadedFile(NamedTuple):
    # None for one token per line: the labels of all-zero LIBSVM rows, or a table of one column.
    format: str | None
    content: bytes
    shard: _Shard | None = None


def read(
    path: PathLike,
    *,
    like: object = None,
    label: ColumnName | None = None,
    drop: ColumnSelection | None = None,
    keep: ColumnSelection | None = None,
    text: ColumnSelection | None = None,
    id_column: ColumnName | None = None,
    group_column: ColumnName | None = None,
    time_column: ColumnName | None = None,
    format: str | None = None,
    delimiter: str | None = None,
    na_values: str | float | Iterable[str | float] | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    sheet: ColumnName | None = None,
    encoding: str | None = None,
    label_case: str | None = None,
    index_base: int | None = None,
) -> Dataset:
    """Read LIBSVM text, delimited text, ARFF, a workbook, Parquet or Feather, plain or compressed.

    A column is a name, a number counted from 1 (or back from -1), "first" or "last". An option that is not
    given is detected from the file's content.

    Parameters
    ----------
    path : str or path
    like : Dataset or fitted model, optional
        Read new rows with these columns and classes. The rows need no labels, and all are kept.
    label : column, optional
        The default is the column named class, label, target or y, or else the last.
    drop : column or list of columns, optional
        Columns to leave out.
    keep : column or list of columns, optional
        Ids, timestamps or free text to use as features.
    text : column or list of columns, optional
        Columns to read as categories, although they hold numbers or dates. The label may be one.
    id_column : column, optional
        Returned as `ids`, and never a feature. A training file need not have it.
    group_column : column, optional
        Returned as `groups`, and never a feature. Cross-validation keeps each group in one fold.
    time_column : column, optional
        Dates or numbers, returned as `times`. Cross-validation uses contiguous blocks of them.
    format : {"libsvm", "csv", "arff", "workbook", "parquet", "feather"}, optional
    delimiter : str, optional
        One character. A space means any run of spaces and tabs.
    na_values : str or list of str, optional
        The missing-value markers. Among labels and categories they replace the defaults, such as "NA".
    header : bool, optional
        Whether a table's first row names its columns.
    decimal : {".", ","}, optional
    day_first : bool, optional
        Whether 01/02/2024 is in February.
    sheet : str or int, optional
        A workbook's sheet, by name or counted from 1.
    encoding : str, default UTF-8
    label_case : {"merge", "keep"}, optional
        Whether labels that differ only in case are one class. By default such labels are an error.
    index_base : {0, 1}, optional
        The first index of LIBSVM text. The default is 1, unless index 0 appears.

    Returns
    -------
    Dataset

    Raises
    ------
    FileError
        A ValueError that names the file, the line, the cause and the remedy.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = (path := pathlib.Path(directory, "rows.svm")).write_text("+1 1:0.5 3:2\\n-1 2:1\\n")
    ...     read(path)
    Dataset from rows.svm: 2 rows, 3 features
      Labels, with 2 classes: '-1' 1, '+1' 1.
    """
    options = Options(
        label=label,
        drop=drop,
        keep=keep,
        text=text,
        id_column=id_column,
        group_column=group_column,
        time_column=time_column,
        format=format,
        delimiter=delimiter,
        na_values=na_values,
        header=header,
        decimal=decimal,
        day_first=day_first,
        sheet=sheet,
        encoding=encoding,
        label_case=label_case,
        index_base=index_base,
    )
    if like is None:
        return _parse_loaded_file(path, _load_file(path, options, training=True), options, None)
    schema = like.schema if isinstance(like, Dataset) else get_model_schema(like)
    if na_values is None:
        options = replace(options, na_values=schema.na_values)
    return _parse_loaded_file(path, _load_file(path, options, training=False), options, schema)


def read_split(train_path: PathLike, test_path: PathLike, **options: Any) -> tuple[Dataset, Dataset]:
    """Return `train = read(train_path, **options)` and `read(test_path, like=train, **options)`.

    The test file never changes how the training file is read. Every test row is kept.
    """
    parsed_options = Options(**options)
    paths = (train_path, test_path)

    def load(index: int, _: int) -> _LoadedFile:
        return _load_file(paths[index], parsed_options, training=index == 0)

    files = map_chunks(load, len(paths), 1, title="Reading")
    train = _parse_loaded_file(train_path, files.pop(0), parsed_options, None)
    return train, _parse_loaded_file(test_path, files.pop(), parsed_options, train.schema)


def _load_file(path: PathLike, options: Options, *, training: bool) -> _LoadedFile:
    """Do the part of reading that does not depend on the training file."""
    content = read_decompressed(path)
    file_format = options.format
    if file_format is None and (match := BINARY_FORMAT_PATTERN.match(content)):
        file_format = match.lastgroup
    if file_format in _TEXT_FORMATS:
        content = convert_to_utf8(path, content, options.encoding)
        file_format = file_format or _detect_text_format(path, content, options)
    if file_format == "libsvm":
        return _LoadedFile(file_format, b"", _parse_libsvm(path, content, options, training=training))
    return _LoadedFile(file_format, content)


def _parse_libsvm(path: PathLike, content: bytes, options: Options, *, training: bool) -> libsvm.Shard:
    options.reject_table_options(path)
    return libsvm.parse_shard(path, content, options.get_na_values(), training=training)


def _parse_loaded_file(
    path: PathLike, file: _LoadedFile, options: Options, schema: FileSchema | None
) -> Dataset:
    """Return a training file if `schema` is None, and otherwise new rows."""
    expects_table = schema is not None and schema.features is not None
    if file.format == "libsvm" and expects_table:
        problem = "this is LIBSVM text, but training had a table. Give a table with the same columns."
        raise FileError(path, f"{problem} If it is one, use {format_option('format', 'csv')}.")
    if file.format == "libsvm" or (file.format is None and not expects_table):
        shard = file.shard or _parse_libsvm(path, file.content, options, training=schema is None)
        return _make_libsvm_dataset(shard, options, schema)
    if schema is not None and schema.format == "libsvm":
        raise FileError(path, "this is a table, but training had LIBSVM text. Give LIBSVM text.")
    match file.format:
        case "csv" | None:
            table = read_delimited(path, file.content, options, schema)
        case "workbook":
            table = read_workbook(path, file.content, options, schema)
        case "arff":
            table = read_arff(path, file.content, options)
        case _:
            table = read_arrow(path, file.content, options, is_parquet=file.format == "parquet")
    if schema is None:
        return make_training_dataset(table, options)
    return make_test_dataset(table, options, schema)


def _make_libsvm_dataset(shard: libsvm.Shard, options: Options, schema: FileSchema | None) -> Dataset:
    if schema is None:
        schema = libsvm.infer_schema(
            [shard.summary], index_base=options.index_base, label_case=options.label_case
        )
        return libsvm.apply_schema(shard, replace(schema, na_values=options.get_na_values()), training=True)
    if options.index_base is not None:
        schema = replace(schema, index_base=options.index_base)
    return libsvm.apply_schema(shard, schema, training=False)


def _detect_text_format(path: PathLike, content: bytes, options: Options) -> str | None:
    if _ARFF_PATTERN.match(content):
        return "arff"
    if options.delimiter is not None:
        return "csv"
    if _JSON_PATTERN.match(content):
        problem = "this is JSON, which is not supported. Save the rows as CSV or Parquet."
        raise FileError(path, f"{problem} If it is a table, use {format_option('format', 'csv')}.")
    libsvm_count, table_count = _count_line_formats(path, content)
    if libsvm_count or table_count:
        return "libsvm" if libsvm_count >= table_count else "csv"
    return None


def _count_line_formats(path: PathLike, content: bytes) -> tuple[int, int]:
    """Return how many of the first lines look like LIBSVM rows, and how many like table rows."""
    libsvm_count = 0
    table_count = 0
    line_count = 0
    for match in _LINE_PATTERN.finditer(content):
        if not match[1]:
            continue
        first_token, *other_tokens = _VALUE_PADDING_PATTERN.sub(b"", match[1][:1000]).split()
        if _has_mostly_entries(other_tokens or [first_token]) and not _DATE_PATTERN.search(first_token):
            libsvm_count += 1
        elif other_tokens or re.search(b"[,;|]", first_token):
            table_count += 1
        line_count += 1
        if max(libsvm_count, table_count) >= _DECISIVE_LINES or line_count > _MAX_SAMPLED_LINES:
            break
    if not line_count:
        raise FileError(path, "the file has no rows. Check that it was saved completely.", 1)
    return libsvm_count, table_count


def _has_mostly_entries(tokens: list[bytes]) -> bool:
    entries = list(filter(_LIBSVM_ENTRY_PATTERN.fullmatch, tokens))
    # Beside other tokens, 10:30 is a time of day.
    if len(entries) < len(tokens) and all(map(_TIME_PATTERN.fullmatch, entries)):
        return False
    return 2 * len(entries) >= len(tokens)
