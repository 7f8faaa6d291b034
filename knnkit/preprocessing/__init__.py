"""Transformers that use no labels: table encoding, scaling and hashing."""

from knnkit.preprocessing.columns import infer_table_types
from knnkit.preprocessing.encoder import (
    MAX_ONE_HOT,
    TableEncoder,
    UnknownCategoryWarning,
    ignore_unknown_categories,
)
from knnkit.preprocessing.scaler import SCALING_METHODS, FeatureScaler, choose_metric, make_scaler

__all__ = [
    "MAX_ONE_HOT",
    "SCALING_METHODS",
    "FeatureScaler",
    "TableEncoder",
    "UnknownCategoryWarning",
    "choose_metric",
    "ignore_unknown_categories",
    "infer_table_types",
    "make_scaler",
]
