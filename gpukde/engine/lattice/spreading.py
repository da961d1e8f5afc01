"""Spreads a point set onto the layers of a lattice."""

import math
from collections.abc import Callable

from gpukde.backend.constants import SIDE
from gpukde.backend.lattice import Sieve
from gpukde.backend.records import Buffer, Report
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet
from gpukde.engine.lattice.cells import Cells
from gpukde.engine.lattice.method import (
    LatticeMethod,
    lattice_mesh,
    longest_run,
    tap_rounding,
)
from gpukde.engine.lattice.pages import page_table
from gpukde.engine.lattice.spline import taps
from gpukde.engine.points import Chunk

# A rim of more points is not kept for culling.
_KEPT_RIM = 1 << 21


class _Spreader:
    """Spreads about `n` points onto one layer. Long sums go in runs, which are joined by Kahan's sum."""

    def __init__(self, job: Job, layer: LatticeMethod, axes: tuple[int, ...], n: int, long: bool) -> None:
        self._job, self._mesh, self._order = job, lattice_mesh(job, layer, axes), layer.spline.order
        backend, nodes, run = job.backend, math.prod(self._mesh.sizes), longest_run(job.lattice_tolerance)
        self._table, copies = None, backend.lattice.copies(nodes, min(n, run))
        if layer.pages:
            self._table = page_table(backend, layer.pages.sources, self._mesh.sizes)
            nodes, copies = len(layer.pages.sources) * SIDE ** len(axes), 1
        self._step = min(run, tuning.SPREAD_ROWS)
        self._copies = backend.zeros((copies, nodes))
        self._total = (backend.zeros((nodes,)), backend.zeros((nodes,))) if long else None

    def add(self, chunk: Chunk, sieve: Sieve | None, report: Callable[[int], None]) -> Chunk | None:
        """Return the points that the sieve holds back."""
        job, backend, (x, w, *_), held = self._job, self._job.backend, chunk, []
        how = job.points.weight_scale, self._mesh, taps(self._order), tap_rounding(job, self._order) > 0, sieve
        for start in range(0, len(x), self._step):
            rows = slice(start, start + self._step)
            weights = w if w is None else w[rows]
            held.append((start, backend.lattice.spread(x[rows], weights, *how, self._copies, self._table)))
            if self._total:
                backend.lattice.add_copies(self._copies, *self._total)
            report(len(x[rows]))
        lists = [backend.array(rows) + start for start, rows in held if len(rows)]
        return chunk.subset(backend, backend.upload(backend.xp.concatenate(lists))) if lists else None

    def lattice(self) -> Buffer:
        if self._total:
            return self._total[0]
        lattice = self._copies[:1].reshape(self._copies.shape[1])
        if len(self._copies) > 1:
            self._job.backend.lattice.add_copies(self._copies[1:], lattice, None)
        return lattice


def spread(
    job: Job, method: LatticeMethod, point_set: PointSet, axes: tuple[int, ...], report: Report
) -> tuple[list[Buffer], list[Chunk] | None]:
    """The lattice of each layer, and the points of the rim if there is one and it is small enough to keep."""
    n, core, done, sieve = point_set.n, method.core, 0, None
    counts, long = (math.ceil(n * core.rim_share), n) if core else (n,), n > longest_run(job.lattice_tolerance)
    layers = [_Spreader(job, layer, axes, count, long) for layer, count in zip(method.layers(), counts, strict=True)]
    rim: list[Chunk] | None = None
    if core:
        sieve, rim = Sieve(Cells.over(job, method.window).mesh, job.backend.upload(core.mask)), []

    def count(rows: int) -> None:
        nonlocal done
        report((done := done + rows) / n)

    for chunk in point_set.chunks():
        if held := layers[-1].add(chunk, sieve, count):
            layers[0].add(held, None, lambda rows: None)
            rim = [*rim, held] if rim is not None and sum(len(each.x) for each in (*rim, held)) <= _KEPT_RIM else None
    return [layer.lattice() for layer in layers], rim
