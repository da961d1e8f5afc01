"""Many columns of weights with a width for each point, where a column is faster through its own classes of widths."""

from typing import cast

import numpy as np

from gpukde.adaptive.classes import by_classes
from gpukde.adaptive.nodes import nodes_serve
from gpukde.adaptive.rungs import plan_classes, time_without_classes
from gpukde.backend import registry
from gpukde.backend.arrays import Array
from gpukde.engine.payload.single import column_request
from gpukde.engine.planner import routes
from gpukde.engine.planner.payload_choice import typical_column
from gpukde.engine.request import Request
from gpukde.engine.tables import Table
from gpukde.model.estimate import Model


def _column(model: Model, request: Request, column: int) -> tuple[Model, Request]:
    assert request.payload is not None
    # A sparse column's rows are picked on the host.
    backend = registry.cpu(request.threads) if request.payload.is_sparse else model.sample.backend
    alone = column_request(request, request.payload, backend, column)
    tables = alone.points.table, cast(Table, alone.points.weights)
    x, w = (backend.array(table.rows(backend, 0, table.n)) for table in tables)
    sample, factors = model.sample.with_rows(x, w, model.sample.domain), alone.spec.factors
    model = model._replace(sample=sample, log2_scale=alone.log2_scale, payload=None).with_factors(factors)
    return model, model.request(request.locations, request.log)


def columns_time(model: Model, request: Request) -> float | None:
    """The nanoseconds of `columns_by_classes`, if that is the fastest way."""
    payload, m = request.payload, request.locations.n
    if payload is None or model.spec.factors is None or not nodes_serve(model):
        return None
    if not routes.nodes_may_pay(payload.counts.mean(), m):
        return None
    if (classes := plan_classes(*_column(model, request, typical_column(payload)))) is None:
        return None
    together, speed = time_without_classes(model, request)
    each = sum(routes.class_cost(request.points.d, 4 * len(rows), m, speed) for rows, _ in classes.members)
    return each * payload.k if each * payload.k < together else None


def columns_by_classes(model: Model, request: Request, flat: Array) -> None:
    assert request.payload is not None
    out = flat.reshape(request.locations.n, request.payload.k)
    for column, scale in enumerate(request.payload.log2_scales):
        alone, part = _column(model, request, column)
        if np.isnan(scale):
            out[:, column] = np.nan
        elif classes := plan_classes(alone, part):
            by_classes(alone, part, classes, out[:, column])
        else:
            out[:, column] = alone.values(part)
