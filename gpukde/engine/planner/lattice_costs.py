"""Prices the candidate lattices and picks one. Times are nanoseconds, in arrays of (windows, splines)."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.lattice.cells import cells_across
from gpukde.engine.lattice.core import Core, find_core
from gpukde.engine.lattice.method import LatticeMethod, longest_run, tap_rounding
from gpukde.engine.lattice.spline import ORDERS, Spline
from gpukde.engine.lattice.window import Window, grid_box, whiten
from gpukde.engine.planner import candidates
from gpukde.engine.planner.candidates import Splines, Windows, blurred_lattices, stencil_lines
from gpukde.engine.planner.page_costs import Sparse
from gpukde.engine.planner.pair_costs import PairCost, Probe, culling_cost, probe, rates
from gpukde.engine.tables import GridTable

# A spline that certifies fewer bandwidths fails even among the points.
_LEAST_DISTANCE = 3.5
# About how far beyond the points an image can matter.
_IMAGES_MARGIN = 9.0
# In 1-D with so many points, gathering as far out as values pass costs less than a likely pass to cull them all.
_LONG_LINE = 2e6
# For a forced lattice, these outweigh any time: the share that it leaves out, and above that, a useless spline.
_LEFT_OUT, _USELESS = 1e12, 1e14
# By dimension: the latencies that it takes to find a core, and the share of the points that one usually leaves.
_SEARCH_LATENCIES, _USUAL_RIM = {1: math.inf, 2: 45, 3: 160}, {2: 0.05, 3: 0.08}
# The share of a window's length that a core usually spans.
_CORE_SPAN = 0.7
# By dimension: a sparse lattice is looked for if all else would take so many latencies.
_LEAST_SPARSE = {1: math.inf, 2: 300, 3: 1500}
# To be worth trying instead, it must certify so many times as far.
_FARTHER = 1.5
# A far location that needs this share of the points faces a dense edge, not a thin tail.
_DENSE_EDGE = 4e-4

# The host's time for reading a grid off a second lattice.
_READER_LATENCIES = 8


class LatticeCost(NamedTuple):
    """`certified` is the distance from a point, in bandwidths, out to which values should pass.

    The `method` is a `LatticeMethod`, a `MixtureMethod`, or a `StripMethod`, whose `nodes` are those of its remainder.
    Beyond dense edges, what a first lattice leaves may take much longer than its `total` allows for: its `tails`.
    """

    method: Any
    certified: float
    nodes: float
    total: float
    tails: float = 0.0


class _Work(NamedTuple):
    """The time to `spread` all the points, and for the `rest` of making a lattice and blurring it."""

    nodes: NDArray
    spread: NDArray
    rest: NDArray
    memory: NDArray


def _build(job: Job, n: int, grid: GridTable | None, boxes: Windows, menu: Splines, margin: NDArray) -> _Work:
    d, rate, guarded = job.points.d, rates(job), boxes.guarded[:, None]
    sizes = np.minimum(boxes.high - boxes.low, 1e12).T[:, :, None] / menu.step + menu.order * (1 + 2 * guarded)
    nodes = largest = current = sizes.prod(axis=0)
    outputs: Any = [len(axis) for axis in grid.axes] if grid else (sizes * menu.step + 2 * margin) / menu.reader_step
    work, entries = nodes * rate.node, 0.0
    for size, output in zip(sizes[list(grid.columns)] if grid else sizes, outputs, strict=True):
        length = np.minimum(2 * menu.reach / menu.step + BAND * size / output, size)
        current = current / size * output
        work = work + blurred_lattices(job) * current * (length * rate.product + rate.node) * (4 if d == 1 else 1)
        entries = entries + length * (output if grid else np.minimum(output, BAND + guarded * length))
        largest = np.maximum(largest, current)
    # Rows are sorted before they touch a lattice that no cache holds.
    sorting = rate.order * np.minimum(nodes / tuning.CACHED_NODES, 1) ** 2
    folds = n // longest_run(job.lattice_tolerance)
    taps = np.where(tap_rounding(job, menu.order) > 0, tuning.GPU.stencil, rate.stencil)
    spread = n * (stencil_lines(menu.order, d, taps) * rate.spread + sorting)
    work += entries * rate.entry + folds * 2 * rate.node * nodes
    on_host = (4 + folds / 20) * rate.latency
    # Many moments are gathered a few at a time, unless images will read them again.
    held = blurred_lattices(job) if grid or job.has_images else min(blurred_lattices(job), 4)
    memory = 8 * (nodes + (held + 1) * largest + blurred_lattices(job) * entries)
    return _Work(nodes, spread / job.backend.power, work / job.backend.power + on_host, memory)


def _best_core(
    job: Job, n: int, grid: GridTable | None, boxes: Windows, box: np.intp, menu: Splines, best: np.intp, margin: float
) -> tuple[Spline, float, float] | None:
    """The spline for a core within one of the candidates, with its time and its bytes."""
    order, step = candidates.cores(job.lattice_tolerance, job.points.d)
    if not len(order):
        return None
    span = (boxes.high - boxes.low)[box, None]
    inner = boxes._replace(low=0 * span, high=_CORE_SPAN * span, guarded=np.zeros(1, bool))
    cores = Splines(order, step, *(field[best] for field in menu[2:]))
    work = _build(job, n, grid, inner, cores, np.array(margin + (1 - _CORE_SPAN) * span.mean() / 2))
    # Each point is sifted, and the two lattices' results are added.
    extra = rates(job).node * (0.6 * n + (grid.n if grid else 0)) / job.backend.power
    times = (work.spread + work.rest)[0] + extra
    index = times.argmin()
    return Spline(int(order[index]), float(step[index])), times[index], work.memory[0, index]


def method_of(
    anchor: NDArray, boxes: Windows, box: np.intp, menu: Splines, best: np.intp, margin: NDArray, gathers: bool
) -> LatticeMethod:
    """One of the candidates."""
    return LatticeMethod(
        Spline(int(menu.order[best]), float(menu.step[best])),
        Window(*(tuple(values.tolist()) for values in (anchor, boxes.low[box], boxes.high[box]))),
        bool(boxes.guarded[box]),
        float(menu.reach[best]),
        Spline(int(menu.reader_order[best]), float(menu.reader_step[best])) if gathers else None,
        float(margin[box, best]),
    )


def _find_core(job: Job, point_set: PointSet, method: LatticeMethod, spline: Spline) -> Core | None:
    details = method.window, spline, method.reach
    return job.prepared(point_set.key, (details, job.lattice_tolerance), lambda: find_core(job, point_set, *details))


def _through_second_lattice(job: Job, grid: GridTable, method: LatticeMethod) -> LatticeMethod:
    """The method with a reader, if the grid is so much finer than the lattice that this spares work in the bands."""
    rate, step, span = rates(job), method.spline.step, np.subtract(method.window.high, method.window.low)
    length, reader = 2 * method.reach / step, Spline(ORDERS[-1], step)
    direct = grid.n * length * (2 if method.core else 1)
    limit = direct - _READER_LATENCIES * rate.latency * job.backend.power / rate.product / blurred_lattices(job)
    if limit < grid.n * (reader.order + BAND) or grid.columns != tuple(range(grid.d)):
        return method
    low, high = grid_box(job, grid, np.array(method.window.anchor))
    margin = max(*np.subtract(method.window.low, low), *(high - method.window.high), 0) + 0.1
    nodes = np.prod((span + 2 * min(margin, 1e9)) / step + reader.order)
    # Read directly, the axes before the last take less work than it does, by the lattice's coarseness.
    coarseness = (nodes / grid.n) ** (1 / grid.d)
    fits = direct * grid.d * nodes / grid.n + grid.n * (reader.order + BAND) < limit * (1 + coarseness)
    return method._replace(reader=reader, margin=float(margin)) if fits else method


def _useless(job: Job, menu: Splines) -> NDArray:
    """A band's own rounding must fit the tolerance too."""
    longest = 4 * job.points.d * menu.reach / menu.step
    return (menu.certified < _LEAST_DISTANCE) | (longest > longest_run(job.lattice_tolerance))


