"""Runs a request with a payload: block by block over its columns, and batch by batch over the locations.

A block's channels share one stage. What its certificate leaves is redone for each column: after a lattice by shared
pairs, and last by that column's own request.
"""

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.channels import Channels
from gpukde.backend.constants import DECAY
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Budget, Buffer, Report
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.boundaries.images import add_images, fold_targets
from gpukde.engine.job import Job, Targets, Totals
from gpukde.engine.pairs.tiles import spatial_order
from gpukde.engine.payload.columns import Block, Payload
from gpukde.engine.payload.single import BufferTable, column_request, log2_floors
from gpukde.engine.payload.stages import Allowance, SharedLattice, SharedPairs, Sources, Workspace
from gpukde.engine.planner.payload_choice import Sharing, choose_sharing
from gpukde.engine.planner.payload_costs import channel_rates, image_bits, most_numbers
from gpukde.engine.products.sums import SharedProduct
from gpukde.engine.progress import silent, stretch
from gpukde.engine.request import Request
from gpukde.engine.run import sum_batches
from gpukde.engine.sinks import ColumnSink, Listener, Sink

Stage = SharedLattice | SharedPairs | SharedProduct


class _Locations(NamedTuple):
    """Targets, made ready for every block. `visits` holds them, in order and inside any walls, and then their images.

    The floors of those allowances are the log2 of their shares of a channel's floor.
    """

    targets: Targets
    visits: list[tuple[Targets, Allowance]]
    outside: Buffer | None


