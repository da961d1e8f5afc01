"""What describes a lattice: its splines, its meshes and its rounding. Lengths are in bandwidths."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.records import Mesh
from gpukde.engine.job import Job
from gpukde.engine.lattice.bands import UNIT
from gpukde.engine.lattice.core import Core
from gpukde.engine.lattice.pages import Pages
from gpukde.engine.lattice.spline import Spline
from gpukde.engine.lattice.window import Window
from gpukde.engine.tables import GridTable


class LatticeMethod(NamedTuple):
    """A lattice over `window`, whose bands stop at `reach`.

    If `guarded`, points may lie outside the window. With no `reader`, a grid is read straight off the lattice.
    Otherwise that spline gathers from a second lattice, wider by `margin`, whose step is a multiple of the first's.
    If there is a `core`, `spline` spreads only the rim around it. With `pages`, the lattices are sparse, and
    serve only the targets that they were planned for.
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
    return max(int(tolerance / UNIT / 3), 1)


def longest_sum(job: Job, n: int, spline: Spline, reach: float) -> float:
    """How many roundings one term can go through."""
    return (
        min(n, longest_run(job.lattice_tolerance)) + job.points.d * (2 * reach / spline.step + 4 * spline.order) + 100
    )


def tap_rounding(job: Job, order: Any) -> Any:
    """The relative error of a stencil in float32, or zero unless that is faster and takes little of the tolerance."""
    rounding = 2.0**-24 * (job.points.d * (4 * order - 6) + 3)
    pays = job.backend.float64_cost > 1 and not (job.spec.slopes or job.shared)
    return rounding * (pays & (rounding < job.budget.tolerance / 3))


def lattice_mesh(job: Job, method: LatticeMethod, axes: tuple[int, ...]) -> Mesh:
    order, step = method.spline
    guard = order * method.guarded
    (anchor, low, high), matrix = method.window, (job.to_bandwidths / step).tolist()
    # Half a node to spare at each end keeps rounding from pushing a point out.
    sizes = tuple(math.floor((high[k] - low[k]) / step) + 2 * guard + order + 1 for k in axes)
    offset = [guard + 0.5 - low[k] / step for k in axes]
    return Mesh(np.array([anchor, offset, *(matrix[k] for k in axes)]), sizes, guard)


def grid_places(method: LatticeMethod, mesh: Mesh, grid: GridTable) -> list[NDArray]:
    """Where a grid's axes lie among the nodes, on a mesh whose axes are in the grid's order."""
    # A stencil is centred so many nodes past its position.
    (anchor, offset, *matrix), centre = mesh.transform, method.spline.order / 2 - 1
    with np.errstate(over="ignore"):
        return [(grid.axes[a] - anchor[k]) * matrix[a][k] + offset[a] + centre for a, k in enumerate(grid.columns)]


def second_lattice(method: LatticeMethod, mesh: Mesh) -> tuple[Mesh, list[NDArray]]:
    """The mesh that the reader gathers from, and where its nodes lie among those of the first."""
    (order, step), reader, transform = method.spline, method.reader, mesh.transform.copy()
    assert reader is not None
    ratio, extra = round(reader.step / step), math.ceil(method.margin / step) - mesh.guard
    sizes = tuple((size - order + 2 * extra) // ratio + reader.order + 1 for size in mesh.sizes)
    first = (order / 2 - 1) - extra - (reader.order / 2 - 1) * ratio
    transform[1] += extra
    transform[1:] /= ratio
    return Mesh(transform, sizes), [np.arange(first, first + size * ratio, ratio) for size in sizes]
