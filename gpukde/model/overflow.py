"""Refuses results that are too large for their type, as densities soon are in hundreds of dimensions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.interop.results import Result

_LARGEST = {name: float(np.finfo(name).max) for name in ("float32", "float64")}


def too_large(what: str, remedy: str = "Pass log=True.") -> str:
    """A message, with a place for the name of the type."""
    return f"{what} is too large for {{}}, as it can be in many dimensions or small units. {remedy}"


DENSITY = too_large("a density", "Pass log=True, or use logpdf.")


def _magnitude(values: NDArray) -> float:
    """The largest, of those that are not NaN."""
    return max(float(np.fmax.reduce(values, None, initial=0)), -float(np.fmin.reduce(values, None, initial=0)))


def in_range(values: NDArray, message: str = DENSITY, dtype: str = "float64") -> NDArray:
    """The values, unless `dtype` cannot hold one."""
    if _magnitude(values) > _LARGEST[dtype]:
        raise ValueError(message.format(dtype))
    return values


def exp_in_range(logs: NDArray, message: str = DENSITY) -> NDArray:
    """A log that is infinite itself, as a balloon estimate's is on tied points, is no overflow."""
    with np.errstate(over="ignore"):
        values = np.exp(logs)
    in_range(values[logs < np.inf], message)
    return values


def fill_in_range(
    result: Result, compute: Callable[[NDArray], object], message: str = DENSITY, poles: bool = False
) -> Any:
    """`Result.fill_on_host`, with the check. With `poles`, infinite values are true ones."""

    def checked(flat: NDArray) -> None:
        # In float32, an overflow would pass for a pole.
        values = np.empty(len(flat)) if poles and flat.dtype != np.float64 else flat
        with np.errstate(over="ignore"):
            compute(values)
        judged = values[values < np.inf] if poles else values
        if _magnitude(judged) > _LARGEST["float32"]:
            in_range(judged, message, result.dtype)
        if values is not flat:
            flat[:] = values

    return result.fill_on_host(checked)
