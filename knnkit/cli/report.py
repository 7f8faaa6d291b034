"""Prints the command's result, as JSON or as text made from the same summary."""

import argparse
import io
import json
import sys

import numpy as np

from knnkit.cli.result import JobResult
from knnkit.cli.summary import Summary, summarize_result
from knnkit.io import format_labels
from knnkit.utils.formatting import format_count, format_list

# Limits of the text report. The JSON has every entry.
MAX_LISTED_CLASSES = 40
MAX_SUSPECTS = 5
MAX_SELECTED_COLUMNS = 30
MAX_IMPORTANCES = 8
_TITLE_WIDTH = 11


def print_report(result: JobResult, arguments: argparse.Namespace) -> None:
    """Print the report. With no labels and no --output, stdout gets the predictions and stderr the report."""
    summary = summarize_result(result)
    prints_predictions = result.scored is None and arguments.output is None
    if prints_predictions:
        summary["predictions"] = format_labels(result.predictions, result.schema)
    if arguments.json:
        print(json.dumps(summary, allow_nan=False, default=_convert_to_json))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # One unencodable label must not lose the report.
    lines = _format_model(summary) + _format_scores(summary)
    times = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in summary["seconds"].items())
    lines += _format_section("Time", [times])
    if arguments.save is not None:
        lines += _format_section("Saved", [arguments.save])
    if arguments.output is not None:
        lines += _format_section("Wrote", [arguments.output])
    if arguments.suspects is not None:
        suspect_count = format_count(summary["suspect_count"], "suspect")
        lines += _format_section("Wrote", [f"{arguments.suspects}: {suspect_count}, worst first"])
    print("\n".join(map(_escape_controls, lines)), file=sys.stderr if prints_predictions else sys.stdout)
    if prints_predictions:
        print("\n".join(map(_escape_controls, summary["predictions"])))


def _format_section(title: str, lines: list[str]) -> list[str]:
    return [f"{'' if index else title:<{_TITLE_WIDTH}}{line}" for index, line in enumerate(lines)]


def _format_model(summary: Summary) -> list[str]:
    lines = []
    for title, dataset in ("Training", summary["train"]), ("Test", summary["test"]):
        if dataset is not None:
            shape = f"{format_count(dataset['rows'], 'row')}, {format_count(dataset['features'], 'feature')}"
            lines += _format_section(title, [f"{dataset['path']}: {shape}", *dataset["notes"]])
    lines += _format_section("Folds", summary["fold_notes"])
    lines += _format_section("Recipe", [summary["recipe"]])
    if "selected_columns" in summary:
        names = format_list(map(str, summary["selected_columns"]), MAX_SELECTED_COLUMNS)
        lines += _format_section("Selected", [names])
    if "feature_importances" in summary:
        importances = (f"{name} {value:.0%}" for name, value in summary["feature_importances"].items())
        lines += _format_section("Importance", [format_list(importances, MAX_IMPORTANCES)])
    if "pruning" in summary:
        lines += _format_section("Pruned", _format_pruning(summary["pruning"]))
    if "recall" in summary:
        recall = f"{summary['recall']:.1%} of the true neighbors, on sampled training rows"
        lines += _format_section("Recall", [recall])
    if "auto" in summary:
        lines += ["", *summary["auto"].splitlines()]
    return lines


def _format_scores(summary: Summary) -> list[str]:
    if summary["accuracy"] is None:
        return []
    low, high = summary["interval"]
    method = f"by {summary['folds']}-fold cross-validation" if summary["folds"] else "test rows"
    accuracy_lines = [
        f"{summary['accuracy']:.2%} ({summary['correct']} of {summary['rows']} {method}), "
        f"95% interval {low:.2%} to {high:.2%}",
        f"Always guessing the largest class ({summary['largest_class']}) gives {summary['baseline']:.2%}. "
        f"Balanced accuracy is {summary['balanced_accuracy']:.2%}.",
    ]
    lines = ["", *_format_class_table(summary["classes"]), "", *_format_section("Accuracy", accuracy_lines)]
    if summary["scoring"] != "accuracy":
        lines += _format_section("Score", [_format_requested_score(summary)])
    return lines


def _format_requested_score(summary: Summary) -> str:
    if summary["score"] is None:
        return f"{summary['scoring']} is undefined, because the labeled rows lack a class."
    low, high = summary["score_interval"]
    text = f"{summary['scoring']} {summary['score']:.4f}, 95% interval {low:.4f} to {high:.4f}"
    if summary["positive_class"] is not None:
        text += f", for the positive class {summary['positive_class']}"
    return text


def _format_pruning(pruning: Summary) -> list[str]:
    suspects = pruning["suspects"]
    stop_reason = pruning["stop_reason"].replace("_", " ")
    heading = f"{format_count(pruning['removed'], 'row')} (stopped at: {stop_reason}); "
    heading += format_count(len(suspects), "suspect")
    if suspects:
        heading += ", worst first:"
    lines = [
        f"row {row['row']} is labeled {row['label']}, and voted {row['voted']}"
        for row in suspects[:MAX_SUSPECTS]
    ]
    return [heading, *lines]


def _format_class_table(records: list[Summary]) -> list[str]:
    omitted_count = len(records) - MAX_LISTED_CLASSES
    if omitted_count > 0:
        records = sorted(records, key=lambda record: -record["rows"])[:MAX_LISTED_CLASSES]
    names = [_escape_controls(record["class"]) for record in records]
    name_width = max(9, *map(len, names))
    lines = [f"{'Class':<{name_width}}     rows  correct   recall  precision       F1"]
    for name, record in zip(names, records, strict=True):
        counts = f"{name:<{name_width}}{record['rows']:>9}{record['correct']:>9}"
        lines.append(f"{counts}{record['recall']:>9.1%}{record['precision']:>11.1%}{record['f1']:>9.1%}")
    if omitted_count > 0:
        lines.append(f"and {omitted_count:,} smaller classes, which --json lists")
    return lines


def _escape_controls(text: str) -> str:
    """Escape control characters, with which a file's text could break a line or drive the terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def _convert_to_json(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else " ".join(str(value).split())
