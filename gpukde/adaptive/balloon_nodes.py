"""Shares out a balloon estimate's locations among nodes, one set for each octave of widths, and the points."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gpukde.adaptive.nodes import gaussians, keeps_digits, node_grid, node_masses, node_step, nodes_serve, whitened
from gpukde.backend.arrays import Array
from gpukde.engine.accuracy import LEAST_RTOL
from gpukde.engine.planner import routes
from gpukde.model.estimate import Model

# Shares of the tolerance: for the nodes' weights, and for each of three things that are left out.
_WEIGHTS, _LEFT_OUT = 1 / 40, 1 / 600
# The nodes' own sums get this share of the tolerance that those of the points would have.
_SUMS = 0.9


class Share(NamedTuple):
    """Some `rows` of the locations. Their log sums are those of `model` at `x` with `factors`, plus `log_gain`."""

    rows: Array
    model: Model
    x: Array
    factors: Array
    log_gain: Array | float


class Coarsening:
    """For sums of a model's kernels of height 1, which need to be exact only where they are at least `level`."""

    def __init__(self, model: Model, level: float) -> None:
        self._model, self._level = model, level
        self._rtol, self._d = model.sample.options.rtol, model.sample.points.d
        self._applies = nodes_serve(model) and model.sample.domain is None and self._rtol * _WEIGHTS >= LEAST_RTOL
        # By octave: the nodes for a first Gaussian of 2^octave bandwidths, or None if they would be too many.
        self._nodes: dict[int, Model | None] = {}

    @cached_property
    def _points(self) -> tuple[Array, Array | None]:
        x, w, _ = self._model.sample.rows()
        return whitened(self._model, x), w

    def _make_nodes(self, width: float) -> Model | None:
        model, (z, w), rtol = self._model, self._points, self._rtol
        if not keeps_digits(model, width, rtol):
            return None
        left_out = self._level * rtol * _LEFT_OUT
        step = width * node_step(self._d, rtol)
        grid = node_grid(z, step, width, left_out / model.sample.points.total)
        if grid.n > routes.most_balloon_nodes(len(z)):
            return None
        first = gaussians(model.sample.with_rows(z, w, normalize=False, rtol=rtol * _WEIGHTS), width)
        x, masses = node_masses(first, grid, step, left_out)
        if len(x) > len(z) / 2:
            return None
        second = gaussians(model.sample.with_rows(x, masses, rtol=rtol * _SUMS), 1)
        return second._replace(log2_scale=model.log2_scale + second.sample.points.weight_exponent)

    def shares(self, x: Array, factors: Array) -> Iterator[Share]:
        """Share out locations, each with a factor on the width, among the nodes that pay and the points themselves."""
        model, xp, n = self._model, self._model.sample.xp, self._model.sample.points.n
        left, count = xp.ones(len(x), bool), len(x)
        # The second Gaussian is at least as wide as the first.
        octaves = xp.floor(xp.log2(factors) - 0.5)
        for octave in map(int, xp.unique(octaves).tolist()[::-1]) if self._applies else ():
            rows, width = xp.flatnonzero(left & (octaves >= octave)), 2.0**octave
            if octave not in self._nodes:
                if not routes.balloon_nodes_pay(model.sample.backend, n, len(rows)):
                    continue
                self._nodes[octave] = self._make_nodes(width)
            if (nodes := self._nodes[octave]) is None:
                break
            whole = factors[rows]
            second = xp.sqrt(1 - xp.square(width / whole))
            yield Share(rows, nodes, whitened(model, x[rows]), whole * second, -self._d * xp.log(second))
            left[rows], count = False, count - len(rows)
        if count:
            rows = xp.flatnonzero(left)
            yield Share(rows, model, x[rows], factors[rows], 0.0)
