"""The views that are figures. Any subclass of `FigureView` becomes a tab."""

from typing import ClassVar

import ipywidgets as widgets
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from knnkit.evaluation import Vote
from knnkit.plots import ranking
from knnkit.plots.bars import plot_feature_importances
from knnkit.plots.confusion import ConfusionHeatmap
from knnkit.plots.curves import K_AXIS_LABEL, plot_curves
from knnkit.plots.scatter import RowMap
from knnkit.plots.style import format_percentage
from knnkit.voting import WEIGHTINGS
from knnkit.widgets.canvas import WIDTH, Canvas
from knnkit.widgets.evaluator import EvaluationResult, Evaluator
from knnkit.widgets.formatting import PERCENT_SCORINGS, format_score, format_scoring
from knnkit.widgets.markup import make_note

MAX_MAP_POINTS = 2000


class FigureView:
    """A tab of the workbench. A subclass defines `title`, `draw(trial, ax)` and optionally `caption`.

    `trial` is an `EvaluationResult`. A view that is too slow to draw at every change overrides `show`
    instead, and caches a background.
    """

    subclasses: ClassVar[dict[str, type[FigureView]]] = {}  # By title.
    title: str
    caption = ""
    size = WIDTH, 340  # In CSS pixels.

    def __init_subclass__(cls) -> None:
        FigureView.subclasses[cls.title] = cls

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._background_key: object = None  # What the cached background was drawn for.
        self.canvas = Canvas(*self.size)
        self.widget = widgets.VBox([self.canvas.widget, widgets.HTML(make_note(self.caption))])

    @classmethod
    def is_applicable(cls, evaluator: Evaluator) -> bool:
        """Return whether a workbench on this data has the tab."""
        return True

    def draw(self, trial: EvaluationResult, ax: Axes) -> None:
        raise NotImplementedError(f"{type(self).__name__} must define draw(trial, ax).")

    def show(self, result: EvaluationResult) -> None:
        with self.canvas.create_axes() as ax:
            self.draw(result, ax)
        self.canvas.cache_background()
        self.canvas.send_image()


