from collections import Counter

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from sklearn.model_selection import GroupKFold, KFold, TimeSeriesSplit

from knnkit.evaluation.folds import make_folds, plan_folds


def count_fold_contents(X, y, folds):
    return [Counter((*X[row], y[row]) for row in test) for _, test in folds]


def make_binary_table():
    """Return rows with chance copies, in classes of equal size."""
    return np.random.default_rng(0).integers(2, size=(123, 7)), np.repeat([0, 1, 2], 41)


def make_duplicated_table():
    """Return continuous rows that occur 1 to 3 times, with labels that differ between copies."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 4)).astype(np.float32).repeat(rng.integers(1, 4, 60), axis=0)
    return X.astype(float), rng.integers(3, size=len(X))


def make_noise(row_count=100):
    return np.random.default_rng(0).normal(size=(row_count, 3)), np.arange(row_count) % 2


def count_leaked_rows(keys, folds):
    return sum(np.isin(keys[test], keys[train]).sum() for train, test in folds)


either_table = pytest.mark.parametrize("make_table", [make_binary_table, make_duplicated_table])


@either_table
def test_make_folds_partitions_the_rows(make_table):
    X, y = make_table()

    folds = make_folds(X, y)

    assert sorted(np.concatenate([test for _, test in folds])) == list(range(len(y)))
    assert all(sorted([*train, *test]) == list(range(len(y))) for train, test in folds)


def test_make_folds_stratifies():
    X, y = make_binary_table()

    for _, test in make_folds(X, y):
        assert len(test) in (24, 25)
        assert set(np.bincount(y[test])) <= {8, 9}


@either_table
def test_make_folds_ignores_row_order(make_table):
    X, y = make_table()
    order = np.random.default_rng(1).permutation(len(X))

    contents = count_fold_contents(X[order], y[order], make_folds(X[order], y[order]))

    assert contents == count_fold_contents(X, y, make_folds(X, y))


@either_table
@pytest.mark.parametrize(
    "convert",
    [
        lambda X, y: (X[:, ::-1], y),
        lambda X, y: (X, np.array(["z", "a", "m"])[y]),
        lambda X, y: (sparse.coo_array(X.astype(np.float32)), y),
        lambda X, y: (pd.DataFrame(X), pd.Series(y)),
    ],
    ids=["column_order", "class_names", "sparse", "frame"],
)
def test_make_folds_ignores_the_representation(make_table, convert):
    X, y = make_table()

    assert count_fold_contents(X, y, make_folds(*convert(X, y))) == count_fold_contents(
        X, y, make_folds(X, y)
    )


@either_table
def test_make_folds_depends_on_the_seed(make_table):
    X, y = make_table()

    assert make_folds(X, y, random_state=1)[0].test.tolist() != make_folds(X, y)[0].test.tolist()


def test_make_folds_ignores_row_order_in_a_symmetric_table():
    X = np.eye(20)
    y = np.arange(20) % 2

    contents = count_fold_contents(X[::-1], y[::-1], make_folds(X[::-1], y[::-1]))

    assert contents == count_fold_contents(X, y, make_folds(X, y))


def test_make_folds_shuffles_sorted_values():
    X = np.arange(1000.0)[:, None]

    for _, test in make_folds(X, np.zeros(1000)):
        assert abs(X[test].mean() - 500) < 70
        assert len(set(np.diff(test))) > 5


@pytest.mark.parametrize(
    "make_rows",
    [
        lambda rng: rng.normal(size=(200, 5)).repeat(2, axis=0),
        lambda rng: rng.normal(size=(200, 1)).repeat(2, axis=0),
        lambda rng: rng.normal(size=(100, 2))[rng.integers(100, size=400)],
        lambda rng: rng.integers(2, size=(200, 12)).repeat(2, axis=0),
        lambda rng: rng.normal(size=(399, 5))[[*range(399), 0]],
        lambda rng: rng.integers(2, size=(200, 14))[rng.integers(200, size=500)],
        lambda rng: rng.integers([60, 2, 3, 5, 5], size=(300, 5))[np.r_[:300, rng.integers(40, size=200)]],
    ],
    ids=["twice", "one_column", "oversampled", "binary_columns", "one_pair", "resampled", "rare_class"],
)
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_make_folds_keeps_copies_together(make_rows, container):
    rng = np.random.default_rng(0)
    X = make_rows(rng)

    plan = plan_folds(container(X), rng.integers(2, size=len(X)))

    assert plan.groups is not None
    assert count_leaked_rows(np.unique(X, axis=0, return_inverse=True)[1], plan.folds) == 0


@pytest.mark.parametrize(
    "make_rows",
    [
        lambda rng: rng.integers(3, size=(300, 3)),
        lambda rng: pd.DataFrame(rng.choice(list("abcdefgh"), (300, 3))),
        lambda rng: np.array(list(np.ndindex(3, 3, 3)) * 10),
        lambda rng: rng.integers(18, 80, size=(1000, 1)),
        lambda rng: rng.integers(2, size=(1000, 12)),
        lambda rng: np.zeros((20, 2)),
        lambda rng: rng.integers(2, size=(1000, 1)) ^ (rng.random((1000, 14)) < 0.15),
        lambda rng: np.eye(4)[rng.integers(4, size=(1000, 3))].reshape(1000, 12),
    ],
    ids=["three_values", "categories", "factorial", "ages", "binary", "constant", "correlated", "one_hot"],
)
def test_plan_folds_treats_chance_copies_as_independent(make_rows):
    X = make_rows(np.random.default_rng(0))

    assert plan_folds(X, np.arange(len(X)) % 2).groups is None


def test_make_folds_keeps_groups_together():
    X, y = make_noise()
    groups = np.random.default_rng(1).choice(list("abcdefghijkl"), 100)

    folds = make_folds(X, y, groups=groups)

    assert len(folds) == 5
    assert count_leaked_rows(groups, folds) == 0


def test_make_folds_ignores_group_names_and_row_order():
    X, y = make_noise()
    groups = np.arange(100) // 5

    contents = count_fold_contents(X[::-1], y[::-1], make_folds(X[::-1], y[::-1], groups=-groups[::-1]))

    assert contents == count_fold_contents(X, y, make_folds(X, y, groups=groups))


def test_make_folds_stratifies_groups_of_one_class():
    X = make_noise()[0]
    groups = np.arange(100) // 5
    y = groups < 5

    assert [y[test].sum() for _, test in make_folds(X, y, groups=groups)] == [5] * 5


def test_make_folds_gives_at_most_one_fold_per_group():
    assert len(make_folds(*make_noise(), groups=np.arange(100) % 3)) == 3


def test_plan_folds_gives_each_missing_group_its_own_code():
    plan = plan_folds(*make_noise(6), cv=2, groups=["a", None, "a", None, "b", "b"])

    assert plan.groups.tolist() == [0, 2, 0, 3, 1, 1]


@pytest.mark.parametrize("parameter", ["groups", "times"])
def test_make_folds_does_not_train_on_copies_from_other_folds(parameter):
    X, y = make_noise()
    X[50:] = X[:50]

    folds = make_folds(X, y, **{parameter: np.arange(100) // 10})

    assert count_leaked_rows(X[:, 0], folds) == 0


def test_make_folds_gives_contiguous_blocks_of_time():
    hours = np.random.default_rng(1).permutation(100)

    folds = make_folds(*make_noise(), times=pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"))

    assert_array_equal([np.sort(hours[test]) for _, test in folds], np.arange(100).reshape(5, 20))


@pytest.mark.parametrize(
    "convert",
    [
        lambda days: days.strftime("%d/%m/%Y"),
        lambda days: days.date,
        lambda days: days.tz_localize("UTC"),
        pd.DatetimeIndex.to_period,
    ],
    ids=["text", "date", "time_zone", "period"],
)
def test_make_folds_orders_times_of_any_type_chronologically(convert):
    folds = make_folds(*make_noise(), times=convert(pd.date_range("2024-01-01", periods=100)))

    assert_array_equal([test for _, test in folds], np.arange(100).reshape(5, 20))


def test_make_folds_keeps_equal_times_together():
    times = np.arange(100) // 7

    assert count_leaked_rows(times, make_folds(*make_noise(), times=times)) == 0


def test_plan_folds_stratifies_if_a_block_of_time_holds_a_whole_class():
    X = make_noise()[0]
    y = np.arange(100) < 10

    plan = plan_folds(X, y, times=np.arange(100))

    assert plan.kind == "time_fallback"
    assert "stratified" in plan.notes[0]
    assert [y[test].sum() for _, test in plan.folds] == [2] * 5


def test_make_folds_follows_a_splitter():
    assert make_folds(*make_binary_table(), KFold(3))[0].test.tolist() == list(range(41))


def test_make_folds_passes_groups_to_a_splitter():
    groups = np.arange(100) % 4

    assert count_leaked_rows(groups, make_folds(*make_noise(), GroupKFold(4), groups=groups)) == 0


def test_make_folds_orders_a_time_series_split_by_times():
    times = np.random.default_rng(1).permutation(100)

    for train, test in make_folds(*make_noise(), TimeSeriesSplit(3), times=times):
        assert times[train].max() < times[test].min()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"cv": 1}, "cv=1"),
        ({"cv": 2.5}, "cv=2.5"),
        ({"cv": None}, "cv=None"),
        ({"cv": 5}, "n_samples=4, got cv=5"),
        ({"cv": []}, r"cv=\[\]"),
        ({"cv": [([0, 1], [1])]}, "cv .* row 1"),
        ({"cv": [([0, 1], [-4])]}, r"cv .* 0 to 3, got \[-4\]"),
        ({"cv": [([0, 1], [4])]}, r"cv .* 0 to 3, got \[4\]"),
        ({"cv": [([0, 1], [])]}, r"cv .* got \[\]"),
        ({"cv": 2, "groups": [1, 2]}, r"groups .*\(4,\).*\(2,\)"),
        ({"cv": 2, "groups": [7, 7, 7, 7]}, "groups .* got 1"),
        ({"cv": 2, "times": ["soon", "later", "now", "never"]}, "times .*'soon'"),
        ({"cv": 2, "times": [1, 2]}, r"times .*\(4,\).*\(2,\)"),
    ],
)
def test_make_folds_rejects_invalid_parameters(params, message):
    with pytest.raises(ValueError, match=message):
        make_folds([[0], [1], [2], [3]], list("abab"), **params)
