"""Edits and runs the notebooks as a user does, and generates that user's files."""

import ast
import contextlib
import io
import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pandas as pd
from IPython.display import display

NOTEBOOK_DIRECTORY = Path(__file__).parents[2] / "notebooks"
NOTEBOOK_NUMBERS = sorted(int(path.name.split("-")[0]) for path in NOTEBOOK_DIRECTORY.glob("*.ipynb"))
FIXED_DATA_TAG = "fixed-data"  # Marks a slow cell that does not depend on FILE.


def read_notebook(number, **settings):
    """Return a notebook, with each of `settings`, such as FILE, in place of its default."""
    (path,) = NOTEBOOK_DIRECTORY.glob(f"{number}-*.ipynb")
    notebook = nbformat.read(path, 4)
    for name, value in settings.items():
        pattern = re.compile(rf"^{name} = None", re.MULTILINE)
        (cell,) = (cell for cell in get_code_cells(notebook) if pattern.search(cell.source))
        cell.source = pattern.sub(f"{name} = {value!r}", cell.source)
    return notebook


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def find_cell(notebook, text):
    """Return the only code cell that contains `text`."""
    (cell,) = (cell for cell in get_code_cells(notebook) if text in cell.source)
    return cell


def has_tag(cell, tag):
    return tag in cell.metadata.get("tags", [])


class Session:
    """Runs cells in this process, which saves the start of a kernel. `variables` is their namespace."""

    def __init__(self):
        self.variables = {}

    def run_cell(self, cell):
        """Run a cell, render its figures, and return its text output."""
        module = ast.parse(cell.source)
        last_expression = module.body.pop().value if isinstance(module.body[-1], ast.Expr) else None
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(module, "<cell>", "exec"), self.variables)
            if last_expression is not None:
                value = eval(compile(ast.Expression(last_expression), "<cell>", "eval"), self.variables)
                if value is not None:
                    getattr(value, "_ipython_display_", lambda: display(value))()
        for figure_number in plt.get_fignums():
            plt.figure(figure_number).draw_without_rendering()
        plt.close("all")
        return output.getvalue()

    def run_all(self, notebook):
        """Run the cells that depend on FILE, and return the text that nbval would compare."""
        compared_outputs = []
        for cell in get_code_cells(notebook):
            if not has_tag(cell, FIXED_DATA_TAG):
                output = self.run_cell(cell)
                if not has_tag(cell, "nbval-ignore-output"):
                    compared_outputs.append(output)
        return "".join(compared_outputs)

    def run_until(self, notebook, text):
        """Run the cells up to the one that contains `text`, and return that cell's text output."""
        cells = get_code_cells(notebook)
        last_cell = find_cell(notebook, text)
        for cell in cells[: cells.index(last_cell)]:
            self.run_cell(cell)
        return self.run_cell(last_cell)


def write_untidy_table(path, row_count, seed=0):
    """Write `row_count` labeled rows, after one without a label.

    The table has an id, missing values, dates, a constant column and a category that occurs once. Its label,
    "species", is not the last column.
    """
    rng = np.random.default_rng(seed)
    is_tern = np.arange(row_count + 1) % 2 == 0
    table = pd.DataFrame(
        {
            "id": [f"bird-{index:03}" for index in range(row_count + 1)],
            "species": np.where(is_tern, "tern", "gull"),
            "wing, cm": rng.normal(30 + 2 * is_tern, 1.5).round(1),
            "mass": rng.normal(300 - 60 * is_tern, 80).round(),
            "island": rng.choice(["Mull", "Skye", "?"], row_count + 1, p=[0.5, 0.4, 0.1]),
            "hatched": rng.choice(["2021-05-03", "2022-05-17", "2022-06-02"], row_count + 1),
            "observer": "Ann",
        }
    )
    table.loc[0, "species"] = None
    table.loc[3::9, "mass"] = np.nan
    table.loc[5, "island"] = "Iona"
    table.to_csv(path, index=False)


def write_sparse_file(path):
    """Write 60 labeled LIBSVM rows of 400 features, after one without a label.

    Feature 7 has the largest variance. It determines the class, except in row 9, whose label is wrong.
    """
    rng = np.random.default_rng(0)
    lines = []
    for row_index in range(61):
        is_positive = row_index % 2 == 1
        counts = dict.fromkeys(rng.integers(8, 401, 8).tolist(), 1) | {2: 6, 7: 30 if is_positive else 1}
        label = {0: "?", 9: "-1"}.get(row_index, "+1" if is_positive else "-1")
        lines.append(" ".join([label, *(f"{index}:{counts[index]}" for index in sorted(counts))]))
    Path(path).write_text("\n".join(lines) + "\n")
