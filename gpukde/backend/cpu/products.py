"""CPU kernels of the product method. Records arrive as plain tuples of their arrays."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import HEADROOM, LEAST_SLOPE, SHIFT, SLACK, SUM
from gpukde.backend.cpu.exponentials import add_exp2, exp2
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.product_tiles import ROWS, multiply
from gpukde.backend.cpu.rows import two_sum
from gpukde.backend.cpu.vectors import (
    at,
    larger,
    largest_lane,
    load_group,
    loader,
    lowest_bit,
    magnitude,
    multiply_add,
    narrowed,
    prefetch,
    put,
    splat,
    store,
    sum_lanes,
    where,
    widened,
)
from gpukde.backend.products import HOME, INT16_LENGTH, REMAINDER, WILD

# Floats are added up in runs of RUN words, those in groups of RUNS, and the groups in float64. So no product passes
# through more than RUN + RUNS roundings in float32, however many axes there are.
RUN, RUNS = 32, 8
_AXES, _TERMS = 16, 8
# A float64 distance is added up in runs of so many axes, which keeps it to the rounding that is promised.
_LONG_RUN = 64 * _AXES
# The bytes in a cache line, and a number whose sum with any small one is whole.
_LINE, _ROUNDER = 64, 1.5 * 2.0**52
# The terms of a block that are summed first are within so many bits of its largest.
_FIRST_BITS = 4
_load_axes, _load_terms = loader(lambda itemsize: _AXES), loader(lambda itemsize: _TERMS)


@kernel
def look_up(values: NDArray, codes: NDArray, out: NDArray, start: int, stop: int) -> None:
    for index in range(start, stop):
        put(out, index, at(values, at(codes, index)))


@inline
def _gaps(x: NDArray, source: int, y: NDArray, target: int, axes: NDArray, k: int) -> Any:
    return (widened(_load_axes(x, source + k)) - _load_axes(y, target + k)) * _load_axes(axes, k)


@inline
def _gap(x: NDArray, source: int, y: NDArray, target: int, axes: NDArray, k: int) -> float:
    return (at(x, source + k) - at(y, target + k)) * at(axes, k)


@inline
def _whiten(x: NDArray, row: int, axes: NDArray, z: NDArray) -> tuple[float, float]:
    """Fill `z`. Return its squared length and its largest coordinate."""
    d = x.shape[1]
    for k in range(d - d % _AXES, d):
        put(z, k, _gap(x, row * d, axes, d, axes, k))
    squares = peaks = splat(_load_axes(z, 0), 0)
    for k in range(0, d, _AXES):
        some = _gaps(x, row * d, axes, d, axes, k) if k + _AXES <= d else _load_axes(z, k)
        store(z, k, some)
        squares, peaks = multiply_add(some, some, squares), larger(magnitude(some), peaks)
    return sum_lanes(squares), largest_lane(peaks)


@inline
def _round(z: NDArray, step: float, size: int, roundings: NDArray) -> tuple[float, float, float]:
    """Turn `z` into digits of so many bytes. Return the last two measures of the row, and the digits' sum."""
    lost = arithmetic = total = splat(_load_axes(z, 0), 0)
    inverse = 1 / step
    for k in range(0, len(z), _AXES):
        digits = some = _load_axes(z, k)
        if size < 4:
            digits = multiply_add(some, inverse, _ROUNDER) - _ROUNDER
        elif size == 4:
            digits = widened(narrowed(some))
        store(z, k, digits)
        rest, total = multiply_add(digits, -step, some), total + digits
        lost, arithmetic = (
            multiply_add(rest, rest, lost),
            multiply_add(some * some, _load_axes(roundings, k), arithmetic),
        )
    return sum_lanes(lost), sum_lanes(arithmetic), sum_lanes(total)


