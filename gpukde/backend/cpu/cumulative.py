"""The CPU kernel that sums kernels' masses in boxes. kernels_cuda/cumulative.cu is its twin."""

from typing import Any

from numpy.typing import NDArray

from gpukde.backend.constants import TILE
from gpukde.backend.cpu.jit import inline, kernel
from gpukde.backend.cpu.rows import two_sum
from gpukde.backend.cpu.vectors import at, load_tile, magnitude, multiply_add, smaller, splat, sum_lanes, where


@inline
def _mass(series: NDArray, u: Any) -> Any:
    """The signed mass from a kernel's centre to `u` times its reach, by Clenshaw's sum."""
    twice = multiply_add(smaller(magnitude(u), 1), 4, -2)
    # Two steps a turn, so that the two vectors need not change places.
    value, before = splat(u, 0.0 if len(series) % 2 else at(series, len(series) - 1)), splat(u, 0)
    for power in range((len(series) - 1) // 2 * 2, 0, -2):
        before = multiply_add(value, twice, at(series, power) - before)
        value = multiply_add(before, twice, at(series, power - 1) - value)
    value = where(magnitude(u) < 1, multiply_add(value, twice * 0.5, at(series, 0) - before), 0.5)
    return where(u < 0, 0 - value, value)


@inline
def _tile_mass(
    columns: NDArray, extents: NDArray, tile: int, edges: NDArray, layout: NDArray, series: NDArray
) -> float:
    d = columns.shape[1] - 2
    # Axes on which the tile is clear of every edge give one factor for all its points.
    common, any_cut = 1.0, False
    factor, cut = 0.0, False
    for edge in range(len(edges)):
        k = int(layout[0, edge])
        factor += layout[1, edge] * (0.5 if edges[edge] > extents[tile, k] else -0.5)
        cut |= extents[tile, k] < edges[edge] < extents[tile, d + k]
        if edge + 1 == len(edges) or layout[0, edge + 1] != k:
            common, any_cut, factor, cut = common if cut else common * factor, any_cut or cut, 0.0, False
    if common == 0 or not any_cut:
        return common * extents[tile, 2 * d]
    terms = load_tile(columns, (tile * (d + 2) + d) * TILE)
    factors = splat(terms, 0)
    for edge in range(len(edges)):
        k = int(layout[0, edge])
        if extents[tile, k] < edges[edge] < extents[tile, d + k]:
            u = (edges[edge] - load_tile(columns, (tile * (d + 2) + k) * TILE)) * layout[2, edge]
            factors += _mass(series, u * load_tile(columns, (tile * (d + 2) + d + 1) * TILE)) * layout[1, edge]
        else:
            factors += layout[1, edge] * (0.5 if edges[edge] > extents[tile, k] else -0.5)
        if edge + 1 == len(edges) or layout[0, edge + 1] != k:
            terms, factors = terms * factors, splat(terms, 0)
    return sum_lanes(terms)


@kernel
def cumulate(
    columns: NDArray,
    extents: NDArray,
    edges: NDArray,
    layout: NDArray,
    series: NDArray,
    sums: NDArray,
    start: int,
    stop: int,
) -> None:
    for row in range(start, stop):
        total = remainder = 0.0
        box = edges[row]
        for tile in range(len(columns)):
            total, error = two_sum(total, _tile_mass(columns, extents, tile, box, layout, series))
            remainder += error
        sums[row] = total + remainder
