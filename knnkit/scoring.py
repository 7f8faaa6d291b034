"""Scores of predictions, their 95% intervals, and the significance of a difference between two models.

Every score is a mean of components in [0, 1]: one for accuracy, and one per class for a macro average. Its
variance is the infinitesimal jackknife's [1]_, which resamples rows, or whole groups, analytically. So an
interval needs no seed, and does not depend on the order of the rows.

.. [1] Efron (1982). The jackknife, the bootstrap and other resampling plans. SIAM, chapter 6.
"""

import functools
import math
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
lazy import pandas as pd
lazy from scipy import sparse, special

from knnkit.utils.arrays import Array, Floats, Ints
lazy from knnkit.validation import check_choice, convert_labels

LABEL_SCORINGS = ("accuracy", "balanced_accuracy", "f1", "f1_macro")
_RANKING_SCORINGS = ("roc_auc", "average_precision")
PROBABILITY_SCORINGS = (*_RANKING_SCORINGS, "neg_log_loss")
SCORINGS = (*LABEL_SCORINGS, *PROBABILITY_SCORINGS)
# With two classes these score the positive class alone. With more, they are macro averages.
BINARY_SCORINGS = ("f1", *_RANKING_SCORINGS)

_NORMAL_QUANTILE = 1.959963984540054  # At 97.5%.
_MIN_PROBABILITY = float(np.finfo(float).eps)  # As in scikit-learn's `log_loss`.
_MAX_LOG_LOSS = -math.log(_MIN_PROBABILITY)
_INTERVAL_DIGITS = 12  # Further digits depend on the order of summation.


class Interval(NamedTuple):
    """An estimate with the bounds of its 95% interval."""

    value: float
    low: float
    high: float


class _Component(NamedTuple):
    """One term of a score. To first order, its sampling error is the sum of `influences`."""

    value: float
    members: Ints  # The rows that the term averages over, such as those of one class.
    rows: Ints  # The rows that `influences` belongs to.
    influences: Floats


