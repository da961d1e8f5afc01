"""Sums over the images of locations, as far as they matter beside the sum at the locations themselves."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.constants import LEAST_SLOPE
from gpukde.backend.records import GAUSSIAN, Budget, Buffer
from gpukde.engine.boundaries.domain import MOST_IMAGES, Domain, too_many_images
from gpukde.engine.job import Image, Job, Targets, Totals
from gpukde.engine.tables import GridTable

# Of the tolerance and of the floor: for the images that are listed, and as much again for all beyond them.
_SHARE = 1 / 8
# Lists of images end where one adds under 2^-_LIST_BITS of that share.
_LIST_BITS = 13


def fold_targets(job: Job, domain: Domain, targets: Targets) -> tuple[Targets, Array | None]:
    """The targets inside the domain, and if some may have come from beyond a wall, which of them did."""
    backend, points, grid = job.backend, job.points, targets.grid
    if grid:
        axes, marks = zip(
            *(domain.fold(k, axis, points.box) for k, axis in zip(grid.columns, grid.axes, strict=True)), strict=True
        )
        spread_out = map(backend.array, np.meshgrid(*marks, indexing="ij", sparse=True))
        beyond = reduce(or_, spread_out).ravel() if any(map(np.any, marks)) else None
        return Targets(backend, GridTable(axes, grid.columns)), beyond
    if job.at_points and points.n == points.table.n:
        return targets, None
    # On a GPU, folding them all costs less than waiting for a look at them.
    ends = backend.box(targets.x()) if backend.xp is np else None
    moved = [k for k in domain.axes if ends is None or (domain.fold(k, ends[:, k], points.box)[0] != ends[:, k]).any()]
    if not moved:
        return targets, None
    x, outside = backend.array(targets.x()).copy(), backend.xp.zeros(targets.size, bool)
    for k in moved:
        x[:, k], marked = domain.fold(k, x[:, k], points.box)
        outside |= marked
    return Targets(backend, backend.upload(x)), outside if any(not domain.period[k] for k in moved) else None


def _spare_bits(job: Job, totals: Sequence[Totals], rows: Array | slice, weight: float) -> Array:
    """For each location, how many halvings make the points' whole `weight` as small as the images' share."""
    backend, xp, spec, (tolerance, log2_floor) = job.backend, job.backend.xp, job.spec, job.budget

    def size(total: Totals) -> Array:
        with np.errstate(divide="ignore"):
            logs = xp.log2(xp.abs(backend.array(total.sums)[rows]))
        return xp.subtract(logs, backend.array(total.shifts)[rows], out=logs)

    least = reduce(xp.minimum, map(size, totals[1:])) if spec.slopes else size(totals[0])
    if spec.slopes and job.log:
        least = xp.minimum(xp.maximum(least, (plain := size(totals[0])) + math.log2(LEAST_SLOPE)), plain)
    if spec.factors is not None:
        weight -= job.points.d * math.log2(spec.factor_range[0])
    xp.maximum(least, log2_floor - math.log2(tolerance), out=least)
    return xp.subtract(weight - math.log2(tolerance * _SHARE), least, out=least)


def _listed(job: Job, domain: Domain, widths: NDArray, bits: float) -> dict[int, list[tuple[float, float]]]:
    """The images on each axis that can matter to some location."""
    spec, lists = job.spec, {}
    widest = widths * spec.factor_range[1]
    for k in domain.axes:
        reach = widest[k] * math.sqrt(spec.squared_reach(bits + _LIST_BITS))
        if spec.profile == GAUSSIAN and job.whitening.is_diagonal:
            # Axes factorise, so far images are small beside each point's own nearest ones.
            beside_nearest = spec.squared_reach(_LIST_BITS - math.log2(job.budget.tolerance * _SHARE))
            reach = min(reach, math.hypot(2 * domain.length(k), widest[k] * math.sqrt(beside_nearest)))
        lists[k] = domain.images(k, job.points.box, reach)
    return lists


def _needed(
    job: Job, lists: dict[int, list[tuple[float, float]]], widths: NDArray, x: Buffer, room: Buffer
) -> Iterator[tuple[NDArray, NDArray, Buffer]]:
    """Each image's signs and offsets, and the rows of `x` that it brings near the points. The identity is left out."""
    joined, box = job.whitening.is_diagonal, job.points.box
    axes = [k for k in lists if len(lists[k]) > 1]
    # The rows are each axis's sign, offset, low end, high end and scale.
    start = np.vstack([np.ones_like(widths), np.zeros_like(widths), box, 1 / widths])
    # An axis whose image is not yet chosen may still come as near as it likes.
    start[2:4, axes] = [[-np.inf], [np.inf]]
    pending: list[tuple[int, NDArray, Buffer | None]] = [(0, start, None)]
    for _ in range(50 * MOST_IMAGES):
        if not pending:
            return
        depth, image, rows = pending.pop()
        if depth == len(axes):
            if rows is not None:
                yield image[0], image[1], rows
            continue
        for index, (sign, offset) in reversed(list(enumerate(lists[axes[depth]]))):
            chosen = image.copy()
            chosen[:4, axes[depth]] = sign, offset, *box[:, axes[depth]]
            near = job.backend.near_images(x, rows, chosen, joined, room) if index else rows
            if near is None or len(near):
                pending.append((depth + 1, chosen, near))
    raise too_many_images()


