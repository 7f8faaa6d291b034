"""The command with --scheduler: a Dask cluster reads and searches the training files."""

import argparse
from contextlib import ExitStack

from scipy import sparse

from knnkit.cli.arguments import READ_OPTIONS, get_options, reject_options
from knnkit.cli.result import JobResult
from knnkit.flags import make_recipe
from knnkit.io import Dataset
from knnkit.io.writing import check_output


def run_on_cluster(arguments: argparse.Namespace, result: JobResult) -> None:
    """Fit to the files that TRAIN matches, and classify TEST."""
    if arguments.test is None:
        raise ValueError("--scheduler needs both TRAIN and TEST. Give a test file.")
    reject_options(
        arguments, ["auto", "save", "suspects"], "--scheduler, which keeps the rows on the workers"
    )
    try:
        from knnkit.distributed import fit_on_cluster
    except ImportError as error:
        raise ValueError(str(error)) from error

    result.recipe = make_recipe(arguments)
    options = get_options(arguments, READ_OPTIONS)
    with ExitStack() as stack:
        with result.time_phase("read and fit"):
            fitting = fit_on_cluster(
                arguments.scheduler, arguments.train, arguments.test, result.recipe, **options
            )
            result.model, shards, test = stack.enter_context(fitting)
        if arguments.output is not None:
            check_output(arguments.output, shards.paths)
        result.predict_test_rows(test, arguments.probabilities)
    # The rows stay on the workers. The report needs only their shape.
    result.train = Dataset(
        sparse.coo_array(shards.shape), None, [], shards.notes, test.schema, arguments.train
    )
