"""Each form of input, and that the code offered for it reproduces the panel's score and interval."""

import json
import os
import shlex
import subprocess

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse
from sklearn.feature_selection import SelectKBest, VarianceThreshold, chi2

from knnkit import Recipe, compare, read, read_split, write_libsvm
from knnkit.cli import main
from knnkit.datasets import load_sample, make_word_counts
from knnkit.scoring import SCORINGS
from knnkit.widgets import get_data, workbench

RECIPES = [Recipe(), Recipe(n_neighbors=2, metric="manhattan", select=2, bootstrap=3, random_state=4)]


@pytest.fixture(autouse=True)
def files(table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.to_csv("my trees.csv", index=False)
    table[:80].to_csv("train.csv", index=False)
    table[80:].assign(kind=["fir", None, *table.kind[82:]]).to_csv("test.csv", index=False)
    table[80:].drop(columns="kind").to_csv("new.csv", index=False)
    table.assign(plot=np.arange(120) // 6).to_csv("plots.csv", index=False)
    table.assign(hour=pd.date_range("2020-01-01", periods=120, freq="h")).to_csv("hours.csv", index=False)
    X, y = make_word_counts(90, 2000, random_state=0)
    write_libsvm("train.svm", X[:60], y[:60])
    write_libsvm("test.svm", X[60:], y[60:])
    os.mkdir("elsewhere")


def run_python(bench):
    """Run the offered code in an empty namespace, and return the score with its bounds."""
    *statements, expression = bench.python.splitlines()
    namespace = {}
    exec("\n".join(statements), namespace)
    return tuple(eval(expression, namespace).iloc[0][["score", "low", "high"]])


def parse_report(text):
    report = json.loads(text)
    return report["score"], *report["score_interval"]


def run_command(bench, capsys):
    argv = shlex.split(bench.command)
    assert main([*argv[3 if argv[1] == "-m" else 1 :], "--json"]) == 0
    return parse_report(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("paths", "options"),
    [
        ("my trees.csv", {"label": "kind", "drop": pd.Index(["noise", "town"]), "header": np.True_}),
        ("my trees.csv", {"label": "kind", "na_values": (np.inf, "Oslo")}),
        (("train.csv", "test.csv"), {"label": 4}),
        (["train.csv", "new.csv"], {"label": "kind"}),
        ("plots.csv", {"label": "kind", "group_column": "plot"}),
        ("hours.csv", {"label": "kind"}),
        ("train.svm", {}),
        (("train.svm", "test.svm"), {}),
    ],
)
def test_code_for_files_reproduces_score_from_another_directory(paths, options, capsys):
    bench = workbench(paths, **options)
    os.chdir("elsewhere")

    for recipe in RECIPES:
        bench.recipe = recipe
        assert bench.score == run_python(bench) == run_command(bench, capsys)


def test_command_runs_in_shell_without_knn_on_path():
    bench = workbench("my trees.csv", label="kind", recipe=Recipe(n_neighbors=3))

    environment = os.environ | {"PATH": os.defpath}
    output = subprocess.check_output(f"{bench.command} --json", shell=True, cwd="elsewhere", env=environment)

    assert parse_report(output) == bench.score


@pytest.mark.parametrize(
    "indices",
    [
        {"prune": 1},
        {"prune": 3, "reduce": 4, "bootstrap": 2},
        {"algorithm": 2},
        {"learn_metric": 1, "weights": 4, "temperature": 2},
    ],
)
def test_code_follows_controls(indices, capsys):
    bench = workbench("train.svm", "test.svm", recipe=Recipe(n_neighbors=3))

    for name, index in indices.items():
        bench.controls[name].index = index

    assert bench.score == run_python(bench) == run_command(bench, capsys)
    assert bench.command in bench.code.value
    assert repr(bench.recipe) in bench.code.value


@pytest.mark.parametrize("scoring", SCORINGS)
def test_code_follows_scoring(scoring, capsys):
    bench = workbench("my trees.csv", label="kind")

    bench.scoring = scoring

    assert bench.error is None
    assert bench.score == run_python(bench) == run_command(bench, capsys)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe(select=VarianceThreshold(0.5), n_neighbors=np.int64(3)),
        Recipe(select=SelectKBest(chi2, k=2), normalize="minmax"),
        Recipe(metric="minkowski", p=np.inf),
        Recipe(class_weight={np.str_("ash"): np.float64(3)}),
    ],
    ids=["foreign step", "function", "infinity", "dict"],
)
def test_python_reproduces_parameters_without_control(data, recipe):
    bench = workbench(data, recipe=recipe)

    assert bench.score == run_python(bench)


def test_command_is_comment_for_foreign_step():
    bench = workbench("my trees.csv", label="kind", recipe=Recipe(select=VarianceThreshold(0.5)))

    assert bench.command.startswith("# knn has no flag for select=")


