"""The CPU kernel that sums Gaussians on bricks of a grid. kernels_cuda/bricks.cu is its twin.

A term is a product of one factor for each axis, so a tile adds to a brick by a small matrix product: its rows are the
nodes on the first axis, and its columns those on the others. A box is bounded at every node by such a product too.
A *part* of a brick is four rows of as many columns as registers hold.
"""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BRICK, LATTICE_SHIFT, SIDE, TILE
from gpukde.backend.cpu.exponentials import exp2
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.lowering import GROUP_BYTES
from gpukde.backend.cpu.vectors import at, larger, load_group, loader, lowest_bit, multiply_add, put, splat, store

_load_side = loader(lambda itemsize: SIDE)
_LANES = GROUP_BYTES // 8
# A point's row of factors has room for the nodes on all axes, and then for the products of two axes.
_NODES, _ROW = 48, 48 + SIDE * SIDE
# Points whose factors share the first cache with the brick.
_RUN = 32
# Where a brick keeps its sums, what they have spent of their tolerance, its nodes' coordinates, and the factors.
_SUMS, _SPENT, _HIGH, _LOW, _FACTORS = 0, BRICK, 2 * BRICK, 2 * BRICK + _NODES, 2 * BRICK + 2 * _NODES
_END = _FACTORS + _RUN * _ROW


@inline
def _push(keys: NDArray, items: NDArray, place: int, key: float, item: int) -> None:
    """Put an item into a heap that has the least key first, at an empty `place` or above it."""
    while place > 1 and key < at(keys, place >> 1):
        put(keys, place, at(keys, place >> 1))
        put(items, place, at(items, place >> 1))
        place >>= 1
    put(keys, place, key)
    put(items, place, item)


@inline
def _pop(keys: NDArray, items: NDArray, size: int) -> int:
    item, place = at(items, 1), 1
    while 2 * place < size:
        child = 2 * place + (at(keys, 2 * place + 1) < at(keys, 2 * place))
        put(keys, place, at(keys, child))
        put(items, place, at(items, child))
        place = child
    _push(keys, items, place, at(keys, size), at(items, size))
    return item


@inline
def _multiply_axes(brick: NDArray, row: int) -> None:
    last = _load_side(brick, row + 2 * SIDE)
    for j in range(SIDE):
        store(brick, row + _NODES + j * SIDE, last * at(brick, row + SIDE + j))


@inline
def _corner(part: int, d: int) -> tuple[int, int, int, int]:
    """Where a part's first factors are for its rows and its columns, its first node, and the nodes in a row."""
    width = SIDE * SIDE if d == 3 else 32
    across = part * _LANES
    row, column = across // width * 4, across % width
    return row, (_NODES if d == 3 else 16) + column, row * width + column, width


@inline
def _prune(
    brick: NDArray, boxes: NDArray, node: int, columns: NDArray, parts: int, tolerance: float, times: float
) -> int:
    """Charge a box to those `parts` that could afford it so many `times` at every node, and return the others."""
    d = boxes.shape[1] // 2
    base, left = node * (2 * d + 1), parts
    for slot in range(len(columns)):
        y, k = _load_side(brick, _HIGH + slot * SIDE), at(columns, slot)
        gap = larger(larger(y - at(boxes, base + d + k), at(boxes, base + k) - y), 0)
        top = LATTICE_SHIFT + (at(boxes, base + 2 * d) + 0.01 if k == at(columns, 0) else 0.0)
        store(brick, _FACTORS + slot * SIDE, exp2(top - gap * gap))
    if d == 3:
        _multiply_axes(brick, _FACTORS)
    while left:
        part, left = lowest_bit(left), left & left - 1
        row, column, first, width = _corner(part, d)
        across, fails = load_group(brick, _FACTORS + column), 0
        for i in range(4):
            spent = load_group(brick, _SPENT + first + i * width)
            spent = multiply_add(across, at(brick, _FACTORS + row + i) * times, spent)
            fails |= load_group(brick, _SUMS + first + i * width) * tolerance < spent
        if not fails:
            parts ^= 1 << part
            for i in range(4):
                place = _SPENT + first + i * width
                store(brick, place, multiply_add(across, at(brick, _FACTORS + row + i), load_group(brick, place)))
    return parts


