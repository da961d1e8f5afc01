"""CPU sums in careful arithmetic: one location at a time, float64 differences, and a shift that follows the terms."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import HEADROOM, SHIFT, SUM, TILE
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.rows import add_to_total
from gpukde.backend.cpu.vectors import (
    at,
    exp2,
    largest_lane,
    load_tile,
    multiply_add,
    splat,
    sum_lanes,
)


@inline
def careful_tile(
    exact: NDArray, low: NDArray, tile: int, targets: NDArray, targets_low: NDArray, target: int, shift: float
) -> tuple[float, float]:
    """One tile's sum at one target, and the shift that it is stored with: `shift` or a lower one."""
    d = targets.shape[1]
    base, own = tile * (d + 2) * TILE, (target // TILE * d) * TILE + target % TILE
    exponents = load_tile(exact, base + d * TILE)
    # Axes are added in blocks, which keeps the rounding of thousands of them small.
    for start in range(0, d, 64):
        squares = splat(exponents, 0)
        for k in range(start, min(start + 64, d)):
            gap = load_tile(exact, base + k * TILE) - at(targets, own + k * TILE)
            if len(low):
                gap += load_tile(low, (tile * d + k) * TILE) - at(targets_low, own + k * TILE)
            squares = multiply_add(gap, gap, squares)
        exponents -= squares
    if (exponents + shift <= HEADROOM) != -1:
        shift = min(shift, np.floor(-largest_lane(exponents)))
    return sum_lanes(exp2(exponents + shift) * load_tile(exact, base + (d + 1) * TILE)), shift


@kernel
def careful(
    exact: NDArray,
    low: NDArray,
    targets: NDArray,
    targets_low: NDArray,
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
            value, lower = careful_tile(exact, low, tile, targets, targets_low, target, shift)
            total, remainder, shift = add_to_total(total, remainder, shift, value, lower)
        state[SUM, target], state[SHIFT, target] = total + remainder, shift
