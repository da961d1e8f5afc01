"""Small computations that run on the host for every back end: probes, band matrices, images and products of logs."""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND, LATTICE_SHIFT, NEIGHBOURS, TILE
from gpukde.backend.cpu.exponentials import exp2
from gpukde.backend.cpu.jit import kernel
from gpukde.backend.cpu.profiles import horner
from gpukde.backend.cpu.vectors import (
    at,
    count_bits,
    larger,
    load_tile,
    loader,
    magnitude,
    multiply_add,
    on_stack,
    put,
    smaller,
    smallest_lane,
    splat,
    store,
    store_first,
    sum_lanes,
    where,
)

_load_band = loader(lambda itemsize: BAND)
_HALF_LOG2_E = math.log2(math.e) / 2


@kernel
def probe(points: NDArray, locations: NDArray, margin: float, out: NDArray) -> None:
    """Compare `points`, as (d, a multiple of 8 tiles), with rows of `locations`. Lengths are in bandwidths.

    The rows of `out` get the fields of a `Nearness`.
    """
    d, n = points.shape
    squares, m = on_stack(n, np.float64), len(locations)
    for row in range(m):
        total = splat(load_tile(points, 0), 0)
        least = least_of_few = splat(total, np.inf)
        for start in range(0, n, TILE):
            square = splat(total, 0)
            for k in range(d):
                gap = load_tile(points, k * n + start) - at(locations, row * d + k)
                square = multiply_add(gap, gap, square)
            store(squares, start, square)
            least, total = smaller(square, least), total + exp2(square * -_HALF_LOG2_E)
            if 8 * start < n:
                least_of_few = least
        nearest, nearest_of_few, count, count_of_few = smallest_lane(least), smallest_lane(least_of_few), 0, 0
        for start in range(0, n, TILE):
            count += count_bits(load_tile(squares, start) <= nearest + margin)
            if 8 * start < n:
                count_of_few += count_bits(load_tile(squares, start) <= nearest_of_few + margin)
        farther = nearest
        for _ in range(NEIGHBOURS - 1):
            least = splat(total, np.inf)
            for start in range(0, n, TILE):
                square = load_tile(squares, start)
                least = where(farther < square, smaller(square, least), least)
            farther = smallest_lane(least)
        put(out, row, nearest)
        put(out, m + row, count)
        put(out, 2 * m + row, count_of_few)
        put(out, 3 * m + row, sum_lanes(total))
        put(out, 4 * m + row, farther)


@kernel
def fill_bands(
    positions: NDArray,
    blocks: NDArray,
    size: int,
    step: float,
    reach: float,
    valid: float,
    edge: float,
    sharpened: NDArray,
    odd: bool,
    envelope: NDArray,
    weight: NDArray,
    blur: float,
    values: NDArray,
    uppers: NDArray,
    start: int,
    stop: int,
) -> None:
    """Fill blocks of the two matrices from a lattice's `size` nodes on one axis to `positions`, given in nodes.

    A row of `blocks` is that of a `Band`, and then the guard. From `step` to `blur` is a `BandFormula`.
    """
    for block in range(start, stop):
        first, last = at(blocks, 4 * block), at(blocks, 4 * block + 1)
        offset, guard = at(blocks, 4 * block + 2), at(blocks, 4 * block + 3)
        here = _load_band(positions, block * BAND)
        for node in range(first, last):
            guarding = (guard > 0) & ((node < guard) | (node >= size - guard))
            if guarding:
                t = larger(here - edge if node < guard else (size - 1 - edge) - here, 0) * step
            else:
                t = magnitude(here - node) * step
            near = t <= reach
            t = smaller(t, reach)
            gaussian = where(near, exp2(multiply_add(t * t, -_HALF_LOG2_E, LATTICE_SHIFT)), 0)
            value, error = splat(t, 0), splat(t, 1.01)
            if not guarding:
                value = horner(sharpened, t * t)
                if odd:
                    value *= where(here < node, t, 0 - t)
                error = horner(envelope, t * t) + (t + 1) * blur + (t * t + 16) * 2.0**-51
                value, error = where(t <= valid, value, 0), where(t <= valid, error, 1.01)
            store(values, (offset + node - first) * BAND, value * gaussian)
            store(uppers, (offset + node - first) * BAND, (magnitude(value) + error) * horner(weight, t * t) * gaussian)


@kernel
def max_plus(matrix: NDArray, values: NDArray, out: NDArray) -> None:
    """out[i, k] = max(matrix[i, j] + values[j, k]) over j: the largest term of a product, in logs.

    A tile's worth of memory must follow `values`.
    """
    count, width = values.shape
    for left in range(0, width, TILE):
        for i in range(len(out)):
            largest = splat(load_tile(values, left), -np.inf)
            for j in range(count):
                largest = larger(load_tile(values, j * width + left) + at(matrix, i * count + j), largest)
            store_first(out, i * width + left, largest, width - left)


@kernel
def near_images(
    x: NDArray, rows: NDArray, image: NDArray, joined: bool, room: NDArray, start: int, stop: int, found: NDArray
) -> int:
    """List those of `rows`, or of all rows, whose image is at a squared distance under its `room` from a box.

    `image` stacks each axis's sign, offset, low end, high end and scale. Unless `joined`, the farthest axis counts.
    """
    count = 0
    for index in range(start, stop):
        row = at(rows, index) if len(rows) else index
        squares = 0.0
        for k in range(x.shape[1]):
            y = image[0, k] * at(x, row * x.shape[1] + k) + image[1, k]
            gap = larger(larger(y - image[3, k], image[2, k] - y), 0.0) * image[4, k]
            squares = squares + gap * gap if joined else larger(squares, gap * gap)
        put(found, count, row)
        count += squares < at(room, row)
    return count
