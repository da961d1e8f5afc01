"""Densities as Dask graphs. Sums over parts of the points add up, and so do their errors.

Each task picks its own back end, so a worker uses its GPU if it has one.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.dask.columns import column_blocks, table_of
from gpukde.dask.held import JoinedTable, held_together
from gpukde.dask.points import PartitionedPoints, Tally
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.boundaries.domain import Domain
from gpukde.engine.payload.columns import Payload
from gpukde.engine.points import Points
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.engine.tables import GridTable, Table
from gpukde.interop.arguments import Data, host_data
from gpukde.interop.dask_tables import DaskTable, blocks_of, on_host
from gpukde.interop.libraries import NUMPY
from gpukde.interop.options import Options
from gpukde.interop.tables import CallersTable, HostTable
from gpukde.interop.weight_columns import WeightColumns
from gpukde.model.columns import survey_columns
from gpukde.model.estimate import Model
from gpukde.model.sample import survey

FlatDensity = Callable[[Model, Table, bool], NDArray]
# Parts are summed times 2^_LIFT, so that none is flushed to zero where their sum would count.
_LIFT = 24
_FAN_IN = 8
# Partitions of fewer rows are better copied into one array than read one by one.
_LEAST_JOINED = 1 << 17


class _Recipe(NamedTuple):
    """What a task needs besides its points. The scale of `model` is for weights as the caller gave them."""

    model: Model
    options: Options
    domain: Domain | None
    log: bool
    weight_exponent: int
    # Of many columns of weights: which ones, and what each adds to the scale.
    columns: slice | None = None
    log2_columns: NDArray | None = None


class _Sum:
    """The sum over some of the points, and a tally of those."""

    def __init__(self, values: NDArray, tally: Tally) -> None:
        self.values, self.tally = values, tally


def _table(locations: Any) -> Table:
    return locations if isinstance(locations, GridTable) else HostTable(on_host(locations))


def _tally(points: Points, weight_exponent: int, payload: Payload | None, columns: slice | None) -> Tally:
    """Weights in those columns are counted with the points."""
    tally = Tally.of(points, weight_exponent)
    return tally if payload is None else tally._replace(n=tally.n + int(payload.counts[columns].sum()))


def _data(x: Any, w: Any, columns: slice | None) -> Data:
    """From one block of points and weights, or from lists of them."""
    if isinstance(x, list):
        weights = None if w is None else JoinedTable(list(map(on_host, w)))
        return Data(JoinedTable(list(map(on_host, x))), weights, NUMPY, None, False)
    data = host_data(on_host(x), None if w is None or columns else on_host(w))
    return data._replace(weight_columns=WeightColumns(table_of(w, columns), None)) if columns else data


def _part(recipe: _Recipe, locations: Any, x: Any, w: Any, factors: Any) -> _Sum:
    data = _data(x, w, recipe.columns)
    sample, model = survey(data, recipe.options, None, False)._replace(domain=recipe.domain), recipe.model
    sample, payload = survey_columns(sample)
    if payload is not None and recipe.log2_columns is not None:
        payload.log2_scales += recipe.log2_columns
    model = model._replace(sample=sample, log2_scale=model.log2_scale + sample.points.weight_exponent, payload=payload)
    model = model.with_factors(None if factors is None else factors[:, 0])
    values = model.values(model.request(_table(locations), recipe.log))
    return _Sum(values, _tally(sample.points, recipe.weight_exponent, payload, slice(None)))


def _add(log: bool, *parts: _Sum) -> _Sum:
    with np.errstate(invalid="ignore"):
        values = (np.logaddexp if log else np.add).reduce([part.values for part in parts])
    return _Sum(values, reduce(Tally.join, (part.tally for part in parts)))


def _finish(log: bool, surveyed: Tally, whole: _Sum) -> NDArray:
    surveyed.check(whole.tally)
    if log:
        return whole.values
    values = whole.values * 2.0**-_LIFT
    values[np.abs(values) < LEAST_DENSITY] = 0
    return values


def _task_sizes(points: Points, joins: bool) -> list[int]:
    """If it `joins`, small partitions are copied into larger ones."""
    if not isinstance(points, PartitionedPoints):
        return [points.table.n]
    least, sizes = min(tuning.TASK_ROWS, points.table.n / tuning.LEAST_TASKS) if joins else 1, [0]
    for size in points.sizes:
        if size and sizes[-1] >= least:
            sizes.append(0)
        sizes[-1] += size
    return sizes


def _task_blocks(model: Model, points: Points) -> list[tuple]:
    """Each task's points, weights and factors.

    A lattice's plan, blur and tails cost each task the same however many points it has, so partitions share a task.
    """
    joins, weights = model.spec.fits_lattice and points.d <= LATTICE_DIMENSIONS, model.sample.data.any_weights
    large = isinstance(points, PartitionedPoints) and points.table.n >= _LEAST_JOINED * len(points.sizes)
    if (
        joins
        and large
        and model.payload is None
        and (groups := held_together(array := cast(DaskTable, points.table).array))
    ):
        x, w = zip(*blocks_of((points.table, weights), array.chunks[0]), strict=True)
        return [([x[k] for k in group], weights and [w[k] for k in group], None) for group in groups]
    factors = None if (given := model.factors_at(slice(None))) is None else HostTable(given[:, None])
    return column_blocks(points.table, weights, [factors], _task_sizes(points, joins))


def _over_points(model: Model, points: Points, log: bool) -> Callable[..., Any]:
    import dask

    sample, blocks, lift = model.sample, _task_blocks(model, points), 0 if log else _LIFT
    options = sample.options._replace(
        normalize=False, nan_policy="omit", progress=False, threads=sample.options.threads or 1
    )
    bare = model._replace(
        sample=None,  # type: ignore[arg-type]
        spec=model.spec._replace(factors=None),
        payload=None,
        log2_scale=model.log2_scale - points.weight_exponent + lift,
    )
    options = options._replace(atol=options.atol * 2.0**lift / len(blocks))
    recipe, payload = _Recipe(bare, options, sample.domain, log, points.weight_exponent), model.payload

    def at(locations: Any, columns: slice | None = None) -> Any:
        scales = None if payload is None else (payload.log2_scales - payload.exponents)[columns]
        points_of_task, tally = (
            recipe._replace(columns=columns, log2_columns=scales),
            _tally(points, points.weight_exponent, payload, columns),
        )
        # What is small goes inside the task. As a dependency, it would draw the task away from its points.
        inside, given = (
            ((points_of_task, locations), ()) if isinstance(locations, GridTable) else ((points_of_task,), (locations,))
        )
        task = dask.delayed(partial(_part, *inside), traverse=False)
        parts = [task(*given, *block) for block in blocks]
        while len(parts) > 1:
            parts = [dask.delayed(_add)(log, *parts[k : k + _FAN_IN]) for k in range(0, len(parts), _FAN_IN)]
        return dask.delayed(partial(_finish, log, tally), traverse=False)(parts[0])

    return at


class _Held:
    """Keeps Dask from taking apart a value that is a tuple."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _whole(evaluate: FlatDensity, model: _Held, locations: Any, log: bool) -> NDArray:
    return evaluate(model.value, _table(locations), log)


