"""The cross-validation criteria of a conditional density, which are to be small, and their slopes in the strengths."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, to_host
from gpukde.conditional.parts import Parts
from gpukde.engine.tables import GridTable
from gpukde.model.stretches import covering_nodes

# In widths: the nodes' spacing and reach. They integrate a squared density to 1e-8.
_STEP, _REACH = 0.7, 4.5
# Numbers that one block of nodes may take.
_BLOCK = 1 << 23


class _Others(NamedTuple):
    """For each group and row: the log of the others' part of the conditional density, and that log's slopes."""

    logs: Array
    slopes: Array


class _LeftOut:
    """Each row's conditional density from all the other rows, before the categorical outcomes are mixed.

    `shares` are the rows' shares of the weight.
    """

    def __init__(self, parts: Parts, strengths: NDArray) -> None:
        self._parts, self._strengths, (_, conditions, summed) = parts, strengths[: parts.layout.summed], parts.layout
        joint, xp, n = self._joint(None), parts.rows.xp, len(parts.table)
        self.shares = xp.full(n, 1 / n) if parts.weights is None else parts.weights / parts.weights.sum()
        if parts.marginal is None:
            top = joint.logs.max(axis=0)
            logs = top + xp.log(xp.exp(joint.logs - top).sum(axis=0))
            slopes = xp.einsum("gi,gki->ki", xp.exp(joint.logs - logs), joint.slopes)
        else:
            logs, slopes = parts.marginal.of_others(strengths[:conditions])
            slopes = xp.vstack([slopes, xp.full((summed - conditions, n), -0.5)])
        self._divisor = _Others(logs - parts.log_height(strengths), slopes)
        self.at_own_outcomes = _Others(joint.logs - self._divisor.logs, joint.slopes - slopes)

    def _joint(self, at: Array | None) -> _Others:
        each = (sums.of_others(self._strengths, at) for sums in self._parts.each_group)
        return _Others(*map(self._parts.rows.xp.stack, zip(*each, strict=True)))

    def over_outcomes(self) -> Iterator[tuple[Array, _Others]]:
        """In blocks: every row's density at each node of the continuous outcomes, after its share times a volume."""
        (variables, conditions, summed), table, xp = self._parts.layout, self._parts.table, self._parts.rows.xp
        if summed == conditions:
            yield self.shares, self.at_own_outcomes
            return
        widths = {k: variables[k].scale / math.sqrt(self._strengths[k]) for k in range(conditions, summed)}
        axes = tuple(covering_nodes(table[:, k], _STEP * width, _REACH * width) for k, width in widths.items())
        grid, volume = GridTable(axes, tuple(range(len(axes)))), np.prod(_STEP / np.sqrt(self._strengths[conditions:]))
        step = max(1, _BLOCK // self.at_own_outcomes.slopes.size)
        for start in range(0, grid.n, step):
            nodes = xp.asarray(grid.sample(np.arange(start, min(start + step, grid.n))))
            at = xp.empty((len(nodes), len(table), summed))
            at[:, :, :conditions], at[:, :, conditions:] = table[:, :conditions], nodes[:, None]
            joint = self._joint(at.reshape(-1, summed))
            yield (
                xp.tile(self.shares * float(volume), len(nodes)),
                _Others(*(part - xp.tile(by, len(nodes)) for part, by in zip(joint, self._divisor, strict=True))),
            )


def _mixed(parts: Parts, pairs: list[tuple[NDArray, NDArray]], strengths: NDArray) -> Array:
    """`Parts.mixing` of some matrices between the groups, and then its slope in the log of each one's strength."""
    matrices = [matrix for matrix, _ in pairs]
    slopes = [
        parts.mixing([*matrices[:k], slope * strengths[parts.layout.summed + k], *matrices[k + 1 :]], parts.groups)
        for k, (_, slope) in enumerate(pairs)
    ]
    return parts.rows.xp.asarray(np.array([parts.mixing(matrices, parts.groups), *slopes]))


def _log_densities(parts: Parts, strengths: NDArray, others: _Others) -> tuple[Array, Array]:
    """At each row's own outcome, with the slopes in the logs of the strengths."""
    xp, mixing = parts.rows.xp, _mixed(parts, list(parts.kernels(strengths)), strengths)
    top = others.logs.max(axis=0)
    terms = (mixing.take(parts.membership, axis=2) if parts.categorical else mixing) * xp.exp(others.logs - top)
    sums = terms.sum(axis=1)
    total = xp.maximum(sums[0], 1e-300)
    return top + xp.log(total), xp.vstack([xp.einsum("gi,gki->ki", terms[0], others.slopes), sums[1:]]) / total


def likelihood(parts: Parts, strengths: NDArray) -> tuple[float, NDArray]:
    """Minus the mean log density, and its slopes in the logs of the strengths."""
    left_out, xp = _LeftOut(parts, strengths), parts.rows.xp
    logs, slopes = _log_densities(parts, strengths, left_out.at_own_outcomes)
    means = -to_host(xp.einsum("ki,i->k", xp.vstack([logs, slopes]), left_out.shares))
    return float(means[0]), means[1:]


def squares(parts: Parts, strengths: NDArray) -> tuple[float, NDArray]:
    """The mean of the integral of the squared density, less twice the density; and the same slopes."""
    left_out, xp = _LeftOut(parts, strengths), parts.rows.xp
    logs, slopes = _log_densities(parts, strengths, left_out.at_own_outcomes)
    means = -2 * xp.einsum("ki,i->k", xp.vstack([xp.ones(len(logs)), slopes]), xp.exp(logs) * left_out.shares)
    squared = [(matrix.T @ matrix, slope.T @ matrix + matrix.T @ slope) for matrix, slope in parts.kernels(strengths)]
    overlaps = _mixed(parts, squared, strengths)
    for weights, others in left_out.over_outcomes():
        densities = xp.exp(others.logs)
        terms = (overlaps @ densities) * (densities * weights)
        sums = terms.sum(axis=(1, 2))
        means += xp.concatenate([sums[:1], 2 * xp.einsum("gi,gki->k", terms[0], others.slopes), sums[1:]])
    means = to_host(means)
    return float(means[0]), means[1:]
