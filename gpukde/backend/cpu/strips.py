"""CPU kernels that sum a compact kernel strip by strip. kernels_cuda/strips.cu is their twin.

`strip_sorting.py` prepares the strips, and `strip_rims.py` sums the pairs at the rim.
Lengths are in the kernel's radii. A mesh's `sizes` is a tuple of d, so each kernel is compiled for its length.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.strip_rims import (
    FACTORS,
    INNER,
    INNER_ERROR,
    RIM,
    RIM_ERROR,
    RUN,
    SIZES,
    SLOPE,
    add_rim,
    add_row,
    load_targets,
)
from gpukde.backend.cpu.strip_sorting import load_moments
from gpukde.backend.cpu.vectors import (
    at,
    larger,
    largest_lane,
    magnitude,
    multiply_add,
    put,
    smaller,
    splat,
    sqrt,
    store,
    where,
)
from gpukde.backend.strips import GROUP, MOMENT_LANES


@inline
def _clip(value: float, most: int) -> int:
    return int(smaller(larger(value, 0.0), float(most)))


@inline
def _gaps(low: float, high: float, index: int, pitch: float) -> tuple[float, float]:
    """The least and the largest squared gap between a box and a strip, on one axis."""
    near = larger(larger(index * pitch - high, low - (index + 1) * pitch), 0.0)
    far = larger((index + 1) * pitch - low, high - index * pitch)
    return near * near, far * far


@inline
def _walk(
    sources: tuple, block: int, box: NDArray, sizes: tuple, margin: float, ranges: NDArray, inner: NDArray
) -> tuple[int, float]:
    """Sort out a block's sources for the targets in a `box`, which is measured from the block's corner.

    Those that every target reaches have their moments summed in `inner`. The others that some may reach are listed
    in `ranges`. Return the length of that list, and a weight whose product with a rounding bounds those of the moments.
    """
    (blocks, fineness, ends, moments), d = sources, len(sizes)
    first, k, width, listed, weight, longest = at(blocks, 2 * block), at(blocks, 2 * block + 1), len(inner), 0, 0.0, 0
    pitch, cells, left, right = 2 / k, fineness * k, at(box, d - 1), at(box, 2 * d - 1)
    low, high, reach = at(box, d - 2), at(box, 2 * d - 2), 1 + margin
    for i in range(k if d == 3 else 1):
        nearer, farther = _gaps(at(box, 0), at(box, d), i, pitch) if d == 3 else (0.0, 0.0)
        for j in range(_clip((low - reach) / pitch, k), _clip((high + reach) / pitch + 1, k if nearer < reach else 0)):
            near, far = _gaps(low, high, j, pitch)
            if nearer + near >= reach:
                continue
            outer, chord = math.sqrt(reach - nearer - near), math.sqrt(larger(1 - margin - farther - far, 0.0))
            base, scale = first + (i * k + j) * (cells + 1), cells / 2
            begin = at(ends, base + _clip((left - outer) * scale, cells))
            end = at(ends, base + _clip((right + outer) * scale + 1, cells))
            before, last = base + _clip((right - chord) * scale + 1, cells), base + _clip((left + chord) * scale, cells)
            if at(ends, before) < at(ends, last):
                for lane in range(0, width, MOMENT_LANES):
                    part = load_moments(moments, last * width + lane) - load_moments(moments, before * width + lane)
                    store(inner, lane, load_moments(inner, lane) + part)
                # The constant covers what underflows, and the weights that were raised.
                weight += at(moments, last * width) + 1e-224
                longest = max(longest, at(ends, last) - at(ends, base))
                put(ranges, listed, begin)
                put(ranges, listed + 1, at(ends, before))
                listed, begin = listed + 2 * (begin < at(ends, before)), at(ends, last)
            put(ranges, listed, begin)
            put(ranges, listed + 1, end)
            listed += 2 * (begin < end)
    return listed, weight * (2 * longest + k ** (d - 1) + 2 * width + 40)


@inline
def _factor(scratch: NDArray, index: int) -> Any:
    """Entry `index` of (0, 2 y, -1). The rows of Taylor's series come after those."""
    return load_targets(scratch, (FACTORS + index) * GROUP)


