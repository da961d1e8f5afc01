"""Picks and prices the mixture of Gaussians that stands for the exponential kernel. Times are nanoseconds."""

import math
from collections.abc import Callable

import numpy as np

from gpukde.engine.accuracy import tilted_limit
from gpukde.engine.boundaries.domain import MOST_IMAGES
from gpukde.engine.job import Job, PointSet
from gpukde.engine.mixture.rule import make_rule
from gpukde.engine.mixture.terms import (
    LENGTH,
    RULE_SHARE,
    SMALL_SHARE,
    MixtureMethod,
    cusp_job,
    gaussian_job,
    kept_tolerance,
    with_floor,
)
from gpukde.engine.planner.lattice_costs import LatticeCost
from gpukde.engine.planner.pair_costs import PairCost, Probe, rates

# Under this tolerance, rounding spoils the rule.
_LEAST_TOLERANCE = 5e-11
# No term's lengths are stretched by more, and under exp(-_DEEPEST) the sums would underflow.
_MOST_STRETCH, _DEEPEST = 1e11, 690
# The distances from the sampled points, in the rule's units, out to which a rule may serve.
_REACHES = 5 * 2.0 ** np.arange(8)
# A location's sum is taken to be at least that of one in so many of the points, as far off as the nearest sampled one.
_ONE_IN = 1e5
# The widths that the cusp may have.
_CUSPS = 3.0 ** -np.arange(1.25, 9)
# What any Gaussian costs at the least, in latencies and for each point and location. One in so many is planned.
_LATENCIES, _ROW, _PLANNED = 30, 10, 5
# A mixture never beats pairs that are priced under so many such Gaussians, for each factor of e in the tolerance.
_LEAST_GAUSSIANS = 7


def _images(job: Job, depth: float) -> float:
    """The most images of a location that are near enough to a point for the rule's floor to count."""
    if job.walls is None:
        return 1.0
    lengths = (job.walls.length(k) * LENGTH * float(job.to_bandwidths[k, k]) for k in job.walls.axes)
    return 2 * math.prod(2 + 2 * (depth + 10) / length for length in lengths)


def _serves(job: Job) -> bool:
    tolerance, whitening = kept_tolerance(job), job.whitening
    if not job.spec.fits_mixture or job.points.d not in (2, 3) or tolerance < _LEAST_TOLERANCE:
        return False
    fits = whitening.reach < tilted_limit(whitening, tolerance) / _MOST_STRETCH
    return fits and max(whitening.reach, np.abs(whitening.matrix).max()) < 1e290 / _MOST_STRETCH


def _depth(job: Job, point_set: PointSet, seen: Probe, pairs: PairCost, least: float) -> tuple[float, float]:
    """The rule's depth, and the time for the locations that it leaves. A deeper one takes a few more Gaussians."""
    tolerance, images = kept_tolerance(job), _images(job, 30)
    # Slopes are judged by sums that cancel in part.
    lost = math.log(2 * min(point_set.n, _ONE_IN) * images / (SMALL_SHARE * tolerance)) + 4 * bool(job.spec.slopes)
    useful = math.log(4 * point_set.weight * images) - job.budget.log2_floor * math.log(2)
    depths = np.minimum(_REACHES + lost, useful).clip(10 - math.log(tolerance), _DEEPEST)
    each = np.broadcast_to(pairs.each, seen.distances.shape) / len(seen.distances)
    left = (LENGTH * seen.distances > _REACHES[:, None]).dot(each) * (depths < useful)
    best = (left + 3 * np.sqrt(depths) * least).argmin()
    return 2.0 * math.ceil(depths[best] / 2), float(left[best])


def _cusp(job: Job, floor: float, price: Callable[[Job], float]) -> tuple[float, float]:
    """Its width and its time. A narrower one has fewer pairs, but each step adds Gaussians that take pairs too."""
    times = np.array([price(with_floor(cusp_job(job, cusp), floor)) for cusp in _CUSPS.tolist()])
    best = (times + np.arange(len(times)) * times.min() * (2 if job.spec.slopes else 1)).argmin()
    return float(_CUSPS[best]), float(times[best])


def mixture_cost(
    job: Job, point_set: PointSet, m: int, seen: Probe, pairs: PairCost, price: Callable[[Job], float]
) -> LatticeCost | None:
    """None if a mixture cannot serve the job, or would clearly be slower than pairs. `price` plans another job."""
    tolerance, slopes = kept_tolerance(job), bool(job.spec.slopes)
    least = (_LATENCIES * rates(job).latency + _ROW * (point_set.n + m) / job.backend.power) * (1 + 2 * slopes)
    if not _serves(job) or pairs.total < -_LEAST_GAUSSIANS * math.log(tolerance) * least:
        return None
    depth, left = _depth(job, point_set, seen, pairs, least)
    if (images := _images(job, depth)) > MOST_IMAGES:
        return None
    floor = point_set.weight * images * math.exp(-depth)
    cusp, total = _cusp(job, floor, price)
    if (rule := make_rule(cusp, RULE_SHARE * tolerance, depth, slopes)) is None:
        return None
    for width, height in list(zip(rule.widths, rule.heights, strict=True))[_PLANNED // 2 :: _PLANNED]:
        total += _PLANNED * price(with_floor(gaussian_job(job, width), floor / height))
        if total + left > pairs.total:
            return None
    return LatticeCost(MixtureMethod(rule, floor), 0.0, 0.0, total + left)
