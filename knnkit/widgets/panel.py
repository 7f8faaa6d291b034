"""The workbench's panel, which connects the controls to the evaluator and the result to the views."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Protocol

import ipywidgets as widgets
import pandas as pd
from numpy.typing import ArrayLike

from knnkit.auto import AutoKNN
from knnkit.preprocessing import ignore_unknown_categories
from knnkit.recipe import Recipe
from knnkit.scoring import SCORINGS, Interval
from knnkit.utils.arrays import Array
from knnkit.validation import check_choice
from knnkit.widgets import formatting
from knnkit.widgets.auto_view import AutoView
from knnkit.widgets.controls import Controls, configure_control
from knnkit.widgets.evaluator import EvaluationResult, Evaluator, Settings
from knnkit.widgets.figures import FigureView
from knnkit.widgets.images import ImageShape, resolve_image_shape
from knnkit.widgets.inspector import InspectorView
from knnkit.widgets.markup import STYLE_SHEET, make_element, make_error
from knnkit.widgets.pins import PinsView
from knnkit.widgets.snapshot import Snapshot, SnapshotPanel
from knnkit.widgets.source import DataSource, make_source
from knnkit.widgets.status import StatusBar, format_error


class View(Protocol):
    """A tab of the workbench."""

    title: str
    widget: widgets.Widget

    def show(self, result: EvaluationResult) -> None: ...


def workbench(
    *data: object,
    test: object = None,
    recipe: Recipe | None = None,
    scoring: str = "accuracy",
    groups: ArrayLike | None = None,
    max_k: int = 30,
    image_shape: ImageShape | bool | None = None,
    **options: object,
) -> Workbench:
    """Return a notebook panel of controls and views for trying k-NN on some data.

    The score is on rows that no step was fitted on: the test rows or, without any, each of five folds.

    Parameters
    ----------
    data
        A path, a pair of paths (training and test), a `Dataset` or a pair of them, a data frame with
        `label=`, or `(X, y)`.
    test : optional
        Test rows, in the same form as `data`.
    recipe : Recipe, optional
        The initial settings. Parameters that have no control, such as `class_weight`, keep their values.
    scoring : str, default="accuracy"
        The initial scoring. See `compare`.
    groups : array of shape (n_samples,), optional
        As in `compare`: a group stays within one fold. With test rows, these are the groups of the test rows.
    max_k : int, default=30
        The maximum of the k slider. A larger value makes each search slower.
    image_shape : (height, width) or False, optional
        Whether the Inspector shows rows as images. By default it detects square images.
    **options
        For files, the options of `read`. For a data frame, `label`, `drop`, `group_column` and `time_column`.

    Examples
    --------
    >>> from knnkit.datasets import load_sample
    >>> bench = workbench(load_sample("wine"))
    >>> bench.controls["n_neighbors"].value = 9
    >>> bench.recipe, bench.accuracy > 0.9
    (Recipe(n_neighbors=9), True)
    """
    return Workbench(make_source(data, test, groups, options), recipe, scoring, max_k, image_shape)


class Workbench(SnapshotPanel):
    """The panel that `workbench` returns.

    Attributes
    ----------
    recipe : Recipe
        An unfitted recipe with the current settings. Assigning one sets the controls.
    controls : dict
        The widgets, by the name of their `Recipe` parameter.
    scoring, view : str
        The current scoring, and the visible view's title, which is a key of `views`. Both can be assigned.
    score : Interval
        The score shown: `value`, and the `low` and `high` bounds of its 95% interval.
    accuracy : float
    predictions, truth : arrays of shape (n_rows,)
        The predicted and true classes of the scored rows.
    scores : DataFrame
        The score by weighting and k.
    error : str or None
        Why the current settings have no result. Reading a result then raises ValueError.
    python, command : str
        Python code and a shell command that give `score`. If `knn` cannot, `command` is a comment.
    pinned : DataFrame
        The pins, with the columns of `compare`.
    auto : AutoKNN or None
        Fitted on the training rows, after `choose`.
    """

    def __init__(
        self,
        source: DataSource,
        recipe: Recipe | None,
        scoring: str,
        max_k: int,
        image_shape: ImageShape | bool | None,
    ) -> None:
        super().__init__()
        self.error: str | None = None
        self.status = StatusBar(self)
        self._result: EvaluationResult | None = None
        self._is_setting_controls = False
        self._evaluator = evaluator = Evaluator(source, max_k)
        column_count = evaluator.count_encoded_columns()
        self.controls = Controls(evaluator.max_k, column_count, _make_callback(self._apply_controls))
        self._pins = PinsView(evaluator, _make_callback(self._restore_pin), self._schedule_snapshot)
        self._auto = AutoView(evaluator)
        figures = [
            view(evaluator) for view in FigureView.subclasses.values() if view.is_applicable(evaluator)
        ]
        self._last_figure = figures[0]
        image_shape = resolve_image_shape(source.train.X, image_shape)
        inspector = InspectorView(evaluator, image_shape, _make_callback(self._refresh_view))
        views: list[View] = [*figures, inspector, self._pins, self._auto]
        self.views = {view.title: view for view in views}
        children = self._create_widgets()
        if recipe is None:
            recipe = Recipe(n_neighbors=min(Recipe().n_neighbors, evaluator.max_k))
        recipe.validate_params()
        self._settings = Settings(recipe, check_choice("scoring", scoring, SCORINGS))
        self._set_controls(self._settings)
        self._evaluate(self._settings._replace(recipe=self.recipe))
        self.children = children

    @property
    def recipe(self) -> Recipe:
        return self.controls.get_recipe()

    @recipe.setter
    def recipe(self, recipe: Recipe) -> None:
        recipe.validate_params()
        self.controls.set_recipe(recipe)
        self._apply_controls()

    @property
    def scoring(self) -> str:
        return self.scoring_control.value

    @scoring.setter
    def scoring(self, scoring: str) -> None:
        self.scoring_control.value = check_choice("scoring", scoring, SCORINGS)

    @property
    def view(self) -> str:
        return self.tabs.titles[self.tabs.selected_index or 0]

    @view.setter
    def view(self, title: str) -> None:
        self.tabs.selected_index = self.tabs.titles.index(check_choice("view", title, self.views))

    @property
    def score(self) -> Interval:
        return self._get_result().score

    @property
    def accuracy(self) -> float:
        return float((~self._get_result().wrong).mean())

    @property
    def predictions(self) -> Array:
        return self._evaluator.labels[self._get_result().y_pred]

    @property
    def truth(self) -> Array:
        return self._evaluator.labels[self._evaluator.y_true]

    @property
    def scores(self) -> pd.DataFrame:
        return self._get_result().tabulate_scores()

    @property
    def python(self) -> str:
        return formatting.format_python(self._evaluator, self._settings)

    @property
    def command(self) -> str:
        return formatting.format_command(self._evaluator, self._settings)

    @property
    def pinned(self) -> pd.DataFrame:
        return self._pins.tabulate_pins()

    @property
    def auto(self) -> AutoKNN | None:
        return self._auto.model

    def pin(self) -> None:
        """Add the current settings and their result to the Pinned view, as the Pin button does."""
        self._pins.add_pin(self._get_result())

    def choose(self) -> None:
        """Let `AutoKNN` choose the settings from the training rows, as the AutoKNN button does."""
        with self._roll_back_on_interrupt(), self._report_errors(), self.status.show_busy("Running AutoKNN"):
            settings = self._auto.choose_settings(self.scoring)
            self._set_controls(settings)
            self._evaluate(settings)
            self.view = self._auto.title

    def __repr__(self) -> str:
        return f"Workbench({self._evaluator.source.train.title})"

    def _create_widgets(self) -> list[widgets.Widget]:
        scoring_options = [(formatting.format_scoring(scoring), scoring) for scoring in SCORINGS]
        self.scoring_control = configure_control(
            widgets.Dropdown(options=scoring_options),
            "Scoring",
            "The score to show, and for AutoKNN to optimize",
        )
        self.scoring_control.observe(_make_callback(lambda _: self._apply_scoring()), "value")
        grid = widgets.GridBox(
            [*self.controls.values(), self.scoring_control],
            layout={"grid_template_columns": "repeat(auto-fit, minmax(max(222px, 30%), 1fr))"},
        )
        self.auto_button = widgets.Button(
            description="AutoKNN", icon="magic", tooltip="Choose the settings from the training rows"
        )
        self.pin_button = widgets.Button(
            description="Pin", icon="thumb-tack", tooltip="Keep these settings for comparison"
        )
        self.auto_button.on_click(_make_callback(lambda _: self.choose()))
        self.pin_button.on_click(_make_callback(lambda _: self._pin_and_show()))
        self.headline = widgets.HTML().add_class("knn-headline").add_class("knn-result")
        self.tabs = widgets.Tab([view.widget for view in self.views.values()], titles=tuple(self.views))
        self.tabs.add_class("knn-result")
        self.tabs.observe(_make_callback(lambda _: self._refresh_view()), "selected_index")
        self.code = widgets.HTML().add_class("knn-result")
        summary = widgets.HTML(STYLE_SHEET + formatting.make_data_summary(self._evaluator))
        actions = widgets.HBox([self.auto_button, self.pin_button, self.status])
        return [summary, grid, actions, self.headline, self.tabs, self.code]

    def _set_controls(self, settings: Settings) -> None:
        """Show `settings` in the controls, without evaluating them."""
        self._is_setting_controls = True
        try:
            self.controls.set_recipe(settings.recipe)
            self.scoring_control.value = settings.scoring
        finally:
            self._is_setting_controls = False

    def _apply_controls(self) -> None:
        with self._roll_back_on_interrupt():
            self._evaluate(Settings(self.recipe, self.scoring))

    def _apply_scoring(self) -> None:
        if not self._is_setting_controls:
            with self._roll_back_on_interrupt():
                self._evaluate(self._settings._replace(scoring=self.scoring))

    def _restore_pin(self, settings: Settings) -> None:
        with self._roll_back_on_interrupt():
            settings = settings._replace(scoring=self.scoring)
            self._set_controls(settings)
            self._evaluate(settings)

    def _pin_and_show(self) -> None:
        with self._report_errors():
            self.pin()
            self.view = self._pins.title

    def _evaluate(self, settings: Settings) -> None:
        self._settings = settings
        self._result = None
        self.status.value = ""
        # Counting votes is too fast for a busy state, whose messages would slow a drag.
        is_fast = self._evaluator.is_cached(settings)
        with self._report_errors(), nullcontext() if is_fast else self.status.show_busy("Fitting"):
            self._result = self._evaluator.evaluate(settings)
            self._pins.show(self._result)
            self._show_result(self._result)
        self.pin_button.disabled = self._result is None
        self.code.value = formatting.make_code_section(self.python, self.command)
        self._schedule_snapshot()

    def _refresh_view(self) -> None:
        if self._result is not None:
            with self._report_errors(), self.status.show_busy("Drawing"):
                self._show_result(self._result)
            self._schedule_snapshot()

    def _show_result(self, result: EvaluationResult) -> None:
        """Update the visible view and the headline. Other views are updated when they become visible."""
        view = self.views[self.view]
        view.show(result)
        if isinstance(view, FigureView):
            self._last_figure = view
        self.headline.value = formatting.make_headline(self._evaluator, result)
        self.error = None
        self.tabs.remove_class("knn-stale")

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            with ignore_unknown_categories():
                yield
        except Exception as error:
            self.error = format_error(error)
            self.headline.value = make_error(self.error)
            self.tabs.add_class("knn-stale")

    @contextmanager
    def _roll_back_on_interrupt(self) -> Iterator[None]:
        """Restore the previous settings, so that the next change does not restart the interrupted step."""
        previous_settings = self._settings
        try:
            yield
        except KeyboardInterrupt:
            self._set_controls(previous_settings)
            self._evaluate(previous_settings)
            self.status.value = make_element("p", "Interrupted. The previous settings are restored.")
            raise

    def _get_result(self) -> EvaluationResult:
        if self._result is None:
            raise ValueError(f"These settings have no result. {self.error}")
        return self._result

    def _describe_source(self) -> str:
        return f"{self._evaluator.source.train.title}: {formatting.describe_data(self._evaluator)}"

    def _format_result(self) -> str:
        if self._result is None:
            return f"{self._describe_source()}\nNo result. {self.error}"
        # Different predictions can have the same score.
        checksum = zlib.crc32(self._result.y_pred.astype("<i8").tobytes())
        return "\n".join(
            [
                self._describe_source(),
                "".join(formatting.describe_score(self._evaluator, self._result)),
                f"Checksum of the predictions: {checksum:08x}.",
                f"Settings: {formatting.describe_settings(self._result)}.",
            ]
        )

    def _make_snapshot(self) -> Snapshot:
        footer = [*self._pins.describe_pins(), "Run this cell to use the controls."]
        if self._result is None:
            paragraphs = [self._describe_source(), f"Settings: {self._settings.recipe}."]
            return Snapshot(f"No result. {self.error}", paragraphs, b"", footer)
        png = b""
        with self._report_errors():
            if self._last_figure is not self.views[self.view]:
                self._last_figure.show(self._result)
            png = self._last_figure.canvas.png
        paragraphs = [self._describe_source(), *formatting.describe_context(self._evaluator, self._result)]
        return Snapshot(
            "".join(formatting.describe_score(self._evaluator, self._result)), paragraphs, png, footer
        )


def _make_callback[**P](function: Callable[P, None]) -> Callable[P, None]:
    """Wrap a widget callback. Only a cell needs to see an interrupt, so that Run All stops."""

    def call_function(*args: P.args, **kwargs: P.kwargs) -> None:
        with suppress(KeyboardInterrupt):
            function(*args, **kwargs)

    return call_function
