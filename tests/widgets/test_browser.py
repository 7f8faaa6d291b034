"""What a user does in JupyterLab. The tests share one server, and most share one running notebook."""

import io
import re
import time
from contextlib import contextmanager
from types import SimpleNamespace

import nbformat
import numpy as np
import pandas as pd
import pytest
from nbconvert import HTMLExporter
from PIL import Image

from tests import lab

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect

SETUP_CELL = """\
import os, threading, time
import numpy as np
from ipywidgets import IntSlider
from knnkit import Bootstrapper
from knnkit.utils.progress import print_notice, track_progress
from knnkit.widgets import workbench
from knnkit.widgets.explorer import Explorer

def wait_for_test():
    with track_progress("Waiting", 10_000) as advance:
        while os.path.exists("blocked"):
            time.sleep(0.05)
            advance(1)

def fit_slowly(self, X, y):
    wait_for_test()
    self.sample_indices_ = np.arange(len(y))
    return X, y

Bootstrapper.fit_resample = fit_slowly
for _ in range(30):
    threading.Thread(target=print_notice, args=["knnkit: compiling."]).start()
wait_for_test()
print("ready")"""
EXPLORER_CELL = """\
def draw(ax, power):
    wait_for_test()
    ax.plot([0, 1, 2**power])
    return {"last": 2**power}

Explorer(draw, power=IntSlider(1, min=1, max=9))"""
WORKBENCH_CELL = 'workbench("birds.csv", label="species")'
GET_PIXELS = """async image => {
    await image.decode();
    const canvas = Object.assign(document.createElement('canvas'), {width: 720, height: 340});
    canvas.getContext('2d').drawImage(image, 0, 0, 720, 340);
    return canvas.toDataURL();
}"""
GET_HEADLINE_OFFSET = """panel => Math.round(
    panel.querySelector('.knn-headline').getBoundingClientRect().top - panel.getBoundingClientRect().top)"""
GET_CLIPPED_LABELS = """panel => [...panel.querySelectorAll('.lm-TabBar-tabLabel, button, label')]
    .filter(node => node.offsetParent && (node.scrollWidth > node.clientWidth
        || node.getBoundingClientRect().right > panel.getBoundingClientRect().right + 1))
    .map(node => node.textContent)"""


def write_table(path, seed):
    rng = np.random.default_rng(seed)
    is_tern = rng.random(90) < 0.4
    table = pd.DataFrame({"wing": rng.normal(is_tern * 1.5), "mass": rng.normal(is_tern * 50, 100)})
    table.assign(species=np.where(is_tern, "tern", "gull")).round(2).to_csv(path, index=False)


def get_snapshot_text(path, cell_index):
    return nbformat.read(path, 4).cells[cell_index].outputs[-1].metadata["image/png"]["alt"]


def save_until_snapshot_contains(page, path, text):
    """Save repeatedly, because the workbench's snapshot follows a change after a delay."""
    deadline = time.monotonic() + lab.TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        page.wait_for_timeout(1000)
        lab.save_notebook(page)
        if text in get_snapshot_text(path, 2):
            return
    pytest.fail(f"The saved snapshot lacks {text!r}: {get_snapshot_text(path, 2)}")


def press_slider(panel, label, key="ArrowRight"):
    lab.get_slider(panel, label).press(key)


@pytest.fixture(scope="module")
def server():
    lab.require_browser()
    expect.set_options(timeout=lab.TIMEOUT_SECONDS * 1000)
    with lab.start_lab() as server:
        write_table(server.directory / "birds.csv", 0)
        yield server


