"""Splits the product method's work into tasks for the CPU's threads."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.cpu import pool, products, scratch
from gpukde.backend.cpu.host import NO_ROWS, Host, read_only
from gpukde.backend.cpu.lowering import GROUP_BYTES
from gpukde.backend.cpu.product_tiles import HAS_INT8, HAS_INT16, ROWS
from gpukde.backend.products import (
    CARRIED_RUN,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    Format,
    Locations,
    Packed,
    Refinement,
    Sources,
)
from gpukde.backend.records import Report

# A task takes so many targets, which share each block of sources while that is in a core's own cache.
_TASK_TARGETS, _BLOCK_BYTES, _BLOCK_ROWS = 256, 1 << 20, 1536
# So many numbers of the sources go to all the tasks before the next do. They fit the shared cache.
_SLAB_NUMBERS = 1 << 22


def _lanes(format: Format) -> int:
    return GROUP_BYTES // np.dtype(format.real).itemsize


def _roundings(format: Format, d: int) -> NDArray:
    """For each axis, the relative error that its product gathers on the way into an exponent."""
    axis, run = np.arange(d + -d % 16), products.RUN
    if not format.sums:
        # Integers add up exactly. Their sum is converted, and multiplied by a step.
        return np.full(len(axis), 2.01 * 2.0**-24)
    left = np.minimum(d - axis // run * run, run) - axis % run
    later = np.minimum((d - 1) // run - axis // run, products.RUNS - 1 - axis // run % products.RUNS)
    return (left + later + 2) * (np.finfo(format.real).eps / 2).item() + d / run * 2.0**-53


def _tile(format: Format, dtype: str, rows: int = ROWS) -> NDArray:
    return scratch.allocate(rows * _lanes(format) * np.dtype(dtype).itemsize).view(dtype).reshape(rows, -1)


@cache
def _every_half(ieee: bool) -> NDArray:
    codes = np.arange(1 << 16, dtype=np.uint32)
    return codes.astype(np.uint16).view(np.float16).astype(np.float32) if ieee else (codes << 16).view(np.float32)


def _block(sources: Sources) -> int:
    return max(min(_BLOCK_BYTES // sources.packed.digits[0].nbytes, _BLOCK_ROWS) // ROWS, 1) * ROWS


def _report_slab(report: Report, slab: int, slabs: int, done: float) -> None:
    report((slab + done) / slabs)


class CpuProducts(Host):
    formats = (INT8,) * HAS_INT8 + (INT16,) * HAS_INT16 + (FLOAT32, FLOAT64)

    def from_halves(self, halves: NDArray) -> NDArray:
        """Float32 from float16, or from int16 that holds the bits of bfloat16. NumPy takes several times as long."""
        codes, out = read_only(np.ascontiguousarray(halves).view(np.uint16)), self.empty(halves.shape, np.float32)
        self.split(partial(products.look_up, _every_half(halves.dtype == np.float16), codes, out), out.size, 0.5)
        return out

    def pack_rows(self, x: NDArray, rows: NDArray | None, axes: NDArray, format: Format) -> tuple[Packed, NDArray]:
        d, word = x.shape[1], np.dtype(format.dtype if format.sums else np.int32)
        count = -(-d * format.itemsize // word.itemsize)
        if rows is None:
            words = self.empty((-(-len(x) // _lanes(format)), count + 1, _lanes(format)), word)
        else:
            words = self.empty((len(rows) + -len(rows) % ROWS, count, 1), word)
        size = len(words) * words.shape[2]
        packed, measures = (
            Packed(format, words.view(format.dtype), self.empty((size,), format.real)),
            self.empty((3, size)),
        )
        inputs = read_only(x), NO_ROWS if rows is None else rows, axes, _roundings(format, d)
        self.split(lambda *span: products.pack(*inputs, packed.digits, words, packed.steps, measures, *span), size, d)
        return packed, measures

    def _over_blocks(self, work: Callable[..., None], sources: Sources, state: NDArray, report: Report) -> None:
        """Run `work(part, first, last, start, stop)` over all sources and targets."""
        (parts, _, m), size, lanes = state.shape, len(sources.biases), _lanes(sources.packed.format)
        step = min(_TASK_TARGETS, -(-m * parts // (4 * self.threads * lanes)) * lanes)
        slabs = -(-size * sources.x.shape[1] // (_SLAB_NUMBERS * parts))
        edges = [size // ROWS * k // (slabs * parts) * ROWS for k in range(slabs * parts + 1)]
        spans = [(start, min(start + step, m)) for start in range(0, m, step)]
        for slab in range(slabs):
            tasks = [(part, *edges[slab * parts + part :][:2], *span) for part in range(parts) for span in spans]
            pool.run(lambda task: work(*task), tasks, self.threads, partial(_report_slab, report, slab, slabs))

    def sum_products(
        self,
        sources: Sources,
        targets: Locations,
        carries: tuple[NDArray, NDArray] | None,
        state: NDArray,
        report: Report,
    ) -> None:
        (format, digits, _), panels, k = sources.packed, targets.packed.digits, carries[0].shape[1] if carries else 0
        inputs = (digits, sources.rows, sources.biases, sources.doubts), (panels, targets.own)
        block, values = CARRIED_RUN if k else _block(sources), self.zeros((k + -k % ROWS, len(digits)), format.real)
        carried = self.zeros((len(state), len(panels), len(values), _lanes(format)), format.real)
        if carries:
            values[:k, : len(sources.rows)] = carries[0].T

        def work(part: int, *spans: int) -> None:
            kept = _tile(format, format.real, block + 1 if k else 1)[None]
            workspace = _tile(format, format.real), _tile(format, "float64"), kept
            products.sum_products(*inputs, *workspace, values, block, *spans, state[part], carried[part])

        self._over_blocks(work, sources, state, report)
        for part in carried if carries else ():
            carries[1][:] += part[:, :k].transpose(0, 2, 1).reshape(-1, k)[: state.shape[2]]  # type: ignore[index]

    def filter_products(
        self, sources: Sources, targets: Locations, refinement: Refinement, state: NDArray, report: Report
    ) -> None:
        (format, digits, steps), block = sources.packed, _block(sources)
        # Within this range, a square that overflows or underflows before it is scaled makes no difference.
        uniform = bool(1 <= (scales := refinement.scales[0]).min() == scales.max() < 2.0**100)
        inputs = (
            (digits, steps, sources.biases, (read_only(sources.x), sources.rows, sources.log2_weights)),
            (*targets.packed[1:], read_only(targets.y), targets.offsets, targets.own),
            (*refinement[:3], read_only(refinement.values), read_only(refinement.origins), refinement.axes, uniform),
        )

        def work(part: int, *spans: int) -> None:
            workspace = _tile(format, "float32"), _tile(format, "float32", block), _tile(format, "int32", block)
            products.filter_products(*inputs, *workspace, block, *spans, state[part], refinement.moments[part])

        self._over_blocks(work, sources, state, report)
