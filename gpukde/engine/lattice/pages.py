"""Which pages a sparse lattice holds. A page is a square or a cube of nodes, SIDE on each axis.

A band on one axis makes a page of outputs from a run of pages along that axis. So the pages that the targets need are
traced back through the bands, and of those, the ones that some point reaches are held.

A set of pages is a sorted array of keys, with a field of bits for each axis. The lowest field is the axis whose band
comes next, and the band moves it to the top.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.arrays import Array, to_host
from gpukde.backend.constants import SIDE
from gpukde.backend.lattice import PageTable
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Band, Buffer, Mesh
from gpukde.backend.reductions import sums_by_key
from gpukde.engine.boundaries.bands import FoldedBand
from gpukde.engine.job import Targets

_BITS = 20
_FIELD = (1 << _BITS) - 1

# For each page along an axis, the first of a run of pages and the one after its last, as (2, pages).
Runs = NDArray


def keys_of(corners: NDArray) -> NDArray:
    """Of pages whose indices on each axis are the rows of `corners`."""
    return corners @ (1 << _BITS * np.arange(corners.shape[1]))


def _ends(keys: NDArray, d: int, runs: Runs) -> NDArray:
    """The keys at which the run of each page, along the axis in its highest field, starts and stops."""
    return runs[:, keys >> _BITS * (d - 1)] + ((keys & (1 << _BITS * (d - 1)) - 1) << _BITS)


def _union(keys: NDArray, d: int, images: Sequence[Runs]) -> tuple[NDArray, NDArray]:
    """The same for runs that hold each page of all these once, in order."""
    starts, stops = np.sort(np.hstack([_ends(keys, d, runs) for runs in images]))
    starts[1:] = np.maximum(starts[1:], stops[:-1])
    return starts, stops


def _listed(starts: NDArray, stops: NDArray) -> NDArray:
    lengths = stops - starts
    return np.repeat(stops - np.cumsum(lengths), lengths) + np.arange(lengths.sum())


def touched(keys: NDArray, mesh: Mesh, order: int) -> NDArray:
    """The pages under all the stencils that start in these. One that starts in a guard is moved to the mesh's end."""
    for size in mesh.sizes[::-1]:
        nodes, last = np.arange(0, size, SIDE), size - order
        first = np.where(nodes < mesh.guard, 0, np.minimum(nodes, last))
        final = np.where(nodes + SIDE > last + 1 - mesh.guard, last, nodes + SIDE - 1) + order - 1
        keys = _listed(*_union(keys, len(mesh.sizes), [np.array([first // SIDE, final // SIDE + 1])]))
    return keys


class Product(NamedTuple):
    """The work of one axis: where its input's pages lie on it, and for each image, the tasks of `band_pages`."""

    positions: NDArray
    tasks: list[NDArray]


def _next_product(backend: Backend, pages: Buffer, positions: NDArray, tasks: Iterator[NDArray], band: Band) -> Buffer:
    return backend.lattice.band_pages(pages, positions, next(tasks), band)


@dataclass(frozen=True, eq=False)
class Pages:
    """The pages that points are spread onto, and the `products` that make the `results` from them."""

    sources: NDArray
    products: list[Product]
    results: NDArray

    @classmethod
    def between(
        cls, occupied: NDArray, mesh: Mesh, order: int, reads: list[list[Runs]], results: NDArray, most: float
    ) -> "Pages | None":
        """From the pages in which the points' stencils start, if none of the sets has over so many pages.

        `reads` has the runs that the bands of each axis read, for each image.
        """
        if len(results) > most:
            return None
        d, wanted = len(reads), [results]
        # A stencil that starts so many pages before a run may still reach into it.
        before = np.array([[(order + SIDE - 2) // SIDE], [0]])
        for axis in reversed(range(d)):
            starts, stops = _union(wanted[0], d, [np.maximum(runs - before, 0) for runs in reads[axis]])
            if axis:
                if (stops - starts).sum() > 16 * most:
                    return None
                wanted.insert(0, _listed(starts, stops))
        # Points that no result can reach are left out.
        reached = np.searchsorted(starts, occupied, "right") > np.searchsorted(stops, occupied, "right")
        keys = sources = touched(occupied[reached], mesh, order)
        products = []
        for outputs, images in zip(wanted, reads, strict=True):
            ranges = np.array([np.searchsorted(keys, _ends(outputs, d, runs)) for runs in images])
            if outputs is not results:
                used = np.flatnonzero((ranges[:, 0] < ranges[:, 1]).any(axis=0))
                outputs, ranges = outputs[used], ranges[:, :, used]
            if not 0 < len(keys) <= most:
                return None
            tasks = [np.column_stack([outputs >> _BITS * (d - 1), *each]).astype(np.int32) for each in ranges]
            products.append(Product((keys & _FIELD).astype(np.int32), tasks))
            keys = outputs
        return cls(sources, products, results)

    def blur(self, backend: Backend, bands: Sequence[FoldedBand], lattice: Buffer) -> Buffer:
        """Apply one band to each axis."""
        pages = lattice.reshape(len(self.sources), SIDE ** len(bands))
        for (positions, tasks), band in zip(self.products, bands, strict=True):
            pages = band.apply(backend, partial(_next_product, backend, pages, positions, iter(tasks)))
        return pages.reshape(pages.size)

    @property
    def links(self) -> int:
        """How many times a page is added to another."""
        return sum(int((each[:, 2] - each[:, 1]).sum()) for product in self.products for each in product.tasks)


def page_table(backend: Backend, keys: NDArray, sizes: Sequence[int]) -> PageTable:
    corners, shape = keys[:, None] >> _BITS * np.arange(len(sizes)) & _FIELD, [-(-size // SIDE) for size in sizes]
    slots = backend.xp.zeros(math.prod(shape), np.int32)
    slots[backend.array(np.ravel_multi_index(tuple(corners.T), shape))] = backend.xp.arange(1, len(keys) + 1)
    return PageTable(backend.upload(slots), corners)


def count_pages(backend: Backend, cells: Iterable[Buffer], shape: Sequence[int]) -> tuple[NDArray, NDArray]:
    """The corners of the pages that some `cells` name, and how often they do."""
    xp, size = backend.xp, math.prod(shape)

    def count(each: Buffer) -> Array:
        if xp is np:
            return backend.lattice.weigh_cells(each, None, 1.0, size)
        # There are far more cells than pages, so their counts stay on the GPU.
        return sums_by_key(backend.array(each), xp.ones(len(each)), size)

    counts = reduce(xp.add, map(count, cells))
    found = xp.flatnonzero(counts > 0)
    return np.column_stack(np.unravel_index(to_host(found), shape)), to_host(counts[found])


def grid_pages(backend: Backend, targets: Targets) -> tuple[Buffer, Buffer]:
    """For targets within a grid: the cell of each one's page, and its place in that page."""
    assert targets.within is not None
    cells = places = backend.xp.zeros(1, np.int32)
    for axis in targets.within.axes:
        nodes = backend.xp.arange(len(axis), dtype=np.int32)
        cells = (cells[:, None] * -(-len(axis) // SIDE) + nodes // SIDE).ravel()
        places = (places[:, None] * SIDE + nodes % SIDE).ravel()
    rows = slice(None) if targets.rows is None else backend.array(targets.rows)
    return backend.upload(cells[rows]), backend.upload(places[rows])


def read_grid(backend: Backend, pages: Pages, targets: Targets, lattices: Iterable[Buffer]) -> list[Buffer]:
    """The values of some results at the targets within a grid that their pages were planned for."""
    assert targets.within is not None
    (cells, places), sizes = grid_pages(backend, targets), [len(axis) for axis in targets.within.axes]
    slots = backend.array(backend.take(page_table(backend, pages.results, sizes).slots, cells))
    nodes = backend.upload((slots - 1) * SIDE ** len(sizes) + backend.array(places))
    return [backend.take(lattice, nodes) for lattice in lattices]
