"""Splits sums over pairs into tasks for the CPU kernels."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import TILE
from gpukde.backend.cpu import bricks, cumulative, fallback, packing, pairs, pool, seeds, tree
from gpukde.backend.cpu.host import NO_ROWS, NO_VALUES, Host, read_only, weights_or_empty
from gpukde.backend.cpu.lowering import GROUP_BYTES
from gpukde.backend.records import (
    Budget,
    Details,
    FastTiles,
    Report,
    Term,
    Tiles,
    Tree,
    Whitening,
)

# A part has at least so many tiles. The float64 fallback may keep so many sums, for all parts and targets.
_PART_TILES, _FALLBACK_SUMS = 256, 1 << 16


def _fallback_time(targets: Tiles, details: Details | None) -> float:
    return 0.3 + 0.05 * targets.exact.shape[1] + (0 if details is None else 0.3 + 0.15 * details.hermites.size)


class CpuPairs(Host):
    def order(self, x: NDArray, whitening: Whitening, guide: Tree) -> NDArray:
        x, leaves, order = read_only(x), self.empty((len(x),), np.int32), self.empty((len(x),), np.int32)
        self.split(
            lambda start, stop: tree.find_leaves(
                x[start:stop], whitening.origin, whitening.matrix, *guide, leaves[start:stop]
            ),
            len(x),
            10 + whitening.matrix.size / 2,
        )
        tree.sort_by_key(leaves, np.zeros(len(guide.axes), np.int32), order)
        return order

    def whiten(
        self,
        x: NDArray,
        w: NDArray | None,
        order: NDArray | None,
        whitening: Whitening,
        weight_exponent: int,
        gains: NDArray | None,
        tiles: Tiles,
    ) -> None:
        inputs = (
            read_only(x),
            weights_or_empty(w),
            NO_ROWS if order is None else order,
            whitening.origin,
            whitening.matrix,
            weight_exponent,
            NO_VALUES if gains is None else gains,
        )
        self.split(
            lambda first, last: packing.whiten(*inputs, tiles.exact, tiles.low, first, last),
            len(tiles.exact),
            TILE * (2 * x.shape[1] + whitening.matrix.size / 8),
        )

    def localise(self, term: Term, tiles: Tiles, scales: NDArray | None, fast: FastTiles) -> None:
        count, widths = len(tiles.exact), (NO_VALUES if scales is None else scales, term.profile.family)
        self.split(
            lambda *span: packing.localise(tiles.exact, tiles.low, *widths, *fast, term.unit, *span),
            count,
            TILE * (term.d + 2),
        )
        packing.widen(fast.boxes, len(fast.boxes) - count)

    def _lanes(self, term: Term | None) -> int:
        return 1 if term is None else GROUP_BYTES // np.dtype(term.precision).itemsize

    def parts(self, term: Term | None, tiles: int, targets: int) -> int:
        wanted = -(-2 * self.threads // -(-targets // self._lanes(term)))
        if term is None:
            # Each target reads all of a part by itself, so the part should fit a cache.
            wanted = max(wanted, _FALLBACK_SUMS // targets)
        return max(1, min(wanted, tiles // _PART_TILES))

    def _over_parts(
        self,
        work: Callable[[int, int, int, int, NDArray], None],
        tiles: int,
        state: NDArray,
        nanoseconds: float,
        lanes: int,
        report: Report,
    ) -> None:
        """Run `work(first, last, start, stop, part's state)` over all tiles and targets, at `nanoseconds` a pair."""
        parts, _, targets = state.shape
        if parts == 1 and self._is_short(nanoseconds * TILE * tiles * targets):
            work(0, tiles, 0, targets, state[0])
            return
        spans = self._spans(targets, nanoseconds * TILE * tiles / parts, lanes)
        edges = [tiles * part // parts for part in range(parts + 1)]
        tasks = [(edges[part], edges[part + 1], *span, state[part]) for part in range(parts) for span in spans]
        pool.run(lambda task: work(*task), tasks, self.threads, report)

    def fallback(
        self, sources: Tiles, targets: Tiles, details: Details | None, budget: Budget, state: NDArray, report: Report
    ) -> None:
        inputs = (sources.exact, sources.low, targets.exact, targets.low), details, budget.highest_shift
        nanoseconds = _fallback_time(targets, details)
        self._over_parts(
            lambda *task: fallback.fallback(*inputs, *task),
            len(sources.exact),
            state,
            nanoseconds,
            1,
            report,
        )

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
        state: NDArray,
        report: Report,
    ) -> None:
        exact = sources.exact, sources.low, targets.exact, targets.low
        homes, slack = np.empty(targets.size, np.int32), (share / len(state), budget.log2_floor)
        seed = partial(seeds.seed, exact, details, fast.boxes, budget.highest_shift, *slack, state, homes)
        self.split(seed, len(targets.exact), 30 * TILE * term.d)
        inputs, lanes = (exact, details, *fast, homes, budget.tolerance - share, term.unit, prune), self._lanes(term)
        nanoseconds = _fallback_time(targets, details) if term.fallback else (term.d + 8) / 2 / lanes
        self._over_parts(
            lambda *task: pairs.pairs(*inputs, *task), len(sources.exact), state, nanoseconds, lanes, report
        )

    def sum_bricks(
        self,
        sources: Tiles,
        boxes: NDArray,
        axes: Tiles,
        layout: NDArray,
        tolerance: float,
        floor: float,
        sums: NDArray,
        report: Report,
    ) -> None:
        inputs = (sources.exact, sources.low, axes.exact, axes.low), boxes, layout, tolerance, floor, sums
        # A few bricks may hold most of the points, so tasks are short.
        spans = self._spans(int((-(-layout[0] // layout[2])).prod()), 1e4 + 50 * len(sources.exact))
        pool.run(lambda span: bricks.sum_bricks(*inputs, *span), spans, self.threads, report)

    def cumulate(
        self, columns: NDArray, extents: NDArray, edges: NDArray, layout: NDArray, series: NDArray, report: Report
    ) -> NDArray:
        sums = np.empty(len(edges))
        spans = self._spans(len(edges), len(columns) * edges.shape[1] * (3 + len(series)))
        inputs = columns, extents, edges, layout, series, sums
        pool.run(lambda span: cumulative.cumulate(*inputs, *span), spans, self.threads, report)
        return sums
