"""CPU kernels that put points in a spatial order."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import FULL_AXES, TILE
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.vectors import at, larger, prefetch, put, smaller

# Rows that judge which axis of a node is the widest.
_JUDGES = 32
# Smaller nodes are split without a sample.
_LEAST_SAMPLED = 512


@inline
def _widest_axis(z: NDArray, order: NDArray, start: int, stop: int, sums: NDArray) -> int:
    d = z.shape[1]
    stride = max(1, (stop - start) // _JUDGES)
    count = 0
    for k in range(d):
        sums[0, k] = sums[1, k] = 0.0
    for position in range(start, stop, stride):
        count += 1
        for k in range(d):
            gap = at(z, order[position] * d + k) - at(z, order[start] * d + k)
            sums[0, k] += gap
            sums[1, k] += gap * gap
    best, widest = 0, -1.0
    for k in range(d):
        variance = sums[1, k] - sums[0, k] * sums[0, k] / count
        if variance > widest:
            best, widest = k, variance
    return best


@inline
def _partition(keys: NDArray, order: NDArray, start: int, stop: int, pivot: float) -> int:
    """Move the keys under `pivot` to the front, without a branch, and return where they end."""
    end = np.uint64(start)
    for position in range(np.uint64(start), np.uint64(stop)):
        key, row = keys[position], order[position]
        keys[position], order[position] = keys[end], order[end]
        keys[end], order[end] = key, row
        end += np.uint64(key < pivot)
    return int(np.int64(end))


@inline
def _select(keys: NDArray, order: NDArray, start: int, stop: int, middle: int) -> float:
    """Put the smallest keys before `middle`, and return the first key of the others."""
    state = start + 1
    while True:
        # Pseudo-random pivots, so that no pattern in the data makes this quadratic.
        state = (state * 1103515245 + 12345) & 0x7FFFFFFF
        third = (stop - start) // 3
        first = start + (state * (third + 1) >> 31)
        a, b, c = keys[first], keys[min(first + third, stop - 1)], keys[min(first + 2 * third, stop - 1)]
        pivot = max(min(a, b), min(max(a, b), c))
        end = _partition(keys, order, start, stop, pivot)
        if end > middle:
            stop = end
        elif end == middle:
            return pivot
        elif end > start:
            start = end
        else:
            start = _partition(keys, order, start, stop, np.nextafter(pivot, np.inf))
            if start > middle:
                return pivot


@inline
def _split(keys: NDArray, order: NDArray, start: int, stop: int, middle: int) -> float:
    """`_select`, after closing in on `middle` from both sides with pivots from a sample, which takes fewer passes."""
    for _ in range(2 if stop - start >= _LEAST_SAMPLED else 0):
        count = int(np.sqrt(stop - start))
        stride = (stop - start) // count
        for k in range(count):
            first, second = start + k, start + k * stride
            keys[first], keys[second] = keys[second], keys[first]
            order[first], order[second] = order[second], order[first]
        # A little towards the centre, so that `middle` falls on the shorter side.
        rank = int((middle - start) / stride * 0.9 + 0.05 * count)
        pivot = _select(keys, order, start, start + count, start + min(rank, count - 1))
        end = _partition(keys, order, start, stop, pivot)
        start, stop = (start, end) if end > middle else (end, stop)
    return _select(keys, order, start, stop, middle)


@kernel
def build(
    z: NDArray,
    leaf: int,
    order: NDArray,
    keys: NDArray,
    axes: NDArray,
    cuts: NDArray,
    level: int,
    first: int,
    last: int,
) -> None:
    """Split those from `first` to `last` of the `level` nodes at one depth of a k-d tree over the finite rows `z`.

    Node i has children 2i and 2i + 1, and each of the `len(axes)` leaves takes `leaf` rows of `order`.
    """
    sums = np.empty((2, z.shape[1]))
    size = len(axes) // level * leaf
    for node in range(level + first, level + last):
        start = (node - level) * size
        middle, stop = start + size // 2, min(start + size, len(z))
        axes[node], cuts[node] = 0, np.inf
        if middle < stop:
            axes[node] = axis = _widest_axis(z, order, start, stop, sums)
            for position in range(start, stop):
                prefetch(z, at(order, min(position + TILE, stop - 1)) * z.shape[1] + axis)
                put(keys, position, at(z, at(order, position) * z.shape[1] + axis))
            cuts[node] = _split(keys, order, start, stop, middle)


@inline
def _whiten_row(x: NDArray, row: int, origin: NDArray, matrix: NDArray, z: NDArray, to: int) -> None:
    d, diagonal = x.shape[1], matrix.shape[1] == 1
    for i in range(d):
        value = 0.0
        for j in range(i if diagonal else 0, i + 1 if diagonal or d > FULL_AXES else d):
            value += at(matrix, i if diagonal else i * d + j) * (at(x, row * d + j) - at(origin, j))
        put(z, to * d + i, larger(smaller(value, 1e150), -1e150))


@kernel
def whiten(x: NDArray, origin: NDArray, matrix: NDArray, z: NDArray, start: int, stop: int) -> None:
    for row in range(start, stop):
        _whiten_row(x, row, origin, matrix, z, row)


@kernel
def find_leaves(x: NDArray, origin: NDArray, matrix: NDArray, axes: NDArray, cuts: NDArray, leaves: NDArray) -> None:
    """Find the leaf of each row."""
    n, d = x.shape
    # Rows go down the tree in blocks, so that the loads of one need not wait for those of another.
    block = 64
    z = np.empty((block, d))
    for start in range(0, n, block):
        count = min(block, n - start)
        for row in range(count):
            leaves[start + row] = 1
            _whiten_row(x, start + row, origin, matrix, z, row)
        level = 1
        while level < len(axes):
            level *= 2
            for row in range(count):
                node = at(leaves, start + row)
                leaves[start + row] = 2 * node + (at(z, row * d + at(axes, node)) >= at(cuts, node))
        for row in range(count):
            leaves[start + row] -= len(axes)


@kernel
def sort_by_key(keys: NDArray, starts: NDArray, order: NDArray) -> None:
    """A stable counting sort. `starts` arrives as zeros, one for each key."""
    for row in range(len(keys)):
        starts[keys[row]] += 1
    total = 0
    for key in range(len(starts)):
        starts[key], total = total, total + starts[key]
    for row in range(len(keys)):
        order[starts[keys[row]]] = row
        starts[keys[row]] += 1
