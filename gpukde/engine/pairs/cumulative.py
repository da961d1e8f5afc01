"""Sums, over points, the masses of their kernels in boxes. Kernels are products of one shape along each raw axis."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.constants import TILE
from gpukde.backend.protocol import Backend
from gpukde.engine import tuning
from gpukde.engine.progress import Progress
from gpukde.engine.sorting import sorting_order

# On one axis, the mass that counts is the sum of sign times the mass below a place: one place, or one for each box.
Edges = list[tuple[float, NDArray]]


class MassTiles(NamedTuple):
    """What `Backend.cumulate` reads, on the host. A kernel of factor 1 ends at `reach` on each axis."""

    columns: NDArray
    extents: NDArray
    reach: NDArray
    series: NDArray


def mass_tiles(
    x: NDArray, w: NDArray, factors: NDArray | None, reach: NDArray, series: NDArray, threads: int, m: int
) -> MassTiles:
    """For about `m` boxes."""
    n, d = x.shape
    order: NDArray
    if m < tuning.MASS_LEAST_SORTED:
        order = np.arange(n)
    elif d == 1:
        order = sorting_order(x[:, 0])
    else:
        order = registry.cpu(threads).build_tree(np.clip((x - x[0]) / reach, -1e150, 1e150), TILE)[1]
    order = np.pad(order, (0, -n % TILE), "edge").reshape(-1, TILE)
    columns, spans = np.empty((len(order), d + 2, TILE)), 1.0 if factors is None else factors[order]
    extents = np.empty((len(order), 2 * d + 1))
    for k in range(d):
        columns[:, k] = x[:, k][order]
        # A rounding outwards keeps a kernel that is narrower than the spacing of floats inside its extent.
        extents[:, k] = np.nextafter((columns[:, k] - spans * reach[k]).min(axis=1), -np.inf)
        extents[:, d + k] = np.nextafter((columns[:, k] + spans * reach[k]).max(axis=1), np.inf)
    columns[:, d], columns[:, d + 1] = w[order], 1 / spans
    columns[-1, d, TILE - -n % TILE :] = 0
    extents[:, 2 * d] = columns[:, d].sum(axis=1)
    return MassTiles(columns, extents, reach, series)


def add_masses(tiles: MassTiles, edges: Sequence[Edges], m: int, show_progress: bool, backend: Backend) -> NDArray:
    """The sums for `m` boxes."""
    layout = np.array([(k, sign, 1 / tiles.reach[k]) for k, own in enumerate(edges) for sign, _ in own]).T.copy()
    places = np.column_stack([np.broadcast_to(place, m) for own in edges for _, place in own])
    with Progress(show_progress) as progress:
        columns, extents, boxes = map(backend.upload, (tiles.columns, tiles.extents, places))
        return backend.cumulate(columns, extents, boxes, layout, tiles.series, progress)