class Scorer:
    """Scores predictions of one set of rows. Scores equal scikit-learn's on the same predictions.

    `predictions` are class codes of shape (n_samples,), or, if `needs_probabilities`, probabilities of shape
    (n_samples, n_classes). A score that is undefined, such as `roc_auc` on rows of one class, is NaN.

    Parameters
    ----------
    scoring : str
        One of `SCORINGS`.
    y_true : array of shape (n_samples,)
        Class codes. A label that training lacked has a code of `n_classes` or more: see `encode_test_labels`.
    class_sizes : array of shape (n_classes,)
        The number of training rows in each class, which determines the positive class.
    groups : array of shape (n_samples,), optional
        Rows with equal values are dependent, and intervals resample them together.
    repeat_count : float, default=1
        How often a splitter tested the average row. An interval is never narrower than for one test of each.

    Attributes
    ----------
    positive_code : int or None
        The class that a two-class `f1`, `roc_auc` or `average_precision` is about: the rarer training class,
        or the last on a tie.

    Examples
    --------
    >>> scorer = Scorer("accuracy", np.zeros(20, int), [50, 50])
    >>> [round(bound, 3) for bound in scorer.compute_interval(np.zeros(20, int))]
    [1.0, 0.839, 1.0]
    """

    def __init__(
        self,
        scoring: str,
        y_true: Ints,
        class_sizes: ArrayLike,
        groups: Array | None = None,
        repeat_count: float = 1,
    ) -> None:
        self.scoring = check_choice("scoring", scoring, SCORINGS)
        self.needs_probabilities = scoring in PROBABILITY_SCORINGS
        self.y_true = y_true
        self._repeat_count = repeat_count
        class_sizes = np.asarray(class_sizes)
        self.positive_code = None
        if scoring in BINARY_SCORINGS and len(class_sizes) == 2:
            self.positive_code = int(class_sizes[1] <= class_sizes[0])
        self._true_counts = np.bincount(y_true, minlength=len(class_sizes))
        self._groups = None
        if groups is not None:
            group_codes, group_values = pd.factorize(groups)
            if len(group_values) < len(y_true):
                self._groups = group_codes

    def check_defined(self) -> None:
        """Raise ValueError if the score of these rows would be NaN."""
        if self.scoring in _RANKING_SCORINGS and np.count_nonzero(self._true_counts) < 2:
            raise ValueError(
                f"scoring={self.scoring!r} requires test rows of at least 2 classes, got 1. "
                "Use scoring='accuracy', or test on more rows."
            )

    def compute_score(self, predictions: Array) -> float:
        """Return the score of one model's predictions."""
        return float(self.compute_scores(predictions[None])[0])

    def compute_scores(self, predictions: Array) -> Floats:
        """Return the scores, of shape (n_models,), of predictions stacked along a new first axis."""
        self._check_shape(predictions.shape[1:])
        if self.scoring == "neg_log_loss":
            return -np.array([_average(self._compute_log_losses(model)) for model in predictions])
        if self.needs_probabilities:
            values = [[component.value for component in self._decompose(model)] for model in predictions]
            return _average(np.array(values))
        if self.scoring == "accuracy":
            return np.count_nonzero(predictions == self.y_true, axis=1) / len(self.y_true)
        correct_counts = self._count_correct(predictions)
        if self.scoring == "balanced_accuracy":
            is_present = self._true_counts > 0
            return _average(correct_counts[:, is_present] / self._true_counts[is_present])
        class_count = len(self._true_counts)
        totals = self._true_counts + [np.bincount(model, minlength=class_count) for model in predictions]
        f1_scores = 2 * correct_counts / totals.clip(1)
        if self.positive_code is not None:
            return f1_scores[:, self.positive_code]
        return np.sort(f1_scores).sum(axis=1) / np.count_nonzero(totals, axis=1)

    def compute_interval(self, predictions: Array) -> Interval:
        """Return the score with its 95% interval, which for the accuracy of independent rows is Wilson's.

        The interval holds each true score under whose variance the observed score is plausible. So it keeps
        its coverage near 0 and 1, where the observed variance vanishes.
        """
        score = self.compute_score(predictions)
        if math.isnan(score):
            return Interval(score, score, score)
        components = self._decompose(predictions)
        values = np.array([component.value for component in components])
        variance, component_variances = self._estimate_variances(components)
        # The reciprocal of each component's effective sample size. A component at 0 or 1 has no variance.
        inverse_sizes = np.array([1 / self._count_independent_rows(each.members) for each in components])
        bernoulli_variances = values * (1 - values)
        np.divide(component_variances, bernoulli_variances, inverse_sizes, where=bernoulli_variances > 1e-12)
        quantile = _NORMAL_QUANTILE
        if self._groups is not None:
            group_count = self._count_independent_rows(np.arange(len(self.y_true)))
            quantile = special.stdtrit(max(group_count - 1, 0.1), 0.975)
        size_estimates = [inverse_sizes]
        if self.scoring in _RANKING_SCORINGS:
            # A small sample often lacks the few badly ranked rows that cause most of the variance.
            size_estimates.append(np.array([0.5 / len(component.members) for component in components]))
        elif self.scoring == "neg_log_loss":
            # It also lacks rare confident errors, which cost up to the loss of the lowest probability.
            max_loss = -math.log(max(predictions.min(), _MIN_PROBABILITY))
            size_estimates.append(np.array([max_loss / _MAX_LOG_LOSS / len(self.y_true)]))
        low_margin = max(_compute_wilson_margin(values, each, variance, quantile) for each in size_estimates)
        high_margin = _compute_wilson_margin(1 - values, inverse_sizes, variance, quantile)
        low = max(0.0, values.mean() - low_margin)
        high = min(1.0, values.mean() + high_margin)
        if self.scoring == "neg_log_loss":
            return _make_interval(score, (low - 1) * _MAX_LOG_LOSS, (high - 1) * _MAX_LOG_LOSS)
        return _make_interval(score, low, high)

    def compute_gain(self, predictions: Array, baseline: Array) -> Interval:
        """Return the score of `predictions` minus that of `baseline`, with its paired 95% interval.

        For accuracy, the interval excludes 0 exactly if McNemar's test with continuity correction rejects.
        That takes at least 6 rows, or groups, on which the two models differ.
        """
        gain = self.compute_score(predictions) - self.compute_score(baseline)
        if math.isnan(gain):
            return Interval(gain, gain, gain)
        differences = self._compute_contributions(predictions) - self._compute_contributions(baseline)
        if self._groups is not None:
            differences = np.bincount(self._groups, differences)
        # The differences are not centered, which gives the variance under the hypothesis of no gain.
        variance = np.square(differences).sum()
        continuity_correction = variance / (np.abs(differences).sum() or 1)
        margin = _NORMAL_QUANTILE * math.sqrt(variance) + continuity_correction
        if self.scoring == "neg_log_loss":
            return _make_interval(gain, gain - margin * _MAX_LOG_LOSS, gain + margin * _MAX_LOG_LOSS)
        return _make_interval(gain, max(-1.0, gain - margin), min(1.0, gain + margin))

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if shape[:1] != self.y_true.shape or len(shape) != 1 + self.needs_probabilities:
            kind = "row of probabilities" if self.needs_probabilities else "class code"
            raise ValueError(
                f"scoring={self.scoring!r} requires one {kind} for each of {len(self.y_true)} rows, "
                f"got predictions of shape {shape}."
            )

    @functools.cached_property
    def _class_order(self) -> Ints:
        return self.y_true.argsort()

    def _count_correct(self, predictions: Ints) -> Ints:
        """Return the number of correct rows per model and class, with shape (n_models, n_classes)."""
        is_correct = (predictions == self.y_true).T[self._class_order]
        is_present = self._true_counts > 0
        class_starts = (self._true_counts.cumsum() - self._true_counts)[is_present]
        counts = np.zeros((len(predictions), len(is_present)), np.int64)
        counts[:, is_present] = np.add.reduceat(is_correct, class_starts, dtype=np.int32).T
        return counts

    def _compute_log_losses(self, probabilities: Floats) -> Floats:
        known_rows = np.flatnonzero(self.y_true < probabilities.shape[1])
        true_probabilities = np.zeros(len(self.y_true))
        true_probabilities[known_rows] = probabilities[known_rows, self.y_true[known_rows]]
        return -np.log(true_probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY))

    def _decompose(self, predictions: Array) -> list[_Component]:
        """Return the components whose mean is the score. Log loss is rescaled to [0, 1]."""
        all_rows = np.arange(len(self.y_true))
        if self.scoring == "accuracy":
            return [_decompose_mean(all_rows, predictions == self.y_true)]
        if self.scoring == "neg_log_loss":
            return [_decompose_mean(all_rows, 1 - self._compute_log_losses(predictions) / _MAX_LOG_LOSS)]
        if self.positive_code is not None:
            class_codes = np.array([self.positive_code])
        elif self.scoring in ("f1", "f1_macro"):
            class_codes = np.union1d(self.y_true, predictions)
        else:
            class_codes = np.flatnonzero(self._true_counts)
        return [self._decompose_class(predictions, code) for code in class_codes]

    def _decompose_class(self, predictions: Array, class_code: int) -> _Component:
        is_positive = self.y_true == class_code
        if self.scoring == "balanced_accuracy":
            recall = _decompose_mean(np.flatnonzero(is_positive), predictions[is_positive] == class_code)
            # Bessel's correction: the bias of many small classes would add up.
            correction = math.sqrt(len(recall.rows) / max(len(recall.rows) - 1, 1))
            return recall._replace(influences=correction * recall.influences)
        if not self.needs_probabilities:
            return _decompose_f1(is_positive, predictions == class_code)
        if is_positive.all() or not is_positive.any():
            return _decompose_mean(np.arange(1), np.array([np.nan]))
        is_known = class_code < predictions.shape[1]
        probabilities = predictions[:, class_code] if is_known else np.zeros(len(is_positive))
        # Rank 0 is the highest probability. Equal probabilities share a rank.
        ranks = np.unique(-probabilities, return_inverse=True)[1]
        if self.scoring == "roc_auc":
            return _decompose_roc_auc(is_positive, ranks)
        return _decompose_average_precision(is_positive, ranks)

    def _estimate_variances(self, components: list[_Component]) -> tuple[float, Floats]:
        """Return the variance of the score, and of each component."""
        rows = np.concatenate([component.rows for component in components])
        influences = np.concatenate([component.influences for component in components])
        columns = np.repeat(np.arange(len(components)), [len(component.rows) for component in components])
        variance = self._repeat_count * np.square(np.bincount(rows, influences)).sum()
        component_variances = self._repeat_count * np.bincount(columns, influences**2, len(components))
        if self._groups is not None:
            sums = sparse.csr_array((influences, (self._groups[rows], columns)))
            correction = 1 + 1 / max(self._groups.max(), 1)
            # The sums of a few groups can cancel by chance, so groups never reduce a variance.
            variance = max(variance, correction * np.square(sums.sum(axis=1)).sum())
            component_variances = np.maximum(component_variances, correction * sums.power(2).sum(axis=0))
        return variance / len(components) ** 2, component_variances

    def _count_independent_rows(self, rows: Ints) -> float:
        """Return Kish's effective sample size of `rows`, if the rows of a group were identical."""
        if self._groups is None:
            return len(rows)
        return len(rows) ** 2 / np.square(np.bincount(self._groups[rows])).sum()

    def _compute_contributions(self, predictions: Array) -> Floats:
        """Return each row's additive contribution to the score, to first order."""
        components = self._decompose(predictions)
        contributions = np.zeros(len(self.y_true))
        for component in components:
            contributions[component.rows] += component.influences
            contributions[component.members] += component.value / len(component.members)
        return contributions / len(components)


