"""Formats the evidence of a fitted `AutoKNN`, for a terminal and for a notebook."""

import textwrap
from collections.abc import Hashable, Mapping
from html import escape
from typing import Protocol

import pandas as pd

from knnkit.auto.evidence import HELPED, HURT, NO_EVIDENCE, NOT_TRIED, TechniqueEffect
from knnkit.recipe import Recipe
from knnkit.utils.formatting import format_list

_LINE_WIDTH = 100
_MARKS = {HELPED: " ▲", HURT: " ▼"}
_STEP_TECHNIQUES = ("metric learning", "selection", "bootstrapping")
_COLUMNS = ["technique", "compared", "verdict", "gain (95% interval)", "time", "used"]


class SearchResult(Protocol):
    """The attributes of a fitted `AutoKNN` that a report reads."""

    scoring: str
    best_recipe_: Recipe
    evidence_: pd.DataFrame
    results_: pd.DataFrame
    n_rows_: int
    notes_: list[str]


def evidence_table(models: Mapping[Hashable, SearchResult]) -> pd.DataFrame:
    """Return the gains in points as text, with a row per fitted `AutoKNN` and a column per technique.

    ▲ marks a technique that helped, and ▼ one that hurt. Other gains are not significant.

    Examples
    --------
    >>> from knnkit import AutoKNN, datasets
    >>> table = evidence_table({"wine": AutoKNN().fit(*datasets.load_sample("wine"))})
    >>> table.loc["wine", "normalization"][-1]
    '▲'
    """
    rows = [
        {technique: _format_marked_gain(effect) for technique, effect in _get_effects(model).items()}
        for model in models.values()
    ]
    return pd.DataFrame(rows, list(models)).fillna(NOT_TRIED)


def format_report_text(model: SearchResult) -> str:
    """Return the report as lines for a terminal."""
    sections = [f"Chosen: {model.best_recipe_}"]
    if findings := _list_findings(model):
        rows = [_COLUMNS, *findings]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        sections.append(
            "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)
        )
    for heading, items in _list_other_techniques(model).items():
        lines = [
            textwrap.fill(item, _LINE_WIDTH, initial_indent="  ", subsequent_indent="    ") for item in items
        ]
        sections.append("\n".join([heading, *lines]))
    sections.append(textwrap.fill(_describe_method(model), _LINE_WIDTH))
    return "\n\n".join(sections)


def format_report_html(model: SearchResult) -> str:
    """Return the report as HTML, with all text escaped."""
    sections = [f"<p><b>Chosen:</b> {escape(str(model.best_recipe_))}</p>"]
    if findings := _list_findings(model):
        table = pd.DataFrame(findings, columns=_COLUMNS)
        sections.append(table.to_html(index=False, border=0, escape=True))
    for heading, items in _list_other_techniques(model).items():
        list_items = "".join(f"<li>{escape(item)}</li>" for item in items)
        sections.append(f"<p>{escape(heading)}</p><ul>{list_items}</ul>")
    sections.append(f"<p>{escape(_describe_method(model))}</p>")
    return f"<div>{''.join(sections)}</div>"


def _get_effects(model: SearchResult) -> dict[str, TechniqueEffect]:
    return {technique: TechniqueEffect(**row) for technique, row in model.evidence_.to_dict("index").items()}


def _format_marked_gain(effect: TechniqueEffect) -> str:
    if effect.verdict == NOT_TRIED:
        return NOT_TRIED
    return f"{100 * effect.gain:+z.1f}{_MARKS.get(effect.verdict, '')}"


def _format_interval(effect: TechniqueEffect) -> str:
    return f"{100 * effect.gain_low:+z.1f} to {100 * effect.gain_high:+z.1f}"


def _list_findings(model: SearchResult) -> list[list[str]]:
    """Return the table's rows: the techniques with a significant effect."""
    return [
        [
            technique,
            f"{effect.setting} vs {effect.against}",
            effect.verdict,
            f"{100 * effect.gain:+z.1f} ({_format_interval(effect)})",
            f"{effect.time_ratio:.1f}x",
            "yes" if effect.used else "no",
        ]
        for technique, effect in _get_effects(model).items()
        if effect.verdict in (HELPED, HURT)
    ]


def _list_other_techniques(model: SearchResult) -> dict[str, list[str]]:
    """Return the lines on the other techniques, by heading."""
    undecided = []
    skipped = []
    for technique, effect in _get_effects(model).items():
        if effect.verdict == NO_EVIDENCE:
            usage = "used" if effect.used else "not used"
            undecided.append(
                f"{technique}: {effect.setting} ({usage}) vs {effect.against}, {_format_interval(effect)}"
            )
        elif effect.verdict == NOT_TRIED:
            skipped.append(f"{technique}: {effect.note}")
    sections = {"No evidence either way, since the 95% interval of the gain includes 0:": undecided}
    sections["Not tried:"] = skipped
    return {heading: items for heading, items in sections.items() if items}


def _describe_method(model: SearchResult) -> str:
    scored_rows = model.results_["rows"].max()
    sample = f"{scored_rows:,} of " if scored_rows < model.n_rows_ else ""
    sentences = [
        f"Gains are in points (hundredths) of {model.scoring.replace('_', ' ')}, by cross-validation on "
        f"{sample}the {model.n_rows_:,} training rows.",
        *model.notes_,
        "The gains guided the choice, so only other rows can estimate its score.",
    ]
    evidence = model.evidence_
    if steps := [name for name in _STEP_TECHNIQUES if evidence["used"].get(name)]:
        sentences.append(f"Normalization and metric were compared without {' or '.join(steps)}.")
    if _list_findings(model):
        sentences.append("Time is for fitting and predicting, as a multiple of the other setting's time.")
    for row_count, effects in evidence[evidence["rows"].between(1, scored_rows - 1)].groupby("rows"):
        sentences.append(f"Stopped early, after the first {row_count:,} rows: {format_list(effects.index)}.")
    return " ".join(sentences)
