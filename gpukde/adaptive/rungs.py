"""Sorts points into rungs by their width, from which the planner makes classes. The narrowest kernel has width 1."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.adaptive.nodes import keeps_digits, node_step, nodes_serve, whitened
from gpukde.backend import registry
from gpukde.backend.arrays import Array
from gpukde.backend.constants import NEGATIVE
from gpukde.backend.protocol import Backend
from gpukde.backend.runs import sort_by_key
from gpukde.engine import tuning
from gpukde.engine.planner import routes
from gpukde.engine.planner.explain import make_plan
from gpukde.engine.planner.routes import Rung
from gpukde.engine.request import Request
from gpukde.engine.tables import Table, scattered_rows, some_rows
from gpukde.interop.tables import DeviceTable
from gpukde.model.estimate import Model
from gpukde.model.sample import Sample

# Rung k holds the widths from _RATIO^k up to the next. A class is a run of rungs.
_RATIO = math.sqrt(2)
# The tolerances that can be shared out, and how far apart widths may be before their volumes might overflow.
_TIGHTEST, LOOSEST, _WIDEST = 1e-11, 1e-2, 1e30


class Classes(NamedTuple):
    """Whitened points with their weights and widths, and for each class its rows and its second Gaussian's width."""

    z: Array
    w: Array | None
    widths: Array
    rtol: float
    members: list[tuple[Array, float]]
    nanoseconds: float


def _some_locations(sample: Sample, locations: Table, count: int) -> NDArray:
    """On the host. Locations that are there already may be in a file, so they are read row by row."""
    if (gpu := sample.gpu) is not None and isinstance(locations, DeviceTable):
        return some_rows(gpu, locations.rows(gpu, 0, locations.n), count)
    cpu = registry.cpu(sample.threads)
    return np.vstack([locations.rows(cpu, row, row + 1) for row in scattered_rows(locations.n, count).tolist()])


def _rows_by_key(sample: Sample, keys: Array) -> list[Array]:
    """The rows that have each key from zero up, in their order."""
    bounds, order = sort_by_key(keys, int(keys.max()) + 1)
    order = sample.xp.arange(len(keys), dtype=np.int32) if order is None else order
    return [order[start:stop] for start, stop in pairwise(bounds.tolist())]


def _rungs(model: Model, z: Array, widths: Array, locations: Table) -> list[Rung]:
    sample, backend = model.sample, model.sample.backend
    keys = (sample.xp.log(widths) / math.log(_RATIO)).astype(np.int32)
    some, rungs = whitened(model, _some_locations(sample, locations, 128), model.spec.factor_range[0]), []
    for k, rows in enumerate(_rows_by_key(sample, keys)):
        members = backend.take(backend.upload(z), backend.upload(rows))
        if len(rows) and (box := backend.box(members)) is not None:
            squares = np.square(some_rows(backend, members, 32)[:, None] - some).sum(axis=2)
            rungs.append(Rung(_RATIO**k, rows, box, float(np.mean(squares < (tuning.CLASS_REACH * _RATIO**k) ** 2))))
    return rungs


def may_have_classes(model: Model, locations: Table) -> bool:
    varied = model.spec.factors is not None
    return varied and routes.nodes_may_pay(model.sample.points.n, locations.n) and nodes_serve(model)


def time_without_classes(model: Model, request: Request) -> tuple[float, float]:
    """The request's nanoseconds, and the `routes.speedup` of the back end that would run it."""

    def price(backend: Backend) -> tuple[float, float]:
        return 1e9 * make_plan(request, backend).seconds, routes.speedup(backend)

    return model.sample.fastest(price, request, dry=True)


def plan_classes(model: Model, request: Request) -> Classes | None:
    """The classes that are faster than pairs, if there are any. Points in no class stay with pairs."""
    sample, m = model.sample, request.locations.n
    if not may_have_classes(model, request.locations):
        return None
    (narrowest, widest), rtol, d = model.spec.factor_range, min(request.rtol, LOOSEST), sample.points.d
    if NEGATIVE in sample.points.counts or rtol < _TIGHTEST or widest > _WIDEST * narrowest:
        return None
    # A node can be reflected or wrapped in place of a location only if the kernel is symmetric on each axis.
    if sample.domain is not None and not model.whitening.is_diagonal:
        return None
    by_pairs, speed = time_without_classes(model, request)
    if by_pairs < 2 * routes.class_cost(d, sample.points.n, m, speed) or not keeps_digits(model, narrowest, rtol):
        return None
    x, w, kept = sample.rows()
    z, widths = whitened(model, x, narrowest), sample.array(model.spec.factors)[kept] / narrowest
    cost, runs = routes.cheapest_classes(_rungs(model, z, widths, request.locations), node_step(d, rtol), m, speed)
    members = [(sample.xp.concatenate([rung.rows for rung in run]), run[0].second) for run in runs]
    return Classes(z, w, widths, rtol, members, cost) if members else None
