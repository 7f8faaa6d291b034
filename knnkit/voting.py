"""The vote that every estimator shares: from a query's neighbor counts to its class and probabilities.

A run is the training rows of one class at one distance from a query. `compute_vote_fractions` (or
`compute_rank_weights`) assigns each run its fraction of the votes, and `select_class` weights those fractions
and selects the winner. Runs are read in order of distance, so no sum depends on the training rows' order.
"""

import math
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.ties import is_tied
from knnkit.search.neighbor_counts import NeighborCounts
from knnkit.utils.arrays import Array, Floats, Ints
from knnkit.utils.formatting import format_list
from knnkit.utils.memory import check_memory
from knnkit.utils.parallel import map_chunks
from knnkit.validation import check_choice

WEIGHTINGS = ("uniform", "distance", "squared", "similarity", "softmax")
_UNIFORM, _DISTANCE, _SQUARED, _SIMILARITY, _SOFTMAX = range(len(WEIGHTINGS))
_VOTES_PER_CHUNK = 200_000
# Far above the tie tolerance, so a lead of this relative size is never a tied vote.
_MIN_RELATIVE_LEAD = 1e-6
# Keeps the winner of a tied vote the argmax of its probabilities.
_WINNER_FACTOR = 1 + 1e-12
_NO_PROBABILITIES = np.empty((0, 0))

type ClassWeight = dict[Hashable, float] | Literal["balanced"] | None
# The highest class vote, the second highest, and the class with the highest.
type _Leader = tuple[float, float, int]


class VoteConfig(NamedTuple):
    """The parameters of the vote, in the form that kernels take. Build it with `make_vote_config`."""

    weighting: int  # An index into WEIGHTINGS.
    temperature: float
    class_weights: Floats  # Shape (n_classes,), scaled to a maximum of 1.
    class_sizes: Ints  # Shape (n_classes,): the number of training rows in each class.


class VoteBuffers(NamedTuple):
    """Scratch arrays for the vote of one query at a time. Build them with `make_vote_buffers`."""

    vote_fractions: Floats  # Shape (max_run_count,): each run's unweighted votes.
    votes: Floats  # Shape (n_classes,). Only the entries of the query's voters are current.
    tie_sums: Floats  # Shape (n_classes, 2): sums of vote fractions, and of fractions times distances.


def check_weights(weights: str, metric: str, temperature: float = 1.0) -> None:
    """Raise ValueError if `weights` is unknown or unsuitable for `metric`, or `temperature` is invalid."""
    check_choice("weights", weights, WEIGHTINGS)
    if weights == "similarity" and metric != "cosine":
        raise ValueError(
            f"weights='similarity' requires metric='cosine', got metric={metric!r}. "
            "Change the metric, or use weights='distance'."
        )
    if isinstance(temperature, bool) or not isinstance(temperature, Real) or not 0 < temperature < math.inf:
        raise ValueError(
            f"temperature must be a finite number above 0, got temperature={temperature!r}. "
            "The default is 1.0."
        )


def make_vote_config(
    class_sizes: Ints, weights: str = "uniform", class_weights: Floats | None = None, temperature: float = 1.0
) -> VoteConfig:
    """Return the vote's parameters. `class_sizes` and `class_weights` have shape (n_classes,)."""
    if class_weights is None:
        relative_weights = np.ones(len(class_sizes))
    else:
        relative_weights = np.asarray(class_weights, float) / (np.max(class_weights) or 1)
    return VoteConfig(
        WEIGHTINGS.index(weights), float(temperature), relative_weights, np.array(class_sizes, np.int64)
    )


def compute_class_weights(class_weight: ClassWeight, classes: Array, class_sizes: Ints) -> Floats:
    """Return the weight of each class, with shape (n_classes,), for a `class_weight` parameter."""
    if class_weight is None:
        return np.ones(len(classes))
    if not isinstance(class_weight, dict):
        check_choice("class_weight", class_weight, ("balanced",))
        return class_sizes.sum() / (len(classes) * np.maximum(class_sizes, 1))
    if not all(isinstance(weight, Real) and 0 <= weight < math.inf for weight in class_weight.values()):
        raise ValueError(
            "The values of class_weight must be finite numbers of at least 0, "
            f"got class_weight={class_weight!r}."
        )
    labels = classes.tolist()
    # A fold may lack a rare class, so an unknown label is an error only if some class has no weight.
    if class_weight.keys() - labels and set(labels) - class_weight.keys():
        raise ValueError(
            f"The keys of class_weight must be classes of y, got class_weight={class_weight!r}. "
            f"Choose from: {format_list(map(repr, labels))}."
        )
    return np.array([class_weight.get(label, 1.0) for label in labels], float)


