"""Connects to a cluster, and fits a recipe to files on it."""

import logging
import os
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from distributed import Client, KilledWorker, LocalCluster

from knnkit.distributed.classifier import DaskKNNClassifier
from knnkit.distributed.files import Paths, TrainingFiles
from knnkit.io.dataset import Dataset
from knnkit.io.errors import PathLike, format_option
from knnkit.recipe import Recipe

_LOOPBACK_HOST = "127.0.0.1"
_ADDRESS_REMEDY = "Pass an address such as tcp://HOST:8786, or 'local'."
_IGNORED_RECIPE_PARAMS = ("random_state", "target_recall")  # Exact search does not read them.


@contextmanager
def connect(scheduler: str, **cluster_options: object) -> Iterator[Client]:
    """Yield a client of the scheduler at an address or, for "local", of new worker processes on loopback.

    `cluster_options`, such as `n_workers`, are passed to `distributed.LocalCluster`.
    """
    if not scheduler:  # Dask would start a cluster with its own defaults.
        raise ValueError(f"scheduler must not be empty, got scheduler={scheduler!r}. {_ADDRESS_REMEDY}")
    with ExitStack() as stack:
        target = scheduler
        if scheduler == "local":
            target = stack.enter_context(_start_local_cluster(cluster_options))
        try:
            client = Client(target)
        except (OSError, ValueError) as error:
            raise ValueError(
                f"No Dask scheduler responds at scheduler={scheduler!r} ({error}). {_ADDRESS_REMEDY}"
            ) from error
        yield stack.enter_context(client)


@contextmanager
def fit_on_cluster(
    scheduler: str, paths: Paths, test_path: PathLike, recipe: Recipe, **options: Any
) -> Iterator[tuple[DaskKNNClassifier, TrainingFiles, Dataset]]:
    """Yield a fitted model, the description of its training files, and the test set.

    The model predicts as `recipe` would on the concatenated files, and is valid until the block ends.
    `options` are those of `read_split`.
    """
    model = _make_classifier(recipe)
    with connect(scheduler):
        try:
            train, test = model.fit_files(paths, test_path, **options)
            assert test is not None
            yield model, train, test
        except KilledWorker as error:
            raise ConnectionError(
                "Workers died repeatedly, usually for lack of memory. Add workers, or use smaller files."
            ) from error
        except CancelledError as error:
            raise ConnectionError(
                f"The connection to scheduler={scheduler!r} was lost, or it restarted. Run the job again."
            ) from error


def _make_classifier(recipe: Recipe) -> DaskKNNClassifier:
    recipe_params = recipe.get_params(deep=False)
    supported_names = DaskKNNClassifier().get_params().keys()
    for name, value in recipe_params.items():
        if value and name not in supported_names and name not in _IGNORED_RECIPE_PARAMS:
            raise ValueError(
                f"{format_option(name)} cannot run on a cluster, since it needs all training rows in one "
                "process. Omit it, or omit --scheduler."
            )
    model = DaskKNNClassifier(
        **{name: recipe_params[name] for name in supported_names & recipe_params.keys()}
    )
    model.validate_params()
    return model


@contextmanager
def _start_local_cluster(options: dict[str, object]) -> Iterator[LocalCluster]:
    # Dask sets its workers' OMP_NUM_THREADS=1 in this process, which would leave later searches one thread.
    with (
        mock.patch.dict(os.environ),
        LocalCluster(
            host=_LOOPBACK_HOST,
            dashboard_address=None,
            # Even with no dashboard a scheduler serves HTTP, by default on a port that may be in use.
            scheduler_kwargs={"dashboard_address": f"{_LOOPBACK_HOST}:0"},
            silence_logs=logging.CRITICAL,  # The client raises a task's error, so it needs no logging.
            **options,
        ) as cluster,
    ):
        yield cluster
