"""Conversion of a file's label texts to classes."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np

from knnkit.io import limits
from knnkit.io.errors import FileError, PathLike, format_option
from knnkit.io.schema import FileSchema
from knnkit.io.text import (
    BOOLEANS,
    find_collisions,
    format_collisions,
    get_missing_markers,
    is_na_among_codes,
    is_number,
    make_boolean_key,
    make_value_key,
    match_normalized,
)
from knnkit.utils.arrays import Array
from knnkit.utils.formatting import format_count, format_list, quote_text

MANY_CLASSES = 20  # More distinct values than this need evidence that they are classes.
_MAX_UNNAMED_INTEGER_CLASSES = 10
_LEADING_ZERO_PATTERN = re.compile(r"[+-]?0[0-9]")

# "number" and "inferred" merge equal numbers. "nominal" is integers only if no two values would merge.
type LabelType = Literal["inferred", "number", "nominal", "text", "boolean"]


class Labels(NamedTuple):
    """A file's labels: row `i` has `texts[codes[i]]`, which is empty if the label is missing."""

    path: PathLike
    texts: list[str]
    codes: Array

    def count_values(self) -> Counter[str]:
        """Return the number of rows with each label."""
        return count_codes(self.texts, self.codes, {""})

    def get_present_mask(self) -> Array:
        """Return a boolean mask of shape (n_samples,), true where a row has a label."""
        return np.array(list(map(bool, self.texts)), bool)[self.codes]


def count_codes(texts: Sequence[str], codes: Array, ignored_texts: Collection[str]) -> Counter[str]:
    """Return how often each text occurs in `texts[codes]`, without `ignored_texts`."""
    counts: dict[str, int] = {}
    for text, count in zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True):
        if count and text not in ignored_texts:
            counts[text] = counts.get(text, 0) + count
    return Counter(counts)


def make_labels(
    path: PathLike,
    texts: list[str],
    codes: Array,
    na_values: Collection[str] | None,
    training_labels: Collection[str] | None = None,
) -> Labels:
    """Return labels with missing-value markers removed.

    `training_labels` is None for a training file. In a test file, these texts are never markers.
    """
    if training_labels is None and na_values is None and is_na_among_codes(texts, min_length=1):
        raise FileError(
            path,
            f"the label 'NA' may be a class, like the other upper-case codes, or a missing value. Use "
            f"{format_option('na_values', '')} if it is a class, or {format_option('na_values', 'NA')} "
            "if it is missing.",
        )
    markers = get_missing_markers(na_values).difference(training_labels or ())
    return Labels(path, ["" if text in markers else text for text in texts], codes)


