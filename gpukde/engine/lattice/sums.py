"""The lattice method: spread, blur axis by axis, read, and certify. Lengths are in bandwidths."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.constants import LATTICE_SHIFT, UNITS
from gpukde.backend.records import Band, Buffer, Certificate, Mesh, Report
from gpukde.engine.boundaries.bands import FoldedBand, FoldedBands
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.lattice.bands import UNIT, apply_bands, spline_band, stencil_band
from gpukde.engine.lattice.cells import Cells
from gpukde.engine.lattice.culling import Rim
from gpukde.engine.lattice.method import (
    LatticeMethod,
    grid_places,
    lattice_mesh,
    longest_sum,
    second_lattice,
    tap_rounding,
)
from gpukde.engine.lattice.pages import Pages, page_table, read_grid
from gpukde.engine.lattice.spline import taps
from gpukde.engine.lattice.spreading import spread
from gpukde.engine.pairs.details import own_terms
from gpukde.engine.tables import GridTable


class Ready(NamedTuple):
    """What was spread elsewhere, and whether that `has_light_points`. The point set's chunks are then not read."""

    lattices: list[Buffer]
    light: bool


def core_masses(job: Job, method: LatticeMethod, axes: tuple[int, ...], lattice: Buffer) -> NDArray:
    """At least the core's weight in each of the window's cells: that of all the nodes which a cell's points touch."""
    backend, cells, layer = job.backend, Cells.over(job, method.window), method.layers()[-1]
    (order, step), mesh, bands = layer.spline, lattice_mesh(job, layer, axes), []
    for k, size in zip(axes, mesh.sizes, strict=True):
        length = min(math.ceil((cells.stops[k, 1] - cells.starts[k, 1]) / step) + order + 1, size)
        firsts = np.clip((cells.starts[k] - layer.window.low[k]) / step, 0, size - length).astype(np.int64)
        bands.append(stencil_band(backend, firsts, np.ones((len(firsts), length))))
    sums = backend.download(apply_bands(backend, bands, mesh, lattice))
    return sums.reshape(cells.mesh.sizes).transpose(np.argsort(axes)).ravel()


def _total(job: Job, total: Buffer, *others: Buffer) -> Buffer:
    for other in others:
        job.backend.lattice.add_copies(other.reshape(1, len(other)), total, None)
    return total


