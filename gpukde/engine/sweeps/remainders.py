"""Sums what a polynomial leaves of a kernel with a cusp, on a 2-D lattice. Lengths are in the kernel's radii.

That remainder is smooth at the rim, where the kernel is not. It is no product over the axes, so it is convolved by FFT.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import UNITS
from gpukde.backend.records import Buffer, Profile
from gpukde.backend.strips import Slope
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.lattice.bands import UNIT
from gpukde.engine.lattice.method import LatticeMethod, lattice_mesh, longest_sum, tap_rounding
from gpukde.engine.lattice.spline import Spline, taps
from gpukde.engine.lattice.spreading import spread
from gpukde.engine.lattice.window import Window
from gpukde.engine.sweeps.polynomials import fit, heights

FINENESSES, _ORDER = range(16, 257, 8), 4
# A table's errors are measured with a source and a target at these places between nodes, on each axis.
_PLACES = (0, 0), (0, 0.5), (0.5, 0), (0.5, 0.5)
# The bound is so many times what was measured, which the tests check at other places.
_SAFETY = 1.6
# No remainder, nor its slope, changes faster with distance.
_STEEPEST = 20
# A bound that no sum passes.
_FAILING = 1e100


class Remainder(NamedTuple):
    """A lattice over a `window`, with `fineness` nodes to a radius."""

    window: Window
    fineness: int

    @property
    def lattice(self) -> LatticeMethod:
        return LatticeMethod(Spline(_ORDER, 1 / UNITS / self.fineness), self.window, True, 0.0, None, 0.0)


def remainder_tolerance(job: Job) -> float:
    """The bound of a slope holds only on a fine lattice, and where little of it is credit for the slope's size."""
    return min(job.budget.tolerance, 1e-3) if job.spec.slopes else job.budget.tolerance


def _blur(size: int) -> tuple[NDArray, NDArray]:
    """On one axis: some gaps from a source to a target, in nodes, and what each takes from each entry of a table."""
    cells, gaps, rows = np.arange(-size - _ORDER, size + _ORDER + 1), [], []
    for places in _PLACES:
        spreading, gathering = (np.polyval(taps(_ORDER), place - 0.5) for place in places)
        weights = enumerate(np.correlate(gathering, spreading, "full"), -2 * _ORDER + 1)
        rows.append(sum(weight * np.eye(len(cells), 2 * size + 1, shift) for shift, weight in weights))
        gaps.append(cells + places[1] - places[0])
    return np.concatenate(gaps), np.vstack(rows)


def _wanted(profile: Profile, gaps: NDArray, direction: tuple | None) -> tuple[NDArray, NDArray]:
    """The remainder at each pair of gaps, in the units of the strips' sums. With a `direction`, its slope instead, and
    also a smooth function that is under the size of the kernel's slope."""
    fitted, squares = fit(profile, 0), np.minimum(np.add.outer(gaps**2, gaps**2), 1)
    series = np.polynomial.Polynomial(fitted.coefficients)
    if direction is None:
        return heights(profile, squares) / fitted.gain - series(1 - squares), np.zeros_like(squares)
    along, (family, a, b) = -np.add.outer(gaps * direction[0], gaps * direction[1]), profile
    falls = heights(Profile(family, a, b - 1), squares) * squares ** (a / 2 - 1) * (a / 2 / fitted.gain)
    return (falls - series.deriv()(1 - squares) / b) * along, falls * along**2


@functools.lru_cache(maxsize=8)
def tables(profile: Profile, fineness: int, direction: tuple | None, tolerance: float) -> tuple[NDArray, NDArray]:
    """Two tables over the offsets between nodes. Spreading, convolving and gathering turn them into the `values` and
    the `uppers` of `sum_strips`, for one point. The first is fitted by least squares."""
    size = fineness + _ORDER + 2
    gaps, blur = _blur(size)
    inverse, functions = np.linalg.solve(blur.T @ blur, blur.T), np.array(_wanted(profile, gaps / fineness, direction))
    fitted = inverse @ functions @ inverse.T
    (table, sizes), misfits = fitted, np.abs(blur @ fitted @ blur.T - functions)
    # A slope earns the tolerance's share of its size, so the error of that size counts too.
    errors = misfits[0] + tolerance * misfits[1]
    rings, at_nodes = (np.rint(np.hypot.outer(t, t)).astype(np.intp) for t in (gaps, np.arange(-size, size + 1)))

    def by_ring(values: NDArray) -> NDArray:
        largest = np.zeros(rings.max() + 1)
        np.maximum.at(largest, rings.ravel(), values.ravel())
        return largest

    # Beyond the rim, all that the table holds is error.
    bound = np.maximum(by_ring(errors)[at_nodes], np.abs(table) * (at_nodes > fineness + _ORDER)) + 1e-14
    # The splines flatten a narrow peak of the bound, so it is raised where it would fall short.
    short = np.pad(by_ring(errors / (blur @ bound @ blur.T + 1e-300)), 1)
    bound *= _SAFETY * np.max([short[:-2], short[1:-1], short[2:]], axis=0).clip(min=1)[at_nodes]
    return table, bound + (table if direction is None else -tolerance * sizes)


