"""Prices strips, and the lattice for a kernel's remainder. Times are nanoseconds."""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import DECAY, NEIGHBOURS, UNITS, UNSCALED
from gpukde.backend.strips import GROUP
from gpukde.engine import tuning
from gpukde.engine.cache import chunk_rows
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.lattice.method import lattice_mesh
from gpukde.engine.lattice.window import Window, whiten, whitened_box
from gpukde.engine.planner.lattice_costs import LatticeCost, lattice_room
from gpukde.engine.planner.pair_costs import PairCost, Probe, rates
from gpukde.engine.sweeps.polynomials import fit
from gpukde.engine.sweeps.remainders import FINENESSES, Remainder, remainder_tolerance
from gpukde.engine.sweeps.strips import BLOCK, POINTS_A_SQUARE, StripMethod

# A window has at most so many blocks. Below this tolerance, too many sums would fail for their moments' rounding.
_MOST_BLOCKS, _LEAST_TOLERANCE = 1 << 18, 5e-9
# For a group of locations, in units of `Rates.pair`: a point at the rim, and a strip.
_RIM_POINT, _STRIP = 115, 4000
# In those units, what each term of the polynomial adds to a point, a strip and a block. It may have so many.
_POINT_TERM, _STRIP_TERM, _BLOCK_TERM, _MOST_TERMS = 130, 60, 800, 220
# Each further coefficient makes the rim slower by this share.
_COEFFICIENT = 0.45
# By the power of r at a cusp, and whether a slope is wanted: among evenly spread points, a remainder's relative error
# is about the first number over its fineness to the second. The third is the part of it that grows with the density at
# the cusp. The error may take a share of the tolerance.
_REMAINDER_ERRORS = {(1, False): (5.2, 3, 0.7), (3, False): (9, 4, 0.05), (3, True): (450, 4, 0.7)}
_REMAINDER_SHARE = 0.55
# A remainder's node takes so many bytes, and so many times `Rates.node`. Its error at one cusp is about so much of a
# typical term, over its fineness to that power of r.
NODE_BYTES, _TRANSFORMS, _CUSP = 48, 50, 3
# So many sampled points may lie beyond each end of its lattice. Each is tried in turn.
_BEYOND = 2, 10, 50, 200
# With a remainder, redoing sums in float64 takes so many times the work, and pairs take some of them.
_REDONE = 1.2
# A slope takes so many times as long as the plain sum.
_SLOPE = 2.5


def _serves(job: Job) -> bool:
    spec, (family, a, _) = job.spec, job.spec.profile
    # Only a 2-D lattice is fine enough for a cusp, and none for a slope that jumps there.
    if family == DECAY or (spec.skips and spec.slopes) or (a != 2 and job.points.d != 2) or (a == 1 and spec.slopes):
        return False
    spec = spec._replace(moments=None) if spec.slopes else spec
    is_plain = spec.scaling == UNSCALED and not spec.is_fallback
    return is_plain and job.points.d in (2, 3) and job.budget.tolerance >= _LEAST_TOLERANCE


def _window(job: Job, seen: Probe) -> Window:
    """All the points and a block around them, or as much of that as fits around their middle."""
    low, high = whitened_box(job, job.points.box, seen.middle)
    low, high, room = low - 1.01 * BLOCK, high + 1.01 * BLOCK, float(_MOST_BLOCKS)
    for done, axis in enumerate(np.argsort(high - low)):
        length = (room ** (1 / (len(low) - done)) - 3) * BLOCK
        low[axis] = max(low[axis], min(high[axis] - length, -length / 2))
        high[axis] = min(high[axis], low[axis] + length)
        room /= (high[axis] - low[axis]) / BLOCK + 3
    return Window(*(tuple(values.tolist()) for values in (seen.middle, low, high)))


def _needed_fineness(job: Job, x: NDArray, z: NDArray) -> NDArray:
    """For each sampled location: the nodes to a radius at which a remainder's error should fit its tolerance."""
    error, order, at_cusp = _REMAINDER_ERRORS[job.spec.profile.a, bool(job.spec.slopes)]
    squares = sum(np.square(np.subtract.outer(z[:, k], x[:, k]).clip(-1e9, 1e9) * UNITS) for k in range(2))
    nearest = np.partition(squares, NEIGHBOURS, axis=1)[:, NEIGHBOURS]
    # How many times as dense the points are at the location as they are in all its reach.
    peak = NEIGHBOURS / (nearest + 1e-12) / np.maximum(np.sum(squares < 1, axis=1), 4 * NEIGHBOURS)
    error *= np.maximum(at_cusp * peak, 1)
    return np.asarray((error / _REMAINDER_SHARE / remainder_tolerance(job)) ** (1 / order))


