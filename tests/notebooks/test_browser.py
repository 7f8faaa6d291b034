"""A copy of the first notebook, used in JupyterLab and then run as a regression test."""

import nbformat
import pytest

from knnkit import load
from tests import lab
from tests.notebooks import helpers

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A server whose kernels start with an empty compile cache. nbval then finds it filled."""
    lab.require_browser()
    expect.set_options(timeout=lab.TIMEOUT_SECONDS * 1000)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        with lab.start_lab() as server:
            yield server


@pytest.fixture(scope="module")
def saved_path(server):
    """The notebook after Run All, a change of k to 6, and saving both the model and the notebook."""
    path = server.directory / "mine.ipynb"
    helpers.write_untidy_table(server.directory / "mine.csv", 40)
    nbformat.write(helpers.read_notebook(1, FILE="mine.csv", LABEL="species"), path)
    with server.open_notebook(path.name) as page:
        lab.run_all(page)
        panel = page.locator(".knn-panel")
        lab.get_slider(panel, "k").press("ArrowRight")
        expect(panel.locator(".knn-headline")).to_contain_text("6-NN")
        saving_cell = page.locator(".jp-CodeCell", has_text="save(model")
        saving_cell.locator(".cm-content").press("Control+Enter")
        expect(saving_cell.locator(".jp-OutputArea")).to_contain_text("6-NN")
        lab.wait_until_idle(page)
        lab.save_notebook(page)
    return path


def test_saved_notebook_holds_no_compile_notice(saved_path):
    assert "compiling" not in str([cell.get("outputs") for cell in nbformat.read(saved_path, 4).cells])


def test_nbval_passes_and_keeps_saved_model(saved_path):
    result = lab.run_nbval(saved_path)

    assert result.returncode == 0, result.stdout
    assert load(saved_path.with_name("model.knn")).n_neighbors == 6


def test_nbval_fails_after_change_of_data(saved_path, tmp_path):
    helpers.write_untidy_table(tmp_path / "mine.csv", 40, seed=1)

    result = lab.run_nbval(saved_path.copy_into(tmp_path))

    assert result.returncode == 1
    assert "mismatch 'text/plain'" in result.stdout
