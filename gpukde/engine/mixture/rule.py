"""The widths and heights of Gaussians that add up to exp(-r). Lengths are in the units of r.

exp(-r) is the mean of exp(-r^2 / 2s^2) over half-normal widths s. Its cusp would take ever narrower ones, so a narrow
copy of the kernel with the same slope at zero is split off first. The rest is still a mixture with positive heights.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Rule(NamedTuple):
    """exp(-r) is `cusp` exp(-r / cusp) plus the Gaussians, widest first, to a tolerance of itself plus exp(-depth)."""

    cusp: float
    widths: NDArray
    heights: NDArray
    depth: float

    def after(self, k: int, slopes: bool) -> float:
        """The most that the Gaussians after k, or their slopes, can add in units of that one at height 1."""
        widths, heights = self.widths[k + 1 :], self.heights[k + 1 :]
        steepest = widths**-2.0 / np.sqrt(math.e * (widths**-2.0 - self.widths[k] ** -2.0))
        return float(heights @ np.maximum(steepest * slopes, 1))


def _crowding(widths: NDArray, cusp: float, tolerance: float, depth: float, slopes: bool) -> NDArray:
    """About how many Gaussians the trapezoidal rule needs in a unit of the width's log.

    That falls where they are so narrow that they hardly count, or so wide that they only count under exp(-depth).
    """
    share = -np.expm1(-np.square(widths / cusp) / 2) * (1 if slopes else np.minimum(widths, 1))
    # At a distance r, the widths that count lie within a `spread` of the root of r.
    spread = 0.65 * math.sqrt(-math.log(tolerance))
    room = math.sqrt(depth + math.log(tolerance)) + spread - widths
    digits = np.minimum(np.log1p(8 * share / tolerance), np.logaddexp(0, 3 * spread * room))
    return np.asarray(2 * digits / math.pi**2 + widths * np.sqrt(2 * digits) / math.pi)


@functools.lru_cache(maxsize=64)
def make_rule(cusp: float, tolerance: float, depth: float, slopes: bool) -> Rule | None:
    """One that holds for the kernel's `slopes` too, if those are wanted. None if rounding leaves no such rule.

    Least squares correct the heights of a trapezoidal rule, and Gaussians are added until the error fits at every one
    of many distances. Those are so close that it cannot rise by a tenth between them.
    """
    logs = np.linspace(math.log(cusp * tolerance), math.log(math.sqrt(2 * depth) + 1), 2000)
    crowding = _crowding(np.exp(logs), cusp, tolerance, depth, slopes) * (logs[1] - logs[0])
    counts = crowding.cumsum()
    # A narrow Gaussian counts most at a distance of its width, and a wide one at the square of that.
    r = np.concatenate([[0], np.exp(np.arange(logs[0], 1, 0.025)), np.arange(1.6, math.exp(logs[-1]) + 2, 0.03) ** 2])
    r = r[:, None]
    allowed = 0.9 * (tolerance * np.exp(-r) + math.exp(-depth))
    exact = np.vstack([(np.exp(-r) - height * np.exp(-r / cusp)) / allowed for height in (cusp, 1)[: 1 + slopes]])[:, 0]
    for count in range(int(0.8 * counts[-1]), int(1.5 * counts[-1]) + 3, 1 + int(counts[-1] / 35)):
        nodes = np.interp((np.arange(count, 0, -1) - 0.5) * counts[-1] / count, counts, logs)
        s, steps = np.exp(nodes), counts[-1] / count * (logs[1] - logs[0]) / np.interp(nodes, logs, crowding)
        heights = math.sqrt(2 / math.pi) * s * steps * (np.exp(-s * s / 2) - np.exp(-np.square(s / cusp) / 2))
        terms = heights * np.exp(-np.square(r / s) / 2) / allowed
        terms = np.vstack([terms, terms * r / s**2]) if slopes else terms
        gains = 1 + np.linalg.lstsq(terms, exact - terms.sum(axis=1))[0]
        if gains.min() > 0 and np.abs(terms @ gains - exact).max() <= 1:
            return Rule(cusp, s, heights * gains, depth)
    return None
