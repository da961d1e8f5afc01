"""The splines and the windows that the planner chooses a lattice from. Lengths are in bandwidths."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet
from gpukde.engine.lattice import spline
from gpukde.engine.lattice.window import whiten, whitened_box
from gpukde.engine.planner.pair_costs import Probe

# A Gaussian is under 1e-338 here, which is below any density that is not reported as zero.
LONGEST_REACH = 39.5
# Points beyond a guard spoil the bounds for about so far inside it, by dimension. In 3-D, more room costs too much.
# A later lattice allows more, since an earlier one may have failed for want of it.
_SPOILED, _LATER_SPOILED = {1: 8, 2: 7, 3: 5}, 2
# Under this tolerance they spoil them farther, by as much as a Gaussian takes to make up the difference.
_SPOILED_TOLERANCE = 5e-6
# How far beyond the points a job's first lattice gathers.
_FIRST_MARGIN = 3.0
# The share of the tolerance that a core's spline may take where the density is flat.
_CORE_SHARE = 0.55
# Terms beyond this share of the reach are a small error for a location among the points.
_NEAR_SHARE = 0.8


def stencil_lines(order: Any, d: int, rate: Any) -> Any:
    """A stencil's cost in cache lines: those that it touches, and the work on its weights."""
    return order ** (d - 1) * (order + 7) / 8 + order**3 * rate * (2 if d == 1 else 1)


def blurred_lattices(job: Job) -> int:
    """How many lattices are blurred and read."""
    moments = job.spec.moments
    return 2 if moments is None else 1 + job.log + 2 * len(moments.axes) if moments.axes else 2 + len(moments.hermites)


class Splines(NamedTuple):
    """Splines that spread, each with one that gathers. `certified` is how far from a point values should pass.

    Bands need go no farther than `reach`. Where that is `complete`, all beyond it is under the floor.
    """

    order: NDArray
    step: NDArray
    reader_order: NDArray
    reader_step: NDArray
    certified: NDArray
    reach: NDArray
    complete: NDArray


@functools.lru_cache(maxsize=64)
def _menu(tolerance: float, d: int, gathers: bool) -> tuple[NDArray, ...]:
    """The first five fields of `Splines`, and the error bound near a peak."""
    order, step = (axis.ravel() for axis in np.meshgrid(spline.ORDERS, spline.STEPS))
    # The rest of the tolerance is for rounding, and for what the bands cut off.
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
    return order, step, reader_order, reader_step, certified, d * bulk


def splines(job: Job, point_set: PointSet, seen: Probe, gathers: bool, near: bool = False) -> Splines:
    """Those whose series holds over the whole of their reach. Locations `near` the points can do with most of it,
    since what lies beyond counts as error."""
    d, tolerance, log2_floor = job.points.d, job.lattice_tolerance, job.budget.log2_floor
    order, step, reader_order, reader_step, certified, bulk_error = _menu(tolerance, d, gathers)
    # An error that is under the floor at the peak is under it everywhere.
    certified = np.where(bulk_error * 1.2 * seen.peak <= 2**log2_floor, LONGEST_REACH, certified)
    # Bands reach until all that they cut off is small beside a certified value, or beside the floor.
    lost = math.log(24 * d * point_set.weight * job.image_gain * (1000 if job.spec.slopes else 1))
    to_floor = math.sqrt(2 * max(lost - log2_floor * math.log(2), 8))
    reach = np.minimum(np.sqrt(certified**2 + 2 * max(lost - math.log(tolerance), 8)), min(to_floor, LONGEST_REACH))
    valid = reach * (_NEAR_SHARE if near else 1) * reader_step <= spline.MOST_PHASE
    fields = order, step, reader_order, reader_step, certified, reach, reach >= to_floor
    return Splines(*(field[valid] for field in fields))


@functools.lru_cache(maxsize=64)
def cores(tolerance: float, d: int) -> tuple[NDArray, NDArray]:
    """The orders and steps of the cheapest splines that pass among dense points."""
    order, step = np.array(spline.ORDERS[:-1])[:, None], np.array(spline.STEPS)
    passes = d * spline.aliasing(order, step, order / 3) <= _CORE_SHARE * tolerance
    return order[passes.any(axis=1), 0], step[passes.argmax(axis=1)[passes.any(axis=1)]]


class Windows(NamedTuple):
    """Boxes around one anchor, with the share of the points that each holds.

    `covered` says which sampled locations each can serve, and `margin` how far beyond it those lie.
    """

    low: NDArray
    high: NDArray
    guarded: NDArray
    held: NDArray
    covered: NDArray
    margin: NDArray


def _hulls(z: NDArray) -> tuple[NDArray, NDArray, NDArray]:
    """The corners of the columns of `z` within ever larger distances of zero, and how many those are."""
    d, size = z.shape
    low, high = z.min(axis=1), z.max(axis=1)
    if math.prod((4 * (high - low) + 50).tolist()) <= tuning.SMALL_LATTICE:
        return low[None], high[None], np.array([size])
    distances = np.abs(z).max(axis=0)
    order, radii = distances.argsort(), np.geomspace(3, tuning.LARGEST_LATTICE ** (1 / d) / 4, tuning.WINDOWS)
    counts = np.unique(np.append(distances[order].searchsorted(radii), size))
    low, high = (extreme.accumulate(z[:, order], axis=1).T[counts - 1] for extreme in (np.minimum, np.maximum))
    return low, high, counts


def windows(job: Job, seen: Probe, anchor: NDArray, gathers: bool, first: bool) -> Windows:
    """Those around `anchor`, which is a sampled point."""
    low, high, counts = _hulls(whiten(job, seen.points, anchor).T.copy())
    least, most = whitened_box(job, job.points.box, anchor)
    # All the points reach farther than a sample. Take their box where that costs little more.
    spans = (high - low) * (counts == len(seen.points))[:, None]
    tighter = max(_SPOILED_TOLERANCE / job.lattice_tolerance, 1)
    depth = math.sqrt(_SPOILED[job.points.d] ** 2 + 2 * math.log(tighter)) + (0 if first else _LATER_SPOILED)
    pad = 0.2 * spans + depth
    limit = pad + (0.3 * spans + 4) * (job.whitening.is_diagonal)
    low, high = np.where(low - limit <= least, least, low - pad), np.where(high + limit >= most, most, high + pad)
    cut_low, cut_high = low > least, high < most
    guarded = np.asarray((cut_low | cut_high).any(axis=1))

    z = whiten(job, seen.locations, anchor).T
    below, above = low[:, :, None] - z, z - high[:, :, None]
    beyond = np.maximum(below, above).max(axis=1)
    covered = beyond <= (_FIRST_MARGIN if gathers and first else np.inf)
    if some_guarded := guarded.any():
        covered &= ~(cut_low[:, :, None] & (below > -depth) | cut_high[:, :, None] & (above > -depth)).any(axis=1)
    margin = np.full(len(low), _FIRST_MARGIN) if first else np.where(covered, beyond, 0).max(axis=1, initial=0)
    if some_guarded:
        margin[(cut_low & cut_high).all(axis=1)] = 1 - depth
    return Windows(low, high, guarded, counts / len(seen.points), covered, margin)
