import matplotlib.pyplot as plt
import pytest


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each notebook in an empty directory, and close its figures afterwards."""
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")
