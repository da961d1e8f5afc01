"""Turns what a summand says of rows into what a back end needs of tiles. These lists are worked out on the host."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import TILE
from gpukde.backend.records import Buffer, Details
from gpukde.engine.job import Job, Targets
from gpukde.engine.points import Piece


class SourceDetails(NamedTuple):
    """`places` gives the place in the tiles of each row from the piece's start on, or -1. The rest is in tile order."""

    places: NDArray | None = None
    gains: Buffer | None = None
    scales: Buffer | None = None
    ranges: Buffer | None = None


def _heap_of_ranges(tiles: NDArray) -> NDArray:
    span = 1 << (len(tiles) - 1).bit_length()
    heap = np.tile([np.inf, 0.0], (2 * span, 1))
    heap[span : span + len(tiles)] = np.column_stack([tiles.min(axis=1), tiles.max(axis=1)])
    while span := span // 2:
        left, right = heap[2 * span : 4 * span : 2], heap[2 * span + 1 : 4 * span : 2]
        heap[span : 2 * span] = np.column_stack([np.minimum(left, right)[:, 0], np.maximum(left, right)[:, 1]])
    return heap


def source_details(job: Job, piece: Piece, order: Buffer | None) -> SourceDetails:
    backend, summand, places = job.backend, job.summand, None
    if summand.factors is None and not summand.skips:
        return SourceDetails()
    rows = np.arange(len(piece.x)) if piece.rows is None else backend.download(piece.rows)
    rows = rows if order is None else rows[backend.download(order)]
    if summand.skips:
        places = np.full(rows.max() + 1, -1, np.int32)
        places[rows] = np.arange(len(rows), dtype=np.int32)
    if summand.factors is None:
        return SourceDetails(places)
    factors = registry.host(backend).take(summand.factors[piece.start :], rows)
    scales = np.pad(1 / (factors * factors), (0, -len(rows) % TILE), "edge")
    buffers = -job.points.d * np.log2(factors), scales, _heap_of_ranges(scales.reshape(-1, TILE))
    return SourceDetails(places, *map(backend.upload, buffers))


def pair_details(job: Job, piece: Piece, sources: SourceDetails, rows: Buffer | None, m: int) -> Details | None:
    """For `m` targets that belong to the batch's `rows`, or to all of them."""
    backend, summand = job.backend, job.summand
    if summand.is_plain:
        return None
    scales, own = np.empty(0), np.empty(0, np.int32)
    if summand.location_factors is not None or sources.places is not None:
        locations = (np.arange(m) if rows is None else backend.download(rows).astype(np.int64)) + job.start
        if summand.location_factors is not None:
            scales = summand.location_factors[locations] ** -2.0
        if sources.places is not None:
            locations = locations % job.points.table.n - piece.start
            within = (locations >= 0) & (locations < len(sources.places))
            own = np.where(within, sources.places.take(locations, mode="clip"), -1).astype(np.int32)
    return Details(
        summand.profile,
        backend.empty((0,)) if sources.scales is None else sources.scales,
        backend.empty((0, 2)) if sources.ranges is None else sources.ranges,
        backend.upload(scales),
        backend.upload(own),
        backend.upload(np.empty(0) if summand.caps is None else summand.caps),
        backend.upload(np.empty((0, 0, 2), np.int32) if summand.moments is None else summand.moments.hermites),
        summand.steepness,
    )


def own_terms(job: Job, sign: int, targets: Targets) -> tuple[NDArray | float, NDArray | None]:
    """The weight of each target's own point, if it has this sign, and unless it is there, its offset in bandwidths."""
    backend, points, apart = job.backend, job.points, job.image is not None or not job.at_points
    if points.weights is None and not apart:
        return 1.0, None
    rows, weights, offsets = (targets.batch_rows().astype(np.int64) + job.start) % points.table.n, np.ones(1), None
    span = int(rows.min()), int(rows.max()) + 1
    rows -= span[0]
    if points.weights is not None:
        weights = sign * points.weight_scale * backend.download(points.weights.rows(backend, *span))[rows, 0]
        weights = np.where((weights > 0) & (weights < np.inf), weights, 0)
    if apart:
        gaps = backend.download(points.table.rows(backend, *span))[rows] - backend.download(targets.x())
        offsets = np.clip(np.einsum("ik,jk->ij", gaps, job.to_bandwidths), -100, 100)
    return weights, offsets
