"""The k-nearest neighbors classifier, with its training rows on a Dask cluster."""

import os
from collections.abc import Iterator
from typing import Any, Self

import dask.array as da
import numpy as np
from distributed import Client, Future, default_client
from numpy.typing import ArrayLike

from knnkit.classifier import VotingMixin
from knnkit.distributed.blocks import (
    BlockMetadata,
    describe_block,
    merge_column_chunks,
    submit_array_blocks,
    submit_scaler_fit,
)
from knnkit.distributed.files import Paths, TrainingFiles, submit_file_blocks
from knnkit.distributed.index import QueryStream, ShardedIndex
from knnkit.distributed.waiting import gather_results, wait_for_worker
from knnkit.io.dataset import Dataset
from knnkit.io.errors import PathLike, format_option
from knnkit.io.options import Options
from knnkit.kernels.metrics import get_metric, get_metric_names
from knnkit.neighbors import EXACT_ALGORITHMS, KNeighborsMixin
from knnkit.preprocessing import SCALING_METHODS, FeatureScaler
from knnkit.search.approximate import Audit
from knnkit.utils.arrays import Matrix
from knnkit.utils.parallel import get_thread_count
from knnkit.validation import check_choice, check_count, check_rows, encode_labels, record_columns
from knnkit.voting import ClassWeight, check_weights


