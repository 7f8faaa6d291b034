"""ROC and precision-recall curves of a two-class problem."""

from typing import Literal, NamedTuple

import numpy as np
import seaborn as sns
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from sklearn import metrics

from knnkit.plots.style import COLORS, format_label, format_percentage, get_axes
from knnkit.utils.arrays import Array, Floats
from knnkit.validation import encode_labels


class Curve(NamedTuple):
    """The points of a curve, and a legend label with its area."""

    x: Floats
    y: Floats
    label: str


def plot_roc(
    y_true: ArrayLike, y_score: ArrayLike, *, pos_label: object = None, ax: Axes | None = None
) -> Axes:
    """Draw the ROC curve, with its area in the legend.

    Parameters
    ----------
    y_true : array of shape (n_samples,)
        Labels of two classes.
    y_score : array of shape (n_samples,) or (n_samples, 2)
        The positive class's scores, or the output of `predict_proba`.
    pos_label : optional
        The positive class. By default it is the rarer class of `y_true`, or the last label on a tie.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> plot_roc(list("aaab"), [0.1, 0.2, 0.9, 0.8], ax=Figure().subplots()).lines[0].get_label()
    'ROC AUC 0.667'
    """
    is_positive, scores, positive_name = _select_positive_class(y_true, y_score, pos_label)
    return draw_roc_curve(compute_roc_curve(is_positive, scores), positive_name, get_axes(ax))


def plot_precision_recall(
    y_true: ArrayLike, y_score: ArrayLike, *, pos_label: object = None, ax: Axes | None = None
) -> Axes:
    """Draw the precision-recall curve, with the average precision. The parameters are those of `plot_roc`."""
    is_positive, scores, positive_name = _select_positive_class(y_true, y_score, pos_label)
    curve = compute_precision_recall_curve(is_positive, scores)
    return draw_precision_recall_curve(curve, positive_name, is_positive.mean(), get_axes(ax))


def compute_roc_curve(is_positive: Array, scores: Floats) -> Curve:
    """Return the false and true positive rates. Both arguments have shape (n_samples,)."""
    false_positive_rates, true_positive_rates, _ = metrics.roc_curve(is_positive, scores)
    area = np.trapezoid(true_positive_rates, false_positive_rates)
    return Curve(false_positive_rates, true_positive_rates, f"ROC AUC {area:.3f}")


def compute_precision_recall_curve(is_positive: Array, scores: Floats) -> Curve:
    """Return the recalls and precisions. Both arguments have shape (n_samples,)."""
    precisions, recalls, _ = metrics.precision_recall_curve(is_positive, scores, drop_intermediate=True)
    area = -np.diff(recalls) @ precisions[:-1]
    return Curve(recalls, precisions, f"average precision {area:.3f}")


def draw_roc_curve(curve: Curve, positive_name: object, ax: Axes) -> Axes:
    """Draw `curve` as the first line of `ax`, and the chance level."""
    ax.plot(curve.x, curve.y, color=COLORS[0], linewidth=2, label=curve.label)
    ax.set(xlabel="false positive rate", ylabel=f"recall of class {format_label(positive_name)}")
    return _format_axes([0, 1], "lower right", ax)


def draw_precision_recall_curve(curve: Curve, positive_name: object, prevalence: float, ax: Axes) -> Axes:
    """Draw `curve` as the first line of `ax`, and the chance level, which is `prevalence`."""
    ax.plot(curve.x, curve.y, color=COLORS[0], linewidth=2, label=curve.label, drawstyle="steps-post")
    ax.set(xlabel=f"recall of class {format_label(positive_name)}", ylabel="precision")
    return _format_axes([prevalence, prevalence], "lower left", ax)


def _format_axes(
    chance_levels: list[float], legend_location: Literal["lower left", "lower right"], ax: Axes
) -> Axes:
    ax.plot([0, 1], chance_levels, color="0.5", linewidth=1, linestyle=":", label="chance")
    ax.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xticks=[0, 0.5, 1], yticks=[0, 0.25, 0.5, 0.75, 1])
    ax.xaxis.set_major_formatter(format_percentage)
    ax.yaxis.set_major_formatter(format_percentage)
    ax.legend(loc=legend_location)
    sns.despine(ax=ax)
    return ax


def _select_positive_class(
    y_true: ArrayLike, y_score: ArrayLike, pos_label: object
) -> tuple[Array, Floats, object]:
    scores = np.asarray(y_score, float)
    classes, codes = encode_labels(y_true, len(scores))
    labels = classes.tolist()
    if len(labels) != 2:
        raise ValueError(f"y_true must have 2 classes, got {len(labels)}. Pass `y_true == label` instead.")
    if pos_label is None:
        pos_label = labels[1] if codes.mean() <= 0.5 else labels[0]
    elif pos_label not in labels:
        raise ValueError(f"pos_label must be one of {labels}, got pos_label={pos_label!r}.")
    positive_code = labels.index(pos_label)
    if scores.shape[1:] == (2,):
        scores = scores[:, positive_code]
    return codes == positive_code, scores, pos_label
