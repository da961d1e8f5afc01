"""What a filter and a sum share: the pass over the pieces of the points, and the outputs beside the plain sum."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpukde.backend.arrays import Array
from gpukde.backend.products import Locations, Sources
from gpukde.backend.records import Report
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.pairs.details import pair_details, source_details
from gpukde.engine.points import Chunk
from gpukde.engine.products import tuning
from gpukde.engine.products.operands import ProductMethod, pack_sources, scrambled
from gpukde.engine.progress import stretch

# The share of the tolerance that is kept for adding up in float64, and the most roundings in one block's sum.
ADDING_SHARE, _BLOCK_ROUNDINGS = 1 / 16, 200


class Columns(NamedTuple):
    """`k` weights for each point, from 0 to 2. `of` gives those of a piece."""

    k: int
    of: Callable[[Chunk], Array]


class Sums(NamedTuple):
    """At `targets`, which may have changed their order, and times 2^shifts: the plain sums, and a row of `outputs`.

    Those are the sums with each of the columns, or else times each axis's gap to the power of the moments' order.
    Whatever has `failed` is not certified.
    """

    targets: Targets
    plain: Array
    shifts: Array
    outputs: Array
    failed: Array | None = None


def moment_order(job: Job) -> int | None:
    """0 for a plain sum, 1 or 2 if each axis has a moment of that order, and None for other moments."""
    if (moments := job.spec.moments) is None:
        return 0
    order, d = int(moments.hermites[0, 0, 1]), job.points.d
    regular = np.array_equal(moments.hermites, np.column_stack([np.arange(d), np.full(d, order)])[:, None])
    return order if regular and order in (1, 2) and moments.mix is None and job.whitening.is_diagonal else None


def fits_products(job: Job, n: int, has_columns: bool) -> bool:
    whitening, d = job.whitening, job.points.d
    return (
        tuning.PRODUCT_DIMENSIONS[0] <= d <= tuning.PRODUCT_DIMENSIONS[1]
        and job.spec.is_gaussian
        and moment_order(job) is not None
        # Tilted rows are whitened before they are subtracted.
        and (whitening.is_diagonal or not whitening.wide)
        # A plain sum is compensated between blocks, and the other outputs are not.
        and (n if has_columns or job.spec.moments else _BLOCK_ROUNDINGS) * 2.0**-53
        <= ADDING_SHARE * job.budget.tolerance
    )


def count_parts(job: Job, n: int, m: int) -> int:
    """With few targets, the sources are shared out too."""
    return max(1, min(int(tuning.PART_TARGETS * job.backend.power / m), n // tuning.PART_POINTS))


def packed_piece(job: Job, method: ProductMethod, chunk: Chunk) -> Sources:
    """Its packed copy is kept if it may serve again, and so are its upright rows if those are a copy."""
    tilted = not job.whitening.is_diagonal

    def make() -> Sources:
        sources = pack_sources(job, method, chunk)
        return sources if tilted else sources._replace(x=None)

    kept = job.prepared(chunk.key if method.kept else None, method._replace(redone=0), make)
    return kept if tilted else kept._replace(x=chunk.x)


def each_piece(
    job: Job, point_set: PointSet, targets: Targets, at: Locations, stride: int, report: Report
) -> Iterator[tuple[Chunk, Locations, Report]]:
    """One row in `stride` of each; the packed targets, which now know the row that they leave out of it; and a report
    of its progress."""
    backend, done = job.backend, 0
    for chunk in job.points.pieces(backend, point_set.sign):
        if stride > 1:
            some = scrambled(job, len(chunk.x), -(-len(chunk.x) // stride))
            chunk = chunk.subset(backend, backend.upload(backend.xp.sort(some)))
        if job.spec.skips:
            details = pair_details(job, chunk, source_details(job, chunk, None), targets.rows, targets.size)
            assert details is not None
            own = backend.xp.full(len(at.packed.steps), -1, at.own.dtype)
            own[: targets.size] = backend.array(details.own)
            at = at._replace(own=backend.upload(own))
        yield chunk, at, stretch(report, done / point_set.n, (done + len(chunk.x)) / point_set.n)
        done += len(chunk.x)