def _convolve(job: Job, method: Remainder, point_set: PointSet, slope: Slope | None, blur: float) -> list[Buffer]:
    """The lattices of the values and of the uppers."""
    import scipy.fft

    backend, xp, layout = job.backend, job.backend.xp, method.lattice
    along = (tuple(slope.direction.tolist()), remainder_tolerance(job)) if slope else (None, 0.0)
    table, upper = tables(job.spec.profile, method.fineness, *along)
    rounding = UNIT * longest_sum(job, point_set.n, layout.spline, 0.0) + tap_rounding(job, _ORDER)
    upper = upper + 3 * rounding * np.abs(table) + _STEEPEST * blur
    sizes, half = lattice_mesh(job, layout, (0, 1)).sizes, len(table) // 2
    (nodes,), _ = spread(job, layout, point_set, (0, 1), lambda share: None)
    nodes, shape = backend.array(nodes).reshape(sizes), [scipy.fft.next_fast_len(size + half, True) for size in sizes]
    fft, options = (scipy.fft, {"workers": backend.threads}) if xp is np else (xp.fft, {})
    # Percival's bound on an FFT's convolution, doubled for its mixed radices, and for both results.
    noise = 64 * math.log2(math.prod(shape)) * UNIT * float(np.linalg.norm(table) + np.linalg.norm(upper))
    noise = xp.sqrt(nodes.max()) * (noise * math.sqrt(point_set.weight)) + 1e-290
    # Points beyond the window have landed on the guard nodes, so the sums within their reach must fail.
    rows, columns, reach = xp.zeros((sizes[0], 1)), xp.zeros(sizes[1]), half + 3 * _ORDER
    for band, guard in ((np.s_[:reach], np.s_[:_ORDER]), (np.s_[-reach:], np.s_[-_ORDER:])):
        rows[band] += xp.where(nodes[guard].sum() > 0, _FAILING, 0.0)
        columns[band] += xp.where(nodes[:, guard].sum() > 0, _FAILING, 0.0)
    spectrum, results = fft.rfft2(nodes, shape, **options), []
    del nodes
    for entries, added in ((table, (0.0, 0.0)), (upper, (rows + noise, columns))):
        product = fft.rfft2(backend.array(backend.upload(entries)), shape, **options)
        product *= spectrum
        sums = fft.irfft2(product, shape, **options)[half : half + sizes[0], half : half + sizes[1]]
        sums = sums + added[0]
        sums += added[1]
        results.append(backend.upload(sums.reshape(-1)))
    return results


def add_remainder(
    job: Job, method: Remainder, point_set: PointSet, targets: Targets, slope: Slope | None, blur: float, *sums: Buffer
) -> tuple[Buffer, Buffer]:
    """The polynomial's `sums`, which are its values and uppers, plus those of the remainder."""
    backend, mesh = job.backend, lattice_mesh(job, method.lattice, (0, 1))
    details = method, job.budget.tolerance, slope and tuple(slope.direction.tolist())
    lattices = job.prepared(point_set.key, details, functools.partial(_convolve, job, method, point_set, slope, blur))
    gathered = map(backend.array, backend.lattice.gather(targets.x(), mesh, taps(_ORDER), *lattices))
    totals = [backend.array(each) for each in sums]
    # Where no point is in reach, the polynomial's zero stands.
    values, uppers = (
        backend.upload(total + backend.xp.where(totals[1] == 0, 0.0, part))
        for total, part in zip(totals, gathered, strict=True)
    )
    return values, uppers
