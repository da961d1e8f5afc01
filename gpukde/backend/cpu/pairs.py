"""The CPU pair loop. docs/methods.md derives its error bound, and kernels_cuda/pairs.cu is its twin.

Lanes run over a group of targets. A tile is summed in the dot form about its own centre, and each lane
keeps that subtotal if its error bound fits the lane's budget. Otherwise it is redone in the float64 fallback.
"""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import constants
from gpukde.backend.constants import SHIFT, SPEND, SUM
from gpukde.backend.cpu.fallback import fallback_tile
from gpukde.backend.cpu.jit import kernel
from gpukde.backend.cpu.subtotals import (
    AXES,
    CARRIES,
    EARNINGS,
    OWN_TILES,
    SHIFTS,
    SLACKS,
    SUBTOTALS,
    TOTALS,
    box_bound,
    fast_tile,
    load_targets,
)
from gpukde.backend.cpu.vectors import (
    count_bits,
    group_lanes,
    load_group,
    lowest_bit,
    magnitude,
    multiply_add,
    splat,
    store,
    where,
)
from gpukde.backend.records import Details


@kernel
def pairs(
    tiles: tuple,
    details: Details | None,
    local: NDArray,
    info: NDArray,
    boxes: NDArray,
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
    exact, _, targets, targets_low = tiles
    d, span, lanes = targets.shape[1], len(boxes) - len(exact), group_lanes(local)
    memory = np.empty((AXES + 3 * d + 1) * lanes, local.dtype)
    skip = -np.int64(memory.ctypes.data) % 64 // local.itemsize
    scratch = memory[skip : skip + len(memory) - lanes].reshape(AXES + 3 * d, lanes)
    # For a few lanes, the float64 fallback is the faster. It alone works out moments and caps.
    few, has_moments = lanes // 8, False
    if details is not None:
        has_moments = len(details.hermites) > 0
        few = lanes if has_moments or len(details.caps) else few
    for group in range(start, stop, lanes):
        live = load_targets(targets, targets_low, details, group, stop, state, scratch)
        slack = load_group(scratch, SLACKS * lanes)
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
                error = bound = box_bound(boxes, (span + tile) >> level, details, scratch, unit)
                need &= ~(bound <= slack * SPEND)
            if need and level > 0:
                level -= 2
                continue
            if count_bits(need) > few:
                subtotal, error, drift = fast_tile(local, info, boxes, tile, details, scratch, unit)
                trusted = (drift < constants.LARGEST_DRIFT) & (subtotal < constants.LARGEST_SUBTOTAL)
                doubtful = ~(drift < 1)
                if details is not None:
                    trusted &= ~(magnitude(load_group(scratch, OWN_TILES * lanes) - tile) < 0.5)
                    doubtful = -1
                failed = live & ~(trusted & (error <= multiply_add(subtotal, tolerance, slack * SPEND)))
                if not prune and failed & doubtful:
                    bound = box_bound(boxes, span + tile, details, scratch, unit)
                    need &= ~(bound <= slack * SPEND)
                need &= failed
                if failed:
                    subtotal, error = where(failed, 0, subtotal), where(failed, bound, error)
            earned = subtotal
            if not need:
                slack -= error
            else:
                store(scratch, SUBTOTALS * lanes, subtotal)
                store(scratch, EARNINGS * lanes, subtotal)
                store(scratch, SLACKS * lanes, slack - where(need, 0, error))
                while need:
                    lane, need = lowest_bit(need), need & (need - 1)
                    if tile == homes[group + lane] and not has_moments:
                        scratch[SUBTOTALS, lane] = scratch[EARNINGS, lane] = state[SUM, group + lane]
                        continue
                    shift = state[SHIFT, group + lane]
                    value, lower, least = fallback_tile(tiles, tile, group + lane, shift, details, state, True)
                    scratch[SUBTOTALS, lane], scratch[EARNINGS, lane] = value, least
                    if lower < shift:
                        state[SHIFT, group + lane] = scratch[SHIFTS, lane] = lower
                        factor = np.exp2(lower - shift)
                        state[SUM, group + lane] *= factor
                        for row in (TOTALS, CARRIES, SLACKS):
                            scratch[row, lane] *= factor
                subtotal, slack = load_group(scratch, SUBTOTALS * lanes), load_group(scratch, SLACKS * lanes)
                earned = load_group(scratch, EARNINGS * lanes)
            slack = multiply_add(earned, tolerance, slack)
            # Kahan's sum.
            total, addend = load_group(scratch, TOTALS * lanes), subtotal + load_group(scratch, CARRIES * lanes)
            store(scratch, TOTALS * lanes, total + addend)
            store(scratch, CARRIES * lanes, addend - ((total + addend) - total))
            step += block
            level = lowest_bit(step) & ~1
        for lane in range(min(lanes, stop - group)):
            if live >> lane & 1:
                state[SUM, group + lane] = np.float64(scratch[TOTALS, lane]) + scratch[CARRIES, lane]
