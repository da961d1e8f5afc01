"""Powers of two on vectors, by the fastest means that the processor has.

An exponent is rounded to a *step*, such as an eighth, by adding a large number, which leaves the count of steps in the
lowest bits. Those give a power from a table, and a short polynomial gives that of the rest.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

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

# For 32 and 64 bits: the steps in a unit, which are as many as registers can look up, and the polynomial's degree.
_STEPS, _DEGREES = {
    "AVX-512": ({32: 32, 64: 16}, {32: 2, 64: 6}),
    "AVX2": ({32: 8, 64: 8}, {32: 3, 64: 7}),
}.get(INSTRUCTIONS, ({32: 1, 64: 1}, {32: 6, 64: 11}))
_MANTISSA, _LEAST_EXPONENT = {32: 23, 64: 52}, {32: -125, 64: -1021}
# What `add_term` takes. A tile's total of the largest terms still fits float32.
LEAST_TERM, LARGEST_TERM, LARGEST_OFFSET = -124, 100, 2**16


def _bits(x: Any) -> int:
    return 32 if x.type.element == ir.FloatType() else 64


def _integers(builder: Any, x: Any) -> Any:
    return builder.bitcast(x, ir.VectorType(ir.IntType(_bits(x)), x.type.count))


def _rounder(x: Any) -> Any:
    return constant(x, 1.5 * 2 ** _MANTISSA[_bits(x)] / _STEPS[_bits(x)])


def _fit(powers: Sequence[int], middle: float, width: float, moved: float = 0) -> list[float]:
    """The coefficients of those powers of x + `moved` that give 2^x over an interval, from its Chebyshev nodes."""
    nodes = moved + middle + width / 2 * np.cos(np.pi * (np.arange(len(powers)) + 0.5) / len(powers))
    return np.linalg.solve(nodes[:, None] ** powers, np.exp2(nodes - moved)).tolist()


@cache
def _polynomial(bits: int) -> list[float]:
    """2^x within half a step."""
    return _fit(range(_DEGREES[bits], -1, -1), 0, 1 / _STEPS[bits])


def _by_register(emit: Callable[..., Any], builder: Any, *vectors: Any) -> Any:
    """A register at a time, or the steps of a long vector would each go through memory."""
    half = vectors[0].type.count // 2
    if half * _bits(vectors[0]) < REGISTER_BITS:
        return emit(builder, *vectors)
    low, high = (_by_register(emit, builder, *(lanes_of(builder, x, x, at, half) for x in vectors)) for at in (0, half))
    return lanes_of(builder, low, high, 0, 2 * half)


def _horner(builder: Any, x: Any, coefficients: list[float], value: Any = None) -> Any:
    """A polynomial, highest power first. A `value` goes before the coefficients."""
    if value is None:
        value, coefficients = constant(x, coefficients[0]), coefficients[1:]
    for coefficient in coefficients:
        value = call_math(builder, "fmuladd", value, x, constant(x, coefficient))
    return value


def _look_up(builder: Any, table: Any, index: Any) -> Any:
    """The integers of a NumPy `table` that the lowest bits of each lane pick."""

    def entries(values: Any) -> Any:
        element = ir.IntType(8 * values.itemsize)
        return ir.VectorType(element, len(values))([element(value) for value in values.tolist()])

    if len(table) == 1:
        return constant(index, int(table[0]))
    if AVX512:
        low, high = map(entries, np.split(table, 2))
        return call(builder, f"llvm.x86.avx512.vpermi2var.{'d' if table.itemsize == 4 else 'q'}.512", low, index, high)
    if table.itemsize == 4:
        return call(builder, "llvm.x86.avx2.permd", entries(table), index)
    # AVX2 moves only 32-bit words across a register.
    words = builder.bitcast(index, ir.VectorType(INT32, 8))
    words = builder.shuffle_vector(words, words, entries(np.arange(8, dtype=np.int32) & 6))
    low, high = (_look_up(builder, table.view(np.int32)[half::2], words) for half in range(2))
    return builder.bitcast(
        builder.shuffle_vector(low, high, entries(np.array([0, 9, 2, 11, 4, 13, 6, 15], np.int32))), index.type
    )


def _power(builder: Any, rounded: Any) -> Any:
    """2 to the steps in the lowest bits, which must give a normal number."""
    bits, index = _bits(rounded), _integers(builder, rounded)
    steps, shift = np.arange(_STEPS[bits]), _MANTISSA[bits] - int(math.log2(_STEPS[bits]))
    # Shifting the index into the exponent drags its fraction along, which the table takes out again.
    table = np.exp2(steps / len(steps)).astype(f"f{bits // 8}").view(f"i{bits // 8}") - (steps << shift)
    entry = _look_up(builder, table.astype(f"i{bits // 8}"), index)
    return builder.bitcast(builder.add(entry, builder.shl(index, constant(index, shift))), rounded.type)


def _exp2_by_scaling(builder: Any, x: Any, degree: int) -> tuple[Any, Any]:
    """Two factors of 2^x: a sixteenth power from a table, and a short polynomial for the rest.

    The AVX-512 instructions for this have no generic operation that maps to them.
    """
    lanes, bits = x.type.count, _bits(x)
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
    return power, _horner(builder, rest, _fit(range(degree, -1, -1), 1 / 32, 1 / 16))


def _exp2(builder: Any, x: Any, total: Any = None) -> Any:
    bits = _bits(x)
    x = emit_larger(builder, x, constant(x, _LEAST_EXPONENT[bits]))
    if AVX512:
        factors = _exp2_by_scaling(builder, x, 6 if bits == 64 else 3 if total is None else 2)
    else:
        x, rounder = emit_smaller(builder, x, constant(x, 100 if bits == 32 else 1000)), _rounder(x)
        rounded = builder.fadd(x, rounder)
        rest = builder.fsub(x, builder.fsub(rounded, rounder))
        factors = _power(builder, rounded), _horner(builder, rest, _polynomial(bits))
    return builder.fmul(*factors) if total is None else call_math(builder, "fmuladd", *factors, total)


@intrinsic
def exp2(_: Any, x: Any) -> Any:
    """2^x. Never subnormal, which would be slow: tiny results and NaN give about the least normal number.

    Results over 2^100 in float32, or 2^1000 in float64, may come back as that.
    """
    return lanewise(partial(_by_register, _exp2))(x)


@intrinsic
def add_exp2(_: Any, x: Any, total: Any) -> Any:
    """`exp2(x) + total`, for inner loops. The exponential may be off by ten roundings."""
    return lanewise(partial(_by_register, _exp2))(x, total)


@cache
def _depressed_polynomial(bits: int) -> tuple[float, float, list[float]]:
    """c, a and p for which 2^x is c p(x + a) within half a step, where p's first coefficients, 1 and 0, are left out.

    That saves a multiply-add. It costs little accuracy, because a is the multiple of a step nearest to 1 / ln 2.
    """
    degree, steps = _DEGREES[bits], _STEPS[bits]
    centre = round(steps / math.log(2)) / steps
    first, *others = _fit([degree, *range(degree - 2, -1, -1)], 0, 1 / steps, centre)
    return first, centre, [each / first for each in others]


def _add_term(builder: Any, x: Any, offset: Any, total: Any) -> Any:
    _, centre, series = _depressed_polynomial(_bits(x))
    # The offset rides on the rounder, so it costs the loop nothing.
    rounder = builder.fadd(offset, _rounder(x))
    rounded = builder.fadd(x, rounder)
    rest = builder.fsub(x, builder.fsub(rounded, builder.fadd(rounder, constant(x, centre))))
    return call_math(builder, "fmuladd", _power(builder, rounded), _horner(builder, rest, series, rest), total)


def _term_factor(builder: Any, offset: Any) -> Any:
    rest = builder.fsub(offset, builder.fsub(builder.fadd(offset, _rounder(offset)), _rounder(offset)))
    return _horner(builder, rest, [c * _depressed_polynomial(_bits(rest))[0] for c in _polynomial(_bits(rest))])


@intrinsic
def add_term(_: Any, x: Any, offset: Any, total: Any) -> Any:
    """Add 2^(x + offset), over `term_factor(offset)`. This is the fastest exponential.

    It tests nothing: x + offset must be from LEAST_TERM to LARGEST_TERM, and the offset within LARGEST_OFFSET.
    With the factor, a term may be off by ten roundings.
    """
    return lanewise(partial(_by_register, _add_term))(x, offset, total)


@intrinsic
def term_factor(_: Any, offset: Any) -> Any:
    return lanewise(_term_factor)(offset)
