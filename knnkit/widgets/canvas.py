"""A Matplotlib figure in an `Image` widget, which can redraw only the artists that change."""

import io
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import ipywidgets as widgets
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

# A figure of WIDTH CSS pixels is 6.4 inches wide, so 10-point text is still 10 pixels high in the
# 480 pixels that a 900-pixel window leaves beside the file browser.
WIDTH = 720
_CSS_PIXELS_PER_INCH = 112.5
PIXEL_RATIO = 4 / 3  # Image pixels per CSS pixel, for high-density screens.


class Canvas:
    """A figure whose size is in CSS pixels. It is not registered with pyplot, so it needs no closing."""

    def __init__(self, width: int, height: int) -> None:
        size = (width / _CSS_PIXELS_PER_INCH, height / _CSS_PIXELS_PER_INCH)
        self.figure = Figure(size, _CSS_PIXELS_PER_INCH * PIXEL_RATIO, facecolor="white")
        self._agg = FigureCanvasAgg(self.figure)
        self._animated_artists: Sequence[Artist] = ()
        self.widget = widgets.Image(format="png", width=width, layout={"max_width": "100%"})

    @property
    def png(self) -> bytes:
        return bytes(self.widget.value)

    @contextmanager
    def create_axes(self) -> Iterator[Axes]:
        """Clear the figure and yield an Axes. The next `cache_background` computes the layout."""
        self.figure.clear()
        self.figure.set_layout_engine("constrained")
        with _ignore_drawing_warnings():
            yield self.figure.subplots()

    def cache_background(self, animated_artists: Sequence[Artist] = ()) -> None:
        """Render and cache everything except `animated_artists`."""
        self._animated_artists = animated_artists
        for artist in animated_artists:
            artist.set_animated(True)
        with _ignore_drawing_warnings():
            self._agg.draw()
        self.figure.set_layout_engine("none")
        self._background = self._agg.copy_from_bbox(self.figure.bbox)

    def send_image(self) -> None:
        """Draw the animated artists over the cached background, and update the widget."""
        self._agg.restore_region(self._background)
        for artist in self._animated_artists:
            self.figure.draw_artist(artist)
        image = Image.fromarray(np.asarray(self._agg.buffer_rgba()))
        self.widget.value = encode_png(image.convert("RGB"))  # A quarter faster to encode than RGBA.


def encode_png(image: Image.Image) -> bytes:
    """Encode `image`, favoring speed over size."""
    file = io.BytesIO()
    image.save(file, "png", compress_level=1, compress_type=zlib.Z_RLE)
    return file.getvalue()


@contextmanager
def _ignore_drawing_warnings() -> Iterator[None]:
    # A class name in a script that the font lacks, or a very large legend, would warn at every redraw.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support|constrained_layout")
        yield
