"""Runs a job: batch by batch over the locations, and for each sign of weight over the points."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import numpy as np

from gpukde.backend.arrays import Array
from gpukde.backend.constants import POSITIVE
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer, Report
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY, tilted_limit
from gpukde.engine.boundaries.images import add_images
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.lattice.culling import cull
from gpukde.engine.lattice.sums import add_lattice
from gpukde.engine.lattice.window import whitened_box
from gpukde.engine.pairs.small_groups import is_tiny, sum_tiny
from gpukde.engine.pairs.sums import add_pairs
from gpukde.engine.pairs.sweep import add_sweep
from gpukde.engine.pairs.ties import merge_ties
from gpukde.engine.planner.choice import Choice, choose
from gpukde.engine.progress import Progress, stretch
from gpukde.engine.request import Request

Kept = TypeVar("Kept")


class Sink(Protocol):
    """Where results go."""

    def workspace(self, backend: Backend, start: int, stop: int) -> Buffer:
        """Zeroed float64 in which to work out those results."""

    def commit(self, backend: Backend, start: int, workspace: Buffer) -> None:
        """Keep what the workspace holds."""

    def put(self, backend: Backend, start: int, values: Buffer) -> None:
        """Keep results that were worked out elsewhere."""


def _add_point_set(
    job: Job, point_set: PointSet, targets: Targets, totals: Sequence[Totals], choice: Choice, report: Report
) -> None:
    """Lattices for as long as they pay, each on what the last one left, and then pairs."""
    for stage in itertools.count(1):
        if choice.lattice is None or not choice.by_lattice:
            if choice.pairs.method.prune and (merged := merge_ties(job, point_set, choice.pairs.total)):
                point_set, choice = merged, choose(job, merged, targets, targets.size, "pruned", first=False)
            if choice.pairs.method.sweeps:
                add_sweep(job, point_set, targets, totals, report)
            else:
                add_pairs(job, choice.pairs.method, point_set, targets, totals, report)
            return
        lattice = choice.lattice.method
        failures = add_lattice(job, lattice, point_set, targets, totals, stretch(report, 0, 0.7))
        if len(failures) == 0:
            return
        stalled = stage > 1 and len(failures) > (1 - tuning.LEAST_CERTIFIED) * targets.size
        targets, report = targets.subset(failures), stretch(report, 0.7, 1)
        if point_set.n >= tuning.LEAST_CULLED:
            job, point_set = cull(job, point_set, lattice.window, targets)
            if point_set.n == 0:
                return
        method = "pruned" if stalled or stage == tuning.MOST_LATTICES else "auto"
        choice = choose(job, point_set, targets, targets.size, method, first=False)


def _refuse_far_locations(job: Job, targets: Targets, limit: float) -> None:
    backend = job.backend
    x = backend.take(targets.x(), backend.select(targets.x(), None, POSITIVE))
    box = backend.box(x) if len(x) else None
    if box is not None and np.abs(whitened_box(job, box, job.whitening.origin)).max() > limit:
        raise ValueError(
            f"points and grid both reach over {limit:.0e} bandwidths from the rest of the data, which is too far for "
            "a tilted bw. Replace placeholder values with NaN and pass nan_policy='omit', or give one width per axis."
        )


class _Sums:
    """Adds up one request, a batch of locations at a time."""

    def __init__(self, request: Request, backend: Backend, progress: Report) -> None:
        self._request, self._progress = request, progress
        self._job, self._point_sets = request.job(backend), request.point_sets(backend)
        # Once a point set is on a lattice, later batches and images read the same one.
        self._lattices: dict[int, Choice] = {}

    def _add(self, job: Job, targets: Targets, totals: Sequence[Totals], report: Report) -> None:
        request, done = self._request, 0.0
        if job.whitening.reach > (limit := tilted_limit(job.whitening, job.budget.tolerance)):
            _refuse_far_locations(job, targets, limit)
        for point_set in self._point_sets:
            choice = self._lattices.get(point_set.sign)
            if choice is None:
                m = targets.size if job.image else request.locations.n
                choice = choose(job, point_set, targets, m, request.method, first=True)
            if choice.by_lattice:
                self._lattices[point_set.sign] = choice
            share = point_set.n / request.points.n
            _add_point_set(job, point_set, targets, totals, choice, stretch(report, done, done + share))
            done += share

    def batch(self, start: int, targets: Targets, sums: Buffer) -> list[Totals]:
        """The totals of the plain sum, which are worked out in the zeros `sums`, and those of each moment."""
        request, job = self._request, self._job._replace(start=start) if start else self._job
        backend, size, m, moments = job.backend, targets.size, request.locations.n, request.spec.moments
        totals, outside = [Totals(sums, backend.zeros((size,)))], None
        if moments is not None:
            totals += [Totals(backend.zeros((size,)), backend.zeros((size,))) for _ in moments.hermites]
        report = stretch(self._progress, start / m, (start + size) / m)
        if request.domain is None or not self._point_sets:
            self._add(job, targets, totals, report)
        else:

            def add(job: Job, targets: Targets) -> None:
                self._add(job, targets, totals, stretch(report, 0.7 * bool(job.image), 0.7))

            weight = math.log2(sum(point_set.weight for point_set in self._point_sets))
            outside = add_images(job, request.domain, weight, targets, totals, add)
        if outside is None and request.log2_factors is None:
            return totals
        factors = 0.0 if request.log2_factors is None else backend.array(request.log2_factors[start : start + size])
        scales = factors if outside is None else backend.xp.where(outside, -np.inf, factors)
        return [Totals(own, backend.upload(backend.array(shifts) - scales)) for own, shifts in totals]


def run(request: Request, backend: Backend, show_progress: bool, sink: Sink) -> None:
    """Put the densities, or their logs, in the sink."""
    if is_tiny(request):
        x = request.locations.rows(backend, 0, request.locations.n)
        sums, shifts = sum_tiny(request, backend, x)
        backend.finish(sums, shifts, x, request.log2_scale, LEAST_DENSITY, request.log)
        sink.put(backend, 0, sums)
        return
    with Progress(show_progress) as progress:
        sums = _Sums(request, backend, progress)
        for start, targets in request.batches(backend):
            (totals,) = sums.batch(start, targets, sink.workspace(backend, start, start + targets.size))
            x = None if targets.grid else targets.x()
            backend.finish(*totals, x, request.log2_scale, LEAST_DENSITY, request.log)
            sink.commit(backend, start, totals.sums)


def _ratios(backend: Backend, total: Totals, by: Totals) -> Totals:
    sums, shifts = map(backend.array, total)
    with np.errstate(all="ignore"):
        sums /= backend.array(by.sums)
        shifts -= backend.array(by.shifts)
    return Totals(backend.upload(sums), backend.upload(shifts))


def run_moments(
    request: Request, backend: Backend, show_progress: bool, keep: Callable[[slice, list[Array]], Kept]
) -> list[Kept]:
    """Return what `keep` makes of each batch's rows and, as the back end's arrays, its densities and each moment.

    With `log`, those are the log densities, and the moments over the densities. Without it, the densities that come
    with a gradient mean nothing.
    """
    kept, moments, log = [], request.spec.moments, request.log
    assert moments is not None
    with Progress(show_progress) as progress:
        sums = _Sums(request, backend, progress)
        for start, targets in request.batches(backend):
            plain, *others = sums.batch(start, targets, backend.zeros((targets.size,)))
            x = None if targets.grid else targets.x()
            for index, scale in enumerate(moments.log2_scales.tolist()):
                if log:
                    others[index] = _ratios(backend, others[index], plain)
                    backend.finish(*others[index], None, scale, 0.0, False)
                else:
                    backend.finish(*others[index], x, request.log2_scale + scale, LEAST_DENSITY, False)
            backend.finish(*plain, x, request.log2_scale, LEAST_DENSITY, log)
            results = [backend.array(total.sums) for total in (plain, *others)]
            if log and backend.box(plain.sums.reshape(targets.size, 1)) is None:
                results[1:] = (backend.xp.where(backend.xp.isfinite(results[0]), own, np.nan) for own in results[1:])
            kept.append(keep(slice(start, start + targets.size), results))
    return kept
