"""Keeps a static image of a panel in the notebook, for reading without the kernel.

A displayed panel is three outputs:

1. The live widget.
2. A constant style sheet that shows the widget if it is alive, and the snapshot otherwise. Its plain text
   is the result at the time of display, which is what nbval compares.
3. The snapshot, updated after each change. It is a PNG, text included, because nbval compares every
   other format, and a rerun cannot reproduce the user's slider moves.
"""

import asyncio
import base64
import functools
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import ipywidgets as widgets
from IPython.display import DisplayHandle, display
from matplotlib import font_manager
from PIL import Image, ImageDraw, ImageFont

from knnkit.utils.progress import get_kernel_shell
from knnkit.widgets.canvas import PIXEL_RATIO, WIDTH

UPDATE_DELAY_SECONDS = 0.5  # Longer than the pauses in a drag, which a snapshot would delay.

_MIN_WIDTH = round(WIDTH * PIXEL_RATIO)
_MARGIN = 12
_FONT_SIZE = 20
_LINE_HEIGHT = 29
# nbval compares this string, so changing it invalidates users' stored outputs.
_SWITCH_STYLE = (
    '<style class="knn-switch">'
    ".jp-OutputArea-child:has(+ * .knn-switch):not(:has(.knn-panel)),"
    ".jp-OutputArea-child:has(.knn-switch),"
    ".jp-OutputArea-child:has(.knn-panel) + :has(.knn-switch) + *"
    "{display: none !important}</style>"
)


class Snapshot(NamedTuple):
    """A bold heading, paragraphs, a PNG (empty if there is none) and paragraphs under it."""

    heading: str
    paragraphs: Sequence[str]
    png: bytes
    footer: Sequence[str] = ()


class SnapshotPanel(widgets.VBox):
    """A panel that stays readable in a saved notebook. Subclasses report changes by `_schedule_snapshot`."""

    def __init__(self) -> None:
        super().__init__()
        self.add_class("knn-panel")
        self._display_handle: DisplayHandle | None = None
        self._pending_update: asyncio.TimerHandle | None = None

    def _format_result(self) -> str:
        """Return the current result as text that is equal in every run on the same data."""
        raise NotImplementedError

    def _make_snapshot(self) -> Snapshot:
        raise NotImplementedError

    def _schedule_snapshot(self) -> None:
        if self._display_handle is None:
            return
        if self._pending_update is not None:
            self._pending_update.cancel()
        with suppress(RuntimeError):  # A thread that the user started has no event loop.
            loop = asyncio.get_running_loop()
            self._pending_update = loop.call_later(UPDATE_DELAY_SECONDS, self._flush_snapshot)

    def _flush_snapshot(self, cell_result: object = None) -> None:
        if self._pending_update is not None and self._display_handle is not None:
            self._pending_update.cancel()
            self._pending_update = None
            data, metadata = render_snapshot(self._make_snapshot())
            self._display_handle.update(data, metadata=metadata, raw=True)

    def _ipython_display_(self) -> None:
        shell = get_kernel_shell()
        if shell is None:
            print(self._format_result())
            return
        if self._display_handle is None:
            self._display_handle = DisplayHandle()
            # A batch run can end before the timer fires.
            shell.events.register("post_run_cell", self._flush_snapshot)
        data, metadata = render_snapshot(self._make_snapshot())
        display(self._repr_mimebundle_() | {"text/plain": ""}, raw=True)
        display({"text/html": _SWITCH_STYLE, "text/plain": self._format_result()}, raw=True)
        self._display_handle.display(data, metadata=metadata, raw=True)


def render_snapshot(snapshot: Snapshot) -> tuple[dict[str, str], dict[str, dict[str, object]]]:
    """Return the data and metadata of a Jupyter output."""
    figure = Image.open(io.BytesIO(snapshot.png)) if snapshot.png else Image.new("RGB", (0, 0))
    width = max(figure.width, _MIN_WIDTH) + 2 * _MARGIN
    blocks = [
        _render_text([snapshot.heading], "bold", width),
        _render_text(snapshot.paragraphs, "normal", width),
        figure,
        _render_text(snapshot.footer, "normal", width),
    ]
    image = Image.new("RGB", (width, sum(block.height + _MARGIN for block in blocks) + _MARGIN), "white")
    top = _MARGIN
    for block in blocks:
        image.paste(block, (_MARGIN, top))
        top += block.height + _MARGIN
    file = io.BytesIO()
    image.save(file, "png", compress_level=3)
    text = "\n".join([snapshot.heading, *snapshot.paragraphs, *snapshot.footer])
    return (
        {"image/png": base64.b64encode(file.getvalue()).decode()},
        {"image/png": {"width": round(width / PIXEL_RATIO), "alt": text}},
    )


def _render_text(paragraphs: Sequence[str], weight: str, width: int) -> Image.Image:
    font = _load_font(weight)
    lines = [line for paragraph in paragraphs for line in _wrap_text(paragraph, font, width - 2 * _MARGIN)]
    image = Image.new("L", (width, len(lines) * _LINE_HEIGHT), "white")
    for index, line in enumerate(lines):
        ImageDraw.Draw(image).text((0, index * _LINE_HEIGHT), line, "black", font)
    return image


def _wrap_text(text: str, font: ImageFont.FreeTypeFont, width: int) -> Iterator[str]:
    line = ""
    for word in text.split():
        if line and font.getlength(line + word) > width:
            yield line
            line = ""
        line += word + " "
    if line:
        yield line


@functools.cache
def _load_font(weight: str) -> ImageFont.FreeTypeFont:
    path = font_manager.findfont(font_manager.FontProperties("DejaVu Sans", weight=weight))
    return ImageFont.truetype(path, _FONT_SIZE, layout_engine=ImageFont.Layout.BASIC)
