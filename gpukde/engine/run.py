"""Sums one column of weights: batch by batch over the locations, for each sign, and stage by stage."""

import copy
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gpukde.backend.arrays import Array
from gpukde.backend.constants import POSITIVE
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer, Report
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY, tilted_limit
from gpukde.engine.boundaries.domain import Domain
from gpukde.engine.boundaries.images import add_images, fold_targets
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.lattice.culling import Rim, cull
from gpukde.engine.lattice.sums import add_lattice
from gpukde.engine.lattice.window import Window, whitened_box
from gpukde.engine.mixture.sums import add_mixture
from gpukde.engine.mixture.terms import MixtureMethod
from gpukde.engine.pairs.bricks import add_bricks
from gpukde.engine.pairs.sums import add_pairs
from gpukde.engine.pairs.ties import merge_ties
from gpukde.engine.planner.choice import Choice, choose, is_brief
from gpukde.engine.planner.division import divided, worth_dividing
from gpukde.engine.planner.pair_costs import rates, worth_culling
from gpukde.engine.products.sums import add_products
from gpukde.engine.progress import stretch
from gpukde.engine.request import LATTICE_DIMENSIONS, Request
from gpukde.engine.sinks import Sink
from gpukde.engine.sweeps.line import add_sweep
from gpukde.engine.sweeps.strips import StripMethod, add_strips
from gpukde.engine.winnowing import add_winnowed


def _refuse_far_locations(job: Job, targets: Targets, limit: float) -> None:
    backend = job.backend
    x = backend.take(targets.x(), backend.select(targets.x(), None, POSITIVE))
    box = backend.box(x) if len(x) else None
    if box is not None and np.abs(whitened_box(job, box, job.whitening.origin)).max() > limit:
        raise ValueError(
            f"points and grid both reach over {limit:.0e} bandwidths from the rest of the data, which is too far for "
            "a tilted bw. Replace placeholder values with NaN and pass nan_policy='omit', or give one width per axis."
        )


