"""Plans and prices a sparse lattice. Times are nanoseconds, and lengths are in bandwidths."""

import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import BAND, NEIGHBOURS, SIDE
from gpukde.backend.lattice import page_cells
from gpukde.backend.records import Mesh
from gpukde.engine import tuning
from gpukde.engine.boundaries.bands import pages_read
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.lattice.bands import UNIT
from gpukde.engine.lattice.method import LatticeMethod, grid_places, lattice_mesh, second_lattice
from gpukde.engine.lattice.pages import Pages, count_pages, grid_pages, keys_of, touched
from gpukde.engine.lattice.spline import Spline
from gpukde.engine.lattice.window import Window, grid_box, whiten, whitened_box
from gpukde.engine.planner.candidates import Splines, blurred_lattices, stencil_lines
from gpukde.engine.planner.pair_costs import PairCost, Probe, rates, sampled_points, visited_points
from gpukde.engine.tables import GridTable

# A window has room for at most so many pages, and so many on one axis.
_MOST_CELLS, _LONGEST_SIDE = 1 << 24, 1 << 12
# The host's time for a sparse lattice, in latencies.
_LATENCIES = 25
# The points that show how much space they all take up, and the sides of the cells that they are counted in.
_SAMPLE, _SCALES = 1 << 13, np.array([0.5, 2.0, 8.0])
# Scattered locations are taken or left in blocks of about this side, which need at least so many of them.
_BLOCK, _LEAST_BLOCK = 4.0, 8
# With fewer points in a unit of space, no lattice can pay.
_LEAST_DENSITY = 0.3
# Points that are farther from the anchor are left to a later stage.
_FARTHEST = 600
# Among thin points, pairs take so many times as long as a sample of the points suggests.
_NEAR_PAIRS = 1.2
# What a location costs pairs when no point is near, in pairs.
_WALK = 3000
# Counting into the table of pages, searching it and filling it take as long as so many nodes for each entry.
_TABLE = 8
# For each page that locations are in: those of an average set, and of the largest. So many sets are held at once.
_HALO, _WIDEST_HALO, _HELD = 1.5, 4, 5


class SparseCost(NamedTuple):
    """As a `LatticeCost`."""

    method: LatticeMethod
    certified: float
    nodes: float
    total: float


class _Prices(NamedTuple):
    """To `read` a target and to make a `node` for it; and for a `pair`, and the `setup` of pairs."""

    read: float
    node: float
    pair: float
    setup: float


def _volumes(z: NDArray, n: int, sides: NDArray) -> NDArray:
    """About how much space the cells of these sides take up that hold `n` points, of which `z` is a sample."""
    logs, z = [], z.clip(-1e5, 1e5)
    for side in _SCALES:
        counts = np.unique(keys_of(np.floor(z / side).astype(np.int64)), return_counts=True)[1]
        # The cells that were met only once show how fast more points find new ones.
        cells = len(counts) * max(n / len(z), 1) ** np.mean(counts == 1)
        logs.append(math.log(cells * side ** z.shape[1]))
    return np.exp(np.interp(np.log(sides), np.log(_SCALES), logs))


