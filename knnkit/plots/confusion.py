"""The confusion matrix as a heat map."""

import functools
from collections.abc import Sequence

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.font_manager import FontProperties
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D
from numpy.typing import ArrayLike

from knnkit.plots.style import format_distinct_labels, get_axes
from knnkit.scoring import compute_confusion_matrix
from knnkit.utils.arrays import Floats, Ints

MAX_PLOTTED_CLASSES = 30
MAX_HORIZONTAL_LABEL_CHARACTERS = 60
# In DejaVu Sans, relative to the font size.
_DIGIT_WIDTH = 0.636
_DIGIT_HEIGHT = 0.73


def plot_confusion(y_true: ArrayLike, y_pred: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Count samples by true and predicted class: blue where they agree, and red where they differ.

    With more than `MAX_PLOTTED_CLASSES` classes, the smallest share the last row and column.

    >>> from matplotlib.figure import Figure
    >>> plot_confusion(list("aab"), list("abb"), ax=Figure().subplots()).get_xlabel()
    'predicted class'
    """
    ax = get_axes(ax)
    matrix = compute_confusion_matrix(y_true, y_pred)
    counts = matrix.to_numpy()
    heatmap = ConfusionHeatmap(matrix.index, counts.sum(axis=1), ax)
    true_codes, predicted_codes = np.nonzero(counts)
    heatmap.update_counts(true_codes, predicted_codes, counts[true_codes, predicted_codes])
    return ax


class ConfusionHeatmap:
    """A heat map whose counts can be updated by redrawing only `artists`."""

    def __init__(self, class_names: Sequence[object], class_sizes: Ints, ax: Axes) -> None:
        class_count = len(class_sizes)
        named_count = class_count if class_count <= MAX_PLOTTED_CLASSES else MAX_PLOTTED_CLASSES - 1
        named_codes = np.sort(np.argsort(-class_sizes, kind="stable")[:named_count])
        self._cell_indices = np.full(class_count, named_count)
        self._cell_indices[named_codes] = np.arange(named_count)
        labels = format_distinct_labels([class_names[code] for code in named_codes])
        if named_count < class_count:
            labels.append(f"{class_count - named_count} others")
        self._size = len(labels)
        self._ax = ax
        sns.heatmap(
            np.zeros((self._size, self._size)),
            vmin=-1,
            vmax=1,
            cmap="RdBu",
            cbar=False,
            linewidths=0.5,
            xticklabels=labels,
            yticklabels=labels,
            ax=ax,
        )
        self._mesh = ax.collections[-1]
        ax.set(xlabel="predicted class", ylabel="true class")
        ax.tick_params(length=0, labelsize=10 if self._size <= 12 else 8, labelrotation=0)
        if max(map(len, labels)) * self._size > MAX_HORIZONTAL_LABEL_CHARACTERS:
            rotation = 35 if self._size <= 20 else 60
            ax.set_xticks(ax.get_xticks(), labels, rotation=rotation, ha="right", rotation_mode="anchor")
        # One collection of outlines draws many times faster than one Text artist per cell.
        self._numbers = PathCollection([], offsets=np.empty((0, 2)), offset_transform=ax.transData, lw=0)
        self._numbers.set_transform(Affine2D())
        ax.add_collection(self._numbers, autolim=False)
        self.artists = [self._mesh, self._numbers]

    def update_counts(self, true_codes: Ints, predicted_codes: Ints, weights: Ints | int = 1) -> None:
        """Show these pairs of class codes, each counted `weights` times."""
        cells = self._cell_indices[true_codes] * self._size + self._cell_indices[predicted_codes]
        counts = self._sum_by_cell(cells, np.broadcast_to(weights, cells.shape))
        correct_counts = self._sum_by_cell(cells, (true_codes == predicted_codes) * weights)
        # The pooled cell holds correct and incorrect predictions, and is shaded by their difference.
        fractions = (2 * correct_counts - counts) / counts.sum(axis=1, keepdims=True).clip(1)
        # The square root makes rare errors visible.
        shades = np.where(fractions > 0, 0.85 * fractions, -np.sqrt(np.abs(fractions)))
        self._mesh.set_array(shades)

        rows, columns = np.nonzero(counts)
        texts = [f"{count:.0f}" for count in counts[rows, columns]]
        cell_width, cell_height = np.array(self._ax.bbox.size) * 72 / self._ax.figure.dpi / self._size
        font_sizes = [min(13, 0.7 * cell_height, 1.4 * cell_width / len(text)) for text in texts]
        is_dark = np.abs(shades[rows, columns]) > 0.6
        self._numbers.set_paths([_make_number_path(text) for text in texts])
        self._numbers.set_sizes(np.square(font_sizes))
        self._numbers.set_offsets(np.column_stack([columns, rows]) + 0.5)
        self._numbers.set_facecolor(np.where(is_dark[:, None], np.ones(3), np.zeros(3)))  # type: ignore[arg-type]

    def _sum_by_cell(self, cells: Ints, weights: Ints) -> Floats:
        return np.bincount(cells, weights, self._size**2).reshape(self._size, self._size)


@functools.lru_cache(maxsize=2000)
def _make_number_path(digits: str) -> Path:
    """Return the centered outline of a number at font size 1."""
    paths = [
        _make_digit_path(digit).transformed(
            Affine2D().translate((index - len(digits) / 2) * _DIGIT_WIDTH, -_DIGIT_HEIGHT / 2)
        )
        for index, digit in enumerate(digits)
    ]
    return Path.make_compound_path(*paths)


@functools.cache
def _make_digit_path(digit: str) -> Path:
    return TextPath((0, 0), digit, size=1, prop=FontProperties("DejaVu Sans"))
