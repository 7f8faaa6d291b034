"""The client's handle on the shards: a `SearchIndex` whose rows are on the workers.

Each search is pinned to the worker that holds its shard. Otherwise an idle worker would steal the task, and
copy and index the shard for it. When a worker dies, Dask rebuilds its shards from their sources, and the
pending searches are submitted again to the new workers.
"""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from contextlib import closing
from itertools import islice, pairwise
from typing import NamedTuple, NoReturn

import dask
import numpy as np
from distributed import Client, Future

from knnkit.distributed.blocks import BlockMetadata, count_bytes
from knnkit.distributed.shard import QueryBatch, Shard, ShardKeys, search_shard, take_training_queries
from knnkit.distributed.waiting import POLL_INTERVAL_SECONDS, PauseMonitor, get_thread_counts, wait_for_tasks
from knnkit.kernels.metrics import Metric
from knnkit.search.index import check_neighbor_count
from knnkit.search.merge import extract_nearest_rows, merge_counts
from knnkit.search.neighbor_counts import EarlyExit, NeighborCounts, concatenate_counts
from knnkit.utils.arrays import Array, Floats, Ints, Matrix, compute_offsets
from knnkit.utils.progress import track_progress

MAX_SHARD_BYTES = 1 << 30  # Building a shard holds a few copies of its rows, so a worker may get several.
MAX_BATCH_ROWS = 1 << 14
MAX_BATCH_BYTES = 1 << 22
MAX_BATCH_RUNS = 1 << 22  # In the results of all shards together.
_MAX_PENDING_BATCHES = 3  # Enough that no worker waits for the client.


class QueryStream(NamedTuple):
    """Validated and scaled queries in chunks, and their total number, which is 0 if unknown."""

    chunks: Iterable[Matrix]
    row_count: int


class _Batch(NamedTuple):
    """Queries with their indices: new `rows`, or else training rows of the shard at `shard_index`."""

    query_indices: Ints
    rows: Matrix | None = None
    shard_index: int = -1