def classify_gain(gain: Interval) -> Literal[-1, 0, 1]:
    """Return 1 if a result of `Scorer.compute_gain` is significantly positive, -1 if negative, and else 0."""
    if gain.low > 0:
        return 1
    return -1 if gain.high < 0 else 0


def encode_test_labels(y: ArrayLike, classes: Array) -> tuple[list[object], Ints]:
    """Return `classes` followed by the other labels of `y`, and each row's index in that list.

    >>> encode_test_labels(["b", "new"], np.array(["a", "b"]))
    (['a', 'b', 'new'], array([1, 2]))
    """
    codes, unique_labels = pd.factorize(convert_labels(y))
    if codes.min(initial=0) < 0:
        raise ValueError(f"y has a missing label in row {codes.argmin()}. Remove such rows before scoring.")
    code_by_label = {label: code for code, label in enumerate(classes.tolist())}
    unique_codes = [code_by_label.setdefault(label, len(code_by_label)) for label in unique_labels.tolist()]
    return list(code_by_label), np.array(unique_codes, np.int64)[codes]


def compute_confusion_matrix(y_true: ArrayLike, y_pred: ArrayLike) -> pd.DataFrame:
    """Count rows by true label (index) and predicted label (columns), over the labels found in either."""
    labels, true_codes, predicted_codes = _encode_label_pair(y_true, y_pred)
    counts = np.zeros((len(labels), len(labels)), np.int64)
    np.add.at(counts, (true_codes, predicted_codes), 1)
    return pd.DataFrame(counts, pd.Index(labels, name="true"), pd.Index(labels, name="predicted"))