def infer_classes(
    path: PathLike, counts: Counter[str], schema: FileSchema, label_type: LabelType
) -> FileSchema:
    """Return `schema` with the classes of the training labels, given the count of each label text.

    Classes are integers if every label is one. Otherwise a class is its most frequent spelling.
    """
    if len(counts) > limits.MAX_CLASSES:
        problem = f"a file may have at most {limits.MAX_CLASSES:,} classes, got {len(counts):,}."
        raise FileError(path, f"{problem} Check that the labels are classes, not ids or measurements.")
    if label_type == "nominal" and find_collisions(counts, make_value_key):
        label_type = "text"
    if label_type == "inferred":
        _check_numeric_collisions(path, counts, schema.label)
    spellings: dict[Hashable, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        key = text.casefold() if schema.label_case == "merge" else text
        spellings.setdefault(key if label_type == "text" else make_value_key(key), text)
    if label_type == "boolean":
        classes: dict[Hashable, str] = {bool(BOOLEANS[text.lower()]): text for text in spellings.values()}
    elif all(isinstance(key, int) for key in spellings):
        classes = spellings
    else:
        classes = {text: text for text in spellings.values()}
    pairs = sorted(classes.items())
    return replace(
        schema,
        classes=tuple(value for value, _ in pairs),
        spellings=tuple(text for _, text in pairs),
        labels_are_text=label_type == "text",
    )


def check_label_case(path: PathLike, schema: FileSchema) -> None:
    """Raise FileError if two classes differ only in case, and `label_case` was not given."""
    if schema.label_case is None and (collisions := find_collisions(schema.spellings, str.casefold)):
        raise FileError(
            path,
            f"some labels differ only in case: {format_collisions(collisions)}. Use "
            f"{format_option('label_case', 'merge')} if they are one class, or "
            f"{format_option('label_case', 'keep')} if they are not.",
        )


def is_continuous(counts: Counter[str], *, is_named: bool) -> bool:
    """Return whether labels are numbers with too many values to be classes.

    `is_named` means that the user or the file identified the labels, which calls for stronger evidence.
    """
    keys = set(map(make_value_key, counts))
    if sum(isinstance(key, str) and not is_number(key) for key in keys) > len(keys) // 10:
        return False
    if any(isinstance(key, Decimal) for key in keys):
        return len(keys) > (MANY_CLASSES if is_named else 2)
    if any(isinstance(key, str) and is_number(key) for key in keys):  # Such as $1,200.
        return len(keys) > (MANY_CLASSES if is_named else _MAX_UNNAMED_INTEGER_CLASSES)
    integers = [key for key in keys if isinstance(key, int)]
    if is_named or len(integers) <= _MAX_UNNAMED_INTEGER_CLASSES:
        return False
    is_enumeration = min(integers) in (0, 1) and max(integers) - min(integers) < len(integers)
    return not is_enumeration or len(integers) > counts.total() // 2


def assign_classes(labels: Labels, schema: FileSchema) -> tuple[Array | None, list[str]]:
    """Return each row's class, with shape (n_samples,), and notes on merged and unknown labels.

    A row without a label gets None. The array itself is None if no row has a label.
    """
    counts = labels.count_values()
    if not counts:
        return None, []
    make_key = str if schema.labels_are_text else make_value_key
    class_by_key = {make_key(str(value)): value for value in schema.classes}
    classes = {text: class_by_key[key] for text in counts if (key := make_key(text)) in class_by_key}
    unmatched = sorted(counts.keys() - classes.keys())
    similar = {}
    if unmatched:
        similar = _match_booleans(unmatched, schema)
        similar |= match_normalized(unmatched, schema.classes, schema.label_case)
    unknown = [text for text in unmatched if text not in similar]
    has_text_classes = any(isinstance(value, str) for value in schema.classes)
    for text in unknown:
        key = make_value_key(text)
        classes[text] = key if isinstance(key, int) and not has_text_classes else text
    classes |= similar

    notes = []
    if similar:
        pairs = (f"{quote_text(text)} as {quote_text(value)}" for text, value in similar.items())
        notes.append(f"Labels read as the class that they resemble: {format_list(pairs)}.")
    if collisions := find_collisions(counts, make_key):
        notes.append(f"Labels read as one class, being the same number: {format_collisions(collisions)}.")
    if unknown:
        sizes = (f"{quote_text(text)} ({format_count(counts[text], 'row')})" for text in unknown)
        notes.append(f"Labels unknown to training, which count as wrong: {format_list(sizes)}.")

    # A text that no row uses must not change the dtype.
    is_used = np.bincount(labels.codes, minlength=len(labels.texts)) > 0
    values = [classes.get(text) for text, used in zip(labels.texts, is_used, strict=True) if used]
    is_numeric = len(set(map(type, values))) == 1 and not isinstance(values[0], str)
    return np.array(values, None if is_numeric else object)[(is_used.cumsum() - 1)[labels.codes]], notes


def _match_booleans(texts: list[str], schema: FileSchema) -> dict[str, Hashable]:
    """Map 0 and 1 to the classes False and True, and "false" and "true" to the classes 0 and 1."""
    class_by_key = {make_boolean_key(str(value)): value for value in schema.classes}
    if not class_by_key.keys() <= {0, 1}:
        return {}
    return {text: class_by_key[key] for text in texts if (key := make_boolean_key(text)) in class_by_key}


def _check_numeric_collisions(path: PathLike, texts: Collection[str], column_name: str | None) -> None:
    """Raise FileError for labels such as 1.1 and 1.10, or 01 and 1, which may be different codes."""
    has_fractions = any(isinstance(make_value_key(text), Decimal) for text in texts)
    ambiguous_groups = [
        group
        for group in find_collisions(texts, make_value_key)
        # Beside 250.1, the codes 250.0 and 250.00 differ too. 1 and 1.0 never do.
        if (has_fractions and sum(not text.lstrip("+-").isdecimal() for text in group) > 1)
        or any(map(_LEADING_ZERO_PATTERN.match, group))
    ]
    if ambiguous_groups:
        raise FileError(
            path,
            f"some labels are equal as numbers but differ as text: {format_collisions(ambiguous_groups)}. "
            f"Use {format_option('text', column_name)} if they are different classes, or spell them alike.",
        )
