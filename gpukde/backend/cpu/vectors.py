"""SIMD vectors for Numba kernels.

A `Vector` is a generic LLVM vector that may span several registers, so one loop serves AVX-512, AVX2 and
Arm. Arithmetic takes vectors and scalars alike. Comparisons give an integer with one bit for each lane.
Loads and caches index an array's flat memory and check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, type_callable

from gpukde.backend.constants import TILE
from gpukde.backend.cpu.lowering import (
    GROUP_BYTES,
    INT32,
    INT64,
    Vector,
    call_math,
    common_type,
    emit_larger,
    emit_smaller,
    lanes_of,
    lanewise,
    operands,
)


def _define_operator(symbol: Any, emit: Callable[..., Any], result: Any = None) -> None:
    @type_callable(symbol)
    def _(context: Any) -> Any:
        return lambda a, b: (result or common_type(a, b)) if isinstance(common_type(a, b), Vector) else None

    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(symbol, *kinds)(lanewise(emit, result)(types.float64, types.float64)[1])


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(symbol, a, b), ir.IntType(a.type.count))
        return builder.zext(bits, INT64)

    return emit


for _symbols, _emit in (
    ((operator.add, operator.iadd), ir.IRBuilder.fadd),
    ((operator.sub, operator.isub), ir.IRBuilder.fsub),
    ((operator.mul, operator.imul), ir.IRBuilder.fmul),
    ((operator.truediv,), ir.IRBuilder.fdiv),
):
    for _symbol in _symbols:
        _define_operator(_symbol, _emit)
_define_operator(operator.lt, _comparison("<"), types.int64)
_define_operator(operator.le, _comparison("<="), types.int64)


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """The maximum, of integers too; `b` where either is NaN."""
    return lanewise(emit_larger)(a, b)


@intrinsic
def smaller(_: Any, a: Any, b: Any) -> Any:
    """The minimum, of integers too; `b` where either is NaN."""
    return lanewise(emit_smaller)(a, b)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c, fused where the processor can."""
    return lanewise(lambda builder, *args: call_math(builder, "fmuladd", *args))(a, b, c)


@intrinsic
def product_error(_: Any, a: Any, b: Any, product: Any) -> Any:
    """Exactly a b - product."""
    return lanewise(lambda builder, a, b, c: call_math(builder, "fma", a, b, builder.fneg(c)))(a, b, product)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return lanewise(lambda builder, a: call_math(builder, "sqrt", a))(a)


@intrinsic
def floor(_: Any, a: Any) -> Any:
    return lanewise(lambda builder, a: call_math(builder, "floor", a))(a)


@intrinsic
def magnitude(_: Any, a: Any) -> Any:
    return lanewise(lambda builder, a: call_math(builder, "fabs", a))(a)


@intrinsic
def splat(_: Any, like: Any, value: Any) -> Any:
    """`value` in every lane of a vector like `like`."""
    return lanewise(lambda builder, like, value: value)(like, value)


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes whose bit is set, `b` in the others."""
    common = common_type(a, b)

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.trunc(args[0], ir.IntType(common.lanes))
        chosen = builder.bitcast(bits, ir.VectorType(ir.IntType(1), common.lanes))
        return builder.select(chosen, *operands(context, builder, signature.args[1:], args[1:]))

    return common(types.int64, a, b), code


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        count = x.type.count
        if count == 1:
            return builder.extract_element(x, INT32(0))
        if count % 2:
            return combine(
                builder,
                emit(builder, lanes_of(builder, x, x, 1, count - 1)),
                builder.extract_element(x, INT32(0)),
            )
        return emit(builder, combine(builder, *(lanes_of(builder, x, x, at, count // 2) for at in (0, count // 2))))

    return intrinsic(lambda _, x: lanewise(emit, x.dtype)(x))


sum_lanes, largest_lane, smallest_lane = map(_reduction, (ir.IRBuilder.fadd, emit_larger, emit_smaller))


def _pointer(context: Any, builder: Any, array: Any, value: Any, index: Any) -> Any:
    is_array = isinstance(array, types.Array)
    return builder.gep(context.data_model_manager[array].get(builder, value, "data") if is_array else value, [index])


@intrinsic
def on_stack(_: Any, count: Any, kind: Any) -> Any:
    """Room for up to about ten thousand numbers, until the kernel returns. Never ask for it in a loop or a helper.

    It is for the loads and stores of this module. `np.empty` would take Numba far longer to compile.
    """

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = builder.alloca(context.get_value_type(kind.dtype), args[0])
        room.align = 64
        return room

    return types.CPointer(kind.dtype)(types.intp, kind), code


def _load(array: Any, lanes: int, *others: Any) -> Any:
    vector = Vector(array.dtype, lanes)

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = _pointer(context, builder, array, args[0], args[1])
        return builder.load(builder.bitcast(pointer, context.get_value_type(vector).as_pointer()), align=4)

    return vector(array, types.intp, *others), code


def loader(lanes: Callable[[int], int]) -> Any:
    """Make `load(array, index)` for vectors of `lanes(itemsize)` lanes."""
    return intrinsic(lambda _, array, index: _load(array, lanes(array.dtype.bitwidth // 8)))


@intrinsic
def load_like(_: Any, array: Any, index: Any, pattern: Any) -> Any:
    """Load as many lanes as the tuple `pattern` has items."""
    return _load(array, len(pattern), pattern)


@intrinsic
def load_square(_: Any, array: Any, pattern: Any) -> Any:
    """A square matrix, with as many rows as the tuple `pattern` has items, as one vector for each row."""
    size = len(pattern)
    signature, load = _load(array, size)
    square = types.UniTuple(signature.return_type, size)

    def code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        rows = [load(context, builder, signature, [args[0], INT64(row * size)]) for row in range(size)]
        return context.make_tuple(builder, square, rows)

    return square(array, pattern), code


def columns_loader(lanes: int) -> Any:
    """Make `load(array, row, pattern)`: so many rows, as a vector for each item of the tuple `pattern`."""

    def typed(_: Any, array: Any, row: Any, pattern: Any) -> Any:
        d = len(pattern)
        signature, load = _load(array, lanes * d)
        columns = types.UniTuple(Vector(array.dtype, lanes), d)

        def code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            rows = load(context, builder, signature, [args[0], builder.mul(args[1], INT64(d))])
            picks = [ir.VectorType(INT32, lanes)(list(range(k, lanes * d, d))) for k in range(d)]
            return context.make_tuple(builder, columns, [builder.shuffle_vector(rows, rows, pick) for pick in picks])

        return columns(array, types.intp, pattern), code

    return intrinsic(typed)


load_columns = columns_loader(TILE)
load_group = loader(lambda itemsize: GROUP_BYTES // itemsize)
load_tile = loader(lambda itemsize: TILE)


@intrinsic
def group_lanes(_: Any, array: Any) -> Any:
    """How many lanes `load_group` takes from this array, as a constant."""
    return types.intp(array), lambda *_: INT64(8 * GROUP_BYTES // array.dtype.bitwidth)


@intrinsic
def at(_: Any, array: Any, index: Any) -> Any:
    """One element, without the test for a negative index."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, array, *args))

    return array.dtype(array, types.intp), code


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start to bring an element into the cache."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        arguments = [_pointer(context, builder, array, *args), INT32(0), INT32(3), INT32(1)]
        arguments[0] = builder.bitcast(arguments[0], cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), arguments)

    return types.void(array, types.intp), code


