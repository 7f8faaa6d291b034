import gzip
import json
import os
import socket
import subprocess
import sys

import dask
import numpy as np
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from knnkit import KNNClassifier, Recipe, read, read_split
from knnkit.cli import main
from knnkit.distributed import DaskKNNClassifier, connect, fit_on_cluster
from knnkit.io import FileError


def make_libsvm_text(rng, row_count, column_count, labels):
    """Return rows of counts, with three entries each."""
    lines = []
    for _ in range(row_count):
        columns = 1 + rng.choice(column_count, 3, replace=False)
        entries = " ".join(f"{column}:{rng.integers(1, 4)}" for column in columns)
        lines.append(f"{rng.choice(labels)} {entries}\n")
    return "".join(lines)


def write_files(directory, train_texts, test_text):
    for index, text in enumerate(train_texts):
        (directory / f"train-{index}.svm.gz").write_bytes(gzip.compress(text.encode()))
    (directory / "all.svm").write_text("".join(train_texts))
    (directory / "test.svm").write_text(test_text)


def run_locally(directory, capsys, *argv):
    """Return the accuracy and the predictions of `knn` on the concatenated file."""
    assert main(["all.svm", "test.svm", *argv, "--json", "--output", "local.txt"]) == 0
    return json.loads(capsys.readouterr().out)["accuracy"], (directory / "local.txt").read_text()


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """Files that differ in size, width, index base, classes and the spelling of labels. One is empty."""
    rng = np.random.default_rng(0)
    train_texts = [
        make_libsvm_text(rng, 90, 8, ["+1", "-1"]),
        "",
        "2 0:1 9:2\n? 1:1\n",
        make_libsvm_text(rng, 30, 5, ["1.0", "2"]),
    ]
    write_files(tmp_path, train_texts, make_libsvm_text(rng, 40, 12, ["1", "-1", "7"]))
    monkeypatch.chdir(tmp_path)  # The workers have another working directory.
    return tmp_path


def test_fit_files_describes_files_as_if_concatenated(client, directory):
    expected = read("all.svm")

    train, _ = DaskKNNClassifier().fit_files("train-*.svm.gz")

    assert len(train.paths) == 4
    assert train.shape == expected.X.shape
    assert train.schema == expected.schema
    assert sorted(train.notes) == sorted(expected.notes)
    assert_array_equal(train.class_sizes, np.unique(expected.y, return_counts=True)[1])


def test_fit_files_predicts_as_on_concatenated_file(client, directory):
    train, expected_test = read_split("all.svm", "test.svm")
    local_model = KNNClassifier(6).fit(train.X, train.y)
    model = DaskKNNClassifier(6)

    _, test = model.fit_files("train-*.svm.gz", "test.svm")

    assert isinstance(test.X, sparse.csr_array)
    assert_array_equal(test.X.toarray(), expected_test.X.toarray())
    assert_array_equal(model.predict(test.X), local_model.predict(test.X))
    assert_array_equal(model.kneighbors(test.X)[1], local_model.kneighbors(test.X)[1])


def test_fit_files_ignores_width_and_index_base_of_test_file(client, tmp_path):
    write_files(tmp_path, ["a 1:1\n", "b 2:1\n"], "a 0:1 1:1 50:1\n")
    model = DaskKNNClassifier(1)

    model.fit_files(tmp_path / "train-*", tmp_path / "test.svm")

    assert (model.n_features_in_, model.schema_.index_base) == (2, 1)


def test_fit_takes_list_of_files_with_text_labels(client, tmp_path):
    train_texts = ["dog 1:1\ncat 1:5\n", "eel 2:4000000000 4000000000:1\n"]
    write_files(tmp_path, train_texts, "dog 1:2\neel 2:3e9\n")

    model = DaskKNNClassifier(1).fit(sorted(tmp_path.glob("train-*")))

    assert model.predict(read(tmp_path / "test.svm", like=model).X).tolist() == ["dog", "eel"]


