"""Sums many small groups as one job, and a tiny job as one such group.

Their kernel takes raw rows. The pair loop would spend longer on packing and seeding so few pairs than on summing them.
"""

import numpy as np

from gpukde.backend.protocol import Backend
from gpukde.backend.records import Report, SmallGroups
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.kernel_spec import Groups
from gpukde.engine.request import Request
from gpukde.engine.sinks import Sink

# Float32 exponentials of float64 exponents keep this tolerance for up to tuning.GROUP_ROWS terms.
_SINGLE_RTOL = 8e-6
_NO_WEIGHTS = np.empty((0, 2))


def sum_groups(request: Request, groups: Groups, backend: Backend, sink: Sink, report: Report) -> None:
    """`kernel_sum`, for a request with groups."""
    (spans, matrices, log2_scales, m), points, xp, upload = groups, request.points, backend.xp, backend.upload
    shared = request.locations.rows(backend, 0, m) if request.locations.n == m else None
    finite = shared is not None and backend.box(shared) is not None
    # Batches end after so many rows of points, or of results.
    sizes = np.diff(spans[:, 0], append=spans[-1, 1]) * max(m // 64, 1) + m
    batches = np.flatnonzero(np.diff(sizes.cumsum() // tuning.GROUP_BATCH, prepend=-1)).tolist()
    for start, stop in zip(batches, [*batches[1:], len(sizes)], strict=True):
        first, last, weights = int(spans[start, 0]), int(spans[stop - 1, 1]), _NO_WEIGHTS
        if points.weights is not None:
            w = backend.array(points.weights.rows(backend, first, last))[:, 0]
            with np.errstate(divide="ignore"):
                weights = xp.column_stack([xp.log2(abs(w)), xp.sign(w)])
        at = request.locations.rows(backend, start * m, stop * m) if shared is None else shared
        whitenings = upload(weights), upload(spans[start:stop] - first), upload(matrices[start:stop])
        batch = SmallGroups(points.table.rows(backend, first, last), *whitenings, at.reshape(len(at) // m, m, points.d))
        sums = sink.workspace(backend, start * m, stop * m)
        shifts = backend.sum_groups(batch, request.spec.profile, request.rtol >= _SINGLE_RTOL, sums)
        scaled = backend.array(shifts).reshape(-1, m)
        scaled -= xp.asarray(log2_scales[start:stop, None])
        x = None if finite or shared is None else upload(xp.tile(backend.array(shared), (stop - start, 1)))
        backend.finish(sums, upload(scaled.reshape(-1)), x, request.log2_scale, LEAST_DENSITY, request.log)
        sink.commit(backend, start * m, sums)
        report(stop / len(sizes))


def is_tiny(request: Request) -> bool:
    """Whether planning and packing would cost more than the sum, and the sum is a plain one."""
    points, m = request.points, request.locations.n
    plain = request.spec.is_plain and request.domain is None and points.weights is None and not points.bad_rows
    plain &= request.payload is None and points.d <= tuning.GROUP_DIMENSIONS
    return (
        plain
        and request.method == "auto"
        and m > 0
        and 0 < points.n * max(m, 32) * request.whitening.matrix.size <= tuning.TINY_WORK
    )


def sum_tiny(request: Request, backend: Backend, sink: Sink) -> None:
    """`kernel_sum`, for a request that `is_tiny`."""
    n, upload, x = request.points.n, backend.upload, request.locations.rows(backend, 0, request.locations.n)
    whitenings = upload(_NO_WEIGHTS), upload(np.array([[0, n]])), upload(request.whitening.matrix[None])
    group = SmallGroups(request.points.table.rows(backend, 0, n), *whitenings, x.reshape(1, *x.shape))
    shifts = backend.sum_groups(group, request.spec.profile, False, sums := backend.empty((len(x),)))
    backend.finish(sums, shifts, x, request.log2_scale, LEAST_DENSITY, request.log)
    sink.put(backend, 0, sums)
