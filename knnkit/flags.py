"""A `Recipe` as flags of the `knn` command, and back. It imports nothing slow, so `knn --help` stays fast."""

import argparse
import ast
import shlex
from collections.abc import Iterable

lazy import numpy as np
lazy from sklearn.base import BaseEstimator

from knnkit.recipe.steps import STEPS, StepDefinition, is_enabled
lazy from knnkit.recipe import Recipe

# The help of each parameter of `Recipe` that is not a step: (metavar, text).
PARAMETER_HELP = {
    "normalize": ("METHOD", "auto (default), std, minmax, maxabs, l2, tfidf or none"),
    "n_neighbors": ("K", "the same as K"),
    "metric": ("METRIC", "euclidean, cosine, manhattan, hamming, jaccard, minkowski or auto (default)"),
    "p": ("P", "the exponent of the Minkowski distance (default 2)"),
    "weights": ("NAME", "uniform (default), distance, squared, similarity or softmax"),
    "temperature": ("T", "for softmax weights (default 1)"),
    "class_weight": ("WEIGHTS", "balanced, or by label: \"{'yes': 3}\""),
    "algorithm": ("NAME", "exact (default), spill_tree or lsh"),
    "target_recall": ("FRACTION", "for spill_tree and lsh (default 0.95)"),
    "random_state": ("SEED", "seeds the folds and the steps (default 0)"),
    "n_jobs": ("THREADS", "default -1, every core"),
}
RECIPE_PARAMS = (*STEPS, *PARAMETER_HELP)


def format_flag(name: str) -> str:
    """Return the flag of a parameter, such as "--n-neighbors"."""
    return "--" + name.replace("_", "-")


def get_settings_flag(step: StepDefinition) -> str:
    """Return the flag that takes a step's settings. A switch such as --prune takes none, so has a second."""
    return step.settings_flag or format_flag(step.name)


def format_flags(recipe: Recipe) -> list[str]:
    """Return the command-line arguments that make `knn` build `recipe`.

    Raises ValueError for a parameter that only Python can express, such as a callable objective.

    >>> from knnkit import Recipe
    >>> format_flags(Recipe(n_neighbors=3, prune=True))
    ['--prune', '--n-neighbors', '3']
    """
    params = recipe.get_effective_params()
    argv = []
    for name, default in vars(Recipe()).items():
        value = params[name]
        if value == default or (name in STEPS and not is_enabled(value)):
            continue
        if hasattr(value, "get_params"):
            argv += [get_settings_flag(STEPS[name]), _format_step(STEPS[name], value, params["random_state"])]
        elif name in STEPS and isinstance(value, bool | np.bool_):
            argv.append(format_flag(name))
        else:
            argv += [format_flag(name), value if isinstance(value, str) else _format_literal(name, value)]
    return argv


def command_for(recipe: Recipe, files: Iterable[object] = ("TRAIN", "TEST")) -> str:
    """Return the command that runs `recipe` on `files`, quoted for a POSIX shell.

    >>> from knnkit import Recipe
    >>> command_for(Recipe(select=10), ["my data.csv"])
    "knn 'my data.csv' --select 10"
    """
    return shlex.join(["knn", *map(str, files), *format_flags(recipe)])


def parse_literal(text: str) -> object:
    """Return a flag's value as a Python literal, such as 3 or {1: 2.5}, or else as text. No code runs."""
    if text.isdecimal():  # Python's grammar rejects leading zeros.
        return int(text)
    try:
        return float(text) if text == "inf" else ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError:
        return text


def make_recipe(arguments: argparse.Namespace) -> Recipe:
    """Return the recipe that the parsed flags describe."""
    recipe = Recipe(**{name: getattr(arguments, name) for name in RECIPE_PARAMS if hasattr(arguments, name)})
    for name, step in STEPS.items():
        text = getattr(recipe, name)
        if isinstance(text, str) and ("=" in text or text == "default" or step.settings_flag):
            setattr(recipe, name, _parse_step(step, text, recipe.random_state))
    return recipe


def _parse_step(step: StepDefinition, text: str, random_state: object) -> BaseEstimator:
    """Build a step from text such as "10,objective=margin", which is read as the arguments of a call."""
    template = _make_template(step, random_state)
    try:
        call = ast.parse(f"step({'' if text == 'default' else text})", mode="eval").body
        if not isinstance(call, ast.Call):
            raise SyntaxError(text)
        params = {str(keyword.arg): _evaluate_node(keyword.value) for keyword in call.keywords}
        estimator = type(template)(*map(_evaluate_node, call.args), **params)
    except (ValueError, SyntaxError, TypeError) as error:
        raise ValueError(
            f"{get_settings_flag(step)} takes settings such as name=3,other=word, with names from "
            f"{', '.join(template.get_params())}; got {text!r}."
        ) from error
    inherited_names = {"metric", "random_state"} & template.get_params().keys() - params.keys()
    return estimator.set_params(**{name: getattr(template, name) for name in inherited_names})


def _evaluate_node(node: ast.expr) -> object:
    return node.id if isinstance(node, ast.Name) else ast.literal_eval(node)


def _format_step(step: StepDefinition, estimator: BaseEstimator, random_state: object) -> str:
    template = _make_template(step, random_state)
    if type(estimator) is not type(template):
        raise _make_flag_error(step.name, estimator)
    settings = []
    for name, value in estimator.get_params().items():
        if repr(value) != repr(getattr(template, name)):
            # A column name in `fixed` may be a Python keyword or constant, so it stays quoted.
            is_bare_word = isinstance(value, str) and value.isidentifier() and name != "fixed"
            settings.append(f"{name}={value if is_bare_word else _format_literal(name, value)}")
    return ",".join(settings) or "default"


def _make_template(step: StepDefinition, random_state: object) -> BaseEstimator:
    """Return the estimator that empty settings describe. It follows the recipe's metric and seed."""
    return step.make_default_estimator(metric="auto", random_state=random_state)


def _format_literal(name: str, value: object) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        items = (
            f"{_format_literal(name, key)}: {_format_literal(name, item)}" for key, item in value.items()
        )
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple | range):
        return "[" + ", ".join(_format_literal(name, item) for item in value) + "]"
    if parse_literal(repr(value)) != value:
        raise _make_flag_error(name, value)
    return repr(value)


def _make_flag_error(name: str, value: object) -> ValueError:
    return ValueError(f"knn has no flag for {name}={value!r}. Run this recipe from Python.")
