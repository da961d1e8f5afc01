"""Sums, over points, the masses of their kernels in boxes. Kernels are products of one shape along each raw axis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, namespace, to_host
from gpukde.backend.constants import TILE
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Whitening
from gpukde.engine import tuning
from gpukde.engine.pairs.tiles import spatial_order
from gpukde.engine.progress import Progress
from gpukde.engine.sorting import sorting_order

# On one axis, the mass that counts is the sum of sign times the mass below a place: one place, or one for each box.
Edges = list[tuple[float, Array | float]]


class MassTiles(NamedTuple):
    """What `PairKernels.cumulate` reads. A kernel of factor 1 ends at `reach` on each axis."""

    columns: Array
    extents: Array
    reach: NDArray
    series: NDArray


def as_columns(xp: Any, places: Sequence[Array | float], m: int) -> Array:
    """`m` rows, with a column for each of the places."""
    rows = xp.empty((m, len(places)))
    for k, place in enumerate(places):
        rows[:, k] = place
    return rows


def _order(backend: Backend, x: Array, reach: NDArray, m: int) -> Array:
    if m < tuning.MASS_LEAST_SORTED:
        return backend.xp.arange(len(x))
    if x.shape[1] == 1:
        return sorting_order(x[:, 0])
    whitening = Whitening(np.array(to_host(x[0])), 1 / reach[:, None], 0.0, False)
    return backend.array(spatial_order(backend, backend.upload(x), whitening, len(x)))


def mass_tiles(
    backend: Backend, x: Array, w: Array, factors: Array | None, reach: NDArray, series: NDArray, m: int
) -> MassTiles:
    """For about `m` boxes, from that back end's arrays."""
    (n, d), xp = x.shape, backend.xp
    order = _order(backend, x, reach, m)[xp.arange(n + -n % TILE).clip(0, n - 1)].reshape(-1, TILE)
    columns, spans = xp.empty((len(order), d + 2, TILE)), 1.0 if factors is None else factors[order]
    extents = xp.empty((len(order), 2 * d + 1))
    for k, length in enumerate(reach.tolist()):
        columns[:, k] = x[:, k][order]
        # A rounding outwards keeps a kernel that is narrower than the spacing of floats inside its extent.
        extents[:, k] = xp.nextafter((columns[:, k] - spans * length).min(axis=1), -np.inf)
        extents[:, d + k] = xp.nextafter((columns[:, k] + spans * length).max(axis=1), np.inf)
    columns[:, d], columns[:, d + 1] = w[order], 1 / spans
    columns[-1, d, TILE - -n % TILE :] = 0
    extents[:, 2 * d] = columns[:, d].sum(axis=1)
    return MassTiles(columns, extents, reach, series)


def add_masses(tiles: MassTiles, edges: Sequence[Edges], m: int, show_progress: bool, backend: Backend) -> Array:
    """The sums for `m` boxes."""
    layout = np.array([(k, sign, 1 / tiles.reach[k]) for k, axis in enumerate(edges) for sign, _ in axis]).T.copy()
    places = as_columns(namespace(tiles.columns), [place for axis in edges for _, place in axis], m)
    with Progress(show_progress) as progress:
        columns, extents, boxes = map(backend.upload, (tiles.columns, tiles.extents, places))
        return backend.pairs.cumulate(columns, extents, boxes, layout, tiles.series, progress)
