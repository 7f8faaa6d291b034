"""Generated tables with numbers, categories and missing values, and scikit-learn's pipeline for them."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

# As source text, because the peer also runs in processes of its own, which must not import knnkit.
PIPELINE_SCRIPT = """
import pandas as pd
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
scaler = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
encoder = make_column_transformer(
    (scaler, make_column_selector(dtype_include="number")),
    remainder=OneHotEncoder(handle_unknown="ignore"),
    sparse_threshold=0,
).set_params(transformer_weights={"remainder": 2**0.5})  # A mismatch has distance 2, as in Recipe.
model = make_pipeline(encoder, KNeighborsClassifier())
"""


def make_peer_pipeline():
    namespace = {}
    exec(PIPELINE_SCRIPT, namespace)
    return namespace["model"]


@cache
def _make_temporary_directory() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory()


def get_temporary_path(file_name: str) -> Path:
    """Return a path in a directory that is deleted at exit."""
    return Path(_make_temporary_directory().name, file_name)


@cache
def write_mixed_table(row_count: int) -> Path:
    """Write a CSV of 12 features. The label depends on one numeric and one categorical feature."""
    rng = np.random.default_rng(row_count)
    table = pd.DataFrame(rng.normal(size=(row_count, 4)).round(4)).add_prefix("size")
    for index in range(4):
        counts = pd.Series(rng.integers(1000, size=row_count), dtype="Int64")
        table[f"count{index}"] = counts.mask(rng.random(row_count) < 0.05)
        table[f"kind{index}"] = rng.choice([f"kind {letter}" for letter in "abcdefgh"], row_count)
    table["label"] = np.where((table["size0"] > -1) & (table["kind0"] < "kind e"), "yes", "no")
    path = get_temporary_path(f"mixed-{row_count}.csv")
    table.to_csv(path, index=False)
    return path


def write_pixel_table(row_count: int) -> Path:
    """Write a CSV of 784 integer features, most of them 0."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(row_count, 784)) * (rng.random((row_count, 784)) < 0.2)
    table = pd.DataFrame(pixels).add_prefix("pixel").assign(label=rng.integers(10, size=row_count))
    path = get_temporary_path("pixels.csv")
    table.to_csv(path, index=False)
    return path


def load_mixed_table(row_count: int) -> tuple[pd.DataFrame, pd.Series]:
    table = pd.read_csv(write_mixed_table(row_count))
    return table, table.pop("label")
