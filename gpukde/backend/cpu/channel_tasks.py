"""Splits the operations on channels into tasks for the CPU kernels."""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.channels import ChannelCertificate, Channels, SparseColumns
from gpukde.backend.constants import CHANNEL_LANES, TILE
from gpukde.backend.cpu import channel_lattice, channel_pairs, channel_rows, pool
from gpukde.backend.cpu.host import NO_LOCATIONS, NO_ROWS, Host, read_only
from gpukde.backend.cpu.lattice_tasks import CpuLattice
from gpukde.backend.cpu.lowering import GROUP_BYTES
from gpukde.backend.records import Band, Details, Mesh, Report, Tiles

_NO_MARKS, _NO_BOXES = np.empty(0, np.uint8), np.empty((0, 0))


def _lanes(width: int) -> tuple[int, ...]:
    """The widest vector that divides so many numbers."""
    return (0,) * (CHANNEL_LANES if width % (GROUP_BYTES // 8) else GROUP_BYTES // 8)


def _any_in_stencil(marks: NDArray, sizes: tuple[int, ...], order: int) -> NDArray:
    """For each node, whether the stencil that starts there holds a marked one."""
    for axis in range(len(sizes)):
        stride, covered = math.prod(sizes[axis + 1 :]), 1
        while covered < order:
            step = min(covered, order - covered)
            marks[: -step * stride] |= marks[step * stride :]
            covered += step
    return marks


class CpuChannels(Host):
    def survey(self, x: NDArray, w: NDArray, scales: NDArray, tallies: NDArray) -> None:
        add, n, parts = partial(channel_rows.survey_dense, read_only(x), read_only(w), scales), len(x), len(tallies)
        pool.run(lambda k: add(n * k // parts, n * (k + 1) // parts, tallies[k]), range(parts), self.threads)

    def survey_sparse(self, w: SparseColumns, good: NDArray | None, scales: NDArray, tallies: NDArray) -> None:
        """As `survey`, for one part. `good` marks the rows that count."""
        add = partial(channel_rows.survey_sparse, *w, _NO_MARKS if good is None else good, scales, tallies)
        self.split(add, len(scales), 50 + 3 * len(w.rows) / len(scales))

    def _no_channels(self, n: int, width: int, values: NDArray) -> Channels:
        shape = -(-n // TILE), width
        return Channels(self.zeros(shape, np.int64), self.empty(shape, np.int32), values)

    def pack(self, w: NDArray, rows: NDArray, columns: NDArray, scales: NDArray, values: NDArray) -> Channels:
        channels, inputs = self._no_channels(len(rows), len(columns), values), (read_only(w), rows, columns, scales)
        self.split(partial(channel_rows.mask_dense, *inputs, channels.masks), len(channels.masks), TILE * len(columns))
        channel_rows.count_entries(channels.masks, channels.offsets)
        self.split(partial(channel_rows.fill_dense, *inputs, tuple(channels)), len(channels.masks), TILE * len(columns))
        return channels

    def pack_sparse(
        self, w: SparseColumns, places: NDArray, n: int, columns: NDArray, scales: NDArray, values: NDArray
    ) -> Channels:
        """As `pack`. `places` has each row's place among the `n` in the tiles, or -1."""
        channels, nanoseconds = self._no_channels(n, len(columns), values), 10 + 3 * len(values) / len(columns)
        pack = partial(channel_rows.pack_sparse, tuple(w), places, columns, scales, tuple(channels))
        # Eight masks share a cache line, so they belong to one task.
        spans = self._spans(len(columns), nanoseconds, CHANNEL_LANES)
        pool.run(lambda span: pack(False, *span), spans, self.threads)
        channel_rows.count_entries(channels.masks, channels.offsets)
        pool.run(lambda span: pack(True, *span), spans, self.threads)
        return channels

    def spread(
        self, x: NDArray, channels: Channels, mesh: Mesh, taps: NDArray, lattice: NDArray, spare: NDArray
    ) -> None:
        # One channel's lattice fits a cache, and only its own points touch it.
        (nodes, width), apart = lattice.shape, spare.reshape(lattice.shape[::-1])

        def work(first: int, last: int) -> None:
            points, weights, alone = self.empty(x.shape), self.empty((len(x),)), CpuLattice(threads=1)
            for channel in range(first, last):
                apart[channel].fill(0)
                count = channel_lattice.unpack(read_only(x), tuple(channels), channel, points, weights)
                alone.spread(
                    points[:count], weights[:count], 1.0, mesh, taps, False, None, apart[channel : channel + 1]
                )

        self.split(work, width, nodes / 4 + len(channels.values) / width * len(taps) ** (x.shape[1] - 1))
        self.split(partial(channel_lattice.transpose, apart, lattice), nodes, width / 2)

    def band(self, lattice: NDArray, band: Band, out: NDArray) -> None:
        (outer, _, inner), spans = lattice.shape, np.empty((-(-band.outputs // 4), 3), np.int64)
        channel_lattice.band_spans(band.blocks, band.matrix, spans)
        lanes = _lanes(inner)
        work = partial(channel_lattice.band, lattice, spans, band.matrix, lanes, out)
        self.split(work, outer * inner // len(lanes), 3.0 * (4 + np.maximum(spans[:, 1] - spans[:, 0], 0)).sum())

    def gather(
        self,
        at: tuple[NDArray, Mesh, NDArray] | None,
        value: NDArray,
        upper: NDArray,
        certificate: ChannelCertificate,
        rows: NDArray | None,
        sums: NDArray,
    ) -> None:
        width, rule = sums.shape[1], tuple(certificate)
        outputs = rule, NO_ROWS if rows is None else rows, _lanes(width), sums
        if at is None:
            self.split(partial(channel_lattice.read_nodes, value, upper, *outputs), len(value), width)
            return
        x, mesh, taps = at
        order, marks = len(taps), np.ones(len(value), np.uint8)
        # For few locations, a look at every node would cost more than it saves.
        if len(x) * order ** x.shape[1] > 16 * len(value):
            self.split(
                partial(channel_lattice.mark_doubts, value, upper, rule, _lanes(width), marks), len(value), width
            )
            marks = _any_in_stencil(marks, mesh.sizes, order)
        lines = np.ravel_multi_index(np.indices((order,) * (x.shape[1] - 1) + (1,)), mesh.sizes).ravel()
        inputs = read_only(x), mesh.transform, mesh.sizes, taps, (0,) * order, lines, value, upper, marks
        self.split(partial(channel_lattice.gather, *inputs, *outputs), len(x), 10 + len(lines) * order * width / 30)

    def sum_tiles(
        self,
        sources: Tiles,
        boxes: NDArray | None,
        details: Details,
        shift: float,
        targets: Tiles,
        channels: Channels,
        weights: NDArray,
        certificate: ChannelCertificate,
        rows: NDArray | None,
        sums: NDArray,
        report: Report,
    ) -> None:
        tiles, d = (sources.exact, sources.low, targets.exact, targets.low), targets.exact.shape[1]
        inputs = tiles, _NO_BOXES if boxes is None else boxes, details, shift, tuple(channels), weights
        work = partial(channel_pairs.pairs, *inputs, tuple(certificate), NO_ROWS if rows is None else rows, sums)
        spans = self._spans(targets.size, (sources.size * (d + 6) + len(channels.values)) / 30, channel_pairs.GROUP)
        pool.run(lambda span: work(*span), spans, self.threads, report)

    def finish(
        self,
        sums: NDArray,
        negatives: NDArray,
        factors: NDArray,
        least: float,
        log: bool,
        x: NDArray | None,
        outside: NDArray | None,
        rows: NDArray | None,
        results: NDArray,
    ) -> tuple[NDArray, NDArray]:
        places = NO_LOCATIONS if x is None else read_only(x), _NO_MARKS if outside is None else outside
        inputs = sums, negatives, factors, least, log, *places, NO_ROWS if rows is None else rows, results
        counts: list[NDArray] = []

        def work(start: int, stop: int, failures: NDArray) -> int:
            counts.append(failed := np.zeros(len(factors), np.int64))
            return channel_rows.finish(*inputs, failed, start, stop, failures)

        return self._collect(work, len(sums), len(factors) * (0.5 + 5 * log)), np.sum(counts, axis=0)
