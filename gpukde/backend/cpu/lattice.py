"""CPU kernels of the lattice method.

A `stencil` is a tuple of `order` zeros and a mesh's `sizes` a tuple of d, so each is compiled for its length.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.rows import add_to_total
from gpukde.backend.cpu.vectors import (
    GROUP_BYTES,
    at,
    lane,
    larger,
    load_group,
    load_like,
    multiply_add,
    smaller,
    splat,
    store,
    sum_lanes,
)


@inline
def place(x: NDArray, row: int, transform: NDArray, axis: int, d: int) -> float:
    """A row's position on one axis of a mesh."""
    position = 0.0
    for k in range(d):
        position = multiply_add(at(x, row * d + k) - at(transform, k), at(transform, (axis + 2) * d + k), position)
    return position + at(transform, d + axis)


@inline
def _weights(position: float, taps: NDArray, stencil: tuple) -> tuple[int, Any]:
    """The first node that a position touches, and its weights on that node and the next ones."""
    node = np.floor(position)
    fraction, weights = position - node - 0.5, load_like(taps, 0, stencil)
    for power in range(1, len(stencil)):
        weights = multiply_add(weights, fraction, load_like(taps, power * len(stencil), stencil))
    return int(node), weights


@inline
def _guarded(
    x: NDArray,
    row: int,
    transform: NDArray,
    sizes: tuple,
    axis: int,
    guard: int,
    taps: NDArray,
    stencil: tuple,
) -> tuple[int, Any]:
    position, last = place(x, row, transform, axis, len(sizes)), float(sizes[axis] - len(stencil))
    position = position if position >= guard else 0.0
    return _weights(position if position < last + 1 - guard else last, taps, stencil)


@inline
def _add_row(lattice: NDArray, index: int, weights: Any, factor: float, stencil: tuple) -> None:
    store(lattice, index, multiply_add(weights, factor, load_like(lattice, index, stencil)))


@kernel
def spread(
    x: NDArray,
    w: NDArray,
    scale: float,
    transform: NDArray,
    sizes: tuple,
    guard: int,
    taps: NDArray,
    stencil: tuple,
    start: int,
    stop: int,
    lattice: NDArray,
) -> None:
    d, order = len(sizes), len(stencil)
    for row in range(start, stop):
        weight = abs(at(w, row)) * scale if len(w) else 1.0
        corner, last = _guarded(x, row, transform, sizes, d - 1, guard, taps, stencil)
        if d == 1:
            _add_row(lattice, corner, last, weight, stencil)
            continue
        node, middle = _guarded(x, row, transform, sizes, d - 2, guard, taps, stencil)
        corner, last = corner + node * sizes[d - 1], last * weight
        if d == 2:
            for j in range(order):
                _add_row(lattice, corner + j * sizes[d - 1], last, lane(middle, j), stencil)
            continue
        node, first = _guarded(x, row, transform, sizes, 0, guard, taps, stencil)
        for i in range(order):
            plane, weights = corner + (node + i) * sizes[d - 1] * sizes[d - 2], last * lane(first, i)
            for j in range(order):
                _add_row(lattice, plane + j * sizes[d - 1], weights, lane(middle, j), stencil)


@kernel
def fold(copies: NDArray, lattice: NDArray, carry: NDArray, start: int, stop: int) -> None:
    """Move the copies into the lattice, by Kahan's sum if there is a `carry`."""
    for copy in copies:
        for node in range(np.uint64(start), np.uint64(stop)):
            if len(carry):
                addend = copy[node] + carry[node]
                total = lattice[node] + addend
                lattice[node], carry[node], copy[node] = total, addend - (total - lattice[node]), 0.0
            else:
                lattice[node] += copy[node]


@inline
def _read_plane(lattice: NDArray, corner: int, stride: int, weights: Any, stencil: tuple) -> Any:
    total = load_like(lattice, corner, stencil) * lane(weights, 0)
    for j in range(1, len(stencil)):
        total = multiply_add(load_like(lattice, corner + j * stride, stencil), lane(weights, j), total)
    return total


