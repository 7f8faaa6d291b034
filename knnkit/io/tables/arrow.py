"""Parquet and Feather files. Columns keep their types, and a column of vectors is one feature per element."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
lazy import pyarrow.feather as feather
lazy import pyarrow.parquet as parquet

from knnkit.io import limits
from knnkit.io.errors import FileError, PathLike
from knnkit.io.options import Options
from knnkit.io.tables.column import Column, Table, make_unique_names

_STREAM_MAGIC = b"\xff\xff\xff\xff"
_BYTES_PER_VALUE = 16  # In Arrow and in NumPy.
_TRANSPOSE_ROWS = 256  # A block of this many rows stays in the cache.
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


def read_arrow(path: PathLike, content: bytes, options: Options, *, is_parquet: bool) -> Table:
    """Read a Parquet file, or a Feather file in Arrow's file or stream format."""
    try:
        source = _read_parquet(path, content) if is_parquet else _read_feather(content)
        source.validate(full=True)
        pandas_metadata = source.schema.pandas_metadata or {}
        for item in pandas_metadata.get("columns", ()):
            if str(item.get("numpy_type")).startswith("period["):
                source = _convert_periods(source, item.get("field_name"), item["numpy_type"])
    except FileError:
        raise
    except (pa.ArrowException, OSError, ValueError, TypeError) as error:
        problem = f"this is not a readable {'Parquet' if is_parquet else 'Feather'} file ({error})."
        raise FileError(path, f"{problem} Copy or write it again.") from error

    def make_row_error(row_index: int, problem: str, remedy: str) -> FileError:
        return FileError(path, f"in row {row_index + 1}, {problem} {remedy}")

    # pandas stores its index last, where it would be taken for the label.
    index_names = [name for name in pandas_metadata.get("index_columns", ()) if isinstance(name, str)]
    fields = sorted(
        zip(source.column_names, source.columns, strict=True), key=lambda field: field[0] not in index_names
    )
    names = make_unique_names(name.strip() for name, _ in fields)
    nulls = pa.chunked_array([pa.nulls(len(source), pa.float32())])
    columns = [
        Column(name, make_row_error, typed_cells=nulls, na_values=options.get_na_values()) for name in names
    ]
    table = Table(path, columns, metadata_names=index_names)
    # Parquet itself preserves only categories that are strings.
    pandas_types = {
        item.get("field_name"): item.get("pandas_type") for item in pandas_metadata.get("columns", ())
    }
    for column, (name, cells) in zip(columns, fields, strict=True):
        if pandas_types.get(name) == "categorical" and _is_numeric(cells.type):
            cells = pc.dictionary_encode(cells)
        _set_cells(table, column, cells)
    return table


def _read_parquet(path: PathLike, content: bytes) -> pa.Table:
    file = parquet.ParquetFile(pa.BufferReader(content))
    metadata = file.metadata
    value_count = sum(
        metadata.row_group(group_index).column(column_index).num_values
        for group_index in range(metadata.num_row_groups)
        for column_index in range(metadata.num_columns)
    )
    limits.check_table_size(path, metadata.num_rows, metadata.num_columns, 0)
    limits.check_read_memory(path, value_count * _BYTES_PER_VALUE)
    return file.read()


def _read_feather(content: bytes) -> pa.Table:
    if content.startswith(_STREAM_MAGIC):
        return pa.ipc.open_stream(content).read_all()
    return feather.read_table(pa.BufferReader(content))


def _convert_periods(source: pa.Table, name: str, dtype: str) -> pa.Table:
    """Replace the ordinals of a pandas Period column with the start time of each period."""
    if name not in source.column_names:
        return source
    ordinals = source[name].cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
    start_times = pd.arrays.PeriodArray(ordinals, pd.PeriodDtype(dtype)).to_timestamp()
    return source.set_column(source.column_names.index(name), name, pa.array(start_times.to_numpy()))


