"""The CPU pair loop. docs/methods.md derives its error bound, and kernels_cuda/pairs.cu is its twin.

Lanes run over a group of targets. A tile is summed in the dot form about its own centre, and each lane
keeps that subtotal if its error bound fits the lane's budget. Otherwise it is redone in careful arithmetic.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import constants
from gpukde.backend.constants import RADIUS, SHIFT, SLACK, SPEND, SPREAD, SUM, TILE, TOP
from gpukde.backend.cpu.careful import careful_tile
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.vectors import (
    GROUP_BYTES,
    at,
    count_bits,
    exp2,
    larger,
    load_group,
    lowest_bit,
    magnitude,
    multiply_add,
    smaller,
    splat,
    sqrt,
    store,
    where,
)

# Rows of a group's scratch. After them come d rows each of high parts, low parts and offsets.
_TOTAL, _CARRY, _SLACK, _SHIFT, _SUBTOTAL, _AXES = range(6)


@inline
def _fast_tile(local: NDArray, info: NDArray, tile: int, scratch: NDArray, unit: float) -> tuple[Any, Any, Any]:
    """One tile's subtotals, bounds on their errors, and bounds on the errors of their exponents."""
    d, lanes = local.shape[1] - 1, scratch.shape[1]
    base, offsets = tile * (d + 1) * TILE, (_AXES + 2 * d) * lanes
    shift = load_group(scratch, _SHIFT * lanes) + at(info, tile * (d + 3) + d + TOP)
    norm = total = splat(shift, 0)
    for k in range(d):
        y = load_group(scratch, (_AXES + k) * lanes) - at(info, tile * (d + 3) + k)
        y += load_group(scratch, (_AXES + d + k) * lanes)
        store(scratch, offsets + k * lanes, y)
        norm = multiply_add(y, y, norm)
    own = shift - norm
    for s in range(base, base + TILE, 4):
        y, constant = load_group(scratch, offsets), s + d * TILE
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
        total += (exp2(e0 + own) + exp2(e1 + own)) + (exp2(e2 + own) + exp2(e3 + own))
    reach = sqrt(norm) + at(info, tile * (d + 3) + d + RADIUS)
    roundings = multiply_add(magnitude(shift), 3, (d + 2) * at(info, tile * (d + 3) + d + SPREAD))
    drift = multiply_add(reach * reach, d + 6, roundings) * unit
    growth = exp2(drift)
    relative = multiply_add(drift * growth, np.log(2), constants.SUBTOTAL_ROUNDINGS * unit)
    return total, multiply_add(total, relative, growth * constants.UNDERFLOW), drift


@inline
def _box_bound(boxes: NDArray, node: int, scratch: NDArray, unit: float) -> Any:
    """More than all the points in a box can add to each lane."""
    d, lanes = boxes.shape[1] // 2, scratch.shape[1]
    base = node * (2 * d + 1)
    shift = load_group(scratch, _SHIFT * lanes)
    squares = splat(shift, 0)
    for k in range(d):
        y = load_group(scratch, (_AXES + k) * lanes)
        gap = larger(larger(y - at(boxes, base + d + k), at(boxes, base + k) - y), 0)
        squares = multiply_add(gap, gap, squares)
    exponent = multiply_add(smaller(squares, 1e37), (d + 16) * unit - 1, shift)
    return exp2(larger(exponent + (at(boxes, base + 2 * d) + 0.01), -100))


