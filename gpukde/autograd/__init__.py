"""Automatic differentiation of `evaluate`. A framework's adapter is imported when one of its arrays first needs it."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def leaves(value: Any, most: int | None = None) -> list:
    """What lists, tuples and dictionaries hold, however deep, in at `most` so many items of each."""
    if isinstance(value, (list, tuple, dict)):
        items = list(value.values()) if isinstance(value, dict) else value
        return [leaf for item in items[:most] for leaf in leaves(item, most)]
    return [value]


def _torch_tracks(torch: Any, value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    # Inside torch.vmap and the other transforms, tensors are wrapped. An old PyTorch has no way to tell.
    unwrap = getattr(getattr(torch, "func", None), "debug_unwrap", None)
    if value.requires_grad or (unwrap is not None and (torch.compiler.is_compiling() or unwrap(value) is not value)):
        return True
    return torch.autograd.forward_ad.unpack_dual(value).tangent is not None


def differentiable(evaluate: Function) -> Function:
    """Send a call through PyTorch or JAX if that framework tracks one of its arguments.

    torch.compile traces this wrapper, and everything that it calls up to the custom operator.
    """

    @functools.wraps(evaluate)
    def wrapper(points: Any, grid: Any, bw: Any = None, **options: Any) -> Any:
        torch, jax = sys.modules.get("torch"), sys.modules.get("jax.core")
        if torch or jax:
            arguments = {"points": points, "grid": grid, "bw": bw, **options}
            # Long lists are not searched to the end. Reading one fails by itself if it holds a tracked array.
            values = [leaf for value in arguments.values() for leaf in leaves(value, 8)]
            if torch and any(_torch_tracks(torch, value) for value in values):
                from gpukde.autograd import torch_adapter

                return torch_adapter.evaluate(arguments)
            if jax and any(isinstance(value, jax.Tracer) for value in values):
                from gpukde.autograd import jax_adapter

                return jax_adapter.evaluate(arguments)
        return evaluate(points, grid, bw, **options)

    return cast(Function, wrapper)
