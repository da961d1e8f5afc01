"""Powers of two on vectors, by the fastest means that the processor has."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from gpukde.backend.constants import exp2_polynomial
from gpukde.backend.cpu.lowering import (
    AVX512,
    INSTRUCTIONS,
    INT32,
    REGISTER_BITS,
    call,
    call_math,
    constant,
    emit_larger,
    emit_smaller,
    lanes_of,
    lanewise,
)


def _horner(builder: Any, x: Any, coefficients: list[float]) -> Any:
    value = constant(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = call_math(builder, "fmuladd", value, x, constant(x, coefficient))
    return value


def _exp2_by_bits(builder: Any, x: Any, bits: int) -> Any:
    mantissa = np.finfo(f"float{bits}").nmant
    x = emit_smaller(builder, x, constant(x, 100 if bits == 32 else 1000))
    # Adding this rounds x to an integer, and leaves that integer in the lowest bits.
    rounder = constant(x, 1.5 * 2**mantissa)
    rounded = builder.fadd(x, rounder)
    value = _horner(
        builder, builder.fsub(x, builder.fsub(rounded, rounder)), exp2_polynomial(5 if bits == 32 else 10, -0.5)
    )
    integers = ir.VectorType(ir.IntType(bits), x.type.count)
    exponent = builder.bitcast(rounded, integers)
    exponent = builder.shl(exponent, constant(exponent, mantissa))
    return builder.bitcast(builder.add(builder.bitcast(value, integers), exponent), x.type)


def _exp2_by_table(builder: Any, x: Any, bits: int, degree: int) -> tuple[Any, Any]:
    """Two factors of 2^x: a sixteenth power from a table, and a short polynomial for the rest.

    The AVX-512 instructions for this have no generic operation that maps to them.
    """
    lanes = x.type.count
    name, round_down = "llvm.x86.avx512.{}." + ("ps" if bits == 32 else "pd") + ".512", 9
    unmasked = x, ir.IntType(lanes)(-1), INT32(4)
    # Adding this leaves the number of sixteenths in the lowest bits.
    rounded = call(
        builder,
        name.format("add"),
        x,
        constant(x, 1.5 * 2 ** (np.finfo(f"f{bits // 8}").nmant - 4)),
        INT32(round_down),
    )
    index = builder.bitcast(rounded, ir.VectorType(ir.IntType(bits), lanes))
    table = [x.type([x.type.element(2 ** ((first + k) / 16)) for k in range(lanes)]) for first in range(0, 16, lanes)]
    permute = "llvm.x86.avx512.permvar.sf.512" if bits == 32 else name.format("vpermi2var")
    power = call(builder, name.format("mask.scalef"), call(builder, permute, table[0], index, *table[1:]), x, *unmasked)
    rest = call(builder, name.format("mask.reduce"), x, INT32(4 << 4 | round_down), *unmasked)
    return power, _horner(builder, rest, exp2_polynomial(degree, 0, 1 / 16))


def _exp2_by_avx2(builder: Any, x: Any) -> tuple[Any, Any]:
    """The same in float32, with eighths."""
    x, rounder, integers = emit_smaller(builder, x, constant(x, 100)), constant(x, 1.5 * 2**20), ir.VectorType(INT32, 8)
    rounded = builder.fadd(x, rounder)
    index = builder.bitcast(rounded, integers)
    # Shifting the index into the exponent drags its eighths along, which the table takes out again.
    entries = np.exp2(np.arange(8) / 8).astype(np.float32).view(np.int32) - (np.arange(8) << 20)
    table = builder.bitcast(integers([INT32(int(entry)) for entry in entries]), x.type)
    power = builder.bitcast(call(builder, "llvm.x86.avx2.permps", table, index), integers)
    power = builder.bitcast(builder.add(power, builder.shl(index, constant(index, 20))), x.type)
    return power, _horner(builder, builder.fsub(x, builder.fsub(rounded, rounder)), exp2_polynomial(3, -1 / 16, 1 / 8))


def _exp2(builder: Any, x: Any, total: Any = None, rough: bool = False) -> Any:
    bits = 32 if x.type.element == ir.FloatType() else 64
    if (lanes := x.type.count) * bits > REGISTER_BITS:
        # A register at a time, or the steps of a long vector would each go through memory.
        def half(start: int) -> Any:
            half_total = None if total is None else lanes_of(builder, total, total, start, lanes // 2)
            return _exp2(builder, lanes_of(builder, x, x, start, lanes // 2), half_total, rough)

        return lanes_of(builder, half(0), half(lanes // 2), 0, lanes)
    x = emit_larger(builder, x, constant(x, np.finfo(f"float{bits}").minexp + 1))
    if AVX512:
        factors = _exp2_by_table(builder, x, bits, 6 if bits == 64 else 2 if rough else 3)
    elif INSTRUCTIONS == "AVX2" and bits == 32:
        factors = _exp2_by_avx2(builder, x)
    else:
        value = _exp2_by_bits(builder, x, bits)
        return value if total is None else builder.fadd(value, total)
    return builder.fmul(*factors) if total is None else call_math(builder, "fmuladd", *factors, total)


@intrinsic
def exp2(_: Any, x: Any) -> Any:
    """2^x. Never subnormal, which would be slow: tiny results and NaN give about the least normal number.

    Results over 2^100 in float32, or 2^1000 in float64, may come back as that.
    """
    return lanewise(_exp2)(x)


@intrinsic
def add_exp2(_: Any, x: Any, total: Any) -> Any:
    """`exp2(x) + total`, for inner loops. The exponential may be off by ten roundings."""
    return lanewise(lambda builder, x, total: _exp2(builder, x, total, rough=True))(x, total)
