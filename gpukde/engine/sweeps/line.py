"""The pruned method in 1-D, for kernels other than the Gaussian: a sweep over sorted points."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Polynomial
from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.constants import DECAY, HEADROOM, POWER, RIM, SHIFT, SUM, UNITS
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Budget, Buffer, Line, Profile, Report
from gpukde.engine import tuning
from gpukde.engine.job import Job, PointSet, Targets, Totals
from gpukde.engine.pairs.details import pair_details, source_details
from gpukde.engine.pairs.sums import PairMethod, add_pairs
from gpukde.engine.points import Chunk
from gpukde.engine.sorting import sorting_order

# Beside the heaviest weight. A lighter one might underflow at the rim.
_LIGHTEST = 2.0**-800
# A GPU's tree of blocks rounds at each level, and so up to this many times as much as the CPU's running sums.
_TREE_ROUNDING = 3


@functools.lru_cache(maxsize=64)
def power_series(profile: Profile, tolerance: float) -> NDArray:
    """A compact kernel in powers of 1 - r, within a quarter of the tolerance."""
    if profile.family == DECAY:
        return np.ones(1)
    if profile.family == POWER:
        return ((1 - Polynomial([1, -1]) ** profile.a) ** profile.b).coef
    sine = Polynomial([k % 2 * (-1) ** (k // 2) * (math.pi / 2) ** k / math.factorial(k) for k in range(32)])
    return (sine**profile.b).trim(tolerance / 4).coef


def _rounding(series: NDArray, device: int | None) -> float:
    """The most that rounding moves a term, which is at the kernel's centre."""
    roundings = (4 * np.arange(len(series)) + len(series) + 4) * (1 if device is None else _TREE_ROUNDING)
    return float(2.0**-53 * np.abs(series) @ roundings)


@functools.lru_cache(maxsize=64)
def _slope_series(profile: Profile, tolerance: float, device: int | None) -> tuple[NDArray, NDArray]:
    """How steeply a kernel falls, and a bound on the error of that. The first cancels near a smooth peak."""
    if profile.family == DECAY:
        return np.ones(1), np.zeros(1)
    cut = 0.0 if profile.family == POWER else tolerance * 1e-6
    series = Polynomial(power_series(profile, cut)).deriv().coef
    return series, np.append(np.zeros(max(profile.b - 1, 0)), _rounding(series, device) + 16 * cut)


def tail_series(profile: Profile, tolerance: float, device: int | None) -> NDArray | None:
    """Twice the mass beyond r, in powers of 1 - r. None if its rounding would pass the tolerance."""
    tail = Polynomial(power_series(profile, tolerance)).integ().coef
    series = np.ones(1) if profile.family == DECAY else np.asarray(tail / tail.sum(), float)
    return series if _rounding(series, device) <= tolerance else None


def is_precise(job: Job, point_set: PointSet, series: NDArray) -> bool:
    """Whether no weight underflows, and the tolerance covers the rounding, that of slopes at most locations."""
    backend, tolerance = job.backend, job.budget.tolerance
    if _rounding(series, backend.device) > 0.75 * tolerance:
        return False
    if job.spec.slopes and _slope_series(job.spec.profile, tolerance, backend.device)[1][-1] > tolerance / 4:
        return False

    def lightest() -> float:
        return min(float(abs(backend.array(chunk.w)).min()) for chunk in point_set.chunks()) * job.points.weight_scale

    return job.points.weights is None or job.prepared(point_set.key, "lightest", lightest) >= _LIGHTEST


def _order(backend: Backend, rows: Buffer) -> Array:
    values = backend.array(rows)[:, 0]
    # CuPy's radix sort would put a NaN first if its sign is negative.
    return sorting_order(values if backend.xp is np else backend.xp.fmin(values, np.inf))


def _in_order(backend: Backend, values: Buffer, order: Array) -> Array:
    taken = backend.take(values, order) if backend.device is None else backend.array(values)[order]
    return taken.reshape(len(order))


def sorted_line(backend: Backend, chunk: Chunk, scale: float, weight_scale: float, order: Array | None = None) -> Line:
    """With the sizes of the weights. The `order` that sorts the points may be known."""
    if chunk.w is None:
        return Line(backend.upload(backend.xp.sort(backend.array(chunk.x)[:, 0])), None, scale)
    order = _order(backend, chunk.x) if order is None else order
    x, w = (_in_order(backend, values, order) for values in (chunk.x, chunk.w))
    return Line(backend.upload(x), backend.upload(abs(w) * weight_scale), scale)


def _slopes(job: Job, line: Line, at: Buffer, left: Buffer) -> tuple[Array, Array]:
    """A state with the slopes from each side of the targets, and the targets where rounding might spoil those."""
    backend, profile, tolerance = job.backend, job.spec.profile, job.budget.tolerance
    # A point has no slope at its own place.
    inputs = line, at, left, backend.upload(backend.array(line.x).searchsorted(backend.array(at), "right"))
    series, bound = _slope_series(profile, tolerance, backend.device)
    state, failed = backend.array(backend.sweep(profile, series, *inputs)), backend.xp.empty(0, int)
    if bound.any():
        errors = backend.array(backend.sweep(profile, bound, *inputs))[:, SUM].sum(axis=0)
        failed = backend.xp.flatnonzero(errors > tolerance * (state[:, SUM].sum(axis=0) - errors))
    state[0, SUM] *= -1
    return state, failed