@contextmanager
def open_and_run(server, path):
    """Yield a notebook after Run All in a 900-pixel window, with the progress text seen during the run."""
    lab.write_notebook(path, SETUP_CELL, EXPLORER_CELL, WORKBENCH_CELL)
    blocker = server.directory / "blocked"
    blocker.touch()
    with server.open_notebook(path.name, width=900, height=2400) as page:
        lab.click_menu(page, "Run", "Run All Cells")
        progress_text = page.locator(".knn-progress:has(progress)").inner_text()
        blocker.unlink()
        lab.wait_until_finished(page)
        assert page.locator(".jp-OutputArea .ansi-red-fg").count() == 0, page.inner_text(".jp-Notebook")
        panels = page.locator(".knn-panel")
        panels.nth(1).locator("img").first.wait_for()  # Widgets render after their cell has finished.
        yield SimpleNamespace(
            page=page,
            blocker=blocker,
            progress_text=progress_text,
            explorer=panels.nth(0),
            bench=panels.nth(1),
        )


@pytest.fixture(scope="class")
def session(server):
    with open_and_run(server, server.directory / "live.ipynb") as session:
        yield session


@pytest.fixture
def blocked_session(session):
    session.blocker.touch()
    yield session
    session.blocker.unlink(missing_ok=True)


class TestRunningNotebook:
    def test_progress_and_one_notice_are_visible_only_during_cell(self, session):
        assert "Waiting" in session.progress_text
        assert session.progress_text.count("compiling") == 1
        expect(session.page.locator(".knn-progress")).to_have_count(0)

    def test_live_panels_hide_snapshots(self, session):
        expect(session.page.locator(".jp-RenderedImage img")).to_have_count(2)
        expect(session.page.locator(".jp-RenderedImage img:visible")).to_have_count(0)

    def test_figure_follows_drag_of_k(self, session):
        lab.open_view(session.bench, "Accuracy")
        figure = session.bench.locator("img:visible")
        initial_pixels = figure.evaluate(GET_PIXELS)
        handle = lab.get_slider(session.bench, "k")
        handle.hover()
        box = handle.bounding_box()

        session.page.mouse.down()
        session.page.mouse.move(box["x"] + 300, box["y"], steps=12)

        expect(session.bench.locator(".knn-headline")).to_contain_text("30-NN")
        assert figure.evaluate(GET_PIXELS) != initial_pixels
        session.page.mouse.up()

    def test_explorer_dims_figure_while_busy(self, blocked_session):
        figure = blocked_session.explorer.locator("img")

        press_slider(blocked_session.explorer, "power")

        expect(figure).to_have_css("opacity", "0.35")
        expect(blocked_session.explorer.locator("progress")).to_be_visible()
        blocked_session.blocker.unlink()
        expect(figure).to_have_css("opacity", "1")

    def test_interrupt_restores_settings_so_that_k_responds(self, blocked_session):
        bench = blocked_session.bench
        headline = bench.locator(".knn-headline")
        k = int(float(lab.get_slider(bench, "k").get_attribute("aria-valuenow")))
        press_slider(bench, "Bootstrap")
        expect(headline).to_have_css("opacity", "0.35")

        lab.click_menu(blocked_session.page, "Kernel", "Interrupt Kernel")
        expect(bench).to_contain_text("Interrupted")
        press_slider(bench, "k", "ArrowLeft")

        expect(headline).to_contain_text(f" {k - 1}-NN")
        expect(headline).to_have_css("opacity", "1")
        expect(lab.get_slider(bench, "Bootstrap")).to_have_attribute("aria-valuenow", re.compile(r"^0"))

    def test_busy_state_does_not_move_views(self, blocked_session):
        bench = blocked_session.bench
        initial_offset = bench.evaluate(GET_HEADLINE_OFFSET)

        press_slider(bench, "Bootstrap", "End")
        expect(bench.locator("progress")).to_be_visible()
        busy_offset = bench.evaluate(GET_HEADLINE_OFFSET)
        blocked_session.blocker.unlink()
        expect(bench.locator(".knn-headline")).to_contain_text("bootstrap")
        press_slider(bench, "Bootstrap", "Home")
        expect(bench.locator(".knn-headline")).not_to_contain_text("bootstrap")

        assert busy_offset == initial_offset

    def test_narrow_window_clips_no_label_in_any_view(self, session):
        for title in session.bench.get_by_role("tab").all_inner_texts():
            lab.open_view(session.bench, title)
            assert session.bench.evaluate(GET_CLIPPED_LABELS) == []

    def test_narrow_window_keeps_figure_text_readable(self, session):
        lab.open_view(session.bench, "Accuracy")

        # A figure is 6.4 inches wide, with 10-point text.
        pixels_per_inch = session.bench.locator("img:visible").bounding_box()["width"] / 6.4

        assert 10 / 72 * pixels_per_inch >= 9.5

    def test_table_headings_align_with_cells(self, session):
        lab.open_view(session.bench, "Inspector")

        cells = session.bench.locator("th:visible, td:visible")
        expect(cells.first).to_be_visible()
        assert set(cells.evaluate_all("cells => cells.map(cell => getComputedStyle(cell).textAlign)")) == {
            "left"
        }

    def test_dropdown_arrow_is_visible_in_dark_theme(self, session):
        lab.set_theme(session.page, "JupyterLab Dark")

        png = session.bench.get_by_label("Metric", exact=True).screenshot()
        pixels = np.asarray(Image.open(io.BytesIO(png)).convert("L"))
        arrow_region = pixels[5:-5, -20:-3]
        assert np.median(arrow_region) < 80 < 160 < arrow_region.max()


