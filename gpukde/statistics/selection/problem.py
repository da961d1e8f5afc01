"""What every selector starts from: the points' effective size and spread, and the error for data that have none."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import NEGATIVE
from gpukde.engine import dispatch
from gpukde.engine.domain import Domain, wrap
from gpukde.inputs.arguments import Data
from gpukde.statistics.bandwidth import Bandwidth, cholesky
from gpukde.statistics.sample import NoEstimateError, Sample

# More points are sorted by cell, so that the many passes over them find their lattices in a cache.
_UNSORTED = 100_000


def failure(selector: str, cause: str, data: Data) -> ValueError:
    return NoEstimateError(
        f"bw={selector!r} cannot be worked out: {cause}. Pass a number as bw when you evaluate.{data.hint}"
    )


class Standardised(NamedTuple):
    """The points that count, in units of their standard deviations, with `shares` of the weight that sum to 1."""

    sample: Sample
    x: NDArray
    shares: NDArray
    period: NDArray


class Problem(NamedTuple):
    """`spread` is the covariance of the points, which on a periodic axis lie around their circular mean.

    `size` is their effective number, unless it was `given`. `data` is what the caller passed.
    """

    selector: str
    sample: Sample
    data: Data
    size: float
    given: bool
    spread: Bandwidth

    def failure(self, cause: str) -> ValueError:
        return failure(self.selector, cause, self.data)

    def repeats(self, points: Standardised) -> float:
        """How many rows the weights add, if they are counts."""
        return float(np.maximum(points.shares * self.size - 1, 0).sum()) if self.given and self.data.weights else 0.0

    def standardised(self) -> Standardised:
        (x, w, _), std, domain = self.sample.rows(), self.spread.std, self.sample.domain
        period = np.zeros(len(std)) if domain is None else domain.period / std
        # A typical point as the origin costs the others no digits.
        x = (x - np.median(x[:: len(x) // 101 + 1], axis=0)) / std
        if len(std) == 2 and len(x) > _UNSORTED:
            cells = (x * 32 + 128).clip(0, 255).astype(np.uint16)
            order = (cells[:, 0] << 8 | cells[:, 1]).argsort(kind="stable")
            x, w = x.take(order, axis=0), None if w is None else w[order]
        wrapped = Domain(np.where(period > 0, 0, -np.inf), np.where(period > 0, period, np.inf), period)
        options = {"normalize": True, "atol": 0.0, "method": "auto"}
        sample = self.sample.with_rows(x, w, wrapped if period.any() else None, **options)
        return Standardised(sample, x, np.full(len(x), 1 / len(x)) if w is None else w / w.sum(), period)


def spacing(ranked: NDArray, repeats: float = 0) -> float:
    """The step of a sorted, standardised column that has ties, or else zero. Counts add so many `repeats`."""
    gaps = np.diff(ranked)
    # Values that differ by their rounding alone are tied too.
    distinct = gaps[gaps > 1e-14 * np.maximum(np.abs(ranked[1:]), np.abs(ranked[len(ranked) // 4]))]
    # In a long column, a few ties come by chance.
    return float(np.quantile(distinct, 0.25)) if 0 < len(distinct) < (len(gaps) + repeats) * 0.999 else 0.0


def _around_circular_means(sample: Sample, period: NDArray) -> Sample:
    x, w, _ = sample.rows()
    x = np.array(x)
    for k in np.flatnonzero(period):
        angles = x[:, k] * (2 * math.pi / period[k])
        mean = math.atan2(np.average(np.sin(angles), weights=w), np.average(np.cos(angles), weights=w))
        x[:, k] = wrap(x[:, k], mean * period[k] / (2 * math.pi), period[k])
    return sample.with_rows(x, w, sample.domain)


def _collinear_axes(correlation: NDArray, noise: float) -> list[int]:
    values, vectors = np.linalg.eigh(correlation)
    shares = np.square(vectors[:, values <= max(values[0], noise)]).sum(axis=1)
    return np.flatnonzero(shares > 1e-6 * shares.max()).tolist()


def pose(selector: str, sample: Sample, sample_size: float | None) -> Problem:
    points, data, d = sample.points, sample.data, sample.points.d
    refuse = partial(failure, selector, data=data)
    if NEGATIVE in points.counts:
        raise refuse("some weights are negative")
    if not points.n:
        raise refuse("there are no points with any weight")
    if points.n <= d:
        kind = "constant" if points.n < 2 else "collinear"
        raise refuse(
            f"{data.columns(range(d))} {kind}, since a selector in {d}-D needs {d + 1} points and has {points.n}"
        )
    size = sample_size or points.total**2 / points.squares
    if size < 1 + 1e-12:
        raise refuse("one point has all the weight")
    if sample.domain is not None and sample.domain.period.any():
        sample = _around_circular_means(sample, sample.domain.period)
        points = sample.points
    spread, scale = dispatch.beside_data(points.covariance, sample.options.backend, sample.threads, sample.data.views)
    widths = np.sqrt(abs(spread.diagonal()))
    std = widths / scale
    # A column's spread, in roundings of its values.
    ends = zip(std.tolist(), *points.box.tolist(), strict=True)
    resolved = [width / math.ulp(max(-low, high)) for width, low, high in ends]
    if min(resolved) < 2:
        raise refuse(f"{data.columns(k for k in range(d) if resolved[k] < 2)} constant")
    tilt = None
    if d > 1:
        correlation, noise = spread / (widths * widths[:, None]), 1e-14 * d + min(resolved) ** -2
        tilt = cholesky(correlation)
        if tilt is None or min(tilt.diagonal().tolist()) ** 2 < noise:
            raise refuse(
                f"{data.columns(_collinear_axes(correlation, noise))} collinear, or look so beside a far outlier"
            )
    unbiased = Bandwidth(std * math.sqrt(size / (size - 1)), tilt)
    return Problem(selector, sample, data, size, sample_size is not None, unbiased)
