"""The launch logic of both GPU back ends."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.constants import SUM, TILE
from gpukde.backend.cuda.channels import CudaChannels
from gpukde.backend.cuda.products import CudaProducts
from gpukde.backend.cuda.runtime import Runtime
from gpukde.backend.cuda.source import RUN, WARP, Program, in_precision, pair_loop, targets_per_thread
from gpukde.backend.cuda.strips import CudaStrips
from gpukde.backend.records import (
    GAUSSIAN,
    Budget,
    Buffer,
    Details,
    DeviceView,
    FastTiles,
    Profile,
    Report,
    SmallGroups,
    Term,
    Tiles,
    Tree,
    Whitening,
)

_ROWS, _ORDER, _CUMULATIVE, _GROUPS = map(Program, ("rows.cu", "order.cu", "cumulative.cu", "small_groups.cu"))
_IMAGES = Program("images.cu")
# Kernels that work in float64 alone come from these files as they are compiled for the usual precision.
_PACKING, _FALLBACK = in_precision("packing.cu", "float32"), in_precision("fallback.cu", "float32")

# Warps that give a multiprocessor several full loads, so that little of it idles at the end of a launch.
WARPS_PER_PROCESSOR = 128
# Float32 instructions for each multiprocessor in one launch: about 50 ms. A display's watchdog ends one after 2 s.
LAUNCH_WORK = 1e10
# A sort has so many counters for each leaf, until it has so many in all.
_COUNTERS_PER_LEAF, _COUNTERS = 8, 1 << 14
# In more dimensions, a warp would take too long to find a run's widest axes.
_ORDERED_AXES = 16


def power_of(runtime: Runtime) -> float:
    """How many CPU cores the planner takes a GPU to be worth."""
    return 2.0 * runtime.processors


def _detail_arguments(details: Details | None) -> tuple:
    """The fields of the C++ `Details` that follow its profile."""
    if details is None:
        return None, None, None, None, None, 0, 0, 0.0
    buffers = details.source_scales, details.target_scales, details.own, details.caps, details.hermites
    return *buffers, *details.hermites.shape[:2], details.steepness


def _fallback_arguments(sources: Tiles, targets: Tiles, details: Details | None) -> tuple:
    profile = GAUSSIAN if details is None else details.profile
    return sources.exact, sources.low, targets.exact, targets.low, *profile, *_detail_arguments(details)


def _fallback_work(d: int, details: Details | None) -> float:
    """Float64 instructions for a pair in the float64 fallback."""
    return 2 * d + 30 + (0 if details is None else 30 + 10 * details.hermites.size)


class CudaBackend(CudaChannels, CudaStrips, CudaProducts):
    def __init__(self, runtime: Runtime, threads: int, views: Sequence[DeviceView]) -> None:
        super().__init__(runtime, views)
        self.key: Hashable = (runtime.name, runtime.device)
        self.threads, self.power = threads, power_of(runtime)
        self.float64_cost, self._warps = runtime.float64_ratio / 2, WARPS_PER_PROCESSOR * runtime.processors
        # The instructions of one launch, in each precision.
        self._float32_work = LAUNCH_WORK * runtime.processors
        self._float64_work = self._float32_work / runtime.float64_ratio

    def _chunks(self, n: int, columns: int) -> int:
        """Into how many chunks to split `n` rows, when a reduction takes `columns` warps for each."""
        return max(1, min(n // (8 * WARP), self._warps // 8 // columns))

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
        return self.download(out).sum(axis=0)

    def _whitening(self, whitening: Whitening) -> tuple[Buffer, Buffer, bool]:
        both = self.upload(np.concatenate([whitening.origin, whitening.matrix.ravel()]))
        return both[: len(whitening.origin)], both[len(whitening.origin) :], whitening.is_diagonal

    def order(self, x: Buffer, whitening: Whitening, guide: Tree) -> Buffer:
        n, leaves = len(x), len(guide.axes)
        keys, ranks, order = (self.empty((n,), np.int32) for _ in range(3))
        copies, rows = max(1, min(_COUNTERS_PER_LEAF, _COUNTERS // leaves)), (x, *x.shape, *self._whitening(whitening))
        counts, tree = self.zeros((leaves * copies,), np.int32), (self.upload(guide.axes), self.upload(guide.cuts))
        self.launch(_ORDER, "kde_count_leaves", n, *rows, *tree, leaves, copies, counts, keys, ranks)
        self.launch(_ORDER, "kde_find_starts", WARP, counts, len(counts))
        self.launch(_ORDER, "kde_place", n, keys, ranks, n, counts, order)
        if self.ordered_run(x.shape[1]) > 1:
            self.launch(_ORDER, "kde_split_runs", -(-n // RUN) * WARP, *rows, order, block=WARP)
        return order

    def ordered_run(self, d: int) -> int:
        return RUN if d <= _ORDERED_AXES else 1

    def whiten(
        self,
        x: Buffer,
        w: Buffer | None,
        order: Buffer | None,
        whitening: Whitening,
        weight_exponent: int,
        gains: Buffer | None,
        tiles: Tiles,
    ) -> None:
        count, rows, _ = tiles.exact.shape
        inputs = x, w, order, *x.shape, *self._whitening(whitening), weight_exponent, gains
        self.launch(_PACKING, "kde_whiten", count * x.shape[1] * TILE, *inputs, rows, tiles.exact, tiles.low)

    def localise(self, term: Term, tiles: Tiles, scales: Buffer | None, fast: FastTiles) -> None:
        program, count, nodes = in_precision("packing.cu", term.precision), len(tiles.exact), len(fast.boxes)
        outputs = fast.local, fast.info, fast.boxes[nodes - count :]
        inputs = tiles.exact, tiles.low, scales, term.profile.family, count, term.d, fast.local.shape[1], term.unit
        self.launch(program, "kde_localise", count * WARP, *inputs, *outputs)
        level = nodes - count
        while level > 1:
            self.launch(program, "kde_widen", max(level, WARP) * (2 * term.d + 1), fast.boxes, nodes, term.d, level)
            level //= WARP

    def _group(self, term: Term | None) -> int:
        """The targets of one warp."""
        return 1 if term is None else WARP * targets_per_thread(term)

    def parts(self, term: Term | None, tiles: int, targets: int) -> int:
        groups = -(-targets // self._group(term))
        return max(1, min(self._warps // groups, tiles // 16))

    def _pace(self, launches: Sequence[Callable[[], None]], report: Report) -> None:
        """Wait between launches, so that Ctrl-C and the progress bar are not left behind a long queue."""
        for done, launch in enumerate(launches):
            if done:
                self.synchronize()
                report(done / len(launches))
            launch()

    def fallback(
        self, sources: Tiles, targets: Tiles, details: Details | None, budget: Budget, state: Buffer, report: Report
    ) -> None:
        (parts, _, m), d, tiles = state.shape, targets.exact.shape[1], len(sources.exact)
        inputs = *_fallback_arguments(sources, targets, details), tiles, m, d, budget.highest_shift
        step = max(1, int(self._float64_work / (_fallback_work(d, details) * TILE * tiles)))

        def launch(start: int, stop: int) -> Callable[[], None]:
            threads = (stop - start) * parts * WARP
            return lambda: self.launch(_FALLBACK, "kde_fallback", threads, *inputs, start, stop, parts, state)

        self._pace([launch(start, min(start + step, m)) for start in range(0, m, step)], report)

    def _seed(
        self,
        term: Term,
        sources: Tiles,
        fast: FastTiles,
        targets: Tiles,
        details: Details | None,
        budget: Budget,
        share: float,
        state: Buffer,
    ) -> Buffer:
        """Start `state` with its slack. Return the index of a tile near each target."""
        homes, tiles, m = self.empty((targets.size,), np.int32), len(sources.exact), targets.size
        inputs = *_fallback_arguments(sources, targets, details), fast.boxes, tiles, len(fast.boxes) - tiles
        start = budget.highest_shift, share / len(state), budget.log2_floor, len(state), state, homes
        self.launch(in_precision("fallback.cu", term.precision), "kde_seed", m, *inputs, m, term.d, *start)
        return homes

    def pairs(
        self,
        term: Term,
        sources: Tiles,
        fast: FastTiles,
        targets: Tiles,
        details: Details | None,
        budget: Budget,
        share: float,
        prune: bool,
        state: Buffer,
        report: Report,
    ) -> None:
        (parts, _, m), count, group = state.shape, len(targets.exact), self._group(term)
        homes = self._seed(term, sources, fast, targets, details, budget, share, state)
        splits = self.empty((count, 2 * term.d, TILE), term.precision)
        packing = in_precision("packing.cu", term.precision)
        self.launch(packing, "kde_split", targets.exact.size, targets.exact, targets.low, count, term.d, splits)
        span, tiles = len(fast.boxes) - len(sources.exact), range(len(sources.exact))
        exact = sources.exact, sources.low, targets.exact, targets.low
        ranges = None if details is None else details.scale_ranges
        inputs = (
            *exact,
            *_detail_arguments(details),
            ranges,
            *fast,
            span,
            splits,
            homes,
            m,
            budget.tolerance - share,
            prune,
        )

        # A launch takes enough targets to fill the device, and then as many tiles as its time allows.
        work: float = term.d + 4 + 12 * (not term.folded)
        pairs = self._float32_work / work
        if term.precision == "float64":
            pairs = self._float64_work / (_fallback_work(term.d, details) if term.fallback else work + 12)
        step = max(self._warps // parts, int(pairs / (TILE * len(tiles) * group)), 1) * group
        step = -(-m // (max(1, m // step) * group)) * group
        window = max(parts, int(pairs / (TILE * min(step, m))))

        def launch(part: range, start: int, stop: int) -> Callable[[], None]:
            threads, ranges = -(-(stop - start) // group) * parts * WARP, (part.start, part.stop, start, stop)
            return lambda: self.launch(
                pair_loop(term), "kde_pairs", threads, *inputs, *ranges, parts, state, block=WARP
            )

        windows = [tiles[first : first + window] for first in range(0, len(tiles), window)]
        self._pace([launch(part, at, min(at + step, m)) for at in range(0, m, step) for part in windows], report)

    def near_images(self, x: Buffer, among: Buffer | None, image: NDArray, joined: bool, room: Buffer) -> Buffer:
        n = len(x if among is None else among)
        return self.collect(_IMAGES, "kde_near_images", n, x, x.shape[1], among, n, self.upload(image), joined, room)

    def merge(self, state: Buffer, row: int, mix: NDArray, order: Buffer | None, sums: Buffer, shifts: Buffer) -> None:
        mixing = (float(mix[0]), None, 0) if row == SUM else (0.0, self.upload(mix), len(mix))
        self.launch(_ROWS, "kde_merge", state.shape[2], state, *state.shape, row, *mixing, order, sums, shifts)

    def sum_groups(self, groups: SmallGroups, profile: Profile, single: bool) -> tuple[Buffer, Buffer]:
        (x, weights, spans, matrices, locations), (own, m, d) = groups, groups.locations.shape
        totals = self.empty((len(spans) * m,)), self.empty((len(spans) * m,))
        inputs = x, weights, d, spans, len(spans), matrices, matrices.shape[2], locations, own == 1, m
        self.launch(_GROUPS, "kde_sum_groups", len(spans) * m, *inputs, *profile, *totals)
        return totals

    def cumulate(
        self, columns: Buffer, extents: Buffer, edges: Buffer, layout: NDArray, series: NDArray, report: Report
    ) -> Array:
        (tiles, rows, _), (m, count), sums = columns.shape, edges.shape, []
        tables = self.upload(layout), self.upload(series), len(series)
        step = max(1, int(self._float64_work / (2 * len(series) * count * TILE * tiles)))
        for start in range(0, m, step):
            some = edges[start : start + step]
            out = self.empty((self.parts(None, tiles, len(some)), len(some)))
            inputs = columns, extents, tiles, rows - 2, some, *some.shape, *tables
            self.launch(_CUMULATIVE, "kde_cumulate", out.size * WARP, *inputs, len(out), out)
            sums.append(self.array(out).sum(axis=0))
            if start + step < m:
                self.synchronize()
            report((start + len(some)) / m)
        return self.xp.concatenate(sums)

    def finish(
        self, sums: Buffer, shifts: Buffer, x: Buffer | None, log2_scale: float, least: float, log: bool
    ) -> None:
        d = 0 if x is None else x.shape[1]
        self.launch(_ROWS, "kde_finish", len(sums), sums, shifts, len(sums), x, d, log2_scale, least, log)
