"""SIMD vectors for Numba kernels.

A `Vector` is a generic LLVM vector that may span several registers, so one loop serves AVX-512, AVX2 and
Arm. Arithmetic takes vectors and scalars alike. Comparisons give an integer with one bit for each lane.
Loads and stores index an array's flat memory and check no bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from gpukde.backend.constants import TILE, exp2_polynomial

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_AVX512 = "+avx512dq" in _FEATURES
INSTRUCTIONS = "AVX-512" if _AVX512 else "AVX2" if "+avx2" in _FEATURES else "generic vectors"
# Bytes of targets that the pair loop holds at once: four such vectors fill half of the registers.
GROUP_BYTES = 256 if _AVX512 else 64

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, lanes)(None))


def _constant(like: Any, value: float) -> Any:
    return like.type([like.type.element(value)] * like.type.count)


def _lanes_of(builder: Any, first: Any, second: Any, start: int, count: int) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_INT32, count)(list(range(start, start + count))))


def _call(builder: Any, name: str, *args: Any) -> Any:
    kind = args[0].type
    signature = ir.FunctionType(kind, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _math(builder: Any, name: str, *args: Any) -> Any:
    kind = args[0].type
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name
    return _call(builder, f"llvm.{name}.{suffix}", *args)


def _common(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), kinds[0])


def _operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    common = _common(*kinds)
    if not isinstance(common, Vector):
        return [context.cast(builder, value, kind, common) for kind, value in zip(kinds, values, strict=True)]
    return [
        value if kind == common else _broadcast(builder, context.cast(builder, value, kind, common.dtype), common.lanes)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _lanewise(emit: Callable[..., Any], result: Any = None) -> Callable[..., Any]:
    """The typing and code of an intrinsic that is `emit(builder, *operands)`."""

    def typed(*kinds: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder, *_operands(context, builder, signature.args, args))

        return (result or _common(*kinds))(*kinds), code

    return typed


def _define_operator(symbol: Any, emit: Callable[..., Any], result: Any = None) -> None:
    @type_callable(symbol)
    def _(context: Any) -> Any:
        return lambda a, b: (result or _common(a, b)) if isinstance(_common(a, b), Vector) else None

    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(symbol, *kinds)(_lanewise(emit, result)(types.float64, types.float64)[1])


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered(symbol, a, b), ir.IntType(a.type.count))
        return builder.zext(bits, _INT64)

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


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """The maximum; `b` where either is NaN."""
    return _lanewise(_larger)(a, b)


@intrinsic
def smaller(_: Any, a: Any, b: Any) -> Any:
    """The minimum; `b` where either is NaN."""
    return _lanewise(_smaller)(a, b)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c, fused where the processor can."""
    return _lanewise(lambda builder, *args: _math(builder, "fmuladd", *args))(a, b, c)


@intrinsic
def product_error(_: Any, a: Any, b: Any, product: Any) -> Any:
    """Exactly a b - product."""
    return _lanewise(lambda builder, a, b, c: _math(builder, "fma", a, b, builder.fneg(c)))(a, b, product)


@intrinsic
def sqrt(_: Any, a: Any) -> Any:
    return _lanewise(lambda builder, a: _math(builder, "sqrt", a))(a)


@intrinsic
def floor(_: Any, a: Any) -> Any:
    return _lanewise(lambda builder, a: _math(builder, "floor", a))(a)


@intrinsic
def magnitude(_: Any, a: Any) -> Any:
    return _lanewise(lambda builder, a: _math(builder, "fabs", a))(a)


@intrinsic
def splat(_: Any, like: Any, value: Any) -> Any:
    """`value` in every lane of a vector like `like`."""
    return _lanewise(lambda builder, like, value: value)(like, value)


