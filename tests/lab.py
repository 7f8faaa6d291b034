"""JupyterLab on localhost in the system's Chromium, for the browser tests and the slider benchmark."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import nbformat

TIMEOUT_SECONDS = 120
RUN_TIMEOUT_SECONDS = 600  # A first run compiles every kernel.

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_BROWSER_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
_SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},  # Keeps off-screen cells in the DOM.
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
_IS_RUN_FINISHED = r"""() => document.querySelector('.jp-OutputArea .ansi-red-fg')  // A traceback.
    || [...document.querySelectorAll('.jp-CodeCell .jp-InputPrompt')].every(p => /\d/.test(p.textContent))"""


def find_browser():
    """Return the path of Chromium, or None."""
    return next(filter(None, map(shutil.which, _BROWSERS)), None)


def require_browser():
    """Skip the calling test if there is no Chromium, or fail it in CI."""
    import pytest  # The slider benchmark runs without it.

    if find_browser() is None:
        abort = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort("Chromium is not on PATH.")


def run_nbval(path):
    """Run the documented regression test on the notebook at `path`, and return the completed process."""
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "-q", path.name]
    environment = {name: value for name, value in os.environ.items() if name != "KNNKIT_QUIET"}
    return subprocess.run(command, cwd=path.parent, env=environment, capture_output=True, text=True)


def write_notebook(path, *sources):
    """Write a notebook with one code cell for each of `sources`."""
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    metadata = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=metadata), path)


@contextmanager
def start_lab():
    """Yield a `Lab` that serves a temporary directory."""
    from playwright.sync_api import sync_playwright

    with (
        tempfile.TemporaryDirectory() as directory,
        _start_server(Path(directory)) as (url, token),
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=find_browser(), args=_BROWSER_FLAGS) as browser,
    ):
        yield Lab(Path(directory), url, token, browser)


class Lab:
    """A JupyterLab server whose root is `directory`, and a browser."""

    def __init__(self, directory, url, token, browser):
        self.directory = directory
        self._url = url
        self._token = token
        self._browser = browser

    @contextmanager
    def open_notebook(self, name, width=1366, height=1100):
        """Yield a Playwright page that shows the notebook `name`. Shut its kernel down on exit."""
        with self._browser.new_page(viewport={"width": width, "height": height}) as page:
            page.set_default_timeout(TIMEOUT_SECONDS * 1000)
            workspace = secrets.token_hex(4)
            page.goto(f"{self._url}/lab/workspaces/{workspace}/tree/{name}?token={self._token}")
            # The toolbar shows "idle" before the kernel exists, and cells that are run then are dropped.
            page.locator("#jp-main-statusbar").get_by_text("| Idle").wait_for()
            try:
                yield page
            finally:
                options = {
                    "headers": {"Authorization": f"token {self._token}"},
                    "timeout": TIMEOUT_SECONDS * 1000,
                }
                for session in page.request.get(f"{self._url}/api/sessions", **options).json():
                    page.request.delete(f"{self._url}/api/sessions/{session['id']}", **options)


def click_menu(page, menu, *items):
    page.get_by_role("menuitem", name=menu, exact=True).click()
    for item in items:
        page.locator(".lm-Menu").get_by_text(item, exact=True).click()


def run_all(page):
    """Run every cell from the menu, and wait for the last one or a traceback."""
    click_menu(page, "Edit", "Clear Outputs of All Cells")
    click_menu(page, "Run", "Run All Cells")
    wait_until_finished(page)


def wait_until_finished(page):
    page.locator(".jp-CodeCell .jp-InputPrompt").first.filter(has_text=re.compile(r"[*\d]")).wait_for()
    page.wait_for_function(_IS_RUN_FINISHED, timeout=RUN_TIMEOUT_SECONDS * 1000, polling=200)


def wait_until_idle(page):
    page.wait_for_timeout(40)
    page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for()


def save_notebook(page):
    with page.expect_response(lambda response: response.request.method == "PUT" and ".ipynb" in response.url):
        click_menu(page, "File", "Save Notebook")


def set_theme(page, theme):
    """Select "JupyterLab Light" or "JupyterLab Dark", and wait until it is applied."""
    click_menu(page, "Settings", "Theme", theme)
    page.locator(f"body[data-jp-theme-name='{theme}']").wait_for(state="attached")
    page.locator("#jupyterlab-splash").wait_for(state="detached")


def open_view(panel, title):
    panel.get_by_role("tab", name=title).click()
    wait_until_idle(panel.page)


def get_slider(panel, label):
    """Return the handle of the slider with this label."""
    return panel.locator(f".widget-slider:has(> label:text-is('{label}')) .noUi-handle")


@contextmanager
def _start_server(directory):
    """Yield the URL and token of a server that reads none of the user's settings."""
    config_directory = directory / ".jupyter"
    for name, values in _SETTINGS.items():
        path = config_directory / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True)
        path.write_text(json.dumps(values))
    token = secrets.token_hex()
    environment = os.environ | {
        "JUPYTER_CONFIG_DIR": str(config_directory),
        "JUPYTER_DATA_DIR": str(config_directory),
        "JUPYTER_RUNTIME_DIR": str(config_directory),
        "JUPYTERLAB_SETTINGS_DIR": str(config_directory / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(config_directory / "workspaces"),
        "JUPYTER_TOKEN": token,
    }
    environment.pop("KNNKIT_QUIET", None)
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--ip=127.0.0.1", "--port=0"]
    command += ["--LabApp.extension_manager=readonly", "--LabApp.news_url=None"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    log_path = config_directory / "log"
    with open(log_path, "w") as log:
        server = subprocess.Popen(command, cwd=directory, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        server_info = ""
        while not server_info.endswith("}"):  # The file may be partly written.
            if server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"JupyterLab did not start:\n{log_path.read_text()}")
            time.sleep(0.1)
            server_info = "".join(map(Path.read_text, config_directory.glob("jpserver-*.json")))
        yield f"http://127.0.0.1:{json.loads(server_info)['port']}", token
    finally:
        server.terminate()
        server.wait()
