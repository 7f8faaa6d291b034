import threading
import time
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import pytest

from knnkit.distributed import DaskKNNClassifier
from knnkit.distributed.waiting import PAUSE_TIMEOUT_KEY

X = da.from_array(np.arange(8.0).reshape(4, 2), (2, 2))
LABELS = ["a", "a", "b", "b"]
STATUS_TIMEOUT_SECONDS = 60


def set_pause_fraction(client, workers, fraction, expected_status):
    def set_on_worker(dask_worker):
        dask_worker.memory_manager.memory_pause_fraction = fraction

    client.run(set_on_worker, workers=workers)
    deadline = time.monotonic() + STATUS_TIMEOUT_SECONDS
    while {client.scheduler_info(-1)["workers"][worker]["status"] for worker in workers} != {expected_status}:
        assert time.monotonic() < deadline, f"{workers} did not reach the status {expected_status!r}."
        time.sleep(0.02)


@contextmanager
def pause_workers(client, workers):
    """Lower the workers' memory threshold until Dask's own monitor pauses them."""
    set_pause_fraction(client, workers, 1e-9, "paused")
    try:
        yield
    finally:
        set_pause_fraction(client, workers, 0.8, "running")


@pytest.fixture(autouse=True)
def enable_notices(monkeypatch):
    monkeypatch.delenv("KNNKIT_QUIET", raising=False)


def test_predict_reports_paused_worker_and_times_out(client, capsys):
    model = DaskKNNClassifier(1).fit(X, LABELS)
    worker = min(client.nthreads())

    with (
        pause_workers(client, [worker]),
        dask.config.set({PAUSE_TIMEOUT_KEY: "0.3s"}),
        pytest.raises(TimeoutError, match=rf"{worker}.* 0\.3 s.*memory_limit"),
    ):
        model.predict([[0, 0]])

    assert capsys.readouterr().err.count(f"{worker} is paused") == 1


def test_predict_continues_when_paused_worker_resumes(client):
    model = DaskKNNClassifier(1).fit(X, LABELS)
    workers = [min(client.nthreads())]
    resume = threading.Timer(0.6, set_pause_fraction, (client, workers, 0.8, "running"))

    with pause_workers(client, workers):
        resume.start()
        predictions = model.predict([[0, 0], [9, 9]])
        resume.join()

    assert predictions.tolist() == ["a", "b"]


def test_fit_avoids_paused_worker(client):
    with pause_workers(client, [min(client.nthreads())]), dask.config.set({PAUSE_TIMEOUT_KEY: "0.3s"}):
        predictions = DaskKNNClassifier(1).fit(X, LABELS).predict([[0, 0], [9, 9]])

    assert predictions.tolist() == ["a", "b"]


def test_fit_times_out_when_all_workers_are_paused(client):
    with (
        pause_workers(client, list(client.nthreads())),
        dask.config.set({PAUSE_TIMEOUT_KEY: "0.3s"}),
        pytest.raises(TimeoutError, match=PAUSE_TIMEOUT_KEY),
    ):
        DaskKNNClassifier(1).fit(X, LABELS)