@inline
def _taylor(taylor: NDArray, order: int, v: Any) -> Any:
    value, width = splat(v, 0), taylor.shape[1]
    for power in range(width - 1 - order, -1, -1):
        value = multiply_add(value, v, at(taylor, order * width + power))
    return value


@inline
def _add_inner_slope(inner: NDArray, polynomial: tuple, direction: NDArray, scratch: NDArray) -> None:
    """By the product rule, from the factors in the scratch."""
    (power, terms, _), d, width = polynomial, len(direction), polynomial[1].shape[1]
    total = sinking = splat(load_targets(scratch, 0), 0)
    for axis in range(d):
        sinking = multiply_add(_factor(scratch, 1 + axis), -at(direction, axis), sinking)
    for index in range(len(terms)):
        order = at(terms, width * index)
        term, rise = _factor(scratch, d + 2 + order), _factor(scratch, d + 3 + order) * sinking * (order + 1)
        for factor in range(order):
            entry = at(terms, width * index + 2 + factor)
            value, change = _factor(scratch, entry), 0.0 if entry > d else 2 * at(direction, entry - 1)
            term, rise = term * value, multiply_add(rise, value, term * change)
        total = multiply_add(rise, at(inner, index) * at(terms, width * index + 1) / (2 * power), total)
    add_row(scratch, SLOPE, total)
    add_row(scratch, SIZES, magnitude(total))


@inline
def _add_inner(inner: NDArray, polynomial: tuple, sizes: tuple, share: float, error: float, scratch: NDArray) -> None:
    """Add the polynomial of the `inner` moments. It is off by a `share` of its terms' sizes, and another `error`."""
    (_, terms, taylor), d, square = polynomial, len(sizes), splat(load_targets(scratch, 0), 0)
    for axis in range(d):
        square = multiply_add(_factor(scratch, 1 + axis) / 4, _factor(scratch, 1 + axis), square)
    store(scratch, (FACTORS + 1 + d) * GROUP, splat(square, -1))
    for order in range(len(taylor)):
        store(scratch, (FACTORS + d + 2 + order) * GROUP, _taylor(taylor, order, 1 - square))
    total, span, width = splat(square, 0), sqrt(square) + math.sqrt(d), terms.shape[1]
    for index in range(len(terms)):
        term = _factor(scratch, d + 2 + at(terms, width * index))
        for factor in range(at(terms, width * index)):
            term *= _factor(scratch, at(terms, width * index + 2 + factor))
        total = multiply_add(term, at(inner, index) * at(terms, width * index + 1), total)
    add_row(scratch, INNER, total)
    add_row(scratch, INNER_ERROR, multiply_add(_taylor(taylor, 0, multiply_add(span, span, 1)), share, error))


@inline
def _group(targets: NDArray, first: int, stop: int, sizes: tuple, box: NDArray) -> int:
    """Where the group that starts at `first` ends, which is within one block. Its corners go into `box`."""
    d, length = len(sizes), targets.shape[1]
    last = min(first + GROUP, stop)
    for axis in range(d):
        block, end = int(at(targets, axis * length + first)) >> 1, first + 1
        while end < last and int(at(targets, axis * length + end)) >> 1 == block:
            end += 1
        last = end
    for axis in range(d):
        positions, lanes = load_targets(targets, axis * length + first), (1 << last - first) - 1
        put(box, axis, -largest_lane(where(lanes, 0 - positions, -np.inf)))
        put(box, d + axis, largest_lane(where(lanes, positions, -np.inf)))
    return last


