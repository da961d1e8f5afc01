"""Drops the points that cannot matter to some locations, without sorting them.

Points and locations are counted in coarse cells. Bounds on the kernel between two cells factorise by axis, so
"the largest term" is a chain of small max-plus products, in logs, where nothing underflows.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import namespace
from gpukde.backend.constants import DECAY, UNITS
from gpukde.backend.records import Budget, Buffer, Mesh
from gpukde.engine import tuning
from gpukde.engine.cache import Cache
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.lattice.cells import Cells, largest_terms
from gpukde.engine.lattice.window import Window, whitened_box
from gpukde.engine.pairs.details import own_terms
from gpukde.engine.points import Chunk

# The share of the error budget that the dropped points may take.
DROPPED_SHARE = 1 / 16
# Beyond so many bandwidths from the window, locations share one cell. Their densities underflow.
_HORIZON = 45
# With fewer, a pass over all the points costs little more than trying the rim first.
_POINTS_A_CELL = 200
# The most bytes that are kept of points that are converted from a file.
_KEPT_OF_FILE = 1 << 25


class Rim(NamedTuple):
    """All the points that are not in the cells of the `core`. Far locations seldom need any others."""

    points: PointSet
    core: NDArray
    # Gives at least the weight in each of those, apart from rounding.
    weigh_core: Callable[[], NDArray]


def _converts_file(job: Job) -> bool:
    """Whether the CPU holds a file's points only a chunk at a time, so that its memory must not grow with them."""
    backend, table = job.backend, job.points.table
    return backend.device is None and getattr(table, "stays_in_file", False) and not table.is_ready(backend)


def cell_masses(job: Job, point_set: PointSet, cells: Cells) -> tuple[NDArray, list[Buffer]]:
    """The weight in each cell, and where they can be kept, the cells of each chunk's points."""
    backend, masses, kept = job.backend, np.zeros(cells.size), []
    # They are the largest thing that a job on a memory map holds.
    dtype = np.dtype(np.uint16 if point_set.n > tuning.CHUNK_ROWS and cells.size <= 1 << 16 else np.int32)
    most_bytes = _KEPT_OF_FILE if _converts_file(job) else 2 * tuning.KEPT_CELLS
    for x, w, *_ in point_set.chunks():
        found = backend.lattice.cells(x, cells.mesh)
        masses += backend.lattice.weigh_cells(found, w, job.points.weight_scale, len(masses))
        # A GPU may list a chunk's rows in another order when it loads them again.
        if backend.device is None and point_set.n * dtype.itemsize <= most_bytes:
            kept.append(found.astype(dtype, copy=False))
    return masses, kept


def wanted_cells(
    job: Job, point_set: PointSet, window: Window, targets: Targets, least: NDArray, most: NDArray
) -> NDArray:
    """Which of the window's cells matter to the targets, if each weighs between the `least` and the `most`."""
    backend, (tolerance, log2_floor), x = job.backend, job.budget, targets.x()
    anchor, low, high = map(np.array, window)
    near, box = (low - _HORIZON, high + _HORIZON), backend.box(x)
    around = near if box is None else np.clip(whitened_box(job, box, anchor), *near)
    (_, starts, stops), around_targets = (
        Cells.over(job, window),
        Cells.over(job, Window(window.anchor, *map(tuple, around))),
    )
    occupied = (
        backend.lattice.weigh_cells(backend.lattice.cells(x, around_targets.mesh), None, 1.0, around_targets.size) > 0
    )

    ahead, behind = (
        starts[:, None, :] - around_targets.stops[:, :, None],
        around_targets.starts[:, :, None] - stops[:, None, :],
    )
    gaps = np.maximum(np.maximum(ahead, behind), 0)
    closest = -np.square(UNITS * gaps)
    if job.spec.profile.family != DECAY:
        return (most > 0) & (largest_terms(job, list(closest.mT), np.where(occupied, 0, -np.inf)) > -1)
    farthest = -np.square(
        UNITS
        * np.maximum(
            stops[:, None, :] - around_targets.starts[:, :, None], around_targets.stops[:, :, None] - starts[:, None, :]
        )
    )
    left_out = own_terms(job, point_set.sign, targets)[0] if job.spec.skips else 0.0
    sure = least - 1.01 * float(namespace(left_out).max(left_out))
    with np.errstate(divide="ignore"):
        log_masses, log_sure = np.log2(most), np.log2(np.where(sure > 1e-280, sure, 0))
        if job.spec.moments is not None and job.spec.slopes:
            # The bounds serve both the terms and their slopes.
            for axis in job.spec.moments.hermites[:, 0, 0]:
                closest[axis] += np.log2(np.maximum(gaps[axis], 1))
                farthest[axis] += np.log2(np.minimum(gaps[axis], 1))
    least_sums = largest_terms(job, list(farthest), log_sure)
    allowed = np.maximum(least_sums + math.log2(tolerance), max(log2_floor, -1e300))
    influence = largest_terms(job, list(closest.mT), np.where(occupied, -allowed, -np.inf))
    return log_masses + influence > math.log2(DROPPED_SHARE / np.count_nonzero(most))


def points_in(
    job: Job, point_set: PointSet, mesh: Mesh, wanted: NDArray, known_cells: Sequence[Buffer] = ()
) -> PointSet:
    """Those whose cell of the mesh is `wanted`. The cells of each chunk may be known."""
    backend = job.backend
    cache = Cache(min(tuning.CACHE_SHARE / 2, _KEPT_OF_FILE / backend.room if _converts_file(job) else 1))

    def keep(index: int, chunk: Chunk) -> Chunk:
        found = known_cells[index] if known_cells else backend.lattice.cells(chunk.x, mesh)
        return chunk.subset(backend, backend.lattice.select_cells(found, wanted.view(np.uint8)))

    def chunks() -> Iterator[Chunk]:
        for index, chunk in enumerate(point_set.chunks()):
            kept = cache.get(backend, index, partial(keep, index, chunk))
            if len(kept.x):
                yield kept

    return PointSet(sum(len(chunk.x) for chunk in chunks()), point_set.weight, point_set.sign, None, chunks)


def cull(
    job: Job, point_set: PointSet, window: Window, targets: Targets, rim: Rim | None = None
) -> tuple[Job, PointSet]:
    """The points that the targets need, and the job with what is left of its budget."""
    (tolerance, log2_floor), cells = job.budget, Cells.over(job, window)
    rim = rim if point_set.n > _POINTS_A_CELL * cells.size else None
    searched = rim.points if rim else point_set
    masses, known_cells = job.prepared(searched.key, window, partial(cell_masses, job, searched, cells))
    most = np.where(rim.core, 1.01 * rim.weigh_core() + 1e-290, masses) if rim else masses
    wanted = wanted_cells(job, point_set, window, targets, masses, most).view(np.uint8)
    if rim and (wanted & rim.core).any():
        return cull(job, point_set, window, targets)

    weight = float(masses[wanted > 0].sum())
    if weight > tuning.CULLED_SHARE * point_set.weight and job.points.weights is None:
        return job, point_set
    budget = Budget(tolerance * (1 - DROPPED_SHARE), log2_floor + math.log2(1 - DROPPED_SHARE))
    return job._replace(budget=budget), points_in(job, searched, cells.mesh, wanted, known_cells)._replace(
        weight=weight
    )
