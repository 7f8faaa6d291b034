"""SIMD vectors as Numba values, in portable LLVM IR.

LLVM splits a vector that is wider than the processor's registers, so the same code is correct everywhere.
Where a function takes several vectors, any but the first may be a scalar, which is broadcast to every lane.
"""

import math
import operator
import platform
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import DTypeLike

from knnkit.utils.arrays import Array

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512bw" in _FEATURES else 8  # 32-bit lanes in a register.
CACHE_LINE_BYTES = 64
_HAS_VNNI = ("+avx512vnni" if LANES == 16 else "+avxvnni") in _FEATURES.split(",")
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_I1, _I8, _I16, _I32, _I64 = (ir.IntType(bit_count) for bit_count in (1, 8, 16, 32, 64))

type Values = Sequence[ir.Value]
type Emitter = Callable[..., ir.Value]  # Takes an IR builder and vectors, and returns the result.
type Intrinsic = tuple[Signature, Callable[..., ir.Value]] | None  # None rejects the argument types.


def make_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return zeros that start on a cache line, so that no vector load spans two lines."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(byte_count + CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % CACHE_LINE_BYTES)


class Vector(types.Type):
    """The Numba type of `lane_count` values of `dtype`."""

    def __init__(self, dtype: types.Type, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        lane_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane_type, vector.lane_count))


def _emit_address(
    context: BaseContext, builder: ir.IRBuilder, array_type: types.Array, values: Values, vector: Vector
) -> ir.Value:
    """Return a pointer to the vector at flat offset `values[1]` of the array `values[0]`."""
    array = context.make_array(array_type)(context, builder, values[0])
    offset = values[1]
    if context.enable_boundscheck:
        for lane in (0, vector.lane_count - 1):
            cgutils.do_boundscheck(context, builder, builder.add(offset, offset.type(lane)), array.nitems)
    return builder.bitcast(builder.gep(array.data, [offset]), context.get_value_type(vector).as_pointer())


