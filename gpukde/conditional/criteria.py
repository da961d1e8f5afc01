"""The cross-validation criteria of a conditional density, which are to be small, and their slopes in the strengths."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.conditional.parts import Parts
from gpukde.engine.tables import GridTable
from gpukde.model.stretches import covering_nodes

# In widths: the nodes' spacing and reach. They integrate a squared density to 1e-8.
_STEP, _REACH = 0.7, 4.5
# Numbers that one block of nodes may take.
_BLOCK = 1 << 23


class _Others(NamedTuple):
    """For each group and row: the log of the others' part of the conditional density, and that log's slopes."""

    logs: NDArray
    slopes: NDArray


class _LeftOut:
    """Each row's conditional density from all the other rows, before the categorical outcomes are mixed."""

    def __init__(self, parts: Parts, strengths: NDArray) -> None:
        self._parts, self._strengths, (_, conditions, summed) = parts, strengths[: parts.layout.summed], parts.layout
        joint = self._joint(None)
        if parts.marginal is None:
            logs = np.logaddexp.reduce(joint.logs, axis=0)
            slopes = np.einsum("gi,gki->ki", np.exp(joint.logs - logs), joint.slopes)
        else:
            logs, slopes = parts.marginal.of_others(strengths[:conditions])
            slopes = np.vstack([slopes, np.full((summed - conditions, len(logs)), -0.5)])
        self._divisor = _Others(logs - parts.log_height(strengths), slopes)
        self.at_own_outcomes = _Others(joint.logs - self._divisor.logs, joint.slopes - slopes)

    def _joint(self, at: NDArray | None) -> _Others:
        logs, slopes = zip(*(sums.of_others(self._strengths, at) for sums in self._parts.joint), strict=True)
        return _Others(np.array(logs), np.array(slopes))

    def over_outcomes(self) -> Iterator[tuple[float, _Others]]:
        """In blocks: the volume of a node, and every row's density at each node of the continuous outcomes."""
        (variables, conditions, summed), table = self._parts.layout, self._parts.table
        if summed == conditions:
            yield 1.0, self.at_own_outcomes
            return
        widths = {k: variables[k].scale / math.sqrt(self._strengths[k]) for k in range(conditions, summed)}
        axes = tuple(covering_nodes(table[:, k], _STEP * width, _REACH * width) for k, width in widths.items())
        grid, volume = GridTable(axes, tuple(range(len(axes)))), np.prod(_STEP / np.sqrt(self._strengths[conditions:]))
        step = max(1, _BLOCK // self.at_own_outcomes.slopes.size)
        for start in range(0, grid.n, step):
            nodes = grid.sample(np.arange(start, min(start + step, grid.n)))
            at = np.hstack([np.tile(table[:, :conditions], (len(nodes), 1)), nodes.repeat(len(table), axis=0)])
            joint = self._joint(at)
            yield (
                float(volume),
                _Others(*(own - np.tile(by, len(nodes)) for own, by in zip(joint, self._divisor, strict=True))),
            )


def _mixed(parts: Parts, pairs: list[tuple[NDArray, NDArray]], levels: NDArray) -> tuple[NDArray, list[NDArray]]:
    """`Parts.mixing` of some matrices, and its slope in each, given the matrices' own slopes."""
    matrices = [matrix for matrix, _ in pairs]
    slopes = [parts.mixing([*matrices[:k], slope, *matrices[k + 1 :]], levels) for k, (_, slope) in enumerate(pairs)]
    return parts.mixing(matrices, levels), slopes


def _log_densities(parts: Parts, strengths: NDArray, others: _Others) -> tuple[NDArray, NDArray]:
    """At each row's own outcome, with the slopes in the logs of the strengths."""
    mixing, mixing_slopes = _mixed(parts, list(parts.kernels(strengths)), parts.groups)
    columns = parts.membership if mixing_slopes else slice(None)
    top = others.logs.max(axis=0)
    terms = np.exp(others.logs - top)
    shares = mixing[:, columns] * terms
    total = np.maximum(shares.sum(axis=0), 1e-300)
    slopes = [
        (slope[:, columns] * terms).sum(axis=0) * strength
        for slope, strength in zip(mixing_slopes, strengths[parts.layout.summed :], strict=True)
    ]
    return top + np.log(total), np.vstack([np.einsum("gi,gki->ki", shares, others.slopes), *slopes]) / total


def likelihood(parts: Parts, strengths: NDArray) -> tuple[float, NDArray]:
    """Minus the mean log density, and its slopes in the logs of the strengths."""
    logs, slopes = _log_densities(parts, strengths, _LeftOut(parts, strengths).at_own_outcomes)
    return -float(logs.mean()), -slopes.mean(axis=1)


def squares(parts: Parts, strengths: NDArray) -> tuple[float, NDArray]:
    """The mean of the integral of the squared density, less twice the density; and the same slopes."""
    left_out, summed = _LeftOut(parts, strengths), parts.layout.summed
    logs, log_slopes = _log_densities(parts, strengths, left_out.at_own_outcomes)
    value, slopes = -2 * np.exp(logs).sum(), -2 * np.einsum("ki,i->k", log_slopes, np.exp(logs))
    squared = [(matrix.T @ matrix, slope.T @ matrix + matrix.T @ slope) for matrix, slope in parts.kernels(strengths)]
    overlaps, overlap_slopes = _mixed(parts, squared, parts.groups)
    for volume, others in left_out.over_outcomes():
        densities = np.exp(others.logs)
        terms = volume * densities * (overlaps @ densities)
        value += terms.sum()
        slopes[:summed] += 2 * np.einsum("gi,gki->k", terms, others.slopes)
        for k, slope in enumerate(overlap_slopes, summed):
            slopes[k] += volume * strengths[k] * (densities * (slope @ densities)).sum()
    return float(value) / len(logs), slopes / len(logs)