class ScoreView(FigureView):
    """The score against k. The weightings are in the background, so selecting one only moves a highlight."""

    title = "Accuracy"
    caption = "One line per weighting. The bar is the 95% interval. The dashed line is the default Recipe()."

    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__(evaluator)
        # seaborn draws once. After that, only the lines' data and the limits change.
        placeholder = pd.DataFrame(0.0, pd.Index([1], name=K_AXIS_LABEL), list(WEIGHTINGS))
        ax = self._ax = plot_curves(placeholder, "", ax=self.canvas.figure.subplots())
        self.canvas.figure.subplots_adjust(left=0.125, right=0.785, bottom=0.16, top=0.91)
        self._lines = dict(zip(WEIGHTINGS, ax.lines, strict=True))
        for line in self._lines.values():
            line.set(linewidth=1, marker="")
        (self._default_line,) = ax.plot([], [], color="0.2", lw=1.2, ls="--", label="default")
        self._chance_line = ax.axhline(0, color="0.5", lw=1, ls=":", label="chance")
        (self._highlight,) = ax.plot([], [], lw=2.6)
        (self._interval_bar,) = ax.plot([], [], lw=2, marker="_", ms=9, mew=2)
        (self._point,) = ax.plot([], [], "o", ms=9, mec="white", mew=1.5, clip_on=False)
        self._label = ax.text(1, 1.02, "", transform=ax.get_xaxis_transform(), weight="bold", va="bottom")

    def show(self, result: EvaluationResult) -> None:
        votes = result.get_votes()
        if self._background_key != (result.curves, votes):
            self._background_key = None  # In case the drawing is interrupted.
            self._draw_background(result, votes)
            self._background_key = result.curves, votes
        vote = next((vote for vote in votes if vote.weights == result.recipe.weights), votes[0])
        color = self._lines[vote.weights].get_color()
        k = result.recipe.n_neighbors
        score = result.score
        self._highlight.set(data=(result.curves.ks, result.curves.compute_scores(vote)), color=color)
        self._interval_bar.set(data=([k, k], [score.low, score.high]), color=color)
        self._point.set(data=([k], [score.value]), color=color)
        name = f"k = {k}" if result.settings.fold_choices is None else "AutoKNN"
        alignment = ("left", "center", "right")[min(int(3 * k / self._ax.get_xlim()[1]), 2)]
        self._label.set(
            x=k, text=f"{name}: {format_score(score.value, result.settings.scoring)}", ha=alignment
        )
        self.canvas.send_image()

    def _draw_background(self, result: EvaluationResult, votes: list[Vote]) -> None:
        ax = self._ax
        scoring = result.settings.scoring
        for line in self._lines.values():
            line.set_data([], [])
        for vote in votes:
            self._lines[vote.weights].set_data(result.curves.ks, result.curves.compute_scores(vote))
        default_curves = self._evaluator.get_default_curves(scoring)
        self._default_line.set_data(default_curves.ks, default_curves.compute_scores(Vote()))
        lines = [*(self._lines[vote.weights] for vote in votes), self._default_line]

        # The limits must hold the interval at any k, and not depend on the current k.
        scores = np.concatenate([line.get_ydata() for line in lines])
        interval = result.curves.compute_lowest_interval(votes[0])
        margin = 1.1 * max(interval.value - interval.low, interval.high - interval.value)
        max_score = 0 if scoring == "neg_log_loss" else 1
        bottom = scores.min() - margin if max_score == 0 else max(scores.min() - margin, 0)
        top = min(scores.max() + margin, max_score + 0.04 * (max_score - bottom))
        ticks = np.asarray(MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(bottom, top))
        ax.yaxis.reset_ticks()  # Otherwise the unused ticks of an earlier range accumulate.
        ax.set_yticks(ticks[ticks < max_score + 1e-9])
        ax.yaxis.set_major_formatter(format_percentage if scoring in PERCENT_SCORINGS else "{x:.6g}")
        max_k = max(self._evaluator.max_k, result.neighbors.max_k, result.recipe.n_neighbors)
        ax.set(xlim=(0.5, max_k + 0.5), ylim=(bottom, top), ylabel=format_scoring(scoring))

        chance_score = self._evaluator.compute_chance_score(scoring)
        self._chance_line.set_ydata([chance_score, chance_score])
        if bottom < chance_score < top:
            lines.append(self._chance_line)
        ax.legend(handles=lines, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=1.5)
        self.canvas.cache_background(
            [self._highlight, self._default_line, self._interval_bar, self._point, self._label]
        )


class ConfusionView(FigureView):
    """The confusion matrix."""

    title = "Confusion"
    caption = "Blue cells are correct and red cells are errors. A darker cell holds more of its true class."

    def __init__(self, evaluator: Evaluator) -> None:
        class_count = len(evaluator.class_names)
        name_length = min(18, max(map(len, evaluator.class_names)))
        width = 340 + 40 * class_count + 8 * name_length
        height = 260 + 10 * class_count + (5 * name_length if class_count > 3 else 0)
        self.size = min(width, WIDTH), min(height, 600)
        super().__init__(evaluator)
        self._heatmap: ConfusionHeatmap | None = None

    def show(self, result: EvaluationResult) -> None:
        if self._heatmap is None:
            class_names = self._evaluator.class_names
            with self.canvas.create_axes() as ax:
                heatmap = ConfusionHeatmap(
                    class_names, np.bincount(result.y_true, minlength=len(class_names)), ax
                )
            self.canvas.cache_background(heatmap.artists)
            self._heatmap = heatmap
        self._heatmap.update_counts(result.y_true, result.y_pred)
        self.canvas.send_image()


