"""Writes the files of --save, --output and --suspects."""

import argparse

import numpy as np
import pandas as pd

from knnkit.cli.result import JobResult
from knnkit.io import Dataset, format_labels, write_table
from knnkit.io.writing import check_output, write_predictions
from knnkit.recipe import Recipe
from knnkit.saving import save
from knnkit.utils.arrays import Ints
lazy from knnkit.resampling.pruning import OutlierPruner


def check_output_paths(arguments: argparse.Namespace) -> None:
    """Raise FileError if an output cannot be written, or would replace another file of the job."""
    used_paths = [path for path in (arguments.train, arguments.test) if path is not None]
    for path in (arguments.save, arguments.output, arguments.suspects):
        if path is not None:
            check_output(path, used_paths)
            used_paths.append(path)


def write_outputs(arguments: argparse.Namespace, result: JobResult) -> None:
    """Write each file that `arguments` name."""
    if arguments.suspects is not None and result.train is not None:  # First, since its search can fail.
        with result.time_phase("suspects"):
            suspects = _make_review_table(result.train, result.recipe)
        write_table(arguments.suspects, suspects)
        result.suspect_count = len(suspects)
    if arguments.save is not None:
        save(result.model, arguments.save)
    if arguments.output is not None:
        if arguments.probabilities or hasattr(arguments, "id_column"):
            write_table(arguments.output, _make_prediction_table(result, arguments.probabilities))
        else:
            write_predictions(arguments.output, result.predictions, result.schema)


def _make_prediction_table(result: JobResult, has_probabilities: bool) -> pd.DataFrame:
    table = pd.DataFrame({"prediction": format_labels(result.predictions, result.schema)})
    if has_probabilities:
        names = [f"probability_{name}" for name in format_labels(result.model.classes_, result.schema)]
        table = pd.concat([table, pd.DataFrame(result.probabilities, columns=names)], axis=1)
    if result.test is not None and result.test.ids is not None:
        table.insert(0, result.test.ids.name, result.test.ids.array, allow_duplicates=True)
    return table


def _make_review_table(train: Dataset, recipe: Recipe) -> pd.DataFrame:
    """Return the training rows whose labels look wrong, worst first, with their ids and columns."""
    # The optional steps are omitted, since they would be fitted to the labels under review.
    pruner = OutlierPruner(target_accuracy=0, metric="auto", n_jobs=recipe.n_jobs)
    params = {name: getattr(recipe, name) for name in ("normalize", "metric", "p", "n_jobs")}
    suspects = Recipe(prune=pruner, **params).fit(train.X, np.asarray(train.y)).steps_["prune"].suspects_
    suspects = suspects.sort_values("score", ascending=False, kind="stable")
    rows = suspects.index.to_numpy(np.int64)
    review_columns = {
        "row": rows + 1 if train.row_numbers is None else train.row_numbers[rows],
        "label": train.spell(suspects["label"]),
        "voted": train.spell(suspects["voted"]),
        "score": suspects["score"].to_numpy(),
    }
    ids = [] if train.ids is None else [train.ids.iloc[rows].to_frame()]
    features = [_take_rows_with_group_and_time(train, rows)] if isinstance(train.X, pd.DataFrame) else []
    user_names = {name for part in (*ids, *features) for name in part.columns}
    review = pd.DataFrame(review_columns).rename(
        columns=lambda name: f"suspect_{name}" if name in user_names else name
    )
    return pd.concat([part.reset_index(drop=True) for part in (*ids, review, *features)], axis=1)


def _take_rows_with_group_and_time(train: Dataset, rows: Ints) -> pd.DataFrame:
    """Return the features of some rows of a table, followed by their group and time."""
    table = train.X.iloc[rows]
    for name, values in (train.schema.group_column, train.groups), (train.schema.time_column, train.times):
        if values is not None and (train.ids is None or name != train.ids.name):
            table[name] = values[rows]
    with np.errstate(invalid="ignore"):  # pandas tries to cast every float to an integer.
        return table.convert_dtypes()  # So that the year 2009 is not written as 2009.0.
