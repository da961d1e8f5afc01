"""What a caller asks of the engine, and how it becomes a job on batches of locations."""

import math
from collections.abc import Hashable, Iterator
from functools import partial
from typing import NamedTuple

from gpukde.backend.arrays import Array
from gpukde.backend.constants import NEGATIVE
from gpukde.backend.protocol import Backend
from gpukde.backend.records import GAUSSIAN, DeviceView, Whitening
from gpukde.engine import accuracy, tuning
from gpukde.engine.boundaries.domain import Domain
from gpukde.engine.cache import Cache, batch_rows
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.kernel_spec import PLAIN, KernelSpec
from gpukde.engine.payload.columns import Payload
from gpukde.engine.points import Points
from gpukde.engine.tables import GridTable, Table, as_grid

METHODS = ("auto", "direct", "pruned", "lattice")
LATTICE_DIMENSIONS = 3


class Request(NamedTuple):
    """The density is 2^log2_scale times the engine's sum."""

    points: Points
    whitening: Whitening
    log2_scale: float
    locations: Table
    log: bool
    rtol: float
    atol: float
    method: str
    backend: str
    threads: int
    # The caller's arrays that are on a GPU.
    views: tuple[DeviceView, ...]
    # Whether the points will be asked about again.
    lasting: bool
    result_bytes: int
    spec: KernelSpec = PLAIN
    domain: Domain | None = None
    # Adds to `log2_scale` at each location.
    log2_factors: Array | None = None
    # Names the whitening, where lasting points have several.
    tag: Hashable = None
    # Columns of weights for points that have none. Each gives a column of results.
    payload: Payload | None = None
    # False if the locations are those that a lattice has left.
    first: bool = True

    @property
    def tolerances(self) -> tuple[float, float]:
        """The rtol and atol that are kept, which for a small job are tighter than asked."""
        small = self.method == "auto" and self.points.n * self.locations.n <= accuracy.SMALL_JOB
        return (accuracy.LEAST_RTOL, 0.0) if small else (self.rtol, self.atol)

    def job(self, backend: Backend) -> Job:
        (rtol, atol), points = self.tolerances, self.points
        spec, log2_scale = self.spec, self.log2_scale
        if self.log2_factors is not None:
            log2_scale += max(float(self.log2_factors.max()), 0) if len(self.log2_factors) else 0
        if spec.moments is not None:
            log2_scale += spec.moments.log2_scales.max() + math.log2(len(spec.moments.hermites))
        budget = accuracy.make_budget(rtol, atol, log2_scale, self.log, len(points.counts))
        whitening = accuracy.fit_whitening(
            self.whitening, rtol, spec.profile == GAUSSIAN and not (spec.scaling or spec.slopes)
        )
        by_lattice = points.d <= LATTICE_DIMENSIONS and (spec.fits_lattice or (spec.fits_mixture and points.d > 1))
        folds = by_lattice and whitening.is_diagonal and not spec.skips
        has_images, kept = self.domain is not None, points.cache(backend) if self.lasting else None
        if kept is None and (has_images or self.locations.n > batch_rows(backend, points.d)):
            kept = Cache(tuning.CACHE_SHARE)
        return Job(
            backend,
            points,
            whitening,
            budget,
            kept,
            spec,
            self.log,
            self.tag,
            has_images and not folds,
            self.locations is points.table,
            walls=self.domain if folds else None,
        )

    def point_sets(self, backend: Backend) -> list[PointSet]:
        points = self.points
        return [
            PointSet(
                n,
                2.0 * n if NEGATIVE in points.counts else points.total,
                sign,
                sign,
                partial(points.chunks, backend, sign),
            )
            for sign, n in points.counts.items()
        ]

    def batches(self, backend: Backend, most: int = 1 << 62) -> Iterator[tuple[int, Targets]]:
        """Each batch of at `most` so many locations, and where it starts."""
        table, step = self.locations, min(most, batch_rows(backend, self.points.d))
        # On a GPU, gathering costs less than the look would.
        if table.n >= tuning.LEAST_MESHGRID and backend.device is None and table.is_ready(backend):
            table = as_grid(table.rows(backend, 0, table.n)) or table
        if isinstance(table, GridTable) and table.n and table.is_finite() and table.n // len(table.axes[0]) <= step:
            start = 0
            for slab in table.slabs(step):
                yield start, Targets(backend, slab)
                start += slab.n
            return
        for start in range(0, table.n, step):
            yield start, Targets(backend, table.rows(backend, start, min(start + step, table.n)))
