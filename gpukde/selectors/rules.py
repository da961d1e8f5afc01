"""Rules of thumb."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.engine.sorting import sorting_order
from gpukde.model.bandwidth import Bandwidth
from gpukde.selectors.problem import Problem

# Each rule's factor on the spread, from the effective sample size and the dimension.
FACTORS: dict[str, Callable[[Any, int], Any]] = {
    "scott": lambda n, d: n ** (-1 / (d + 4)),
    "silverman": lambda n, d: (n * (d + 2) / 4) ** (-1 / (d + 4)),
    "nrd0": lambda n, d: 0.9 * n**-0.2,
    "nrd": lambda n, d: 1.06 * n**-0.2,
}
# For these, the spread is no more than the interquartile range over that of a normal density, as R rounds it.
ROBUST, NORMAL_RANGE = ("nrd0", "nrd"), 1.34


def interquartile_ranges(ranked: NDArray, shares: NDArray | None, counts: NDArray, sizes: NDArray) -> NDArray:
    """Of runs of `counts` sorted values, which stand for `sizes` observations and in each run have `shares` of 1.

    R's default quartiles are means of the sorted values over a stretch of one observation. That holds for counts too.
    """
    starts = counts.cumsum() - counts
    if shares is None and (sizes == counts).all():
        places = np.outer([0.25, 0.75], counts - 1)
        below = starts + places.astype(np.int64)
        lower, upper = ranked[below], ranked[np.minimum(below + 1, starts + counts - 1)]
        return (lower[1] - lower[0]) + np.diff((upper - lower) * (places % 1), axis=0)[0]
    shares = (1 / counts).repeat(counts) if shares is None else shares
    stops, size = shares.cumsum(), sizes.repeat(counts)
    stops = (stops - (stops - shares)[starts].repeat(counts)) * size
    lower, upper = (
        np.clip(stops - first, 0, 1) - np.clip(stops - shares * size - first, 0, 1)
        for first in (0.25 * (size - 1), 0.75 * (size - 1))
    )
    # Measured from a value at the lower quartile, ties give exactly zero. Slivers of rounding do not count.
    origins = np.minimum.reduceat(np.where(lower > 1e-7, ranked, ranked[-1] + np.ptp(ranked)), starts)
    weights = np.where(np.maximum(lower, upper) > 1e-7, upper - lower, 0)
    return np.add.reduceat(weights * (ranked - origins.repeat(counts)), starts)


def narrower(std: Any, middle: Any) -> Any:
    """A spread of the middle half counts where it is less than the standard deviation, but not zero."""
    return np.where(middle > 0, np.minimum(std, middle), std)


def robust_scale(problem: Problem, normal_range: float) -> float:
    x, w, _ = problem.sample.rows()
    if w is None:
        ranked, shares = np.sort(x[:, 0]), None
    else:
        order = sorting_order(x[:, 0])
        ranked, shares = x[order, 0], w[order] / w.sum()
    middle = interquartile_ranges(ranked, shares, np.array([len(x)]), np.array([problem.size]))
    return float(narrower(problem.spread.std, middle / normal_range)[0])


def rule_of_thumb(problem: Problem) -> Bandwidth:
    factor = FACTORS[problem.selector](problem.size, problem.sample.points.d)
    if problem.selector in ROBUST:
        return Bandwidth(np.array([factor * robust_scale(problem, NORMAL_RANGE)]))
    return problem.spread.scaled(factor)
