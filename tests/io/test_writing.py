import csv
import os

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from knnkit.io import FileError, read, write_libsvm, write_table
from knnkit.io.writing import atomic_write, check_output, write_predictions


def read_cells(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("name", ["rows.svm", "rows.gz", "rows.bz2", "rows.xz", "rows.zst"])
@pytest.mark.parametrize("container", [np.array, sparse.coo_array])
def test_write_libsvm_round_trips_values_and_width(tmp_path, name, container):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 6)) * 10.0 ** rng.integers(-300, 300, (20, 6))
    X[:, [0, -1]] = 0
    X[0] = 0
    y = ["a", "b"] * 10

    write_libsvm(tmp_path / name, container(X), y)

    data = read(tmp_path / name)
    assert data.X.toarray().tolist() == X.tolist()
    assert data.y.tolist() == y


@pytest.mark.parametrize("text", ["1 0:0 2:1.5\n", "1 3:0.5 4000000000:1\n"])
def test_write_libsvm_keeps_index_base(write_file, tmp_path, text):
    data = read(write_file(text))

    write_libsvm(tmp_path / "copy", data.X, data.y)

    assert (tmp_path / "copy").read_text() == text


@pytest.mark.parametrize(
    ("X", "y", "pattern"),
    [
        ([[1, np.nan]], [1], "X .* nan at row 0, column 1"),
        ([["red"]], [1], "X .*red"),
        ([[1]], [1, 2], r"y .*\(1,\).*\(2,\)"),
        ([[1]], ["two words"], "y .*'two words'"),
    ],
)
def test_write_libsvm_rejects_input_and_keeps_old_file(write_file, X, y, pattern):
    path = write_file("old")

    with pytest.raises(FileError, match=pattern):
        write_libsvm(path, X, y)

    assert path.read_text() == "old"


def test_atomic_write_keeps_old_file_on_interrupt(write_file, tmp_path):
    path = write_file("old")

    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"half")
        raise KeyboardInterrupt

    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("is_linked", [False, True])
def test_atomic_write_appends_to_redirected_descriptor(write_file, tmp_path, is_linked):
    log_path = write_file("old\n")
    with open(log_path, "ab") as log:
        path = f"/dev/fd/{log.fileno()}"
        if is_linked:  # As /dev/stdout is.
            os.symlink(path, tmp_path / "stdout")
            path = tmp_path / "stdout"

        write_predictions(path, ["a"])

    assert log_path.read_text() == "old\na\n"


def test_write_predictions_uses_training_spellings(write_file, tmp_path):
    write_predictions(tmp_path / "out.csv", np.array([1, -1, 1]), read(write_file("+1 1:1\n-1 1:2")).schema)

    assert (tmp_path / "out.csv").read_text() == "+1\n-1\n+1\n"


def test_write_predictions_escapes_formulas_in_csv(tmp_path):
    write_predictions(tmp_path / "out.csv", ["=1+1", "@x", "-a", "a,=b", "a;=b", "<=50K"])

    assert read_cells(tmp_path / "out.csv") == [["'=1+1"], ["'@x"], ["'-a"], ["a,=b"], ["a;=b"], ["<=50K"]]


def test_write_table_escapes_formulas_in_header_and_cells(tmp_path):
    write_table(tmp_path / "out", pd.DataFrame({"=name": pd.Categorical(["=1+1", "-5"]), "x": [-0.5, 1]}))

    assert read_cells(tmp_path / "out") == [["'=name", "x"], ["'=1+1", "-0.5"], ["-5", "1.0"]]


def test_write_table_keeps_text_verbatim(tmp_path):
    ids = ["007", "NA", 'say "hi"', "two\nlines", " a, b", None]

    write_table(tmp_path / "out", pd.DataFrame({"id": ids}))

    assert read_cells(tmp_path / "out") == [["id"], *([text or ""] for text in ids)]


@pytest.mark.parametrize("make_link", [os.link, os.symlink])
def test_check_output_rejects_link_to_input(write_file, tmp_path, make_link):
    input_path = write_file("rows", "input")
    make_link(input_path, tmp_path / "link")

    with pytest.raises(FileError, match=r"overwrite .*input"):
        check_output(tmp_path / "link", [input_path])


def test_check_output_rejects_absent_directory(tmp_path):
    with pytest.raises(FileError, match=r"absent.*directory"):
        check_output(tmp_path / "absent" / "out", [])
