"""Properties of the whole path from a file to a score, on generated tables."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from knnkit import AutoKNN, Recipe, compare, load, read, read_split, save, sweep
from knnkit.cli import main
from knnkit.widgets import workbench

pytestmark = pytest.mark.filterwarnings("ignore::knnkit.preprocessing.UnknownCategoryWarning")
seeded = settings(
    max_examples=12,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)

NEW_ROW_COUNT = 15
# Each takes a random generator and a row count.
COLUMN_MAKERS = {
    "measurement": lambda rng, count: (rng.normal(size=count) * 10.0 ** rng.integers(-1, 4)).round(3),
    "count": lambda rng, count: rng.poisson(3, count),
    "indicator": lambda rng, count: (rng.random(count) < 0.2).astype(int),
    "boolean": lambda rng, count: rng.random(count) < 0.4,
    "category": lambda rng, count: rng.choice(["red", "green", "dark blue"], count),
    "rare_category": lambda rng, count: rng.choice(list("pqrstuv"), count, p=[0.88] + [0.02] * 6),
    "date": lambda rng, count: (
        pd.Timestamp("1980-01-01") + pd.to_timedelta(rng.integers(9000, size=count), "D")
    ),
}


@st.composite
def generate_tables(draw):
    """Return a training table with a `label` column, and new rows without one."""
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    train_count = draw(st.integers(30, 80))
    row_count = train_count + NEW_ROW_COUNT
    kinds = ["measurement", *draw(st.lists(st.sampled_from(list(COLUMN_MAKERS)), min_size=1, max_size=4))]
    table = pd.DataFrame({f"{kind}_{i}": COLUMN_MAKERS[kind](rng, row_count) for i, kind in enumerate(kinds)})
    signal = table.iloc[:, 0] / table.iloc[:, 0].std() + rng.normal(size=row_count)
    for name in draw(st.sets(st.sampled_from(list(table.columns)))):
        table[name] = table[name].mask(rng.random(row_count) < 0.1)
    new_rows = table[train_count:]
    # An entirely missing last row cannot be told from a trailing empty row.
    new_rows = new_rows.loc[: new_rows.dropna(how="all").index[-1]]
    return table[:train_count].assign(label=np.where(signal > 0, "high", "low")[:train_count]), new_rows


def write_arff(table, path):
    lines = ["@relation generated"]
    for name, column in table.items():
        values = column.dropna()
        if column.dtype.kind == "M":
            declaration = 'date "yyyy-MM-dd"'
        elif column.dtype.kind in "if":
            declaration = "numeric"
        else:
            declaration = "{" + ",".join(f"'{value}'" for value in values.unique()) + "}"
        lines.append(f"@attribute {name} {declaration}")
    data = table.to_csv(header=False, index=False, na_rep="?", quotechar="'").replace(
        "dark blue", "'dark blue'"
    )
    path.write_text("\n".join([*lines, "@data", data]))


FILE_WRITERS = {
    "csv": lambda table, path: table.to_csv(path, index=False),
    "xlsx": lambda table, path: table.to_excel(path, index=False),
    "parquet": lambda table, path: table.to_parquet(path, index=False),
    "arff": write_arff,
}


def write_files(directory, train, new_rows, extension="csv"):
    paths = directory / f"train.{extension}", directory / f"new.{extension}"
    for table, path in zip((train, new_rows), paths, strict=True):
        FILE_WRITERS[extension](table, path)
    return paths


def predict_from_files(train_path, new_path):
    train, new_rows = read_split(train_path, new_path)
    return Recipe().fit(train.X, train.y).predict_proba(new_rows.X)


def predict_from_frames(train, new_rows):
    return Recipe().fit(train.drop(columns="label"), train["label"]).predict_proba(new_rows)


# Each takes the row count, and returns a name, a position and the values of the training and new rows.
UNINFORMATIVE_COLUMNS = {
    "constant": lambda count: ("site", 1, [2.5] * (count - NEW_ROW_COUNT) + [7e3] * NEW_ROW_COUNT),
    "constant_category": lambda count: (
        "site",
        1,
        ["north"] * (count - NEW_ROW_COUNT) + ["south"] * NEW_ROW_COUNT,
    ),
    "serial_number": lambda count: ("record", 0, 1001 + 3 * np.arange(count)),
    "named_serial_number": lambda count: ("customer_id", 2, np.arange(count)),
    "timestamp": lambda count: ("logged", 1, pd.date_range("2024-03-01 08:15", periods=count, freq="97min")),
}


@pytest.mark.parametrize("kind", UNINFORMATIVE_COLUMNS)
@seeded
@given(tables=generate_tables())
def test_uninformative_column_changes_no_prediction(kind, tables, tmp_path):
    train, new_rows = (table.copy() for table in tables)
    expected = predict_from_files(*write_files(tmp_path, train, new_rows))

    name, position, values = UNINFORMATIVE_COLUMNS[kind](len(train) + NEW_ROW_COUNT)
    train.insert(position, name, values[: len(train)])
    new_rows.insert(position, name, values[len(train) :][: len(new_rows)])

    assert_allclose(predict_from_files(*write_files(tmp_path, train, new_rows)), expected, atol=1e-9)


@pytest.mark.parametrize("extension", FILE_WRITERS)
@seeded
@given(tables=generate_tables())
def test_file_predicts_as_data_frame(extension, tables, tmp_path):
    probabilities = predict_from_files(*write_files(tmp_path, *tables, extension))

    assert len(probabilities) == len(tables[1])
    assert_allclose(probabilities, predict_from_frames(*tables), atol=1e-9)


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv])
@seeded
@given(tables=generate_tables())
def test_frame_from_csv_predicts_as_data_frame(read_csv, tables, tmp_path):
    train, new_rows = map(read_csv, write_files(tmp_path, *tables))

    model = Recipe().fit(train[list(train.columns[:-1])], train["label"])

    reordered_rows = new_rows[list(new_rows.columns[::-1])]
    assert_allclose(model.predict_proba(reordered_rows), predict_from_frames(*tables), atol=1e-9)


@seeded
@given(tables=generate_tables())
def test_command_and_saved_models_predict_as_recipe(tables, tmp_path):
    train, new_rows = tables
    train_path, new_path = write_files(tmp_path, train, new_rows)
    expected = predict_from_frames(train, new_rows)
    command_model = tmp_path / "command.knn"
    frame_model = tmp_path / "frame.knn"
    output_path = tmp_path / "out.csv"
    save(Recipe().fit(train.drop(columns="label"), train["label"]), frame_model)

    for argv in [train_path, "--save", command_model], [command_model], [frame_model]:
        assert main([*map(str, [*argv, new_path, "--output", output_path]), "--probabilities"]) == 0
        assert_allclose(pd.read_csv(output_path).filter(like="probability_"), expected, atol=1e-9)
    assert_allclose(load(command_model).predict_proba(new_rows), expected, atol=1e-9)


def score_with_command(path, capsys):
    assert main([str(path), "1", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["accuracy"]


def score_with_compare(path, capsys):
    data = read(path)
    return compare([Recipe(n_neighbors=1, select=2)], data.X, data.y)["score"].item()


def score_with_sweep(path, capsys):
    data = read(path)
    return sweep(data.X, data.y)["accuracy"].max()


def score_with_autoknn(path, capsys):
    data = read(path)
    return AutoKNN(cv=3).fit(data.X, data.y).results_["score"].max()


def score_with_workbench(path, capsys):
    panel = workbench(path)
    panel.controls["n_neighbors"].value = 1
    return panel.accuracy


@pytest.mark.parametrize(
    "compute_score",
    [score_with_command, score_with_compare, score_with_sweep, score_with_autoknn, score_with_workbench],
)
@pytest.mark.parametrize("copy_count", [1, 3])
@settings(seeded, max_examples=2)
@given(seed=st.integers(0, 2**16))
def test_shuffled_labels_score_at_chance(compute_score, copy_count, seed, tmp_path, capsys):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({kind: make_column(rng, 200) for kind, make_column in COLUMN_MAKERS.items()})
    table["count"] = table["count"].mask(rng.random(200) < 0.1)
    table["label"] = rng.permutation(["high", "low"] * 100)
    pd.concat([table] * copy_count).to_csv(tmp_path / "noise.csv", index=False)

    # The standard error is 0.035, and the best of many settings lies about 3 of them above 0.5.
    assert 0.35 < compute_score(tmp_path / "noise.csv", capsys) < 0.66
