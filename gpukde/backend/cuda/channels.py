"""Launches the kernels that work on channels."""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.channels import ChannelCertificate, Channels
from gpukde.backend.constants import BLOCK_WARPS, THREAD_OUTPUTS, TILE, WARP_TARGETS
from gpukde.backend.cuda.lattice import CudaLattice
from gpukde.backend.cuda.source import WARP, Program
from gpukde.backend.records import Band, Buffer, Details, Mesh, Report, Tiles

_COLUMNS, _LATTICE, _PAIRS = map(Program, ("channels.cu", "channel_lattice.cu", "channel_pairs.cu"))
_BLOCK = BLOCK_WARPS * WARP
# A launch of the pair loop has at least so many warps for each multiprocessor.
_LEAST_WARPS = 16


def _warps(width: int) -> int:
    """How many it takes to give each channel a lane."""
    return -(-width // WARP)


class CudaChannels(CudaLattice):
    _float64_work: float

    def survey_columns(self, x: Buffer, w: Buffer, scales: Buffer, tallies: Buffer) -> None:
        parts, _, k = tallies.shape
        self.launch(_COLUMNS, "kde_survey_columns", parts * k, x, *x.shape, w, k, scales, parts, tallies)

    def pack_channels(self, w: Buffer, rows: Buffer, columns: NDArray, scales: NDArray, values: Buffer) -> Channels:
        shape = -(-len(rows) // TILE), len(columns)
        channels = Channels(self.empty(shape, np.int64), self.empty(shape, np.int32), values)
        inputs = w, w.shape[1], rows, len(rows), self.upload(columns), self.upload(scales), len(columns)
        self.launch(_COLUMNS, "kde_pack_channels", math.prod(shape), *inputs, *channels, self.zeros((1,), np.int32))
        return channels

    def spread_channels(
        self, x: Buffer, channels: Channels, mesh: Mesh, taps: NDArray, lattice: Buffer, spare: Buffer
    ) -> None:
        width, (layout, weights) = channels.masks.shape[1], self._mesh(mesh, taps)
        inputs = x, *x.shape, layout, mesh.guard, weights, len(taps), *channels, width
        self.launch(
            _LATTICE, "kde_spread_channels", len(x) * _warps(width) * WARP, *inputs, self.clear(lattice), block=_BLOCK
        )

    def band_channels(self, lattice: Buffer, band: Band, out: Buffer) -> None:
        outer, _, inner = lattice.shape
        threads = outer * -(-band.outputs // THREAD_OUTPUTS) * inner
        inputs = lattice, *lattice.shape, band.blocks, band.matrix, band.outputs
        self.launch(_LATTICE, "kde_band_channels", threads, *inputs, out)

    def gather_channels(
        self,
        at: tuple[Buffer, Mesh, NDArray] | None,
        value: Buffer,
        upper: Buffer,
        certificate: ChannelCertificate,
        rows: Buffer | None,
        sums: Buffer,
    ) -> None:
        width = sums.shape[1]
        common = value, upper, width, *certificate, rows, sums
        if at is None:
            self.launch(_LATTICE, "kde_read_channels", value.size, len(value), *common)
            return
        x, mesh, taps = at
        inputs = x, *x.shape, *self._mesh(mesh, taps), len(taps)
        self.launch(_LATTICE, "kde_gather_channels", len(x) * _warps(width) * WARP, *inputs, *common, block=_BLOCK)

    def pair_channels(
        self,
        sources: Tiles,
        boxes: Buffer | None,
        details: Details,
        shift: float,
        targets: Tiles,
        channels: Channels,
        weights: Buffer,
        certificate: ChannelCertificate,
        rows: Buffer | None,
        sums: Buffer,
        report: Report,
    ) -> None:
        m, d, tiles, width = targets.size, targets.exact.shape[1], len(sources.exact), len(weights)
        exact = sources.exact, sources.low, targets.exact, targets.low, d, tiles
        kernel = *details.profile, details.source_scales, details.scale_ranges, shift
        inputs = *exact, *kernel, boxes, 0 if boxes is None else len(boxes), *channels, weights, width, *certificate
        work = sources.size * (2 * d + 30) + 2 * len(channels.values)
        warps = int(self._float64_work / (work * WARP_TARGETS))
        step = max(warps, _LEAST_WARPS * self._runtime.processors) * WARP_TARGETS
        for start in range(0, m, step):
            if start:
                self.synchronize()
                report(start / m)
            groups = -(-min(step, m - start) // WARP_TARGETS)
            scratch = self.zeros((groups, WARP_TARGETS + 1, width))
            span = start, min(start + step, m)
            self.launch(_PAIRS, "kde_pair_channels", groups * WARP, *inputs, *span, scratch, rows, sums, block=_BLOCK)

    def finish_channels(
        self,
        sums: Buffer,
        negatives: NDArray,
        factors: NDArray,
        least: float,
        log: bool,
        x: Buffer | None,
        outside: Buffer | None,
        rows: Buffer | None,
        results: Buffer,
    ) -> tuple[Buffer, NDArray]:
        columns = len(factors)
        failures, counts = self.empty((len(sums),), np.int32), self.zeros((columns + 1,), np.int32)
        inputs = sums, *sums.shape, self.upload(negatives), self.upload(factors), columns, least, log
        places = x, 0 if x is None else x.shape[1], outside, rows
        self.launch(_COLUMNS, "kde_finish_channels", len(sums) * WARP, *inputs, *places, results, failures, counts)
        found = self.download(counts)
        return failures[: int(found[-1])], found[:-1]
