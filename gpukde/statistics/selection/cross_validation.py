"""Selectors that judge one width per axis by leaving each point out. Widths are logs, in standard deviations."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.records import GAUSSIAN
from gpukde.engine.domain import MOST_IMAGES
from gpukde.engine.summand import Moments, Summand
from gpukde.statistics.bandwidth import Bandwidth
from gpukde.statistics.model import make_model, single_axis_moments
from gpukde.statistics.selection.problem import Problem, Standardised, spacing

# Errors at single points largely cancel in a criterion, which is their mean.
_SCAN_RTOL, _DESCENT_RTOL = 1e-4, 1e-7
# Up to so many points, the search is finer and goes on for longer.
_FEW = 5000
_NARROWEST = math.log(1e-14)


class _Trial(NamedTuple):
    """A criterion, which is to be small, and its gradient."""

    widths: NDArray
    value: float
    slopes: NDArray


class _Criteria:
    """A point is left out with all its weight, or where weights are counts, with one of them."""

    def __init__(self, problem: Problem, points: Standardised) -> None:
        self._points, shares = points, points.shares
        self._own = np.minimum(shares, 1 / problem.size) if problem.given else shares
        self._staying = np.where(shares > self._own * (1 + 1e-9), shares - self._own, 0)
        self._weights = shares / (1 - self._own)
        # The number of points that leaving out those shares amounts to.
        self.size = 1 / float(np.einsum("i,i", shares, self._own))
        self._unit: float | None = None
        self.rtol = _SCAN_RTOL

    def _others(self, widths: NDArray) -> list[NDArray]:
        """At each point, the log of the others' sum, and then its gradient in the widths."""
        sample, d = self._points.sample, len(widths)
        model = make_model(sample, Bandwidth(np.exp(widths)), GAUSSIAN)
        summand = Summand(skips=True, moments=Moments(single_axis_moments(range(d), 2), np.zeros(d)))
        request = model.request(sample.data.table, True)._replace(summand=summand, rtol=self.rtol)
        batches = model.moments(request, lambda rows, results: results)
        return batches[0] if len(batches) == 1 else list(map(np.concatenate, zip(*batches, strict=True)))

    def _own_kernel(self, widths: NDArray) -> tuple[float, NDArray]:
        """The log of a kernel at its own centre, images included, and its gradient in the widths."""
        period = self._points.period
        squares = np.square(np.arange(-12, 13)[:, None] * np.where(period > 0, period / np.exp(widths), 100))
        terms = np.exp(-squares / 2)
        height = np.log(terms.sum(axis=0)) - widths - math.log(2 * math.pi) / 2
        return float(height.sum()), (terms * squares).sum(axis=0) / terms.sum(axis=0) - 1

    def likelihood(self, widths: NDArray) -> _Trial:
        logs, *slopes = self._others(widths)
        if self._staying.any():
            height, own_slopes = self._own_kernel(widths)
            with np.errstate(divide="ignore"):
                both = np.logaddexp(logs, np.log(self._staying) + height)
            share, logs = np.exp(logs - both), both
            slopes = [share * others + (1 - share) * own for others, own in zip(slopes, own_slopes, strict=True)]
        value, *means = (-np.einsum("i,i", self._points.shares, values) for values in (logs, *slopes))
        return _Trial(widths, value, np.array(means))

    def _pair_mean(self, widths: NDArray, weights: NDArray, own: NDArray) -> NDArray:
        """The weighted sum, over the points, of the others' kernels and `own` times their own; then its gradient."""
        (logs, *slopes), (height, own_slopes) = self._others(widths), self._own_kernel(widths)
        # In many dimensions, densities are out of range until they are scaled.
        self._unit = height if self._unit is None else self._unit
        terms = weights * np.exp(logs - self._unit)
        others = np.array([terms.sum(), *(np.einsum("i,i", terms, values) for values in slopes)])
        return others + np.einsum("i,i", weights, own) * math.exp(min(height - self._unit, 600)) * np.append(
            1, own_slopes
        )

    def squares(self, widths: NDArray) -> _Trial:
        shares = self._points.shares
        integral = self._pair_mean(widths + math.log(2) / 2, shares, shares)
        total = integral - 2 * self._pair_mean(widths, self._weights, self._staying)
        return _Trial(widths, total[0], total[1:])