@kernel
def gather(
    x: NDArray,
    transform: NDArray,
    sizes: tuple,
    taps: NDArray,
    stencil: tuple,
    value_lattice: NDArray,
    upper_lattice: NDArray,
    values: NDArray,
    uppers: NDArray,
    start: int,
    stop: int,
) -> None:
    d, order = len(sizes), len(stencil)
    for row in range(start, stop):
        inside = True
        for axis in range(d):
            position = place(x, row, transform, axis, d)
            inside &= (position >= 0) & (position < sizes[axis] - order + 1)
        if not inside:
            values[row], uppers[row] = 0.0, np.inf
            continue
        corner, last = _weights(place(x, row, transform, d - 1, d), taps, stencil)
        if d == 1:
            value, upper = (
                load_like(value_lattice, corner, stencil),
                load_like(upper_lattice, corner, stencil),
            )
        else:
            node, middle = _weights(place(x, row, transform, d - 2, d), taps, stencil)
            corner += node * sizes[d - 1]
            if d == 2:
                value = _read_plane(value_lattice, corner, sizes[d - 1], middle, stencil)
                upper = _read_plane(upper_lattice, corner, sizes[d - 1], middle, stencil)
            else:
                node, first = _weights(place(x, row, transform, 0, d), taps, stencil)
                value = upper = splat(last, 0)
                for i in range(order):
                    plane, weight = corner + (node + i) * sizes[d - 1] * sizes[d - 2], lane(first, i)
                    value = multiply_add(
                        _read_plane(value_lattice, plane, sizes[d - 1], middle, stencil), weight, value
                    )
                    upper = multiply_add(
                        _read_plane(upper_lattice, plane, sizes[d - 1], middle, stencil), weight, upper
                    )
        values[row], uppers[row] = sum_lanes(value * last), sum_lanes(upper * last)


@kernel
def band(lattice: NDArray, blocks: NDArray, matrix: NDArray, out: NDArray, start: int, stop: int) -> None:
    """Do the tasks `start` to `stop` of a banded product. A task is one block of the band on 64 columns."""
    width, outputs, lanes = lattice.shape[1], out.shape[1], GROUP_BYTES // 8
    spare = np.empty(4 * lanes)
    for task in range(start, stop):
        block, left = task % len(blocks), task // len(blocks) * 64
        first, last, offset = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        for column in range(left, min(left + 64, width), 4):
            c1, c2, c3 = min(column + 1, width - 1), min(column + 2, width - 1), min(column + 3, width - 1)
            for output in range(block * BAND, min((block + 1) * BAND, outputs), lanes):
                entry = offset * BAND + output % BAND
                s0 = s1 = s2 = s3 = splat(load_group(spare, 0), 0)
                for node in range(first, last):
                    entries = load_group(matrix, entry + (node - first) * BAND)
                    s0 = multiply_add(entries, at(lattice, node * width + column), s0)
                    s1 = multiply_add(entries, at(lattice, node * width + c1), s1)
                    s2 = multiply_add(entries, at(lattice, node * width + c2), s2)
                    s3 = multiply_add(entries, at(lattice, node * width + c3), s3)
                if output + lanes <= outputs:
                    store(out, column * outputs + output, s0)
                    store(out, c1 * outputs + output, s1)
                    store(out, c2 * outputs + output, s2)
                    store(out, c3 * outputs + output, s3)
                    continue
                store(spare, 0, s0)
                store(spare, lanes, s1)
                store(spare, 2 * lanes, s2)
                store(spare, 3 * lanes, s3)
                for row in range(min(4, width - column)):
                    for k in range(outputs - output):
                        out[column + row, output + k] = spare[row * lanes + k]


@kernel
def certify(
    values: NDArray,
    uppers: NDArray,
    tolerance: float,
    floor: float,
    shift: float,
    rows: NDArray,
    sign: float,
    sums: NDArray,
    shifts: NDArray,
    start: int,
    stop: int,
    failures: NDArray,
) -> int:
    count = 0
    for index in range(np.uint64(start), np.uint64(stop)):
        value = larger(values[index], 0.0)
        if abs(uppers[index] - value) <= tolerance * value + floor:
            row = np.uint64(rows[index]) if len(rows) else index
            total, error, shifts[row] = add_to_total(sums[row], 0.0, shifts[row], sign * value, shift)
            sums[row] = total + error
        else:
            failures[count] = index
            count += 1
    return count


@inline
def _cell(x: NDArray, row: int, transform: NDArray, sizes: tuple) -> int:
    cell = 0
    for axis in range(len(sizes)):
        position = larger(place(x, row, transform, axis, len(sizes)), 0.0)
        cell = cell * sizes[axis] + int(smaller(position, sizes[axis] - 1.0))
    return cell


@kernel
def find_cells(x: NDArray, transform: NDArray, sizes: tuple, cells: NDArray, start: int, stop: int) -> None:
    for row in range(start, stop):
        cells[np.uint64(row)] = _cell(x, row, transform, sizes)


@kernel
def weigh_cells(cells: NDArray, w: NDArray, scale: float, start: int, stop: int, masses: NDArray) -> None:
    for row in range(start, stop):
        masses[np.uint32(at(cells, row))] += larger(abs(at(w, row)) * scale, 1e-300) if len(w) else 1.0


@kernel
def select_cells(cells: NDArray, wanted: NDArray, start: int, stop: int, rows: NDArray) -> int:
    count = np.uint64(0)
    for row in range(start, stop):
        rows[count] = row
        count += np.uint64(at(wanted, at(cells, row)))
    return int(np.int64(count))
