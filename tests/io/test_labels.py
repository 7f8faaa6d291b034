from types import SimpleNamespace

import pytest

from knnkit.io import limits, read, read_split
from tests.io.helpers import CSV, assert_read_error, make_csv


def make_labeled_csv(labels, name="kind"):
    return f"size,{name}\n" + "".join(f"{index / 8},{label}\n" for index, label in enumerate(labels))


@pytest.mark.parametrize("label", ["color", "COLOR", 2, "2", -3])
def test_read_finds_label_option(write_file, label):
    assert read(write_file(CSV), label=label).y[0] == "red"


def test_read_finds_label_by_conventional_name(write_file):
    assert read(write_file(CSV.replace("color", "Target"))).y[0] == "red"


def test_read_drops_named_columns(write_file):
    assert read(write_file(CSV), drop=["mass", "first"]).feature_names == ["color"]


def test_read_rejects_unknown_column(write_file):
    assert_read_error(write_file(CSV), "label=", "1 to 4", "'length', 'color'", "'0'", label=0)


@pytest.mark.parametrize("option", ["drop", "id_column", "group_column", "time_column"])
def test_read_rejects_label_with_another_role(write_file, option):
    assert_read_error(write_file(CSV), "label=", f"{option}=", "'kind'", label="kind", **{option: "last"})


CONTINUOUS_TARGETS = {
    "decimals": lambda i: i / 8,
    "integers": lambda i: 300 + i * 7,
    "decimal commas": lambda i: f"{i % 30},5",
    "prices": lambda i: f"${i % 30 + 1},250",
}


@pytest.mark.parametrize("target", CONTINUOUS_TARGETS)
@pytest.mark.parametrize("options", [{}, {"label": "kind"}])
def test_read_rejects_continuous_target(write_file, target, options):
    content = make_csv(120, grade=lambda i: i % 3, size=lambda i: i / 4, kind=CONTINUOUS_TARGETS[target])

    assert_read_error(write_file(content), "'kind'", "continuous", "label=", "'grade' (3 values)", **options)


@pytest.mark.parametrize(
    "make_label",
    [
        pytest.param(lambda i: f"model {i % 305}", id="names"),
        pytest.param(lambda i: f"2024-01-0{i % 9 + 1}", id="dates"),
        pytest.param(lambda i: "checked", id="constant"),
    ],
)
def test_read_rejects_unlikely_last_column(write_file, make_label):
    content = make_csv(398, grade=lambda i: i % 3, size=lambda i: i / 4, kind=make_label)

    assert_read_error(write_file(content), "'kind'", "label=", "'grade' (3 values)")


def test_read_accepts_many_integer_classes_under_label_name(write_file):
    labels = [10 * (i % 14) for i in range(60)]

    assert read(write_file(make_labeled_csv(labels, "label"))).y.tolist() == labels


def test_read_merges_spellings_of_one_integer(write_file):
    data = read(write_file(make_labeled_csv(["+1", "1.0", "+1", "2"])))

    assert data.y.tolist() == [1, 1, 1, 2]
    assert data.spell([1]) == ["+1"]


@pytest.mark.parametrize("labels", [["1.1", "1.10"], ["01", "1"]])
def test_read_rejects_labels_equal_only_as_numbers(write_file, labels):
    assert_read_error(write_file(make_labeled_csv(labels)), *map(repr, labels), "text='kind'")


def test_read_text_option_keeps_labels_verbatim(write_file):
    path = write_file(make_labeled_csv(["1.1", "1.10", "2"]))
    train, test = read_split(path, path, text="kind")

    assert train.y.tolist() == test.y.tolist() == ["1.1", "1.10", "2"]


def test_read_rejects_na_label_among_codes(write_file):
    assert_read_error(write_file(make_labeled_csv(["EU", "NA", "APAC"])), "'NA'", "na_values=")


@pytest.mark.parametrize(("na_values", "expected"), [("", ["EU", "NA"]), ([], ["EU", "NA"]), ("NA", ["EU"])])
def test_read_na_values_resolves_na_label(write_file, na_values, expected):
    assert read(write_file(make_labeled_csv(["EU", "NA"])), na_values=na_values).y.tolist() == expected


def test_read_like_keeps_na_class(write_file):
    path = write_file(make_labeled_csv(["EU", "NA"]))

    assert read(path, like=read(path, na_values="")).y.tolist() == ["EU", "NA"]


def test_read_leaves_out_na_label_among_words(write_file):
    data = read(write_file(make_labeled_csv(["yes", "NA", "no"])))

    assert data.y.tolist() == ["yes", "no"]
    assert data.row_numbers.tolist() == [1, 3]


def test_read_rejects_labels_differing_in_case(write_file):
    assert_read_error(write_file(make_labeled_csv(["Yes", "yes"])), "'Yes' and 'yes'", "label_case='merge'")


@pytest.mark.parametrize(("label_case", "expected"), [("merge", "yes"), ("keep", "Yes")])
def test_read_uses_label_case_option(write_file, label_case, expected):
    data = read(write_file(make_labeled_csv(["Yes", "yes", "yes", "no"])), label_case=label_case)

    assert data.y.tolist() == [expected, "yes", "yes", "no"]


@pytest.mark.parametrize(
    ("classes", "labels"),
    [([False, True], ["0", "1"]), ([False, True], ["FALSE", "true"]), ([0, 1], ["False", "True"])],
)
def test_read_like_matches_booleans_and_binary_labels(write_file, classes, labels):
    model = SimpleNamespace(n_features_in_=1, feature_names_in_=["size"], classes_=classes)

    assert repr(read(write_file(make_labeled_csv(labels)), like=model).y.tolist()) == repr(classes)


def test_read_rejects_too_many_classes(write_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CLASSES", 1)

    assert_read_error(write_file(CSV), "at most 1", "got 2")


def test_read_rejects_equal_integers_among_decimal_codes(write_file):
    content = make_csv(kind=lambda i: ["250.0", "250.00", "401.9"][i % 3])

    assert_read_error(write_file(content), "'250.0' and '250.00'", "text=", label="kind")


def test_read_rejects_na_label_beside_hyphenated_codes(write_file):
    assert_read_error(
        write_file(make_csv(size=str, kind=lambda i: ["NA", "EU-W", "EU-E"][i % 3])), "na_values="
    )


def test_read_leaves_out_na_label_beside_booleans(write_file):
    content = make_csv(size=str, kind=lambda i: ["NA", "TRUE", "FALSE"][i % 3])

    assert len(read(write_file(content)).y) == 20
