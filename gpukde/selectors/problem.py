"""What every selector starts from: the points' effective size and spread, and the error for data that have none."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.constants import NEGATIVE
from gpukde.backend.reductions import fetch, weighted_mean
from gpukde.engine.boundaries.domain import wrap
from gpukde.interop.arguments import Data
from gpukde.model.bandwidth import Bandwidth, cholesky
from gpukde.model.sample import NoEstimateError, Sample


def failure(selector: str, cause: str, data: Data) -> ValueError:
    return NoEstimateError(
        f"bw={selector!r} cannot be worked out: {cause}. Pass a number as bw when you evaluate.{data.hint}"
    )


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


def circular_mean(values: Array, w: Array | None, period: float) -> float:
    xp, angles = namespace(values), values * (2 * math.pi / period)
    mean = math.atan2(*fetch(weighted_mean(xp.sin(angles), w), weighted_mean(xp.cos(angles), w)))
    return mean * period / (2 * math.pi)


def around_circular_means(sample: Sample) -> Sample:
    if sample.domain is None or not (period := sample.domain.period).any():
        return sample
    x, w, _ = sample.rows()
    x = x.copy()
    for k in np.flatnonzero(period).tolist():
        x[:, k] = wrap(x[:, k], circular_mean(x[:, k], w, period[k]), period[k])
    return sample.with_rows(x, w, sample.domain)


def _collinear_axes(correlation: NDArray, noise: float) -> list[int]:
    values, vectors = np.linalg.eigh(correlation)
    shares = np.square(vectors[:, values <= max(values[0], noise)]).sum(axis=1)
    return np.flatnonzero(shares > 1e-6 * shares.max()).tolist()


def check_weights(selector: str, sample: Sample) -> None:
    if NEGATIVE in sample.points.counts:
        raise failure(selector, "some weights are negative", sample.data)
    if not sample.points.n:
        raise failure(selector, "there are no points with any weight", sample.data)


def checked_size(selector: str, sample: Sample, sample_size: float | None) -> float:
    """The number of observations, if they are enough for a selector."""
    points, data, d = sample.points, sample.data, sample.points.d
    check_weights(selector, sample)
    if points.n <= d:
        kind = "constant" if points.n < 2 else "collinear"
        cause = f"{data.columns(range(d))} {kind}, since a selector in {d}-D needs {d + 1} points and has {points.n}"
        raise failure(selector, cause, data)
    size = sample_size or points.total**2 / points.squares
    if size < 1 + 1e-12:
        raise failure(selector, "one point has all the weight", data)
    return size


def pose(
    selector: str, sample: Sample, sample_size: float | None, data: Data | None = None, aside: str = ""
) -> Problem:
    """For a sample that is a part of the caller's `data`, `aside` starts the errors by saying which part."""
    data, size, d = data or sample.data, checked_size(selector, sample, sample_size), sample.points.d

    def refuse(cause: str) -> ValueError:
        return failure(selector, aside + cause, data)

    sample = around_circular_means(sample)
    points = sample.points
    spread, scale = sample.beside_data(points.covariance)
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
