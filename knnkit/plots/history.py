"""The `history_` of an `OutlierPruner` and of a `ForwardSelector`."""

import math

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from knnkit.plots.style import COLORS, format_label, get_axes

MAX_STEP_LABELS = 16
MAX_ROUND_LABELS = 8


def plot_rounds(history: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw an `OutlierPruner`'s `history_`: a stacked bar of the rows in each round, and their accuracy.

    >>> from matplotlib.figure import Figure
    >>> history = pd.DataFrame({"round": [1], "rows": [10], "accuracy": [0.7], "wrong": [3], "removed": [2]})
    >>> [int(bar.get_height()) for bar in plot_rounds(history, ax=Figure().subplots()).patches]
    [7, 1, 2]
    """
    ax = get_axes(ax)
    segments = {
        "correct": (history["rows"] - history["wrong"], COLORS[0]),
        "wrong, kept": (history["wrong"] - history["removed"], COLORS[8]),
        "wrong, removed": (history["removed"], COLORS[3]),
    }
    bottom = 0
    for name, (counts, color) in segments.items():
        ax.bar(history["round"], counts, 0.7, bottom, color=color, label=name)
        bottom = bottom + counts
    stride = math.ceil(len(history) / MAX_ROUND_LABELS)
    labeled = history.iloc[(len(history) - 1) % stride :: stride]  # Always includes the last round.
    for round_number, row_count, accuracy in labeled[["round", "rows", "accuracy"]].to_numpy():
        ax.text(round_number, row_count, f"{accuracy:.1%}", ha="center", va="bottom")
    ax.set(xlabel="round, with its accuracy on top", ylabel="rows", xticks=labeled["round"])
    ax.set(xlim=(0.4, max(len(history), 4) + 0.6), ylim=(0, 1.1 * history["rows"].max()))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, reverse=True)
    sns.despine(ax=ax)
    return ax


def plot_selection(history: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw a `ForwardSelector`'s `history_` from the top down: each step's score and standard error.

    With more than `MAX_STEP_LABELS` steps, every n-th step is labeled, with its number.

    >>> from matplotlib.figure import Figure
    >>> step = {"action": "add", "column": "age", "score": 0.8, "standard_error": 0.1, "kept": True}
    >>> plot_selection(pd.DataFrame([step]), ax=Figure().subplots()).get_yticklabels()[0].get_text()
    '+ age'
    """
    ax = get_axes(ax)
    steps = history.reset_index(drop=True)
    stride = math.ceil(len(steps) / MAX_STEP_LABELS)
    ax.plot(steps["score"], steps.index, color="0.85", zorder=1)
    for is_kept, name, color, marker in [(True, "kept", COLORS[0], "o"), (False, "not kept", COLORS[1], "X")]:
        subset = steps[steps["kept"] == is_kept]
        if len(subset):
            ax.errorbar(
                subset["score"].to_numpy(),
                subset.index,
                xerr=subset["standard_error"].to_numpy(),
                fmt=marker,
                markersize=6 if stride == 1 else 3,
                color=color,
                label=name,
            )
    labels = []
    for step in steps[::stride].itertuples():
        sign = "−" if step.action == "remove" else "+"
        prefix = f"step {step.Index + 1}: " if stride > 1 else ""
        labels.append(f"{prefix}{sign} {format_label(step.column, 30)}")
    ax.set_yticks(steps.index[::stride], labels)
    ax.set(xlabel="the selector's own score, ± one standard error", ylim=(len(steps) - 0.5, -0.5))
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    ax.legend(loc="lower left")
    sns.despine(ax=ax)
    return ax
