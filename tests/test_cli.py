import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import get_scorer

from knnkit import Recipe, compare, load, save, write_libsvm
from knnkit.cli import main
from tests.samples import make_blobs, make_people


@pytest.fixture(autouse=True)
def write_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, queries, y_true = make_blobs()
    write_libsvm("train", X, y)
    write_libsvm("test", queries, y_true)
    pd.concat(make_people(), axis=1).to_csv("people.csv", index=False)
    Path("new.csv").write_text("town,height,age\nOslo,170,\nBern,160,30\n")


@pytest.fixture
def knn(capsys):
    """Run a line that must succeed, and return its output: parsed, if it is JSON."""

    def run(line):
        status = main(shlex.split(line))
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out) if "--json" in line else printed.out

    return run


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ("", {}),
        ("3", {"n_neighbors": 3}),
        ("1 1", {"n_neighbors": 1, "metric": "cosine"}),
        ("--normalize none 7 0", {"n_neighbors": 7, "normalize": "none"}),
        ("Manhattan --weights distance", {"metric": "manhattan", "weights": "distance"}),
        ("--select 3 --prune --bootstrap 4", {"select": 3, "prune": True, "bootstrap": 4}),
        ("--reduce 32 --class-weight \"{'a': 9}\"", {"reduce": 32, "class_weight": {"a": 9}}),
        ("--learn-metric full --weights softmax", {"learn_metric": "full", "weights": "softmax"}),
        ("--weights softmax --temperature 0.2 --p 3", {"weights": "softmax", "temperature": 0.2, "p": 3}),
        ("--algorithm lsh -k 2", {"algorithm": "lsh", "n_neighbors": 2}),
    ],
)
def test_main_runs_the_recipe_that_the_options_describe(knn, options, settings):
    X, y, queries, y_true = make_blobs()
    expected = Recipe(**settings).fit(X, y).predict(queries)
    summary = knn(f"train test {options} --json --output out")
    assert Path("out").read_text().split() == expected.tolist()
    assert summary["accuracy"] == np.mean(expected == y_true)
    assert settings.items() <= summary["settings"].items()


def test_report_has_settings_interval_baseline_classes_and_time(knn):
    Path("a").write_text("+1 1:1\n+1 1:2\n+1 1:3\n-1 1:9\n")
    Path("b").write_text("1 1:1\n-1 1:8\n-1 1:9\n-1 1:2\n? 1:3\n")
    text = knn("a b 1 --output out")
    assert "normalize std (auto), 1-NN, euclidean (auto)" in text
    assert "75.00% (3 of 4 test rows), 95% interval 30.06% to 95.44%" in text
    assert "largest class (+1) gives 25.00%" in text
    assert ["-1", "3", "2", "66.7%", "100.0%", "80.0%"] in map(str.split, text.splitlines())
    assert "Time" in text
    assert Path("out").read_text().split() == ["+1", "-1", "-1", "+1", "+1"]


def test_single_file_score_equals_compare(knn):
    summary = knn("train 3 cosine --prune --cv 4 --json")
    expected = compare([Recipe(n_neighbors=3, metric="cosine", prune=True)], *make_blobs()[:2], cv=4)
    assert (summary["accuracy"], summary["folds"]) == (expected["score"].item(), 4)


def test_saved_model_classifies_new_rows(knn):
    assert "town=Oslo" in knn("people.csv --select 1 --save model")
    assert knn("model new.csv") == "yes\nno\n"
    summary = knn("model new.csv --json")
    assert (summary["accuracy"], summary["predictions"]) == (None, ["yes", "no"])
    assert knn("model people.csv --json")["accuracy"] == 1


def test_read_options_apply_to_both_files(knn):
    summary = knn("people.csv people.csv --label town --drop 1 --drop label --json")
    assert summary["train"]["features"] == summary["test"]["features"] == 1
    assert [line["class"] for line in summary["classes"]] == ["Bern", "Graz", "Oslo"]


def test_pruning_report_counts_rows_from_1(knn):
    Path("a").write_text("".join(f"{label} 1:{index + 1}\n" for index, label in enumerate("aabaaaaabbbb")))
    assert knn("a a --prune --json")["pruning"]["suspects"][0]["row"] == 3


