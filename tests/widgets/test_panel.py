import dataclasses
import gc
import html
import weakref
from collections import Counter

import ipywidgets
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.artist import Artist
from sklearn.metrics import roc_auc_score

from knnkit import AutoKNN, Bootstrapper, KNNClassifier, Recipe, compare, sweep
from knnkit.evaluation import fold_cache
from knnkit.recipe.steps import STEPS
from knnkit.utils.progress import print_notice
from knnkit.widgets import FigureView, status, workbench
from knnkit.widgets.evaluator import EvaluationResult, ScoreCurves
from knnkit.widgets.pins import MAX_PINS

FIGURES = ["Accuracy", "Confusion", "Map"]


def get_html(widget):
    """Return the HTML of a widget and its descendants."""
    value = widget.value if isinstance(widget, ipywidgets.HTML) else ""
    return value + "".join(map(get_html, getattr(widget, "children", ())))


def get_test_values(control):
    if isinstance(control, ipywidgets.IntSlider):
        return [control.min, control.max]
    values = [value for _, value in control.options]
    return values[:2] + values[-2:] if isinstance(control, ipywidgets.SelectionSlider) else values


def get_axes(bench, title):
    bench.view = title
    return bench.views[title].canvas.figure.axes


@pytest.fixture
def fitted_types(monkeypatch):
    """The type of each step that is fitted rather than taken from the cache."""
    types = []
    fit_step = fold_cache.fit_step

    def record_step(previous, step):
        types.append(type(step))
        return fit_step(previous, step)

    monkeypatch.setattr(fold_cache, "fit_step", record_step)
    return types


@pytest.mark.parametrize(
    "name", ["n_neighbors", "metric", "weights", "temperature", "normalize", *STEPS, "algorithm"]
)
def test_control_gives_predictions_of_fresh_fit(name, split):
    (X, y), (queries, y_true) = ((X.assign(size=X["size"].abs(), mass=X.mass.abs()), y) for X, y in split)
    bench = workbench(X, y, test=(queries, y_true), recipe=Recipe(metric="cosine", weights="softmax"))
    bench.view = "Inspector"

    for value in get_test_values(bench.controls[name]):
        bench.controls[name].value = value
        assert bench.error is None
        assert repr(getattr(bench.recipe, name) or None) == repr(value or None)
        assert bench.predictions.tolist() == bench.recipe.fit(X, y).predict(queries).tolist()
        assert f"{np.mean(bench.predictions == y_true):.1%}" in bench.headline.value
    for view in bench.views:
        bench.view = view
        assert bench.error is None


def test_controls_come_from_step_table(data, monkeypatch):
    step = dataclasses.replace(STEPS["bootstrap"], title="Smooth", make_choices=lambda count: [("seven", 7)])
    monkeypatch.setitem(STEPS, "bootstrap", step)
    bench = workbench(data)

    bench.controls["bootstrap"].label = "seven"

    assert bench.controls["bootstrap"].description == "Smooth"
    assert bench.recipe.bootstrap == 7


def test_select_maximum_fits_fold_that_lacks_rare_category(table):
    table.loc[0, "town"] = "Graz"
    bench = workbench(table[:12], label="kind")

    bench.controls["select"].index = len(bench.controls["select"].options) - 2  # The last is "auto".

    assert bench.error is None
    assert bench.recipe.select >= 5


def test_scores_equal_sweep(split):
    train, test = split

    scores = workbench(train, test=test).scores

    expected = sweep(*train, ks=range(1, 31), weights=["uniform", "distance", "squared"], test=test)
    pd.testing.assert_frame_equal(scores, expected[scores.columns])


def test_headline_names_scored_rows(data, split):
    assert "all 120 rows, each held out in one of 5 folds" in workbench(data).headline.value
    assert "the 40 rows of the test data" in workbench(*split).headline.value


def test_headline_names_positive_class(data):
    X, y = data

    assert "ROC AUC for class 'True'" in workbench(X, y == "oak", scoring="roc_auc").headline.value


@pytest.mark.parametrize("copy_count", [1, 2])
@pytest.mark.parametrize("recipe", [Recipe(n_neighbors=1), Recipe(select=5), Recipe(learn_metric="diagonal")])
def test_workbench_scores_shuffled_labels_at_chance(recipe, copy_count):
    rng = np.random.default_rng(0)
    X = np.repeat(rng.normal(size=(150, 100)), copy_count, axis=0)
    y = np.repeat(rng.permutation(150) % 2, copy_count)

    assert abs(workbench(X, y, recipe=recipe).accuracy - 0.5) < 0.12  # Three standard errors.


