"""Makes a `Call` an operation of JAX. Under a trace it runs as a callback, on XLA's own buffers and stream."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

from gpukde.autograd.call import SECOND_DERIVATIVES, Call, split
from gpukde.interop.containers import read
from gpukde.interop.libraries import from_protocol

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError as error:
    raise ImportError(
        f"gpukde cannot be traced by JAX {jax.__version__}, which has no buffer callbacks. Upgrade it."
    ) from error

Arrays = Sequence[jax.Array]
_DLPACK_CPU = 1


_C = ctypes.CDLL("ucrtbase" if os.name == "nt" else None)


def _float_mode() -> ctypes.Array:
    _C.fegetenv(mode := (ctypes.c_uint64 * 16)())
    return mode


_USUAL_MODE = _float_mode()


@contextmanager
def _with_subnormals() -> Iterator[None]:
    """XLA's threads flush subnormal numbers to zero. The engine needs them, as would any thread that it starts."""
    before = _float_mode()
    _C.fesetenv(_USUAL_MODE)
    try:
        yield
    finally:
        _C.fesetenv(before)


@_with_subnormals()
def _callback(call: Call, context: Any, outs: Sequence[Any], *buffers: Any) -> None:
    if outs[0].__dlpack_device__()[0] == _DLPACK_CPU:
        call.run([np.asarray(buffer) for buffer in buffers], [np.asarray(out) for out in outs])
        return

    def viewed(buffer: Any) -> Any:
        # A buffer's own interface does not name the stream on which it is still being written.
        interface = {**buffer.__cuda_array_interface__, "version": 3, "stream": context.stream or 1}
        return from_protocol(SimpleNamespace(__cuda_array_interface__=interface), "an array")

    arrays = [read(viewed(buffer), "an array") for buffer in buffers]
    on_stream = [array._replace(view=array.view and array.view._replace(stream=context.stream)) for array in arrays]
    call.run(on_stream, [viewed(out) for out in outs])


def _staged(call: Call, *arrays: jax.Array) -> Arrays:
    def each(*arrays: jax.Array) -> Arrays:
        results = [jax.ShapeDtypeStruct(shape, jnp.result_type(float)) for shape in call.shapes(arrays)]
        return buffer_callback(partial(_callback, call), results, vmap_method="sequential")(*arrays)

    def batch(size: int, batched: Sequence[bool], *arrays: jax.Array) -> tuple[Arrays, list[bool]]:
        axes = tuple(0 if is_batched else None for is_batched in batched)
        results = _staged(call, *arrays) if call.takes_batch(batched) else jax.vmap(each, axes)(*arrays)
        return results, [True] * len(results)

    staged = custom_vmap(each)
    staged.def_vmap(batch)
    return staged(*arrays)


def _refuse_derivative(*_: Any) -> None:
    raise NotImplementedError(SECOND_DERIVATIVES)


def _apply(call: Call, *arrays: jax.Array) -> Arrays:
    if not any(isinstance(array, jax.core.Tracer) for array in arrays):
        return [jnp.asarray(result) for result in call.run(arrays)]
    final = jax.custom_jvp(lambda *arrays: _staged(call, *arrays))
    final.defjvp(_refuse_derivative)
    return final(*arrays)


def evaluate(arguments: dict[str, Any]) -> jax.Array:
    call, given = split(arguments, jax.Array)

    def forward(*primals: Any) -> tuple[jax.Array, Any]:
        arrays = [primal.value for primal in primals]
        wanted = tuple(name for name, primal in zip(call.names, primals, strict=True) if primal.perturbed)
        results = _apply(call.forward(wanted, arrays), *arrays)
        # Only arrays can be kept for the backward pass, but the keys of a dictionary come along.
        return results[0], {wanted: (arrays, results)}

    def backward(kept: Any, upstream: Any) -> tuple[jax.Array | None, ...]:
        ((wanted, (arrays, results)),) = kept.items()
        if not wanted or isinstance(upstream, jax.custom_derivatives.SymbolicZero):
            return (None,) * len(arrays)
        found = dict(zip(wanted, _apply(call.backward(wanted), *arrays, *results, upstream), strict=True))
        return tuple(found[n].astype(a.dtype) if n in found else None for n, a in zip(call.names, arrays, strict=True))

    density = jax.custom_vjp(lambda *arrays: _apply(call, *arrays)[0])
    density.defvjp(forward, backward, symbolic_zeros=True)
    # NumPy has no bfloat16.
    return density(*(array.astype(np.float32) if array.dtype.itemsize < 4 else array for array in given))
