"""Prices pairs on the bricks of a grid. Times are nanoseconds, and lengths are in bandwidths."""

import math

import numpy as np

from gpukde.backend.constants import BRICK, TILE
from gpukde.engine import tuning
from gpukde.engine.job import Job, Targets
from gpukde.engine.lattice.window import grid_box
from gpukde.engine.pairs.bricks import SIDES, brick_rounding
from gpukde.engine.pairs.sums import PairMethod
from gpukde.engine.planner.pair_costs import PairCost, Probe, ordering, packing_cost, rates, squared_margin

# What a brick costs in any case, for its nodes, its boxes and its nearest tiles, in points.
_LEAST_POINTS = 8 * TILE
# How many times as long one brick takes a GPU's warp as its share of the whole card would.
_LONE_WARP = 6
# Where tiles take fewer latencies, pricing bricks would cost much of what they can gain.
_LEAST_LATENCIES = 25
# The sampled points that show how many bricks a point adds to.
_SAMPLE = tuning.PROBE_POINTS // 4


def fits_bricks(job: Job, n: int, targets: Targets) -> bool:
    if targets.within is None or job.points.d not in SIDES:
        return False
    return job.spec.is_plain and job.whitening.is_diagonal and brick_rounding(n) < job.budget.tolerance / 2


def brick_cost(job: Job, n: int, targets: Targets, m: int, seen: Probe, tiles: PairCost) -> PairCost | None:
    """Of `n` points at `m` locations like the targets, if those lie within a grid and `tiles` would be slower.

    Dense points may fall between all the sampled locations, so the pairs among them are counted from the points' side.
    """
    grid, rate, power = targets.within, rates(job), job.backend.power
    if grid is None or tiles.total < _LEAST_LATENCIES * rate.latency or not fits_bricks(job, n, targets):
        return None
    with np.errstate(over="ignore"):
        # On a shuffled axis, every brick reaches from end to end.
        if any(np.abs(np.diff(axis)).sum() > 4 * np.ptp(axis) for axis in grid.axes):
            return None
    d, cut, batches = grid.d, math.sqrt(squared_margin(job)), m / targets.size
    across = (-(-np.array([len(axis) for axis in grid.axes]) // SIDES[d]))[np.argsort(grid.columns)]
    # The bricks of a thin grid are partly empty.
    nodes = grid.n / across.prod()
    bricks = min(across.prod(), targets.size, 1.2 * ((targets.size / nodes) ** (1 / d) + 1) ** d)

    low, high = grid_box(job, grid, job.whitening.origin)
    sides = (high - low).clip(1e-9) / across
    places, reach = (seen.columns[:, :_SAMPLE].T - low) / sides, cut / sides + 0.5
    met = ((places + reach).clip(0, across) - (places - reach).clip(0, across)).prod(axis=1)
    near = n * met.mean() * m / grid.n
    counted = (seen.distances < cut) & bool(targets.grid)
    visited = np.minimum(np.where(counted, 0, seen.needed) + _LEAST_POINTS, n + _LEAST_POINTS / 2)
    if job.log:
        # Tiles must redo the sums that underflow.
        visited += (seen.distances > 40) * BRICK * _LEAST_POINTS / TILE

    each = batches * (bricks * visited * rate.brick + grid.n * 2 * rate.node) / power
    sorting, size = ordering(job, n, 0.3 * (float(each.mean()) + near * rate.brick / power))
    # One core or one warp takes a whole brick.
    homes = places[met > 0].clip(0, across - 1).astype(np.int64) @ np.cumprod([1, *across[:-1]])
    fullest = n / len(met) * np.unique(homes, return_counts=True)[1].max(initial=0) * m / grid.n
    longest = fullest * (1 if job.backend.device is None else _LONE_WARP)
    setup, among = sorting + 2 * n * packing_cost(job), max(near / power, longest) * rate.brick
    method = PairMethod(job.spec.term(d, "float64"), True, size, bricks=True)
    total = 6 * rate.latency + setup + among + float(each.mean())
    if total > max(tiles.total, tiles.setup + near * nodes * rate.pair * (d + 10) / power):
        return None
    return PairCost(method, setup, each, total, among=among)
