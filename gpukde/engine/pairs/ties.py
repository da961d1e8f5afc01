"""Merges equal points into weighted ones. Rounded data then cost only their distinct rows."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.engine import tuning
from gpukde.engine.job import Cloud, Job
from gpukde.engine.points import Piece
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


def _merged_piece(job: Job, cloud: Cloud) -> Piece | None:
    backend, piece = job.backend, next(iter(cloud.pieces()))
    if len(piece.x) < cloud.n or _distinct_rows(some_rows(backend, piece.x, tuning.TIES_SAMPLE)) > cloud.n / 4:
        return None
    x = backend.array(piece.x)
    order, starts = _runs(x)
    if piece.w is None:
        w = backend.xp.diff(starts, append=len(x)).astype(np.float64)
    else:
        # CuPy would take differences of running sums, which lose a light run beside a heavy one.
        w = np.add.reduceat(to_host(backend.array(piece.w)[order]), to_host(starts))
    key = None if cloud.key is None else (cloud.key, "ties")
    return Piece(backend.upload(x[order[starts]]), backend.upload(w), key, 0)


def merge_ties(job: Job, cloud: Cloud, nanoseconds: float) -> Cloud | None:
    """A smaller cloud with the same sums, if that should shorten pairs that would take so long."""
    if job.summand.skips or job.summand.factors is not None or job.points.weight_exponent > _HEAVIEST:
        return None
    if nanoseconds < tuning.TIES_GAIN * tuning.TIES_ROW * (cloud.n + 8 * tuning.TIES_SAMPLE):
        return None
    piece = job.prepared(cloud.key, "ties", lambda: _merged_piece(job, cloud))
    return None if piece is None else cloud._replace(n=len(piece.x), key=piece.key, pieces=lambda: [piece])
