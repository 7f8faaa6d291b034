"""Detection of where a table starts, below any titles, and of whether its first row is a header."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from knnkit.io.errors import FileError, PathLike, format_option
from knnkit.io.options import normalize_name
from knnkit.io.tables.column_types import TEXT_NAME_PATTERN
from knnkit.io.tables.roles import LABEL_NAMES
from knnkit.io.text import MISSING_MARKERS, is_decimal_mark_proof, is_number, parse_number
from knnkit.utils.arrays import Floats

MAX_TITLE_ROWS = 50

_MIN_SEQUENCE_LENGTH = 3
_MIN_LONG_SEQUENCE_LENGTH = 7  # A row of data is rarely sorted over this many columns by chance.
_MIN_RANGE_ROWS = 4  # Fewer rows do not show a column's range.

type TextRow = Sequence[str]


def count_used_cells(row: TextRow) -> int:
    """Return the length of a row without the empty cells at its end."""
    length = len(row)
    while length and not row[length - 1].strip():
        length -= 1
    return length


def _parse_numbers(row: TextRow, column_indices: list[int]) -> Floats:
    """Return the values in these columns, with NaN for a cell that is absent or not a number."""
    texts = (row[index] if index < len(row) else "" for index in column_indices)
    return np.array(
        [parse_number(text, "," if is_decimal_mark_proof(text, ",") else ".") for text in texts], float
    )


def _is_sorted(numbers: Floats) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all() or (numbers[1:] < numbers[:-1]).all())


class HeaderDetector:
    """Classifies a table's first rows. The later half of them shows its width and its numeric columns.

    `rows` are normalized and not empty, and `line_numbers` are theirs. `known_names` are the names that a
    header is expected to have.
    """

    def __init__(
        self, path: PathLike, rows: list[TextRow], line_numbers: list[int], known_names: Collection[object]
    ) -> None:
        self._path = path
        self._rows = rows
        self._line_numbers = line_numbers
        self._known_names = set(map(normalize_name, known_names))
        self._numeric_names = {name for name in known_names if isinstance(name, str) and is_number(name)}
        later_rows = rows[len(rows) // 2 :]
        row_length = Counter(map(len, reversed(later_rows))).most_common(1)[0][0]
        later_rows = [row for row in later_rows if len(row) == row_length]
        columns = [
            [text for text in column if text not in MISSING_MARKERS]
            for column in zip(*later_rows, strict=True)
        ]
        self._width = max(map(count_used_cells, later_rows))
        self._filled_column_count = sum(map(bool, columns))
        self._numeric_columns = {
            index for index, texts in enumerate(columns) if 2 * sum(map(is_number, texts)) > len(texts)
        }

    def find_start(self, header: bool | None) -> tuple[int, bool]:
        """Return the index of the table's first row, and whether it is a header. `header` is the option."""
        if header is not False and (index := self._find_evident_header()) is not None:
            return index, True
        index = self._find_first_row()
        return index, self._is_implicit_header(index) if header is None else header

    def _find_evident_header(self) -> int | None:
        """Return the best row above the data that has words over numeric columns, or the known names."""
        scores: dict[int, tuple[int, ...]] = {}
        for index, row in enumerate(self._rows[:MAX_TITLE_ROWS]):
            known_count = len(self._known_names.intersection(map(normalize_name, row)))
            word_count, number_count = self._count_in_numeric_columns(row)
            if not self._is_full(row) or (row[0].startswith("#") and not word_count):
                continue
            is_recurring = word_count > 0 and self._has_recurring_text(index)
            if word_count > number_count or (word_count == number_count > 0 and not is_recurring):
                if (scores and number_count) or (is_recurring and (scores or number_count + word_count == 1)):
                    break  # A data row with invalid values.
                name_count = len(set(row) - {""})
                scores[index] = (
                    known_count,
                    self._has_table_width(row),
                    self._has_label_name(index),
                    name_count,
                )
            elif known_count > max(1, len(row) // 2) and not any(map(is_number, row)):
                return index
            elif self._has_table_width(row):
                break
        return max(reversed(scores), key=scores.__getitem__, default=None)

    def _find_first_row(self) -> int:
        """Return the first row that is not a title. A row that could be data is never a title."""
        for index, row in enumerate(self._rows[:-1]):
            texts = [text for text in row if text]
            if self._has_table_width(row):
                is_padded_title = len(texts) == 1 and not self._is_full(row)
                is_title = is_padded_title and bool(
                    self._count_in_numeric_columns(row)[0] or self._is_above_header(index)
                )
            else:
                is_comment = row[0].startswith("#") and not self._rows[-1][0].startswith("#")
                has_mostly_words = 2 * sum(map(is_number, texts)) < len(texts)
                is_title = is_comment or (has_mostly_words and not self._has_recurring_text(index))
            if not is_title:
                return index
        return len(self._rows) - 1

    def _is_implicit_header(self, index: int) -> bool:
        """Return whether a row is a header although it has no word over a numeric column."""
        row = self._rows[index]
        if index == len(self._rows) - 1:
            return not self._known_names and not any(map(is_number, row))
        has_known_name = any(normalize_name(text) in self._known_names for text in row if not is_number(text))
        if self._has_recurring_text(index):
            return False
        if has_known_name or self._has_label_name(index):
            return True
        if not self._numeric_columns:
            if not self._known_names:
                return True
            # New rows whose columns have other names than in training. As data, they would shift every row.
            has_text_name = any(text.isidentifier() and TEXT_NAME_PATTERN.fullmatch(text) for text in row)
            if has_text_name or self._has_only_new_categories(index):
                raise self._make_ambiguity_error(index)
            return False
        is_numeric_header = self._classify_numeric_row(index)
        if is_numeric_header or self._is_range_header(row):
            return True
        if (
            is_numeric_header is None
            or self._count_in_numeric_columns(row)[0]
            or self._has_only_new_categories(index)
        ):
            raise self._make_ambiguity_error(index)
        return False

    def _make_ambiguity_error(self, index: int) -> FileError:
        return FileError(
            self._path,
            f"this row may be a header or data. Use {format_option('header', True)} or "
            f"{format_option('header', False)}.",
            self._line_numbers[index],
        )

    def _has_table_width(self, row: TextRow) -> bool:
        # A header may lack the name of the first column, or start with a "#" cell.
        max_width = len(row)
        if len(row) > 1 and not any(map(is_number, row)):
            max_width += 1
        min_width = count_used_cells(row)
        if row[0] == "#":
            min_width -= 1
        return min_width <= self._width <= max_width

    def _is_full(self, row: TextRow) -> bool:
        is_saved_series = not row[0] and self._filled_column_count == 2
        return 2 * sum(map(bool, row)) > self._filled_column_count or is_saved_series

    def _count_in_numeric_columns(self, row: TextRow) -> tuple[int, int]:
        """Return how many words, and how many numbers, a row has in the numeric columns."""
        texts = [
            text
            for index, text in enumerate(row)
            if index in self._numeric_columns and text not in MISSING_MARKERS
        ]
        number_count = sum(map(is_number, texts))
        return len(texts) - number_count, number_count

    def _get_cells_below(self, row_index: int, column_index: int) -> list[str]:
        return [row[column_index] for row in self._rows[row_index + 1 :] if column_index < len(row)]

    def _get_text_cells(self, row_index: int) -> dict[int, str]:
        """Return a row's values in the columns that are not numeric, by column index."""
        return {
            index: text
            for index, text in enumerate(self._rows[row_index])
            if index not in self._numeric_columns and text not in MISSING_MARKERS
        }

    def _has_recurring_text(self, row_index: int) -> bool:
        """Return whether a row's texts occur again in their columns, as categories do and names do not."""
        cells = self._get_text_cells(row_index)
        recurring_count = sum(
            text in self._get_cells_below(row_index, index) for index, text in cells.items()
        )
        return 3 * recurring_count >= len(cells) > 0

    def _is_above_header(self, row_index: int) -> bool:
        for index in range(row_index + 1, len(self._rows)):
            if self._is_full(self._rows[index]):
                return self._is_implicit_header(index)
        return False

    def _has_label_name(self, row_index: int) -> bool:
        # In a few rows of text, a single "y" may as well mean yes.
        names = LABEL_NAMES if len(self._rows) > 10 else set(LABEL_NAMES) - {"y"}
        return any(
            text.lower() in names and text not in self._get_cells_below(row_index, index)
            for index, text in enumerate(self._rows[row_index])
        )

    def _classify_numeric_row(self, row_index: int) -> bool | None:
        """Return whether a row's numbers are names, such as wavelengths, or None if that is ambiguous."""
        row = self._rows[row_index]
        texts = list(filter(is_number, row))
        if len(texts) >= _MIN_SEQUENCE_LENGTH and sorted(texts) == sorted(self._numeric_names):
            return True
        column_indices = [index for index, text in enumerate(row) if is_number(text)]
        if len(texts) > _MIN_SEQUENCE_LENGTH and is_number(row[-1]):
            column_indices.pop()  # The label's name may be outside the sequence.
        numbers = _parse_numbers(row, column_indices)
        if len(numbers) < 2 or not _is_sorted(numbers):
            return False
        if self._numeric_names.issuperset(texts):  # New rows without the label.
            return True if len(texts) >= _MIN_SEQUENCE_LENGTH else None
        below = np.array([_parse_numbers(other, column_indices) for other in self._rows[row_index + 1 :]])
        low = np.fmin.reduce(below)
        high = np.fmax.reduce(below)
        is_outlier = np.maximum(low - numbers, numbers - high) > high - low
        has_outliers = len(below) >= _MIN_RANGE_ROWS and np.mean(is_outlier & (high > low)) > 0.5
        if len(numbers) < _MIN_SEQUENCE_LENGTH:
            return None if has_outliers else False
        if has_outliers or (len(numbers) >= _MIN_LONG_SEQUENCE_LENGTH and not any(map(_is_sorted, below))):
            return True if np.allclose(np.diff(numbers), numbers[1] - numbers[0], rtol=0.1) else None
        is_range = np.array_equal(numbers, np.arange(len(numbers)))
        return None if is_range and not (below == numbers).all(axis=1).any() else False

    def _is_range_header(self, row: TextRow) -> bool:
        """Return whether a row is pandas' default names 0, 1, 2, ..., above rows that are unlike it."""
        numeric_texts = [text for text in row if is_number(text)]
        if len(numeric_texts) < 3 or numeric_texts != [str(number) for number in range(len(numeric_texts))]:
            return False
        if len(numeric_texts) > 5 or any("." in text for text in self._rows[-1]):
            return True
        return not row[0] or (len(self._rows) > 20 and not is_number(row[count_used_cells(row) - 1]))

    def _has_only_new_categories(self, row_index: int) -> bool:
        """Return whether a row's texts are new in columns that rarely have a new value. Ids are ignored."""
        is_rarely_new = []
        for index in self._get_text_cells(row_index):
            counts = list(Counter(self._get_cells_below(row_index, index)).values())
            if 2 * len(counts) <= sum(counts):
                is_rarely_new.append(sum(counts) >= max(5 * len(counts), 50 * counts.count(1)))
        return bool(is_rarely_new) and all(is_rarely_new)
