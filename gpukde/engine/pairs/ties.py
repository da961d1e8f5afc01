"""Merges equal points into weighted ones. Rounded data then cost only their distinct rows."""

import operator
from functools import reduce

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.arrays import Array
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer
from gpukde.backend.reductions import run_sums
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet
from gpukde.engine.points import Chunk
from gpukde.engine.sorting import sorting_order
from gpukde.engine.tables import some_rows

# A sum of weights with a larger exponent might overflow.
_HEAVIEST = 900
# An odd factor, which carries every bit of a key into its highest ones.
_SCRAMBLE = 0x5851F42D4C957F2D


def _runs(backend: Backend, x: Buffer) -> tuple[Array, Array]:
    """An order that brings equal rows together, and where each run of them starts in it."""
    # Unequal rows with one key may interleave, which only leaves more runs.
    xp, (n, d) = backend.xp, x.shape
    with np.errstate(all="ignore"):
        keys = xp.einsum("ik,k->i", backend.array(x), xp.asarray(np.exp(np.sin(np.arange(d)))))
    if xp is np and n <= tuning.SORT_ROWS:
        # Sorting hashes that end in their row's number is several times as fast as finding an order.
        keys, bits = keys.view(np.int64), n.bit_length()
        keys *= _SCRAMBLE
        keys &= -1 << bits
        keys |= np.arange(n)
        keys.sort()
        order = keys.astype(np.int32) & (1 << bits) - 1
    else:
        order = sorting_order(keys).astype(np.int32)
    rows, firsts = backend.array(backend.take(x, backend.upload(order))), xp.ones(n, bool)
    # NumPy is slow to reduce along short rows.
    differs = rows[1:] != rows[:-1]
    firsts[1:] = differs.any(axis=1) if d > 4 else reduce(operator.or_, (differs[:, k] for k in range(d)))
    return order, xp.flatnonzero(firsts)


def _distinct_rows(host: Backend, x: NDArray) -> float:
    """Chao's estimate for the rows of which `x` is a sample."""
    counts = np.diff(_runs(host, x)[1], append=len(x))
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    return len(counts) + once**2 / (2 * twice + 0.1)


def _merged(job: Job, point_set: PointSet) -> list[Chunk]:
    """Each chunk is merged on its own. There are none unless the first, and all together, shrink much."""
    backend, merged = job.backend, list[Chunk]()
    for chunk in point_set.chunks():
        sample, done = some_rows(backend, chunk.x, tuning.TIES_SAMPLE), sum(len(each.x) for each in merged)
        if _distinct_rows(registry.host(backend), sample) > (point_set.n / 4 - done if merged else len(chunk.x) / 4):
            return []
        x = backend.array(chunk.x)
        order, starts = _runs(backend, chunk.x)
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