class DaskKNNClassifier(VotingMixin, KNeighborsMixin):
    """A classifier whose training rows are on a Dask cluster. It predicts as `KNNClassifier` does.

    It runs on the current `distributed.Client`, and a fitted model is valid as long as that client. Queries
    may be local rows or a Dask array, and results are local. Training rows are indexed in the order of their
    chunks or files.

    Parameters
    ----------
    n_neighbors, p, weights, temperature, class_weight
        As for `KNNClassifier`.
    metric : str, default="euclidean"
        As for `KNNClassifier`, or "auto" as for `Recipe`.
    algorithm : str, default="exact"
        Only the names of exact search are accepted.
    normalize : str, default="none"
        A method of `FeatureScaler`, fitted to all training rows and also applied to queries.
    n_jobs : int or None, default=-1
        The number of threads of a search on each worker. -1 uses all of the worker's threads.

    Attributes
    ----------
    classes_, class_sizes_, class_weights_ : array of shape (n_classes,)
    n_samples_fit_ : int
    metric_, normalize_ : str
        The metric and the scaling method, with "auto" resolved.
    scaler_ : FeatureScaler or None
    schema_ : FileSchema or None
        How the files were read, for `read(path, like=model)`.

    Examples
    --------
    >>> from knnkit.distributed import connect
    >>> X = da.from_array(np.array([[1], [-1], [1], [-1]]), chunks=2)
    >>> with connect("local", n_workers=2):
    ...     DaskKNNClassifier(1).fit(X, ["a", "b", "b", "b"]).predict_proba([[0]])
    array([[0.25, 0.75]])
    """

    index_: ShardedIndex
    scaler_: FeatureScaler | None
    _class_keys = "class"
    _index_param_names = ("algorithm", "metric", "p", "normalize")

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        metric: str = "euclidean",
        p: float = 2,
        weights: str = "uniform",
        temperature: float = 1.0,
        class_weight: ClassWeight = None,
        algorithm: str = "exact",
        normalize: str = "none",
        n_jobs: int | None = -1,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.p = p
        self.weights = weights
        self.temperature = temperature
        self.class_weight = class_weight
        self.algorithm = algorithm
        self.normalize = normalize
        self.n_jobs = n_jobs

    def fit(self, X: da.Array | Paths, y: da.Array | ArrayLike | None = None) -> Self:
        """Index a Dask array of shape (n_samples, n_features) with labels `y`, or LIBSVM files. Return self.

        Files are given as a glob pattern, or as a list of paths or patterns.
        """
        if isinstance(X, da.Array):
            client = self._connect_for_fit()
            self.schema_ = None
            self._fit_blocks(client, submit_array_blocks(client, X, y))
            return self
        paths: list = list(X) if isinstance(X, list | tuple) else [X]
        if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
            raise ValueError(
                f"X must be a Dask array or paths of LIBSVM files, got {type(X).__name__}. "
                "For rows that fit in memory, use KNNClassifier or dask.array.from_array."
            )
        if y is not None:
            raise ValueError("y must be None for LIBSVM files, which contain their labels.")
        self.fit_files(paths)
        return self

    def fit_files(
        self, paths: Paths, test_path: PathLike | None = None, **options: Any
    ) -> tuple[TrainingFiles, Dataset | None]:
        """Fit to LIBSVM files. Return their description, and the test file as `read_split` would read it.

        `options` are those of `read` that apply to LIBSVM text: `encoding`, `label_case`, `index_base`
        and `na_values`.
        """
        read_options = Options(**options)
        client = self._connect_for_fit()
        blocks, train, test = submit_file_blocks(client, paths, test_path, read_options)
        self.schema_ = train.schema
        self._fit_blocks(client, blocks)
        return train, test

    def audit(self, X: Matrix | None = None, n_neighbors: int | None = None) -> Audit:
        """Return the `recall` and `rows_examined` of exact search: 1, and the number of training rows."""
        self._validate_query(X, n_neighbors)
        return Audit(1.0, float(self.n_samples_fit_))

    def validate_params(self) -> None:
        """Raise ValueError for an invalid parameter. This needs no cluster."""
        check_count("n_neighbors", self.n_neighbors)
        check_choice("normalize", self.normalize, SCALING_METHODS)
        check_choice("metric", self.metric, (*get_metric_names(), "auto"))
        metric = get_metric("cosine" if self.metric == "auto" else self.metric, self.p)
        check_weights(self.weights, metric.name, self.temperature)
        get_thread_count(self.n_jobs)
        if self.algorithm not in EXACT_ALGORITHMS:
            raise ValueError(
                f"A cluster supports only exact search, got {format_option('algorithm', self.algorithm)}. "
                "Omit that option."
            )

    def _connect_for_fit(self) -> Client:
        self._start_fit()
        self.validate_params()
        client = default_client()
        wait_for_worker(client)
        return client

    def _fit_blocks(self, client: Client, all_blocks: list[Future]) -> None:
        metadata_tasks = client.map(describe_block, all_blocks, pure=False)
        all_metadata = gather_results(client, metadata_tasks)
        blocks = [block for block, metadata in zip(all_blocks, all_metadata, strict=True) if metadata]
        metadata = [metadata for metadata in all_metadata if metadata]
        if not blocks:
            raise ValueError("X must have at least 1 row, got 0 rows.")
        record_columns(self, None, metadata[0].column_count)
        self._merge_classes(metadata)
        scaler = self._fit_scaler(client, blocks)
        metric = get_metric(self.metric_, self.p)
        self._cache_vote_config(metric.name)
        index = ShardedIndex(client, blocks, metadata, self.classes_, scaler, metric)
        # Before the wait, so that each shard frees its own blocks and no task queues behind this message.
        for task in (*all_blocks, *metadata_tasks):
            task.release()
        index.wait_until_built()
        self.index_ = index
        self.n_samples_fit_ = index.row_count
        self._finish_fit()

    def _merge_classes(self, metadata: list[BlockMetadata]) -> None:
        block_classes = np.concatenate([block.classes for block in metadata])
        block_class_sizes = np.concatenate([block.class_sizes for block in metadata])
        self.classes_, class_codes = encode_labels(block_classes, len(block_classes))
        self.class_sizes_ = np.bincount(class_codes, block_class_sizes).astype(np.int64)

    def _fit_scaler(self, client: Client, blocks: list[Future]) -> Future | None:
        """Resolve the "auto" parameters from all blocks, and return the task that holds the scaler."""
        task = None
        self.scaler_ = None
        self.normalize_ = self.normalize
        self.metric_ = self.metric
        if self.normalize != "none":
            task = submit_scaler_fit(client, blocks, self.normalize)
            (self.scaler_,) = gather_results(client, [task])
            self.normalize_ = self.scaler_.method_
        if self.metric == "auto" and self.p != 2:
            self.metric_ = "minkowski"
        elif self.metric == "auto":
            auto_task = task if self.normalize == "auto" else submit_scaler_fit(client, blocks, "auto")
            self.metric_ = gather_results(client, [auto_task])[0].metric_
        return task

    def _prepare_queries(self, X: Matrix) -> QueryStream:
        if isinstance(X, da.Array):
            return QueryStream(self._compute_chunks(X), int(np.nan_to_num(X.shape[0])))
        rows = self._scale_queries(X)
        return QueryStream([rows], rows.shape[0])

    def _check_fitted(self) -> None:
        super()._check_fitted()
        if self.index_.client.status != "running":
            raise ValueError("The client that held this model's rows is closed. Connect, and fit again.")

    def _compute_chunks(self, X: da.Array) -> Iterator[Matrix]:
        client = self.index_.client
        for chunk in merge_column_chunks(X).to_delayed().ravel():
            (rows,) = gather_results(client, [client.compute(chunk)])
            if rows.shape[0]:
                yield self._scale_queries(rows)

    def _scale_queries(self, X: Matrix) -> Matrix:
        rows = super()._prepare_queries(X)
        return rows if self.scaler_ is None else check_rows(self.scaler_.transform(rows))
