"""The view of one row: its neighbors, their distances and their votes."""

import math
from collections.abc import Callable, Iterator

import ipywidgets as widgets
import numpy as np
import pandas as pd
from scipy import sparse

from knnkit.explanation import MAX_LISTED_TIE_ROWS
from knnkit.recipe import Recipe
from knnkit.recipe.column_names import ColumnNames
from knnkit.utils.arrays import Matrix
from knnkit.utils.formatting import format_count, format_list
from knnkit.utils.indexing import take_rows
from knnkit.widgets.evaluator import EvaluationResult, Evaluator
from knnkit.widgets.explanation import MAX_LISTED_TIES, Explanation, explain_prediction
from knnkit.widgets.images import ImageShape, make_image_urls
from knnkit.widgets.markup import Markup, make_bar, make_element, make_note, make_table

MAX_COLUMNS = 20
MAX_VALUE_CHARACTERS = 40
MAX_TEXT_CHARACTERS = 300
_CORRECT_COLOR = "#0173b2"
_WRONG_COLOR = "#d55e00"
_VOTE_TIE_TOLERANCE = 1e-8


class InspectorView:
    """Explains the row in the `row` box, initially the first error. Calls `on_change()` when that changes."""

    title = "Inspector"

    def __init__(
        self, evaluator: Evaluator, image_shape: ImageShape | None, on_change: Callable[[], None]
    ) -> None:
        self._evaluator = evaluator
        self._image_shape = image_shape
        self._on_change = on_change
        self._has_selection = False
        self._row_numbers = evaluator.scored.numbers[evaluator.scored_rows]
        self._error_rows = np.empty(0, np.int64)
        self._code_by_label = {label: code for code, label in enumerate(evaluator.validator.labels)}
        all_numbers = evaluator.scored.numbers
        self.row = widgets.BoundedIntText(
            value=self._row_numbers[0],
            min=min(all_numbers.min(), 0),
            max=all_numbers.max(),
            description="Row",
            layout={"width": "130px"},
            style={"description_width": "32px"},
        )
        self.previous_button = widgets.Button(description="Previous error", icon="chevron-left")
        self.next_button = widgets.Button(description="Next error", icon="chevron-right")
        self.text = widgets.HTML()
        self.widget = widgets.VBox(
            [widgets.HBox([self.row, self.previous_button, self.next_button]), self.text]
        )
        self.row.observe(self._handle_row_change, "value")
        self.previous_button.on_click(lambda _: self._select_adjacent_error(-1))
        self.next_button.on_click(lambda _: self._select_adjacent_error(1))

    def show(self, result: EvaluationResult) -> None:
        evaluator = self._evaluator
        self._error_rows = np.flatnonzero(result.wrong)
        self.previous_button.disabled = self.next_button.disabled = not len(self._error_rows)
        if not self._has_selection and len(self._error_rows):
            self._has_selection = True
            self.row.unobserve(self._handle_row_change, "value")
            self.row.value = self._row_numbers[self._error_rows[0]]
            self.row.observe(self._handle_row_change, "value")
        row_index = self._get_row_index()
        if row_index < 0:
            message = f"Row {self.row.value} has no label, or is not in the data, so it is not scored."
            self.text.value = make_element("p", message)
            return
        fold_index = evaluator.find_fold(row_index)
        model = result.get_fold_model(fold_index)
        query = take_rows(evaluator.scored.X, evaluator.scored_rows[[row_index]])
        fold_X = evaluator.validator.get_fold(fold_index).X
        explanation = explain_prediction(model, evaluator.take_queries(np.array([row_index])), fold_X)
        fold_rows = evaluator.validator.folds[fold_index].train
        explanation = explanation._replace(train_rows=fold_rows[explanation.train_rows])
        if self._image_shape is None:
            neighbors = self._make_table(row_index, model, query, explanation)
        else:
            neighbors = self._make_cards(row_index, query, explanation, self._image_shape)
        self.text.value = make_element(
            "div",
            self._make_verdict(result, row_index, explanation),
            make_note(self._describe_fold(fold_index, model)),
            neighbors,
            make_note(" ".join(self._generate_notes(model, explanation))),
        )

    def _get_row_index(self) -> int:
        """Return the selected row's index among the scored rows, or -1."""
        return int(self._row_numbers.get_indexer([self.row.value])[0])

    def _handle_row_change(self, change: object) -> None:
        self._has_selection = True
        self._on_change()

    def _select_adjacent_error(self, direction: int) -> None:
        if not len(self._error_rows):
            return
        row_index = self._get_row_index()
        if row_index < 0:
            row_index = np.abs(self._row_numbers - self.row.value).argmin()
        if direction > 0:
            position = self._error_rows.searchsorted(row_index, "right")
        else:
            position = self._error_rows.searchsorted(row_index) - 1
        self.row.value = self._row_numbers[self._error_rows[position % len(self._error_rows)]]

    def _get_class_name(self, label: object) -> str:
        return self._evaluator.class_names[self._code_by_label[label]]

    def _get_color(self, label: object, row_index: int) -> str:
        is_true_class = self._code_by_label[label] == self._evaluator.y_true[row_index]
        return _CORRECT_COLOR if is_true_class else _WRONG_COLOR

    def _make_verdict(self, result: EvaluationResult, row_index: int, explanation: Explanation) -> Markup:
        class_names = self._evaluator.class_names
        outcome = "correctly"
        if result.wrong[row_index]:
            outcome = f"error {self._error_rows.searchsorted(row_index) + 1:,} of {len(self._error_rows):,}"
        totals: dict[str, float] = {}
        for voter in explanation.voters:
            name = self._get_class_name(voter.label)
            totals[name] = totals.get(name, 0) + voter.vote
        ranked_names = sorted(totals, key=totals.__getitem__, reverse=True)
        votes = f"Votes: {format_list((f'{totals[name]:.0%} for {name}' for name in ranked_names), 6)}."
        if len(totals) > 1 and totals[ranked_names[0]] - totals[ranked_names[1]] < _VOTE_TIE_TOLERANCE:
            votes += " A tied vote goes to the class whose voters are nearer."
        return make_element(
            "p",
            "Its class is ",
            make_element("b", class_names[result.y_true[row_index]]),
            ". It is classified as ",
            make_element("b", class_names[result.y_pred[row_index]]),
            f" ({outcome}). {votes}",
        )

    def _describe_fold(self, fold_index: int, model: Recipe) -> str:
        text = f"Settings: {model}."
        if self._evaluator.source.test is None:
            text = f"This row is held out in fold {fold_index + 1}, whose settings are: {model}."
        if model.selected_columns_ is not None:
            text += f" Selected: {format_list(map(str, model.selected_columns_), MAX_COLUMNS)}."
        return text

    def _generate_notes(self, model: Recipe, explanation: Explanation) -> Iterator[str]:
        source = self._evaluator.source
        yield f"Row numbers are {self._evaluator.scored.numbering}."
        if source.test is not None:
            yield f"The neighbors are training rows, whose numbers are {source.train.numbering}."
        if explanation.has_large_tie:
            yield f"More than {MAX_LISTED_TIE_ROWS} rows tie at one distance. They vote, but are not listed."
        elif (tied_count := len(explanation.voters) - model.n_neighbors) > 0:
            yield f"A tie at the last distance adds {format_count(tied_count, 'voter')}."
            if tied_count > MAX_LISTED_TIES:
                yield f"Only the first {len(explanation.train_rows)} voters are listed."
        if "bootstrap" in model.steps_:
            yield "Distances are to bootstrapped rows. Each is shown as the row at its center."
        if explanation.contributions is None:
            yield "A step mixes the features, and there are too many to estimate their contributions."
        elif model.get_source_columns([]) is None:
            yield "A step mixes the features, so a contribution is the effect of making that feature equal."

    def _make_cards(
        self, row_index: int, query: Matrix, explanation: Explanation, shape: ImageShape
    ) -> Markup:
        evaluator = self._evaluator
        train = evaluator.source.train
        (query_url,) = make_image_urls(query, np.arange(1), shape)
        class_name = evaluator.class_names[evaluator.y_true[row_index]]
        cards = [_make_card(query_url, "#888", "", class_name, f"this row ({self.row.value})")]
        urls = make_image_urls(train.X, explanation.train_rows, shape)
        for index, voter in enumerate(explanation.voters[: len(urls)]):
            cards.append(
                _make_card(
                    urls[index],
                    self._get_color(voter.label, row_index),
                    f"Largest contributions: {_format_contributions(explanation, index)}",
                    self._get_class_name(voter.label),
                    f"row {train.numbers[explanation.train_rows[index]]}",
                    f"d = {voter.distance:.4g}",
                    f"vote {voter.vote:.0%}",
                )
            )
        return make_element("div", *cards, css_class="cards")

    def _make_table(self, row_index: int, model: Recipe, query: Matrix, explanation: Explanation) -> Markup:
        evaluator = self._evaluator
        train = evaluator.source.train
        train_rows = explanation.train_rows
        headings, (query_cells, *neighbor_cells) = _tabulate_values(
            model, query, take_rows(train.X, train_rows)
        )
        if train.ids is not None:
            headings.insert(0, train.ids.name)
            query_ids = evaluator.scored.ids
            query_id = None if query_ids is None else query_ids.iloc[evaluator.scored_rows[row_index]]
            ids = [query_id, *train.ids.iloc[train_rows]]
            for cells, row_id in zip([query_cells, *neighbor_cells], ids, strict=True):
                cells.insert(0, _format_value(row_id))
        class_name = evaluator.class_names[evaluator.y_true[row_index]]
        query_row = [f"this row ({self.row.value})", class_name, "", "", "", *query_cells]
        rows: list[list[object]] = [[make_element("b", cell) for cell in query_row]]
        for index, voter in enumerate(explanation.voters[: len(train_rows)]):
            contributions = _format_contributions(explanation, index)
            rows.append(
                [
                    train.numbers[train_rows[index]],
                    self._get_class_name(voter.label),
                    f"{voter.distance:.4g}",
                    make_bar(voter.vote, self._get_color(voter.label, row_index)),
                    make_element("span", contributions, css_class="wrap" if model.free_text_columns_ else ""),
                    *neighbor_cells[index],
                ]
            )
        return make_table(["Row", "Class", "Distance", "Vote", "Largest contributions", *headings], rows)


