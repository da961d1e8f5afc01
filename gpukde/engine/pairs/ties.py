"""Merges equal points into weighted ones. Rounded data then cost only their distinct rows."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.reductions import run_sums
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet
from gpukde.engine.points import Chunk
from gpukde.engine.sorting import sorting_order
from gpukde.engine.tables import some_rows

# A sum of weights with a larger exponent might overflow.
_HEAVIEST = 900


def _runs(x: Array) -> tuple[Array, Array]:
    """An order that brings equal rows together, and where each run of them starts in it."""
    # Unequal rows with one key may interleave, which only leaves more runs.
    xp = namespace(x)
    with np.errstate(all="ignore"):
        order = sorting_order(xp.einsum("ik,k->i", x, xp.asarray(np.exp(np.sin(np.arange(x.shape[1]))))))
    rows, firsts = x.take(order, axis=0), xp.ones(len(x), bool)
    firsts[1:] = (rows[1:] != rows[:-1]).any(axis=1)
    return order, xp.flatnonzero(firsts)


def _distinct_rows(x: NDArray) -> float:
    """Chao's estimate for the rows of which `x` is a sample."""
    counts = np.diff(_runs(x)[1], append=len(x))
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    return len(counts) + once**2 / (2 * twice + 0.1)


def _merged(job: Job, point_set: PointSet) -> list[Chunk]:
    """Each chunk is merged on its own. There are none unless the first, and all together, shrink much."""
    backend, merged = job.backend, list[Chunk]()
    for chunk in point_set.chunks():
        sample, done = some_rows(backend, chunk.x, tuning.TIES_SAMPLE), sum(len(each.x) for each in merged)
        if _distinct_rows(sample) > (point_set.n / 4 - done if merged else len(chunk.x) / 4):
            return []
        x = backend.array(chunk.x)
        order, starts = _runs(x)
        if chunk.w is None:
            w = backend.xp.diff(starts, append=len(x)).astype(np.float64)
        else:
            w = run_sums(backend.array(chunk.w)[order], starts)
        key = None if point_set.key is None else (point_set.key, "ties", len(merged))
        merged.append(Chunk(backend.upload(x[order[starts]]), backend.upload(w), key, 0))
    return merged


def merge_ties(job: Job, point_set: PointSet, nanoseconds: float) -> PointSet | None:
    """A smaller point set with the same sums, if that should shorten pairs that would take so long."""
    if job.spec.is_by_row or job.points.weight_exponent > _HEAVIEST:
        return None
    if nanoseconds < tuning.TIES_GAIN * tuning.TIES_ROW * (point_set.n + 8 * tuning.TIES_SAMPLE):
        return None
    if not (chunks := job.prepared(point_set.key, "ties", lambda: _merged(job, point_set))):
        return None
    return point_set._replace(n=sum(len(chunk.x) for chunk in chunks), key=chunks[0].key, chunks=lambda: chunks)