class _Blocks:
    """Sums blocks of one request's columns, each on a shared stage."""

    def __init__(self, request: Request, payload: Payload, backend: Backend, way: Sharing) -> None:
        self._request, self._payload, self._backend, self._way = request, payload, backend, way
        self._job, self._workspace = request.job(backend), Workspace(backend)
        self._log2_scales, self._log2_floors = payload.log2_scales + request.log2_scale, log2_floors(request, payload)
        self._batches: list[tuple[int, _Locations]] = []

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self._job, self._way.sample_size)

    def _stage(self, block: Block) -> tuple[Stage, Channels | None]:
        payload, backend, way, room = self._payload, self._backend, self._way, self._workspace
        if way.product:
            return SharedProduct(self._job, self._request.point_sets(backend)[0], payload, block, way.product), None
        places = self._sources.places if payload.is_sparse else None
        channels = payload.channels(backend, block, self._sources.rows, places, partial(room.get, "weights"))
        if way.lattice:
            return SharedLattice(self._job, self._sources, block, channels, way.lattice.method, room), channels
        return SharedPairs(self._job, self._sources, block, channels, way.prune), channels

    def _prepare(self, targets: Targets, by_lattice: bool) -> _Locations:
        request, job, backend, lattice, visits = self._request, self._job, self._backend, self._way.lattice, []
        ordered = lattice.method.reader is not None if lattice and by_lattice else self._way.prune
        domain = request.domain
        inside, outside = (targets, None) if domain is None else fold_targets(job, domain, targets)
        # A lattice adds the images by itself.
        domain = None if by_lattice else domain
        bits = image_bits(request, self._payload, job.budget.tolerance) if domain else 0.0
        # What lies beyond the images' reach takes a quarter of that floor, unless the kernel ends.
        lost = -bits - 2 if domain and job.spec.profile.family == DECAY else -math.inf

        def note(visit: Job, some: Targets) -> None:
            if ordered and some is targets and job.at_points and some.size == job.points.n == job.points.table.n:
                some = some.subset(self._sources.order)
            elif ordered:
                some = some.subset(spatial_order(backend, some.x(), job.whitening, self._way.sample_size))
            share, floor = visit.image.share if visit.image else 0.0, np.array(visit.budget.log2_floor + bits)
            visits.append((some, Allowance(visit.budget.tolerance, share, floor, -math.inf if visit.image else lost)))

        # The images are those that a sum of zero would need, for points of weight 1 and this floor.
        job = job._replace(budget=Budget(job.budget.tolerance, -bits))
        if domain is None:
            note(job, inside)
        else:
            nothing = backend.zeros((targets.size,))
            add_images(job, domain, 0.0, inside, outside, [Totals(nothing, nothing)], note)
        return _Locations(targets, visits, None if outside is None else backend.upload(outside.astype(np.uint8)))

    def _each_batch(self) -> Iterator[tuple[int, _Locations]]:
        most, by_lattice = most_numbers(self._backend), self._way.lattice is not None
        width = max(min(self._way.width, 2 * self._payload.k), tuning.LATTICE_WIDTH)
        batches = self._request.batches(self._backend, max(1, most // width))
        fresh = ((start, self._prepare(targets, by_lattice)) for start, targets in batches)
        if self._request.locations.n > most // (2 * self._job.points.d + 4) // (
            8 if self._request.domain and not by_lattice else 1
        ):
            return fresh
        self._batches = self._batches or list(fresh)
        return iter(self._batches)

    def _sum(
        self,
        stage: Stage,
        at: _Locations,
        sums: Buffer,
        rows: Buffer | None,
        results: Buffer,
        report: Report,
    ) -> tuple[Buffer, NDArray]:
        """Work in `sums`, and finish into those `rows` of the results. Return what `channels.finish` does."""
        block, log, count = stage.block, self._request.log, len(at.visits)
        floors = self._log2_floors[block.start + block.columns] + block.shifts
        for index, (targets, allowance) in enumerate(at.visits):
            allowed = allowance._replace(log2_floors=allowance.log2_floors + floors)
            sums = stage.add(targets, allowed, sums, stretch(report, index / count, (index + 1) / count))
        scales = self._log2_scales[block.start : block.stop]
        # The shifts are whole numbers, which are kept apart so that they cost no digits.
        shifts = block.shifts[: len(scales)] + stage.shift
        with np.errstate(over="ignore"):
            factors = (scales - shifts) * math.log(2) if log else np.exp2(scales / 2) * np.exp2(-shifts / 2)
        places = None if at.targets.grid else at.targets.x(), at.outside, rows
        return self._backend.channels.finish(sums, block.negatives, factors, LEAST_DENSITY, log, *places, results)

    def _redo_together(
        self, block: Block, channels: Channels, left: NDArray, targets: Targets, rows: Buffer, results: Buffer
    ) -> tuple[Buffer, NDArray]:
        # Channels that have nothing left weigh nothing here, so that no tile is visited for them.
        needy = block._replace(weights=block.weights * np.isin(block.columns, left))
        pairs = SharedPairs(self._job, self._sources, needy, channels, True)
        at = self._prepare(Targets(self._backend, targets.subset(rows).x()), False)
        sums = self._backend.empty((len(rows), len(block.columns)))
        return self._sum(pairs, at, sums, rows, results, silent)

    def _redo_alone(self, column: int, targets: Targets, rows: Array, out: Array) -> None:
        """Put one column's own request, at some `rows` of the targets, in those of `out`."""
        request, backend, (rtol, atol) = self._request, self._backend, self._request.tolerances
        alone = column_request(request, self._payload, backend, column)._replace(
            locations=BufferTable(targets.subset(backend.upload(rows)).x()),
            rtol=rtol,
            atol=atol,
            method="auto" if request.method == "lattice" else request.method,
        )

        def patch(span: slice, results: list[Array]) -> None:
            out[rows[span]] = results[0]

        sum_batches(alone, backend, Listener(patch), silent)

    def _failed(self, values: Array, failures: Buffer, columns: NDArray) -> tuple[Array, Array]:
        """The rows that failed in some column, and for each whether it did so in each of these."""
        rows, xp = self._backend.array(failures), self._backend.xp
        return rows, xp.isnan(values[rows[:, None], xp.asarray(columns)])

    def add(self, block: Block, sink: ColumnSink, report: Report) -> NDArray:
        """Put the block in the sink. Return which of its columns are still to be summed, as a whole and alone."""
        payload, backend, way, room = self._payload, self._backend, self._way, self._workspace
        stage, channels = self._stage(block)
        m, width, size = self._request.locations.n, len(block.columns), block.stop - block.start
        alone, failed, rate = ~payload.fit[block.start : block.stop], np.zeros(size), channel_rates(backend)
        # A column that is NaN for want of weight has nothing to redo.
        weighs = ~np.isnan(payload.log2_scales[block.start : block.stop])
        for start, at in self._each_batch():
            targets, progress = at.targets, stretch(report, start / m, (start + at.targets.size) / m)
            sums = room.get("sums", targets.size, width)
            results = sums if size == width else room.get("results", targets.size, size)
            failures, counts = self._sum(stage, at, sums, None, results, progress)
            failed += counts * weighs
            alone |= failed > tuning.MOST_REDONE * m
            if alone.all():
                break
            left = np.flatnonzero(counts * (weighs & ~alone)).astype(np.int32)
            if len(left) and channels and way.tail < math.inf:
                rows, failing = self._failed(backend.array(results), failures, left)
                rows = backend.upload(rows[failing.any(axis=1)])
                if len(rows) * way.tail < len(left) * rate.redo + counts[left].sum() * rate.redone / backend.power:
                    failures, counts = self._redo_together(block, channels, left, targets, rows, results)
                    left = left[counts[left] > 0]
            if len(left):
                rows, failing = self._failed(values := backend.array(results), failures, left)
                for index, place in enumerate(left.tolist()):
                    self._redo_alone(block.start + place, targets, rows[failing[:, index]], values[:, place])
                results = backend.upload(values)
            sink.put_block(backend, start, block.start, results)
        return alone


def _add_column(request: Request, payload: Payload, backend: Backend, column: int, sink: Sink) -> None:
    if not math.isnan(payload.log2_scales[column]):
        sum_batches(column_request(request, payload, backend, column), backend, sink, silent)
        return
    m = request.locations.n
    for start in range(0, m, step := most_numbers(backend)):
        sink.put(backend, start, backend.upload(np.full(min(step, m - start), np.nan)))


def sum_blocks(request: Request, payload: Payload, backend: Backend, sink: ColumnSink, progress: Report) -> None:
    """`kernel_sum`, for a request with a payload. Each column is as accurate as its own request would be."""
    if not request.locations.n:
        return
    way = choose_sharing(request, payload, backend).shared
    blocks = way and _Blocks(request, payload, backend, way)
    # After a block that gained nothing by sharing, ever more of the next ones do not try.
    start, rest, pause = 0, 0, 0
    while start < payload.k:
        block = payload.block(start, way.width if way else 1, most_numbers(backend))
        report = stretch(progress, start / payload.k, block.stop / payload.k)
        if blocks and not rest:
            alone = blocks.add(block, sink, report)
            rest = pause = 2 * pause + 1 if alone.mean() > tuning.MOST_ALONE else 0
        else:
            alone, rest = np.ones(block.stop - start, bool), max(rest - 1, 0)
        for place in np.flatnonzero(alone).tolist():
            _add_column(request, payload, backend, start + place, sink.column(start + place))
            report((place + 1) / len(alone))
        start = block.stop
