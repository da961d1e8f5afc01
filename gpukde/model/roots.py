"""Finds the roots of many increasing functions at once, with few calls, because each call is a whole job."""

from collections.abc import Callable

import numpy as np

from gpukde.backend.arrays import Array, namespace

_MOST_STEPS = 400


def solve(
    function: Callable[[Array, Array], Array],
    start: Array,
    slope: float,
    limits: tuple[float, float],
    longest_step: tuple[float, float],
    x_tolerance: float,
    tolerance: Array | float,
) -> Array:
    """Where `function(x, indices)` is within `tolerance` of zero, or passes it, or else the nearer of the `limits`.

    Secant steps start from `slope`, and give way to bisection when they gain too little. Until a root is bracketed,
    a step is at most the first of `longest_step`, which doubles each time, and upwards also at most the second.
    """
    xp = namespace(start)
    roots, active = start.copy(), xp.arange(len(start))
    x, tolerances, stride = start, xp.zeros(len(start)) + tolerance, longest_step[0]
    low, high = xp.full(len(x), -np.inf), xp.full(len(x), np.inf)
    last_x, last_value = x, high
    for count in range(_MOST_STEPS):
        if not len(active):
            break
        value = function(x, active)
        below, size = value < 0, xp.abs(value)
        low, high = xp.where(below, x, low), xp.where(below, high, x)
        with np.errstate(all="ignore"):
            step = -value / ((value - last_value) / (x - last_x) if count else slope)
            secant, middle = x + step, low / 2 + high / 2
            useful = (low < secant) & (secant < high) & (size <= xp.abs(last_value) / 2)
        open_step = xp.where(useful, step, -xp.copysign(np.inf, value)).clip(-stride, min(stride, longest_step[1]))
        following = xp.where(xp.isfinite(middle), xp.where(useful, secant, middle), x + open_step).clip(*limits)
        near = size <= tolerances[active]
        roots[active] = xp.where(near & ~useful, x, following)
        going = xp.flatnonzero(~near & (high - low > x_tolerance) & (low < following) & (following < high))
        active, low, high, last_x, last_value, x = (part[going] for part in (active, low, high, x, value, following))
        stride *= 2
    return roots
