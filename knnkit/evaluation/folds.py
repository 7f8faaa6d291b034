"""Cross-validation folds that follow from the rows' values, so that no score depends on their order."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api.types import infer_dtype
from scipy import sparse
from sklearn.utils import check_random_state
lazy from sklearn.model_selection import BaseCrossValidator, TimeSeriesSplit, check_cv

from knnkit.evaluation.copies import find_copies
from knnkit.kernels.content_hashes import ContentHashes, compute_content_hashes
from knnkit.kernels.jit import kernel
from knnkit.preprocessing import TableEncoder, infer_table_types
from knnkit.recipe.fitting import FittedStep, fit_step
from knnkit.utils.arrays import Array, Ints, Matrix
from knnkit.utils.formatting import format_count
from knnkit.utils.indexing import compact_columns, count_rows
from knnkit.validation import check_count, encode_labels

type CV = int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]]
type FoldKind = Literal["stratified", "groups", "time", "time_fallback", "splitter", "leave_one_out", "test"]
type Seed = int | np.random.RandomState | None


class Fold(NamedTuple):
    """The indices of one fold's training rows and test rows."""

    train: Ints
    test: Ints


class FoldPlan(NamedTuple):
    """Folds, with what a report needs to know about them."""

    folds: list[Fold]
    kind: FoldKind
    groups: Ints | None = None  # Shape (n_samples,): a code that is equal for dependent rows.
    notes: tuple[str, ...] = ()  # Sentences that say how the folds depart from a stratified shuffle.


def make_folds(
    X: Matrix,
    y: ArrayLike,
    cv: CV = 5,
    random_state: Seed = 0,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
) -> list[Fold]:
    """Return the folds of `plan_folds`.

    >>> [len(test) for _, test in make_folds([[1], [2], [3], [4], [5]], list("aaabb"), cv=2)]
    [3, 2]
    """
    return plan_folds(X, y, cv, random_state, groups, times).folds


def plan_folds(
    X: Matrix,
    y: ArrayLike,
    cv: CV = 5,
    random_state: Seed = 0,
    groups: ArrayLike | None = None,
    times: ArrayLike | None = None,
) -> FoldPlan:
    """Split the rows for cross-validation. `groups` and `times` have shape (n_samples,).

    A splitter or a list of (train, test) pairs is followed as it is. An integer `cv` gives folds of whole
    groups, or else contiguous blocks of `times`, or else stratified folds. Those never train on a copy of a
    test row, unless copies arise by chance.
    """
    row_count = count_rows(X)
    labels = encode_labels(y, row_count)[1]
    group_codes = None if groups is None else encode_groups(groups, row_count)
    time_ranks = None if times is None else _rank_times(times, row_count)
    if cv is not None and not np.isscalar(cv):
        return FoldPlan(_run_splitter(cv, X, y, groups, time_ranks), "splitter", group_codes)
    fold_count = check_count("cv", cv, 2)
    if fold_count > row_count:
        raise ValueError(f"cv must be at most n_samples={row_count}, got cv={fold_count}. Use fewer folds.")
    encoded, hashes = _hash_rows(X, random_state)
    copy_codes = find_copies(encoded.rows, encoded.step, hashes.exact_rows)
    kind: FoldKind = "stratified"
    notes = []
    if group_codes is not None:
        if not group_codes.any():
            raise ValueError("groups must have at least 2 distinct values to cross-validate, got 1.")
        fold_indices = _assign_groups(group_codes, labels, hashes, fold_count)
        notes.append(f"Each of the {group_codes.max() + 1:,} groups stays within one fold.")
        return FoldPlan(_collect_folds(fold_indices, copy_codes), "groups", group_codes, tuple(notes))
    if time_ranks is not None:
        fold_indices = time_ranks * fold_count // row_count
        if _can_train_every_class(fold_indices, labels):
            notes.append("The folds are contiguous blocks of time.")
            return FoldPlan(_collect_folds(fold_indices, copy_codes), "time", copy_codes, tuple(notes))
        kind = "time_fallback"
        notes.append(
            "The folds are stratified, since one block of time holds all rows of a class. "
            "The score on later rows may be lower."
        )
    if copy_codes is None:
        fold_indices = np.empty(row_count, np.int64)
        fold_indices[_order_rows(hashes, labels)] = np.arange(row_count) % fold_count
    else:
        fold_indices = _assign_groups(copy_codes, labels, hashes, fold_count)
        copy_count = row_count - int(copy_codes.max()) - 1
        notes.append(f"Copies of a row share its fold ({format_count(copy_count, 'repeated row')}).")
    return FoldPlan(_collect_folds(fold_indices), kind, copy_codes, tuple(notes))


