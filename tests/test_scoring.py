import functools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import metrics

from knnkit.scoring import (
    PROBABILITY_SCORINGS,
    SCORINGS,
    Scorer,
    classify_gain,
    compute_class_metrics,
    compute_confusion_matrix,
    encode_test_labels,
)


def make_probabilities(class_count, signal=1.0, row_count=400):
    """Return class codes, in which the last class is the rarest, and probabilities with ties and zeros."""
    rng = np.random.default_rng(0)
    frequencies = np.arange(class_count, 0, -1) ** 2
    y_true = rng.choice(class_count, row_count, p=frequencies / frequencies.sum())
    weights = np.exp(rng.normal(size=(row_count, class_count)) + signal * np.eye(class_count)[y_true])
    return y_true, rng.multinomial(7, weights / weights.sum(axis=1, keepdims=True)) / 7


def select_predictions(scoring, probabilities):
    return probabilities if scoring in PROBABILITY_SCORINGS else probabilities.argmax(axis=1)


def compute_reference_score(scoring, y_true, probabilities):
    is_binary = probabilities.shape[1] == 2
    y_pred = probabilities.argmax(axis=1)
    y_score = probabilities[:, 1] if is_binary else probabilities
    function, predictions = {
        "accuracy": (metrics.accuracy_score, y_pred),
        "balanced_accuracy": (metrics.balanced_accuracy_score, y_pred),
        "f1": (functools.partial(metrics.f1_score, average="binary" if is_binary else "macro"), y_pred),
        "f1_macro": (functools.partial(metrics.f1_score, average="macro"), y_pred),
        "roc_auc": (functools.partial(metrics.roc_auc_score, multi_class="ovr"), y_score),
        "average_precision": (metrics.average_precision_score, y_score),
        "neg_log_loss": (metrics.log_loss, probabilities),
    }[scoring]
    score = function(y_true, predictions)
    return -score if scoring == "neg_log_loss" else score


def flip_labels(y_true, row_count):
    y_pred = y_true.copy()
    y_pred[:row_count] = 1 - y_pred[:row_count]
    return y_pred


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("scoring", SCORINGS)
def test_compute_score_equals_scikit_learn(scoring, class_count):
    y_true, probabilities = make_probabilities(class_count)
    scorer = Scorer(scoring, y_true, np.bincount(y_true))

    score = scorer.compute_score(select_predictions(scoring, probabilities))

    assert score == pytest.approx(compute_reference_score(scoring, y_true, probabilities), rel=1e-12)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_compute_scores_scores_each_stacked_model(scoring):
    y_true = make_probabilities(3)[0]
    stack = np.array([select_predictions(scoring, make_probabilities(3, signal)[1]) for signal in (0, 2)])
    scorer = Scorer(scoring, y_true, np.bincount(y_true))

    assert scorer.compute_scores(stack).tolist() == [scorer.compute_score(model) for model in stack]


def test_f1_macro_averages_over_true_and_predicted_classes():
    y_true = np.array([0, 0, 1, 4])
    y_pred = np.array([0, 2, 1, 1])

    score = Scorer("f1_macro", y_true, [5, 5, 5, 5]).compute_score(y_pred)

    assert score == pytest.approx(metrics.f1_score(y_true, y_pred, average="macro"))


@pytest.mark.parametrize(
    ("class_sizes", "expected"), [([3, 9], 0), ([9, 3], 1), ([5, 5], 1), ([5, 1, 5], None)]
)
def test_positive_code_is_the_rarer_training_class(class_sizes, expected):
    assert Scorer("f1", np.array([0, 1]), class_sizes).positive_code == expected


def test_roc_auc_of_one_class_is_undefined():
    scorer = Scorer("roc_auc", np.zeros(3, int), [5, 5])

    assert np.isnan(scorer.compute_interval(np.full((3, 2), 0.5))).all()
    with pytest.raises(ValueError, match=r"scoring='roc_auc'.*got 1"):
        scorer.check_defined()