def make_vote_buffers(max_run_count: int, class_count: int) -> VoteBuffers:
    """Return buffers for queries that have at most `max_run_count` runs."""
    return VoteBuffers(np.empty(max_run_count), np.zeros(class_count), np.zeros((class_count, 2)))


def make_buffers_for(neighbors: NeighborCounts, config: VoteConfig) -> VoteBuffers:
    """Return buffers for any query of `neighbors`."""
    # Longer than any one query needs, but the rest is never touched, and finding the maximum takes longer.
    return make_vote_buffers(len(neighbors.distances), len(config.class_sizes))


def select_classes(neighbors: NeighborCounts, k: int, config: VoteConfig) -> Ints:
    """Return each query's class code for one `k`, with shape (n_queries,), computed in this thread."""
    class_codes = np.empty(len(neighbors.starts), np.int64)
    _fill_votes(neighbors, k, config, make_buffers_for(neighbors, config), class_codes, _NO_PROBABILITIES)
    return class_codes


def predict_class_codes(
    neighbors: NeighborCounts, ks: Sequence[int], config: VoteConfig, n_jobs: int | None = -1
) -> Ints:
    """Return each query's class code for each of `ks`, with shape (len(ks), n_queries)."""
    query_count = len(neighbors.starts)
    class_codes = np.empty((query_count, len(ks)), np.int64)
    k_values = np.array(ks, np.int64)

    def predict_chunk(start: int, stop: int) -> None:
        chunk = _take_chunk(neighbors, start, stop)
        if len(ks) == 1:
            class_codes[start:stop, 0] = select_classes(chunk, int(ks[0]), config)
            return
        running_votes = np.zeros(len(config.class_sizes))
        buffers = make_buffers_for(chunk, config)
        _fill_class_codes(chunk, k_values, config, buffers, running_votes, class_codes[start:stop])

    map_chunks(predict_chunk, query_count, _VOTES_PER_CHUNK // (len(ks) + max(ks)), n_jobs, "Voting")
    return class_codes.T


def predict_probabilities(
    neighbors: NeighborCounts, k: int, config: VoteConfig, n_jobs: int | None = 1
) -> Floats:
    """Return the classes' vote fractions, with shape (n_queries, n_classes). The winner is the argmax."""
    probabilities = allocate_probabilities(len(neighbors.starts), len(config.class_sizes))

    def predict_chunk(start: int, stop: int) -> None:
        chunk = _take_chunk(neighbors, start, stop)
        class_codes = np.empty(stop - start, np.int64)
        _fill_votes(
            chunk, int(k), config, make_buffers_for(chunk, config), class_codes, probabilities[start:stop]
        )

    map_chunks(predict_chunk, len(probabilities), _VOTES_PER_CHUNK // k, n_jobs, "Voting")
    return probabilities


def compute_run_votes(neighbors: NeighborCounts, k: int, config: VoteConfig) -> Floats:
    """Return the weighted vote of each run, not normalized, with the shape of `neighbors.distances`."""
    run_votes = np.zeros(len(neighbors.distances))
    _fill_run_votes(neighbors, int(k), config, run_votes)
    return run_votes


def allocate_probabilities(query_count: int, class_count: int) -> Floats:
    """Return zeros of shape (query_count, class_count), or raise if they exceed the memory limit."""
    operation = f"Probabilities of {class_count:,} classes for {query_count:,} rows"
    check_memory(8 * query_count * class_count, operation)
    return np.zeros((query_count, class_count))


def _take_chunk(neighbors: NeighborCounts, start: int, stop: int) -> NeighborCounts:
    return neighbors.take_queries(slice(start, stop)) if stop - start < len(neighbors.starts) else neighbors


@inlined
def compute_vote_fractions(neighbors: NeighborCounts, query_index: int, k: int, out_fractions: Floats) -> int:
    """Write each run's part of one query's `k` votes to `out_fractions`. Return the number of runs written.

    A row nearer than the k-th has one vote. The rows tied with the k-th divide the remaining votes equally.
    """
    runs = slice(neighbors.starts[query_index], neighbors.stops[query_index])
    distances = neighbors.distances[runs]
    row_counts = neighbors.counts[runs]
    tolerance = neighbors.absolute_tolerance
    run_count = 0
    row_count = 0
    while row_count < k and run_count < len(row_counts):
        out_fractions[run_count] = row_counts[run_count]
        row_count += row_counts[run_count]
        run_count += 1
    kth_distance = distances[run_count - 1]
    while run_count < len(row_counts) and is_tied(distances[run_count], kth_distance, tolerance):
        row_count += row_counts[run_count]
        run_count += 1
    if row_count > k:
        tie_start = run_count
        nearer_row_count = row_count
        while tie_start and is_tied(distances[tie_start - 1], kth_distance, tolerance):
            tie_start -= 1
            nearer_row_count -= row_counts[tie_start]
        fraction_per_row = (k - nearer_row_count) / (row_count - nearer_row_count)
        for run_index in range(tie_start, run_count):
            out_fractions[run_index] = row_counts[run_index] * fraction_per_row
    return run_count


@inlined
def compute_rank_weights(
    neighbors: NeighborCounts, query_index: int, tail_weights: Floats, out_weights: Floats
) -> int:
    """Write the weight of each run of one query to `out_weights`, and return the number of runs written.

    `tail_weights` has shape (max_rank + 1,), and `tail_weights[i]` is the total weight of the ranks
    above `i`. Rows at tied distances divide the weight of their ranks equally.
    """
    runs = slice(neighbors.starts[query_index], neighbors.stops[query_index])
    distances = neighbors.distances[runs]
    row_counts = neighbors.counts[runs]
    max_rank = len(tail_weights) - 1
    rank = 0
    tie_stop = 0
    while rank < max_rank and tie_stop < len(distances):
        tie_start = tie_stop
        tied_row_count = 0
        while tie_stop < len(distances) and is_tied(
            distances[tie_stop], distances[tie_start], neighbors.absolute_tolerance
        ):
            tied_row_count += row_counts[tie_stop]
            tie_stop += 1
        next_rank = min(rank + tied_row_count, max_rank)
        weight_per_row = (tail_weights[rank] - tail_weights[next_rank]) / tied_row_count
        for run_index in range(tie_start, tie_stop):
            out_weights[run_index] = row_counts[run_index] * weight_per_row
        rank = next_rank
    return tie_stop


@inlined
def select_class(
    neighbors: NeighborCounts, query_index: int, run_count: int, config: VoteConfig, buffers: VoteBuffers
) -> int:
    """Return the class code that wins one query's vote, and leave each class's votes in `buffers.votes`.

    `buffers.vote_fractions` must hold the fractions of the query's first `run_count` runs.
    """
    start = neighbors.starts[query_index]
    distances = neighbors.distances[start : start + run_count]
    class_codes = neighbors.keys[start : start + run_count]
    tolerance = neighbors.absolute_tolerance
    for run_index in range(run_count):
        buffers.votes[np.uint64(class_codes[run_index])] = 0.0
    weighting, nearest, voter_count = _resolve_weighting(distances, class_codes, tolerance, config)
    leader = 0.0, 0.0, class_codes[0]
    for use_class_weights in (True, False):  # Class weights are dropped if they make every vote 0.
        for run_index in range(voter_count):
            class_code = class_codes[run_index]
            weight = _compute_weight(weighting, config.temperature, distances[run_index], nearest, tolerance)
            vote = buffers.vote_fractions[run_index] * weight
            vote *= config.class_weights[np.uint64(class_code)] if use_class_weights else 1.0
            leader = _add_vote(buffers.votes, class_code, vote, leader)
        if leader[0] > 0:
            break
    highest_vote, second_vote, winner = leader
    if is_tied(second_vote, highest_vote, 0.0):
        own_class = neighbors.own_keys[query_index]
        return _break_tie(
            distances[:voter_count], class_codes, highest_vote, own_class, tolerance, config, buffers
        )
    return winner


@inlined
def _resolve_weighting(
    distances: Floats, class_codes: Ints, tolerance: float, config: VoteConfig
) -> tuple[int, float, int]:
    """Return the weighting of one query's runs, the distance that has weight 1, and how many runs vote."""
    nearest = distances[0]
    voter_count = len(distances)
    is_inverse = (config.weighting == _DISTANCE) | (config.weighting == _SQUARED)
    if is_inverse and nearest == 0:  # Only the rows at distance 0 vote.
        while distances[voter_count - 1] > 0:
            voter_count -= 1
        return _UNIFORM, nearest, voter_count
    if config.weighting == _SIMILARITY and 1 - nearest <= tolerance:  # No cosine is positive.
        return _UNIFORM, nearest, voter_count
    if config.weighting == _SOFTMAX:
        # Relative to a row whose class has weight 0, all the votes that count could underflow.
        for run_index in range(voter_count):
            if config.class_weights[class_codes[run_index]] > 0:
                return _SOFTMAX, distances[run_index], voter_count
    return config.weighting, nearest, voter_count


@inlined
def _compute_weight(
    weighting: int, temperature: float, distance: float, nearest: float, tolerance: float
) -> float:
    """Return a row's weight. It is at most 1, so it cannot overflow, and never rises with `distance`."""
    if weighting == _UNIFORM:
        return 1.0
    if weighting == _SIMILARITY:
        return 1 - distance if 1 - distance > tolerance else 0.0
    if distance <= nearest:
        return 1.0
    if weighting == _SOFTMAX:
        # A low temperature would amplify the rounding error between tied distances.
        return 1.0 if is_tied(distance, nearest, tolerance) else math.exp((nearest - distance) / temperature)
    ratio = nearest / distance
    return ratio if weighting == _DISTANCE else ratio * ratio


@inlined
def _add_vote(votes: Floats, class_code: int, vote: float, leader: _Leader) -> _Leader:
    highest_vote, second_vote, leading_class = leader
    class_vote = votes[np.uint64(class_code)] + vote
    votes[np.uint64(class_code)] = class_vote
    second_vote = max(second_vote, min(class_vote, highest_vote) if class_code != leading_class else 0.0)
    leading_class = class_code if class_vote > highest_vote else leading_class
    return max(highest_vote, class_vote), second_vote, leading_class


@kernel
def _break_tie(
    distances: Floats,
    class_codes: Ints,
    highest_vote: float,
    own_class: int,
    tolerance: float,
    config: VoteConfig,
    buffers: VoteBuffers,
) -> int:
    """Return the class tied at `highest_vote` with the lowest mean distance, most rows, and lowest code."""
    sums = buffers.tie_sums
    for run_index in range(len(distances)):
        sums[class_codes[run_index], 0] = 0.0
        sums[class_codes[run_index], 1] = 0.0
    for run_index in range(len(distances)):
        sums[class_codes[run_index], 0] += buffers.vote_fractions[run_index]
        sums[class_codes[run_index], 1] += buffers.vote_fractions[run_index] * distances[run_index]
    lowest_mean = np.inf
    for class_code in class_codes[: len(distances)]:
        if is_tied(buffers.votes[class_code], highest_vote, 0.0):
            lowest_mean = min(lowest_mean, sums[class_code, 1] / sums[class_code, 0])
    winner = -1
    winner_size = -1
    for class_code in class_codes[: len(distances)]:
        mean = sums[class_code, 1] / sums[class_code, 0]
        if is_tied(buffers.votes[class_code], highest_vote, 0.0) and is_tied(mean, lowest_mean, tolerance):
            class_size = config.class_sizes[class_code] - (class_code == own_class)
            if class_size > winner_size or (class_size == winner_size and class_code < winner):
                winner = class_code
                winner_size = class_size
    return winner


@inlined
def write_probabilities(
    neighbors: NeighborCounts, query_index: int, run_count: int, winner: int, votes: Floats, out_row: Floats
) -> None:
    """Write the normalized `votes` of `select_class` to `out_row`: zeros of shape (n_classes,)."""
    start = neighbors.starts[query_index]
    class_codes = neighbors.keys[start : start + run_count]
    for class_code in class_codes:
        out_row[class_code] = votes[class_code]
    total = 0.0
    for vote in out_row:  # In class order: the order of runs at one distance depends on the row order.
        total += vote
    second_probability = 0.0
    for class_code in class_codes:
        out_row[class_code] = votes[class_code] / total
        second_probability = max(second_probability, out_row[class_code] if class_code != winner else 0.0)
    out_row[winner] = max(out_row[winner], second_probability * _WINNER_FACTOR)


@kernel
def _fill_class_codes(
    neighbors: NeighborCounts,
    ks: Ints,
    config: VoteConfig,
    buffers: VoteBuffers,
    running_votes: Floats,
    out_codes: Ints,
) -> None:
    """Accumulate whole votes as k rises, and call `select_class` only if the rest could change the winner."""
    distances = neighbors.distances
    tolerance = neighbors.absolute_tolerance
    for query_index in range(len(out_codes)):
        start = neighbors.starts[query_index]
        stop = neighbors.stops[query_index]
        # The runs before `tie_start` are accumulated, and those from there to `tie_stop` are tied.
        tie_start = start
        tie_stop = start
        accumulated_row_count = 0
        visited_row_count = 0
        leader = 0.0, 0.0, -1
        weight = 1.0
        for k_index, k in enumerate(ks):
            while tie_start < stop:
                while tie_stop < stop and (
                    tie_stop == tie_start or is_tied(distances[tie_stop - 1], distances[tie_stop], tolerance)
                ):
                    visited_row_count += neighbors.counts[tie_stop]
                    tie_stop += 1
                if visited_row_count > k:
                    break
                for run_index in range(np.uint64(tie_start), np.uint64(tie_stop)):
                    weight = _compute_weight(
                        config.weighting,
                        config.temperature,
                        distances[run_index],
                        distances[start],
                        tolerance,
                    )
                    class_code = neighbors.keys[run_index]
                    vote = neighbors.counts[run_index] * weight * config.class_weights[class_code]
                    leader = _add_vote(running_votes, class_code, vote, leader)
                tie_start = tie_stop
                accumulated_row_count = visited_row_count
            highest_vote, second_vote, leading_class = leader
            # No later row has a greater weight than the last one accumulated.
            max_second_vote = second_vote + (k - accumulated_row_count) * weight
            if accumulated_row_count <= k and highest_vote * (1 - _MIN_RELATIVE_LEAD) > max_second_vote:
                out_codes[query_index, k_index] = leading_class
            else:
                run_count = compute_vote_fractions(neighbors, query_index, k, buffers.vote_fractions)
                out_codes[query_index, k_index] = select_class(
                    neighbors, query_index, run_count, config, buffers
                )
        for run_index in range(start, tie_start):
            running_votes[neighbors.keys[run_index]] = 0.0


@kernel
def _fill_votes(
    neighbors: NeighborCounts,
    k: int,
    config: VoteConfig,
    buffers: VoteBuffers,
    out_codes: Ints,
    out_probabilities: Floats,
) -> None:
    """Write the class codes and, unless `out_probabilities` is empty, the probabilities.

    One kernel serves `predict` and `predict_proba`, so that the vote is compiled once.
    """
    for query_index in range(len(out_codes)):
        run_count = compute_vote_fractions(neighbors, query_index, k, buffers.vote_fractions)
        winner = select_class(neighbors, query_index, run_count, config, buffers)
        out_codes[query_index] = winner
        if len(out_probabilities):
            write_probabilities(
                neighbors, query_index, run_count, winner, buffers.votes, out_probabilities[query_index]
            )


@kernel
def _fill_run_votes(neighbors: NeighborCounts, k: int, config: VoteConfig, out_votes: Floats) -> None:
    tolerance = neighbors.absolute_tolerance
    for query_index in range(len(neighbors.starts)):
        start = neighbors.starts[query_index]
        votes = out_votes[start : neighbors.stops[query_index]]
        run_count = compute_vote_fractions(neighbors, query_index, k, votes)
        distances = neighbors.distances[start : start + run_count]
        class_codes = neighbors.keys[start : start + run_count]
        weighting, nearest, voter_count = _resolve_weighting(distances, class_codes, tolerance, config)
        use_class_weights = False
        for run_index in range(run_count):
            weight = _compute_weight(weighting, config.temperature, distances[run_index], nearest, tolerance)
            votes[run_index] *= weight if run_index < voter_count else 0.0
            use_class_weights |= votes[run_index] * config.class_weights[class_codes[run_index]] > 0
        if use_class_weights:
            for run_index in range(run_count):
                votes[run_index] *= config.class_weights[class_codes[run_index]]


@inlined
def compute_vote_lead(voter_codes: Ints, class_code: int, votes: Floats) -> float:
    """Return the `votes` for `class_code`, minus the most votes for another class among `voter_codes`."""
    class_votes = 0.0
    other_votes = 0.0
    for code in voter_codes:
        class_votes = votes[code] if code == class_code else class_votes
        other_votes = other_votes if code == class_code else max(other_votes, votes[code])
    return class_votes - other_votes
