"""Sums the exponential kernel term by term of its mixture, each by the method that suits its width.

The Gaussians go from wide to narrow. Each one's sums bound what all the narrower ones can add, so a target that has no
point nearby is finished early. The others have large sums by then, which lets the narrow Gaussians neglect their tails.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gpukde.backend.arrays import Array
from gpukde.backend.records import Buffer, Certificate, Report
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.mixture.terms import (
    LENGTH,
    SMALL_SHARE,
    MixtureMethod,
    cusp_job,
    gaussian_job,
    kept_tolerance,
    narrowed,
    with_floor,
)
from gpukde.engine.planner.choice import Choice, choose

# Gives new totals of a point set, for the whole batch.
Alone = Callable[[Job, PointSet, Targets, Choice], Sequence[Totals]]


class _Sums:
    """For each output at the targets: the `values` so far, and the `sizes` of their terms added up."""

    def __init__(self, job: Job, point_set: PointSet, targets: Targets, outputs: int, alone: Alone) -> None:
        self._backend, self._point_set, self._targets, self._alone = job.backend, point_set, targets, alone
        xp = job.backend.xp
        self.values, self.sizes = ([xp.zeros(targets.size) for _ in range(outputs)] for _ in range(2))
        # The targets that are summed at, which lie at `rows` among them all, and which of those are not finished.
        self.some, self._rows, self._live = targets, slice(None), xp.ones(targets.size, bool)

    def add(self, job: Job, choice: Choice, height: float, stretch: float) -> Array:
        """Add a term whose lengths are stretched so much. Return the sizes of its plain sums."""
        backend, rows, plain = self._backend, self.some.rows, None
        for k, totals in enumerate(self._alone(job, self._point_set, self.some, choice)):
            backend.finish(*totals, None, math.log2(height * (stretch if k else 1)), 0.0, False)
            term = backend.array(totals.sums if rows is None else backend.take(totals.sums, rows))
            term *= self._live
            self.values[k][self._rows] += term
            self.sizes[k][self._rows] += backend.xp.abs(term, out=term)
            plain = term if plain is None else plain
        return plain

    def finish_under(self, bounds: Array, share: float, floor: float, keeps_grid: bool) -> float | None:
        """Finish the targets whose `bounds` fit a share of their sizes. Return the least size of any others."""
        backend, xp, least = self._backend, self._backend.xp, self.sizes[0][self._rows]
        for sizes in self.sizes[1:]:
            least = xp.minimum(least, sizes[self._rows])
        self._live &= bounds > share * least + floor
        if not (count := int(xp.count_nonzero(self._live))):
            return None
        smallest = float((least if count == len(least) else least[self._live]).min())
        if count < 0.7 * self.some.size and not (keeps_grid and self.some.grid):
            self._rows = xp.arange(self._targets.size, dtype=np.int32)[self._rows][self._live]
            self.some, self._live = self._targets.subset(backend.upload(self._rows)), xp.ones(count, bool)
        return smallest


def _certify(job: Job, method: MixtureMethod, sums: _Sums, targets: Targets, totals: Sequence[Totals]) -> Buffer:
    backend, least = job.backend, sums.sizes[0]
    for sizes in sums.sizes[1:]:
        least = backend.xp.minimum(least, sizes)
    excess = backend.upload(2 * method.floor - SMALL_SHARE * kept_tolerance(job) * least)
    # An image may also use a share of the totals, which must be judged for every output before any is added.
    certificate = Certificate(0.0, 0.0, 2**job.budget.log2_floor / 2, job.image.share if job.image else 0.0, 0.0, True)
    failed = backend.zeros((targets.size,), np.int32)
    for bounds, sign in ((excess, 0.0), (None, 1.0)):
        for values, total in zip(map(backend.upload, sums.values), totals, strict=True):
            failures = backend.lattice.certify(values, bounds, certificate, None, failed, targets.rows, sign, *total)
    return failures


def add_mixture(
    job: Job,
    method: MixtureMethod,
    point_set: PointSet,
    targets: Targets,
    totals: Sequence[Totals],
    report: Report,
    alone: Alone,
) -> Buffer:
    """Add the point set's sums to the totals wherever they can be certified. Return the other targets' indices."""
    rule, slopes, sums = method.rule, bool(job.spec.slopes), _Sums(job, point_set, targets, len(totals), alone)
    count, share, spare = len(rule.widths) + 1, SMALL_SHARE * kept_tolerance(job), 2**job.budget.log2_floor / 4
    term = with_floor(cusp_job(job, rule.cusp), (method.floor + spare) / count)._replace(log=True)
    sums.add(term, choose(term, point_set, targets, targets.size, "auto", False), rule.cusp, 1 / rule.cusp)
    least: float | None = 0.0
    # The width, the job and the choice of the first Gaussian that takes pairs. All narrower ones use its tiles.
    tiled: tuple[float, Job, Choice] | None = None
    for k, (width, height) in enumerate(zip(rule.widths.tolist(), rule.heights.tolist(), strict=True)):
        if least is None:
            break
        floor, some = (max(method.floor, share * least) + spare) / count / height, sums.some
        if tiled is None:
            term = with_floor(gaussian_job(job, width), floor / max(slopes * LENGTH / width, 1))
            choice = choose(term, point_set, some, some.size, "auto", True)
            if choice.nanoseconds >= choice.pairs.total - choice.pairs.setup and width < 1:
                shared = narrowed(term, 1.0, 0)
                tiled = width, term, choose(shared, point_set, some, some.size, "pruned", False)
        if tiled is not None:
            unit, term, choice = tiled
            term = narrowed(term, width / unit, len(totals[0].sums))
            term = with_floor(term, floor / max(slopes * LENGTH / unit, 1))
        plain = sums.add(term, choice, height, LENGTH / (tiled[0] if tiled else width))
        bounds = (plain + floor * height) * (rule.after(k, slopes) / height)
        least = sums.finish_under(bounds, share, spare, tiled is None)
        report((k + 2) / count)
    return _certify(job, method, sums, targets, totals)
