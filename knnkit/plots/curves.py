"""Line plots of a table's columns against its index."""

from collections.abc import Mapping

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator

from knnkit.plots.style import MARKERS, format_label, format_percentage, get_axes, get_class_style

K_AXIS_LABEL = "k, the number of neighbors"
_MAX_TICKS = 12


def plot_curves(
    table: pd.DataFrame,
    ylabel: str,
    *,
    log: str = "",
    percent: str = "y",
    levels: Mapping[str, float] | None = None,
    mark: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each column against the index, whose name labels the x axis. Lines skip missing values.

    Parameters
    ----------
    log, percent : {"", "x", "y", "xy"}
        The logarithmic axes, and the axes that show fractions as percentages.
    levels : dict, optional
        Maps a name to the height of a dashed horizontal line.
    mark : float, optional
        The position of a vertical line.

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> table = pd.DataFrame({"1-NN": [0.3, 0.2]}, pd.Index([10, 100], name="rows"))
    >>> plot_curves(table, "error", log="x", ax=Figure().subplots()).get_xlabel()
    'rows'
    """
    ax = get_axes(ax)
    for index, (name, column) in enumerate(table.items()):
        sns.lineplot(
            x=column.index,
            y=column.to_numpy(),
            label=format_label(name, 40),
            color=get_class_style(index)[0],
            marker=MARKERS[index % len(MARKERS)],
            estimator=None,
            ax=ax,
        )
    for name, level in (levels or {}).items():
        ax.axhline(level, color="0.3", linestyle="--", linewidth=1, label=format_label(name, 40))
    if mark is not None:
        ax.axvline(mark, color="0.85", linewidth=6, zorder=1)
    ax.set(xlabel=format_label(table.index.name or "", 60), ylabel=ylabel)
    ax.set(**{f"{axis_name}scale": "log" for axis_name in log})
    _set_ticks(ax, table.index, log, percent)
    ax.legend()
    ax.grid(color="0.92")
    ax.set_axisbelow(True)
    sns.despine(ax=ax)
    return ax


def plot_accuracy_by_k(scores: pd.DataFrame, *, hue: str = "weights", ax: Axes | None = None) -> Axes:
    """Draw a line for each value of the column `hue` in a result of `sweep`.

    Rows that differ only in other columns are averaged.
    """
    table = scores.pivot_table("accuracy", "k", hue, sort=False)
    return plot_curves(table.rename_axis(K_AXIS_LABEL), "accuracy", ax=ax)


def _set_ticks(ax: Axes, x_values: pd.Index, log: str, percent: str) -> None:
    for axis_name, axis in {"x": ax.xaxis, "y": ax.yaxis}.items():
        if axis_name in log:
            low, high = axis.get_view_interval()
            axis.set_major_locator(LogLocator(subs=[1, 2, 5] if high < 1000 * low else [1]))
        else:
            is_integer = axis_name == "x" and x_values.dtype.kind in "iu"
            axis.set_major_locator(MaxNLocator(7, integer=is_integer, steps=[1, 2, 5, 10], min_n_ticks=1))
        axis.set_major_formatter(format_percentage if axis_name in percent else "{x:,.10g}")
    ax.minorticks_off()
    if "x" in log and len(x_values) <= _MAX_TICKS:
        ax.set_xticks(x_values)
