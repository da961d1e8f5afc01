"""Launches the kernels of the product method."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.cuda.device import Launches
from gpukde.backend.cuda.source import BLOCK, PRODUCTS, STRIP, WARP
from gpukde.backend.products import FLOAT16, INT24, Format, Locations, Packed, Refinement, Sources
from gpukde.backend.records import Buffer, Report

# Packed rows come in multiples of this, which is what the four warps of a filter's block take of either side.
_ROWS = 128
# Cards before this compute capability lack the matrix instructions.
_LEAST_CAPABILITY = 75
# A launch takes a window of the sources, whose packed bytes should fit the L2 cache, and has at most so many pairs.
_WINDOW_BYTES, _WINDOW_PAIRS = 1 << 24, 1 << 30
# For each multiprocessor, float32 multiplications that take about half a second: no launch may need more.
_LONGEST_LAUNCH = 1e11


def _raw(x: Buffer) -> tuple[Buffer | None, Buffer | None]:
    return (x, None) if x.dtype == np.float32 else (None, x)


def _threads(side: int, m: int, sources: int) -> int:
    return -(-m // (2 * side)) * -(-sources // STRIP) * BLOCK


class CudaProducts(Launches):
    @property
    def formats(self) -> tuple[Format, ...]:
        return (FLOAT16, INT24) if self._gpu.runtime.capability >= _LEAST_CAPABILITY else ()

    def pack_rows(self, x: Buffer, rows: Buffer | None, axes: NDArray, format: Format) -> tuple[Packed, Buffer]:
        count, d = len(x if rows is None else rows), x.shape[1]
        size, steps = count + -count % _ROWS, -(-d * np.dtype(format.dtype).itemsize // 32)
        words = self._gpu.empty((size // 16, steps, format.digits, WARP, 4), np.int32)
        packed, measures = Packed(format, words, self._gpu.empty((size,), np.float32)), self._gpu.empty((3, size))
        inputs = *_raw(x), rows, count, size, d, self._gpu.upload(axes), steps, format.digits
        self._gpu.launch(PRODUCTS, "kde_pack_rows", size * WARP, *inputs, words, packed.steps, measures)
        return packed, measures

    def _windows(self, sources: Sources, m: int, pair: float, first: int, report: Report) -> Iterator[tuple[int, int]]:
        """Spans of the sources, which grow from so many at `first`. A `pair` may take so many multiplications."""
        size, start, queued, work = len(sources.biases), 0, 0.0, _LONGEST_LAUNCH * self._gpu.runtime.processors
        most = min(
            _WINDOW_BYTES * size // sources.packed.digits.nbytes,
            int(min(work / pair, _WINDOW_PAIRS, self._gpu.room) / m),
        )
        while start < size:
            stop = min(start + max(min(max(3 * start, first), most) // _ROWS, 1) * _ROWS, size)
            yield start, stop
            queued, start = queued + (stop - start) * m * pair, stop
            if queued > work:
                # Ctrl-C and the progress bar are not left behind a long queue.
                self._gpu.synchronize()
                report(start / size)
                queued = 0

    def sum_products(
        self, sources: Sources, targets: Locations, carries: tuple[Buffer, Buffer] | None, state: Buffer, report: Report
    ) -> None:
        assert carries is None
        (_, words, steps), m, rows = sources.packed, state.shape[2], sources.rows
        inputs, by_target = (
            (words, steps, sources.biases, sources.doubts, rows, len(rows)),
            (*targets.packed[1:], targets.own, m),
        )
        for start, stop in self._windows(sources, m, sources.x.shape[1] + 32, len(steps), report):
            threads = _threads(32, m, stop - start)
            self._gpu.launch(
                PRODUCTS, "kde_sum_products", threads, *inputs, start, stop, *by_target, words.shape[1], state
            )

    def filter_products(
        self, sources: Sources, targets: Locations, refinement: Refinement, state: Buffer, report: Report
    ) -> None:
        (_, words, steps), (parts, _, m), d = sources.packed, state.shape, sources.x.shape[1]
        limits, (scales, bits, order, values, origins, axes, moments) = (
            self._gpu.empty((len(targets.packed.steps),), np.float32),
            refinement,
        )
        features = order, *_raw(values), origins, axes, origins.shape[1]
        exact = (
            *_raw(sources.x),
            sources.rows,
            sources.log2_weights,
            targets.y,
            targets.own,
            m,
            d,
            scales,
            bits,
            *features,
        )
        # At worst, every pair passes.
        pair = (3 * d + 6 * bool(order) * origins.shape[1] + 200) * self._gpu.runtime.float64_ratio
        for start, stop in self._windows(sources, m, pair, 0, report):
            marks = self._gpu.empty((m, (stop - start) // 32), np.int32)
            self._gpu.launch(
                PRODUCTS, "kde_find_limits", len(limits), state, parts, m, len(limits), targets.offsets, limits
            )
            inputs = words, steps, sources.biases, start, stop, *targets.packed[1:], limits, m, words.shape[1]
            self._gpu.launch(PRODUCTS, "kde_mark", _threads(64, m, stop - start), *inputs, marks)
            self._gpu.launch(
                PRODUCTS, "kde_refine", parts * m * WARP, marks, marks.shape[1], start, *exact, parts, state, moments
            )