def _without_own(job: Job, chunk: Chunk, series: NDArray, places: Array, rows: Buffer, state: Array) -> Array:
    """Take each target's own point out of the state. Return the targets where what is left might be rounding."""
    backend, xp, profile = job.backend, job.backend.xp, job.spec.profile
    details = pair_details(job, chunk, source_details(job, chunk, None), rows, len(places))
    assert details is not None
    own = backend.array(details.own)
    weights = (own >= 0) * (1.0 if chunk.w is None else abs(backend.array(chunk.w)[own]) * job.points.weight_scale)
    rounding = _rounding(series, backend.device)
    with np.errstate(over="ignore"):
        gaps = (places - backend.array(chunk.x)[:, 0][own]) * job.whitening.matrix[0, 0]
    distances, on_left = xp.minimum(abs(gaps), 1e150), gaps > 0
    if profile.family == DECAY:
        shifts = xp.where(on_left, *state[:, SHIFT])
        terms = weights * xp.exp2(xp.minimum(shifts - distances, 2 * HEADROOM))
        errors = terms * rounding * (4 * HEADROOM + distances)
        others = (state[:, SUM] * xp.exp2(xp.minimum(shifts - state[:, SHIFT], HEADROOM))).sum(axis=0) - terms
    else:
        weights, depths, terms = weights * (distances**2 < (1 if profile.b else RIM)), xp.maximum(1 - distances, 0), 0.0
        for coefficient in series[::-1].tolist():
            terms = terms * depths + coefficient * weights
        errors, others = 4 * rounding * weights, state[:, SUM].sum(axis=0) - terms
    state[0, SUM] -= terms * on_left
    state[1, SUM] -= terms * ~on_left
    return xp.flatnonzero(errors > (0.75 * job.budget.tolerance - rounding) * others)


def add_sweep(job: Job, point_set: PointSet, targets: Targets, totals: Sequence[Totals], report: Report) -> None:
    """Add the point set's sums at the targets to the totals."""
    backend, xp, profile, skips = job.backend, job.backend.xp, job.spec.profile, job.spec.skips
    series, order = power_series(profile, job.budget.tolerance), _order(backend, targets.x())
    places = _in_order(backend, targets.x(), order)
    finite = slice(*places.searchsorted(xp.asarray([-np.finfo(float).max, np.inf])).tolist())
    places, order, done = places[finite], order[finite].astype(np.int32), 0
    at, rows = backend.upload(places), backend.upload(order)
    rows = rows if targets.rows is None else backend.take(targets.rows, rows)
    for chunk in point_set.chunks() if len(at) else ():
        make = functools.partial(sorted_line, backend, chunk, job.whitening.matrix[0, 0], job.points.weight_scale)
        # If the targets are just these points, each one's sides can end next to its own.
        paired = skips and job.at_points and job.image is None and len(chunk.x) == targets.size == job.points.table.n
        line = make(order) if paired else job.prepared(chunk.key, "sorted", make)
        x = backend.array(line.x)
        # On a GPU the search takes less time than the wait for a comparison would.
        same = paired or (xp is np and not skips and np.array_equal(x, places))
        cuts = xp.arange(len(x)) if same else x.searchsorted(places)
        left = backend.upload(cuts)
        state = backend.sweep(profile, series, line, at, left, backend.upload(cuts + 1) if paired else left)
        if job.spec.slopes:
            slopes, failed = _slopes(job, line, at, backend.upload(x.searchsorted(places)) if same else left)
            slopes[:, SUM, failed] = 0
            gain = job.sign(point_set, 0) * UNITS * (math.log(2) if profile.family == DECAY else 1)
            backend.merge(backend.upload(slopes), SUM, np.full(1, gain), rows, *totals[1])
        if job.spec.slopes or (skips and not paired):
            sums = backend.array(state)
            failed = _without_own(job, chunk, series, places, rows, sums) if skips else failed
            if len(failed):
                sums[:, SUM, failed] = 0
                _add_pairs(job, point_set, chunk, targets.subset(backend.upload(order[failed])), totals)
            state = backend.upload(sums)
        backend.merge(state, SUM, np.full(1, float(point_set.sign)), rows, *totals[0])
        done += len(x)
        report(done / point_set.n)


def _add_pairs(job: Job, point_set: PointSet, chunk: Chunk, targets: Targets, totals: Sequence[Totals]) -> None:
    (tolerance, log2_floor), n, size = job.budget, len(chunk.x), tuning.SAMPLE_SIZES[1]
    job = job._replace(budget=Budget(tolerance, log2_floor + math.log2(n / point_set.n)))
    method = PairMethod(job.spec.term(1, "float64"), True, min(n, size), min(targets.size, size))
    add_pairs(job, method, point_set._replace(n=n, chunks=lambda: [chunk]), targets, totals, lambda share: None)


def weights_before(backend: Backend, line: Line) -> Buffer:
    """The weight before each point, and then all of it. No weight is over 2."""
    xp, n = backend.xp, len(line.x)
    if line.w is None:
        return backend.upload(xp.arange(n + 1.0))
    # Multiples of the grain add up exactly, and what they leave is too small for its rounding to count.
    w, grain = backend.array(line.w), 2.0 ** (n.bit_length() - 52)
    coarse = xp.rint(w / grain) * grain
    return backend.upload(xp.concatenate([xp.zeros(1), coarse.cumsum() + (w - coarse).cumsum()]))


def masses_below(
    backend: Backend, profile: Profile, tails: NDArray, line: Line, before: Buffer, places: Array
) -> Array:
    """The weight on a place's left, less the `tails` of those kernels that reach past it, plus those of the others."""
    xp, order = backend.xp, sorting_order(places)
    cuts, masses = backend.array(line.x).searchsorted(at := places[order]), xp.empty(len(places))
    state = backend.array(backend.sweep(profile, tails, line, backend.upload(at), *[backend.upload(cuts)] * 2))
    left, right = state[:, SUM] * xp.exp2(-state[:, SHIFT]) if profile.family == DECAY else state[:, SUM]
    masses[order] = backend.array(before)[cuts] + (right - left) / 2
    return masses