def _remainder(seen: Probe, x: NDArray, needed: NDArray, room: int) -> Remainder | None:
    """For a kernel with a cusp: a lattice of at most so many bytes, around as many of the sampled points as it can."""
    if needed.min() > FINENESSES[-1]:
        return None
    typical = np.sort(needed)[len(needed) * 3 // 4]
    x, fineness = np.sort(x, axis=0), next((each for each in FINENESSES if each >= typical), FINENESSES[-1])
    for beyond in _BEYOND:
        low, high = x[beyond] - BLOCK, x[-1 - beyond] + BLOCK
        if np.prod(np.minimum((high - low) * UNITS + 2, room) * fineness) * NODE_BYTES <= room:
            return Remainder(Window(*(tuple(values.tolist()) for values in (seen.middle, low, high))), fineness)
    return None


def _walks(job: Job, method: StripMethod, n: int, targets: Targets, m: int, seen: Probe, served: NDArray) -> NDArray:
    """For each sampled location, its share of its group's walk. Those that are `served` show how far apart they lie."""
    d, rate, terms = job.points.d, rates(job), method.fit.terms(job.points.d)
    ball, span = math.pi * (1 if d == 2 else 4 / 3), np.ptp(served, axis=0) * UNITS if len(served) else np.zeros(d)
    density = seen.needed / ball + 1e-9
    # Scattered locations are taken to gather where the points do.
    crowding = np.maximum(m / np.prod(span + 0.1), 0 if targets.grid else density * m / n)
    side, pitch = (
        np.minimum((count / each) ** (1 / d), 2) for count, each in ((GROUP, crowding), (POINTS_A_SQUARE, density))
    )
    rim = density * np.minimum(d * ball * (1.4 * side + pitch), (2 + side) ** d) * _RIM_POINT
    rim *= (1 if method.precision == "float32" else rate.float64) * (1 + _COEFFICIENT * (len(method.fit.series) - 1))
    strips = 1.6 * ((2 + side) / pitch) ** (d - 1) * (_STRIP + _STRIP_TERM * terms)
    passes = job.log + _SLOPE * len(job.spec.slopes) if job.spec.slopes else 1
    return (rim + strips + 2**d * _BLOCK_TERM * terms) * rate.pair * passes / np.clip(crowding * 2**d, 1, GROUP)


def strip_cost(
    job: Job, point_set: PointSet, targets: Targets, m: int, seen: Probe, pairs: PairCost
) -> LatticeCost | None:
    """None if strips cannot serve the job."""
    # So short a job would lose more by the pricing than it could gain.
    if not _serves(job) or pairs.total < 4 * tuning.PROBE_LATENCIES * rates(job).latency:
        return None
    d, n, rate, tolerance = job.points.d, point_set.n, rates(job), job.budget.tolerance
    fitted, window = fit(job.spec.profile, tolerance), _window(job, seen)
    room, terms = lattice_room(job, n + m), fitted.terms(d)
    # Each term takes under a byte for each point.
    if terms > _MOST_TERMS or min(n, chunk_rows(job.backend, d)) * terms > max(room, job.backend.room // 8):
        return None
    x, z = whiten(job, seen.points, seen.middle), whiten(job, seen.locations, seen.middle)
    remainder = None
    if fitted.has_cusp and not (remainder := _remainder(seen, x, needed := _needed_fineness(job, x, z), room)):
        return None
    # A remainder's slope leaves too little of the tolerance for float32.
    single = tolerance >= tuning.FLOAT32_LEAST_RTOL and not (remainder and job.spec.slopes)
    method = StripMethod(window, "float32" if single else "float64", fitted, remainder)
    inside = ((z > window.low) & (z < window.high)).all(axis=1)
    held, nodes = np.mean((x > window.low) & (x < window.high), axis=0).min(), 0
    work = (n + 2 * m) * rate.order + n * terms * _POINT_TERM * rate.pair
    work += m * float(np.mean(inside * _walks(job, method, n, targets, m, seen, z[inside])))
    if remainder:
        nodes = math.prod(lattice_mesh(job, remainder.lattice, (0, 1)).sizes)
        work += (nodes * _TRANSFORMS * rate.node + (n + m) * rate.order) * max(job.log + len(job.spec.slopes), 1)
        inside &= ((z - BLOCK / 2 > remainder.window.low) & (z + BLOCK / 2 < remainder.window.high)).all(axis=1)
        # Beside few points, the error at one cusp is too much.
        inside &= seen.needed * tolerance * remainder.fineness**job.spec.profile.a > _CUSP
        inside &= needed * _REMAINDER_SHARE ** (1 / 3) < remainder.fineness
        work *= _REDONE
    total = 20 * rate.latency + rate.stage + work / job.backend.power
    if held < 1 or remainder:
        total += pairs.setup * (1 if remainder else 1 - held) + float(np.mean(~inside * pairs.each))
    return LatticeCost(method, 0.0, nodes, total)
