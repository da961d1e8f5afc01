"""The CPU kernel that sums Gaussians by winnowing. docs/methods.md describes it.

A row has four numbers. That of a target y ends with its row in the totals. That of a point z is (2 z, log2 w - |z|^2),
so its product with (y, 1) is the exponent of its term, apart from the -|y|^2 that all of a target's terms share.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.cpu.exponentials import add_exp2
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.lowering import GROUP_BYTES
from gpukde.backend.cpu.rows import add_to_total
from gpukde.backend.cpu.vectors import (
    at,
    columns_loader,
    lane_of,
    larger,
    largest_lane,
    loader,
    lowest_bit,
    multiply_add,
    on_stack,
    put,
    smaller,
    splat,
    store,
    sum_lanes,
    where,
)

LANES = GROUP_BYTES // 8
_AXES = 0b0111
# Halving a box of fewer targets, pairs or whitened units would cost more than it saves.
_LEAST_TARGETS, _LEAST_PAIRS, _LEAST_WIDTH = 64, 8192, 2.0**-4
# Widths start under 2^24, and each level halves one of the three.
_DEEPEST = 3 * 32

_load_row, _load_columns = loader(lambda itemsize: 4), columns_loader(LANES)


@inline
def _partition(rows: NDArray, start: int, stop: int, origin: Any, low: Any, high: Any, least: float) -> int:
    """Move to the front the rows whose product with some corner of a box is over `least`. Return where they end."""
    end = start
    for index in range(start, stop):
        row = _load_row(rows, 4 * index)
        store(rows, 4 * index, _load_row(rows, 4 * end))
        store(rows, 4 * end, row)
        end += sum_lanes(larger((row - origin) * low, (row - origin) * high)) > least
    return end


@inline
def _exponents(points: NDArray, index: int, y: tuple) -> Any:
    partial = multiply_add(
        y[1], at(points, 4 * index + 1), multiply_add(y[0], at(points, 4 * index), at(points, 4 * index + 3))
    )
    return multiply_add(y[2], at(points, 4 * index + 2), partial)


@kernel
def winnow(
    points: NDArray, targets: NDArray, log2_share: float, log2_floor: float, sign: float, sums: NDArray, shifts: NDArray
) -> None:
    """Add to the totals. A point is left out where its term is under a share of another's, or under the floor.

    Both arrays of rows are reordered, and `targets` has LANES more at its end.
    """
    waiting, depth = on_stack(2 * _DEEPEST, np.int64), 0
    start, stop, count = 0, len(targets) - LANES, len(points)
    while True:
        low = high = _load_row(targets, 4 * start)
        for index in range(start, stop):
            low, high = smaller(_load_row(targets, 4 * index), low), larger(_load_row(targets, 4 * index), high)
        low, high = where(_AXES, low, 1), where(_AXES, high, 1)
        centre, widths = (low + high) * 0.5, high - low
        # The floor competes as a point at the centre, whose term is nowhere above it.
        best = where(_AXES, centre + centre, log2_floor - log2_share - sum_lanes(centre * centre))
        top = sum_lanes(best * centre)
        for index in range(count):
            if sum_lanes(_load_row(points, 4 * index) * centre) > top:
                best = _load_row(points, 4 * index)
                top = sum_lanes(best * centre)
        count, widest = _partition(points, 0, count, best, low, high, log2_share), largest_lane(widths)
        if (stop - start > _LEAST_TARGETS) & ((stop - start) * count > _LEAST_PAIRS) & (widest > _LEAST_WIDTH):
            put(waiting, depth, stop)
            put(waiting, depth + 1, count)
            axis = where(1 << lowest_bit(widest <= widths), splat(low, 1), 0)
            stop, depth = _partition(targets, start, stop, centre, axis, axis, 0.0), depth + 2
            continue
        for first in range(start, stop if count else start, LANES):
            y = _load_columns(targets, first, (0, 0, 0, 0))
            highest, terms = _exponents(points, 0, y), splat(y[0], 0)
            for index in range(count):
                highest = larger(_exponents(points, index, y), highest)
            for index in range(count):
                terms = add_exp2(_exponents(points, index, y) - highest, terms)
            own_shifts = y[0] * y[0] + y[1] * y[1] + y[2] * y[2] - highest
            for lane in range(smaller(LANES, stop - first)):
                row = np.int64(lane_of(y[3], lane))
                total, error, shift = add_to_total(
                    at(sums, row), 0.0, at(shifts, row), sign * lane_of(terms, lane), lane_of(own_shifts, lane)
                )
                put(sums, row, total + error)
                put(shifts, row, shift)
        if depth == 0:
            return
        depth -= 2
        start, stop, count = stop, at(waiting, depth), at(waiting, depth + 1)
