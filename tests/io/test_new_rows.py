import json
from types import SimpleNamespace

import pandas as pd
import pytest

from knnkit import Recipe, load, save
from knnkit.io import FileSchema, get_schema, read, read_split
from tests.io.helpers import BODY, CSV, LABELS, ROWS, assert_read_error, get_rows, make_csv, make_workbook

UNTIDY_TEST = "Kind,extra,mass,color,length\nA.,0,1,RED,2\nz,0,3,blue,4\n,0,5,,6\n"


@pytest.fixture
def train(write_file):
    return read(write_file(CSV))


def test_read_like_matches_columns_and_categories(write_file, train):
    new = read(write_file(UNTIDY_TEST), like=train)

    assert get_rows(new) == [[2, "red", 1], [4, "blue", 3], [6, None, 5]]


def test_read_like_keeps_unknown_and_missing_labels(write_file, train):
    assert read(write_file(UNTIDY_TEST), like=train).y.tolist() == ["a", "z", None]


@pytest.mark.parametrize("fragment", ["'extra'", "'A.' as 'a'", "'z' (1 row)", "'RED' as 'red'", "'blue'"])
def test_read_like_reports_differences_from_training(write_file, train, fragment):
    assert fragment in repr(read(write_file(UNTIDY_TEST), like=train))


def test_read_split_equals_read_then_read_like(write_file, train):
    split_train, split_test = read_split(train.path, test_path := write_file(UNTIDY_TEST))

    assert split_train.schema == train.schema
    assert get_rows(split_test) == get_rows(read(test_path, like=train))


def test_read_like_matches_by_position_without_header(write_file, train):
    new = read(write_file(BODY), like=train)

    assert get_rows(new) == ROWS
    assert new.y.tolist() == LABELS


@pytest.mark.parametrize(
    "content",
    [
        pytest.param("length,color,mass\n,,\n1,red,2\n\n,,\n3,red,4\n,,\n\n", id="regular"),
        pytest.param("length,color,mass\n,,\n1,red,2\n \n,\n3,red,4\n,,\n", id="irregular"),
        pytest.param(",,\n1,red,2\n,,\n3,red,4\n", id="no header"),
        pytest.param(
            make_workbook(Data=[["length", "color", "mass"], [], [1, "red", 2], [], [3, "red", 4], []]),
            id="workbook",
        ),
    ],
)
def test_read_like_keeps_empty_rows_above_data(write_file, train, content):
    assert get_rows(read(write_file(content), like=train)) == [
        [None] * 3,
        [1, "red", 2],
        [None] * 3,
        [3, "red", 4],
    ]


@pytest.mark.parametrize(
    ("content", "options", "fragments"),
    [
        ("length,color\n1,red\n", {}, ["'mass'"]),
        ("1,red\n", {}, ["2 columns", "3 features"]),
        ("a 1:1\n", {}, ["LIBSVM", "table"]),
        (CSV, {"drop": "mass"}, ["drop=", "'mass'"]),
        (CSV, {"label": "mass"}, ["label=", "'mass'"]),
    ],
)
def test_read_like_rejects_mismatch(write_file, train, content, options, fragments):
    assert_read_error(write_file(content), *fragments, like=train, **options)


def test_read_like_uses_label_option_for_renamed_column(write_file, train):
    assert read(write_file(CSV.replace("kind", "truth")), like=train, label="truth").y.tolist() == LABELS


@pytest.mark.parametrize("content", ["mass,length,color\n,2,7\n", "2,7,\n", "2,7,?\n", "2 7 NA\n"])
@pytest.mark.parametrize("has_schema", [True, False])
def test_read_like_gives_one_row_training_types(write_file, train, content, has_schema):
    if not has_schema:
        train.X.attrs.clear()
    model = Recipe(n_neighbors=1).fit(train.X, train.y)

    new = read(write_file(content), like=model)

    assert get_rows(new) == [[2, "7", None]]
    assert new.y is None


@pytest.mark.parametrize("content", [CSV, BODY, "mass\n1200\n"])
def test_read_like_selects_columns_of_model(write_file, train, content):
    model = Recipe(n_neighbors=1).fit(train.X[["mass"]], train.y)

    assert get_rows(read(write_file(content), like=model))[0] == [1200]


def test_read_like_matches_array_model_by_position(write_file):
    new = read(write_file("1,2,b\n3,4,a\n"), like=SimpleNamespace(n_features_in_=2, classes_=["a", "b"]))

    assert get_rows(new) == [[1, 2], [3, 4]]
    assert new.y.tolist() == ["b", "a"]


