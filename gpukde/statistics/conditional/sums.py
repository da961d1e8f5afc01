"""Product kernels on the engine, and the parts of a conditional density that are sums of them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import UNITS
from gpukde.engine.accuracy import make_frame
from gpukde.engine.summand import Moments, Summand
from gpukde.inputs.arguments import Data
from gpukde.inputs.columns import CONTINUOUS, ORDERED
from gpukde.inputs.libraries import NUMPY
from gpukde.inputs.options import Options
from gpukde.inputs.tables import HostTable
from gpukde.statistics.bandwidth import Bandwidth
from gpukde.statistics.conditional.variables import Variable
from gpukde.statistics.model import Model
from gpukde.statistics.sample import survey

# A column counts for nothing at this strength, and a category that does not match at so many halvings.
_FAINTEST, _MOST_HALVINGS = 1e-30, 2.0**20
# A lattice cannot resolve the slope in a weaker strength.
_LATTICE_STRENGTH = 1e-2


class KernelSums:
    """Sums of weight times a product kernel of height 1, over the rows of `table`, whose columns are `variables`."""

    def __init__(
        self, table: NDArray, weights: NDArray | None, variables: Sequence[Variable], options: Options, lasting: bool
    ) -> None:
        data = Data(HostTable(table), None if weights is None else HostTable(weights[:, None]), NUMPY, None, False)
        self._sample = survey(data, options._replace(normalize=False), None, False)._replace(lasting=lasting)
        self._continuous = np.array([variable.kind == CONTINUOUS for variable in variables])
        self._ordered = np.array([variable.kind == ORDERED for variable in variables])
        self._scales = np.array([variable.scale for variable in variables])

    def _model(self, strengths: NDArray) -> tuple[Model, NDArray]:
        halvings = np.clip(-np.log2(np.maximum(strengths, 1e-300)), _FAINTEST, None)
        halvings[strengths == 0] = _MOST_HALVINGS
        scales = np.where(self._continuous, UNITS * np.sqrt(np.maximum(strengths, _FAINTEST)) / self._scales, halvings)
        caps = (
            None if self._continuous.all() else np.where(self._continuous, 0, np.where(self._ordered, np.inf, halvings))
        )
        points = self._sample.points
        frame = make_frame(points.box, 1 / scales, None, 1.0)
        return Model(
            self._sample, Bandwidth(UNITS / scales), Summand(caps=caps), frame, points.weight_exponent
        ), halvings

    def logs(self, strengths: NDArray, at: NDArray) -> NDArray:
        model = self._model(strengths)[0]
        return model.on_host(model.request(HostTable(at), True)._replace(tag=strengths.tobytes()))

    def of_others(self, strengths: NDArray, at: NDArray | None = None) -> tuple[NDArray, NDArray]:
        """The log sums that leave out each row in turn, at itself or at `at`; and their slopes in log strength."""
        (model, halvings), continuous = self._model(strengths), self._continuous
        hermites = np.array([[[k, 1 + own]] for k, own in enumerate(continuous)], np.int32)
        summand = model.summand._replace(skips=True, moments=Moments(hermites, np.zeros(len(hermites))))
        request = model.request(self._sample.data.table if at is None else HostTable(at), True)._replace(
            summand=summand
        )
        request = request._replace(lasting=False)
        if (strengths[continuous] < _LATTICE_STRENGTH).any():
            request = request._replace(method="pruned")
        results = np.hstack(model.moments(request, lambda rows, sums: np.array(sums)))
        slopes = (results[1:] + continuous[:, None]) * np.where(continuous, -0.5, 1 / halvings)[:, None]
        slopes[:, results[0] == -np.inf] = 0
        return results[0], slopes


def level_kernel(variable: Variable, strength: float) -> tuple[NDArray, NDArray]:
    """The chance that a row of each level (across) gives to each level (down), and its slope in the strength."""
    steps = variable.steps()
    terms, slopes = strength**steps, steps * strength ** np.maximum(steps - 1, 0)
    chances = terms / terms.sum(axis=0)
    return chances, (slopes - chances * slopes.sum(axis=0)) / terms.sum(axis=0)


def quadrature_nodes(values: NDArray, step: float, reach: float) -> NDArray:
    """Places `step` apart that cover everything within `reach` of the values."""
    values = np.unique(values)
    breaks = np.flatnonzero(np.diff(values) > 2 * (reach + step))
    firsts, lasts = values[np.append(0, breaks + 1)], values[np.append(breaks, -1)]
    counts = np.ceil((lasts - firsts + 2 * reach) / step).astype(np.int64) + 1
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.repeat(firsts, counts) + (within * step - reach)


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
