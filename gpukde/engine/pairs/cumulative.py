"""Sums the kernels' masses in boxes: pair by pair, or in 1-D by a sweep.

A tile that is clear of a box's edges counts whole or not at all, and a box in d dimensions costs d edges and not 2^d
corners. The pair loop, which sums values at single places, could do neither.
"""

from functools import partial

import numpy as np

from gpukde.backend.arrays import Array, to_host
from gpukde.backend.constants import TILE
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer, Line, Report, Whitening
from gpukde.engine import tuning
from gpukde.engine.kernel_spec import Masses
from gpukde.engine.pairs.tiles import spatial_order
from gpukde.engine.planner.sweep_costs import masses_sweep
from gpukde.engine.points import Chunk
from gpukde.engine.progress import stretch
from gpukde.engine.request import Request
from gpukde.engine.sinks import Sink
from gpukde.engine.sorting import sorting_order
from gpukde.engine.sweeps.line import masses_below, sorted_line, weights_before
from gpukde.engine.tables import listed_rows


def _order(backend: Backend, chunk: Chunk, x: Array, masses: Masses) -> Array:
    if masses.boxes < tuning.MASS_LEAST_SORTED:
        return backend.xp.arange(len(x))
    if x.shape[1] == 1:
        return sorting_order(x[:, 0])
    whitening = Whitening(np.array(to_host(x[0])), 1 / masses.reach[:, None], 0.0, False)
    return backend.array(spatial_order(backend, chunk.x, whitening, len(x)))


def _tiles(request: Request, masses: Masses, backend: Backend, chunk: Chunk) -> tuple[Buffer, Buffer]:
    """The `columns` and the `extents` that `PairKernels.cumulate` reads."""
    x, (n, d), xp, spans = backend.array(chunk.x), chunk.x.shape, backend.xp, 1.0
    order = _order(backend, chunk, x, masses)[xp.arange(n + -n % TILE).clip(0, n - 1)].reshape(-1, TILE)
    if request.spec.factors is not None:
        spans = backend.array(request.spec.factors[chunk.start :])[listed_rows(backend, chunk.rows, n)[order]]
    columns, extents = xp.empty((len(order), d + 2, TILE)), xp.empty((len(order), 2 * d + 1))
    for k, length in enumerate(masses.reach.tolist()):
        columns[:, k] = x[:, k][order]
        # A rounding outwards keeps a kernel that is narrower than the spacing of floats inside its extent.
        extents[:, k] = xp.nextafter((columns[:, k] - spans * length).min(axis=1), -np.inf)
        extents[:, d + k] = xp.nextafter((columns[:, k] + spans * length).max(axis=1), np.inf)
    columns[:, d] = 1.0 if chunk.w is None else abs(backend.array(chunk.w)[order]) * request.points.weight_scale
    columns[:, d + 1], columns[-1, d, TILE - -n % TILE :] = 1 / spans, 0
    extents[:, 2 * d] = columns[:, d].sum(axis=1)
    return backend.upload(columns), backend.upload(extents)


def _line(request: Request, backend: Backend, chunk: Chunk) -> tuple[Line, Buffer]:
    line = sorted_line(backend, chunk, request.whitening.matrix[0, 0], request.points.weight_scale)
    return line, weights_before(backend, line)


def sum_masses(request: Request, masses: Masses, backend: Backend, sink: Sink, report: Report) -> None:
    """`kernel_sum`, for a request with masses, whose locations fit the memory."""
    points, boxes = request.points, request.locations.rows(backend, 0, request.locations.n)
    layout = np.array([(k, sign, 1 / masses.reach[k]) for k, sign, _ in masses.edges]).T.copy()
    kept, tails = partial(masses.cache.get, backend), masses_sweep(request, masses, backend)
    sums, done = backend.xp.zeros(len(boxes)), 0
    for sign in points.counts:
        for chunk in points.chunks(backend, sign):
            start, done = done, done + len(chunk.x)
            if tails is None:
                tiles = kept((backend.key, chunk.key, "tiles"), partial(_tiles, request, masses, backend, chunk))
                progress = stretch(report, start / points.n, done / points.n)
                sums += sign * backend.pairs.cumulate(*tiles, boxes, layout, masses.series, progress)
                continue
            line = kept((backend.key, chunk.key, "line"), partial(_line, request, backend, chunk))
            for places, (_, side, shared) in zip(backend.array(boxes).T, masses.edges, strict=True):
                if shared != -np.inf:
                    some = places if shared is None else places[:1]
                    sums += sign * side * masses_below(backend, request.spec.profile, tails, *line, some)
    sink.put(backend, 0, backend.upload(sums * 2.0**request.log2_scale))
