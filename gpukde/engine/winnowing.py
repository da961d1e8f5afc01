"""Winnowing: how the CPU sums Gaussians at locations where few points matter, such as those that a lattice leaves."""

import math

import numpy as np

from gpukde.backend import registry
from gpukde.backend.constants import UNITS
from gpukde.backend.records import Budget, Report
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.lattice.bands import UNIT
from gpukde.engine.request import LATTICE_DIMENSIONS

# Each task works on a copy of the points.
_MOST_POINTS = 1 << 19


def can_winnow(job: Job, point_set: PointSet, targets: Targets) -> bool:
    """The exponents cancel, so all rows must be near enough to the origin for rounding to take a quarter of rtol."""
    fits = job.spec.is_plain and job.points.d <= LATTICE_DIMENSIONS and point_set.n <= _MOST_POINTS
    if job.backend.device is not None or not fits or (box := job.backend.box(targets.x())) is None:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        corner = np.abs(job.to_bandwidths).dot(np.abs(box - job.whitening.origin).max(axis=0)) * UNITS
        square = np.maximum(corner.dot(corner), np.square(job.whitening.reach))
        return bool(UNIT * (128 * square + point_set.n + 2**15) <= job.budget.tolerance / 4)


def add_winnowed(
    job: Job, nanoseconds: float, point_set: PointSet, targets: Targets, totals: Totals, report: Report
) -> None:
    """Add the point set's sums at the targets to the totals. That should take so many `nanoseconds`."""
    host, (tolerance, log2_floor) = registry.host(job.backend), job.budget
    chunks = list(point_set.chunks())
    z = np.concatenate([host.whiten_sample(chunk.x, job.whitening) for chunk in chunks])
    log2_weights = np.concatenate(
        [np.zeros(len(chunk.x)) if chunk.w is None else np.log2(np.abs(chunk.w), dtype=float) for chunk in chunks]
    )
    y, rows = host.whiten_sample(targets.x(), job.whitening), targets.batch_rows()
    # What each point may lose.
    budget = Budget(0.7 * tolerance / len(z), log2_floor - math.log2(len(z)))
    # A grid's nodes are listed slab by slab, so tasks of them need different points.
    tasks = host.threads * (2 if targets.within else 1)
    inputs = z, log2_weights - job.points.weight_exponent, y, rows, budget, point_set.sign
    host.winnow(*inputs, *totals, tasks, nanoseconds, report)
