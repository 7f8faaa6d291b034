"""A new step is one class and one table entry. Run as a script, this module adds such a step and uses it."""

import json
import subprocess
import sys
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from sklearn.base import TransformerMixin

from knnkit.base import Estimator
from knnkit.recipe.steps import STEPS, StepDefinition
lazy from knnkit import load
lazy from knnkit.cli import main
lazy from knnkit.widgets import workbench


class ColumnTruncator(TransformerMixin, Estimator):
    _stored_fields: ClassVar = {"kept": "kept_columns_"}

    def __init__(self, column_count=1):
        self.column_count = column_count

    def fit(self, X, y):
        self.n_features_in_ = X.shape[1]
        self.column_names_ = None
        self.kept_columns_ = np.arange(self.column_count)
        return self

    def transform(self, X):
        return X[:, self.kept_columns_]


def use_new_step():
    """Add the entry before the table's readers are imported, as an edit of the table would."""
    STEPS["truncate"] = StepDefinition(
        name="truncate",
        class_name="ColumnTruncator",
        get_class=lambda: ColumnTruncator,
        uses_labels=False,
        required_method="transform",
        count_parameter="column_count",
        title="Truncate",
        description="keep the first N columns",
        make_choices=lambda column_count: [("1", 1)],
    )
    main(["train.csv", "test.csv", "1", "--truncate", "1", "--save", "model.knn", "--output", "out.txt"])
    model = load("model.knn")
    panel = workbench("train.csv", "test.csv", recipe=type(model)(n_neighbors=1))
    accuracy_without_step = panel.accuracy
    panel.controls["truncate"].value = 1
    return {
        "command": Path("out.txt").read_text().split(),
        "loaded": [repr(model), model.predict([[1.5, 9.5, 9.5]]).tolist()],
        "workbench": [accuracy_without_step, panel.accuracy],
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("new_step")
    # Only the first column gives the test rows their labels.
    (directory / "train.csv").write_text(
        "x,u,v,label\n1.5,0.5,0.5,a\n2.5,1.5,1.5,a\n8.5,8.5,8.5,b\n9.5,9.5,9.5,b\n"
    )
    (directory / "test.csv").write_text("x,u,v,label\n1.5,9.5,9.5,a\n9.5,0.5,0.5,b\n")
    output = subprocess.check_output([sys.executable, __file__], cwd=directory, text=True)
    return json.loads(output.splitlines()[-1])


def test_new_step_is_a_flag_of_the_command(results):
    assert results["command"] == ["a", "b"]


def test_new_step_is_saved_with_the_model(results):
    assert results["loaded"] == ["Recipe(n_neighbors=1, truncate=1)", ["a"]]


def test_new_step_is_a_control_of_the_workbench(results):
    assert results["workbench"] == [0, 1]


if __name__ == "__main__":
    print(json.dumps(use_new_step()))
