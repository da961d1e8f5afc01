"""Walls and periods, and the images of a location that they make."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace

MOST_IMAGES = 1000


def too_many_images() -> ValueError:
    return ValueError(
        f"bounds and period need over {MOST_IMAGES:,} images of a location, because the kernel is wide beside them, "
        "many axes have them, or the location is far from every point. Use a smaller bw, or leave more axes open."
    )


def wrap(values: Array, centre: float, period: float) -> Array:
    """Move values by whole periods to within half a period of `centre`. Those that are there keep every bit."""
    xp = namespace(values)
    with np.errstate(invalid="ignore"):
        rest = xp.fmod(values, period)
        return xp.where(
            xp.abs(values - centre) <= period / 2, values, rest + period * xp.rint((centre - rest) / period)
        )


class Domain(NamedTuple):
    """Each axis runs from `low` to `high`: walls, infinite where it is open, or the ends of a positive `period`."""

    low: NDArray
    high: NDArray
    period: NDArray

    @property
    def axes(self) -> list[int]:
        """Those with a wall or a period."""
        return np.flatnonzero(np.isfinite(self.low) | np.isfinite(self.high)).tolist()

    def length(self, k: int) -> float:
        return float(self.period[k] or self.high[k] - self.low[k])

    def fold(self, k: int, values: Array, box: NDArray) -> tuple[Array, Array]:
        """Locations on axis k, brought into the walls or into the period around `box`, and which were outside."""
        xp = namespace(values)
        if self.period[k]:
            # Leaving one out needs the points to stay put, and rounding might wrap the ends of a whole period.
            boxed = (values >= box[0, k]) & (values <= box[1, k])
            return xp.where(boxed, values, wrap(values, box[:, k].mean(), self.period[k])), xp.zeros(len(values), bool)
        below, above = values < self.low[k], values > self.high[k]
        return xp.where(below, self.low[k], xp.where(above, self.high[k], values)), below | above

    def bring_in(self, k: int, values: Array, box: NDArray) -> Array:
        """The image of each value that is between the walls on axis k, or in the period around `box`."""
        xp, (nearest, outside) = namespace(values), self.fold(k, values, box)
        if not self.period[k]:
            twice, beyond = 2 * self.length(k), nearest - values
            inward = xp.fmod(xp.abs(beyond), twice)
            nearest = xp.where(outside, nearest + xp.copysign(xp.minimum(inward, twice - inward), beyond), nearest)
        return self.fold(k, nearest, box)[0]

    def needed(self, k: int, box: NDArray, reach: float) -> float:
        """The most images that one location has on axis k within `reach` of `box`, itself included."""
        (first, last), length = box[:, k] + [-reach, reach], self.length(k)
        if self.period[k]:
            return float(np.ceil((last - first) / length))
        if length == math.inf or reach == math.inf:
            return 1 + (first < self.low[k] or last > self.high[k]) if length == math.inf else math.inf
        # In units of two lengths from the low wall, the images of y are at whole numbers plus or minus y.
        (first, last), y = (np.array([first, last]) - self.low[k]) / (2 * length), np.outer([1, -1], np.arange(33) / 64)
        return float((np.floor(last - y) - np.ceil(first - y) + 1).sum(axis=0).max())

    def images(self, k: int, box: NDArray, reach: float) -> list[tuple[float, float]]:
        """The sign and offset of each image of folded locations that comes within `reach` of `box`, nearest first."""
        if not self.needed(k, box, reach) <= 4 * MOST_IMAGES:
            raise too_many_images()
        (first, last), length = box[:, k].tolist(), self.length(k)
        if self.period[k]:
            count = int((reach + (last - first) / 2) / length + 0.5)
            return [(1.0, cell * length) for cell in sorted(range(-count, count + 1), key=abs)]
        found = [(0, 1.0, 0.0)]
        for wall, room, side in ((self.low[k], first - self.low[k], -1), (self.high[k], self.high[k] - last, 1)):
            if room > reach or room == math.inf:
                continue
            for cell in range(1 if length == math.inf else int((reach - room) / length) + 1):
                beyond = side * cell * length if cell else 0.0
                found.append(
                    (cell + 1, 1.0, beyond + side * length) if cell % 2 else (cell + 1, -1.0, 2 * wall + beyond)
                )
        return [(sign, offset) for _, sign, offset in sorted(found)]
