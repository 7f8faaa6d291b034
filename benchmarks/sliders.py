"""The workbench's latency from a control's change to the redrawn view, in the kernel and in a browser.

k and the weighting change in each of four views, and the result is the slowest view's median. Each metric
and normalization is selected once, in the Accuracy view, so each is a new search.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import Case, Measurement, format_seconds, get_dataset_paths, load_dataset
from knnkit.kernels.metrics import METRICS
from knnkit.preprocessing import SCALING_METHODS
from knnkit.widgets import workbench
from tests import lab

VIEWS = ("Confusion", "Map", "Inspector", "Accuracy")
TARGET_SECONDS = {"k": 0.1, "Weighting": 0.1, "Metric": 1.0, "Normalize": 1.0}
VOTE_VALUES = {"k": [6, 7, 8, 9, 8, 7, 6, 5], "Weighting": ["distance", "squared", "uniform"] * 2}
SEARCH_VALUES = {"Metric": list(METRICS), "Normalize": list(SCALING_METHODS)}
# The initial search is cached, and tf-idf rejects the negative values of letter.
SKIPPED_VALUES = {"letter": ("auto", "euclidean", "std", "tfidf"), "20news": ("auto", "cosine", "tfidf")}

type TimeChange = Callable[[str, object], float]  # Sets the control with a label, and returns the seconds.
type Latencies = dict[str, dict[str, float]]  # Seconds by control, and then by view or value.

# The headline is sent after the view, so once it changes only decoding and painting remain.
_TIME_CHANGE_SCRIPT = """async (control, value) => {
    const panel = control.closest('.knn-panel');
    const getHeadline = () => panel.querySelector('.knn-headline').textContent;
    const initialHeadline = getHeadline();
    const startTime = performance.now();
    const headlineChanged = new Promise(resolve => new MutationObserver((_, observer) => {
        if (getHeadline() !== initialHeadline) { observer.disconnect(); resolve(); }
    }).observe(panel, {childList: true, subtree: true}));
    if (control.tagName === 'SELECT') {
        control.selectedIndex = [...control.options].findIndex(option => option.text === value);
        control.dispatchEvent(new Event('change', {bubbles: true}));
    } else {
        const key = value > +control.getAttribute('aria-valuenow') ? 'ArrowRight' : 'ArrowLeft';
        control.dispatchEvent(new KeyboardEvent('keydown', {key, bubbles: true}));
    }
    await headlineChanged;
    const visibleImages = [...panel.querySelectorAll('img')].filter(image => image.offsetParent);
    await Promise.all(visibleImages.map(image => image.decode()));
    await new Promise(requestAnimationFrame);
    return (performance.now() - startTime) / 1000;
}"""


def generate_cases(data_directory: Path) -> Iterator[Case]:
    for name in SKIPPED_VALUES:
        for location, measure in (("kernel", measure_in_kernel), ("browser", measure_in_browser)):
            for label in TARGET_SECONDS:
                title = f"Workbench, {name}, in the {location}: {label.lower()}"
                yield title, functools.partial(report_latency, measure, data_directory, name, label)


def report_latency(
    measure: Callable[[Path, str], Latencies], data_directory: Path, name: str, label: str
) -> Measurement:
    if measure is measure_in_browser and lab.find_browser() is None:
        return Measurement("not measured: no Chromium on PATH")
    latencies = measure(data_directory, name)[label]
    keys = [max(latencies, key=latencies.__getitem__)] if label in VOTE_VALUES else latencies
    text = ", ".join(f"{format_seconds(latencies[key])} ({key})" for key in keys)
    target = TARGET_SECONDS[label]
    return Measurement(text, f"under {format_seconds(target)}", max(latencies.values()) < target)


@functools.cache
def measure_in_kernel(data_directory: Path, name: str) -> Latencies:
    compile_kernels(data_directory, name)
    X, y, queries, y_true = load_dataset(data_directory, name)
    bench = workbench(X, y, test=(queries, y_true))
    controls = {control.description: control for control in bench.controls.values()}

    def time_change(label: str, value: object) -> float:
        start_time = time.perf_counter()
        controls[label].value = value
        assert bench.error is None, bench.error
        return time.perf_counter() - start_time

    return measure_latencies(functools.partial(setattr, bench, "view"), time_change, name)


@functools.cache
def measure_in_browser(data_directory: Path, name: str) -> Latencies:
    compile_kernels(data_directory, name)
    paths = [str(path.resolve()) for path in get_dataset_paths(data_directory, name)]
    with lab.start_lab() as server:
        source = f"from knnkit.widgets import workbench\nworkbench({paths!r})"
        lab.write_notebook(server.directory / "sliders.ipynb", source)
        with server.open_notebook("sliders.ipynb") as page:
            lab.run_all(page)
            panel = page.locator(".knn-panel")

            def time_change(label: str, value: object) -> float:
                lab.wait_until_idle(page)
                control = (
                    lab.get_slider(panel, label) if label == "k" else panel.get_by_label(label, exact=True)
                )
                return control.evaluate(_TIME_CHANGE_SCRIPT, value)

            return measure_latencies(functools.partial(lab.open_view, panel), time_change, name)


def measure_latencies(open_view: Callable[[str], None], time_change: TimeChange, name: str) -> Latencies:
    latencies: Latencies = {label: {} for label in TARGET_SECONDS}
    for view in VIEWS:
        open_view(view)
        for label, values in VOTE_VALUES.items():
            latencies[label][view] = statistics.median(time_change(label, value) for value in values)
    for label, choices in SEARCH_VALUES.items():
        for choice in choices:
            if choice not in SKIPPED_VALUES[name]:
                latencies[label][choice] = time_change(label, choice)
        time_change(label, "auto")
    return latencies


def compile_kernels(data_directory: Path, name: str) -> None:
    """Run each metric's search, so that no timing includes compilation."""
    X, y, queries, y_true = load_dataset(data_directory, name)
    bench = workbench(X, y, test=(queries[:200], y_true[:200]))
    for metric in METRICS:
        bench.controls["metric"].value = metric
