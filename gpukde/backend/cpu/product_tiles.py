"""The innermost step of a matrix product on the CPU: ROWS sources against one panel of targets, all in registers.

A *word* is what one lane multiplies at once: a float, two int16 or four int8. A source is a row of words. A panel is
a row of GROUP_BYTES for each word, with one target in each lane, after one more row from which the sums start.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpukde.backend.cpu.lowering import (
    _FEATURES,
    GROUP_BYTES,
    INSTRUCTIONS,
    INT32,
    INT64,
    REGISTER_BITS,
    broadcast,
    call,
    call_math,
)

# With its panel, this many sources fill three quarters of the registers with sums.
ROWS = 6
HAS_INT16 = INSTRUCTIONS in ("AVX-512", "AVX2")
HAS_INT8 = HAS_INT16 and ("+avx512vnni" if REGISTER_BITS == 512 else "+avxvnni") in _FEATURES


def _multiply_add(builder: Any, dtype: Any, targets: Any, source: Any, total: Any) -> Any:
    if isinstance(dtype, types.Float):
        return call_math(builder, "fmuladd", targets, source, total)
    if HAS_INT8:
        # Of its bytes, the first are unsigned.
        name = "vpdpbusd" if dtype == types.int8 else "vpdpwssd"
        return call(builder, f"llvm.x86.avx512.{name}.{REGISTER_BITS}", total, source, targets)
    halves = ir.VectorType(ir.IntType(16), REGISTER_BITS // 16)
    name = "llvm.x86.avx512.pmaddw.d.512" if REGISTER_BITS == 512 else "llvm.x86.avx2.pmadd.wd"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(total.type, [halves, halves]), name)
    return builder.add(total, builder.call(function, [builder.bitcast(part, halves) for part in (targets, source)]))


@intrinsic
def multiply(
    _: Any, panels: Any, panel: Any, own_first: Any, sources: Any, row: Any, first: Any, count: Any, out: Any, add: Any
) -> Any:
    """Multiply `count` words, from each side's first on. Put the sums in `out`, as (ROWS, lanes), or `add` them."""

    def code(context: Any, builder: Any, _: Any, args: Any) -> None:
        real = context.get_value_type(out.dtype)
        word, lanes = real if isinstance(panels.dtype, types.Float) else INT32, REGISTER_BITS // out.dtype.bitwidth
        register, width = ir.VectorType(word, lanes), 8 * GROUP_BYTES // REGISTER_BITS

        def start_of(array: Any, value: Any, index: Any, kind: Any) -> Any:
            made = context.make_array(array)(context, builder, value)
            offset = builder.mul(index, builder.extract_value(made.strides, 0))
            return builder.bitcast(
                builder.gep(builder.bitcast(made.data, cgutils.voidptr_t), [offset]), kind.as_pointer()
            )

        def panel_row(index: Any) -> list[Any]:
            at = builder.mul(index, INT64(width))
            return [builder.load(builder.gep(targets, [builder.add(at, INT64(k))]), align=4) for k in range(width)]

        targets = start_of(panels, args[0], args[1], register)
        rows = [start_of(sources, args[3], builder.add(args[4], INT64(k)), word) for k in range(ROWS)]
        starts = panel_row(INT64(0)) if panels.dtype == types.int8 else [register(None)] * width
        sums = [[cgutils.alloca_once_value(builder, start) for start in starts] for _ in rows]
        with cgutils.for_range(builder, args[6]) as loop:
            column = panel_row(builder.add(loop.index, builder.add(args[2], INT64(1))))
            position = builder.add(loop.index, args[5])
            for pointer, totals in zip(rows, sums, strict=True):
                source = broadcast(builder, builder.load(builder.gep(pointer, [position]), align=4), lanes)
                for some, total in zip(column, totals, strict=True):
                    builder.store(_multiply_add(builder, panels.dtype, some, source, builder.load(total)), total)
        reals = ir.VectorType(real, lanes)
        values = [builder.load(total) for totals in sums for total in totals]
        values = values if word == real else [builder.sitofp(value, reals) for value in values]
        places = [builder.gep(start_of(out, args[7], INT64(0), reals), [INT64(k)]) for k in range(len(values))]
        with builder.if_else(args[8]) as (adding, setting):
            with adding:
                for value, place in zip(values, places, strict=True):
                    builder.store(builder.fadd(value, builder.load(place, align=4)), place, align=4)
            with setting:
                for value, place in zip(values, places, strict=True):
                    builder.store(value, place, align=4)

    index = types.int64
    return types.void(panels, index, index, sources, index, index, index, out, types.boolean), code
