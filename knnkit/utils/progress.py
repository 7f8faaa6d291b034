"""Progress bars and notices, on stderr or in a notebook cell. `KNNKIT_QUIET=1` disables both.

A notebook shows them only while the cell runs, so they are neither saved nor compared by nbval.
"""

import functools
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO
lazy import html

lazy from IPython.core.interactiveshell import InteractiveShell
lazy from IPython.display import DisplayHandle, display
lazy from tqdm import tqdm

BAR_DELAY_SECONDS = 1.0
UPDATE_INTERVAL_SECONDS = 0.15

type ProgressListener = Callable[[str, int, int], None]

_progress_listener: ContextVar[ProgressListener | None] = ContextVar("progress_listener", default=None)
_is_nested: ContextVar[bool] = ContextVar("is_nested", default=False)
# Not a ContextVar: the compile notice also comes from worker threads.
_notice_listeners: list[Callable[[str], None]] = []
_lock = threading.RLock()


def print_notice(message: str) -> None:
    """Show `message` once per stream or cell. Messages that differ only in their numbers count as one."""
    if _is_quiet():
        return
    with _lock:
        if _notice_listeners:
            _notice_listeners[-1](message)
        elif (shell := get_kernel_shell()) is not None:
            _get_cell_status(shell).add_notice(message)
        elif sys.stderr is not None:
            printed_keys = _get_printed_keys(sys.stderr)
            if (key := _make_notice_key(message)) not in printed_keys:
                printed_keys.add(key)
                print(message, file=sys.stderr, flush=True)


@contextmanager
def redirect_notices(listener: Callable[[str], None]) -> Iterator[None]:
    """Send the notices of all threads to `listener(message)`."""
    _notice_listeners.append(listener)
    try:
        yield
    finally:
        _notice_listeners.remove(listener)


@contextmanager
def redirect_progress(listener: ProgressListener) -> Iterator[None]:
    """Send this thread's progress to `listener(title, completed, total)` instead of a bar."""
    with _progress_listener.set(listener):
        yield


@contextmanager
def track_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield `advance(step_count)`. The outermost job shows a bar after `BAR_DELAY_SECONDS`."""
    is_outermost = not _is_nested.get()
    listener = _progress_listener.get()
    bar_start_time = time.monotonic() + BAR_DELAY_SECONDS
    completed = 0
    bar: tqdm | _CellBar | None = None

    def advance(step_count: int) -> None:
        nonlocal completed, bar
        completed += step_count
        if not is_outermost:
            return
        if listener is not None:
            listener(title, completed, total)
        elif bar is not None:
            bar.update(step_count)
        elif completed < total and time.monotonic() > bar_start_time:
            bar = _open_bar(title, completed, total)

    try:
        with _is_nested.set(True):
            yield advance
    finally:
        if bar is not None:
            bar.close()


def get_kernel_shell() -> InteractiveShell | None:
    """Return the IPython shell if this process is a Jupyter kernel, without importing IPython."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None


class _CellStatus:
    """The output that holds the running cell's notices and bars.

    It is created empty and filled by `update_display_data` messages, which nbval ignores. It is emptied
    when the cell ends: Jupyter's protocol cannot delete one output without deleting the cell's others.
    """

    def __init__(self, shell: InteractiveShell) -> None:
        self._handle: DisplayHandle | None = None
        self._lines: dict[object, str] = {}
        shell.events.register("post_execute", self._clear)

    def add_notice(self, message: str) -> None:
        if (key := _make_notice_key(message)) not in self._lines:
            self.set_line(key, html.escape(message))

    def set_line(self, key: object, markup: str) -> None:
        with _lock:
            self._lines[key] = markup
            if self._handle is None:
                self._handle = display({}, raw=True, display_id=True)
            lines = "".join(f"<div>{line}</div>" for line in self._lines.values())
            self._handle.update({"text/html": f'<div class="knn-progress">{lines}</div>'}, raw=True)

    def _clear(self) -> None:
        with _lock:
            if self._handle is not None:
                self._handle.update({}, raw=True)
            self._handle = None
            self._lines.clear()


class _CellBar:
    """A bar in a `_CellStatus`, with the methods of `tqdm` that `track_progress` calls."""

    def __init__(self, status: _CellStatus, title: str, completed: int, total: int) -> None:
        self._status = status
        self._title = html.escape(title)
        self._completed = completed
        self._total = total
        self._next_update_time = 0.0
        self.update(0)

    def update(self, step_count: int) -> None:
        self._completed += step_count
        if time.monotonic() >= self._next_update_time:
            self._next_update_time = time.monotonic() + UPDATE_INTERVAL_SECONDS
            fraction = min(self._completed / self._total, 1)
            bar = f'<progress value="{fraction:.3f}"></progress>'
            self._status.set_line(_CellBar, f"{self._title} {bar} {fraction:.0%}")

    def close(self) -> None:
        self._status.set_line(_CellBar, "")


def _open_bar(title: str, completed: int, total: int) -> tqdm | _CellBar | None:
    if _is_quiet() or threading.current_thread() is not threading.main_thread():
        return None
    if (shell := get_kernel_shell()) is not None:
        with _lock:
            return _CellBar(_get_cell_status(shell), title, completed, total)
    if sys.stderr is not None and sys.stderr.isatty():
        return tqdm(desc=title, total=total, initial=completed, leave=False)
    return None


def _is_quiet() -> bool:
    # The stderr of a kernel's child process, such as a joblib worker, would be saved as cell output.
    is_kernel_child = "JPY_PARENT_PID" in os.environ and get_kernel_shell() is None
    return is_kernel_child or bool(os.environ.get("KNNKIT_QUIET"))


def _make_notice_key(message: str) -> str:
    return re.sub(r"\d[\d,.]*", "#", message)


@functools.cache
def _get_printed_keys(stream: TextIO) -> set[str]:
    return set()


@functools.cache
def _get_cell_status(shell: InteractiveShell) -> _CellStatus:
    return _CellStatus(shell)
