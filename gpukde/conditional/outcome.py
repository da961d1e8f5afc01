"""The mean, distribution function and quantiles of one continuous outcome, given the conditions.

The outcome's kernel is the blur of two narrower ones. The first gives each condition a mass on each of some nodes, and
the second is integrated in closed form.
"""

import math
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.reductions import distinct_rows, values_at_shares
from gpukde.conditional.parts import Parts
from gpukde.conditional.sums import KernelSums
from gpukde.interop.tables import HostTable
from gpukde.model.roots import solve
from gpukde.model.sample import Sample
from gpukde.model.stretches import covering_nodes

# Masses that are worked on at once.
_BLOCK = 1 << 21


class ContinuousOutcome:
    """Its methods take rows of conditions, with any value to go with them last."""

    def __init__(self, parts: Parts, strengths: NDArray) -> None:
        self._parts, self._strengths, self._rtol, self._y = (
            parts,
            strengths,
            parts.rows.options.rtol,
            parts.table[:, -1],
        )
        self._middle = float(values_at_shares(self._y, np.array([0.5]), parts.weights)[0])
        self._narrow = parts.layout.variables[-1].scale / math.sqrt(2 * strengths[-1])
        exponent = math.log(16 / self._rtol)
        self._reach = self._narrow * math.sqrt(2 * exponent)
        self._nodes = covering_nodes(self._y, self._narrow * math.pi / math.sqrt(exponent), self._reach)

    @cached_property
    def _sides(self) -> KernelSums:
        """Of the weights, and of those times the distance above the median and below it. All three have logs."""
        parts, gaps = self._parts, self._y - self._middle
        columns = np.column_stack([np.ones(len(gaps)), np.maximum(gaps, 0), np.maximum(-gaps, 0)])
        columns *= 1.0 if parts.weights is None else parts.weights[:, None]
        return KernelSums(parts.rows, parts.layout.variables[:-1], columns=HostTable(columns))

    def mean(self, rows: NDArray) -> NDArray:
        total, above, below = self._sides.logs(self._strengths[:-1], rows)
        return self._middle + np.exp(above - total) - np.exp(below - total)

    def _with_masses(self, block: NDArray, work: Callable[[Array, Array], Array], sample: Sample) -> NDArray:
        """Equal conditions share sums."""
        xp, (conditions, which), nodes = sample.xp, distinct_rows(block[:, :-1]), len(self._nodes)
        strengths, at = (
            np.append(self._strengths[:-1], 2 * self._strengths[-1]),
            xp.empty((len(conditions), nodes, block.shape[1])),
        )
        at[:, :, :-1], at[:, :, -1] = xp.asarray(conditions[:, None]), xp.asarray(self._nodes)
        logs = self._parts.joint.logs(strengths, at.reshape(-1, block.shape[1]), sample.gpu).reshape(-1, nodes)
        masses = xp.exp(logs - logs.max(axis=1, keepdims=True))
        masses /= masses.sum(axis=1, keepdims=True)
        return to_host(work(masses[which], xp.asarray(block[:, -1])))

    def _over_masses(self, rows: NDArray, work: Callable[[Array, Array], Array]) -> NDArray:
        """Call `work`, where the data are, with the masses of blocks of rows and with their last column."""
        order, results, step = np.lexsort(rows[:, :-1].T), np.empty(len(rows)), max(1, _BLOCK // len(self._nodes))
        for start in range(0, len(rows), step):
            block = order[start : start + step]
            results[block] = self._parts.rows.resident(partial(self._with_masses, rows[block], work))
        return results

    def _below(self, masses: Array, y: Array) -> Array:
        xp = namespace(y)
        ndtr = import_module("scipy.special" if xp is np else "cupyx.scipy.special").ndtr
        return xp.einsum("iq,iq->i", masses, ndtr((y[:, None] - xp.asarray(self._nodes)) / self._narrow)).clip(0, 1)

    def cdf(self, rows: NDArray) -> NDArray:
        return self._over_masses(rows, self._below)

    def _invert(self, masses: Array, p: Array) -> Array:
        xp = namespace(p)
        inner, results = xp.flatnonzero((p > 0) & (p < 1)), xp.where(p > 0, np.inf, -np.inf)
        masses, p = masses[inner], p[inner]
        passed = xp.minimum((masses.cumsum(axis=1) < p[:, None]).sum(axis=1), len(self._nodes) - 1)
        results[inner] = solve(
            lambda y, which: self._below(masses[which], y) - p[which],
            xp.asarray(self._nodes)[passed],
            0.2 / self._narrow,
            (self._nodes[0] - self._reach, self._nodes[-1] + self._reach),
            (self._narrow, math.inf),
            0,
            xp.minimum(self._rtol / 4, xp.minimum(p, 1 - p) / 1000),
        )
        return results

    def quantile(self, rows: NDArray) -> NDArray:
        return self._over_masses(rows, self._invert)
