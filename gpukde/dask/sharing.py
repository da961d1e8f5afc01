"""The graph in which several blocks of points share one lattice, and with it the blur and the tails.

Its steps are those of `engine/parts.py`. Where the plan finds no lattice, each block is summed on its own.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.dask.points import Survey, SurveyedPoints, Tally, joined, mark_of, survey_of
from gpukde.dask.tasks import Block, Recipe, Sum, data_of, fold, location_table, sum_block, task
from gpukde.engine import dispatch, parts
from gpukde.engine.cache import size_of
from gpukde.engine.parts import Rows
from gpukde.engine.points import Points
from gpukde.engine.tables import GridTable
from gpukde.interop.tables import HostTable

# The points in the sample that the plan is made from, and the most that are sent to be summed at the tails.
_SAMPLE, _MOST_SENT = 1 << 17, 1 << 21
# The most tasks that share out the locations in the tails, and how many points cost as much as one of those.
_TAIL_TASKS, _TAIL_POINTS = 4, 3
# About what a step takes on a CPU, which decides if it is worth a GPU.
_POINT_SECONDS, _LOCATION_SECONDS = 8e-9, 3e-8


class _Plan(NamedTuple):
    survey: Survey
    lattices: parts.SharedPlan | None


class _Spreads:
    """The lattices of some blocks, and the rim of a single block if that is small.

    The rim only spares a pass over its block, so it is dropped when the rest goes to another worker or to disk. A task
    that picked the lattices out would not do, since the scheduler may run it elsewhere and send it the whole.
    """

    def __init__(self, lattices: list[parts.Spread], rim: list[Rows] | None = None) -> None:
        self.lattices, self.rim = lattices, rim

    def __reduce__(self) -> tuple:
        return _Spreads, (self.lattices,)

    def __sizeof__(self) -> int:
        return size_of([self.lattices, self.rim])


class _Tails(NamedTuple):
    """What some blocks add at the locations that are left: `sums` of their own, and `points` that are still to sum."""

    sums: NDArray | None
    points: list[Rows]


def _stacked(rows: Sequence[Rows]) -> Rows:
    x, w = zip(*rows, strict=True)
    return Rows(np.concatenate(x), None if w[0] is None else np.concatenate(w))


def _step(recipe: Recipe, locations: Any, survey: Survey, x: Any, w: Any, step: Callable, *arguments: Any) -> Any:
    """Run it on the worker's fastest back end, for these rows of the surveyed points."""
    data = data_of(x, w)
    model = recipe.model_of(data, SurveyedPoints(data.table, data.weights, survey))
    request = model.request(location_table(locations), recipe.log)
    seconds = _POINT_SECONDS * data.table.n + _LOCATION_SECONDS * request.locations.n
    return dispatch.fastest(partial(step, request, *arguments), request, seconds=seconds)


def _look(seed: int, share: float, known: Sequence[Survey], x: Any, w: Any) -> tuple[Survey, list[Rows]]:
    """A block's survey, and that share of its points."""
    data, cpu = data_of(x, w), registry.cpu(1)
    same = known and all(mark_of(data_of(part, None).table) == old["mark"] for part, old in zip(x, known, strict=True))
    points = SurveyedPoints(data.table, None, joined(known)) if same else Points(data.table, data.weights, cpu)
    chunks = (chunk for sign in points.counts for chunk in points.chunks(cpu, sign))
    rng = np.random.default_rng(seed)
    picks = (
        (chunk, rng.integers(len(chunk.x), size=math.ceil(share * len(chunk.x)), dtype=np.int32)) for chunk in chunks
    )
    return survey_of(points), parts.downloaded(cpu, (chunk.subset(cpu, rows) for chunk, rows in picks))


def _plan(recipe: Recipe, locations: Any, *looks: tuple[Survey, list[Rows]]) -> _Plan:
    survey, sample = joined([survey for survey, _ in looks]), [rows for _, found in looks for rows in found]
    if not sample or not location_table(locations).n:
        return _Plan(survey, None)
    return _Plan(survey, _step(recipe, locations, survey, *_stacked(sample), parts.plan_parts))


def _spread(recipe: Recipe, locations: Any, plan: _Plan, x: Any, w: Any) -> _Spreads:
    if not plan.lattices:
        return _Spreads([])
    return _Spreads(*_step(recipe, locations, plan.survey, x, w, parts.spread_part, plan.lattices))


def _add_spreads(*spreads: _Spreads) -> _Spreads:
    of_each_sign = zip(*(each.lattices for each in spreads), strict=True)
    return _Spreads([reduce(parts.Spread.add, of_one_sign) for of_one_sign in of_each_sign])