def add_images(
    job: Job,
    domain: Domain,
    log2_weight: float,
    targets: Targets,
    outside: Array | None,
    totals: Sequence[Totals],
    add: Callable[[Job, Targets], None],
) -> None:
    """Call `add` for targets that `fold_targets` gave, or for some of them, and then for their images."""
    backend, xp, (tolerance, log2_floor), spec = job.backend, job.backend.xp, job.budget, job.spec
    job, matrix, kept = job._replace(walls=None), job.whitening.matrix, tolerance * (1 - 2 * _SHARE)
    add(job._replace(budget=Budget(kept, log2_floor - 1)), targets)

    in_batch = slice(None) if targets.rows is None else backend.array(targets.rows)
    bits, idle = _spare_bits(job, totals, in_batch, log2_weight), None if outside is None else outside[in_batch]
    if targets.grid is None and (xp is not np or backend.box(targets.x()) is None):
        idle = ~xp.isfinite(backend.array(targets.x())).all(axis=1) | (idle is not None and idle)
    if idle is not None:
        bits = xp.where(idle, -np.inf, bits)
    widths = 1 / matrix[:, 0] if job.whitening.is_diagonal else np.hypot.reduce(np.abs(np.linalg.inv(matrix)), axis=1)
    lists = _listed(job, domain, widths, float(bits.max()))
    count = math.prod(float(len(images)) for images in lists.values())
    factors: Array = spec.factor_range[1]
    if spec.location_factors is not None:
        factors = backend.array(spec.location_factors[job.start : job.start + targets.size])
    room = xp.empty(targets.size)
    xp.multiply(spec.squared_reach(bits + math.log2(count)), factors * factors * 1.001, out=room)
    if idle is not None:
        room = xp.where(idle, 0.0, room)

    job = job._replace(budget=Budget(kept, log2_floor + math.log2(_SHARE / count)))
    for signs, offsets, rows in _needed(job, lists, widths, targets.x(), backend.upload(room)):
        moved = backend.array(backend.take(targets.x(), rows))
        for k in np.flatnonzero((signs < 0) | (offsets != 0)).tolist():
            moved[:, k] = signs[k] * moved[:, k] + offsets[k]
        rows = rows if targets.rows is None else backend.take(targets.rows, rows)
        add(job._replace(image=Image(signs, tolerance * _SHARE / count)), Targets(backend, backend.upload(moved), rows))
