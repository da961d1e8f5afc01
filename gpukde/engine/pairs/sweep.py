"""The pruned method in 1-D, for kernels other than the Gaussian: a sweep over sorted points, on the host."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import DECAY, POSITIVE, POWER, SUM, UNSCALED
from gpukde.backend.records import GAUSSIAN, Profile, Report
from gpukde.engine import tuning
from gpukde.engine.cache import chunk_rows
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.points import Chunk
from gpukde.engine.sorting import sorting_order

# Beside the heaviest weight. A lighter one might underflow at the rim.
_LIGHTEST = 2.0**-800


@functools.lru_cache(maxsize=64)
def _series(profile: Profile, tolerance: float) -> NDArray:
    """A compact kernel in powers of 1 - r, within a quarter of the tolerance."""
    if profile.family == DECAY:
        return np.ones(1)
    if profile.family == POWER:
        return ((1 - Polynomial([1, -1]) ** profile.a) ** profile.b).coef
    sine = Polynomial([k % 2 * (-1) ** (k // 2) * (math.pi / 2) ** k / math.factorial(k) for k in range(32)])
    return (sine**profile.b).trim(tolerance / 4).coef


def _is_precise(job: Job, point_set: PointSet, series: NDArray) -> bool:
    """Whether no weight underflows, and the tolerance covers the worst rounding, which is at the kernel's centre."""
    if 2.0**-53 * np.abs(series) @ (4 * np.arange(len(series)) + len(series) + 4) > 0.75 * job.budget.tolerance:
        return False

    def lightest() -> float:
        weights = (job.backend.download(chunk.w) for chunk in point_set.chunks())
        return min(float(np.abs(w).min()) for w in weights) * job.points.weight_scale

    return job.points.weights is None or job.prepared(point_set.key, "lightest", lightest) >= _LIGHTEST


def sweep_cost(job: Job, point_set: PointSet, targets: Targets, m: int, limit: float) -> float | None:
    """The nanoseconds of a sweep, if it can serve the job in fewer than `limit`."""
    spec, points = job.spec, job.points
    if points.d > 1 or spec.profile == GAUSSIAN or spec.scaling != UNSCALED or spec.is_fallback:
        return None
    chunks = -(-points.table.n // chunk_rows(job.backend, 1))
    # A point is left out by its place in the order, which must then be that of the targets too.
    paired = chunks == 1 and points.counts.get(POSITIVE) == targets.size == points.table.n
    if spec.skips and not (paired and job.at_points and job.image is None):
        return None
    series = _series(spec.profile, job.budget.tolerance)
    point = tuning.SWEEP_SORT * (1 if points.weights is None else 3) + tuning.SWEEP_POINT * len(series)
    location = tuning.SWEEP_SORT * 6 + tuning.SWEEP_LOCATION * len(series) ** 2
    cost = 4 * tuning.CPU.latency + point_set.n * point * -(-m // targets.size) + m * location * chunks
    return cost if cost < limit and _is_precise(job, point_set, series) else None


def _sorted_points(job: Job, chunk: Chunk, order: NDArray | None) -> tuple[NDArray, NDArray | None]:
    backend, host = job.backend, registry.host(job.backend)
    x = backend.download(chunk.x)[:, 0]
    if chunk.w is None:
        return np.sort(x), None
    order = sorting_order(x) if order is None else order
    return host.take(x, order), np.abs(host.take(backend.download(chunk.w), order)) * job.points.weight_scale


def add_sweep(job: Job, point_set: PointSet, targets: Targets, totals: Sequence[Totals], report: Report) -> None:
    """Add the point set's sums at the targets to the totals."""
    backend, host, (profile, skips) = job.backend, registry.host(job.backend), (job.spec.profile, job.spec.skips)
    series, given = _series(profile, job.budget.tolerance), backend.download(targets.x())[:, 0]
    order = sorting_order(given)
    at = host.take(given, order)
    finite = slice(at.searchsorted(-np.inf, "right"), at.searchsorted(np.inf))
    at, order, done = at[finite], order[finite], 0
    rows = order.astype(np.int32) if targets.rows is None else backend.download(targets.rows)[order]
    for chunk in point_set.chunks() if len(at) else ():
        if skips:
            x, w = _sorted_points(job, chunk, order)
        else:
            x, w = job.prepared(chunk.key, "sorted", functools.partial(_sorted_points, job, chunk, None))
        cuts = np.arange(len(x)) if len(x) == len(at) and np.array_equal(x, at) else x.searchsorted(at)
        state = host.sweep(profile, series, x, w, at, cuts, skips, float(job.whitening.matrix[0, 0]))
        backend.merge(backend.upload(state), SUM, np.full(1, float(point_set.sign)), backend.upload(rows), *totals[0])
        done += len(x)
        report(done / point_set.n)
