"""Walls and periods on a lattice. A Gaussian that is not tilted is a product over the axes, and so is its sum over
images. Each axis's band therefore adds its own images, and the lattice is read once, as if there were none.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import SIDE
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Band, Buffer, Mesh
from gpukde.engine.boundaries.domain import Domain
from gpukde.engine.job import Job
from gpukde.engine.lattice.bands import Bands, guard_edge, nodes_read
from gpukde.engine.lattice.spline import Spline

# Beside a point's nearest image, a Gaussian so many bandwidths farther out is far below any rounding.
_NEGLIGIBLE = 9.9


class FoldedBand(NamedTuple):
    """A band to some places, and for each image: its band, the places that it adds to, and its sign."""

    band: Band
    images: tuple[tuple[Band, NDArray | slice, float], ...]

    def apply(self, backend: Backend, product: Callable[[Band], Buffer]) -> Buffer:
        """The sum of the bands' products, which have their places on axis 1. They are made in order, each once."""
        if not self.images:
            return product(self.band)
        result = backend.array(product(self.band))
        for band, places, sign in self.images:
            part = backend.array(product(band))
            result[:, places] += part if sign > 0 else -part
        return backend.upload(result)


def _images(
    job: Job, domain: Domain, mesh: Mesh, axis: int, splines: tuple[Spline, ...], reach: float, nodes: NDArray
) -> list[tuple[float, NDArray | slice, NDArray]]:
    """The sign of each image of the places, those that it brings within `reach` of the points, and where all go."""
    (anchor, offset, *matrix), (order, step) = mesh.transform, splines[0]
    k, centre = int(np.flatnonzero(matrix[axis])[0]), order / 2 - 1
    reach = min(reach, math.hypot(2 * domain.length(k) * float(job.to_bandwidths[k, k]), _NEGLIGIBLE))
    # The splines smear a point, and a location, by half their stencils.
    reach = (reach + sum(spline.order * spline.step / 2 for spline in splines)) / step
    with np.errstate(over="ignore"):
        ends = np.array([domain.low[k], domain.high[k], *job.points.box[:, k]])
        low, high, first, last = ((ends - anchor[k]) * matrix[axis][k] + offset[axis] + centre)[:, None]
        in_nodes = Domain(low, high, domain.period[k : k + 1] * matrix[axis][k])
    found = []
    for sign, shift in in_nodes.images(0, np.array([first, last]), reach)[1:]:
        moved = sign * nodes + shift
        if len(near := np.flatnonzero((moved >= first - reach) & (moved <= last + reach))):
            places = slice(int(near[0]), int(near[-1]) + 1) if near[-1] - near[0] < len(near) else near
            found.append((sign, places, moved))
    return found


def pages_read(
    job: Job, splines: tuple[Spline, ...], reach: float, mesh: Mesh, axis: int, nodes: NDArray
) -> list[NDArray]:
    """For the places and then each of their images, the run of pages that each page of them reads, as (2, pages)."""
    images = _images(job, job.walls, mesh, axis, splines, reach, nodes) if job.walls else []
    limits = reach / splines[0].step, mesh.sizes[axis], mesh.guard, guard_edge(splines, mesh)
    pages, runs = np.arange(len(nodes)) // SIDE, []
    for _, near, places in [(1, slice(None), nodes), *images]:
        first, last = nodes_read(places, SIDE, *limits)[1:3]
        # An image that is far from every point reads nothing. A guard on its side would only spoil its bound.
        reads = np.bincount(pages[near], minlength=len(first)) > 0
        runs.append(np.array([first, last + SIDE - 1], np.int64) // SIDE * reads)
    return runs


class FoldedBands:
    """`Bands` that add the images beyond the job's `walls`, if it has any. If `paged`, an image has every place."""

    def __init__(
        self,
        job: Job,
        splines: tuple[Spline, ...],
        reach: float,
        mesh: Mesh,
        axis: int,
        extent: NDArray,
        nodes: NDArray,
        paged: bool = False,
    ) -> None:
        self.splines, self.reach, self._slopes = splines, reach, bool(job.spec.slopes)
        self._bands, self._images = Bands(job.backend, splines, reach, mesh, axis, extent, nodes), []
        if job.walls is not None:
            found = _images(job, job.walls, mesh, axis, splines, reach, nodes)
            for sign, near, moved in found:
                places = slice(None) if paged else near
                bands = Bands(job.backend, splines, reach, mesh, axis, extent, moved[places], len(found))
                self._images.append((bands, places, sign))

    def _fold(self, make: Callable[[Bands], Sequence[Band]], odd: bool = False) -> list[FoldedBand]:
        images = [(make(bands), near, sign if odd else 1.0) for bands, near, sign in self._images]
        return [
            FoldedBand(band, tuple((each[index], near, sign) for each, near, sign in images))
            for index, band in enumerate(make(self._bands))
        ]

    def gaussian(self) -> list[FoldedBand]:
        return self._fold(Bands.gaussian)

    def hermite(self, order: int) -> FoldedBand:
        # A mirror turns a slope round.
        return self._fold(lambda bands: [bands.hermite(order)], self._slopes and order == 1)[0]

    def slope_excess(self, tolerance: float, rounding: float) -> list[FoldedBand]:
        return self._fold(lambda bands: bands.slope_excess(tolerance, rounding))
