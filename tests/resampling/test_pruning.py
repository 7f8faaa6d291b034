import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from knnkit import KNNClassifier, OutlierPruner
from knnkit.datasets import add_label_noise, make_fukunaga
from knnkit.resampling import leave_one_out
from tests import naive
from tests.tables import METRICS, TABLES, make_continuous_table, make_tied_table


def compute_naive_scores(X, y, metric):
    scores = np.empty(len(y))
    k = min(64, len(y) - 1)
    for row in range(len(y)):
        others = np.arange(len(y)) != row
        distances = naive.compute_distances(X[others], X[row], metric)
        kth_distance = np.sort(distances)[k - 1]
        votes = naive.compute_vote_fractions(distances, k, metric) * (
            1 - 0.9 * distances / (kth_distance or 1)
        )
        own_vote = votes[y[others] == y[row]].sum()
        other_vote = max(votes[y[others] == label].sum() for label in set(y) - {y[row]})
        scores[row] = (1 + (other_vote - own_vote) / (1 + votes.sum())) / 2
    return scores


def select_within_quota(rows, sort_keys, quota):
    return [row for row in rows if sum(sort_keys[other] <= sort_keys[row] for other in rows) <= quota]


def compute_naive_rounds(X, y, k, metric, max_removed):
    """Return the round of each row's removal, with a new search in every round."""
    scores = compute_naive_scores(X, y, metric)
    removal_rounds = np.zeros(len(y), int)
    quota = int(max_removed * len(y))
    for round_number in range(1, len(y)):
        kept = np.flatnonzero(removal_rounds == 0)
        classes = np.unique(y).tolist()
        sort_keys = {}
        for position, row in enumerate(kept):
            voted, votes = naive.compute_vote(X[kept], y[kept], X[row], k, metric, leave_out=position)
            if voted != y[row]:
                margin = votes[classes.index(y[row])] - votes.max()
                sort_keys[row] = round(margin, 9), round(-scores[row], 9)
        wrong = np.array(list(sort_keys), int)
        removable = []
        for label in np.unique(y):
            removable += select_within_quota(
                wrong[y[wrong] == label], sort_keys, (y[kept] == label).sum() - k
            )
        removed = select_within_quota(removable, sort_keys, quota)
        removal_rounds[removed] = round_number
        quota -= len(removed)
        if not removed or len(removed) < len(removable):
            break
    return removal_rounds


def prune_fully(X, y, k=3, **params):
    return OutlierPruner(k, **{"target_accuracy": 1, "max_removed": 1} | params).fit(X, y)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("make_table", TABLES)
def test_pruner_matches_naive(make_table, metric):
    X, y = make_table(1)
    for k, max_removed in (1, 1), (4, 1), (5, 0.2):
        expected = compute_naive_rounds(X, y, k, metric, max_removed)
        for rows in X, sparse.csr_array(X):
            pruner = prune_fully(rows, y, k, metric=metric, max_removed=max_removed)

            assert_array_equal(pruner.removed_in_, expected)


def test_pruner_searches_again_when_cached_neighbors_are_removed():
    X, _ = make_continuous_table(2, row_count=300, column_count=1)
    y = np.random.default_rng(2).integers(12, size=300)  # The first round removes 90% of the rows.

    pruner = prune_fully(X, y, 1)

    assert len(pruner.history_) > 2
    assert_array_equal(pruner.removed_in_, compute_naive_rounds(X, y, 1, "euclidean", 1))


def test_pruner_gives_same_rounds_with_full_cache(monkeypatch):
    X, y = make_tied_table(3, row_count=300, column_count=6)
    expected = prune_fully(X, y).removed_in_
    monkeypatch.setattr(leave_one_out, "EXTRA_CACHE_RUNS", -(10**9))

    assert_array_equal(prune_fully(X, y).removed_in_, expected)


