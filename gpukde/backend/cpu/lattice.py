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
    bounded_loader,
    count_bits,
    floor,
    lane_of,
    larger,
    load_columns,
    load_group,
    load_like,
    load_square,
    loader,
    magnitude,
    multiply_add,
    on_stack,
    prefetch,
    put,
    smaller,
    splat,
    store,
    store_first,
    sum_lanes,
    where,
)

# A band reads from a copy with rows of this length. Rows a power of two apart would share a few lines of each cache.
PANEL = TILE + 8
_LANES = GROUP_BYTES // 8
_load_band = loader(lambda itemsize: BAND)
_load_some, _load_some_tile = bounded_loader(_LANES), bounded_loader(TILE)


@inline
def columns_of(x: NDArray, rows: NDArray, start: int, count: int, sizes: tuple, scratch: NDArray) -> tuple:
    """A tile of the rows from `start` on, or of those that `rows` lists from there, as a vector for each axis."""
    if count == TILE and not len(rows):
        return load_columns(x, start, sizes)
    d = len(sizes)
    for lane in range(TILE):
        row = start + smaller(lane, count - 1)
        if len(rows):
            prefetch(x, at(rows, smaller(row + TILE, len(rows) - 1)) * d)
            row = at(rows, row)
        store(scratch, lane * d, load_like(x, row * d, sizes))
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
    sieve: tuple | None,
    start: int,
    stop: int,
    lattice: NDArray,
    held: NDArray,
) -> int:
    """`sieve` is a mesh's transform and sizes, and a byte for each cell. Return how many rows it has `held` back."""
    d, order, spline, found = len(sizes), len(stencil), load_square(taps, stencil), 0
    corners, cells = on_stack(TILE, np.int32), on_stack(TILE, np.int32)
    places, masses, depths = on_stack(d * TILE, np.float64), on_stack(TILE, np.float64), on_stack(order, np.float64)
    # A stencil is so many planes of so many lines of nodes.
    planes, lines, stride = order if d == 3 else 1, order if d > 1 else 1, sizes[-1]
    for block in range(start, stop, TILE):
        count = smaller(TILE, stop - block)
        columns = columns_of(x, rows, block, count, sizes, places)
        store(masses, 0, splat(columns[0], 1))
        for row in range(count if len(w) else 0):
            put(masses, row, magnitude(at(w, at(rows, block + row) if len(rows) else block + row)) * scale)
        locate(columns, (transform, sizes, guard), order, corners, places)
        if sieve is not None:
            store(cells, 0, _cells(columns, sieve[0], sieve[1]))
        for row in range(count):
            # A short spline would wait for the next tile. Longer ones are only slowed by asking for it.
            if order < 8:
                prefetch(x, (block + row + 2 * TILE) * d)
            if sieve is not None:  # noqa: SIM102 - Numba prunes only a plain test for None
                if not at(sieve[2], at(cells, row)):
                    put(held, found, at(rows, block + row) if len(rows) else block + row)
                    found += 1
                    continue
            along = horner(spline, at(places, (d - 1) * TILE + row)) * at(masses, row)
            down = horner(spline, at(places, (d - 2) * TILE + row)) if d > 1 else splat(along, 1)
            store(depths, 0, horner(spline, at(places, row)) if d == 3 else splat(along, 1))
            for i in range(planes):
                corner, line = at(corners, row) + i * stride * sizes[d - 2], along * at(depths, i)
                for j in range(lines):
                    index = corner + j * stride
                    store(lattice, index, multiply_add(line, lane_of(down, j), load_like(lattice, index, stencil)))
    return found


@kernel
def move_copies(copies: NDArray, lattice: NDArray, carry: NDArray, start: int, stop: int) -> None:
    """Add the copies to the lattice by Kahan's sum, and clear them."""
    for copy in copies:
        for node in range(np.uint64(start), np.uint64(stop)):
            addend = copy[node] + carry[node]
            total = lattice[node] + addend
            lattice[node], carry[node], copy[node] = total, addend - (total - lattice[node]), 0.0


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
    corners, spline = on_stack(TILE, np.int32), load_square(taps, stencil)
    places, depths = on_stack(d * TILE, np.float64), on_stack(order, np.float64)
    for block in range(start, stop, TILE):
        count = smaller(TILE, stop - block)
        inside = locate(columns_of(x, rows, block, count, sizes, places), mesh, order, corners, places)
        for row in range(count):
            target, corner = at(rows, block + row) if len(rows) else block + row, at(corners, row)
            along = horner(spline, at(places, (d - 1) * TILE + row))
            down = horner(spline, at(places, larger(d - 2, 0) * TILE + row))
            if d == 3:
                store(depths, 0, horner(spline, at(places, row)))
            put(values, target, _read(value, corner, sizes, depths, down, along, stencil))
            put(uppers, target, _read(upper, corner, sizes, depths, down, along, stencil))
            if not inside >> row & 1:
                put(values, target, 0.0)
                put(uppers, target, np.inf)