def _read(recipe: Recipe, locations: Any, plan: _Plan, *spreads: _Spreads) -> tuple[Any, Any]:
    """The values and the `Leftover` of the summed lattices, if there are any."""
    if not plan.lattices:
        return None, None
    no_rows, whole = (np.empty((0, location_table(locations).d)), None), _add_spreads(*spreads).lattices
    return _step(recipe, locations, plan.survey, *no_rows, parts.read_sum, plan.lattices, whole)


def _sum_at(recipe: Recipe, locations: Any, rows: NDArray, points: list[Rows]) -> NDArray:
    """At some of the locations that are left."""
    if not (points and len(rows)):
        return np.full(len(rows), -np.inf if recipe.log else 0.0)
    table, model = location_table(locations), recipe.model_of(data_of(*_stacked(points)))
    x = table.sample(rows) if isinstance(table, GridTable) else table.rows(registry.cpu(1), 0, table.n)[rows]
    return model.values(parts.for_leftover(model.request(HostTable(x), recipe.log)))


def _tails(
    recipe: Recipe, locations: Any, most: int, plan: _Plan, left: Any, spreads: _Spreads, x: Any, w: Any
) -> _Tails:
    """A block sends the points that matter, unless those are over the `most`."""
    if not plan.lattices:
        return _Tails(sum_block(recipe, locations, x, w).values, [])
    if spreads.rim and not left.needs_core(plan.lattices):
        x, w = _stacked(spreads.rim)
    points = _step(recipe, locations, plan.survey, x, w, parts.wanted_points, plan.lattices, left)
    few = sum(len(rows.x) for rows in points) <= most
    return _Tails(None, points) if few else _Tails(_sum_at(recipe, locations, left.rows, points), [])


def _join_tails(recipe: Recipe, *tails: _Tails) -> _Tails:
    sums = [each.sums for each in tails if each.sums is not None]
    return _Tails(recipe.add(sums) if sums else None, [rows for each in tails for rows in each.points])


def _sum_sent(recipe: Recipe, locations: Any, k: int, count: int, left: Any, *tails: _Tails) -> NDArray | None:
    """At the k-th of `count` shares of the locations that are left. Each needs all the points, so some may be empty."""
    if left is None:
        return None
    points = [rows for each in tails for rows in each.points]
    paying = 1 + _TAIL_POINTS * len(left.rows) // (1 + sum(len(rows.x) for rows in points))
    step = math.ceil(len(left.rows) / min(count, paying))
    return _sum_at(recipe, locations, left.rows[k * step : (k + 1) * step], points)


def _complete(recipe: Recipe, plan: _Plan, reading: tuple[Any, Any], shares: list, *tails: _Tails) -> Sum:
    """Put the sums at the tails among the certified values."""
    (values, left), sums = reading, [each.sums for each in tails if each.sums is not None]
    tally = Tally.of(SurveyedPoints(HostTable(plan.survey["box"]), None, plan.survey), recipe.weight_exponent)
    if left is None:
        return Sum(recipe.add(sums), tally)
    values = values.copy()
    values[left.rows] = recipe.add([np.concatenate(shares), *sums])
    return Sum(values, tally)


def shared_sum(recipe: Recipe, locations: Any, blocks: Sequence[Block]) -> Any:
    """A delayed `Sum` over some blocks. The `atol` of the recipe is that of each."""
    import dask

    whole = recipe._replace(options=recipe.options._replace(atol=recipe.options.atol * len(blocks)))
    share, count = _SAMPLE / max(sum(block.rows for block in blocks), 1), min(len(blocks), _TAIL_TASKS)
    looks = [dask.delayed(partial(_look, k, share, b.surveys), traverse=False)(b.x, b.w) for k, b in enumerate(blocks)]
    plan = task(_plan, whole, locations)(*looks)
    spreads = [task(_spread, whole, locations)(plan, block.x, block.w) for block in blocks]
    reading = task(_read, whole, locations)(plan, *fold(_add_spreads, spreads))
    left, send = reading[1], partial(task(_tails, recipe, locations), _MOST_SENT // len(blocks), plan)
    tails = [send(left, spread, block.x, block.w) for spread, block in zip(spreads, blocks, strict=True)]
    tails = fold(partial(_join_tails, recipe), tails)
    shares = [task(_sum_sent, recipe, locations)(k, count, left, *tails) for k in range(count)]
    return dask.delayed(partial(_complete, recipe), traverse=False)(plan, reading, shares, *tails)
