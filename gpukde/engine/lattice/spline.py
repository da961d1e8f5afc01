"""B-splines, and the Gaussians that undo their blur. Lengths are in bandwidths; docs/methods.md has the theory."""

import functools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import Polynomial, hermite_e
from numpy.typing import NDArray

ORDERS = (4, 6, 8, 12)
STEPS = tuple(2 ** (-thirds / 3) for thirds in range(3, 25))
# The series in `sharpened` holds for nodes up to MOST_PHASE / step away.
MOST_PHASE = 3.0
# The two nearest aliases, and room for all the others.
ALIASES = 2.2


def aliasing(order: Any, step: Any, squared_distance: Any) -> Any:
    """A bound on the relative error of one term, from one spline on one axis."""
    return ALIASES * (step / (2 * np.pi)) ** order * (squared_distance + order * (0.5 + step**2)) ** (order // 2)


def certified_distance(order: Any, step: Any, error: Any) -> Any:
    """The distance at which `aliasing` reaches `error`; zero if it starts above."""
    squared = (np.maximum(error, 0) / ALIASES) ** (2 / order) * (2 * np.pi / step) ** 2 - order * (0.5 + step**2)
    return np.sqrt(np.maximum(squared, 0))


@functools.cache
def taps(order: int) -> NDArray:
    """A point's weights on `order` nodes as polynomials, highest power first, in its place in its cell minus 1/2."""
    table = np.empty((order, order))
    for node in range(order):
        for power in range(order):
            # The spline is an alternating sum of truncated powers. Fractions keep that sum exact.
            total = sum(
                (-1) ** k * math.comb(order, k) * Fraction(2 * (order - node - k) - 1, 2) ** (order - 1 - power)
                for k in range(order - node)
            )
            table[order - 1 - power, node] = total * math.comb(order - 1, power) / math.factorial(order - 1)
    return table


class Spline(NamedTuple):
    order: int
    step: float


@functools.cache
def sharpened(splines: tuple[Spline, ...], degree: int = 0) -> NDArray:
    """P, highest power first, such that the splines blur P(t^2) exp(-t^2 / 2) into the Gaussian times
    the Hermite polynomial of `degree`. For an odd degree, t multiplies P.

    Each multiplies the spectrum by sinc^order. The inverse of that is a series in the frequency squared, and each
    of its powers is a Hermite polynomial in t.
    """
    terms, blur = sum(spline.order for spline in splines) + 14, np.ones(1)
    for order, step in splines:
        sinc = [(-(step**2) / 4) ** k / math.factorial(2 * k + 1) for k in range(terms)]
        for _ in range(order):
            blur = np.convolve(blur, sinc)[:terms]
    inverse = np.ones(terms)
    for k in range(1, terms):
        inverse[k] = -blur[1 : k + 1].dot(inverse[k - 1 :: -1])
    series = np.zeros(2 * terms - 1 + degree)
    series[degree::2] = inverse * (-1.0) ** np.arange(terms)
    return np.ascontiguousarray(hermite_e.herme2poly(series)[degree % 2 :: 2][::-1])


@functools.cache
def envelope(splines: tuple[Spline, ...]) -> NDArray:
    """The sum of the splines' `aliasing`, as a polynomial in t^2, highest power first."""
    total = Polynomial([0.0])
    for order, step in splines:
        total += aliasing(order, step, Polynomial([0, 1]))
    return np.ascontiguousarray(total.coef[::-1])
