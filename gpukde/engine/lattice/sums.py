"""The lattice method: spread, blur axis by axis, read, and certify. Lengths are in bandwidths."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.constants import LATTICE_SHIFT, UNITS
from gpukde.backend.lattice import Sieve
from gpukde.backend.records import Band, Buffer, Certificate, Mesh, Report
from gpukde.engine import tuning
from gpukde.engine.boundaries.bands import FoldedBand, FoldedBands
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.lattice.bands import UNIT, apply_bands, spline_band, stencil_band
from gpukde.engine.lattice.cells import Cells
from gpukde.engine.lattice.core import Core
from gpukde.engine.lattice.culling import Rim
from gpukde.engine.lattice.pages import SIDE, Pages
from gpukde.engine.lattice.spline import Spline, taps
from gpukde.engine.lattice.window import Window
from gpukde.engine.pairs.details import own_terms
from gpukde.engine.points import Chunk
from gpukde.engine.tables import GridTable

# A rim of more points is not kept for culling.
_KEPT_RIM = 1 << 21


class LatticeMethod(NamedTuple):
    """A lattice over `window`, whose bands stop at `reach`.

    If `guarded`, points may lie outside the window. With no `reader`, a grid is read straight off the lattice.
    Otherwise that spline gathers from a second lattice, wider by `margin`, whose step is a multiple of the first's.
    If there is a `core`, `spline` spreads only the rim around it. With `pages`, the lattice is sparse, and leaves
    out the points beyond the window, which must be out of reach.
    """

    spline: Spline
    window: Window
    guarded: bool
    reach: float
    reader: Spline | None
    margin: float
    core: Core | None = None
    pages: Pages | None = None

    def layers(self) -> list["LatticeMethod"]:
        """The lattices whose sums are added up."""
        if self.core is None:
            return [self]
        return [self, self._replace(spline=self.core.spline, window=self.core.window, guarded=False)]


def longest_run(tolerance: float) -> int:
    """How many points one node may sum before their rounding takes a third of the tolerance."""
    return int(tolerance / UNIT / 3)


def longest_sum(job: Job, n: int, spline: Spline, reach: float) -> float:
    """How many roundings one term can go through."""
    return (
        min(n, longest_run(job.lattice_tolerance)) + job.points.d * (2 * reach / spline.step + 4 * spline.order) + 100
    )


def tap_rounding(job: Job, order: Any) -> Any:
    """The relative error of a stencil in float32, or zero unless that is faster and takes little of the tolerance."""
    rounding = 2.0**-24 * (job.points.d * (4 * order - 6) + 3)
    pays = job.backend.float64_cost > 1 and not job.spec.slopes
    return rounding * (pays & (rounding < job.budget.tolerance / 3))


def lattice_mesh(job: Job, method: LatticeMethod, axes: tuple[int, ...]) -> Mesh:
    order, step = method.spline
    guard = order * method.guarded
    low, high = np.array(method.window.low)[list(axes)], np.array(method.window.high)[list(axes)]
    # Half a node to spare at each end keeps rounding from pushing a point out.
    sizes = np.floor((high - low) / step).astype(int) + 2 * guard + order + 1
    transform = np.vstack([method.window.anchor, guard + 0.5 - low / step, job.to_bandwidths[list(axes)] / step])
    return Mesh(transform, tuple(sizes.tolist()), guard)


def grid_places(method: LatticeMethod, mesh: Mesh, grid: GridTable) -> list[NDArray]:
    """Where a grid's axes lie among the nodes, on a mesh whose axes are in the grid's order."""
    # A stencil is centred so many nodes past its position.
    (anchor, offset, *matrix), centre = mesh.transform, method.spline.order / 2 - 1
    with np.errstate(over="ignore"):
        return [(grid.axes[a] - anchor[k]) * matrix[a][k] + offset[a] + centre for a, k in enumerate(grid.columns)]


def second_lattice(method: LatticeMethod, mesh: Mesh) -> tuple[Mesh, list[NDArray]]:
    """The mesh that the reader gathers from, and where its nodes lie among those of the first."""
    (order, step), reader, (anchor, offset, *matrix) = method.spline, method.reader, mesh.transform
    assert reader is not None
    ratio, extra = round(reader.step / step), math.ceil(method.margin / step) - mesh.guard
    sizes = tuple((size - order + 2 * extra) // ratio + reader.order + 1 for size in mesh.sizes)
    places = [(np.arange(size) - (reader.order / 2 - 1)) * ratio - extra + (order / 2 - 1) for size in sizes]
    return Mesh(np.vstack([anchor, np.vstack([offset + extra, *matrix]) / ratio]), sizes), places


class _Spreader:
    """Spreads about `n` points onto one layer. Long sums go in runs, which are joined by Kahan's sum."""

    def __init__(self, job: Job, layer: LatticeMethod, axes: tuple[int, ...], n: int, long: bool) -> None:
        self._job, self._mesh, self._order = job, lattice_mesh(job, layer, axes), layer.spline.order
        self._move: Callable[[Buffer], Buffer] = lambda x: x
        if layer.pages:
            self._move, self._mesh = partial(layer.pages.move, job, self._mesh), layer.pages.stacked(self._mesh)
        backend, nodes, run = job.backend, math.prod(self._mesh.sizes), longest_run(job.lattice_tolerance)
        self._step = min(run, tuning.SPREAD_ROWS)
        self._copies = backend.zeros((backend.lattice.copies(nodes, min(n, run)), nodes))
        self._total = (backend.zeros((nodes,)), backend.zeros((nodes,))) if long else None

    def add(self, chunk: Chunk, sieve: Sieve | None, report: Callable[[int], None]) -> Chunk | None:
        """Return the points that the sieve holds back."""
        job, backend, (x, w, *_), held = self._job, self._job.backend, chunk, []
        how = job.points.weight_scale, self._mesh, taps(self._order), tap_rounding(job, self._order) > 0, sieve
        for start in range(0, len(x), self._step):
            rows = slice(start, start + self._step)
            held.append(
                (start, backend.lattice.spread(self._move(x[rows]), w if w is None else w[rows], *how, self._copies))
            )
            if self._total:
                backend.lattice.add_copies(self._copies, *self._total)
            report(len(x[rows]))
        lists = [backend.array(rows) + start for start, rows in held if len(rows)]
        return chunk.subset(backend, backend.upload(backend.xp.concatenate(lists))) if lists else None

    def lattice(self) -> Buffer:
        if self._total:
            return self._total[0]
        lattice = self._copies[:1].reshape(self._copies.shape[1])
        if len(self._copies) > 1:
            self._job.backend.lattice.add_copies(self._copies[1:], lattice, None)
        return lattice


