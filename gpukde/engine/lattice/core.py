"""Finds the core of a point set: the cells where a cheap spline is good enough. Lengths are in bandwidths.

A spline's error grows with the distance from a point. Where points are dense, every sum that they count in is made of
near terms. Only those at the rim count in sums far away, and need a wide spline.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import UNITS
from gpukde.engine.job import Job, PointSet
from gpukde.engine.lattice.cells import Cells, largest_terms
from gpukde.engine.lattice.spline import MOST_PHASE, Spline, aliasing
from gpukde.engine.lattice.window import Window
from gpukde.engine.tables import scattered_rows

# The sample has this share of the points, within these bounds.
_SAMPLED, _LEAST_SAMPLE, _MOST_SAMPLE = 1 / 32, 1 << 14, 1 << 17
# The share of the tolerance that the largest term of the core's error may take.
_SHARE = 0.3


class Core(NamedTuple):
    """The points that `spline` spreads onto a lattice of their own, over `window`.

    `cells` has a 1 for each of the `Cells` over the whole lattice that they lie in. About `rim_share` of the points
    lie in the others.
    """

    spline: Spline
    window: Window
    cells: bytes
    rim_share: float

    @property
    def mask(self) -> NDArray:
        return np.frombuffer(self.cells, np.uint8)


def _sampled_masses(job: Job, point_set: PointSet, cells: Cells) -> NDArray:
    backend, masses = job.backend, np.zeros(cells.size)
    listed = point_set.listed or point_set.n
    share = min(max(_SAMPLED * point_set.n, _LEAST_SAMPLE), _MOST_SAMPLE, listed) / listed
    for chunk in point_set.chunks():
        rows = scattered_rows(len(chunk.x), math.ceil(share * len(chunk.x))).astype(np.int32)
        x, w, *_ = chunk.subset(backend, backend.upload(rows))
        masses += backend.lattice.weigh_cells(
            backend.lattice.cells(x, cells.mesh), w, job.points.weight_scale, cells.size
        )
    return masses


def find_core(job: Job, point_set: PointSet, window: Window, spline: Spline, reach: float) -> Core | None:
    """The cells whose error, judged from a sample, fits the tolerance of every sum within `reach` of the window.

    This only steers the work: the sums are certified afterwards, like any others.
    """
    d, cells = job.points.d, Cells.over(job, window)
    masses = _sampled_masses(job, point_set, cells).reshape(cells.mesh.sizes)
    inner = (slice(1, -1),) * d
    starts, stops = cells.starts[:, 1:-1], cells.stops[:, 1:-1]
    places = np.linspace(starts[:, 0] - reach, stops[:, -1] + reach, starts.shape[1], axis=1)
    gaps = np.abs((starts + stops)[:, :, None] / 2 - places[:, None, :])
    terms = -np.square(UNITS * gaps)
    errors = np.log2(np.where(gaps * spline.step < MOST_PHASE, aliasing(*spline, gaps * gaps), 1))
    with np.errstate(divide="ignore", invalid="ignore"):
        log_masses = np.log2(masses[inner]).ravel()
        allowed = largest_terms(job, list(terms.mT), log_masses) + math.log2(_SHARE * job.lattice_tolerance)
        passes = log_masses > -np.inf
        for axis in range(d):
            matrices = [terms[k] + errors[k] if k == axis else terms[k] for k in range(d)]
            passes &= log_masses + largest_terms(job, matrices, -allowed) <= 0
    if not passes.any():
        return None
    mask = np.zeros(masses.shape, bool)
    mask[inner] = passes.reshape(mask[inner].shape)
    used = [np.flatnonzero(mask.any(axis=tuple(k for k in range(d) if k != axis))) for axis in range(d)]
    low = tuple(float(cells.starts[axis, used[axis][0]]) for axis in range(d))
    high = tuple(float(cells.stops[axis, used[axis][-1]]) for axis in range(d))
    rim_share = max(1 - float(masses[mask].sum() / masses.sum()), 0.01)
    return Core(spline, Window(window.anchor, low, high), mask.tobytes(), rim_share)
