"""Selectors that judge one width per axis by leaving each point out. Widths are logs, in standard deviations."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.reductions import distinct_rows, dot, fetch, sums_by_key
from gpukde.engine.kernel_spec import KernelSpec, Moments
from gpukde.model.bandwidth import Bandwidth
from gpukde.model.estimate import single_axis_moments
from gpukde.selectors.descent import minimise
from gpukde.selectors.preparation import Prepared

# Errors at single points largely cancel in a criterion, which is their mean.
_SCAN_RTOL, _DESCENT_RTOL = 1e-4, 1e-7
# Up to so many points, the search is finer and goes on for longer.
_FEW = 5000
# With a larger share of distinct rows, repeats hardly move the best width.
_MOST_DISTINCT = 0.8
_NARROWEST = math.log(1e-14)


class Trial(NamedTuple):
    """A criterion, which is to be small, and its gradient."""

    widths: NDArray
    value: float
    slopes: NDArray


class _Criteria:
    """A point is left out with all its weight, or where weights are counts, with one of them."""

    def __init__(self, points: Prepared) -> None:
        self._points, problem, shares = points, points.problem, points.shares
        self._xp = xp = points.sample.xp
        leaving = xp.minimum(shares, 1 / problem.size) if problem.given else shares
        staying = xp.where(shares > leaving * (1 + 1e-9), shares - leaving, 0.0)
        with np.errstate(divide="ignore"):
            self._log_staying = xp.log(staying) if staying.any() else None
        self._weights = shares / (1 - leaving)
        # The number of points that leaving out those shares amounts to.
        self.size = 1 / float(dot(shares, leaving))
        self._unit: float | None = None
        self.rtol = _SCAN_RTOL
        # Axes whose kernel only says which rows to compare, and is not judged itself.
        self.held = np.zeros(len(points.cap), bool)

    def _sums(self, widths: NDArray, skips: bool) -> list[Array]:
        """At each point, the log of the estimate, and then its gradient in the widths."""
        d = len(widths)
        spec = KernelSpec(skips=skips, moments=Moments(single_axis_moments(range(d), 2), np.zeros(d)))
        model, request = self._points.trial(Bandwidth(np.exp(widths)), spec, True, self.rtol)
        batches = model.moments(request, lambda rows, results: results)
        return batches[0] if len(batches) == 1 else list(map(self._xp.concatenate, zip(*batches, strict=True)))

    def _peaks(self, widths: NDArray) -> tuple[Array, list[Array]]:
        """The log of each point's kernel at its own centre, images included, and its gradient in the widths."""
        points, heights, slopes = self._points, self._xp.zeros(len(self._weights)), []
        for k, width in enumerate(np.exp(widths)):
            column, total, moment = points.x[:, k], 0.0, 0.0
            for sign, offset in points.domain.images(k, points.sample.points.box, 8 * width):
                gaps = (offset - 2 * column if sign < 0 else offset) / width
                terms = namespace(gaps).exp(-(squares := gaps * gaps) / 2)
                total, moment = total + terms, moment + terms * squares
            heights += namespace(total).log(total / (width * math.sqrt(2 * math.pi)))
            slopes.append(moment / total - 1)
        return heights, slopes

    def _left_out(self, widths: NDArray) -> list[Array]:
        logs, *slopes = self._sums(widths, skips=True)
        if self._log_staying is None:
            return [logs, *slopes]
        heights, peak_slopes = self._peaks(widths)
        both = self._xp.logaddexp(logs, self._log_staying + heights)
        share = self._xp.exp(logs - both)
        return [both, *(share * others + (1 - share) * peak for others, peak in zip(slopes, peak_slopes, strict=True))]

    def likelihood(self, widths: NDArray) -> Trial:
        means = -fetch(*(dot(self._points.shares, values) for values in self._left_out(widths)))
        return Trial(widths, means[0], means[1:])

    def _mean(self, weights: Array, logs: Array, *slopes: Array) -> NDArray:
        """The weighted sum of some densities, and then its gradient."""
        # In many dimensions, densities are out of range until they are scaled.
        self._unit = float(logs.max()) if self._unit is None else self._unit
        terms = weights * self._xp.exp(self._xp.minimum(logs - self._unit, 600.0))
        return fetch(terms.sum(), *(dot(terms, values) for values in slopes))

    def squares(self, widths: NDArray) -> Trial:
        # The integral of the squared estimate is the mean of a wider one at the points, between walls too.
        integral = self._mean(self._points.shares, *self._sums(widths + ~self.held * math.log(2) / 2, skips=False))
        total = integral - 2 * self._mean(self._weights, *self._left_out(widths))
        return Trial(widths, total[0], total[1:])


def _scan(judge: Callable[[NDArray], Trial], start: NDArray, lower: NDArray, upper: NDArray, n: int) -> list[Trial]:
    """Trials of multiples of some widths, from wide to narrow, until they have long been getting worse."""
    step, patience = (math.log(2) / 2, 8) if n <= _FEW else (math.log(2), 1)

    def trial(count: int) -> Trial:
        return judge(np.clip(start - count * step, lower, upper))

    trials, count = [trial(0)], 0
    while trials[0].slopes.sum() < 0 and (trials[0].widths < upper).any():
        trials.insert(0, trial(-len(trials)))
    while (trials[-1].widths > lower).all():
        since_best = len(trials) - 1 - int(np.argmin([each.value for each in trials]))
        if trials[-1].slopes.sum() < 0 and since_best >= patience and not (n <= _FEW and lower.max() > _NARROWEST):
            break
        trials.append(trial(count := count + 1))
    return trials


