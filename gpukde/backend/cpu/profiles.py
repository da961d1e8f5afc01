"""The kernels' formulas, on vectors of squared whitened distances. kernels_cuda/profiles.cuh is their twin."""

import math
from typing import Any

from numpy.typing import NDArray

from gpukde.backend.constants import COSINE, DECAY, RIM, TILE, cosine_polynomials
from gpukde.backend.cpu.exponentials import exp2
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.vectors import larger, load_tile, multiply_add, smaller, splat, sqrt, store, where
from gpukde.backend.records import Profile

_COSINE, _COSINE_SLOPE = cosine_polynomials()


@inline
def horner(coefficients: NDArray | tuple, x: Any) -> Any:
    value = splat(x, coefficients[0])
    for power in range(1, len(coefficients)):
        value = multiply_add(value, x, coefficients[power])
    return value


@inline
def radial(profile: Profile, q: Any) -> Any:
    """r^a. For DECAY, the kernel is 2 to the minus this."""
    if profile.a == 2:
        return q
    r = sqrt(larger(q, 0))
    return r if profile.a == 1 else r * q


@inline
def rim(profile: Profile) -> float:
    """The squared distance from which the kernel is zero."""
    return math.inf if profile.family == DECAY else 1.0 if profile.b else RIM


@inline
def _base(profile: Profile, q: Any) -> Any:
    base = larger(1 - radial(profile, q), 0)
    return base * horner(_COSINE, smaller(q, 1)) if profile.family == COSINE else base


@inline
def compact(profile: Profile, q: Any) -> Any:
    if profile.b == 0:
        return where(q < RIM, splat(q, 1), 0)
    base = _base(profile, q)
    if profile.b == 1:
        return base
    return base * base if profile.b == 2 else base * base * base


@inline
def slope(profile: Profile, q: Any) -> Any:
    """-d(kernel)/dq / ln 2 inside the rim, and for DECAY over the kernel. At a cusp it is zero."""
    inner = splat(q, 1)
    if profile.family == COSINE:
        inner = horner(_COSINE_SLOPE, q)
    elif profile.a == 1:
        inner = where(0 < q, 0.5 / sqrt(q), 0)  # noqa: SIM300 - vectors have no ">"
    elif profile.a == 3:
        inner = sqrt(q) * 1.5
    if profile.family == DECAY:
        return inner
    for _ in range(profile.b - 1):
        inner *= _base(profile, q)
    return inner * (profile.b / math.log(2))


@inline
def hermite(order: int, t: Any) -> Any:
    """The probabilists' polynomial, of order 1 or more."""
    if order <= 2:
        return t if order == 1 else multiply_add(t, t, -1)
    before, value = splat(t, 1), t
    for degree in range(1, order):
        before, value = value, multiply_add(value, t, before * -degree)
    return value


@kernel
def profile_at(profile: Profile, values: NDArray) -> None:
    """Turn whole tiles of squared distances into the kernel's values."""
    for start in range(0, len(values), TILE):
        q = load_tile(values, start)
        store(values, start, exp2(0 - radial(profile, q)) if profile.family == DECAY else compact(profile, q))