def order_rows_by_hash(X: Matrix, y: ArrayLike, random_state: Seed = 0) -> Ints:
    """Return the row indices class by class, in a random order that the rows' values and the seed determine.

    Every n-th of them is a stratified sample. The result does not depend on row order, class names or the
    container. It depends on column order only where nothing else distinguishes two rows.
    """
    hashes = _hash_rows(X, random_state)[1]
    return _order_rows(hashes, encode_labels(y, len(hashes.rows))[1])


def _hash_rows(X: Matrix, random_state: Seed) -> tuple[FittedStep, ContentHashes]:
    """Return the fitted encoder with its output, and the hashes of that output."""
    encoded = fit_step(FittedStep(X, ()), TableEncoder())
    rows = compact_columns(encoded.rows)[1] if sparse.issparse(encoded.rows) else encoded.rows
    return encoded, compute_content_hashes(rows, int(check_random_state(random_state).randint(2**31 - 1)))


def encode_groups(groups: ArrayLike, row_count: int) -> Ints:
    """Return a code for each row's group. A row with a missing group is a group of its own."""
    codes = pd.factorize(check_row_values("groups", groups, row_count))[0]
    is_missing = codes < 0
    codes[is_missing] = codes.max() + 1 + np.arange(np.count_nonzero(is_missing))
    return codes


def check_row_values(name: str, values: ArrayLike, row_count: int) -> pd.Series:
    """Return the parameter `name` as a Series, if it has one value per row."""
    shape = np.shape(values)
    if shape not in ((row_count,), (row_count, 1)):
        raise ValueError(f"{name} must have one value per row, shape ({row_count},), got shape {shape}.")
    return pd.Series(np.ravel(values) if len(shape) == 2 else values)


def _rank_times(times: ArrayLike, row_count: int) -> Ints:
    """Return the number of strictly earlier rows for each row. Missing times come last."""
    values = infer_table_types(check_row_values("times", times, row_count).to_frame("times"))["times"]
    if infer_dtype(values) in ("categorical", "string", "mixed", "mixed-integer"):
        raise ValueError(
            f"times must hold numbers or dates, got {values.iloc[0]!r} in row 0. Apply pd.to_datetime first."
        )
    return values.rank(method="min", na_option="bottom").to_numpy(np.int64) - 1


def _run_splitter(
    cv: CV, X: Matrix, y: ArrayLike, groups: ArrayLike | None, time_ranks: Ints | None
) -> list[Fold]:
    row_count = count_rows(X)
    folds = [Fold(np.asarray(train), np.asarray(test)) for train, test in check_cv(cv).split(X, y, groups)]
    if not folds:
        raise ValueError(f"cv must give at least one (train, test) pair, got cv={cv!r}.")
    for fold_index, fold in enumerate(folds):
        for indices in fold:
            # A negative index would be a second name for a row, which could then be on both sides.
            is_index_array = indices.dtype.kind in "iu" and len(indices) > 0
            if not is_index_array or indices.min() < 0 or indices.max() >= row_count:
                raise ValueError(
                    f"cv must give non-empty arrays of row indices from 0 to {row_count - 1}, "
                    f"got {np.array2string(indices, threshold=6)} in fold {fold_index}."
                )
        if len(shared_rows := np.intersect1d(*fold)):
            raise ValueError(
                f"cv must not train on a test row, "
                f"got row {shared_rows[0]} on both sides of fold {fold_index}."
            )
    if isinstance(cv, TimeSeriesSplit) and time_ranks is not None:
        order = time_ranks.argsort(stable=True)
        return [Fold(order[train], order[test]) for train, test in folds]
    return folds