def _make_card(url: str, color: str, tooltip: str, class_name: str, *lines: str) -> Markup:
    image = make_element("img", src=url, alt="", style=f"border-color: {color}")
    captions = (make_element("div", line) for line in (make_element("b", class_name), *lines))
    return make_element("div", image, *captions, css_class="card", title=tooltip)


def _format_contributions(explanation: Explanation, voter_index: int) -> str:
    contributions = explanation.contributions[voter_index] if explanation.contributions else []
    return ", ".join(
        f"{_format_name(name)} {fraction:.0%}" for name, fraction in contributions if round(fraction, 2)
    )


def _format_name(name: object) -> str:
    """Keep a column's position or LIBSVM index from being read as a value."""
    if isinstance(name, int | np.integer):
        return f"column {name}"
    return f"feature {name}" if str(name).isdecimal() else _format_value(name)


def _tabulate_values(model: Recipe, query: Matrix, neighbors: Matrix) -> tuple[list[object], list[list[str]]]:
    """Return headings, and the untransformed values of the query and of each neighbor."""
    column_names = ColumnNames(model.steps_["encode"], model.schema_)
    column_count = neighbors.shape[1]
    if sparse.issparse(neighbors) and column_count > MAX_COLUMNS:
        query_columns = sparse.csr_array(query).indices
        rows = [[f"{len(query_columns):,}", "", ""]]
        for columns in np.split(neighbors.indices, neighbors.indptr[1:])[:-1]:
            shared = np.intersect1d(query_columns, columns)
            shared_names = format_list(map(str, column_names.name_inputs(shared)), 5)
            rows.append([f"{len(columns):,}", f"{len(shared):,}", shared_names])
        return ["Non-zeros", "Shared", "Shared features"], rows
    names = column_names.name_inputs(np.arange(column_count))
    # Free text comes first, and then the features that reach the classifier.
    text_names = set(model.free_text_columns_)
    used_names = set(model.get_source_columns() or names) if "select" in model.steps_ else set(names)
    order = sorted(
        range(column_count),
        key=lambda index: (names[index] not in text_names, names[index] not in used_names),
    )
    order = order[:MAX_COLUMNS]
    if isinstance(query, pd.DataFrame) and hasattr(model, "feature_names_in_"):
        query = query[neighbors.columns]
    rows = []
    for part in (query, neighbors):
        for values in _take_values(part, order):
            rows.append(
                [
                    _format_text(value) if names[index] in text_names else _format_value(value)
                    for index, value in zip(order, values, strict=True)
                ]
            )
    headings: list[object] = [_format_name(names[index]) for index in order]
    if column_count > MAX_COLUMNS:
        headings.append(f"and {column_count - MAX_COLUMNS:,} more")
    return headings, rows


def _take_values(rows: Matrix, columns: list[int]) -> list[list[object]]:
    if isinstance(rows, pd.DataFrame | pd.Series):
        return pd.DataFrame(rows).iloc[:, columns].to_numpy(object).tolist()
    return np.asarray(rows.toarray() if sparse.issparse(rows) else rows)[:, columns].tolist()


def _format_value(value: object, max_length: int = MAX_VALUE_CHARACTERS) -> str:
    if isinstance(value, float | np.floating) and not math.isnan(value):
        return f"{value:.6g}"
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "–"
    text = str(value).removesuffix(" 00:00:00")
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def _format_text(value: object) -> Markup:
    return make_element("span", _format_value(value, MAX_TEXT_CHARACTERS), css_class="text")
