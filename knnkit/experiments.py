"""The experiments that the notebooks run, and the preparation of their rows."""

import functools
import math
import timeit
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from knnkit.classifier import KNNClassifier
from knnkit.datasets import Seed, add_label_noise, make_fukunaga
from knnkit.evaluation import CrossValidator
from knnkit.evaluation.folds import CV, order_rows_by_hash
from knnkit.io import get_schema
from knnkit.io.schema import attach_metadata
from knnkit.preprocessing import FeatureScaler, TableEncoder, make_scaler
from knnkit.recipe import Recipe
from knnkit.recipe.column_names import ColumnNames
from knnkit.search import nearest, sparse_distances
from knnkit.selection import ForwardSelector
from knnkit.utils.arrays import Ints, Matrix
from knnkit.utils.indexing import count_rows, take_columns, take_rows
from knnkit.validation import check_count, convert_to_pandas

type RowsAndLabels = tuple[Matrix, ArrayLike]

_TEST_ROWS_PER_CLASS = 500


def as_numbers(X: Matrix, normalize: str = "auto") -> Matrix:
    """Return the rows that `Recipe(normalize=normalize)` searches, of shape (n_samples, n_encoded_features).

    A data frame gives a DataFrame with its index and the encoded features' names, unless the rows are sparse.

    >>> as_numbers(pd.DataFrame({"age": [20, 60], "town": ["Oslo", "Bern"]}), "minmax")
       age  town=Bern  town=Oslo
    0  0.0        0.0        1.0
    1  1.0        1.0        0.0
    """
    X = convert_to_pandas(X)
    encoder = TableEncoder()
    encoded_rows = encoder.fit_transform(X)
    rows = make_scaler(normalize, encoder).fit_transform(encoded_rows)
    if isinstance(X, pd.DataFrame) and not sparse.issparse(rows):
        return pd.DataFrame(rows, X.index, encoder.get_output_names())
    return rows


def get_feature_names(X: Matrix, columns: Iterable[Hashable]) -> list[Hashable]:
    """Return the names of some `columns` of `as_numbers(X)`, which are positions or already names.

    A name is that of `Recipe.selected_columns_`: "age", "town=Oslo", or "17" for a LIBSVM file's index.

    >>> get_feature_names(pd.DataFrame({"age": [20, 60], "town": ["Oslo", "Bern"]}), [2, 0])
    ['town=Oslo', 'age']
    """
    column_index = pd.Index(list(columns))
    if column_index.dtype.kind not in "iu":
        return column_index.tolist()
    return ColumnNames(TableEncoder().fit(X), get_schema(X)).name_outputs(column_index.to_numpy())


def hold_out(X: Matrix, y: ArrayLike, parts: int = 5) -> tuple[RowsAndLabels, RowsAndLabels]:
    """Return the training rows and the test rows, each as `(X, y)`.

    The test rows are one of the folds of `compare(..., cv=parts)`: the last, if those are blocks of time.

    >>> train, test = hold_out([[1], [2], [3], [4]], list("aabb"), parts=2)
    >>> train[1], test[1]
    (['a', 'b'], ['a', 'b'])
    """
    validator = CrossValidator(X, y, cv=parts)
    fold = validator.folds[-1 if validator.fold_kind == "time" else 0]
    return _take_labeled_rows(X, y, fold.train), _take_labeled_rows(X, y, fold.test)


def sample_rows(X: Matrix, y: ArrayLike, max_rows: int) -> RowsAndLabels:
    """Return a stratified sample of at most `max_rows` rows, in their original order, as `(X, y)`.

    >>> sample_rows([[1], [2], [3], [4]], list("aabb"), 2)[1]
    ['a', 'b']
    """
    row_count = count_rows(X)
    sample_size = min(check_count("max_rows", max_rows), row_count)
    positions = np.arange(sample_size) * row_count // sample_size
    return _take_labeled_rows(X, y, np.sort(order_rows_by_hash(X, y)[positions]))


