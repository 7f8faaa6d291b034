import pandas as pd
import pytest

from knnkit.io import read
from tests.io.helpers import LABELS, ROWS, assert_read_error, get_rows

ARFF = """% A comment, with 1:2 in it
@RELATION things
@attribute length numeric
@attribute 'color' {red, 'café'}
@attribute mass REAL
@attribute kind{a,b}
@data
1.5, 'red', 1200, a % why not
2.25,"café",?,b
{0 .5, 2 30}
4 café\t41 b
"""


def make_arff(declaration, values):
    rows = "".join(f"{value},a\n" for value in values)
    return f"@relation r\n@attribute x {declaration}\n@attribute c {{a}}\n@data\n{rows}"


def make_labeled_arff(labels):
    rows = "".join(f"{index / 8},{label}\n" for index, label in enumerate(labels))
    return f"@relation r\n@attribute x real\n@attribute c {{{','.join(labels)}}}\n@data\n{rows}"


def test_read_arff_parses_dense_and_sparse_rows(write_file):
    data = read(write_file(ARFF))

    assert data.feature_names == ["length", "color", "mass"]
    assert get_rows(data) == ROWS
    assert data.y.tolist() == LABELS


@pytest.mark.parametrize(
    ("token", "expected"),
    [
        ("1", "1"),
        ("NA", "NA"),
        ("2024-01-01", "2024-01-01"),
        ("'?'", "?"),
        ("' red'", " red"),
        (r"'ripe\ncorn'", "ripe\ncorn"),
        (r"'it\'s 5\% \\ \101'", "it's 5% \\ A"),
        ("'a, {b} % c'", "a, {b} % c"),
    ],
)
def test_read_arff_keeps_nominal_value(write_file, token, expected):
    assert get_rows(read(write_file(make_arff(f"{{{token}}}", [token, "?"])))) == [[expected], [None]]


@pytest.mark.parametrize("labels", [["EU", "NA", "AS"], ["bAt", "bat"], ["1.1", "1.10"], ["1", "1.0"]])
def test_read_arff_keeps_declared_classes_apart(write_file, labels):
    assert read(write_file(make_labeled_arff(labels))).y.tolist() == labels


def test_read_arff_accepts_many_declared_integer_classes(write_file):
    labels = list(range(0, 140, 10))

    assert read(write_file(make_labeled_arff(list(map(str, labels))))).y.tolist() == labels


@pytest.mark.parametrize(
    ("declaration", "token", "expected"),
    [
        ("date", "2024-02-01T10:30:00", "2024-02-01 10:30"),
        ('date "dd/MM/yyyy"', "01/02/2024", "2024-02-01"),
        ("date yyyyMMdd", "20240201", "2024-02-01"),
        ("date \"yyyy-MM-dd'T'HH:mm:ss.SSSZ\"", "2024-02-01T10:30:00.250+0100", "2024-02-01 09:30:00.25"),
        ("DATE 'd MMM yy h:mm a'", "'1 Feb 24 1:05 PM'", "2024-02-01 13:05"),
    ],
)
def test_read_arff_parses_declared_date_format(write_file, declaration, token, expected):
    data = read(write_file(make_arff(declaration, [token, "?"])))

    assert get_rows(data) == [[pd.Timestamp(expected)], [None]]


def test_read_arff_ignores_decimal_option(write_file):
    assert get_rows(read(write_file(make_arff("real", ["1.125"])), decimal=",")) == [[1.125]]


def test_read_arff_keeps_digits_of_string_attribute(write_file):
    assert get_rows(read(write_file(make_arff("string", ["007"])))) == [["007"]]


def test_read_arff_returns_numeric_id_verbatim(write_file):
    ids = ["007", str(2**60 + 1)]
    content = make_arff("integer", [f"{text},0.5" for text in ids]).replace(
        "@attribute c", "@attribute z real\n@attribute c"
    )

    assert read(write_file(content), id_column="x").ids.tolist() == ids


def test_read_arff_reports_instance_weights(write_file):
    data = read(write_file(ARFF.replace("?,b", "?,b,{2}").replace("30}", "30}, {0.5}")))

    assert get_rows(data) == ROWS
    assert "Instance weights are ignored." in data.notes


def test_read_keel_uses_inputs_and_outputs(write_file):
    content = (
        "@relation r\n@attribute out {p, q}\n@attribute a real[0.5, 2.0]\n@attribute b integer [1, 9]\n"
        "@attribute unused real\n@inputs a, b\n@outputs out\n@data\np, 0.5, 1, 7\nq, <null>, 9, 7\n"
    )

    data = read(write_file(content))

    assert get_rows(data) == [[0.5, 1], [None, 9]]
    assert data.y.tolist() == ["p", "q"]


INVALID_FILES = {
    "short row": (ARFF.replace("41 b", "41"), 11, ["3 values", "4 attributes"]),
    "undeclared value": (ARFF.replace("'red',", "Red,"), 8, ["'color'", "'Red'"]),
    "word for a number": (ARFF.replace("1200", "many"), 8, ["'mass'", "'many'"]),
    "sparse index": (ARFF.replace("2 30", "9 30"), 10, ["sparse", "below 4"]),
    "open quote": (ARFF.replace("'red',", "'red,"), 8, ["quote"]),
    "relational": (ARFF.replace("REAL", "relational"), 5, ["'mass'", "'relational'"]),
    "date": (make_arff("date dd/MM/yyyy", ["2024-02-01"]), 5, ["'x'", "'2024-02-01'"]),
    "no data line": (ARFF.partition("@data")[0], None, ["@data"]),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_arff_reports_line_of_invalid_file(write_file, name):
    content, line, fragments = INVALID_FILES[name]

    assert_read_error(write_file(content), *fragments, line=line)


def test_read_infers_century_of_declared_two_digit_years(write_file):
    header = "@relation r\n@attribute dob date yyMMdd\n@attribute kind {a,b}\n@data\n"

    dates = read(write_file(header + "550102,a\n?,a\n850102,b\n")).X["dob"]

    assert dates.dropna().astype(str).tolist() == ["1955-01-02", "1985-01-02"]
