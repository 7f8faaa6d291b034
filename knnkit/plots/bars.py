"""Horizontal bar charts of named fractions."""

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from knnkit.plots.style import COLORS, format_label, format_percentage, get_axes
from knnkit.utils.formatting import format_count
from knnkit.validation import check_count


def plot_shares(shares: pd.Series, xlabel: str, *, ax: Axes | None = None) -> Axes:
    """Draw a bar for each fraction in `shares`, from the top down. The index's name labels the y axis.

    >>> from matplotlib.figure import Figure
    >>> ax = plot_shares(pd.Series({"raw": 0.7, "scaled": 0.97}), "accuracy", ax=Figure().subplots())
    >>> [text.get_text() for text in ax.texts]
    ['70.0%', '97.0%']
    """
    ax = _draw_bars(shares, get_axes(ax))
    ax.set(xlabel=xlabel, ylabel=shares.index.name, xlim=(0, 1.15), xticks=[0, 0.25, 0.5, 0.75, 1])
    return ax


def plot_feature_importances(
    importances: pd.Series, *, max_features: int = 12, ax: Axes | None = None
) -> Axes:
    """Draw the `max_features` largest of `importances`, such as `Recipe.feature_importances_`.

    Each bar is a fraction of the total. The x axis label gives the fraction of the features not drawn.

    >>> from matplotlib.figure import Figure
    >>> ax = plot_feature_importances(pd.Series({"age": 0.2, "mass": 0.8}), ax=Figure().subplots())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['mass', 'age']
    """
    importances = pd.Series(importances)
    fractions = importances / (importances.sum() or 1)
    largest = fractions.nlargest(check_count("max_features", max_features))
    ax = _draw_bars(largest, get_axes(ax))
    xlabel = "feature importance"
    if omitted_count := len(fractions) - len(largest):
        omitted_fraction = max(fractions.sum() - largest.sum(), 0)
        xlabel += f" ({format_count(omitted_count, 'other')}: {omitted_fraction:.1%})"
    ax.set(xlabel=xlabel, xlim=(0, 1.18 * largest.max() or 1))
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return ax


def _draw_bars(fractions: pd.Series, ax: Axes) -> Axes:
    positions = range(len(fractions))
    bars = ax.barh(positions, fractions, 0.65, color=COLORS[0])
    ax.bar_label(bars, fmt="{:.1%}", padding=3)
    ax.set_yticks(positions, [format_label(name, 30) for name in fractions.index])
    ax.set_ylim(len(fractions) - 0.5, -0.5)
    ax.xaxis.set_major_formatter(format_percentage)
    sns.despine(ax=ax)
    return ax