def distance_shares(rows: Matrix) -> pd.Series:
    """Return each column's fraction of the mean squared Euclidean distance between two rows, largest first.

    That is its fraction of the total variance. The index holds a DataFrame's column names, or positions.
    Constant columns are omitted.

    >>> distance_shares([[0, 0], [1, 3]]).round(1).to_dict()
    {1: 0.9, 0: 0.1}
    """
    scaler = FeatureScaler("std").fit(rows)
    is_varying = np.isfinite(scaler.scale_)
    columns = scaler.columns_[is_varying]
    variances = scaler.scale_[is_varying] ** 2
    names = rows.columns[columns] if isinstance(rows, pd.DataFrame) else columns
    fractions = pd.Series(variances / math.fsum(variances), names)
    # Rounding keeps columns of equal variance in their own order on every processor.
    return fractions.sort_values(ascending=False, kind="stable", key=lambda values: values.round(12))


def error_by_size(
    recipes: Mapping[str, Recipe],
    problem: str,
    sizes: Iterable[int],
    *,
    draws: int = 20,
    random_state: Seed = 0,
) -> pd.DataFrame:
    """Return the error rates on a `make_fukunaga` problem, of shape (n_sizes, n_recipes).

    `sizes` are numbers of training rows per class. Each rate is the mean over `draws` training sets, each
    with 1,000 test rows of its own.

    >>> errors = error_by_size({"1-NN": Recipe(n_neighbors=1)}, "I-4I", [4, 256], draws=2)
    >>> errors["1-NN"].is_monotonic_decreasing
    True
    """
    rng = np.random.default_rng(random_state)
    mean_accuracies = {}
    for size in sizes:
        test_sets = [make_fukunaga(problem, _TEST_ROWS_PER_CLASS, random_state=rng) for _ in range(draws)]
        accuracies = []
        for X_test, y_test in test_sets:
            validator = CrossValidator(*make_fukunaga(problem, size, random_state=rng), test=(X_test, y_test))
            accuracies.append(_compute_accuracies(recipes, validator, y_test))
        mean_accuracies[size] = pd.DataFrame(accuracies).mean()
    return 1 - pd.DataFrame(mean_accuracies).T.rename_axis("rows per class")


def accuracy_under_noise(
    recipes: Mapping[str, Recipe],
    X: Matrix,
    y: ArrayLike,
    shares: Iterable[float],
    *,
    cv: CV = 5,
    random_state: int | None = 0,
) -> pd.DataFrame:
    """Return the cross-validated accuracies under label noise, of shape (n_shares, n_recipes).

    Each of `shares` is a fraction of the training labels to change. Test rows keep their true labels.

    >>> from knnkit.datasets import load_sample
    >>> accuracy_under_noise({"1-NN": Recipe(n_neighbors=1)}, *load_sample("iris"), [0, 1]).round()
                  1-NN
    wrong labels...
    0              1.0
    1              0.0
    """
    folds = CrossValidator(X, y, cv=cv, random_state=random_state).folds
    accuracies = {}
    for noise_fraction in shares:
        noisy_labels = add_label_noise(y, noise_fraction, random_state=random_state)
        validator = CrossValidator(X, noisy_labels, cv=folds)
        accuracies[noise_fraction] = _compute_accuracies(recipes, validator, y)
    return pd.DataFrame(accuracies).T.rename_axis("wrong labels")


