"""Coarse cells, in which points are counted without being sorted. Lengths are in bandwidths."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.records import Mesh
from gpukde.engine import tuning
from gpukde.engine.job import Job
from gpukde.engine.lattice.window import Window

# The length that cells should have, and the most on one axis.
_PITCH, _MOST = 1.5, 400


def cells_across(job: Job, length: float) -> int:
    """How many cells lie along each axis of a window whose longest side is so long."""
    usual = tuning.CULLING_CELLS[job.points.d] - 2
    if job.points.d == 2 and (job.backend.device is None or job.shared):
        # A wide window gets more, while products of them cost little beside a pass over the points.
        return max(usual, int(min(length / _PITCH, 2 * job.points.n ** (1 / 3), _MOST)))
    return usual


class Cells(NamedTuple):
    """Cells over a window, with one more at each end for all beyond, and where each starts and stops on each axis."""

    mesh: Mesh
    starts: NDArray
    stops: NDArray

    @classmethod
    def over(cls, job: Job, window: Window) -> "Cells":
        low, high = np.array(window.low) - 0.01, np.array(window.high) + 0.01
        inner = cells_across(job, (high - low).max())
        pitch = (high - low) / inner
        transform = np.vstack([window.anchor, 1 - low / pitch, job.to_bandwidths / pitch[:, None]])
        edges = low[:, None] + pitch[:, None] * np.arange(-1, inner + 2)
        edges[:, 0], edges[:, -1] = -np.inf, np.inf
        # Rounding may put a row a little outside its cell.
        return cls(Mesh(transform, (inner + 2,) * len(low)), edges[:, :-1] - 1e-4, edges[:, 1:] + 1e-4)

    @property
    def size(self) -> int:
        return math.prod(self.mesh.sizes)


def largest_terms(job: Job, matrices: list[NDArray], values: NDArray) -> NDArray:
    """The largest term in each sum of a product with one matrix for each axis. All are logs, so nothing underflows."""
    for matrix in matrices:
        values = registry.host(job.backend).max_plus(matrix, values.reshape(matrix.shape[1], -1)).T
    return values.reshape(-1)
