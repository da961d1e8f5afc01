"""The CPU pair loop with channels. kernels_cuda/channel_pairs.cu is its twin, and docs/methods.md explains it.

Lanes run over a group of targets. A tile's kernel values are worked out once, from float64 differences, and each
channel multiplies them by the weights that it has there. Distances are counted in the kernel's halvings, or bits.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import DECAY, FAR, FIRST_BITS, PAIR_BITS, PAIR_SHIFT, TILE
from gpukde.backend.cpu.exponentials import exp2
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.lowering import REGISTER_BITS
from gpukde.backend.cpu.profiles import compact, radial
from gpukde.backend.cpu.vectors import (
    at,
    larger,
    loader,
    lowest_bit,
    magnitude,
    multiply_add,
    smaller,
    smallest_lane,
    splat,
    store,
    where,
)
from gpukde.backend.records import Details

# Eight registers of sums hide the latency of a multiply-add.
GROUP = REGISTER_BITS // 8
_load = loader(lambda itemsize: GROUP)


@inline
def _box_bits(boxes: NDArray, node: int, details: Details, targets: NDArray, first_target: int, live: int) -> float:
    """The fewest halvings from a box to a live target. A compact kernel has none inside its rim."""
    d = targets.shape[1]
    squares = splat(_load(targets, first_target), 0)
    for k in range(d):
        z = _load(targets, first_target + k * TILE)
        gap = larger(larger(boxes[node, k] - z, z - boxes[node, d + k]), 0)
        squares = multiply_add(gap, gap, squares)
    squares *= (details.scale_ranges[node, 0] if len(details.scale_ranges) else 1.0) * (1 - 1e-9)
    squares = where(live & (squares < np.inf), squares, np.inf)
    if details.profile.family == DECAY:
        return smallest_lane(radial(details.profile, squares))
    return 0.0 if squares < 1 else np.inf


@inline
def _terms(tiles: tuple, details: Details, shift: float, tile: int, point: int, first_target: int) -> Any:
    exact, low, targets, targets_low = tiles
    d = targets.shape[1]
    first = tile * (d + 2) * TILE + point
    squares = splat(_load(targets, first_target), 0)
    for k in range(d):
        gap = _load(targets, first_target + k * TILE) - at(exact, first + k * TILE)
        if len(low):
            gap += _load(targets_low, first_target + k * TILE) - at(low, (tile * d + k) * TILE + point)
        squares = multiply_add(gap, gap, squares)
    if len(details.source_scales):
        squares *= at(details.source_scales, tile * TILE + point)
    exponent, mantissa = at(exact, first + d * TILE) + shift, at(exact, first + (d + 1) * TILE)
    if details.profile.family == DECAY:
        return exp2(exponent - radial(details.profile, smaller(squares, FAR))) * mantissa
    return compact(details.profile, smaller(squares, 1)) * math.ldexp(mantissa, int(exponent))


@inline
def _add_channel(channels: tuple, index: int, terms: NDArray, totals: NDArray, channel: int) -> None:
    masks, offsets, values = channels
    mask, entry = at(masks, index), np.int64(at(offsets, index))
    subtotal = splat(_load(terms, 0), 0)
    while mask:
        subtotal = multiply_add(_load(terms, lowest_bit(mask) * GROUP), at(values, entry), subtotal)
        mask, entry = mask & (mask - 1), entry + 1
    store(totals, channel * GROUP, _load(totals, channel * GROUP) + subtotal)


@kernel
def pairs(
    tiles: tuple,
    boxes: NDArray,
    details: Details,
    shift: float,
    channels: tuple,
    weights: NDArray,
    certificate: tuple,
    rows: NDArray,
    sums: NDArray,
    start: int,
    stop: int,
) -> None:
    (exact, _, targets, _), (tolerance, share, floors), masks = tiles, certificate, channels[0]
    d, width, span = targets.shape[1], len(weights), len(boxes) - len(exact)
    memory = np.empty((TILE + 2 * width + 1) * GROUP)
    terms = memory[-np.int64(memory.ctypes.data) % 64 // 8 :]
    totals, allowances = terms[TILE * GROUP :], terms[(TILE + width) * GROUP :]
    reaches, needed = np.empty(width), np.empty(width, np.int64)
    for group in range(start, stop, GROUP):
        first_target, count = group // TILE * d * TILE + group % TILE, min(GROUP, stop - group)
        live = -1 if count == 64 else (1 << count) - 1
        for k in range(d):
            live &= magnitude(_load(targets, first_target + k * TILE)) < FAR
        for channel in range(width):
            store(totals, channel * GROUP, splat(_load(terms, 0), 0))
            store(allowances, channel * GROUP, splat(_load(terms, 0), floors[channel]))
        for lane in range(count if share else 0):
            for channel in range(width):
                before = sums[rows[group + lane] if len(rows) else group + lane, channel]
                allowances[channel * GROUP + lane] += share * before

        near, far = 0.0, float(FIRST_BITS if len(boxes) and details.profile.family == DECAY else PAIR_BITS)
        while True:
            # Beyond its reach, all of a channel's weight fits what every target allows.
            farthest = 0.0
            for channel in range(width):
                allowed = multiply_add(_load(totals, channel * GROUP), tolerance, _load(allowances, channel * GROUP))
                least = smallest_lane(where(live & (allowed < np.inf), larger(allowed, 0), np.inf))
                reach = PAIR_SHIFT + np.log2(weights[channel]) - np.log2(least) if weights[channel] else 0.0
                reaches[channel] = min(reach, PAIR_BITS)
                farthest = max(farthest, reaches[channel])
            if near >= farthest:
                break
            far, node = min(far, farthest), 1 if len(boxes) else 0
            while True:
                tile, bits = node - span if len(boxes) else node, 0.0
                if len(boxes):
                    bits = _box_bits(boxes, node, details, targets, first_target, live) if node < len(boxes) else np.inf
                if tile < 0 and bits < far:
                    node *= 2
                    continue
                if near <= bits < far:
                    points, wanted = 0, 0
                    for channel in range(width):
                        mask = at(masks, tile * width + channel) if bits < at(reaches, channel) else 0
                        needed[wanted] = channel
                        points, wanted = points | mask, wanted + (mask != 0)
                    while points:
                        point, points = lowest_bit(points), points & (points - 1)
                        store(terms, point * GROUP, _terms(tiles, details, shift, tile, point, first_target))
                    for k in range(wanted):
                        _add_channel(channels, tile * width + at(needed, k), terms, totals, at(needed, k))
                # On to the next box on the right, which may be higher in the heap.
                node = (node + 1) >> lowest_bit(node + 1) if len(boxes) else node + 1
                if node == (1 if len(boxes) else len(exact)):
                    break
            near, far = far, far + max(FIRST_BITS, far / 2)

        for lane in range(count):
            row = rows[group + lane] if len(rows) else group + lane
            for channel in range(width):
                total = at(totals, channel * GROUP + lane)
                passed = live >> lane & 1 and total * tolerance + at(allowances, channel * GROUP + lane) >= 0
                sums[row, channel] = total + (sums[row, channel] if share else 0.0) if passed else np.nan
