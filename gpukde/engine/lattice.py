"""The lattice method: spread, blur axis by axis, read, and certify. Lengths are in bandwidths."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.base import Band, Buffer, Certificate, Mesh, Report
from gpukde.backend.constants import BAND, LATTICE_SHIFT
from gpukde.engine import tuning
from gpukde.engine.job import Cloud, Job, Targets, Totals
from gpukde.engine.spline import Spline, envelope, sharpened, taps
from gpukde.engine.window import Window

UNIT = 2.0**-53


class LatticeMethod(NamedTuple):
    """A lattice over `window`, whose bands stop at `reach`.

    If `guarded`, points may lie outside the window. With no `reader`, a grid is read straight off the lattice.
    Otherwise that spline gathers from a second lattice, wider by `margin`, whose step is a multiple of the first's.
    """

    spline: Spline
    window: Window
    guarded: bool
    reach: float
    reader: Spline | None
    margin: float


def longest_run(tolerance: float) -> int:
    """How many points one node may sum before their rounding takes a third of the tolerance."""
    return int(tolerance / UNIT / 3)


def _mesh(job: Job, method: LatticeMethod, axes: tuple[int, ...]) -> Mesh:
    order, step = method.spline
    guard = order * method.guarded
    low, high = np.array(method.window.low)[list(axes)], np.array(method.window.high)[list(axes)]
    # Half a node to spare at each end keeps rounding from pushing a point out.
    sizes = np.floor((high - low) / step).astype(int) + 2 * guard + order + 1
    transform = np.vstack([method.window.anchor, guard + 0.5 - low / step, job.to_bandwidths[list(axes)] / step])
    return Mesh(transform, tuple(sizes.tolist()), guard)


def _spread(job: Job, cloud: Cloud, mesh: Mesh, order: int, report: Report) -> Buffer:
    backend, nodes, run = job.backend, math.prod(mesh.sizes), longest_run(job.budget.tolerance)
    copies = backend.zeros((backend.copies(nodes, min(cloud.n, run)), nodes))
    lattice, carry = (backend.zeros((nodes,)), backend.zeros((nodes,))) if cloud.n > run else (None, None)
    step, done = min(run, tuning.SPREAD_ROWS), 0
    for x, w, _ in cloud.pieces():
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            backend.spread(x[rows], w if w is None else w[rows], job.points.weight_scale, mesh, taps(order), copies)
            if lattice is not None:
                backend.fold(copies, lattice, carry)
            report((done := done + len(x[rows])) / cloud.n)
    if lattice is None:
        lattice = copies[:1].reshape(nodes)
        if len(copies) > 1:
            backend.fold(copies[1:], lattice, None)
    return lattice


def _blocks(
    nodes: NDArray, reach: float, size: int, guard: int, edge: float, regular: bool
) -> tuple[NDArray, NDArray, NDArray]:
    """Lay out a band to places that are `nodes` along an axis, with a `reach` in nodes.

    Return its blocks, those of them that have to be filled (each with its guard), and the places of those.
    """
    first_block = nodes[0] + (nodes[1] - nodes[0]) * np.arange(BAND) if regular else None
    places = np.append(nodes, np.full(-len(nodes) % BAND, nodes[-1])).reshape(-1, BAND)
    start, stop = np.ceil(places.min(axis=1) - reach), np.floor(places.max(axis=1) + reach) + 1
    # A guard stands for all that lies beyond it, so every place on its side reads it.
    first = np.where(start <= edge, 0, np.minimum(start, size - guard))
    last = np.where(stop >= size - edge, size, np.maximum(stop, guard))
    # On regular places, every block that touches no guard is a part of one and the same block.
    own = np.full(len(first), True) if first_block is None else (guard > 0) & ((first == 0) | (last == size))
    filled, places = np.column_stack([first, last, first, np.full(len(first), guard)])[own], places[own]
    if first_block is not None:
        whole = np.ceil(first_block[0] - reach), np.floor(first_block[-1] + reach) + 1, 0, 0
        filled, places = np.vstack([filled, whole]), np.vstack([places, first_block])
    lengths = filled[:, 1] - filled[:, 0]
    filled[:, 2] = np.cumsum(lengths) - lengths
    blocks = np.column_stack([first, last, filled[-1, 2] + first - start])
    blocks[own, 2] = filled[: np.count_nonzero(own), 2]
    return blocks.astype(np.int64), filled.astype(np.int64), places


def _bands(job: Job, method: LatticeMethod, mesh: Mesh, axis: int, nodes: NDArray) -> list[Band]:
    """The matrices of values and of upper bounds, from one axis of the mesh to places that are `nodes` along it."""
    splines = (method.spline, method.reader) if method.reader else (method.spline,)
    step, size = method.spline.step, mesh.sizes[axis]
    reach = method.reach / step
    # A guard's points lie up to here, plus the half stencil by which a reader looks around.
    edge = sum(s.order / 2 * s.step / step for s in splines) + mesh.guard if mesh.guard else 0.0
    blocks, filled, places = _blocks(
        np.clip(nodes, -1e15, 1e15), reach, size, mesh.guard, edge, method.reader is not None
    )
    # A position's rounding grows with the raw distances that go into it.
    extent = np.abs(mesh.transform[2 + axis]).dot(method.window.raw_extent(job)) + size + 2 * reach
    profile = step, method.reach, edge, sharpened(splines), envelope(splines), 4 * UNIT * extent * step
    matrices = registry.host(job.backend).band_matrices(places, filled, size, profile)
    blocks = job.backend.upload(blocks)
    return [Band(len(nodes), blocks, job.backend.upload(matrix)) for matrix in matrices]


def _blur(job: Job, method: LatticeMethod, mesh: Mesh, lattice: Buffer, places: list[NDArray]) -> list[Buffer]:
    """The values and the upper bounds at every combination of the places on each axis."""
    bands = [_bands(job, method, mesh, axis, nodes) for axis, nodes in enumerate(places)]
    results = []
    for chain in zip(*bands, strict=True):
        result = lattice
        for size, band in zip(mesh.sizes, chain, strict=True):
            result = job.backend.band(result.reshape(size, result.size // size), band)
        results.append(result.reshape(result.size))
    return results


def _read(job: Job, method: LatticeMethod, cloud: Cloud, targets: Targets, report: Report) -> list[Buffer]:
    (order, step), reader = method.spline, method.reader
    grid = None if reader else targets.grid
    axes = grid.columns if grid else tuple(range(job.points.d))
    mesh = _mesh(job, method, axes)
    details = method.spline, method.window, method.guarded, axes, job.budget.tolerance
    lattice = partial(job.prepared, cloud.key, details, partial(_spread, job, cloud, mesh, order, report))
    anchor, offset, *matrix = mesh.transform
    # A stencil is centred so many nodes past its position.
    centre = order / 2 - 1
    if grid:
        with np.errstate(over="ignore"):
            places = [(grid.axes[a] - anchor[k]) * matrix[a][k] + offset[a] + centre for a, k in enumerate(axes)]
        return _blur(job, method, mesh, lattice(), places)

    assert reader is not None
    ratio, extra = round(reader.step / step), math.ceil(method.margin / step) - mesh.guard
    sizes = tuple((size - order + 2 * extra) // ratio + reader.order + 1 for size in mesh.sizes)
    wider = Mesh(np.vstack([anchor, np.vstack([offset + extra, *matrix]) / ratio]), sizes)
    places = [(np.arange(size) - (reader.order / 2 - 1)) * ratio - extra + centre for size in sizes]
    blurred = job.prepared(cloud.key, (method, details), lambda: _blur(job, method, mesh, lattice(), places))
    return list(job.backend.gather(targets.x(), wider, taps(reader.order), *blurred))


def add_lattice(
    job: Job, method: LatticeMethod, cloud: Cloud, targets: Targets, totals: Totals, report: Report
) -> Buffer:
    """Add the cloud's sums to the totals wherever they can be certified. Return the other targets' indices."""
    (order, step), d, (tolerance, log2_floor) = method.spline, job.points.d, job.budget
    values, uppers = _read(job, method, cloud, targets, report)
    # Every sum has terms of one sign, so its relative rounding is at most UNIT for each term.
    terms = min(cloud.n, longest_run(tolerance)) + d * (2 * method.reach / step + 4 * order) + 100
    shift = d * LATTICE_SHIFT
    # What the bands cut off, and what underflows.
    lost = 3 * d * cloud.weight * 2 ** (shift - method.reach**2 / 2 * math.log2(math.e)) + cloud.n * 2.0 ** (
        shift - 1060
    )
    certificate = Certificate(tolerance - terms * UNIT, 2 ** (log2_floor + shift) * (1 - terms * UNIT) - lost, shift)
    return job.backend.certify(values, uppers, certificate, targets.rows, cloud.sign, *totals)
