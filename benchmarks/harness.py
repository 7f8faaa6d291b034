"""The types that a suite yields, the timer, and the data sets that suites share."""

import functools
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import knnkit
from knnkit.utils.arrays import Array, Matrix

MAX_REPEATS = 5
MAX_REPEAT_SECONDS = 2.0  # A job is repeated only while its total time is less than this.
MIN_REPEAT_SECONDS = 0.1  # A short job is repeated for at least this long, since its times vary more.
COOLDOWN_SECONDS = 0.15  # Lets the BLAS or OpenMP threads of the previous job stop spinning.

type Job = Callable[[], object]
# Takes our result and a peer's. A string means that the peer is inexact, and describes how.
type AgreementCheck = Callable[..., bool | str]


@dataclass
class Comparison:
    """Our job and its peers' jobs, to be timed in one run."""

    ours: Job
    peers: dict[str, Job]
    target: float | None = 2.0  # The smallest acceptable ratio of the fastest peer's time to ours.
    check_agreement: AgreementCheck | None = None
    warm_up: Job | None = None  # Loads our kernels, where running `ours` twice is too slow.


@dataclass
class Measurement:
    """A result that is not a comparison of times, such as memory or recall."""

    value: str
    target: str = ""
    is_met: bool = True


@dataclass
class ReportedTime:
    """The result of a job that timed itself, as in another process."""

    seconds: float
    result: object


# A suite is a module whose `generate_cases(data_directory)` yields a title and a setup function per case.
type Case = tuple[str, Callable[[], Comparison | Measurement]]


def measure_best_time[Result](job: Callable[[], Result]) -> tuple[float, Result]:
    """Return a job's shortest time in seconds over a few runs, and its result."""
    time.sleep(COOLDOWN_SECONDS)
    times: list[float] = []
    while sum(times) < (MAX_REPEAT_SECONDS if len(times) < MAX_REPEATS else MIN_REPEAT_SECONDS):
        start = time.perf_counter()
        result = job()
        if isinstance(result, ReportedTime):
            return result.seconds, result.result
        times.append(time.perf_counter() - start)
    return min(times), result


def measure_time_and_memory(job: Job) -> tuple[float, int]:
    """Run a job once, and return its time in seconds and the peak of its traced allocations in bytes."""
    tracemalloc.start()
    start_time = time.perf_counter()
    job()
    seconds = time.perf_counter() - start_time
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak_bytes


def format_seconds(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


@functools.lru_cache(maxsize=1)
def load_dataset(data_directory: Path, name: str, dense: bool = False) -> tuple[Matrix, Array, Matrix, Array]:
    """Return `(X_train, y_train, X_test, y_test)` of a public data set."""
    if name == "mnist":
        with np.load(data_directory / "mnist.npz") as arrays:
            return arrays["X_train"], arrays["y_train"], arrays["X_test"], arrays["y_test"]
    train, test = knnkit.read_split(*get_dataset_paths(data_directory, name))
    if dense:
        return train.X.toarray(), train.y, test.X.toarray(), test.y
    return train.X, train.y, test.X, test.y


def get_dataset_paths(data_directory: Path, name: str) -> list[Path]:
    """Return the paths of a data set's training file and test file."""
    return [data_directory / f"{name}.{part}.svm.gz" for part in ("train", "test")]
