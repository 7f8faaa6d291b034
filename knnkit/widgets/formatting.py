"""The workbench's text: the data, the score, the settings, and code that reproduces the score."""

import functools
import shlex
import shutil
import sys
import sysconfig
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from knnkit.auto import AutoKNN
from knnkit.evaluation.cross_validator import DEFAULT_FOLD_COUNT
from knnkit.flags import format_flags
from knnkit.recipe import Recipe
from knnkit.scoring import Interval
from knnkit.search.approximate import PARTITIONS
from knnkit.utils.formatting import format_count, format_list
from knnkit.widgets.evaluator import EvaluationResult, Evaluator, Settings
from knnkit.widgets.expressions import format_expression
from knnkit.widgets.markup import Markup, make_element, make_note

_SCORING_NAMES = {
    "f1": "F1",
    "f1_macro": "macro F1",
    "roc_auc": "ROC AUC",
    "neg_log_loss": "negative log loss",
}
PERCENT_SCORINGS = ("accuracy", "balanced_accuracy")


def format_scoring(scoring: str) -> str:
    return _SCORING_NAMES.get(scoring, scoring.replace("_", " "))


def format_score(score: float, scoring: str) -> str:
    return f"{score:.1%}" if scoring in PERCENT_SCORINGS else f"{score:.3f}"


def format_bounds(interval: Interval, scoring: str) -> str:
    return f"{format_score(interval.low, scoring)} to {format_score(interval.high, scoring)}"


def describe_data(evaluator: Evaluator) -> str:
    """Return the data's size and label column."""
    source = evaluator.source
    row_count, column_count = source.train.X.shape
    class_count = len(evaluator.validator.classes)
    text = f"{format_count(row_count, 'row')}, {format_count(column_count, 'feature')}, "
    text += f"{format_count(class_count, 'class')}."
    return text if source.label_column is None else f"{text} Label column {source.label_column!r}."


def make_data_summary(evaluator: Evaluator) -> Markup:
    """Return `describe_data`, which expands to the notes on how the data was read."""
    source = evaluator.source
    summary = make_element("b", source.train.title), f": {describe_data(evaluator)}"
    if not source.notes:
        return make_element("p", *summary)
    hint = make_element("span", " Click for how it was read.", css_class="note")
    return make_element("details", make_element("summary", *summary, hint), *map(make_note, source.notes))


def describe_score(evaluator: Evaluator, result: EvaluationResult) -> tuple[str, str]:
    """Return the score, and the rest of a sentence that gives its interval and the scored rows."""
    scoring = result.settings.scoring
    name = format_scoring(scoring)
    if (positive_code := result.curves.scorer.positive_code) is not None:
        name += f" for class {evaluator.class_names[positive_code]!r}"
    rows = format_count(len(result.y_true), "row")
    if evaluator.source.test is None:
        rows = f"all {rows}, each held out in one of {len(evaluator.validator.folds)} folds"
    else:
        rows = f"the {rows} of {evaluator.source.test.title}, which no step has seen"
    details = f" {name} (95% interval {format_bounds(result.score, scoring)}) on {rows}."
    return format_score(result.score.value, scoring), details


def describe_context(evaluator: Evaluator, result: EvaluationResult) -> tuple[str, str]:
    """Return a paragraph on how to read the score, and one on the settings and what the steps did."""
    scoring = result.settings.scoring
    strategy = "the class frequencies" if result.curves.scorer.needs_probabilities else "the majority class"
    caveats = [
        f"Predicting {strategy} gives {format_score(evaluator.compute_chance_score(scoring), scoring)}.",
        "The best score of many settings tried here is optimistically biased.",
        *evaluator.validator.notes,
    ]
    settings = [f"Settings: {describe_settings(result)}.", *_describe_steps(result.neighbors.models)]
    return " ".join(caveats), " ".join(settings)


def make_headline(evaluator: Evaluator, result: EvaluationResult) -> Markup:
    score, details = describe_score(evaluator, result)
    caveats, settings = describe_context(evaluator, result)
    score_line = make_element("p", make_element("span", score, css_class="score"), details)
    return Markup(score_line + make_element("p", caveats) + make_note(settings))


