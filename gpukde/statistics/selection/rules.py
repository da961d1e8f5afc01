"""Rules of thumb."""

import numpy as np
from numpy.typing import NDArray

from gpukde.statistics.bandwidth import Bandwidth
from gpukde.statistics.selection.problem import Problem


def scott(problem: Problem) -> Bandwidth:
    return problem.spread.scaled(problem.size ** (-1 / (problem.sample.points.d + 4)))


def silverman(problem: Problem) -> Bandwidth:
    d = problem.sample.points.d
    return problem.spread.scaled((problem.size * (d + 2) / 4) ** (-1 / (d + 4)))


def _interquartile_range(values: NDArray, w: NDArray | None, size: float) -> float:
    """R's default quartiles are means of the sorted values over a stretch of 1 / size. That holds for counts too."""
    if w is None and size == len(values):
        return float(np.diff(np.quantile(values, [0.25, 0.75]))[0])
    order = values.argsort()
    ends = np.append(0, np.ones(len(values)) if w is None else w[order]).cumsum()
    ends *= size / ends[-1]
    lower, upper = (np.diff(ends.clip(start, start + 1)) for start in np.multiply([0.25, 0.75], size - 1))
    ranked = values[order]
    return float(((upper - lower) * (ranked - ranked[lower.argmax()])).sum())


def robust_scale(problem: Problem, normal_range: float) -> float:
    """The standard deviation, or the interquartile range over `normal_range` if that is less but not zero."""
    (x, w, _), std = problem.sample.rows(), float(problem.spread.std[0])
    middle = _interquartile_range(x[:, 0], w, problem.size) / normal_range
    return min(std, middle) if middle > 0 else std


def nrd0(problem: Problem) -> Bandwidth:
    return Bandwidth(np.array([0.9 * robust_scale(problem, 1.34) * problem.size**-0.2]))


def nrd(problem: Problem) -> Bandwidth:
    return nrd0(problem).scaled(1.06 / 0.9)