@kernel
def pack(
    x: NDArray,
    rows: NDArray,
    axes: NDArray,
    roundings: NDArray,
    digits: NDArray,
    words: NDArray,
    steps: NDArray,
    measures: NDArray,
    start: int,
    stop: int,
) -> None:
    """`words` is the memory of `digits`, as (rows, words, 1) for sources and (panels, 1 + words, lanes) for targets.

    An axis's product is off by its `roundings` times itself. Digits of under 4 bytes are integers.
    """
    d, lanes, size = x.shape[1], words.shape[2], digits.itemsize
    z, packed, count = (
        np.zeros(len(roundings)),
        np.zeros(len(roundings), digits.dtype),
        len(rows) if lanes == 1 else len(x),
    )
    own_words = packed.view(words.dtype)
    for place in range(start, stop):
        for k in range(0, d if place + 1 < len(rows) else 0, _LINE // x.itemsize):
            prefetch(x, rows[place + 1] * d + k)
        square, peak = _whiten(x, rows[place] if lanes == 1 else place, axes, z) if place < count else (0.0, 0.0)
        step = 1.0
        if not 0 < square < WILD:
            z[:] = 0
        elif size < 4:
            step = np.float64(np.float32(max(peak / 127 if size == 1 else math.sqrt(square) / INT16_LENGTH, 1e-15)))
        steps[place], measures[0, place] = step, square
        measures[1, place], measures[2, place], total = _round(z, step, size, roundings)
        # Bytes must be unsigned in a source. So they are raised by 128, and the sums start that much lower.
        raised = 128 * (size == 1 and lanes == 1)
        for k in range(len(z)):
            if size < 4:
                packed[k] = np.int32(z[k]) + raised
            else:
                packed[k] = z[k]
        index = place // lanes * words.shape[1] * lanes + place % lanes
        if lanes > 1:
            words[place // lanes, 0, place % lanes] = -128 * total if size == 1 else 0
            for k in range(words.shape[1] - 1):
                put(words, index + (k + 1) * lanes, own_words[k])
        else:
            for k in range(words.shape[1]):
                put(words, index + k, own_words[k])


@inline
def _float_products(panels: NDArray, panel: int, digits: NDArray, row: int, out: NDArray, wide: NDArray) -> None:
    d, lanes = digits.shape[1], out.shape[1]
    for first in range(0, d, RUN * RUNS):
        for start in range(first, min(first + RUN * RUNS, d), RUN):
            multiply(panels, panel, start, digits, row, start, min(RUN, d - start), out, start > first)
        for index in range(0, ROWS * lanes if d > RUN * RUNS else 0, _AXES):
            total = widened(_load_axes(out, index))
            if first:
                total += _load_axes(wide, index)
            if first + RUN * RUNS < d:
                store(wide, index, total)
            else:
                store(out, index, total)


@kernel
def sum_products(
    sources: tuple,
    targets: tuple,
    out: NDArray,
    wide: NDArray,
    kept: NDArray,
    values: NDArray,
    block: int,
    first: int,
    last: int,
    start: int,
    stop: int,
    state: NDArray,
    carried: NDArray,
) -> None:
    """Sum the sources `first` to `last`, a `block` at a time, at the targets `start` to `stop`.

    If there are `values`, as (k, sources), a block's terms are `kept` as a panel. Their product is added to `carried`,
    which is (panels, k, lanes).
    """
    (digits, rows, biases, doubts), (panels, own), lanes = sources, targets, out.shape[1]
    for low in range(first, last, block):
        for target in range(start, stop, lanes):
            zeros = splat(load_group(out, 0), 0)
            total, slack = widened(zeros), zeros
            for group in range(low, min(low + block, last), ROWS):
                _float_products(panels, target // lanes, digits, group, out, wide)
                subtotal = zeros
                for row in range(group, min(group + ROWS, len(rows))):
                    terms = add_exp2(multiply_add(load_group(out, (row - group) * lanes), 2, at(biases, row)), -0.0)
                    if len(own):
                        terms = where(magnitude(load_group(own, target) - at(rows, row)) < 0.5, 0, terms)
                    if len(values):
                        store(kept, (row - low + 1) * lanes, terms)
                    subtotal += terms
                    slack = multiply_add(terms, at(doubts, row), slack)
                total += widened(subtotal)
            for k in range(0, len(values), ROWS):
                count = min(low + block, last, len(rows)) - low
                multiply(kept, 0, 0, values, k, low, count, carried[target // lanes, k:], True)
            store(wide, 0, total)
            store(wide, lanes, widened(slack))
            for lane in range(min(lanes, stop - target)):
                state[SUM, target + lane] += at(wide, lane)
                state[SLACK, target + lane] += at(wide, lanes + lane)


@inline
def _add_square(x: NDArray, source: int, y: NDArray, target: int, axes: NDArray | None, k: int, total: Any) -> Any:
    gaps = widened(_load_axes(x, source + k)) - _load_axes(y, target + k)
    if axes is not None:
        gaps *= _load_axes(axes, k)
    return multiply_add(gaps, gaps, total)


@inline
def _four_squares(
    x: NDArray, rows: NDArray, index: int, y: NDArray, target: int, axes: NDArray | None, start: int
) -> tuple:
    """Over the whole vectors in a run of axes. The rows share the target's loads, and wait for memory together."""
    d = x.shape[1]
    a, b, c, e = at(rows, index) * d, at(rows, index + 1) * d, at(rows, index + 2) * d, at(rows, index + 3) * d
    first = second = third = fourth = splat(_load_axes(y, 0), 0)
    for k in range(start, min(start + _LONG_RUN, d - _AXES + 1), _AXES):
        first, second = _add_square(x, a, y, target, axes, k, first), _add_square(x, b, y, target, axes, k, second)
        third, fourth = _add_square(x, c, y, target, axes, k, third), _add_square(x, e, y, target, axes, k, fourth)
    return sum_lanes(first), sum_lanes(second), sum_lanes(third), sum_lanes(fourth)


@inline
def _squared_distances(
    x: NDArray, rows: NDArray, index: int, y: NDArray, target: int, axes: NDArray, uniform: bool, out: NDArray
) -> None:
    """To the four `rows` from `index` on. A scale that is `uniform` over the axes is applied to their sum."""
    d, factor = x.shape[1], at(axes, 0) ** 2 if uniform else 1.0
    for row in range(4):
        total = 0.0
        for k in range(d - d % _AXES, d):
            total += _gap(x, at(rows, index + row) * d, y, target, axes, k) ** 2
        put(out, index + row, total)
    for start in range(0, d, _LONG_RUN):
        if uniform:
            sums = _four_squares(x, rows, index, y, target, None, start)
        else:
            sums = _four_squares(x, rows, index, y, target, axes, start)
        for row in range(4):
            put(out, index + row, at(out, index + row) + sums[row] * factor)


@inline
def _add_moments(
    x: NDArray, source: int, y: NDArray, target: int, axes: NDArray, term: float, order: int, moments: NDArray
) -> None:
    d = x.shape[1]
    for k in range(0, d - _AXES + 1, _AXES):
        gaps, index = _gaps(x, source, y, target, axes, k), 2 * target + k
        terms = gaps * term
        store(moments, index, _load_axes(moments, index) + terms)
        store(moments, index + d, _load_axes(moments, index + d) + (magnitude(terms) if order == 1 else terms * gaps))
    for k in range(d - d % _AXES, d):
        gap, index = _gap(x, source, y, target, axes, k), 2 * target + k
        put(moments, index, at(moments, index) + gap * term)
        put(moments, index + d, at(moments, index + d) + abs(gap) * term * (1 if order == 1 else abs(gap)))


@inline
def _least_output(y: NDArray, target: int, axes: NDArray, moments: NDArray) -> float:
    """The least among the moments' sizes, each over the largest feature that it can have."""
    d, most = y.shape[1], 0.0
    for k in range(d):
        gap = max(abs(at(axes, d + k) - at(y, target + k)), abs(at(axes, 2 * d + k) - at(y, target + k))) * at(axes, k)
        most = max(most, gap / (at(moments, 2 * target + d + k) + LEAST_SLOPE))
    return 1 / most


@inline
def _refine(
    sources: tuple,
    listed: NDArray,
    count: int,
    y: NDArray,
    target: int,
    own: float,
    refinement: tuple,
    weights: NDArray,
    terms: NDArray,
    state: NDArray,
    moments: NDArray,
) -> None:
    """Add the `listed` sources at one target."""
    (x, rows, log2_weights), (scales, bits, order, features, origins, axes, uniform) = sources, refinement
    k, top = origins.shape[1], -np.inf
    for index in range(count):
        place = at(listed, index)
        put(listed, index, at(rows, place))
        put(weights, index, at(log2_weights, place) if at(rows, place) != own else -np.inf)
    for index in range(count, count + -count % 4):
        put(listed, index, at(listed, count - 1))
    for index in range(0, count, 4):
        _squared_distances(x, listed, index, y, target * y.shape[1], scales, uniform, terms)
    for index in range(count):
        put(terms, index, at(weights, index) - at(terms, index))
        top = larger(at(terms, index), top)
    if top == -np.inf:
        return
    total, shift = state[SUM, target], state[SHIFT, target]
    if total == 0 or top + shift > HEADROOM:
        factor, shift = np.exp2(min(np.floor(-top) - shift, 0)), np.floor(-top)
        total *= factor
        state[REMAINDER, target] *= factor
        for index in range(count):
            if at(terms, index) == top:
                state[HOME, target] = at(listed, index)
        for index in range(2 * target * k, 2 * (target + 1) * k if order else 0):
            put(moments, index, at(moments, index) * factor)
    subtotal = splat(_load_terms(terms, 0), 0)
    store(terms, count, subtotal - np.inf)
    for index in range(0, count, _TERMS):
        exponents = _load_terms(terms, index) + shift
        values = where(-1015 < exponents, exp2(exponents), 0)  # noqa: SIM300 - vectors have no ">"
        store(terms, index, values)
        subtotal += values
    for index in range(count if order else 0):
        term = at(terms, index)
        if term > 0:
            _add_moments(features, at(listed, index) * k, origins, target * k, axes, term, order, moments)
    total, error = two_sum(total, sum_lanes(subtotal))
    state[REMAINDER, target] += error
    least = min(total, _least_output(origins, target * k, axes, moments)) if order == 1 else total
    state[SUM, target], state[SHIFT, target] = total, shift
    state[SLACK, target] = max(state[SLACK, target], np.log2(least) - shift - bits)


@inline
def _limits(state: NDArray, offsets: NDArray, panel: int, stop: int, limits: NDArray) -> Any:
    """What a product plus its bias must reach to matter, rounded down to float32."""
    for lane in range(len(limits)):
        limit = state[SLACK, panel + lane] + offsets[panel + lane] if panel + lane < stop else np.nan
        limits[lane] = limit - (abs(limit) + 1) * 2.0**-22
    return load_group(limits, 0)


@kernel
def filter_products(
    sources: tuple,
    targets: tuple,
    refinement: tuple,
    out: NDArray,
    uppers: NDArray,
    lists: NDArray,
    block: int,
    first: int,
    last: int,
    start: int,
    stop: int,
    state: NDArray,
    moments: NDArray,
) -> None:
    """As `sum_products`. `uppers` and `lists` are workspace of (block, lanes).

    Terms under half of their limit are dropped at once. The other half of a block's limits pays for the smallest of
    the rest. Before that, the largest are summed, because they raise the limit.
    """
    (digits, steps, biases, exact), (panels, own_steps, y, offsets, own), lanes = sources, targets, out.shape[1]
    counts, limits, hits, low = np.zeros(lanes, np.int64), np.empty(lanes, np.float32), np.empty(block, np.int32), first
    chosen, weights, terms = np.empty(block + 3, np.int32), np.empty(block), np.empty(block + _TERMS)
    while low < last:
        high = min(low + min(block, max(3 * low, 16 * ROWS)), last)
        for panel in range(start, stop, lanes):
            limit, doubled, found = _limits(state, offsets, panel, stop, limits), load_group(own_steps, panel) * 2, 0
            least, top = limit - 1, splat(limit, -np.inf)
            for group in range(low, high, ROWS):
                multiply(panels, panel // lanes, 0, digits, group, 0, panels.shape[1] - 1, out, False)
                for row in range(group, group + ROWS):
                    products = load_group(out, (row - group) * lanes) * doubled
                    exponents = multiply_add(products, at(steps, row), at(biases, row))
                    store(uppers, found * lanes, exponents)
                    put(hits, found, np.int32(row))
                    top, found = larger(exponents, top), found + ((least < exponents) != 0)
            for turn in range(2 if found else 0):
                bar = larger(top - _FIRST_BITS, limit + refinement[1]) if turn == 0 else least
                spare = splat(top, max(high - low - ROWS, 0) * 0.49)
                for hit in range(found):
                    exponents = load_group(uppers, hit * lanes)
                    passed = bar < exponents
                    if turn == 0:
                        store(uppers, hit * lanes, where(passed, -np.inf, exponents))
                    else:
                        costs = exp2(exponents - limit)
                        dropped = passed & (costs < spare * 0.25)
                        passed, spare = passed & ~dropped, spare - where(dropped, costs, 0)
                    while passed:
                        lane, passed = lowest_bit(passed), passed & (passed - 1)
                        put(lists, at(counts, lane) * lanes + lane, at(hits, hit))
                        put(counts, lane, at(counts, lane) + 1)
                for lane in range(lanes):
                    count, counts[lane] = counts[lane], 0
                    for index in range(count):
                        put(chosen, index, at(lists, index * lanes + lane))
                    if count:
                        skipped = own[panel + lane] if len(own) else -1.0
                        _refine(
                            exact, chosen, count, y, panel + lane, skipped, refinement, weights, terms, state, moments
                        )
                limit = _limits(state, offsets, panel, stop, limits)
        low = high
