"""One column of a payload as a request of its own."""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.channels import SparseColumns
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer
from gpukde.engine import accuracy, tuning
from gpukde.engine.cache import chunk_rows
from gpukde.engine.payload.columns import Payload
from gpukde.engine.points import Points
from gpukde.engine.request import Request


class BufferTable:
    """Rows that are on the back end already."""

    def __init__(self, buffer: Buffer) -> None:
        self._buffer, (self.n, self.d) = buffer, buffer.shape

    def is_ready(self, backend: Backend) -> bool:
        return True

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        return self._buffer[start:stop]


def log2_floors(request: Request, payload: Payload) -> NDArray:
    """For each column, in its units, the absolute error that the sum of either sign may have."""
    scales = np.nan_to_num(payload.log2_scales) + request.log2_scale
    # A budget's floor is that of its density, over the scale, up to a limit.
    (rtol, atol), high = request.tolerances, 1e4
    return np.minimum(accuracy.make_budget(rtol, atol, high, request.log, 2).log2_floor + high - scales, 20)


def _some_points(points: Points, backend: Backend, rows: NDArray) -> Buffer:
    """Those rows of their table, which are listed in rising order."""
    table, step = points.table, chunk_rows(backend, points.d)
    if not len(rows):
        return backend.empty((0, points.d))
    if table.is_ready(backend) or table.n <= step:
        whole = partial(table.rows, backend, 0, table.n)
        x = whole() if table.is_ready(backend) else points.cache(backend).get(backend, "table", whole)
        return backend.take(x, backend.upload(rows))
    parts = []
    for start in range(0, table.n, step):
        within = backend.upload(rows[slice(*rows.searchsorted([start, start + step]))] - start)
        parts.append(backend.download(backend.take(table.rows(backend, start, min(start + step, table.n)), within)))
    return backend.upload(np.concatenate(parts))


def column_points(points: Points, payload: Payload, backend: Backend, column: int) -> tuple[Points, NDArray | None]:
    """The points with one column's weights. A sparse column has only the rows that it stores, which are listed too."""
    part = payload.table.columns(column, column + 1)
    if not isinstance(part, SparseColumns):
        return Points(points.table, part, backend), None
    table, weights = _some_points(points, backend, part.rows), backend.upload(part.values[:, None])
    return Points(BufferTable(table), BufferTable(weights), backend), part.rows


def keeps_columns(request: Request, payload: Payload) -> bool:
    """Whether each column keeps its own tiles and lattices for later calls, which then gain more than by sharing."""
    few = payload.k <= tuning.KEPT_COLUMNS or request.spec.caps is not None
    return request.lasting and few and payload.counts.sum() <= tuning.KEPT_WEIGHTS * request.points.n


def column_request(request: Request, payload: Payload, backend: Backend, column: int) -> Request:
    make, spec = partial(column_points, request.points, payload, backend, column), request.spec
    kept = keeps_columns(request, payload)
    points, rows = request.points.cache(backend).get(backend, (payload, column), make) if kept else make()
    if rows is not None and spec.factors is not None:
        spec = spec._replace(factors=spec.factors[rows])
    log2_scale = request.log2_scale + float(np.nan_to_num(payload.log2_scales[column]))
    return request._replace(points=points, log2_scale=log2_scale, lasting=kept, spec=spec, payload=None)
