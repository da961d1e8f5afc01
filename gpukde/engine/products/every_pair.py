"""Sums every pair from a fine product, and certifies each value by the margins of the terms that make it up.

Columns and moments are a second product, of those terms with values that the points carry.
"""

import math

import numpy as np

from gpukde.backend.arrays import Array
from gpukde.backend.constants import SLACK, SUM, UNITS
from gpukde.backend.products import CARRIED_RUN, PRODUCT_ROUNDINGS, STATE_ROWS
from gpukde.backend.records import Buffer, Report
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.products.operands import ProductMethod, axis_scales, pack_targets, upright
from gpukde.engine.products.passes import Columns, Sums, count_parts, each_piece, moment_order, packed_piece


def _centred(job: Job, method: ProductMethod, x: Buffer) -> Array:
    return (job.backend.array(x) - job.backend.array(np.array(method.centre))) * job.backend.array(axis_scales(job))


def _powers(job: Job, method: ProductMethod, order: int, x: Buffer) -> Array:
    z = _centred(job, method, x)
    return z if order == 1 else job.backend.xp.hstack([z, z * z])


def _about_targets(
    job: Job, method: ProductMethod, n: int, targets: Targets, plain: Array, carried: Array, loss: Array
) -> tuple[Array, Array]:
    """Move moments from the centre to the targets. Also say which of those have lost too much, by that subtraction or
    by the plain sum's absolute `loss`."""
    y, d, sums, order = _centred(job, method, targets.x()), job.points.d, plain[:, None], moment_order(job) or 0
    moments = carried - y * sums if order == 1 else carried[:, d:] - y * (2 * carried[:, :d] - y * sums)
    widest = abs(_centred(job, method, job.points.box)).max(axis=0) + abs(y)
    error = loss[:, None] * widest**order + (2 * CARRIED_RUN + n / 64) * 2.0**-53 * sums * abs(2 * y) ** order
    fits = error <= job.budget.tolerance / 2 * (abs(moments) if order == 1 else sums * UNITS**2)
    return moments, ~fits.all(axis=1)


@np.errstate(invalid="ignore", over="ignore")
def summed(
    job: Job, method: ProductMethod, point_set: PointSet, columns: Columns | None, targets: Targets, report: Report
) -> Sums:
    backend, xp, (tolerance, log2_floor), n, m = job.backend, job.backend.xp, job.budget, point_set.n, targets.size
    (at, squares, margin), order = pack_targets(job, method, upright(job, targets.x())), moment_order(job) or 0
    state, k = backend.zeros((count_parts(job, n, m), STATE_ROWS, m)), columns.k if columns else order * job.points.d
    carried = backend.zeros((m, k))
    for chunk, leaving_out, progress in each_piece(job, point_set, targets, at, 1, report):
        sources, carries = packed_piece(job, method, chunk), None
        if k:
            carries = backend.upload(columns.of(chunk) if columns else _powers(job, method, order, chunk.x)), carried
            # Terms that are each within an eighth of the tolerance keep every output so. Only the others are counted.
            doubts = backend.array(sources.doubts)
            sources = sources._replace(doubts=backend.upload(xp.where(doubts < tolerance / 16, 0, doubts)))
        backend.products.sum_products(sources, leaving_out, carries, state, progress)

    totals, outputs, real = backend.array(state).sum(axis=0), backend.array(carried), np.finfo(method.format.real)
    upper, doubt = totals[SUM], totals[SLACK]
    relative = xp.expm1(math.log(2) * margin) + PRODUCT_ROUNDINGS * real.eps.item() / 2 + n * 2.0**-53
    # Terms at either end of the type's range are cut off.
    loss, fits = doubt * (1 + 2.0**-10) + 8 * n * real.tiny.item(), (upper < 2.0 ** (real.maxexp - 30)) & (margin < 1)
    if not k:
        fits &= loss + upper * relative <= tolerance * (upper - doubt) + xp.exp2(log2_floor + squares)
        return Sums(targets, upper - doubt, squares, outputs, ~fits)
    fits &= (relative <= tolerance / 4) & (2 * loss <= tolerance / 2 * upper)
    if columns:
        return Sums(targets, upper, squares, outputs, ~(fits[:, None] & (4 * loss[:, None] <= tolerance / 2 * outputs)))
    outputs, failed = _about_targets(job, method, n, targets, upper, outputs, 2 * loss)
    return Sums(targets, upper, squares, outputs, failed | ~fits)
