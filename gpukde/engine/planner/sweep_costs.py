"""Prices sweeps along a line. Times are nanoseconds."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import UNSCALED
from gpukde.backend.protocol import Backend
from gpukde.backend.records import GAUSSIAN, Profile
from gpukde.engine import tuning
from gpukde.engine.cache import chunk_rows
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.kernel_spec import Masses
from gpukde.engine.planner import routes
from gpukde.engine.request import Request
from gpukde.engine.sweeps.line import is_precise, power_series, tail_series


def _sweep_time(backend: Backend, profile: Profile, tolerance: float, n: float, m: float, weighted: bool) -> float:
    """The nanoseconds of one sweep over `n` points and `m` locations."""
    powers = len(power_series(profile, tolerance))
    point = tuning.SWEEP_SORT * (3 if weighted else 1) + tuning.SWEEP_POINT * powers
    work = n * point + m * (tuning.SWEEP_SORT * 6 + tuning.SWEEP_LOCATION * powers**2)
    # With Numba-CUDA, the host sorts.
    on_host = backend.xp is np
    return 4 * tuning.CPU.latency + work if on_host else 4 * tuning.GPU.latency + work / routes.speedup(backend, True)


def masses_sweep(request: Request, masses: Masses, backend: Backend) -> NDArray | None:
    """The series of the kernel's tails, if a sweep gives the masses in boxes sooner than pairs would."""
    spec, n, edges = request.spec, request.points.n, max(len(masses.edges), 2)
    if spec.profile == GAUSSIAN or spec.scaling != UNSCALED or request.method == "direct":
        return None
    tolerance = request.rtol / 2 / edges
    by_sweep = _sweep_time(backend, spec.profile, tolerance, n, masses.boxes, True) * edges / 2
    pays = by_sweep <= routes.masses_cost(backend, n, 1, masses.boxes)
    return tail_series(spec.profile, tolerance, backend.device) if pays else None


def sweep_cost(job: Job, point_set: PointSet, targets: Targets, m: int, limit: float) -> float | None:
    """The nanoseconds of a sweep, if it can serve the job in fewer than `limit`."""
    spec, points = job.spec, job.points
    if points.d > 1 or spec.profile == GAUSSIAN or spec.scaling != UNSCALED:
        return None
    if spec._replace(moments=None if spec.slopes else spec.moments).is_fallback or (spec.skips and spec.slopes):
        return None
    chunks = -(-points.table.n // chunk_rows(job.backend, 1))
    passes, tolerance = -(-m // targets.size), job.budget.tolerance
    weighted = points.weights is not None
    cost = _sweep_time(job.backend, spec.profile, tolerance, point_set.n * passes, m * chunks, weighted)
    cost *= 2 if spec.slopes else 1
    return cost if cost < limit and is_precise(job, point_set, power_series(spec.profile, tolerance)) else None