@pytest.mark.parametrize(("normalize", "expected_method"), [("auto", "tfidf"), ("none", "none")])
def test_fit_on_cluster_resolves_auto_from_all_files(client, tmp_path, normalize, expected_method):
    rng = np.random.default_rng(1)
    dense_row = "a " + " ".join(f"{column}:1" for column in range(1, 1201)) + "\n"  # Alone, it is not text.
    train_texts = [dense_row, make_libsvm_text(rng, 99, 30, ["a", "b"])]
    write_files(tmp_path, train_texts, make_libsvm_text(rng, 30, 30, ["a"]))
    train = read(tmp_path / "all.svm")
    recipe = Recipe(normalize=normalize).fit(train.X, train.y)
    paths = tmp_path / "train-*", tmp_path / "test.svm"

    with fit_on_cluster(client.scheduler.address, *paths, recipe) as (model, _, test):
        assert (model.normalize_, model.metric_) == (expected_method, "cosine")
        assert_allclose(model.predict_proba(test.X), recipe.predict_proba(test.X), atol=1e-12)


def test_predict_rejects_closed_client(client, directory):
    with fit_on_cluster(client.scheduler.address, "train-*", "test.svm", Recipe()) as (model, _, test):
        pass

    with pytest.raises(ValueError, match=r"client .* is closed"):
        model.predict(test.X)


def test_fit_reports_file_and_line_of_invalid_row(client, directory):
    (directory / "train-2.svm.gz").write_bytes(gzip.compress(b"1 1:1\n\n1 3:abc\n"))

    with pytest.raises(FileError, match=r"train-2\.svm\.gz, line 3: .*abc") as raised:
        DaskKNNClassifier().fit("train-*")

    assert raised.value.line == 3


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("nothing-*", r"nothing-\*: no file matches"),
        ("*.svm*", "test.svm: the test file is among the training files"),
        ("train-1*", "train-1.svm.gz: no training file has a row with a label"),
        ("table.csv", "table.csv.*LIBSVM text only"),
    ],
)
def test_fit_files_names_unusable_file(client, directory, pattern, message):
    (directory / "table.csv").write_text("x,class\n1,a\n")

    with pytest.raises(FileError, match=message):
        DaskKNNClassifier().fit_files(pattern, "test.svm")


def test_connect_names_unreachable_scheduler():
    with socket.socket() as closed_port, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        closed_port.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed_port.getsockname()[1]}"

        with pytest.raises(ValueError, match=f"scheduler='{address}'"), connect(address):
            pass


def test_connect_local_listens_on_loopback_and_restores_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")

    with connect("local", n_workers=1) as client:
        pids = os.getpid(), *client.run(os.getpid).values()
        connections = [connection for pid in pids for connection in psutil.Process(pid).net_connections()]

    assert {connection.laddr.ip for connection in connections if connection.status == "LISTEN"} == {
        "127.0.0.1"
    }
    assert os.environ["OMP_NUM_THREADS"] == "7"


@pytest.mark.parametrize("argv", [[], ["3", "1", "--normalize", "minmax", "--weights", "softmax"]])
def test_command_predicts_as_on_concatenated_file(client, directory, capsys, argv):
    cluster_argv = ["--scheduler", client.scheduler.address, "--json", "--output", "cluster.txt"]

    assert main(["train-*.svm.gz", "test.svm", *argv, *cluster_argv]) == 0

    result = json.loads(capsys.readouterr().out)["accuracy"], (directory / "cluster.txt").read_text()
    assert result == run_locally(directory, capsys, *argv)


def test_command_starts_local_cluster(directory, capsys):
    _, expected_predictions = run_locally(directory, capsys, "3", "0")
    argv = ["train-*.svm.gz", "test.svm", "3", "0", "--scheduler", "local", "--output", "cluster.txt"]
    environment = os.environ | {"KNNKIT_QUIET": "1"}  # The workers may have to compile.

    process = subprocess.run(
        [sys.executable, "-m", "knnkit", *argv], capture_output=True, text=True, env=environment
    )

    assert (process.returncode, process.stderr) == (0, "")
    assert (directory / "cluster.txt").read_text() == expected_predictions


@pytest.mark.parametrize(
    "argv",
    [
        ["--select", "2"],
        ["--prune"],
        ["--bootstrap", "3"],
        ["--algorithm", "lsh"],
        ["--auto"],
        ["--save", "m"],
    ],
)
def test_command_rejects_option_that_needs_one_process(directory, capsys, argv):
    assert main(["train-*.svm.gz", "test.svm", "--scheduler", "local", *argv]) == 2
    assert argv[0] in capsys.readouterr().err


def test_command_does_not_overwrite_training_file(client, directory):
    content = (directory / "train-0.svm.gz").read_bytes()
    argv = ["train-*", "test.svm", "--scheduler", client.scheduler.address, "--output", "train-0.svm.gz"]

    assert main(argv) == 2
    assert (directory / "train-0.svm.gz").read_bytes() == content
