"""The mean, distribution function and quantiles of one continuous outcome, given the conditions.

The outcome's kernel is the blur of two narrower ones. The first gives each condition a mass on each of some nodes, and
the second is integrated in closed form.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gpukde.conditional.parts import Parts
from gpukde.conditional.sums import KernelSums
from gpukde.interop.options import Options
from gpukde.model.roots import solve
from gpukde.model.stretches import covering_nodes

# Masses that are worked on at once.
_BLOCK = 1 << 21


class ContinuousOutcome:
    """Its methods take rows of conditions, with any value to go with them last."""

    def __init__(self, parts: Parts, strengths: NDArray, options: Options) -> None:
        self._parts, self._strengths, self._options, self._y = parts, strengths, options, parts.table[:, -1]
        self._middle = float(np.median(self._y))
        self._narrow = parts.layout.variables[-1].scale / math.sqrt(2 * strengths[-1])
        exponent = math.log(16 / options.rtol)
        self._reach = self._narrow * math.sqrt(2 * exponent)
        self._nodes = covering_nodes(self._y, self._narrow * math.pi / math.sqrt(exponent), self._reach)

    @cached_property
    def _sides(self) -> list[tuple[int, KernelSums]]:
        """The outcomes above their median and those below it, as weights, which are positive and so have logs."""
        table, variables = np.ascontiguousarray(self._parts.table[:, :-1]), self._parts.layout.variables[:-1]
        weights = {sign: np.maximum(sign * (self._y - self._middle), 0) for sign in (1, -1)}
        return [
            (sign, KernelSums(table, own, variables, self._options, True)) for sign, own in weights.items() if own.any()
        ]

    def mean(self, rows: NDArray) -> NDArray:
        assert self._parts.marginal is not None
        strengths, means = self._strengths[:-1], np.full(len(rows), self._middle)
        logs = self._parts.marginal.logs(strengths, rows)
        for sign, sums in self._sides:
            means += sign * np.exp(sums.logs(strengths, rows) - logs)
        return means

    def _over_masses(self, rows: NDArray, work: Callable[[NDArray, NDArray], NDArray]) -> NDArray:
        """Call `work` with the masses of blocks of rows, and with their last column. Equal conditions share sums."""
        order, nodes, results = np.lexsort(rows[:, :-1].T), self._nodes, np.empty(len(rows))
        strengths, step = np.append(self._strengths[:-1], 2 * self._strengths[-1]), max(1, _BLOCK // len(self._nodes))
        for start in range(0, len(rows), step):
            block = rows[order[start : start + step]]
            conditions, which = np.unique(block[:, :-1], axis=0, return_inverse=True)
            at = np.column_stack([conditions.repeat(len(nodes), axis=0), np.tile(nodes, len(conditions))])
            logs = self._parts.joint[0].logs(strengths, at).reshape(len(conditions), len(nodes))
            masses = np.exp(logs - logs.max(axis=1, keepdims=True))
            masses /= masses.sum(axis=1, keepdims=True)
            results[order[start : start + step]] = work(masses[which.ravel()], block[:, -1])
        return results

    def _below(self, masses: NDArray, y: NDArray) -> NDArray:
        from scipy.special import ndtr

        return np.einsum("iq,iq->i", masses, ndtr((y[:, None] - self._nodes) / self._narrow)).clip(0, 1)

    def cdf(self, rows: NDArray) -> NDArray:
        return self._over_masses(rows, self._below)

    def _invert(self, masses: NDArray, p: NDArray) -> NDArray:
        inner, results = np.flatnonzero((p > 0) & (p < 1)), np.where(p > 0, np.inf, -np.inf)
        masses, p = masses[inner], p[inner]
        start = self._nodes[np.minimum((masses.cumsum(axis=1) < p[:, None]).sum(axis=1), len(self._nodes) - 1)]
        limits = self._nodes[0] - self._reach, self._nodes[-1] + self._reach
        results[inner] = solve(
            lambda y, which: self._below(masses[which], y) - p[which],
            start,
            0.2 / self._narrow,
            limits,
            (self._narrow, math.inf),
            0,
            np.minimum(self._options.rtol / 4, np.minimum(p, 1 - p) / 1000),
        )
        return results

    def quantile(self, rows: NDArray) -> NDArray:
        return self._over_masses(rows, self._invert)
