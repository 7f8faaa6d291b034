"""Run notebooks and store their outputs: ``python notebooks/refresh.py [NOTEBOOK ...]``.

Without arguments it runs all notebooks. A notebook that fails keeps its stored outputs.
"""

import argparse
import base64
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from PIL import Image

NOTEBOOK_DIRECTORY = Path(__file__).resolve().parent
# Equal on every machine: no widget state and no Python version.
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def find_notebook(name: str) -> Path:
    """Return the notebook with this path or this number."""
    matches = [Path(name)] if Path(name).is_file() else list(NOTEBOOK_DIRECTORY.glob(f"{name}-*.ipynb"))
    if len(matches) != 1:
        raise argparse.ArgumentTypeError(f"NOTEBOOK must be a notebook's path or number, got {name!r}.")
    return matches[0]


def run_ruff(*arguments: str | Path) -> bool:
    """Return whether ruff succeeded."""
    return subprocess.run([sys.executable, "-m", "ruff", *arguments, "--quiet"]).returncode == 0


def compress_png(encoded_png: str) -> str:
    """Reduce a base64 PNG to 256 colors, which makes it about a third of the size."""
    image = Image.open(io.BytesIO(base64.b64decode(encoded_png))).convert("RGB")
    file = io.BytesIO()
    image.quantize(method=Image.Quantize.MAXCOVERAGE).save(file, "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()


def clean_outputs(cell: nbformat.NotebookNode) -> None:
    """Remove the remains of progress bars and the references to live widgets, and compress the images."""
    cell.outputs = [output for output in cell.outputs if output.get("data") != {}]
    for output in cell.outputs:
        data = output.get("data", {})
        data.pop("application/vnd.jupyter.widget-view+json", None)
        if "image/png" in data:
            data["image/png"] = compress_png(data["image/png"])


def execute_notebook(path: Path) -> None:
    """Run the notebook at `path`, and write it back with its outputs."""
    notebook = nbformat.read(path, as_version=4)
    client = NotebookClient(
        notebook,
        kernel_name="python3",
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
    )
    with tempfile.TemporaryDirectory() as directory:  # A model that the user saved must not be loaded.
        client.execute(cwd=directory)
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        cell.metadata.pop("execution", None)
        if cell.cell_type == "code":
            clean_outputs(cell)
    nbformat.write(notebook, path)


def refresh_notebook(path: Path) -> bool:
    """Format, run and lint one notebook, and return whether all three succeeded."""
    run_ruff("check", "--select", "I", "--fix", path)
    run_ruff("format", path)
    try:
        execute_notebook(path)
    except CellExecutionError as error:
        print(error, file=sys.stderr)
        return False
    return run_ruff("check", path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=find_notebook, help="paths or numbers (default: all)")
    exit_status = 0
    for path in parser.parse_args().notebooks or sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb")):
        if refresh_notebook(path):
            print(f"{path.name}: refreshed")
        else:
            print(f"{path.name}: FAILED")
            exit_status = 1
    return exit_status


if __name__ == "__main__":
    sys.exit(main())
