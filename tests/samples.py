"""Small data sets that several test modules share."""

import numpy as np
import pandas as pd


def make_blobs(seed=0):
    """Return X_train, y_train, X_test, y_test: three overlapping classes with features on mixed scales."""
    rng = np.random.default_rng(seed)
    codes = rng.integers(3, size=180)
    X = (rng.normal(size=(180, 6)) + 2 * np.eye(3, 6)[codes]) * [1, 5, 1, 20, 1, 1]
    y = np.array(["a", "b", "c"])[codes]
    return X[:120], y[:120], X[120:], y[120:]


def make_people(row_count=60):
    """Return a table with a categorical column and missing values, and labels that `town` determines."""
    rng = np.random.default_rng(1)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, row_count).astype(float),
            "town": rng.choice(["Oslo", "Oslo", "Bern", "Graz"], row_count),
            "height": rng.normal(170, 10, row_count).round(1),
        },
        index=[f"p{row_index}" for row_index in range(row_count)],
    )
    table.loc[["p3", "p11"], "age"] = np.nan
    return table, (table["town"] == "Oslo").map({True: "yes", False: "no"}).rename("label")
