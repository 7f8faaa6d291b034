import _thread
import io
import multiprocessing
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from knnkit import KNNClassifier
from knnkit.utils import progress
from knnkit.utils.parallel import get_thread_count, map_chunks

TIMEOUT_SECONDS = 120


@pytest.fixture(scope="module")
def prediction_job():
    """Return a fitted model, queries, and their predictions."""
    X, queries = np.random.default_rng(0).normal(size=(2, 5000, 30))
    model = KNNClassifier(n_jobs=2).fit(X, np.arange(5000) % 3)
    return model, queries, model.predict(queries)


def test_predict_is_thread_safe(prediction_job):
    model, queries, expected = prediction_job

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(model.predict, [queries] * 8)), [expected] * 8)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_predict_works_in_forked_process(prediction_job):
    model, queries, expected = prediction_job
    model.predict(queries)  # Leaves an idle worker thread, which the child does not inherit.

    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(model.predict, (queries,)).get(TIMEOUT_SECONDS), expected)


def test_map_chunks_stops_on_keyboard_interrupt(request):
    # A shell starts a background job with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    started_chunks = []

    def work(start, stop):
        started_chunks.append(start)
        if threading.current_thread() is threading.main_thread():
            _thread.interrupt_main()
        time.sleep(0.01)

    with pytest.raises(KeyboardInterrupt):
        map_chunks(work, 1000, 1, 2)
    assert len(started_chunks) < 500


def test_map_chunks_returns_results_in_order():
    assert map_chunks(lambda start, stop: (start, stop), 7, 3, 4) == [(0, 3), (3, 6), (6, 7)]


def test_map_chunks_raises_error_of_chunk():
    with pytest.raises(ZeroDivisionError):
        map_chunks(lambda start, stop: 1 / (start - 3), 7, 3, 4)


def test_map_chunks_runs_nested_chunks_concurrently():
    barrier = threading.Barrier(6, timeout=TIMEOUT_SECONDS)

    arrivals = map_chunks(lambda *_: map_chunks(lambda *_: barrier.wait(), 3, 1, 3), 2, 1, 2)

    assert sorted(arrivals[0] + arrivals[1]) == list(range(6))


def test_map_chunks_leaves_no_thread_after_idle_timeout():
    map_chunks(lambda start, stop: None, 4, 1, 4)

    workers = [thread for thread in threading.enumerate() if thread.name == "knnkit-worker"]
    for worker in workers:
        worker.join(TIMEOUT_SECONDS)
    assert not any(worker.is_alive() for worker in workers)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_map_chunks_shows_progress_only_in_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    monkeypatch.delenv("KNNKIT_QUIET", raising=False)

    map_chunks(lambda start, stop: time.sleep(0.02), 4, 1, 1, "Sleeping")

    assert ("Sleeping" in stream.getvalue()) == is_terminal


@pytest.mark.parametrize(("n_jobs", "expected"), [(-1, 1), (-9, 1), (None, 1), (3, 3)])
def test_get_thread_count_limits_negative_n_jobs_by_environment(n_jobs, expected, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    assert get_thread_count(n_jobs) == expected


def test_get_thread_count_rejects_zero():
    with pytest.raises(ValueError, match="n_jobs=0"):
        get_thread_count(0)
