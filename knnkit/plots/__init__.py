"""Plots in seaborn's style. Each `plot_` function takes `ax=None`, draws on that Axes and returns it."""

from knnkit.plots.bars import plot_feature_importances, plot_shares
from knnkit.plots.confusion import plot_confusion
from knnkit.plots.curves import plot_accuracy_by_k, plot_curves
from knnkit.plots.evidence import plot_evidence, plot_evidence_map
from knnkit.plots.history import plot_rounds, plot_selection
from knnkit.plots.projection import flatten
from knnkit.plots.ranking import plot_precision_recall, plot_roc
from knnkit.plots.scatter import plot_boundary, plot_moves, plot_row_map

__all__ = [
    "flatten",
    "plot_accuracy_by_k",
    "plot_boundary",
    "plot_confusion",
    "plot_curves",
    "plot_evidence",
    "plot_evidence_map",
    "plot_feature_importances",
    "plot_moves",
    "plot_precision_recall",
    "plot_roc",
    "plot_rounds",
    "plot_row_map",
    "plot_selection",
    "plot_shares",
]