def test_pruning_report_keeps_index_labels_of_model_from_python(knn):
    X = pd.DataFrame({"age": np.arange(12.0)}, index=range(5000, 5012))
    save(Recipe(prune=True).fit(X, list("aabaaaaabbbb")), "model")

    assert knn("model new.csv --json")["pruning"]["suspects"][0]["row"] == 5002


def test_outputs_escape_formulas_and_control_characters(knn):
    Path("a.csv").write_text("size,label\n1,=1+1\n1.5,=1+1\n9,\x1b[2Jb\n")
    assert "\x1b" not in knn("a.csv a.csv 1 --output out.csv")
    assert Path("out.csv").read_text().startswith("'=1+1\n")


def test_auto_report_survives_saving(knn):
    summary = knn("people.csv new.csv --auto --save model --json")
    assert summary["auto"] in knn("model people.csv")


def test_auto_on_single_file_scores_noise_at_chance(knn):
    rng = np.random.default_rng(0)
    write_libsvm("noise", rng.normal(size=(60, 40)), np.arange(60) % 2)
    assert knn("noise --auto --cv 2 --json")["accuracy"] < 0.66


def test_scheduler_gives_the_local_result(knn):
    pytest.importorskip("distributed")
    X, y, _, _ = make_blobs()
    write_libsvm("part-1", X[:50], y[:50])
    write_libsvm("part-2", X[50:], y[50:])
    local = knn("train test 3 --json")
    distributed = knn("part-* test 3 --scheduler local --json")
    assert all(
        local[key] == distributed[key] for key in ("accuracy", "baseline", "classes", "settings", "recipe")
    )


def test_output_with_probabilities_has_header_and_ids_as_spelled(knn):
    Path("new.csv").write_text("customer,town,height,age\n007,Oslo,170,\n=1+1,Bern,160,30\n")
    expected = Recipe().fit(*make_people()).predict_proba(pd.read_csv("new.csv"))

    knn("people.csv new.csv --output out.csv --probabilities --id-column customer")

    table = pd.read_csv("out.csv", dtype={"customer": str})
    assert table.columns.tolist() == ["customer", "prediction", "probability_no", "probability_yes"]
    assert table["customer"].tolist() == ["007", "'=1+1"]
    assert table["prediction"].tolist() == ["yes", "no"]
    np.testing.assert_allclose(table.iloc[:, 2:], expected)


def test_output_with_id_column_works_for_saved_model(knn):
    knn("people.csv --save model")
    Path("new.csv").write_text("town,height,age,customer\nOslo,170,,1.50\n")

    knn("model new.csv --output out.csv --id-column customer")

    assert Path("out.csv").read_text() == "customer,prediction\n1.50,yes\n"


def test_suspects_lists_flipped_label_first_with_id_and_columns(knn):
    X, y = make_people()
    y["p7"] = "no" if y["p7"] == "yes" else "yes"
    pd.concat([X.rename(columns={"age": "score"}), y], axis=1).to_csv("flipped.csv", index_label="person")

    summary = knn("flipped.csv --id-column person --suspects review.csv --json")

    review = pd.read_csv("review.csv")
    assert review.columns.tolist() == [
        "person",
        "row",
        "label",
        "voted",
        "suspect_score",
        "score",
        "town",
        "height",
    ]
    assert review.loc[0, ["person", "row", "label", "town"]].tolist() == ["p7", 8, y["p7"], X["town"]["p7"]]
    assert (summary["suspect_count"], summary["rows"]) == (len(review), 60)