def _starts(trials: list[Trial]) -> list[tuple[NDArray, float]]:
    """Widths near each optimum of a scan, the most promising first, with the criterion's curvature on one axis."""
    found, d = [], len(trials[0].widths)
    for wide, narrow in pairwise(trials):
        if (rising := wide.slopes.sum()) > 0 >= (falling := narrow.slopes.sum()):
            between = narrow.widths + (wide.widths - narrow.widths) * falling / (falling - rising)
            curvature = (rising - falling) / (wide.widths - narrow.widths).sum()
            found.append((min(wide.value, narrow.value), between, curvature))
    widest, narrowest = trials[0], trials[-1]
    if widest.slopes.sum() <= 0:
        found.insert(0, (widest.value, widest.widths, np.abs(widest.slopes).max() + 1e-12))
    # Where ties pull the criterion below every optimum, its values mislead, and the widest optimum is the safest.
    if narrowest.slopes.sum() <= 0 or any(value < narrowest.value for value, *_ in found):
        found.sort(key=lambda start: start[0])
    starts = [(widths, curvature) for _, widths, curvature in found]
    if narrowest.slopes.sum() > 0:
        last = widest if d > 1 else narrowest
        starts.append((last.widths, np.abs(last.slopes).max() + 1e-12))
    return starts


def _descend(
    judge: Callable[[NDArray], Trial], widths: NDArray, curvature: float, lower: NDArray, upper: NDArray
) -> NDArray:
    def scaled(at: NDArray) -> tuple[float, NDArray]:
        trial = judge(at)
        return trial.value / curvature, trial.slopes / curvature

    # Each search stays near its start, so that it cannot jump from an optimum to where ties take over.
    for _ in range(40):
        near = np.column_stack([np.maximum(widths - 0.7, lower), np.minimum(widths + 0.7, upper)])
        found = minimise(scaled, widths, near, ftol=0, gtol=1e-5, maxls=5, maxiter=50 + 5 * len(widths))
        start, widths = widths, found.x
        if np.abs(widths - start).max() < 0.699:
            break
    return widths


def _with_repeats_merged(points: Prepared) -> Prepared:
    """Where many rows repeat that are not evenly rounded, a row is left out together with all its copies."""
    if not ((points.floor > 0) & ~points.rounded).any():
        return points
    problem, (x, rows) = points.problem, distinct_rows(points.x)
    if not x.shape[1] < len(x) < _MOST_DISTINCT * (problem.size if problem.given else len(points.x)):
        return points
    shares = sums_by_key(rows, points.shares, len(x))
    sample = points.sample.with_rows(x, shares, points.sample.domain)
    return points._replace(problem=problem._replace(given=False), sample=sample, x=x, shares=shares)


def cross_validate(points: Prepared, on_sphere: Callable[[Callable, NDArray], Trial] | None = None) -> Bandwidth:
    """`on_sphere` judges widths whose first serves three axes. The limits of the points are then for those widths."""
    points = _with_repeats_merged(points)
    problem, criteria, (first, last), d = points.problem, _Criteria(points), points.sample.points.box, len(points.cap)
    judge = criteria.likelihood if problem.selector == "cv-ml" else criteria.squares
    judge, columns = (judge, d) if on_sphere is None else (partial(on_sphere, judge), d + 1)
    lower = np.log(np.maximum(points.floor, 1e-15)).clip(_NARROWEST)
    upper = np.log(np.minimum(points.cap, np.where(points.domain.period > 0, np.inf, 4 * (last - first))[-d:])).clip(
        lower
    )
    # Far clusters and heavy tails make up a spread that is no guide to the width.
    start = np.log(np.where(points.local_scale < 0.3, points.local_scale, 1)) + math.log(2) * (len(points.x) <= _FEW)
    start -= math.log(criteria.size) / (columns + 4)
    starts, optima = _starts(_scan(judge, start, lower, upper, len(points.x))), []
    criteria.rtol = _DESCENT_RTOL
    for widths, curvature in starts:
        optima.append(_descend(judge, widths, curvature, lower, upper))
        if (optima[-1] > lower + 1e-9).all():
            break
    # Ties can pull a width to its floor. That suits a rounded column, if no optimum stays above it.
    floored = [widths <= lower + 1e-9 for widths in optima]
    best = min(range(len(optima)), key=lambda k: ((floored[k] & ~points.rounded).any(), floored[k].sum()))
    if len(collapsed := np.flatnonzero(floored[best] & ~points.rounded)):
        raise problem.failure(f"{problem.data.columns(collapsed.tolist())} so full of ties that the best width is zero")
    widths, criteria.held = optima[best], floored[best]
    if judge == criteria.squares and 0 < criteria.held.sum() < d:
        # Otherwise the other axes would shrink, to make up for the peaks that the floor has lowered.
        widths = _descend(judge, widths, starts[best][1], lower, np.where(criteria.held, lower, upper))
    return Bandwidth(np.exp(widths) * np.where(criteria.held, 1, (criteria.size / problem.size) ** (1 / (columns + 4))))
