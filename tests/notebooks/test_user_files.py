"""Every notebook, pointed at a user's file."""

import functools
import warnings
from types import SimpleNamespace

import pytest

from knnkit.widgets.explorer import Explorer
from tests.notebooks import helpers

FILES = {
    "birds.csv": (functools.partial(helpers.write_untidy_table, row_count=60), "species"),
    "twelve.csv": (functools.partial(helpers.write_untidy_table, row_count=12), "species"),
    "counts.svm": (helpers.write_sparse_file, None),
}
# Some text of the cell that shows each notebook's main result.
MAIN_RESULTS = {
    1: "bench = workbench(",
    2: "scores.T.round",
    3: "\naccuracies.T.round",
    4: "\nresults = compare(",
    5: "accuracies.T.round",
    6: "results = compare(",
    7: "results = compare(",
    8: "results.round",
    9: "results = compare(",
    10: "results = compare_models(",
}


@functools.cache
def run_notebook(number, file_name):
    """Return the variables, the compared text and the warnings of one run, which several tests share."""
    write_file, label = FILES[file_name]
    write_file(file_name)
    session = helpers.Session()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        warnings.simplefilter("ignore", ResourceWarning)  # Python hides these by default.
        output = session.run_all(helpers.read_notebook(number, FILE=file_name, LABEL=label))
    return SimpleNamespace(variables=session.variables, output=output, warnings=caught_warnings)


@pytest.mark.parametrize("file_name", FILES)
@pytest.mark.parametrize("number", helpers.NOTEBOOK_NUMBERS)
class TestEveryNotebook:
    def test_notebook_names_label(self, number, file_name):
        expected = "Label column 'species'" if file_name.endswith(".csv") else "Labels, with 2 classes"

        assert expected in run_notebook(number, file_name).output

    def test_notebook_shows_no_error_or_warning(self, number, file_name):
        run = run_notebook(number, file_name)

        assert "No result" not in run.output
        # A warning names the kernel's temporary file, so nbval would never pass.
        assert [str(warning.message) for warning in run.warnings] == []


@pytest.mark.parametrize("number", helpers.NOTEBOOK_NUMBERS)
def test_main_result_is_compared_text_that_changes_with_data(number):
    notebook = helpers.read_notebook(number, FILE="birds.csv", LABEL="species")
    outputs = set()

    for seed in (0, 1):  # The labels and the size stay the same.
        helpers.write_untidy_table("birds.csv", 40, seed)
        outputs.add(helpers.Session().run_until(notebook, MAIN_RESULTS[number]))

    assert len(outputs) == 2
    assert not helpers.has_tag(helpers.find_cell(notebook, MAIN_RESULTS[number]), "nbval-ignore-output")


@pytest.mark.parametrize("number", [2, 3, 4, 5, 6, 8])
def test_panels_accept_extreme_values_on_twelve_rows(number):
    variables = run_notebook(number, "twelve.csv").variables
    panels = [value for value in variables.values() if isinstance(value, Explorer)]

    assert panels
    for panel in panels:
        assert panel.drive().notna().all(axis=None)


def test_normalization_names_libsvm_feature_by_file_index():
    assert run_notebook(3, "counts.svm").variables["fractions"].idxmax() == "7"


def test_selection_names_libsvm_feature_by_file_index():
    variables = run_notebook(6, "counts.svm").variables

    assert variables["first_steps"]["accuracy"].iloc[0] in {"2", "7"}  # Each gives the row's direction.
    assert variables["panel"].result["kept"].split(", ")[0] in {"2", "7"}


def test_learned_metrics_names_libsvm_feature_by_file_index():
    assert run_notebook(10, "counts.svm").variables["importances"].idxmax() in {"2", "7"}


@pytest.mark.parametrize("file_name", ["birds.csv", "counts.svm"])
def test_explanation_counts_unlabeled_row(file_name):
    assert run_notebook(1, file_name).variables["voters"]["train_row"][0] == 1


def test_suspects_count_unlabeled_row():
    assert run_notebook(5, "counts.svm").variables["suspects"].index[0] == 9
