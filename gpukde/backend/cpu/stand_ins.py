"""What some built-in functions and NumPy's new arrays mean in a kernel.

Numba's versions are long, or are functions that it first compiles for each type. These are a few instructions each.
A new array starts on a line of the cache, and lives until its kernel returns, so make none inside a loop.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.npydecl import parse_dtype
from numba.extending import intrinsic, lower_builtin, models, register_model

from gpukde.backend.cpu.lowering import INT64

_POINTER = cgutils.voidptr_t
_LINE = 64


class _Count(types.SimpleIteratorType):
    """A loop over a range: the address of its next number, its stop and its step."""


class _Range(types.SimpleIterableType):
    """A start, a stop and a step."""


@register_model(_Count)
@register_model(_Range)
class _RangeModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        first = INT64.as_pointer() if isinstance(kind, _Count) else INT64
        super().__init__(manager, kind, ir.LiteralStructType([first, INT64, INT64]))


def _cast_items(context: Any, builder: Any, values: Any, kinds: Any, to: Any) -> list[Any]:
    return [context.cast(builder, builder.extract_value(values, k), kind, to) for k, kind in enumerate(kinds)]


@intrinsic
def _range(_: Any, *kinds: Any) -> Any:
    if not all(isinstance(each, types.Integer) for each in kinds):
        return None
    kind = types.uint64 if set(kinds) == {types.uint64} else types.int64

    def code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        given = [INT64(0)] * (len(kinds) == 1) + _cast_items(context, builder, args[0], kinds, kind)
        return cgutils.make_anonymous_struct(builder, [*given, INT64(1)][:3])

    return _Range(f"range of {kind}", _Count(f"count of {kind}", kind))(types.StarArgTuple(kinds)), code


@lower_builtin("getiter", _Range)
def _start(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    start, *others = cgutils.unpack_tuple(builder, args[0], 3)
    return cgutils.make_anonymous_struct(builder, [cgutils.alloca_once_value(builder, start), *others])


@lower_builtin("iternext", _Count)
def _next(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, stop, step = cgutils.unpack_tuple(builder, args[0], 3)
    number = builder.load(address)
    builder.store(builder.add(number, step, flags=["nsw"]), address)
    under, over = (builder.icmp_signed(symbol, number, stop) for symbol in "<>")
    goes_on = builder.select(builder.icmp_signed("<", step, INT64(0)), over, under)
    return cgutils.make_anonymous_struct(builder, [number, goes_on])


@intrinsic
def _len(_: Any, kind: Any) -> Any:
    def code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        if isinstance(kind, types.BaseTuple):
            return INT64(len(kind))
        return builder.extract_value(args[0], [context.data_model_manager[kind].get_field_position("shape"), 0])

    return types.intp(kind), code


def _extreme(beats: Any) -> Any:
    def typed(typing: Any, *kinds: Any) -> Any:
        common = typing.unify_types(*kinds)

        def code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            best, *others = _cast_items(context, builder, args[0], kinds, common)
            for other in others:
                is_better = context.generic_compare(builder, beats, (common, common), (other, best))
                best = builder.select(is_better, other, best)
            return best

        return (common(types.StarArgTuple(kinds)), code) if common and len(kinds) > 1 else None

    return intrinsic(typed)


@intrinsic
def _int(_: Any, x: Any) -> Any:
    result = x if isinstance(x, types.Integer) else types.intp
    return result(x), lambda context, builder, _, args: context.cast(builder, args[0], x, result)


def _call(builder: Any, name: str, result: Any, argument: Any) -> Any:
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, [argument.type]), name)
    if result == _POINTER:
        function.return_value.add_attribute("noalias")
    return builder.call(function, [argument])


def allow_arrays(builder: Any) -> None:
    """Start the list of a kernel's blocks of memory. Each block begins with the address of the one before."""
    builder.newest_block = cgutils.alloca_once_value(builder, _POINTER(None))


def free_arrays(builder: Any) -> None:
    head, (test, free, done) = builder.newest_block, (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    block = builder.load(head)
    builder.cbranch(cgutils.is_null(builder, block), done, free)
    builder.position_at_end(free)
    builder.store(builder.load(builder.bitcast(block, head.type)), head)
    _call(builder, "PyMem_RawFree", ir.VoidType(), block)
    builder.branch(test)
    builder.position_at_end(done)


def _allocator(fill: int | None) -> Any:
    def typed(_: Any, shape: Any, dtype: Any = None) -> Any:
        kinds = list(shape) if isinstance(shape, types.BaseTuple) else [shape]
        kind = types.Array(parse_dtype(dtype) or types.float64, len(kinds), "C")

        def code(context: Any, builder: Any, _: Any, args: Any) -> Any:
            lengths = cgutils.unpack_tuple(builder, args[0]) if isinstance(shape, types.BaseTuple) else args[:1]
            lengths = [context.cast(builder, *each, types.intp) for each in zip(lengths, kinds, strict=True)]
            element, head = context.get_data_type(kind.dtype), builder.newest_block
            steps = [INT64(context.get_abi_sizeof(element))]
            for length in reversed(lengths):
                steps.insert(0, builder.mul(steps[0], length))
            block = _call(builder, "PyMem_RawMalloc", _POINTER, builder.add(steps[0], INT64(2 * _LINE)))
            with cgutils.if_unlikely(builder, cgutils.is_null(builder, block)):
                context.call_conv.return_user_exc(builder, MemoryError)
            builder.store(builder.load(head), builder.bitcast(block, head.type))
            builder.store(block, head)
            skip = builder.sub(INT64(_LINE), builder.urem(builder.ptrtoint(block, INT64), INT64(_LINE)))
            data = builder.bitcast(builder.gep(block, [skip]), element.as_pointer())
            array = context.make_array(kind)(context, builder)
            context.populate_array(array, data=data, shape=lengths, strides=steps[1:], itemsize=steps[-1], meminfo=None)
            if fill is not None:
                with cgutils.for_range(builder, array.nitems) as loop:
                    builder.store(element(fill), builder.gep(data, [loop.index]))
            return array._getvalue()

        return kind(shape, dtype or types.none), code

    return intrinsic(typed)


TABLE = {
    min: _extreme(operator.lt),
    max: _extreme(operator.gt),
    int: _int,
    range: _range,
    len: _len,
    np.empty: _allocator(None),
    np.zeros: _allocator(0),
    np.ones: _allocator(1),
}