def test_vote_change_neither_fits_nor_searches(split, fitted_types, monkeypatch):
    bench = workbench(*split, recipe=Recipe(select=2))
    fitted_types.clear()
    monkeypatch.setattr(KNNClassifier, "count_neighbors", None)

    bench.controls["n_neighbors"].value = 30
    bench.controls["weights"].value = "softmax"
    bench.controls["temperature"].value = 0.1
    bench.scoring = "roc_auc"

    assert bench.error is None
    assert fitted_types == []


def test_vote_change_skips_busy_state(data):
    bench = workbench(data)
    status_changes = []
    bench.status.observe(status_changes.append, "value")

    bench.controls["n_neighbors"].value = 30
    bench.controls["weights"].value = "distance"

    assert status_changes == []


def test_step_change_refits_only_later_steps(split, fitted_types):
    bench = workbench(*split, recipe=Recipe(select=2))
    fitted_types.clear()

    bench.controls["bootstrap"].value = 3
    bench.controls["bootstrap"].label = "off"

    assert fitted_types == [Bootstrapper, KNNClassifier]


def test_hidden_views_update_when_shown(data):
    bench = workbench(data)
    reference = workbench(data, recipe=Recipe(n_neighbors=20, normalize="none"))

    def show_figures(panel):
        for title in FIGURES:
            panel.view = title
        return [panel.views[title].canvas.png for title in FIGURES]

    initial_pngs = show_figures(bench)
    bench.recipe = reference.recipe

    assert [bench.views[title].canvas.png in initial_pngs for title in FIGURES] == [True, True, False]
    assert show_figures(bench) == show_figures(reference)


def test_roc_view_exists_only_for_two_classes(data):
    assert "ROC" not in workbench(data).views


def test_roc_view_reports_area_of_current_settings(split):
    (X, y), (queries, y_true) = ((X, y == "oak") for X, y in split)
    bench = workbench(X, y, test=(queries, y_true))
    roc_axes, _ = get_axes(bench, "ROC")

    bench.controls["n_neighbors"].value = 15

    area = roc_auc_score(y_true, bench.recipe.fit(X, y).predict_proba(queries)[:, 1])
    assert roc_axes.texts[0].get_text() == f"ROC AUC {area:.3f}"


def test_features_view_draws_learned_importances(split):
    bench = workbench(*split, recipe=Recipe(learn_metric="diagonal"))

    (ax,) = get_axes(bench, "Features")

    expected = bench.recipe.fit(*split[0]).feature_importances_.sort_values(ascending=False)
    assert [label.get_text() for label in ax.get_yticklabels()] == expected.index.tolist()
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(expected.tolist())


def test_figure_view_subclass_becomes_tab(data, monkeypatch):
    monkeypatch.setattr(FigureView, "subclasses", dict(FigureView.subclasses))

    class Errors(FigureView):
        title = "Errors"

        def draw(self, trial, ax):
            ax.plot(trial.wrong.cumsum())

    bench = workbench(data)
    bench.view = "Errors"
    bench.controls["normalize"].value = "none"

    (ax,) = get_axes(bench, "Errors")
    assert ax.lines[0].get_ydata().tolist() == np.cumsum(bench.predictions != bench.truth).tolist()


def test_invalid_settings_replace_score_with_error(data):
    bench = workbench(data)

    bench.controls["weights"].value = "similarity"

    assert "cosine" in bench.headline.value
    assert "%" not in bench.headline.value
    assert bench.pin_button.disabled
    with pytest.raises(ValueError, match=r"no result.*cosine"):
        _ = bench.accuracy


@pytest.mark.parametrize(("error", "text"), [(MemoryError(), "memory"), (KeyError(1), "KeyError")])
def test_panel_recovers_from_any_error(data, monkeypatch, error, text):
    def raise_error(*args):
        raise error

    bench = workbench(data)
    with monkeypatch.context() as patch:
        patch.setattr(KNNClassifier, "count_neighbors", raise_error)
        bench.controls["normalize"].value = "none"
    assert text in bench.headline.value

    bench.controls["n_neighbors"].value = 3

    assert bench.error is None
    assert bench.accuracy == compare([bench.recipe], *data).score.item()


