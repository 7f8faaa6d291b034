"""The options of `read`, and the lookup of the columns that they name."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

from knnkit.io.errors import FileError, PathLike, format_option
from knnkit.utils.formatting import format_list, quote_text

type ColumnName = str | int
type ColumnSelection = ColumnName | Iterable[ColumnName]

FORMATS = ("libsvm", "csv", "arff", "workbook", "parquet", "feather")

_CHOICES: dict[str, tuple[object, ...]] = {
    "format": FORMATS,
    "header": (True, False),
    "decimal": (".", ","),
    "day_first": (True, False),
    "label_case": ("merge", "keep"),
    "index_base": (0, 1),
}
_COLUMN_OPTIONS = ("label", "drop", "keep", "text", "id_column", "group_column", "time_column")


@dataclass(kw_only=True)
class Options:
    """The options of `read`, which documents them. None means detection from the file's content."""

    label: ColumnName | None = None
    drop: ColumnSelection | None = None
    keep: ColumnSelection | None = None
    text: ColumnSelection | None = None
    id_column: ColumnName | None = None
    group_column: ColumnName | None = None
    time_column: ColumnName | None = None
    format: str | None = None
    delimiter: str | None = None
    na_values: str | float | Iterable[str | float] | None = None
    header: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None
    sheet: ColumnName | None = None
    encoding: str | None = None
    label_case: str | None = None
    index_base: int | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                allowed = format_list(map(repr, choices))
                raise ValueError(f"{format_option(name)} must be one of {allowed}, got {value!r}.")
        if self.delimiter == r"\t":  # As a shell passes it.
            self.delimiter = "\t"
        if self.delimiter is not None and not _is_valid_delimiter(self.delimiter):
            raise ValueError(
                f"{format_option('delimiter')} must be one ASCII character other than a quote or a line "
                f"break, got {self.delimiter!r}."
            )
        # An iterator could be read only once.
        for name in ("drop", "keep", "text", "na_values"):
            if getattr(self, name) is not None:
                setattr(self, name, self.get_values(name))

    def get_values(self, name: str) -> list[ColumnName]:
        """Return the value of an option as a list, which is empty for None."""
        value = getattr(self, name)
        if value is None:
            return []
        return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]

    def get_na_values(self) -> tuple[str, ...] | None:
        """Return `na_values` as text."""
        if self.na_values is None:
            return None
        return tuple(str(value).strip() for value in self.get_values("na_values"))

    def reject_table_options(self, path: PathLike) -> None:
        """Raise FileError if an option names a column, which LIBSVM text does not have."""
        for name in _COLUMN_OPTIONS:
            if self.get_values(name) and (name, self.label) != ("label", "first"):
                problem = f"{format_option(name)} applies to tables only, but this is LIBSVM text. Remove it."
                raise FileError(path, problem)


def find_column(path: PathLike, names: Sequence[str], column: ColumnName, option_name: str) -> int:
    """Return the 0-based index for a name, a number from 1 (or back from -1), "first" or "last"."""
    if (index := get_column_index(names, column)) is not None:
        return index
    raise FileError(
        path,
        f"{format_option(option_name)} must be a number from 1 to {len(names)}, first, last, or one of "
        f"{format_list(map(quote_text, names), 30)}; got {quote_text(column)}.",
    )


def get_column_index(names: Sequence[str], column: ColumnName) -> int | None:
    """Return the result of `find_column`, or None if there is no such column."""
    if isinstance(column, str):
        if column in names:
            return names.index(column)
        key = normalize_name(column)
        matches = [index for index, name in enumerate(names) if normalize_name(name) == key]
        if len(matches) == 1:
            return matches[0]
        text = {"first": "1", "last": "-1"}.get(column, column)
        column = int(text) if text.removeprefix("-").isdecimal() else column
    if isinstance(column, Integral) and 0 < abs(number := int(column)) <= len(names):
        return number - 1 if number > 0 else len(names) + number
    return None


def normalize_name(name: object) -> str:
    """Return a column name without case, spaces, underscores and enclosing single quotes."""
    return "".join(str(name).casefold().replace("_", " ").split()).strip("'")


def _is_valid_delimiter(delimiter: object) -> bool:
    return isinstance(delimiter, str) and len(delimiter.encode()) == 1 and delimiter not in "\"'\r\n\0"
