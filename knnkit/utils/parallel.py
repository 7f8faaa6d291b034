"""Runs kernels on chunks of work in threads.

Numba's `parallel=True` aborts when two threads call it, and hangs after a fork. Here the calling thread
works too, so it receives Ctrl-C and reports progress between its chunks.
"""

import functools
import os
import threading
from collections.abc import Callable
from numbers import Integral
from queue import Empty, SimpleQueue

lazy import joblib

from knnkit.utils.progress import track_progress

_IDLE_TIMEOUT_SECONDS = 0.2


def get_thread_count(n_jobs: int | None = -1) -> int:
    """Return the thread count for `n_jobs`: -1 is every core, up to `OMP_NUM_THREADS`; -2 is one fewer."""
    if n_jobs is None:
        return 1
    if not isinstance(n_jobs, int | Integral) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a nonzero integer, got n_jobs={n_jobs!r}. Use -1 for every core.")
    if n_jobs > 0:
        return int(n_jobs)
    core_count = _count_cores()
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal() and int(limit):
        core_count = min(core_count, int(limit))
    return max(1, core_count + 1 + int(n_jobs))


@functools.cache
def _count_cores() -> int:
    return joblib.cpu_count()


class _WorkerPool:
    """Starts a thread for a task if none is idle. Idle threads exit, so none outlives a job for long."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._idle_workers = threading.Semaphore(0)

    def submit(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)
        if not self._idle_workers.acquire(blocking=False):
            threading.Thread(target=self._run_tasks, name="knnkit-worker", daemon=True).start()

    def _run_tasks(self) -> None:
        while True:
            try:
                self._tasks.get(timeout=_IDLE_TIMEOUT_SECONDS)()
            except Empty:
                if self._idle_workers.acquire(blocking=False):
                    return
            else:
                self._idle_workers.release()


_POOL = _WorkerPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.reset)  # A child process inherits no threads.


def map_chunks[Result](
    work: Callable[[int, int], Result], total: int, step: int, n_jobs: int | None = -1, title: str = "Working"
) -> list[Result]:
    """Return `work(start, stop)` for each chunk of `step` items of `range(total)`, in order.

    A chunk should take between a millisecond and a fraction of a second. `title` labels the progress bar.
    """
    step = max(1, step)
    if total <= step:
        return [work(0, total)] if total else []
    starts = range(0, total, step)
    pending_starts = iter(starts)
    lock = threading.Lock()
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    completions: SimpleQueue[None] = SimpleQueue()

    def run_chunks(advance: Callable[[int], None]) -> None:
        reported_count = 0
        try:
            while not errors:
                with lock:
                    start = next(pending_starts, None)
                if start is None:
                    return
                stop = min(start + step, total)
                results[start] = work(start, stop)
                advance(stop - reported_count)
                reported_count = stop
        except BaseException as error:
            errors.append(error)
        finally:
            completions.put(None)

    with track_progress(title, total) as advance:
        for _ in range(min(get_thread_count(n_jobs), len(starts)) - 1):
            _POOL.submit(functools.partial(run_chunks, lambda step_count: None))
        run_chunks(advance)
        # An error or Ctrl-C does not wait: the workers stop after their current chunk.
        while len(results) < len(starts) and not errors:
            completions.get()
    if errors:
        raise errors[0]
    return [results[start] for start in starts]
