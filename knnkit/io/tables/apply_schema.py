"""Conversion of a test table, or of new rows, to the columns and classes of training."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from knnkit.io.dataset import Dataset, make_dataset
from knnkit.io.errors import FileError, format_option
from knnkit.io.options import Options, find_column, normalize_name
from knnkit.io.schema import DEFAULT_FIRST_YEAR, FileSchema
from knnkit.io.tables.column import Column, Table, parse_in_parallel
from knnkit.io.tables.column_types import (
    ColumnKind,
    ColumnValues,
    convert_to_categories,
    convert_to_strings,
    infer_kind,
    make_frame,
)
from knnkit.io.tables.dates import convert_to_dates, detect_day_first, has_dates
from knnkit.io.tables.numbers import convert_to_durations, convert_to_numbers, detect_decimal_marks
from knnkit.io.tables.roles import LABEL_NAMES
from knnkit.io.text import make_boolean_key
from knnkit.utils.arrays import Array
from knnkit.utils.formatting import format_count, format_list, quote_text

type ColumnMatches = dict[Hashable, Column]  # By the name, or the position, that training gave a column.


def make_test_dataset(table: Table, options: Options, schema: FileSchema) -> Dataset:
    """Match columns by name if both files have names, and otherwise by position. Every row is kept."""
    features: Sequence[Hashable] = schema.features or range(schema.width)
    _reject_feature_options(table, options, features)
    id_column = None
    if options.id_column is not None:
        id_column = table.find_column(options.id_column, "id_column")
        table.check_supported([id_column])
    # A model that was fitted on a DataFrame has a column of vectors as one feature.
    columns = [
        element
        for column in table.columns
        for element in ([column] if column.name in features else table.expand_vectors([column]))
    ]
    notes = list(table.notes)
    if table.has_header and (schema.features is not None if schema.header is None else schema.header):
        matches = _match_by_name(columns, list(dict.fromkeys([*features, *(schema.columns or ())])))
        matched = {id_column, *matches.values()}
        extra = [column for column in columns if column not in matched and not table.is_blank(column)]
        label = matches.get(schema.label)
        if label is None:
            label = _find_other_label(table, extra, options, schema)
        if extra_names := [quote_text(column.name) for column in extra if column is not label]:
            notes.append(f"Left out, as training did not have them: {format_list(extra_names)}.")
    else:
        matches, label = _match_by_position(table, columns, id_column, options, schema)
        notes.append("Columns are matched to training by position.")
    if absent_names := [quote_text(name) for name in features if name not in matches]:
        file_names = format_list(quote_text(column.name) for column in columns)
        raise FileError(
            table.path,
            f"training had columns that this file lacks: {format_list(absent_names)}. Add them, with empty "
            f"cells for unknown values. The file has {file_names}.",
        )
    groups = _find_groups(columns, matches, options, schema)
    matches = {name: matches[name] for name in features}
    table.check_supported(matches.values())
    values, value_notes = _convert_to_training_types(table, matches, options, schema)
    X, missing_notes = make_frame(values)
    if label is not None and schema.label is None:
        schema = replace(schema, label=label.name)
    return make_dataset(
        table.path,
        X,
        None if label is None else label.make_labels(table.path, schema),
        schema,
        [*notes, *value_notes, *missing_notes],
        training=False,
        ids=None if id_column is None else id_column.make_ids(),
        groups=groups,
    )


def _reject_feature_options(table: Table, options: Options, features: Sequence[Hashable]) -> None:
    """Raise FileError if an option would remove a feature that the fitted model needs."""
    for option_name in ("label", "drop"):
        for name in options.get_values(option_name):
            if isinstance(name, str) and name in features:
                raise FileError(
                    table.path,
                    f"{format_option(option_name)} must not name a feature of training, got "
                    f"{quote_text(name)}. Remove the option, or train again with it.",
                )


def _find_groups(
    columns: list[Column], matches: ColumnMatches, options: Options, schema: FileSchema
) -> Array | None:
    """Return each row's group, or None unless all rows have one. Only a score's interval needs them."""
    column = matches.get(schema.group_column) if schema.group_column else None
    if column is None and options.group_column is not None:
        column = next((other for other in columns if other.name == options.group_column), None)
    if column is None:
        return None
    groups, _ = convert_to_categories(column)
    return None if groups.isna().any() else np.asarray(groups, object)


def _convert_to_training_types(
    table: Table, matches: ColumnMatches, options: Options, schema: FileSchema
) -> tuple[dict[Hashable, ColumnValues], list[str]]:
    """Return each column with the type that it had in training, and notes on unknown categories."""
    parse_in_parallel(list(matches.values()))
    kinds = {column: _get_training_kind(name, column, schema) for name, column in matches.items()}
    marks = detect_decimal_marks(column for column in kinds if kinds[column] == "number")
    marks = marks or set(schema.decimal or "")
    detected_order = detect_day_first(column for column in kinds if kinds[column] == "date")
    orders = (options.day_first, detected_order, schema.day_first)
    day_first = next((order for order in orders if order is not None), None)
    values: dict[Hashable, ColumnValues] = {}
    notes = []
    for name, column in matches.items():
        if column in table.vectors:
            elements = [convert_to_numbers(element, None, marks) for element in table.vectors[column]]
            values[name] = np.fromiter(np.column_stack(elements), object)
        elif kinds[column] == "number":
            values[name] = convert_to_numbers(column, options.decimal, marks)
        elif kinds[column] == "duration":
            values[name] = convert_to_durations(column)
        elif kinds[column] == "date":
            first_year = schema.first_years.get(str(name), DEFAULT_FIRST_YEAR)
            values[name] = convert_to_dates(column, day_first, first_year)
        elif kinds[column] == "free_text":
            values[name] = convert_to_strings(column)
        else:
            known_values = schema.categories.get(str(name))
            if known_values is None:  # Other rows of the file must not decide whether "NA" is a category.
                known_values = tuple(column.counts)
            values[name], category_notes = convert_to_categories(column, known_values, schema.label_case)
            notes += category_notes
    return values, notes


def _get_training_kind(name: Hashable, column: Column, schema: FileSchema) -> ColumnKind:
    if name in schema.free_text_columns:
        return "free_text"
    if name in schema.duration_columns:
        return "duration"
    if name in (schema.text_columns or ()):
        return "category"
    if schema.text_columns is None and schema.features is not None:
        return infer_kind(column)
    # A model that was fitted on a DataFrame does not record which columns are dates.
    return "date" if name in schema.date_columns or has_dates(column) else "number"


def _match_by_name(columns: list[Column], names: list[Hashable]) -> ColumnMatches:
    """Match equal names, and then names that differ only in case, spaces or underscores."""
    unmatched = {column.name: column for column in columns}
    matches = {name: unmatched.pop(str(name)) for name in names if str(name) in unmatched}
    absent_names = [name for name in names if name not in matches]
    column_by_key = {normalize_name(name): column for name, column in unmatched.items()}
    key_counts = Counter(map(normalize_name, [*unmatched, *absent_names]))
    for name in absent_names:
        key = normalize_name(name)
        if key in column_by_key and key_counts[key] == 2:
            matches[name] = column_by_key[key]
    return matches


def _find_other_label(
    table: Table, extra: list[Column], options: Options, schema: FileSchema
) -> Column | None:
    """Find a label column that has another name than in training: by option, by name, or by its values."""
    if options.label is not None and schema.label is None:
        return table.find_column(options.label, "label")
    candidates = [column for column in extra if column.name == options.label]
    candidates = candidates or [column for column in extra if column.name.lower() in LABEL_NAMES]
    if not candidates and schema.label is None:
        candidates = [column for column in extra if column.counts and _has_only_classes(column, schema)]
    return candidates[0] if len(candidates) == 1 else None


def _has_only_classes(column: Column, schema: FileSchema) -> bool:
    class_keys = set(map(make_boolean_key, schema.spellings))
    return class_keys.issuperset(map(make_boolean_key, column.counts))


def _match_by_position(
    table: Table, columns: list[Column], id_column: Column | None, options: Options, schema: FileSchema
) -> tuple[ColumnMatches, Column | None]:
    """Accept the columns of the training file, with or without its label and its dropped columns."""
    features: list[Hashable] = list(schema.features or range(schema.width))
    training_names: list[Hashable]
    if schema.columns is not None and set(features) <= set(schema.columns):
        label_name = schema.label
        training_names = list(schema.columns)
    else:
        label_name = None
        training_names = [*features, None]
        if options.label is not None and _count_used_columns(columns) > len(features):
            names = [column.name for column in columns[: _count_used_columns(columns)]]
            training_names.insert(
                find_column(table.path, names, options.label, "label"), training_names.pop()
            )
    required_names = {*features, label_name}
    orders = [
        training_names,
        [name for name in training_names if name != label_name],
        [name for name in training_names if name in required_names],
        features,
    ]
    # The id column may be an addition to the columns of training.
    column_lists = [columns, [column for column in columns if column is not id_column]]
    candidates: list[ColumnMatches] = [
        dict(zip(order, column_list, strict=False))
        for column_list in column_lists
        for order in orders
        if _count_used_columns(column_list) <= len(order) <= len(column_list)
    ]

    def count_interpretations() -> int:
        return len({tuple(matches[name] for name in features) for matches in candidates})

    if count_interpretations() > 1:
        candidates = [
            matches
            for matches in candidates
            if (label_name not in matches or _has_only_classes(matches[label_name], schema))
            and all(matches[name] is not id_column for name in features)
        ]
    if count_interpretations() != 1:
        raise columns[0].make_row_error(
            0,
            f"its {format_count(_count_used_columns(columns), 'column')} cannot be matched to the "
            f"{len(training_names)} of training, label included.",
            f"Give all of those, or only the {len(features)} features, in order; or add a header "
            f"(see {format_option('header')}).",
        )
    return candidates[0], candidates[0].get(label_name)


def _count_used_columns(columns: list[Column]) -> int:
    """Return the number of columns without the empty ones at the end, which a trailing delimiter adds."""
    used_count = len(columns)
    while used_count > 1 and columns[used_count - 1].is_empty:
        used_count -= 1
    return used_count
