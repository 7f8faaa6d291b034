"""A slow reference implementation of forward selection. It imports nothing from knnkit."""

import numpy as np

from tests import naive


def compute_hits_and_margins(X, y, k, metric):
    """Return each row's leave-one-out hit and margin, with shape (2, n_samples)."""
    classes = np.unique(y)
    results = []
    for row in range(len(X)):
        winner, probabilities = naive.compute_vote(X, y, X[row], k, metric, leave_out=row)
        vote_margin = probabilities[classes == y[row]][0] - probabilities[classes != y[row]].max()
        distances = naive.compute_distances(X, X[row], metric)
        hit_distances = distances[(y == y[row]) & (np.arange(len(y)) != row)]
        miss_distance = distances[y != y[row]].min()
        distance_margin = -1
        if len(hit_distances):
            distance_margin = (miss_distance - hit_distances.min()) / (
                (miss_distance + hit_distances.min()) or 1
            )
        results.append((winner == y[row], (vote_margin + distance_margin) / 2))
    return np.array(results).T


def compute_score(X, y, k, metric, objective):
    """Return the score of the columns `X` and its standard error."""
    if callable(objective):
        return objective(X, y), 0
    hits, margins = compute_hits_and_margins(X, y, k, metric)
    if objective == "balanced_accuracy":
        strata = [hits[y == label] for label in np.unique(y)]
    else:
        strata = [margins if objective == "margin" else hits]
    standard_error = np.sqrt(sum(values.var() / len(values) for values in strata)) / len(strata)
    return np.mean([values.mean() for values in strata]), standard_error


def is_better(score, other_score):
    return score - other_score > max(1e-10 * max(abs(score), abs(other_score)), 1e-13)


def select_columns(
    X, y, n_features=None, n_neighbors=5, objective="accuracy", floating=False, fixed=(), metric="euclidean"
):
    """Return the kept columns in order of selection, and each unfixed step as (action, column, score)."""

    def score_subset(subset, objective=objective, metric=metric):
        return compute_score(X[:, sorted(subset)], y, n_neighbors, metric, objective)

    def find_best(subsets_by_column, metric=metric):
        """Return the (column, subset) with the best score, then the best margin, then the lowest column."""
        for criterion in (objective, "margin"):
            scores = {
                column: score_subset(subset, criterion, metric)[0]
                for column, subset in subsets_by_column.items()
            }
            subsets_by_column = {
                column: subset
                for column, subset in subsets_by_column.items()
                if not is_better(max(scores.values()), scores[column])
            }
        return min(subsets_by_column.items())

    def is_best_of_size(subset):
        return len(subset) not in best_by_size or is_better(
            score_subset(subset)[0], best_by_size[len(subset)][1]
        )

    def record_step(action, column, subset):
        steps.append((action, column, score_subset(subset)[0]))
        if is_best_of_size(subset):
            best_by_size[len(subset)] = subset, *score_subset(subset)

    def find_smallest(min_score):
        return next(entry for _, entry in sorted(best_by_size.items()) if not is_better(min_score, entry[1]))

    def find_highest():
        return find_smallest(max(entry[1] for entry in best_by_size.values()))

    subset = list(fixed)
    steps = []
    best_by_size = {len(subset): (subset, *score_subset(subset))} if fixed else {}
    while len(subset) < (n_features or X.shape[1]):
        additions = {column: [*subset, column] for column in range(X.shape[1]) if column not in subset}
        added, subset = find_best(additions, "euclidean" if metric == "cosine" and not subset else metric)
        record_step("add", added, subset)
        while floating and len(subset) > 2 and (removable := set(subset) - {added, *fixed}):
            removals = {column: [other for other in subset if other != column] for column in removable}
            removed, remainder = find_best(removals)
            if not is_best_of_size(remainder):
                break
            subset = remainder
            record_step("remove", removed, subset)
        if n_features is None and len(subset) >= len(find_highest()[0]) + 3:
            break
    if n_features:
        return best_by_size[n_features][0], steps
    _, score, standard_error = find_highest()
    return find_smallest(score - standard_error)[0], steps
