"""The first lattice of a job whose points lie in parts, as steps that each may run in another process.

One step plans from a sample. Each part is then spread, the lattices are added, and one step blurs and certifies their
sum. It also says which cells matter to the locations that are left, so that each part can pick out its points there.
The requests of all steps have the survey of the whole, and the rows that are at hand. What they return is on the host.
"""

import math
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.arrays import Array, to_host
from gpukde.backend.protocol import Backend
from gpukde.engine.accuracy import LEAST_DENSITY, tilted_limit
from gpukde.engine.boundaries.images import add_images, fold_targets
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.lattice.cells import Cells
from gpukde.engine.lattice.culling import DROPPED_SHARE, cell_masses, wanted_cells
from gpukde.engine.lattice.method import LatticeMethod
from gpukde.engine.lattice.spreading import spread
from gpukde.engine.lattice.sums import Ready, add_lattice, core_masses, has_light_points
from gpukde.engine.planner.choice import choose
from gpukde.engine.points import Chunk
from gpukde.engine.request import Request
from gpukde.engine.tables import GridTable

# A lattice of more nodes takes longer to send than it saves.
_MOST_NODES = 1 << 22


class Rows(NamedTuple):
    x: NDArray
    w: NDArray | None


class SharedPlan(NamedTuple):
    """A lattice for each point set, and the grid that the locations were planned as."""

    methods: list[LatticeMethod]
    grid: GridTable | None


class Spread(NamedTuple):
    """A point set's lattices, and the `least` and the `most` that each of the window's cells weighs."""

    lattices: list[NDArray]
    light: bool
    least: NDArray
    most: NDArray

    def add(self, other: "Spread") -> "Spread":
        # The back end reuses its memory. A worker's allocator gives it back at once, and new pages are slow.
        pairs = zip(self.lattices, other.lattices, strict=True)
        lattices = [np.add(own, added, out=registry.cpu(1).empty(own.shape)) for own, added in pairs]
        return Spread(lattices, self.light or other.light, self.least + other.least, self.most + other.most)


class Leftover(NamedTuple):
    """The `rows` of the locations that are not certified, and for each point set the cells that are `wanted` there."""

    rows: NDArray
    wanted: list[NDArray]

    def needs_core(self, plan: SharedPlan) -> bool:
        pairs = zip(plan.methods, self.wanted, strict=False)
        return any(method.core and (wanted & method.core.mask).any() for method, wanted in pairs)


def downloaded(backend: Backend, chunks: Iterable[Chunk]) -> list[Rows]:
    return [Rows(backend.download(x), None if w is None else backend.download(w)) for x, w, *_ in chunks if len(x)]


def _job(request: Request, backend: Backend) -> Job:
    return request.job(backend)._replace(shared=True, cache=None)


def _folded(request: Request, job: Job, targets: Targets) -> tuple[Targets, Array | None]:
    return (targets, None) if request.domain is None else fold_targets(job, request.domain, targets)


def _ignore(done: float) -> None:
    pass


def plan_parts(request: Request, backend: Backend) -> SharedPlan | None:
    """From a sample of the points. None unless dense lattices are best, and serve all the locations at once."""
    job, (_, whole), methods = _job(request, backend), next(request.batches(backend)), []
    far = job.whitening.reach > tilted_limit(job.whitening, job.budget.tolerance)
    if job.has_images or far or whole.size < request.locations.n:
        return None
    targets = _folded(request, job, whole)[0]
    for point_set in request.point_sets(backend):
        sample = point_set._replace(listed=sum(len(chunk.x) for chunk in point_set.chunks()))
        _, lattice, wins = choose(job, sample, targets, targets.size, request.method, first=True)
        if lattice is None or not wins or lattice.method.pages or lattice.nodes > _MOST_NODES:
            return None
        methods.append(lattice.method)
    return SharedPlan(methods, whole.grid)


