"""Finds the roots of many increasing functions at once, with few calls, because each call is a whole job."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

_MOST_STEPS = 400


def solve(
    function: Callable[[NDArray, NDArray], NDArray],
    start: NDArray,
    slope: float,
    limits: tuple[float, float],
    longest_step: tuple[float, float],
    x_tolerance: float,
    tolerance: NDArray | float,
) -> NDArray:
    """Where `function(x, indices)` is within `tolerance` of zero, or passes it, or else the nearer of the `limits`.

    Secant steps start from `slope`, and give way to bisection when they gain too little. Until a root is bracketed,
    a step is at most the first of `longest_step`, which doubles each time, and upwards also at most the second.
    """
    roots, active = np.array(start), np.arange(len(start))
    x, tolerances, stride = roots.copy(), np.broadcast_to(tolerance, start.shape), longest_step[0]
    low, high = np.full(len(x), -np.inf), np.full(len(x), np.inf)
    last_x, last_value = x, high
    for count in range(_MOST_STEPS):
        if not len(active):
            break
        value = function(x, active)
        low, high = np.where(value < 0, x, low), np.where(value < 0, high, x)
        with np.errstate(all="ignore"):
            step = -value / ((value - last_value) / (x - last_x) if count else slope)
            useful = (low < x + step) & (x + step < high) & (np.abs(value) <= np.abs(last_value) / 2)
            middle = low / 2 + high / 2
        open_step = np.where(useful, step, -np.copysign(np.inf, value)).clip(-stride, min(stride, longest_step[1]))
        following = np.where(np.isfinite(middle), np.where(useful, x + step, middle), x + open_step).clip(*limits)
        near = np.abs(value) <= tolerances[active]
        roots[active] = np.where(near & ~useful, x, following)
        going = ~near & (high - low > x_tolerance) & (low < following) & (following < high)
        active, low, high, last_x, last_value, x = (part[going] for part in (active, low, high, x, value, following))
        stride *= 2
    return roots
