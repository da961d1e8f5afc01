"""CPU kernels of the lattice method.

A `stencil` is a tuple of `order` zeros and a mesh's `sizes` a tuple of d, so each is compiled for its length.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND, TILE
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.lowering import GROUP_BYTES
from gpukde.backend.cpu.profiles import horner
from gpukde.backend.cpu.rows import add_to_total
from gpukde.backend.cpu.vectors import (
    at,
    floor,
    lane_of,
    larger,
    load_columns,
    load_group,
    load_like,
    load_square,
    load_tile,
    loader,
    lowest_bit,
    magnitude,
    multiply_add,
    prefetch,
    put,
    smaller,
    splat,
    store,
    sum_lanes,
    where,
)

# Up to this order, weights are worked out where they are used. Longer ones would not stay in registers.
_IN_REGISTERS = 8
# A band reads from a copy with rows of this length. Rows a power of two apart would share a few lines of each cache.
_PANEL = TILE + 8
_load_band = loader(lambda itemsize: BAND)


@inline
def columns_of(x: NDArray, rows: NDArray, start: int, count: int, sizes: tuple, scratch: NDArray) -> tuple:
    """A tile of the rows from `start` on, or of those that `rows` lists from there, as a vector for each axis."""
    if count == TILE and not len(rows):
        return load_columns(x, start, sizes)
    d = len(sizes)
    for lane in range(TILE):
        row = start + min(lane, count - 1)
        if row + TILE < len(rows):
            prefetch(x, at(rows, row + TILE) * d)
        row = at(rows, row) if len(rows) else row
        for k in range(d):
            put(scratch, lane * d + k, at(x, row * d + k))
    return load_columns(scratch, 0, sizes)


@inline
def _place(columns: tuple, transform: NDArray, axis: int) -> Any:
    """The positions on one axis of a mesh."""
    d = len(columns)
    position = (columns[0] - at(transform, 0)) * at(transform, (axis + 2) * d)
    for k in range(1, d):
        position = multiply_add(columns[k] - at(transform, k), at(transform, (axis + 2) * d + k), position)
    return position + at(transform, d + axis)


@inline
def locate(columns: tuple, mesh: tuple, order: int, corners: NDArray, places: NDArray) -> int:
    """Write a tile's first nodes, and its (d, TILE) places in their cells. Return the lanes inside the guards."""
    transform, sizes, guard = mesh
    corner, inside = splat(columns[0], 0), -1
    for axis in range(len(sizes)):
        position, last = _place(columns, transform, axis), sizes[axis] - order
        above, below = guard <= position, position < last + 1 - guard
        position = where(above, where(below, position, last), 0)
        store(places, axis * TILE, position - floor(position) - 0.5)
        corner, inside = multiply_add(corner, sizes[axis], floor(position)), inside & above & below
    store(corners, 0, corner)
    return inside


@inline
def _cells(columns: tuple, transform: NDArray, sizes: tuple) -> Any:
    cell = splat(columns[0], 0)
    for axis in range(len(sizes)):
        position = smaller(larger(_place(columns, transform, axis), 0), sizes[axis] - 1)
        cell = multiply_add(cell, sizes[axis], floor(position))
    return cell


@inline
def _weigh_ahead(spline: tuple, places: NDArray, weights: NDArray) -> None:
    for index in range(len(places) if len(spline) > _IN_REGISTERS else 0):
        store(weights, index * len(spline), horner(spline, at(places, index)))


@inline
def _weights(spline: tuple, places: NDArray, weights: NDArray, axis: int, row: int) -> Any:
    """A row's weights on one axis."""
    if len(spline) > _IN_REGISTERS:
        return load_like(weights, (axis * TILE + row) * len(spline), spline)
    return horner(spline, at(places, axis * TILE + row))


@inline
def _add_plane(lattice: NDArray, corner: int, stride: int, down: Any, along: Any, stencil: tuple) -> None:
    for j in range(len(stencil)):
        index = corner + j * stride
        store(lattice, index, multiply_add(along, lane_of(down, j), load_like(lattice, index, stencil)))


