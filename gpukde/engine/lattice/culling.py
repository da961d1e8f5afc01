"""Drops the points that cannot matter to some locations, without sorting them.

Points and locations are counted in coarse cells. Bounds on the kernel between two cells factorise by axis, so
"the largest term" is a chain of small max-plus products, in logs, where nothing underflows.
"""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.arrays import namespace
from gpukde.backend.constants import UNITS
from gpukde.backend.records import Budget, Buffer, Mesh
from gpukde.engine import tuning
from gpukde.engine.cache import Cache
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.lattice.window import Window, whitened_box
from gpukde.engine.pairs.details import own_terms
from gpukde.engine.points import Chunk

# The share of the error budget that the dropped points may take.
_SHARE = 1 / 16
# Beyond so many bandwidths from the window, locations share one cell. Their densities underflow.
_HORIZON = 45


def _cells(job: Job, anchor: NDArray, low: NDArray, high: NDArray) -> tuple[Mesh, NDArray, NDArray]:
    """Cells over a box, with one more at each end for all beyond, and where each starts and stops on each axis."""
    inner = tuning.CULLING_CELLS[len(low)] - 2
    low, high = low - 0.01, high + 0.01
    pitch = (high - low) / inner
    transform = np.vstack([anchor, 1 - low / pitch, job.to_bandwidths / pitch[:, None]])
    edges = low[:, None] + pitch[:, None] * np.arange(-1, inner + 2)
    edges[:, 0], edges[:, -1] = -np.inf, np.inf
    # Rounding may put a row a little outside its cell.
    return Mesh(transform, (inner + 2,) * len(low)), edges[:, :-1] - 1e-4, edges[:, 1:] + 1e-4


def _largest(job: Job, matrices: list[NDArray], values: NDArray) -> NDArray:
    for matrix in matrices:
        values = registry.host(job.backend).max_plus(matrix, values.reshape(matrix.shape[1], -1)).T
    return values.reshape(-1)


def _masses(job: Job, point_set: PointSet, mesh: Mesh) -> tuple[NDArray, list[Buffer]]:
    """The weight in each cell, and where they can be kept, the cells of each chunk's points."""
    backend, masses, kept = job.backend, np.zeros(math.prod(mesh.sizes)), []
    for x, w, *_ in point_set.chunks():
        cells = backend.cells(x, mesh)
        masses += backend.weigh_cells(cells, w, job.points.weight_scale, len(masses))
        # A GPU may list a chunk's rows in another order when it loads them again.
        if backend.device is None and point_set.n <= tuning.KEPT_CELLS:
            kept.append(cells)
    return masses, kept


def cull(job: Job, point_set: PointSet, window: Window, targets: Targets) -> tuple[Job, PointSet]:
    """The points that the targets need, and the job with what is left of its budget."""
    backend, (tolerance, log2_floor), x = job.backend, job.budget, targets.x()
    anchor, low, high = map(np.array, window)
    mesh, starts, stops = _cells(job, anchor, low, high)
    masses, known_cells = job.prepared(point_set.key, window, partial(_masses, job, point_set, mesh))

    near, box = (low - _HORIZON, high + _HORIZON), backend.box(x)
    own_mesh, own_starts, own_stops = _cells(
        job, anchor, *(near if box is None else np.clip(whitened_box(job, box, anchor), *near))
    )
    occupied = backend.weigh_cells(backend.cells(x, own_mesh), None, 1.0, len(masses)) > 0

    ahead, behind = starts[:, None, :] - own_stops[:, :, None], own_starts[:, :, None] - stops[:, None, :]
    gaps = np.maximum(np.maximum(ahead, behind), 0)
    closest = -np.square(UNITS * gaps)
    farthest = -np.square(
        UNITS * np.maximum(stops[:, None, :] - own_starts[:, :, None], own_stops[:, :, None] - starts[:, None, :])
    )
    left_out = own_terms(job, point_set.sign, targets)[0] if job.spec.skips else 0.0
    sure = masses - 1.01 * float(namespace(left_out).max(left_out))
    with np.errstate(divide="ignore"):
        log_masses, log_sure = np.log2(masses), np.log2(np.where(sure > 1e-280, sure, 0))
        if job.spec.moments is not None and job.spec.slopes:
            # The bounds serve both the terms and their slopes.
            axis = job.spec.moments.hermites[0, 0, 0]
            closest[axis] += np.log2(np.maximum(gaps[axis], 1))
            farthest[axis] += np.log2(np.minimum(gaps[axis], 1))
    least_sums = _largest(job, list(farthest), log_sure)
    allowed = np.maximum(least_sums + math.log2(tolerance), max(log2_floor, -1e300))
    influence = _largest(job, [matrix.T for matrix in closest], np.where(occupied, -allowed, -np.inf))
    wanted = (log_masses + influence > math.log2(_SHARE / np.count_nonzero(masses))).view(np.uint8)

    def keep(index: int, chunk: Chunk) -> Chunk:
        cells = known_cells[index] if known_cells else backend.cells(chunk.x, mesh)
        return chunk.subset(backend, backend.select_cells(cells, wanted))

    cache = Cache(tuning.CACHE_SHARE / 2)

    def chunks() -> Iterator[Chunk]:
        for index, chunk in enumerate(point_set.chunks()):
            kept = cache.get(backend, index, partial(keep, index, chunk))
            if len(kept.x):
                yield kept

    weight = float(masses[wanted > 0].sum())
    if weight > tuning.CULLED_SHARE * point_set.weight and job.points.weights is None:
        return job, point_set
    n = sum(len(chunk.x) for chunk in chunks())
    budget = Budget(tolerance * (1 - _SHARE), log2_floor + math.log2(1 - _SHARE))
    return job._replace(budget=budget), PointSet(n, weight, point_set.sign, None, chunks)
