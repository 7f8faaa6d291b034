"""Conversion of a training table to a Dataset: its label, its features and its FileSchema."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from knnkit.io.dataset import Dataset, make_dataset
from knnkit.io.errors import FileError, format_option
from knnkit.io.labels import Labels, LabelType, check_label_case, infer_classes
from knnkit.io.options import Options, get_column_index
from knnkit.io.schema import FileSchema
from knnkit.io.tables import roles
from knnkit.io.tables.column import Column, Table, parse_in_parallel
from knnkit.io.tables.column_types import (
    ColumnKind,
    ColumnValues,
    convert_to_categories,
    convert_to_strings,
    infer_kind,
    make_frame,
)
from knnkit.io.tables.dates import compute_first_year, convert_to_dates, detect_day_first, detect_first_year
from knnkit.io.tables.numbers import convert_to_durations, convert_to_numbers, detect_decimal_marks
from knnkit.io.text import find_collisions, format_collisions
from knnkit.utils.arrays import Array
from knnkit.utils.formatting import format_count, format_list, quote_text

_MAX_STORED_CATEGORIES = 10_000  # `TableEncoder` rejects a column with more.
_MAX_CONSTANT_LABEL_ROWS = 20


class _NamedColumns(NamedTuple):
    """The columns that options name. Each field has the name of its option."""

    label: list[Column]
    drop: list[Column]
    keep: list[Column]
    text: list[Column]
    id_column: list[Column]
    group_column: list[Column]
    time_column: list[Column]


def make_training_dataset(table: Table, options: Options) -> Dataset:
    """Choose the label, convert the features, leave out ids and timestamps, and record it in the schema."""
    while len(table.columns) > 1 and table.is_blank(table.columns[-1]):
        table.columns.pop()
    named = _find_named_columns(table, options)
    excluded = {*named.drop, *named.id_column, *named.group_column}
    usable = [column for column in table.columns if column not in excluded and not table.is_blank(column)]
    table.check_supported([*usable, *named.id_column, *named.group_column])
    if len(usable) < 2:
        raise table.columns[0].make_row_error(
            0,
            "a table needs a label column and at least one feature.",
            f"If its columns were not recognized, use {format_option('delimiter')}.",
        )
    parse_in_parallel(usable)
    label = _choose_label(table, usable, named)
    labels = label.make_labels(table.path)
    candidates = [column for column in usable if column is not label]

    kinds: dict[Column, ColumnKind] = {}
    for column in table.expand_vectors([*candidates, *named.time_column]):
        kinds[column] = "category" if column in named.text else infer_kind(column)
    marks = detect_decimal_marks(_select_kind(kinds, "number"))
    day_first = options.day_first
    if day_first is None:
        day_first = detect_day_first(_select_kind(kinds, "date"))
    arrays = {
        column: convert_to_numbers(column, options.decimal, marks) for column in _select_kind(kinds, "number")
    }
    for column in _select_kind(kinds, "duration"):
        arrays[column] = convert_to_durations(column)
    for column in _select_kind(kinds, "date"):
        arrays[column] = convert_to_dates(column, day_first, detect_first_year(column))

    timestamps = roles.find_timestamps(
        [column for column in candidates if column in kinds and column not in named.text], arrays
    )
    features, ids = _choose_features(table, candidates, named, kinds, arrays, timestamps)
    kinds = {column: kinds[column] for column in table.expand_vectors(features)}
    values, value_notes = _convert_features(kinds, arrays)
    has_label = labels.get_present_mask()
    X, missing_notes = make_frame({column.name: values[column] for column in kinds}, has_label)

    id_column = next(iter([*named.id_column, *ids]), None)
    group_column = next(iter(named.group_column), None)
    time_column = next(iter([*named.time_column, *timestamps]), None)
    used = {label, *features}
    schema = FileSchema(
        format="table",
        width=X.shape[1],
        label_case=options.label_case,
        header=table.has_header,
        decimal=options.decimal or (min(marks) if len(marks) == 1 else None),
        day_first=day_first,
        na_values=options.get_na_values(),
        columns=_get_names(table.expand_vectors(table.columns)),
        features=_get_names(kinds),
        text_columns=_get_names(_select_kind(kinds, "category")),
        free_text_columns=_get_names(_select_kind(kinds, "free_text")),
        date_columns=_get_names(_select_kind(kinds, "date")),
        duration_columns=_get_names(_select_kind(kinds, "duration")),
        first_years=frozendict(
            (column.name, compute_first_year(arrays[column])) for column in _select_kind(kinds, "date")
        ),
        categories=_get_categories(X),
        label=label.name,
        id_column=None if id_column is None else id_column.name,
        group_column=None if group_column is None else group_column.name,
        time_column=None if time_column is None else time_column.name,
        dropped=_get_names(
            column for column in table.columns if column not in used and not table.is_blank(column)
        ),
    )
    findings = {
        "Left out as an id": [*named.id_column, *ids],
        "Left out as a timestamp": [
            column for column in dict.fromkeys([*named.time_column, *timestamps]) if column not in used
        ],
        "Left out as the group column": named.group_column,
        "Left out as asked": named.drop,
        "Read as categories": _select_kind(kinds, "category"),
        "Read as dates": _select_kind(kinds, "date"),
        "Read as free text": _select_kind(kinds, "free_text"),
    }
    notes = [
        f"{finding}: {_format_column_names(columns)}." for finding, columns in findings.items() if columns
    ]
    if options.id_column is not None and not named.id_column:
        notes.append(f"The id column {quote_text(options.id_column)} is not in this file.")
    return make_dataset(
        table.path,
        X,
        labels,
        _add_classes(schema, label, labels, is_text=label in named.text),
        [*table.notes, *notes, *value_notes, *missing_notes],
        training=True,
        ids=None if id_column is None else id_column.make_ids(),
        groups=None if group_column is None else _make_groups(group_column, has_label),
        times=None
        if time_column is None
        else _make_times(time_column, (arrays | timestamps).get(time_column)),
    )


def _find_named_columns(table: Table, options: Options) -> _NamedColumns:
    names = _get_names(table.columns)
    columns = {}
    for option_name in _NamedColumns._fields:
        references = options.get_values(option_name)
        if option_name == "id_column":  # Only the new rows may have it.
            references = [
                reference for reference in references if get_column_index(names, reference) is not None
            ]
        columns[option_name] = [table.find_column(reference, option_name) for reference in references]
    conflicts = [("label", other) for other in ("drop", "id_column", "group_column", "time_column")]
    conflicts += [("keep", "id_column"), ("keep", "group_column")]
    for first, second in conflicts:
        for column in set(columns[first]).intersection(columns[second]):
            raise FileError(
                table.path,
                f"{format_option(first)} and {format_option(second)} must not name the same column, got "
                f"{quote_text(column.name)} in both. Remove it from one.",
            )
    for option_name in ("label", "text", "id_column", "group_column", "time_column"):
        for column in filter(table.vectors.__contains__, columns[option_name]):
            problem = f"{format_option(option_name)} must name a column of single values"
            raise FileError(table.path, f"{problem}, got {quote_text(column.name)}, which holds vectors.")
    return _NamedColumns(**columns)


def _choose_label(table: Table, usable: list[Column], named: _NamedColumns) -> Column:
    scalars = [column for column in usable if column not in table.vectors and column not in named.time_column]
    scalars = scalars or usable
    declared = named.label or [column for column in scalars if column.name == table.declared_label]
    by_name = [column for column in scalars if column.name.lower() in roles.LABEL_NAMES]
    label = (declared or (by_name if len(by_name) == 1 else scalars))[-1]
    counts = label.counts
    is_numeric = label not in named.text and label.declared_type is None
    if declared or label in named.text:
        if counts and not (is_numeric and roles.has_continuous_values(counts, is_named=True)):
            return label
    else:
        # Beside a column of messages, the only other column is the label.
        if len(usable) == len(scalars) == 2 and not by_name and infer_kind(label) == "free_text":
            label = scalars[0]
            counts = label.counts
        is_constant = not by_name and len(counts) == 1 and len(label) > _MAX_CONSTANT_LABEL_ROWS
        if roles.is_label_candidate(label) and not is_constant:
            return label
    raise _make_label_error(table, label, scalars)


def _make_label_error(table: Table, label: Column, columns: list[Column]) -> FileError:
    counts = label.counts
    count_text = f"{format_count(len(counts), 'distinct value')} in {format_count(len(label), 'row')}"
    problem = f"the label column, {quote_text(label.name)}, has {count_text}"
    if roles.has_continuous_values(counts, is_named=False):
        problem += ". It looks like a continuous target, and a classifier needs classes"
    remedy = f"Name the column of classes with {format_option('label')}."
    if len(counts) > 1:
        remedy += f" If these values are classes, name the column in {format_option('text')}."
    likely = [column for column in columns if roles.is_label_candidate(column) and len(column.counts) > 1]
    if likely:
        likely.sort(key=lambda column: len(column.counts))
        sizes = (f"{quote_text(column.name)} ({len(column.counts):,} values)" for column in likely)
        remedy += f" Likely: {format_list(sizes)}."
    return FileError(table.path, f"{problem}. {remedy}")


def _choose_features(
    table: Table,
    candidates: list[Column],
    named: _NamedColumns,
    kinds: dict[Column, ColumnKind],
    arrays: dict[Column, Array],
    timestamps: Iterable[Column],
) -> tuple[list[Column], list[Column]]:
    """Return the feature columns and the detected id columns."""
    forced = {*named.keep, *named.text, *table.vectors}
    omitted = {*named.time_column, *timestamps} - forced
    ids = [
        column
        for column in candidates
        if column not in forced and column not in omitted and _is_id(table, column, kinds[column], arrays)
    ]
    omitted.update(ids)
    features = [column for column in candidates if column not in omitted]
    if not features:
        if len(candidates) == 1 and candidates[0] in arrays and not named.time_column:
            return candidates, []  # The only feature may well be 1, 2, 3, ...
        problem = f"no feature is left beside the ids and timestamps {_format_column_names(candidates)}."
        raise FileError(
            table.path, f"{problem} To use them as features, name them in {format_option('keep')}."
        )
    for column in features:
        if len(features) > 1 and column not in forced and kinds[column] == "free_text":
            raise FileError(
                table.path,
                f"column {quote_text(column.name)} holds free text, beside other features. Use "
                f"{format_option('keep', column.name)} to classify by its words too, or "
                f"{format_option('drop', column.name)} to leave it out.",
            )
    return features, ids


def _is_id(table: Table, column: Column, kind: ColumnKind, arrays: dict[Column, Array]) -> bool:
    if column.name in table.metadata_names:
        return True
    if kind == "number":
        is_first = column is next(other for other in table.columns if not table.is_blank(other))
        return roles.is_numeric_id(column, arrays[column], is_first=is_first, has_header=table.has_header)
    if kind != "category" or not roles.is_text_id(column, has_header=table.has_header):
        return False
    if roles.is_unparsed_measurement(column):
        raise column.make_type_error(column.sample[0], "numbers without units")
    return True


def _convert_features(
    kinds: dict[Column, ColumnKind], arrays: dict[Column, Array]
) -> tuple[dict[Column, ColumnValues], list[str]]:
    """Return `arrays` with the categorical and free-text columns added, and notes on the categories."""
    values: dict[Column, ColumnValues] = dict(arrays)
    notes = []
    for column in _select_kind(kinds, "free_text"):
        values[column] = convert_to_strings(column)
    for column in _select_kind(kinds, "category"):
        values[column], category_notes = convert_to_categories(column)
        notes += category_notes
        if collisions := find_collisions(column.counts, lambda text: text.casefold().removesuffix(".")):
            similar = format_collisions(collisions)
            notes.append(f"In {quote_text(column.name)}, similar values are not merged: {similar}.")
    return values, notes


def _add_classes(schema: FileSchema, label: Column, labels: Labels, *, is_text: bool) -> FileSchema:
    label_type: LabelType = "inferred"
    if is_text or label.declared_type == "string":
        label_type = "text"
    elif label.declared_type == "nominal":
        label_type = "nominal"
    elif label.text_cells is None and pa.types.is_boolean(label.typed_cells.type):
        label_type = "boolean"
    schema = infer_classes(labels.path, labels.count_values(), schema, label_type)
    if label.declared_type is None:
        check_label_case(labels.path, schema)
    return schema


def _make_groups(column: Column, has_label: Array) -> Array:
    categorical, _ = convert_to_categories(column)
    if (is_missing := categorical.isna() & has_label).any():
        raise column.make_row_error(
            int(np.argmax(is_missing)),
            f"{format_option('group_column')} must have a value in every row, but {quote_text(column.name)} "
            "is missing here.",
            f"Give the row a group. If the value is a group's name, use {format_option('na_values', '')}.",
        )
    return np.asarray(categorical, object)


def _make_times(column: Column, values: Array | None) -> Array:
    """Return the times of all rows. A row without one gets that of the row before it."""
    if values is None and roles.has_sortable_times(column):
        codes = convert_to_categories(column)[0].codes
        values = np.where(codes < 0, np.nan, codes)
    if values is None or pd.isna(values).all():
        text = next(iter(column.counts), "")
        raise column.make_error(
            text,
            f"{format_option('time_column')} must name a column of dates or numbers, but "
            f"{quote_text(column.name)} holds {quote_text(text)}.",
            "Write its values like 2024-12-31.",
        )
    return pd.Series(values).ffill().bfill().to_numpy()


def _get_categories(X: pd.DataFrame) -> frozendict[str, tuple[str, ...]]:
    return frozendict(
        (name, tuple(dtype.categories))
        for name, dtype in X.dtypes.items()
        if isinstance(dtype, pd.CategoricalDtype) and len(dtype.categories) <= _MAX_STORED_CATEGORIES
    )


def _select_kind(kinds: dict[Column, ColumnKind], kind: ColumnKind) -> list[Column]:
    return [column for column in kinds if kinds[column] == kind]


def _get_names(columns: Iterable[Column]) -> tuple[str, ...]:
    return tuple(column.name for column in columns)


def _format_column_names(columns: Collection[Column]) -> str:
    return format_list(map(quote_text, _get_names(columns)))