def test_command_for_groups_array_suggests_group_column():
    bench = workbench("my trees.csv", label="kind", groups=np.arange(120) // 6)

    assert "a path and group_column" in bench.command


def test_code_for_datasets_reads_their_files(capsys):
    single = workbench(read("my trees.csv", label="kind", drop="noise"))
    pair = workbench(read_split("train.csv", "test.csv", label="kind"))

    for bench in (single, pair):
        assert bench.score == run_python(bench) == run_command(bench, capsys)


def test_code_for_edited_dataset_does_not_read_its_file():
    dataset = read("my trees.csv", label="kind")
    dataset.X["size"] = 0.0

    bench = workbench(dataset)

    assert bench.score == run_python(bench)
    assert bench.command.startswith("# ")


def test_python_for_sample_loads_it():
    bench = workbench(load_sample("iris"))

    assert "load_sample('iris')" in bench.python
    assert bench.score == run_python(bench)


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas])
def test_workbench_gives_same_score_for_frame_and_file(table, convert):
    bench = workbench(convert(table), label="kind", drop="noise")

    assert bench.score == run_python(bench) == workbench("my trees.csv", label="kind", drop="noise").score


def test_workbench_matches_test_frame_columns_by_name(table):
    train = table[:80].assign(kind=[None, *table.kind[1:80]])
    test = pd.read_csv("test.csv")

    bench = workbench((train, test.iloc[:, ::-1]), label="kind")
    bench.view = "Inspector"

    assert bench.error is None
    assert bench.score == run_python(bench) == workbench(train, test=test, label="kind").score


@pytest.mark.parametrize(
    "container", [np.array, np.ndarray.tolist, sparse.coo_array, pd.DataFrame, pl.DataFrame]
)
def test_workbench_accepts_rows_and_labels(table, container):
    y = table.kind.tolist()

    bench = workbench((container(table[["mass", "noise"]].to_numpy()), y))

    for view in bench.views:
        bench.view = view
        assert bench.error is None
    assert bench.score == run_python(bench)
    assert bench.truth.tolist() == y


def test_workbench_shows_every_view_of_string_columns(table):
    table["mass"] = table["mass"].astype(str).str.replace(".", ",")
    table["planted"] = pd.date_range("2020-01-01", periods=120).strftime("%d/%m/%Y")
    bench = workbench(table, label="kind", recipe=Recipe(learn_metric="full"))

    for view in bench.views:
        bench.view = view
        assert bench.error is None


def test_workbench_keeps_groups_together_by_every_route(table, data):
    groups = np.arange(120) // 6
    expected = tuple(compare([Recipe()], *data, groups=groups).iloc[0][["score", "low", "high"]])

    for bench in (
        workbench(data, groups=groups),
        workbench(table.assign(plot=groups), label="kind", group_column="plot"),
        workbench("plots.csv", label="kind", group_column="plot"),
        workbench("my trees.csv", label="kind", groups=groups),
    ):
        assert bench.score == expected == run_python(bench)
        assert "20 groups" in bench.headline.value


def test_workbench_validates_on_blocks_of_time_by_every_route(table, data):
    expected = tuple(compare([Recipe()], *data, times=np.arange(120)).iloc[0][["score", "low", "high"]])

    for bench in (
        workbench("hours.csv", label="kind"),
        workbench(table.assign(day=np.arange(120)), label="kind", time_column="day"),
    ):
        assert bench.score == expected == run_python(bench)
        assert "blocks of time" in bench.headline.value


def test_workbench_skips_unlabeled_test_rows_and_counts_unknown_labels_as_errors():
    bench = workbench("train.csv", "test.csv", label="kind")

    assert len(bench.truth) == 39
    assert bench.truth[0] == "fir" != bench.predictions[0]


@pytest.mark.parametrize(
    ("X", "y"),
    [
        ([[0], [1]], ["a", "b"]),
        (np.zeros((9, 3)), [1] * 9),
        (np.arange(400).reshape(200, 2), np.arange(200) // 2),
        (sparse.csr_array((np.arange(1.0, 7), [0, 4 * 10**9] * 3, range(7))), [True, False] * 3),
    ],
    ids=["two rows", "one class", "many classes", "hashed columns"],
)
def test_workbench_shows_every_view_of_degenerate_data(X, y):
    bench = workbench(X, y)

    for view in bench.views:
        bench.view = view
        for k in (1, 30):
            bench.controls["n_neighbors"].value = k
            assert bench.error is None
    assert bench.score == run_python(bench)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "label must be.*'size', 'mass'.*label=None"),
        ({"label": "knid"}, "label='knid'"),
        ({"label": "kind", "group_column": "plot"}, "group_column='plot'"),
        ({"label": "kind", "sheet": 1}, "sheet applies only to a file"),
    ],
)
def test_workbench_rejects_invalid_frame_option(table, options, message):
    with pytest.raises(ValueError, match=message):
        workbench(table, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "kind"}, "label='kind'"),
        ({"test": ([[0], [1]], ["a"])}, "2 rows and 1 labels"),
        ({"test": ([[0]], [0])}, "test and y must have the same type"),
        ({"image_shape": (0, 2)}, r"image_shape=\(0, 2\)"),
        ({"scoring": "auc"}, "scoring='auc'"),
        ({"groups": [1, 2]}, r"groups.*\(2,\)"),
        ({"max_k": 0}, "max_k=0"),
    ],
)
def test_workbench_rejects_invalid_parameter(options, message):
    with pytest.raises(ValueError, match=message):
        workbench([[0], [1], [2]], list("aab"), **options)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((4, 2)), "data must be.*got ndarray"),
        (([[1]], ["a"]), "n_samples=1"),
        ("absent.csv", "absent.csv"),
    ],
)
def test_workbench_rejects_invalid_data(data, message):
    with pytest.raises(ValueError, match=message):
        workbench(data)


def test_get_data_rejects_unknown_key():
    with pytest.raises(ValueError, match="key='absent'"):
        get_data("absent")
