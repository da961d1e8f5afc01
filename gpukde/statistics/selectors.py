"""Bandwidth selectors."""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.base import Backend
from gpukde.backend.constants import NEGATIVE
from gpukde.engine.points import Points
from gpukde.inputs.arguments import Data
from gpukde.statistics.bandwidth import Bandwidth, cholesky

# Each rule's factor on the data's spread, from the effective sample size and the dimension.
RULES: dict[str, Callable[[float, int], float]] = {
    "scott": lambda n, d: n ** (-1 / (d + 4)),
    "silverman": lambda n, d: (n * (d + 2) / 4) ** (-1 / (d + 4)),
}


def _failure(rule: str, cause: str, data: Data) -> ValueError:
    return ValueError(f"bw={rule!r} cannot be worked out: {cause}. Pass a number as bw.{data.hint}")


def _columns(axes: Iterable[int], data: Data) -> str:
    names = [repr(data.names[axis]) if data.names else str(axis) for axis in axes]
    listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
    return f"column {listed} of points is" if len(names) == 1 else f"columns {listed} of points are"


def _collinear_axes(correlation: NDArray, noise: float) -> list[int]:
    values, vectors = np.linalg.eigh(correlation)
    shares = np.square(vectors[:, values <= max(values[0], noise)]).sum(axis=1)
    return np.flatnonzero(shares > 1e-6 * shares.max()).tolist()


def rule_of_thumb(rule: str, points: Points, backend: Backend, data: Data) -> Bandwidth:
    """A factor on the weighted covariance, as in SciPy's `gaussian_kde`."""
    d = points.d
    if NEGATIVE in points.counts:
        raise _failure(rule, "some weights are negative", data)
    if points.n <= d:
        kind = "constant" if points.n < 2 else "collinear"
        cause = f"{_columns(range(d), data)} {kind}, since {d} dimensions need over {d} points and there are {points.n}"
        raise _failure(rule, cause, data)
    size = points.total**2 / points.squares
    if size < 1 + 1e-12:
        raise _failure(rule, "one point has all the weight", data)
    spread, scale = points.moments(backend)
    widths = np.sqrt(abs(spread.diagonal()))
    std = widths / scale
    # A column's spread, in roundings of its values.
    resolved = [
        width / math.ulp(max(-low, high)) for width, low, high in zip(std.tolist(), *points.box.tolist(), strict=True)
    ]
    if min(resolved) < 2:
        raise _failure(rule, f"{_columns([k for k in range(d) if resolved[k] < 2], data)} constant", data)
    std *= RULES[rule](size, d) * math.sqrt(size / (size - 1))
    if d == 1:
        return Bandwidth(std)
    correlation = spread / (widths * widths[:, None])
    noise = 1e-14 * d + min(resolved) ** -2
    factor = cholesky(correlation)
    if factor is None or min(factor.diagonal().tolist()) ** 2 < noise:
        raise _failure(
            rule,
            f"{_columns(_collinear_axes(correlation, noise), data)} collinear, or look so beside a far outlier",
            data,
        )
    return Bandwidth(std, factor)