@kernel
def band(
    lattice: NDArray,
    blocks: NDArray,
    matrix: NDArray,
    out: NDArray,
    panel: NDArray,
    masks: NDArray,
    start: int,
    stop: int,
) -> None:
    """Do the tasks `start` to `stop`. Each is a block of the band, on 64 columns.

    For each node of a block, `panel` has room for a copy of those, and `masks` for where they are not zero.
    """
    width, outputs = out.shape
    for task in range(start, stop):
        left = task // len(blocks)
        block, left = task - left * len(blocks), left * TILE
        top, count, used = at(blocks, 3 * block), smaller(TILE, width - left), 0
        nodes = at(blocks, 3 * block + 1) - top
        for node in range(nodes):
            index = (top + node) * width + left
            row = _load_some_tile(lattice, index, lattice.size - index)
            store(panel, node * PANEL, row)
            put(masks, node, ~(magnitude(row) <= 0))
            used |= at(masks, node)
        for output in range(block * BAND, smaller((block + 1) * BAND, outputs), _LANES):
            # A group of outputs reaches fewer nodes than its block does.
            entry, first, last = at(blocks, 3 * block + 2) * BAND + output - block * BAND, nodes, 0
            for node in range(nodes):
                if at(masks, node) and count_bits(magnitude(load_group(matrix, entry + node * BAND)) <= 0) < _LANES:
                    first, last = smaller(first, node), node + 1
            for column in range(0, count, 4):
                s0 = s1 = s2 = s3 = splat(load_group(panel, 0), 0)
                for node in range(first, last if used & 15 << column else 0):
                    if at(masks, node) & 15 << column:
                        entries, index = load_group(matrix, entry + node * BAND), node * PANEL + column
                        s0 = multiply_add(entries, at(panel, index), s0)
                        s1 = multiply_add(entries, at(panel, index + 1), s1)
                        s2 = multiply_add(entries, at(panel, index + 2), s2)
                        s3 = multiply_add(entries, at(panel, index + 3), s3)
                for k in range(column, smaller(column + 4, count)):
                    store_first(out, (left + k) * outputs + output, s0, outputs - output)
                    s0, s1, s2 = s1, s2, s3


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
    (tolerance, rounding, least, share, shift, signed), found = certificate, 0
    addends, excesses, lowest = on_stack(_LANES, np.float64), on_stack(_LANES, np.float64), -np.inf if signed else 0.0
    for block in range(start, stop, _LANES):
        count = smaller(_LANES, stop - block)
        value = _load_some(values, block, count)
        whole = value if signed else larger(value, 0)
        value, excess = whole - _load_some(own, block, count) if len(own) else whole, splat(whole, -np.inf)
        if len(uppers):
            upper = _load_some(uppers, block, count)
            excess = upper if signed else magnitude(upper - whole) + rounding * whole - tolerance * value
        addend = sign * larger(lowest, value)
        # Most values pass, and are the first to go into their totals.
        if (count == _LANES) & (len(rows) + len(failed) == 0):
            totals = load_group(sums, block)
            if count_bits((excess <= least) & (magnitude(totals) <= 0)) == _LANES:
                store(sums, block, totals + addend)
                store(shifts, block, splat(totals, shift))
                continue
        store(addends, 0, addend)
        store(excesses, 0, excess)
        for index in range(block, block + count):
            row, over = at(rows, index) if len(rows) else index, at(excesses, index - block)
            total, own_shift = at(sums, row), at(shifts, row)
            if (over > least) & (share > 0) & (total != 0):
                over -= share * magnitude(total) * (1.0 if shift == own_shift else np.exp2(shift - own_shift))
            if over <= least and not (len(failed) and at(failed, index)):
                total, error, own_shift = add_to_total(total, 0.0, own_shift, at(addends, index - block), shift)
                put(sums, row, total + error)
                put(shifts, row, own_shift)
            else:
                put(failures, found, index)
                found += 1
                if len(failed):
                    put(failed, index, 1)
    return found


@kernel
def find_cells(x: NDArray, transform: NDArray, sizes: tuple, cells: NDArray, start: int, stop: int) -> None:
    scratch = on_stack(len(sizes) * TILE, np.float64)
    for block in range(start, stop, TILE):
        count = smaller(TILE, stop - block)
        store_first(
            cells, block, _cells(columns_of(x, cells[:0], block, count, sizes, scratch), transform, sizes), count
        )


@kernel
def weigh_cells(cells: NDArray, w: NDArray, scale: float, start: int, stop: int, masses: NDArray) -> None:
    for row in range(start, stop):
        mass = larger(magnitude(at(w, row)) * scale, 1e-300) if len(w) else 1.0
        put(masses, at(cells, row), at(masses, at(cells, row)) + mass)


@kernel
def select_cells(cells: NDArray, wanted: NDArray, start: int, stop: int, rows: NDArray) -> int:
    count = 0
    for row in range(start, stop):
        put(rows, count, row)
        count += at(wanted, at(cells, row))
    return count
