"""Stand-ins for many points, for sums of Gaussians that are wide beside their spacing.

A Gaussian is the blur of two narrower ones. The first takes the points to regular nodes, which then are weighted points
for the second. The sum over nodes stands for the integral between the two, and is right to a share of each term.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import UNITS
from gpukde.backend.records import GAUSSIAN
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_RTOL
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.engine.tables import GridTable
from gpukde.statistics.bandwidth import Bandwidth
from gpukde.statistics.model import Model, make_model
from gpukde.statistics.stretches import covering_nodes

# Shares of the tolerance: for the nodes' weights, for their spacing, and for each of three things that are left out.
_WEIGHTS, _SPACING, _LEFT_OUT = 1 / 40, 1 / 100, 1 / 600
# The nodes' own sums get this share of the tolerance that those of the points would have.
_SUMS = 0.9


class Share(NamedTuple):
    """Some `rows` of the locations. Their log sums are those of `model` at `x` with `factors`, plus `log_gain`."""

    rows: NDArray
    model: Model
    x: NDArray
    factors: NDArray
    log_gain: NDArray | float


class Coarsening:
    """For sums of a model's kernels of height 1, which need to be exact only where they are at least `level`."""

    def __init__(self, model: Model, level: float) -> None:
        self._model, self._level, sample = model, level, model.sample
        self._rtol, self._d = sample.options.rtol, sample.points.d
        plain = model.profile == GAUSSIAN and sample.domain is None and sample.options.method == "auto"
        self._applies = plain and self._d <= LATTICE_DIMENSIONS and self._rtol * _WEIGHTS >= LEAST_RTOL
        # By octave: the nodes for a first Gaussian of 2^octave bandwidths, or None if they would be too many.
        self._nodes: dict[int, Model | None] = {}

    def _whitened(self, x: NDArray) -> NDArray:
        return registry.cpu(self._model.sample.threads).whiten_sample(x, self._model.frame) / UNITS

    @cached_property
    def _points(self) -> tuple[NDArray, NDArray | None]:
        x, w, _ = self._model.sample.rows()
        return self._whitened(x), w

    def _make_nodes(self, width: float) -> Model | None:
        model, (z, w), d, rtol = self._model, self._points, self._d, self._rtol
        if model.frame.reach * 2.0**-46 > rtol * _SPACING * width:
            return None
        left_out = self._level * rtol * _LEFT_OUT
        step = width * math.pi / math.sqrt(math.log(2 * d / (rtol * _SPACING)))
        reach = width * math.sqrt(2 * math.log(2 * d * model.sample.points.total / left_out))
        grid = GridTable(tuple(covering_nodes(column, step, reach) for column in z.T), tuple(range(d)))
        if grid.n > tuning.COARSE_NODES * len(z):
            return None
        least = left_out / grid.n
        sample = model.sample.with_rows(z, w, normalize=False, rtol=rtol * _WEIGHTS, atol=least)
        blur = make_model(sample, Bandwidth(np.full(d, width)), GAUSSIAN)
        blur = blur._replace(log2_scale=blur.log2_scale + d * math.log2(step))
        masses = blur.on_host(blur.request(grid, False))
        if len(kept := np.flatnonzero(masses > least)) > len(z) / 2:
            return None
        sample = model.sample.with_rows(grid.sample(kept), masses[kept], rtol=rtol * _SUMS)
        nodes = make_model(sample, Bandwidth(np.ones(d)), GAUSSIAN)
        return nodes._replace(log2_scale=model.log2_scale + sample.points.weight_exponent)

    def shares(self, x: NDArray, factors: NDArray) -> Iterator[Share]:
        """Share out locations, each with a factor on the width, among the nodes that pay and the points themselves."""
        model, left = self._model, np.ones(len(x), bool)
        # The second Gaussian is at least as wide as the first.
        octaves = np.floor(np.log2(factors) - 0.5)
        for octave in np.unique(octaves).astype(int)[::-1].tolist() if self._applies else ():
            rows, width = np.flatnonzero(left & (octaves >= octave)), 2.0**octave
            if octave not in self._nodes:
                if len(rows) * model.sample.points.n < tuning.COARSE_PAIRS + tuning.COARSE_ROW * model.sample.points.n:
                    continue
                self._nodes[octave] = self._make_nodes(width)
            if (nodes := self._nodes[octave]) is None:
                break
            second = np.sqrt(1 - np.square(width / factors[rows]))
            yield Share(rows, nodes, self._whitened(x[rows]), factors[rows] * second, -self._d * np.log(second))
            left[rows] = False
        if left.any():
            yield Share(np.flatnonzero(left), model, x[left], factors[left], 0.0)