@pytest.mark.parametrize("header", ["review\n", ""])
def test_read_like_does_not_split_single_text_column(write_file, header):
    rows = "".join(f"it broke after {i} days,{'ab'[i % 2]}\n" for i in range(9))
    train = read(write_file("review,kind\n" + rows))

    new = read(write_file(header + "fine, I think\nbad, very bad\n"), like=train)

    assert new.X["review"].tolist() == ["fine, I think", "bad, very bad"]


def test_read_like_keeps_serial_number_that_training_used(write_file):
    path = write_file(make_csv(n=lambda i: i))

    assert read(path, like=read(path, keep="n")).feature_names == ["n", "size"]


def test_saved_model_keeps_day_order(write_file, tmp_path):
    data = read(write_file("when,class\n31/01/2024,winter\n01/07/2024,summer\n?,summer\n"))
    save(Recipe(n_neighbors=1).fit(data.X, data.y), tmp_path / "model")
    model = load(tmp_path / "model")

    new = read(write_file("when\n07/01/2024\n2024-07-02\n"), like=model)

    assert model.predict(new.X).tolist() == ["winter", "summer"]


def test_model_of_padded_frame_predicts_its_file(write_file):
    path = write_file("x, color, label\n" + "1, red, a\n1, blue, b\n" * 3)
    frame = pd.read_csv(path)
    model = Recipe(n_neighbors=1).fit(frame.iloc[:, :2], frame[" label"])

    new = read(path, like=model)

    assert model.predict(new.X).tolist() == new.y.tolist() == frame[" label"].tolist()


def test_schema_round_trips_through_json(train):
    assert FileSchema.from_dict(json.loads(json.dumps(train.layout))) == train.schema


def test_schema_is_attached_to_selected_columns(train):
    assert get_schema(train.X[["mass"]]) == train.schema


def test_recipe_keeps_schema_as_layout(train):
    assert Recipe(n_neighbors=1).fit(train.X, train.y).layout_ == train.layout


@pytest.mark.parametrize(
    ("values", "new_value"),
    [
        (["900,5", "1.200,5"], "1.200"),
        (["13/01/2024", "28/02/2024"], "01/03/2024"),
        (["EU", "NA"], "NA"),
    ],
)
class TestTrainingConventions:
    """Alone, `new_value` is ambiguous. Read as in training, it is nearest to the second of `values`."""

    def test_read_like_applies_conventions_of_training_frame(self, write_file, values, new_value):
        model = Recipe(n_neighbors=1).fit(pd.DataFrame({"value": values}), ["a", "b"])

        new = read(write_file(f"value;other\n{new_value};0\n"), like=model)

        assert model.predict_proba(new.X).tolist() == [[0, 1]]

    def test_predict_applies_conventions_of_training_file(self, write_file, values, new_value):
        data = read(write_file("value;kind\n{};a\n{};b\n".format(*values)))
        model = Recipe(n_neighbors=1).fit(data.X, data.y)

        assert model.predict_proba({"value": new_value}).tolist() == [[0, 1]]


def test_predict_matches_file_value_that_pandas_read_as_missing(write_file):
    path = write_file("pool,kind\nNone,a\nGood,b\nGood,b\n")
    frame = pd.read_csv(path)
    model = Recipe(n_neighbors=1).fit(frame[["pool"]], frame["kind"])

    assert model.predict(read(path, like=model).X).tolist() == ["a", "b", "b"]


def test_read_like_gives_one_row_per_line_of_messages(write_file):
    train = read(write_file(make_csv(size=lambda i: f"this is message {'abc'[i % 3] * i} about it")))
    messages = ['"unclosed quote', "```", "#1, call now", 'he said "no"']

    assert read(write_file("\n".join(messages)), like=train).X["size"].tolist() == messages


def test_read_like_rejects_messages_under_another_column_name(write_file):
    train = read(write_file(make_csv(size=lambda i: f"this is message {'abc'[i % 3] * i} about it")))

    assert_read_error(write_file("sms_text\ncall me now\nsee you at noon\n"), "header=", line=1, like=train)


def test_read_like_rejects_categories_under_other_column_names(write_file):
    train = read(write_file("color,shape,kind\n" + "red,round,a\nblue,flat,b\n" * 10))

    path = write_file("tint,form\n" + "red,flat\nblue,round\n" * 10)

    assert_read_error(path, "header=", line=1, like=train)


def test_predict_expands_vector_column_that_training_file_had(tmp_path):
    frame = pd.DataFrame({"vector": [[0.0, 1.0], [1.0, 0.0]], "label": ["a", "b"]})
    frame.to_parquet(tmp_path / "rows")
    data = read(tmp_path / "rows")

    assert Recipe(n_neighbors=1).fit(data.X, data.y).predict(frame[::-1]).tolist() == ["b", "a"]
