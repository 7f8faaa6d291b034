"""The command's result as the object that --json prints. docs/command.md lists its keys."""

import math
from typing import Any

import numpy as np
import pandas as pd

from knnkit.cli.result import JobResult, ScoredRows
from knnkit.io import Dataset, format_labels
from knnkit.neighbors import is_approximate
from knnkit.scoring import compute_class_metrics

type Summary = dict[str, Any]


def summarize_result(result: JobResult) -> Summary:
    """Return the scores, the settings, the data sets and what each step found."""
    recipe = result.recipe
    fitted_model = result.fitted_model
    settings = recipe.get_effective_params()
    settings |= {"normalize": fitted_model.normalize_, "metric": fitted_model.metric_}
    if settings["p"] == math.inf:  # JSON has no infinity.
        settings["p"] = "inf"
    summary: Summary = {"accuracy": None}
    if result.scored is not None:
        summary = _summarize_scores(result, result.scored)
    summary |= {
        "folds": result.fold_count,
        "fold_notes": list(result.fold_notes),
        "recipe": recipe.describe(fitted_model),
        "settings": settings,
        "train": _summarize_dataset(result.train),
        "test": _summarize_dataset(result.test),
        "seconds": result.seconds,
    }
    steps = getattr(recipe, "steps_", {})
    if "select" in steps:
        summary["selected_columns"] = recipe.selected_columns_
    if "learn_metric" in steps:
        importances = recipe.feature_importances_.sort_values(ascending=False, kind="stable")
        summary["feature_importances"] = {str(name): value for name, value in importances.items() if value}
    if "prune" in steps:
        summary["pruning"] = _summarize_pruning(result)
    if is_approximate(recipe.algorithm):
        summary["recall"] = recipe.classifier_.recall_
    if result.suspect_count is not None:
        summary["suspect_count"] = result.suspect_count
    if hasattr(result.model, "report"):
        summary["auto"] = result.model.report()
    return summary


def _summarize_scores(result: JobResult, scored: ScoredRows) -> Summary:
    names = format_labels(np.array(scored.labels, object), result.schema)
    class_metrics = compute_class_metrics(scored.y_true, scored.y_pred)
    majority_code = int(result.fitted_model.class_sizes_.argmax())
    accuracy = scored.make_scorer("accuracy").compute_interval(scored.y_pred)
    scorer = scored.make_scorer(result.scoring)
    score = accuracy
    if result.scoring != "accuracy":
        score = scorer.compute_interval(scored.probabilities if scorer.needs_probabilities else scored.y_pred)
    is_defined = not math.isnan(score.value)
    return {
        "accuracy": accuracy.value,
        "interval": [accuracy.low, accuracy.high],
        "correct": int(class_metrics["correct"].sum()),
        "rows": len(scored.y_true),
        "balanced_accuracy": scored.make_scorer("balanced_accuracy").compute_score(scored.y_pred),
        "baseline": float(np.mean(scored.y_true == majority_code)),
        "largest_class": names[majority_code],
        "scoring": result.scoring,
        "score": score.value if is_defined else None,
        "score_interval": [score.low, score.high] if is_defined else None,
        "positive_class": None if scorer.positive_code is None else names[scorer.positive_code],
        "classes": [
            {"class": names[code], **record} for code, record in class_metrics.to_dict("index").items()
        ],
    }


def _summarize_dataset(dataset: Dataset | None) -> Summary | None:
    if dataset is None:
        return None
    row_count, feature_count = dataset.X.shape
    return {"path": dataset.path, "rows": row_count, "features": feature_count, "notes": dataset.notes}


def _summarize_pruning(result: JobResult) -> Summary:
    pruner = result.recipe.steps_["prune"]
    suspects: pd.DataFrame = result.recipe.suspects_
    # The command counts a file's rows from 1. The index labels of a model from Python stay as they are.
    is_from_file = result.recipe.schema_ is not None and suspects.index.dtype.kind == "i"
    has_positions = is_from_file or suspects.index.equals(pruner.suspects_.index)
    row_numbers = suspects.index + 1 if has_positions else suspects.index
    records = pd.DataFrame(
        {
            "row": row_numbers.to_flat_index(),
            "label": format_labels(suspects["label"], result.schema),
            "voted": format_labels(suspects["voted"], result.schema),
            "margin": suspects["margin"].to_numpy(),
        }
    )
    return {
        "removed": int(pruner.history_["removed"].sum()),
        "stop_reason": pruner.stop_reason_,
        "suspects": records.to_dict("records"),
    }
