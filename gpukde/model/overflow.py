"""Refuses results that are too large for their type, as densities soon are in hundreds of dimensions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.protocol import Backend
from gpukde.backend.reductions import extremes
from gpukde.interop.results import Result

_LARGEST = {name: float(np.finfo(name).max) for name in ("float32", "float64")}


def too_large(what: str, remedy: str = "Pass log=True.") -> str:
    """A message, with a place for the name of the type."""
    return f"{what} is too large for {{}}, as it can be in many dimensions or small units. {remedy}"


DENSITY = too_large("a density", "Pass log=True, or use logpdf.")


def _magnitude(values: Array) -> float:
    """The largest, of those that are not NaN."""
    least, largest = extremes(values)
    return max(largest, -least)


def in_range(values: Array, message: str = DENSITY, dtype: str = "float64") -> Array:
    """The values, unless `dtype` cannot hold one."""
    if _magnitude(values) > _LARGEST[dtype]:
        raise ValueError(message.format(dtype))
    return values


def exp_in_range(logs: Array, message: str = DENSITY) -> Array:
    """A log that is infinite itself, as a balloon estimate's is on tied points, is no overflow."""
    xp = namespace(logs)
    with np.errstate(over="ignore"):
        values = xp.exp(logs)
    in_range(xp.where(logs < np.inf, values, 0.0), message)
    return values


def fill_in_range(
    result: Result,
    compute: Callable[[Array], object],
    message: str = DENSITY,
    poles: bool = False,
    gpu: Backend | None = None,
) -> Any:
    """`Result.fill_array`, with the check. With `poles`, infinite values are true ones."""

    def checked(flat: Array) -> None:
        xp = namespace(flat)
        # In float32, an overflow would pass for a pole.
        values = xp.empty(len(flat)) if poles and flat.dtype != np.float64 else flat
        with np.errstate(over="ignore"):
            compute(values)
        judged = xp.where(values < np.inf, values, 0.0) if poles else values
        if _magnitude(judged) > _LARGEST["float32"]:
            in_range(judged, message, result.dtype)
        if values is not flat:
            flat[:] = values

    return result.fill_array(gpu, checked)
