"""Picks the classes of widths that go through nodes. Lengths are in units of the narrowest kernel."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.nodes import keeps_digits, node_step, nodes_serve, whitened
from gpukde.backend import registry
from gpukde.backend.arrays import Array
from gpukde.backend.constants import NEGATIVE
from gpukde.engine import tuning
from gpukde.engine.planner.explain import make_plan
from gpukde.engine.request import Request
from gpukde.engine.tables import Table, scattered_rows, some_rows
from gpukde.interop.tables import DeviceTable
from gpukde.model.estimate import Model
from gpukde.model.sample import Sample

# Rung k holds the widths from _RATIO^k up to the next. A class is a run of rungs.
_RATIO, _MOST_RUNGS = math.sqrt(2), 10
# The tolerances that can be shared out, and how far apart widths may be before their volumes might overflow.
_TIGHTEST, _LOOSEST, _WIDEST = 1e-11, 1e-2, 1e30


class Classes(NamedTuple):
    """Whitened points with their weights and widths, and for each class its rows and its second Gaussian's width."""

    z: Array
    w: Array | None
    widths: Array
    rtol: float
    members: list[tuple[Array, float]]


class _Rung(NamedTuple):
    """The `rows` of the points that have about this `width`, their box, and the share of locations that one reaches."""

    width: float
    rows: Array
    box: NDArray
    reached: float

    @property
    def second(self) -> float:
        """Half the variance, so that no first Gaussian is narrower."""
        return self.width / math.sqrt(2)


def _some_locations(sample: Sample, locations: Table, count: int) -> NDArray:
    """On the host. Locations that are there already may be in a file, so they are read row by row."""
    if (gpu := sample.gpu) is not None and isinstance(locations, DeviceTable):
        return some_rows(gpu, locations.rows(gpu, 0, locations.n), count)
    cpu = registry.cpu(sample.threads)
    return np.vstack([locations.rows(cpu, row, row + 1) for row in scattered_rows(locations.n, count).tolist()])


def _rows_by_key(sample: Sample, keys: Array) -> list[Array]:
    """The rows that have each key from zero up, in their order."""
    size, xp = int(keys.max()) + 1, sample.xp
    if sample.gpu is None:
        counts, order = registry.cpu(sample.threads).sort_by_key(keys, size)
        return np.split(np.arange(len(keys), dtype=np.int32) if order is None else order, counts.cumsum()[:-1])
    ranked = keys.argsort().astype(np.int32)
    return [ranked[start:stop] for start, stop in pairwise(keys[ranked].searchsorted(xp.arange(size + 1)).tolist())]


def _rungs(model: Model, z: Array, widths: Array, locations: Table) -> list[_Rung]:
    sample, backend = model.sample, model.sample.backend
    keys = (sample.xp.log(widths) / math.log(_RATIO)).astype(np.int32)
    some, rungs = whitened(model, _some_locations(sample, locations, 128), model.spec.factor_range[0]), []
    for k, rows in enumerate(_rows_by_key(sample, keys)):
        members = backend.take(backend.upload(z), backend.upload(rows))
        if len(rows) and (box := backend.box(members)) is not None:
            squares = np.square(some_rows(backend, members, 32)[:, None] - some).sum(axis=2)
            rungs.append(_Rung(_RATIO**k, rows, box, float(np.mean(squares < (tuning.CLASS_REACH * _RATIO**k) ** 2))))
    return rungs


def linear_cost(d: int, rows: float, m: int) -> float:
    return tuning.CLASS_START + tuning.CLASS_ROW[d] * (rows + m / 4)


def _class_cost(rungs: Sequence[_Rung], step: float, m: int) -> float:
    step *= rungs[0].second
    ends = np.array([rung.box for rung in rungs])
    sides = ends[:, 1].max(axis=0) - ends[:, 0].min(axis=0) + 3 * tuning.CLASS_REACH * rungs[-1].width
    nodes, n, d = float(np.prod(sides / step)), sum(len(rung.rows) for rung in rungs), len(sides)
    if nodes > tuning.CLASS_NODES + tuning.COARSE_NODES * n:
        return math.inf
    pairs = sum(len(rung.rows) * min(nodes, (2 * tuning.CLASS_REACH * rung.width / step) ** d) for rung in rungs)
    return linear_cost(d, n + 3 * nodes, m) + tuning.CLASS_PAIR * pairs


def _cheapest_runs(rungs: Sequence[_Rung], step: float, m: int) -> list[Sequence[_Rung]]:
    best: list[tuple[float, list[Sequence[_Rung]]]] = [(0.0, [])]
    for stop, rung in enumerate(rungs, 1):
        options = [(best[-1][0] + len(rung.rows) * m * rung.reached * tuning.CLASS_PAIR, best[-1][1])]
        for start in range(max(stop - _MOST_RUNGS, 0), stop):
            cost, runs = best[start]
            options.append((cost + _class_cost(rungs[start:stop], step, m), [*runs, rungs[start:stop]]))
        best.append(min(options, key=lambda option: option[0]))
    return best[-1][1]


def may_have_classes(model: Model, locations: Table) -> bool:
    pairs = model.sample.points.n * locations.n
    return model.spec.factors is not None and pairs >= tuning.COARSE_PAIRS and nodes_serve(model)


def plan_classes(model: Model, request: Request) -> Classes | None:
    """The classes that are faster than pairs, if there are any. Points in no class stay with pairs."""
    sample, m = model.sample, request.locations.n
    if not may_have_classes(model, request.locations):
        return None
    (narrowest, widest), rtol, d = model.spec.factor_range, min(request.rtol, _LOOSEST), sample.points.d
    if NEGATIVE in sample.points.counts or rtol < _TIGHTEST or widest > _WIDEST * narrowest:
        return None
    # A node can be reflected or wrapped in place of a location only if the kernel is symmetric on each axis.
    if sample.domain is not None and not model.whitening.is_diagonal:
        return None
    by_pairs = 1e9 * sample.fastest(partial(make_plan, request), request, dry=True).seconds
    if by_pairs < 2 * linear_cost(d, sample.points.n, m) or not keeps_digits(model, narrowest, rtol):
        return None
    x, w, kept = sample.rows()
    z, widths = whitened(model, x, narrowest), sample.array(model.spec.factors)[kept] / narrowest
    runs = _cheapest_runs(_rungs(model, z, widths, request.locations), node_step(d, rtol), m)
    members = [(sample.xp.concatenate([rung.rows for rung in run]), run[0].second) for run in runs]
    return Classes(z, w, widths, rtol, members) if members else None
