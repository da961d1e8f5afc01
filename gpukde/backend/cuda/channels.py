"""Launches the kernels that work on channels."""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.channels import ChannelCertificate, Channels
from gpukde.backend.constants import BLOCK_WARPS, THREAD_OUTPUTS, TILE, WARP_TARGETS
from gpukde.backend.cuda.device import Launches
from gpukde.backend.cuda.lattice import upload_mesh
from gpukde.backend.cuda.source import WARP, Program
from gpukde.backend.records import Band, Buffer, Details, Mesh, Report, Tiles

_COLUMNS, _LATTICE, _PAIRS = map(Program, ("channels.cu", "channel_lattice.cu", "channel_pairs.cu"))
_BLOCK = BLOCK_WARPS * WARP
# A launch of the pair loop has at least so many warps for each multiprocessor.
_LEAST_WARPS = 16


def _warps(width: int) -> int:
    """How many it takes to give each channel a lane."""
    return -(-width // WARP)


class CudaChannels(Launches):
    def survey(self, x: Buffer, w: Buffer, scales: Buffer, tallies: Buffer) -> None:
        parts, _, k = tallies.shape
        self._gpu.launch(_COLUMNS, "kde_survey_columns", parts * k, x, *x.shape, w, k, scales, parts, tallies)

    def pack(self, w: Buffer, rows: Buffer, columns: NDArray, scales: NDArray, values: Buffer) -> Channels:
        shape = -(-len(rows) // TILE), len(columns)
        channels = Channels(self._gpu.empty(shape, np.int64), self._gpu.empty(shape, np.int32), values)
        inputs = w, w.shape[1], rows, len(rows), self._gpu.upload(columns), self._gpu.upload(scales), len(columns)
        self._gpu.launch(
            _COLUMNS, "kde_pack_channels", math.prod(shape), *inputs, *channels, self._gpu.zeros((1,), np.int32)
        )
        return channels

    def spread(self, x: Buffer, channels: Channels, mesh: Mesh, taps: NDArray, lattice: Buffer, spare: Buffer) -> None:
        width, (layout, weights) = channels.masks.shape[1], upload_mesh(self._gpu, mesh, taps)
        inputs = x, *x.shape, layout, mesh.guard, weights, len(taps), *channels, width
        self._gpu.launch(
            _LATTICE,
            "kde_spread_channels",
            len(x) * _warps(width) * WARP,
            *inputs,
            self._gpu.clear(lattice),
            block=_BLOCK,
        )

    def band(self, lattice: Buffer, band: Band, out: Buffer) -> None:
        outer, _, inner = lattice.shape
        threads = outer * -(-band.outputs // THREAD_OUTPUTS) * inner
        inputs = lattice, *lattice.shape, band.blocks, band.matrix, band.outputs
        self._gpu.launch(_LATTICE, "kde_band_channels", threads, *inputs, out)

    def gather(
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
            self._gpu.launch(_LATTICE, "kde_read_channels", value.size, len(value), *common)
            return
        x, mesh, taps = at
        inputs = x, *x.shape, *upload_mesh(self._gpu, mesh, taps), len(taps)
        self._gpu.launch(_LATTICE, "kde_gather_channels", len(x) * _warps(width) * WARP, *inputs, *common, block=_BLOCK)

    def sum_tiles(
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
        warps = int(self._gpu.float64_work / (work * WARP_TARGETS))
        step = max(warps, _LEAST_WARPS * self._gpu.runtime.processors) * WARP_TARGETS
        for start in range(0, m, step):
            if start:
                self._gpu.synchronize()
                report(start / m)
            groups = -(-min(step, m - start) // WARP_TARGETS)
            scratch = self._gpu.zeros((groups, WARP_TARGETS + 1, width))
            span = start, min(start + step, m)
            self._gpu.launch(
                _PAIRS, "kde_pair_channels", groups * WARP, *inputs, *span, scratch, rows, sums, block=_BLOCK
            )

    def finish(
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
        failures, counts = self._gpu.empty((len(sums),), np.int32), self._gpu.zeros((columns + 1,), np.int32)
        inputs = sums, *sums.shape, self._gpu.upload(negatives), self._gpu.upload(factors), columns, least, log
        places = x, 0 if x is None else x.shape[1], outside, rows
        self._gpu.launch(_COLUMNS, "kde_finish_channels", len(sums) * WARP, *inputs, *places, results, failures, counts)
        found = self._gpu.download(counts)
        return failures[: int(found[-1])], found[:-1]
