"""What the CPU pair loop works out for a group of targets, one in each lane: subtotals and bounds.

docs/methods.md derives the bounds, and kernels_cuda/subtotals.cuh is the twin of this file.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import constants
from gpukde.backend.constants import COSINE, DECAY, RADIUS, SHIFT, SLACK, SPREAD, TILE, TOP
from gpukde.backend.cpu.exponentials import LARGEST_OFFSET, LARGEST_TERM, LEAST_TERM, add_term, exp2, term_factor
from gpukde.backend.cpu.jit import inline
from gpukde.backend.cpu.profiles import compact, radial
from gpukde.backend.cpu.vectors import (
    at,
    count_bits,
    group_lanes,
    larger,
    load_group,
    magnitude,
    multiply_add,
    smaller,
    splat,
    sqrt,
    store,
    where,
)
from gpukde.backend.records import Details, Profile

# Rows of a group's scratch. Eight hold exponents. From AXES on come d rows each of high parts, low parts and offsets.
TOTALS, CARRIES, SLACKS, SHIFTS, SUBTOTALS, EARNINGS, SCALES, OWN_TILES, EXPONENTS = range(9)
AXES = EXPONENTS + 8


@inline
def load_targets(
    targets: NDArray, low: NDArray, details: Details | None, start: int, count: int, state: NDArray, scratch: NDArray
) -> int:
    """Fill the scratch from the targets at `start`. Return the lanes that have work."""
    d, live = targets.shape[1], 0
    for lane in range(group_lanes(scratch)):
        target = min(start + lane, count - 1)
        for k in range(d):
            z = targets[target // TILE, k, target % TILE]
            scratch[AXES + k, lane] = z
            z -= scratch[AXES + k, lane]
            scratch[AXES + d + k, lane] = z + low[target // TILE, k, target % TILE] if len(low) else z
        scratch[TOTALS, lane] = scratch[CARRIES, lane] = 0
        scratch[SLACKS, lane], scratch[SHIFTS, lane] = state[SLACK, target], state[SHIFT, target]
        if details is not None:
            scratch[SCALES, lane] = details.target_scales[target] if len(details.target_scales) else 1.0
            scratch[OWN_TILES, lane] = details.own[target] // TILE if len(details.own) else -1
        live |= (start + lane < count and state[SLACK, target] >= 0) << lane
    return live


@inline
def _centre(info: NDArray, tile: int, scratch: NDArray) -> tuple[Any, Any, Any]:
    """Write the offsets from a tile's centre. Return their squares, the shifts of its heaviest weight, and the most
    distance from any of its points."""
    d, lanes = info.shape[1] - 3, group_lanes(scratch)
    shift = load_group(scratch, SHIFTS * lanes) + at(info, tile * (d + 3) + d + TOP)
    norm = splat(shift, 0)
    for k in range(d):
        y = load_group(scratch, (AXES + k) * lanes) - at(info, tile * (d + 3) + k)
        y += load_group(scratch, (AXES + d + k) * lanes)
        store(scratch, (AXES + 2 * d + k) * lanes, y)
        norm = multiply_add(y, y, norm)
    return norm, shift, sqrt(norm) + at(info, tile * (d + 3) + d + RADIUS)


@inline
def _dots(local: NDArray, s: int, d: int, scratch: NDArray) -> tuple[Any, Any, Any, Any]:
    """The dot products, with their constants, of the four sources from `s` on."""
    lanes = group_lanes(scratch)
    offsets, constant = (AXES + 2 * d) * lanes, s + d * TILE
    y = load_group(scratch, offsets)
    e0 = multiply_add(y, at(local, s), at(local, constant))
    e1 = multiply_add(y, at(local, s + 1), at(local, constant + 1))
    e2 = multiply_add(y, at(local, s + 2), at(local, constant + 2))
    e3 = multiply_add(y, at(local, s + 3), at(local, constant + 3))
    for k in range(1, d):
        y, x = load_group(scratch, offsets + k * lanes), s + k * TILE
        e0 = multiply_add(y, at(local, x), e0)
        e1 = multiply_add(y, at(local, x + 1), e1)
        e2 = multiply_add(y, at(local, x + 2), e2)
        e3 = multiply_add(y, at(local, x + 3), e3)
    return e0, e1, e2, e3


@inline
def _decay_error(total: Any, drift: Any, unit: float) -> Any:
    growth = exp2(drift)
    relative = multiply_add(drift * growth, np.log(2), constants.SUBTOTAL_ROUNDINGS * unit)
    return multiply_add(total, relative, growth * constants.UNDERFLOW)


@inline
def _folded_tile(local: NDArray, info: NDArray, tile: int, scratch: NDArray, unit: float) -> tuple[Any, Any, Any]:
    d, lanes = info.shape[1] - 3, group_lanes(scratch)
    norm, shift, reach = _centre(info, tile, scratch)
    roundings = multiply_add(magnitude(shift), 3, (d + 2) * at(info, tile * (d + 3) + d + SPREAD))
    drift = multiply_add(reach * reach, d + 6, roundings) * unit
    # Unless a term could overflow, or the tile is very far, an exponent needs only a floor.
    offset, base = shift - norm, tile * (d + 1) * TILE
    gap = larger(reach - 2 * at(info, tile * (d + 3) + d + RADIUS), 0)
    largest = multiply_add(drift, 4, shift + 1) - gap * gap
    is_wild, wild_offset = count_bits((largest < LARGEST_TERM) & (magnitude(offset) < LARGEST_OFFSET)) < lanes, offset
    if is_wild:
        offset = splat(shift, 0)
    least, total = LEAST_TERM - offset, splat(shift, 0)
    # The exponentials are four sources behind the dot products, so that neither waits for the other.
    for s in range(0, TILE + 4, 4):
        if s < TILE:
            e0, e1, e2, e3 = _dots(local, base + s, d, scratch)
            if is_wild:
                e0, e1 = smaller(e0 + wild_offset, LARGEST_TERM), smaller(e1 + wild_offset, LARGEST_TERM)
                e2, e3 = smaller(e2 + wild_offset, LARGEST_TERM), smaller(e3 + wild_offset, LARGEST_TERM)
            row = (EXPONENTS + (s & 4)) * lanes
            store(scratch, row, larger(e0, least))
            store(scratch, row + lanes, larger(e1, least))
            store(scratch, row + 2 * lanes, larger(e2, least))
            store(scratch, row + 3 * lanes, larger(e3, least))
        if s:
            row, terms = (EXPONENTS + (~s & 4)) * lanes, splat(shift, -0.0)
            for k in range(4):
                terms = add_term(load_group(scratch, row + k * lanes), offset, terms)
            total += terms
    total *= term_factor(offset)
    return total, _decay_error(total, drift, unit), drift


@inline
def _term(profile: Profile, q: Any, weight: float, shift: Any) -> Any:
    return exp2((shift + weight) - radial(profile, q)) if profile.family == DECAY else compact(profile, q) * weight


@inline
def _unfolded_tile(
    local: NDArray, info: NDArray, boxes: NDArray, tile: int, details: Details, scratch: NDArray, unit: float
) -> tuple[Any, Any, Any]:
    d, profile, leaf = info.shape[1] - 3, details.profile, len(boxes) - len(info) + tile
    norm, shift, reach = _centre(info, tile, scratch)
    scale, base = load_group(scratch, SCALES * group_lanes(scratch)), tile * (d + 3) * TILE
    total, from_rim = splat(shift, 0), splat(shift, 1)
    for s in range(base, base + TILE, 4):
        q0, q1, q2, q3 = _dots(local, s, d, scratch)
        q0, q1, q2, q3, w = norm - q0, norm - q1, norm - q2, norm - q3, s + (d + 1) * TILE
        if len(details.source_scales):
            q0, q1 = q0 * at(local, w + TILE), q1 * at(local, w + TILE + 1)
            q2, q3 = q2 * at(local, w + TILE + 2), q3 * at(local, w + TILE + 3)
        elif len(details.target_scales):
            q0, q1, q2, q3 = q0 * scale, q1 * scale, q2 * scale, q3 * scale
        if profile.b == 0:
            from_rim = smaller(from_rim, smaller(magnitude(q0 - 1), magnitude(q1 - 1)))
            from_rim = smaller(from_rim, smaller(magnitude(q2 - 1), magnitude(q3 - 1)))
        first = _term(profile, q0, at(local, w), shift) + _term(profile, q1, at(local, w + 1), shift)
        total += first + (_term(profile, q2, at(local, w + 2), shift) + _term(profile, q3, at(local, w + 3), shift))

    if len(details.source_scales):
        scale = splat(scale, details.scale_ranges[leaf, 1])
    drift = reach * reach * ((d + 10) * unit)
    if profile.a == 1:
        nearest = multiply_add(reach, 0.999, -2 * at(info, tile * (d + 3) + d + RADIUS))
        drift = drift / larger(nearest, sqrt(drift) + 1e-30) * sqrt(scale)
    else:
        drift *= scale
    if profile.family == DECAY:
        drift += multiply_add(magnitude(shift), 3, 3 * at(info, tile * (d + 3) + d + SPREAD)) * unit
        return total, _decay_error(total, drift, unit), drift
    total *= exp2(shift)
    weight = exp2(load_group(scratch, SHIFTS * group_lanes(scratch)) + (boxes[leaf, 2 * d] + 0.01))
    # The error of the base, and then the mean of the power's slope, which Jensen's inequality bounds.
    each = drift * (1.5 if profile.a == 3 or profile.family == COSINE else 1.0)
    if profile.b > 1:
        each *= multiply_add(each * profile.b, 1 + each, sqrt(total / weight + constants.UNDERFLOW)) * profile.b
    elif profile.b == 0:
        each = where(drift < from_rim, splat(drift, 0), 1)
    error = multiply_add(each + constants.UNDERFLOW, weight, constants.UNDERFLOW)
    error = multiply_add(total, constants.SUBTOTAL_ROUNDINGS * unit, error)
    return total, error, where(shift < 60, drift, np.inf)


@inline
def fast_tile(
    local: NDArray, info: NDArray, boxes: NDArray, tile: int, details: Details | None, scratch: NDArray, unit: float
) -> tuple[Any, Any, Any]:
    """One tile's subtotals, bounds on their errors, and bounds on the errors of their exponents or distances."""
    if details is not None:  # noqa: SIM102 - Numba prunes only a plain test for None
        # Only the tiles of a term that is not folded have d + 3 rows.
        if local.shape[1] == info.shape[1]:
            return _unfolded_tile(local, info, boxes, tile, details, scratch, unit)
    return _folded_tile(local, info, tile, scratch, unit)


