import numpy as np
import pandas as pd
import pytest

from knnkit import AutoKNN
from knnkit.auto import evidence_table, search
from knnkit.datasets import add_noise_columns, load_sample, make_word_counts


@pytest.fixture(scope="module")
def models():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(200, 2)), columns=["a", "b"])
    alternating = np.arange(600) % 2
    wide_X = np.random.default_rng(1).normal(size=(400, 20))
    datasets = {
        "wine": load_sample("wine"),
        "noise columns": (add_noise_columns(X, 15, random_state=1), X.a + X.b > 0),
        "oblique": (wide_X, wide_X[:, :6].sum(axis=1) > 0),
        "overlapping": (rng.normal(size=(600, 30)) + 0.2 * alternating[:, None], alternating),
        "words": make_word_counts(400, 1500, random_state=0),
        "tiny": ([[0], [1]], [0, 1]),
    }
    return {name: AutoKNN().fit(*data) for name, data in datasets.items()}


def test_metric_learning_is_used_where_it_helps(models):
    model = models["oblique"]

    assert model.evidence_.loc["metric learning", ["verdict", "used"]].tolist() == ["helped", True]
    assert model.best_recipe_.weights == "softmax"
    assert set(model.feature_importances_.nlargest(6).index) == set(range(6))


def test_metric_learning_is_not_used_where_it_overfits(models):
    model = models["overlapping"]

    assert model.evidence_.loc["metric learning", "gain"] < 0
    assert model.best_recipe_.learn_metric is None


def test_selection_is_tried_only_where_few_columns_matter(models):
    assert models["noise columns"].evidence_.loc["selection", "verdict"] == "helped"
    assert models["overlapping"].evidence_.loc["selection", "verdict"] == "not tried"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("overlapping", "metric learning helped"), ("oblique", "under 80%"), ("words", "cosine")],
)
def test_selection_note_gives_the_reason_that_applied(models, name, expected):
    assert expected in models[name].evidence_.loc["selection", "note"]


@pytest.mark.parametrize(("name", "expected"), [("oblique", "off"), ("words", "bootstrapping")])
def test_metric_learning_effect_names_its_baseline(models, name, expected):
    assert models[name].evidence_.loc["metric learning", "against"] == expected


def test_word_counts_get_tfidf_cosine_and_bootstrapping(models):
    evidence = models["words"].evidence_

    assert evidence.loc["normalization", "setting"] == "tfidf (auto)"
    assert evidence.loc["bootstrapping", "verdict"] == "helped"
    assert "cosine" in set(models["words"].results_.metric)


def test_large_ks_are_tried_only_if_the_best_k_is_large(models):
    assert models["overlapping"].results_.query("stage == 'k'").n_neighbors.max() == 199
    assert "k" not in set(models["wine"].results_.stage)


def test_results_list_each_candidate_once(models):
    for model in models.values():
        assert not model.results_.loc[:, "normalize":"class_weight"].duplicated().any()


def test_results_mark_one_candidate_as_chosen(models):
    for model in models.values():
        assert model.results_.chosen.sum() == 1


def test_used_describes_the_chosen_recipe(models):
    for model in models.values():
        recipe = model.best_recipe_
        scaling = recipe.normalize_
        if recipe.normalize == "auto" and scaling != "none":
            scaling += " (auto)"
        values = {
            "normalization": scaling,
            "metric": recipe.metric_,
            "weighting": recipe.weights,
            "k": str(recipe.n_neighbors),
        }
        steps = {
            "metric learning": "learn_metric",
            "selection": "select",
            "pruning": "prune",
            "bootstrapping": "bootstrap",
        }
        for technique, value in values.items():
            effect = model.evidence_.loc[technique]
            if effect.verdict != "not tried":
                assert value == (effect.setting if effect.used else effect.against)
        for technique, step in steps.items():
            assert model.evidence_.loc[technique, "used"] == (step in recipe.steps_)


def test_clear_verdict_stops_after_the_screening_folds(monkeypatch):
    monkeypatch.setattr(search, "SCREENING_ROWS", 100)
    X = np.random.default_rng(0).normal(size=(500, 30))

    model = AutoKNN().fit(X, X[:, 0] > 0)

    assert model.evidence_.loc["metric learning", ["verdict", "rows"]].tolist() == ["helped", 100]
    assert "first 100 rows" in " ".join(model.report().split())


def test_report_tabulates_only_significant_effects(models):
    for model in models.values():
        table_lines = [line for line in model.report().splitlines() if line.endswith(("  yes", "  no"))]
        findings = model.evidence_[model.evidence_.verdict.isin(["helped", "hurt"])]
        for line, effect in zip(table_lines, findings.itertuples(), strict=True):
            assert line.startswith(effect.Index)
            assert f"{100 * effect.gain:+.1f} (" in line
            assert line.endswith("yes") == effect.used


def test_report_lists_the_other_techniques_with_their_intervals(models):
    model = models["wine"]
    effect = model.evidence_.loc["k"]

    assert effect.verdict == "no evidence"
    assert f"vs 5, {100 * effect.gain_low:+z.1f} to {100 * effect.gain_high:+z.1f}" in model.report()
    assert model.report().isascii()


def test_report_names_the_step_that_scalings_and_metrics_were_compared_without(models):
    assert "compared without metric learning." in " ".join(models["oblique"].report().split())
    assert "compared without" not in " ".join(models["tiny"].report().split())


def test_report_explains_time_only_if_it_shows_one(models):
    assert "Time is" in " ".join(models["oblique"].report().split())
    assert "Time is" not in " ".join(models["tiny"].report().split())


def test_report_html_escapes_text():
    model = AutoKNN().fit([[0], [1]], [0, 1])
    model.evidence_.loc["selection", "note"] = "<script>"
    model.evidence_.loc["metric", ["verdict", "setting"]] = ["helped", "<script>"]
    model.notes_.append("<script>")

    html = model._repr_mimebundle_()["text/html"]

    assert "<script>" not in html
    assert html.count("&lt;script&gt;") == 3


def test_evidence_table_marks_verdicts(models):
    table = evidence_table(models)

    assert (
        table.loc["wine", "normalization"] == f"{100 * models['wine'].evidence_.gain['normalization']:+.1f} ▲"
    )
    assert table.loc["tiny", ["metric", "selection"]].tolist() == ["+0.0", "not tried"]
