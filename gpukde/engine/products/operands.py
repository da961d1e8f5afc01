"""Packs both sides of the product, and bounds what their rounding does to an exponent.

Let rounding take u from a source z, and v from a target y. The exponent holds 2 z.y, which changes by at most
2 |u| |y| + 2 |z - u| |v|. For any `balance` k, 2 a b is at most a^2 / k + k b^2. So the change is at most the sum of
two *margins*, one for each row, and they fold into the biases at no cost to the product. The bound is tightest if
k is the relative size of the rounding.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.products import WILD, Format, Locations, Packed, Sources
from gpukde.backend.records import Buffer
from gpukde.engine.job import Job
from gpukde.engine.pairs.tiles import pack
from gpukde.engine.points import Chunk


class ProductMethod(NamedTuple):
    """Rows are measured from `centre`, which is whitened if the whitening is tilted and otherwise raw.

    `redone` is the planner's guess at the share of the pairs that pass a filter, or of the sums that are not certified.
    The packed points are not `kept` for a product that only redoes such sums.
    """

    format: Format
    centre: tuple[float, ...]
    balance: float
    redone: float = 0.0
    kept: bool = True

    @property
    def plan(self) -> tuple[str, str]:
        """The `method` that it counts as, and its precision."""
        return "direct" if self.format.sums else "pruned", self.format.name

    def describe(self) -> str:
        if self.format.sums:
            return (
                f"Precision: most pairs matter, so a matrix product in {self.format.name} gives them all. About "
                f"{self.redone:.0%} of the values will not fit its error bound, and are redone."
            )
        return (
            f"Precision: a matrix product in {self.format.name} finds the pairs that can matter, about "
            f"{self.redone:.1%} of them. Those are summed in float64."
        )


def axis_scales(job: Job) -> NDArray:
    """What whitens each axis of the rows that `upright` gives."""
    return job.whitening.matrix[:, 0] if job.whitening.is_diagonal else np.ones(job.points.d)


def upright(job: Job, x: Buffer) -> Buffer:
    """Rows in which the kernel is not tilted."""
    backend = job.backend
    if job.whitening.is_diagonal:
        return x
    wide = x if x.dtype == np.float64 else backend.upload(backend.array(x).astype(np.float64))
    tiles = backend.array(pack(backend, wide, None, job.whitening).exact)
    return backend.upload(backend.xp.ascontiguousarray(tiles.transpose(0, 2, 1)).reshape(-1, x.shape[1])[: len(x)])


def margins(method: ProductMethod, measures: Array, log2_weights: Array | float = 0.0) -> Array:
    """Each row's share of the error in an exponent."""
    xp, (squares, lost, arithmetic) = namespace(measures), measures
    # Whitening and measuring a row round too, in float64.
    length = (xp.sqrt(squares) + xp.sqrt(lost)) ** 2
    margin = lost / method.balance + (method.balance + (len(method.centre) + 8) * 2.0**-53) * length + arithmetic
    # The bias is rounded, and so is the exponent that it is added to.
    margin += np.finfo(method.format.real).eps.item() * (1.5 * length + margin + abs(log2_weights))
    return xp.where(squares < WILD, margin * (1 + 2.0**-8) + 2.0**-100, np.inf)


def _pack(job: Job, method: ProductMethod, x: Buffer, rows: Buffer | None) -> tuple[Packed, Array]:
    packed, measures = job.backend.products.pack_rows(
        x, rows, np.array([axis_scales(job), method.centre]), method.format
    )
    return packed, job.backend.array(measures)


def scrambled(job: Job, n: int, count: int) -> Array:
    """The first of `n` rows in an order of which any stretch is a fair sample, though the rows be sorted."""
    stride = next(k for k in range(int(n * 0.6180339887), n + 1) if math.gcd(k, n) == 1)
    return (job.backend.xp.arange(count) * stride % n).astype(np.int32)


def pack_sources(job: Job, method: ProductMethod, chunk: Chunk) -> Sources:
    backend, xp, real = job.backend, job.backend.xp, method.format.real
    x, count = upright(job, chunk.x), len(chunk.x)
    rows = xp.arange(count, dtype=np.int32) if method.format.sums else scrambled(job, count, count)
    packed, measures = _pack(job, method, x, listed := backend.upload(rows))
    log2_weights = xp.zeros(len(packed.steps))
    if chunk.w is not None:
        log2_weights[:count] = xp.log2(abs(backend.array(chunk.w)[rows])) - job.points.weight_exponent
    with np.errstate(invalid="ignore", over="ignore"):
        margin = margins(method, measures, log2_weights)
        biases = xp.where(margin < np.inf, log2_weights - measures[0] + margin, np.inf)
    biases[count:] = -np.inf
    doubts = -xp.expm1(-2 * math.log(2) * margin) / 2
    return Sources(packed, x, listed, *map(backend.upload, (log2_weights, biases.astype(real), doubts.astype(real))))


def pack_targets(job: Job, method: ProductMethod, y: Buffer) -> tuple[Locations, Array, Array]:
    """The upright targets, which leave nothing out; their squared lengths; and their margins."""
    backend, xp = job.backend, job.backend.xp
    packed, measures = _pack(job, method, y, None)
    with np.errstate(invalid="ignore", over="ignore"):
        squares, margin = measures[0, : len(y)], margins(method, measures[:, : len(y)])
        # No pair of a wild target is filtered out, and none of one that has a NaN gets through.
        offsets = xp.minimum(squares, WILD) - margin
    return Locations(packed, y, backend.upload(offsets), backend.empty((0,), method.format.real)), squares, margin
