"""Turns a kernel's shape and a caller's tolerances into the engine's units."""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import UNITS
from gpukde.backend.records import Budget, Whitening

LEAST_RTOL = 1e-12
# Densities under this come back as zero. It is a little under the 1e-300 that is promised, to leave room for rtol.
LEAST_DENSITY = 8e-301
# Jobs of at most so many pairs are done to LEAST_RTOL, unless a method is named.
SMALL_JOB = 10**6


def make_whitening(box: NDArray, std: NDArray, unmix: NDArray | None, units: float = UNITS) -> Whitening:
    """The whitening for points in `box`, with `units` to a `std`. `unmix` whitens the kernel's correlation."""
    # Python's floats overflow quietly, and for a few axes they are faster than arrays.
    ends, scale = list(zip(*box.tolist(), strict=True)), [units / width for width in std.tolist()]
    # The point of the box nearest to zero: subtracting it never swamps a small coordinate.
    origin = [low if low > 0 else high if high < 0 else 0.0 for low, high in ends]
    extent = [max(high - at, at - low) * factor for (low, high), at, factor in zip(ends, origin, scale, strict=True)]
    reach = math.hypot(*extent) * (1 if unmix is None else math.sqrt(np.vdot(unmix, unmix)))
    if not (reach < 1e290 and max(scale) < 1e295):
        raise ValueError(
            "bw is too small for the range of points: their ratio is beyond what float64 holds. "
            "Use a larger bw, or replace placeholder values with NaN and pass nan_policy='omit'."
        )
    return Whitening(np.array(origin), np.array(scale)[:, None] if unmix is None else unmix * scale, reach, False)


def fit_whitening(whitening: Whitening, rtol: float, smooth: bool) -> Whitening:
    """Make the whitening wide if this tolerance needs it, or if the terms are not `smooth` in small distances."""
    # Up to here, rounding a coordinate moves an exponent q by under rtol / 100 + 5e-15 q.
    return whitening if smooth and whitening.reach <= 4e7 * math.sqrt(rtol) else Whitening(*whitening[:3], True)


def make_budget(rtol: float, atol: float, log2_scale: float, log: bool, point_sets: int) -> Budget:
    """The error allowed to each of `point_sets` sums, whose total times 2^log2_scale is the density."""
    # Errors are measured against the computed sum, and a log's error exceeds the relative one.
    # The last tenth is for adding up, scaling and storing.
    margin = 0.9 / (1 + 2 * rtol)
    if log:
        return Budget(rtol * margin, -math.inf)
    # In logs, because a caller's framework may have the processor flush so small a number to zero.
    floor = max(math.log2(atol) if atol > 0 else -math.inf, math.log2(LEAST_DENSITY) - 60)
    floor += math.log2(margin / max(point_sets, 1))
    return Budget(rtol * margin, min(floor - log2_scale, 20))


def tilted_limit(whitening: Whitening, rtol: float) -> float:
    """How far from the origin a point and a location may both be. A tilt mixes the axes, with 104 bits for each."""
    return math.inf if whitening.is_diagonal else rtol * 2.0**104 / 400