@kernel
def spread(
    x: NDArray,
    w: NDArray,
    rows: NDArray,
    scale: float,
    transform: NDArray,
    sizes: tuple,
    guard: int,
    taps: NDArray,
    stencil: tuple,
    sieve: tuple,
    start: int,
    stop: int,
    lattice: NDArray,
    held: NDArray,
) -> int:
    """`sieve` is a mesh's transform and sizes, and bytes if it is in use. Return how many rows it has `held` back."""
    d, order, mesh = len(sizes), len(stencil), (transform, sizes, guard)
    (cell_transform, cell_sizes, wanted), cells, found = sieve, np.empty(TILE, np.int32), 0
    corners, places, spline = np.empty(TILE, np.int32), np.empty(d * TILE), load_square(taps, stencil)
    weights, depths, masses = np.empty(d * TILE * order), np.empty(order), np.ones(TILE)
    for block in range(start, stop, TILE):
        count = min(TILE, stop - block)
        columns = columns_of(x, rows, block, count, sizes, places)
        for row in range(count if len(w) else 0):
            put(masses, row, abs(at(w, at(rows, block + row) if len(rows) else block + row)) * scale)
        locate(columns, mesh, order, corners, places)
        _weigh_ahead(spline, places, weights)
        # A bit for each row that is still to be spread.
        left = ~(-2 << count - 1)
        if len(wanted):
            store(cells, 0, _cells(columns, cell_transform, cell_sizes))
            passed = 0
            for row in range(TILE):
                passed |= (1 if at(wanted, at(cells, row)) else 0) << row
            left, others = left & passed, left & ~passed
            while others:
                row, others = block + lowest_bit(others), others & others - 1
                put(held, found, at(rows, row) if len(rows) else row)
                found += 1
        while left:
            row, left = lowest_bit(left), left & left - 1
            # The next tile arrives while this one is spread.
            prefetch(x, (block + row + 2 * TILE) * d)
            corner, along = at(corners, row), _weights(spline, places, weights, d - 1, row) * at(masses, row)
            if d == 1:
                store(lattice, corner, load_like(lattice, corner, stencil) + along)
                continue
            down, stride = _weights(spline, places, weights, d - 2, row), sizes[d - 1]
            if d == 2:
                _add_plane(lattice, corner, stride, down, along, stencil)
                continue
            store(depths, 0, _weights(spline, places, weights, 0, row))
            for i in range(order):
                _add_plane(lattice, corner + i * stride * sizes[d - 2], stride, down, along * at(depths, i), stencil)
    return found


@kernel
def add_copies(copies: NDArray, lattice: NDArray, carry: NDArray, start: int, stop: int) -> None:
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
def _read_plane(lattice: NDArray, corner: int, stride: int, down: Any, stencil: tuple) -> Any:
    total = load_like(lattice, corner, stencil) * lane_of(down, 0)
    for j in range(1, len(stencil)):
        total = multiply_add(load_like(lattice, corner + j * stride, stencil), lane_of(down, j), total)
    return total


@inline
def _read(lattice: NDArray, corner: int, sizes: tuple, depths: NDArray, down: Any, along: Any, stencil: tuple) -> float:
    d = len(sizes)
    if d == 1:
        total = load_like(lattice, corner, stencil)
    elif d == 2:
        total = _read_plane(lattice, corner, sizes[d - 1], down, stencil)
    else:
        total = splat(along, 0)
        for i in range(len(stencil)):
            sums = _read_plane(lattice, corner + i * sizes[d - 1] * sizes[d - 2], sizes[d - 1], down, stencil)
            total = multiply_add(sums, at(depths, i), total)
    return sum_lanes(total * along)


@kernel
def gather(
    x: NDArray,
    rows: NDArray,
    transform: NDArray,
    sizes: tuple,
    taps: NDArray,
    stencil: tuple,
    value: NDArray,
    upper: NDArray,
    values: NDArray,
    uppers: NDArray,
    start: int,
    stop: int,
) -> None:
    d, order, mesh = len(sizes), len(stencil), (transform, sizes, np.int64(0))
    corners, places, spline = np.empty(TILE, np.int32), np.empty(d * TILE), load_square(taps, stencil)
    weights, depths = np.empty(d * TILE * order), np.empty(order)
    for block in range(start, stop, TILE):
        count = min(TILE, stop - block)
        inside = locate(columns_of(x, rows, block, count, sizes, places), mesh, order, corners, places)
        _weigh_ahead(spline, places, weights)
        for row in range(count):
            target, corner = at(rows, block + row) if len(rows) else block + row, at(corners, row)
            along = _weights(spline, places, weights, d - 1, row)
            down = _weights(spline, places, weights, max(d - 2, 0), row)
            if d == 3:
                store(depths, 0, _weights(spline, places, weights, 0, row))
            put(values, target, _read(value, corner, sizes, depths, down, along, stencil))
            put(uppers, target, _read(upper, corner, sizes, depths, down, along, stencil))
            if not inside >> row & 1:
                values[target], uppers[target] = 0.0, np.inf


@inline
def _four_sums(
    matrix: NDArray, entry: int, panel: NDArray, masks: NDArray, column: int, first: int, last: int
) -> tuple:
    """A group of a band's outputs, from four columns of a panel. `masks` say where its rows are not empty."""
    s0 = s1 = s2 = s3 = splat(load_group(panel, 0), 0)
    for node in range(first, last):
        if at(masks, node) & 15 << column:
            entries, index = load_group(matrix, entry + node * BAND), node * _PANEL + column
            s0 = multiply_add(entries, at(panel, index), s0)
            s1 = multiply_add(entries, at(panel, index + 1), s1)
            s2 = multiply_add(entries, at(panel, index + 2), s2)
            s3 = multiply_add(entries, at(panel, index + 3), s3)
    return s0, s1, s2, s3


