"""Selectors that estimate the density's roughness: that of Sheather and Jones, and that of Duong and Hazelton.

The functional of orders r is the mean, over all pairs of points, of that derivative of a Gaussian at their difference.
"""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.nodes import node_masses, node_step
from gpukde.backend.arrays import to_host
from gpukde.backend.records import GAUSSIAN
from gpukde.backend.reductions import dot, fetch
from gpukde.engine import tuning
from gpukde.engine.kernel_spec import KernelSpec, Moments
from gpukde.engine.planner import routes
from gpukde.engine.tables import GridTable
from gpukde.model.bandwidth import Bandwidth, cholesky, from_covariance
from gpukde.model.estimate import make_model
from gpukde.selectors.preparation import Prepared
from gpukde.selectors.rules import robust_scale

Orders = tuple[int, ...]
# A functional is a small difference of large sums. A 3-D lattice affords only the second, at which the errors of
# single points still cancel to about a millionth of the width.
_RTOL, _RTOL_3D = 1e-9, 1e-6
# Beyond so many widths, a Gaussian holds under 1e-14 of its mass.
_NODE_REACH = 8.0
# Pilot widths come from a normal density with the points' spread. Far clusters and heavy tails inflate that spread,
# so where the local scale is under this share of it, the local scale is used instead.
_LOCAL_SJ, _LOCAL_PLUGIN = 0.1, 0.2


def _orders(d: int, total: int) -> list[Orders]:
    return [orders for orders in itertools.product(range(total + 1), repeat=d) if sum(orders) == total]


def _tensor(d: int, total: int, entry: Callable[[Orders], float]) -> NDArray:
    entry, shape = functools.cache(entry), (d,) * total
    return np.reshape([entry(tuple(map(axes.count, range(d)))) for axes in np.ndindex(shape)], shape)


class _Functionals:
    """For the points whitened by `shape`.

    A pilot Gaussian is the blur of three. One takes each point of a pair to regular nodes, and the third joins those.
    """

    def __init__(self, points: Prepared, shape: Bandwidth) -> None:
        self._points, self._shape, self._nodes, self._blur = points, shape, points, math.inf
        self._rtol = _RTOL_3D if len(points.cap) == 3 else _RTOL

    def _through_nodes(self, blur: float) -> Prepared | None:
        """The nodes that the points' Gaussians of that width fall on, if they are far fewer."""
        points, shape, sample = self._points, self._shape, self._points.sample
        (first, last), (n, d) = sample.points.box, points.x.shape
        # The narrowest that the kernel is along each axis. A derivative needs closer nodes than a density.
        narrowest = shape.std / (1 if shape.tilt is None else np.linalg.norm(np.linalg.inv(shape.tilt), axis=0))
        steps, reach = blur * narrowest * node_step(d, self._rtol * 1e-4), blur * shape.std * _NODE_REACH
        sizes = (last - first + 2 * reach) / steps + 2
        # A mirror turns derivatives of odd order round, and those come with a second axis.
        if not routes.selector_nodes_pay(n, float(sizes.prod())) or (d > 1 and sample.domain is not None):
            return None
        axes = (low + step * np.arange(int(size)) for low, step, size in zip(first - reach, steps, sizes, strict=True))
        open_sample = sample._replace(domain=None, options=sample.options._replace(rtol=self._rtol))
        model = make_model(open_sample, shape.scaled(blur), GAUSSIAN)
        x, masses = node_masses(
            model, GridTable(tuple(axes), tuple(range(d))), steps.prod() ** (1 / d), self._rtol / 100
        )
        if sample.domain is not None:
            x = sample.domain.bring_in(0, x[:, 0], sample.points.box)[:, None]
        views = sample.views
        if sample.options.backend == "auto" and len(x) ** 2 <= tuning.GPU_LEAST_PAIRS:
            # The CPU sums so few nodes in less time than each trial's launches would take.
            sample, views, x, masses = sample._replace(gpu=None), (), to_host(x), to_host(masses)
        nodes = sample.with_rows(x, masses, sample.domain)._replace(inherited=views)
        return points._replace(sample=nodes, x=x, shares=masses)

    def __call__(self, width: float, total: int) -> NDArray:
        """Those of one `total` order for this pilot `width`, as a symmetric tensor."""
        d, shape = len(self._points.cap), self._shape
        width = min(width, (self._points.cap / shape.std).min())
        if self._blur > width / 2:
            # In 1-D nodes are cheap, so they are made fine enough for the later trials.
            blur = width / (8 if d == 1 else 2)
            nodes = self._through_nodes(blur)
            self._nodes, self._blur = (self._points, math.inf) if nodes is None else (nodes, blur)
        points = self._nodes
        if points is not self._points:
            width = math.sqrt(width**2 - 2 * self._blur**2)
        orders, volume = _orders(d, total), shape.whitening()[2]
        hermites = np.array([list(enumerate(each)) for each in orders], np.int32)
        spec = KernelSpec(moments=Moments(hermites, np.full(len(orders), volume - total * math.log2(width))))
        model, request = points.trial(shape.scaled(width), spec, False, self._rtol)
        batches = model.moments(
            request, lambda rows, sums: fetch(*(dot(each, points.shares[rows]) for each in sums[1:]))
        )
        return _tensor(d, total, dict(zip(orders, np.sum(batches, axis=0), strict=True)).__getitem__)


