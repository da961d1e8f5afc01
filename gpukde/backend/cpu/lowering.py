"""The `Vector` type, the processor's instructions, and the parts from which intrinsics build LLVM code."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import models, register_model

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
AVX512 = "+avx512dq" in _FEATURES
INSTRUCTIONS = "AVX-512" if AVX512 else "AVX2" if "+avx2" in _FEATURES else "generic vectors"
REGISTER_BITS = 512 if AVX512 else 256
# Bytes of targets that the pair loop holds at once: four such vectors fill half of the registers.
GROUP_BYTES = 256 if AVX512 else 64

INT32, INT64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(INT32, lanes)(None))


def constant(like: Any, value: float) -> Any:
    return like.type([like.type.element(value)] * like.type.count)


def lanes_of(builder: Any, first: Any, second: Any, start: int, count: int) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, count)(list(range(start, start + count))))


def call(builder: Any, name: str, *args: Any) -> Any:
    kind = args[0].type
    signature = ir.FunctionType(kind, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def call_math(builder: Any, name: str, *args: Any) -> Any:
    kind = args[0].type
    suffix = f"v{kind.count}{kind.element.intrinsic_name}" if isinstance(kind, ir.VectorType) else kind.intrinsic_name
    return call(builder, f"llvm.{name}.{suffix}", *args)


def common_type(*kinds: Any) -> Any:
    return next((kind for kind in kinds if isinstance(kind, Vector)), kinds[0])


def operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    common = common_type(*kinds)
    if not isinstance(common, Vector):
        return [context.cast(builder, value, kind, common) for kind, value in zip(kinds, values, strict=True)]
    return [
        value if kind == common else broadcast(builder, context.cast(builder, value, kind, common.dtype), common.lanes)
        for kind, value in zip(kinds, values, strict=True)
    ]


def lanewise(emit: Callable[..., Any], result: Any = None) -> Callable[..., Any]:
    """The typing and code of an intrinsic that is `emit(builder, *operands)`."""

    def typed(*kinds: Any) -> Any:
        def code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder, *operands(context, builder, signature.args, args))

        return (result or common_type(*kinds))(*kinds), code

    return typed


def _pick(symbol: str, builder: Any, a: Any, b: Any) -> Any:
    compare = builder.icmp_signed if isinstance(a.type, ir.IntType) else builder.fcmp_ordered
    return builder.select(compare(symbol, a, b), a, b)


emit_larger, emit_smaller = partial(_pick, ">"), partial(_pick, "<")