class _Batch:
    """Adds up the totals at some locations: those of the plain sum, in the zeros `sums`, and those of each moment."""

    def __init__(self, request: Request, job: Job, size: int, sums: Buffer, lattices: dict[int, Choice]) -> None:
        self._request, self._job, self._lattices, zeros = request, job, lattices, partial(job.backend.zeros, (size,))
        self._point_sets, moments = request.point_sets(job.backend), request.spec.moments
        self._totals = [
            Totals(sums, zeros()),
            *(Totals(zeros(), zeros()) for _ in (moments.hermites if moments else ())),
        ]
        self._outside: Array | None = None
        # Dividing a point set is tried at most once.
        self._undivided = {point_set.sign: request.method == "auto" for point_set in self._point_sets}

    def _with_images(
        self, job: Job, domain: Domain | None, targets: Targets, add: Callable[[Job, Targets], None]
    ) -> None:
        if domain is None:
            add(job, targets)
            return
        weight = math.log2(sum(point_set.weight for point_set in self._point_sets))
        add_images(job, domain, weight, targets, self._outside, self._totals, add)

    def _add_pairs(self, job: Job, point_set: PointSet, targets: Targets, choice: Choice, report: Report) -> None:
        while product := choice.pairs.product:
            left = add_products(job, product, point_set, targets, self._totals, stretch(report, 0, 0.9))
            if len(left) == 0:
                return
            targets, report = targets.subset(left), stretch(report, 0.9, 1)
            choice = choose(job, point_set, targets, targets.size, self._request.method, False, product.format)
        if choice.pairs.method.prune and (merged := merge_ties(job, point_set, choice.pairs.total)):
            point_set, choice = merged, choose(job, merged, targets, targets.size, "pruned", first=False)
        if choice.pairs.method.bricks:
            left = add_bricks(job, choice.pairs.method, point_set, targets, self._totals, stretch(report, 0, 0.9))
            if len(left) == 0:
                return
            targets, report = targets.subset(left), stretch(report, 0.9, 1)
            targets.within = None
            choice = choose(job, point_set, targets, targets.size, "pruned", first=False)
        if choice.pairs.method.sweeps:
            add_sweep(job, point_set, targets, self._totals, report)
        elif choice.pairs.method.winnows:
            add_winnowed(job, choice.pairs.total, point_set, targets, self._totals[0], report)
        else:
            add_pairs(job, choice.pairs.method, point_set, targets, self._totals, report)

    def _alone(self, job: Job, point_set: PointSet, targets: Targets, choice: Choice) -> list[Totals]:
        """Totals of their own for another job on this batch."""
        other, zeros = copy.copy(self), partial(job.backend.zeros, (len(self._totals[0].sums),))
        other._totals = [Totals(zeros(), zeros()) for _ in self._totals]
        other._add_stages(job, point_set, targets, choice, lambda done: None)
        return other._totals

    def _regrouped(
        self, job: Job, point_set: PointSet, targets: Targets, choice: Choice, stage: int
    ) -> list[tuple[Job, PointSet, Choice]]:
        """Other point sets with the same sums, each with its job and plan, if they should beat the `choice`."""
        request = self._request
        # Fewer points spare only a part of a stage, and none of its start.
        spared = choice.nanoseconds / 2 - rates(job).stage
        if choice.stage and stage == 1 and (merged := merge_ties(job, point_set, spared)):
            return [(job, merged, choose(job, merged, targets, targets.size, request.method, True))]
        # A first stage is priced for all the batches.
        batches = request.locations.n / targets.size if stage == 1 else 1
        if not (
            self._undivided[point_set.sign] and (limit := worth_dividing(job, point_set, targets, choice, batches))
        ):
            return []
        self._undivided[point_set.sign] = False
        return divided(job, point_set, targets, choice, limit)

    def _add_stages(
        self, job: Job, point_set: PointSet, targets: Targets, choice: Choice, report: Report, stage: int = 1
    ) -> None:
        """Strips, a mixture or lattices for as long as they pay, each on what the last one left, and then pairs."""
        lattice, method = choice.stage, self._request.method
        if parts := self._regrouped(job, point_set, targets, choice, stage):
            for k, (own, part, plan) in enumerate(parts):
                self._add_stages(own, part, targets, plan, stretch(report, k / len(parts), (k + 1) / len(parts)), stage)
            return
        if lattice is None and job.walls is None:
            self._add_pairs(job, point_set, targets, choice, report)
            return
        rims: list[Rim] = []
        if lattice is not None:
            call = job, lattice, point_set, targets, self._totals, stretch(report, 0, 0.7)
            if isinstance(lattice, MixtureMethod):
                failures = add_mixture(*call, self._alone)
            else:
                failures = add_strips(*call) if isinstance(lattice, StripMethod) else add_lattice(*call, rims)
            if len(failures) == 0:
                return
            stalled = stage > 1 and len(failures) > (1 - tuning.LEAST_CERTIFIED) * targets.size
            if stalled and job.spec.slopes and job.slope_margin < tuning.SLOPE_MARGINS[1]:
                job, stalled = job._replace(slope_margin=tuning.SLOPE_MARGINS[1]), False
            method = "pruned" if stalled or stage == tuning.MOST_LATTICES else "auto"
            targets, report = targets.subset(failures), stretch(report, 0.7, 1)

        def add_rest(job: Job, left: Targets) -> None:
            if lattice is None and left is targets:
                self._add_stages(job, point_set, left, choice, report, stage + 1)
            else:
                self._add_later(job, point_set, left, lattice and lattice.window, method, report, stage + 1, *rims)

        self._with_images(job, job.walls, targets, add_rest)

    def _add_later(
        self,
        job: Job,
        points: PointSet,
        targets: Targets,
        window: Window | None,
        method: str,
        report: Report,
        stage: int = 1,
        *rims: Rim,
    ) -> None:
        """Plan again for targets that are left, after culling the points in the `window` if there is one."""
        if window is not None and worth_culling(job, points.n, targets.size):
            job, points = cull(job, points, window, targets, *rims)
        if points.n:
            choice = choose(job, points, targets, targets.size, method, first=False)
            self._add_stages(job, points, targets, choice, report, stage)

    def _whole_window(self, job: Job) -> Window | None:
        """Around all the points, if they can be culled for targets that another request's lattice has left."""
        if not job.spec.fits_lattice or job.points.d > LATTICE_DIMENSIONS or self._request.domain is not None:
            return None
        origin = job.whitening.origin
        return Window(*map(tuple, (origin, *whitened_box(job, job.points.box, origin))))

    def _add_point_sets(self, report: Report, job: Job, targets: Targets) -> None:
        request, done = self._request, 0.0
        if job.whitening.reach > (limit := tilted_limit(job.whitening, job.budget.tolerance)):
            _refuse_far_locations(job, targets, limit)
        if job.has_images:
            report = stretch(report, 0.7 * bool(job.image), 0.7)
        for point_set in self._point_sets:
            share = point_set.n / request.points.n
            report_share, done = stretch(report, done, done + share), done + share
            if not request.first:
                self._add_later(job, point_set, targets, self._whole_window(job), request.method, report_share)
                continue
            choice = self._lattices.get(point_set.sign)
            if choice is None or (job.image and request.method == "auto" and is_brief(job, point_set.n, targets.size)):
                m = targets.size if job.image else request.locations.n
                choice = choose(job, point_set, targets, m, request.method, first=True)
            # A sparse lattice holds only the pages that these targets need, and a mixture keeps no lattices.
            if choice.stage and not (getattr(choice.stage, "pages", None) or isinstance(choice.stage, MixtureMethod)):
                self._lattices[point_set.sign] = choice
            self._add_stages(job, point_set, targets, choice, report_share)

    def totals(self, targets: Targets, report: Report) -> list[Totals]:
        request, job, backend = self._request, self._job, self._job.backend
        if self._point_sets:
            if request.domain is not None:
                targets, self._outside = fold_targets(job, request.domain, targets)
            self._with_images(
                job, request.domain if job.has_images else None, targets, partial(self._add_point_sets, report)
            )
        if self._outside is None and request.log2_factors is None:
            return self._totals
        rows = slice(job.start, job.start + targets.size)
        factors = 0.0 if request.log2_factors is None else backend.array(request.log2_factors[rows])
        scales = factors if self._outside is None else backend.xp.where(self._outside, -np.inf, factors)
        return [Totals(sums, backend.upload(backend.array(shifts) - scales)) for sums, shifts in self._totals]


