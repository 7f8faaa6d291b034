"""Python values as JSON and NumPy arrays, and back.

A type that JSON lacks is stored as an object with one key, which starts with "$" and names the type.
"""

import datetime
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from scipy import sparse

from knnkit.utils.arrays import Array

type Json = bool | int | float | str | list[Json] | dict[str, Json] | None


class _TextCodec(NamedTuple):
    value_type: type
    encode: Callable[[Any], str]
    decode: Callable[[str], object]


# A subclass comes before its base class.
_TEXT_CODECS = {
    "$float": _TextCodec(float, repr, float),
    "$bytes": _TextCodec(bytes, bytes.hex, bytes.fromhex),
    "$decimal": _TextCodec(Decimal, str, Decimal),
    "$missing": _TextCodec(type(pd.NA), str, lambda text: pd.NA),
    "$time": _TextCodec(datetime.datetime, str, pd.Timestamp),
    "$date": _TextCodec(datetime.date, str, datetime.date.fromisoformat),
    "$time_of_day": _TextCodec(datetime.time, str, datetime.time.fromisoformat),
    "$uuid": _TextCodec(UUID, str, UUID),
    "$duration": _TextCodec(datetime.timedelta, lambda duration: str(pd.Timedelta(duration)), pd.Timedelta),
}
_DECODERS: dict[str, Callable[[Any], object]] = {
    **{tag: codec.decode for tag, codec in _TEXT_CODECS.items()},
    "$scalar": lambda array: array[0],
    "$tuple": tuple,
    "$pairs": dict,
    "$interval": lambda arguments: pd.Interval(*arguments),
    "$objects": lambda items: np.fromiter(items, object, len(items)),
    "$csr": lambda csr: sparse.csr_array((csr["values"], csr["columns"], csr["starts"]), csr["shape"]),
}
# Their dtype cannot be inferred from their values.
_TYPED_ARRAYS = (
    pd.arrays.IntegerArray,
    pd.arrays.FloatingArray,
    pd.arrays.BooleanArray,
    pd.arrays.PeriodArray,
)


def encode_value(value: object, out_arrays: dict[str, Array]) -> Json:
    """Return `value` as JSON types, and add its NumPy arrays to `out_arrays` under their file names."""
    if isinstance(value, np.datetime64 | np.timedelta64):  # `item` turns nanoseconds into bare integers.
        return {"$scalar": encode_value(np.array([value]), out_arrays)}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list | range | set | frozenset):
        return [encode_value(item, out_arrays) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: encode_value(item, out_arrays) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype.kind not in "OT":  # NumPy would pickle those two.
        file_name = f"{len(out_arrays)}.npy"
        out_arrays[file_name] = value
        return {"$array": file_name}
    tag, content = _tag_value(value)
    return {tag: encode_value(content, out_arrays)}


def decode_value(stored: Json, read_array: Callable[[str], Array]) -> Any:
    """Invert `encode_value`. `read_array` takes a file name."""
    if isinstance(stored, list):
        return [decode_value(item, read_array) for item in stored]
    if not isinstance(stored, dict):
        return stored
    decoded = {key: decode_value(item, read_array) for key, item in stored.items()}
    tag = next(iter(decoded), "")
    if not tag.startswith("$"):
        return decoded
    decode = read_array if tag == "$array" else _DECODERS[tag]
    return decode(decoded[tag])


def serialize_table(table: pd.DataFrame, convert_cell: Callable[[object], object]) -> dict[str, Any]:
    """Return `table` as values that `encode_value` takes. `convert_cell` sees each non-numeric cell."""

    def serialize_column(column: pd.Series | pd.Index) -> dict[str, object]:
        if isinstance(column.dtype, np.dtype) and column.dtype != object:
            return {"name": column.name, "values": column.to_numpy()}
        cells = column.tolist()
        if column.dtype != "str":
            # A period is parsed from its text. Any other such object only labels a row of a report.
            cells = [cell if _is_encodable(cell) else str(cell) for cell in map(convert_cell, cells)]
        keeps_dtype = (
            isinstance(column.array, _TYPED_ARRAYS)
            or str(column.dtype) in ("object", "category", "string")
            or isinstance(getattr(column.dtype, "tz", None), ZoneInfo)  # A time's text has only its offset.
        )
        return {"name": column.name, "values": cells, "dtype": str(column.dtype) if keeps_dtype else None}

    levels = [table.index.get_level_values(level) for level in range(table.index.nlevels)]
    return {
        "index": [serialize_column(level) for level in levels],
        "columns": [serialize_column(column) for _, column in table.items()],
    }


def deserialize_table(stored_table: dict[str, Any], convert_cell: Callable[[object], object]) -> pd.DataFrame:
    """Invert `serialize_table`."""

    def deserialize_column(stored: dict[str, Any]) -> pd.Series:
        values = list(map(convert_cell, stored["values"])) if "dtype" in stored else stored["values"]
        return pd.Series(values, dtype=stored.get("dtype"), name=stored["name"])

    levels = [deserialize_column(level) for level in stored_table["index"]]
    index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else pd.Index(levels[0])
    columns = {stored["name"]: deserialize_column(stored) for stored in stored_table["columns"]}
    return pd.DataFrame(columns, index=range(len(index))).set_axis(index)


def _tag_value(value: object) -> tuple[str, object]:
    if isinstance(value, tuple):
        return "$tuple", list(value)
    if isinstance(value, dict):
        return "$pairs", [list(pair) for pair in value.items()]
    if isinstance(value, pd.Interval):
        return "$interval", [value.left, value.right, value.closed]
    if isinstance(value, np.ndarray):
        return "$objects", value.tolist()
    if sparse.issparse(value):
        csr: sparse.csr_array = value
        return "$csr", {"values": csr.data, "columns": csr.indices, "starts": csr.indptr, "shape": csr.shape}
    for tag, codec in _TEXT_CODECS.items():
        if isinstance(value, codec.value_type):
            return tag, codec.encode(value)
    raise ValueError(
        f"A model file cannot hold values of type {type(value).__name__}, got {value!r}. Use text or numbers."
    )


def _is_encodable(value: object) -> bool:
    try:
        encode_value(value, {})
    except ValueError:
        return False
    return True
