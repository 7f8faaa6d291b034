"""Parses and validates the command line."""

import argparse
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from knnkit.flags import PARAMETER_HELP, RECIPE_PARAMS, format_flag, parse_literal
from knnkit.recipe.steps import STEPS
from knnkit.utils.version import __version__
lazy from knnkit.kernels.metrics import get_metric_names  # It imports Numba, which --help must not wait for.

_COLUMN_LIST = {"action": "append", "metavar": "COLUMN"}
_SWITCH = {"action": argparse.BooleanOptionalAction}
# The options of `read`, as arguments of `add_argument`.
READ_OPTIONS: dict[str, dict[str, Any]] = {
    "label": {"metavar": "COLUMN", "help": "default: the one named class, label, target or y, else the last"},
    "drop": {**_COLUMN_LIST, "help": "exclude it; may be repeated"},
    "keep": {**_COLUMN_LIST, "help": "use it, though it looks like an id, a timestamp or free text"},
    "text": {**_COLUMN_LIST, "help": "read it as categories, though it holds numbers"},
    "id_column": {"metavar": "COLUMN", "help": "names each row in --output and --suspects"},
    "group_column": {"metavar": "COLUMN", "help": "rows with one value share a fold"},
    "time_column": {"metavar": "COLUMN", "help": "folds are contiguous blocks of its values"},
    "format": {"metavar": "NAME", "help": "libsvm, csv, arff, workbook, parquet or feather"},
    "delimiter": {"metavar": "CHARACTER", "help": "the separator of a text table"},
    "na_values": {"action": "append", "metavar": "TEXT", "help": "marks a missing value; may be repeated"},
    "header": {**_SWITCH, "help": "whether the first row names the columns"},
    "decimal": {"metavar": "MARK", "help": ". or , where the content does not show it"},
    "day_first": {**_SWITCH, "help": "whether 01/02/2024 is in February"},
    "sheet": {"help": "a workbook's sheet, by name or number"},
    "encoding": {"help": "default utf-8"},
    "label_case": {"metavar": "RULE", "help": "merge or keep labels that differ only in case"},
    "index_base": {"type": int, "metavar": "BASE", "help": "0 or 1: the first LIBSVM index"},
}
_METRIC_CODES = {"0": "euclidean", "1": "cosine"}
_NUMBER = re.compile(r"[+-]?[0-9.]+")

_USAGE = """knn TRAIN TEST [K] [METRIC] [options]   classify the rows of TEST
       knn DATA [K] [METRIC] [options]         cross-validate one file
       knn MODEL NEW [options]                 use a model written by --save
       knn --demo"""
_DESCRIPTION = """Classify rows by their K nearest neighbors (default 5). METRIC is a name, or 0 for
Euclidean and 1 for cosine. Files may be LIBSVM text, CSV, ARFF, workbooks, Parquet or
Feather, plain or compressed."""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See knn --help.")


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Return the arguments. The options of `Recipe`, `AutoKNN` and `read` are present only if given."""
    parser = _make_parser()
    arguments = parser.parse_intermixed_args(argv)
    _assign_positionals(arguments, parser)
    has_test_rows = arguments.test is not None or arguments.demo
    if arguments.auto:
        chosen_params = [name for name in RECIPE_PARAMS if name not in ("random_state", "n_jobs")]
        reject_options(arguments, chosen_params, "--auto, which chooses the recipe")
    elif has_test_rows:
        reject_options(arguments, ["cv"], "a test file, which replaces the folds")
    if arguments.scheduler is None and "*" in (arguments.train or "") and not os.path.exists(arguments.train):
        raise ValueError(
            f"{arguments.train} is a pattern, which only a cluster reads. Add --scheduler local."
        )
    if arguments.output is not None and not has_test_rows:
        raise ValueError("--output writes a prediction for each test row. Give a second file to classify.")
    if arguments.probabilities and arguments.output is None:
        raise ValueError("--probabilities adds columns to the predictions file. Add --output FILE.")
    return arguments


def reject_options(arguments: argparse.Namespace, names: Iterable[str], conflict: str) -> None:
    """Raise ValueError if an option in `names` was given: it would be ignored because of `conflict`."""
    flags = ", ".join(format_flag(name) for name in names if _is_given(arguments, name))
    if flags:
        raise ValueError(f"{flags} cannot be used with {conflict}. Remove {flags}.")


def get_options(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of those options in `names` that were given."""
    return {name: getattr(arguments, name) for name in names if hasattr(arguments, name)}


def _is_given(arguments: argparse.Namespace, name: str) -> bool:
    return arguments.auto if name == "auto" else getattr(arguments, name, None) is not None


