"""Chooses how to sum many columns: on a shared lattice, by shared pairs, or one by one. Times are nanoseconds."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.base import Backend
from gpukde.backend.constants import CHANNEL_LANES, DECAY, TILE, UNITS
from gpukde.backend.records import Budget
from gpukde.engine import accuracy, candidates, tuning
from gpukde.engine.costs import Probe, probe, rates
from gpukde.engine.job import Cloud, Job, Targets
from gpukde.engine.lattice import LatticeMethod, longest_run
from gpukde.engine.lattice_costs import LatticeCost
from gpukde.engine.payload.columns import Payload, SparseTable
from gpukde.engine.payload.single import column_request, log2_floors
from gpukde.engine.payload.stages import pair_rounding
from gpukde.engine.planner import Choice, choose
from gpukde.engine.request import LATTICE_DIMENSIONS, Request
from gpukde.engine.spline import Spline
from gpukde.engine.store import piece_rows
from gpukde.engine.tables import scattered_rows
from gpukde.engine.window import Window

# The heights of kernels that share a block are within 2 to this power of 1.
_HEIGHTS = 150


class PayloadChoice(NamedTuple):
    """The times of the three ways, which are infinite where they do not apply, and what each would do.

    `single` is the plan of a typical column alone, and `row` what shared pairs take for one location in one block.
    """

    times: dict[str, float]
    single: Choice | None
    lattice: LatticeCost | None = None
    prune: bool = False
    # The most channels and entries in a block.
    width: int = 1
    entries: int = 0
    row: float = math.inf

    @property
    def way(self) -> str:
        return min(self.times, key=lambda way: self.times[way] * (tuning.SHARED_GAIN if way == "columns" else 1))


def channel_rates(job: Job) -> tuning.ChannelRates:
    return tuning.CPU_CHANNELS if job.backend.device is None else tuning.GPU_CHANNELS


def most_numbers(backend: Backend) -> int:
    """How many numbers one of a block's arrays may hold."""
    return min(tuning.BLOCK_ENTRIES, backend.room // 128)


def image_bits(request: Request, tolerance: float, by_lattice: bool) -> float:
    """Images are left out where they add under 2 to the minus this, beside all of a column's weight at a peak."""
    depth = tuning.LATTICE_DEPTH if by_lattice else tuning.PAIR_DEPTH + 2 * request.points.d
    assert request.payload is not None
    with np.errstate(divide="ignore", invalid="ignore"):
        floors = log2_floors(request) - np.log2(request.payload.sizes)
    return min(depth - math.log2(tolerance), max(2 - float(np.nanmin(floors, initial=np.inf)), 0))


def _images(request: Request, job: Job, by_lattice: bool) -> tuple[float, float]:
    """The most images of one location, and how many whitened units from the points they may be."""
    domain, summand = request.domain, request.summand
    if domain is None:
        return 1, 0
    bits = image_bits(request, job.budget.tolerance, by_lattice) + 10 - job.points.d * math.log2(summand.factor_range[0])
    reach = math.sqrt(summand.squared_reach(bits)) * summand.factor_range[1]
    widths = np.hypot.reduce(np.abs(np.linalg.inv(job.to_bandwidths)), axis=1) / UNITS
    return math.prod(domain.needed(k, job.points.box, reach * widths[k]) for k in domain.axes), reach


def _single(request: Request, backend: Backend, targets: Targets) -> tuple[Choice | None, float]:
    """The plan of a column with about as many points as most, and the time of all columns like it."""
    payload, m = request.payload, request.locations.n
    assert payload is not None
    counts = payload.counts
    own = column_request(request, backend, int(np.where(counts, np.abs(counts - counts.mean()), np.inf).argmin()))
    job, rate = own.job(backend), channel_rates(request.job(backend))
    time = rate.column + m * rate.value / backend.power
    if not isinstance(payload.table, SparseTable):
        time += payload.table.n * 4 * rate.entry / backend.power
    if not own.points.n:
        return None, time * payload.k
    cloud = max(own.clouds(backend), key=lambda cloud: cloud.n)
    choice = choose(job, cloud, targets, m, request.method, first=True)
    return choice, time * payload.k + choice.nanoseconds * (np.count_nonzero(payload.negatives) + np.count_nonzero(payload.positives))


def _visited(job: Job, m: int, seen: Probe | None) -> float:
    """How many points a group of locations would visit in pruned pairs."""
    n, d = job.points.n, job.points.d
    if seen is None:
        return n
    cut = math.sqrt(job.summand.squared_reach(math.log2(10 / job.budget.tolerance))) / UNITS
    padding = seen.width * ((TILE / n) ** (1 / d) + (TILE / m) ** (1 / d)) / 2
    # All of a column's weight is held against each tile, so a tail is followed farther than for one column.
    farther = 1.5 ** (min(d, 4) / job.summand.profile.a) if job.summand.profile.family == DECAY else 1
    needed = seen.needed * farther * (1 + min(padding / cut, 1)) ** min(d, 3)
    return float(np.minimum(needed + (2 + 2 ** min(d, 4)) * TILE, n).mean())


def _pair_time(job: Job, payload: Payload, width: int) -> float:
    """For one pair in one block of that width."""
    rate, n = channel_rates(job), job.points.n
    channels = np.concatenate([payload.positives, payload.negatives[payload.negatives > 0]])
    width, fill = min(width, len(channels)), channels.mean() / n
    runs = float(np.minimum(channels * TILE / n, 1).mean()) / TILE
    term = rate.term * (job.points.d * (1 + job.frame.wide) + 8) * min(1, width * fill)
    return (term + width * (fill * rate.product + runs * rate.run + rate.run / TILE / 20)) / job.backend.power


def _lattice(
    request: Request, job: Job, cloud: Cloud, targets: Targets, seen: Probe, row: float
) -> tuple[LatticeCost, int] | None:
    """The best lattice with its time for one channel, and the most channels that fit."""
    payload, d, m, backend = request.payload, job.points.d, request.locations.n, job.backend
    assert payload is not None
    images, image_reach = _images(request, job, True)
    counts = np.maximum(payload.positives, payload.negatives)
    if images > tuning.SHARED_IMAGES or counts.max() > longest_run(job.lattice_tolerance):
        return None
    grid = targets.grid if d > 1 and job.frame.is_diagonal else None
    grid = None if grid and max(map(len, grid.axes)) > tuning.LONGEST_AXIS else grid
    # The menu is for a column like most, with the floor of the most demanding one.
    used = payload.counts > 0
    weight = float(np.median(payload.sizes[used]))
    floor = float((log2_floors(request)[used] - np.log2(payload.sizes[used])).min()) + math.log2(weight) - 1.2 * job.has_images
    typical = job._replace(budget=Budget(job.budget.tolerance, floor))
    peak = 1.5 * seen.peak * weight / cloud.weight
    menu = candidates.splines(typical, cloud._replace(weight=weight), seen._replace(peak=peak), not grid)
    boxes = candidates.windows(job, seen, seen.middle, not grid, True)
    margin = np.minimum(boxes.margin[:, None], menu.certified) + 1
    margin = np.where(margin > 0, np.maximum(margin, image_reach / UNITS), margin)

    rate, single, guarded = channel_rates(job), rates(job), boxes.guarded[:, None]
    sizes = np.minimum(boxes.high - boxes.low, 1e12).T[:, :, None] / menu.step + menu.order * (1 + 2 * guarded)
    nodes = largest = current = sizes.prod(axis=0)
    outputs = [len(axis) for axis in grid.axes] if grid else (sizes * menu.step + 2 * margin) / menu.reader_step
    blur: NDArray | float = 0.0
    for size, output in zip(sizes[list(grid.columns)] if grid else sizes, outputs, strict=True):
        current = current / size * output
        blur = blur + 2 * current * (np.minimum(2 * menu.reach / menu.step + 4, size) * rate.tap + rate.node)
        largest = np.maximum(largest, current)
    spread = counts.mean() * menu.order ** (d - 1) * (menu.order + 7) / 8 * single.spread + 3 * nodes * rate.node
    read = blur * m / targets.size if grid else blur + m * menu.reader_order**d * rate.tap * 1.3
    # Without a look at the columns: a share of the locations that falls with the distance certified is left to pairs.
    tails = np.exp((3 - menu.certified) / tuning.TAIL_LENGTH) * (0.3 if targets.grid else 0.01) * 3.5 ** (d - 2)
    uncovered = np.maximum((~boxes.covered).mean(axis=1), 1 - boxes.held)[:, None]
    left = np.minimum(tails + 3 * uncovered, 1)
    times = (spread + read * math.sqrt(images)) / backend.power + m * left * row / tuning.LATTICE_WIDTH
    fitting = most_numbers(backend) / largest // CHANNEL_LANES * CHANNEL_LANES
    times = times * np.where(fitting < tuning.LATTICE_WIDTH, tuning.NARROW_COST, 1)
    useless = (menu.certified < tuning.SHARED_DISTANCE) | (4 * d * menu.reach / menu.step > longest_run(job.lattice_tolerance))
    times[useless | (fitting < CHANNEL_LANES) | (uncovered > tuning.MOST_REDONE / 2)] = np.inf
    box, best = np.unravel_index(times.argmin(), times.shape)
    if times[box, best] == np.inf:
        return None
    method = LatticeMethod(
        Spline(int(menu.order[best]), float(menu.step[best])),
        Window(*(tuple(values.tolist()) for values in (seen.middle, boxes.low[box], boxes.high[box]))),
        bool(boxes.guarded[box]),
        float(menu.reach[best]),
        None if grid else Spline(int(menu.reader_order[best]), float(menu.reader_step[best])),
        float(margin[box, best]),
    )
    cost = LatticeCost(method, float(menu.certified[best]), float(nodes[box, best]), float(times[box, best]))
    return cost, int(min(fitting[box, best], tuning.LATTICE_WIDTH))


def _share_apart(request: Request, backend: Backend, targets: Targets, certified: float) -> float:
    """Judged by a few columns, the share of them that are too far from many locations for a lattice to serve."""
    assert request.payload is not None
    used, apart = np.flatnonzero(request.payload.counts), []
    for column in used[scattered_rows(len(used), 1 + len(used) // 12)[:4]].tolist():
        own = column_request(request, backend, column)
        job, cloud = own.job(backend), max(own.clouds(backend), key=lambda cloud: cloud.n)
        seen = probe(job, cloud, targets)
        apart.append(((seen.distances > certified + 2) & (seen.needed > 0)).mean() > tuning.MOST_REDONE)
    return float(np.mean(apart))


def _can_share(request: Request, job: Job) -> bool:
    points, payload, summand = request.points, request.payload, request.summand
    assert payload is not None
    heights = points.d * max(abs(math.log2(factor)) for factor in summand.factor_range)
    return (
        bool((payload.fit & (payload.counts > 0)).any())
        and points.table.n <= piece_rows(job.backend, points.d)
        and heights <= _HEIGHTS
        and pair_rounding(points.n) <= job.budget.tolerance / 2
        and job.frame.reach <= accuracy.tilted_limit(job.frame, job.budget.tolerance)
    )


def choose_way(request: Request, backend: Backend) -> PayloadChoice:
    """For a request with a payload and at least one location."""
    payload, job, m, n = request.payload, request.job(backend), request.locations.n, request.points.n
    assert payload is not None
    _, targets = next(request.batches(backend, most_numbers(backend) // tuning.LATTICE_WIDTH))
    single, alone = _single(request, backend, targets)
    times = {"columns": alone, "pairs": math.inf, "lattice": math.inf}
    if not _can_share(request, job):
        return PayloadChoice(times, single)

    rate, latency, (cloud,) = channel_rates(job), rates(job).latency, request.clouds(backend)
    entries, is_sparse = most_numbers(backend), isinstance(payload.table, SparseTable)
    channels = payload.k + int(np.count_nonzero(payload.negatives))
    read = max(payload.counts.mean() * 2, n / TILE) if is_sparse else n
    fitting = max(int(entries // read), 1)
    common = 40 * latency + (n + m) * 2 * rates(job).order + channels * (read * rate.entry + m * rate.value) / backend.power

    def blocks(width: int) -> tuple[int, int]:
        """How many blocks there are, and their channels with the spare ones."""
        count = -(-channels // min(width, fitting))
        return count, count * -(-channels // count // CHANNEL_LANES) * CHANNEL_LANES

    width = min(tuning.PAIR_WIDTH, fitting)
    is_long = n * m * blocks(width)[0] * _pair_time(job, payload, width) > tuning.PROBE_LATENCIES * latency
    seen = probe(job, cloud, targets) if is_long or request.method == "lattice" else None
    visited = _visited(job, min(m, entries // min(width, channels)), seen)
    prune = {"direct": False, "pruned": True}.get(request.method, seen is not None)
    images = _images(request, job, False)[0]
    if request.method != "lattice" and images <= tuning.SHARED_IMAGES:
        row = (visited if prune else n) * _pair_time(job, payload, width) * math.sqrt(images)
        times["pairs"] = common + blocks(width)[0] * (max(m, rate.group * backend.power) * row + 4 * latency)
    choice = PayloadChoice(times, single, None, prune, width, entries)
    if seen is None or request.method not in ("auto", "lattice") or job.points.d > LATTICE_DIMENSIONS:
        return choice
    row = tuning.TAIL_TILES * TILE * _pair_time(job, payload, tuning.LATTICE_WIDTH) * 3.5 ** (job.points.d - 2)
    if not request.summand.fits_lattice or not (found := _lattice(request, job, cloud, targets, seen, row)):
        return choice
    count, padded = blocks(found[1])
    times["lattice"] = common + padded * found[0].total + count * 20 * latency
    if choice.way == "lattice" and count <= tuning.FEW_BLOCKS and found[0].certified < tuning.SHARED_FAR:
        times["lattice"] += alone * _share_apart(request, backend, targets, found[0].certified)
    if choice.way != "lattice":
        return choice._replace(lattice=found[0])
    row = row if images <= tuning.SHARED_IMAGES else math.inf
    return PayloadChoice(times, single, found[0], True, min(found[1], fitting), entries, row)
