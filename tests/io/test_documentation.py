import re
from pathlib import Path

import pandas as pd
import pytest

from tests.io.helpers import make_csv

DOCUMENT_PATH = Path(__file__).parents[2] / "docs" / "files.md"


@pytest.fixture(scope="module")
def example_variables(tmp_path_factory):
    """Run the page's Python examples in order, beside the files that they name."""
    directory = tmp_path_factory.mktemp("examples")
    table = make_csv(size=lambda i: i % 2 + i / 100)
    messages = "".join(
        f"you have won a free prize {i},spam\nsee you at the station {i},ham\n" for i in range(9)
    )
    contents = {
        "train.csv": table,
        "test.csv": table,
        "new.csv": "size\n0.1\n1.1\n",
        "messages.csv": "message,label\n" + messages,
        "visits.csv": make_csv(visit=str, patient=lambda i: i // 3),
    }
    for name, content in contents.items():
        (directory / name).write_text(content)
    embeddings = pd.DataFrame({"v": [[1.0, i / 9] for i in range(10)], "topic": ["a", "b"] * 5})
    embeddings.to_parquet(directory / "embeddings.parquet")
    variables = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for example in re.findall(r"```python\n(.*?)```", DOCUMENT_PATH.read_text("utf-8"), re.DOTALL):
            exec(example, variables)
    return variables


@pytest.mark.parametrize(
    ("name", "expected"),
    [("predictions", ["a", "b"]), ("loaded_predictions", ["a", "b"]), ("message_classes", ["spam"])],
)
def test_example_predicts_expected_classes(example_variables, name, expected):
    assert example_variables[name].tolist() == expected


def test_group_example_uses_neither_id_nor_group_as_feature(example_variables):
    assert example_variables["visits"].feature_names == ["size"]


def test_parquet_example_fits_on_vector_elements(example_variables):
    assert example_variables["topic_model"].feature_names_in_.tolist() == ["v[0]", "v[1]"]
