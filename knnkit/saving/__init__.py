"""Fitted models as files.

`estimators` turns a model into nested plain values, `values` encodes those as JSON and NumPy arrays, and
`archive` writes both to one zip file. `rows` narrows the training rows, and `migration` upgrades the fields
of an earlier format.
"""

from knnkit.saving.archive import is_model_file, load, save

__all__ = ["is_model_file", "load", "save"]
