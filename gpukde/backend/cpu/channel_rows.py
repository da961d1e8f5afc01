"""CPU kernels that turn columns of weights into channels, and channels' sums into columns of results."""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import constants
from gpukde.backend.constants import CHANNEL_LANES, TILE
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.rows import two_sum
from gpukde.backend.cpu.vectors import (
    at,
    count_bits,
    larger,
    load_like,
    lowest_bit,
    magnitude,
    prefetch,
    put,
    smaller,
    store,
    where,
)

_LANES = (0,) * CHANNEL_LANES


@inline
def _tally(tallies: NDArray, column: int, weight: float, scale: float) -> None:
    k, finite = tallies.shape[1], abs(weight) < np.inf
    weight = weight if finite else 0.0
    size = abs(weight)
    total, error = two_sum(at(tallies, constants.WEIGHT_SUM * k + column), weight * scale)
    put(tallies, constants.WEIGHT_SUM * k + column, total)
    for row, addend in (
        (constants.POSITIVES, 1.0 * (weight > 0)),
        (constants.NEGATIVES, 1.0 * (weight < 0)),
        (constants.BAD_WEIGHTS, 1.0 - finite),
        (constants.WEIGHT_REMAINDER, error),
        (constants.WEIGHT_SIZES, size * scale),
    ):
        put(tallies, row * k + column, at(tallies, row * k + column) + addend)
    lightest, heaviest = constants.LIGHTEST * k + column, constants.HEAVIEST * k + column
    put(tallies, lightest, smaller(at(tallies, lightest), size if size > 0 else np.inf))
    put(tallies, heaviest, larger(at(tallies, heaviest), size))


@kernel
def survey_dense(x: NDArray, w: NDArray, scales: NDArray, start: int, stop: int, tallies: NDArray) -> None:
    k = w.shape[1]
    for row in range(start, stop):
        poison = 0.0
        for axis in range(x.shape[1]):
            poison += x[row, axis] * 0
        for column in range(k if poison == 0 else 0):
            _tally(tallies, column, at(w, row * k + column), at(scales, column))


@kernel
def survey_sparse(
    starts: NDArray,
    rows: NDArray,
    values: NDArray,
    good: NDArray,
    scales: NDArray,
    tallies: NDArray,
    start: int,
    stop: int,
) -> None:
    """`good` marks the rows that count, unless it is empty."""
    tally = np.empty((len(tallies), 1))
    for column in range(start, stop):
        for row in range(len(tally)):
            tally[row, 0] = tallies[row, column]
        for entry in range(starts[column], starts[column + 1]):
            if not len(good) or at(good, at(rows, entry)):
                _tally(tally, 0, at(values, entry), scales[column])
        for row in range(len(tally)):
            tallies[row, column] = tally[row, 0]


@kernel
def mask_dense(
    w: NDArray, rows: NDArray, columns: NDArray, scales: NDArray, masks: NDArray, start: int, stop: int
) -> None:
    k, count = w.shape[1], len(columns)
    for position in range(start * TILE, min(stop * TILE, len(rows))):
        row, first = at(rows, position), position // TILE * count
        for ahead in range(0, k if position + 8 < len(rows) else 0, 8):
            prefetch(w, at(rows, position + 8) * k + ahead)
        for channel in range(count):
            weight = at(w, row * k + at(columns, channel)) * at(scales, channel)
            bit = np.int64((weight > 0) & (weight < np.inf)) << position % TILE
            put(masks, first + channel, at(masks, first + channel) | bit)


@kernel
def count_entries(masks: NDArray, offsets: NDArray) -> None:
    total = 0
    for index in range(masks.size):
        put(offsets, index, np.int32(total))
        total += count_bits(at(masks, index))


@kernel
def fill_dense(
    w: NDArray, rows: NDArray, columns: NDArray, scales: NDArray, channels: tuple, start: int, stop: int
) -> None:
    masks, offsets, values = channels
    for tile in range(start, stop):
        for position in range((tile + 1) * TILE, min((tile + 2) * TILE, len(rows))):
            for ahead in range(0, w.shape[1], 8):
                prefetch(w, at(rows, position) * w.shape[1] + ahead)
        for channel in range(len(columns)):
            mask, entry, column, scale = masks[tile, channel], offsets[tile, channel], columns[channel], scales[channel]
            while mask:
                put(values, entry, at(w, at(rows, tile * TILE + lowest_bit(mask)) * w.shape[1] + column) * scale)
                mask, entry = mask & (mask - 1), entry + 1


@kernel
def pack_sparse(
    sparse: tuple,
    places: NDArray,
    columns: NDArray,
    scales: NDArray,
    channels: tuple,
    fill: bool,
    start: int,
    stop: int,
) -> None:
    """Set the masks of some channels, or `fill` in their values. `places` has each row's place in the tiles, or -1."""
    (starts, rows, weights), (masks, offsets, values) = sparse, channels
    for channel in range(start, stop):
        for entry in range(starts[columns[channel]], starts[columns[channel] + 1] if scales[channel] else 0):
            place, weight = np.int64(at(places, at(rows, entry))), at(weights, entry) * at(scales, channel)
            if place >= 0 and 0 < weight < np.inf:
                index, bit = place // TILE * len(columns) + channel, 1 << place % TILE
                if fill:
                    put(values, at(offsets, index) + count_bits(at(masks, index) & (bit - 1)), weight)
                else:
                    put(masks, index, at(masks, index) | bit)


@inline
def _fixed_value(x: NDArray, outside: NDArray, row: int) -> float:
    """NaN or zero for a location that has that density whatever the sums, and else 1."""
    value = 0.0 if len(outside) and at(outside, row) else 1.0
    for k in range(x.shape[1]):
        if not abs(x[row, k]) < np.inf:
            value = np.nan if math.isnan(x[row, k]) or math.isnan(value) else 0.0
    return value


@kernel
def finish(
    sums: NDArray,
    negatives: NDArray,
    factors: NDArray,
    least: float,
    log: bool,
    x: NDArray,
    outside: NDArray,
    rows: NDArray,
    results: NDArray,
    counts: NDArray,
    start: int,
    stop: int,
    failures: NDArray,
) -> int:
    width, columns, count = sums.shape[1], results.shape[1], 0
    whole = 0 if log or len(rows) else columns - columns % CHANNEL_LANES
    for column in range(len(negatives)):
        whole = whole if negatives[column] < 0 else 0
    for index in range(start, stop):
        row, fixed, failed = at(rows, index) if len(rows) else index, _fixed_value(x, outside, index), False
        done = 0
        while done < whole and fixed == 1:
            lanes, roots = load_like(sums, index * width + done, _LANES), load_like(factors, done, _LANES)
            if (lanes <= np.inf) != (1 << CHANNEL_LANES) - 1:
                break
            lanes = lanes * roots * roots
            store(results, row * columns + done, where(magnitude(lanes) < least, 0, lanes))
            done += CHANNEL_LANES
        for column in range(done, columns):
            if len(rows) and not math.isnan(at(results, row * columns + column)):
                continue
            value, negative, factor = at(sums, index * width + column), at(negatives, column), at(factors, column)
            if negative >= 0:
                value -= at(sums, index * width + negative)
            if fixed != 1:
                value = fixed
            elif math.isnan(value):
                failed = True
                counts[column] += 1
            value = math.log(value) + factor if log else value * factor * factor
            put(results, row * columns + column, 0.0 if abs(value) < least and not log else value)
        failures[count] = row
        count += failed
    return count
