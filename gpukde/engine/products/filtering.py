"""Filter, then refine: a coarse product finds the pairs that can matter, and those are summed in float64.

A pair is left out if its upper bound is under an equal share of the tolerance of what has been summed so far. Sums
only grow, so nothing has to be certified afterwards.
"""

import math
from functools import partial

import numpy as np

from gpukde.backend.arrays import Array
from gpukde.backend.constants import SHIFT, SLACK, SUM
from gpukde.backend.products import HOME, REMAINDER, STATE_ROWS, Refinement
from gpukde.backend.records import Buffer, Report
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.products import tuning
from gpukde.engine.products.operands import ProductMethod, axis_scales, pack_targets, upright
from gpukde.engine.products.passes import (
    ADDING_SHARE,
    Columns,
    Sums,
    count_parts,
    each_piece,
    moment_order,
    packed_piece,
)
from gpukde.engine.progress import silent


def _filter(
    job: Job,
    method: ProductMethod,
    point_set: PointSet,
    columns: Columns | None,
    targets: Targets,
    y: Buffer,
    limits: Array | float,
    stride: int,
    report: Report,
) -> tuple[Array, Array]:
    """The state and the moments, as the back end leaves them, from one point in `stride` at the upright rows `y`."""
    backend, m, n, order = job.backend, targets.size, point_set.n, 1 if columns else moment_order(job) or 0
    at, start = pack_targets(job, method, y)[0], backend.xp.zeros((count_parts(job, n, m), STATE_ROWS, m))
    start[:, SLACK] = limits
    origins = y
    scales = axes = backend.upload(np.array([axis_scales(job), *job.points.box]))
    if columns:
        origins, axes = backend.zeros((m, columns.k)), backend.upload(np.outer([1.0, 0, 2], np.ones(columns.k)))
    state, moments = backend.upload(start), backend.zeros((len(start), m if order else 0, 2, axes.shape[1]))
    bits = math.log2(n / job.budget.tolerance / (1 - ADDING_SHARE))
    for chunk, leaving_out, progress in each_piece(job, point_set, targets, at, stride, report):
        sources = packed_piece(job, method, chunk)
        values = backend.upload(columns.of(chunk)) if columns else sources.x
        refinement = Refinement(scales, bits, order, values, origins, axes, moments)
        backend.products.filter_products(sources, leaving_out, refinement, state, progress)
    return backend.array(state), backend.array(moments)


def filtered(
    job: Job, method: ProductMethod, point_set: PointSet, columns: Columns | None, targets: Targets, report: Report
) -> Sums:
    backend, xp, order, n = job.backend, job.backend.xp, moment_order(job), point_set.n
    limits: Array = job.budget.log2_floor - math.log2(n)
    if order and limits > -math.inf:
        # A term at the floor is so far away, and its polynomial so large.
        limits -= math.log2(64 + 4 * abs(limits))
    run, y = partial(_filter, job, method, point_set, columns), upright(job, targets.x())
    if job.points.has_several_pieces(backend) or method.redone * n > tuning.ORDERED_PAIRS:
        # A sample of all the pieces finds near points early, though the rows be sorted. It also shows which targets
        # need the same points, and so should be summed while those are in a cache.
        seen = run(targets, y, limits, tuning.PRODUCT_SAMPLE, silent)[0]
        together = xp.argsort(seen[:, HOME].max(axis=0))
        targets = targets.subset(listed := backend.upload(together.astype(np.int32)))
        y = targets.x() if job.whitening.is_diagonal else backend.take(y, listed)
        limits = seen[:, SLACK].max(axis=0)[together]
    state, moments = run(targets, y, limits, 1, report)
    plain, shifts, outputs = state[:, SUM] + state[:, REMAINDER], state[:, SHIFT], moments[:, :, int(order == 2)]
    if len(state) == 1:
        return Sums(targets, plain[0], shifts[0], outputs[0])
    shifts = xp.where(plain > 0, shifts, 1e308)
    factors = xp.exp2((lowest := shifts.min(axis=0)) - shifts)
    outputs = outputs * factors[:, : outputs.shape[1], None]
    return Sums(targets, (plain * factors).sum(axis=0), lowest, outputs.sum(axis=0))