def _spread(
    job: Job, method: LatticeMethod, point_set: PointSet, axes: tuple[int, ...], report: Report
) -> tuple[list[Buffer], list[Chunk] | None]:
    """The lattice of each layer, and the points of the rim if there is one and it is small enough to keep."""
    n, core, done, sieve = point_set.n, method.core, 0, None
    counts, long = (math.ceil(n * core.rim_share), n) if core else (n,), n > longest_run(job.lattice_tolerance)
    layers = [_Spreader(job, layer, axes, count, long) for layer, count in zip(method.layers(), counts, strict=True)]
    rim: list[Chunk] | None = None
    if core:
        sieve, rim = Sieve(Cells.over(job, method.window).mesh, job.backend.upload(core.mask)), []

    def count(rows: int) -> None:
        nonlocal done
        report((done := done + rows) / n)

    for chunk in point_set.chunks():
        if held := layers[-1].add(chunk, sieve, count):
            layers[0].add(held, None, lambda rows: None)
            rim = [*rim, held] if rim is not None and sum(len(each.x) for each in (*rim, held)) <= _KEPT_RIM else None
    return [layer.lattice() for layer in layers], rim


def _core_masses(job: Job, method: LatticeMethod, axes: tuple[int, ...], lattice: Buffer) -> NDArray:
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
        result = lattice
        for size, band in zip(mesh.sizes, chain, strict=True):
            if pages and result is lattice:
                held = lattice[SIDE**2 :].reshape(len(pages.corners), SIDE, SIDE)
                multiply = partial(job.backend.lattice.band_pages, held, pages.corners, mesh.sizes[1])
            else:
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
    job: Job, method: LatticeMethod, point_set: PointSet, targets: Targets, report: Report, rims: list[Rim]
) -> list[Buffer]:
    """At the targets: the plain sums and their upper bounds, then each moment, and for a slope its error's excess.

    A slope that is not for a log comes without the plain sums.
    """
    reader, moments, core = method.reader, job.spec.moments, method.core
    grid = None if reader else targets.grid
    axes = grid.columns if grid else tuple(range(job.points.d))
    details = *method[:3], core, method.pages, axes, job.budget.tolerance, job.lattice_tolerance
    lattices, rim = job.prepared(point_set.key, details, partial(_spread, job, method, point_set, axes, report))
    if core and rim:
        key = None if point_set.key is None else (point_set.key, details)
        points = point_set._replace(n=sum(len(chunk.x) for chunk in rim), key=key, chunks=lambda: rim)
        rims.append(Rim(points, core.mask, partial(_core_masses, job, method, axes, lattices[-1])))

    def blur(places_on: Callable[[LatticeMethod, Mesh], list[NDArray]]) -> Iterator[Buffer]:
        blurs: list[Iterator[Buffer]] = []
        for layer in method.layers():
            mesh, splines = lattice_mesh(job, layer, axes), (layer.spline, reader) if reader else (layer.spline,)
            # The core's places may have gone through the rim's mesh.
            extent = method.window.raw_extent(job) * (1 if layer is method else 3)
            if method.pages:
                # The points have been moved down the stack of pages.
                extent = 2 * (extent + len(lattices[0]) / SIDE * layer.spline.step / np.diag(job.to_bandwidths))
            places = enumerate(places_on(layer, mesh))
            bands = [FoldedBands(job, splines, method.reach, mesh, a, extent, nodes) for a, nodes in places]
            blurs.append(_blurs(job, bands, mesh, lattices[len(blurs)], axes, method.pages))
        return map(partial(_total, job), *blurs)

    if grid:
        return list(blur(partial(grid_places, grid=grid)))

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
    if bands := _reading_bands(job, targets.grid, wider, reader.order):
        return [apply_bands(job.backend, bands, wider, lattice) for lattice in blurred]
    gather = partial(job.backend.lattice.gather, targets.x(), wider, taps(reader.order))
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


def _has_light_points(job: Job, point_set: PointSet) -> bool:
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
) -> Buffer:
    """Add the point set's sums to the totals wherever they can be certified. Return the other targets' indices.

    If the method leaves a rim for culling, that is put in `rims`.
    """
    backend, d, (tolerance, log2_floor), slopes = job.backend, job.points.d, job.budget, job.spec.slopes
    results, shift = (
        _read(job, method, point_set, targets, report, [] if rims is None else rims),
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
    if not 0 < floor < 2 * underflow or _has_light_points(job, point_set):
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