def selection_scores(
    X: Matrix, y: ArrayLike, n_features: int, *, cv: CV = 5, random_state: int | None = 0
) -> pd.DataFrame:
    """Return the selector's "own score" and the accuracy on "new rows", for 1 to `n_features` features.

    Both are means over the same folds, in each of which the features are selected again. The result has shape
    (n_features, 2), or fewer rows if a fold has fewer features, as one that lacks a category does.

    >>> from knnkit.datasets import load_sample
    >>> scores = selection_scores(*load_sample("wine"), 6).loc[6]
    >>> bool(scores["own score"] > scores["new rows"])
    True
    """
    validator = CrossValidator(X, y, cv=cv, random_state=random_state)
    recipe = Recipe(n_neighbors=1)
    fold_scores = []
    for fold_index, model in enumerate(validator.search(recipe).models):
        rows, labels, queries = validator.get_fold(fold_index).transform(recipe)
        y_true = np.asarray(y)[validator.folds[fold_index].test]
        selector = ForwardSelector(min(n_features, rows.shape[1]), metric=model.metric_).fit(rows, labels)
        scores = {}
        for feature_count, own_score in enumerate(selector.history_["score"], 1):
            columns = np.sort(selector.subsets_[feature_count])
            classifier = KNNClassifier(metric=model.metric_).fit(take_columns(rows, columns), labels)
            y_pred = classifier.predict(take_columns(queries, columns))
            scores[feature_count] = {"own score": own_score, "new rows": np.mean(y_pred == y_true)}
        fold_scores.append(pd.DataFrame(scores).T)
    # The sum is missing for a feature count that some fold does not reach.
    total_scores = functools.reduce(pd.DataFrame.add, fold_scores).dropna()
    return (total_scores / len(fold_scores)).rename_axis("columns kept")


def fastest(function: Callable[..., object], *arguments: object, repeats: int = 3) -> float:
    """Return the minimum time of `repeats` calls in milliseconds, which excludes compilation.

    >>> fastest(sorted, [3, 1, 2]) > 0
    True
    """
    return 1000 * min(timeit.repeat(lambda: function(*arguments), number=1, repeat=repeats))


def search_costs(
    n_rows: int, density: float, *, n_columns: int = 5000, n_queries: int = 1000, random_state: Seed = 0
) -> dict[str, float]:
    """Return the milliseconds of `sparse_distances`, and of `nearest` with k=5, on random rows under cosine.

    >>> list(search_costs(100, 0.01))
    ['sparse_distances', 'nearest']
    """
    rng = np.random.default_rng(random_state)
    rows = sparse.random_array((n_rows + n_queries, n_columns), density=density, format="csr", rng=rng)
    training_rows = rows[:n_rows]
    queries = rows[n_rows:]
    return {
        "sparse_distances": fastest(sparse_distances, queries, training_rows, "cosine"),
        "nearest": fastest(nearest, training_rows, queries, 5, "cosine"),
    }


def search_quality(model: KNNClassifier, X: Matrix, y: ArrayLike) -> dict[str, float]:
    """Return a fitted model's "recall", "accuracy" and "rows examined" for the test rows `X` and labels `y`.

    "rows examined" is a fraction of the training rows. Exact search counts as examining them all.

    >>> search_quality(KNNClassifier(1).fit([[0], [9]], ["a", "b"]), [[1], [2]], ["a", "b"])
    {'recall': 1.0, 'accuracy': 0.5, 'rows examined': 1.0}
    """
    recall, examined_count = model.audit(X)
    return {
        "recall": recall,
        "accuracy": float(model.score(X, y)),
        "rows examined": examined_count / len(model.labels_),
    }


def _take_labeled_rows(X: Matrix, y: ArrayLike, row_indices: Ints) -> RowsAndLabels:
    rows = take_rows(X, row_indices)
    # Indexing a sparse array drops the schema, and with it the file's feature indices.
    if sparse.issparse(X) and (schema := get_schema(X)):
        attach_metadata(rows, schema)
    return rows, take_rows(y, row_indices)


def _compute_accuracies(recipes: Mapping[str, Recipe], validator: CrossValidator, y: ArrayLike) -> pd.Series:
    """Return each recipe's accuracy against `y`, the true labels of the rows that `validator` tests."""
    y_true = np.asarray(y)[validator.test_rows]
    results = validator.predict(list(recipes.values()))
    return pd.Series(
        [np.mean(validator.classes[result.codes] == y_true) for result in results], list(recipes)
    )
