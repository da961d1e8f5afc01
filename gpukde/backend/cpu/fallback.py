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
from gpukde.backend.cpu.lowering import AVX512
from gpukde.backend.cpu.profiles import compact, hermite, radial, rim, slope
from gpukde.backend.cpu.rows import add_to_total, two_sum
from gpukde.backend.cpu.vectors import (
    at,
    count_bits,
    largest_lane,
    loader,
    magnitude,
    multiply_add,
    smaller,
    splat,
    sum_lanes,
    where,
)
from gpukde.backend.records import Details

# A tile is taken in parts of so many points, which stay in registers.
_PART = TILE if AVX512 else 16
_load_part = loader(lambda itemsize: _PART)


@inline
def _gap(tiles: tuple, tile: int, part: int, target: int, k: int) -> Any:
    exact, low, targets, targets_low = tiles
    d = targets.shape[1]
    place = (target // TILE * d + k) * TILE + target % TILE
    gap = _load_part(exact, (tile * (d + 2) + k) * TILE + part) - at(targets, place)
    if len(low):
        gap += _load_part(low, (tile * d + k) * TILE + part) - at(targets_low, place)
    return gap


@inline
def _read_part(tiles: tuple, tile: int, part: int, target: int, caps: NDArray | None) -> tuple[Any, Any, Any]:
    """The squared distances, and the exponents and mantissas of the weights."""
    exact, d = tiles[0], tiles[2].shape[1]
    exponents = _load_part(exact, (tile * (d + 2) + d) * TILE + part)
    total = splat(exponents, 0)
    # Axes are added in blocks, which keeps the rounding of thousands of them small.
    for start in range(0, d, 64):
        squares = splat(exponents, 0)
        for k in range(start, min(start + 64, d)):
            gap = _gap(tiles, tile, part, target, k)
            if caps is not None:  # noqa: SIM102 - Numba prunes only a plain test for None
                if len(caps) and at(caps, k) > 0:
                    squares += smaller(magnitude(gap), at(caps, k))
                    continue
            squares = multiply_add(gap, gap, squares)
        total += squares
    return total, exponents, _load_part(exact, (tile * (d + 2) + d + 1) * TILE + part)


@inline
def _scales(details: Details, first: int, target: int, like: Any) -> Any:
    if len(details.source_scales):
        return _load_part(details.source_scales, first)
    return splat(like, at(details.target_scales, target) if len(details.target_scales) else 1.0)


@inline
def _detailed_part(
    tiles: tuple, tile: int, part: int, target: int, shift: float, details: Details, state: NDArray, keep: bool
) -> tuple[float, float, float]:
    squares, exponents, mantissas = _read_part(tiles, tile, part, target, details.caps)
    profile, hermites, first = details.profile, details.hermites, tile * TILE + part
    scaled = len(details.source_scales) + len(details.target_scales) > 0
    if scaled:
        squares *= _scales(details, first, target, squares)
    live = (0 < mantissas) & (squares < rim(profile))  # noqa: SIM300 - vectors have no ">"
    if len(details.own) and first <= at(details.own, target) < first + _PART:
        live &= ~(1 << at(details.own, target) - first)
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
        weights = where(live, weights * slope(profile, squares) * _scales(details, first, target, squares), 0)
    for moment in range(len(hermites)):
        terms = weights
        for k in range(moment * hermites.shape[1], (moment + 1) * hermites.shape[1]):
            axis, order = at(hermites, 2 * k), at(hermites, 2 * k + 1)
            if order:
                gap = where(live, _gap(tiles, tile, part, target, axis), 0)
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
    value, least, terms = 0.0, 0.0, splat(_load_part(tiles[0], 0), 0)
    for part in range(0, TILE, _PART):
        if details is not None:
            more, lower, more_least = _detailed_part(tiles, tile, part, target, shift, details, state, keep)
            factor = np.exp2(lower - shift) if part and lower < shift else 1.0
            value, shift, least = value * factor + more, lower, least * factor + more_least
        else:
            squares, exponents, mantissas = _read_part(tiles, tile, part, target, None)
            exponents -= squares
            if count_bits(exponents + shift <= HEADROOM) < _PART:
                lower = min(shift, np.floor(-largest_lane(exponents)))
                terms, shift = terms * (np.exp2(lower - shift) if part else 1.0), lower
            terms = multiply_add(exp2(exponents + shift), mantissas, terms)
    if details is None:
        value = least = sum_lanes(terms)
    return value, shift, least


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