def _set_cells(table: Table, column: Column, cells: pa.ChunkedArray) -> None:
    """Store `cells` in `column`, or record them in `table` as vectors or as unsupported."""
    if isinstance(cells.type, pa.UuidType):
        cells = pa.chunked_array([[value and str(value) for value in cells.to_pylist()]], pa.string())
    if isinstance(cells.type, pa.BaseExtensionType):
        cells = pa.chunked_array([chunk.storage for chunk in cells.chunks], cells.type.storage_type)
    is_categorical = pa.types.is_dictionary(cells.type)
    if is_categorical:
        dictionaries = (chunk.dictionary for chunk in cells.chunks)
        if cells.type.value_type in _STRING_TYPES:
            dictionaries = (dictionary.cast(pa.large_string()) for dictionary in dictionaries)
        cells = pa.chunked_array(
            [
                dictionary.take(chunk.indices)
                for dictionary, chunk in zip(dictionaries, cells.chunks, strict=True)
            ]
        )
    if cells.type in _STRING_TYPES or (is_categorical and _is_numeric(cells.type)):
        column.typed_cells = None
        column.text_cells = cells.cast(pa.large_string())
        column.declared_type = "nominal" if is_categorical else "string"
    elif isinstance(cells.type, _LIST_TYPES):
        _set_vectors(table, column, cells)
    elif (typed_cells := _convert_scalars(cells)) is not None:
        column.typed_cells = typed_cells
    else:
        table.problems[column] = f"has the unsupported type {cells.type}"


def _convert_scalars(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return `cells` as one of the types of `Column.typed_cells`, or None."""
    arrow_type = cells.type
    if pa.types.is_date(arrow_type) or pa.types.is_timestamp(arrow_type):
        return cells.cast(pa.timestamp("us"), safe=False)  # Arrow stores UTC, so this drops the zone.
    if pa.types.is_time(arrow_type):
        return cells.cast(pa.time64("us"), safe=False).cast(pa.int64()).cast(pa.duration("us"))
    if pa.types.is_duration(arrow_type):
        return cells.cast(pa.duration("us"), safe=False)
    if pa.types.is_decimal(arrow_type):
        # Arrow's direct cast is not correctly rounded: 0.1 would differ from the 0.1 of a CSV file.
        return cells.cast(pa.large_string()).cast(pa.float64())
    if pa.types.is_null(arrow_type):
        return cells.cast(pa.float64())
    return cells if _is_numeric(arrow_type) else None


def _is_numeric(arrow_type: pa.DataType) -> bool:
    return pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type) or arrow_type == pa.bool_()


def _set_vectors(table: Table, column: Column, cells: pa.ChunkedArray) -> None:
    lengths = sorted(pc.list_value_length(cells).drop_null().unique().to_pylist())
    if not _is_numeric(cells.type.value_type) or len(lengths) != 1 or lengths == [0]:
        table.problems[column] = (
            f"must hold numeric vectors of one length, got {cells.type} of lengths {lengths[:5]}"
        )
        return
    limits.check_table_size(table.path, 1, lengths[0])
    elements = pc.list_flatten(cells)
    if elements.null_count and not pa.types.is_floating(elements.type):
        elements = elements.cast(pa.float64())
    vectors = elements.to_numpy().reshape(-1, lengths[0])
    if cells.null_count:  # A null vector is a row of missing values.
        padded = np.full((len(cells), lengths[0]), np.nan, np.result_type(vectors, np.float16))
        padded[cells.is_valid().to_numpy()] = vectors
        vectors = padded
    transposed = np.empty(vectors.shape[::-1], vectors.dtype)
    for start in range(0, len(vectors), _TRANSPOSE_ROWS):
        transposed[:, start : start + _TRANSPOSE_ROWS] = vectors[start : start + _TRANSPOSE_ROWS].T
    table.vectors[column] = [
        Column(f"{column.name}[{index}]", column.make_row_error, typed_cells=pa.chunked_array([values]))
        for index, values in enumerate(transposed)
    ]
