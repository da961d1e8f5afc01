"""The polynomial that strips sum for a compact kernel, in the depth v = 1 - r^2 inside its rim."""

import functools
import itertools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev
from numpy.polynomial import Polynomial as Series
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace
from gpukde.backend.constants import COSINE
from gpukde.backend.records import Profile
from gpukde.backend.strips import Polynomial

# The share of the tolerance that a cosine's polynomial may be off by.
_SHARE = 0.3
# A kernel with a cusp is followed at its rim up to this power of v. The next coefficient of `tricube` is negative.
_RIM_DEGREE = 3


class Fit(NamedTuple):
    """`gain` times v^power times a `series` that starts with 1, and has no negative coefficient.

    That and its slope are within a relative `error` of the kernel's, unless the kernel `has_cusp`.
    """

    gain: float
    power: int
    series: tuple[float, ...]
    error: float
    has_cusp: bool

    @property
    def coefficients(self) -> NDArray:
        return np.append(np.zeros(self.power), self.series)

    def terms(self, d: int) -> int:
        """How many moments it takes."""
        return math.comb(self.power + len(self.series) + d, d + 1)


def heights(profile: Profile, squares: Array) -> Array:
    """A compact kernel at squared distances, to within a few roundings of its peak."""
    xp = namespace(squares)
    r = xp.sqrt(xp.minimum(squares, 1))
    bases = xp.cos(math.pi / 2 * r) if profile.family == COSINE else 1 - r**profile.a
    return xp.where(squares < 1, bases**profile.b, 0.0)


def _cosine(power: int, tolerance: float) -> tuple[NDArray, float]:
    """A Chebyshev series follows the slope, so its integral from the rim follows the kernel too."""
    cosine = Series([(-(math.pi**2) / 4) ** k / math.factorial(2 * k) for k in range(16)])(Series([1, -1]))
    slope = Series((cosine**power).deriv().coef[power - 1 :])
    whole = slope.convert([0, 1], Chebyshev)
    errors = np.abs(whole.coef[::-1]).cumsum()[::-1] / slope(0)
    kept = np.count_nonzero(errors > tolerance * _SHARE) or 1
    series = np.asarray(whole.truncate(kept).convert(kind=Series).coef, float)
    return series / np.arange(power, power + kept), float(errors[kept])


@functools.lru_cache(maxsize=64)
def fit(profile: Profile, tolerance: float) -> Fit:
    family, a, b = profile
    if family == COSINE:
        series, error = _cosine(b, tolerance)
    else:
        # 1 - r^a over v, by the binomial series.
        base = np.cumprod([a / 2, *((k - a / 2) / (k + 1) for k in range(1, _RIM_DEGREE))])
        series, error = (Series(base) ** b).trim().coef[: _RIM_DEGREE + 1 - b], 0.0
    return Fit(float(series[0]), b, tuple((series / series[0]).tolist()), error, a != 2)


@functools.lru_cache(maxsize=64)
def expand(fitted: Fit, d: int) -> Polynomial:
    series, rows = Series(fitted.coefficients), []
    degree = series.degree()
    for factors in itertools.combinations_with_replacement(range(d + 2), degree):
        counts = Counter(filter(None, factors)).values()
        rows.append(
            [sum(counts), math.factorial(sum(counts)) // math.prod(map(math.factorial, counts)), *factors[::-1]]
        )
    taylor = np.zeros((degree + 2, degree + 1))
    for n in range(degree + 1):
        taylor[n, : degree + 1 - n] = (series.deriv(n) / math.factorial(n)).coef
    return Polynomial(fitted.power, np.array(rows, np.int64), taylor)