def _local_scale(ranked: NDArray) -> float:
    """About 1 for a standardised normal column, and less where far clusters or outliers make up its spread."""
    step = max(len(ranked) // 8, 1)
    typical = float(np.median(ranked[step:] - ranked[:-step])) * len(ranked) / step / 3
    return typical if 0 < typical < 0.3 else 1.0


def _scan(judge: Callable[[NDArray], _Trial], start: NDArray, lower: NDArray, upper: NDArray, n: int) -> list[_Trial]:
    """Trials of multiples of some widths, from wide to narrow, until they have long been getting worse."""
    step, patience = (math.log(2) / 2, 8) if n <= _FEW else (math.log(2), 1)

    def trial(count: int) -> _Trial:
        return judge(np.clip(start - count * step, lower, upper))

    trials, count = [trial(0)], 0
    while trials[0].slopes.sum() < 0 and (trials[0].widths < upper).any():
        trials.insert(0, trial(-len(trials)))
    while (trials[-1].widths > lower).all():
        since_best = len(trials) - 1 - int(np.argmin([own.value for own in trials]))
        if trials[-1].slopes.sum() < 0 and since_best >= patience and not (n <= _FEW and lower.max() > _NARROWEST):
            break
        trials.append(trial(count := count + 1))
    return trials


def _starts(trials: list[_Trial]) -> list[tuple[NDArray, float]]:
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
    if narrowest.slopes.sum() > 0 and d > 1:
        starts.append((widest.widths, np.abs(widest.slopes).max() + 1e-12))
    return starts


def _descend(
    judge: Callable[[NDArray], _Trial], widths: NDArray, curvature: float, lower: NDArray, upper: NDArray
) -> NDArray:
    from scipy.optimize import minimize

    def scaled(at: NDArray) -> tuple[float, NDArray]:
        trial = judge(at)
        return trial.value / curvature, trial.slopes / curvature

    # Each search stays near its start, so that it cannot jump from an optimum to where ties take over.
    for _ in range(40):
        near = np.column_stack([np.maximum(widths - 0.7, lower), np.minimum(widths + 0.7, upper)])
        options = {"ftol": 0, "gtol": 1e-5, "maxls": 5, "maxiter": 50 + 5 * len(widths)}
        start, widths = widths, minimize(scaled, widths, jac=True, method="L-BFGS-B", bounds=near, options=options).x
        if np.abs(widths - start).max() < 0.699:
            break
    return widths


def cross_validate(problem: Problem) -> Bandwidth:
    points, d = problem.standardised(), problem.sample.points.d
    criteria, (first, last) = _Criteria(problem, points), points.sample.points.box
    judge = criteria.likelihood if problem.selector == "cv-ml" else criteria.squares
    # Under half of the spacing of rounded values, a kernel sees only its ties.
    ranked = [np.sort(column) for column in points.x.T]
    lower = np.log(np.maximum([spacing(own, problem.repeats(points)) / 2 for own in ranked], 1e-15)).clip(_NARROWEST)
    # The widest share of a period for which the estimate would not need too many images.
    widest = np.clip((int(MOST_IMAGES ** (1 / max(int(np.count_nonzero(points.period)), 1))) - 1) / 12, 0.05, 0.5)
    upper = np.log(np.where(points.period > 0, points.period * widest, 4 * (last - first))).clip(lower)
    start = np.log([_local_scale(own) for own in ranked]) + math.log(2) * (len(points.x) <= _FEW)
    start -= math.log(criteria.size) / (d + 4)
    collapsed = np.ones(d, bool)
    starts = _starts(_scan(judge, start, lower, upper, len(points.x)))
    criteria.rtol = _DESCENT_RTOL
    for widths, curvature in starts:
        widths = _descend(judge, widths, curvature, lower, upper)
        if not (collapsed := widths <= lower + 1e-9).any():
            return Bandwidth(np.exp(widths) * problem.spread.std).scaled(
                (criteria.size / problem.size) ** (1 / (d + 4))
            )
    raise problem.failure(
        f"{problem.data.columns(np.flatnonzero(collapsed).tolist())} so full of ties that the best width is zero"
    )