@intrinsic
def lane_of(_: Any, vector: Any, index: Any) -> Any:
    return vector.dtype(vector, types.intp), lambda context, builder, signature, args: builder.extract_element(*args)


@intrinsic
def put(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write one element, without the test for a negative index."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _pointer(context, builder, array, args[0], args[1]))

    return types.void(array, types.intp, array.dtype), code


def _convert(builder: Any, x: Any, dtype: Any) -> Any:
    if dtype == types.int32:
        return builder.fptosi(x, ir.VectorType(INT32, x.type.count))
    kind = ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), x.type.count)
    return x if kind == x.type else (builder.fptrunc if dtype.bitwidth == 32 else builder.fpext)(x, kind)


def _caster(dtype: Any) -> Any:
    return intrinsic(lambda _, x: lanewise(lambda builder, x: _convert(builder, x, dtype), Vector(dtype, x.lanes))(x))


narrowed, widened = _caster(types.float32), _caster(types.float64)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector, rounded to the array's type."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = _convert(builder, args[2], array.dtype)
        pointer = _pointer(context, builder, array, args[0], args[1])
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)

    return types.void(array, types.intp, vector), code


def _copy(builder: Any, target: Any, source: Any, count: Any, dtype: Any) -> None:
    pointers = [builder.bitcast(pointer, cgutils.voidptr_t) for pointer in (target, source)]
    copy = builder.module.declare_intrinsic("llvm.memcpy", [cgutils.voidptr_t, cgutils.voidptr_t, INT64])
    builder.call(copy, [*pointers, builder.mul(count, INT64(dtype.bitwidth // 8)), ir.IntType(1)(0)])


def bounded_loader(lanes: int) -> Any:
    """Make `load(array, index, count)`, which reads at most `count` elements. Any lanes beyond are zero."""

    def typed(_: Any, array: Any, index: Any, count: Any) -> Any:
        vector = Vector(array.dtype, lanes)

        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind = context.get_value_type(vector)
            room = cgutils.alloca_once(builder, kind)
            source = builder.bitcast(_pointer(context, builder, array, args[0], args[1]), room.type)
            with builder.if_then(is_short := builder.icmp_signed("<", args[2], INT64(lanes)), likely=False):
                builder.store(kind(None), room)
                _copy(builder, room, source, args[2], array.dtype)
            return builder.load(builder.select(is_short, room, source), align=4)

        return vector(array, types.intp, types.intp), code

    return intrinsic(typed)


@intrinsic
def store_first(_: Any, array: Any, index: Any, vector: Any, count: Any) -> Any:
    """`store`, for at most `count` lanes."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = _convert(builder, args[2], array.dtype)
        room = cgutils.alloca_once(builder, value.type)
        target = builder.bitcast(_pointer(context, builder, array, args[0], args[1]), room.type)
        is_short = builder.icmp_signed("<", args[3], INT64(vector.lanes))
        builder.store(value, builder.select(is_short, room, target), align=4)
        with builder.if_then(is_short, likely=False):
            _copy(builder, target, room, args[3], array.dtype)

    return types.void(array, types.intp, vector, types.intp), code


@intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    """The position of the lowest set bit; 64 for zero."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), code