def _emit_shuffle(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: Sequence[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, lane_count: int) -> ir.Value:
    undefined = ir.VectorType(scalar.type, lane_count)(ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, _I32(0))
    return _emit_shuffle(builder, first_lane, undefined, [0] * lane_count)


def _make_generator(emit: Emitter) -> Callable[..., ir.Value]:
    """Return Numba's code generator for `emit`. It broadcasts the scalar arguments first."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        vector = signature.args[0]
        operands = []
        for value_type, value in zip(signature.args, values, strict=True):
            if not isinstance(value_type, Vector):
                scalar = context.cast(builder, value, value_type, vector.dtype)
                value = _emit_broadcast(builder, scalar, vector.lane_count)
            operands.append(value)
        return emit(builder, *operands)

    return generate


def _emit_llvm_call(
    builder: ir.IRBuilder, name: str, result_type: ir.Type, *vectors: ir.Value, fastmath: Sequence[str] = ()
) -> ir.Value:
    vector_type = vectors[0].type
    suffix = f"v{vector_type.count}{vector_type.element.intrinsic_name}"
    function_type = ir.FunctionType(result_type, [vector_type] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}.{suffix}")
    return builder.call(function, vectors, fastmath=fastmath)


def _emit_comparison(builder: ir.IRBuilder, relation: str, a: ir.Value, b: ir.Value) -> ir.Value:
    compare = builder.icmp_signed if isinstance(a.type.element, ir.IntType) else builder.fcmp_ordered
    return compare(relation, a, b)


def _make_select_emitter(relation: str) -> Emitter:
    return lambda builder, a, b: builder.select(_emit_comparison(builder, relation, a, b), a, b)


def _make_mask_emitter(relation: str) -> Emitter:
    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        bits = builder.bitcast(_emit_comparison(builder, relation, a, b), ir.IntType(a.type.count))
        return builder.zext(bits, _I64)

    return emit


def _register_binary_operator(operation: Callable, emit: Emitter, result_type: types.Type = None) -> None:
    def infer_type(a: types.Type, b: types.Type) -> types.Type | None:
        return (result_type or a) if isinstance(a, Vector) else None

    type_callable(operation)(lambda context: infer_type)
    lower_builtin(operation, Vector, types.Any)(_make_generator(emit))


# Arithmetic is for float lanes. A comparison returns an integer mask with one bit for each lane.
_register_binary_operator(operator.add, ir.IRBuilder.fadd)
_register_binary_operator(operator.sub, ir.IRBuilder.fsub)
_register_binary_operator(operator.mul, ir.IRBuilder.fmul)
_register_binary_operator(operator.lt, _make_mask_emitter("<"), types.int64)
_register_binary_operator(operator.le, _make_mask_emitter("<="), types.int64)
_register_binary_operator(operator.ge, _make_mask_emitter(">="), types.int64)
type_callable(abs)(lambda context: lambda a: a if isinstance(a, Vector) else None)
lower_builtin(abs, Vector)(_make_generator(lambda builder, a: _emit_llvm_call(builder, "fabs", a.type, a)))


@intrinsic(prefer_literal=True)
def load(
    typing_context: Context, array: types.Array, offset: types.Type, lane_count: types.Type
) -> Intrinsic:
    """Read `lane_count` (a constant) values from a flat `offset` of a C-ordered array."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    vector = Vector(array.dtype, lane_count.literal_value)

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        return builder.load(_emit_address(context, builder, array, values, vector), align=1)

    return vector(array, types.intp, lane_count), generate


@intrinsic
def store(typing_context: Context, array: types.Array, offset: types.Type, vector: Vector) -> Intrinsic:
    """Write a vector to a flat `offset` of a C-ordered array."""
    if array.dtype != vector.dtype:
        return None

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        builder.store(values[2], _emit_address(context, builder, array, values, vector), align=1)
        return context.get_dummy_value()

    return types.void(array, types.intp, vector), generate


@intrinsic
def prefetch(typing_context: Context, array: types.Array, offset: types.Type) -> Intrinsic:
    """Start to read the cache line at a flat `offset` of a C-ordered array. It may be out of bounds."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Values
    ) -> ir.Value:
        data = context.make_array(array)(context, builder, values[0]).data
        address = builder.bitcast(builder.gep(data, [values[1]]), _I8.as_pointer())
        function_type = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, _I32(0), _I32(3), _I32(1)])  # For reading, all levels, data.
        return context.get_dummy_value()

    return types.void(array, types.intp), generate


@intrinsic
def extract_lane(typing_context: Context, vector: Vector, lane: types.Type) -> Intrinsic:
    """Return the value in one lane."""
    signature = vector.dtype(vector, types.intp)
    return signature, lambda context, builder, signature, values: builder.extract_element(*values)


@intrinsic
def zeros_like(typing_context: Context, vector: Vector) -> Intrinsic:
    """Return a vector of zeros of the same type."""
    return vector(vector), _make_generator(lambda builder, a: a.type(None))


@intrinsic
def minimum(typing_context: Context, a: Vector, b: types.Type) -> Intrinsic:
    """Return the lanewise minimum."""
    return a(a, b), _make_generator(_make_select_emitter("<"))


@intrinsic
def maximum(typing_context: Context, a: Vector, b: types.Type) -> Intrinsic:
    """Return the lanewise maximum."""
    return a(a, b), _make_generator(_make_select_emitter(">"))


@intrinsic
def reduce_min(typing_context: Context, vector: Vector) -> Intrinsic:
    """Return the minimum of the float lanes."""

    def emit(builder: ir.IRBuilder, a: ir.Value) -> ir.Value:
        return _emit_llvm_call(builder, "vector.reduce.fmin", a.type.element, a, fastmath=("nnan", "nsz"))

    return vector.dtype(vector), _make_generator(emit)


@intrinsic
def subtract_from_folded_max(typing_context: Context, vector: Vector, value: types.Type) -> Intrinsic:
    """Return the lanewise maximum of the two halves of an integer vector, minus `value`."""
    half_count = vector.lane_count // 2

    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        lower_half = _emit_shuffle(builder, a, a, range(half_count))
        upper_half = _emit_shuffle(builder, a, a, range(half_count, 2 * half_count))
        maxima = _make_select_emitter(">")(builder, lower_half, upper_half)
        return builder.sub(maxima, _emit_shuffle(builder, b, b, range(half_count)))

    return Vector(vector.dtype, half_count)(vector, value), _make_generator(emit)


@intrinsic
def shift_lanes_up(typing_context: Context, vector: Vector, first: types.Type) -> Intrinsic:
    """Return the vector with each value moved to the next lane, and `first` in lane 0."""

    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        return _emit_shuffle(builder, a, b, [a.type.count, *range(a.type.count - 1)])

    return vector(vector, first), _make_generator(emit)


@intrinsic
def add_adjacent_lanes(typing_context: Context, a: Vector, b: Vector) -> Intrinsic:
    """Return the sums of lanes 0 and 1, 2 and 3, and so on: first those of float `a`, then those of `b`."""

    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        even = _emit_shuffle(builder, a, b, range(0, 2 * a.type.count, 2))
        odd = _emit_shuffle(builder, a, b, range(1, 2 * a.type.count, 2))
        return builder.fadd(even, odd)

    return a(a, b), _make_generator(emit)


@intrinsic
def add_product(typing_context: Context, total: Vector, a: types.Type, b: types.Type) -> Intrinsic:
    """Return `total + a * b` on float lanes."""

    def emit(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
        return _emit_llvm_call(builder, "fmuladd", a.type, a, b, total)

    return total(total, a, b), _make_generator(emit)


def _emit_int16_view(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    return builder.bitcast(vector, ir.VectorType(_I16, 2 * vector.type.count))


def _emit_vnni_pair_products(builder: ir.IRBuilder, *vectors: ir.Value) -> ir.Value:
    vector_type = vectors[0].type
    lane_count = vector_type.count
    if lane_count > LANES:
        halves = []
        for lanes in (range(lane_count // 2), range(lane_count // 2, lane_count)):
            operands = [_emit_shuffle(builder, vector, vector, lanes) for vector in vectors]
            halves.append(_emit_vnni_pair_products(builder, *operands))
        return _emit_shuffle(builder, halves[0], halves[1], range(lane_count))
    # The saturating form, because on Intel LLVM splits the plain form in two, which halves the speed.
    name = f"llvm.x86.avx512.vpdpwssds.{32 * lane_count}"
    function_type = ir.FunctionType(vector_type, [vector_type] * 3)
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), vectors)


def _emit_x86_pair_products(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Multiply, then add even and odd lanes. LLVM turns this pattern into pmaddwd."""
    wide_type = ir.VectorType(_I32, 2 * a.type.count)
    products = builder.mul(*(builder.sext(_emit_int16_view(builder, vector), wide_type) for vector in (a, b)))
    even = _emit_shuffle(builder, products, products, range(0, wide_type.count, 2))
    odd = _emit_shuffle(builder, products, products, range(1, wide_type.count, 2))
    return builder.add(total, builder.add(even, odd))


def _emit_split_pair_products(builder: ir.IRBuilder, total: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Split even and odd lanes, then multiply. On Arm, LLVM turns this pattern into smlal."""
    views = [_emit_int16_view(builder, vector) for vector in (a, b)]
    for parity in (0, 1):
        lanes = range(parity, 2 * a.type.count, 2)
        factors = [builder.sext(_emit_shuffle(builder, view, view, lanes), a.type) for view in views]
        total = builder.add(total, builder.mul(*factors))
    return total


@intrinsic
def add_pair_products(typing_context: Context, total: Vector, a: types.Type, b: types.Type) -> Intrinsic:
    """Return `total + a0 * b0 + a1 * b1`, where each int32 lane of `a` and `b` holds two int16 values.

    The result must fit in int32.
    """
    emit: Emitter = _emit_split_pair_products
    if _IS_X86:
        emit = _emit_vnni_pair_products if _HAS_VNNI else _emit_x86_pair_products
    return total(total, a, b), _make_generator(emit)


@intrinsic
def subtract_pairs_abs(typing_context: Context, a: Vector, b: types.Type) -> Intrinsic:
    """Return `|a0 - b0|` and `|a1 - b1|`, where each int32 lane holds two int16 values."""

    def emit(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
        differences = builder.sub(_emit_int16_view(builder, a), _emit_int16_view(builder, b))
        zeros = differences.type(None)
        is_negative = builder.icmp_signed("<", differences, zeros)
        return builder.bitcast(
            builder.select(is_negative, builder.sub(zeros, differences), differences), a.type
        )

    return a(a, b), _make_generator(emit)


@intrinsic
def find_lowest_bit(typing_context: Context, mask: types.Type) -> Intrinsic:
    """Return the index of the lowest set bit of a nonzero mask."""
    signature = types.int64(types.int64)
    return signature, lambda context, builder, signature, values: builder.cttz(values[0], _I1(1))


@intrinsic
def count_bits(typing_context: Context, word: types.Type) -> Intrinsic:
    """Return the number of set bits."""
    return types.int64(types.uint64), lambda context, builder, signature, values: builder.ctpop(values[0])


def vectorize_lanes(function: Callable) -> Callable:
    """Turn an `inlined` function of scalars into one of vectors. Other arguments are broadcast.

    The result is a loop over the lanes that LLVM must vectorize at full width, so `function` may branch.
    """

    @intrinsic
    def apply(typing_context: Context, *argument_types: types.Type) -> Intrinsic:
        vectors = {index: value for index, value in enumerate(argument_types) if isinstance(value, Vector)}
        lane_count = next(iter(vectors.values())).lane_count
        scalar_types = tuple(
            value.dtype if isinstance(value, Vector) else types.unliteral(value) for value in argument_types
        )
        callee = typing_context.resolve_value_type(function)
        scalar_signature = typing_context.resolve_function_type(callee, scalar_types, {})
        result_type = Vector(scalar_signature.return_type, lane_count)

        def generate(
            context: BaseContext, builder: ir.IRBuilder, signature: Signature, packed_values: Values
        ) -> ir.Value:
            def emit_lane_address(variable: ir.Value, lane: ir.Value) -> ir.Value:
                first_lane = builder.bitcast(variable, variable.allocated_type.element.as_pointer())
                return builder.gep(first_lane, [lane])

            values = cgutils.unpack_tuple(builder, packed_values[0])
            variables = {index: cgutils.alloca_once_value(builder, values[index]) for index in vectors}
            result = cgutils.alloca_once(builder, context.get_value_type(result_type))
            with cgutils.for_range(builder, _I64(lane_count)) as loop:
                for index, variable in variables.items():
                    values[index] = builder.load(emit_lane_address(variable, loop.index))
                lane_result = context.get_function(callee, scalar_signature)(builder, values)
                builder.store(lane_result, emit_lane_address(result, loop.index))
                last_block = builder.block
            last_block.terminator.set_metadata("llvm.loop", _make_loop_hints(builder.module, lane_count))
            return builder.load(result)

        return result_type(types.StarArgTuple.from_types(argument_types)), generate

    return apply


def _make_loop_hints(module: ir.Module, lane_count: int) -> ir.MDValue:
    hints = [["llvm.loop.vectorize.width", _I32(lane_count)], ["llvm.loop.unroll.disable"]]
    node = ir.MDValue(module, [module.add_metadata(hint) for hint in hints], name=str(len(module.metadata)))
    node.operands = (node, *node.operands)  # LLVM requires loop metadata to start with a self-reference.
    return node