class RankingView(FigureView):
    """The ROC and precision-recall curves of a two-class problem."""

    title = "ROC"
    caption = "The ROC curve and the precision-recall curve. The positive class is the rarer training class."

    def __init__(self, evaluator: Evaluator) -> None:
        super().__init__(evaluator)
        self._positive_code = evaluator.get_scorer("roc_auc").positive_code or 0
        self._is_positive = evaluator.y_true == self._positive_code
        self._axes: list[Axes] = []

    @classmethod
    def is_applicable(cls, evaluator: Evaluator) -> bool:
        return len(evaluator.validator.classes) == 2 and bool(np.isin([0, 1], evaluator.y_true).all())

    def show(self, result: EvaluationResult) -> None:
        scores = result.probabilities[:, self._positive_code]
        roc_curve = ranking.compute_roc_curve(self._is_positive, scores)
        precision_curve = ranking.compute_precision_recall_curve(self._is_positive, scores)
        if not self._axes:
            self._draw_background(roc_curve, precision_curve)
        for ax, curve in zip(self._axes, [roc_curve, precision_curve], strict=True):
            ax.lines[0].set_data(curve.x, curve.y)
            ax.texts[0].set_text(curve.label)
        self.canvas.send_image()

    def _draw_background(self, roc_curve: ranking.Curve, precision_curve: ranking.Curve) -> None:
        positive_name = self._evaluator.class_names[self._positive_code]
        self.canvas.figure.clear()
        self.canvas.figure.set_layout_engine("constrained")
        left, right = self.canvas.figure.subplots(1, 2)
        ranking.draw_roc_curve(roc_curve, positive_name, left)
        ranking.draw_precision_recall_curve(precision_curve, positive_name, self._is_positive.mean(), right)
        animated_artists: list[Artist] = []
        for ax in (left, right):
            ax.legend().remove()  # A text is much faster to redraw.
            label = ax.text(
                0.5, 1.03, "area", transform=ax.transAxes, ha="center", va="bottom", weight="bold"
            )
            animated_artists += [ax.lines[0], label]
        self.canvas.cache_background(animated_artists)
        self._axes = [left, right]


class MapView(FigureView):
    """The scored rows, projected from the space in which the classifier computes distances."""

    title = "Map"
    size = WIDTH, 400

    def __init__(self, evaluator: Evaluator) -> None:
        row_count = len(evaluator.y_true)
        self._sample = np.sort(np.random.default_rng(0).permutation(row_count)[:MAX_MAP_POINTS])
        subject = "The" if row_count <= MAX_MAP_POINTS else f"{MAX_MAP_POINTS:,} of the"
        self.caption = (
            f"{subject} scored rows by true class, projected. Rows that look close may be far apart."
        )
        if evaluator.source.test is None:
            self.caption += (
                " The projection uses the steps of fold 1, which were fitted on most of these rows."
            )
        super().__init__(evaluator)
        self._row_map: RowMap | None = None

    def show(self, result: EvaluationResult) -> None:
        evaluator = self._evaluator
        if self._row_map is None:
            with self.canvas.create_axes() as ax:
                self._row_map = RowMap(evaluator.class_names, result.y_true[self._sample], ax)
        if self._background_key is not result.neighbors:
            model = result.neighbors.models[0]
            rows = model.transform_queries(evaluator.take_queries(self._sample))
            self._row_map.set_rows(rows, by_angle=model.metric_ == "cosine")
            self.canvas.cache_background([self._row_map.error_markers])
            self._background_key = result.neighbors
        self._row_map.mark_errors(result.wrong[self._sample])
        self.canvas.send_image()


class ImportancesView(FigureView):
    """The learned metric's feature importances."""

    title = "Features"
    caption = "Each feature's fraction of the learned distance, averaged over the training sets."

    def show(self, result: EvaluationResult) -> None:
        if self._background_key is not result.neighbors:
            super().show(result)
            self._background_key = result.neighbors

    def draw(self, trial: EvaluationResult, ax: Axes) -> None:
        models = [model for model in trial.neighbors.models if "learn_metric" in model.steps_]
        if models:
            plot_feature_importances(sum(model.feature_importances_ for model in models), ax=ax)
        else:
            ax.text(0.5, 0.5, 'Set "Learn metric" to see the feature importances.', ha="center")
            ax.set_axis_off()
