"""Pruned pairs on a grid, where a Gaussian that is not tilted is a product of one factor for each axis."""

from collections.abc import Sequence

import numpy as np

from gpukde.backend.constants import LATTICE_SHIFT, SIDE, TILE
from gpukde.backend.records import Buffer, Certificate, Report
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.pairs.sums import PairMethod, source_tiles
from gpukde.engine.pairs.tiles import pack
from gpukde.engine.progress import stretch

# By dimension: the nodes along each side of a brick.
SIDES = {2: (16, 32), 3: (SIDE,) * 3}
# A factor is never under so many halvings from its peak.
_DEEPEST = 1020 + LATTICE_SHIFT


def brick_rounding(n: int) -> float:
    """The relative error of a sum of so many terms: that of their exponents, and of adding them in half tiles."""
    return 2.0**-53 * (8 * _DEEPEST + 2 * n / TILE + 100)


def add_bricks(
    job: Job, method: PairMethod, point_set: PointSet, targets: Targets, totals: Sequence[Totals], report: Report
) -> Buffer:
    """Add the point set's sums at targets within a grid. Return the indices of those that may have underflowed."""
    backend, grid, (tolerance, log2_floor) = job.backend, targets.within, job.budget
    assert grid is not None
    shift, sizes = float(grid.d * LATTICE_SHIFT), [len(axis) for axis in grid.axes]
    floor, underflow = 2 ** (log2_floor + shift), 4 * point_set.n * 2 ** (shift - _DEEPEST)
    pruned_share, pruned_floor = 0.95 * tolerance - brick_rounding(point_set.n), max(floor / 2, 16 * underflow)
    rows = np.column_stack([grid.axes[a].take(np.arange(max(sizes)), mode="clip") for a in np.argsort(grid.columns)])
    axes, layout = (
        pack(backend, backend.upload(rows), None, job.whitening),
        np.array([sizes, grid.columns, SIDES[grid.d]]),
    )
    sums = backend.zeros((grid.n,))
    if targets.rows is not None:
        marks = backend.xp.full(grid.n, -1.0)
        marks[backend.array(targets.rows)] = 0
        sums = backend.upload(marks)
    done = 0
    for chunk in point_set.chunks():
        _, tiles, fast, _ = source_tiles(job, method, chunk)
        assert fast is not None
        progress, done = stretch(report, done / point_set.n, (done + tiles.size) / point_set.n), done + tiles.size
        share = pruned_floor * tiles.size / point_set.n
        backend.pairs.sum_bricks(tiles, fast.boxes, axes, layout, pruned_share, share, sums, progress)
    values = sums if targets.rows is None else backend.take(sums, targets.rows)
    certificate = Certificate(tolerance, 0.95 * tolerance, floor - pruned_floor - underflow, 0.0, shift, False)
    return backend.lattice.certify(values, values, certificate, None, None, targets.rows, point_set.sign, *totals[0])
