import gzip
import io
import random

import numpy as np
import pandas as pd
import pytest

from knnkit.io import FileError, limits, read
from knnkit.io.tables import delimited, raw_table
from knnkit.io.tables.column import Column
from tests.io.helpers import BODY, CSV, HEADER, LABELS, ROWS, assert_read_error, get_rows, make_csv

SEMICOLONS = CSV.replace(",", ";").replace(".", ",")


def quote_cells(text, quote):
    return "".join(quote + line.replace(",", f"{quote},{quote}") + quote + "\n" for line in text.splitlines())


def add_row_names(names):
    return HEADER + "".join(f'"{name}",{line}\n' for name, line in zip(names, BODY.splitlines(), strict=True))


DIALECTS = {
    "commas": CSV,
    "tabs": CSV.replace(",", "\t"),
    "runs of spaces": CSV.replace(",", "   "),
    "padding": CSV.replace(",", " , "),
    "padded quotes": quote_cells(CSV, '"').replace(",", ",  "),
    "decimal commas": SEMICOLONS,
    "decimal commas and spaces": SEMICOLONS.replace(";", " "),
    "delimiter hint": "sep=;\n" + SEMICOLONS,
    "thousands points": SEMICOLONS.replace("1200", "1.200"),
    "thousands commas": CSV.replace("1200", '"$1,200"'),
    "double quotes": quote_cells(CSV, '"'),
    "single quotes": quote_cells(CSV, "'"),
    "some single quotes": CSV.replace("red", "'red'"),
    "BOM and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "trailing delimiter": CSV.replace("\n", ",\n"),
    "trailing delimiter below the header": HEADER + BODY.replace("\n", ",\n"),
    "blank lines": CSV.replace("\n", "\n\n  \n"),
    "title": "Survey of things, 2024\n\n" + CSV,
    "padded title": "Survey,,,\nExported,2024,,\n" + CSV,
    "title as wide as the table": "Things that we measured\n" + CSV.replace(",", " "),
    "commented header": "# " + CSV.replace(",", " "),
    "saved index": pd.read_csv(io.StringIO(CSV)).to_csv(),
    "R row numbers": add_row_names([1, 2, 5, 9]),
    "R row names": add_row_names(["Fiat 128", "Honda", "Mazda", "Volvo"]),
    "combining accent": CSV.replace("é", "e\u0301", 1),
    **{f"missing {marker!r}": CSV.replace("?", marker) for marker in ("", "NA", "NaN")},
    "gzip": gzip.compress(CSV.encode()),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_read_gives_same_table_for_dialect(write_file, dialect):
    data = read(write_file(DIALECTS[dialect]))

    assert data.feature_names == ["length", "color", "mass"]
    assert get_rows(data) == ROWS
    assert data.y.tolist() == LABELS


@pytest.mark.parametrize("dialect", DIALECTS)
def test_read_like_gives_same_rows_for_dialect(write_file, dialect):
    data = read(write_file(DIALECTS[dialect]), like=read(write_file(CSV)))

    assert get_rows(data) == ROWS
    assert data.y.tolist() == LABELS


def test_read_skips_empty_training_rows(write_file):
    assert get_rows(read(write_file(CSV.replace("\n", "\n,,,\n")))) == ROWS


def test_dataset_repr_reports_classes_and_missing_values(write_file):
    text = repr(read(write_file(CSV)))

    assert "'kind', with 2 classes: 'a' 2, 'b' 2." in text
    assert "1 missing value in 1 row: 'mass' 1." in text


def test_read_keeps_delimiter_inside_single_quotes(write_file):
    data = read(write_file("town,kind\n'Bern, BE',a\n'O''Fallon',b\n'Bern, BE',a\n"))

    assert data.X["town"].tolist() == ["Bern, BE", "O'Fallon", "Bern, BE"]


def test_read_keeps_apostrophes_that_are_not_quotes(write_file):
    data = read(write_file("era,kind\n'90s,a\n'80s,b\n'90s,a\n"))

    assert data.X["era"].tolist() == ["'90s", "'80s", "'90s"]


def test_read_keeps_unpaired_quotes_in_tab_separated_text(write_file):
    data = read(write_file('note\tkind\n"hi\ta\nso "so"\tb\n"hi\ta\n'))

    assert data.X["note"].tolist() == ['"hi', 'so "so"', '"hi']


def test_read_uses_delimiter_option(write_file):
    assert get_rows(read(write_file(CSV.replace(",", ":")), delimiter=":")) == ROWS


def test_read_uses_format_option(write_file):
    path = write_file("a 1:10\nb 2:20\na 1:30\n")

    assert read(path, format="csv", label=1, header=False).X.shape == (3, 1)


def test_read_uses_encoding_option(write_file):
    assert get_rows(read(write_file(CSV.encode("utf-16")), encoding="utf-16")) == ROWS


@pytest.mark.parametrize(
    ("name", "value"), [("format", "json"), ("delimiter", "::"), ("label_case", "lower")]
)
def test_read_rejects_invalid_option(write_file, name, value):
    with pytest.raises(ValueError, match=f"{name}=.*got '{value}'"):
        read(write_file(CSV), **{name: value})


@pytest.mark.parametrize("content", [BODY, "Survey\n" + BODY, SEMICOLONS.partition("\n")[2]])
def test_read_without_header_keeps_first_row(write_file, content):
    assert get_rows(read(write_file(content))) == ROWS


@pytest.mark.parametrize("header", ["", "tax,war,party\n"])
def test_read_detects_header_among_text_columns(write_file, header):
    assert read(write_file(header + "y,n,left\nn,y,right\ny,y,left\nn,n,right\n")).X.shape == (4, 2)


def test_read_detects_default_pandas_header(write_file):
    content = pd.DataFrame([[0.5, 1.5, 1], [2.5, 3.5, 0]]).to_csv(index=False)

    assert read(write_file(content)).y.tolist() == [1, 0]


def make_spectra(header):
    """Return 30 rows of small integers, with a label that often has a new value if its name is a word."""
    feature_count = header.count(",")
    rows = np.random.default_rng(0).integers(9, size=(30, feature_count + 1)).astype(str).tolist()
    if header[-1].isalpha():
        rows = [[*row[:-1], f"s{index % 12}"] for index, row in enumerate(rows)]
    return "".join(f"{line}\n" for line in [header, *map(",".join, rows)])


@pytest.mark.parametrize("header", ["400,410,420,species", "900.5,800.5,700.5,0", "1,2,3,4,5,6,7,8"])
def test_read_detects_evenly_spaced_numeric_header(write_file, header):
    assert read(write_file(make_spectra(header))).feature_names == header.split(",")[:-1]


@pytest.mark.parametrize("header", ["400,410,species", "443,490,665,species", "0,1,2", "0,1,2,3,0"])
def test_read_rejects_ambiguous_numeric_header(write_file, header):
    assert_read_error(write_file(make_spectra(header)), "header=True", line=1)


@pytest.mark.parametrize("first_row", ["1,2,3,4", "400,7,420,1"])
def test_read_keeps_first_row_of_numeric_data(write_file, first_row):
    assert len(read(write_file(make_spectra(first_row))).X) == 31


def test_read_like_matches_numeric_header_by_name(write_file):
    train = read(write_file(make_spectra("400,410,420,species")))

    assert get_rows(read(write_file("410,400,420\n1,2,3\n"), like=train)) == [[2, 1, 3]]


@pytest.mark.parametrize("row_count", [2, 200])
@pytest.mark.parametrize(
    ("cell", "expected"), [(r"'it\'s, too'", "it's, too"), (r"'\'a\''", "'a'"), (r"'C:\d\'", "C:\\d\\")]
)
def test_read_decodes_backslash_in_single_quotes(write_file, row_count, cell, expected):
    content = "x,word,kind\n" + "0.5,'red',a\n" * row_count + f"1.5,{cell},b\n"

    assert read(write_file(content)).X["word"].tolist()[-2:] == ["red", expected]


NUMERIC_HEADER = "400,410,fruit\n" + "1,2,pear\n3,4,plum\n" * 10
YEAR_HEADER = "land,2019,2020,kind\n" + "".join(f"n{i},{i / 8},{i / 4},{'ab'[i % 2]}\n" for i in range(30))


@pytest.mark.parametrize("content", [NUMERIC_HEADER, YEAR_HEADER])
def test_read_rejects_ambiguous_header(write_file, content):
    assert_read_error(write_file(content), "header=True", "--no-header", line=1)


@pytest.mark.parametrize("options", [{"header": True}, {"label": "fruit"}])
def test_read_resolves_ambiguous_header_by_option(write_file, options):
    assert read(write_file(NUMERIC_HEADER), **options).feature_names == ["400", "410"]


INVALID_TABLES = {
    "word among numbers": (CSV.replace("30", "thirty"), 4, ["'mass'", "'thirty'"]),
    "infinity": (CSV.replace("30", "inf"), 4, ["'mass'", "'inf'"]),
    "word in the first row": (BODY.replace("1200", "many"), 1, ["'many'"]),
    "words below the header": ("u,v,w,kind\nlow,high,1,a\n" + "1,2,3,a\n4,5,6,b\n" * 5, 2, ["'u'", "'low'"]),
    "repeated header": (CSV + CSV, 6, ["'length'"]),
    "short row": (CSV.replace(",30", ""), 4, ["3 values", "4 columns"]),
    "short first row": (BODY.replace(",1200,a", ""), 1, ["2 values"]),
    "long row": (CSV.replace("30", "3,0"), 4, ["5 values", "4 columns"]),
    "short header": (CSV.replace("mass,", ""), 2, ["4 values", "header has 3"]),
    "open quote": (CSV.replace("30,a", '30,"a'), 4, ["quote"]),
    "totals": (CSV + "Total,,1271,\n", 6, ["totals"]),
    "encoding": (CSV.encode("cp1252"), 3, ["encoding="]),
    "only a header": (HEADER, 1, ["no rows"]),
    "JSON": ('[{"a":1,"b":"x"},\n{"a":2,"b":"z"}]', None, ["JSON"]),
}


@pytest.mark.parametrize("name", INVALID_TABLES)
def test_read_reports_line_of_invalid_table(write_file, name):
    content, line, fragments = INVALID_TABLES[name]

    assert_read_error(write_file(content), *fragments, line=line)


def test_read_does_not_take_times_for_libsvm_entries(write_file):
    content = make_csv(9, size=lambda i: i / 8, start=lambda i: f"10:{30 * (i % 2):02}").replace(",", "\t")

    assert read(write_file(content)).feature_names == ["size", "start"]


def test_read_rejects_too_many_columns(write_file):
    assert_read_error(write_file("1," * limits.MAX_TABLE_COLUMNS + "a"), "100,001")


@pytest.fixture
def long_table():
    values = np.random.default_rng(0).normal(size=(9000, 3)).tolist()
    return values, "a,b,c,class\n\n" + "".join(f"{a!r},{b!r},{c!r},{int(a > 0)}\n" for a, b, c in values)


def test_read_parses_long_table_exactly(write_file, long_table):
    values, content = long_table

    assert get_rows(read(write_file(content))) == values


@pytest.mark.parametrize(("row", "fragment"), [("1,oops,3,0", "'oops'"), ("1,2,0", "3 values")])
def test_read_reports_late_line_of_long_table(write_file, long_table, row, fragment):
    assert_read_error(write_file(f"{long_table[1]}{row}\n1,2,3,0\n"), fragment, line=9003)


def test_read_returns_writable_frame(write_file):
    X = read(write_file(CSV)).X
    X.loc[0, "length"] = 9

    assert X["length"][0] == 9


CELL_GENERATORS = {
    "integer": lambda rng, row: str(rng.randrange(-5, 999)),
    "exact": lambda rng, row: repr(rng.gauss(0, 1) * 10 ** rng.randrange(-30, 30)),
    "milli": lambda rng, row: f"{rng.uniform(1, 99):.3f}",
    "late": lambda rng, row: "735" if row < 80 else rng.choice(["990", "1.065", "412"]),
    "missing": lambda rng, row: rng.choice(["100", "250", "?", "NA"]),
    "comma": lambda rng, row: f'"{rng.randrange(9)},{rng.randrange(99)}"',
    "town": lambda rng, row: rng.choice(["Oslo", '"Bern,  BE"', '"two\nlines"', "?", "Tromsø"]),
    "grade": lambda rng, row: rng.choice(["02", "4", "more"]),
    "sold": lambda rng, row: rng.choice(["TRUE", "FALSE"]),
    "day": lambda rng, row: f"2024-03-{rng.randrange(1, 29):02}",
    "id": lambda rng, row: str(2**60 + row),
    "number": lambda rng, row: str(row + 1),
}
FAULTS = ["", "?", "many", "inf", "1e999", "1,5", "1.500", '"', '5"', "# note", "\n", " 7 ", "Total", "True"]


def make_random_table(rng):
    delimiter = rng.choice(",;\t |")
    names = rng.sample(sorted(CELL_GENERATORS), rng.randrange(1, 6))
    rows = [
        [*(CELL_GENERATORS[name](rng, row) for name in names), rng.choice(["+1", "-1"])] for row in range(130)
    ]
    for _ in range(rng.randrange(3)):
        row = rng.choice([rows[-1], *rows[70:]])
        index = rng.randrange(len(row))
        edits = [rng.choice(FAULTS)], row[:1] * 2, [f"{row[index]}\n{delimiter * len(names)}\n"]
        row[index : index + 1] = rng.choices(edits, [6, 1, 1])[0]
    if rng.random() < 0.8:
        rows.insert(0, [*names, "kind"])
    line_end = rng.choice(["\n", "\n", "\r\n", "\r", "\n\n", delimiter + "\n"])
    padding = rng.choice(["", "", " "])
    title = rng.choice(["", "Survey\n\n"])
    return title + "".join((delimiter + padding).join(row) + line_end for row in rows)


def get_outcome(path, **options):
    try:
        data = read(path, **options)
    except FileError as error:
        return str(error)
    return get_rows(data), repr(data.y), data.notes, data.schema


@pytest.mark.parametrize("seed", range(4))
def test_arrow_parser_agrees_with_csv_module(write_file, monkeypatch, seed):
    monkeypatch.setattr(raw_table, "_MIN_HEAD_CELLS", 0)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 2000)
    rng = random.Random(seed)
    outcome_types = set()
    for _ in range(30):
        path = write_file(make_random_table(rng), "table")
        options = rng.choice([{}, {}, {"text": 1}, {"label": 1}, {"decimal": ","}])
        with monkeypatch.context() as patch:
            patch.setattr(delimited, "_split_with_arrow", lambda *_: None)
            patch.setattr(Column, "plain_numbers", None)
            expected = get_outcome(path, **options)
        assert get_outcome(path, **options) == expected, (options, path.read_bytes())
        outcome_types.add(type(expected))

    assert outcome_types == {str, tuple}


def test_read_raises_only_file_error_for_corrupt_text(write_file):
    rng = random.Random(0)
    train = read(write_file(CSV))
    arff = "@relation r\n@attribute length real\n@attribute c {a,'b c'}\n@data\n1,a\n{0 2, 1 'b c'}\n"
    outcome_types = set()
    for _ in range(400):
        characters = list(rng.choice([CSV, BODY, SEMICOLONS, arff]))
        for _ in range(rng.randrange(6)):
            index = rng.randrange(len(characters) + 1)
            characters[index : index + rng.randrange(9)] = rng.choice("\n\r\t ,;\"'#%{}?1.e:\xa0")
        path = write_file("".join(characters[: rng.randrange(2 * len(characters))]), "corrupt")
        try:
            outcome_types.add(type(read(path, like=rng.choice([None, train])).X))
        except FileError:
            outcome_types.add(FileError)

    assert {pd.DataFrame, FileError} <= outcome_types
