"""`ForwardSelector`: every step against the naive implementation, then its contract."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.feature_selection import f_classif
from sklearn.utils.estimator_checks import parametrize_with_checks

from knnkit import ForwardSelector, Recipe, compare
from knnkit.kernels.metrics import METRICS
from knnkit.utils.progress import redirect_progress
from tests.selection import naive
from tests.selection.test_leave_one_out import make_data


def assert_steps_match_naive(X, y, **params):
    """Check dense and sparse input, and return the steps as (action, column, score)."""
    expected_columns, expected_steps = naive.select_columns(X, y, **params)
    for rows in (X, sparse.csr_array(X)):
        selector = ForwardSelector(**params).fit(rows, y)
        history = selector.history_.query("action != 'fix'")
        assert history[["action", "column"]].to_numpy().tolist() == [
            list(step[:2]) for step in expected_steps
        ]
        assert_allclose(history["score"], [step[2] for step in expected_steps], atol=1e-6)
        assert selector.order_.tolist() == expected_columns
    return expected_steps


@parametrize_with_checks([ForwardSelector()])
def test_selector_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["grid", "sparse"])
def test_fit_takes_the_naive_steps(kind, metric):
    assert_steps_match_naive(*make_data(kind, 40, 6), n_features=4, metric=metric)


@pytest.mark.parametrize("objective", ["accuracy", "balanced_accuracy", "margin"])
def test_fit_stops_where_the_naive_search_does(objective):
    X, y = make_data("continuous", 50, 8)
    X[:, 2] += 30 * y

    assert len(assert_steps_match_naive(X, y, objective=objective, n_neighbors=3)) < 8


def test_floating_removes_as_the_naive_search_does():
    X = np.random.default_rng(0).uniform(-1, 1, (60, 5))
    y = (X[:, 1] * X[:, 2] > 0).astype(int)
    X[:, 0] += y  # The best single column, which only adds noise to columns 1 and 2.

    steps = assert_steps_match_naive(X, y, n_features=4, n_neighbors=1, floating=True)

    assert ("remove", 0) in [step[:2] for step in steps]


def test_fixed_columns_come_first_and_are_never_removed():
    assert_steps_match_naive(*make_data("continuous", 40, 6), n_features=4, fixed=[5, 0], floating=True)


def test_fixed_accepts_column_names():
    X, y = make_data("continuous", 40, 6)
    frame = pd.DataFrame(X, columns=list("abcdef"))

    selector = ForwardSelector(3, fixed=["f", "a"]).fit(frame, y)

    assert selector.history_["column"].tolist()[:2] == ["f", "a"]
    assert_array_equal(selector.transform(frame), frame[selector.get_feature_names_out()])


def test_objective_accepts_a_callable():
    def compute_mean_difference(rows, labels):
        return np.ravel(rows[labels == 0].mean(axis=0) - rows[labels != 0].mean(axis=0)).sum()

    assert_steps_match_naive(*make_data("continuous", 40, 6), n_features=3, objective=compute_mean_difference)


def test_fit_breaks_ties_by_margin_and_then_by_index():
    y = np.arange(20) % 2
    small_margin = np.linspace(0, 1, 20) + 3 * y
    large_margin = np.linspace(0, 1, 20) + 30 * y

    assert ForwardSelector(1).fit(np.c_[small_margin, large_margin, large_margin], y).order_.tolist() == [1]


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_fit_ignores_order_and_class_names(metric):
    X, y = make_data("mixed", 300, 12)

    order = ForwardSelector(4, metric=metric).fit(X[::-1, ::-1], -y[::-1]).order_

    assert_array_equal(11 - order, ForwardSelector(4, metric=metric).fit(X, y).order_)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("unit", [1e200, 1e-200])
def test_fit_ignores_a_common_unit(unit, metric):
    X, y = make_data("mixed", 300, 12)

    order = ForwardSelector(4, metric=metric).fit(X * unit, y).order_

    assert_array_equal(order, ForwardSelector(4, metric=metric).fit(X, y).order_)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_fit_shortlists_very_wide_data_with_a_notice(container, capsys, monkeypatch):
    monkeypatch.delenv("KNNKIT_QUIET", raising=False)
    X, y = make_data("continuous", 60, 1500)

    selector = ForwardSelector(2).fit(container(X), y)

    assert "1,000 of 1,500 columns" in capsys.readouterr().err
    assert_array_equal(selector.shortlist_, np.sort(np.argsort(-f_classif(X, y)[0])[:1000]))


def test_shortlist_includes_the_fixed_columns():
    X, y = make_data("continuous", 60, 20)
    ranking = np.argsort(-f_classif(X, y)[0])

    selector = ForwardSelector(5, shortlist=5, fixed=[ranking[-1]]).fit(X, y)

    assert set(selector.order_) < set(selector.shortlist_) == {*ranking[:5], ranking[-1]}


def test_shortlist_is_none_if_it_would_hold_every_column():
    assert ForwardSelector(1, shortlist=99).fit(*make_data("continuous", 60, 20)).shortlist_ is None


def test_fit_allocates_nothing_per_hashed_column():
    y = np.arange(30) % 2
    X = sparse.csr_array((1.0 + y, np.full(30, 3_999_999_999), np.arange(31)), shape=(30, 4_000_000_000))

    selector = ForwardSelector().fit(X, y)

    assert selector.order_.tolist() == [3_999_999_999]
    assert_array_equal(selector.transform(X).toarray().ravel(), 1 + y)


@pytest.mark.parametrize("objective", ["accuracy", "balanced_accuracy", "margin"])
def test_selection_cross_validates_12_rows_with_a_category_that_occurs_once(objective):
    X = pd.DataFrame({"size": np.arange(12.0), "town": ["Oslo", "Bern"] * 5 + ["Oslo", "Graz"]})
    recipe = Recipe(select=ForwardSelector(objective=objective, floating=True), n_neighbors=1)

    assert compare([recipe], X, X["size"] > 5)["score"].item() > 0.8


def test_fit_reports_progress_by_column():
    reports = []

    with redirect_progress(lambda *report: reports.append(report)):
        ForwardSelector(3).fit(*make_data("continuous", 40, 6))

    assert list(dict.fromkeys(reports)) == [("Selecting columns", done, 3) for done in range(4)]


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_features": 7}, "6 feature.*n_features=7"),
        ({"n_features": 1, "fixed": [0, 1]}, "2 fixed.*n_features=1"),
        ({"n_neighbors": 40}, "39.*n_neighbors=40"),
        ({"n_features": 3, "shortlist": 2}, "shortlist=2"),
        ({"fixed": [6]}, "fixed .*0 to 5, got 6"),
        ({"floating": "yes"}, "floating='yes'"),
        ({"objective": "f1"}, "objective='f1'"),
        ({"objective": lambda rows, labels: np.nan}, r"objective .*nan for columns \[0\]"),
    ],
)
def test_fit_rejects_invalid_parameters(params, message):
    with pytest.raises(ValueError, match=message):
        ForwardSelector(**params).fit(*make_data("continuous", 40, 6))


def test_fit_rejects_a_single_class():
    with pytest.raises(ValueError, match=r"y .*one class"):
        ForwardSelector().fit(make_data("continuous", 40, 6)[0], np.zeros(40))


def test_fit_rejects_incomparable_magnitudes():
    X, y = make_data("continuous", 40, 6)

    with pytest.raises(ValueError, match=r"e-\d+ in column 5"):
        ForwardSelector().fit(X * [1, 1, 1, 1, 1, 1e-200], y)
