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
from gpukde.engine.cache import Store
from gpukde.engine.job import Cloud, Job, Targets
from gpukde.engine.lattice.window import Window, whitened_box
from gpukde.engine.pairs.details import own_terms
from gpukde.engine.points import Piece

# The share of the error budget that the dropped points may take.
_SHARE = 1 / 16
# Beyond so many bandwidths from the window, locations share one cell. Their densities underflow.
_HORIZON = 45


def _cells(job: Job, anchor: NDArray, low: NDArray, high: NDArray) -> tuple[Mesh, NDArray, NDArray]:
    """Cells over a box, with one more at each end for all beyond, and where each starts and stops on each axis."""
    inner = tuning.THINNING_CELLS[len(low)] - 2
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


def _masses(job: Job, cloud: Cloud, mesh: Mesh) -> tuple[NDArray, list[Buffer]]:
    """The weight in each cell, and where they can be kept, the cells of each piece's points."""
    backend, masses, kept = job.backend, np.zeros(math.prod(mesh.sizes)), []
    for x, w, *_ in cloud.pieces():
        cells = backend.cells(x, mesh)
        masses += backend.weigh_cells(cells, w, job.points.weight_scale, len(masses))
        # A GPU may list a piece's rows in another order when it loads them again.
        if backend.device is None and cloud.n <= tuning.KEPT_CELLS:
            kept.append(cells)
    return masses, kept


def thin(job: Job, cloud: Cloud, window: Window, targets: Targets) -> tuple[Job, Cloud]:
    """The points that the targets need, and the job with what is left of its budget."""
    backend, (tolerance, log2_floor), x = job.backend, job.budget, targets.x()
    anchor, low, high = map(np.array, window)
    mesh, starts, stops = _cells(job, anchor, low, high)
    masses, known_cells = job.prepared(cloud.key, window, partial(_masses, job, cloud, mesh))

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
    left_out = own_terms(job, cloud.sign, targets)[0] if job.summand.skips else 0.0
    sure = masses - 1.01 * float(namespace(left_out).max(left_out))
    with np.errstate(divide="ignore"):
        log_masses, log_sure = np.log2(masses), np.log2(np.where(sure > 1e-280, sure, 0))
        if job.summand.moments is not None and job.summand.slopes:
            # The bounds serve both the terms and their slopes.
            axis = job.summand.moments.hermites[0, 0, 0]
            closest[axis] += np.log2(np.maximum(gaps[axis], 1))
            farthest[axis] += np.log2(np.minimum(gaps[axis], 1))
    least_sums = _largest(job, list(farthest), log_sure)
    allowed = np.maximum(least_sums + math.log2(tolerance), max(log2_floor, -1e300))
    influence = _largest(job, [matrix.T for matrix in closest], np.where(occupied, -allowed, -np.inf))
    wanted = (log_masses + influence > math.log2(_SHARE / np.count_nonzero(masses))).view(np.uint8)

    def keep(index: int, piece: Piece) -> Piece:
        cells = known_cells[index] if known_cells else backend.cells(piece.x, mesh)
        return piece.subset(backend, backend.select_cells(cells, wanted))

    store = Store(tuning.STORE_SHARE / 2)

    def pieces() -> Iterator[Piece]:
        for index, piece in enumerate(cloud.pieces()):
            kept = store.get(backend, index, partial(keep, index, piece))
            if len(kept.x):
                yield kept

    weight = float(masses[wanted > 0].sum())
    if weight > tuning.THINNED_SHARE * cloud.weight and job.points.weights is None:
        return job, cloud
    n = sum(len(piece.x) for piece in pieces())
    budget = Budget(tolerance * (1 - _SHARE), log2_floor + math.log2(1 - _SHARE))
    return job._replace(budget=budget), Cloud(n, weight, cloud.sign, None, pieces)