def _location_blocks(table: Table) -> list[tuple[int, Any]]:
    if isinstance(table, GridTable) and table.n:
        return [(slab.n, slab) for slab in table.slabs(tuning.BATCH_ROWS)]
    # A lazy result must not see later changes to the caller's array.
    table = cast(CallersTable, table).snapshot(registry.cpu(1))
    starts = range(0, max(table.n, 1), tuning.BATCH_ROWS)
    sizes = (
        table.array.chunks[0]
        if isinstance(table, DaskTable)
        else [min(tuning.BATCH_ROWS, table.n - at) for at in starts]
    )
    return [(size, block) for size, (block,) in zip(sizes, blocks_of([table], sizes), strict=True)]


def _lazy_columns(model: Model, k: int, table: Table, log: bool) -> Any:
    """The columns are in blocks too, so that a task's result does not grow with their number."""
    from dask import array

    at, blocks = _over_points(model, model.sample.points, log), _location_blocks(table)
    step = max(1, tuning.BATCH_NUMBERS // max(1, *(size for size, _ in blocks)))
    spans = [slice(start, min(start + step, k)) for start in range(0, k, step)]
    return array.block(
        [
            [array.from_delayed(at(block, span), (size, span.stop - span.start), np.float64) for span in spans]
            for size, block in blocks
        ]
    )


def lazy_density(model: Model, table: Table, log: bool, evaluate: FlatDensity) -> Any:
    """A Dask array with a row for each location. `evaluate` does a block of them, where the points are not lazy."""
    import dask
    from dask import array

    sample = model.sample
    model.check_log(log)
    if model.payload is not None:
        return _lazy_columns(model, model.payload.k, table, log)
    if isinstance(sample.points, PartitionedPoints) and model.neighbors is None:
        at = _over_points(model, sample.points, log)
    else:
        options = sample.options._replace(progress=False, threads=sample.options.threads or 1)
        shared = dask.delayed(_Held(model._replace(sample=sample._replace(options=options))), traverse=False)

        def at(locations: Any) -> Any:
            return dask.delayed(_whole)(evaluate, shared, locations, log)

    blocks = [array.from_delayed(at(block), (size,), np.float64) for size, block in _location_blocks(table)]
    return array.concatenate(blocks)
