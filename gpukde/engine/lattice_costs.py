"""Chooses a lattice: its window, its spline's order and step, and its reach. Times are nanoseconds."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND
from gpukde.engine import spline, tuning
from gpukde.engine.costs import PairCost, Probe, rates
from gpukde.engine.job import Cloud, Job, Targets
from gpukde.engine.lattice import LatticeMethod, longest_run
from gpukde.engine.window import Window, whiten, whitened_box

# A Gaussian is under 1e-338 here, which is below any density that is not reported as zero.
_LONGEST_REACH = 39.5
# Points beyond a guard spoil the bounds for about so many bandwidths inside it.
_SPOILED = 5
# A spline that certifies less far fails even among the points.
_LEAST_CERTIFIED = 3.5


class LatticeCost(NamedTuple):
    """`certified` is the distance from a point, in bandwidths, out to which values should pass."""

    method: LatticeMethod
    certified: float
    nodes: float
    total: float


class _Menu(NamedTuple):
    """Splines that spread, each with one that gathers, the distance they certify, and their error near a peak."""

    order: NDArray
    step: NDArray
    reader_order: NDArray
    reader_step: NDArray
    certified: NDArray
    bulk_error: NDArray


@functools.lru_cache(maxsize=64)
def _menu(tolerance: float, d: int, gathers: bool) -> _Menu:
    order, step = (axis.ravel() for axis in np.meshgrid(spline.ORDERS, spline.STEPS))
    allowed = 0.6 * tolerance / (1 + gathers)

    def distance(order: Any, step: Any) -> NDArray:
        return spline.certified_distance(order, step, allowed - (d - 1) * spline.aliasing(order, step, 1))

    certified, reader_order, reader_step = distance(order, step), order, step
    if gathers:
        # A higher order certifies as far on a coarser second lattice, which makes the bands cheaper.
        higher = np.where(order < 8, 8, 12)
        ratio = np.max([k * (distance(higher, k * step) >= certified) for k in (1, 2, 4, 8, 16)], axis=0)
        useful = (ratio > 1) & (certified > 0)
        reader_order, reader_step = np.append(order, higher[useful]), np.append(step, (ratio * step)[useful])
        order, step, certified = (np.append(values, values[useful]) for values in (order, step, certified))
    bulk = spline.aliasing(order, step, order / 3) + gathers * spline.aliasing(reader_order, reader_step, order / 3)
    return _Menu(order, step, reader_order, reader_step, certified, d * bulk)


def _stencil(order: NDArray, d: int, rate: tuning.Rates) -> NDArray:
    """A stencil's cost in cache lines: those that it touches, and the work on its weights."""
    return order ** (d - 1) * (order + 7) / 8 + order**2 * rate.stencil * (2 if d == 1 else 1)


