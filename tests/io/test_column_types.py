import datetime
import io
from types import SimpleNamespace

import pandas as pd
import pytest

from knnkit import Recipe, load, save
from knnkit.io import read
from knnkit.io.tables.column_types import ColumnType, convert_column, infer_categories, infer_column_type
from tests.io.helpers import CSV, assert_read_error, get_rows, make_csv


def make_review(index):
    return f"It broke after only {index} days, sadly"


def test_read_gives_final_dtypes(write_file):
    content = make_csv(town=lambda i: "xy"[i % 2], day=lambda i: f"2024-01-0{i % 3 + 1}", review=make_review)

    dtypes = read(write_file(content), keep="review").X.dtypes

    assert dtypes.astype(str).tolist() == ["category", "datetime64[us]", "str", "float64"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["USD 664.10", "USD 1,200.00"], [664.1, 1200]),
        (["12,50 €", "1.200,00 €"], [12.5, 1200]),
        (["R$ 5", "-R$ 7"], [5, -7]),
        (["12%", "0.5 %"], [0.12, 0.005]),
        (["1,000,025", "3,400"], [1_000_025, 3400]),
        (["1.000.025", "3.400"], [1_000_025, 3400]),
        (["TRUE", "false"], [1, 0]),
        (["06:00:00", "18:00"], [0.25, 0.75]),
        (["12:00 AM", "6:00 PM"], [0, 0.75]),
        (["36:00:00", "2 days 12:00:00"], [1.5, 2.5]),
        (["6:00 a.m.", "6:00 p.m."], [0.25, 0.75]),
        (["2h 15m", "45m"], [0.09375, 0.03125]),
        (["1 day, 6 hours", "PT1H30M"], [1.25, 0.0625]),
        (["12,34,567", "1,00,000.5"], [1234567, 100000.5]),
    ],
)
def test_read_parses_formatted_numbers(write_file, texts, expected):
    assert read(write_file(make_csv(2, value=texts.__getitem__, size=str))).X["value"].tolist() == expected


@pytest.mark.parametrize("texts", [["USD 5", "EUR 7"], ["5", "7", "10:30"], ["1:02:03", "59:30"]])
def test_read_rejects_mixed_units(write_file, texts):
    content = make_csv(len(texts), value=texts.__getitem__)

    assert_read_error(write_file(content), "'value'", repr(texts[-1]), line=len(texts) + 1)


@pytest.mark.parametrize("template", ["{} mm", "{}kg", "({})", "{}-", "XOF {}", "~{}"])
def test_read_rejects_measurements_with_units(write_file, template):
    assert_read_error(write_file(make_csv(depth=lambda i: template.format(i / 8))), "'depth'", line=2)


@pytest.mark.parametrize(
    "template", ["${}k", "(${})", "{} sq ft", "{} m2", "{}/80", "{}.5 ± 0.2", "[{}.5, 2.5]", "1:{}:00+01:00"]
)
def test_read_rejects_distinct_measurements_instead_of_leaving_out_id(write_file, template):
    assert_read_error(write_file(make_csv(depth=lambda i: template.format(10 + i))), "'depth'", line=2)


@pytest.mark.parametrize("template", ["{}kg", "${}.5M"])
def test_read_rejects_repeated_measurements_instead_of_reading_categories(write_file, template):
    assert_read_error(write_file(make_csv(90, depth=lambda i: template.format(i % 30))), "'depth'", line=2)


@pytest.mark.parametrize("text", ["31DEC2024:18:30:00", "31/Dec/2024:18:30:00", "Tue Dec 31 18:30:00 2024"])
def test_read_parses_dates_of_statistics_packages_and_logs(write_file, text):
    assert str(read(write_file(make_csv(2, day=lambda i: text))).X["day"][0]) == "2024-12-31 18:30:00"


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("x;kind\n1,200;a\n3,400;b\n", 2),
        ("x;kind\n735;a\n1.065;b\n990;a\n", 3),
        ("x;u;v;kind\n735;1,5;1.5;a\n1.065;2;2;b\n", 3),
    ],
)
def test_read_rejects_ambiguous_decimal_mark(write_file, content, line):
    assert_read_error(write_file(content), "'x'", "decimal=", line=line)


@pytest.mark.parametrize(("decimal", "expected"), [(",", 1.2), (".", 1200)])
def test_read_uses_decimal_option(write_file, decimal, expected):
    assert read(write_file("x;kind\n1,200;a\n3,400;b\n"), decimal=decimal).X["x"][0] == expected


