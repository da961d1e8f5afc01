"""A box in whitened space."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import UNITS
from gpukde.engine.job import Job


class Window(NamedTuple):
    """From `low` to `high` bandwidths on each whitened axis, measured from the raw point `anchor`.

    The anchor is near the window, so that coordinates lose nothing to an offset.
    """

    anchor: tuple[float, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]

    def raw_extent(self, job: Job) -> NDArray:
        """How far from the anchor the window reaches along each raw axis."""
        return np.abs(np.linalg.inv(job.to_bandwidths)).dot(np.maximum(np.abs(self.low), np.abs(self.high)))


def whiten(job: Job, x: NDArray, anchor: NDArray) -> NDArray:
    """Rows in bandwidths from the anchor, for planning."""
    return registry.host(job.backend).whiten_sample(x, job.whitening._replace(origin=np.array(anchor))) / UNITS


def whitened_box(job: Job, box: NDArray, anchor: NDArray) -> tuple[NDArray, NDArray]:
    """The corners of a box in bandwidths from the anchor that holds a raw `box`."""
    with np.errstate(over="ignore"):
        ends = np.clip(box - anchor, -1e300, 1e300)[:, None, :] * job.to_bandwidths
    ends = np.clip(ends, -1e150, 1e150)
    return ends.min(axis=0).sum(axis=1), ends.max(axis=0).sum(axis=1)
