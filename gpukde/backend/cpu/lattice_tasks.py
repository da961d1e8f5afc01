"""Splits the lattice method's operations into tasks for the CPU kernels."""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND
from gpukde.backend.cpu import lattice as kernels
from gpukde.backend.cpu import pool, steering, tree
from gpukde.backend.cpu.host import NO_ROWS, NO_VALUES, Host, read_only, weights_or_empty
from gpukde.backend.lattice import BandFormula, Sieve
from gpukde.backend.records import Band, Certificate, Mesh

# All threads' copies of a lattice have at most so many nodes. A larger lattice is shared, in columns.
_COPIED_NODES = 1 << 22
# Nodes across a column: at least a stencil, so that columns two apart never touch the same node.
_COLUMN = 16
# Fewer rows are not worth a sort, or another thread.
_LEAST_SORTED = 20_000
_NO_BYTES, _ORIGIN = np.empty(0, np.uint8), np.zeros((1, 2), np.int32)


class CpuLattice(Host):
    def copies(self, nodes: int, n: int) -> int:
        if nodes * self.threads > _COPIED_NODES:
            return 1
        return max(1, min(self.threads, n // _LEAST_SORTED, 8 * n // nodes))

    def _into_copies(self, add: Callable[[int, int, NDArray], Any], n: int, copies: NDArray) -> list[Any]:
        """Each copy takes a fixed share of the rows, so the result does not depend on timing."""
        count = len(copies)
        return pool.run(
            lambda copy: add(n * copy // count, n * (copy + 1) // count, copies[copy]),
            range(count),
            self.threads,
        )

    def _columns(self, x: NDArray, mesh: Mesh) -> tuple[NDArray, list[NDArray]]:
        """Sort rows by column. Also return, for each of the classes of columns that never touch, where they start."""
        d = len(mesh.sizes)
        transform = mesh.transform.copy()
        transform[1:] /= _COLUMN
        # The last column is wide, so that it holds the nodes on which points beyond the far guard land.
        sizes = tuple(max(1, size // _COLUMN - 1) for size in mesh.sizes)
        cells = self.cells(x, Mesh(transform, sizes))
        parity = np.indices(sizes)[:2] % 2
        colours = (parity[0] + 2 * parity[-1] * (d > 1)).ravel()
        rank = np.empty(len(colours), np.int32)
        rank[np.argsort(colours, kind="stable")] = np.arange(len(colours))
        ends, order = np.zeros(len(rank) + 1, np.int32), self.empty((len(x),), np.int32)
        tree.sort_by_key(self.take(rank, cells), ends[1:], order)
        # In 3-D, a column is all the cells along the last axis.
        depth, bounds = math.prod(sizes[2:]), np.cumsum([0, *np.bincount(colours, minlength=4)])
        return order, [ends[first : last + 1 : depth] for first, last in pairwise(bounds)]

    def spread(
        self,
        x: NDArray,
        w: NDArray | None,
        scale: float,
        mesh: Mesh,
        taps: NDArray,
        single: bool,
        sieve: Sieve | None,
        copies: NDArray,
    ) -> NDArray:
        shared = copies.shape[1] * self.threads > _COPIED_NODES and len(x) >= _LEAST_SORTED
        rows, classes = self._columns(x, mesh) if shared else (NO_ROWS, [])
        (cells, wanted), held = sieve or (mesh, _NO_BYTES), self.empty((len(x),), np.int32) if sieve else NO_ROWS
        inputs = read_only(x), weights_or_empty(w), rows, scale, *mesh, taps, (0,) * len(taps)
        sifting = cells.transform, cells.sizes, read_only(wanted)

        def add(start: int, stop: int, lattice: NDArray) -> NDArray:
            return held[start : start + kernels.spread(*inputs, sifting, start, stop, lattice, held[start:stop])]

        lists = [] if shared else self._into_copies(add, len(x), copies)
        for starts in classes:
            shares = np.linspace(starts[0], starts[-1], 8 * self.threads + 1)
            tasks = list(pairwise(np.unique(starts[np.searchsorted(starts, shares)]).tolist()))
            lists += pool.run(lambda task: add(*task, copies[0]), tasks, self.threads)
        return np.concatenate(lists)

    def add_copies(self, copies: NDArray, lattice: NDArray, carry: NDArray | None) -> None:
        carried = NO_VALUES if carry is None else carry
        self.split(lambda *span: kernels.add_copies(copies, lattice, carried, *span), len(lattice), 0.6 * len(copies))

    def band_matrices(self, nodes: NDArray, blocks: NDArray, size: int, formula: BandFormula) -> list[NDArray]:
        rows = int((blocks[:, 1] - blocks[:, 0]).sum())
        matrices = [self.empty((rows, BAND)), self.empty((rows, BAND))]
        self.split(
            lambda *span: steering.fill_bands(nodes, blocks, size, *formula, *matrices, *span),
            len(blocks),
            BAND * (1 + rows / len(blocks)),
        )
        return matrices

    def _band(self, pages: NDArray, corners: NDArray, band: Band, adds: bool, out: NDArray) -> NDArray:
        (count, height, width), lengths = pages.shape, (band.blocks[:, 1] - band.blocks[:, 0]).tolist()
        inputs = pages, read_only(corners), band.blocks, band.matrix, min(max(0, *lengths), height), adds, out
        nanoseconds = 0.7 * count * (8 + min(sum(lengths) / len(lengths), height)) * min(width, 64)
        self.split(lambda *span: kernels.band(*inputs, *span), len(lengths) * -(-width // 64), nanoseconds)
        return out

    def band(self, lattice: NDArray, band: Band) -> NDArray:
        return self._band(
            lattice.reshape(1, *lattice.shape), _ORIGIN, band, False, self.empty((lattice.shape[1], band.outputs))
        )

    def band_pages(self, pages: NDArray, corners: NDArray, width: int, band: Band) -> NDArray:
        return self._band(pages, corners, band, True, self.zeros((width, band.outputs)))

    def gather(self, x: NDArray, mesh: Mesh, taps: NDArray, value: NDArray, upper: NDArray) -> tuple[NDArray, NDArray]:
        (m, d), order = x.shape, len(taps)
        results = self.empty((m,)), self.empty((m,))
        # In a lattice that no cache holds, neighbours are read one after another.
        rows = self._columns(x, mesh)[0] if value.size > _COPIED_NODES // 2 and m >= _LEAST_SORTED else NO_ROWS
        inputs = read_only(x), rows, mesh.transform, mesh.sizes, taps, (0,) * order, value, upper
        self.split(lambda *span: kernels.gather(*inputs, *results, *span), m, 4 + order ** (d - 1))
        return results

    def certify(
        self,
        values: NDArray,
        uppers: NDArray | None,
        certificate: Certificate,
        own: NDArray | None,
        failed: NDArray | None,
        rows: NDArray | None,
        sign: float,
        sums: NDArray,
        shifts: NDArray,
    ) -> NDArray:
        bounds, owned = (NO_VALUES if buffer is None else buffer for buffer in (uppers, own))
        marks, listed = (NO_ROWS if buffer is None else buffer for buffer in (failed, rows))
        inputs = values, bounds, tuple(certificate), owned, marks, listed, float(sign), sums, shifts
        return self._collect(lambda *task: kernels.certify(*inputs, *task), len(values), 2)

    def cells(self, x: NDArray, mesh: Mesh) -> NDArray:
        x, cells = read_only(x), self.empty((len(x),), np.int32)
        self.split(lambda *span: kernels.find_cells(x, mesh.transform, mesh.sizes, cells, *span), len(x), x.shape[1])
        return cells

    def weigh_cells(self, cells: NDArray, w: NDArray | None, scale: float, size: int) -> NDArray:
        w, copies = weights_or_empty(w), np.zeros((self.copies(size, len(cells) // 16), size))
        self._into_copies(lambda *task: kernels.weigh_cells(cells, w, scale, *task), len(cells), copies)
        return copies.sum(axis=0)

    def select_cells(self, cells: NDArray, wanted: NDArray) -> NDArray:
        return self._collect(lambda *task: kernels.select_cells(cells, wanted, *task), len(cells), 0.5)
