"""Divides the points for a grid into the crowded and the lone. Lengths are in bandwidths.

Far from a dense edge, each node needs thousands of its points, and only a fine lattice is fast. A lone point takes
dozens of that lattice's pages, and only pairs are fast. Data that have both are summed in two parts.
"""

import math

import numpy as np

from gpukde.backend.records import Mesh
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.lattice.culling import points_in
from gpukde.engine.lattice.spline import ORDERS
from gpukde.engine.lattice.window import Window, grid_box, whitened_box
from gpukde.engine.planner.brick_costs import fits_bricks
from gpukde.engine.planner.candidates import LONGEST_REACH, stencil_lines
from gpukde.engine.planner.choice import Choice, choose
from gpukde.engine.planner.lattice_costs import far_lattice_cost
from gpukde.engine.planner.pair_costs import probe, rates

# The side of a cell, and the most cells.
_PITCH, _MOST_CELLS = 1.5, 1 << 20
# From so many points in a unit of space on, they cost a fine lattice less than they cost bricks.
_CROWD = 200
# It is tried on plans that take so many times as long as spreading the points would, and so many latencies more.
_LEAST_SPREADS, _LEAST_LATENCIES = 2.5, {2: 400, 3: 2000}
# The share of a first lattice's tails that is left once later lattices have served theirs.
_TAILS = 0.5


def worth_dividing(job: Job, point_set: PointSet, targets: Targets, choice: Choice, batches: float) -> float:
    """The time that two parts must beat, for one of so many `batches`. It is zero if that is not worth a look."""
    if not fits_bricks(job, point_set.n, targets) or job.walls or job.has_images:
        return 0.0
    d, rate, tails = job.points.d, rates(job), choice.lattice.tails if choice.lattice and choice.by_lattice else 0
    time = (choice.nanoseconds + _TAILS * tails) / batches
    spread = point_set.n * (stencil_lines(ORDERS[-1], d, rate.stencil) * rate.spread + rate.order) / job.backend.power
    least = _LEAST_SPREADS * spread + _LEAST_LATENCIES[d] * rate.latency + rate.stage
    return tuning.DIVIDED_GAIN * time if time > least else 0.0


def divided(
    job: Job, point_set: PointSet, targets: Targets, choice: Choice, limit: float
) -> list[tuple[Job, PointSet, Choice]]:
    """The two parts, with the job and the plan for each, if together they should take under `limit`."""
    assert targets.within is not None
    backend, d, anchor = job.backend, job.points.d, probe(job, point_set, targets).middle
    (low, high), (least, most) = grid_box(job, targets.within, anchor), whitened_box(job, job.points.box, anchor)
    low, high = np.maximum(low - LONGEST_REACH, least), np.minimum(high + LONGEST_REACH, most)
    lengths = (high - low).clip(0, 1e9) + _PITCH
    pitch = max(_PITCH, (lengths.prod() / _MOST_CELLS) ** (1 / d), lengths.max() / _MOST_CELLS ** (1 / 2))
    sizes = tuple((lengths // pitch + 2).astype(int).tolist())
    mesh = Mesh(np.vstack([anchor, 1 - low / pitch, job.to_bandwidths / pitch]), sizes)
    counts = np.zeros(math.prod(sizes))
    for chunk in point_set.chunks():
        counts += backend.lattice.weigh_cells(backend.lattice.cells(chunk.x, mesh), None, 1.0, len(counts))
    # The outermost cells stand for all that lies beyond.
    crowded = np.pad(counts.reshape(sizes)[(slice(1, -1),) * d] > _CROWD * pitch**d, 1)
    if not crowded.any():
        return []
    corners = np.argwhere(crowded)
    ends = low + pitch * (corners.min(axis=0) - 1.01), low + pitch * (corners.max(axis=0) + 0.01)
    dense, lone = (points_in(job, point_set, mesh, cells.ravel()) for cells in (crowded, ~crowded))
    # Both parts' errors add up, so each gets half of the floor.
    job = job._replace(budget=job.budget._replace(log2_floor=job.budget.log2_floor - 1))
    parts = [(job, lone, choose(job, lone, targets, targets.size, "auto", first=False))] if lone.n else []
    limit -= sum(plan.nanoseconds for *_, plan in parts)
    lattice = far_lattice_cost(job, dense, targets, Window(*map(tuple, (anchor, *ends))), limit)
    return [*parts, (job, dense, Choice(choice.pairs, lattice, True))] if lattice else []
