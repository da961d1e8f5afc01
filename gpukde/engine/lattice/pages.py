"""A sparse lattice in 2-D, which holds only the square pages of nodes that points lie in.

Each page has room for the whole stencil of each of its points, so neighbours overlap. Stacked along their first axis
the pages are a dense lattice, and a point is spread onto it after being moved along with its page.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.records import Buffer, Mesh
from gpukde.engine.job import Job, PointSet
from gpukde.engine.lattice.spline import ORDERS

# Nodes from one page to the next, and along a page's side.
PITCH = 36
SIDE = PITCH + ORDERS[-1]


def page_cells(mesh: Mesh) -> Mesh:
    """A cell for each page of a lattice, and one more at each end for the points that are left out."""
    anchor, offset, *matrix = mesh.transform
    # Half a node to spare keeps rounding from pushing a point off its page.
    transform = np.vstack([anchor, (offset - 0.5) / PITCH + 1, np.divide(matrix, PITCH)])
    return Mesh(transform, tuple(size // PITCH + 3 for size in mesh.sizes))


class Pages(NamedTuple):
    """The first node, on each axis, of the pages that are held, as int32."""

    table: bytes

    @classmethod
    def under(cls, job: Job, point_set: PointSet, mesh: Mesh) -> "Pages":
        backend, cells = job.backend, page_cells(mesh)
        size = math.prod(cells.sizes)
        counts = sum(
            backend.lattice.weigh_cells(backend.lattice.cells(x, cells), None, 1.0, size)
            for x, *_ in point_set.chunks()
        )
        # Pages that add to the same results follow each other.
        places = np.argwhere(np.reshape(counts, cells.sizes)[1:-1, 1:-1].T)[:, ::-1]
        return cls((PITCH * places).astype(np.int32).tobytes())

    @property
    def corners(self) -> NDArray:
        return np.frombuffer(self.table, np.int32).reshape(-1, 2)

    def stacked(self, mesh: Mesh) -> Mesh:
        """The mesh that `move` takes points to. A page before the others takes those that are left out."""
        return Mesh(np.vstack([np.zeros((2, 2)), mesh.transform[2:]]), ((len(self.corners) + 1) * SIDE, SIDE))

    def move(self, job: Job, mesh: Mesh, x: Buffer) -> Buffer:
        backend, cells, corners, (anchor, offset, *matrix) = job.backend, page_cells(mesh), self.corners, mesh.transform
        starts = np.outer(np.arange(1, len(corners) + 1), [SIDE, 0])
        shifts = np.full((*cells.sizes, 2), -np.inf)
        shifts[tuple(corners.T // PITCH + 1)] = np.linalg.solve(matrix, (starts - corners + offset).T).T
        moved = backend.array(backend.take(backend.upload(shifts.reshape(-1, 2)), backend.lattice.cells(x, cells)))
        for k in range(2):
            moved[:, k] += backend.array(x)[:, k] - anchor[k]
        return backend.upload(moved)
