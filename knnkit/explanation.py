"""Lists the training rows that vote on each query, with each one's fraction of the vote."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from knnkit.kernels.jit import inlined, kernel
from knnkit.kernels.ties import is_tied
from knnkit.search.index import NeighborIndex
from knnkit.search.merge import count_by_row
from knnkit.search.neighbor_counts import NeighborCounts, RowKeys, count_keys
from knnkit.search.neighbor_lists import NeighborLists
from knnkit.utils.arrays import Array, Floats, Ints, Matrix
from knnkit.voting import VoteConfig, compute_run_votes

MAX_LISTED_TIE_ROWS = 100


class _Voters(NamedTuple):
    """The columns of the table. A row index of -1 stands for all rows of one class in a large tie."""

    query_indices: Ints
    row_indices: Ints
    class_codes: Ints
    distances: Floats
    votes: Floats


def list_voters(
    index: NeighborIndex,
    queries: Matrix | None,
    k: int,
    class_keys: RowKeys,
    classes: Array,
    config: VoteConfig,
) -> pd.DataFrame:
    """Return the table of `KNNClassifier.explain_predictions`. `class_keys` are indices into `classes`."""
    row_indices = np.arange(len(class_keys.values))

    def list_batch_voters(lists: NeighborLists) -> list[Array]:
        by_class = count_keys(lists, class_keys)
        by_row = count_by_row(lists._replace(k=MAX_LISTED_TIE_ROWS), row_indices)
        run_votes = compute_run_votes(by_class, k, config)
        capacity = len(by_class.keys) + len(by_row.keys)
        voters = _Voters(*np.empty((3, capacity), np.int64), *np.empty((2, capacity)))
        voter_by_class = np.full(len(classes), -1)
        voter_count = _fill_voters(
            lists.query_indices, by_class, run_votes, by_row, class_keys.values, voter_by_class, voters
        )
        return [column[:voter_count].copy() for column in voters]

    # A tie that the search lists only in part is then always too large to be listed here.
    batches = index.map_neighbor_lists(queries, k, list_batch_voters, tied_row_count=MAX_LISTED_TIE_ROWS + 1)
    voters = _Voters(*map(np.concatenate, zip(*batches, strict=True)))
    order = np.lexsort((voters.class_codes, voters.row_indices, voters.distances, voters.query_indices))
    voters = _Voters._make(column[order] for column in voters)
    columns = {
        "query": voters.query_indices,
        "train_row": pd.arrays.IntegerArray(voters.row_indices, voters.row_indices < 0),
        "label": classes[voters.class_codes],
        "distance": voters.distances,
        "vote": voters.votes / np.bincount(voters.query_indices, voters.votes)[voters.query_indices],
    }
    return pd.DataFrame(columns, copy=False)


@kernel
def _fill_voters(
    query_indices: Ints,
    by_class: NeighborCounts,
    run_votes: Floats,
    by_row: NeighborCounts,
    class_codes: Ints,
    voter_by_class: Ints,
    out: _Voters,
) -> int:
    """Write the voters of each tie up to the k-th row, and return their number. Votes are not normalized."""
    voter_count = 0
    for position, query_index in enumerate(query_indices):
        entry = by_row.starts[position]
        tie_stop = by_class.starts[position]
        row_count = 0
        while row_count < by_class.k and tie_stop < by_class.stops[position]:
            tie_start = tie_stop
            tie_stop, tied_row_count = _count_tied_rows(by_class, tie_start, by_class.stops[position])
            row_count += tied_row_count
            is_listed = tied_row_count <= MAX_LISTED_TIE_ROWS
            while (
                entry < by_row.stops[position] and by_row.distances[entry] <= by_class.distances[tie_stop - 1]
            ):
                if is_listed:
                    row = by_row.keys[entry]
                    run = _find_run(by_class, tie_start, tie_stop, by_row.distances[entry], class_codes[row])
                    _write_voter(out, voter_count, query_index, row, by_class, run)
                    out.votes[voter_count] = run_votes[run] / by_class.counts[run]
                    voter_count += 1
                entry += 1
            if is_listed:
                continue
            first_voter = voter_count
            for run in range(tie_start, tie_stop):
                if voter_by_class[by_class.keys[run]] < first_voter:
                    voter_by_class[by_class.keys[run]] = voter_count
                    _write_voter(out, voter_count, query_index, np.int64(-1), by_class, run)
                    voter_count += 1
                out.votes[voter_by_class[by_class.keys[run]]] += run_votes[run]
    return voter_count


@inlined
def _count_tied_rows(neighbors: NeighborCounts, start: int, stop: int) -> tuple[int, int]:
    """Return the end of the tie that begins at run `start`, and its number of rows."""
    distances = neighbors.distances
    row_count = neighbors.counts[start]
    run = start + 1
    while run < stop and is_tied(distances[run], distances[run - 1], neighbors.absolute_tolerance):
        row_count += neighbors.counts[run]
        run += 1
    return run, row_count


@inlined
def _find_run(neighbors: NeighborCounts, start: int, stop: int, distance: float, key: int) -> int:
    run = start
    while run < stop - 1 and (neighbors.distances[run] != distance or neighbors.keys[run] != key):
        run += 1
    return run


@inlined
def _write_voter(
    out: _Voters, voter_index: int, query_index: int, row_index: int, by_class: NeighborCounts, run: int
) -> None:
    out.query_indices[voter_index] = query_index
    out.row_indices[voter_index] = row_index
    out.class_codes[voter_index] = by_class.keys[run]
    out.distances[voter_index] = by_class.distances[run]
    out.votes[voter_index] = 0.0