@pytest.mark.parametrize(("correct_count", "row_count"), [(0, 7), (20, 20), (1, 1), (1761, 1797)])
def test_accuracy_interval_is_wilsons(correct_count, row_count):
    y_true = np.zeros(row_count, int)

    interval = Scorer("accuracy", y_true, [1, 1]).compute_interval(
        flip_labels(y_true, row_count - correct_count)
    )

    expected = stats.binomtest(correct_count, row_count).proportion_ci(method="wilson")
    assert_allclose(interval[1:], expected, atol=1e-11)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_interval_of_perfect_predictions_has_width(scoring):
    y_true = np.arange(20) % 2

    interval = Scorer(scoring, y_true, [10, 10]).compute_interval(
        select_predictions(scoring, np.eye(2)[y_true])
    )

    assert interval.low < interval.value - 0.1


@pytest.mark.parametrize(
    ("scoring", "class_sizes", "recalls"),
    [
        ("accuracy", (25, 25), (0.97, 0.97)),
        ("balanced_accuracy", (95, 5), (0.97, 0.6)),
        ("balanced_accuracy", (95, 5), (0.9, 0.8)),
        ("balanced_accuracy", (45, 5), (0.97, 0.97)),
    ],
)
def test_interval_covers_the_true_score_in_small_samples(scoring, class_sizes, recalls):
    y_true = np.repeat([0, 1], class_sizes)
    scorer = Scorer(scoring, y_true, class_sizes)
    ranks = np.concatenate([np.arange(size) for size in class_sizes])
    coverage = 0.0
    for error_counts in np.ndindex(20, 6):
        y_pred = np.where(ranks < np.array(error_counts)[y_true], 1 - y_true, y_true)
        _, low, high = scorer.compute_interval(y_pred)
        if low <= np.mean(recalls) <= high:
            coverage += stats.binom.pmf(error_counts, class_sizes, 1 - np.array(recalls)).prod()

    assert coverage >= 0.92


@pytest.mark.parametrize("scoring", SCORINGS)
def test_interval_width_matches_a_bootstrap_of_rows(scoring):
    y_true, probabilities = make_probabilities(2, row_count=3000)
    scorer = Scorer(scoring, y_true, np.bincount(y_true))
    predictions = select_predictions(scoring, probabilities)
    samples = np.random.default_rng(1).integers(3000, size=(300, 3000))
    scores = [Scorer(scoring, y_true[rows], [2, 1]).compute_score(predictions[rows]) for rows in samples]

    _, low, high = scorer.compute_interval(predictions)

    assert high - low == pytest.approx(2 * 1.96 * np.std(scores), rel=0.15)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_repeating_rows_within_groups_does_not_narrow_the_interval(scoring):
    y_true, probabilities = make_probabilities(3)
    predictions = select_predictions(scoring, probabilities)
    repeats = np.tile(np.arange(len(y_true)), 10)
    expected = Scorer(scoring, y_true, [3, 2, 1]).compute_interval(predictions)

    interval = Scorer(scoring, y_true[repeats], [3, 2, 1], repeats).compute_interval(predictions[repeats])

    assert interval.high - interval.low == pytest.approx(expected.high - expected.low, rel=0.05)


def test_interval_covers_the_true_score_of_correlated_groups():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(12), 40)
    scorer = Scorer("accuracy", np.ones(len(groups), int), [1, 1], groups)
    samples = (rng.random(len(groups)) < rng.beta(6, 4, 12)[groups] for _ in range(300))

    intervals = np.array([scorer.compute_interval(is_correct.astype(int)) for is_correct in samples])

    assert np.mean((intervals[:, 1] <= 0.6) & (intervals[:, 2] >= 0.6)) >= 0.92