def _banded_grid(job: Job, targets: Targets) -> GridTable | None:
    """The grid that the targets lie within, if bands can go straight to its nodes."""
    grid = targets.within if job.points.d > 1 and job.whitening.is_diagonal else None
    return grid if grid and max(map(len, grid.axes)) <= tuning.LONGEST_AXIS else None


def lattice_room(job: Job, rows: int) -> int:
    """The bytes that a lattice may take, in a job with so many points and locations."""
    return min(job.backend.room // 2, *(int(base + rows * more) for base, more in tuning.LATTICE_BYTES))


def _reaching(job: Job, point_set: PointSet, seen: Probe, gathers: bool, least: float) -> Splines:
    """The splines of a sparse lattice that certifies at `least` so far."""
    menu = candidates.splines(job, point_set, seen, gathers, near=gathers)
    useful = ~_useless(job, menu) & (menu.complete | (menu.certified >= least))
    return Splines(*(field[useful] for field in menu))


def far_lattice_cost(
    job: Job, point_set: PointSet, targets: Targets, window: Window, limit: float
) -> LatticeCost | None:
    """A sparse lattice that reaches all the targets within a grid, if it should take under `limit`.

    The points all lie in the `window`, and none of them is lone.
    """
    seen, grid = probe(job, point_set, targets), _banded_grid(job, targets)
    menu = _reaching(job, point_set, seen, False, min(tuning.CORNER * seen.distances.max(), candidates.LONGEST_REACH))
    if grid is None or not len(menu.step):
        return None
    room = lattice_room(job, job.points.n + grid.n)
    plan = Sparse(job, point_set, targets, seen, np.array(window.anchor), menu, room).around(grid, window, limit)
    return plan and LatticeCost(*plan)


def _sparse(
    job: Job,
    point_set: PointSet,
    targets: Targets,
    m: int,
    seen: Probe,
    anchor: NDArray,
    pairs: PairCost,
    least: float,
    limit: float,
    room: float,
) -> LatticeCost | None:
    """A sparse lattice that certifies at `least` so far, if it should take under `limit`.

    One that is planned from a sample lacks pages, and only tells that a dense lattice is not the best.
    """
    if limit <= _LEAST_SPARSE[job.points.d] * rates(job).latency:
        return None
    grid = _banded_grid(job, targets)
    menu = _reaching(job, point_set, seen, not grid, least)
    if not len(menu.step):
        return None
    # Each batch of locations gets one of its own.
    batches = m / targets.size
    sparse = Sparse(job, point_set, targets, seen, anchor, menu, room)
    pairs, limit = pairs._replace(each=pairs.each / batches), limit / batches
    plan = sparse.on_grid(grid, pairs, limit) if grid else sparse.scattered(pairs, limit)
    return plan and LatticeCost(*plan[:3], plan.total * batches)


def lattice_cost(
    job: Job, point_set: PointSet, targets: Targets, m: int, seen: Probe, pairs: PairCost, first: bool, forced: bool
) -> LatticeCost | None:
    """The best lattice, with what it leaves for later, or None if none fits in memory.

    The `first` lattice of a job hardly depends on the locations, so that an estimator can keep it. One that is
    `forced` covers as much as it can, even where pairs would be faster.
    """
    d, n, rate, power = job.points.d, point_set.n, rates(job), job.backend.power
    each = np.broadcast_to(pairs.each, seen.distances.shape) / len(seen.distances)
    grid = _banded_grid(job, targets) and targets.grid
    anchor = seen.middle
    if not first:
        anchor = seen.points[np.square(whiten(job, seen.points, seen.locations[each.argmax()])).sum(axis=1).argmin()]
    menu, boxes = (
        candidates.splines(job, point_set, seen, not grid),
        candidates.windows(job, seen, anchor, not grid, first),
    )
    margin = np.minimum(boxes.margin[:, None], menu.certified) + 1
    if first and job.has_images:
        margin = np.where(margin > 0, _IMAGES_MARGIN, margin)
    elif first and d == 1 and n >= _LONG_LINE:
        margin = np.where(margin > 0, menu.certified + 1, margin)
    nodes, by_point, fixed, memory = _build(job, n, grid, boxes, menu, margin)
    fixed += ((first * pairs.setup + pairs.among) * (1 - boxes.held) + (~boxes.covered).dot(each))[:, None]
    read = (3 * rate.node + (0 if grid else stencil_lines(menu.reader_order, d, rate.stencil) * rate.gather)) / power
    read = read * blurred_lattices(job) / 2

    if first:
        # Without a look at the locations: a share that falls with the distance certified is in the tails.
        tails = np.exp((3 - menu.certified) / tuning.TAIL_LENGTH) / power
        by_point += n * tails * rate.tail_point
        read = read + tails * rate.tail_location * (1 if targets.grid else 0.3) * 3.5 ** (d - 2)
        if rate.stage:
            # A grid's corners lie beyond its farthest sampled node.
            farthest = tuning.CORNER * seen.distances.max() if targets.grid else 0
            short = np.where(farthest > menu.certified, 1, np.minimum(tails * power, 1)) * ~menu.complete
            fixed += rate.stage * np.maximum(short, boxes.guarded[:, None])
        # In steps of sixteen, so that similar calls get the same lattice.
        rough_m = m if grid else 16 ** math.ceil(math.log(max(m / n / 2, 1 / 32), 16)) * n / 2
    else:
        missed = 1.0 * ((seen.distances[:, None] > menu.certified) & ~menu.complete)
        share = boxes.covered.dot(missed) / len(each) + (~boxes.covered).mean(axis=1)[:, None]
        fixed += (boxes.covered * each).dot(missed) + pairs.start_beyond(menu.certified, share)
        rough_m = m

    score = fixed + rough_m * read + np.where(_useless(job, menu), _USELESS if forced else np.inf, 0)
    if forced:
        score += _LEFT_OUT * (2 - boxes.held - boxes.covered.mean(axis=1))[:, None]
    room = lattice_room(job, n + m)
    score[memory > room] = np.inf
    box, best = np.unravel_index((score + by_point).argmin(), score.shape)
    if score[box, best] == np.inf:
        return None
    method, points_time = method_of(anchor, boxes, box, menu, best, margin, not grid), by_point[box, best]

    # A wide window has more cells to search.
    width = max(cells_across(job, float((boxes.high - boxes.low)[box].max())) / tuning.CULLING_CELLS[d], 1)
    search = _SEARCH_LATENCIES[d] * rate.latency * width**2 + rate.stage / 4
    if points_time > 2 * search and (found := _best_core(job, n, grid, boxes, box, menu, best, method.margin)):
        spline, core_time, core_memory = found
        limit, rest = score[box, best] + points_time, np.where(memory[box] + core_memory > room, np.inf, score[box])
        if (
            (rest + core_time + _USUAL_RIM[d] * by_point[box]).min() + search < limit
            and (core := _find_core(job, point_set, method, spline))
            and (rest + (times := core_time + core.rim_share * by_point[box])).min() < limit
        ):
            best = (rest + times).argmin()
            method = method_of(anchor, boxes, box, menu, best, margin, not grid)._replace(core=core)
            points_time = times[best]
    far, least = seen.distances > menu.certified[best], 0.0
    total = (fixed + m * read)[box, best] + points_time + culling_cost(job, n) * (far.any() and not menu.complete[best])
    # A spline that is only good enough for the floor leaves no room for a reader of its own order.
    has_room = method.spline.order < ORDERS[-1] or not menu.complete[best]
    if grid and m == grid.n and has_room and (job.walls or not job.has_images):
        method = _through_second_lattice(job, grid, method)
    dense = LatticeCost(method, float(menu.certified[best]), float(nodes[box, best]), float(total))
    # Far from islands and curves, each location needs many of their points, and the tails take longer than the rest.
    if first and grid and not menu.complete[best] and np.count_nonzero(far & (seen.needed > _DENSE_EDGE * n)) > 1:
        tails = each @ far + pairs.start_beyond(dense.certified, far.mean() ** 2) / 2
        dense, total, least = dense._replace(tails=float(tails)), total + tails, _FARTHER * dense.certified
    elif first and boxes.covered[box].all():
        total = 0
    limit = min(total, np.inf if forced else pairs.total * (1 if first else tuning.LATER_GAIN))
    return _sparse(job, point_set, targets, m, seen, anchor, pairs, least, limit, room) or dense