def _blocks(
    sizes: tuple[int, ...], ratio: int, targets: tuple[NDArray, NDArray], points: tuple[NDArray, NDArray]
) -> tuple[NDArray, NDArray, NDArray]:
    """Join pages, which come as corners and counts, into blocks of `ratio` on a side.

    Return the block of each page of targets, the targets in each block, and the points in and beside it.
    """
    shape = np.array(sizes) // ratio + 3
    strides = np.append(np.cumprod(shape[:0:-1])[::-1], 1)
    blocks, members = np.unique((targets[0] // ratio + 1) @ strides, return_inverse=True)
    crowds = np.bincount(members, targets[1], len(blocks))
    counts = np.bincount((points[0] // ratio + 1) @ strides, points[1], shape.prod())
    busy, near = np.flatnonzero(crowds >= _LEAST_BLOCK), np.zeros(len(blocks))
    near[busy] = sum(counts[blocks[busy] + strides @ step] for step in itertools.product((-1, 0, 1), repeat=len(sizes)))
    return members, crowds, near


class Sparse:
    """Plans for one stage. The lattice lies around the `anchor`, and may take `room` bytes."""

    def __init__(
        self, job: Job, point_set: PointSet, targets: Targets, seen: Probe, anchor: NDArray, menu: Splines, room: float
    ) -> None:
        self._job, self._point_set, self._targets, self._seen = job, point_set, targets, seen
        self._anchor, self._menu, self._rate, self._power = anchor, menu, rates(job), job.backend.power
        d, rate, results = job.points.d, self._rate, blurred_lattices(job)
        self._most_pages = room / 8 / SIDE**d / (_HELD + bool(job.walls))
        self._most_cells = min(_MOST_CELLS, room / 32)
        self._product, self._node = results * rate.product / self._power, 2 * results * rate.node / self._power
        spread = stencil_lines(menu.order, d, rate.stencil) * rate.spread + rate.order
        self._start = point_set.n * spread / self._power + _LATENCIES * rate.latency + rate.stage

    def _method(self, best: int, low: NDArray, high: NDArray, gathers: bool) -> LatticeMethod | None:
        """Over the points from `low` to `high`, or as far around the anchor as the table of pages reaches."""
        job, menu = self._job, self._menu
        spline, reach = Spline(int(menu.order[best]), float(menu.step[best])), float(menu.reach[best])
        least, most = whitened_box(job, job.points.box, self._anchor)
        low, high, page = np.maximum(low, least), np.minimum(high, most), SIDE * spline.step
        if (low > high).any():
            return None
        middle, radius, margin = np.clip(0, low, high), _LONGEST_SIDE * page / 2, 3 + 2 * page
        for _ in range(100):
            low, high, radius = np.maximum(low, middle - radius), np.minimum(high, middle + radius), 0.9 * radius
            if ((high - low + 2 * margin) / page + 5).prod() <= self._most_cells:
                break
        # The rounding of positions must leave room in the tolerance.
        if 100 * UNIT * np.abs([low, high]).max() * reach > job.lattice_tolerance:
            return None
        window = Window(*(tuple(values.tolist()) for values in (self._anchor, low, high)))
        guarded = bool((low > least).any() or (high < most).any())
        return LatticeMethod(spline, window, guarded, reach, spline if gathers else None, margin)

    def _neighbourhoods(self) -> tuple[NDArray, NDArray, NDArray]:
        """Some points around the anchor, densest first, with the radius of their sampled neighbours and the density."""
        job, z = self._job, whiten(self._job, self._seen.points, self._anchor)
        columns, z = z.T.copy(), z[np.abs(z).max(axis=1) < _FARTHEST][: len(z) // 4]
        radii = np.sqrt(registry.host(job.backend).probe(columns, z, 0.0)[-1].clip(1e-6, 1e12))
        z, radii = z[radii.argsort()], np.sort(radii)
        return z, radii, NEIGHBOURS * self._point_set.n / columns.shape[1] / (2 * radii) ** job.points.d

    def _occupied(self, mesh: Mesh) -> tuple[NDArray, NDArray]:
        backend, cells = self._job.backend, page_cells(mesh)
        return count_pages(
            backend, (backend.lattice.cells(x, cells) for x, *_ in self._point_set.chunks()), cells.sizes
        )

    def _traced(
        self, best: int, method: LatticeMethod, mesh: Mesh, places: list[NDArray], occupied: NDArray, results: NDArray
    ) -> SparseCost | None:
        """The lattice that makes these `results`, and its time apart from reading them."""
        splines, d = (method.spline,) * (2 if method.reader else 1), len(places)
        reads = [pages_read(self._job, splines, method.reach, mesh, axis, nodes) for axis, nodes in enumerate(places)]
        pages = Pages.between(np.sort(keys_of(occupied)), mesh, method.spline.order, reads, results, self._most_pages)
        if pages is None:
            return None
        made = len(pages.sources) + sum(len(tasks) for product in pages.products for tasks in product.tasks)
        time = self._start[best] + SIDE**d * (made * self._node + pages.links * SIDE * self._product)
        return SparseCost(method._replace(pages=pages), float(self._menu.certified[best]), made * SIDE**d / 2, time)

    def on_grid(self, grid: GridTable, pairs: PairCost, limit: float) -> SparseCost | None:
        """For targets within a grid, if it should take under `limit`. Its step is as fine as their distances need."""
        job, menu, seen, n, d = self._job, self._menu, self._seen, self._point_set.n, grid.d
        if self._start[menu.certified > seen.distances.min()].min(initial=np.inf) > limit:
            return None
        z = whiten(job, sampled_points(job, self._point_set, _SAMPLE, self._targets, len(seen.locations)), self._anchor)
        columns, at = np.resize(z, (_SAMPLE, d)).T.copy(), whiten(job, seen.locations, self._anchor)
        distances = np.sqrt(registry.host(job.backend).probe(columns, at, 0.0)[0])
        missed = 1.0 * ((tuning.CORNER * distances[:, None] > menu.certified) & ~menu.complete)
        each = np.broadcast_to(pairs.each, distances.shape) / len(distances)
        left = each @ missed + pairs.start_beyond(menu.certified, missed.mean(axis=0))

        (low, high), (least, most) = grid_box(job, grid, self._anchor), whitened_box(job, job.points.box, self._anchor)
        spans = np.minimum(high[:, None] + menu.reach, most[:, None]) - np.maximum(
            low[:, None] - menu.reach, least[:, None]
        )
        sizes, run = spans.clip(0) / menu.step + 2 * menu.order, SIDE + menu.order
        whole, entries = sizes.prod(axis=0), 0.0
        nodes = current = np.minimum(_volumes(z, n, run * menu.step) / menu.step**d, whole)
        table = np.minimum(whole / SIDE**d, self._most_cells) * _TABLE * self._rate.node / self._power
        times, left = self._start + nodes * self._node, left + table
        for k, axis in zip(grid.columns, grid.axes, strict=True):
            pitch = min(max(high[k] - low[k], 1e-9), 1e12) / len(axis)
            served, whole = np.minimum(2 * menu.reach / pitch + SIDE, len(axis)), whole / sizes[k] * len(axis)
            times += current * served * self._product
            current = np.minimum(current * served / run, whole)
            times += current * self._node
            entries += len(axis) * np.minimum((2 * menu.reach + BAND * pitch) / menu.step, sizes[k])
        left += entries * self._rate.entry / self._power
        fits = np.maximum(nodes, blurred_lattices(job) * entries / _HELD) < self._most_pages * SIDE**d
        best = int(np.where(fits, times + left, np.inf).argmin())
        if not fits[best] or times[best] + left[best] > 1.3 * limit:
            return None
        # A point beyond the grid's reach may still be within that of an image.
        reach = np.inf if job.walls else menu.reach[best] + SIDE * menu.step[best] * 2
        method = self._method(best, low - reach, high + reach, False)
        found = self._to_grid(grid, best, method) if method else None
        return found._replace(total=found.total + left[best]) if found and found.total + left[best] < limit else None

    def around(self, grid: GridTable, window: Window, limit: float) -> SparseCost | None:
        """The same with the coarsest step, for points that all lie in a `window` and of which none is lone."""
        best, (least, most) = int(self._menu.step.argmax()), whitened_box(self._job, self._job.points.box, self._anchor)
        low, high = np.maximum(window.low, least), np.minimum(window.high, most)
        method = self._method(best, low, high, False)
        if method is None or (method.window.low > low).any() or (method.window.high < high).any():
            return None
        found = self._to_grid(grid, best, method) if self._start[best] < limit else None
        return found if found and found.total < limit else None

    def _to_grid(self, grid: GridTable, best: int, method: LatticeMethod) -> SparseCost | None:
        job = self._job
        mesh, shape = lattice_mesh(job, method, grid.columns), [-(-len(axis) // SIDE) for axis in grid.axes]
        results = np.sort(keys_of(count_pages(job.backend, grid_pages(job.backend, self._targets)[:1], shape)[0]))
        return self._traced(best, method, mesh, grid_places(method, mesh, grid), self._occupied(mesh)[0], results)

    def scattered(self, pairs: PairCost, limit: float) -> SparseCost | None:
        """For those targets that are so crowded, among so many points, that pairs would take longer."""
        job, menu, seen, targets, rate = self._job, self._menu, self._seen, self._targets, self._rate
        d, n, m = job.points.d, self._point_set.n, targets.size
        read = stencil_lines(menu.order, d, rate.stencil) * rate.gather * blurred_lattices(job) / 2 + rate.order
        read = read / self._power
        by_node = _HALO * (d * (2 * menu.reach / menu.step + SIDE) * self._product + (d + 1) * self._node)
        limit *= tuning.LATER_GAIN
        start = np.where(menu.reader_step == menu.step, self._start, np.inf)
        if (start + targets.size * read).min() > limit:
            return None

        # A sample gives a first guess, for targets that are like the points, before all of them are counted.
        z, radii, densities = self._neighbourhoods()
        if not (dense := densities >= _LEAST_DENSITY).any():
            return None
        pair = _NEAR_PAIRS * np.max(pairs.each) / m / (visited_points(job, n, m, seen).max() + _WALK)
        by_lattice = (by_node / menu.step**d)[:, None] / densities + read[:, None]
        # The densest places are taken first, until the memory is full.
        pages = _WIDEST_HALO * np.cumsum(n / len(z) / densities) / (SIDE * menu.step[:, None]) ** d
        by_lattice[pages > self._most_pages] = np.inf
        by_pairs = pair * (_WALK + (3 * _BLOCK) ** d * densities)
        guesses = start + min(n, m) * np.minimum(by_lattice, by_pairs).mean(axis=1)
        guesses += pairs.setup * (by_lattice > by_pairs).mean(axis=1) ** 0.5 + max(targets.size - n, 0) * read
        best = int(guesses.argmin())
        if guesses[best] > limit:
            return None
        prices = _Prices(read[best], by_node[best], pair, pairs.setup)
        # A wider window would blunt the culling that follows.
        pads = radii[dense, None] + menu.reach[best]
        method = self._method(best, (z[dense] - pads).min(axis=0), (z[dense] + pads).max(axis=0), True)
        found = self._crowded(best, method, prices) if method else None
        return found if found and found.total < limit else None

    def _crowded(self, best: int, method: LatticeMethod, prices: _Prices) -> SparseCost | None:
        """Count the points and the targets, and take the blocks that gain, if they pay for the rest of the lattice."""
        job, targets, d = self._job, self._targets, self._job.points.d
        mesh = lattice_mesh(job, method, tuple(range(d)))
        wider, places = second_lattice(method, mesh)
        cells, (occupied, counts) = page_cells(wider), self._occupied(mesh)
        corners, crowds = count_pages(job.backend, [job.backend.lattice.cells(targets.x(), cells)], cells.sizes)

        # The outermost pages stand for all that lies beyond, and are left out.
        inner = ((corners > 0) & (corners + 1 < cells.sizes)).all(axis=1)
        counts *= ((occupied * SIDE >= mesh.guard) & (occupied * SIDE + 2 * mesh.guard < mesh.sizes)).all(axis=1)
        ratio, corners = max(round(_BLOCK / SIDE / method.spline.step), 1), corners[inner]
        points = occupied + round(-places[0][0] / SIDE), counts
        members, crowds, near = _blocks(cells.sizes, ratio, (corners, crowds[inner]), points)
        near *= (_BLOCK / (ratio * SIDE * method.spline.step)) ** d

        by_pairs = prices.pair * crowds * (near + _WALK)
        gains = (by_pairs - crowds * prices.read - (ratio * SIDE) ** d * prices.node) * (near > 0)
        ranked = np.argsort(-gains, kind="stable")[: min(np.count_nonzero(gains > 0), int(self._most_pages / ratio**d))]
        while gains[ranked].sum() > self._start[best]:
            taken = np.zeros(len(crowds), bool)
            taken[ranked] = True
            results = touched(np.sort(keys_of(corners[taken[members]])), wider, method.spline.order)
            if found := self._traced(best, method, mesh, places, occupied, results):
                share = min(crowds[ranked].sum() / targets.size, 1)
                own = found.total + share * targets.size * prices.read
                total = own + by_pairs[~taken].sum() + prices.setup * math.sqrt(1 - share)
                pays = own < by_pairs[ranked].sum() + prices.setup * share
                return found._replace(total=total) if pays else None
            # A later stage may take those that did not fit.
            ranked = ranked[: len(ranked) * 2 // 3]
        return None
