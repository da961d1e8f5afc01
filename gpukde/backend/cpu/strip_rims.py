"""The pairs at a compact kernel's rim, for one group of targets in `strips.py`. Lengths are in the kernel's radii."""

import math
from typing import Any

from numpy.typing import NDArray

from gpukde.backend.constants import TILE
from gpukde.backend.cpu.jit import inline
from gpukde.backend.cpu.profiles import horner
from gpukde.backend.cpu.vectors import (
    at,
    lane_of,
    larger,
    largest_lane,
    load_tile,
    loader,
    magnitude,
    multiply_add,
    put,
    splat,
    sqrt,
    store,
    sum_lanes,
    where,
    widened,
)
from gpukde.backend.strips import GROUP

# Sources at the rim are readied so many at a time, in a buffer that is summed when it holds so many.
_COPIED, _BUFFERED = 16, 512
STRIDE = _BUFFERED + 2 * _COPIED
# They are summed in two subtotals, which each take half of so many.
RUN = TILE
load_targets, _load_sources = loader(lambda itemsize: GROUP), loader(lambda itemsize: _COPIED)
# The rows of a group's scratch, before those of the second vector of `Polynomial`.
RIM, RIM_ERROR, INNER, INNER_ERROR, SLOPE, SIZES, FACTORS = range(7)


@inline
def add_row(scratch: NDArray, row: int, values: Any) -> None:
    store(scratch, row * GROUP, load_targets(scratch, row * GROUP) + values)


@inline
def _base(buffer: NDArray, index: int, start: Any, ys: tuple, sizes: tuple) -> Any:
    d = len(sizes)
    base = start + at(buffer, d * STRIDE + index)
    for axis in range(d):
        base = multiply_add(ys[axis], at(buffer, axis * STRIDE + index), base)
    return base


@inline
def _add_term(total: Any, base: Any, weight: Any, power: int) -> Any:
    if power == 0:
        return total + where(0 < base, splat(base, weight), 0)  # noqa: SIM300 - vectors have no ">"
    base = larger(base, 0)
    if power == 1:
        return multiply_add(base, weight, total)
    return multiply_add(base if power == 2 else base * base, base * weight, total)


@inline
def _sum_run(buffer: NDArray, run: int, stop: int, start: Any, ys: tuple, sizes: tuple, power: int, ones: bool) -> Any:
    even = odd = splat(start, 0)
    one = lane_of(splat(start, 1), 0)
    for index in range(run, stop, 2):
        weights = (len(sizes) + 1) * STRIDE + index
        even = _add_term(even, _base(buffer, index, start, ys, sizes), one if ones else at(buffer, weights), power)
        odd = _add_term(
            odd, _base(buffer, index + 1, start, ys, sizes), one if ones else at(buffer, weights + 1), power
        )
    return widened(even + odd)


@inline
def _sum_buffer(buffer: NDArray, count: int, start: Any, ys: tuple, sizes: tuple, power: int) -> Any:
    total = widened(splat(start, 0))
    for run in range(0, count, RUN):
        # Weights of 1 spare the common kernels a quarter of their multiplications.
        weights = (len(sizes) + 1) * STRIDE + run
        if 0 < power < 3 and run + RUN <= count and ~(magnitude(load_tile(buffer, weights) - 1) <= 0) == 0:
            total += _sum_run(buffer, run, run + RUN, start, ys, sizes, power, True)
        else:
            total += _sum_run(buffer, run, min(run + RUN, count), start, ys, sizes, power, False)
    return total


@inline
def _sum_series(buffer: NDArray, count: int, start: Any, ys: tuple, sizes: tuple, shape: tuple) -> Any:
    (power, series), total = shape, widened(splat(start, 0))
    for run in range(0, count, RUN):
        even = odd = splat(start, 0)
        for index in range(run, min(run + RUN, count), 2):
            first, second = _base(buffer, index, start, ys, sizes), _base(buffer, index + 1, start, ys, sizes)
            one = other = splat(start, at(series, 0))
            for k in range(1, len(series)):
                one, other = multiply_add(one, first, at(series, k)), multiply_add(other, second, at(series, k))
            even = _add_term(even, first, one * at(buffer, (len(sizes) + 1) * STRIDE + index), power)
            odd = _add_term(odd, second, other * at(buffer, (len(sizes) + 1) * STRIDE + index + 1), power)
        total += widened(even + odd)
    return total