def _make_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "knn", _USAGE, _DESCRIPTION, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("positionals", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"knnkit {__version__}")
    parser.add_argument("--demo", action="store_true", help="classify a sample of handwritten digits")
    parser.add_argument("--auto", action="store_true", help="choose the recipe, and show the evidence")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask cluster; 'local' starts one")

    outputs = parser.add_argument_group("results")
    outputs.add_argument("--json", action="store_true", help="print the result as one JSON object")
    outputs.add_argument("--output", metavar="FILE", help="write a prediction for each test row")
    outputs.add_argument("--probabilities", action="store_true", help="add class probabilities to --output")
    outputs.add_argument("--suspects", metavar="FILE", help="write the training rows whose labels look wrong")
    outputs.add_argument("--save", metavar="FILE", help="write the fitted model")

    scoring = parser.add_argument_group("scoring", argument_default=argparse.SUPPRESS)
    scoring.add_argument(
        "--scoring",
        metavar="NAME",
        help="accuracy (default), balanced_accuracy, f1, f1_macro, roc_auc, average_precision, neg_log_loss",
    )
    scoring.add_argument("--cv", type=int, metavar="FOLDS", help="for one file, and for --auto (default 5)")

    _add_recipe_options(parser)
    reading = parser.add_argument_group(
        "reading files",
        "A COLUMN is a name, a number counted from 1, first or last.",
        argument_default=argparse.SUPPRESS,
    )
    for name, settings in READ_OPTIONS.items():
        reading.add_argument(format_flag(name), **settings)
    return parser


def _add_recipe_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "the recipe",
        "A step also takes settings, as in 8,objective=margin.",
        argument_default=argparse.SUPPRESS,
    )
    for name, step in STEPS.items():
        flag = format_flag(name)
        if step.settings_flag:
            group.add_argument(flag, action="store_true", help=step.description)
            group.add_argument(
                step.settings_flag, dest=name, metavar="SETTINGS", help=f"{flag}, with settings"
            )
            continue
        forms = ["N"] if step.count_parameter else []
        forms += map(str, step.shorthands)
        group.add_argument(flag, type=parse_literal, metavar="|".join(forms), help=step.description)
    parsers = {"metric": _parse_metric, "random_state": _parse_seed}
    for name, (metavar, text) in PARAMETER_HELP.items():
        flags = ["-k", format_flag(name)] if name == "n_neighbors" else [format_flag(name)]
        group.add_argument(*flags, type=parsers.get(name, parse_literal), metavar=metavar, help=text)


def _list_metric_tokens() -> list[str]:
    return [*_METRIC_CODES, *get_metric_names(), "auto"]


def _parse_metric(token: str) -> str:
    if token.lower() not in _list_metric_tokens():
        raise argparse.ArgumentTypeError(
            f"METRIC must be one of {', '.join(_list_metric_tokens())}, got {token!r}"
        )
    return _METRIC_CODES.get(token, token.lower())


def _parse_seed(token: str) -> object:
    if token != "None" and not (token.isdecimal() and int(token) < 2**32):
        raise argparse.ArgumentTypeError(
            f"SEED must be an integer from 0 to 2**32 - 1, or None, got {token!r}"
        )
    return parse_literal(token)


def _assign_positionals(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    """Distribute the positional tokens among TRAIN, TEST, K and METRIC. Any but the first may be absent."""
    tokens = list(arguments.positionals)
    arguments.train = None
    arguments.test = None
    if not arguments.demo:
        if not tokens:
            parser.error("TRAIN is required, as in: knn TRAIN TEST K METRIC")
        arguments.train = tokens.pop(0)
        if tokens and not _is_k_or_metric(tokens[0]):
            arguments.test = tokens.pop(0)
    params: dict[str, object] = {}
    if tokens and _NUMBER.fullmatch(tokens[0]):
        token = tokens.pop(0)
        if not token.isdecimal() or int(token) < 1:
            parser.error(f"K must be an integer of at least 1, got {token}")
        params["n_neighbors"] = int(token)
    if tokens and os.path.exists(tokens[0]) and tokens[0].lower() not in _list_metric_tokens():
        parser.error(
            f"knn takes at most two files, got also {tokens[0]}. If the shell expanded a pattern of training "
            "files, quote it and use --scheduler, as in: knn 'train-*.svm.gz' TEST --scheduler local"
        )
    if tokens:
        try:
            params["metric"] = _parse_metric(tokens.pop(0))
        except argparse.ArgumentTypeError as error:
            parser.error(str(error))
    if tokens:
        parser.error(f"unexpected argument {tokens[0]!r} after TRAIN TEST K METRIC")
    for name, value in params.items():
        if vars(arguments).setdefault(name, value) != value:
            parser.error(f"{format_flag(name)} is given twice, as {value} and as {getattr(arguments, name)}")


def _is_k_or_metric(token: str) -> bool:
    if os.path.isfile(token):
        return False
    return bool(_NUMBER.fullmatch(token)) or token.lower() in _list_metric_tokens()
