import itertools
import string

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import pdist
from sklearn.metrics import average_precision_score, roc_auc_score

from knnkit import Bootstrapper, ForwardSelector, KNNClassifier, OutlierPruner, plots, sweep
from knnkit.datasets import add_label_noise, load_sample
from knnkit.plots.projection import project_rows


@pytest.fixture
def ax():
    """An Axes that is rendered after the test, which is when an invalid label or limit raises."""
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    yield figure.subplots()
    figure.draw_without_rendering()


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def has_overlap(texts):
    texts[0].figure.draw_without_rendering()
    boxes = [text.get_window_extent() for text in texts]
    return any(first.overlaps(second) for first, second in itertools.pairwise(boxes))


def test_plot_curves_skips_missing_values(ax):
    plots.plot_curves(pd.DataFrame({"a": [0.1, None, 0.3]}, [8, 16, 32]), "error", ax=ax)

    assert_allclose(ax.lines[0].get_xydata(), [[8, 0.1], [32, 0.3]])


def test_plot_curves_draws_levels_and_mark(ax):
    plots.plot_curves(pd.DataFrame({"a": [0.1, 0.3]}), "error", levels={"minimum": 0.05}, mark=1, ax=ax)

    _, level, mark = ax.lines
    assert level.get_ydata()[0] == 0.05
    assert mark.get_xdata()[0] == 1
    assert get_texts(ax.get_legend().get_texts()) == ["a", "minimum"]


def test_plot_curves_formats_log_and_percent_axes(ax):
    plots.plot_curves(pd.DataFrame({"a": [0.1, 0.2, 0.3]}, [8, 16, 32]), "error", log="x", ax=ax)

    assert ax.get_xscale() == "log"
    assert get_texts(ax.get_xticklabels()) == ["8", "16", "32"]
    assert "30%" in get_texts(ax.get_yticklabels())


def test_plot_accuracy_by_k_draws_one_line_per_weighting(ax):
    scores = sweep(*load_sample("iris"), ks=[1, 5, 9])

    plots.plot_accuracy_by_k(scores, ax=ax)

    assert [value for line in ax.lines for value in line.get_ydata()] == scores.accuracy.tolist()


def test_plot_shares_keeps_order_and_escapes_math(ax):
    plots.plot_shares(pd.Series({r"$\bad$": 0.25, "b": 1.0}), "accuracy", ax=ax)

    assert [bar.get_width() for bar in ax.patches] == [0.25, 1.0]
    assert ax.yaxis_inverted()


def test_plot_feature_importances_draws_largest_and_sums_the_others(ax):
    plots.plot_feature_importances(pd.Series({"a": 1, "b": 5, "c": 3, "d": 1}), max_features=2, ax=ax)

    assert get_texts(ax.get_yticklabels()) == ["b", "c"]
    assert [bar.get_width() for bar in ax.patches] == [0.5, 0.3]
    assert "2 others: 20.0%" in ax.get_xlabel()


@pytest.mark.parametrize(
    ("plot", "score"),
    [(plots.plot_roc, roc_auc_score), (plots.plot_precision_recall, average_precision_score)],
)
def test_ranking_plot_reports_sklearn_score_of_rarer_class(plot, score, ax):
    rng = np.random.default_rng(0)
    is_rare = rng.random(200) < 0.2
    scores = (0.3 * is_rare + 0.7 * rng.random(200)).round(1)

    plot(np.where(is_rare, "a", "b"), np.column_stack([scores, 1 - scores]), ax=ax)

    assert ax.lines[0].get_label().endswith(f"{score(is_rare, scores):.3f}")


@pytest.mark.parametrize(
    ("labels", "pos_label", "message"), [("abc", None, "y_true.*got 3"), ("aab", "c", "pos_label='c'")]
)
def test_plot_roc_rejects_invalid_classes(labels, pos_label, message, ax):
    with pytest.raises(ValueError, match=message):
        plots.plot_roc(list(labels), [0.1, 0.2, 0.3], pos_label=pos_label, ax=ax)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, pd.DataFrame])
