"""The pairs at a compact kernel's rim, for one group of targets in `strips.py`. Lengths are in the kernel's radii.

A `rim` holds the sources' columns, a list of ranges of them, that list's length, and the targets as a vector for each
axis. A `shape` holds the kernel's power and its series.
"""

import math
from typing import Any

from numpy.typing import NDArray

from gpukde.backend.constants import TILE
from gpukde.backend.cpu.jit import inline
from gpukde.backend.cpu.vectors import (
    at,
    larger,
    load_tile,
    loader,
    magnitude,
    multiply_add,
    smaller,
    splat,
    sqrt,
    store,
    sum_lanes,
    where,
    widened,
)
from gpukde.backend.strips import GROUP

# Sources are summed in two subtotals, which each take half of so many.
RUN = TILE
# A series other than 1 has at least so many coefficients. Those take no loop, and stay in registers.
UNROLLED = 5
load_targets = loader(lambda itemsize: GROUP)
# The rows of a group's scratch, before those of the factors of `Polynomial`.
RIM, RIM_ERROR, INNER, INNER_ERROR, SLOPE, SIZES, FACTORS = range(7)


@inline
def add_row(scratch: NDArray, row: int, values: Any) -> None:
    store(scratch, row * GROUP, load_targets(scratch, row * GROUP) + values)


@inline
def _depths(columns: NDArray, index: int, ys: tuple, sizes: tuple, start: Any) -> Any:
    for axis in range(len(sizes)):
        gaps = ys[axis] - at(columns, axis * columns.shape[1] + index)
        start = multiply_add(gaps * -1, gaps, start)
    return start


@inline
def _series_at(series: NDArray, depths: Any) -> Any:
    value, first = splat(depths, at(series, 0)), len(series) - UNROLLED
    for k in range(first):
        value = multiply_add(value, depths, at(series, k + 1))
    for k in range(1, UNROLLED):
        value = multiply_add(value, depths, at(series, first + k))
    return value


@inline
def _add_term(total: Any, depths: Any, weight: Any, power: int) -> Any:
    if power == 0:
        return total + where(0 < depths, splat(depths, weight), 0)  # noqa: SIM300 - vectors have no ">"
    depths = larger(depths, 0)
    if power == 1:
        return multiply_add(depths, weight, total)
    return multiply_add(depths if power == 2 else depths * depths, depths * weight, total)


@inline
def _sum(rim: tuple, sizes: tuple, start: Any, power: int, series: NDArray | None, ones: bool) -> Any:
    """Each call is compiled for its own constant arguments. With `ones`, all weights are 1."""
    (columns, ranges, listed, ys), total = rim, widened(splat(start, 0))
    for entry in range(0, listed, 2):
        for run in range(at(ranges, entry), at(ranges, entry + 1), RUN):
            first = second = splat(start, 0)
            for index in range(run, smaller(run + RUN, at(ranges, entry + 1))):
                depths = _depths(columns, index, ys, sizes, start)
                weight = splat(start, 1) if ones else splat(start, at(columns, len(sizes) * columns.shape[1] + index))
                if series is not None:
                    weight *= _series_at(series, depths)
                first, second = second, _add_term(first, depths, weight, power)
            total += widened(first + second)
    return total


@inline
def _add_slopes(rim: tuple, sizes: tuple, start: Any, shape: tuple, direction: NDArray, scratch: NDArray) -> None:
    """Add the terms times their sources' gaps along the direction, and the sizes of those."""
    (columns, ranges, listed, ys), (power, series), zeros = rim, shape, splat(start, 0)
    for entry in range(0, listed, 2):
        for run in range(at(ranges, entry), at(ranges, entry + 1), RUN // 2):
            total = size = zeros
            for index in range(run, smaller(run + RUN // 2, at(ranges, entry + 1))):
                depths, along = _depths(columns, index, ys, sizes, start), zeros
                for axis in range(len(sizes)):
                    gaps = ys[axis] - at(columns, axis * columns.shape[1] + index)
                    along = multiply_add(gaps, -at(direction, axis), along)
                weight = splat(start, at(columns, len(sizes) * columns.shape[1] + index))
                if len(series) > 1:
                    weight *= _series_at(series, depths)
                term = _add_term(zeros, depths, weight, power) * along
                total, size = total + term, size + magnitude(term)
            add_row(scratch, SLOPE, widened(total))
            add_row(scratch, SIZES, widened(size))


@inline
def _weigh(rim: tuple, sizes: tuple, ones: bool) -> tuple[int, float]:
    """How many sources are listed, and their weight."""
    columns, ranges, listed, _ = rim
    count, weights = 0, splat(load_tile(columns, 0), 0)
    for entry in range(0, listed, 2):
        begin, end = at(ranges, entry), at(ranges, entry + 1)
        count += end - begin
        for run in range(begin, begin if ones else end, TILE):
            lanes = ~(-2 << smaller(end - run, TILE) - 1)
            weights += where(lanes, load_tile(columns, len(sizes) * columns.shape[1] + run), 0)
    return count, count if ones else sum_lanes(widened(weights))


@inline
def add_rim(rim: tuple, sizes: tuple, shape: tuple, drift: float, ones: bool, slope: Any, scratch: NDArray) -> int:
    """Add the terms of the listed sources, and return how many there are.

    Depths are off by up to `drift`, so the kernel is made that much wider, and no source is lost. Errors are those of
    the power alone, and so is the sum beside a slope.
    """
    (power, series), (count, weight), start = shape, _weigh(rim, sizes, ones), splat(rim[3][0], 1 + 1.25 * drift)
    if slope is None and len(series) > 1:
        total = _sum(rim, sizes, start, power, series, False)
    elif power == 0:
        total = _sum(rim, sizes, start, 0, None, False)
    elif power == 1:
        total = _sum(rim, sizes, start, 1, None, False)
    elif power == 2:
        total = _sum(rim, sizes, start, 2, None, True) if ones else _sum(rim, sizes, start, 2, None, False)
    else:
        total = _sum(rim, sizes, start, 3, None, False)
    if power == 0:
        error = total * (1 + 2.6 * drift * (len(series) > 1))
        error -= _sum(rim, sizes, splat(start, 1 - 1.25 * drift), 0, None, False)
    elif power == 1:
        error = where(0 < total, splat(total, 2.6 * drift * weight), 0)  # noqa: SIM300
    else:
        # By the Cauchy-Schwarz inequality.
        error = sqrt(total) * (2.6 * power * drift * math.sqrt(weight))
    add_row(scratch, RIM, total)
    add_row(scratch, RIM_ERROR, error)
    if slope is not None:
        _add_slopes(rim, sizes, start, shape, slope[0], scratch)
    return count
