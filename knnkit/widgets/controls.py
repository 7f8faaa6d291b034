"""The widgets for a `Recipe`'s parameters. The controls of its optional steps come from the step table."""

from collections.abc import Callable, Iterable
from numbers import Integral, Real

import ipywidgets as widgets
from sklearn.base import clone

from knnkit.classifier import ALGORITHMS
from knnkit.kernels.metrics import METRICS
from knnkit.preprocessing import SCALING_METHODS
from knnkit.recipe import Recipe
from knnkit.recipe.steps import STEPS, is_enabled
from knnkit.search.approximate import PARTITIONS
from knnkit.voting import WEIGHTINGS

type Options = list[tuple[str, object]]

_OFF = ("off", False)  # In a selection widget, None means that nothing is selected.
_TEMPERATURES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)


class Controls(dict[str, widgets.ValueWidget]):
    """Maps a parameter of `Recipe` to its widget. Calls `on_change()` when the user changes one."""

    def __init__(self, max_k: int, column_count: int, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._is_updating = False
        self._base_recipe = Recipe()
        self._options: dict[str, Options] = {}
        self["n_neighbors"] = configure_control(
            widgets.IntSlider(min=1, max=max_k), "k", "The number of neighbors that vote"
        )
        self._add_control("metric", label_options(["auto", *METRICS]), "Metric", "The distance function")
        self._add_control(
            "weights", label_options(WEIGHTINGS), "Weighting", "The weight of a neighbor's vote"
        )
        self._add_control(
            "temperature",
            [(f"{value:g}", value) for value in _TEMPERATURES],
            "Temperature",
            "For softmax weighting: a lower temperature favors the nearest neighbors",
        )
        self._add_control(
            "normalize", label_options(["auto", *SCALING_METHODS]), "Normalize", "How features are scaled"
        )
        for name, step in STEPS.items():
            self._add_control(name, [_OFF, *step.make_choices(column_count)], step.title, step.description)
        self._add_control(
            "algorithm", label_options(ALGORITHMS), "Search", "Approximate search may miss neighbors"
        )
        for control in self.values():
            control.observe(self._handle_change, "value")

    def get_recipe(self) -> Recipe:
        """Return a new, unfitted recipe with the controls' values."""
        params = {name: control.value for name, control in self.items()}
        defaults = vars(Recipe())
        params |= {name: defaults[name] for name in STEPS if not is_enabled(params[name])}
        return clone(type(self._base_recipe)(**vars(self._base_recipe) | params))

    def set_recipe(self, recipe: Recipe) -> None:
        """Show `recipe` without calling `on_change`. A value that a control lacks becomes an extra option."""
        self._base_recipe = clone(recipe)
        self._is_updating = True
        try:
            self["n_neighbors"].max = max(self["n_neighbors"].max, recipe.n_neighbors)
            self["n_neighbors"].value = recipe.n_neighbors
            for name in self._options:
                value = getattr(self._base_recipe, name)
                self._select_value(name, False if name in STEPS and not is_enabled(value) else value)
            self._update_dependent_controls()
        finally:
            self._is_updating = False

    def _add_control(self, name: str, options: Options, title: str, tooltip: str) -> None:
        is_numeric = any(isinstance(value, Real) and not isinstance(value, bool) for _, value in options)
        if is_numeric:
            control = widgets.SelectionSlider(options=options, continuous_update=False)
        else:
            control = widgets.Dropdown(options=options)
        self[name] = configure_control(control, title, tooltip)
        self._options[name] = options

    def _select_value(self, name: str, value: object) -> None:
        options = self._options[name]
        # Estimators have no equality, so they are compared by their parameters.
        matches = [repr(option) == repr(value) or option == value for _, option in options]
        if not any(matches):
            label = str(value) if isinstance(value, Integral | str) else "custom"
            options = [*options, (f"{value:.3g}" if isinstance(value, float) else label, value)]
        if list(self[name].options) != options:
            self[name].options = options
        self[name].index = [*matches, True].index(True)

    def _update_dependent_controls(self) -> None:
        # An approximate index is rebuilt for each k, which is too slow to follow a drag.
        self["n_neighbors"].continuous_update = self["algorithm"].value not in PARTITIONS
        self["temperature"].disabled = self["weights"].value != "softmax"

    def _handle_change(self, change: object) -> None:
        if not self._is_updating:
            self._update_dependent_controls()
            self._on_change()


def configure_control(control: widgets.ValueWidget, title: str, tooltip: str) -> widgets.ValueWidget:
    """Label `control`, size it for the panel's grid, and return it."""
    control.description = title
    control.tooltip = tooltip
    control.layout.width = "auto"
    control.style.description_width = "84px"
    return control


def label_options(values: Iterable[str]) -> Options:
    """Return the distinct `values` as (label, value) pairs."""
    return [(value.replace("_", " "), value) for value in dict.fromkeys(values)]