@inline
def _add_slopes(
    buffer: NDArray, count: int, start: Any, ys: tuple, sizes: tuple, shape: tuple, direction: NDArray, scratch: NDArray
) -> None:
    """Add the buffer's terms times their sources' gaps along the direction, and the sizes of those."""
    d, zeros, (power, series) = len(sizes), splat(start, 0), shape
    behind = zeros
    for axis in range(d):
        behind = multiply_add(ys[axis], -at(direction, axis) / 2, behind)
    for run in range(0, count, RUN // 2):
        total = size = zeros
        for index in range(run, min(run + RUN // 2, count)):
            along = 0.0
            for axis in range(d):
                along += at(buffer, axis * STRIDE + index) * at(direction, axis)
            base, weight = _base(buffer, index, start, ys, sizes), at(buffer, (d + 1) * STRIDE + index)
            term = _add_term(zeros, base, horner(series, base) * weight, power) * (behind + along)
            total, size = total + term, size + magnitude(term)
        add_row(scratch, SLOPE, widened(total))
        add_row(scratch, SIZES, widened(size))


@inline
def _add_buffer(
    buffer: NDArray,
    count: int,
    weight: float,
    drift: float,
    sizes: tuple,
    shape: tuple,
    slope: tuple | None,
    scratch: NDArray,
) -> None:
    """Add the buffer's terms, whose bases are off by `drift`, with the kernel made so much wider that none is lost.

    `shape` holds the power and the series. Errors are those of the power alone, and so is the sum beside a slope.
    """
    d, (power, series) = len(sizes), shape
    for row in range(d + 2):
        put(buffer, row * STRIDE + count, 0)
    offset = (d + 2) * STRIDE
    ys = (
        load_targets(buffer, offset),
        load_targets(buffer, offset + GROUP),
        load_targets(buffer, offset + (d - 1) * GROUP),
    )
    start = load_targets(buffer, offset + d * GROUP) + 1.5 * drift
    if slope is None and len(series) > 1:
        total = _sum_series(buffer, count, start, ys, sizes, shape)
    elif power == 0:
        total = _sum_buffer(buffer, count, start, ys, sizes, 0)
    elif power == 1:
        total = _sum_buffer(buffer, count, start, ys, sizes, 1)
    elif power == 2:
        total = _sum_buffer(buffer, count, start, ys, sizes, 2)
    else:
        total = _sum_buffer(buffer, count, start, ys, sizes, 3)
    if power == 0:
        error = total * (1 + 2.6 * drift * (len(series) > 1))
        error -= _sum_buffer(buffer, count, start - 3 * drift, ys, sizes, 0)
    elif power == 1:
        error = where(0 < total, splat(total, 2.5 * drift * weight), 0)  # noqa: SIM300
    else:
        # By the Cauchy-Schwarz inequality.
        error = sqrt(total) * (2.6 * power * drift * math.sqrt(weight))
    add_row(scratch, RIM, total)
    add_row(scratch, RIM_ERROR, error)
    if slope is not None:
        _add_slopes(buffer, count, start, ys, sizes, shape, slope[0], scratch)


@inline
def add_rim(
    columns: NDArray, ranges: NDArray, listed: int, middle: NDArray, sizes: tuple, how: tuple, slope: Any, work: tuple
) -> int:
    """Add the terms of the listed sources, measured from the `middle` of the targets. Return how many there are."""
    (shape, unit, lightest, blur, radius), (buffer, scratch), d, length = how, work, len(sizes), columns.shape[1]
    weights = largest = zeros = splat(_load_sources(columns, 0), 0)
    count = seen = 0
    for entry in range(0, listed, 2):
        end = at(ranges, entry + 1)
        for index in range(at(ranges, entry), end, _COPIED):
            taken, base = min(end - index, _COPIED), splat(zeros, 1)
            for axis in range(d):
                offset = _load_sources(columns, axis * length + index) - at(middle, axis)
                store(buffer, axis * STRIDE + count, offset)
                base = base - offset * offset
            weight, lanes = larger(_load_sources(columns, d * length + index), lightest), (1 << taken) - 1
            store(buffer, d * STRIDE + count, base)
            store(buffer, (d + 1) * STRIDE + count, weight)
            weights, largest = weights + where(lanes, weight, 0), larger(where(lanes, magnitude(base), 0), largest)
            count += taken
            if count >= _BUFFERED or (index + taken == end and entry + 2 == listed):
                most = largest_lane(largest)
                drift = unit * (d + 4) * (most + radius * (radius + 2 * math.sqrt(1 + most))) + blur
                _add_buffer(buffer, count, sum_lanes(weights), drift, sizes, shape, slope, scratch)
                weights, largest, seen, count = zeros, zeros, seen + count, 0
    return seen
