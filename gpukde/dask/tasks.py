"""What the tasks of a graph have in common: blocks of points, the recipe that makes a model of one, and sums."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.dask.columns import table_of
from gpukde.dask.held import JoinedTable
from gpukde.dask.points import Survey, Tally
from gpukde.engine.boundaries.domain import Domain
from gpukde.engine.payload.columns import Payload
from gpukde.engine.points import Points
from gpukde.engine.tables import GridTable, Table
from gpukde.interop.arguments import Data, host_data
from gpukde.interop.dask_tables import on_host
from gpukde.interop.libraries import NUMPY
from gpukde.interop.options import Options
from gpukde.interop.tables import HostTable
from gpukde.interop.weight_columns import WeightColumns
from gpukde.model.columns import survey_columns
from gpukde.model.estimate import Model
from gpukde.model.sample import Sample, survey

# The most results that one task combines.
_FAN_IN = 8


class Block(NamedTuple):
    """So many `rows` of points, weights and factors, delayed. Partitions in memory may have their `surveys`."""

    rows: int
    x: Any
    w: Any
    factors: Any = None
    surveys: Sequence[Survey] = ()


class Recipe(NamedTuple):
    """What a task needs besides its points. The scale of `model` is for weights as the caller gave them."""

    model: Model
    options: Options
    domain: Domain | None
    log: bool
    weight_exponent: int
    # Of many columns of weights: which ones, and what each adds to the scale.
    columns: slice | None = None
    log2_columns: NDArray | None = None

    def model_of(self, data: Data, points: Points | None = None) -> Model:
        """The data are surveyed, unless their `points` are given."""
        sample = (
            survey(data, self.options, None, False)
            if points is None
            else Sample(data, points, self.options, None, False)
        )
        sample, payload = survey_columns(sample._replace(domain=self.domain))
        if payload is not None and self.log2_columns is not None:
            payload.log2_scales += self.log2_columns
        log2_scale = self.model.log2_scale + sample.points.weight_exponent
        return self.model._replace(sample=sample, log2_scale=log2_scale, payload=payload)

    def add(self, values: list[NDArray]) -> NDArray:
        with np.errstate(invalid="ignore"):
            return reduce(np.logaddexp if self.log else np.add, values)


class Sum(NamedTuple):
    """The sum over some of the points, and a tally of those."""

    values: NDArray
    tally: Tally


def task(work: Callable, recipe: Recipe, locations: Any) -> Callable:
    """Delays `work`, whose first arguments are these two."""
    import dask

    # What is small goes inside the task. As a dependency, it would draw the task away from its points.
    if isinstance(locations, GridTable):
        return dask.delayed(partial(work, recipe, locations), traverse=False)
    return partial(dask.delayed(partial(work, recipe), traverse=False), locations)


def fold(combine: Callable, results: list) -> list:
    """Delayed results, combined in a tree until one task can take them all."""
    import dask

    while len(results) > _FAN_IN:
        step = dask.delayed(combine, traverse=False)
        results = [step(*results[k : k + _FAN_IN]) for k in range(0, len(results), _FAN_IN)]
    return results


def location_table(locations: Any) -> Table:
    return locations if isinstance(locations, GridTable) else HostTable(on_host(locations))


def tally_of(points: Points, weight_exponent: int, payload: Payload | None, columns: slice | None) -> Tally:
    """Weights in those columns are counted with the points."""
    tally = Tally.of(points, weight_exponent)
    return tally if payload is None else tally._replace(n=tally.n + int(payload.counts[columns].sum()))


def data_of(x: Any, w: Any, columns: slice | None = None) -> Data:
    """From one block of points and weights, or from lists of them."""
    if isinstance(x, list):
        weights = None if w is None else JoinedTable(list(map(on_host, w)))
        return Data(JoinedTable(list(map(on_host, x))), weights, NUMPY, None, False)
    data = host_data(on_host(x), None if w is None or columns else on_host(w))
    return data._replace(weight_columns=WeightColumns(table_of(w, columns), None)) if columns else data


def sum_block(recipe: Recipe, locations: Any, x: Any, w: Any, factors: Any = None) -> Sum:
    model = recipe.model_of(data_of(x, w, recipe.columns)).with_factors(None if factors is None else factors[:, 0])
    values = model.values(model.request(location_table(locations), recipe.log))
    return Sum(values, tally_of(model.sample.points, recipe.weight_exponent, model.payload, slice(None)))