def test_flatten_preserves_distances_of_coplanar_rows(container):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(30, 2)) @ rng.normal(size=(2, 19)) + 5

    ratios = pdist(plots.flatten(container(rows))) / pdist(rows)

    assert_allclose(ratios, ratios[0], rtol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("by_angle", [False, True])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("rows", [np.zeros((20, 20)), np.ones((20, 20)), np.ones((1, 3))])
def test_project_rows_maps_identical_rows_to_one_point(rows, container, by_angle):
    assert_allclose(project_rows(container(rows), by_angle=by_angle), np.zeros((len(rows), 2)), atol=1e-12)


def test_plot_boundary_colors_region_like_nearest_row(ax):
    points = pd.DataFrame({"age": [0, 9, 0], "size": [0, 0, 9]})
    y = ["c", "a", "b"]

    plots.plot_boundary(KNNClassifier(1).fit(points, y), points, y, ax=ax)

    pixels = ax.images[0].get_array()
    for corner, collection in zip([(0, -1), (-1, 0), (0, 0)], ax.collections, strict=True):
        assert_allclose(pixels[corner], collection.get_facecolor()[0, :3])


def test_plot_boundary_distinguishes_26_classes_within_the_figure(ax):
    points = np.random.default_rng(0).random((26, 2))
    y = list(string.ascii_uppercase)

    plots.plot_boundary(KNNClassifier(1).fit(points, y), points, y, ax=ax)

    styles = {(*dots.get_facecolor()[0], dots.get_paths()[0].vertices.tobytes()) for dots in ax.collections}
    ax.figure.draw_without_rendering()
    assert len(styles) == 26
    assert all(ax.figure.bbox.contains(*corner) for corner in ax.get_legend().get_window_extent().corners())


def test_plot_moves_joins_old_and_new_positions(ax):
    points = np.random.default_rng(0).random((20, 2))
    y = np.arange(20) % 2
    moved, _ = Bootstrapper(3).fit_resample(points, y)

    segments = plots.plot_moves(points, moved, y, ax=ax).collections[-1].get_segments()

    assert_allclose(segments, np.stack([points, moved], axis=1))


def test_plot_moves_rejects_three_columns(ax):
    with pytest.raises(ValueError, match=r"before.*\(3, 3\)"):
        plots.plot_moves(np.eye(3), np.eye(3), [0, 1, 2], ax=ax)


def test_plot_row_map_circles_errors(ax):
    plots.plot_row_map([[0, 1], [1, 3], [5, 0]], list("aab"), list("abb"), ax=ax)

    first_class, _, circles = ax.collections
    assert circles.get_offsets().tolist() == first_class.get_offsets()[1:].tolist()


def test_plot_row_map_lists_only_classes_without_predictions(ax):
    plots.plot_row_map([[0, 1], [1, 3], [5, 0]], list("aab"), ax=ax)

    assert get_texts(ax.get_legend().get_texts()) == ["a", "b"]


def test_plot_rounds_stacks_to_row_count(ax):
    X, y = load_sample("iris")
    history = OutlierPruner(target_accuracy=1).fit(X, add_label_noise(y, random_state=0)).history_

    correct, kept, removed = (bars.datavalues for bars in plots.plot_rounds(history, ax=ax).containers)

    assert_allclose(correct + kept + removed, history["rows"])
    assert_allclose(removed, history["removed"])
    assert get_texts(ax.texts)[-1] == "100.0%"


def test_plot_selection_marks_kept_columns(ax):
    selector = ForwardSelector().fit(*load_sample("iris"))

    kept, others = (bars.lines[0] for bars in plots.plot_selection(selector.history_, ax=ax).containers)

    assert len(kept.get_xdata()) == len(selector.order_)
    assert [*kept.get_xdata(), *others.get_xdata()] == selector.history_["score"].tolist()
    assert get_texts(ax.get_yticklabels()) == [f"+ {name}" for name in selector.history_["column"]]


@pytest.mark.parametrize("step_count", [16, 17, 150])
def test_plot_selection_keeps_labels_legible(step_count, ax):
    history = pd.DataFrame(
        {"action": "add", "column": range(step_count), "score": 0.5, "standard_error": 0.1, "kept": True}
    )

    labels = plots.plot_selection(history, ax=ax).get_yticklabels()

    assert min(label.get_fontsize() for label in labels) >= 10
    assert not has_overlap(labels)


def test_plot_confusion_puts_true_classes_in_rows(ax):
    mesh, numbers = plots.plot_confusion(list("aaaab"), list("abbbb"), ax=ax).collections

    assert np.sign(mesh.get_array()).tolist() == [[1, -1], [0, 1]]
    assert numbers.get_offsets().tolist() == [[0.5, 0.5], [1.5, 0.5], [1.5, 1.5]]


def test_plot_confusion_pools_smallest_classes(ax):
    y = np.repeat(np.arange(50), np.arange(1, 51))

    plots.plot_confusion(y, y, ax=ax)

    assert get_texts(ax.get_yticklabels()) == [*map(str, range(21, 50)), "21 others"]


@pytest.mark.parametrize("length", [10, 40])
def test_plot_confusion_keeps_truncated_labels_distinct(length, ax):
    y = [f"{'a' * length}{number}{'b' * length}" for number in range(3)]

    plots.plot_confusion(y, y, ax=ax)

    assert len(set(get_texts(ax.get_yticklabels()))) == 3
