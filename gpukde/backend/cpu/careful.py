"""CPU sums in careful arithmetic: one location at a time, float64 differences, and a shift that follows the terms."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import FAR, HEADROOM, SHIFT, SLACK, SUM, TILE
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.rows import power_of_two, two_sum
from gpukde.backend.cpu.vectors import at, exp2, larger, largest_lane, load_tile, multiply_add, splat, sum_lanes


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
            if lower < shift and total > 0:
                factor = power_of_two(lower - shift)
                total, remainder = total * factor, remainder * factor
            total, error = two_sum(total, value)
            remainder, shift = remainder + error, lower
        state[SUM, target], state[SHIFT, target] = total + remainder, shift


@inline
def _box_exponent(boxes: NDArray, node: int, z: NDArray) -> float:
    d = len(z)
    exponent = np.float64(at(boxes, node * (2 * d + 1) + 2 * d))
    for k in range(d):
        low, high = at(boxes, node * (2 * d + 1) + k), at(boxes, node * (2 * d + 1) + d + k)
        gap = larger(larger(z[k] - high, low - z[k]), 0.0)
        # The weak pull of the middle decides between boxes that both hold the target.
        pull = z[k] - (low + high) / 2
        exponent -= gap * gap + pull * pull / 1024
    return float(exponent)


@kernel
def seed(
    exact: NDArray,
    low: NDArray,
    boxes: NDArray,
    targets: NDArray,
    targets_low: NDArray,
    highest_shift: float,
    share: float,
    log2_floor: float,
    state: NDArray,
    homes: NDArray,
    start: int,
    stop: int,
) -> None:
    """Start each target from a near tile, its home, which gives a shift and a first error budget."""
    d, span = targets.shape[1], len(boxes) - len(exact)
    z = np.empty(d)
    for target in range(start, stop):
        reachable = True
        for k in range(d):
            z[k] = targets[target // TILE, k, target % TILE]
            reachable &= abs(z[k]) < FAR
        node, width = 1, span
        while width > 1:
            node, width = 2 * node, width // 2
            if (node + 1) * width < len(boxes):
                node += _box_exponent(boxes, node + 1, z) > _box_exponent(boxes, node, z)
        homes[target] = node - span
        value, shift = careful_tile(exact, low, node - span, targets, targets_low, target, highest_shift)
        slack = share * value + (np.exp2(log2_floor + shift) if log2_floor + shift > -60 else 0.0)
        for part in range(len(state)):
            state[part, SUM, target], state[part, SHIFT, target] = 0.0, shift
            state[part, SLACK, target] = slack if reachable else -1.0