@inline
def _is_idle(matrix: NDArray, entry: int, masks: NDArray, node: int) -> bool:
    return at(masks, node) == 0 or sum_lanes(magnitude(load_group(matrix, entry + node * BAND))) == 0


@kernel
def band(lattice: NDArray, blocks: NDArray, matrix: NDArray, longest: int, out: NDArray, start: int, stop: int) -> None:
    """Do the tasks `start` to `stop`. Each is a block of the band, of up to `longest` nodes, on 64 columns."""
    (width, outputs), lanes = out.shape, GROUP_BYTES // 8
    panel, masks, spare = np.empty((longest + 1) * _PANEL), np.empty(longest, np.int64), np.empty(4 * lanes)
    for task in range(start, stop):
        block, left = task % len(blocks), task // len(blocks) * TILE
        top, count, used = at(blocks, 3 * block), min(TILE, width - left), 0
        nodes = at(blocks, 3 * block + 1) - top
        for node in range(nodes):
            index = (top + node) * width + left
            if index + TILE <= lattice.size:
                row = load_tile(lattice, index)
            else:
                for k in range(count):
                    put(panel, node * _PANEL + k, at(lattice, index + k))
                row = load_tile(panel, node * _PANEL)
            store(panel, node * _PANEL, row)
            put(masks, node, ~(magnitude(row) <= 0))
            used |= at(masks, node)
        for output in range(block * BAND, min((block + 1) * BAND, outputs), lanes):
            # A group reaches fewer nodes than its block does.
            entry, first, last = at(blocks, 3 * block + 2) * BAND + output % BAND, 0, nodes
            while first < last and _is_idle(matrix, entry, masks, first):
                first += 1
            while first < last and _is_idle(matrix, entry, masks, last - 1):
                last -= 1
            for column in range(0, count, 4):
                sums = _four_sums(matrix, entry, panel, masks, column, first, last if used & 15 << column else 0)
                for k in range(4):
                    store(spare, k * lanes, sums[k])
                for k in range(min(4, count - column)):
                    index = (left + column + k) * outputs + output
                    if output + lanes <= outputs:
                        store(out, index, load_group(spare, k * lanes))
                        continue
                    for lane in range(outputs - output):
                        put(out, index + lane, at(spare, k * lanes + lane))


@kernel
def band_of_column(lattice: NDArray, blocks: NDArray, matrix: NDArray, out: NDArray, start: int, stop: int) -> None:
    """The same for a single column. A task is a block, and `out` has room for all of the last one."""
    for block in range(start, stop):
        first, entry = at(blocks, 3 * block), at(blocks, 3 * block + 2)
        total = splat(_load_band(out, block * BAND), 0)
        for node in range(at(blocks, 3 * block + 1) - first):
            total = multiply_add(_load_band(matrix, (entry + node) * BAND), at(lattice, first + node), total)
        store(out, block * BAND, total)


@kernel
def certify(
    values: NDArray,
    uppers: NDArray,
    certificate: tuple,
    own: NDArray,
    failed: NDArray,
    rows: NDArray,
    sign: float,
    sums: NDArray,
    shifts: NDArray,
    start: int,
    stop: int,
    failures: NDArray,
) -> int:
    (tolerance, rounding, least, share, shift, signed), count = certificate, 0
    for index in range(np.uint64(start), np.uint64(stop)):
        row = np.uint64(rows[index]) if len(rows) else index
        whole = values[index] if signed else larger(values[index], 0.0)
        value, excess = whole - own[index] if len(own) else whole, -np.inf
        if len(uppers):
            excess = uppers[index] if signed else abs(uppers[index] - whole) + rounding * whole - tolerance * value
        if excess > least and share > 0 and sums[row] != 0:
            excess -= share * abs(sums[row]) * (1.0 if shift == shifts[row] else np.exp2(shift - shifts[row]))
        if excess <= least and not (len(failed) and failed[index]):
            value = sign * (value if signed else larger(value, 0.0))
            total, error, shifts[row] = add_to_total(sums[row], 0.0, shifts[row], value, shift)
            sums[row] = total + error
        else:
            failures[count] = index
            count += 1
            if len(failed):
                failed[index] = 1
    return count


@kernel
def find_cells(x: NDArray, transform: NDArray, sizes: tuple, cells: NDArray, start: int, stop: int) -> None:
    scratch, found = np.empty(len(sizes) * TILE), np.empty(TILE, np.int32)
    for block in range(start, stop, TILE):
        count = min(TILE, stop - block)
        store(found, 0, _cells(columns_of(x, found[:0], block, count, sizes, scratch), transform, sizes))
        for row in range(count):
            put(cells, block + row, at(found, row))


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