class ShardedIndex:
    """Shards that the workers build from `blocks`. The last three arguments are those of `Shard`."""

    def __init__(
        self,
        client: Client,
        blocks: list[Future],
        metadata: list[BlockMetadata],
        classes: Array,
        scaler: Future | None,
        metric: Metric,
    ) -> None:
        self.client = client
        self.metric = metric
        self.n_jobs: int | None = -1
        self._block_offsets = compute_offsets([block.row_count for block in metadata])
        self.row_count = int(self._block_offsets[-1])
        self._shard_of_block = np.empty(len(blocks), np.int64)
        block_sizes = [block.byte_count for block in metadata]
        groups = group_blocks(block_sizes, self._locate_results(blocks), get_thread_counts(client))
        builds = []
        for shard_index, (worker, block_indices) in enumerate(groups):
            self._shard_of_block[block_indices] = shard_index
            shard_blocks = [blocks[block_index] for block_index in block_indices]
            first_rows = self._block_offsets[block_indices]
            with dask.annotate(workers=[worker], allow_other_workers=True):
                builds.append(dask.delayed(Shard)(shard_blocks, first_rows, classes, scaler, metric))
        self.shards: list[Future] = client.compute(builds, optimize_graph=False)  # All start together.

    def __reduce__(self) -> NoReturn:
        raise ValueError("This model's rows are on a cluster, so it cannot be saved or copied. Fit it again.")

    def wait_until_built(self) -> None:
        """Wait for the shards, and raise the error of a build that failed."""
        wait_for_tasks(self.client, self.shards)
        self._locate_results(self.shards)

    def find_nearest(self, queries: QueryStream | None, k: int) -> tuple[Floats, Ints]:
        """Return the distances and row indices of the `k` nearest rows, each with shape (n_queries, k)."""
        batches = self.map_neighbor_counts(queries, k, "row", lambda *batch: batch)
        return extract_nearest_rows(concatenate_counts(batches))

    def map_neighbor_counts[Result](
        self,
        queries: QueryStream | None,
        k: int,
        keys: ShardKeys,
        function: Callable[[Ints, NeighborCounts], Result],
        *,
        early_exit: EarlyExit | None = None,
    ) -> list[Result]:
        """Return `function(query_indices, counts)` for each batch of queries, in order.

        `early_exit` has no effect, since no one shard can decide a vote.
        """
        check_neighbor_count(k, self.row_count, leave_one_out=queries is None)
        if queries is None:
            batches = self._split_training_rows(k)
            query_count = self.row_count
        else:
            batches = self._split_queries(queries.chunks, k)
            query_count = queries.row_count
        results = []
        with (
            track_progress("Searching", query_count) as advance,
            closing(self._search_batches(batches, k, keys)) as searches,  # Ctrl-C cancels the tasks at once.
        ):
            for batch, shard_counts in searches:
                counts = functools.reduce(lambda left, right: merge_counts(left, right, k), shard_counts)
                results.append(function(batch.query_indices, counts))
                advance(len(batch.query_indices))
        if not results:
            raise ValueError("X must have at least 1 row, got 0 rows.")
        return results

    def _split_queries(self, chunks: Iterable[Matrix], k: int) -> Iterator[_Batch]:
        first_query = 0
        for chunk in chunks:
            row_count = chunk.shape[0]
            batch_size = self._choose_batch_size(count_bytes(chunk) / row_count, k)
            for start in range(0, row_count, batch_size):
                stop = min(start + batch_size, row_count)
                yield _Batch(first_query + np.arange(start, stop), chunk[start:stop])
            first_query += row_count

    def _split_training_rows(self, k: int) -> Iterator[_Batch]:
        batch_size = self._choose_batch_size(0, k)  # These rows do not pass through the client.
        blocks = zip(pairwise(self._block_offsets), self._shard_of_block, strict=True)
        for (block_start, block_stop), shard_index in blocks:
            for start in range(block_start, block_stop, batch_size):
                stop = min(start + batch_size, block_stop)
                yield _Batch(np.arange(start, stop), shard_index=int(shard_index))

    def _choose_batch_size(self, row_bytes: float, k: int) -> int:
        limits = MAX_BATCH_ROWS, MAX_BATCH_BYTES / (row_bytes + 1), MAX_BATCH_RUNS / k / len(self.shards)
        return max(1, int(min(limits)))

    def _search_batches(
        self, batches: Iterator[_Batch], k: int, keys: ShardKeys
    ) -> Generator[tuple[_Batch, list[NeighborCounts]]]:
        """Yield each batch with the shards' counts for it."""
        pending: deque[tuple[_Batch, list[Future]]] = deque()
        shard_workers = self._locate_results(self.shards)
        monitor = PauseMonitor(self.client)

        def submit_batches(new_batches: Iterable[_Batch]) -> None:
            pending.extend(
                (batch, self._submit_batch(batch, shard_workers, k, keys)) for batch in new_batches
            )

        def cancel_pending() -> list[_Batch]:
            canceled = list(pending)
            pending.clear()
            if canceled:
                self.client.cancel([task for _, tasks in canceled for task in tasks])
            return [batch for batch, _ in canceled]

        try:
            submit_batches(islice(batches, _MAX_PENDING_BATCHES))
            while pending:
                batch, tasks = pending[0]
                # `gather` blocks on a dead or paused worker. On the client's event loop it can be abandoned.
                gather = asyncio.run_coroutine_threadsafe(
                    self.client.gather(tasks, asynchronous=True), self.client.loop.asyncio_loop
                )
                if self._wait_for_gather(gather, shard_workers, monitor):
                    pending.popleft()
                    yield batch, [counts for counts in gather.result() if counts is not None]
                    submit_batches(islice(batches, 1))
                else:
                    unfinished_batches = cancel_pending()
                    shard_workers = self._locate_results(self.shards)
                    submit_batches(unfinished_batches)
        finally:
            cancel_pending()

    def _submit_batch(self, batch: _Batch, shard_workers: list[str], k: int, keys: ShardKeys) -> list[Future]:
        submit = functools.partial(self.client.submit, pure=False, fifo_timeout="0ms")  # Oldest batch first.
        if batch.rows is None:
            shard = self.shards[batch.shard_index]
            worker = shard_workers[batch.shard_index]
            queries = submit(take_training_queries, shard, batch.query_indices, priority=1, workers=[worker])
        elif count_bytes(batch.rows) * len(shard_workers) <= MAX_BATCH_BYTES:
            queries = QueryBatch(batch.rows)
        else:  # As a task of their own, the queries arrive later, but leave the client only once.
            queries = submit(QueryBatch, batch.rows, priority=1)
        return [
            submit(search_shard, shard, queries, k, keys, self.n_jobs, workers=[worker])
            for shard, worker in zip(self.shards, shard_workers, strict=True)
        ]

    def _wait_for_gather(
        self, gather: futures.Future, shard_workers: list[str], monitor: PauseMonitor
    ) -> bool:
        """Return True when `gather` ends, or False as soon as a shard is no longer on its worker."""
        monitor.reset()
        while not futures.wait([gather], POLL_INTERVAL_SECONDS).done:
            locations = self.client.who_has(self.shards)
            for shard, worker in zip(self.shards, shard_workers, strict=True):
                if worker not in locations[shard.key]:
                    return False
            monitor.check_workers(shard_workers)
        return True

    def _locate_results(self, tasks: list[Future]) -> list[str]:
        """Return a worker that holds each task's result, once Dask has recomputed any that were lost."""
        monitor = PauseMonitor(self.client)
        while not all((locations := self.client.who_has(tasks)).values()):
            self.client.gather([task for task in tasks if task.status in ("error", "cancelled")])  # Raises.
            monitor.check_workers()
            time.sleep(POLL_INTERVAL_SECONDS)
        return [locations[task.key][0] for task in tasks]


def group_blocks(
    block_sizes: list[int], block_workers: list[str], thread_counts: dict[str, int]
) -> list[tuple[str, list[int]]]:
    """Return a worker and a list of block indices for each shard.

    The bytes per thread are balanced. A block leaves its current worker only if that one is fully loaded.
    """
    thread_counts = dict.fromkeys(block_workers, 1) | thread_counts
    mean_load = sum(block_sizes) / sum(thread_counts.values())
    loads = dict.fromkeys(thread_counts, 0.0)
    assigned_blocks: dict[str, list[int]] = {worker: [] for worker in thread_counts}
    for block_index in sorted(range(len(block_sizes)), key=lambda index: -block_sizes[index]):
        worker = block_workers[block_index]
        byte_count = block_sizes[block_index]
        if loads[worker] and loads[worker] + byte_count / thread_counts[worker] / 2 > mean_load:
            worker = min(loads, key=loads.__getitem__)
        loads[worker] += byte_count / thread_counts[worker]
        assigned_blocks[worker].append(block_index)
    shards: list[tuple[str, list[int]]] = []
    for worker, block_indices in assigned_blocks.items():
        free_bytes = -1
        for block_index in sorted(block_indices):
            if block_sizes[block_index] > free_bytes:
                shards.append((worker, []))
                free_bytes = MAX_SHARD_BYTES
            shards[-1][1].append(block_index)
            free_bytes -= block_sizes[block_index]
    return shards
