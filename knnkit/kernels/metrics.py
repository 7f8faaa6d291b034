"""The distance metrics. To add one, write its two functions and add a `Metric` to `METRICS`.

A distance is `finish(sums, column_count)` of up to three sums over the columns. `terms(a, b)` returns one
column's term of each sum. All terms must be 0 where `a` and `b` are 0, so that sparse rows can skip that
column. In a kernel, a `Metric` argument has the methods `terms` and `finish`, which compile to inline code.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Literal

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.pythonapi import _UnboxContext
from numba.core.typing import Context
from numba.extending import NativeValue, intrinsic, models, overload_method, register_model, unbox

from knnkit.kernels.jit import inlined

type Sums = tuple[float, float, float]
type RescaledSum = tuple[float, float]  # The largest difference so far, and the sum in that unit.

COSINE_TOLERANCE = 1e-13
MIN_SAFE_SUM = 1e-280  # A smaller sum of powers may have lost terms to underflow.


@dataclass(frozen=True)
class Metric:
    """A distance, and what the search may assume about it.

    `geometry` selects the filter that prunes rows. With None, every distance is computed. If `p` is set,
    `terms` and `finish` take it as a third argument.
    """

    name: str
    terms: Callable[..., Sums]
    finish: Callable[..., float]
    geometry: Literal["l2", "sphere", "l1", "equality", "pattern"] | None = None
    absolute_tolerance: float = 0.0
    p: float | None = None

    @cached_property
    def _numba_type_(self) -> _MetricType:
        return _MetricType(self.name)

    def __reduce__(self) -> tuple[Callable[[str, float], Metric], tuple[str, float]]:
        return get_metric, (self.name, self.p or 2)


@inlined
def _compute_euclidean_terms(a: float, b: float) -> Sums:
    difference = a - b  # Subtract first: expanding the square loses digits far from the origin.
    return difference * difference, 0.0, 0.0


@inlined
def _finish_euclidean(sums: Sums, column_count: float) -> float:
    return math.sqrt(sums[0])


@inlined
def _compute_cosine_terms(a: float, b: float) -> Sums:
    return a * b, a * a, b * b


@inlined
def _finish_cosine(sums: Sums, column_count: float) -> float:
    dot_product, squared_norm_a, squared_norm_b = sums
    if squared_norm_a == 0 or squared_norm_b == 0:
        return 1.0
    distance = 1.0 - dot_product / math.sqrt(squared_norm_a * squared_norm_b)
    return min(distance, 2.0) if distance > COSINE_TOLERANCE else 0.0


@inlined
def _compute_manhattan_terms(a: float, b: float) -> Sums:
    return abs(a - b), 0.0, 0.0


@inlined
def _finish_manhattan(sums: Sums, column_count: float) -> float:
    return sums[0]


@inlined
def _compute_hamming_terms(a: float, b: float) -> Sums:
    return 1.0 if a != b else 0.0, 0.0, 0.0


@inlined
def _finish_hamming(sums: Sums, column_count: float) -> float:
    return sums[0] / column_count


@inlined
def _compute_jaccard_terms(a: float, b: float) -> Sums:
    is_in_one = (a != 0) != (b != 0)
    is_in_union = (a != 0) | (b != 0)
    return 1.0 if is_in_one else 0.0, 1.0 if is_in_union else 0.0, 0.0


@inlined
def _finish_jaccard(sums: Sums, column_count: float) -> float:
    return sums[0] / max(sums[1], 1.0)


@inlined
def _compute_minkowski_terms(a: float, b: float, p: float) -> Sums:
    return abs(a - b) ** p, 0.0, 0.0


@inlined
def _finish_minkowski(sums: Sums, column_count: float, p: float) -> float:
    return sums[0] ** (1.0 / p)


METRICS = {
    metric.name: metric
    for metric in (
        Metric("euclidean", _compute_euclidean_terms, _finish_euclidean, "l2"),
        Metric("cosine", _compute_cosine_terms, _finish_cosine, "sphere", COSINE_TOLERANCE),
        Metric("manhattan", _compute_manhattan_terms, _finish_manhattan, "l1"),
        Metric("hamming", _compute_hamming_terms, _finish_hamming, "equality"),
        Metric("jaccard", _compute_jaccard_terms, _finish_jaccard, "pattern"),
    )
}
_MINKOWSKI = Metric("minkowski", _compute_minkowski_terms, _finish_minkowski, p=2.0)
_ALIASES = {"l1": "manhattan", "l2": "euclidean", "cityblock": "manhattan"}


def get_metric_names() -> list[str]:
    """Return every name that `get_metric` accepts."""
    return [*METRICS, "minkowski", *_ALIASES]


def get_metric(name: str, p: float = 2) -> Metric:
    """Return the metric with this name or alias.

    `p` is the exponent of "minkowski", and also of "euclidean", which is the estimators' default.

    >>> get_metric("minkowski", p=1).name
    'manhattan'
    """
    if not isinstance(name, str) or name not in get_metric_names():
        raise ValueError(f"metric must be one of {', '.join(get_metric_names())}, got metric={name!r}.")
    if isinstance(p, bool) or not isinstance(p, Real) or not float(p) >= 1:
        raise ValueError(f"p must be a number of at least 1, got p={p!r}. Use p=2 for Euclidean distance.")
    if name not in ("euclidean", "minkowski"):
        return METRICS[_ALIASES.get(name, name)]
    if p == 1:
        return METRICS["manhattan"]
    if p == 2:
        return METRICS["euclidean"]
    return replace(_MINKOWSKI, p=float(p))


@inlined
def add_sums(a: Sums, b: Sums) -> Sums:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@inlined
def needs_rescaling(metric: Metric, sums: Sums) -> bool:
    """Return whether a sum of powers of differences may have underflowed or overflowed.

    If so, compute the distance again with `add_rescaled_difference` and `finish_rescaled`.
    """
    return _is_sum_of_powers(metric) and not MIN_SAFE_SUM <= sums[0] < math.inf


@inlined
def add_rescaled_difference(metric: Metric, state: RescaledSum, difference: float) -> RescaledSum:
    """Add one column to a sum that is kept in units of its largest difference. Start from (0.0, 0.0)."""
    unit, total = state
    magnitude = abs(difference)
    if magnitude == 0:
        return state
    if magnitude > unit:
        return magnitude, 1.0 + total * metric.terms(unit / magnitude, 0.0)[0]
    return unit, total + metric.terms(magnitude / unit, 0.0)[0]


@inlined
def finish_rescaled(metric: Metric, state: RescaledSum) -> float:
    """Return the distance from the last result of `add_rescaled_difference`."""
    unit, total = state
    return unit * metric.finish((total, 0.0, 0.0), 1.0)


class _MetricType(types.Type):
    """Each metric is a Numba type, because a function passed as an argument misses the disk cache."""

    def get_definition(self) -> Metric:
        return _MINKOWSKI if self.name == _MINKOWSKI.name else METRICS[self.name]


@register_model(_MetricType)
class _MetricModel(models.PrimitiveModel):
    """At run time a metric is only its `p`, so that all values of `p` share their machine code."""

    def __init__(self, manager: DataModelManager, metric_type: _MetricType) -> None:
        super().__init__(manager, metric_type, ir.DoubleType())


@unbox(_MetricType)
def _unbox_metric(metric_type: _MetricType, metric: ir.Value, context: _UnboxContext) -> NativeValue:
    if metric_type.get_definition().p is None:
        return NativeValue(ir.DoubleType()(0.0))
    p_object = context.pyapi.object_getattr_string(metric, "p")
    p = context.pyapi.float_as_double(p_object)
    context.pyapi.decref(p_object)
    return NativeValue(p)


@intrinsic
def _get_p(typing_context: Context, metric_type: _MetricType) -> tuple[object, Callable[..., ir.Value]]:
    return types.float64(metric_type), lambda context, builder, signature, values: values[0]


@intrinsic
def _is_sum_of_powers(
    typing_context: Context, metric_type: _MetricType
) -> tuple[object, Callable[..., ir.Value]]:
    def generate(context: BaseContext, *_: object) -> ir.Value:
        return context.get_constant(types.boolean, metric_type.name in ("euclidean", "minkowski"))

    return types.boolean(metric_type), generate


def _register_method(name: str) -> None:
    @overload_method(_MetricType, name, jit_options={"forceinline": True}, strict=False)
    def select_implementation(metric: _MetricType, first: types.Type, second: types.Type) -> Callable:
        definition = metric.get_definition()
        function = getattr(definition, name)
        if definition.p is None:
            return lambda metric, first, second: function(first, second)
        return lambda metric, first, second: function(first, second, _get_p(metric))


_register_method("terms")
_register_method("finish")
