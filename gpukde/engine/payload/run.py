"""Runs a request with a payload: block by block over its columns, and batch by batch over the locations.

A block's channels share one stage. What its certificate leaves is redone for each column: after a lattice by shared
pairs, and last by that column's own request.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.base import Backend
from gpukde.backend.constants import DECAY
from gpukde.backend.records import Budget, Buffer, Report
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.images import add_images
from gpukde.engine.job import Job, Targets, Totals
from gpukde.engine.payload.columns import Block, SparseTable
from gpukde.engine.payload.planner import PayloadChoice, channel_rates, choose_way, image_bits, most_numbers
from gpukde.engine.payload.single import BufferTable, column_request, log2_floors
from gpukde.engine.payload.stages import Allowance, SharedLattice, SharedPairs, Sources, Workspace, in_order
from gpukde.engine.progress import Progress, stretch
from gpukde.engine.request import Request
from gpukde.engine.run import Sink, run


class ColumnSink(Protocol):
    """Where a result of (locations, columns) goes."""

    def column(self, column: int) -> Sink: ...

    def put_block(self, backend: Backend, start: int, column: int, values: Buffer) -> None:
        """Keep (locations, columns) of results, from that location and that column on."""


class _BufferSink:
    """Keeps a few results on the back end."""

    def __init__(self, results: Buffer, rows: Buffer, column: int) -> None:
        self._results, self._rows, self._column = results, rows, column

    def workspace(self, backend: Backend, start: int, stop: int) -> Buffer:
        return backend.zeros((stop - start,))

    def put(self, backend: Backend, start: int, values: Buffer) -> None:
        backend.put_column(self._results, self._rows[start : start + len(values)], self._column, values)

    def commit(self, backend: Backend, start: int, workspace: Buffer) -> None:
        self.put(backend, start, workspace)


class _Visits(NamedTuple):
    """Some locations, and then their images, each with an allowance whose floors are to be added to the channels'."""

    sums: list[tuple[Targets, Allowance]]
    x: Buffer | None
    outside: Buffer | None
    size: int


