"""The sums that a conditional density is mixed from, and the kernels that mix them."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.records import DeviceView
from gpukde.backend.reductions import distinct_rows
from gpukde.conditional.sums import KernelSums
from gpukde.conditional.variables import Variable
from gpukde.engine.payload.columns import SparseTable
from gpukde.interop.arguments import host_data
from gpukde.interop.options import Options
from gpukde.model.sample import Sample, survey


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


def sample_of(table: NDArray, weights: NDArray | None, options: Options, views: tuple[DeviceView, ...]) -> Sample:
    """Of rows on the host, whose sums run on the GPU of the `views` if there are any."""
    return survey(host_data(table, weights), options._replace(normalize=False), None, False)._replace(inherited=views)


class Parts:
    """Weighted `rows` in groups, one for each combination of categorical outcomes that occurs.

    A conditional density is the groups' `joint` sums, mixed by those outcomes' kernels, over the `marginal` sum.
    Arrays with an entry for each row are of the kind that `rows` gives.
    """

    def __init__(self, layout: Layout, rows: Sample) -> None:
        variables, conditions, summed = self.layout = layout
        (self.table, self.weights), self.categorical = rows.all_rows(), variables[summed:]
        # Over that table, the rows go to a GPU only once.
        self.rows, self.box = rows.with_rows(self.table, None)._replace(lasting=rows.lasting), rows.points.box
        groups, self.membership = distinct_rows(self.levels_of(self.table))
        self.groups = to_host(groups)
        self.marginal = KernelSums(self.rows, variables[:conditions], self.weights) if summed > conditions else None

    @cached_property
    def joint(self) -> KernelSums:
        """With a column of weights for each group."""
        if len(self.groups) == 1:
            return self.each_group[0]
        from scipy.sparse import csc_array

        weights = np.ones(len(self.table)) if self.weights is None else self.weights
        columns = SparseTable(csc_array((weights, (np.arange(len(weights)), self.membership))))
        return KernelSums(self.rows, self.layout.variables[: self.layout.summed], columns=columns)

    @cached_property
    def each_group(self) -> list[KernelSums]:
        """For sums that leave a row out and have slopes, which the engine takes one column of weights at a time."""
        variables, weights = self.layout.variables[: self.layout.summed], self.weights
        if len(self.groups) == 1:
            return [KernelSums(self.rows, variables, weights)]
        members = ((self.membership == g) * (1.0 if weights is None else weights) for g in range(len(self.groups)))
        return [KernelSums(self.rows, variables, member) for member in members]

    def levels_of(self, rows: Array) -> Array:
        """The index of each categorical outcome's level."""
        xp = namespace(rows)
        indices = xp.zeros((len(rows), max(len(self.categorical), 1)), np.int64)
        for k, variable in enumerate(self.categorical):
            indices[:, k] = xp.asarray(variable.places).searchsorted(rows[:, self.layout.summed + k])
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