@pytest.mark.parametrize("scoring", SCORINGS)
def test_intervals_ignore_row_order_and_class_codes(scoring):
    y_true, weak = make_probabilities(3)
    strong = make_probabilities(3, signal=2)[1]
    models = [select_predictions(scoring, probabilities) for probabilities in (strong, weak)]
    mirrored = [model[::-1, ::-1] if model.ndim == 2 else 2 - model[::-1] for model in models]
    scorer = Scorer(scoring, y_true, [3, 2, 1])
    mirrored_scorer = Scorer(scoring, 2 - y_true[::-1], [1, 2, 3])

    assert mirrored_scorer.compute_interval(mirrored[0]) == scorer.compute_interval(models[0])
    assert mirrored_scorer.compute_gain(*mirrored) == scorer.compute_gain(*models)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_gain_over_identical_predictions_is_zero(scoring):
    y_true, probabilities = make_probabilities(3)
    predictions = select_predictions(scoring, probabilities)

    assert Scorer(scoring, y_true, [3, 2, 1]).compute_gain(predictions, predictions) == (0, 0, 0)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_classify_gain_detects_a_much_better_model(scoring):
    y_true, weak = make_probabilities(2, signal=0)
    strong = make_probabilities(2, signal=3)[1]
    models = [select_predictions(scoring, probabilities) for probabilities in (strong, weak)]
    scorer = Scorer(scoring, y_true, [2, 1])

    assert classify_gain(scorer.compute_gain(*models)) == 1
    assert classify_gain(scorer.compute_gain(*models[::-1])) == -1


@pytest.mark.parametrize(("changed_count", "expected"), [(4, 0), (5, 0), (6, 1)])
def test_classify_gain_requires_six_discordant_rows(changed_count, expected):
    y_true = np.arange(150) % 2

    gain = Scorer("accuracy", y_true, [75, 75]).compute_gain(y_true, flip_labels(y_true, changed_count))

    assert classify_gain(gain) == expected


def test_classify_gain_counts_a_group_once():
    y_true = np.arange(300) % 2

    gain = Scorer("accuracy", y_true, [1, 1], np.arange(300) // 30).compute_gain(
        y_true, flip_labels(y_true, 60)
    )

    assert gain.value == pytest.approx(0.2)
    assert classify_gain(gain) == 0


def test_scorer_rejects_an_unknown_scoring():
    with pytest.raises(ValueError, match="scoring='recall'"):
        Scorer("recall", np.array([0]), [1])


def test_compute_score_rejects_class_codes_for_a_probability_scoring():
    with pytest.raises(ValueError, match=r"scoring='roc_auc'.*\(2,\)"):
        Scorer("roc_auc", np.array([0, 1]), [1, 1]).compute_score(np.array([0, 1]))


def test_encode_test_labels_keeps_large_integers_distinct():
    labels, codes = encode_test_labels(np.array([2**53 + 1, 1]), np.array([1.0, 2.0**53]))

    assert labels == [1, 2**53, 2**53 + 1]
    assert codes.tolist() == [2, 0]


def test_compute_confusion_matrix_equals_scikit_learn():
    y_true, probabilities = make_probabilities(4)
    y_pred = probabilities.argmax(axis=1)

    assert_array_equal(compute_confusion_matrix(y_true, y_pred), metrics.confusion_matrix(y_true, y_pred))


def test_compute_confusion_matrix_accepts_mixed_label_types():
    matrix = compute_confusion_matrix([1, "other"], pd.Series([1, 1], [5, 3], "category"))

    assert matrix.to_numpy().tolist() == [[1, 0], [1, 0]]


def test_compute_class_metrics_equals_scikit_learn():
    y_true, probabilities = make_probabilities(4)
    y_pred = probabilities.argmax(axis=1) + 1

    table = compute_class_metrics(y_true, y_pred)[["precision", "recall", "f1", "rows"]]

    assert_allclose(
        table.T, metrics.precision_recall_fscore_support(y_true, y_pred, average=None, zero_division=0)
    )


def test_log_loss_interval_covers_rare_confident_errors():
    row_count = 50
    error_rate = 0.02
    scorer = Scorer("neg_log_loss", np.zeros(row_count, int), [1, 1])
    true_score = error_rate * np.log(np.finfo(float).eps)
    coverage = 0.0
    for error_count in range(10):
        probabilities = np.eye(2)[(np.arange(row_count) < error_count).astype(int)]
        probabilities[-1] = 0.8, 0.2  # The sample variance is then small, but not 0.
        _, low, high = scorer.compute_interval(probabilities)
        if low <= true_score <= high:
            coverage += stats.binom.pmf(error_count, row_count, error_rate)

    assert coverage >= 0.92
