"""Two single-threaded Dask workers against one process with two threads, and the costs in docs/dask.md."""

import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
from distributed import wait

from benchmarks.harness import Case, Measurement, format_seconds, measure_best_time, measure_time_and_memory
from knnkit import KNNClassifier, write_libsvm
from knnkit.distributed import DaskKNNClassifier, connect

ROW_COUNT = 1_000_000
CHUNK_ROW_COUNT = 125_000
COLUMN_COUNT = 32
QUERY_COUNT = 10_000
K = 10
MAX_TIME_RATIO = 1.3
ROUND_COUNT = 3
MEMORY_POLL_INTERVAL_SECONDS = 0.02

connect_two_workers = partial(connect, "local", n_workers=2, threads_per_worker=1)


def generate_cases(data_directory: Path) -> Iterator[Case]:
    for column_count in COLUMN_COUNT, 4:
        title = f"Dask, {ROW_COUNT:,} × {column_count}, {QUERY_COUNT:,} queries: fit and predict"
        yield title, partial(measure_cluster_overhead, column_count)
    yield "Dask, the client's peak allocations", measure_client_memory
    yield f"Dask, a worker's costs per million rows of {COLUMN_COUNT} columns", measure_worker_costs


def make_data(row_count: int, column_count: int = COLUMN_COUNT) -> tuple[da.Array, da.Array, np.ndarray]:
    """Return Gaussian training rows and labels that the workers generate, and local queries."""
    X = da.random.default_rng(0).standard_normal((row_count, column_count), chunks=(CHUNK_ROW_COUNT, -1))
    queries = np.random.default_rng(1).standard_normal((QUERY_COUNT, column_count))
    return X, X[:, :4].argmax(axis=1), queries


def measure_cluster_overhead(column_count: int) -> Measurement:
    """Both sides start with the rows in memory. They alternate, so that background load affects both."""
    X, y, queries = make_data(ROW_COUNT, column_count)
    rows, labels = da.compute(X, y)
    with connect_two_workers() as client:
        arrays = client.persist([X, y])
        wait(arrays)
        jobs = (
            lambda: KNNClassifier(K, n_jobs=2).fit(rows, labels).predict(queries),
            lambda: DaskKNNClassifier(K).fit(*arrays).predict(queries),
        )
        assert np.array_equal(*(job() for job in jobs)), "The cluster's predictions differ."
        times = [[measure_best_time(job)[0] for job in jobs] for _ in range(ROUND_COUNT)]
    process_seconds, cluster_seconds = np.min(times, axis=0)
    ratio = cluster_seconds / process_seconds
    return Measurement(
        f"two workers {format_seconds(cluster_seconds)}, one process {format_seconds(process_seconds)}: "
        f"{ratio:.2f} times as long",
        f"at most {MAX_TIME_RATIO}",
        ratio <= MAX_TIME_RATIO,
    )


def measure_client_peak_bytes(row_count: int) -> int:
    X, y, queries = make_data(row_count)
    model = DaskKNNClassifier(K, normalize="std")
    return measure_time_and_memory(lambda: model.fit(X, y).predict(queries[:2000]))[1]


def measure_client_memory() -> Measurement:
    """The scheduler runs in the client's process, so it is included."""
    small_row_count = ROW_COUNT // 4
    large_row_count = 2 * ROW_COUNT
    peak_bytes = {}
    with connect_two_workers():
        for row_count in (
            small_row_count,
            small_row_count,
            large_row_count,
        ):  # The first run loads the kernels.
            peak_bytes[row_count] = measure_client_peak_bytes(row_count)
    value = ", ".join(f"{peak / 1e6:.1f} MB for {row_count:,} rows" for row_count, peak in peak_bytes.items())
    added_data_bytes = (large_row_count - small_row_count) * COLUMN_COUNT * 8
    added_peak_bytes = peak_bytes[large_row_count] - peak_bytes[small_row_count]
    return Measurement(value, "no growth", added_peak_bytes < added_data_bytes / 200)


def measure_worker_costs() -> Measurement:
    """One single-threaded worker reads, scales and indexes LIBSVM files, and then searches their rows."""
    X, y, queries = make_data(ROW_COUNT)
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"train-{index}.svm") for index in range(X.numblocks[0])]
        for path, rows, labels in zip(paths, X.round(4).blocks, y.blocks, strict=True):
            write_libsvm(path, *da.compute(rows, labels))
        with connect("local", n_workers=1, threads_per_worker=1) as client:
            model = DaskKNNClassifier(K, normalize="std")
            model.fit(paths[0]).predict(queries[:100])
            with record_resident_bytes(*client.run(os.getpid).values()) as resident_bytes:
                fit_seconds, _ = measure_best_time(lambda: model.fit(paths))
                search_seconds, _ = measure_best_time(lambda: model.predict(queries))
            counts = model.count_neighbors(queries[:1000])
    bytes_per_query = sum(np.asarray(field).nbytes for field in counts) / 1000
    return Measurement(
        f"fit from files {format_seconds(fit_seconds)}; memory {max(resident_bytes) / 1e9:.2f} GB at "
        f"the peak and {resident_bytes[-1] / 1e9:.2f} GB after; "
        f"{format_seconds(search_seconds / QUERY_COUNT)} and {bytes_per_query:.0f} bytes per query"
    )


@contextmanager
def record_resident_bytes(pid: int) -> Iterator[list[int]]:
    """Yield a list to which a thread appends samples of the process's resident size."""
    samples = []
    stop_event = threading.Event()
    process = psutil.Process(pid)

    def poll_memory() -> None:
        while not stop_event.wait(MEMORY_POLL_INTERVAL_SECONDS):
            samples.append(process.memory_info().rss)

    threading.Thread(target=poll_memory).start()
    try:
        yield samples
    finally:
        stop_event.set()