@pytest.mark.parametrize("metric", METRICS)
def test_pruner_ignores_order_and_threads(metric):
    X, y = make_tied_table(4, row_count=3000, column_count=8)
    order = np.random.default_rng(4).permutation(len(y))
    expected = prune_fully(X, y, 5, metric=metric, max_removed=0.2, n_jobs=1)

    pruner = prune_fully(X[order, ::-1], y[order], 5, metric=metric, max_removed=0.2, n_jobs=3)

    assert pruner.removed_in_.any()
    assert_array_equal(pruner.removed_in_, expected.removed_in_[order])
    pd.testing.assert_frame_equal(pruner.history_, expected.history_)


def test_pruner_ignores_class_names():
    X, y = make_tied_table(5, row_count=400, column_count=6)
    renamed_labels = np.array(["z", "m", "a"])[y]

    assert_array_equal(prune_fully(X, renamed_labels).removed_in_, prune_fully(X, y).removed_in_)


def test_single_round_matches_imbalanced_learn():
    under_sampling = pytest.importorskip("imblearn.under_sampling")
    X, y = make_continuous_table(6, row_count=400)
    peer = under_sampling.EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode")
    peer.fit_resample(X, y)

    pruner = OutlierPruner(target_accuracy=1, max_rounds=1).fit(X, y)

    assert_array_equal(pruner.sample_indices_, np.sort(peer.sample_indices_))
    assert pruner.stop_reason_ == "max_rounds"


def test_history_matches_leave_one_out_classifier():
    X, y = make_continuous_table(7, row_count=500)

    pruner = prune_fully(X, y)

    assert pruner.stop_reason_ == "nothing_wrong"
    for record in pruner.history_.itertuples():
        kept_mask = (pruner.removed_in_ == 0) | (pruner.removed_in_ >= record.round)
        wrong_mask = KNNClassifier(3).fit(X[kept_mask], y[kept_mask]).predict() != y[kept_mask]
        assert_array_equal(wrong_mask, pruner.removed_in_[kept_mask] == record.round)
        assert record.rows == kept_mask.sum()
        assert record.wrong == record.removed == wrong_mask.sum()
        assert record.accuracy == pytest.approx(1 - wrong_mask.mean())


def test_pruner_stops_at_first_round_that_reaches_target():
    pruner = OutlierPruner(target_accuracy=0.85).fit(*make_continuous_table(8, row_count=500))

    *earlier_accuracies, last_accuracy = pruner.history_["accuracy"]
    assert max(earlier_accuracies) < 0.85 <= last_accuracy < 1
    assert pruner.stop_reason_ == "target_accuracy"


@pytest.mark.parametrize("params", [{"target_accuracy": 0.5}, {"target_accuracy": 0}, {"max_removed": 0}])
def test_suspects_list_misclassified_rows_without_removal(params):
    X, y = make_continuous_table(9)
    model = KNNClassifier(3).fit(X, y)

    suspects = OutlierPruner(**params).fit(X, y).suspects_

    assert sorted(suspects.index) == np.flatnonzero(model.predict() != y).tolist() != []
    assert_array_equal(suspects["voted"], model.predict()[suspects.index])
    assert_allclose(suspects["margin"], 2 * model.predict_proba()[suspects.index, suspects["label"]] - 1)
    assert suspects["round"].isna().all()


@pytest.mark.parametrize("make_table", TABLES)
def test_suspect_scores_match_naive(make_table):
    X, y = make_table(9)

    scores = OutlierPruner().fit(X, y).suspects_["score"]

    assert_allclose(scores, compute_naive_scores(X, y, "euclidean")[scores.index])


def test_suspects_are_sorted_by_margin_then_score():
    suspects = OutlierPruner().fit(*make_continuous_table(9)).suspects_

    pd.testing.assert_frame_equal(
        suspects, suspects.sort_values(["margin", "score"], ascending=[True, False])
    )


