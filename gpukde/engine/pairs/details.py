"""Turns what a kernel spec says of rows into what a back end needs of tiles."""

from typing import NamedTuple

import numpy as np

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.constants import TILE
from gpukde.backend.records import Buffer, Details
from gpukde.engine.job import Job, Targets
from gpukde.engine.points import Chunk
from gpukde.engine.tables import listed_rows


class SourceDetails(NamedTuple):
    """`places` gives the place in the tiles of each row from the chunk's start on, or -1. The rest is in tile order."""

    places: Array | None = None
    gains: Buffer | None = None
    scales: Buffer | None = None
    ranges: Buffer | None = None


def _heap_of_ranges(tiles: Array) -> Array:
    xp, span = namespace(tiles), 1 << (len(tiles) - 1).bit_length()
    # The largest is negated, so that one minimum serves both.
    heap = xp.full((2 * span, 2), np.inf)
    heap[span : span + len(tiles)] = xp.column_stack([tiles.min(axis=1), -tiles.max(axis=1)])
    while span := span // 2:
        xp.minimum(heap[2 * span : 4 * span : 2], heap[2 * span + 1 : 4 * span : 2], out=heap[span : 2 * span])
    return xp.abs(heap)


def source_details(job: Job, chunk: Chunk, order: Buffer | None) -> SourceDetails:
    backend, spec, places, n = job.backend, job.spec, None, len(chunk.x)
    if not spec.is_by_row:
        return SourceDetails()
    xp, rows = backend.xp, listed_rows(backend, chunk.rows, n)
    rows, span = rows if order is None else rows[backend.array(order)], n if chunk.rows is None else int(rows.max()) + 1
    if spec.skips:
        places = xp.full(span, -1, np.int32)
        places[rows] = xp.arange(n, dtype=np.int32)
    gains, factors = (
        None if values is None else backend.array(values[chunk.start : chunk.start + span]).take(rows)
        for values in (spec.log2_weights, spec.factors)
    )
    if factors is None:
        return SourceDetails(places, None if gains is None else backend.upload(gains))
    scales = xp.empty(n + -n % TILE)
    scales[:n] = 1 / (factors * factors)
    scales[n:] = scales[n - 1]
    gains = (0.0 if gains is None else gains) - job.points.d * xp.log2(factors)
    buffers = gains, scales, _heap_of_ranges(scales.reshape(-1, TILE))
    return SourceDetails(places, *map(backend.upload, buffers))


def pair_details(job: Job, chunk: Chunk, sources: SourceDetails, rows: Buffer | None, m: int) -> Details | None:
    """For `m` targets that belong to the batch's `rows`, or to all of them."""
    backend, spec = job.backend, job.spec
    if spec.is_plain:
        return None
    scales, own = np.empty(0), np.empty(0, np.int32)
    if spec.location_factors is not None or sources.places is not None:
        locations = listed_rows(backend, rows, m) + job.start
        if spec.location_factors is not None:
            scales = backend.array(spec.location_factors)[locations] ** -2.0
        if sources.places is not None:
            locations = locations % job.points.table.n - chunk.start
            within = locations.clip(0, len(sources.places) - 1)
            own = backend.xp.where(within == locations, sources.places[within], -1).astype(np.int32)
    return Details(
        spec.profile,
        backend.empty((0,)) if sources.scales is None else sources.scales,
        backend.empty((0, 2)) if sources.ranges is None else sources.ranges,
        backend.upload(scales),
        backend.upload(own),
        backend.upload(np.empty(0) if spec.caps is None else spec.caps),
        backend.upload(np.empty((0, 0, 2), np.int32) if spec.moments is None else spec.moments.hermites),
        spec.steepness,
    )


def own_terms(job: Job, sign: int, targets: Targets) -> tuple[Array | float, Array | None]:
    """The weight of each target's own point, if it has this sign, and unless it is there, its offset in bandwidths."""
    backend, points, apart = job.backend, job.points, job.image is not None or not job.at_points
    if points.weights is None and not apart:
        return 1.0, None
    xp, rows = backend.xp, (targets.batch_rows() + job.start) % points.table.n
    weights, offsets, span = 1.0, None, (int(rows.min()), int(rows.max()) + 1)
    rows -= span[0]
    if points.weights is not None:
        signed = sign * points.weight_scale * backend.array(points.weights.rows(backend, *span))[rows, 0]
        weights = xp.where((signed > 0) & (signed < np.inf), signed, 0.0)
    if apart:
        gaps = backend.array(points.table.rows(backend, *span))[rows] - backend.array(targets.x())
        # Lattices have few axes, so this is no job for a matrix product.
        with np.errstate(over="ignore", invalid="ignore"):
            offsets = sum(gaps[:, k, None] * backend.array(job.to_bandwidths[:, k]) for k in range(points.d))
        offsets = xp.clip(offsets, -100, 100)
    return weights, offsets
