"""The sums that a conditional density is mixed from, and the kernels that mix them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.conditional.sums import KernelSums
from gpukde.conditional.variables import Variable
from gpukde.interop.options import Options


def level_kernel(variable: Variable, strength: float) -> tuple[NDArray, NDArray]:
    """The chance that a row of each level (across) gives to each level (down), and its slope in the strength."""
    steps = variable.steps()
    terms, slopes = strength**steps, steps * strength ** np.maximum(steps - 1, 0)
    chances = terms / terms.sum(axis=0)
    return chances, (slopes - chances * slopes.sum(axis=0)) / terms.sum(axis=0)


class Layout(NamedTuple):
    """The variables, with the conditions first, then the continuous outcomes, and then the categorical ones."""

    variables: tuple[Variable, ...]
    conditions: int
    # The variables up to here are summed by the engine.
    summed: int


class Parts:
    """The rows of a table in groups, one for each combination of categorical outcomes that occurs.

    A conditional density is the groups' `joint` sums, mixed by those outcomes' kernels, over the `marginal` sum.
    """

    def __init__(self, layout: Layout, table: NDArray, options: Options, lasting: bool) -> None:
        variables, conditions, summed = self.layout = layout
        self.table, self.categorical = table, variables[summed:]
        self.box = np.array([table.min(axis=0), table.max(axis=0)])
        self.groups, self.membership = np.unique(self.levels_of(table), axis=0, return_inverse=True)
        self.membership, columns = self.membership.ravel(), np.ascontiguousarray(table[:, :summed])
        members = (1.0 * (self.membership == g) if len(self.groups) > 1 else None for g in range(len(self.groups)))
        self.joint = [KernelSums(columns, weights, variables[:summed], options, lasting) for weights in members]
        self.marginal = None
        if summed > conditions:
            own = np.ascontiguousarray(table[:, :conditions])
            self.marginal = KernelSums(own, None, variables[:conditions], options, lasting)

    def levels_of(self, rows: NDArray) -> NDArray:
        """The index of each categorical outcome's level."""
        indices = np.zeros((len(rows), max(len(self.categorical), 1)), np.int64)
        for k, variable in enumerate(self.categorical):
            assert variable.places is not None
            indices[:, k] = variable.places.searchsorted(rows[:, self.layout.summed + k])
        return indices

    def kernels(self, strengths: NDArray) -> Iterator[tuple[NDArray, NDArray]]:
        return map(level_kernel, self.categorical, strengths[self.layout.summed :])

    def mixing(self, matrices: Sequence[NDArray], levels: NDArray) -> NDArray:
        """The product of one matrix for each categorical outcome, between the groups (down) and rows of `levels`."""
        factors = (matrix.T[np.ix_(self.groups[:, k], levels[:, k])] for k, matrix in enumerate(matrices))
        return math.prod(factors, start=np.ones((len(self.groups), 1)))

    def log_height(self, strengths: NDArray) -> float:
        """Of the continuous outcomes' kernel, in units of their scales."""
        return float(np.log(strengths[self.layout.conditions : self.layout.summed] / (2 * math.pi)).sum() / 2)