def _windows(job: Job, seen: Probe, anchor: NDArray, least: NDArray, most: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """The candidates' low and high corners, and the share of points that each holds.

    Each is the hull of the sampled points within some distance of the anchor, which is one of them. All the
    points lie between `least` and `most`.
    """
    z = whiten(job, seen.points, anchor).T.copy()
    d, size = z.shape
    low, high, counts = z.min(axis=1)[None], z.max(axis=1)[None], np.array([size])
    if math.prod((4 * (high[0] - low[0]) + 50).tolist()) > tuning.SMALL_LATTICE:
        distances = np.abs(z).max(axis=0)
        order = distances.argsort()
        radii = np.geomspace(3, tuning.LARGEST_LATTICE ** (1 / d) / 4, tuning.WINDOWS)
        counts = np.unique(np.append(distances[order].searchsorted(radii), size))
        low, high = (extreme.accumulate(z[:, order], axis=1).T[counts - 1] for extreme in (np.minimum, np.maximum))
    # All the points reach farther than a sample. Take their box where that costs little more.
    spans = (high - low) * (counts == size)[:, None]
    pad = 0.2 * spans + _SPOILED
    limit = pad + (0.3 * spans + 4) * (job.frame.matrix.shape[1] == 1)
    low, high = np.where(low - limit <= least, least, low - pad), np.where(high + limit >= most, most, high + pad)
    return low, high, counts / size


def lattice_cost(
    job: Job, cloud: Cloud, targets: Targets, m: int, seen: Probe, pairs: PairCost, first: bool, forced: bool
) -> LatticeCost | None:
    """The best lattice, with what it leaves for later, or None if none fits in memory.

    The `first` lattice of a job hardly depends on the locations, so that an estimator can keep it. One that is
    `forced` covers as much as it can, even where pairs would be faster.
    """
    d, n, rate, power, (tolerance, log2_floor) = (
        job.points.d,
        cloud.n,
        rates(job),
        job.backend.power,
        job.budget,
    )
    each = np.broadcast_to(pairs.each, seen.distances.shape) / len(seen.distances)
    grid = targets.grid if d > 1 and job.frame.matrix.shape[1] == 1 else None
    if grid and max(map(len, grid.axes)) > tuning.LONGEST_AXIS:
        grid = None
    order, step, reader_order, reader_step, certified, bulk_error = _menu(tolerance, d, grid is None)

    # Bands must reach until all that they cut off is small beside a certified value, or beside the floor.
    lost = math.log(24 * d * cloud.weight)
    floor_reach = math.sqrt(2 * max(lost - log2_floor * math.log(2), 8))
    under_floor = bulk_error * 1.2 * seen.peak <= 2**log2_floor
    certified = np.where(under_floor, _LONGEST_REACH, certified)
    reach = np.minimum(np.sqrt(certified**2 + 2 * max(lost - math.log(tolerance), 8)), min(floor_reach, _LONGEST_REACH))
    usable = (reach * reader_step <= spline.MOST_PHASE) & (certified >= _LEAST_CERTIFIED)
    # A band's own rounding must fit the tolerance too.
    usable &= 2 * d * reach / step < longest_run(tolerance) / 2

    anchor = seen.middle
    if not first:
        anchor = seen.points[np.square(whiten(job, seen.points, seen.locations[each.argmax()])).sum(axis=1).argmin()]
    least, most = whitened_box(job, job.points.box, anchor)
    low, high, held = _windows(job, seen, anchor, least, most)
    z = whiten(job, seen.locations, anchor)
    guarded = np.asarray(((low > least) | (high < most)).any(axis=1))
    below, above = low[:, None] - z, z - high[:, None]
    beyond = np.maximum(below, above).max(axis=2)
    spoiled = (low > least)[:, None] & (below > -_SPOILED) | (high < most)[:, None] & (above > -_SPOILED)
    covered = ~spoiled.any(axis=2) & (beyond <= (np.inf if grid or not first else 3))
    enclosed = ((low > least) & (high < most)).all(axis=1)
    wanted = np.full(len(low), 3.0) if first else np.where(covered, beyond, 0).max(axis=1, initial=0)
    margin = np.minimum(np.where(enclosed, 1 - _SPOILED, wanted)[:, None], certified) + 1

    # Arrays from here on are (windows, splines).
    sizes = np.minimum(high - low, 1e12).T[:, :, None] / step + order * (1 + 2 * guarded[:, None])
    nodes, usual = sizes.prod(axis=0), 16 ** math.ceil(math.log(max(m / n, 1 / 32), 16)) * n / 2
    outputs = [float(len(axis)) for axis in grid.axes] if grid else list((sizes * step + 2 * margin) / reader_step)
    products, entries, largest, current = 0.0, 0.0, nodes, nodes
    for size, output in zip(sizes[list(grid.columns)] if grid else sizes, outputs, strict=True):
        length = np.minimum(2 * reach / step + BAND * size / output, size)
        current = current / size * output
        products = products + 2 * current * (length + rate.node / rate.product) * (4 if d == 1 else 1)
        entries = entries + length * (output if grid else np.minimum(output, BAND + guarded[:, None] * length))
        largest = np.maximum(largest, current)
    folds = n // longest_run(tolerance) * (rate.latency / 20 + 2 * rate.node * nodes / power)
    # Rows are sorted before they touch a lattice that no cache holds.
    sorting = rate.order * np.minimum(nodes / tuning.CACHED_NODES, 1) ** 2
    build = n * (_stencil(order, d, rate) * rate.spread + sorting) + nodes * rate.node + products * rate.product
    build = build / power + folds
    build += entries * tuning.ENTRY / min(2, job.backend.threads) + 4 * rate.latency
    read = (3 * rate.node + (0 if grid else _stencil(reader_order, d, rate) * rate.gather)) / power

    left = pairs.setup * (1 - held) + (~covered).dot(each)
    if first:
        # Without a look at the locations: a share that falls with the distance certified is in the tails.
        tails = np.exp((3 - certified) / tuning.TAIL_LENGTH) * ~under_floor
        fixed = build + left[:, None]
        tail_costs = (
            tails * rate.tail_point / power,
            tails * rate.tail_location / power * (1 if targets.grid else 0.3) * 2 ** (d - 2),
        )
        steady = fixed + n * tail_costs[0] + (m if grid else usual) * (read + tail_costs[1])
        total = fixed + n * tail_costs[0] + m * (read + tail_costs[1])
    else:
        missed = 1.0 * ((seen.distances[:, None] > certified) & (reach < floor_reach))
        share = covered.dot(missed) / len(each) + (~covered).mean(axis=1)[:, None]
        later = (covered * each).dot(missed) + pairs.setup * held[:, None] * np.sqrt(share)
        steady = total = build + m * read + left[:, None] + later

    if forced:
        steady = steady + 1e12 * (2 - held - covered.mean(axis=1))[:, None]
    room = min(
        *(fixed + (n + m) * more for fixed, more in tuning.LATTICE_BYTES), job.points.store(job.backend).room // 2
    )
    steady = np.where(usable & (8 * (nodes + 3 * largest + 2 * entries) <= room), steady, np.inf)
    window, best = np.unravel_index(steady.argmin(), steady.shape)
    if steady[window, best] == np.inf:
        return None
    box = Window(tuple(anchor.tolist()), tuple(low[window].tolist()), tuple(high[window].tolist()))
    spreader = spline.Spline(int(order[best]), float(step[best]))
    reader = None if grid else spline.Spline(int(reader_order[best]), float(reader_step[best]))
    method = LatticeMethod(
        spreader, box, bool(guarded[window]), float(reach[best]), reader, float(margin[window, best])
    )
    return LatticeCost(method, float(certified[best]), float(nodes[window, best]), float(total[window, best]))
