"""The CPU kernel that sums many small groups, each in its own whitening. kernels_cuda/small_groups.cu is its twin.

Lanes run over locations. Raw coordinates are subtracted first, so nothing has to be packed or ordered.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import DECAY, TILE
from gpukde.backend.cpu.exponentials import add_exp2, exp2
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.lowering import GROUP_BYTES
from gpukde.backend.cpu.profiles import compact, radial, rim
from gpukde.backend.cpu.vectors import (
    at,
    floor,
    larger,
    load_group,
    magnitude,
    multiply_add,
    narrowed,
    on_stack,
    put,
    smaller,
    splat,
    store,
    where,
    widened,
)
from gpukde.backend.records import Profile

_LANES = GROUP_BYTES // 8
_NOTHING = -1e308


@inline
def _squares(x: NDArray, row: int, y: NDArray, matrix: NDArray) -> Any:
    d, width = x.shape[1], matrix.shape[1]
    z = (load_group(y, 0) - at(x, row * d)) * at(matrix, 0)
    squares = z * z
    for i in range(1, d):
        z = splat(z, 0)
        for j in range(i + 1 - smaller(width, i + 1), i + 1):
            factor = at(matrix, i * width + (j if width > 1 else 0))
            z = multiply_add(load_group(y, j * _LANES) - at(x, row * d + j), factor, z)
        squares = multiply_add(z, z, squares)
    return squares


@inline
def _gaussians_on_a_line(x: NDArray, first: int, last: int, y: Any, scale: float) -> tuple[Any, Any]:
    """The commonest sum, with float32 exponentials, and its exponent. Its distances cost less to redo than to keep."""
    nearest = splat(y, np.inf)
    for row in range(first, last):
        nearest = smaller(magnitude(y - at(x, row)), nearest)
    # A little less than the least square, so that its rounding cannot make a term overflow.
    shift, total = smaller(floor(nearest * nearest * (scale * scale * (1 - 2.0**-50))), -_NOTHING), splat(y, 0)
    for chunk in range(first, last, TILE):
        terms = narrowed(splat(y, 0))
        for row in range(chunk, smaller(chunk + TILE, last)):
            gap = y - at(x, row)
            terms = add_exp2(narrowed(multiply_add(gap * gap, -scale * scale, shift)), terms)
        total += widened(terms)
    return total, 0 - shift


@inline
def _any_kernel(
    x: NDArray, weights: NDArray, first: int, last: int, y: NDArray, matrix: NDArray, profile: Profile, scratch: NDArray
) -> tuple[Any, Any]:
    """A sum and its exponent. `scratch` holds a tile's exponents and then their factors."""
    total = splat(load_group(y, 0), 0)
    top = splat(total, _NOTHING)
    for chunk in range(first, last, TILE):
        count, highest = smaller(TILE, last - chunk), top
        for s in range(count):
            q = _squares(x, chunk + s, y, matrix)
            log2_weight, sign = (weights[chunk + s, 0], weights[chunk + s, 1]) if len(weights) else (0.0, 1.0)
            exponent, factor = log2_weight - radial(profile, q), splat(q, sign)
            if profile.family != DECAY:
                exponent = where(q < rim(profile), splat(q, log2_weight), _NOTHING)
                factor *= where(q < rim(profile), compact(profile, q), 0)
            store(scratch, s * _LANES, exponent)
            store(scratch, (TILE + s) * _LANES, factor)
            highest = larger(exponent, highest)
        highest, subtotal = floor(highest), splat(total, 0)
        for s in range(count):
            term = exp2(load_group(scratch, s * _LANES) - highest)
            subtotal = multiply_add(term, load_group(scratch, (TILE + s) * _LANES), subtotal)
        total, top = multiply_add(total, where(top < highest, exp2(top - highest), 1), subtotal), highest
    return total, top


@kernel
def sum_groups(
    x: NDArray,
    weights: NDArray,
    spans: NDArray,
    matrices: NDArray,
    locations: NDArray,
    profile: Profile,
    single: bool,
    sums: NDArray,
    shifts: NDArray,
    start: int,
    stop: int,
) -> None:
    """Do the tasks `start` to `stop`. A task is one group at TILE locations."""
    d, m = x.shape[1], locations.shape[1]
    common = single and d == 1 and len(weights) == 0 and profile.family == DECAY and profile.a == 2
    y, scratch, blocks = on_stack(d * _LANES, np.float64), on_stack(2 * TILE * _LANES, np.float64), -(-m // TILE)
    for task in range(start, stop):
        group, block = task // blocks, task % blocks * TILE
        first_location, first, last = group * m if len(locations) > 1 else 0, spans[group, 0], spans[group, 1]
        for place in range(block, smaller(block + TILE, m), _LANES):
            for lane in range(_LANES):
                for k in range(d):
                    put(y, k * _LANES + lane, at(locations, (first_location + smaller(place + lane, m - 1)) * d + k))
            if common:
                total, top = _gaussians_on_a_line(x, first, last, load_group(y, 0), at(matrices, group))
            else:
                total, top = _any_kernel(x, weights, first, last, y, matrices[group], profile, scratch)
            store(scratch, 0, total)
            store(scratch, _LANES, 0 - top)
            for lane in range(smaller(_LANES, m - place)):
                put(sums, group * m + place + lane, at(scratch, lane))
                put(shifts, group * m + place + lane, at(scratch, _LANES + lane))
