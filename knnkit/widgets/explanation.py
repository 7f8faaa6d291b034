"""The voters on one row, and the features that contribute most to their distances."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from knnkit.kernels.metrics import get_metric
from knnkit.recipe import Recipe
from knnkit.recipe.column_names import ColumnNames
from knnkit.recipe.fitting import apply_transformer, is_transformer
from knnkit.utils.arrays import Floats, Ints, Matrix
from knnkit.utils.indexing import take_columns, take_rows

MAX_LISTED_TIES = 10  # Voters listed after the k-th.
MAX_CONTRIBUTIONS = 3
MAX_DENSE_COLUMNS = 200

type Contributions = list[tuple[Hashable, float]]


class Voter(NamedTuple):
    """A row of `explain_predictions`."""

    label: Hashable
    distance: float
    vote: float


class Explanation(NamedTuple):
    """The vote on one row. The listed voters are the first `len(train_rows)` of `voters`."""

    voters: list[Voter]
    has_large_tie: bool  # Such a tie is one voter per class, and is not listed.
    train_rows: Ints  # Positions in the rows that the model was fitted on.
    contributions: list[Contributions] | None  # Per listed voter, the largest first. None if unavailable.


def explain_prediction(model: Recipe, query: Matrix, train_X: Matrix) -> Explanation:
    """Explain the prediction for the one row `query`. `model` was fitted on `train_X`."""
    transformed_query = model.transform_queries(query)
    table = model.classifier_.explain_predictions(transformed_query)
    voters = list(map(Voter, *(table[column].tolist() for column in Voter._fields), strict=True))
    classifier_rows = table["train_row"].to_numpy(np.int64, na_value=-1)
    # No voter after a large tie can be listed in order.
    is_listed = np.logical_and.accumulate(classifier_rows >= 0)
    classifier_rows = classifier_rows[is_listed][: model.n_neighbors + MAX_LISTED_TIES]
    train_rows = model.find_source_rows(classifier_rows)
    neighbors = model.classifier_.index_.matrix[classifier_rows]
    contributions: list[Contributions] | None
    if not len(train_rows):
        contributions = []
    elif model.get_source_columns([]) is not None:
        contributions = _compute_contributions(model, transformed_query, neighbors)
    else:
        contributions = _estimate_contributions(model, query, take_rows(train_X, train_rows), neighbors)
    return Explanation(voters, not is_listed.all(), train_rows, contributions)


def _compute_contributions(model: Recipe, query: Matrix, neighbors: Matrix) -> list[Contributions]:
    """Split each distance exactly, if every column of the classifier comes from one feature."""
    if query.shape[1] > MAX_DENSE_COLUMNS and (sparse.issparse(query) or sparse.issparse(neighbors)):
        query = sparse.csr_array(query)
        neighbors = sparse.csr_array(neighbors)
        columns = np.union1d(query.indices, neighbors.indices).astype(np.int64)
        query = take_columns(query, columns)
        neighbors = take_columns(neighbors, columns)
    else:
        columns = np.arange(query.shape[1])
    terms = _compute_distance_terms(model, _convert_to_dense(query), _convert_to_dense(neighbors))
    return _rank_features(terms, _name_columns(model, columns))


def _name_columns(model: Recipe, columns: Ints) -> list[Hashable]:
    """Return the feature of each of the classifier's `columns` or, for free text, the word."""
    names = model.get_source_columns(columns) or []
    if not model.free_text_columns_:
        return names
    if "select" in model.steps_:
        columns = model.steps_["select"].get_support(indices=True)[columns]
    words = model.steps_["encode"].get_output_names(columns)
    return [
        word if name in model.free_text_columns_ else name for name, word in zip(names, words, strict=True)
    ]


def _estimate_contributions(
    model: Recipe, query: Matrix, source_neighbors: Matrix, neighbors: Matrix
) -> list[Contributions] | None:
    """Measure how much each distance shrinks when the query takes the neighbor's value of one feature."""
    encoder, *later_steps = filter(is_transformer, model.steps_.values())
    encoded_query = apply_transformer(encoder, query)
    if max(encoded_query.shape[1], neighbors.shape[1]) > MAX_DENSE_COLUMNS:
        return None
    feature_indices = encoder.get_source_columns()
    # The last mask selects no feature, which gives the distance itself.
    masks = np.arange(model.n_features_in_ + 1)[:, None] == feature_indices
    encoded_neighbors = _convert_to_dense(apply_transformer(encoder, source_neighbors))
    variants = np.where(masks, encoded_neighbors[:, None], _convert_to_dense(encoded_query))
    rows = variants.reshape(-1, len(feature_indices))
    if sparse.issparse(encoded_query):
        rows = sparse.csr_array(rows)
    for step in later_steps:
        rows = apply_transformer(step, rows)
    rows = _convert_to_dense(rows).reshape(*variants.shape[:2], -1)
    totals = _compute_distance_terms(model, rows, _convert_to_dense(neighbors)[:, None]).sum(axis=-1)
    reductions = (totals[:, -1:] - totals[:, :-1]).clip(0)
    names = ColumnNames(encoder, model.schema_).name_inputs(np.arange(model.n_features_in_))
    return _rank_features(reductions, names)


def _convert_to_dense(rows: Matrix) -> Floats:
    return np.asarray(rows.toarray() if sparse.issparse(rows) else rows, float)


def _compute_distance_terms(model: Recipe, first: Floats, second: Floats) -> Floats:
    """Return one term per column. The distance is an increasing function of their sum."""
    name = get_metric(model.metric_, model.p).name
    if name == "hamming":
        return (first != second).astype(float)
    if name == "jaccard":
        return ((first != 0) != (second != 0)).astype(float)
    if name == "cosine":  # Half the squared Euclidean distance between unit vectors.
        first = first / np.linalg.norm(first, axis=-1, keepdims=True).clip(np.finfo(float).tiny)
        second = second / np.linalg.norm(second, axis=-1, keepdims=True).clip(np.finfo(float).tiny)
    differences = np.abs(first - second)
    exponent = {"manhattan": 1, "minkowski": model.p}.get(name, 2)
    if np.isinf(exponent):
        return differences * (differences == differences.max(axis=-1, keepdims=True))
    scale = differences.max(initial=0) or 1  # Keeps the power from overflowing.
    return (differences / scale) ** exponent


def _rank_features(terms: Floats, column_names: list[Hashable]) -> list[Contributions]:
    """Sum `terms`, of shape (n_voters, n_columns), by name, and return the largest fractions per voter."""
    codes, names = pd.factorize(np.fromiter(column_names, object))
    contributions = []
    for voter_terms in terms:
        totals = np.bincount(codes, voter_terms, len(names))
        largest = np.argsort(-totals, kind="stable")[:MAX_CONTRIBUTIONS]
        contributions.append(
            [(names[index], totals[index] / totals.sum()) for index in largest if totals[index]]
        )
    return contributions
