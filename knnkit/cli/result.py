"""What one run of the command produced."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
from sklearn.base import BaseEstimator

from knnkit.io import Dataset, FileSchema
from knnkit.recipe import Recipe
from knnkit.scoring import PROBABILITY_SCORINGS, Scorer, encode_test_labels
from knnkit.utils.arrays import Array, Floats, Ints


@dataclass
class ScoredRows:
    """The predictions of the rows that have a label. Codes are indices into `labels`."""

    labels: list[object]
    y_true: Ints
    y_pred: Ints
    probabilities: Floats  # With no columns, unless the score or the output needs them.
    make_scorer: Callable[[str], Scorer]


@dataclass(kw_only=True)
class JobResult:
    """The input of the report and the output files. The phases of a job fill it in.

    `model` is a `Recipe`, an `AutoKNN` or a classifier on a cluster, and `recipe` holds its parameters.
    `predictions` and `probabilities` cover every row of `test`.
    """

    scoring: str
    model: BaseEstimator = None
    recipe: Recipe = field(init=False)
    train: Dataset | None = None
    test: Dataset | None = None
    predictions: Array = field(init=False)
    probabilities: Floats | None = None
    scored: ScoredRows | None = None
    fold_count: int | None = None
    fold_notes: tuple[str, ...] = ()
    suspect_count: int | None = None
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def fitted_model(self) -> BaseEstimator:
        """The estimator with `classes_`, `class_sizes_`, `normalize_` and `metric_`."""
        return getattr(self.model, "best_recipe_", self.model)

    @property
    def schema(self) -> FileSchema | None:
        dataset = self.test or self.train
        return None if dataset is None else dataset.schema

    @contextmanager
    def time_phase(self, name: str) -> Iterator[None]:
        """Record the duration of the block under `name`."""
        start_time = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - start_time

    def predict_test_rows(self, test: Dataset, needs_probabilities: bool) -> None:
        """Classify `test` with `model`, and keep its labeled rows for scoring."""
        self.test = test
        classes = self.model.classes_
        with self.time_phase("predict"):
            if needs_probabilities or self.scoring in PROBABILITY_SCORINGS:
                self.probabilities = self.model.predict_proba(test.X)
                self.predictions = classes[self.probabilities.argmax(axis=1)]
            else:
                self.predictions = self.model.predict(test.X)
        if test.y is None:
            return
        rows = np.flatnonzero(test.labelled)
        labels, y_true = encode_test_labels(test.y[rows], classes)
        groups = None if test.groups is None else test.groups[rows]
        self.scored = ScoredRows(
            labels,
            y_true,
            encode_test_labels(self.predictions[rows], classes)[1],
            np.empty((len(rows), 0)) if self.probabilities is None else self.probabilities[rows],
            lambda scoring: Scorer(scoring, y_true, self.fitted_model.class_sizes_, groups),
        )
