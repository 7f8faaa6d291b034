"""Waits for tasks, and reports a worker that is paused at its memory limit, where no task starts."""

import contextlib
import time
from collections.abc import Collection

import dask
from dask.utils import parse_timedelta
from distributed import Client, Future, wait

from knnkit.utils.progress import print_notice

POLL_INTERVAL_SECONDS = 0.25
PAUSE_TIMEOUT_KEY = "knnkit.pause-timeout"
_DEFAULT_PAUSE_TIMEOUT = "30s"


class PauseMonitor:
    """Measures how long paused workers have blocked one call."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._timeout_seconds = parse_timedelta(dask.config.get(PAUSE_TIMEOUT_KEY, _DEFAULT_PAUSE_TIMEOUT))
        self._pause_start: float | None = None
        self._last_message = ""

    def reset(self) -> None:
        """Record progress, which restarts the timeout."""
        self._pause_start = None

    def check_workers(self, required_workers: Collection[str] = ()) -> None:
        """Print a notice when a paused worker blocks the call, and raise TimeoutError if that lasts."""
        workers = _get_workers(self._client)
        if not workers:
            self._notify_once("waiting for a worker to join the cluster.")
        worker = self._find_blocking_worker(workers, required_workers)
        if worker is None:
            self.reset()
            return
        if self._pause_start is None:
            self._pause_start = time.monotonic()
        self._notify_once(
            f"worker {worker} is paused at its memory limit. "
            f"Waiting up to {self._timeout_seconds:g} s for it to resume."
        )
        if time.monotonic() - self._pause_start > self._timeout_seconds:
            raise TimeoutError(
                f"Worker {worker} was paused at its memory limit for over {self._timeout_seconds:g} s "
                f"(the Dask setting {PAUSE_TIMEOUT_KEY!r}). Raise the workers' memory_limit or add workers, "
                "and fit again."
            )

    def _notify_once(self, message: str) -> None:
        if message != self._last_message:
            self._last_message = message
            print_notice(f"knnkit: {message}")

    def _find_blocking_worker(
        self, workers: dict[str, dict], required_workers: Collection[str]
    ) -> str | None:
        paused = [address for address, state in workers.items() if state["status"] == "paused"]
        if not paused:
            return None
        assigned_tasks = self._client.processing(paused)
        for address in paused:
            is_needed = address in required_workers or assigned_tasks[address] or len(paused) == len(workers)
            # A pause does not stop a running task, which may free the memory when it ends.
            if is_needed and not workers[address]["metrics"].get("task_counts", {}).get("executing"):
                return address
        return None


def get_thread_counts(client: Client) -> dict[str, int]:
    """Return the number of threads of each worker that is not paused, by address."""
    workers = _get_workers(client)
    return {address: state["nthreads"] for address, state in workers.items() if state["status"] == "running"}


def wait_for_worker(client: Client) -> None:
    """Wait until the cluster has a worker that is not paused, under a `PauseMonitor`."""
    monitor = PauseMonitor(client)
    while not get_thread_counts(client):
        monitor.check_workers()
        time.sleep(POLL_INTERVAL_SECONDS)


def wait_for_tasks(client: Client, tasks: list[Future]) -> None:
    """Wait until every task has finished or failed, under a `PauseMonitor`."""
    monitor = PauseMonitor(client)
    while True:
        with contextlib.suppress(TimeoutError):
            wait(tasks, POLL_INTERVAL_SECONDS)
            return
        monitor.check_workers()


def gather_results(client: Client, tasks: list[Future]) -> list:
    """Return the tasks' results, or raise the error of one that failed, under a `PauseMonitor`."""
    wait_for_tasks(client, tasks)
    return client.gather(tasks)


def _get_workers(client: Client) -> dict[str, dict]:
    return client.scheduler_info(n_workers=-1)["workers"]
