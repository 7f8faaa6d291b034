"""A panel's busy state, progress bar and error text."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import ipywidgets as widgets

from knnkit.utils.progress import UPDATE_INTERVAL_SECONDS, redirect_notices, redirect_progress
from knnkit.widgets.markup import make_element, make_note


class StatusBar(widgets.HTML):
    """Shows the running task's progress and notices. Empty when `panel` is idle."""

    def __init__(self, panel: widgets.Box) -> None:
        super().__init__()
        self.add_class("knn-status")
        self._panel = panel
        self._task = ""
        self._notice = ""
        self._fraction = 0.0
        self._next_update_time = 0.0

    @contextmanager
    def show_busy(self, task: str) -> Iterator[None]:
        """Dim the panel's results, and show the progress of the enclosed code."""
        # Before the panel has children it cannot be on screen, and the cell shows the progress.
        if self._task or not self._panel.children:
            yield
            return
        self._task = task
        self._notice = ""
        self._fraction = 0.0
        try:
            self._panel.add_class("knn-busy")
            self._render()
            with redirect_progress(self._set_progress), redirect_notices(self._set_notice):
                yield
        finally:
            self._task = ""
            self.value = ""
            self._panel.remove_class("knn-busy")

    def _set_progress(self, title: str, completed: int, total: int) -> None:
        self._fraction = completed / max(total, 1)
        if time.monotonic() >= self._next_update_time:
            self._render(title)

    def _set_notice(self, message: str) -> None:
        self._notice = message
        self._render()

    def _render(self, step: str = "") -> None:
        self._next_update_time = time.monotonic() + UPDATE_INTERVAL_SECONDS
        # Without a value the bar is animated, which takes processor time from the task.
        bar = make_element("progress", value=f"{self._fraction:.3f}")
        text = f"{self._task}: {step.lower()}" if step else self._task
        line = make_element("p", bar, f" {text}…")
        self.value = line + make_note(self._notice) if self._notice else line


def format_error(error: BaseException) -> str:
    """Return the text that a panel shows for `error`. Jupyter would send it only to the log console."""
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    if isinstance(error, MemoryError):
        return "These settings need more memory than is available."
    return str(error) if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
