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
from gpukde.engine.spline import Spline, taps
from gpukde.engine.window import Window

UNIT = 2.0**-53


class LatticeMethod(NamedTuple):
    """A lattice over `window`, whose bands stop at `reach`.

    If `guarded`, points may lie outside the window. A grid is read straight off the lattice if `on_grid`. Other
    locations are gathered from a second lattice, which is wider by `margin`.
    """

    spline: Spline
    window: Window
    guarded: bool
    reach: float
    on_grid: bool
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


def _bands(job: Job, method: LatticeMethod, mesh: Mesh, axis: int, positions: NDArray, passes: int) -> list[Band]:
    """The matrices of values and of upper bounds, from one axis of the mesh to `positions` on it."""
    spline, size, guard = method.spline, mesh.sizes[axis], mesh.guard
    # A position's stencil is centred this far along.
    nodes = np.clip(positions + (spline.order / 2 - 1), -1e15, 1e15)
    nodes = np.append(nodes, np.full(-len(nodes) % BAND, nodes[-1]))
    reach, grouped = method.reach / spline.step, nodes.reshape(-1, BAND)
    first, last = np.ceil(grouped.min(axis=1) - reach), np.floor(grouped.max(axis=1) + reach) + 1
    if guard:
        first, last = np.where(first <= 2 * guard, 0, first), np.where(last >= size - 2 * guard, size, last)
    first, last = np.clip(first, 0, size - guard).astype(int), np.clip(last, guard, size).astype(int)
    own = np.ones(len(first), bool)
    if passes == 2:
        # Between two lattices, all the blocks that touch no end are the same.
        inner = (first > 0) & (last < size)
        own[1:-1] = ~(inner[1:-1] & inner[:-2])
    lengths = (last - first) * own
    offsets = np.maximum.accumulate(np.where(own, np.cumsum(lengths) - lengths, 0))
    blocks = np.column_stack([first, last, offsets])

    # A position's rounding grows with the raw distances that go into it.
    extent = np.abs(mesh.transform[2 + axis]).dot(method.window.raw_extent(job)) + size + 2 * reach
    profile = (
        spline.step,
        method.reach,
        spline.sharpened(passes),
        spline.envelope(passes),
        4 * UNIT * extent * spline.step,
    )
    matrices = registry.host(job.backend).band_matrices(nodes, blocks, size, guard, profile, int(lengths.sum()))
    blocks = job.backend.upload(blocks)
    return [Band(len(positions), blocks, job.backend.upload(matrix)) for matrix in matrices]


def _blur(
    job: Job, method: LatticeMethod, mesh: Mesh, lattice: Buffer, positions: list[NDArray], passes: int
) -> list[Buffer]:
    """The values and the upper bounds at every combination of the positions on each axis."""
    bands = [_bands(job, method, mesh, axis, places, passes) for axis, places in enumerate(positions)]
    results = []
    for chain in zip(*bands, strict=True):
        result = lattice
        for size, band in zip(mesh.sizes, chain, strict=True):
            result = job.backend.band(result.reshape(size, result.size // size), band)
        results.append(result.reshape(result.size))
    return results


def _read(job: Job, method: LatticeMethod, cloud: Cloud, targets: Targets, report: Report) -> list[Buffer]:
    order, step = method.spline
    grid = targets.grid if method.on_grid else None
    axes = grid.columns if grid else tuple(range(job.points.d))
    mesh, details = _mesh(job, method, axes), (method.spline, method.window, method.guarded, axes)
    lattice = partial(job.prepared, cloud.key, details, partial(_spread, job, cloud, mesh, order, report))
    anchor, offset, *matrix = mesh.transform
    if grid:
        with np.errstate(over="ignore"):
            positions = [(grid.axes[a] - anchor[k]) * matrix[a][k] + offset[a] for a, k in enumerate(axes)]
        return _blur(job, method, mesh, lattice(), positions, 1)
    extra = math.ceil(method.margin / step) - mesh.guard
    wider = Mesh(np.vstack([anchor, offset + extra, *matrix]), tuple(size + 2 * extra for size in mesh.sizes))
    positions = [np.arange(size) - (extra + order / 2 - 1) for size in wider.sizes]
    blurred = job.prepared(cloud.key, method, lambda: _blur(job, method, mesh, lattice(), positions, 2))
    return list(job.backend.gather(targets.x(), wider, taps(order), *blurred))


def add_lattice(
    job: Job, method: LatticeMethod, cloud: Cloud, targets: Targets, totals: Totals, report: Report
) -> Buffer:
    """Add the cloud's sums to the totals wherever they can be certified. Return the other targets' indices."""
    (order, step), d, (tolerance, log2_floor) = method.spline, job.points.d, job.budget
    values, uppers = _read(job, method, cloud, targets, report)
    # Every sum has terms of one sign, so its relative rounding is at most UNIT for each term.
    terms = min(cloud.n, longest_run(tolerance)) + d * (2 * method.reach / step + 4 * order) + order**d + 64
    shift = d * LATTICE_SHIFT
    # What the bands cut off, and what underflows.
    lost = 3 * d * cloud.weight * 2 ** (shift - method.reach**2 / 2 * math.log2(math.e)) + cloud.n * 2.0 ** (
        shift - 1060
    )
    certificate = Certificate(tolerance - terms * UNIT, 2 ** (log2_floor + shift) * (1 - terms * UNIT) - lost, shift)
    return job.backend.certify(values, uppers, certificate, targets.rows, cloud.sign, *totals)