def _spread(
    job: Job, method: LatticeMethod, point_set: PointSet, grid: GridTable | None
) -> tuple[Spread, list[Chunk] | None]:
    axes = grid.columns if grid and not method.reader else tuple(range(job.points.d))
    (lattices, rim), cells = spread(job, method, point_set, axes, _ignore), Cells.over(job, method.window)
    # Weighing the rim alone spares a pass over the core, whose lattice bounds its weight.
    least = most = cell_masses(job, point_set if rim is None else point_set._replace(chunks=lambda: rim), cells)[0]
    if method.core and rim is not None:
        most = np.where(method.core.mask, 1.01 * core_masses(job, method, axes, lattices[-1]) + 1e-290, least)
    return Spread(list(map(job.backend.download, lattices)), has_light_points(job, point_set), least, most), rim


def spread_part(request: Request, plan: SharedPlan, backend: Backend) -> tuple[list[Spread], list[Rows] | None]:
    """Its lattices, and its points outside the cores if those are few enough to keep."""
    job, pairs = _job(request, backend), zip(plan.methods, request.point_sets(backend), strict=True)
    spreads, rims = zip(*(_spread(job, method, point_set, plan.grid) for method, point_set in pairs), strict=True)
    return list(spreads), None if None in rims else downloaded(backend, chain(*rims))


def _wanted(job: Job, method: LatticeMethod, point_set: PointSet, whole: Spread, left: Targets) -> NDArray:
    """The cells that matter to the targets, or to any of their images."""
    wanted, zeros = np.zeros(len(whole.most), bool), job.backend.zeros((left.size,))

    def add(job: Job, targets: Targets) -> None:
        wanted[wanted_cells(job, point_set, method.window, targets, whole.least, whole.most)] = True

    if job.walls is None:
        add(job, left)
    else:
        add_images(job, job.walls, math.log2(point_set.weight), left, None, [Totals(zeros, zeros)], add)
    return wanted.view(np.uint8)


def read_sum(request: Request, plan: SharedPlan, spreads: list[Spread], backend: Backend) -> tuple[NDArray, Leftover]:
    """The results from the sum of the parts' lattices, which mean nothing at the locations that are left over."""
    job, m = _job(request, backend), request.locations.n
    given = Targets(backend, plan.grid or request.locations.rows(backend, 0, m))
    targets, outside = _folded(request, job, given)
    totals, failed = Totals(backend.zeros((m,)), backend.zeros((m,))), np.zeros(m, bool)
    layers = list(zip(plan.methods, request.point_sets(backend), spreads, strict=True))
    for method, point_set, whole in layers:
        ready = Ready(list(map(backend.upload, whole.lattices)), whole.light)
        failed[backend.download(add_lattice(job, method, point_set, targets, [totals], _ignore, ready=ready))] = True
    backend.finish(*totals, None if given.grid else given.x(), request.log2_scale, LEAST_DENSITY, request.log)
    values = backend.download(totals.sums)
    # A location that is NaN has its result already.
    failed &= (known := ~np.isnan(values))
    if outside is not None:
        beyond = to_host(outside) & known
        values[beyond], failed[beyond] = -np.inf if request.log else 0.0, False
    if not len(rows := np.flatnonzero(failed).astype(np.int32)):
        return values, Leftover(rows, [])
    left = Targets(backend, targets.subset(backend.upload(rows)).x())
    return values, Leftover(rows, [_wanted(job, *layer, left) for layer in layers])


def wanted_points(request: Request, plan: SharedPlan, left: Leftover, backend: Backend) -> list[Rows]:
    """Those of a part that matter to the locations that are left."""
    job, found = _job(request, backend), []
    for method, point_set, wanted in zip(plan.methods, request.point_sets(backend), left.wanted, strict=False):
        mesh = Cells.over(job, method.window).mesh
        for chunk in point_set.chunks():
            found.append(
                chunk.subset(backend, backend.lattice.select_cells(backend.lattice.cells(chunk.x, mesh), wanted))
            )
    return downloaded(backend, found)


def for_leftover(request: Request) -> Request:
    """A request of wanted points at the locations that are left, with room for the points that were not wanted."""
    return request._replace(rtol=request.rtol * (1 - DROPPED_SHARE), atol=request.atol / 2, method="auto", first=False)
