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

# Under this tolerance, rounding spoils the rule. No width is narrower than the second, in the rule's units.
_LEAST_TOLERANCE, _NARROWEST = 5e-11, 1e-9
# The distances from the sampled points, in the rule's units, out to which a rule may serve.
_REACHES = np.array([5.0, 10, 20, 40, 80, 160])
# A location's sum is taken to be at least that of one in so many of the points, as far off as the nearest sampled one.
_ONE_IN = 1e5
# The cusp's width lies between these, and is picked so that about so many points matter to a location.
_CUSPS, _CUSP_POINTS = (2.0**-10, 0.25), 100
# What any Gaussian costs at the least, in latencies and for each point and location. One in so many is planned.
_LATENCIES, _ROW, _PLANNED = 30, 10, 5


def _images(job: Job, depth: float) -> float:
    """The most images of a location that are near enough to a point for the rule's floor to count."""
    if job.walls is None:
        return 1.0
    lengths = (job.walls.length(k) * LENGTH * float(job.to_bandwidths[k, k]) for k in job.walls.axes)
    return 2 * math.prod(2 + 2 * (depth + 10) / length for length in lengths)


def mixture_cost(
    job: Job, point_set: PointSet, m: int, seen: Probe, pairs: PairCost, price: Callable[[Job], float]
) -> LatticeCost | None:
    """None if a mixture cannot serve the job, or would clearly be slower than pairs. `price` plans another job."""
    tolerance, rate, slopes, whitening = kept_tolerance(job), rates(job), bool(job.spec.slopes), job.whitening
    if not job.spec.fits_mixture or job.points.d not in (2, 3) or tolerance < _LEAST_TOLERANCE:
        return None
    if (
        max(whitening.reach / min(tilted_limit(whitening, tolerance), 1e280), whitening.matrix.max() / 1e280)
        > _NARROWEST
    ):
        return None
    least = (_LATENCIES * rate.latency + _ROW * (point_set.n + m) / job.backend.power) * (1 + 2 * slopes)
    if pairs.total < -2 * math.log(tolerance) * least:
        return None

    # A longer reach takes a few more Gaussians, and leaves fewer locations to pairs.
    depths = (
        _REACHES + math.log(min(point_set.n, _ONE_IN) * _images(job, 30) / (SMALL_SHARE * tolerance / 2)) + 4 * slopes
    )
    useful = math.log(4 * point_set.weight * _images(job, 30)) - job.budget.log2_floor * math.log(2)
    each = np.broadcast_to(pairs.each, seen.distances.shape) / len(seen.distances)
    left = (LENGTH * seen.distances > _REACHES[:, None]).dot(each) * (depths < useful)
    best = (left + 2 * np.sqrt(depths) * least).argmin()
    depth = 2.0 * math.ceil(max(min(depths[best], useful), 6 - math.log(tolerance)) / 2)
    cusp = 2.0 ** round(math.log2(np.clip((_CUSP_POINTS / (seen.needed.mean() + 1)) ** (1 / job.points.d), *_CUSPS)))
    if _images(job, depth) > MOST_IMAGES or not (rule := make_rule(cusp, RULE_SHARE * tolerance, depth, slopes)):
        return None

    floor = point_set.weight * _images(job, depth) * math.exp(-depth)
    total = left[best] + price(with_floor(cusp_job(job, cusp), floor))
    for width, height in list(zip(rule.widths, rule.heights, strict=True))[_PLANNED // 2 :: _PLANNED]:
        total += _PLANNED * price(with_floor(gaussian_job(job, width), floor / height))
    return LatticeCost(MixtureMethod(rule, floor), float(_REACHES[best]), 0.0, total)