@inline
def _add_run(brick: NDArray, exact: NDArray, low: NDArray, tile: int, run: int, columns: NDArray, parts: int) -> None:
    d = exact.shape[1] - 2
    base = tile * (d + 2) * TILE + run
    for slot in range(len(columns)):
        y, k = _load_side(brick, _HIGH + slot * SIDE), at(columns, slot)
        for point in range(_RUN):
            gap = y - at(exact, base + k * TILE + point)
            if len(low):
                gap += _load_side(brick, _LOW + slot * SIDE) - at(low, (tile * d + k) * TILE + run + point)
            if k == at(columns, 0):
                factors = exp2(at(exact, base + d * TILE + point) + LATTICE_SHIFT - gap * gap)
                factors *= at(exact, base + (d + 1) * TILE + point)
            else:
                factors = exp2(LATTICE_SHIFT - gap * gap)
            store(brick, _FACTORS + point * _ROW + slot * SIDE, factors)
    for point in range(_RUN if d == 3 else 0):
        _multiply_axes(brick, _FACTORS + point * _ROW)
    while parts:
        part, parts = lowest_bit(parts), parts & parts - 1
        row, column, first, width = _corner(part, d)
        s0 = s1 = s2 = s3 = splat(load_group(brick, 0), 0)
        for factors_row in range(_FACTORS, _END, _ROW):
            across = load_group(brick, factors_row + column)
            s0 = multiply_add(across, at(brick, factors_row + row), s0)
            s1 = multiply_add(across, at(brick, factors_row + row + 1), s1)
            s2 = multiply_add(across, at(brick, factors_row + row + 2), s2)
            s3 = multiply_add(across, at(brick, factors_row + row + 3), s3)
        store(brick, first, load_group(brick, first) + s0)
        store(brick, first + width, load_group(brick, first + width) + s1)
        store(brick, first + 2 * width, load_group(brick, first + 2 * width) + s2)
        store(brick, first + 3 * width, load_group(brick, first + 3 * width) + s3)


@kernel
def sum_bricks(
    tiles: tuple, boxes: NDArray, layout: NDArray, tolerance: float, floor: float, sums: NDArray, start: int, stop: int
) -> None:
    """Add to the `sums` in the bricks `start` to `stop`, which are numbered in C order."""
    exact, low, axes, axes_low = tiles
    d, span = axes.shape[1], len(boxes) - len(exact)
    memory = np.empty(_END + SIDE)
    brick = memory[-np.int64(memory.ctypes.data) % 64 // 8 :]
    keys, items = np.empty(len(exact) + 4), np.empty(len(exact) + 4, np.int64)
    columns, rows, middle = np.empty(3 if d == 3 else 6, np.int64), np.empty(BRICK, np.int64), np.empty(d)
    for index in range(start, stop):
        # Axis by axis from the last, write out the nodes' coordinates, and their rows in the sums or a negative one.
        rest, slot, count, stride, rows[0] = index, len(columns) * SIDE, 1, 1, 0
        for axis in range(d - 1, -1, -1):
            size, k, side = layout[0, axis], layout[1, axis], layout[2, axis]
            bricks = (size + side - 1) // side
            corner, rest, slot = rest % bricks * side, rest // bricks, slot - side
            for i in range(side - 1, -1, -1):
                place = (corner // TILE * d + k) * TILE + corner % TILE + i
                put(brick, _HIGH + slot + i, at(axes, place))
                put(brick, _LOW + slot + i, at(axes_low, place) if len(low) else 0.0)
                columns[(slot + i) // SIDE] = k
                for j in range(count):
                    put(rows, i * count + j, at(rows, j) + ((corner + i) * stride if corner + i < size else -len(sums)))
            middle[k] = brick[_HIGH + slot + side // 2]
            count, stride = count * side, stride * size
        size = 0
        for node in range(BRICK):
            wanted = at(rows, node) >= 0 and at(sums, at(rows, node)) >= 0
            put(brick, _SUMS + node, 0.0)
            put(brick, _SPENT + node, -floor if wanted else -np.inf)
            size |= wanted
        # An item is a box, above a bit for each part that still needs it. The box that adds the most comes first.
        items[1] = (1 << 16) + (1 << BRICK // 4 // _LANES) - 1
        while size:
            item, size = _pop(keys, items, size), size - 1
            node = item >> 16
            # A box leaves room for those that are waiting, or the first few would spend all that there is.
            parts = _prune(brick, boxes, node, columns, item & 0xFFFF, tolerance, 4.0 + size / 4)
            if parts and node >= span:
                for run in range(0, TILE, _RUN):
                    _add_run(brick, exact, low, node - span, run, columns, parts)
            elif parts:
                fan = 4 if 2 * node < span else 2
                for child in range(fan * node, min(fan * node + fan, len(boxes))):
                    key = -at(boxes, child * (2 * d + 1) + 2 * d)
                    if key < np.inf:
                        for k in range(d):
                            y, place = at(middle, k), child * (2 * d + 1) + k
                            gap = larger(larger(y - at(boxes, place + d), at(boxes, place) - y), 0.0)
                            key += gap * gap
                        size += 1
                        _push(keys, items, size, key, child << 16 | parts)
        for node in range(BRICK):
            if at(brick, _SPENT + node) > -np.inf:
                put(sums, at(rows, node), at(sums, at(rows, node)) + at(brick, _SUMS + node))