@kernel
def sum_strips(
    sources: tuple,
    most_strips: int,
    has_outliers: bool,
    targets: NDArray,
    order: NDArray,
    sizes: tuple,
    polynomial: tuple,
    at_rim: tuple,
    rounding: tuple,
    slope: tuple | None,
    values: NDArray,
    uppers: NDArray,
    start: int,
    stop: int,
) -> None:
    """`sources` holds their blocks, fineness, ends and moments. `at_rim` holds their columns in the rim's precision,
    whether all their weights are 1, and the three results of `Polynomial.at_rim`."""
    (columns, ones, lower, series, steepness), (unit, lightest, blur) = at_rim, rounding
    d, length, taylor = len(sizes), targets.shape[1], polynomial[2]
    scratch, near = np.empty((FACTORS + d + 2 + len(taylor)) * GROUP), np.empty(d * GROUP, columns.dtype)
    box, moved, inner = np.empty(2 * d), np.empty(2 * d), np.empty(sources[3].shape[1])
    ranges, margin, first = np.empty(4 * most_strips + 2, np.int32), 1e-9 + 2 * blur, start
    # The roundings of a source, of a target and of their gap move a depth by so much.
    drift = unit * (d + 6) + blur
    # A slope's terms are larger by up to the degree.
    cancelling = 2.0**-53 * (1 if slope is None else len(taylor) / 2)
    while first < stop:
        last, seen, beyond = _group(targets, first, stop, sizes, box), 0, False
        for row in range(FACTORS):
            store(scratch, row * GROUP, splat(load_targets(scratch, 0), 0))
        for axis in range(d):
            beyond |= not 2 <= at(box, axis) < 2 * sizes[axis] - 2
        fails = beyond and has_outliers
        for neighbour in range(0 if beyond else 3**d):
            block, gap, outermost, digits = 0, 0.0, False, neighbour
            for axis in range(d):
                index, digits = (int(at(box, axis)) >> 1) + digits % 3 - 1, digits // 3
                block, outermost = block * sizes[axis] + index, outermost or not 0 < index < sizes[axis] - 1
                put(moved, axis, at(box, axis) - 2 * index)
                put(moved, d + axis, at(box, d + axis) - 2 * index)
                gap += _gaps(at(moved, axis), at(moved, d + axis), 0, 2.0)[0]
                y = load_targets(targets, axis * length + first) - (2 * index + 1)
                store(scratch, (FACTORS + 1 + axis) * GROUP, y + y)
                store(near, axis * GROUP, y)
            if gap >= 1 + margin or not at(sources[0], 2 * block + 1):
                continue
            fails |= outermost
            for lane in range(len(inner)):
                put(inner, lane, 0.0)
            listed, weight = _walk(sources, block, moved, sizes, margin, ranges, inner)
            if weight:
                _add_inner(inner, polynomial, sizes, cancelling * weight, polynomial[0] * blur * at(inner, 0), scratch)
                if slope is not None:
                    _add_inner_slope(inner, polynomial, slope[0], scratch)
            ys = load_targets(near, 0), load_targets(near, GROUP), load_targets(near, (d - 1) * GROUP)
            seen += add_rim((columns, ranges, listed, ys), sizes, (lower, series), drift, ones, slope, scratch)
        for lane in range(last - first):
            rim, row = at(scratch, RIM * GROUP + lane), at(order, first + lane)
            error = at(scratch, RIM_ERROR * GROUP + lane) + at(scratch, INNER_ERROR * GROUP + lane)
            error += rim * (unit * (RUN / 2 + 6) + 2.0**-53 * seen) * (1 if lower else 2) + (rim > 0) * seen * lightest
            value = rim + at(scratch, INNER * GROUP + lane)
            if slope is None:
                upper = value + steepness * error
            else:
                # A gap along the direction is off by no more than a depth.
                value = at(scratch, SLOPE * GROUP + lane)
                upper = 1.2 * steepness * (error + rim * drift) - slope[1] * at(scratch, SIZES * GROUP + lane)
            put(values, row, at(values, row) + value)
            put(uppers, row, np.inf if fails else at(uppers, row) + upper)
        first = last
