"""Running sums over sorted 1-D points, for one side of a kernel at sorted targets.

A target's side holds the points before its entry in `cuts`. A negative `scale` means the mirrored side, whose arrays
come reversed. Each running sum is a value and its remainder, and only ever grows, so nothing cancels at the rim.
"""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import FAR, HEADROOM
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.profiles import rim
from gpukde.backend.cpu.rows import two_sum
from gpukde.backend.records import Profile


@inline
def _grow(moments: NDArray, k: int, gain: float) -> None:
    moments[0, k], error = two_sum(moments[0, k], gain)
    moments[1, k] += error


@inline
def _add_point(moments: NDArray, weight: float, depth: float) -> None:
    for k in range(moments.shape[1]):
        _grow(moments, k, weight)
        weight *= depth


@inline
def _gain(moments: NDArray, binomials: NDArray, k: int, step: float) -> float:
    """What moment k gains if every depth grows by `step`."""
    gain = 0.0
    for j in range(k):
        gain = (gain + binomials[k, j] * (moments[0, j] + moments[1, j])) * step
    return gain


@inline
def _within(profile: Profile, distance: float) -> bool:
    return distance * distance < rim(profile)


@kernel
def sweep_compact(
    x: NDArray,
    w: NDArray,
    targets: NDArray,
    cuts: NDArray,
    scale: float,
    profile: Profile,
    series: NDArray,
    binomials: NDArray,
    sums: NDArray,
) -> None:
    """Sum a polynomial `series` in a point's depth, which is its distance inside the rim.

    Targets go in runs whose sides all hold one pivot. Points from the pivot on enter as a run goes forward, and those
    before it as the run goes back, so none ever has to leave a sum.
    """
    way = 1 if scale > 0 else -1
    x, w, targets, sums = x[::way], w[::way], targets[::way], sums[::way]
    moments, first = np.empty((2, len(series))), 0
    while first < len(targets):
        pivot = high = low = cuts[first]
        last = first
        moments[:] = 0
        while last < len(targets):
            value = 0.0
            if cuts[last] > pivot:
                distance = (targets[last] - x[pivot]) * scale
                if not _within(profile, distance):
                    break
                while high < cuts[last]:
                    _add_point(moments, w[high] if len(w) else 1.0, (x[high] - x[pivot]) * scale)
                    high += 1
                for k in range(len(series)):
                    if series[k]:
                        value += series[k] * (
                            moments[0, k] + moments[1, k] + _gain(moments, binomials, k, 1 - distance)
                        )
            sums[last] = value
            last += 1
        moments[:] = 0
        for target in range(last - 1, first - 1, -1):
            if low < pivot:
                step = (targets[target + 1] - targets[target]) * scale
                for k in range(len(series) - 1, 0, -1):
                    _grow(moments, k, _gain(moments, binomials, k, step))
            while low and _within(profile, (targets[target] - x[low - 1]) * scale):
                low -= 1
                _add_point(moments, w[low] if len(w) else 1.0, 1 - (targets[target] - x[low]) * scale)
            value = 0.0
            for k in range(len(series)):
                value += series[k] * (moments[0, k] + moments[1, k])
            sums[target] += value
        first = last


@kernel
def sweep_exponential(
    x: NDArray, w: NDArray, targets: NDArray, cuts: NDArray, scale: float, sums: NDArray, shifts: NDArray
) -> None:
    """Sum 2^-distance at an anchor that follows the points. A target's shift is its distance from that anchor."""
    way = 1 if scale > 0 else -1
    x, w, targets, sums, shifts = x[::way], w[::way], targets[::way], sums[::way], shifts[::way]
    total, remainder, anchor, high = 0.0, 0.0, x[0], 0
    for target in range(len(targets)):
        while high < cuts[target]:
            ahead = (x[high] - anchor) * scale
            if ahead > HEADROOM:
                total, remainder, anchor, ahead = (total + remainder) * np.exp2(-ahead), 0.0, x[high], 0.0
            total, error = two_sum(total, np.exp2(ahead) * (w[high] if len(w) else 1.0))
            remainder += error
            high += 1
        shift = (targets[target] - anchor) * scale
        sums[target], shifts[target] = (total + remainder, shift) if high and shift < FAR else (0.0, 0.0)
