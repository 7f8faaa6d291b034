"""Saving and loading a model in the first notebook."""

from pathlib import Path

import pandas as pd
import pytest

from knnkit import load
from tests.notebooks import helpers

MODEL_PATH = Path("model.knn")


@pytest.fixture
def notebook():
    helpers.write_untidy_table("birds.csv", 30)
    pd.read_csv("birds.csv").drop(columns="species").head(4).to_csv("new.csv", index=False)
    return helpers.read_notebook(1, FILE="birds.csv", LABEL="species", NEW="new.csv")


@pytest.fixture
def session(notebook):
    """A session after Run All, in which the user has set k to 7 and run the saving cell again."""
    session = helpers.Session()
    session.run_all(notebook)
    session.variables["bench"].controls["n_neighbors"].value = 7
    session.run_cell(helpers.find_cell(notebook, "save(model"))
    return session


def test_saving_cell_saves_changed_settings_and_keeps_backup(session):
    assert load(MODEL_PATH).n_neighbors == 7
    assert load(f"{MODEL_PATH}.bak").n_neighbors == 5


def test_run_all_keeps_saved_model(notebook, session):
    content = MODEL_PATH.read_bytes()

    session.run_all(notebook)

    assert MODEL_PATH.read_bytes() == content


def test_loading_cell_runs_alone(notebook, session):
    restarted_session = helpers.Session()

    output = restarted_session.run_cell(helpers.find_cell(notebook, "load(MODEL)"))

    predictions = restarted_session.variables["predictions"]
    assert "7-NN" in output
    assert predictions.columns.tolist() == ["prediction", "probability_gull", "probability_tern"]
    assert len(predictions) == 4


def test_run_all_on_sample_writes_no_file():
    helpers.Session().run_all(helpers.read_notebook(1))

    assert list(Path().iterdir()) == []