def _horner(builder: Any, x: Any, coefficients: list[float]) -> Any:
    value = _constant(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = _math(builder, "fmuladd", value, x, _constant(x, coefficient))
    return value


def _exp2_by_bits(builder: Any, x: Any, bits: int) -> Any:
    mantissa = np.finfo(f"float{bits}").nmant
    x = _smaller(builder, x, _constant(x, 100 if bits == 32 else 1000))
    # Adding this rounds x to an integer, and leaves that integer in the lowest bits.
    rounder = _constant(x, 1.5 * 2**mantissa)
    rounded = builder.fadd(x, rounder)
    value = _horner(
        builder, builder.fsub(x, builder.fsub(rounded, rounder)), exp2_polynomial(5 if bits == 32 else 10, -0.5)
    )
    integers = ir.VectorType(ir.IntType(bits), x.type.count)
    exponent = builder.bitcast(rounded, integers)
    exponent = builder.shl(exponent, _constant(exponent, mantissa))
    return builder.bitcast(builder.add(builder.bitcast(value, integers), exponent), x.type)


def _exp2_by_table(builder: Any, x: Any, bits: int, degree: int) -> tuple[Any, Any]:
    """Two factors of 2^x: a sixteenth power from a table, and a short polynomial for the rest.

    The AVX-512 instructions for this have no generic operation that maps to them.
    """
    lanes = x.type.count
    if lanes * bits > 512:
        halves = [_lanes_of(builder, x, x, at, lanes // 2) for at in (0, lanes // 2)]
        low, high = (_exp2_by_table(builder, half, bits, degree) for half in halves)
        return _lanes_of(builder, low[0], high[0], 0, lanes), _lanes_of(builder, low[1], high[1], 0, lanes)
    name, round_down = "llvm.x86.avx512.{}." + ("ps" if bits == 32 else "pd") + ".512", 9
    unmasked = x, ir.IntType(lanes)(-1), _INT32(4)
    # Adding this leaves the number of sixteenths in the lowest bits.
    rounded = _call(
        builder,
        name.format("add"),
        x,
        _constant(x, 1.5 * 2 ** (np.finfo(f"f{bits // 8}").nmant - 4)),
        _INT32(round_down),
    )
    index = builder.bitcast(rounded, ir.VectorType(ir.IntType(bits), lanes))
    table = [x.type([x.type.element(2 ** ((first + k) / 16)) for k in range(lanes)]) for first in range(0, 16, lanes)]
    permute = "llvm.x86.avx512.permvar.sf.512" if bits == 32 else name.format("vpermi2var")
    power = _call(
        builder, name.format("mask.scalef"), _call(builder, permute, table[0], index, *table[1:]), x, *unmasked
    )
    rest = _call(builder, name.format("mask.reduce"), x, _INT32(4 << 4 | round_down), *unmasked)
    return power, _horner(builder, rest, exp2_polynomial(degree, 0, 1 / 16))


def _exp2_by_avx2(builder: Any, x: Any) -> tuple[Any, Any]:
    """The same in float32, with eighths."""
    lanes = x.type.count
    if lanes > 8:
        low, high = (_exp2_by_avx2(builder, _lanes_of(builder, x, x, at, lanes // 2)) for at in (0, lanes // 2))
        return _lanes_of(builder, low[0], high[0], 0, lanes), _lanes_of(builder, low[1], high[1], 0, lanes)
    x, rounder, integers = _smaller(builder, x, _constant(x, 100)), _constant(x, 1.5 * 2**20), ir.VectorType(_INT32, 8)
    rounded = builder.fadd(x, rounder)
    index = builder.bitcast(rounded, integers)
    # Shifting the index into the exponent drags its eighths along, which the table takes out again.
    entries = np.exp2(np.arange(8) / 8).astype(np.float32).view(np.int32) - (np.arange(8) << 20)
    table = builder.bitcast(integers([_INT32(int(entry)) for entry in entries]), x.type)
    power = builder.bitcast(_call(builder, "llvm.x86.avx2.permps", table, index), integers)
    power = builder.bitcast(builder.add(power, builder.shl(index, _constant(index, 20))), x.type)
    return power, _horner(builder, builder.fsub(x, builder.fsub(rounded, rounder)), exp2_polynomial(3, -1 / 16, 1 / 8))


def _exp2(builder: Any, x: Any, total: Any = None, rough: bool = False) -> Any:
    bits = 32 if x.type.element == ir.FloatType() else 64
    x = _larger(builder, x, _constant(x, np.finfo(f"float{bits}").minexp + 1))
    if _AVX512:
        factors = _exp2_by_table(builder, x, bits, 6 if bits == 64 else 2 if rough else 3)
    elif INSTRUCTIONS == "AVX2" and bits == 32:
        factors = _exp2_by_avx2(builder, x)
    else:
        value = _exp2_by_bits(builder, x, bits)
        return value if total is None else builder.fadd(value, total)
    return builder.fmul(*factors) if total is None else _math(builder, "fmuladd", *factors, total)


@intrinsic
def exp2(_: Any, x: Any) -> Any:
    """2^x. Never subnormal, which would be slow: tiny results and NaN give about the least normal number.

    Results over 2^100 in float32, or 2^1000 in float64, may come back as that.
    """
    return _lanewise(_exp2)(x)


@intrinsic
def add_exp2(_: Any, x: Any, total: Any) -> Any:
    """`exp2(x) + total`, for inner loops. The exponential may be off by ten roundings."""
    return _lanewise(lambda builder, x, total: _exp2(builder, x, total, rough=True))(x, total)


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """`a` in the lanes whose bit is set, `b` in the others."""
    common = _common(a, b)

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.trunc(args[0], ir.IntType(common.lanes))
        chosen = builder.bitcast(bits, ir.VectorType(ir.IntType(1), common.lanes))
        return builder.select(chosen, *_operands(context, builder, signature.args[1:], args[1:]))

    return common(types.int64, a, b), code


def _reduction(combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, x: Any) -> Any:
        count = x.type.count
        if count == 1:
            return builder.extract_element(x, _INT32(0))
        if count % 2:
            return combine(
                builder,
                emit(builder, _lanes_of(builder, x, x, 1, count - 1)),
                builder.extract_element(x, _INT32(0)),
            )
        return emit(builder, combine(builder, *(_lanes_of(builder, x, x, at, count // 2) for at in (0, count // 2))))

    return intrinsic(lambda _, x: _lanewise(emit, x.dtype)(x))


sum_lanes, largest_lane, smallest_lane = map(_reduction, (ir.IRBuilder.fadd, _larger, _smaller))


def _pointer(context: Any, builder: Any, array: Any, value: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array)(context, builder, value).data, [index])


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
def load_columns(_: Any, array: Any, row: Any, pattern: Any) -> Any:
    """TILE rows of as many columns as the tuple `pattern` has items, as one vector for each column."""
    d = len(pattern)
    signature, load = _load(array, TILE * d)
    columns = types.UniTuple(Vector(array.dtype, TILE), d)

    def code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        rows = load(context, builder, signature, [args[0], builder.mul(args[1], _INT64(d))])
        picks = [ir.VectorType(_INT32, TILE)(list(range(k, TILE * d, d))) for k in range(d)]
        return context.make_tuple(builder, columns, [builder.shuffle_vector(rows, rows, pick) for pick in picks])

    return columns(array, types.intp, pattern), code


load_group = loader(lambda itemsize: GROUP_BYTES // itemsize)
load_tile = loader(lambda itemsize: TILE)


@intrinsic
def at(_: Any, array: Any, index: Any) -> Any:
    """One element, without the test for a negative index."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, array, *args))

    return array.dtype(array, types.intp), code


@intrinsic
def put(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write one element, without the test for a negative index."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _pointer(context, builder, array, args[0], args[1]))

    return types.void(array, types.intp, array.dtype), code


def _convert(builder: Any, x: Any, dtype: Any) -> Any:
    if dtype == types.int32:
        return builder.fptosi(x, ir.VectorType(_INT32, x.type.count))
    kind = ir.VectorType(ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType(), x.type.count)
    return x if kind == x.type else (builder.fptrunc if dtype.bitwidth == 32 else builder.fpext)(x, kind)


def _caster(dtype: Any) -> Any:
    return intrinsic(lambda _, x: _lanewise(lambda builder, x: _convert(builder, x, dtype), Vector(dtype, x.lanes))(x))


narrowed, widened = _caster(types.float32), _caster(types.float64)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector, rounded to the array's type."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value = _convert(builder, args[2], array.dtype)
        pointer = _pointer(context, builder, array, args[0], args[1])
        builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)

    return types.void(array, types.intp, vector), code


@intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def lowest_bit(_: Any, mask: Any) -> Any:
    """The position of the lowest set bit; 64 for zero."""

    def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), code
