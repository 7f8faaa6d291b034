"""Scatter plots of rows by class: decision regions, displacements and misclassified rows."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PathCollection
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator

from knnkit.plots.projection import AXIS_NAMES, project_rows
from knnkit.plots.style import Color, format_distinct_labels, format_label, get_axes, get_class_style
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.validation import check_rows, encode_labels

_GRID_RESOLUTION = 250
_MAX_COLORED_CLASSES = 30
_GRAY = (0.8, 0.8, 0.8)


def plot_boundary(model: BaseEstimator, points: Matrix, y: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw `points`, of shape (n_samples, 2), and the decision regions of a `model` fitted to them.

    >>> from matplotlib.figure import Figure
    >>> from knnkit.classifier import KNNClassifier
    >>> points, y = [[0, 0], [1, 1]], ["a", "b"]
    >>> len(plot_boundary(KNNClassifier(1).fit(points, y), points, y, ax=Figure().subplots()).images)
    1
    """
    ax = get_axes(ax)
    class_colors = _draw_points(points, y, ax)
    grid_x, grid_y = np.meshgrid(
        np.linspace(*ax.get_xlim(), _GRID_RESOLUTION), np.linspace(*ax.get_ylim(), _GRID_RESOLUTION)
    )
    grid = np.column_stack([grid_x.ravel(), grid_y.ravel()])
    if isinstance(points, pd.DataFrame):
        grid = pd.DataFrame(grid, columns=points.columns)
    pixels = class_colors.reindex(model.predict(grid)).to_numpy().reshape(*grid_x.shape, 3)
    extent = (*ax.get_xlim(), *ax.get_ylim())
    ax.imshow(pixels, extent=extent, origin="lower", aspect="auto", alpha=0.25, interpolation="nearest")
    return ax