def _finish_moment(
    request: Request, backend: Backend, x: Buffer | None, moment: Totals, scale: float, plain: Totals
) -> Buffer:
    if not request.log:
        backend.finish(*moment, x, request.log2_scale + scale, LEAST_DENSITY, False)
        return moment.sums
    sums, shifts = map(backend.array, moment)
    with np.errstate(all="ignore"):
        sums /= backend.array(plain.sums)
        shifts -= backend.array(plain.shifts)
    ratios = backend.upload(sums)
    backend.finish(ratios, backend.upload(shifts), None, scale, 0.0, False)
    return ratios


def sum_batches(request: Request, backend: Backend, sink: Sink, report: Report) -> None:
    """`kernel_sum`, for a request without a payload."""
    m, moments = request.locations.n, request.spec.moments
    # Once a point set is on a lattice, later batches and images read the same one.
    job, lattices = request.job(backend), dict[int, Choice]()
    for start, targets in request.batches(backend):
        stop = start + targets.size
        batch = _Batch(request, job._replace(start=start), targets.size, sink.workspace(backend, start, stop), lattices)
        plain, *others = batch.totals(targets, stretch(report, start / m, stop / m))
        x, scales = None if targets.grid else targets.x(), moments.log2_scales.tolist() if moments else ()
        results = [_finish_moment(request, backend, x, *each, plain) for each in zip(others, scales, strict=True)]
        backend.finish(*plain, x, request.log2_scale, LEAST_DENSITY, request.log)
        if (
            results
            and request.log
            and (backend.xp is not np or backend.box(plain.sums.reshape(targets.size, 1)) is None)
        ):
            defined = backend.xp.isfinite(backend.array(plain.sums))
            results = [backend.upload(backend.xp.where(defined, backend.array(each), np.nan)) for each in results]
        sink.commit(backend, start, plain.sums, *results)
        # In many dimensions, the locations are the largest thing that a batch holds.
        del x, targets
