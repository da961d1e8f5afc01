"""Sums over the images of locations, as far as they matter beside the sum at the locations themselves."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import LEAST_SLOPE
from gpukde.backend.records import GAUSSIAN, Budget
from gpukde.engine.domain import MOST_IMAGES, Domain, too_many_images
from gpukde.engine.job import Image, Job, Targets, Totals
from gpukde.engine.tables import GridTable

# Of the tolerance and of the floor: for the images that are listed, and as much again for all beyond them.
_SHARE = 1 / 8
# Lists of images end where one adds under 2^-_LIST_BITS of that share.
_LIST_BITS = 13


def _fold(job: Job, domain: Domain, targets: Targets) -> tuple[Targets, NDArray | None]:
    """The targets inside the domain, and which of them came from beyond a wall."""
    backend, box, grid = job.backend, job.points.box, targets.grid
    if grid:
        axes, marks = zip(
            *(domain.fold(k, axis, box) for k, axis in zip(grid.columns, grid.axes, strict=True)), strict=True
        )
        beyond = sum(np.ix_(*(mark.astype(np.int8) for mark in marks))) if any(map(np.any, marks)) else None
        return Targets(backend, GridTable(axes, grid.columns)), None if beyond is None else np.ravel(beyond) > 0
    ends = backend.box(targets.x())
    moved = [k for k in domain.axes if ends is None or (domain.fold(k, ends[:, k], box)[0] != ends[:, k]).any()]
    if not moved:
        return targets, None
    x, outside = np.array(backend.download(targets.x())), np.zeros(targets.size, bool)
    for k in moved:
        x[:, k], marked = domain.fold(k, x[:, k], box)
        outside |= marked
    return Targets(backend, backend.upload(x)), outside if outside.any() else None


def _spare_bits(job: Job, totals: Sequence[Totals], weight: float) -> NDArray:
    """For each location, how many halvings make the points' whole `weight` as small as the images' share."""
    backend, summand, (tolerance, log2_floor) = job.backend, job.summand, job.budget

    def size(total: Totals) -> NDArray:
        with np.errstate(divide="ignore"):
            logs = np.log2(np.abs(backend.download(total.sums)))
        return np.subtract(logs, backend.download(total.shifts), out=logs)

    least = np.min([size(total) for total in totals[1:]], axis=0) if summand.slopes else size(totals[0])
    if summand.slopes and job.log:
        least = np.clip(least, (plain := size(totals[0])) + math.log2(LEAST_SLOPE), plain)
    if summand.factors is not None:
        weight -= job.points.d * math.log2(summand.factor_range[0])
    np.maximum(least, log2_floor - math.log2(tolerance), out=least)
    return np.subtract(weight - math.log2(tolerance * _SHARE), least, out=least)


def _listed(job: Job, domain: Domain, widths: NDArray, bits: float) -> dict[int, list[tuple[float, float]]]:
    """The images on each axis that can matter to some location."""
    summand, lists = job.summand, {}
    widest = widths * summand.factor_range[1]
    for k in domain.axes:
        reach = widest[k] * math.sqrt(summand.squared_reach(bits + _LIST_BITS))
        if summand.profile == GAUSSIAN and job.frame.is_diagonal:
            # Axes factorise, so far images are small beside each point's own nearest ones.
            beside_nearest = summand.squared_reach(_LIST_BITS - math.log2(job.budget.tolerance * _SHARE))
            reach = min(reach, math.hypot(2 * domain.length(k), widest[k] * math.sqrt(beside_nearest)))
        lists[k] = domain.images(k, job.points.box, reach)
    return lists


def _needed(
    job: Job, lists: dict[int, list[tuple[float, float]]], widths: NDArray, x: NDArray, room: NDArray
) -> Iterator[tuple[NDArray, NDArray, NDArray]]:
    """Each image's signs and offsets, and the rows of `x` that it brings near the points. The identity is left out."""
    host, joined, box = registry.host(job.backend), job.frame.is_diagonal, job.points.box
    axes = [k for k in lists if len(lists[k]) > 1]
    # The rows are each axis's sign, offset, low end, high end and scale.
    start = np.vstack([np.ones_like(widths), np.zeros_like(widths), box, 1 / widths])
    # An axis whose image is not yet chosen may still come as near as it likes.
    start[2:4, axes] = [[-np.inf], [np.inf]]
    pending: list[tuple[int, NDArray, NDArray | None]] = [(0, start, None)]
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
            near = host.near_images(x, rows, chosen, joined, room) if index else rows
            if near is None or len(near):
                pending.append((depth + 1, chosen, near))
    raise too_many_images()


def _image_targets(job: Job, targets: Targets, x: NDArray, signs: NDArray, offsets: NDArray, rows: NDArray) -> Targets:
    backend, grid = job.backend, targets.grid
    if grid is None:
        moved = registry.host(backend).move(x, rows, signs, offsets)
        return Targets(backend, backend.upload(moved), backend.upload(rows))
    # The image of a part of a grid is a grid, which a lattice may have been made for.
    shape = [len(axis) for axis in grid.axes]
    used = [np.flatnonzero(np.bincount(index)) for index in np.unravel_index(rows, shape)]
    axes = tuple(
        signs[k] * axis[kept] + offsets[k] for k, axis, kept in zip(grid.columns, grid.axes, used, strict=True)
    )
    nodes = np.ravel_multi_index(np.ix_(*used), shape).ravel().astype(np.int32)
    return Targets(backend, GridTable(axes, grid.columns), backend.upload(nodes))


def add_images(
    job: Job,
    domain: Domain,
    log2_weight: float,
    targets: Targets,
    totals: Sequence[Totals],
    add: Callable[[Job, Targets], None],
) -> NDArray | None:
    """Call `add` for the targets and for their images. Return which targets lie beyond a wall, if any do."""
    (tolerance, log2_floor), summand, matrix = job.budget, job.summand, job.frame.matrix
    targets, outside = _fold(job, domain, targets)
    own = Budget(tolerance * (1 - 2 * _SHARE), log2_floor - 1)
    add(job._replace(budget=own), targets)

    x, bits = job.backend.download(targets.x()), _spare_bits(job, totals, log2_weight)
    idle = outside
    if not targets.grid and job.backend.box(targets.x()) is None:
        idle = ~np.isfinite(x).all(axis=1) | (outside is not None and outside)
    if idle is not None:
        bits[idle] = -np.inf
    widths = 1 / matrix[:, 0] if job.frame.is_diagonal else np.hypot.reduce(np.abs(np.linalg.inv(matrix)), axis=1)
    lists = _listed(job, domain, widths, float(bits.max()))
    count = math.prod(float(len(images)) for images in lists.values())
    factors: NDArray | float = summand.factor_range[1]
    if summand.location_factors is not None:
        factors = summand.location_factors[job.start : job.start + len(x)]
    room = np.empty(len(x))
    np.multiply(summand.squared_reach(bits + math.log2(count)), factors * factors * 1.001, out=room)
    if idle is not None:
        room[idle] = 0

    job = job._replace(budget=Budget(own.tolerance, log2_floor + math.log2(_SHARE / count)))
    for signs, offsets, rows in _needed(job, lists, widths, x, room):
        image = Image(signs, tolerance * _SHARE / count)
        add(job._replace(image=image), _image_targets(job, targets, x, signs, offsets, rows))
    return outside
