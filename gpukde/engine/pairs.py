"""The direct and pruned methods: sums over pairs of tiles."""

from typing import NamedTuple

import numpy as np

from gpukde.backend.base import Budget, FastTiles, Report, Term, Tiles
from gpukde.engine import tuning
from gpukde.engine.job import Cloud, Job, Targets, Totals
from gpukde.engine.points import Piece
from gpukde.engine.progress import stretch
from gpukde.engine.tiles import localise, pack, spatial_order


class PairMethod(NamedTuple):
    """How to sum pairs. With no `term`, all of them go through careful arithmetic, in the order given."""

    term: Term | None
    prune: bool = False
    sample_size: int = 0
    targets_sample_size: int = 0


def _sources(job: Job, method: PairMethod, piece: Piece) -> tuple[Tiles, FastTiles | None]:
    backend, term = job.backend, method.term

    def make() -> tuple[Tiles, FastTiles | None]:
        order = spatial_order(backend, piece.x, job.frame, method.sample_size) if term else None
        tiles = pack(backend, piece.x, order, job.frame, piece.w, job.points.weight_exponent)
        return tiles, localise(backend, term, tiles) if term else None

    # They are kept together or not at all, because a GPU orders the points differently each time.
    return job.prepared(piece.key, (method.sample_size, term), make)


def add_pairs(job: Job, method: PairMethod, cloud: Cloud, targets: Targets, totals: Totals, report: Report) -> None:
    """Add the cloud's sums at the targets to the totals."""
    backend, term, (tolerance, log2_floor) = job.backend, method.term, job.budget
    x, rows, order = targets.x(), targets.rows, None
    if method.targets_sample_size:
        order = spatial_order(backend, x, job.frame, method.targets_sample_size)
        rows = order if rows is None else backend.take(rows, order)
    packed = pack(backend, x, order, job.frame)
    done = 0
    for piece in cloud.pieces():
        sources, fast = _sources(job, method, piece)
        tiles = range(len(sources.exact))
        parts = backend.parts(term, len(tiles), packed.size)
        state = backend.empty((parts, 3, packed.size))
        progress = stretch(report, done / cloud.n, (done := done + sources.size) / cloud.n)
        if term is None or fast is None:
            backend.careful(sources, packed, job.budget, state, progress)
        else:
            # Each part of each piece works alone, on its own share of the floor and of the seed's slack.
            budget = Budget(tolerance, log2_floor + float(np.log2(sources.size / cloud.n / parts)))
            share = tuning.SEED_SHARE * tolerance
            homes = backend.seed(term, sources, fast, packed, budget, share / parts, state)
            backend.pairs(term, sources, fast, tiles, packed, homes, tolerance - share, method.prune, state, progress)
        backend.merge(state, rows, cloud.sign, *totals)
