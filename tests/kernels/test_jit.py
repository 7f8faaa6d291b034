"""Each test runs a copy of the package in new processes, since the cache matters only between processes."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import knnkit

CALLEE_SOURCE = """
from knnkit.kernels.jit import inlined

@inlined
def get_offset():
    return {offset}
"""
CALLER_SOURCE = """
import errno, os, pathlib, time
import numpy as np
from knnkit.callee import get_offset
from knnkit.kernels import jit
from knnkit.kernels.simd import load, reduce_min

@jit.kernel
def add_offset(values):
    return reduce_min(load(values, 0, 4)) + get_offset()

def write_partially(path, content, write_bytes=pathlib.Path.write_bytes):
    write_bytes(path, content[:100])
    raise OSError(errno.ENOSPC, "No space left on device")

def save_with_other_process(cache_files, key, overload, save=jit._CacheFiles.save):
    pathlib.Path(f"{os.getpid()}.ready").touch()
    deadline = time.monotonic() + 120
    while len(list(pathlib.Path().glob("*.ready"))) < 2 and time.monotonic() < deadline:
        time.sleep(0.01)
    save(cache_files, key, overload)

if "FULL_DISK" in os.environ:
    pathlib.Path.write_bytes = write_partially
if "SYNCHRONIZE" in os.environ:
    jit._CacheFiles.save = save_with_other_process
length = int(os.environ.get("LENGTH", 4))
print(*(add_offset(np.ones(8, dtype)[:length]) for dtype in os.environ.get("DTYPES", "f8").split()))
"""


@pytest.fixture
def package_directory(tmp_path):
    directory = tmp_path / "knnkit"
    for name in "kernels", "utils":
        source = Path(knnkit.__file__).parent / name
        shutil.copytree(source, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    (directory / "__init__.py").touch()
    (directory / "callee.py").write_text(CALLEE_SOURCE.format(offset=1))
    (directory / "caller.py").write_text(CALLER_SOURCE)
    return directory


def run_caller(package_directory, **variables):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "KNNKIT_"))
    }
    command = [sys.executable, "-B", "-m", "knnkit.caller"]
    return subprocess.run(
        command, cwd=package_directory.parent, env=environment | variables, capture_output=True, text=True
    )


def get_outcome(process):
    """Return a process's output, and whether it compiled."""
    assert process.returncode == 0, process.stderr
    return process.stdout.strip(), "compiling" in process.stderr


def test_cache_is_reused_until_imported_file_changes(package_directory):
    assert get_outcome(run_caller(package_directory)) == ("2.0", True)
    assert get_outcome(run_caller(package_directory)) == ("2.0", False)

    (package_directory / "callee.py").write_text(CALLEE_SOURCE.format(offset=2))

    assert get_outcome(run_caller(package_directory)) == ("3.0", True)


def test_cache_replaces_truncated_files(package_directory):
    run_caller(package_directory, DTYPES="f4 f8")
    first_file, second_file = package_directory.rglob("*.nbc")
    os.truncate(first_file, 0)
    os.truncate(second_file, second_file.stat().st_size // 2)

    assert get_outcome(run_caller(package_directory, DTYPES="f4 f8")) == ("2.0 2.0", True)
    assert get_outcome(run_caller(package_directory, DTYPES="f4 f8")) == ("2.0 2.0", False)


def test_cache_is_not_stale_after_failed_write(package_directory):
    run_caller(package_directory)
    cache_files = set(package_directory.glob("__pycache__/*"))
    (package_directory / "callee.py").write_text(CALLEE_SOURCE.format(offset=2))

    assert get_outcome(run_caller(package_directory, FULL_DISK="1")) == ("3.0", True)
    assert set(package_directory.glob("__pycache__/*")) == cache_files
    assert get_outcome(run_caller(package_directory)) == ("3.0", True)


def test_cache_keeps_dtypes_that_two_processes_write_at_once(package_directory):
    with ThreadPoolExecutor(2) as pool:
        jobs = [
            pool.submit(run_caller, package_directory, DTYPES=dtype, SYNCHRONIZE="1")
            for dtype in ("f4", "f8")
        ]

    assert [get_outcome(job.result()) for job in jobs] == [("2.0", True)] * 2
    assert get_outcome(run_caller(package_directory, DTYPES="f4 f8")) == ("2.0 2.0", False)


def test_kernel_runs_without_writable_cache_directory(package_directory):
    blocked_path = package_directory / "__pycache__"
    blocked_path.touch()  # A file with the directory's name stops even the superuser.

    process = run_caller(package_directory, HOME=str(blocked_path), XDG_CACHE_HOME=str(blocked_path))

    assert get_outcome(process) == ("2.0", True)
    assert sys.platform == "win32" or "NUMBA_CACHE_DIR" in process.stderr


def test_vector_load_checks_bounds_if_enabled(package_directory):
    assert "IndexError" in run_caller(package_directory, NUMBA_BOUNDSCHECK="1", LENGTH="3").stderr