def test_k_above_pruned_row_count_is_an_error(data):
    X, y = data
    bench = workbench(X[:30], y[:30], test=data, recipe=Recipe(normalize="none", prune=True))

    bench.controls["n_neighbors"].value = 30

    assert "n_neighbors=30" in bench.error


@pytest.fixture
def interrupted_calls(monkeypatch):
    calls = []

    def interrupt(self, X, y):
        calls.append(self)
        raise KeyboardInterrupt

    monkeypatch.setattr(Bootstrapper, "fit_resample", interrupt)
    return calls


def test_k_change_after_interrupt_does_not_restart_step(data, interrupted_calls):
    bench = workbench(data)
    bench.controls["bootstrap"].value = 3
    assert "Interrupted" in bench.status.value

    bench.controls["n_neighbors"].value = 3

    assert len(interrupted_calls) == 1
    assert bench.accuracy == compare([Recipe(n_neighbors=3)], *data).score.item()


def test_recipe_assignment_propagates_interrupt(data, interrupted_calls):
    bench = workbench(data)

    with pytest.raises(KeyboardInterrupt):
        bench.recipe = Recipe(bootstrap=3)

    assert bench.recipe.bootstrap is None


def test_status_shows_progress_and_notices_only_while_busy(data, monkeypatch):
    statuses = []

    class NoisyBootstrapper(Bootstrapper):
        def fit_resample(self, X, y):
            print_notice("Compiling.")
            statuses.append(bench.status.value)
            return super().fit_resample(X, y)

    monkeypatch.delenv("KNNKIT_QUIET", raising=False)
    monkeypatch.setattr(status, "UPDATE_INTERVAL_SECONDS", 0)
    bench = workbench(data)

    bench.recipe = Recipe(bootstrap=NoisyBootstrapper())

    assert 'value="0.400"' in statuses[2]
    assert statuses[2].count("Compiling.") == 1
    assert bench.status.value == ""


def test_panel_escapes_user_text(table, tmp_path):
    labels = {"ash": "<b>ash</b>", "elm": r"$\frac{$", "oak": "_樫 & <i>"}
    table = table.replace({"kind": labels, "town": {"Oslo": "<u>Oslo</u>"}}).rename(columns={"town": "<s>"})
    table.to_csv(path := tmp_path / "a&amp;b.csv", index=False)
    bench = workbench(path, label="kind", recipe=Recipe(select=6, learn_metric="diagonal", n_neighbors=30))

    bench.pin()
    for view in bench.views:
        bench.view = view
        assert bench.error is None

    page = get_html(bench)
    for text in ("<b>ash</b>", "<u>Oslo</u>", "<s>", "& <i>", "a&amp;b.csv"):
        assert text not in page
        assert html.escape(text) in page


def test_panel_leaks_no_objects_over_many_changes(split):
    bench = workbench(*split)
    figure_numbers = plt.get_fignums()

    def count_objects():
        bench.recipe = Recipe()
        for view in bench.views:
            bench.view = view
        while gc.collect():  # A cleared Axes can take more than one pass.
            pass
        tracked_types = (Artist, ipywidgets.Widget, ScoreCurves, EvaluationResult)
        counts = Counter(map(type, gc.get_objects()))
        return Counter({kind: count for kind, count in counts.items() if issubclass(kind, tracked_types)})

    initial_counts = count_objects()
    for view in [*FIGURES, "Inspector"]:
        bench.view = view
        for k in (3, 30):
            bench.controls["bootstrap"].index += 1
            bench.controls["n_neighbors"].value = k

    assert bench.error is None
    assert not count_objects() - initial_counts
    assert plt.get_fignums() == figure_numbers


def test_new_panel_frees_cache_of_older_panel(data):
    older = workbench(data)
    cached_fold = weakref.ref(older._evaluator.validator.get_fold(0))

    workbench(data)

    assert cached_fold() is None
    older.controls["normalize"].value = "none"
    assert older.accuracy == compare([older.recipe], *data).score.item()


def test_workbench_ignores_later_edits_of_data(table):
    X = table[["mass", "noise"]].to_numpy(copy=True)
    y = table.kind
    bench = workbench(X[:80], y[:80], test=(X[80:], y[80:]))
    expected = Recipe(normalize="none").fit(X[:80], y[:80]).score(X[80:], y[80:])

    X[:] = 0
    bench.controls["normalize"].value = "none"

    assert bench.accuracy == expected