@pytest.mark.parametrize(
    "make_cell",
    [
        pytest.param(lambda i: ["2", "4", "more"][i % 3], id="scale"),
        pytest.param(lambda i: "3+" if i % 12 == 0 else str(i % 3), id="open-ended scale"),
        pytest.param(lambda i: f"PC {i // 2}" if i % 6 < 2 else str(113_000 + i // 2), id="tickets"),
        pytest.param(lambda i: f"keeper of lighthouse {i % 120}", id="repeated phrases"),
        pytest.param(lambda i: f"{i % 30}th", id="ordinals"),
        pytest.param(lambda i: f"{i % 30}{'ABC'[i % 3]}", id="seats"),
        pytest.param(lambda i: f"1.{i % 3}.10", id="versions"),
        pytest.param(lambda i: f"{i % 3 + 1}00m", id="distances"),
        pytest.param(lambda i: f"Marathon {2000 + i % 3}", id="names with years"),
        pytest.param(lambda i: f"{i % 2 + 0.5} mm", id="few values with units"),
    ],
)
def test_read_infers_categories(write_file, make_cell):
    assert read(write_file(make_csv(400, value=make_cell))).schema.text_columns == ("value",)


def test_read_text_option_keeps_numbers_as_categories(write_file):
    data = read(write_file(make_csv(3, code=["250.1", "250.10", "007"].__getitem__)), text="code")

    assert data.X["code"].cat.categories.tolist() == ["007", "250.1", "250.10"]


def test_read_reports_similar_categories(write_file):
    assert "'Male.' and 'male'" in repr(read(write_file("sex,class\nmale,1\nMale.,1\nmale,2\n")))


@pytest.mark.parametrize(
    ("texts", "expected"), [(["EU", "NA", "AS", ""], "NA"), (["M", "NA", "F"], None), (["red", "NA"], None)]
)
def test_read_keeps_na_category_only_among_codes(write_file, texts, expected):
    data = read(write_file(make_csv(value=lambda i: texts[i % len(texts)])))

    assert get_rows(data)[1][0] == expected


def test_read_na_values_adds_markers_for_numbers(write_file):
    data = read(write_file(CSV.replace("30", "-999.0").replace("41", "none")), na_values=[-999, "none"])

    assert data.X["mass"].isna().tolist() == [False, True, True, True]


def test_read_na_values_replaces_markers_for_categories(write_file):
    data = read(write_file(CSV.replace("red", "NULL")), na_values="café")

    assert [row[1] for row in get_rows(data)] == ["NULL", None, "NULL", None]


@pytest.mark.parametrize(
    "date_format",
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%y", "%m/%d/%Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %B %Y"],
)
@pytest.mark.parametrize("time_format", ["", " %H:%M", " %I:%M %p", "T%H:%M:%S+00:00"])
def test_read_parses_dates(write_file, date_format, time_format):
    dates = pd.date_range("2024-01-25", periods=20, freq="1501min" if time_format else "D").insert(3, pd.NaT)
    content = make_csv(21, when=dates.strftime(date_format + time_format).__getitem__)

    assert read(write_file(content), keep="when").X["when"].tolist() == dates.tolist()


AMBIGUOUS_DATES = make_csv(when=lambda i: f"01/{i % 12 + 1:02}/2024")


def test_read_rejects_ambiguous_day_order(write_file):
    assert_read_error(write_file(AMBIGUOUS_DATES), "'01/02/2024'", "day_first=True", line=3)


@pytest.mark.parametrize(("day_first", "month"), [(True, 2), (False, 1)])
def test_read_uses_day_first_option(write_file, day_first, month):
    assert read(write_file(AMBIGUOUS_DATES), day_first=day_first).X["when"][1].month == month


@pytest.mark.parametrize("text", ["today", "2024", "2024-02-30"])
def test_read_rejects_invalid_date(write_file, text):
    content = make_csv(when=lambda i: text if i == 4 else "2024-02-01")

    assert_read_error(write_file(content), "'when'", repr(text), line=6)


def make_short_dates(name, years):
    return make_csv(2 * len(years), **{name: lambda i: f"13/02/{years[i // 2] % 100:02}"})


@pytest.mark.parametrize(
    ("name", "years"),
    [
        ("dob", range(1940, 2006)),
        ("dob", range(1920, 2016)),
        ("dob", range(1935, 1960)),
        ("hired", range(1955, 2021)),
        ("due", range(2025, 2056)),
        ("updated", [1970, 2020, 2024]),
    ],
)
def test_read_infers_century_of_two_digit_years(write_file, name, years):
    assert read(write_file(make_short_dates(name, years))).X[name].dt.year.unique().tolist() == list(years)


def test_read_rejects_two_digit_years_that_span_a_century(write_file):
    assert_read_error(write_file(make_short_dates("dob", range(1925, 2025))), "'dob'", "four digits", "drop=")


@pytest.mark.parametrize("source", ["file", "frame"])
@pytest.mark.parametrize(
    ("texts", "new_text", "expected"),
    [
        (["13/02/55", "13/02/70", "13/02/85"], "13/02/50", pd.Timestamp("1950-02-13")),
        (["1955-02-13", "1985-02-13"], "13/02/50", pd.Timestamp("1950-02-13")),
        (["2h 15m", "1h 30m"], "45m", 0.03125),
    ],
)
def test_saved_model_parses_new_rows_as_training_did(write_file, tmp_path, source, texts, new_text, expected):
    content = make_csv(value=lambda i: texts[i % len(texts)])
    train = read(write_file(content))
    X = train.X if source == "file" else pd.read_csv(io.StringIO(content)).drop(columns="kind")
    save(Recipe().fit(X, train.y), tmp_path / "model")
    model = load(tmp_path / "model")
    encoder = model.steps_["encode"]

    new = read(write_file(f"value,size\n{new_text},1\n"), like=model)

    assert new.X["value"].tolist() == [expected]
    assert encoder.transform({"value": new_text, "size": 1}).tolist() == encoder.transform(new.X).tolist()


def test_read_like_keeps_default_century_for_format_1_schema(write_file):
    train = read(write_file(make_short_dates("dob", range(1940, 2000))))
    layout = {key: value for key, value in train.layout.items() if key != "first_years"}
    model = SimpleNamespace(n_features_in_=2, layout_=layout)

    assert read(write_file("dob,size\n13/02/50,1\n"), like=model).X["dob"][0].year == 2050


@pytest.mark.parametrize("text", ["Sep 1968", "September, 1968", "SEP-1968", "Sept. 1968"])
def test_read_parses_month_as_its_first_day(write_file, text):
    assert read(write_file(make_csv(month=lambda i: text))).X["month"][0] == pd.Timestamp("1968-09-01")


def test_read_rejects_number_among_durations(write_file):
    content = make_csv(runtime=lambda i: "90" if i == 4 else f"2h {i % 5}m")

    assert_read_error(write_file(content), "'runtime'", "'90'", line=6)


def test_read_rejects_free_text_beside_other_features(write_file):
    assert_read_error(write_file(make_csv(review=make_review)), "keep='review'", "drop='review'")


@pytest.mark.parametrize("template", ["{index},{review},{label}\n", "{label},{review}\n"])
def test_read_accepts_free_text_as_only_feature(write_file, template):
    header = template.format(index="id", review="review", label="mood")
    rows = [template.format(index=i, review=f'"{make_review(i)}"', label="ab"[i % 2]) for i in range(30)]

    data = read(write_file(header + "".join(rows)))

    assert data.schema.free_text_columns == data.schema.features == ("review",)


@pytest.mark.parametrize(
    "template", ["Smith, Mrs. Ann No{}", "{} North Main Street Apt 5, San Jose, CA 94110", "{} rue des lilas"]
)
def test_read_treats_names_and_addresses_as_ids(write_file, template):
    assert read(write_file(make_csv(who=template.format))).feature_names == ["size"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1,5", "2", None], ColumnType("number", decimal=",")),
        ([1.5, "2", None], ColumnType("number")),
        (["31/12/2024", "?"], ColumnType("date", day_first=True)),
        (["red", "blue"], ColumnType("category")),
        (list(map(make_review, range(9))), ColumnType("free_text")),
    ],
)
def test_infer_column_type_returns_kind_and_conventions(values, expected):
    assert infer_column_type(pd.Series(values)) == expected


def test_convert_column_applies_training_day_order():
    dates = convert_column(pd.Series(["01/02/2024"]), ColumnType("date", day_first=True))

    assert dates.tolist() == [datetime.datetime(2024, 2, 1)]


def test_convert_column_does_not_parse_typed_values():
    numbers = convert_column(pd.Series([1.125, "1.125"]), ColumnType("number", decimal=","))

    assert numbers.tolist() == [1.125, 1125]


@pytest.mark.parametrize(
    ("value", "category"),
    [(" red", "red"), ("red", " red"), ("RED", "red"), ("it's", r"'it\'s'"), ("?", "?")],
)
def test_convert_column_matches_training_category(value, category):
    assert convert_column(pd.Series([value]), ColumnType("category"), [category]).tolist() == [category]


def test_convert_column_error_names_row_column_and_value():
    with pytest.raises(ValueError, match=r"row q.*'mass'.*'many'"):
        convert_column(pd.Series(["1", "many"], ["p", "q"], name="mass"), ColumnType("number"))


def test_infer_categories_normalizes_words():
    assert infer_categories("color", [" red", "?", "blue"]) == ["red", None, "blue"]


@pytest.mark.parametrize("spellings", [["1", "a"], ["true"], ["EU", "NA"], ["2024-01-01"], ["a b c"]])
def test_infer_categories_defers_other_columns(spellings):
    assert infer_categories("color", spellings) is None


def test_read_infers_short_free_text_from_column_name(write_file):
    content = "headline,kind\n" + "".join(
        f"Storm{index} Hits Coast,{'ab'[index % 2]}\n" for index in range(30)
    )

    assert read(write_file(content)).schema.free_text_columns == ("headline",)
