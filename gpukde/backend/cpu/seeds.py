"""The CPU kernel that starts each target of the pair loop."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import FAR, LEAST_SLOPE, SHIFT, SLACK, SUM, TILE
from gpukde.backend.cpu.fallback import fallback_tile
from gpukde.backend.cpu.jit import inline, kernel, reordered
from gpukde.backend.cpu.vectors import at, larger, load_tile, magnitude, multiply_add, put, splat
from gpukde.backend.records import Details


@inline
def _distance(y: Any, low: float, high: float) -> Any:
    above, below = y - high, low - y
    gap = larger(larger(above, below), 0)
    # The weak pull of the middle decides between boxes that both hold the target.
    pull = (above - below) * np.float32(1 / 64)
    return gap * gap + pull * pull


@inline
def _advantage(boxes: NDArray, node: int, k: int, y: Any) -> Any:
    """How much nearer on axis k the box after `node` is than `node`, for a coordinate or a vector of them."""
    d = boxes.shape[1] // 2
    first, second = node * (2 * d + 1) + k, (node + 1) * (2 * d + 1) + k
    return _distance(y, at(boxes, first), at(boxes, first + d)) - _distance(y, at(boxes, second), at(boxes, second + d))


@reordered
def _descend(boxes: NDArray, span: int, targets: NDArray, tile: int, lanes: int, z: NDArray, nodes: NDArray) -> None:
    """Take those lanes of a tile of targets down the heap, each to the box that should add the most."""
    d, node, width = targets.shape[1], 1, span
    # Neighbours go the same way at first, and then one vector serves them all.
    while width > 1:
        seconds = 0
        if (2 * node + 1) * (width // 2) < len(boxes):
            gain = splat(load_tile(targets, 0), boxes[2 * node + 1, 2 * d] - boxes[2 * node, 2 * d])
            for k in range(d):
                gain += _advantage(boxes, 2 * node, k, load_tile(targets, (tile * d + k) * TILE))
            seconds = lanes & (0 < gain)  # noqa: SIM300 - vectors have no ">"
        if seconds and seconds != lanes:
            break
        node, width = 2 * node + (seconds != 0), width // 2
    for lane in range(TILE):
        nodes[lane] = node
        for k in range(d):
            put(z, lane * d + k, at(targets, (tile * d + k) * TILE + lane))
    # Level by level, so that the loads of one lane need not wait for those of another.
    while width > 1:
        width //= 2
        for lane in range(TILE):
            node = 2 * at(nodes, lane)
            if lanes >> lane & 1 and (node + 1) * width < len(boxes):
                lead = at(boxes, (node + 2) * (2 * d + 1) - 1) - at(boxes, (node + 1) * (2 * d + 1) - 1)
                for k in range(d):
                    lead += _advantage(boxes, node, k, at(z, lane * d + k))
                node += lead > 0
            put(nodes, lane, node)


@inline
def _in_reach(boxes: NDArray, targets: NDArray, tile: int, log2_floor: float) -> int:
    """The lanes of a tile of targets that are finite, and where all the points together may pass the floor."""
    d, lanes = targets.shape[1], -1
    squares = splat(load_tile(targets, 0), 0)
    for k in range(d):
        y = load_tile(targets, (tile * d + k) * TILE)
        # A corner beyond float32's range is infinite, so it is pulled back in.
        gap = larger(larger(y - max(boxes[1, d + k], -1e38), min(boxes[1, k], 1e38) - y), 0)
        squares, lanes = multiply_add(gap, gap, squares), lanes & (magnitude(y) < FAR)
    return lanes & (squares * 0.999 <= boxes[1, 2 * d] + 1 - log2_floor)


@inline
def _are_sources(sources: NDArray, targets: NDArray, tile: int) -> bool:
    """Whether a tile of targets holds the same rows as that tile of sources."""
    d, same = targets.shape[1], tile < len(sources)
    for k in range(d if same else 0):
        gap = load_tile(targets, (tile * d + k) * TILE) - load_tile(sources, (tile * (d + 2) + k) * TILE)
        same &= (magnitude(gap) <= 0) == -1
    return same


@kernel
def seed(
    tiles: tuple,
    details: Details | None,
    boxes: NDArray,
    highest_shift: float,
    share: float,
    log2_floor: float,
    state: NDArray,
    homes: NDArray,
    start: int,
    stop: int,
) -> None:
    """Start the targets in some tiles from a near source tile, their home, which gives a shift and a first slack.

    A negative slack marks a target that is out of reach, and gets no sum. The others hold the sum of their home,
    so that the pair loop need not work it out again.
    """
    targets = tiles[2]
    d, span = targets.shape[1], len(boxes) - len(tiles[0])
    # Only plain Gaussians are judged by the floor here. For the others, the pair loop's first boxes do that.
    gaussian_floor, least_slack = log2_floor, 0.0
    if details is not None:
        gaussian_floor, least_slack = -np.inf, LEAST_SLOPE if details.steepness > 0 else 0.0
    z, nodes = np.empty(TILE * d, boxes.dtype), np.empty(TILE, np.int64)
    for tile in range(start, stop):
        lanes = _in_reach(boxes, targets, tile, gaussian_floor)
        if _are_sources(tiles[0], targets, tile):
            nodes[:] = span + tile
        else:
            _descend(boxes, span, targets, tile, lanes, z, nodes)
        for target in range(tile * TILE, min((tile + 1) * TILE, len(homes))):
            homes[target], value, shift, slack = nodes[target % TILE] - span, 0.0, highest_shift, -1.0
            if lanes >> (target % TILE) & 1:
                value, shift, least = fallback_tile(tiles, homes[target], target, shift, details, state[0], False)
                slack = share * least + (np.exp2(log2_floor + shift) if log2_floor + shift > -60 else least_slack)
            for part in range(len(state)):
                state[part, SUM, target], state[part, SHIFT, target], state[part, SLACK, target] = value, shift, slack
