"""CPU kernels that pass once over rows of points or results."""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAD, SHIFT, SUM, TILE
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.vectors import (
    at,
    bounded_loader,
    larger,
    load_tile,
    magnitude,
    multiply_add,
    on_stack,
    prefetch,
    put,
    smaller,
    splat,
    store,
    sum_lanes,
    where,
    widened,
)

OUTER_ROWS = 4 * TILE
_load_some = bounded_loader(TILE)


@inline
def two_sum(a: float, b: float) -> tuple[float, float]:
    """The rounded sum and its exact error, for scalars or vectors."""
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


@inline
def _widen(box: NDArray, k: int, d: int, low: float, high: float) -> int:
    """Let column k of a box hold `low` to `high`. Return the next column."""
    put(box, k, smaller(at(box, k), low))
    put(box, d + k, larger(at(box, d + k), high))
    return (k + 1) * (k + 1 < d)


@kernel
def box(x: NDArray, out: NDArray) -> bool:
    """Write each column's minimum and maximum. Return whether all values are finite."""
    n, d = x.shape
    for k in range(2 * d):
        put(out, k, np.inf if k < d else -np.inf)
    # A block of TILE rows is d vectors, and each lane of each vector stays in one column.
    whole, poison, lanes = n & -TILE if d <= TILE else 0, 0.0, on_stack(2 * TILE, np.float64)
    for start in range(0, whole, 32 * TILE):
        for vector in range(d):
            low = high = load_tile(x, start * d + vector * TILE)
            zeros = splat(low, 0)
            for row in range(start, smaller(start + 32 * TILE, whole), TILE):
                values = load_tile(x, row * d + vector * TILE)
                low, high, zeros = smaller(low, values), larger(high, values), multiply_add(values, 0, zeros)
            store(lanes, 0, low)
            store(lanes, TILE, high)
            poison += sum_lanes(zeros)
            k = vector * TILE % d
            for lane in range(TILE):
                k = _widen(out, k, d, at(lanes, lane), at(lanes, TILE + lane))
    k = 0
    for index in range(whole * d, n * d):
        value = np.float64(at(x, index))
        k, poison = _widen(out, k, d, value, value), poison + value * 0
    return poison == 0


@kernel
def select(x: NDArray, w: NDArray, which: int, start: int, stop: int, rows: NDArray) -> int:
    """List the rows that are BAD, or are good and have a weight of the sign `which`. Return their count."""
    count = 0
    for row in range(start, stop):
        weight = w[row] if len(w) else 1.0
        poison = weight * 0
        for k in range(x.shape[1]):
            poison += x[row, k] * 0
        rows[count] = row
        count += poison != 0 if which == BAD else poison == 0 and weight * which > 0
    return count


@kernel
def weight_sums(w: NDArray, scale: float) -> tuple[float, float, float]:
    """The sum of the scaled weights, as a value and its remainder, and the sum of their squares."""
    total = remainder = squares = squares_remainder = 0.0
    for row in range(len(w)):
        weight = w[row] * scale
        total, error = two_sum(total, weight)
        squares, squares_error = two_sum(squares, weight * weight)
        remainder += error
        squares_remainder += squares_error
    return total, remainder, squares + squares_remainder


