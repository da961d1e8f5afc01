"""Many columns of weights with a width for each point, where a column is faster through its own classes of widths."""

from functools import partial
from typing import cast

import numpy as np

from gpukde.adaptive.class_costs import linear_cost, plan_classes
from gpukde.adaptive.classes import by_classes
from gpukde.adaptive.nodes import nodes_serve
from gpukde.backend import registry
from gpukde.backend.arrays import Array
from gpukde.engine import tuning
from gpukde.engine.payload.planner import typical_column
from gpukde.engine.payload.single import column_request
from gpukde.engine.planner.explain import make_plan
from gpukde.engine.request import Request
from gpukde.engine.tables import Table
from gpukde.model.estimate import Model


def _column(model: Model, request: Request, column: int) -> tuple[Model, Request]:
    """Its rows are picked on the host."""
    assert request.payload is not None
    cpu = registry.cpu(request.threads)
    own = column_request(request, request.payload, cpu, column)
    x, w = (cast(Table, table).rows(cpu, 0, own.points.table.n) for table in (own.points.table, own.points.weights))
    sample, factors = model.sample.with_rows(x, w, model.sample.domain), own.spec.factors
    model = model._replace(sample=sample, log2_scale=own.log2_scale, payload=None).with_factors(factors)
    return model, model.request(request.locations, request.log)


def goes_by_classes(model: Model, request: Request) -> bool:
    payload, m = request.payload, request.locations.n
    if payload is None or model.spec.factors is None or not nodes_serve(model):
        return False
    if payload.counts.mean() * m < tuning.COARSE_PAIRS:
        return False
    if (classes := plan_classes(*_column(model, request, typical_column(payload)))) is None:
        return False
    each = sum(linear_cost(request.points.d, 4 * len(rows), m) for rows, _ in classes.members)
    return each * payload.k < 1e9 * model.sample.fastest(partial(make_plan, request), request, dry=True).seconds


def columns_by_classes(model: Model, request: Request, flat: Array) -> None:
    assert request.payload is not None
    out = flat.reshape(request.locations.n, request.payload.k)
    for column, scale in enumerate(request.payload.log2_scales):
        own, part = _column(model, request, column)
        if np.isnan(scale):
            out[:, column] = np.nan
        elif classes := plan_classes(own, part):
            by_classes(own, part, classes, out[:, column])
        else:
            out[:, column] = own.values(part)
