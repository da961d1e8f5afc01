"""CPU kernels that sort rows into strips, and keep running moments along those. `strips.py` sums over them."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.vectors import (
    at,
    larger,
    loader,
    multiply_add,
    prefetch,
    put,
    smaller,
    splat,
    store,
)
from gpukde.backend.strips import LIGHTEST_DOUBLE, LIGHTEST_SINGLE, MOMENT_LANES

load_moments = loader(lambda itemsize: MOMENT_LANES)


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
    singles: NDArray,
    start: int,
    stop: int,
) -> None:
    """Sources also get `singles`, and are measured from the middle of their blocks."""
    d, length = len(sizes), columns.shape[1]
    for index in range(start, stop):
        row = at(order, index)
        prefetch(x, at(order, min(index + 16, stop - 1)) * d)
        for axis in range(d):
            position = 2 * _position(x, row, transform, sizes, axis)
            if len(singles):
                position -= int(position) | 1
                put(singles, axis * length + index, position)
            put(columns, axis * length + index, position)
        if len(singles):
            weight = abs(at(w, row)) * scale if len(w) else 1.0
            put(columns, d * length + index, larger(weight, LIGHTEST_DOUBLE))
            put(singles, d * length + index, larger(weight, LIGHTEST_SINGLE))


@kernel
def strip_moments(
    columns: NDArray, sizes: tuple, ends: NDArray, strips: NDArray, picks: NDArray, out: NDArray, start: int, stop: int
) -> None:
    """`picks` is (factors, d + 2, moments): a 1 where a moment's factor is that entry of (1, x, |x|^2)."""
    d, length, width = len(sizes), columns.shape[1], out.shape[1]
    entries = np.empty(d + 1)
    for task in range(start * width // MOMENT_LANES, stop * width // MOMENT_LANES):
        strip, lane = divmod(task * MOMENT_LANES, width)
        total, index = splat(load_moments(picks, 0), 0), at(ends, at(strips, strip))
        for cell in range(at(strips, strip), at(strips, strip + 1)):
            while index < at(ends, cell):
                square = 0.0
                for axis in range(d):
                    offset = at(columns, axis * length + index)
                    put(entries, axis, offset)
                    square += offset * offset
                put(entries, d, square)
                term = splat(total, at(columns, d * length + index))
                for factor in range(len(picks)):
                    first = factor * (d + 2) * width + lane
                    picked = load_moments(picks, first)
                    for k in range(d + 1):
                        picked = multiply_add(load_moments(picks, first + (k + 1) * width), at(entries, k), picked)
                    term *= picked
                total += term
                index += 1
            store(out, cell * width + lane, total)
