"""The pruned method in 1-D, for kernels other than the Gaussian: a sweep over sorted points, on the host."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.constants import DECAY, POWER, SHIFT, SUM, UNITS
from gpukde.backend.records import Budget, Profile, Report
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.pairs.sums import PairMethod, add_pairs
from gpukde.engine.points import Chunk
from gpukde.engine.sorting import sorting_order

# Beside the heaviest weight. A lighter one might underflow at the rim.
_LIGHTEST = 2.0**-800


@functools.lru_cache(maxsize=64)
def power_series(profile: Profile, tolerance: float) -> NDArray:
    """A compact kernel in powers of 1 - r, within a quarter of the tolerance."""
    if profile.family == DECAY:
        return np.ones(1)
    if profile.family == POWER:
        return ((1 - Polynomial([1, -1]) ** profile.a) ** profile.b).coef
    sine = Polynomial([k % 2 * (-1) ** (k // 2) * (math.pi / 2) ** k / math.factorial(k) for k in range(32)])
    return (sine**profile.b).trim(tolerance / 4).coef


def _rounding(series: NDArray) -> float:
    """The most that rounding moves a term, which is at the kernel's centre."""
    return float(2.0**-53 * np.abs(series) @ (4 * np.arange(len(series)) + len(series) + 4))


@functools.lru_cache(maxsize=64)
def _slope_series(profile: Profile, tolerance: float) -> tuple[NDArray, NDArray]:
    """How steeply a kernel falls, and a bound on the error of that. The first cancels near a smooth peak."""
    if profile.family == DECAY:
        return np.ones(1), np.zeros(1)
    cut = 0.0 if profile.family == POWER else tolerance * 1e-6
    series = Polynomial(power_series(profile, cut)).deriv().coef
    return series, np.append(np.zeros(max(profile.b - 1, 0)), _rounding(series) + 16 * cut)


def is_precise(job: Job, point_set: PointSet, series: NDArray) -> bool:
    """Whether no weight underflows, and the tolerance covers the rounding, that of slopes at most locations."""
    tolerance = job.budget.tolerance
    if _rounding(series) > 0.75 * tolerance:
        return False
    if job.spec.slopes and _slope_series(job.spec.profile, tolerance)[1][-1] > tolerance / 4:
        return False

    def lightest() -> float:
        weights = (job.backend.download(chunk.w) for chunk in point_set.chunks())
        return min(float(np.abs(w).min()) for w in weights) * job.points.weight_scale

    return job.points.weights is None or job.prepared(point_set.key, "lightest", lightest) >= _LIGHTEST


def _sorted_points(job: Job, chunk: Chunk, order: NDArray | None) -> tuple[NDArray, NDArray | None]:
    backend, host = job.backend, registry.host(job.backend)
    x = backend.download(chunk.x)[:, 0]
    if chunk.w is None:
        return np.sort(x), None
    order = sorting_order(x) if order is None else order
    return host.take(x, order), np.abs(host.take(backend.download(chunk.w), order)) * job.points.weight_scale


def _slopes(job: Job, x: NDArray, w: NDArray | None, at: NDArray) -> tuple[NDArray, NDArray]:
    """A state with the slopes from each side of the targets, and the targets where rounding might spoil those."""
    profile, tolerance, cuts = job.spec.profile, job.budget.tolerance, x.searchsorted(at)
    # A point has no slope at its own place.
    inputs = x, w, at, cuts, x.searchsorted(at, "right") - cuts, float(job.whitening.matrix[0, 0])
    (series, bound), sweep = _slope_series(profile, tolerance), registry.host(job.backend).sweep
    state, failed = sweep(profile, series, *inputs), np.empty(0, int)
    if bound.any():
        errors = sweep(profile, bound, *inputs)[:, SUM].sum(axis=0)
        failed = np.flatnonzero(errors > tolerance * (state[:, SUM].sum(axis=0) - errors))
    state[0, SUM] *= -1
    return state, failed


