"""The distribution function of many Gaussians, at the cost of two densities.

A kernel is the blur of three narrower ones. The first gives a density on regular nodes, the second is integrated
along each axis, and the third reads that table at any location. Sums over nodes stand for the integrals between the
three, and at this spacing they are exact to the tolerance.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.classes import densities
from gpukde.backend.arrays import Array, namespace
from gpukde.backend.records import GAUSSIAN
from gpukde.backend.reductions import extremes
from gpukde.engine.tables import GridTable
from gpukde.interop.tables import table_of
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import Model, make_model
from gpukde.model.stretches import stretches


class _Axis(NamedTuple):
    """Nodes `step` apart over each run of points and `reach` beyond it. The gaps between runs have none."""

    firsts: NDArray
    lasts: NDArray
    offsets: NDArray
    step: float
    reach: float
    size: float

    def place(self, values: Array) -> Array:
        """In nodes. The distribution function is flat where there are none."""
        xp, runs = namespace(values), np.array([self.firsts, self.lasts - self.firsts + self.reach, self.offsets])
        if len(self.firsts) == 1:
            first, longest, offset = runs[:, 0].tolist()
        else:
            borders = xp.asarray(self.lasts[:-1] / 2 + self.firsts[1:] / 2)
            first, longest, offset = xp.asarray(runs).take(borders.searchsorted(values), axis=1)
        return (values - first).clip(-self.reach, longest) / self.step + offset


def _axis(values: Array, step: float, reach: float, margin: float) -> _Axis:
    firsts, lasts = stretches(values, 2 * (reach + margin))
    sizes = np.ceil((lasts - firsts + 2 * (reach + margin)) / step) + 1
    return _Axis(firsts, lasts, sizes.cumsum() - sizes + (reach + margin) / step, step, reach, float(sizes.sum()))


def _convolved(table: Array, taps: NDArray, axis: int) -> Array:
    """With an odd number of taps, and the table's end values repeated beyond it."""
    xp, size, half = namespace(table), table.shape[axis], len(taps) // 2
    if xp is np:
        from scipy import ndimage

        return ndimage.convolve1d(table, taps, axis=axis, mode="nearest")
    padded, total = table.take(xp.arange(-half, size + half).clip(0, size - 1), axis=axis), xp.zeros(table.shape)
    for start, tap in enumerate(taps[::-1].tolist()):
        total += tap * padded[(*[slice(None)] * axis, slice(start, start + size))]
    return total


class CumulativeTable:
    """For a model's points `x`, to a `tolerance` of the sum of their weights' magnitudes.

    It is built on first use.
    """

    def __init__(self, model: Model, x: Array, w: Array, factors: Array | None, tolerance: float) -> None:
        self._sample, self._x, self._w, self._tolerance = model.sample, x, w, tolerance
        self.factor_range = (1.0, 1.0) if factors is None else extremes(factors)
        (least, most), std, xp = self.factor_range, model.bandwidth.std, model.sample.xp
        self._factors = None if factors is None else xp.sqrt(3 * xp.square(factors / least) - 2)
        exponent = math.log(24 * len(std) / tolerance)
        # The narrow kernels' width in nodes, and how many widths count.
        self._width, self._widths = math.sqrt(exponent) / math.pi, math.sqrt(2 * exponent)
        self._axes = [
            _axis(x[:, k], narrow / self._width, self._widths * std[k] * most, self._widths * narrow)
            for k, narrow in enumerate(std * least / math.sqrt(3))
        ]
        self.nodes = math.prod(axis.size for axis in self._axes)
        self._reader: Model | None = None

    def _in_nodes(self, x: Array) -> Array:
        return self._sample.xp.column_stack([axis.place(x[:, k]) for k, axis in enumerate(self._axes)])

    def _model(self, x: Array, w: Array, atol: float) -> Model:
        sample = self._sample.with_rows(x, w, normalize=False, rtol=self._tolerance / 4, atol=atol, method="auto")
        return make_model(sample, Bandwidth(np.full(x.shape[1], self._width)), GAUSSIAN)

    def _build(self) -> Model:
        from scipy import special

        atol = self._tolerance / 8 * float(abs(self._w).sum())
        model = self._model(self._in_nodes(self._x), self._w, atol / self.nodes)
        model = model.with_factors(self._factors)
        grid = GridTable(tuple(np.arange(axis.size) for axis in self._axes), tuple(range(len(self._axes))))
        table = densities(model, model.request(grid, False)).reshape([len(axis) for axis in grid.axes])
        half = math.ceil(self._width * self._widths) + 1
        steps = np.diff(special.ndtr(np.arange(-half - 1, half + 1) / self._width))
        for k in range(table.ndim):
            table = _convolved(table.cumsum(axis=k), steps, k)
        return self._model(self._sample.read(grid), table.ravel(), atol)

    def __call__(self, x: Array) -> Array:
        reader = self._reader = self._reader or self._build()
        return reader.values(reader.request(table_of(self._in_nodes(x)), False)._replace(lasting=True))
