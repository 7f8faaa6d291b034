import subprocess
import sys

import pytest

import knnkit


@pytest.mark.parametrize("name", [*knnkit.__all__, "datasets", "distributed", "plots", "widgets"])
def test_public_name_loads_on_first_use(name):
    assert getattr(knnkit, name).__name__.endswith(name)


def test_import_loads_no_slow_library():
    slow_libraries = {"numba", "matplotlib", "sklearn", "pandas"}
    code = f"import sys, knnkit, knnkit.cli; print({slow_libraries} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_help_works_without_dask():
    code = "import sys; sys.modules['distributed'] = None; import knnkit; help(knnkit)"
    assert b"class KNNClassifier" in subprocess.check_output([sys.executable, "-c", code])
