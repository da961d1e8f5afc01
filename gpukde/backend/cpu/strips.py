"""CPU kernels that sum a compact kernel strip by strip. kernels_cuda/strips.cu is their twin.

Lengths are in the kernel's radii. A mesh's `sizes` is a tuple of d, so each kernel is compiled for its length.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import TILE
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.vectors import (
    at,
    lane_of,
    larger,
    largest_lane,
    load_tile,
    loader,
    magnitude,
    multiply_add,
    prefetch,
    put,
    smaller,
    splat,
    sqrt,
    store,
    sum_lanes,
    where,
    widened,
)
from gpukde.backend.strips import GROUP, MOMENT_LANES

# Sources at the rim are readied so many at a time, in a buffer that is summed when it holds so many.
_COPIED, _BUFFERED = 16, 512
_STRIDE = _BUFFERED + 2 * _COPIED
# They are summed in two subtotals, which each take half of so many.
_RUN = TILE
_load_targets, _load_sources = loader(lambda itemsize: GROUP), loader(lambda itemsize: _COPIED)
_load_moments = loader(lambda itemsize: MOMENT_LANES)
# The rows of a group's scratch, before those of the second vector of `Polynomial`.
_RIM, _RIM_ERROR, _INNER, _INNER_ERROR, _SLOPE, _SIZES, _FACTORS = range(7)


@inline
def _position(x: NDArray, row: int, transform: NDArray, sizes: tuple, axis: int) -> float:
    """In blocks, and within the mesh."""
    d, position = len(sizes), 0.0
    for k in range(d):
        position = multiply_add(at(x, row * d + k) - at(transform, k), at(transform, (axis + 2) * d + k), position)
    return smaller(larger(position + at(transform, d + axis), 0.0), sizes[axis] - 0.5**20)


@kernel
def find_keys(
    x: NDArray,
    transform: NDArray,
    sizes: tuple,
    blocks: NDArray,
    fineness: int,
    winding: bool,
    keys: NDArray,
    start: int,
    stop: int,
) -> None:
    d = len(sizes)
    places = np.empty(d)
    for row in range(start, stop):
        block = key = 0
        for axis in range(d):
            position = _position(x, row, transform, sizes, axis)
            block = block * sizes[axis] + int(position)
            put(places, axis, position - int(position))
        for axis in range(d):
            count = at(blocks, 2 * block + 1) * (fineness if axis == d - 1 else 1)
            index = min(int(at(places, axis) * count), count - 1)
            key = key * (count + (axis == d - 1)) + (count - 1 - index if key & winding else index)
        put(keys, row, at(blocks, 2 * block) + key + 1)


@kernel
def fill_columns(
    x: NDArray,
    w: NDArray,
    scale: float,
    transform: NDArray,
    sizes: tuple,
    order: NDArray,
    columns: NDArray,
    start: int,
    stop: int,
) -> None:
    d, length = len(sizes), columns.shape[1]
    for index in range(start, stop):
        row = at(order, index)
        prefetch(x, at(order, min(index + 16, stop - 1)) * d)
        for axis in range(d):
            put(columns, axis * length + index, 2 * _position(x, row, transform, sizes, axis))
        put(columns, d * length + index, abs(at(w, row)) * scale if len(w) else 1.0)


@kernel
def strip_moments(
    columns: NDArray, sizes: tuple, ends: NDArray, strips: NDArray, picks: NDArray, out: NDArray, start: int, stop: int
) -> None:
    """`picks` is (factors, d + 2, moments): a 1 where a moment's factor is that entry of (1, x, |x|^2)."""
    d, length, width = len(sizes), columns.shape[1], out.shape[1]
    entries = np.empty(d + 1)
    for task in range(start * width // MOMENT_LANES, stop * width // MOMENT_LANES):
        strip, lane = divmod(task * MOMENT_LANES, width)
        total, index = splat(_load_moments(picks, 0), 0), at(ends, at(strips, strip))
        for cell in range(at(strips, strip), at(strips, strip + 1)):
            while index < at(ends, cell):
                square = 0.0
                for axis in range(d):
                    position = at(columns, axis * length + index)
                    offset = position - (int(position) | 1)
                    put(entries, axis, offset)
                    square += offset * offset
                put(entries, d, square)
                term = splat(total, at(columns, d * length + index))
                for factor in range(len(picks)):
                    first = factor * (d + 2) * width + lane
                    picked = _load_moments(picks, first)
                    for k in range(d + 1):
                        picked = multiply_add(_load_moments(picks, first + (k + 1) * width), at(entries, k), picked)
                    term *= picked
                total += term
                index += 1
            store(out, cell * width + lane, total)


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
    (blocks, fineness, ends, _, moments), d = sources, len(sizes)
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
                    part = _load_moments(moments, last * width + lane) - _load_moments(moments, before * width + lane)
                    store(inner, lane, _load_moments(inner, lane) + part)
                # The constant covers what underflows.
                weight += at(moments, last * width) + 1e-280
                longest = max(longest, at(ends, last) - at(ends, base))
                put(ranges, listed, begin)
                put(ranges, listed + 1, at(ends, before))
                listed, begin = listed + 2 * (begin < at(ends, before)), at(ends, last)
            put(ranges, listed, begin)
            put(ranges, listed + 1, end)
            listed += 2 * (begin < end)
    return listed, weight * (2 * longest + k ** (d - 1) + width + 40)


@inline
def _add_row(scratch: NDArray, row: int, values: Any) -> None:
    store(scratch, row * GROUP, _load_targets(scratch, row * GROUP) + values)


@inline
def _add_inner_slope(inner: NDArray, polynomial: tuple, direction: NDArray, scratch: NDArray) -> None:
    """By the product rule, from the factors in the scratch."""
    (power, terms), d = polynomial, len(direction)
    total = first = zeros = splat(_load_targets(scratch, 0), 0)
    for axis in range(d):
        first = multiply_add(_load_targets(scratch, (_FACTORS + 1 + axis) * GROUP), -at(direction, axis), first)
    for index in range(len(terms)):
        term, rise = splat(zeros, at(inner, index) * at(terms, 4 * index + 3) / (2 * power)), zeros
        for factor in range(power):
            entry = at(terms, 4 * index + factor)
            value = _load_targets(scratch, (_FACTORS + entry) * GROUP)
            change = first if entry == 0 else zeros if entry > d else splat(zeros, 2 * at(direction, entry - 1))
            term, rise = term * value, multiply_add(rise, value, term * change)
        total += rise
    _add_row(scratch, _SLOPE, total)
    _add_row(scratch, _SIZES, magnitude(total))


@inline
def _add_inner(
    inner: NDArray, polynomial: tuple, offsets: NDArray, box: NDArray, sizes: tuple, errors: tuple, scratch: NDArray
) -> None:
    """Add the polynomial of the `inner` moments, at targets that lie at `offsets` from the middle of the box."""
    (power, terms), d, square = polynomial, len(sizes), splat(_load_targets(scratch, 0), 0)
    for axis in range(d):
        y = _load_targets(offsets, axis * GROUP) + ((at(box, axis) + at(box, d + axis)) / 2 - 1)
        store(scratch, (_FACTORS + 1 + axis) * GROUP, y + y)
        square = multiply_add(y, y, square)
    store(scratch, _FACTORS * GROUP, 1 - square)
    store(scratch, (_FACTORS + 1 + d) * GROUP, splat(square, -1))
    total, error, span = splat(square, 0), splat(square, errors[0]), sqrt(square) + math.sqrt(d)
    for index in range(len(terms)):
        term = splat(square, at(inner, index) * at(terms, 4 * index + 3))
        for factor in range(power):
            term *= _load_targets(scratch, (_FACTORS + at(terms, 4 * index + factor)) * GROUP)
        total += term
    for _ in range(power):
        error *= multiply_add(span, span, 1)
    _add_row(scratch, _INNER, total)
    _add_row(scratch, _INNER_ERROR, error + errors[1])


@inline
def _base(buffer: NDArray, index: int, start: Any, ys: tuple, sizes: tuple) -> Any:
    d = len(sizes)
    base = start + at(buffer, d * _STRIDE + index)
    for axis in range(d):
        base = multiply_add(ys[axis], at(buffer, axis * _STRIDE + index), base)
    return base


@inline
def _add_term(total: Any, base: Any, weight: float, power: int) -> Any:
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
        weights = (len(sizes) + 1) * _STRIDE + index
        even = _add_term(even, _base(buffer, index, start, ys, sizes), one if ones else at(buffer, weights), power)
        odd = _add_term(
            odd, _base(buffer, index + 1, start, ys, sizes), one if ones else at(buffer, weights + 1), power
        )
    return widened(even + odd)


@inline
def _sum_buffer(buffer: NDArray, count: int, start: Any, ys: tuple, sizes: tuple, power: int) -> Any:
    total = widened(splat(start, 0))
    for run in range(0, count, _RUN):
        # Weights of 1 spare the common kernels a quarter of their multiplications.
        weights = (len(sizes) + 1) * _STRIDE + run
        if 0 < power < 3 and run + _RUN <= count and ~(magnitude(load_tile(buffer, weights) - 1) <= 0) == 0:
            total += _sum_run(buffer, run, run + _RUN, start, ys, sizes, power, True)
        else:
            total += _sum_run(buffer, run, min(run + _RUN, count), start, ys, sizes, power, False)
    return total


@inline
def _add_slopes(
    buffer: NDArray, count: int, start: Any, ys: tuple, sizes: tuple, power: int, direction: NDArray, scratch: NDArray
) -> None:
    """Add the buffer's terms times their sources' gaps along the direction, and the sizes of those."""
    d, zeros = len(sizes), splat(start, 0)
    behind = zeros
    for axis in range(d):
        behind = multiply_add(ys[axis], -at(direction, axis) / 2, behind)
    for run in range(0, count, _RUN // 2):
        total = size = zeros
        for index in range(run, min(run + _RUN // 2, count)):
            along = 0.0
            for axis in range(d):
                along += at(buffer, axis * _STRIDE + index) * at(direction, axis)
            base, weight = _base(buffer, index, start, ys, sizes), at(buffer, (d + 1) * _STRIDE + index)
            term = _add_term(zeros, base, weight, power) * (behind + along)
            total, size = total + term, size + magnitude(term)
        _add_row(scratch, _SLOPE, widened(total))
        _add_row(scratch, _SIZES, widened(size))


@inline
def _add_buffer(
    buffer: NDArray,
    count: int,
    weight: float,
    drift: float,
    sizes: tuple,
    power: int,
    slope: tuple | None,
    scratch: NDArray,
) -> None:
    """Add the buffer's terms, whose bases are off by `drift`, with the kernel made so much wider that none is lost."""
    d = len(sizes)
    for row in range(d + 2):
        put(buffer, row * _STRIDE + count, 0)
    offset = (d + 2) * _STRIDE
    ys = (
        _load_targets(buffer, offset),
        _load_targets(buffer, offset + GROUP),
        _load_targets(buffer, offset + (d - 1) * GROUP),
    )
    start = _load_targets(buffer, offset + d * GROUP) + 1.5 * drift
    if power == 0:
        total = _sum_buffer(buffer, count, start, ys, sizes, 0)
        error = total - _sum_buffer(buffer, count, start - 3 * drift, ys, sizes, 0)
    elif power == 1:
        total = _sum_buffer(buffer, count, start, ys, sizes, 1)
        error = where(0 < total, splat(total, 2.5 * drift * weight), 0)  # noqa: SIM300
    else:
        if power == 2:
            total = _sum_buffer(buffer, count, start, ys, sizes, 2)
        else:
            total = _sum_buffer(buffer, count, start, ys, sizes, 3)
        # By the Cauchy-Schwarz inequality.
        error = sqrt(total) * (2.6 * power * drift * math.sqrt(weight))
    _add_row(scratch, _RIM, total)
    _add_row(scratch, _RIM_ERROR, error)
    if slope is not None:
        _add_slopes(buffer, count, start, ys, sizes, power, slope[0], scratch)


@inline
def _add_rim(
    columns: NDArray, ranges: NDArray, listed: int, middle: NDArray, sizes: tuple, how: tuple, slope: Any, work: tuple
) -> int:
    """Add the terms of the listed sources, measured from the `middle` of the targets. Return how many there are."""
    (power, unit, lightest, blur, radius), (buffer, scratch), d, length = how, work, len(sizes), columns.shape[1]
    weights = largest = zeros = splat(_load_sources(columns, 0), 0)
    count = seen = 0
    for entry in range(0, listed, 2):
        end = at(ranges, entry + 1)
        for index in range(at(ranges, entry), end, _COPIED):
            taken, base = min(end - index, _COPIED), splat(zeros, 1)
            for axis in range(d):
                offset = _load_sources(columns, axis * length + index) - at(middle, axis)
                store(buffer, axis * _STRIDE + count, offset)
                base = base - offset * offset
            weight, lanes = larger(_load_sources(columns, d * length + index), lightest), (1 << taken) - 1
            store(buffer, d * _STRIDE + count, base)
            store(buffer, (d + 1) * _STRIDE + count, weight)
            weights, largest = weights + where(lanes, weight, 0), larger(where(lanes, magnitude(base), 0), largest)
            count += taken
            if count >= _BUFFERED or (index + taken == end and entry + 2 == listed):
                most = largest_lane(largest)
                drift = unit * (d + 4) * (most + radius * (radius + 2 * math.sqrt(1 + most))) + blur
                _add_buffer(buffer, count, sum_lanes(weights), drift, sizes, power, slope, scratch)
                weights, largest, seen, count = zeros, zeros, seen + count, 0
    return seen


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
        positions, lanes = _load_targets(targets, axis * length + first), (1 << last - first) - 1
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
    rounding: tuple,
    slope: tuple | None,
    like: NDArray,
    values: NDArray,
    uppers: NDArray,
    start: int,
    stop: int,
) -> None:
    """`sources` holds their blocks, fineness, ends, columns and moments. The rim is summed in the type of `like`."""
    d, (unit, lightest, blur), power, length = len(sizes), rounding, polynomial[0], targets.shape[1]
    scratch, offsets = np.empty((_FACTORS + d + 2) * GROUP), np.empty(d * GROUP)
    buffer = np.empty((d + 2) * _STRIDE + (d + 1) * GROUP, like.dtype)
    box, moved, middle, inner = np.empty(2 * d), np.empty(2 * d), np.empty(d), np.empty(sources[4].shape[1])
    ranges, margin, first = np.empty(4 * most_strips + 2, np.int32), 1e-9 + 2 * blur, start
    # A slope's terms are those of the next lower power, times a gap of at most 1.
    lower = power if slope is None else power - 1
    while first < stop:
        last, radius, seen, beyond = _group(targets, first, stop, sizes, box), 0.0, 0, False
        square = splat(_load_targets(scratch, 0), 0)
        for row in range(_FACTORS):
            store(scratch, row * GROUP, square)
        for axis in range(d):
            put(middle, axis, (at(box, axis) + at(box, d + axis)) / 2)
            y = _load_targets(targets, axis * length + first) - at(middle, axis)
            store(offsets, axis * GROUP, y)
            store(buffer, (d + 2) * _STRIDE + axis * GROUP, y + y)
            square, radius = square - y * y, radius + (at(box, d + axis) - at(middle, axis)) ** 2
            beyond |= not 2 <= at(box, axis) < 2 * sizes[axis] - 2
        store(buffer, (d + 2) * _STRIDE + d * GROUP, square)
        fails, how = beyond and has_outliers, (lower, unit, lightest, blur, math.sqrt(radius))
        for neighbour in range(0 if beyond else 3**d):
            block, gap, outermost, digits = 0, 0.0, False, neighbour
            for axis in range(d):
                index, digits = (int(at(box, axis)) >> 1) + digits % 3 - 1, digits // 3
                block, outermost = block * sizes[axis] + index, outermost or not 0 < index < sizes[axis] - 1
                put(moved, axis, at(box, axis) - 2 * index)
                put(moved, d + axis, at(box, d + axis) - 2 * index)
                gap += _gaps(at(moved, axis), at(moved, d + axis), 0, 2.0)[0]
            if gap >= 1 + margin or not at(sources[0], 2 * block + 1):
                continue
            fails |= outermost
            for lane in range(len(inner)):
                put(inner, lane, 0.0)
            listed, weight = _walk(sources, block, moved, sizes, margin, ranges, inner)
            if weight:
                errors = 2.0**-53 * weight, power * blur * at(inner, 0)
                _add_inner(inner, polynomial, offsets, moved, sizes, errors, scratch)
                if slope is not None:
                    _add_inner_slope(inner, polynomial, slope[0], scratch)
            seen += _add_rim(sources[3], ranges, listed, middle, sizes, how, slope, (buffer, scratch))
        for lane in range(last - first):
            rim, row = at(scratch, _RIM * GROUP + lane), at(order, first + lane)
            error = at(scratch, _RIM_ERROR * GROUP + lane) + at(scratch, _INNER_ERROR * GROUP + lane)
            error += rim * (unit * (_RUN / 2 + 6) + 2.0**-53 * seen) * (1 if lower else 2) + (rim > 0) * seen * lightest
            value = rim + at(scratch, _INNER * GROUP + lane)
            if slope is None:
                upper = value + error
            else:
                # A gap is a difference of two rounded offsets from the group's middle.
                error += rim * (unit * (d + 3) * (1 + 2 * math.sqrt(radius)) + blur)
                value = at(scratch, _SLOPE * GROUP + lane)
                upper = 1.2 * error - slope[1] * at(scratch, _SIZES * GROUP + lane)
            put(values, row, at(values, row) + value)
            put(uppers, row, np.inf if fails else at(uppers, row) + upper)
        first = last
