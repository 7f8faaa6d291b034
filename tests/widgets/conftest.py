import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def table():
    """A table with categories, missing values and noisy labels, on which settings differ in accuracy."""
    rng = np.random.default_rng(3)
    codes = rng.integers(3, size=120)
    frame = pd.DataFrame(
        {
            "size": (codes + rng.normal(size=120)).round(3),
            "mass": (100 * rng.normal(size=120) + 30 * codes).round(1),
            "town": np.array(["Oslo", "Bern", "Riga"])[(codes + (rng.random(120) < 0.4)) % 3],
            "kind": np.array(["ash", "elm", "oak"])[codes],
            "noise": rng.random(120).round(3),
        }
    )
    frame.loc[::17, "size"] = np.nan
    return frame


@pytest.fixture
def data(table):
    return table.drop(columns="kind"), table["kind"]


@pytest.fixture
def split(data):
    """A training pair of 80 rows and a test pair of 40."""
    X, y = data
    return (X[:80], y[:80]), (X[80:], y[80:])
