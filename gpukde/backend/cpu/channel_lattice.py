"""CPU kernels of a lattice with channels. A vector's `lanes` run over the channels, and come as a tuple of zeros."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND, TILE
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.lattice import columns_of, locate
from gpukde.backend.cpu.profiles import horner
from gpukde.backend.cpu.vectors import (
    at,
    larger,
    load_like,
    load_square,
    lowest_bit,
    magnitude,
    multiply_add,
    prefetch,
    put,
    splat,
    store,
    where,
)


@kernel
def unpack(x: NDArray, channels: tuple, channel: int, own_x: NDArray, own_w: NDArray) -> int:
    """List the points that have a weight in one channel, and those weights. Return their count."""
    (masks, offsets, values), d, count = channels, x.shape[1], 0
    for tile in range(len(masks)):
        mask, entry = masks[tile, channel], np.int64(offsets[tile, channel])
        if tile + 4 < len(masks):
            prefetch(values, offsets[tile + 4, channel])
        while mask:
            for k in range(d):
                put(own_x, count * d + k, at(x, (tile * TILE + lowest_bit(mask)) * d + k))
            put(own_w, count, at(values, entry))
            mask, entry, count = mask & (mask - 1), entry + 1, count + 1
    return count


@kernel
def transpose(source: NDArray, out: NDArray, start: int, stop: int) -> None:
    """Write the rows `start` to `stop` of `out`, which has few columns, and a multiple of eight."""
    width, length = source.shape
    for block in range(start, stop, TILE):
        for left in range(0, width, 8):
            for row in range(block, min(block + TILE, stop)):
                for column in range(8):
                    put(out, row * width + left + column, at(source, (left + column) * length + row))


@kernel
def band_spans(blocks: NDArray, matrix: NDArray, spans: NDArray) -> None:
    """For each four outputs: the first node that matters, the node after the last, and the first entry."""
    for four in range(len(spans)):
        block, lane = 4 * four // BAND, 4 * four % BAND
        first, last, row = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        low, high = last, first
        for node in range(first, last):
            for output in range(lane, lane + 4):
                if at(matrix, (row + node - first) * BAND + output) != 0:
                    low, high = min(low, node), node + 1
        spans[four, 0], spans[four, 1], spans[four, 2] = low, high, (row + low - first) * BAND + lane


@kernel
def band(lattice: NDArray, spans: NDArray, matrix: NDArray, lanes: tuple, out: NDArray, start: int, stop: int) -> None:
    """A task is one vector of the inner axis, at one place on the outer axis. Zeros at its ends are skipped."""
    (_, size, inner), outputs = lattice.shape, out.shape[1]
    zero, memory = splat(load_like(lattice, 0, lanes), 0), np.empty(size * len(lanes) + 8)
    strip = memory[-np.int64(memory.ctypes.data) % 64 // 8 :]
    for task in range(start, stop):
        outer, column = task * len(lanes) // inner, task * len(lanes) % inner
        # Nodes a long stride apart would evict each other from the cache.
        low, high = size, 0
        for node in range(size):
            values = load_like(lattice, (outer * size + node) * inner + column, lanes)
            store(strip, node * len(lanes), values)
            if (magnitude(values) <= 0) != (1 << len(lanes)) - 1:
                low, high = min(low, node), node + 1
        for four in range(len(spans)):
            skipped = max(low - spans[four, 0], 0)
            entry, s0, s1, s2, s3 = spans[four, 2] + skipped * BAND, zero, zero, zero, zero
            for node in range(spans[four, 0] + skipped, min(spans[four, 1], high)):
                values = load_like(strip, node * len(lanes), lanes)
                s0, s1 = multiply_add(values, at(matrix, entry), s0), multiply_add(values, at(matrix, entry + 1), s1)
                s2 = multiply_add(values, at(matrix, entry + 2), s2)
                s3 = multiply_add(values, at(matrix, entry + 3), s3)
                entry += BAND
            first, spare = (outer * outputs + 4 * four) * inner + column, outputs - 1 - 4 * four
            # Backwards, because the spare sums share the last output's place.
            store(out, first + min(3, spare) * inner, s3)
            store(out, first + min(2, spare) * inner, s2)
            store(out, first + min(1, spare) * inner, s1)
            store(out, first, s0)


@inline
def _excess(value: Any, upper: Any, tolerance: float) -> Any:
    value = larger(value, 0)
    return magnitude(upper - value) - value * tolerance


@inline
def _keep(value: Any, excess: Any, certificate: tuple, lanes: tuple, sums: NDArray, row: int, channel: int) -> None:
    (_, share, floors), index = certificate, row * sums.shape[1] + channel
    before = load_like(sums, index, lanes) if share else splat(value, 0)
    passed = excess <= multiply_add(before, share, load_like(floors, channel, lanes))
    store(sums, index, where(passed, before + larger(value, 0), np.nan))


@kernel
def read_nodes(
    value: NDArray,
    upper: NDArray,
    certificate: tuple,
    rows: NDArray,
    lanes: tuple,
    sums: NDArray,
    start: int,
    stop: int,
) -> None:
    width = sums.shape[1]
    for node in range(start, stop):
        for channel in range(0, width, len(lanes)):
            values = load_like(value, node * width + channel, lanes)
            excess = _excess(values, load_like(upper, node * width + channel, lanes), certificate[0])
            _keep(values, excess, certificate, lanes, sums, at(rows, node) if len(rows) else node, channel)


@kernel
def mark_doubts(
    value: NDArray, upper: NDArray, certificate: tuple, lanes: tuple, doubts: NDArray, start: int, stop: int
) -> None:
    """Mark the nodes that fail the certificate in some channel. A spline's mean of the others passes it."""
    tolerance, _, floors = certificate
    for node in range(start, stop):
        failed = 0
        for index in range(node * len(floors), (node + 1) * len(floors), len(lanes)):
            values = load_like(value, index, lanes)
            excess = magnitude(load_like(upper, index, lanes) - values) - values * tolerance
            failed |= (excess <= load_like(floors, index - node * len(floors), lanes)) ^ ((1 << len(lanes)) - 1)
        doubts[node] = failed != 0


