"""Sums by a matrix product. A coarse one filters the pairs, and a fine one gives every term."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from gpukde.backend.arrays import Array
from gpukde.backend.constants import MOMENTS, SHIFT, SLACK, SUM, UNITS
from gpukde.backend.products import HOME, PRODUCT_ROUNDINGS, STATE_ROWS, Locations, Refinement, Sources
from gpukde.backend.records import Buffer, Report
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.pairs.details import pair_details, source_details
from gpukde.engine.pairs.sums import merge_state
from gpukde.engine.points import Chunk
from gpukde.engine.products import tuning
from gpukde.engine.products.operands import ProductMethod, axis_scales, pack_sources, pack_targets, upright
from gpukde.engine.progress import stretch

# The share of the tolerance that is kept for adding up in float64.
_ADDING_SHARE = 1 / 16


def moment_order(job: Job) -> int | None:
    """0 for a plain sum, 1 or 2 if each axis has a moment of that order, and None for other moments."""
    if (moments := job.spec.moments) is None:
        return 0
    order, d = int(moments.hermites[0, 0, 1]), job.points.d
    regular = np.array_equal(moments.hermites, np.column_stack([np.arange(d), np.full(d, order)])[:, None])
    return order if regular and order in (1, 2) and moments.mix is None and job.whitening.is_diagonal else None


def fits_products(job: Job, n: int) -> bool:
    whitening, d = job.whitening, job.points.d
    return (
        tuning.PRODUCT_DIMENSIONS[0] <= d <= tuning.PRODUCT_DIMENSIONS[1]
        and job.spec.is_gaussian
        and moment_order(job) is not None
        # Tilted rows are whitened before they are subtracted.
        and (whitening.is_diagonal or not whitening.wide)
        and (n + d) * 2.0**-53 <= _ADDING_SHARE * job.budget.tolerance
    )


def _sources(job: Job, method: ProductMethod, chunk: Chunk) -> Sources:
    if not job.whitening.is_diagonal:
        make = lambda: pack_sources(job, method, chunk, upright(job, chunk.x), len(chunk.x))  # noqa: E731
        return job.prepared(chunk.key, method[:3], make)
    # Only the packed copy is kept.
    kept = job.prepared(
        chunk.key, method[:3], lambda: pack_sources(job, method, chunk, chunk.x, len(chunk.x))._replace(x=None)
    )
    return kept._replace(x=chunk.x)


def _leaving_out(job: Job, chunk: Chunk, targets: Targets, at: Locations) -> Locations:
    if not job.spec.skips:
        return at
    details = pair_details(job, chunk, source_details(job, chunk, None), targets.rows, targets.size)
    assert details is not None
    own = job.backend.xp.full(len(at.packed.steps), -1, at.own.dtype)
    own[: targets.size] = job.backend.array(details.own)
    return at._replace(own=job.backend.upload(own))


def _pieces(job: Job, point_set: PointSet, report: Report) -> Iterator[tuple[Chunk, Report]]:
    done = 0
    for chunk in job.points.pieces(job.backend, point_set.sign):
        yield chunk, stretch(report, done / point_set.n, (done + len(chunk.x)) / point_set.n)
        done += len(chunk.x)


def _parts(job: Job, n: int, m: int) -> int:
    """With few targets, the sources are shared out too."""
    return max(1, min(int(tuning.PART_TARGETS * job.backend.power / m), n // tuning.PART_POINTS))


def _filter(
    job: Job,
    method: ProductMethod,
    point_set: PointSet,
    targets: Targets,
    limits: Array | float,
    sources: Callable[[Chunk], Sources],
    report: Report,
) -> tuple[Array, Array]:
    """The state and the moments. Each pair that is left out may take its equal share of the tolerance."""
    backend, m, order, n = job.backend, targets.size, moment_order(job) or 0, point_set.n
    at, start = pack_targets(job, method, targets.x())[0], backend.xp.zeros((_parts(job, n, m), STATE_ROWS, m))
    start[:, SLACK] = limits
    state, moments = backend.upload(start), backend.zeros((len(start), m if order else 0, 2, job.points.d))
    bits = math.log2(n / job.budget.tolerance / (1 - _ADDING_SHARE))
    refinement = Refinement(backend.upload(np.array([axis_scales(job), *job.points.box])), bits, order, moments)
    for chunk, progress in _pieces(job, point_set, report):
        backend.filter_products(sources(chunk), _leaving_out(job, chunk, targets, at), refinement, state, progress)
    return backend.array(state), backend.array(moments)


def _sample(job: Job, method: ProductMethod, chunk: Chunk) -> Sources:
    x = chunk.x if job.whitening.is_diagonal else _sources(job, method, chunk).x
    return pack_sources(job, method, chunk, x, -(-len(x) // tuning.PRODUCT_SAMPLE))


def _filtered(
    job: Job, method: ProductMethod, point_set: PointSet, targets: Targets, report: Report
) -> tuple[Targets, Array]:
    """The targets in a new order, and the state of their sums."""
    backend, xp, order, n = job.backend, job.backend.xp, moment_order(job), point_set.n
    limits: Array = job.budget.log2_floor - math.log2(n)
    if order and limits > -math.inf:
        # A term at the floor is so far away, and its polynomial so large.
        limits -= math.log2(64 + 4 * abs(limits))
    if job.points.has_several_pieces(backend) or method.redone * n > tuning.ORDERED_PAIRS:
        # A sample of all the pieces finds near points early, though the rows be sorted. It also shows which targets
        # need the same points, and so should be summed while those are in a cache.
        seen, _ = _filter(job, method, point_set, targets, limits, partial(_sample, job, method), lambda done: None)
        together = xp.argsort(seen[0, HOME])
        targets, limits = (
            targets.subset(backend.upload(together.astype(np.int32))),
            seen[:, SLACK].max(axis=0)[together],
        )
    state, moments = _filter(job, method, point_set, targets, limits, partial(_sources, job, method), report)
    if not order:
        return targets, state
    whole = xp.zeros((len(state), MOMENTS + 2 * job.points.d, targets.size))
    whole[:, :MOMENTS] = state[:, :MOMENTS]
    whole[:, MOMENTS::2] = moments[:, :, order - 1].transpose(0, 2, 1) / UNITS**order
    if order == 2:
        whole[:, MOMENTS + 1 :: 2] = -state[:, SUM, None]
    return targets, whole


def _summed(
    job: Job, method: ProductMethod, point_set: PointSet, targets: Targets, report: Report
) -> tuple[Array, Array]:
    """The state of the sums, and which of them are not certified and so left at zero."""
    backend, xp, (tolerance, log2_floor), n, m = job.backend, job.backend.xp, job.budget, point_set.n, targets.size
    (at, squares, margin), sums = (
        pack_targets(job, method, targets.x()),
        backend.zeros((_parts(job, n, m), STATE_ROWS, m)),
    )
    for chunk, progress in _pieces(job, point_set, report):
        backend.sum_products(_sources(job, method, chunk), _leaving_out(job, chunk, targets, at), sums, progress)
    state, real = backend.array(sums).sum(axis=0)[None], np.finfo(method.format.real)
    upper, doubt = state[0, SUM], state[0, SLACK]
    with np.errstate(invalid="ignore", over="ignore"):
        relative = xp.expm1(math.log(2) * margin) + PRODUCT_ROUNDINGS * real.eps.item() / 2 + n * 2.0**-53
        # Terms at either end of the type's range are cut off.
        error = doubt * (1 + 2.0**-10) + upper * relative + 8 * n * real.tiny.item()
        allowed = tolerance * (upper - doubt) + xp.exp2(log2_floor + squares)
        failed = ~((error <= allowed) & (upper < 2.0 ** (real.maxexp - 30)) & (margin < 1))
        state[0, SUM], state[0, SHIFT] = xp.where(failed, 0.0, upper - doubt), xp.where(failed, 0.0, squares)
    return state, failed


def add_products(
    job: Job, method: ProductMethod, point_set: PointSet, targets: Targets, totals: Sequence[Totals], report: Report
) -> Buffer:
    """Add the sums of one of the job's whole point sets to the totals. Return the indices of the targets left out."""
    backend, failures = job.backend, np.empty(0, np.int32)
    if method.format.sums:
        state, failed = _summed(job, method, point_set, targets, report)
        failures = backend.xp.flatnonzero(failed).astype(np.int32)
    else:
        targets, state = _filtered(job, method, point_set, targets, report)
    merge_state(job, point_set, backend.upload(state), targets.rows, totals)
    return backend.upload(failures)