def plot_moves(before: Matrix, after: Matrix, y: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw the points `after`, each with a line from its position `before`. Both have shape (n_samples, 2).

    >>> from matplotlib.figure import Figure
    >>> ax = plot_moves([[0, 0]], [[1, 2]], ["a"], ax=Figure().subplots())
    >>> ax.collections[-1].get_segments()[0].tolist()
    [[0.0, 0.0], [1.0, 2.0]]
    """
    ax = get_axes(ax)
    segments = np.stack([_check_points("before", before), _check_points("after", after)], axis=1)
    colors = _draw_points(after, y, ax).reindex(np.asarray(y)).to_numpy()
    ax.add_collection(LineCollection(list(segments), colors=colors, linewidths=0.8, alpha=0.5, zorder=1))
    ax.autoscale_view()
    return ax


def plot_row_map(
    X: Matrix, y_true: ArrayLike, y_pred: ArrayLike | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw numeric rows on their two principal axes, and circle those where `y_pred` is not `y_true`.

    >>> from matplotlib.figure import Figure
    >>> ax = plot_row_map([[0, 1], [1, 1], [5, 0]], list("aab"), list("abb"), ax=Figure().subplots())
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['a', 'b', 'error']
    """
    ax = get_axes(ax)
    rows = check_rows(X)
    classes, codes = encode_labels(y_true, rows.shape[0])
    row_map = RowMap(classes.tolist(), codes, ax, has_errors=y_pred is not None)
    row_map.set_rows(rows)
    if y_pred is not None:
        row_map.mark_errors(classes[codes] != np.asarray(y_pred, object))
    return ax


class ClassScatter:
    """One point per entry of `codes`, styled by class. `colors` has shape (n_classes, 3)."""

    def __init__(self, class_names: Sequence[object], codes: Ints, ax: Axes) -> None:
        self._ax = ax
        self.marker_area = np.clip(12_000 / len(codes), 8, 36)
        self.colors = np.tile(_GRAY, (len(class_names), 1))
        self._masks: dict[PathCollection, Array] = {}
        colored_codes = pd.Series(codes).value_counts().index[:_MAX_COLORED_CLASSES].sort_values()
        self._labels = format_distinct_labels([class_names[code] for code in colored_codes])
        for index, code in enumerate(colored_codes):
            color, marker = get_class_style(index)
            self.colors[code] = color
            self._add_collection(codes == code, color, marker)
        is_uncolored = ~np.isin(codes, colored_codes)
        if is_uncolored.any():
            self._add_collection(is_uncolored, _GRAY, ".")
            self._labels.append("others")
        sns.despine(ax=ax)

    def set_points(self, points: Floats) -> None:
        """Move the points to these coordinates, of shape (n_samples, 2)."""
        for collection, mask in self._masks.items():
            collection.set_offsets(points[mask])

    def add_legend(self, **extra_artists: Artist) -> None:
        """Add a legend of the classes, followed by `extra_artists`, to the right of the Axes."""
        self._ax.legend(
            [*self._masks, *extra_artists.values()],
            [*self._labels, *extra_artists],
            loc="upper left",
            bbox_to_anchor=(1, 1),
            ncols=2 if len(self._labels) > 15 else 1,
            fontsize=10 if len(self._labels) <= 11 else 8,
            markerscale=np.sqrt(40 / self.marker_area),
            columnspacing=0.5,
            handletextpad=0.2,
            frameon=False,
        )

    def _add_collection(self, mask: Array, color: Color, marker: str) -> None:
        # Agg draws a collection much faster if it has one color and one marker.
        collection = self._ax.scatter(
            [], [], self.marker_area, color=color, marker=marker, lw=0, alpha=0.85, zorder=2
        )
        self._masks[collection] = mask


class RowMap:
    """A `ClassScatter` on the principal axes, whose `error_markers` can be redrawn alone."""

    def __init__(
        self, class_names: Sequence[object], codes: Ints, ax: Axes, *, has_errors: bool = True
    ) -> None:
        self._points = np.zeros((len(codes), 2))
        self._scatter = ClassScatter(class_names, codes, ax)
        self.error_markers = ax.scatter(
            [], [], 2.6 * self._scatter.marker_area, facecolors="none", edgecolors="0.1", lw=0.7, zorder=3
        )
        legend_entries = {"error": self.error_markers} if has_errors else {}
        self._scatter.add_legend(**legend_entries)
        ax.set(xlabel=AXIS_NAMES[0], ylabel=AXIS_NAMES[1], xticks=[], yticks=[])
        ax.set(xlim=(-0.03, 1.03), ylim=(-0.04, 1.04))

    def set_rows(self, rows: Matrix, *, by_angle: bool = False) -> None:
        """Move the points to the projection of `rows`. See `project_rows`."""
        points = project_rows(rows, by_angle=by_angle)
        # The lower bound keeps rounding noise in a constant component from filling the axis.
        ranges = np.ptp(points, axis=0).clip(1e-6 * np.ptp(points) or 1)
        self._points = (points - points.min(axis=0)) / ranges
        self._scatter.set_points(self._points)

    def mark_errors(self, is_error: Array) -> None:
        """Circle the rows selected by a mask of shape (n_samples,)."""
        self.error_markers.set_offsets(self._points[is_error])
        # Many thick circles would hide the points.
        self.error_markers.set_linewidth(0.8 if is_error.sum() < 200 else 0.35)


def _draw_points(points: Matrix, y: ArrayLike, ax: Axes) -> pd.DataFrame:
    """Draw the points by class, and return the RGB colors indexed by class."""
    coordinates = _check_points("points", points)
    classes, codes = encode_labels(y, len(coordinates))
    scatter = ClassScatter(classes.tolist(), codes, ax)
    scatter.set_points(coordinates)
    scatter.add_legend()
    ax.update_datalim(coordinates)
    ax.autoscale_view()
    x_name, y_name = getattr(points, "columns", ["first column", "second column"])
    ax.set(xlabel=format_label(x_name, 60), ylabel=format_label(y_name, 40))
    return pd.DataFrame(scatter.colors, classes)


def _check_points(name: str, points: Matrix) -> Floats:
    if np.ndim(points) != 2 or np.shape(points)[1] != 2:
        raise ValueError(
            f"{name} must have shape (n_samples, 2), got shape {np.shape(points)}. Project it with `flatten`."
        )
    return np.asarray(points, float)