def compute_class_metrics(y_true: ArrayLike, y_pred: ArrayLike) -> pd.DataFrame:
    """Return `rows`, `predicted`, `correct`, `recall`, `precision` and `f1` by label. 0 / 0 gives 0."""
    labels, true_codes, predicted_codes = _encode_label_pair(y_true, y_pred)
    true_counts = np.bincount(true_codes, minlength=len(labels))
    predicted_counts = np.bincount(predicted_codes, minlength=len(labels))
    correct_counts = np.bincount(true_codes[true_codes == predicted_codes], minlength=len(labels))
    columns = {
        "rows": true_counts,
        "predicted": predicted_counts,
        "correct": correct_counts,
        "recall": correct_counts / true_counts.clip(1),
        "precision": correct_counts / predicted_counts.clip(1),
        "f1": 2 * correct_counts / (true_counts + predicted_counts),
    }
    return pd.DataFrame(columns, pd.Index(labels, name="class"))


def _encode_label_pair(y_true: ArrayLike, y_pred: ArrayLike) -> tuple[list[object], Ints, Ints]:
    # NumPy's common dtype would round 2**53 + 1, or turn 1 into "1".
    true_labels = convert_labels(y_true).astype(object)
    predicted_labels = convert_labels(y_pred).astype(object)
    if len(true_labels) != len(predicted_labels):
        raise ValueError(
            f"y_true and y_pred must have equal lengths, got {len(true_labels)} and {len(predicted_labels)}."
        )
    codes, labels = pd.factorize(np.concatenate([true_labels, predicted_labels]), sort=True)
    if codes.min() < 0:
        raise ValueError("y_true or y_pred has a missing label. Remove such rows before scoring.")
    return labels.tolist(), codes[: len(true_labels)], codes[len(true_labels) :]


