"""The gain of each technique that `AutoKNN` evaluated, on one data set or on several."""

from collections.abc import Hashable, Mapping

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes

from knnkit.auto import AutoKNN, evidence_table
from knnkit.auto.evidence import HELPED, HURT, NO_EVIDENCE
from knnkit.plots.style import COLORS, format_label, get_axes

_VERDICT_STYLES = {HELPED: (COLORS[0], "^"), NO_EVIDENCE: ("0.5", "o"), HURT: (COLORS[3], "v")}
# The color scale is fixed, so that one large gain does not compress the others.
_MAX_COLORED_GAIN_POINTS = 10


def plot_evidence(model: AutoKNN, *, ax: Axes | None = None) -> Axes:
    """Draw each technique's gain with its 95% interval, for a fitted `AutoKNN`.

    >>> from matplotlib.figure import Figure
    >>> from knnkit.datasets import load_sample
    >>> plot_evidence(AutoKNN().fit(*load_sample("wine")), ax=Figure().subplots()).get_xlabel()
    'gain in accuracy, in points, with its 95% interval'
    """
    ax = get_axes(ax)
    evidence = model.evidence_.reset_index()
    for verdict, (color, marker) in _VERDICT_STYLES.items():
        effects = evidence[evidence.verdict == verdict]
        if len(effects):
            ax.hlines(effects.index, 100 * effects.gain_low, 100 * effects.gain_high, color=color, lw=2)
            ax.plot(100 * effects.gain, effects.index, marker, color=color, markersize=8, label=verdict)
    ax.axvline(0, color="0.3", linewidth=0.8, zorder=0)
    ax.set_yticks(evidence.index, [_format_effect_label(effect) for _, effect in evidence.iterrows()])
    ax.set(
        xlabel=f"gain in {model.scoring.replace('_', ' ')}, in points, with its 95% interval",
        ylabel="technique",
        ylim=(len(evidence) - 0.5, -0.5),
    )
    if evidence.verdict.isin(list(_VERDICT_STYLES)).any():
        ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(_VERDICT_STYLES), frameon=False)
    sns.despine(ax=ax)
    return ax


def plot_evidence_map(models: Mapping[Hashable, AutoKNN], *, ax: Axes | None = None) -> Axes:
    """Draw a heat map of technique against data set. `models` maps a name to a fitted `AutoKNN`.

    Every cell shows its gain. Only significant gains are colored.
    """
    ax = get_axes(ax)
    annotations = evidence_table(models)
    significant_gains = pd.DataFrame(
        [
            100 * model.evidence_.gain.where(model.evidence_.verdict.isin([HELPED, HURT]))
            for model in models.values()
        ]
    )
    sns.heatmap(
        significant_gains[annotations.columns].fillna(0).to_numpy(),
        annot=annotations.replace(" ", "\n", regex=True).to_numpy(),  # Two lines fit a narrow cell.
        fmt="",
        cmap="RdBu",
        vmin=-_MAX_COLORED_GAIN_POINTS,
        vmax=_MAX_COLORED_GAIN_POINTS,
        linewidths=1,
        xticklabels=annotations.columns.tolist(),
        yticklabels=[format_label(name, 28) for name in models],
        cbar_kws={"label": "significant gain, in points", "extend": "both"},
        ax=ax,
    )
    ax.set(xlabel="technique (▲ helped, ▼ hurt)", ylabel="data set")
    ax.set_xticklabels(annotations.columns, rotation=30, ha="right", rotation_mode="anchor")
    ax.tick_params(axis="y", rotation=0)
    return ax


def _format_effect_label(effect: pd.Series) -> str:
    if effect.verdict in _VERDICT_STYLES:
        return f"{effect.technique} ({effect.setting} vs {effect.against})"
    return f"{effect.technique} ({effect.verdict})"