@pytest.fixture(scope="module")
def saved(server):
    """A notebook that was saved after changes in both panels, and whose kernel is shut down."""
    path = server.directory / "saved.ipynb"
    with open_and_run(server, path) as session:
        press_slider(session.explorer, "power")
        session.bench.get_by_role("button", name=re.compile(r"^\W*Pin$")).click()
        session.bench.get_by_label("Normalize", exact=True).select_option("none")
        expect(session.bench.locator(".knn-headline")).to_contain_text("normalize none")
        score = session.bench.locator(".knn-score").inner_text()
        save_until_snapshot_contains(session.page, path, "normalize none")
    return SimpleNamespace(path=path, score=score)


def test_saved_notebook_holds_last_state(saved):
    assert get_snapshot_text(saved.path, 1) == "power = 2\nlast = 4"
    assert get_snapshot_text(saved.path, 2).startswith(saved.score)
    assert "Settings: normalize none" in get_snapshot_text(saved.path, 2)
    assert "Pin 1" in get_snapshot_text(saved.path, 2)


def test_saved_notebook_holds_no_progress(saved):
    outputs = nbformat.read(saved.path, 4).cells[0].outputs

    assert [content for output in outputs if (content := output.get("text") or output.get("data"))] == [
        "ready\n"
    ]


def test_reopened_notebook_shows_snapshots_and_no_widget_error(server, saved):
    with server.open_notebook(saved.path.name, height=2400) as page:
        expect(page.locator(".jp-RenderedImage img:visible")).to_have_count(2)
        errors = page.get_by_text("model not found")
        expect(errors).to_have_count(2)  # JupyterLab has given up on both widgets.
        expect(errors.filter(visible=True)).to_have_count(0)


def test_exported_notebook_shows_snapshots(saved):
    page, _ = HTMLExporter().from_filename(saved.path)

    for cell in nbformat.read(saved.path, 4).cells[1:]:
        assert cell.outputs[-1].data["image/png"].strip() in page


def test_nbval_passes_after_changes_in_panels(saved):
    result = lab.run_nbval(saved.path)

    assert result.returncode == 0, result.stdout


def test_nbval_fails_after_change_of_data(saved, tmp_path):
    write_table(tmp_path / "birds.csv", 1)

    result = lab.run_nbval(saved.path.copy_into(tmp_path))

    assert "1 failed, 2 passed" in result.stdout
    assert "mismatch 'text/plain'" in result.stdout
