"""Rules of thumb."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.runs import Runs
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


def interquartile_ranges(ranked: Array, shares: Array | None, counts: NDArray, sizes: NDArray) -> NDArray:
    """Of runs of `counts` sorted values, which stand for `sizes` observations and in each run have `shares` of 1.

    R's default quartiles are means of the sorted values over a stretch of one observation. That holds for counts too.
    """
    runs = Runs(counts, xp := namespace(ranked))
    if shares is None and (sizes == counts).all():
        places = np.outer([0.25, 0.75], counts - 1)
        below = runs.starts + places.astype(np.int64)
        lower, upper = to_host(ranked[np.array([below, np.minimum(below + 1, runs.starts + counts - 1)])])
        return (lower[1] - lower[0]) + np.diff((upper - lower) * (places % 1), axis=0)[0]
    shares = runs.repeat(1 / counts) if shares is None else shares
    stops, size = shares.cumsum(), runs.repeat(sizes)
    stops = (stops - runs.repeat(to_host((stops - shares)[runs.starts]))) * size
    lower, upper = (
        (stops - first).clip(0, 1) - (stops - shares * size - first).clip(0, 1)
        for first in (0.25 * (size - 1), 0.75 * (size - 1))
    )
    # Measured from a value at the lower quartile, ties give exactly zero. Slivers of rounding do not count.
    origins = runs.minima(xp.where(lower > 1e-7, ranked, ranked[-1] + xp.ptp(ranked)))
    weights = xp.where(xp.maximum(lower, upper) > 1e-7, upper - lower, 0)
    return runs.sums(weights * (ranked - runs.repeat(origins)))


def narrower(std: Any, middle: Any) -> Any:
    """A spread of the middle half counts where it is less than the standard deviation, but not zero."""
    return np.where(middle > 0, np.minimum(std, middle), std)


def _around_quartiles(ranked: Array, shares: Array | None, size: float) -> tuple[NDArray, NDArray]:
    """On the host, the few sorted values that the quartiles depend on. Each also takes the shares of those skipped."""
    n, marks = len(ranked), (np.array([[0.25], [0.75]]) * (size - 1) + [0, 1]) / size
    stops = None if shares is None else shares.cumsum()
    places = marks * n if stops is None else to_host(stops.searchsorted(namespace(stops).asarray(marks)))
    spans = [np.arange(first - 1, last + 2) for first, last in places.astype(np.int64)]
    rows = np.unique(np.concatenate([*spans, [n - 1]]).clip(0, n - 1))
    return to_host(ranked[rows]), np.diff((rows + 1) / n if stops is None else to_host(stops[rows]), prepend=0)


def robust_scale(problem: Problem, normal_range: float) -> float:
    x, w, _ = problem.sample.rows()
    if w is None:
        ranked, shares = problem.sample.xp.sort(x[:, 0]), None
    else:
        order = sorting_order(x[:, 0])
        ranked, shares = x[:, 0][order], w[order] / w.sum()
    if problem.sample.gpu is not None:
        ranked, shares = _around_quartiles(ranked, shares, problem.size)
    middle = interquartile_ranges(ranked, shares, np.array([len(ranked)]), np.array([problem.size]))
    return float(narrower(problem.spread.std, middle / normal_range)[0])


def rule_of_thumb(problem: Problem) -> Bandwidth:
    factor = FACTORS[problem.selector](problem.size, problem.sample.points.d)
    if problem.selector in ROBUST:
        return Bandwidth(np.array([factor * robust_scale(problem, NORMAL_RANGE)]))
    return problem.spread.scaled(factor)