@inline
def _load_group(
    targets: NDArray, targets_low: NDArray, start: int, count: int, state: NDArray, scratch: NDArray
) -> int:
    """Fill the scratch from the targets at `start`. Return the lanes that have work."""
    d, live = targets.shape[1], 0
    for lane in range(scratch.shape[1]):
        target = min(start + lane, count - 1)
        for k in range(d):
            z = targets[target // TILE, k, target % TILE]
            scratch[_AXES + k, lane] = z
            z -= scratch[_AXES + k, lane]
            scratch[_AXES + d + k, lane] = z + targets_low[target // TILE, k, target % TILE] if len(targets_low) else z
        scratch[_TOTAL, lane] = scratch[_CARRY, lane] = 0
        scratch[_SLACK, lane], scratch[_SHIFT, lane] = state[SLACK, target], state[SHIFT, target]
        live |= (start + lane < count and state[SLACK, target] >= 0) << lane
    return live


@kernel
def pairs(
    exact: NDArray,
    low: NDArray,
    local: NDArray,
    info: NDArray,
    boxes: NDArray,
    targets: NDArray,
    targets_low: NDArray,
    homes: NDArray,
    tolerance: float,
    unit: float,
    prune: bool,
    first: int,
    last: int,
    start: int,
    stop: int,
    state: NDArray,
) -> None:
    """Sum the tiles `first` to `last` at the seeded targets `start` to `stop`."""
    d, span, lanes = targets.shape[1], len(boxes) - len(exact), GROUP_BYTES // local.itemsize
    memory = np.empty((_AXES + 3 * d + 1) * lanes, local.dtype)
    skip = -np.int64(memory.ctypes.data) % 64 // local.itemsize
    scratch = memory[skip : skip + len(memory) - lanes].reshape(_AXES + 3 * d, lanes)
    for group in range(start, stop, lanes):
        live = _load_group(targets, targets_low, group, stop, state, scratch)
        slack = load_group(scratch, _SLACK * lanes)
        home = homes[group + lowest_bit(live) if live else group]
        # Step i visits tile i ^ home: the home first, then ever larger aligned blocks around it.
        step, level = 0, 0
        while step < span:
            tile, block = step ^ home, 1 << level
            need, subtotal = live, splat(slack, 0)
            error = bound = subtotal
            if tile | (block - 1) < first or tile & -block >= last:
                need = 0
            elif prune:
                error = bound = _box_bound(boxes, (span + tile) >> level, scratch, unit)
                need &= ~(bound <= slack * SPEND)
            if need and level > 0:
                level -= 2
                continue
            # For a lane or two, careful arithmetic is the faster.
            if count_bits(need) > lanes // 32:
                subtotal, error, drift = _fast_tile(local, info, tile, scratch, unit)
                trusted = (drift < constants.LARGEST_DRIFT) & (subtotal < constants.LARGEST_SUBTOTAL)
                failed = live & ~(trusted & (error <= multiply_add(subtotal, tolerance, slack * SPEND)))
                if failed and not prune and failed & ~(drift < 1):
                    bound = _box_bound(boxes, span + tile, scratch, unit)
                    need &= ~(bound <= slack * SPEND)
                need &= failed
                subtotal, error = where(failed, 0, subtotal), where(failed, bound, error)
            slack -= where(need, 0, error)
            if need:
                store(scratch, _SUBTOTAL * lanes, subtotal)
                store(scratch, _SLACK * lanes, slack)
                while need:
                    lane, need = lowest_bit(need), need & (need - 1)
                    shift = state[SHIFT, group + lane]
                    value, lower = careful_tile(exact, low, tile, targets, targets_low, group + lane, shift)
                    scratch[_SUBTOTAL, lane] = value
                    if lower < shift:
                        state[SHIFT, group + lane] = scratch[_SHIFT, lane] = lower
                        factor = np.exp2(lower - shift)
                        for row in (_TOTAL, _CARRY, _SLACK):
                            scratch[row, lane] *= factor
                subtotal, slack = load_group(scratch, _SUBTOTAL * lanes), load_group(scratch, _SLACK * lanes)
            slack = multiply_add(subtotal, tolerance, slack)
            # Kahan's sum.
            total, addend = (
                load_group(scratch, _TOTAL * lanes),
                subtotal + load_group(scratch, _CARRY * lanes),
            )
            store(scratch, _TOTAL * lanes, total + addend)
            store(scratch, _CARRY * lanes, addend - ((total + addend) - total))
            step += block
            level = lowest_bit(step) & ~1
        for lane in range(min(lanes, stop - group)):
            if live >> lane & 1:
                state[SUM, group + lane] = np.float64(scratch[_TOTAL, lane]) + scratch[_CARRY, lane]
