"""Controls above one plot, for a notebook's own experiments."""

from collections.abc import Callable, Mapping

import ipywidgets as widgets
import numpy as np
import pandas as pd

from knnkit.widgets.canvas import WIDTH, Canvas
from knnkit.widgets.markup import STYLE_SHEET, make_error
from knnkit.widgets.snapshot import Snapshot, SnapshotPanel
from knnkit.widgets.status import StatusBar, format_error

type Result = Mapping[str, object] | None


class Explorer(SnapshotPanel):
    """Calls `draw(ax, **values)` each time a control is released, and shows the figure.

    An error replaces the figure, and the controls keep working. A saved notebook holds the last figure,
    values and result. nbval compares the values and the result at the time of display.

    Parameters
    ----------
    draw : callable
        Draws on `ax`, and returns a dict of results.
    **controls : sliders and selection widgets
        A control without a description is labeled with its name.

    Attributes
    ----------
    result : dict or None
        The return value of the last `draw`.
    error : BaseException or None
        The exception raised by the last `draw`.

    Examples
    --------
    >>> panel = Explorer(lambda ax, k: {"square": k * k}, k=widgets.IntSlider(2, min=1, max=3))
    >>> panel.drive()["square"].to_dict()
    {'k = 1': 1, 'k = 3': 9, 'at the start': 4}
    """

    def __init__(self, draw: Callable[..., Result], **controls: widgets.ValueWidget) -> None:
        super().__init__()
        self.draw = draw
        self.controls = controls
        self.result: Result = None
        self.error: BaseException | None = None
        self._initial_values = self.values
        self._status = StatusBar(self)
        self._message = widgets.HTML()
        self._canvas = Canvas(WIDTH, 400)
        self._canvas.widget.add_class("knn-result")
        self._canvas.widget.layout.margin = "0"
        for name, control in controls.items():
            _configure_control(control, name)
            control.observe(self._redraw, "value")
        self._redraw()
        if isinstance(self.error, KeyboardInterrupt):
            raise self.error
        style = widgets.HTML(STYLE_SHEET, layout={"display": "none"})
        self.children = [style, *controls.values(), self._status, self._message, self._canvas.widget]

    @property
    def values(self) -> dict[str, object]:
        """The current value of each control."""
        return {name: control.value for name, control in self.controls.items()}

    def drive(self) -> pd.DataFrame:
        """Set each control in turn to its extremes, or to each choice, and return one row per result.

        The other controls have their initial values. This raises the errors of `draw`, which a widget
        callback does not, so that a notebook can serve as a test. The current values are restored.
        """
        current_values = self.values
        results = {}
        try:
            for name, control in self.controls.items():
                for value in _get_test_values(control):
                    results[f"{name} = {value}"] = self._evaluate(self._initial_values | {name: value})
            results["at the start"] = self._evaluate(self._initial_values)
        finally:
            if not isinstance(self.error, KeyboardInterrupt):
                self._set_values(current_values)
        return pd.DataFrame.from_dict(results, orient="index")

    def _evaluate(self, values: Mapping[str, object]) -> Result:
        self._set_values(values)
        if self.error is not None:
            raise self.error
        return self.result

    def _set_values(self, values: Mapping[str, object]) -> None:
        """Set all controls, and redraw once."""
        previous_values = self.values
        for name, control in self.controls.items():
            control.unobserve(self._redraw, "value")
            control.value = values[name]
            control.observe(self._redraw, "value")
        if self.values != previous_values:
            self._redraw()

    def _redraw(self, change: object = None) -> None:
        try:
            with self._status.show_busy("Drawing"):
                with self._canvas.create_axes() as ax:
                    self.result = self.draw(ax, **self.values)
                self._canvas.cache_background()
                self._canvas.send_image()
        except (Exception, KeyboardInterrupt) as error:
            self.result = None
            self.error = error
            self._message.value = make_error(format_error(error))
            self._canvas.widget.layout.display = "none"
        else:
            self.error = None
            self._message.value = ""
            self._canvas.widget.layout.display = None
        self._schedule_snapshot()

    def _make_snapshot(self) -> Snapshot:
        png = self._canvas.png if self.error is None else b""
        return Snapshot(_format_items(self.values), [self._format_outcome()], png)

    def _format_outcome(self) -> str:
        if self.error is not None:
            return f"No result. {format_error(self.error)}"
        return _format_items(self.result) if isinstance(self.result, Mapping) else ""

    def _format_result(self) -> str:
        return f"Explorer at {_format_items(self.values)}\n{self._format_outcome()}"


def _configure_control(control: widgets.ValueWidget, name: str) -> None:
    control.description = control.description or name.replace("_", " ")
    control.style.description_width = "110px"
    control.layout.margin = "4px 0"
    control.layout.max_width = "100%"
    control.add_class("widget-inline-hbox")  # Keeps the label of toggle buttons on their line.
    if control.has_trait("continuous_update"):
        control.continuous_update = False
        control.layout.width = "520px"


def _get_test_values(control: widgets.ValueWidget) -> list[object]:
    if isinstance(control.value, bool) and not hasattr(control, "options"):
        return [False, True]
    if not hasattr(control, "options"):
        return [control.min, control.max]
    options = control.options.items() if isinstance(control.options, Mapping) else control.options
    values = [option[1] if isinstance(option, tuple) else option for option in options]
    return [values[0], values[-1]] if isinstance(control, widgets.SelectionSlider) else values


def _format_items(items: Mapping[str, object]) -> str:
    # Four digits hide the rounding differences between processors.
    return ", ".join(
        f"{name} = {value:.4g}" if isinstance(value, float | np.floating) else f"{name} = {value}"
        for name, value in items.items()
    )