def sheather_jones(points: Prepared) -> Bandwidth:
    """R's `bw.SJ`, which solves the equation, without its binning."""
    from scipy.optimize import brentq

    problem, n, (floor,), (cap,) = points.problem, points.problem.size, points.floor, points.cap
    scale = robust_scale(problem, 1.349) / problem.spread.std[0]
    if points.local_scale[0] < _LOCAL_SJ * scale:
        scale = points.local_scale[0]

    functionals = _Functionals(points, Bandwidth(np.ones(1)))

    def roughness(order: int, width: float) -> float:
        return max(abs(functionals(width, order).item()) * n / (n - 1), 1e-100)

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
            return Bandwidth(np.exp([brentq(excess, *ends, xtol=1e-6)]))
        width = math.exp(ends[1])
        if width < floor if step < 0 else width > cap:
            return Bandwidth(np.array([width]))
    raise problem.failure("its equation has no root")


def _at_zero(orders: Orders) -> float:
    """That derivative of the standard normal density."""
    return math.prod(
        (1 - r % 2) * (-1) ** (r // 2) * math.prod(range(1, r, 2)) / math.sqrt(2 * math.pi) for r in orders
    )


def _pilot_width(bias: NDArray, n: float) -> float:
    """The width with the least squared error, summed over a tensor of functionals whose Laplacians are `bias`.

    Counting every entry of the tensor makes the sum the same for any way of sphering, and so for any units.
    """
    d, total = len(bias), bias.ndim
    kernel = _tensor(d, total, _at_zero)
    a, b, c = 2 * (total + d) * np.vdot(kernel, kernel), (total + d - 2) * np.vdot(kernel, bias), np.vdot(bias, bias)
    return max((math.sqrt(b * b + 4 * a * c) - b) / (2 * a) * n, 1e-100) ** (-1 / (total + d + 2))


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
        turned, spread = root @ basis @ root.T, variance / abs(np.linalg.det(root))
        slope = np.einsum("aij,ijkl,kl->a", turned, curvature, root @ root.T) - spread * traces
        hessian = np.einsum("aij,ijkl,bkl->ab", turned, curvature, turned) + spread * (
            overlaps + np.outer(traces, traces) / 2
        )
        step = np.einsum("a,aij->ij", np.linalg.solve(hessian, -slope), basis)
        root = root @ np.linalg.cholesky(np.eye(d) + step / (1 + np.linalg.norm(step)))
        if np.linalg.norm(step) < 1e-10:
            break
    return root @ root.T


def _sphering(points: Prepared) -> Bandwidth:
    """The points' covariance. Where that is inflated, it is that of the differences between near points, halved."""
    d, inflated = len(points.cap), points.local_scale < _LOCAL_PLUGIN
    if not inflated.any():
        return Bandwidth(np.ones(d), points.problem.spread.tilt)
    window = Bandwidth(np.minimum(4 * np.minimum(points.local_scale, 1), points.cap))
    functionals = _Functionals(points, window)
    squares = functionals(1, 2) / functionals(1, 0) + np.eye(d)
    std = np.sqrt(squares.diagonal().clip(1e-6))
    return Bandwidth(window.std * std / math.sqrt(2), cholesky(squares / np.outer(std, std)) if d > 1 else None)


def _convex(curvature: NDArray) -> NDArray:
    """On a flat density, errors and mirror images can make a squared bias negative. It is raised to zero."""
    d = len(curvature)
    values, vectors = np.linalg.eigh(curvature.reshape(d * d, d * d))
    return ((vectors * values.clip(0)) @ vectors.T).reshape(curvature.shape)


def duong_hazelton(points: Prepared) -> Bandwidth:
    """Two stages, with one pilot width each, on sphered points."""
    n, d, shape = points.problem.size, len(points.cap), _sphering(points)

    def normal_bias(orders: Orders) -> float:
        return -_at_zero(orders) * (sum(orders) + d) * 2 ** (-(sum(orders) + 2 + d) / 2)

    functionals = _Functionals(points, shape)
    sixth = functionals(_pilot_width(_tensor(d, 6, normal_bias), n), 6)
    curvature = _convex(functionals(_pilot_width(np.trace(sixth), n), 4))
    colouring = shape.colour(np.eye(d)).T
    # A flat axis has no best width. This much curvature puts it near the cap, and is lost beside any real curvature.
    axes = colouring / points.cap[:, None]
    curvature += np.einsum("ai,aj,ak,al->ijkl", axes, axes, axes, axes) * (4 * math.pi) ** (-d / 2) / n
    return from_covariance(colouring @ _least_error(curvature, n) @ colouring.T)