def test_suspects_include_group_and_time_and_keep_integers(knn):
    X, y = make_people()
    y["p7"] = "no" if y["p7"] == "yes" else "yes"
    table = X.assign(site=[f"s{number % 5}" for number in range(60)], week=np.arange(60) // 3, label=y)
    table.to_csv("visits.csv", index=False)

    knn("visits.csv --group-column site --time-column week --suspects review.csv")

    suspect = pd.read_csv("review.csv", dtype=str).iloc[0]
    assert suspect[["row", "age", "site", "week"]].tolist() == ["8", f"{X['age']['p7']:.0f}", "s2", "2"]


def test_suspects_are_sorted_by_score(knn):
    knn("train test --suspects review.csv")

    scores = pd.read_csv("review.csv")["score"]
    assert scores.nunique() > 10
    assert scores.is_monotonic_decreasing


def test_suspects_use_the_distance_that_p_selects(knn):
    knn("train test --suspects euclidean.csv")
    knn("train test manhattan --suspects manhattan.csv")

    knn("train test --p 1 --suspects p.csv")

    assert Path("p.csv").read_text() == Path("manhattan.csv").read_text() != Path("euclidean.csv").read_text()


@pytest.mark.parametrize(
    "scoring", ["balanced_accuracy", "f1", "f1_macro", "roc_auc", "average_precision", "neg_log_loss"]
)
def test_scoring_equals_scikit_learn_on_test_file(knn, scoring):
    X, y, queries, y_true = make_blobs()
    y_train = (y == "a").astype(int)
    y_test = (y_true == "a").astype(int)
    write_libsvm("train", X, y_train)
    write_libsvm("test", queries, y_test)
    expected = get_scorer(scoring)(
        Recipe(n_neighbors=15, weights="distance").fit(X, y_train), queries, y_test
    )

    summary = knn(f"train test 15 --weights distance --scoring {scoring} --json")

    low, high = summary["score_interval"]
    assert summary["score"] == pytest.approx(expected)
    assert low < expected < high


def test_report_names_positive_class(knn):
    assert "for the positive class " + make_people()[1].value_counts().idxmin() in knn(
        "people.csv --scoring f1"
    )


def write_visits(path):
    """Write 5 nearly equal rows for each of 80 subjects, whose labels are random."""
    rng = np.random.default_rng(0)
    subjects = np.arange(400) // 5
    table = pd.DataFrame(
        rng.normal(size=(80, 4))[subjects] + rng.normal(0, 0.01, (400, 4)), columns=list("abcd")
    )
    table.assign(subject=subjects, label=rng.integers(2, size=80)[subjects]).to_csv(path, index=False)


def test_group_column_keeps_subjects_out_of_their_own_folds(knn):
    write_visits("visits.csv")

    summary = knn("visits.csv 1 --group-column subject --json")

    low, high = summary["interval"]
    assert knn("visits.csv 1 --drop subject --json")["accuracy"] > 0.95
    assert summary["train"]["features"] == 4
    assert summary["accuracy"] < 0.7
    assert high - low > 0.18  # That of 80 subjects. 400 independent rows would give 0.10.


def test_group_column_of_test_file_widens_the_interval(knn):
    write_visits("visits.csv")
    visits = pd.read_csv("visits.csv")
    visits[:200].to_csv("old.csv", index=False)
    visits[200:].to_csv("new.csv", index=False)

    interval = knn("old.csv new.csv 1 --group-column subject --save model --json")["interval"]

    row_interval = knn("old.csv new.csv 1 --drop subject --json")["interval"]
    assert np.ptp(interval) > 1.8 * np.ptp(row_interval)
    assert knn("model new.csv --json")["interval"] == interval


def test_baseline_counts_zeros_and_ones_as_boolean_labels(knn):
    save(Recipe(n_neighbors=1).fit(pd.DataFrame({"x": [0.0, 1.0, 9.0]}), [True, True, False]), "model")
    Path("new.csv").write_text("x,label\n0,1\n1,1\n2,1\n9,0\n")

    summary = knn("model new.csv --json")

    assert (summary["accuracy"], summary["baseline"]) == (1, 0.75)


def test_test_file_does_not_change_the_model(knn):
    Path("narrow").write_text("a 1:1 2:1\nb 2:1 3:1\nb 3:1\n")
    Path("wide").write_text("a 1:1 5000:1\nb 2:1 4:1 5:1\n")
    knn("narrow wide 1 jaccard --save model --output direct.csv --probabilities")

    knn("model wide --output saved.csv --probabilities")

    assert Path("direct.csv").read_text() == Path("saved.csv").read_text()


def write_messages(path):
    rng = np.random.default_rng(0)
    topics = {"spam": "win free prize cash claim offer now", "ham": "see you at lunch home later today"}
    rows = [(" ".join(rng.choice(words.split(), 9)), label) for label, words in [*topics.items()] * 30]
    pd.DataFrame(rows, columns=["message", "label"]).to_csv(path, index=False)


def test_saved_model_of_free_text_classifies_new_messages(knn):
    write_messages("messages.csv")
    knn("messages.csv --save model")
    Path("new.csv").write_text('message\n"Claim your prize, now!"\nLunch at home?\n')

    assert knn("model new.csv") == "spam\nham\n"
    assert load("model").free_text_columns_ == ["message"]


def test_examples_in_the_manual_succeed(knn):
    X, y = make_people()
    people = X.rename(columns={"town": "home town"})
    customers = people.assign(customer_id=X.index, churned=y)
    tables = {
        "train.csv": people.assign(**{f"noise {n}": np.cos(n * X["height"]) for n in range(1, 5)}, label=y),
        "customers.csv": customers,
        "new-customers.csv": customers.drop(columns="churned"),
        "visits.csv": people.assign(patient=np.arange(60) // 3, label=y),
        "sales.csv": people.assign(week=np.arange(60) // 3, label=y),
    }
    for name, table in (tables | {"test.csv": tables["train.csv"]}).items():
        table.to_csv(name, index=False)
    pd.DataFrame({"vector": list(make_blobs()[0][:60]), "label": y}).to_parquet("embeddings.parquet")
    write_messages("messages.csv")
    write_messages("new-messages.csv")
    Path("train").rename("train.svm")
    Path("test").rename("test.svm")
    manual = (Path(__file__).parents[1] / "docs" / "command.md").read_text()
    examples = re.findall(r"^knn ([a-z][^#\n]*)", manual, re.MULTILINE)

    assert len(examples) >= 14
    for example in examples:
        knn(example)


def test_demo_classifies_digits(knn):
    assert knn("--demo --json")["accuracy"] > 0.95


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "TRAIN"),
        ("absent test", "absent: cannot be opened"),
        ("train absent", "absent: cannot be opened"),
        ("train test 0", "K must be an integer of at least 1, got 0"),
        ("train test -3", "got -3"),
        ("train test 2.5", "got 2.5"),
        ("train test 500", "n_neighbors=500"),
        ("train 110", "in 5-fold cross-validation"),
        ("train test 5 2", "got '2'"),
        ("train test new.csv", "got also new.csv"),
        ("train train test --scheduler local", "quote it"),
        ("tra* test", "Add --scheduler"),
        ("train test 5 0 more", "'more'"),
        ("train test 5 -k 3", "twice"),
        ("train test --frob", "--frob"),
        ("train test --normalize z", "normalize='z'"),
        ("train test --select many", "select='many'"),
        ("train test --pruner rounds=1", "max_rounds"),
        ("train test --class-weight {'a':None}", "class_weight"),
        ("train test --random-state x", "--random-state"),
        ("train test --auto --prune", "--prune cannot be used with --auto"),
        ("train test --cv 3", "--cv"),
        ("train test --probabilities", "--output"),
        ("train test --scoring auc", "'auc'"),
        ("train --suspects train", "overwrite"),
        ("model test --suspects out", "--suspects"),
        ("people.csv new.csv --id-column customer --output out", "'customer'"),
        ("people.csv --id-column customer --suspects out", "'customer'"),
        ("train --output out", "second file"),
        ("train test --output ./test", "overwrite"),
        ("train test --save train", "overwrite"),
        ("train test --save out --output out", "overwrite"),
        ("train test --output absent/out", "directory"),
        ("train --scheduler local", "TRAIN and TEST"),
        ("model", "Give rows"),
        ("model test 3", "--n-neighbors"),
        ("test model", "Put it first"),
        ("cut test", "truncated"),
        ("people.csv test", "LIBSVM"),
    ],
)
def test_invalid_input_prints_one_message_and_changes_no_file(knn, capsys, line, cause):
    if "model" in line or "cut" in line:
        knn("train test --save model")
        Path("cut").write_bytes(Path("model").read_bytes()[:-50])
    before = {file: file.read_bytes() for file in Path().iterdir()}
    assert main(line.split()) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert cause in printed.err
    assert before == {file: file.read_bytes() for file in Path().iterdir()}


def test_help_does_not_import_numpy():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "knnkit", "--help"], capture_output=True, text=True
    )
    assert process.returncode == 0
    assert "knn TRAIN TEST [K] [METRIC]" in process.stdout
    assert "numpy" not in process.stderr
