"""CPU sums in careful arithmetic: one location at a time, float64 differences, and a shift that follows the terms."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import FAR, HEADROOM, SHIFT, SLACK, SUM, TILE
from gpukde.backend.cpu.jit import inline, kernel, reordered
from gpukde.backend.cpu.rows import add_to_total
from gpukde.backend.cpu.vectors import (
    at,
    exp2,
    larger,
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


@inline
def _distance(y: float, low: float, high: float) -> float:
    above, below = y - high, low - y
    gap = larger(larger(above, below), 0)
    # The weak pull of the middle decides between boxes that both hold the target.
    pull = (above - below) * np.float32(1 / 64)
    return gap * gap + pull * pull


@reordered
def _prefers_second(boxes: NDArray, node: int, z: NDArray, row: int) -> bool:
    """Whether the box after `node` is likely to add more than `node` does at a row of `z`."""
    d = z.shape[1]
    first, second = node * (2 * d + 1), (node + 1) * (2 * d + 1)
    advantage = at(boxes, second + 2 * d) - at(boxes, first + 2 * d)
    for k in range(d):
        y = at(z, row * d + k)
        advantage += _distance(y, at(boxes, first + k), at(boxes, first + d + k))
        advantage -= _distance(y, at(boxes, second + k), at(boxes, second + d + k))
    return bool(advantage > 0)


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
    z = np.empty((TILE, d), boxes.dtype)
    # Targets go down the heap in blocks, so that the loads of one need not wait for those of another.
    for block in range(start, stop, TILE):
        count, unreachable = min(TILE, stop - block), 0
        for row in range(count):
            target, homes[block + row] = block + row, 1
            for k in range(d):
                z[row, k] = value = at(targets, (target // TILE * d + k) * TILE + target % TILE)
                unreachable |= (not abs(value) < FAR) << row
        width = span
        while width > 1:
            width //= 2
            for row in range(count):
                node = 2 * homes[block + row]
                homes[block + row] = node + ((node + 1) * width < len(boxes) and _prefers_second(boxes, node, z, row))
        for target in range(block, block + count):
            homes[target] -= span
            value, shift = careful_tile(exact, low, homes[target], targets, targets_low, target, highest_shift)
            slack = share * value + (np.exp2(log2_floor + shift) if log2_floor + shift > -60 else 0.0)
            for part in range(len(state)):
                state[part, SUM, target], state[part, SHIFT, target] = 0.0, shift
                state[part, SLACK, target] = -1.0 if unreachable >> (target - block) & 1 else slack
