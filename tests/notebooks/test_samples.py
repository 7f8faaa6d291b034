"""The notebooks as they are stored, and the claims that they make about their controls."""

import ast
import re

import pytest

from tests.notebooks import helpers


def get_panel(number, name="panel"):
    session = helpers.Session()
    session.run_until(helpers.read_notebook(number), f"{name} = Explorer(")
    return session.variables[name]


@pytest.mark.parametrize("number", helpers.NOTEBOOK_NUMBERS)
class TestEveryNotebook:
    def test_notebook_starts_with_file_setting(self, number):
        notebook = helpers.read_notebook(number)

        assert helpers.get_code_cells(notebook)[0].source.startswith("FILE = None")
        assert "Rows are numbered from 0" in notebook.cells[0].source

    def test_assertions_are_one_line_with_message(self, number):
        for cell in helpers.get_code_cells(helpers.read_notebook(number)):
            for node in ast.walk(ast.parse(cell.source)):
                if isinstance(node, ast.Assert):
                    assert node.msg is not None, ast.unparse(node)
                    assert node.lineno == node.end_lineno, ast.unparse(node)

    def test_links_point_to_existing_files(self, number):
        text = "\n".join(cell.source for cell in helpers.read_notebook(number).cells)

        targets = re.findall(r"\]\((\S+\.(?:ipynb|md))\)", text)

        assert targets
        assert [target for target in targets if not (helpers.NOTEBOOK_DIRECTORY / target).exists()] == []


def test_noise_panel_weak_noise_hurts_only_after_scaling():
    weak_noise = get_panel(3).drive().loc["noise_scale = 0.01"]

    assert weak_noise["none"] > 0.95
    assert weak_noise[["minmax", "std"]].max() < 0.9


def test_noise_panel_scaling_limits_loss_from_strong_noise():
    panel = get_panel(3)

    panel.controls["noise_scale"].value = 100

    assert panel.result["none"] < 0.45
    assert panel.result["std"] > 0.8


def test_bootstrap_panel_moves_nothing_with_one_neighbor():
    panel = get_panel(4)

    panel.controls["neighbors"].value = 1

    assert panel.result == {"mean displacement": 0}


@pytest.mark.parametrize("max_removed", [0.05, 0.1, 0.2])
def test_pruning_panel_removes_max_removed(max_removed):
    panel = get_panel(5)

    panel.controls["max_removed"].value = max_removed

    assert panel.result == {"removed": pytest.approx(max_removed, abs=0.005), "stopped by": "max_removed"}


def test_pruning_panel_removes_nothing_from_clean_sample():
    panel = get_panel(5)

    panel.controls["label_noise"].value = 0

    assert panel.result == {"removed": 0, "stopped by": "target_accuracy"}


def test_timing_panel_reports_times_at_extreme_values():
    assert (get_panel(7).drive() > 0).all(axis=None)


def test_tree_panel_trades_work_for_recall():
    results = get_panel(8, "tree_panel").drive()[["recall", "rows examined"]]

    assert (results.loc["tau = 0"] < results.loc["tau = 0.5"]).all()
    assert (results.loc["rounds = 1"] < results.loc["rounds = 8"]).all()


def test_lsh_panel_trades_work_for_recall():
    results = get_panel(8, "lsh_panel").drive()[["recall", "rows examined"]]

    assert (results.loc["tables = 1"] < results.loc["tables = 12"]).all()
    assert (results.loc["bits = 12"] < results.loc["bits = 4"]).all()


def test_weights_panel_keeps_accuracy_among_noise():
    notebook = helpers.read_notebook(10)
    session = helpers.Session()
    session.run_until(notebook, "SAMPLE = FILE is None")
    session.run_cell(helpers.find_cell(notebook, "panel = Explorer("))

    results = session.variables["panel"].drive()

    assert results["learned"].min() > 0.85
    assert results.loc["noise_columns = 50", "default"] < 0.65
