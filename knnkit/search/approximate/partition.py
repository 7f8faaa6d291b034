"""The interface that the spill tree and LSH implement."""

import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import ClassVar, NamedTuple, Self

import numpy as np

from knnkit.utils.arrays import Csr, Floats, Ints
from knnkit.validation import check_choice, check_count

LARGE_ROW_COUNT = 100_000  # From this size `fit` takes seconds, so it uses smaller samples and fewer rounds.

type SearchSettings = dict[str, float]  # All are integers but one, which is a distance.
type Points = Floats | Csr  # Coordinates whose Euclidean distances approximate the metric's order.


def round_distance(distance: float) -> float:
    """Keep three digits, so that a setting is readable and the last bits of a sum cannot change it."""
    return float(f"{distance:.3g}")


class Assignments(NamedTuple):
    """Point `point_indices[i]` is in bucket `buckets[i]`."""

    point_indices: Ints
    buckets: Ints


class TrainingPoints(NamedTuple):
    """What a partition may read of the training rows."""

    point_count: int
    is_angular: bool
    gather_points: Callable[[Ints], Points]  # Takes positions from 0 to `point_count`.


class Partition:
    """One round: a random division of space into `bucket_count` buckets."""

    ROUNDS_SETTING: ClassVar[str]
    DISTANCE_SETTING: ClassVar[str]
    INTEGER_MINIMA: ClassVar[dict[str, int]]  # The integer settings, and their smallest values.
    bucket_count: int

    def __init__(
        self, points: TrainingPoints, settings: SearchSettings, random_state: np.random.RandomState
    ) -> None:
        raise NotImplementedError

    def assign_buckets(self, points: Points, are_queries: bool) -> Assignments:
        """Return the buckets that store rows, or that queries visit. Each point's own bucket is first."""
        raise NotImplementedError

    @staticmethod
    def get_default_settings(point_count: int, neighbor_distance: float) -> SearchSettings:
        """Return the initial settings. `neighbor_distance` is the median distance of true neighbors."""
        raise NotImplementedError

    @staticmethod
    def get_tuning_grid(neighbor_distance: float) -> dict[str, Sequence[float]]:
        """Return the settings to tune, in order, each with its values from cheapest to most accurate."""
        raise NotImplementedError

    @classmethod
    def draw_round(cls, points: TrainingPoints, settings: SearchSettings, round_index: int) -> Self:
        """Return one round's partition, which does not depend on the number of rounds."""
        return cls(points, settings, np.random.RandomState([int(settings["seed"]), round_index]))

    @classmethod
    def get_setting_names(cls) -> list[str]:
        return [cls.DISTANCE_SETTING, *cls.INTEGER_MINIMA, "seed"]

    @classmethod
    def check_settings(cls, algorithm_params: object) -> SearchSettings:
        """Return a user's `algorithm_params` as Python numbers, without the entries that are None."""
        if not isinstance(algorithm_params, Mapping | None):
            raise ValueError(
                f"algorithm_params must be a dict, such as {{{cls.ROUNDS_SETTING!r}: 4}}, "
                f"got algorithm_params={algorithm_params!r}."
            )
        settings: SearchSettings = {}
        for name, value in (algorithm_params or {}).items():
            check_choice("algorithm_params key", name, cls.get_setting_names())
            if value is None:
                continue
            if name != cls.DISTANCE_SETTING:
                settings[name] = check_count(name, value, cls.INTEGER_MINIMA.get(name, 0))
            elif isinstance(value, Real) and 0 <= float(value) < math.inf:
                settings[name] = float(value)
            else:
                raise ValueError(f"{name} must be a finite distance of at least 0, got {name}={value!r}.")
        return settings