class _Blocks:
    """Sums blocks of one request's columns, each on a shared stage."""

    def __init__(self, request: Request, backend: Backend, choice: PayloadChoice) -> None:
        assert request.payload is not None and request.log2_columns is not None
        self._request, self._payload, self._choice, self._job = request, request.payload, choice, request.job(backend)
        self._log2_scales, self._log2_floors = request.log2_columns + request.log2_scale, log2_floors(request)
        self._lattice = choice.lattice.method if choice.lattice and choice.way == "lattice" else None
        self._sample_size = tuning.SAMPLE_SIZES[-1 if self._lattice else 0]
        self._sources = Sources(self._job, self._sample_size)
        self._batches: list[tuple[int, Targets, _Visits]] | None = None
        self._workspace = Workspace(backend)

    def _visits(self, targets: Targets, by_lattice: bool) -> _Visits:
        request, job, backend, sums = self._request, self._job, self._job.backend, []
        tolerance, is_read = job.budget.tolerance, by_lattice and self._lattice and not self._lattice.reader
        bits = image_bits(request, tolerance, by_lattice) if request.domain else 0.0
        # What lies beyond the images' reach takes a quarter of this floor, unless the kernel ends.
        lost = -bits - 2 if request.domain and job.summand.profile.family == DECAY else -math.inf

        def note(own: Job, some: Targets) -> None:
            if not is_read and (by_lattice or self._choice.prune):
                at_points = some is targets and job.at_points and some.size == job.points.n
                some = some.subset(self._sources.order) if at_points else in_order(job, some, self._sample_size)
            floor = np.array(own.budget.log2_floor + bits)
            allowance = (own.image.share, floor, -math.inf) if own.image else (0.0, floor, lost)
            sums.append((some, Allowance(own.budget.tolerance, *allowance)))

        job, outside = job._replace(budget=Budget(tolerance, -bits)), None
        if request.domain is None:
            note(job, targets)
        else:
            nothing = Totals(*[backend.zeros((targets.size,))] * 2)
            outside = add_images(job, request.domain, 0.0, targets, [nothing], note)
        marks = None if outside is None else backend.upload(outside.view(np.uint8))
        return _Visits(sums, None if targets.grid else targets.x(), marks, targets.size)

    def _each_batch(self) -> Iterator[tuple[int, Targets, _Visits]]:
        backend, width = self._job.backend, min(self._choice.width, 2 * self._payload.k)
        batches = self._request.batches(backend, max(1, most_numbers(backend) // max(width, tuning.LATTICE_WIDTH)))
        fresh = ((start, targets, self._visits(targets, bool(self._lattice))) for start, targets in batches)
        if self._request.locations.n > most_numbers(backend) // (2 * self._job.points.d + 4):
            return fresh
        self._batches = self._batches or list(fresh)
        return iter(self._batches)

    def _sum(
        self, stage: SharedLattice | SharedPairs, block: Block, visits: _Visits, sums: Buffer, report: Report
    ) -> NDArray:
        """Fill `sums`, and return the factors that turn them into densities."""
        floors, count = self._log2_floors[block.start + block.columns] + block.shifts, len(visits.sums)
        for index, (targets, allowance) in enumerate(visits.sums):
            own = allowance._replace(log2_floors=allowance.log2_floors + floors)
            stage.add(targets, own, sums, stretch(report, index / count, (index + 1) / count))
        scales = self._log2_scales[block.start : block.stop]
        shifts = block.shifts[: len(scales)] + stage.shift
        # The shifts are whole numbers, which are kept apart so that they cost no digits.
        with np.errstate(over="ignore"):
            return (scales - shifts) * math.log(2) if self._request.log else np.exp2(scales / 2) * np.exp2(-shifts / 2)

    def _redo(self, column: int, targets: Targets, rows: Buffer, results: Buffer, place: int) -> None:
        backend, request = self._job.backend, self._request
        own = column_request(request, backend, column)._replace(locations=BufferTable(targets.subset(rows).x()))
        method = "auto" if request.method == "lattice" else request.method
        # Few locations do not make it a small job.
        own = own._replace(method="pruned" if method == "auto" and own.tolerances != request.tolerances else method)
        run(own._replace(rtol=request.tolerances[0], atol=request.tolerances[1]), backend, False, _BufferSink(results, rows, place))

    def add(self, block: Block, sink: ColumnSink, report: Report) -> NDArray:
        """Put the block in the sink. Return which of its columns are still to be summed, as a whole and alone."""
        request, job, backend, sources, choice = self._request, self._job, self._job.backend, self._sources, self._choice
        places = sources.places if isinstance(self._payload.table, SparseTable) else None
        channels = self._payload.channels(backend, block, sources.rows, places, partial(self._workspace.get, "weights"))
        first = SharedLattice(job, sources, block, channels, self._lattice, self._workspace) if self._lattice else None
        m, width, size = request.locations.n, len(block.columns), block.stop - block.start
        alone, lost = ~self._payload.fit[block.start : block.stop], np.zeros(size)

        def finish(sums: Buffer, factors: NDArray, visits: _Visits, rows: Buffer | None) -> tuple[Buffer, NDArray]:
            ends = LEAST_DENSITY, request.log, visits.x, visits.outside, rows, results
            return backend.finish_channels(sums, block.negatives, factors, *ends)

        for start, targets, visits in self._each_batch():
            progress, sums = stretch(report, start / m, (start + targets.size) / m), self._workspace.get("sums", targets.size, width)
            results = sums if size == width else self._workspace.get("results", targets.size, size)
            stage = first or SharedPairs(job, sources, block, channels, choice.prune)
            failures, counts = finish(sums, self._sum(stage, block, visits, sums, progress), visits, None)
            lost += counts
            alone |= lost > tuning.MOST_REDONE * m
            # A column that is NaN for want of weight has nothing to redo.
            live = ~alone & ~np.isnan(self._log2_scales[block.start : block.stop])
            left = np.flatnonzero(counts * live).astype(np.int32)
            if len(left) and first:
                rows, rate = backend.find_failures(results, failures, left), channel_rates(job)
                if len(rows) * choice.row < len(left) * rate.redo + counts[left].sum() * rate.redone / backend.power:
                    # Channels that have nothing left weigh nothing here, so that no tile is visited for them.
                    needy = block._replace(weights=block.weights * np.isin(block.columns, left))
                    pairs, some = SharedPairs(job, sources, needy, channels, True), targets.subset(rows)
                    tails, sums = self._visits(Targets(backend, some.x()), False), backend.empty((len(rows), width))
                    failures, counts = finish(sums, self._sum(pairs, needy, tails, sums, lambda done: None), tails, rows)
                    left = left[counts[left] > 0]
            for place in left.tolist():
                rows = backend.find_failures(results, failures, np.array([place], np.int32))
                self._redo(block.start + place, targets, rows, results, place)
            sink.put_block(backend, start, block.start, results)
            if alone.all():
                break
        return alone


def _add_column(request: Request, backend: Backend, column: int, sink: Sink) -> None:
    assert request.log2_columns is not None
    if not math.isnan(request.log2_columns[column]):
        run(column_request(request, backend, column), backend, False, sink)
        return
    m = request.locations.n
    for start in range(0, m, step := most_numbers(backend)):
        sink.put(backend, start, backend.upload(np.full(min(step, m - start), np.nan)))


def run_payload(request: Request, backend: Backend, show_progress: bool, sink: ColumnSink) -> None:
    """Put each column's densities, or their logs, in the sink. Each is as accurate as that column's own request."""
    payload = request.payload
    assert payload is not None
    if not request.locations.n:
        return
    choice = choose_way(request, backend)
    blocks = None if choice.way == "columns" else _Blocks(request, backend, choice)
    # After a block that gained nothing by sharing, ever more of the next ones do not try.
    start, rest, pause = 0, 0, 0
    with Progress(show_progress) as progress:
        while start < payload.k:
            block = payload.block(start, choice.width, choice.entries)
            report, alone = stretch(progress, start / payload.k, block.stop / payload.k), np.ones(block.stop - start, bool)
            if blocks and not rest:
                alone = blocks.add(block, sink, report)
                rest = pause = 2 * pause + 1 if alone.mean() > tuning.MOST_ALONE else 0
            else:
                rest = max(rest - 1, 0)
            for place in np.flatnonzero(alone).tolist():
                _add_column(request, backend, start + place, sink.column(start + place))
                report((place + 1) / len(alone))
            start = block.stop
