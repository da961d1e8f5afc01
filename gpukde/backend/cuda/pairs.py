"""Launches the kernels that sum over pairs."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.constants import TILE
from gpukde.backend.cuda.device import Launches
from gpukde.backend.cuda.source import RUN, WARP, Program, bricks, in_precision, pair_loop, targets_per_thread
from gpukde.backend.records import (
    GAUSSIAN,
    Budget,
    Buffer,
    Details,
    FastTiles,
    Report,
    Term,
    Tiles,
    Whitening,
)
from gpukde.backend.runs import sort_by_key

_ORDER, _CUMULATIVE = Program("order.cu"), Program("cumulative.cu")
# Kernels that work in float64 alone come from these files as they are compiled for the usual precision.
_PACKING, _FALLBACK = in_precision("packing.cu", "float32"), in_precision("fallback.cu", "float32")

# The levels that a tree grows from one sample, of which each leaf then has 8 rows.
_SAMPLED_LEVELS = 7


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


class CudaPairs(Launches):
    def order(self, x: Buffer, whitening: Whitening, guide: None) -> Buffer:
        gpu, (n, d) = self._gpu, x.shape
        z = Tiles(n, gpu.empty((-(-n // TILE), d, TILE)), gpu.empty((0, d, TILE)))
        self.whiten(x, None, None, whitening, 0, None, z)
        # Trees from samples reach down to leaves of about half a run.
        levels = 0 if n <= RUN else (2 * (n - 1) // RUN).bit_length()
        rows, keys, nodes, bounds, order = (z.exact, n, d), gpu.zeros((n,), np.int32), 1, None, None
        for rounds in range(-(-levels // _SAMPLED_LEVELS), 0, -1):
            leaves, levels = 1 << levels // rounds, levels - levels // rounds
            trees = gpu.empty((nodes, leaves), np.int32), gpu.empty((nodes, leaves))
            gpu.launch(_ORDER, "kde_grow", nodes * WARP, *rows, order, bounds, nodes, leaves, *trees, block=WARP)
            gpu.launch(_ORDER, "kde_descend", n, *rows, *trees, leaves, keys)
            nodes *= leaves
            bounds, order = (None if each is None else gpu.upload(each) for each in sort_by_key(gpu.array(keys), nodes))
        gpu.launch(_ORDER, "kde_split_runs", -(-n // RUN) * WARP, *rows, order, keys, block=WARP)
        return keys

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
        (count, rows, _), (n, d) = tiles.exact.shape, x.shape
        both = self._gpu.upload(np.concatenate([whitening.origin, whitening.matrix.ravel()]))
        inputs = x, w, order, n, d, both[:d], both[d:], whitening.is_diagonal, weight_exponent, gains
        self._gpu.launch(_PACKING, "kde_whiten", count * d * TILE, *inputs, rows, tiles.exact, tiles.low)

    def localise(self, term: Term, tiles: Tiles, scales: Buffer | None, fast: FastTiles) -> None:
        program, count, nodes = in_precision("packing.cu", term.precision), len(tiles.exact), len(fast.boxes)
        outputs = fast.local, fast.info, fast.boxes[nodes - count :]
        inputs = tiles.exact, tiles.low, scales, term.profile.family, count, term.d, fast.local.shape[1], term.unit
        self._gpu.launch(program, "kde_localise", count * WARP, *inputs, *outputs)
        level = nodes - count
        while level > 1:
            self._gpu.launch(
                program, "kde_widen", max(level, WARP) * (2 * term.d + 1), fast.boxes, nodes, term.d, level
            )
            level //= WARP

    def _group(self, term: Term | None) -> int:
        """The targets of one warp."""
        return 1 if term is None else WARP * targets_per_thread(term)

    def parts(self, term: Term | None, tiles: int, targets: int) -> int:
        groups = -(-targets // self._group(term))
        return max(1, min(self._gpu.warps // groups, tiles // 16))

    def _pace(self, launches: Sequence[Callable[[], None]], report: Report) -> None:
        """Wait between launches, so that Ctrl-C and the progress bar are not left behind a long queue."""
        for done, launch in enumerate(launches):
            if done:
                self._gpu.synchronize()
                report(done / len(launches))
            launch()

    def fallback(
        self, sources: Tiles, targets: Tiles, details: Details | None, budget: Budget, state: Buffer, report: Report
    ) -> None:
        (parts, _, m), d, tiles = state.shape, targets.exact.shape[1], len(sources.exact)
        inputs = *_fallback_arguments(sources, targets, details), tiles, m, d, budget.highest_shift
        step = max(1, int(self._gpu.float64_work / (_fallback_work(d, details) * TILE * tiles)))

        def launch(start: int, stop: int) -> Callable[[], None]:
            threads = (stop - start) * parts * WARP
            return lambda: self._gpu.launch(_FALLBACK, "kde_fallback", threads, *inputs, start, stop, parts, state)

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
        homes, tiles, m = self._gpu.empty((targets.size,), np.int32), len(sources.exact), targets.size
        inputs = *_fallback_arguments(sources, targets, details), fast.boxes, tiles, len(fast.boxes) - tiles
        start = budget.highest_shift, share / len(state), budget.log2_floor, len(state), state, homes
        self._gpu.launch(in_precision("fallback.cu", term.precision), "kde_seed", m, *inputs, m, term.d, *start)
        return homes

    def sum_tiles(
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
        splits = self._gpu.empty((count, 2 * term.d, TILE), term.precision)
        packing = in_precision("packing.cu", term.precision)
        self._gpu.launch(packing, "kde_split", targets.exact.size, targets.exact, targets.low, count, term.d, splits)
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
        pairs = self._gpu.float32_work / work
        if term.precision == "float64":
            pairs = self._gpu.float64_work / (_fallback_work(term.d, details) if term.fallback else work + 12)
        step = max(self._gpu.warps // parts, int(pairs / (TILE * len(tiles) * group)), 1) * group
        step = -(-m // (max(1, m // step) * group)) * group
        window = max(parts, int(pairs / (TILE * min(step, m))))

        def launch(part: range, start: int, stop: int) -> Callable[[], None]:
            threads, ranges = -(-(stop - start) // group) * parts * WARP, (part.start, part.stop, start, stop)
            return lambda: self._gpu.launch(
                pair_loop(term), "kde_pairs", threads, *inputs, *ranges, parts, state, block=WARP
            )

        windows = [tiles[first : first + window] for first in range(0, len(tiles), window)]
        self._pace([launch(part, at, min(at + step, m)) for at in range(0, m, step) for part in windows], report)

    def sum_bricks(
        self,
        sources: Tiles,
        boxes: Buffer,
        axes: Tiles,
        layout: NDArray,
        tolerance: float,
        floor: float,
        sums: Buffer,
        report: Report,
    ) -> None:
        gpu, tiles, count = self._gpu, len(sources.exact), int((-(-layout[0] // layout[2])).prod())
        inputs = sources.exact, sources.low, axes.exact, axes.low, boxes, tiles, len(boxes) - tiles, gpu.upload(layout)
        program, step = bricks(layout.shape[1]), max(gpu.warps, int(gpu.float64_work / (60 * WARP * TILE * tiles)))

        def launch(start: int, stop: int) -> Callable[[], None]:
            arguments = *inputs, tolerance, floor, start, stop, sums
            return lambda: gpu.launch(program, "kde_bricks", (stop - start) * WARP, *arguments, block=WARP)

        self._pace([launch(start, min(start + step, count)) for start in range(0, count, step)], report)

    def cumulate(
        self, columns: Buffer, extents: Buffer, edges: Buffer, layout: NDArray, series: NDArray, report: Report
    ) -> Array:
        (tiles, rows, _), (m, count), sums = columns.shape, edges.shape, []
        tables = self._gpu.upload(layout), self._gpu.upload(series), len(series)
        step = max(1, int(self._gpu.float64_work / (2 * len(series) * count * TILE * tiles)))
        for start in range(0, m, step):
            some = edges[start : start + step]
            out = self._gpu.empty((self.parts(None, tiles, len(some)), len(some)))
            inputs = columns, extents, tiles, rows - 2, some, *some.shape, *tables
            self._gpu.launch(_CUMULATIVE, "kde_cumulate", out.size * WARP, *inputs, len(out), out)
            sums.append(self._gpu.array(out).sum(axis=0))
            if start + step < m:
                self._gpu.synchronize()
            report((start + len(some)) / m)
        return self._gpu.xp.concatenate(sums)
