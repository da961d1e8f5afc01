"""CPU kernels that pack rows into tiles. `gpukde.backend.records` describes the layouts."""

import math

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import DECAY, FULL_AXES, RADIUS, SPREAD, TILE, TOP
from gpukde.backend.cpu.exponentials import exp2
from gpukde.backend.cpu.jit import kernel
from gpukde.backend.cpu.rows import two_sum
from gpukde.backend.cpu.vectors import (
    at,
    largest_lane,
    load_tile,
    multiply_add,
    prefetch,
    product_error,
    put,
    smallest_lane,
    splat,
    store,
    sum_lanes,
    where,
)


@kernel
def whiten(
    x: NDArray,
    w: NDArray,
    order: NDArray,
    origin: NDArray,
    matrix: NDArray,
    weight_exponent: int,
    gains: NDArray,
    exact: NDArray,
    low: NDArray,
    first: int,
    last: int,
) -> None:
    """Fill tiles with matrix (x - origin), worked out in twice float64's precision."""
    n, d = x.shape
    diagonal = matrix.shape[1] == 1
    centred = np.empty((2, d, TILE))
    for tile in range(first, last):
        for lane in range(TILE):
            position = min(tile * TILE + lane, n - 1)
            row = at(order, position) if len(order) else position
            if position + TILE < len(order):
                prefetch(x, at(order, position + TILE) * d)
            for k in range(d):
                put(centred, k * TILE + lane, at(x, row * d + k))
            if exact.shape[1] > d:
                mantissa, exponent = math.frexp(abs(at(w, row))) if len(w) else (0.5, 1)
                if len(gains):
                    whole = math.floor(at(gains, position))
                    mantissa, carried = math.frexp(mantissa * np.exp2(at(gains, position) - whole))
                    exponent += whole + carried
                exact[tile, d, lane] = exponent - 1 - weight_exponent
                exact[tile, d + 1, lane] = 2 * mantissa if tile * TILE + lane < n else 0.0
        for i in range(d):
            raw = load_tile(centred, i * TILE)
            value, error = two_sum(raw, splat(raw, -origin[i]))
            store(centred, i * TILE, value)
            store(centred, (d + i) * TILE, error)
        for i in range(d):
            total = remainder = splat(load_tile(centred, 0), 0)
            for j in range(i if diagonal else 0, i + 1 if diagonal or d > FULL_AXES else d):
                factor, value = at(matrix, i if diagonal else i * d + j), load_tile(centred, j * TILE)
                product = value * factor
                total, error = two_sum(total, product)
                error += product_error(value, factor, product)
                remainder += multiply_add(load_tile(centred, (d + j) * TILE), factor, error)
            total, remainder = two_sum(total, remainder)
            store(exact, (tile * exact.shape[1] + i) * TILE, total)
            if len(low):
                store(low, (tile * d + i) * TILE, remainder)


@kernel
def localise(
    exact: NDArray,
    low: NDArray,
    scales: NDArray,
    family: int,
    local: NDArray,
    info: NDArray,
    boxes: NDArray,
    unit: float,
    first: int,
    last: int,
) -> None:
    """Describe tiles relative to their centres, in the precision of `local`, whose rounding is `unit`."""
    d, rows = exact.shape[1] - 2, local.shape[1]
    leaves, constants = boxes[len(boxes) - len(exact) :], np.empty(TILE)
    for tile in range(first, last):
        base = tile * (d + 2) * TILE
        exponents, mantissas = load_tile(exact, base + d * TILE), load_tile(exact, base + (d + 1) * TILE)
        norms, centre_norm = splat(exponents, 0), 0.0
        for k in range(d):
            z = load_tile(exact, base + k * TILE)
            least, most = smallest_lane(z), largest_lane(z)
            margin = 4 * unit * max(abs(least), abs(most))
            leaves[tile, k], leaves[tile, d + k] = least - margin, most + margin
            info[tile, k] = sum_lanes(z) / TILE
            centre = float(np.float64(info[tile, k]))
            z -= centre
            if len(low):
                z += load_tile(low, (tile * d + k) * TILE)
            store(local, (tile * rows + k) * TILE, z + z)
            norms = multiply_add(z, z, norms)
            centre_norm += centre * centre
        top = largest_lane(exponents)
        store(constants, 0, exponents - top - norms if rows == d + 1 else exponents - top)
        if smallest_lane(mantissas) != 1 or largest_lane(mantissas) != 1:
            for lane in range(TILE):
                constants[lane] += np.log2(exact[tile, d + 1, lane])
        if rows == d + 1:
            store(local, (tile * rows + d) * TILE, load_tile(constants, 0))
        else:
            weights = where(exponents - top < -124, 0, exp2(exponents - top) * mantissas)
            store(local, (tile * rows + d) * TILE, 0 - norms)
            store(local, (tile * rows + d + 1) * TILE, load_tile(constants, 0) if family == DECAY else weights)
            store(local, (tile * rows + d + 2) * TILE, load_tile(scales, tile * TILE) if len(scales) else norms)
        info[tile, d + RADIUS] = math.sqrt(largest_lane(norms)) + 2 * unit * math.sqrt(centre_norm)
        info[tile, d + TOP] = top
        info[tile, d + SPREAD] = top - smallest_lane(exponents) + 1
        leaves[tile, 2 * d] = top + math.log2(sum_lanes(mantissas))


@kernel
def widen(boxes: NDArray, span: int) -> None:
    """Fill in the inner nodes of the heap of boxes, whose leaves start at `span`."""
    d = boxes.shape[1] // 2
    for node in range(span - 1, 0, -1):
        for k in range(d):
            boxes[node, k], boxes[node, d + k] = np.inf, -np.inf
        boxes[node, 2 * d] = -np.inf
        for child in range(2 * node, min(2 * node + 2, len(boxes))):
            for k in range(d):
                boxes[node, k] = min(boxes[node, k], boxes[child, k])
                boxes[node, d + k] = max(boxes[node, d + k], boxes[child, d + k])
            boxes[node, 2 * d] = np.logaddexp2(boxes[node, 2 * d], boxes[child, 2 * d])
