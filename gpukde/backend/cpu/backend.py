"""The CPU back end: its passes over rows."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import TILE
from gpukde.backend.cpu import rows, small_groups
from gpukde.backend.cpu.host import NO_LOCATIONS, NO_ROWS, read_only, weights_or_empty
from gpukde.backend.cpu.host_tasks import HostTasks
from gpukde.backend.records import (
    Profile,
    SmallGroups,
)

if TYPE_CHECKING:
    from gpukde.backend.cpu.channel_tasks import CpuChannels
    from gpukde.backend.cpu.lattice_tasks import CpuLattice
    from gpukde.backend.cpu.pair_tasks import CpuPairs
    from gpukde.backend.cpu.product_tasks import CpuProducts
    from gpukde.backend.cpu.strip_tasks import CpuStrips


class CpuBackend(HostTasks):
    @cached_property
    def pairs(self) -> "CpuPairs":
        from gpukde.backend.cpu.pair_tasks import CpuPairs

        return CpuPairs(self.threads)

    @cached_property
    def strips(self) -> "CpuStrips":
        from gpukde.backend.cpu.strip_tasks import CpuStrips

        return CpuStrips(self.threads)

    @cached_property
    def lattice(self) -> "CpuLattice":
        from gpukde.backend.cpu.lattice_tasks import CpuLattice

        return CpuLattice(self.threads)

    @cached_property
    def products(self) -> "CpuProducts":
        from gpukde.backend.cpu.product_tasks import CpuProducts

        return CpuProducts(self.threads)

    @cached_property
    def channels(self) -> "CpuChannels":
        from gpukde.backend.cpu.channel_tasks import CpuChannels

        return CpuChannels(self.threads)

    def box(self, x: NDArray) -> NDArray | None:
        x = read_only(x)

        def work(start: int, stop: int) -> NDArray | None:
            box = np.empty((2, x.shape[1]))
            return box if rows.box(x[start:stop], box) else None

        boxes = self.split(work, len(x), 0.3 * x.shape[1])
        if len(boxes) == 1:
            return boxes[0]
        if any(box is None for box in boxes):
            return None
        return np.array([np.min(boxes, axis=0)[0], np.max(boxes, axis=0)[1]])

    def select(self, x: NDArray, w: NDArray | None, which: int) -> NDArray:
        x, w = read_only(x), weights_or_empty(w)
        return self._collect(lambda *span: rows.select(x, w, which, *span), len(x), x.shape[1])

    def expand(self, axes: Sequence[NDArray], columns: tuple[int, ...], start: int, nodes: NDArray | int) -> NDArray:
        x = self.empty((nodes if isinstance(nodes, int) else len(nodes), len(axes)))

        def work(first: int, last: int) -> None:
            rest = start + (np.arange(first, last) if isinstance(nodes, int) else nodes[first:last].astype(np.int64))
            for axis, column in zip(axes[:0:-1], columns[:0:-1], strict=True):
                slower = rest // len(axis)
                x[first:last, column], rest = axis.take(rest - slower * len(axis)), slower
            x[first:last, columns[0]] = axes[0].take(rest)

        self.split(work, len(x), 3 * len(axes))
        return x

    def weight_sums(self, w: NDArray, scale: float) -> NDArray:
        w = read_only(w)
        return np.array(self.split(lambda start, stop: rows.weight_sums(w[start:stop], scale), len(w), 1.5))

    def outer_sums(
        self, x: NDArray, w: NDArray | None, centre: NDArray, scale: NDArray, weight_scale: float
    ) -> NDArray:
        x, w, (n, d) = read_only(x), weights_or_empty(w), x.shape
        out = np.zeros((d + 1, d + 1))

        def add(start: int, stop: int, out: NDArray, first: int, last: int) -> None:
            room = np.zeros((d + 2, rows.OUTER_ROWS))
            rows.outer_sums(x[start:stop], w[start:stop], centre, scale, weight_scale, room, first, last, out)

        if d <= 32:

            def work(start: int, stop: int) -> NDArray:
                part = out if stop - start == n else np.zeros_like(out)
                add(start, stop, part, 0, d + 1)
                return part

            parts = self.split(work, n, d + d * d / 20)
            return parts[0] if len(parts) == 1 else np.sum(parts, axis=0)
        # A matrix for each task would be too much memory, so tasks take rows of one matrix instead.
        for start in range(0, n, 1024):
            self.split(partial(add, start, start + 1024, out), d + 1, 100 * d)
        return out

    def merge(
        self, state: NDArray, row: int, mix: NDArray, order: NDArray | None, sums: NDArray, shifts: NDArray
    ) -> None:
        inputs = state, row, mix, NO_ROWS if order is None else order, sums, shifts
        self.split(lambda *span: rows.merge(*inputs, *span), state.shape[2], (2 + len(mix)) * len(state))

    def sum_groups(self, groups: SmallGroups, profile: Profile, single: bool, sums: NDArray) -> NDArray:
        (x, weights, spans, matrices, locations), count = groups, len(groups.spans)
        shifts = self.empty(sums.shape)
        inputs = read_only(x), weights, spans, matrices, read_only(locations), profile, single, sums, shifts
        nanoseconds = TILE * int(spans[-1, 1] - spans[0, 0]) / count * (0.2 + matrices.size / count / 20)
        self.split(
            lambda *span: small_groups.sum_groups(*inputs, *span), count * -(-locations.shape[1] // TILE), nanoseconds
        )
        return shifts

    def finish(
        self, sums: NDArray, shifts: NDArray, x: NDArray | None, log2_scale: float, least: float, log: bool
    ) -> None:
        x = NO_LOCATIONS if x is None else read_only(x)
        self.split(lambda *span: rows.finish(sums, shifts, x, log2_scale, least, log, *span), len(sums), 1 + 5 * log)
