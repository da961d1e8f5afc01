"""Densities as Dask graphs. Sums over parts of the points add up, and so do their errors.

Each task picks its own back end, so a worker uses its GPU if it has one.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.dask.columns import column_blocks
from gpukde.dask.held import held_together
from gpukde.dask.points import PartitionedPoints, Tally
from gpukde.dask.sharing import shared_sum
from gpukde.dask.tasks import Block, Recipe, Sum, fold, location_table, sum_block, tally_of, task
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.points import Points
from gpukde.engine.request import LATTICE_DIMENSIONS
from gpukde.engine.tables import GridTable, Table
from gpukde.interop.dask_tables import DaskTable, blocks_of
from gpukde.interop.tables import CallersTable, HostTable
from gpukde.model.estimate import Model

FlatDensity = Callable[[Model, Table, bool], NDArray]
# Parts are summed times 2^_LIFT, so that none is flushed to zero where their sum would count.
_LIFT = 24
# The most rows that are kept in memory for the sake of a shared lattice.
_TEAM_ROWS = 1 << 24
# With fewer pairs, the steps of sharing take longer to schedule than the blocks take to sum.
_LEAST_SHARED = 1e9
# Partitions of fewer rows are better copied into one array than read one by one.
_LEAST_JOINED = 1 << 17


def _add(recipe: Recipe, *parts: Sum) -> Sum:
    return Sum(recipe.add([part.values for part in parts]), reduce(Tally.join, (part.tally for part in parts)))


def _finish(recipe: Recipe, surveyed: Tally, *parts: Sum) -> NDArray:
    surveyed.check((whole := _add(recipe, *parts)).tally)
    if recipe.log:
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


def _teams(model: Model, points: Points, m: int) -> list[list[Block]]:
    """Each task's block, in teams that share a lattice for `m` locations.

    A team's blocks stay in memory from their spread to its tails. So unless they are there anyway, a team is small.
    """
    weights, method = model.sample.data.any_weights, model.sample.options.method
    joins = model.spec.fits_lattice and points.d <= LATTICE_DIMENSIONS
    pays = method == "lattice" or (method == "auto" and points.n * m >= _LEAST_SHARED)
    shares = joins and pays and model.payload is None
    if (
        shares
        and isinstance(points, PartitionedPoints)
        and points.table.n >= _LEAST_JOINED * len(points.sizes)
        and (groups := held_together(cast(DaskTable, points.table).array))
    ):
        x, w = zip(*blocks_of((points.table, weights), points.sizes), strict=True)

        def block(group: list[int]) -> Block:
            surveys = [points.surveys[k] for k in group]
            bare = Block(sum(survey["rows"] for survey in surveys), [x[k] for k in group], None)
            return bare._replace(surveys=surveys) if weights is None else bare._replace(w=[w[k] for k in group])

        return [list(map(block, groups))]
    factors = None if (given := model.factors_at(slice(None))) is None else HostTable(given[:, None])
    sizes, teams, rows = _task_sizes(points, joins), list[list[Block]](), math.inf
    for size, tables in zip(sizes, column_blocks(points.table, weights, [factors], sizes), strict=True):
        if not shares or (rows := rows + size) > _TEAM_ROWS:
            teams.append([])
            rows = size
        teams[-1].append(Block(size, *tables))
    return teams


def _over_points(model: Model, points: Points, m: int, log: bool) -> Callable[..., Any]:
    import dask

    sample, teams, lift = model.sample, _teams(model, points, m), 0 if log else _LIFT
    options = sample.options._replace(
        normalize=False, nan_policy="omit", progress=False, threads=sample.options.threads or 1
    )
    bare = model._replace(
        sample=None,  # type: ignore[arg-type]
        spec=model.spec._replace(factors=None),
        payload=None,
        log2_scale=model.log2_scale - points.weight_exponent + lift,
    )
    options, payload = options._replace(atol=options.atol * 2.0**lift / sum(map(len, teams))), model.payload

    def at(locations: Any, columns: slice | None = None) -> Any:
        scales = None if payload is None else (payload.log2_scales - payload.exponents)[columns]
        recipe = Recipe(bare, options, sample.domain, log, points.weight_exponent, columns, scales)
        alone, tally = task(sum_block, recipe, locations), tally_of(points, points.weight_exponent, payload, columns)
        parts = [shared_sum(recipe, locations, team) if team[1:] else alone(*team[0][1:4]) for team in teams]
        return dask.delayed(partial(_finish, recipe, tally), traverse=False)(*fold(partial(_add, recipe), parts))

    return at


class _Held:
    """Keeps Dask from taking apart a value that is a tuple."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _whole(evaluate: FlatDensity, model: _Held, locations: Any, log: bool) -> NDArray:
    return evaluate(model.value, location_table(locations), log)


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

    at, blocks = _over_points(model, model.sample.points, table.n, log), _location_blocks(table)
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
        at = _over_points(model, sample.points, table.n, log)
    else:
        options = sample.options._replace(progress=False, threads=sample.options.threads or 1)
        shared = dask.delayed(_Held(model._replace(sample=sample._replace(options=options))), traverse=False)

        def at(locations: Any) -> Any:
            return dask.delayed(_whole)(evaluate, shared, locations, log)

    blocks = [array.from_delayed(at(block), (size,), np.float64) for size, block in _location_blocks(table)]
    return array.concatenate(blocks)
