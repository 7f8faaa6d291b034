"""Runs the command's job: read, fit, predict or cross-validate, and write."""

import argparse
import warnings

import numpy as np

from knnkit.cli.arguments import READ_OPTIONS, get_options, reject_options
from knnkit.cli.outputs import check_output_paths, write_outputs
from knnkit.cli.result import JobResult, ScoredRows
from knnkit.flags import RECIPE_PARAMS, make_recipe
from knnkit.io import Dataset, FileError, FileSchema, read, read_split
from knnkit.io.options import find_column
from knnkit.preprocessing import UnknownCategoryWarning
from knnkit.saving import is_model_file, load
from knnkit.scoring import PROBABILITY_SCORINGS, SCORINGS
from knnkit.validation import check_choice
lazy from knnkit.auto import AutoKNN
lazy from knnkit.cli.cluster import run_on_cluster
lazy from knnkit.datasets import load_sample
lazy from knnkit.evaluation import CrossValidator
lazy from knnkit.evaluation.cross_validator import DEFAULT_FOLD_COUNT
lazy from knnkit.evaluation.folds import make_folds


def run_job(arguments: argparse.Namespace) -> JobResult:
    """Run the job that `arguments` describe, and write the files that they name."""
    result = JobResult(scoring=check_choice("--scoring", getattr(arguments, "scoring", "accuracy"), SCORINGS))
    check_output_paths(arguments)
    if arguments.test is not None and is_model_file(arguments.test):
        raise FileError(arguments.test, "this is a model. Put it first, as in: knn MODEL NEW.")
    # The reader's notes in the report already list unknown categories.
    with warnings.catch_warnings(action="ignore", category=UnknownCategoryWarning):
        if arguments.train is not None and is_model_file(arguments.train):
            _apply_saved_model(arguments, result)
        elif arguments.scheduler is not None:
            run_on_cluster(arguments, result)
        else:
            _fit_and_evaluate(arguments, result)
    write_outputs(arguments, result)
    return result


def _fit_and_evaluate(arguments: argparse.Namespace, result: JobResult) -> None:
    """Fit to the first file. Then classify the second or, without one, cross-validate."""
    if arguments.auto:
        result.model = AutoKNN(**get_options(arguments, ["scoring", "cv", "random_state", "n_jobs"]))
    else:
        result.model = make_recipe(arguments)
    with result.time_phase("read"):
        train, test = _read_datasets(arguments)
    if train.y is None:
        raise FileError(train.path, "no row has a label. Give a training file with labels.")
    if arguments.suspects is not None and test is None and hasattr(arguments, "id_column"):
        find_column(train.path, train.schema.columns or (), arguments.id_column, "id_column")
    result.train = train
    with result.time_phase("fit"):
        result.model.fit(train.X, train.y)
    result.recipe = result.fitted_model
    if test is None:
        _cross_validate(arguments, train, result)
    else:
        result.predict_test_rows(test, arguments.probabilities)


def _apply_saved_model(arguments: argparse.Namespace, result: JobResult) -> None:
    if arguments.test is None:
        raise FileError(arguments.train, "this is a model. Give rows to classify, as in: knn MODEL NEW.")
    fitting_options = ["auto", "scheduler", "suspects", *(name for name in RECIPE_PARAMS if name != "n_jobs")]
    reject_options(arguments, fitting_options, "a saved model, which is already fitted")
    with result.time_phase("read"):
        result.model = load(arguments.train)
        result.recipe = result.fitted_model
        test = read(arguments.test, like=result.recipe, **get_options(arguments, READ_OPTIONS))
    result.recipe.set_params(**get_options(arguments, ["n_jobs"]))
    result.predict_test_rows(test, arguments.probabilities)


def _read_datasets(arguments: argparse.Namespace) -> tuple[Dataset, Dataset | None]:
    if arguments.demo:
        reject_options(arguments, READ_OPTIONS, "--demo, which reads no file")
        return _load_demo_datasets()
    options = get_options(arguments, READ_OPTIONS)
    if arguments.test is None:
        return read(arguments.train, **options), None
    return read_split(arguments.train, arguments.test, **options)


def _load_demo_datasets() -> tuple[Dataset, Dataset]:
    X, y = load_sample("digits")
    titles = ("two thirds of the digits sample", "the other third")
    train, test = (
        Dataset(X.iloc[rows], y.to_numpy()[rows], list(X.columns), [], FileSchema(), title)
        for rows, title in zip(make_folds(X, y, 3)[0], titles, strict=True)
    )
    return train, test


def _cross_validate(arguments: argparse.Namespace, train: Dataset, result: JobResult) -> None:
    """Refit everything in each fold, including the choices of --auto."""
    row_count = train.X.shape[0]
    if row_count == 1:
        raise FileError(
            train.path, "cross-validation needs at least 2 rows, got 1. Add rows, or a test file."
        )
    cv = getattr(arguments, "cv", min(DEFAULT_FOLD_COUNT, row_count))
    try:
        with result.time_phase("folds"):
            validator = CrossValidator(
                train.X, np.asarray(train.y), cv=cv, **get_options(arguments, ["random_state"])
            )
            (predictions,) = validator.predict([result.model], result.scoring in PROBABILITY_SCORINGS)
    except ValueError as error:
        raise FileError(train.path, f"in {cv}-fold cross-validation: {error}") from error
    result.fold_count = len(validator.folds)
    result.fold_notes = validator.notes
    result.scored = ScoredRows(
        validator.labels,
        validator.y_true,
        predictions.codes,
        predictions.probabilities,
        validator.make_scorer,
    )