def _average(values: Floats) -> Floats:
    """Return the mean along the last axis. Sorting makes it independent of the order."""
    return np.sort(values).mean(axis=-1)


def _make_interval(value: float, low: float, high: float) -> Interval:
    low = min(value, round(float(low), _INTERVAL_DIGITS))
    high = max(value, round(float(high), _INTERVAL_DIGITS))
    return Interval(value, low, high)


def _compute_wilson_margin(values: Floats, inverse_sizes: Floats, variance: float, quantile: float) -> float:
    """Return how far the true mean of the proportions `values` can lie below their observed mean.

    If it lies `margin` below, the variance is `variance + linear * margin - quadratic * margin**2`. The
    coefficients depend on which proportions are lower: this takes the worst of any one, and of all equally.
    """
    linear = (2 * values - 1) * inverse_sizes / len(values)
    linear = np.append(linear, linear.mean())
    quadratic = np.append(inverse_sizes, inverse_sizes.mean() / len(values))
    # The positive root of margin**2 = quantile**2 * (variance + linear * margin - quadratic * margin**2).
    leading = quadratic + 1 / quantile**2
    return float(np.max((linear + np.sqrt(linear**2 + 4 * leading * variance)) / (2 * leading)))


def _decompose_mean(rows: Ints, row_scores: Array) -> _Component:
    mean = float(row_scores.mean())
    return _Component(mean, rows, rows, (row_scores - mean) / len(rows))


def _decompose_f1(is_positive: Array, is_predicted: Array) -> _Component:
    rows = np.flatnonzero(is_positive | is_predicted)
    if not len(rows):
        return _decompose_mean(np.arange(1), np.zeros(1))
    is_correct = is_positive[rows] & is_predicted[rows]
    denominator = len(rows) + is_correct.sum()
    f1_score = 2 * is_correct.sum() / denominator
    influences = np.where(is_correct, 2 - 2 * f1_score, -f1_score) / denominator
    members = np.flatnonzero(is_positive) if is_positive.any() else rows
    return _Component(f1_score, members, rows, influences)


def _decompose_roc_auc(is_positive: Array, ranks: Ints) -> _Component:
    """The influences are the placement values of DeLong et al. (1988), centered."""
    positive_counts = np.bincount(ranks, is_positive)
    negative_counts = np.bincount(ranks, ~is_positive)
    positive_total = positive_counts.sum()
    negative_total = negative_counts.sum()
    negatives_below = 1 - (negative_counts.cumsum() - negative_counts / 2) / negative_total
    positives_above = (positive_counts.cumsum() - positive_counts / 2) / positive_total
    area = (positive_counts * negatives_below).sum() / positive_total
    influences = np.where(
        is_positive,
        (negatives_below[ranks] - area) / positive_total,
        (positives_above[ranks] - area) / negative_total,
    )
    members = np.flatnonzero(is_positive if positive_total <= negative_total else ~is_positive)
    return _Component(area, members, np.arange(len(ranks)), influences)


def _decompose_average_precision(is_positive: Array, ranks: Ints) -> _Component:
    positive_counts = np.bincount(ranks, is_positive)
    positive_total = positive_counts.sum()
    retrieved_counts = np.bincount(ranks).cumsum()
    precisions = positive_counts.cumsum() / retrieved_counts
    average_precision = (positive_counts * precisions).sum() / positive_total
    # A row changes the precision at its own rank and at every later one.
    rank_weights = positive_counts / retrieved_counts
    numerator_effects = np.cumsum(rank_weights[::-1])[::-1]
    denominator_effects = np.cumsum((rank_weights * precisions)[::-1])[::-1]
    positive_effects = precisions - average_precision + numerator_effects
    influences = (is_positive * positive_effects[ranks] - denominator_effects[ranks]) / positive_total
    return _Component(average_precision, np.flatnonzero(is_positive), np.arange(len(ranks)), influences)