def describe_settings(result: EvaluationResult) -> str:
    """Return the recipe in one line, with "auto" resolved if all folds resolved it equally."""
    if result.settings.fold_choices is not None:
        return f"AutoKNN, choosing again in each fold. On all rows it chose: {result.recipe}"
    models = result.neighbors.models
    is_resolved = len({(model.normalize_, model.metric_) for model in models}) == 1
    text = result.recipe.describe(models[0]) if is_resolved else str(result.recipe)
    seed = result.recipe.random_state
    return f"{text}, random state {seed}" if seed else text


def _describe_steps(models: list[Recipe]) -> Iterator[str]:
    """Summarize the steps over all folds."""
    fold_counts = Counter(name for model in models for name in model.selected_columns_ or [])
    if fold_counts:
        names = (
            str(name) if count == len(models) else f"{name} ({count} of {len(models)} folds)"
            for name, count in fold_counts.most_common()
        )
        yield f"Selected: {format_list(names, 6)}."
    pruners = [model.steps_["prune"] for model in models if hasattr(model.steps_.get("prune"), "removed_in_")]
    if len(pruners) == len(models):
        removed_fraction = np.mean([np.mean(pruner.removed_in_ > 0) for pruner in pruners])
        yield f"Pruning removed {removed_fraction:.1%} of the training rows."
    if recalls := [model.classifier_.recall_ for model in models if model.algorithm in PARTITIONS]:
        yield f"The search finds {np.mean(recalls):.0%} of the true neighbors."


def format_python(evaluator: Evaluator, settings: Settings) -> str:
    """Return Python whose last line gives the score of `settings` and its interval."""
    source = evaluator.source
    choices = settings.fold_choices
    model = settings.recipe if choices is None else AutoKNN(scoring=choices.scoring)
    arguments = ["[recipe]", source.compare_arguments]
    if source.test is None:
        if evaluator.cv != DEFAULT_FOLD_COUNT:
            arguments.append(f"cv={evaluator.cv}")
        if model.random_state:
            arguments.append(f"random_state={model.random_state}")
    if settings.scoring != "accuracy":
        arguments.append(f"scoring={settings.scoring!r}")
    imports = [("knnkit", "compare"), *source.imports]
    model_code = format_expression(model, imports)
    names_by_module = defaultdict(set)
    for module, name in imports:
        names_by_module[module].add(name)
    lines = [f"from {module} import {', '.join(sorted(names))}" for module, names in names_by_module.items()]
    lines += [source.load_statement, f"recipe = {model_code}", f"compare({', '.join(arguments)})"]
    return "\n".join(lines)


def format_command(evaluator: Evaluator, settings: Settings) -> str:
    """Return the command that prints the score of `settings`, or a comment that says why none does."""
    choices = settings.fold_choices
    if choices is not None and choices.scoring != settings.scoring:
        return "# knn --auto reports the scoring that it optimizes. Press AutoKNN again for a command."
    try:
        flags = format_flags(settings.recipe) if choices is None else ["--auto"]
    except ValueError as error:
        return "# " + " ".join(str(error).split())
    if settings.scoring != "accuracy":
        flags += ["--scoring", settings.scoring]
    if not evaluator.source.argv:
        arguments = "a path" if evaluator.scored.groups is None else "a path and group_column"
        flag_hint = f" These settings are: {shlex.join(flags)}" if flags else ""
        return f"# The knn command reads files. Give workbench {arguments} to get a command here.{flag_hint}"
    return shlex.join([*_find_command(), *evaluator.source.argv, *flags])


@functools.cache
def _find_command() -> list[str]:
    """Return an absolute command for this environment, which a terminal may not have activated."""
    script = shutil.which("knn", path=sysconfig.get_path("scripts"))
    return [script] if script else [sys.executable, "-m", "knnkit"]


def make_code_section(python: str, command: str) -> Markup:
    elements = [make_note("The same result in Python:"), make_element("pre", python, css_class="code")]
    if command.startswith("#"):
        elements.append(make_note(command.removeprefix("# ")))
    else:
        elements += [make_note("In a terminal:"), make_element("pre", command, css_class="code")]
    return make_element("div", *elements)