@kernel
def outer_sums(
    x: NDArray,
    w: NDArray,
    centre: NDArray,
    scale: NDArray,
    weight_scale: float,
    u: NDArray,
    first: int,
    last: int,
    out: NDArray,
) -> None:
    """Add sum(w u u') to rows `first` to `last` of the lower triangle of `out`, where u is ((x - centre) scale, 1).

    `u` arrives as (d + 2, OUTER_ROWS) zeros. What is left in it beyond the last row gets a weight of zero.
    """
    n, d = x.shape
    for start in range(0, n, OUTER_ROWS):
        count = smaller(OUTER_ROWS, n - start)
        for k in range(d):
            middle, factor = centre[k], scale[k]
            for row in range(count):
                put(u, k * OUTER_ROWS + row, (at(x, (start + row) * d + k) - middle) * factor)
        for row in range(0, count, TILE):
            ones = where(~(-2 << smaller(count - row, TILE) - 1), splat(load_tile(u, 0), 1), 0)
            store(u, d * OUTER_ROWS + row, ones)
            weights = widened(_load_some(w, start + row, count - row)) * weight_scale if len(w) else ones
            store(u, (d + 1) * OUTER_ROWS + row, weights)
        for i in range(first, last):
            for j in range(i + 1):
                total = splat(load_tile(u, 0), 0)
                for row in range(0, count, TILE):
                    weighted = load_tile(u, i * OUTER_ROWS + row) * load_tile(u, (d + 1) * OUTER_ROWS + row)
                    total = multiply_add(weighted, load_tile(u, j * OUTER_ROWS + row), total)
                put(out, i * (d + 1) + j, at(out, i * (d + 1) + j) + sum_lanes(total))


@kernel
def about_mean(sums: NDArray, total: float, spread: NDArray, mean: NDArray) -> bool:
    """Turn `outer_sums` into the mean and the mean square about it. Return False if that subtraction cancelled."""
    d, settled = len(mean), True
    for i in range(d):
        mean[i] = sums[d, i] / total
        for j in range(i + 1):
            spread[i, j] = spread[j, i] = sums[i, j] / total - mean[i] * mean[j]
        settled &= mean[i] * mean[i] <= 4 * spread[i, i]
    return settled


@inline
def add_to_total(
    total: float, remainder: float, shift: float, value: float, value_shift: float
) -> tuple[float, float, float]:
    """Add a value that is stored times 2^own to a sum that is stored times 2^shift."""
    if total == 0:
        shift = value_shift
    elif value != 0 and value_shift != shift:
        lower = smaller(shift, value_shift)
        factor = np.exp2(lower - shift)
        total, remainder, shift = total * factor, remainder * factor, lower
        value *= np.exp2(lower - value_shift)
    total, error = two_sum(total, value)
    return total, remainder + error, shift


@kernel
def merge(
    state: NDArray, first: int, mix: NDArray, rows: NDArray, sums: NDArray, shifts: NDArray, start: int, stop: int
) -> None:
    """Add every part of `state` to the totals of the locations `rows`."""
    for target in range(start, stop):
        row = rows[target] if len(rows) else target
        if target + TILE < len(rows):
            prefetch(sums, at(rows, target + TILE))
            prefetch(shifts, at(rows, target + TILE))
        total, shift, remainder = sums[row], shifts[row], 0.0
        for part in range(len(state)):
            value = mix[0] * state[part, SUM, target] if first == SUM else 0.0
            for k in range(0 if first == SUM else len(mix)):
                value += mix[k] * (state[part, first + 2 * k, target] + state[part, first + 2 * k + 1, target])
            total, remainder, shift = add_to_total(total, remainder, shift, value, state[part, SHIFT, target])
        sums[row], shifts[row] = total + remainder, shift


@kernel
def finish(
    sums: NDArray,
    shifts: NDArray,
    x: NDArray,
    log2_scale: float,
    least: float,
    log: bool,
    start: int,
    stop: int,
) -> None:
    """Turn totals into densities or their logs, in place. Locations `x` that are not finite get NaN or zero."""
    d, last_shift, root = x.shape[1], np.nan, 0.0
    for index in range(start * d, stop * d):
        if not magnitude(at(x, index)) < np.inf:
            owner = np.uint64(index // d)
            sums[owner] = np.nan if math.isnan(at(x, index)) | math.isnan(sums[owner]) else 0.0
    for row in range(np.uint64(start), np.uint64(stop)):
        value, shift = sums[row], shifts[row]
        if log:
            value = math.log(value) + (log2_scale - shift) * math.log(2)
        elif value != 0:
            if shift != last_shift:
                # Applied twice, because the whole factor may overflow where the density does not.
                last_shift, root = shift, np.exp2((log2_scale - shift) / 2)
            value = value * root * root
            value = 0.0 if magnitude(value) < least else value
        sums[row] = value
