"""Prices the stages that a block's channels can share. Times are nanoseconds."""

import math
from typing import Any

import numpy as np

from gpukde.backend.constants import CHANNEL_LANES, DECAY, TILE, UNITS
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Budget
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.lattice.method import longest_run
from gpukde.engine.payload.columns import Payload
from gpukde.engine.payload.single import log2_floors
from gpukde.engine.planner import candidates
from gpukde.engine.planner.lattice_costs import LatticeCost, method_of
from gpukde.engine.planner.pair_costs import Probe, rates, visited_points
from gpukde.engine.request import Request


def channel_rates(backend: Backend) -> tuning.ChannelRates:
    if backend.device is None:
        return tuning.CPU_CHANNELS
    rate, shares = tuning.GPU_CHANNELS, tuning.CHANNEL_FLOAT64_SHARES.items()
    return rate._replace(**{name: getattr(rate, name) * max(1, share * backend.float64_cost) for name, share in shares})


def most_numbers(backend: Backend) -> int:
    """How many numbers one of a block's arrays may hold."""
    return min(tuning.BLOCK_ENTRIES, backend.room // 128)


def _least_floor(request: Request, payload: Payload) -> float:
    """The log2 of the lowest floor of a column, beside its own weight."""
    used = payload.counts > 0
    return float((log2_floors(request, payload)[used] - np.log2(payload.sizes[used])).min())


def image_bits(request: Request, payload: Payload, tolerance: float) -> float:
    """Images are left out where they add under 2 to the minus this, beside all of a column's weight at a peak."""
    depth = tuning.PAIR_DEPTH + 2 * request.points.d
    return min(depth - math.log2(tolerance), max(2 - _least_floor(request, payload), 0))


def count_images(request: Request, payload: Payload, job: Job) -> float:
    """The most images of one location."""
    domain, spec = request.domain, request.spec
    if domain is None:
        return 1
    bits = image_bits(request, payload, job.budget.tolerance)
    bits += 10 - job.points.d * math.log2(spec.factor_range[0])
    reach = math.sqrt(spec.squared_reach(bits)) * spec.factor_range[1] / UNITS
    widths = np.hypot.reduce(np.abs(np.linalg.inv(job.to_bandwidths)), axis=1)
    return math.prod(domain.needed(k, job.points.box, reach * widths[k]) for k in domain.axes)


def visited_by_channels(job: Job, m: int, seen: Probe) -> float:
    """How many points a location would visit in pruned pairs."""
    n, d, profile = job.points.n, job.points.d, job.spec.profile
    # All of a column's weight is held against each tile, so a tail is followed farther than for one column.
    farther = 1.5 ** (min(d, 4) / profile.a) if profile.family == DECAY else 1
    return float(visited_points(job, n, m, seen._replace(needed=seen.needed * farther + 1)).mean())


def pair_time(job: Job, payload: Payload, width: int) -> float:
    """For one pair, in one block of that many channels."""
    rate, n = channel_rates(job.backend), job.points.n
    channels = np.concatenate([payload.positives, payload.negatives[payload.negatives > 0]])
    width, fill = min(width, len(channels)), channels.mean() / n
    # The share of the tiles in which a channel has weights. A look at any other costs a twentieth as much.
    filled = float(np.minimum(channels * TILE / n, 1).mean()) + 0.05
    term = rate.term * (job.points.d * (1 + job.whitening.wide) + 8) * min(1, width * fill)
    return (term + width * (fill * rate.product + filled * rate.run / TILE)) / job.backend.power


def tail_time(job: Job, payload: Payload) -> float:
    """For shared pairs at one location that a block's lattice has left."""
    return tuning.TAIL_TILES * TILE * pair_time(job, payload, tuning.LATTICE_WIDTH) * 3.5 ** (job.points.d - 2)


def _menu(
    request: Request, payload: Payload, job: Job, point_set: PointSet, seen: Probe, gathers: bool
) -> candidates.Splines:
    """The splines for a column that weighs as much as most, with the floor of the most demanding one."""
    weight = float(np.median(payload.sizes[payload.counts > 0]))
    floor = _least_floor(request, payload) + math.log2(weight)
    job, peak = job._replace(budget=Budget(job.budget.tolerance, floor)), 1.5 * seen.peak * weight / point_set.weight
    return candidates.splines(job, point_set._replace(weight=weight), seen._replace(peak=peak), gathers)


def shared_lattice_cost(
    request: Request, payload: Payload, job: Job, point_set: PointSet, targets: Targets, seen: Probe
) -> tuple[LatticeCost, int] | None:
    """The best lattice with its time for one channel, and the most channels that fit. Arrays are (windows, splines)."""
    d, m, backend, run = job.points.d, request.locations.n, job.backend, longest_run(job.lattice_tolerance)
    counts = np.maximum(payload.positives, payload.negatives)
    if job.has_images or counts.max() > run:
        return None
    grid = targets.grid if d > 1 and job.whitening.is_diagonal else None
    grid = None if grid and max(map(len, grid.axes)) > tuning.LONGEST_AXIS else grid
    menu = _menu(request, payload, job, point_set, seen, not grid)
    boxes = candidates.windows(job, seen, seen.middle, not grid, True)
    margin = np.minimum(boxes.margin[:, None], menu.certified) + 1

    rate, guarded = channel_rates(backend), boxes.guarded[:, None]
    sizes = np.minimum(boxes.high - boxes.low, 1e12).T[:, :, None] / menu.step + menu.order * (1 + 2 * guarded)
    nodes = largest = current = sizes.prod(axis=0)
    outputs: Any = [len(axis) for axis in grid.axes] if grid else (sizes * menu.step + 2 * margin) / menu.reader_step
    blur: Any = 0.0
    for size, output in zip(sizes[list(grid.columns)] if grid else sizes, outputs, strict=True):
        current = current / size * output
        blur = blur + 2 * current * (np.minimum(2 * menu.reach / menu.step + 4, size) * rate.tap + rate.node)
        largest = np.maximum(largest, current)
    spread = counts.mean() * menu.order ** (d - 1) * (menu.order + 7) / 8 * rates(job).spread + 3 * nodes * rate.node
    read = blur * m / targets.size if grid else blur + m * menu.reader_order**d * rate.tap * 1.3
    # Without a look at the columns: a share of the locations that falls with the distance certified is left to pairs.
    tails = np.exp((3 - menu.certified) / tuning.TAIL_LENGTH) * (0.3 if targets.grid else 0.01) * 3.5 ** (d - 2)
    uncovered = np.maximum((~boxes.covered).mean(axis=1), 1 - boxes.held)[:, None]
    left = m * np.minimum(tails + 3 * uncovered, 1) * tail_time(job, payload) / tuning.LATTICE_WIDTH
    fitting = (
        most_numbers(backend) / np.maximum(largest * (1 if grid else 2), 2 * nodes) // CHANNEL_LANES * CHANNEL_LANES
    )
    times = (spread + read) / backend.power + left
    times *= np.where(fitting < tuning.LATTICE_WIDTH, tuning.NARROW_COST, 1)
    # A band's own rounding must fit the tolerance too.
    useless = (menu.certified < tuning.SHARED_DISTANCE) | (4 * d * menu.reach / menu.step > run)
    times[useless | (fitting < CHANNEL_LANES) | (uncovered > tuning.MOST_REDONE / 2)] = np.inf
    box, best = np.unravel_index(times.argmin(), times.shape)
    if times[box, best] == np.inf:
        return None
    method = method_of(seen.middle, boxes, box, menu, best, margin, not grid)
    cost = LatticeCost(method, float(menu.certified[best]), float(nodes[box, best]), float(times[box, best]))
    return cost, int(min(fitting[box, best], tuning.LATTICE_WIDTH))