def add_sweep(job: Job, point_set: PointSet, targets: Targets, totals: Sequence[Totals], report: Report) -> None:
    """Add the point set's sums at the targets to the totals."""
    backend, host, (profile, skips) = job.backend, registry.host(job.backend), (job.spec.profile, job.spec.skips)
    series, given = power_series(profile, job.budget.tolerance), backend.download(targets.x())[:, 0]
    order = sorting_order(given)
    at = host.take(given, order)
    finite = slice(at.searchsorted(-np.inf, "right"), at.searchsorted(np.inf))
    at, order, done = at[finite], order[finite].astype(np.int32), 0
    rows = backend.upload(order if targets.rows is None else backend.download(targets.rows)[order])
    for chunk in point_set.chunks() if len(at) else ():
        if skips:
            x, w = _sorted_points(job, chunk, order)
        else:
            x, w = job.prepared(chunk.key, "sorted", functools.partial(_sorted_points, job, chunk, None))
        cuts = np.arange(len(x)) if len(x) == len(at) and np.array_equal(x, at) else x.searchsorted(at)
        state = host.sweep(profile, series, x, w, at, cuts, skips, float(job.whitening.matrix[0, 0]))
        if job.spec.slopes:
            slopes, failed = _slopes(job, x, w, at)
            state[:, SUM, failed] = slopes[:, SUM, failed] = 0
            gain = job.sign(point_set, 0) * UNITS * (math.log(2) if profile.family == DECAY else 1)
            backend.merge(backend.upload(slopes), SUM, np.full(1, gain), rows, *totals[1])
            if len(failed):
                _add_pairs(job, point_set, chunk, targets.subset(backend.upload(order[failed])), totals)
        backend.merge(backend.upload(state), SUM, np.full(1, float(point_set.sign)), rows, *totals[0])
        done += len(x)
        report(done / point_set.n)


def _add_pairs(job: Job, point_set: PointSet, chunk: Chunk, targets: Targets, totals: Sequence[Totals]) -> None:
    (tolerance, log2_floor), n, size = job.budget, len(chunk.x), tuning.SAMPLE_SIZES[1]
    job = job._replace(budget=Budget(tolerance, log2_floor + math.log2(n / point_set.n)))
    method = PairMethod(job.spec.term(1, "float64"), True, min(n, size), min(targets.size, size))
    add_pairs(job, method, point_set._replace(n=n, chunks=lambda: [chunk]), targets, totals, lambda share: None)


class SweptMasses:
    """The distribution function of kernels at the rows `x`, whose weights' magnitudes sum to 1. `scale` whitens.

    It is the weight on a place's left, less the tails of those kernels that reach past it, plus those of the others.
    """

    def __init__(self, threads: int, profile: Profile, scale: float, tolerance: float, x: Array, w: Array) -> None:
        self._host, self._profile, self._scale, self._given = registry.cpu(threads), profile, scale, (x, w)
        tail = Polynomial(power_series(profile, tolerance)).integ()
        self._series = np.asarray(tail.coef / tail.coef.sum(), float)
        self.is_precise = _rounding(self._series) <= tolerance

    @functools.cached_property
    def _points(self) -> tuple[NDArray, NDArray, NDArray]:
        """In their order: their places, their weights, and the weight before each."""
        x, w = map(to_host, self._given)
        order = sorting_order(x[:, 0])
        w = w[order]
        # Multiples of 2^-50 add up exactly, and what they leave is too small for its rounding to count.
        coarse = np.rint(w * 2.0**50) * 2.0**-50
        return x[order, 0], w, np.append(0, coarse.cumsum() + (w - coarse).cumsum())

    def __call__(self, places: Array) -> Array:
        (x, w, before), given = self._points, to_host(places)[:, 0]
        order, masses = sorting_order(given), np.empty(len(given))
        at = given[order]
        cuts = x.searchsorted(at)
        state = self._host.sweep(self._profile, self._series, x, w, at, cuts, 0, self._scale)
        left, right = state[:, SUM] * np.exp2(-state[:, SHIFT]) if self._profile.family == DECAY else state[:, SUM]
        masses[order] = before[cuts] + (right - left) / 2
        return namespace(places).asarray(masses)
