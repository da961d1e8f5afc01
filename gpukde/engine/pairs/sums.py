"""The direct and pruned methods: sums over pairs of tiles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpukde.backend.constants import MOMENTS, NEGATIVE, POSITIVE, SUM
from gpukde.backend.records import Budget, Buffer, FastTiles, Report, Term, Tiles
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.pairs.details import SourceDetails, pair_details, source_details
from gpukde.engine.pairs.tiles import localise, pack, spatial_order
from gpukde.engine.points import Chunk
from gpukde.engine.progress import stretch
from gpukde.engine.tables import some_rows

_SIGNS = {POSITIVE: np.ones(1), NEGATIVE: -np.ones(1)}


class PairMethod(NamedTuple):
    """How to sum pairs. With no `term`, all of them go through the float64 fallback, in the order given.

    If it `sweeps`, running sums stand in for the pairs. With `bricks`, they go by outer products on a grid.
    If it `winnows`, they need no tiles.
    """

    term: Term | None
    prune: bool = False
    sample_size: int = 0
    targets_sample_size: int = 0
    sweeps: bool = False
    bricks: bool = False
    winnows: bool = False


class _Sources(NamedTuple):
    order: Buffer | None
    tiles: Tiles
    fast: FastTiles | None
    details: SourceDetails


def source_tiles(job: Job, method: PairMethod, chunk: Chunk) -> _Sources:
    backend, term = job.backend, method.term

    def make() -> _Sources:
        order = spatial_order(backend, chunk.x, job.whitening, method.sample_size) if term else None
        details = source_details(job, chunk, order)
        tiles = pack(backend, chunk.x, order, job.whitening, chunk.w, job.points.weight_exponent, details.gains)
        return _Sources(order, tiles, localise(backend, term, tiles, details.scales) if term else None, details)

    # They are kept together or not at all, because a GPU orders the points differently each time.
    return job.prepared(chunk.key, (method.sample_size, term, job.spec.skips), make)


def _pack_targets(
    job: Job, method: PairMethod, targets: Targets, chunk: Chunk, order: Buffer | None
) -> tuple[Tiles, Buffer | None]:
    """Their tiles, and their rows in the totals. If they look like the chunk's points, they take its `order`."""
    backend, x, rows = job.backend, targets.x(), targets.rows
    if not method.targets_sample_size:
        return pack(backend, x, None, job.whitening), rows
    if len(x) != len(chunk.x) or not np.array_equal(some_rows(backend, x, 16), some_rows(backend, chunk.x, 16)):
        order = spatial_order(backend, x, job.whitening, method.targets_sample_size)
    return pack(backend, x, order, job.whitening), order if rows is None else backend.take(rows, order)


def merge_state(job: Job, point_set: PointSet, state: Buffer, rows: Buffer | None, totals: Sequence[Totals]) -> None:
    job.backend.merge(state, SUM, _SIGNS[point_set.sign], rows, *totals[0])
    if (moments := job.spec.moments) is not None:
        for k, total in enumerate(totals[1:]):
            row, mix = (MOMENTS + 2 * k, np.ones(1)) if moments.mix is None else (MOMENTS, moments.mix[k])
            job.backend.merge(state, row, mix * job.sign(point_set, k), rows, *total)


def add_pairs(
    job: Job, method: PairMethod, point_set: PointSet, targets: Targets, totals: Sequence[Totals], report: Report
) -> None:
    """Add the point set's sums at the targets to the totals."""
    backend, term, (tolerance, log2_floor), moments = job.backend, method.term, job.budget, job.spec.moments
    if moments is not None and moments.mix is not None:
        # Mixed moments may cancel, so what pruning leaves out of them must be as small as their rounding.
        tolerance = 2.0**-53
    packed, done = None, 0
    for chunk in point_set.chunks():
        order, sources, fast, by_source = source_tiles(job, method, chunk)
        if packed is None:
            packed, rows = _pack_targets(job, method, targets, chunk, order)
        details = pair_details(job, chunk, by_source, rows, packed.size)
        parts = backend.pairs.parts(term, len(sources.exact), packed.size)
        shape = parts, MOMENTS + 2 * (len(totals) - 1), packed.size
        state = backend.empty(shape) if moments is None else backend.zeros(shape)
        progress = stretch(report, done / point_set.n, (done + sources.size) / point_set.n)
        done += sources.size
        if term is None or fast is None:
            backend.pairs.fallback(sources, packed, details, job.budget, state, progress)
        else:
            # Each part of each chunk works alone, on its own share of the floor and of the seed's slack.
            budget = Budget(tolerance, log2_floor + float(np.log2(sources.size / point_set.n / parts)))
            share = tuning.SEED_SHARE * tolerance
            backend.pairs.sum_tiles(term, sources, fast, packed, details, budget, share, method.prune, state, progress)
        merge_state(job, point_set, state, rows, totals)