def _sum_hashes(codes: Ints, hashes: Array) -> Array:
    sums = np.zeros(codes.max() + 1, np.uint64)
    np.add.at(sums, codes, hashes)
    return sums


def _order_rows(hashes: ContentHashes, labels: Ints) -> Ints:
    # Each copy of a row gets a hash of its own, or chance copies would always fall in consecutive folds.
    copy_ranks = pd.Series(labels).groupby([labels, hashes.exact_rows], sort=False).cumcount()
    row_keys = hashes.rows * (2 * copy_ranks.to_numpy(np.uint64) + 1)
    return np.lexsort((hashes.exact_rows, row_keys, labels, _sum_hashes(labels, hashes.rows)[labels]))


def _assign_groups(group_codes: Ints, labels: Ints, hashes: ContentHashes, fold_count: int) -> Ints:
    """Return each row's fold. Groups are stratified by their rarest class, and assigned largest first."""
    class_hashes = _sum_hashes(labels, hashes.rows)
    class_ranks = np.lexsort((class_hashes, np.bincount(labels))).argsort()
    strata = np.full(group_codes.max() + 1, len(class_ranks))
    np.minimum.at(strata, group_codes, class_ranks[labels])
    group_hashes = _sum_hashes(group_codes, hashes.rows * (class_hashes[labels] | np.uint64(1)))
    exact_hashes = _sum_hashes(group_codes, hashes.exact_rows)
    group_sizes = np.bincount(group_codes)
    order = np.lexsort((exact_hashes, group_hashes, -group_sizes, strata))
    group_folds = np.empty(len(order), np.int64)
    _balance_folds(
        order,
        group_sizes,
        strata,
        np.zeros((len(class_ranks), fold_count), np.int64),
        np.zeros(fold_count, np.int64),
        group_folds,
    )
    return group_folds[group_codes]


@kernel
def _balance_folds(
    order: Ints, group_sizes: Ints, strata: Ints, stratum_sizes: Ints, fold_sizes: Ints, out_folds: Ints
) -> None:
    """Put each group in the fold with the fewest rows of its stratum, and then the fewest rows in all."""
    for group in order:
        sizes = stratum_sizes[strata[group]]
        best_fold = 0
        for fold in range(len(fold_sizes)):
            if (sizes[fold], fold_sizes[fold]) < (sizes[best_fold], fold_sizes[best_fold]):
                best_fold = fold
        out_folds[group] = best_fold
        sizes[best_fold] += group_sizes[group]
        fold_sizes[best_fold] += group_sizes[group]


def _can_train_every_class(fold_indices: Ints, labels: Ints) -> bool:
    """Return whether each class spans several folds. No split could achieve that for a class of one row."""
    fold_counts = pd.Series(fold_indices).groupby(labels).nunique().to_numpy()
    return bool(fold_indices.any() and (fold_counts >= np.bincount(labels).clip(max=2)).all())


def _collect_folds(fold_indices: Ints, copy_codes: Ints | None = None) -> list[Fold]:
    """Return a fold for each value of `fold_indices`. Copies of its test rows are not trained on."""
    folds = []
    for fold_index in np.unique(fold_indices):
        is_test = fold_indices == fold_index
        is_excluded = is_test if copy_codes is None else np.isin(copy_codes, copy_codes[is_test])
        if is_excluded.all():
            raise ValueError(
                f"Fold {fold_index} has no training rows, since all other rows are copies of its test rows. "
                "Remove the copies from X, or pass a splitter as cv."
            )
        folds.append(Fold(np.flatnonzero(~is_excluded), np.flatnonzero(is_test)))
    return folds
