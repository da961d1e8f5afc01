"""The distribution function of many Gaussians, at the cost of two densities.

A kernel is the blur of three narrower ones. The first gives a density on regular nodes, the second is integrated
along each axis, and the third reads that table at any location. Sums over nodes stand for the integrals between the
three, and at this spacing they are exact to the tolerance.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.records import GAUSSIAN
from gpukde.engine.tables import GridTable
from gpukde.interop.tables import HostTable
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model, make_model
from gpukde.model.sample import Sample
from gpukde.model.stretches import stretches


class _Axis(NamedTuple):
    """Nodes `step` apart over each run of points and `reach` beyond it. The gaps between runs have none."""

    firsts: NDArray
    lasts: NDArray
    offsets: NDArray
    step: float
    reach: float
    size: float

    def place(self, values: NDArray) -> NDArray:
        """In nodes. The distribution function is flat where there are none."""
        run = (self.lasts[:-1] / 2 + self.firsts[1:] / 2).searchsorted(values) if len(self.firsts) > 1 else 0
        inside = np.clip(values - self.firsts[run], -self.reach, self.lasts[run] - self.firsts[run] + self.reach)
        return inside / self.step + self.offsets[run]


def _axis(values: NDArray, step: float, reach: float, margin: float) -> _Axis:
    firsts, lasts = stretches(values, 2 * (reach + margin))
    sizes = np.ceil((lasts - firsts + 2 * (reach + margin)) / step) + 1
    return _Axis(firsts, lasts, sizes.cumsum() - sizes + (reach + margin) / step, step, reach, float(sizes.sum()))


class CumulativeTable:
    """For points `x` whose weights' magnitudes sum to 1, to an absolute `tolerance`. It is built on first use."""

    def __init__(
        self, sample: Sample, x: NDArray, w: NDArray, factors: NDArray | None, std: NDArray, tolerance: float
    ) -> None:
        self._sample, self._x, self._w, self._tolerance = sample, x, w, tolerance
        least, most = (1.0, 1.0) if factors is None else (factors.min(), factors.max())
        self._factors = None if factors is None else np.sqrt(3 * np.square(factors / least) - 2)
        exponent = math.log(24 * len(std) / tolerance)
        # The narrow kernels' width in nodes, and how many widths count.
        self._width, self._widths = math.sqrt(exponent) / math.pi, math.sqrt(2 * exponent)
        self._axes = [
            _axis(x[:, k], narrow / self._width, self._widths * std[k] * most, self._widths * narrow)
            for k, narrow in enumerate(std * least / math.sqrt(3))
        ]
        self.nodes = math.prod(axis.size for axis in self._axes)
        self._reader: Model | None = None

    def _in_nodes(self, x: NDArray) -> NDArray:
        return np.column_stack([axis.place(x[:, k]) for k, axis in enumerate(self._axes)])

    def _model(self, x: NDArray, w: NDArray, atol: float) -> Model:
        sample = self._sample.with_rows(x, w, normalize=False, rtol=self._tolerance / 4, atol=atol, method="auto")
        return make_model(sample, Bandwidth(np.full(x.shape[1], self._width)), GAUSSIAN)

    def _build(self) -> Model:
        from scipy import ndimage, special

        model = self._model(self._in_nodes(self._x), self._w, self._tolerance / 8 / self.nodes)
        model = model.with_factors(self._factors)
        grid = GridTable(tuple(np.arange(axis.size) for axis in self._axes), tuple(range(len(self._axes))))
        table = model.on_host(model.request(grid, False)).reshape([len(axis) for axis in grid.axes])
        half = math.ceil(self._width * self._widths) + 1
        steps = np.diff(special.ndtr(np.arange(-half - 1, half + 1) / self._width))
        for k in range(table.ndim):
            table = ndimage.convolve1d(table.cumsum(axis=k), steps, axis=k, mode="nearest")
        return self._model(grid.sample(np.arange(grid.n)), table.ravel(), self._tolerance / 8)

    def __call__(self, x: NDArray) -> NDArray:
        reader = self._reader = self._reader or self._build()
        return reader.on_host(reader.request(HostTable(self._in_nodes(x)), False)._replace(lasting=True))