def test_suspects_are_empty_for_separated_classes():
    suspects = OutlierPruner(1).fit([[0], [1], [8], [9]], list("aabb")).suspects_

    assert suspects.empty
    assert list(suspects) == ["label", "voted", "margin", "round", "score"]


def test_suspects_use_frame_index():
    X, y = make_continuous_table(12)
    index = pd.Index([f"row {row // 2}" for row in range(len(y))], name="id")
    by_position = OutlierPruner().fit(X, y).suspects_

    by_label = OutlierPruner().fit(pd.DataFrame(X, index), y).suspects_

    pd.testing.assert_frame_equal(by_label, by_position.set_axis(index[by_position.index]))


def test_suspects_follow_refit_and_pickle():
    X, y = make_continuous_table(13)
    pruner = OutlierPruner()
    assert not pruner.fit(X, y[::-1]).suspects_.empty

    restored = pickle.loads(pickle.dumps(pruner.fit(X, y)))

    pd.testing.assert_frame_equal(restored.suspects_, OutlierPruner().fit(X, y).suspects_)


def test_suspect_margin_divides_votes_among_duplicates():
    y = np.arange(1000) % 10 < 3

    suspects = OutlierPruner().fit(np.ones((1000, 2)), y).suspects_

    assert_allclose(suspects["margin"], np.full(300, (299 - 700) / 999))


def test_suspect_score_ranks_flipped_labels_above_class_overlap():
    X, y = make_continuous_table(14, row_count=2000)
    y = (2 * X[:, 0] + np.random.default_rng(0).normal(size=2000) > 0).astype(int)
    noisy_labels = add_label_noise(y, 0.05, random_state=0)
    flipped_mask = noisy_labels != y

    suspects = OutlierPruner(target_accuracy=0).fit(X, noisy_labels).suspects_

    assert flipped_mask[suspects.index].mean() < 0.3
    assert flipped_mask[suspects["score"].nlargest(50).index].mean() > 0.7


@pytest.mark.parametrize("k", [1, 3, 7])
def test_max_removed_fills_quota_with_worst_suspects(k):
    X, y = make_continuous_table(10, row_count=400)

    pruner = prune_fully(X, y, k, max_removed=0.1)

    assert sorted(pruner.suspects_.index[:40]) == np.flatnonzero(pruner.removed_in_).tolist()
    assert pruner.stop_reason_ == "max_removed"


def test_class_floor_keeps_scattered_class():
    X = np.vstack([np.random.default_rng(11).normal(size=(200, 2)), [[1, 1], [1, -1], [-1, 1], [-1, -1]]])
    pruner = OutlierPruner(target_accuracy=1)

    _, labels = pruner.fit_resample(X, ["common"] * 200 + ["rare"] * 4)

    assert (labels == "rare").sum() == 3
    assert pruner.history_["held_by_floor"].iloc[-1] == 3
    assert pruner.stop_reason_ == "class_floor"


def test_pruner_improves_accuracy_under_label_noise():
    X, y = make_fukunaga("I-I", 1000, random_state=0)
    test_set = make_fukunaga("I-I", 1000, random_state=1)
    noisy_labels = add_label_noise(y, 0.2, random_state=0)
    baseline_accuracy = KNNClassifier(1).fit(X, noisy_labels).score(*test_set)

    pruned_set = OutlierPruner().fit_resample(X, noisy_labels)

    assert KNNClassifier(1).fit(*pruned_set).score(*test_set) > baseline_accuracy + 0.05


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("target_accuracy", 90),
        ("max_removed", -0.1),
        ("max_removed", "half"),
        ("max_removed", np.nan),
        ("max_rounds", 0),
    ],
)
def test_pruner_rejects_invalid_parameter(name, value):
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        OutlierPruner(**{name: value}).fit(*make_continuous_table(0))


def test_pruner_rejects_n_neighbors_above_row_count():
    with pytest.raises(ValueError, match=r"n_samples=6.*n_neighbors=10"):
        OutlierPruner(10).fit(*make_continuous_table(0, row_count=6))