PINNED_RECIPES = [Recipe(metric="cosine"), Recipe(normalize="none"), Recipe(prune=True)]


@pytest.fixture
def pinned_bench(data):
    bench = workbench(data)
    for recipe in PINNED_RECIPES:
        bench.recipe = recipe
        bench.pin_button.click()
        bench.pin_button.click()
    return bench


@pytest.mark.parametrize("scoring", ["accuracy", "roc_auc"])
def test_pinned_equals_compare(pinned_bench, data, scoring):
    pinned_bench.scoring = scoring

    expected = compare(PINNED_RECIPES, *data, scoring=scoring)[pinned_bench.pinned.columns]
    assert pinned_bench.pinned.to_numpy().tolist() == expected.to_numpy().tolist()


def test_pin_restore_button_applies_pinned_settings(pinned_bench):
    view = pinned_bench.views["Pinned"]

    view.selection.index = 1
    view.restore_button.click()

    assert repr(pinned_bench.recipe) == repr(PINNED_RECIPES[1])
    assert pinned_bench.accuracy == pinned_bench.pinned.score.iloc[1]


def test_pin_remove_button_removes_selected_pin(pinned_bench):
    for expected_count in (2, 1, 0):
        pinned_bench.views["Pinned"].remove_button.click()
        assert len(pinned_bench.pinned) == expected_count


def test_pins_view_reports_four_changed_rows_as_no_difference():
    # Only the four queries at 9 have different classes under 1-NN and 3-NN.
    test = [[0]] * 146 + [[9]] * 4, ["a"] * 146 + ["b"] * 4
    bench = workbench([[0], [1], [2], [9]], list("aaab"), test=test, recipe=Recipe(n_neighbors=3))
    bench.pin()
    bench.controls["n_neighbors"].value = 1
    bench.pin()

    assert bench.pinned.gain.iloc[1] == pytest.approx(4 / 150)
    assert "no clear difference" in bench.views["Pinned"].text.value


def test_pin_keeps_settings_that_differ_only_in_random_state(split):
    bench = workbench(*split)

    for seed in (0, 1):
        bench.recipe = Recipe(bootstrap=3, random_state=seed)
        bench.pin()

    assert len(bench.pinned) == 2


def test_pin_limit_keeps_first_pin(split):
    bench = workbench(*split)
    bench.view = "Pinned"

    for k in range(1, MAX_PINS + 3):
        bench.controls["n_neighbors"].value = k
        bench.pin()

    assert len(bench.pinned) == MAX_PINS
    assert " 1-NN" in bench.pinned.index[0]


def test_workbench_keeps_parameters_without_control(data):
    recipe = Recipe(n_neighbors=45, bootstrap=Bootstrapper(3, mode="append"), class_weight="balanced")

    bench = workbench(data, recipe=recipe)
    bench.recipe.bootstrap.set_params(mode="replace")

    assert repr(bench.recipe) == repr(recipe)
    assert bench.accuracy == compare([recipe], *data).score.item()


@pytest.fixture
def auto_training_rows(monkeypatch):
    """The index of the rows given to each `AutoKNN.fit`."""
    indexes = []
    fit = AutoKNN.fit

    def record_rows(self, X, y):
        indexes.append(X.index.tolist())
        return fit(self, X, y)

    monkeypatch.setattr(AutoKNN, "fit", record_rows)
    return indexes


def test_choose_fits_only_training_rows(split, auto_training_rows):
    train, test = split
    bench = workbench(train, test)

    bench.auto_button.click()

    assert auto_training_rows == [list(range(80))]
    assert repr(bench.recipe) == repr(bench.auto.best_recipe_)
    assert bench.accuracy == bench.auto.score(*test)
    assert bench.auto.report_html() in get_html(bench.views[bench.view].widget)


def test_choose_scores_each_folds_own_choice(data, auto_training_rows):
    bench = workbench(data)

    bench.choose()

    assert list(map(len, auto_training_rows)) == [96] * 5 + [120]
    assert "AutoKNN()" in bench.python
    assert bench.accuracy == compare([AutoKNN()], *data).score.item()
    for view in bench.views:
        bench.view = view
        assert bench.error is None
