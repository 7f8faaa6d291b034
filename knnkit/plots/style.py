"""The colors, markers and label formatting that the plots share."""

from collections.abc import Sequence

import matplotlib.pyplot as plt
import seaborn as sns
from matplotlib.axes import Axes

type Color = tuple[float, float, float]

COLORS: list[Color] = sns.color_palette("colorblind")
MARKERS = "o^sDvP"


def get_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or pyplot's current Axes."""
    return plt.gca() if ax is None else ax


def get_class_style(class_index: int) -> tuple[Color, str]:
    """Return a class's color and marker. The marker changes each time the palette repeats."""
    cycle, color_index = divmod(class_index, len(COLORS))
    return COLORS[color_index], MARKERS[cycle % len(MARKERS)]


def format_label(name: object, max_length: int = 18) -> str:
    """Truncate `name` in the middle, and escape `$` so that Matplotlib does not parse it as math."""
    text = " ".join(str(name).split())
    if len(text) > max_length:
        suffix_length = (max_length - 1) // 2
        text = f"{text[: max_length // 2]}…{text[-suffix_length:]}"
    return text.replace("$", r"\$")


def format_distinct_labels(names: Sequence[object]) -> list[str]:
    """Apply `format_label`, with a larger `max_length` or a number prefix if two labels would be equal."""
    for max_length in (18, 26, 34):
        labels = [format_label(name, max_length) for name in names]
        if len(set(labels)) == len(names):
            return labels
    return [f"{number}: {format_label(name)}" for number, name in enumerate(names, 1)]


def format_percentage(fraction: float, tick_position: float | None = None) -> str:
    """Format a tick as a percentage, without trailing zeros."""
    return f"{round(100 * fraction, 6):g}%"
