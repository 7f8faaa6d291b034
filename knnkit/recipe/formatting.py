"""A recipe's parameters as one line of text."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from knnkit.neighbors import is_approximate
from knnkit.recipe.steps import STEPS, is_enabled


def format_settings(params: Mapping[str, Any], resolved: Mapping[str, str | None]) -> str:
    """Describe the `params` of a `Recipe`. `resolved` has the fitted "normalize" and "metric", or None."""
    normalize = params["normalize"]
    if normalize == "auto" and resolved["normalize"]:
        normalize = f"{resolved['normalize']} (auto)"
    parts = [f"normalize {normalize}"]
    for name in STEPS:
        if is_enabled(params[name]):
            title = name.replace("_", " ")
            parts.append(title if isinstance(params[name], bool | np.bool_) else f"{title} {params[name]}")
    parts.append(f"{params['n_neighbors']}-NN")
    parts.append(_format_metric(params["metric"], resolved["metric"], params["p"]))
    parts.append(f"{params['weights']} votes")
    if params["weights"] == "softmax" and params["temperature"] != 1:
        parts.append(f"temperature {params['temperature']}")
    if params["class_weight"] is not None:
        parts.append(f"class weights {params['class_weight']}")
    if is_approximate(params["algorithm"]):
        parts.append(f"{params['algorithm']} for recall {params['target_recall']}")
    return join_lines(", ".join(parts))


def _format_metric(metric: str, resolved_metric: str | None, p: float) -> str:
    """Name the distance that is computed: `p` changes the Euclidean metric, and most others ignore it."""
    name = resolved_metric or metric
    if name == "minkowski" or (name in ("auto", "euclidean") and p != 2):
        return f"minkowski p {p}"
    if name == "auto":
        return "auto metric"
    return f"{name} (auto)" if metric == "auto" else name


def join_lines(text: str) -> str:
    """Return `text` on one line: scikit-learn wraps the `repr` of an estimator."""
    return re.sub(r"\n\s*", " ", text)
