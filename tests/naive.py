"""Slow, obvious reference implementations of the search and the vote. Nothing here imports knnkit."""

import numpy as np

COSINE_TOLERANCE = 1e-13


def compute_distances(X, query, metric, p=2):
    """Return the distance from `query` to each row of `X`."""
    X = np.asarray(X, float)
    query = np.asarray(query, float)
    if metric == "euclidean":
        return np.sqrt(((X - query) ** 2).sum(axis=1))
    if metric == "manhattan":
        return np.abs(X - query).sum(axis=1)
    if metric == "minkowski":
        return np.linalg.norm(X - query, p, axis=1)
    if metric == "hamming":
        return np.not_equal(X, query).mean(axis=1)
    if metric == "jaccard":
        union_counts = ((X != 0) | (query != 0)).sum(axis=1)
        return ((X != 0) != (query != 0)).sum(axis=1) / np.maximum(union_counts, 1)
    norms = np.sqrt((X**2).sum(axis=1)) * np.sqrt((query**2).sum())
    cosine_distances = 1 - (X * query).sum(axis=1) / np.where(norms > 0, norms, 1)
    return np.where(cosine_distances > COSINE_TOLERANCE, cosine_distances, 0.0)


def is_tied(a, b, metric=None):
    absolute_tolerance = COSINE_TOLERANCE if metric == "cosine" else 0
    return np.abs(a - b) <= np.maximum(1e-10 * np.maximum(np.abs(a), np.abs(b)), absolute_tolerance)


def compute_vote_fractions(distances, k, metric):
    """Return each row's fraction of a vote. The rows tied with the k-th divide the remaining votes."""
    kth_distance = np.sort(distances)[k - 1]
    is_last_tie = is_tied(distances, kth_distance, metric)
    is_nearer = (distances < kth_distance) & ~is_last_tie
    return is_nearer + is_last_tie * (k - is_nearer.sum()) / is_last_tie.sum()


def find_nearest(X, query, k, metric, leave_out=None):
    """Return the distances and indices of the k nearest rows, with tied rows in order of index."""
    distances = compute_distances(X, query, metric)
    rows = np.argsort(distances, kind="stable")
    rows = rows[rows != leave_out]
    is_last_tie = is_tied(distances[rows], distances[rows[k - 1]], metric)
    nearer_rows = list(rows[: is_last_tie.argmax()])
    nearest_rows = []
    while nearer_rows:
        tie = [row for row in nearer_rows if is_tied(distances[row], distances[nearer_rows[0]], metric)]
        nearest_rows += sorted(tie)
        nearer_rows = nearer_rows[len(tie) :]
    nearest_rows = (nearest_rows + sorted(rows[is_last_tie]))[:k]
    return distances[nearest_rows], nearest_rows


def compute_vote(
    X,
    labels,
    query,
    k,
    metric="euclidean",
    weights="uniform",
    class_weight=None,
    leave_out=None,
    temperature=1.0,
):
    """Return the winning label, and the probability of each class in sorted order."""
    classes = np.unique(labels)
    is_included = np.arange(len(labels)) != leave_out
    distances = compute_distances(X, query, metric)[is_included]
    labels = np.asarray(labels)[is_included]
    fractions = compute_vote_fractions(distances, k, metric)
    distance_weights = np.ones(len(distances))
    if weights in ("distance", "squared"):
        if distances.min() == 0:
            fractions = fractions * (distances == 0)
        else:
            distance_weights = 1 / distances ** (1 if weights == "distance" else 2)
    elif weights == "similarity":
        distance_weights = np.where(1 - distances > COSINE_TOLERANCE, 1 - distances, 0)
    elif weights == "softmax":
        distance_weights = np.exp(-(distances - distances.min()) / temperature)
    class_weights = np.array([(class_weight or {}).get(label, 1) for label in labels])
    votes = fractions
    for factors in distance_weights, class_weights:
        if (votes * factors).any():
            votes = votes * factors
    totals = np.array([votes[labels == label].sum() for label in classes])
    leaders = classes[is_tied(totals, totals.max())]
    mean_distances = np.array(
        [np.average(distances[labels == label], weights=fractions[labels == label]) for label in leaders]
    )
    leaders = leaders[is_tied(mean_distances, mean_distances.min(), metric)]
    return max(leaders, key=lambda label: (labels == label).sum()), totals / totals.sum()


def predict(X, labels, queries, k, metric="euclidean", weights="uniform"):
    """Return the predictions for `queries`, or with None the leave-one-out predictions for `X`."""
    if queries is None:
        votes = [compute_vote(X, labels, X[row], k, metric, weights, leave_out=row) for row in range(len(X))]
    else:
        votes = [compute_vote(X, labels, query, k, metric, weights) for query in queries]
    return np.array([label for label, _ in votes])
