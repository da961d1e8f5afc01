"""Both GPU back ends: their passes over rows."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import to_host
from gpukde.backend.constants import SLACK, SUM
from gpukde.backend.cuda.device import Device
from gpukde.backend.cuda.runtime import Runtime
from gpukde.backend.cuda.source import FAN_BITS, SWEEP_POWERS, WARP, Program
from gpukde.backend.records import (
    Buffer,
    DeviceView,
    Line,
    Profile,
    SmallGroups,
)

if TYPE_CHECKING:
    from gpukde.backend.cuda.channels import CudaChannels
    from gpukde.backend.cuda.lattice import CudaLattice
    from gpukde.backend.cuda.pairs import CudaPairs
    from gpukde.backend.cuda.products import CudaProducts
    from gpukde.backend.cuda.strips import CudaStrips

_ROWS, _IMAGES, _GROUPS, _SWEEPS = map(Program, ("rows.cu", "images.cu", "small_groups.cu", "sweeps.cu"))


def power_of(runtime: Runtime) -> float:
    """How many CPU cores the planner takes a GPU to be worth."""
    return 2.0 * runtime.processors


class CudaBackend(Device):
    def __init__(self, runtime: Runtime, threads: int, views: Sequence[DeviceView]) -> None:
        super().__init__(runtime, views)
        self.key: Hashable = (runtime.name, runtime.device)
        self.threads, self.power = threads, power_of(runtime)

    @property
    def pairs(self) -> "CudaPairs":
        from gpukde.backend.cuda.pairs import CudaPairs

        return CudaPairs(self)

    @property
    def strips(self) -> "CudaStrips":
        from gpukde.backend.cuda.strips import CudaStrips

        return CudaStrips(self)

    @property
    def lattice(self) -> "CudaLattice":
        from gpukde.backend.cuda.lattice import CudaLattice

        return CudaLattice(self)

    @property
    def products(self) -> "CudaProducts":
        from gpukde.backend.cuda.products import CudaProducts

        return CudaProducts(self)

    @property
    def channels(self) -> "CudaChannels":
        from gpukde.backend.cuda.channels import CudaChannels

        return CudaChannels(self)

    def _chunks(self, n: int, columns: int) -> int:
        """Into how many chunks to split `n` rows, when a reduction takes `columns` warps for each."""
        return max(1, min(n // (8 * WARP), self.warps // 8 // columns))

    def box(self, x: Buffer, whole: bool = False) -> NDArray | None:
        n, d = x.shape
        out = self.empty((1 if whole else self._chunks(n, d), d, 3))
        self.launch(_ROWS, "kde_box", len(out) * d * WARP, x, n, d, len(out), out)
        if len(out) == 1:
            low, high, poison = self.download(out)[0].T
            return None if poison.any() else np.array([low, high])
        # The chunks' own boxes are rows too. Only their box crosses to the host.
        boxes = self.box(out.reshape(len(out), 3 * d), whole=True)
        return None if boxes is None else np.array([boxes[0, ::3], boxes[1, 1::3]])

    def select(self, x: Buffer, w: Buffer | None, which: int) -> Buffer:
        return self.collect(_ROWS, "kde_select", len(x), x, w, *x.shape, which)

    def weight_sums(self, w: Buffer, scale: float) -> NDArray:
        out = self.empty((self._chunks(len(w), 1), 3))
        self.launch(_ROWS, "kde_weight_sums", len(out) * WARP, w, len(w), scale, len(out), out)
        return self.download(out)

    def outer_sums(self, x: Buffer, w: Buffer | None, centre: NDArray, scale: NDArray, weight_scale: float) -> NDArray:
        n, d = x.shape
        blocks = (d // 4 + 1) ** 2
        out, whitening = (
            self.zeros((self._chunks(n, blocks), d + 1, d + 1)),
            self.upload(np.concatenate([centre, scale])),
        )
        self.launch(
            _ROWS, "kde_outer_sums", len(out) * blocks * WARP, x, w, n, d, whitening, weight_scale, len(out), out
        )
        return self.download(out)[0] if len(out) == 1 else to_host(self.array(out).sum(axis=0))

    def near_images(self, x: Buffer, among: Buffer | None, image: NDArray, joined: bool, room: Buffer) -> Buffer:
        n = len(x if among is None else among)
        return self.collect(_IMAGES, "kde_near_images", n, x, x.shape[1], among, n, self.upload(image), joined, room)

    def merge(self, state: Buffer, row: int, mix: NDArray, order: Buffer | None, sums: Buffer, shifts: Buffer) -> None:
        mixing = (float(mix[0]), None, 0) if row == SUM else (0.0, self.upload(mix), len(mix))
        self.launch(_ROWS, "kde_merge", state.shape[2], state, *state.shape, row, *mixing, order, sums, shifts)

    def sum_groups(self, groups: SmallGroups, profile: Profile, single: bool, sums: Buffer) -> Buffer:
        (x, weights, spans, matrices, locations), (location_sets, m, d) = groups, groups.locations.shape
        shifts = self.empty(sums.shape)
        inputs = x, weights, d, spans, len(spans), matrices, matrices.shape[2], locations, location_sets == 1, m
        self.launch(_GROUPS, "kde_sum_groups", len(spans) * m, *inputs, *profile, sums, shifts)
        return shifts

    def sweep(self, profile: Profile, series: NDArray, line: Line, at: Buffer, left: Buffer, right: Buffer) -> Buffer:
        assert len(series) <= SWEEP_POWERS
        n, m, levels = len(line.x), len(at), range(FAN_BITS, len(line.x).bit_length(), FAN_BITS)
        trees, state = self.empty((sum(n >> bits for bits in levels), 2, len(series))), self.empty((2, SLACK, m))
        points = line.x, line.w, n, line.scale, *profile, len(series), trees
        for bits in levels:
            self.launch(_SWEEPS, "kde_sum_blocks", 2 * (n >> bits), *points, bits)
        self.launch(_SWEEPS, "kde_sweep", 2 * m, *points, self.upload(series), at, left, right, m, state)
        return state

    def finish(
        self, sums: Buffer, shifts: Buffer, x: Buffer | None, log2_scale: float, least: float, log: bool
    ) -> None:
        d = 0 if x is None else x.shape[1]
        self.launch(_ROWS, "kde_finish", len(sums), sums, shifts, len(sums), x, d, log2_scale, least, log)
