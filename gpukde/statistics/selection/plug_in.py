"""Selectors that estimate the density's roughness: that of Sheather and Jones, and that of Duong and Hazelton.

The functional of orders r is the mean, over all pairs of points, of that derivative of a Gaussian at their difference.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.base import GAUSSIAN
from gpukde.backend.constants import UNITS
from gpukde.engine.summand import Moments, Summand
from gpukde.statistics.bandwidth import Bandwidth, from_covariance
from gpukde.statistics.model import make_model
from gpukde.statistics.selection.problem import Problem, Standardised
from gpukde.statistics.selection.rules import robust_scale

Orders = tuple[int, ...]
# A functional is a small difference of large sums.
_RTOL = 1e-9


def _functionals(points: Standardised, root: NDArray, width: float, orders: Sequence[Orders]) -> NDArray:
    """Those of the points divided by the symmetric matrix `root`, with a Gaussian of this `width`."""
    model = make_model(points.sample, from_covariance(root @ root * width**2), GAUSSIAN)
    hermites = np.array([list(enumerate(own)) for own in orders], np.int32)
    scales = [math.log2(np.linalg.det(root)) - sum(own) * math.log2(width) for own in orders]
    request = model.request(points.sample.data.table, False)._replace(
        frame=model.frame._replace(matrix=np.ascontiguousarray(np.linalg.inv(root)) * (UNITS / width)),
        summand=Summand(moments=Moments(hermites, np.array(scales))),
        rtol=_RTOL,
    )
    parts: dict[int, list[float]] = {}

    def keep(rows: slice, results: list[NDArray]) -> None:
        parts[rows.start] = [np.einsum("i,i", values, points.shares[rows]) for values in results[1:]]
        parts.update(dict.fromkeys([start for start in parts if start > rows.start], [0.0] * len(orders)))

    model.moments(request, keep)
    return np.sum(list(parts.values()), axis=0)


def sheather_jones(problem: Problem) -> Bandwidth:
    """R's `bw.SJ`, which solves the equation, without its binning."""
    from scipy.optimize import brentq

    points, n, std = problem.standardised(), problem.size, float(problem.spread.std[0])
    scale = robust_scale(problem, 1.349) / std

    def roughness(order: int, width: float) -> float:
        return abs(float(_functionals(points, np.eye(1), width, [(order,)])[0])) * n / (n - 1)

    ratio = 1.357 * (roughness(4, 1.24 * scale * n ** (-1 / 7)) / roughness(6, 1.23 * scale * n ** (-1 / 9))) ** (1 / 7)

    @functools.cache
    def excess(log_width: float) -> float:
        return log_width + math.log(2 * math.sqrt(math.pi) * n * roughness(4, ratio * math.exp(log_width * 5 / 7))) / 5

    # The widest root, from R's upper end.
    start = math.log(1.144 * scale * n**-0.2)
    step = -math.copysign(math.log(2), excess(start))
    for count in range(100):
        ends = start + count * step, start + (count + 1) * step
        if excess(ends[0]) * excess(ends[1]) <= 0:
            return Bandwidth(np.array([std * math.exp(brentq(excess, *ends, xtol=1e-6))]))
    raise problem.failure("its equation has no root")


def _orders(d: int, total: int) -> list[Orders]:
    return [orders for orders in itertools.product(range(total + 1), repeat=d) if sum(orders) == total]


def _at_zero(orders: Orders) -> float:
    """That derivative of the standard normal density, for even orders."""
    return math.prod((-1) ** (r // 2) * math.prod(range(1, r, 2)) / math.sqrt(2 * math.pi) for r in orders)


def _pilot_width(d: int, total: int, n: float, higher: Callable[[Orders], float]) -> float:
    """The width with the least summed squared error over the functionals of this `total` order."""
    even = 2 * np.array(_orders(d, total // 2))
    kernel = np.array([_at_zero(tuple(orders)) for orders in even])
    bias = np.array([sum(higher(tuple(orders + step)) for step in 2 * np.eye(d, dtype=int)) for orders in even])
    a, b, c = 2 * (total + d) * kernel @ kernel, (total + d - 2) * kernel @ bias, bias @ bias
    return ((math.sqrt(b * b + 4 * a * c) - b) / (2 * a) * n) ** (-1 / (total + d + 2))


def _least_error(curvature: NDArray, n: float) -> NDArray:
    """The covariance H that minimises variance / sqrt(det H) + H : curvature : H / 4, by Newton's method.

    The function is convex. Each step is taken in coordinates where H is the identity, and is short enough to stay
    positive definite.
    """
    d = len(curvature)
    variance, basis = (4 * math.pi) ** (-d / 2) / n, np.zeros((d * (d + 1) // 2, d, d))
    for matrix, i, j in zip(basis, *np.tril_indices(d), strict=True):
        matrix[i, j] = matrix[j, i] = 1
    root = np.eye(d) * (d * variance / np.einsum("iijj", curvature)) ** (1 / (d + 4))
    traces, overlaps = np.einsum("aii->a", basis), np.einsum("aij,bij->ab", basis, basis)
    for _ in range(500):
        turned, own = root @ basis @ root.T, variance / abs(np.linalg.det(root))
        slope = np.einsum("aij,ijkl,kl->a", turned, curvature, root @ root.T) - own * traces
        hessian = np.einsum("aij,ijkl,bkl->ab", turned, curvature, turned) + own * (
            overlaps + np.outer(traces, traces) / 2
        )
        step = np.einsum("a,aij->ij", np.linalg.solve(hessian, -slope), basis)
        root = root @ np.linalg.cholesky(np.eye(d) + step / (1 + np.linalg.norm(step)))
        if np.linalg.norm(step) < 1e-10:
            break
    return root @ root.T


def duong_hazelton(problem: Problem) -> Bandwidth:
    """Two stages, with one pilot width each, on points that are standardised and then sphered."""
    points, n, d, tilt = problem.standardised(), problem.size, problem.sample.points.d, problem.spread.tilt
    values, vectors = np.linalg.eigh(np.eye(1) if tilt is None else tilt @ tilt.T)
    root = vectors * np.sqrt(values) @ vectors.T

    def normal(orders: Orders) -> float:
        return _at_zero(orders) * 2 ** (-(sum(orders) + d) / 2)

    orders = [tuple(2 * r for r in half) for half in _orders(d, 3)]
    sixth = dict(zip(orders, _functionals(points, root, _pilot_width(d, 6, n, normal), orders), strict=True))
    orders = _orders(d, 4)
    fourth = dict(
        zip(orders, _functionals(points, root, _pilot_width(d, 4, n, sixth.__getitem__), orders), strict=True)
    )
    curvature = np.reshape([fourth[tuple(np.bincount(axes, minlength=d))] for axes in np.ndindex((d,) * 4)], (d,) * 4)
    standard = from_covariance(root @ _least_error(curvature, n) @ root)
    return Bandwidth(standard.std * problem.spread.std, standard.tilt)
