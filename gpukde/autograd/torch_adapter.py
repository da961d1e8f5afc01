"""Makes a `Call` an operation of PyTorch: a `Function`, or under torch.compile the operator gpukde::evaluate.

The operator alone would not do: torch.func.grad refuses it, and a data frame or a sparse matrix cannot pass through it.
"""

import ast
import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gpukde.autograd import leaves
from gpukde.autograd.call import SECOND_DERIVATIVES, Call, split
from gpukde.interop.grid import Grid
from gpukde.model.bandwidth import Bandwidth

if torch.__version__ < "2.8":
    raise ImportError(f"gpukde needs PyTorch 2.8 for gradients, not {torch.__version__}. Upgrade it, or call detach().")

Tensors = Sequence[torch.Tensor]
Apply = Callable[[Call, Tensors], Tensors]


def _kinds(call: Call, tensors: Tensors) -> list[dict[str, Any]]:
    """The device and the type of each result."""
    named = dict(zip(call.names, tensors, strict=False))
    if call.wanted:
        return [{"device": named[name].device, "dtype": named[name].dtype} for name in call.wanted]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    return [{"device": device, "dtype": torch.float32 if device.type == "mps" else torch.float64}] * (1 + call.ahead)


def _run(call: Call, tensors: Tensors) -> list[torch.Tensor]:
    results = call.run([tensor.detach() for tensor in tensors])
    return [torch.as_tensor(result, **kind) for result, kind in zip(results, _kinds(call, tensors), strict=True)]


def _save(ctx: Any, call: Call, tensors: Tensors, results: Tensors) -> None:
    ctx.call = call
    if not call.wanted:
        # With a copy kept, the caller may change the values in place.
        ctx.save_for_backward(*tensors, results[0].detach().clone(), *results[1:])


def _backward(apply: Apply, ctx: Any, needed: Sequence[bool], upstream: torch.Tensor) -> list[torch.Tensor | None]:
    if ctx.call.wanted:
        raise NotImplementedError(SECOND_DERIVATIVES)
    names = ctx.call.names
    call = ctx.call.backward(tuple(name for name, need in zip(names, needed, strict=True) if need))
    found = iter(apply(call, [*ctx.saved_tensors, upstream]))
    return [next(found) if need else None for need in needed]


def _map(apply: Apply, size: int, axes: Sequence[int | None], call: Call, tensors: Tensors) -> list[torch.Tensor]:
    """The results for a batch of that `size`, which lies along those axes of the tensors, stacked along the first."""
    moved = [tensor if axis is None else tensor.movedim(axis, 0) for tensor, axis in zip(tensors, axes, strict=True)]
    batched = [axis is not None for axis in axes]
    if call.takes_batch(batched):
        return list(apply(call, moved))
    if size == 0:
        raise ValueError("vmap over gpukde.evaluate needs a batch that is not empty, unless it is over grid alone.")
    each = (
        apply(call, [t[k] if is_batched else t for t, is_batched in zip(moved, batched, strict=True)])
        for k in range(size)
    )
    return [torch.stack(results) for results in zip(*each, strict=True)]


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[torch.Tensor, ...]:
        return tuple(_run(inputs[0].call, inputs[1:]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensors) -> None:
        _save(ctx, inputs[0].call, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, *_backward(_eager, ctx, ctx.needs_input_grad[1:], upstream[0])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise NotImplementedError(
            SECOND_DERIVATIVES
            if ctx.call.wanted
            else "gpukde.evaluate has no forward-mode derivatives, nor second derivatives. Use backward() or jacrev."
        )

    @staticmethod
    def vmap(info: Any, axes: tuple, leaf: "_Leaf", *tensors: torch.Tensor) -> tuple[tuple[torch.Tensor, ...], int]:
        return tuple(_map(_eager, info.batch_size, axes[1:], leaf.call, tensors)), 0


# PyTorch inspects this at every call, which without the attribute takes a twentieth of a small one.
_Evaluate.forward.__signature__ = inspect.signature(_Evaluate.forward)  # type: ignore[attr-defined]


class _Leaf:
    """Keeps PyTorch's transforms from taking a call apart as a tuple."""

    def __init__(self, call: Call) -> None:
        self.call = call


def _eager(call: Call, tensors: Tensors) -> Tensors:
    return _Evaluate.apply(_Leaf(call), *tensors)


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Call:
    return Call(*ast.literal_eval(re.sub(r"\binf\b", "1e999", text)))


@torch.library.custom_op("gpukde::evaluate", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def operator(call: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """`call` is the text of a tuple with the fields of a `Call`."""
    return _run(_parse(call), tensors)


@operator.register_fake
def _fake(text: str, tensors: Tensors) -> list[torch.Tensor]:
    call = _parse(text)
    return [torch.empty(shape, **kind) for shape, kind in zip(call.shapes(tensors), _kinds(call, tensors), strict=True)]


def _compiled(call: Call, tensors: Tensors) -> Tensors:
    return operator(repr((call.constants, call.names, call.wanted, call.ahead)), list(tensors))


@operator.register_vmap
def _vmap(info: Any, axes: tuple, text: str, tensors: Tensors) -> tuple[list[torch.Tensor], list[int]]:
    results = _map(_compiled, info.batch_size, axes[1], _parse(text), tensors)
    return results, [0] * len(results)


operator.register_autograd(
    lambda ctx, upstream: (None, _backward(_compiled, ctx, ctx.needs_input_grad[1], upstream[0])),
    setup_context=lambda ctx, inputs, output: _save(ctx, _parse(inputs[0]), inputs[1], output),
)


def _fixed(value: Any) -> Any:
    """With its numbers as they are now. The compiler would keep some of them symbolic, and those have no text."""
    # This takes a second to import, which only those who compile should pay.
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, dict):
        return {key: _fixed(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)([_fixed(item) for item in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _traced(call: Call, tensors: Tensors) -> Tensors:
    """Through the operator, which takes only tensors and literals. Anything else breaks the graph."""
    constants, names, more = {}, list(call.names), []
    for name, value in call.constants.items():
        if isinstance(value, Bandwidth):
            value = value.std if value.tilt is None else value.covariance
        if isinstance(value, Grid):
            names += ["axis"] * len(value.axes)
            more += [torch.as_tensor(axis.copy()) for axis in value.axes]
        elif isinstance(value, np.ndarray):
            names.append(name)
            more.append(torch.as_tensor(value))
        elif all(leaf is None or isinstance(leaf, (str, int, float)) for leaf in leaves(value)):
            constants[name] = _fixed(value)
        else:
            return torch.compiler.disable(_eager)(call, tensors)
    return _compiled(Call(constants, tuple(names), (), call.ahead), [*tensors, *more])


def evaluate(arguments: dict[str, Any]) -> torch.Tensor:
    call, tensors = split(arguments, torch.Tensor)
    wanted = tuple(name for name, tensor in zip(call.names, tensors, strict=True) if tensor.requires_grad)
    if wanted and torch.is_grad_enabled():
        call = call.forward(wanted, tensors)
    return (_traced if torch.compiler.is_compiling() else _eager)(call, tensors)[0]