@inline
def box_bound(boxes: NDArray, node: int, details: Details | None, scratch: NDArray, unit: float) -> Any:
    """More than all the points in a box can add to each lane."""
    d, lanes = boxes.shape[1] // 2, group_lanes(scratch)
    base = node * (2 * d + 1)
    exponent = load_group(scratch, SHIFTS * lanes)
    squares, weight = splat(exponent, 0), at(boxes, base + 2 * d) + 0.01
    for k in range(d):
        y = load_group(scratch, (AXES + k) * lanes)
        gap = larger(larger(y - at(boxes, base + d + k), at(boxes, base + k) - y), 0)
        if details is not None:  # noqa: SIM102 - Numba prunes only a plain test for None
            if len(details.caps) and details.caps[k] > 0:
                squares += smaller(gap, details.caps[k])
                continue
        squares = multiply_add(gap, gap, squares)
    squares = smaller(squares, 1e37) * (1 - (d + 16) * unit)
    if details is None:
        return exp2(larger(exponent - squares + weight, -100))
    squares *= load_group(scratch, SCALES * lanes)
    if len(details.source_scales):
        squares = smaller(squares * details.scale_ranges[node, 0], 1e37)
    steep = details.steepness > 0
    if details.profile.family == DECAY:
        exponent -= radial(
            details.profile,
            larger(squares * constants.SLOPE_REACH, squares - constants.SLOPE_BITS) if steep else squares,
        )
    bound = exp2(larger(exponent + (weight + details.steepness), -1020 if steep else -100))
    return bound if details.profile.family == DECAY else where(squares < 1, bound, 0)
