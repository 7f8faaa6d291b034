"""The bounds that let the search skip rows, for each geometry of metric.

Rows are found by their *partial distance* from the query: the sum of a tree metric's terms over the selected
columns. They are ranked by their *key*, which includes the candidate column. Under an additive metric both
are the metric's own sum, which avoids `finish`. Under any other metric, the key is the distance.
"""

from typing import NamedTuple

import numpy as np
from numba import types
from numba.core.typing import Context
from numba.extending import intrinsic

from knnkit.kernels.jit import inlined
from knnkit.kernels.metrics import METRICS, Metric, Sums, add_sums
from knnkit.kernels.simd import Intrinsic, vectorize_lanes
from knnkit.kernels.ties import RELATIVE_TOLERANCE
from knnkit.utils.arrays import Floats

ADDITIVE, SPHERE, PATTERN, UNKNOWN = range(4)
_KINDS = {"l2": ADDITIVE, "l1": ADDITIVE, "equality": ADDITIVE, "sphere": SPHERE, "pattern": PATTERN}
# A row with one value this many times larger than the others is parallel to that column's axis.
_MAX_VALUE_RATIO = 1e30


class MetricBounds(NamedTuple):
    """The values that kernels need to turn keys into distances and bounds."""

    column_count: float  # The selected columns and one candidate.
    absolute_tolerance: float


def get_tree_metric(metric: Metric) -> Metric:
    """Return the metric whose terms give the partial distances."""
    return metric if _classify_geometry(metric) == ADDITIVE else METRICS["euclidean"]


def _classify_geometry(metric: Metric) -> int:
    return _KINDS.get(metric.geometry or "", UNKNOWN)


@intrinsic
def get_kind(typing_context: Context, metric_type: types.Type) -> Intrinsic:
    """Return a metric's kind of geometry as a constant, so that the code of the other kinds is dropped."""
    kind = _classify_geometry(metric_type.get_definition())
    return types.int64(metric_type), lambda context, *_: context.get_constant(types.int64, kind)


def normalize_columns(metric: Metric, columns: Floats, selected_columns: Floats) -> Floats:
    """Return `columns`, of shape (n_columns, n_samples), as `compute_radius` assumes. No distance changes.

    On the sphere, each row gets norm 1 in `selected_columns`, unless it is 0 there.
    """
    kind = _classify_geometry(metric)
    if kind == PATTERN:
        return (columns != 0).astype(float)
    if kind != SPHERE:
        return columns
    max_magnitudes = np.abs(selected_columns).max(axis=0, initial=0)
    with np.errstate(all="ignore"):
        scaled = columns / max_magnitudes / np.sqrt(((selected_columns / max_magnitudes) ** 2).sum(axis=0))
    return np.where(max_magnitudes > 0, scaled.clip(-_MAX_VALUE_RATIO, _MAX_VALUE_RATIO), np.sign(columns))


@vectorize_lanes
@inlined
def compute_key(
    metric: Metric, bounds: MetricBounds, partial_sums: Sums, query_value: float, value: float
) -> float:
    """Return the key of a slot from its sums over the selected columns."""
    sums = add_sums(partial_sums, metric.terms(query_value, value))
    return sums[0] if get_kind(metric) == ADDITIVE else metric.finish(sums, bounds.column_count)


@inlined
def convert_key_to_distance(metric: Metric, bounds: MetricBounds, key: float) -> float:
    return metric.finish((key, 0.0, 0.0), bounds.column_count) if get_kind(metric) == ADDITIVE else key


@vectorize_lanes
@inlined
def add_tie_tolerance(bounds: MetricBounds, key: float) -> float:
    """Return a key above all that tie with `key`, with a margin for squaring and rounding."""
    return key * (1 + 10 * RELATIVE_TOLERANCE) + (2 * bounds.absolute_tolerance + 1e-300)


@vectorize_lanes
@inlined
def compute_radius(metric: Metric, key: float, query_value: float, query_norm: float) -> float:
    """Return a partial distance above that of every row whose key is below `key`.

    `query_norm` is the query's partial distance from the origin.
    """
    if get_kind(metric) == ADDITIVE or key < 0:
        return key
    if get_kind(metric) == UNKNOWN or key >= 1:
        return np.inf
    if get_kind(metric) == PATTERN:  # The distance is at least partial / (query_norm + partial + 1).
        return key * (query_norm + 1) / (1 - key)
    # The candidate shrinks the sine of an angle by no more than it lengthens the query.
    squared_sine = key * (2 - key) * (1 + query_value * query_value)
    return 2 * squared_sine / (2 - squared_sine) if squared_sine < 1 and query_norm > 0 else np.inf