@inline
def _read(lattice: NDArray, first: int, lines: NDArray, weights: NDArray, stencil: tuple, lanes: tuple) -> Any:
    """`weights` holds the taps along a line of the stencil, and then each line's own weight."""
    order, width = len(stencil), lattice.shape[1]
    total = splat(load_like(lattice, 0, lanes), 0)
    for line in range(len(lines)):
        index = first + at(lines, line) * width
        along = load_like(lattice, index, lanes) * at(weights, 0)
        for k in range(1, order):
            along = multiply_add(load_like(lattice, index + k * width, lanes), at(weights, k), along)
        total = multiply_add(along, at(weights, order + line), total)
    return total


@kernel
def gather(
    x: NDArray,
    transform: NDArray,
    sizes: tuple,
    taps: NDArray,
    stencil: tuple,
    lines: NDArray,
    value: NDArray,
    upper: NDArray,
    doubts: NDArray,
    certificate: tuple,
    rows: NDArray,
    lanes: tuple,
    sums: NDArray,
    start: int,
    stop: int,
) -> None:
    """`lines` has the first node of each line of a stencil. `doubts` marks the stencils that need their upper bound."""
    d, order, width, mesh = len(sizes), len(stencil), sums.shape[1], (transform, sizes, np.int64(0))
    corners, places, spline = np.empty(TILE, np.int32), np.empty(d * TILE), load_square(taps, stencil)
    weights, depths = np.ones(order + order * order), np.ones(order)
    for block in range(start, stop, TILE):
        count = min(TILE, stop - block)
        inside = locate(columns_of(x, corners[:0], block, count, sizes, places), mesh, order, corners, places)
        for lane in range(count):
            corner, row = np.int64(at(corners, lane)), at(rows, block + lane) if len(rows) else block + lane
            for channel in range(0, width if block + lane + 4 < len(rows) else 0, 8):
                prefetch(sums, at(rows, block + lane + 4) * width + channel)
            store(weights, 0, horner(spline, at(places, (d - 1) * TILE + lane)))
            if d == 3:
                store(depths, 0, horner(spline, at(places, lane)))
            if d > 1:
                down = horner(spline, at(places, (d - 2) * TILE + lane))
                for i in range(order if d == 3 else 1):
                    store(weights, (i + 1) * order, down * at(depths, i))
            for channel in range(0, width, len(lanes)):
                values = _read(value, corner * width + channel, lines, weights, stencil, lanes)
                excess = splat(values, -np.inf if inside >> lane & 1 else np.nan)
                if inside >> lane & 1 and at(doubts, corner):
                    uppers = _read(upper, corner * width + channel, lines, weights, stencil, lanes)
                    excess = _excess(values, uppers, certificate[0])
                _keep(values, excess, certificate, lanes, sums, row, channel)
