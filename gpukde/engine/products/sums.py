"""The product method as a stage: for one point set, or for a block of columns that share it."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from gpukde.backend.arrays import Array
from gpukde.backend.constants import MOMENTS, SHIFT, SUM, UNITS
from gpukde.backend.records import Budget, Buffer, Report
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.pairs.sums import merge_state
from gpukde.engine.payload.columns import Block, Payload
from gpukde.engine.payload.stages import Allowance
from gpukde.engine.points import Chunk
from gpukde.engine.products.every_pair import summed
from gpukde.engine.products.filtering import filtered
from gpukde.engine.products.operands import ProductMethod
from gpukde.engine.products.passes import Columns, moment_order
from gpukde.engine.tables import Table, listed_rows

# A sum that is stored under this may have lost terms to underflow.
_LEAST_STORED = 2.0**-900


@np.errstate(invalid="ignore", over="ignore")
def add_products(
    job: Job, method: ProductMethod, point_set: PointSet, targets: Targets, totals: Sequence[Totals], report: Report
) -> Buffer:
    """Add the sums of one of the job's whole point sets to the totals. Return the indices of the targets left out."""
    backend, xp, order = job.backend, job.backend.xp, moment_order(job)
    sums = (summed if method.format.sums else filtered)(job, method, point_set, None, targets, report)
    state = xp.zeros((1, MOMENTS + 2 * (len(totals) - 1), targets.size))
    state[0, SUM], state[0, SHIFT] = sums.plain, sums.shifts
    if order:
        state[0, MOMENTS::2] = sums.outputs.T / UNITS**order - (sums.plain if order == 2 else 0)
    if sums.failed is not None:
        xp.copyto(state, 0.0, where=sums.failed)
    merge_state(job, point_set, backend.upload(state), sums.targets.rows, totals)
    return (
        backend.empty((0,), np.int32)
        if sums.failed is None
        else backend.upload(xp.flatnonzero(sums.failed).astype(np.int32))
    )


class SharedProduct:
    """For dense columns, and no images. Sums are stored times 2^shift."""

    # This leaves room for a channel's heaviest weights.
    shift = 600.0

    def __init__(self, job: Job, point_set: PointSet, payload: Payload, block: Block, method: ProductMethod) -> None:
        self._job, self._point_set, self.block, self._method = job, point_set, block, method
        self._table, self._used = payload.table.columns(block.start, block.stop), np.flatnonzero(block.counts)

    def _weights(self, chunk: Chunk) -> Array:
        backend, block, used = self._job.backend, self.block, self._used
        rows = listed_rows(backend, chunk.rows, len(chunk.x))
        span = len(chunk.x) if chunk.rows is None else int(rows.max()) + 1
        w = backend.array(cast(Table, self._table).rows(backend, chunk.start, chunk.start + span))
        w = w[rows[:, None], backend.array(block.columns[used])] * backend.array(
            np.ldexp(block.scales, -block.shifts)[used]
        )
        return backend.xp.where((w > 0) & (w < np.inf), w, 0.0)

    def add(self, targets: Targets, allowance: Allowance, sums: Buffer, report: Report) -> Buffer:
        """Return new sums in the shape of `sums`, with NaN where they are not certified."""
        job, used = self._job._replace(budget=Budget(allowance.tolerance, -math.inf)), self._used
        backend, xp, run = job.backend, job.backend.xp, summed if self._method.format.sums else filtered
        stored = xp.zeros(sums.shape)
        if len(used):
            found = run(job, self._method, self._point_set, Columns(len(used), self._weights), targets, report)
            shifts = backend.array(self.shift + self.block.shifts[used]) - found.shifts[:, None]
            with np.errstate(all="ignore"):
                values = found.outputs * xp.exp2(shifts / 2) * xp.exp2(shifts / 2)
                floors = backend.array(np.exp2(allowance.log2_floors[used] + self.shift))
                fits = ((found.outputs >= _LEAST_STORED) | (_LEAST_STORED * xp.exp2(shifts) <= floors)) & (
                    xp.maximum(values, floors) >= _LEAST_STORED
                )
            fits = fits if found.failed is None else fits & ~found.failed
            stored[found.targets.batch_rows()[:, None], backend.array(used)] = xp.where(fits, values, np.nan)
        return backend.upload(stored)
