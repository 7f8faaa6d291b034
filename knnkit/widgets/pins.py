"""The view that compares pinned settings."""

from collections.abc import Callable
from typing import NamedTuple

import ipywidgets as widgets
import pandas as pd

from knnkit.scoring import Interval, classify_gain
from knnkit.utils.arrays import Floats, Ints
from knnkit.widgets.evaluator import EvaluationResult, Evaluator, Settings
from knnkit.widgets.formatting import (
    PERCENT_SCORINGS,
    describe_settings,
    format_bounds,
    format_score,
    format_scoring,
)
from knnkit.widgets.markup import make_element, make_note, make_table

MAX_PINS = 20
_VERDICTS = {1: "better", 0: "no clear difference", -1: "worse"}


class Pin(NamedTuple):
    """The part of an `EvaluationResult` that any scoring needs. The fitted models are not kept."""

    settings: Settings
    y_pred: Ints
    probabilities: Floats


class PinsView:
    """Compares each pin with the first, on the same rows and under the current scoring."""

    title = "Pinned"

    def __init__(
        self, evaluator: Evaluator, on_restore: Callable[[Settings], None], on_change: Callable[[], None]
    ) -> None:
        self._evaluator = evaluator
        self._on_change = on_change
        self._pins: dict[str, Pin] = {}
        self._intervals: dict[str, tuple[Interval, Interval]] = {}  # The score and the gain of each pin.
        self._scoring = "accuracy"
        self.text = widgets.HTML()
        self.selection = widgets.Dropdown(
            description="Pin", layout={"width": "100px"}, style={"description_width": "28px"}
        )
        self.restore_button = widgets.Button(description="Restore", icon="undo")
        self.remove_button = widgets.Button(description="Unpin", icon="times")
        self._actions = widgets.HBox([self.selection, self.restore_button, self.remove_button])
        self.widget = widgets.VBox([self.text, self._actions])
        self.restore_button.on_click(lambda _: on_restore(self._pins[self.selection.value].settings))
        self.remove_button.on_click(lambda _: self._remove_selected_pin())
        self._render()

    def add_pin(self, result: EvaluationResult) -> None:
        """Pin `result`. Above `MAX_PINS` the second pin is removed, since the first is the baseline."""
        self._pins[describe_settings(result)] = Pin(result.settings, result.y_pred, result.probabilities)
        if len(self._pins) > MAX_PINS:
            del self._pins[list(self._pins)[1]]
        self._scoring = result.settings.scoring
        self._render()
        self._on_change()

    def show(self, result: EvaluationResult) -> None:
        if result.settings.scoring != self._scoring:
            self._scoring = result.settings.scoring
            self._render()

    def tabulate_pins(self) -> pd.DataFrame:
        """Return the pins, with the column names of `compare`."""
        records = [(*score, *gain) for score, gain in self._intervals.values()]
        columns = ["score", "low", "high", "gain", "gain_low", "gain_high"]
        return pd.DataFrame(records, pd.Index(list(self._intervals), name="recipe"), columns)

    def describe_pins(self) -> list[str]:
        """Return one line of text per pin."""
        lines = []
        for number, name in enumerate(self._intervals, 1):
            score, bounds, gain, verdict = self._format_cells(name)
            comparison = f" Gain over pin 1: {gain}, {verdict}." if gain else ""
            lines.append(f"Pin {number}: {score} ({bounds}), {name}.{comparison}")
        return lines

    def _remove_selected_pin(self) -> None:
        self._pins.pop(self.selection.value, None)
        self._render()
        self._on_change()

    def _render(self) -> None:
        self.selection.options = [(str(number), name) for number, name in enumerate(self._pins, 1)]
        self.selection.index = len(self._pins) - 1 if self._pins else None
        self._actions.layout.display = None if self._pins else "none"
        self._intervals = {}
        if not self._pins:
            self.text.value = make_element("p", "Press Pin to keep the settings. Change them, and pin again.")
            return
        needs_probabilities = self._evaluator.get_scorer(self._scoring).needs_probabilities
        predictions = [
            pin.probabilities if needs_probabilities else pin.y_pred for pin in self._pins.values()
        ]
        rows = []
        for index, name in enumerate(self._pins):
            self._intervals[name] = self._evaluator.compute_score_and_gain(
                self._scoring, predictions[index], predictions[0]
            )
            score, bounds, gain, verdict = self._format_cells(name)
            rows.append(
                [
                    index + 1,
                    make_element("span", name, css_class="wrap"),
                    make_element("div", make_element("b", score), make_note(bounds)),
                    make_element("div", make_element("b", verdict), make_note(gain)),
                ]
            )
        table = make_table(["Pin", "Settings", format_scoring(self._scoring), "Against pin 1"], rows)
        note = (
            "Intervals are at 95%. A gain is paired by row, so it can be clear although two scores overlap."
        )
        self.text.value = table + make_note(note)

    def _format_cells(self, name: str) -> tuple[str, str, str, str]:
        """Return a pin's score, its bounds, its gain and the verdict. The first pin has no gain."""
        score, gain = self._intervals[name]
        score_cells = format_score(score.value, self._scoring), format_bounds(score, self._scoring)
        if name == next(iter(self._pins)):
            return *score_cells, "", ""
        if self._scoring in PERCENT_SCORINGS:
            gain_text = f"{100 * gain.value:+.1f} points ({100 * gain.low:+.1f} to {100 * gain.high:+.1f})"
        else:
            gain_text = f"{gain.value:+.3f} ({gain.low:+.3f} to {gain.high:+.3f})"
        return *score_cells, gain_text, _VERDICTS[classify_gain(gain)]
