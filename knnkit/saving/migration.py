"""Upgrades a stored model from an earlier format."""

from typing import Any

import numpy as np


def migrate_fields(class_name: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fitted fields of one format-1 estimator in format 2, with its predictions unchanged."""
    match class_name:
        case "Encoder":
            # Format 1 matched categories by their exact spelling.
            new_fields: dict[str, object] = {"string_formats": {}, "vector_lengths": {}, "vocabularies": {}}
            return fields | new_fields | {"normalizes_categories": False}
        case "FeatureScaler":
            # Format 1 kept the columns that the training rows do not use.
            idf = np.log(1 + fields["rows_seen"]) + 1 if fields["method"] == "tfidf" else 1.0
            return fields | {"default_divisor": float(1 / idf)}
        case "AutoKNN":
            return fields | {"notes": []}
        case "Recipe":
            return fields | {"row_index": None, "class_sizes": fields["steps"]["classify"].class_sizes_}
    return fields
