"""The float64 fallback on the CPU: one location at a time, float64 differences, and a shift that follows the terms.

`tiles` holds the exact and low parts of the sources, and then those of the targets. With `details` of None, a kernel
is compiled for plain Gaussians alone.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import DECAY, HEADROOM, MOMENTS, SHIFT, SUM, TILE, UNITS
from gpukde.backend.cpu.exponentials import exp2
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.profiles import compact, hermite, radial, rim, slope
from gpukde.backend.cpu.rows import add_to_total, two_sum
from gpukde.backend.cpu.vectors import (
    at,
    largest_lane,
    load_tile,
    magnitude,
    multiply_add,
    smaller,
    splat,
    sum_lanes,
    where,
)
from gpukde.backend.records import Details


@inline
def _gap(tiles: tuple, tile: int, target: int, k: int) -> Any:
    exact, low, targets, targets_low = tiles
    d = targets.shape[1]
    place = (target // TILE * d + k) * TILE + target % TILE
    gap = load_tile(exact, (tile * (d + 2) + k) * TILE) - at(targets, place)
    if len(low):
        gap += load_tile(low, (tile * d + k) * TILE) - at(targets_low, place)
    return gap


@inline
def _read_tile(tiles: tuple, tile: int, target: int, caps: NDArray | None) -> tuple[Any, Any, Any]:
    """The squared distances, and the exponents and mantissas of the weights."""
    exact, d = tiles[0], tiles[2].shape[1]
    exponents = load_tile(exact, (tile * (d + 2) + d) * TILE)
    total = splat(exponents, 0)
    # Axes are added in blocks, which keeps the rounding of thousands of them small.
    for start in range(0, d, 64):
        squares = splat(exponents, 0)
        for k in range(start, min(start + 64, d)):
            gap = _gap(tiles, tile, target, k)
            if caps is not None:  # noqa: SIM102 - Numba prunes only a plain test for None
                if len(caps) and at(caps, k) > 0:
                    squares += smaller(magnitude(gap), at(caps, k))
                    continue
            squares = multiply_add(gap, gap, squares)
        total += squares
    return total, exponents, load_tile(exact, (tile * (d + 2) + d + 1) * TILE)


@inline
def _scales(details: Details, tile: int, target: int, like: Any) -> Any:
    if len(details.source_scales):
        return load_tile(details.source_scales, tile * TILE)
    return splat(like, at(details.target_scales, target) if len(details.target_scales) else 1.0)


@inline
def _detailed_tile(
    tiles: tuple, tile: int, target: int, shift: float, details: Details, state: NDArray, keep: bool
) -> tuple[float, float, float]:
    squares, exponents, mantissas = _read_tile(tiles, tile, target, details.caps)
    profile, hermites = details.profile, details.hermites
    scaled = len(details.source_scales) + len(details.target_scales) > 0
    if scaled:
        squares *= _scales(details, tile, target, squares)
    live = (0 < mantissas) & (squares < rim(profile))  # noqa: SIM300 - vectors have no ">"
    if len(details.own) and at(details.own, target) // TILE == tile:
        live &= ~(1 << at(details.own, target) % TILE)
    if not live:
        return 0.0, shift, 0.0
    # The terms are worked out times 2^-top, and then `factor` brings their sums to the shift.
    top, factor, lower = -shift, 1.0, shift
    if profile.family == DECAY:
        exponents -= radial(profile, squares)
        if live & ~(exponents + shift <= HEADROOM):
            lower = np.floor(-largest_lane(where(live, exponents, -np.inf)))
            top = -lower
    else:
        top = largest_lane(where(live, exponents, -np.inf))
    exponents -= top
    live &= ~(exponents < -1015)
    weights = where(live, exp2(exponents) * mantissas, 0)
    if profile.family == DECAY:
        value = sum_lanes(weights)
    else:
        # Near the rim, the weights alone say little about the size of the sum.
        value = sum_lanes(weights * compact(profile, where(live, squares, 1)))
        if value == 0:
            return 0.0, shift, 0.0
        factor = np.exp2(min(top + shift, 400))
        if value * factor > 2.0**HEADROOM:
            lower = -top - np.floor(np.log2(value))
            factor = np.exp2(top + lower)
    for row in range(MOMENTS, len(state) if keep and lower < shift else 0):
        state[row, target] *= np.exp2(lower - shift)
    shift, least = lower, value * factor
    if len(hermites) and (scaled or profile.family != DECAY or profile.a != 2):
        weights = where(live, weights * slope(profile, squares) * _scales(details, tile, target, squares), 0)
    for moment in range(len(hermites)):
        terms = weights
        for k in range(moment * hermites.shape[1], (moment + 1) * hermites.shape[1]):
            axis, order = at(hermites, 2 * k), at(hermites, 2 * k + 1)
            if order:
                gap = where(live, _gap(tiles, tile, target, axis), 0)
                cap = at(details.caps, axis) if len(details.caps) else 0.0
                terms *= smaller(magnitude(gap), cap) if cap > 0 else hermite(order, gap * (1 / UNITS))
        subtotal, row = sum_lanes(terms) * factor, MOMENTS + 2 * moment
        if details.steepness > 0:
            least = min(least, abs(subtotal))
        if keep:
            state[row, target], error = two_sum(state[row, target], subtotal)
            state[row + 1, target] += error
    return value * factor, shift, least


@inline
def fallback_tile(
    tiles: tuple, tile: int, target: int, shift: float, details: Details | None, state: NDArray, keep: bool
) -> tuple[float, float, float]:
    """One tile's sum at one target; the shift that it is stored with, which is `shift` or a lower one; and the least
    size among the sums that are held to the tolerance. If `keep`, its moments are added to the state.
    """
    if details is not None:
        return _detailed_tile(tiles, tile, target, shift, details, state, keep)
    squares, exponents, mantissas = _read_tile(tiles, tile, target, None)
    exponents -= squares
    if (exponents + shift <= HEADROOM) != -1:
        shift = min(shift, np.floor(-largest_lane(exponents)))
    value = sum_lanes(exp2(exponents + shift) * mantissas)
    return value, shift, value


@kernel
def fallback(
    tiles: tuple,
    details: Details | None,
    highest_shift: float,
    first: int,
    last: int,
    start: int,
    stop: int,
    state: NDArray,
) -> None:
    """Sum the tiles `first` to `last` at the targets `start` to `stop`."""
    for target in range(start, stop):
        total, remainder, shift = 0.0, 0.0, highest_shift
        for tile in range(first, last):
            value, lower, _ = fallback_tile(tiles, tile, target, shift, details, state, True)
            total, remainder, shift = add_to_total(total, remainder, shift, value, lower)
        state[SUM, target], state[SHIFT, target] = total + remainder, shift
