"""CPU kernels of the sparse lattice. Their arguments are like those of the dense one's, in `lattice.py`.

A line of a page is one aligned vector. A stencil's weights along it are therefore moved, and padded with zeros.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND, SIDE, TILE
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.lattice import columns_of, locate
from gpukde.backend.cpu.lowering import REGISTER_BITS
from gpukde.backend.cpu.profiles import horner
from gpukde.backend.cpu.vectors import (
    at,
    lane_of,
    load_like,
    load_square,
    loader,
    multiply_add,
    prefetch,
    put,
    splat,
    store,
    sum_lanes,
)

_LANES, _BITS = REGISTER_BITS // 64, SIDE.bit_length() - 1
_load_line, _load_register = loader(lambda itemsize: SIDE), loader(lambda itemsize: _LANES)


@inline
def _weigh(spline: tuple, places: NDArray, weights: NDArray) -> None:
    """Each run of weights follows a line of zeros."""
    for index in range(len(places)):
        store(weights, index * (SIDE + len(spline)) + SIDE, horner(spline, at(places, index)))


@inline
def _stencil(corners: NDArray, row: int, sizes: tuple, order: int) -> tuple:
    """A row's first node on three axes, and where its weights on them start. In 2-D, the first is idle."""
    d, corner, run = len(sizes), np.uint64(at(corners, row)), TILE * (SIDE + order)
    line = corner // np.uint64(sizes[d - 1])
    i = np.int64(line // np.uint64(sizes[d - 2])) if d == 3 else 0
    j, k = np.int64(line) - i * sizes[d - 2], np.int64(corner) - np.int64(line) * sizes[d - 1]
    first = row * (SIDE + order) + SIDE
    return i, j, k, first, first + (d - 2) * run, first + (d - 1) * run - (k & SIDE - 1)


@inline
def _look_up(slots: NDArray, shape: tuple, i: int, j: int, k: int, order: int, known: int, lines: NDArray) -> int:
    """List where the lines are stored that stencils in this node's page can touch, unless that page is `known`.

    They are listed for each page on the first and the last axis. Those of a page that is not held are negative.
    """
    d, span = len(shape), _span(order)
    cell = ((i >> _BITS) * shape[d - 2] + (j >> _BITS)) * shape[d - 1] + (k >> _BITS)
    for a in range((span if d == 3 else 1) if cell != known else 0):
        for c in range(span):
            for b in range(span):
                slot = at(slots, min(cell + (a * shape[d - 2] + b) * shape[d - 1] + c, len(slots) - 1))
                for line in range(SIDE):
                    put(lines, ((a * span + c) * span + b) * SIDE + line, (slot - 1 << d * _BITS) + line * SIDE)
    return cell


@inline
def _span(order: int) -> int:
    return (order + 2 * SIDE - 2) // SIDE


@inline
def _plane(i: int, j: int, c: int, a: int, order: int) -> tuple:
    """Where a plane of a stencil starts in the list of lines, and how far it lies into its pages."""
    depth, span = (i & SIDE - 1) + a, _span(order)
    return ((depth >> _BITS) * span + c) * span * SIDE + (j & SIDE - 1), (depth & SIDE - 1) * SIDE * SIDE


@inline
def _fetch_ahead(x: NDArray, rows: NDArray, index: int, d: int) -> int:
    row = at(rows, min(index + 2 * TILE, len(rows) - 1))
    prefetch(x, row * d)
    return row


@kernel
def spread(
    x: NDArray,
    w: NDArray,
    rows: NDArray,
    scale: float,
    mesh: tuple,
    taps: NDArray,
    stencil: tuple,
    slots: NDArray,
    shape: tuple,
    lattice: NDArray,
    start: int,
    stop: int,
) -> None:
    d, order, sizes, spline = len(shape), len(stencil), mesh[1], load_square(taps, stencil)
    corners, places, weights = np.empty(TILE), np.empty(d * TILE), np.zeros((d * TILE + 1) * (SIDE + order))
    lines, known = np.empty(_span(order) ** 3 * SIDE, np.int64), -1
    for block in range(start, stop, TILE):
        count = min(TILE, stop - block)
        locate(columns_of(x, rows, block, count, sizes, places), mesh, order, corners, places)
        _weigh(spline, places, weights)
        for row in range(count):
            i, j, k, deep, down, along = _stencil(corners, row, sizes, order)
            known = _look_up(slots, shape, i, j, k, order, known, lines)
            prefetch(w, _fetch_ahead(x, rows, block + row, d) if len(w) else 0)
            weight, across = (
                abs(at(w, at(rows, block + row))) * scale if len(w) else 1.0,
                load_like(weights, down, stencil),
            )
            for c in range((k & SIDE - 1) + order + SIDE - 1 >> _BITS):
                line = _load_line(weights, along + c * SIDE) * weight
                for a in range(order if d == 3 else 1):
                    (first, inner), scaled = _plane(i, j, c, a, order), line * at(weights, deep + a) if d == 3 else line
                    for b in range(order):
                        index = at(lines, first + b)
                        if index >= 0:
                            total = multiply_add(scaled, lane_of(across, b), _load_line(lattice, index + inner))
                            store(lattice, index + inner, total)


@kernel
def gather(
    x: NDArray,
    rows: NDArray,
    mesh: tuple,
    taps: NDArray,
    stencil: tuple,
    slots: NDArray,
    shape: tuple,
    value: NDArray,
    upper: NDArray,
    values: NDArray,
    uppers: NDArray,
    start: int,
    stop: int,
) -> None:
    d, order, sizes, spline = len(shape), len(stencil), mesh[1], load_square(taps, stencil)
    corners, places, weights = np.empty(TILE), np.empty(d * TILE), np.zeros((d * TILE + 1) * (SIDE + order))
    lines, known = np.empty(_span(order) ** 3 * SIDE, np.int64), -1
    for block in range(start, stop, TILE):
        count = min(TILE, stop - block)
        inside = locate(columns_of(x, rows, block, count, sizes, places), mesh, order, corners, places)
        _weigh(spline, places, weights)
        for row in range(count):
            i, j, k, deep, down, along = _stencil(corners, row, sizes, order)
            known = _look_up(slots, shape, i, j, k, order, known, lines)
            _fetch_ahead(x, rows, block + row, d)
            # The sign of `missing` tells whether any line is.
            missing, across = (inside >> row & 1) - 1 | at(lines, 0), load_like(weights, down, stencil)
            sums = bounds = zero = splat(_load_line(weights, 0), 0)
            for c in range((k & SIDE - 1) + order + SIDE - 1 >> _BITS if missing >= 0 else 0):
                for a in range(order if d == 3 else 1):
                    (first, inner), one, other = _plane(i, j, c, a, order), zero, zero
                    missing |= at(lines, first) | at(lines, first + order // 2) | at(lines, first + order - 1)
                    if missing < 0:
                        break
                    for b in range(order):
                        index = at(lines, first + b) + inner
                        one = multiply_add(_load_line(value, index), lane_of(across, b), one)
                        other = multiply_add(_load_line(upper, index), lane_of(across, b), other)
                    line = _load_line(weights, along + c * SIDE) * (at(weights, deep + a) if d == 3 else 1.0)
                    sums, bounds = multiply_add(one, line, sums), multiply_add(other, line, bounds)
            put(values, at(rows, block + row), sum_lanes(sums) if missing >= 0 else 0.0)
            put(uppers, at(rows, block + row), sum_lanes(bounds) if missing >= 0 else np.inf)


@inline
def _row(matrix: NDArray, entry: int, first: int, last: int, node: int) -> Any:
    """A node's row of a block, which has them from `first` to `last`."""
    return _load_register(matrix, entry + node * BAND) if first <= node < last else splat(_load_register(matrix, 0), 0)


@inline
def _rows(matrix: NDArray, entry: int, first: int, last: int, top: int) -> tuple:
    """Those of a page's nodes, which stay in registers."""
    block = matrix, entry, first, last
    half = _row(*block, top), _row(*block, top + 1), _row(*block, top + 2), _row(*block, top + 3)
    return half + (_row(*block, top + 4), _row(*block, top + 5), _row(*block, top + 6), _row(*block, top + 7))  # noqa: RUF005


@kernel
def band(
    pages: NDArray,
    positions: NDArray,
    tasks: NDArray,
    blocks: NDArray,
    matrix: NDArray,
    out: NDArray,
    start: int,
    stop: int,
) -> None:
    width = out.shape[1] // SIDE
    for task in range(start, stop):
        output = at(tasks, 3 * task) * SIDE
        block = 3 * (output // BAND)
        first, last = at(blocks, block), at(blocks, block + 1)
        entry = (at(blocks, block + 2) - first) * BAND + output % BAND
        for index in range(task * width * SIDE, (task + 1) * width * SIDE, SIDE):
            store(out, index, splat(_load_line(out, index), 0))
        for page in range(at(tasks, 3 * task + 1), at(tasks, 3 * task + 2)):
            top = at(positions, page) * SIDE
            for lane in range(0, SIDE, _LANES):
                rows = _rows(matrix, entry + lane, first, last, top)
                for column in range(width):
                    prefetch(pages, ((page + 1) * width + column) * SIDE)
                    to, index = (task * width + column) * SIDE + lane, page * SIDE * width + column
                    total = rows[0] * at(pages, index)
                    for node in range(1, SIDE):
                        total = multiply_add(rows[node], at(pages, index + node * width), total)
                    store(out, to, _load_register(out, to) + total)
