"""The kernels: their names, their scales and heights in any dimension, and how to draw from them."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Chebyshev
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import COSINE, DECAY, POWER, UNITS
from gpukde.backend.records import GAUSSIAN, Profile
from gpukde.engine.kernel_spec import KernelSpec

KERNELS = {
    "gaussian": GAUSSIAN,
    "epanechnikov": Profile(POWER, 2, 1),
    "biweight": Profile(POWER, 2, 2),
    "quartic": Profile(POWER, 2, 2),
    "triweight": Profile(POWER, 2, 3),
    "tricube": Profile(POWER, 3, 3),
    "triangular": Profile(POWER, 1, 1),
    "uniform": Profile(POWER, 2, 0),
    "cosine": Profile(COSINE, 2, 1),
    "raised-cosine": Profile(COSINE, 2, 2),
    "exponential": Profile(DECAY, 1, 1),
}


class Scale(NamedTuple):
    """A kernel's standard deviation on an axis in whitened `units`, and log2 of its height if that deviation is 1."""

    units: float
    log2_height: float


def _radial_integral(profile: Profile, p: int) -> float:
    """The integral of a compact profile times r^(p - 1)."""
    family, a, b = profile
    if family == POWER:
        return math.prod(a * j / (p + a * j) for j in range(1, b + 1)) / p
    # The series in 1 - r does not cancel, even where all the mass is near the rim.
    terms, term = [], 1 / p
    for power in range(1, 40):
        term *= math.pi * b / 2 / (p + power)
        if power % 2 == b % 2:
            terms.append(term / b * (-1) ** ((power - 1) // 2))
    return math.fsum(terms)


@functools.cache
def scale_of(profile: Profile, d: int) -> Scale:
    if profile == GAUSSIAN:
        return Scale(UNITS, -d / 2 * math.log2(2 * math.pi))
    if profile.family == DECAY:
        units, log_integral = math.sqrt(d + 1) / math.log(2), math.lgamma(d) - d * math.log(math.log(2))
    else:
        integral = _radial_integral(profile, d)
        units, log_integral = math.sqrt(_radial_integral(profile, d + 2) / integral / d), math.log(integral)
    log_sphere = math.log(2) + d / 2 * math.log(math.pi) - math.lgamma(d / 2)
    return Scale(units, d * math.log2(units) - (log_sphere + log_integral) / math.log(2))


def reach_of(profile: Profile, d: int, share: float) -> float:
    """The standard deviations at which a kernel has fallen to `share` of its height, or ends."""
    return math.sqrt(KernelSpec(profile).squared_reach(-math.log2(share))) / scale_of(profile, d).units


def draw(profile: Profile, size: int, d: int, rng: np.random.Generator) -> NDArray:
    """Rows from the kernel whose covariance is the identity."""
    normals = rng.standard_normal((size, d))
    if profile == GAUSSIAN:
        return normals
    family, a, b = profile
    radii = rng.gamma(d, 1 / math.log(2), size) if family == DECAY else rng.beta(d / a, b + 1, size) ** (1 / a)
    # A cosine lies just under the power of the same a and b.
    doubtful = np.arange(size if family == COSINE else 0)
    while len(doubtful):
        squares = np.square(radii[doubtful])
        above = rng.random(len(doubtful)) * (1 - squares) ** b > registry.cpu(1).profile_at(profile, squares)
        doubtful = doubtful[above]
        radii[doubtful] = np.sqrt(rng.beta(d / a, b + 1, len(doubtful)))
    return normals * (radii / np.linalg.norm(normals, axis=1) / scale_of(profile, d).units)[:, None]


@functools.lru_cache(maxsize=64)
def mass_series(profile: Profile, tolerance: float) -> tuple[float, NDArray]:
    """In 1-D: a reach in standard deviations, and the Chebyshev series of the mass from the centre out to it."""
    reach, (units, log2_height) = reach_of(profile, 1, tolerance / 2), scale_of(profile, 1)

    def density(u: NDArray) -> NDArray:
        return registry.cpu(1).profile_at(profile, np.square(u * reach * units)) * 2**log2_height * reach

    series = Chebyshev.interpolate(density, 63, domain=[0, 1]).integ(lbnd=0).coef
    left_out = np.abs(series[::-1]).cumsum()[::-1]
    return reach, series[: max(2, np.count_nonzero(left_out > tolerance / 2))].copy()
