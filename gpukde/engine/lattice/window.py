"""A box in whitened space."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import UNITS
from gpukde.backend.records import Whitening
from gpukde.engine.job import Job
from gpukde.engine.tables import GridTable


class Window(NamedTuple):
    """From `low` to `high` bandwidths on each whitened axis, measured from the raw point `anchor`.

    The anchor is near the window, so that coordinates lose nothing to an offset.
    """

    anchor: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]

    def raw_extent(self, job: Job) -> NDArray:
        """How far from the anchor the window reaches along each raw axis."""
        reach, matrix = np.abs([self.low, self.high]).max(axis=0), job.to_bandwidths
        return reach / matrix.diagonal() if job.whitening.is_diagonal else np.abs(np.linalg.inv(matrix)).dot(reach)


def whiten(job: Job, x: NDArray, anchor: NDArray) -> NDArray:
    """Rows in bandwidths from the anchor, for planning."""
    return registry.host(job.backend).whiten_sample(x, Whitening(np.array(anchor), *job.whitening[1:])) / UNITS


def whitened_box(job: Job, box: NDArray, anchor: NDArray) -> tuple[NDArray, NDArray]:
    """The corners of a box in bandwidths from the anchor that holds a raw `box`."""
    with np.errstate(over="ignore"):
        ends = (box - anchor).clip(-1e300, 1e300)[:, None, :] * job.to_bandwidths
    ends = ends.clip(-1e150, 1e150)
    return ends.min(axis=0).sum(axis=1), ends.max(axis=0).sum(axis=1)


def grid_box(job: Job, grid: GridTable, anchor: NDArray) -> tuple[NDArray, NDArray]:
    """The same for a grid."""
    ends = np.array([(axis.min(), axis.max()) for axis in grid.axes])
    return whitened_box(job, ends[np.argsort(grid.columns)].T, anchor)