def _blurs(
    job: Job, bands: list[FoldedBands], mesh: Mesh, lattice: Buffer, axes: tuple[int, ...], pages: Pages | None
) -> Iterator[Buffer]:
    """The results of `_read`, at every combination of the bands' places."""

    def product(chain: list[FoldedBand]) -> Buffer:
        if pages:
            return pages.blur(job.backend, chain, lattice)
        result = lattice
        for size, band in zip(mesh.sizes, chain, strict=True):
            multiply = partial(job.backend.lattice.band, result.reshape(size, result.size // size))
            result = band.apply(job.backend, multiply)
        return result.reshape(result.size)

    moments = job.spec.moments
    values, uppers = map(list, zip(*(band.gaussian() for band in bands), strict=True))
    if job.log or not job.spec.slopes:
        yield from (product(values), product(uppers))
    for orders in moments.orders(len(axes)) if moments else ():
        yield product([band.hermite(orders[k]) for band, k in zip(bands, axes, strict=True)])
        if job.spec.slopes:
            axis = axes.index(orders.index(1))
            # The rounding of each of the three products.
            rounding = 3 * UNIT * longest_sum(job, job.points.n, bands[0].splines[0], bands[0].reach)
            credits, errors = list(values), list(uppers)
            credits[axis], errors[axis] = bands[axis].slope_excess(job.budget.tolerance, rounding)
            yield _total(job, product(errors), product(credits))


def _moved(method: LatticeMethod, layer: LatticeMethod, places: list[NDArray]) -> list[NDArray]:
    """Places among the nodes of the method's own lattice, on each whitened axis, among those of one of its layers."""
    if layer is method:
        return places
    start, own_start = (each.spline.order * (each.guarded + 0.5) - 0.5 for each in (method, layer))
    gaps = np.subtract(method.window.low, layer.window.low)
    return [
        ((nodes - start) * method.spline.step + gap) / layer.spline.step + own_start
        for nodes, gap in zip(places, gaps, strict=True)
    ]


def _reading_bands(job: Job, grid: GridTable | None, mesh: Mesh, order: int) -> list[Band]:
    """What gathers a whole grid axis by axis, if its axes are those of the mesh and lie within it."""
    if grid is None or grid.d == 1 or grid.columns != tuple(range(grid.d)) or not job.whitening.is_diagonal:
        return []
    anchor, offset, *matrix = mesh.transform
    with np.errstate(over="ignore"):
        positions = [(axis - anchor[k]) * matrix[k][k] + offset[k] for k, axis in enumerate(grid.axes)]
    if any(at.min() < 0 or at.max() >= size - order + 1 for at, size in zip(positions, mesh.sizes, strict=True)):
        return []
    return [spline_band(job.backend, order, at) for at in positions]


def _read(
    job: Job,
    method: LatticeMethod,
    point_set: PointSet,
    targets: Targets,
    report: Report,
    rims: list[Rim],
    ready: Ready | None,
) -> list[Buffer]:
    """At the targets: the plain sums and their upper bounds, then each moment, and for a slope its error's excess.

    A slope that is not for a log comes without the plain sums.
    """
    reader, moments, core, pages = method.reader, job.spec.moments, method.core, method.pages
    grid = None if reader else targets.within
    axes = grid.columns if grid else tuple(range(job.points.d))
    details = *method[:3], core, axes, job.budget.tolerance, job.lattice_tolerance
    # No other targets would need the same pages.
    job = job._replace(cache=None) if pages else job
    make = partial(spread, job, method, point_set, axes, report)
    lattices, rim = (ready.lattices, None) if ready else job.prepared(point_set.key, details, make)
    if core and rim:
        key = None if point_set.key is None else (point_set.key, details)
        points = point_set._replace(n=sum(len(chunk.x) for chunk in rim), key=key, chunks=lambda: rim)
        rims.append(Rim(points, core.mask, partial(core_masses, job, method, axes, lattices[-1])))

    def blur(places_on: Callable[[LatticeMethod, Mesh], list[NDArray]]) -> Iterator[Buffer]:
        blurs: list[Iterator[Buffer]] = []
        for layer in method.layers():
            mesh, splines = lattice_mesh(job, layer, axes), (layer.spline, reader) if reader else (layer.spline,)
            # The core's places may have gone through the rim's mesh.
            extent = method.window.raw_extent(job) * (1 if layer is method else 3)
            places = enumerate(places_on(layer, mesh))
            bands = [
                FoldedBands(job, splines, method.reach, mesh, a, extent, nodes, bool(pages)) for a, nodes in places
            ]
            blurs.append(_blurs(job, bands, mesh, lattices[len(blurs)], axes, pages))
        return map(partial(_total, job), *blurs)

    if grid:
        blurred = blur(partial(grid_places, grid=grid))
        return read_grid(job.backend, pages, targets, blurred) if pages else list(blurred)

    assert reader is not None
    wider, regular = second_lattice(method, lattice_mesh(job, method, axes))

    def places(layer: LatticeMethod, mesh: Mesh) -> list[NDArray]:
        return _moved(method, layer, regular)

    if job.cache is None:
        # Two at a time, so that many moments take no more memory than one.
        blurred = blur(places)
    else:
        outputs = moments and (moments.hermites.tobytes(), moments.axes, job.log), job.walls is None
        blurred = iter(job.prepared(point_set.key, (method, details, outputs), lambda: list(blur(places))))
    if not pages and (bands := _reading_bands(job, targets.grid, wider, reader.order)):
        return [apply_bands(job.backend, bands, wider, lattice) for lattice in blurred]
    table = page_table(job.backend, pages.results, wider.sizes) if pages else None
    gather = partial(job.backend.lattice.gather, targets.x(), wider, taps(reader.order), table=table)
    results: list[Buffer] = []
    while two := list(islice(blurred, 2)):
        results += gather(two[0], two[-1])[: len(two)]
        # Or they would still be held while the next two are made.
        two.clear()
    return results


def _hermite(order: int, t: Array) -> Array:
    before, value = 0.0, 1.0
    for degree in range(order):
        before, value = value, value * t - degree * before
    return value


def _own(job: Job, point_set: PointSet, targets: Targets, shift: float) -> Iterator[Buffer | None]:
    """What each target's own point adds to the plain sum, and then to each moment, if it is to be left out."""
    d, moments = job.points.d, job.spec.moments
    if not job.spec.skips:
        yield from repeat(None)
    xp, (weights, offsets) = job.backend.xp, own_terms(job, point_set.sign, targets)
    t = [0.0] * d if offsets is None else [offsets[:, k] for k in range(d)]
    exponents = shift - sum(gaps * gaps for gaps in t) * UNITS**2
    terms = weights * namespace(exponents).exp2(exponents)
    for orders in [(0,) * d, *(moments.orders(d) if moments else ())]:
        values = xp.empty(targets.size)
        values[:] = terms * math.prod(_hermite(order, gaps) for order, gaps in zip(orders, t, strict=True))
        yield job.backend.upload(values)


def has_light_points(job: Job, point_set: PointSet) -> bool:
    boxes = (job.backend.box(w.reshape(len(w), 1)) for _, w, *_ in point_set.chunks() if w is not None)
    return any(box is None or np.abs(box).min() * job.points.weight_scale < 2.0**-600 for box in boxes)


def add_lattice(
    job: Job,
    method: LatticeMethod,
    point_set: PointSet,
    targets: Targets,
    totals: Sequence[Totals],
    report: Report,
    rims: list[Rim] | None = None,
    ready: Ready | None = None,
) -> Buffer:
    """Add the point set's sums to the totals wherever they can be certified. Return the other targets' indices.

    If the method leaves a rim for culling, that is put in `rims`.
    """
    backend, d, (tolerance, log2_floor), slopes = job.backend, job.points.d, job.budget, job.spec.slopes
    results, shift = (
        _read(job, method, point_set, targets, report, [] if rims is None else rims, ready),
        float(d * LATTICE_SHIFT),
    )
    # Every sum has terms of one sign, so its relative rounding is at most UNIT for each term.
    rounding = max(
        UNIT * longest_sum(job, point_set.n, layer.spline, method.reach) + tap_rounding(job, layer.spline.order)
        for layer in method.layers()
    )
    # What the bands cut off, and what underflows. Beside a point that is not very light, the second is no error at all.
    gain = job.image_gain * (method.reach**2 if slopes else 1)
    floor = 2 ** (log2_floor + shift) * (1 - rounding)
    floor -= gain * 3 * d * point_set.weight * 2 ** (shift - (method.reach * UNITS) ** 2)
    underflow = gain * point_set.n * 2.0 ** (shift - 1060)
    if not 0 < floor < 2 * underflow or (ready.light if ready else has_light_points(job, point_set)):
        floor -= underflow
    plain = Certificate(tolerance, rounding, floor, job.image.share if job.image else 0.0, shift, False)
    signed, own = plain._replace(signed=True), _own(job, point_set, targets, shift)
    failed = backend.zeros((targets.size,), np.int32) if len(results) > 2 else None

    def certify(output: int, values: Buffer, bounds: Buffer | None, sign: float) -> Buffer:
        certificate = signed if output else plain
        return backend.lattice.certify(
            values, bounds, certificate, next(own), failed, targets.rows, sign, *totals[output]
        )

    if not slopes:
        values, uppers, *moments = results
        failures = certify(0, values, uppers, point_set.sign)
        for output, moment in enumerate(moments, 1):
            certify(output, moment, None, point_set.sign)
        return failures
    signs = [point_set.sign] * job.log + [job.sign(point_set, k) for k in range(len(slopes))]
    *others, last = zip(range(not job.log, len(slopes) + 1), results[::2], results[1::2], signs, strict=True)
    # All must pass before any is added.
    for output, values, bounds, _ in others:
        certify(output, values, bounds, 0)
    failures = certify(*last)
    for output, values, _, sign in others:
        certify(output, values, None, sign)
    return failures
