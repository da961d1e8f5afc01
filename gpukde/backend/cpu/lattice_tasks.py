"""Splits the lattice method's operations into tasks for the CPU kernels."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND, SIDE
from gpukde.backend.cpu import lattice as kernels
from gpukde.backend.cpu import pages as sparse
from gpukde.backend.cpu import pool, steering, tree
from gpukde.backend.cpu.host import NO_ROWS, NO_VALUES, Host, read_only, weights_or_empty
from gpukde.backend.lattice import BandFormula, PageTable, Sieve, page_cells
from gpukde.backend.records import Band, Certificate, Mesh

# All threads' copies of a lattice have at most so many nodes. A larger lattice is shared, in columns.
_COPIED_NODES = 1 << 22
# Nodes across a column: at least a stencil, so that columns two apart never touch the same node.
_COLUMN = 16
# Fewer rows are not worth a sort, or another thread.
_LEAST_SORTED = 20_000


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

    def _columns(self, x: NDArray, mesh: Mesh, table: PageTable | None) -> tuple[NDArray, list[NDArray]]:
        """Sort rows by column. Also return, for each of the classes of columns that never touch, where they start."""
        # The last column is wide, so that it holds the nodes on which points beyond the far guard land.
        sizes = tuple(max(1, size // _COLUMN - 1) for size in mesh.sizes)
        if table:
            cells = self.take(table.slots, self.cells(x, page_cells(mesh)))
            columns = np.minimum(table.corners * SIDE // _COLUMN, np.subtract(sizes, 1)).T
        else:
            transform = mesh.transform.copy()
            transform[1:] /= _COLUMN
            cells, columns = self.cells(x, Mesh(transform, sizes)), np.indices(sizes).reshape(len(sizes), -1)
        # In 3-D, a column is all the cells along the last axis.
        first, second = columns[0], columns[1] if len(sizes) > 1 else 0
        keys = (first % 2 + second % 2 * 2 << 60) + (first << 30) + second
        if table:
            # Rows without a page come last, in no class.
            keys = np.append(4 << 60, keys)
        ranked, rank = np.argsort(keys, kind="stable"), np.empty(len(keys), np.int32)
        rank[ranked], keys = np.arange(len(keys)), keys[ranked]
        ends, order = np.zeros(len(rank) + 1, np.int32), self.empty((len(x),), np.int32)
        tree.sort_by_key(self.take(rank, cells), ends[1:], order)
        firsts = np.flatnonzero(np.diff(keys, prepend=-1, append=-1))
        bounds = np.searchsorted(keys[firsts[:-1]], np.arange(5) << 60)
        return order, [ends[firsts[start : stop + 1]] for start, stop in pairwise(bounds)]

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
        table: PageTable | None = None,
    ) -> NDArray:
        shared = table or (copies.shape[1] * self.threads > _COPIED_NODES and len(x) >= _LEAST_SORTED)
        rows, classes = self._columns(x, mesh, table) if shared else (NO_ROWS, [])
        held = self.empty((len(x),), np.int32) if sieve else NO_ROWS
        points, spline = (read_only(x), weights_or_empty(w), rows, scale), (taps, (0,) * len(taps))
        sifting = sieve and (*sieve[0][:2], read_only(sieve[1]))

        def add(start: int, stop: int, lattice: NDArray) -> NDArray:
            if table:
                sparse.spread(*points, tuple(mesh), *spline, table.slots, page_cells(mesh).sizes, lattice, start, stop)
                return NO_ROWS
            return held[start:][: kernels.spread(*points, *mesh, *spline, sifting, start, stop, lattice, held[start:])]

        lists = [NO_ROWS] if shared else self._into_copies(add, len(x), copies)
        for starts in classes:
            shares = np.linspace(starts[0], starts[-1], 8 * self.threads + 1)
            tasks = list(pairwise(np.unique(starts[np.searchsorted(starts, shares)]).tolist()))
            lists += pool.run(lambda task: add(*task, copies[0]), tasks, self.threads)
        return np.concatenate(lists)

    def add_copies(self, copies: NDArray, lattice: NDArray, carry: NDArray | None) -> None:
        def add(start: int, stop: int) -> None:
            for copy in copies:
                lattice[start:stop] += copy[start:stop]

        work = add if carry is None else partial(kernels.move_copies, copies, lattice, carry)
        self.split(work, len(lattice), 0.6 * len(copies))

    def band_matrices(self, nodes: NDArray, blocks: NDArray, size: int, formula: BandFormula) -> list[NDArray]:
        rows = int((blocks[:, 1] - blocks[:, 0]).sum())
        matrices = [self.empty((rows, BAND)), self.empty((rows, BAND))]
        self.split(
            lambda *span: steering.fill_bands(nodes, blocks, size, *formula, *matrices, *span),
            len(blocks),
            BAND * (1 + rows / len(blocks)),
        )
        return matrices

    def band(self, lattice: NDArray, band: Band) -> NDArray:
        width, lengths = lattice.shape[1], (band.blocks[:, 1] - band.blocks[:, 0]).tolist()
        nanoseconds = 0.7 * (8 + sum(lengths) / len(lengths)) * min(width + 2, 64)
        if width == 1:
            out = self.empty((len(lengths) * BAND,))
            self.split(
                partial(kernels.band_of_column, lattice, band.blocks, band.matrix, out), len(lengths), nanoseconds
            )
            return out[None, : band.outputs]
        out, longest = self.empty((width, band.outputs)), max(1, *lengths)

        def work(start: int, stop: int) -> None:
            room = np.empty(longest * kernels.PANEL), np.empty(longest, np.int64)
            kernels.band(lattice, band.blocks, band.matrix, out, *room, start, stop)

        self.split(work, len(lengths) * -(-width // 64), nanoseconds)
        return out

    def band_pages(self, pages: NDArray, positions: NDArray, tasks: NDArray, band: Band) -> NDArray:
        out, links = self.empty((len(tasks), pages.shape[1])), 1 + (tasks[:, 2] - tasks[:, 1]).mean()
        inputs = pages, positions, tasks, band.blocks, band.matrix, out
        self.split(lambda *span: sparse.band(*inputs, *span), len(tasks), 0.2 * links * pages.shape[1])
        return out

    def gather(
        self, x: NDArray, mesh: Mesh, taps: NDArray, value: NDArray, upper: NDArray, table: PageTable | None = None
    ) -> tuple[NDArray, NDArray]:
        (m, d), order = x.shape, len(taps)
        results, spline = (self.empty((m,)), self.empty((m,))), (taps, (0,) * order)
        # In a lattice that no cache holds, neighbours are read one after another.
        is_large = table or (value.size > _COPIED_NODES // 2 and m >= _LEAST_SORTED)
        rows = self._columns(x, mesh, table)[0] if is_large else NO_ROWS
        if table:
            work = partial(sparse.gather, read_only(x), rows, tuple(mesh), *spline, table.slots, page_cells(mesh).sizes)
        else:
            work = partial(kernels.gather, read_only(x), rows, mesh.transform, mesh.sizes, *spline)
        self.split(partial(work, value, upper, *results), m, 4 + order ** (d - 1))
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
        return self._collect(lambda *task: kernels.certify(*inputs, *task), len(values), 1.2)

    def cells(self, x: NDArray, mesh: Mesh) -> NDArray:
        x, cells = read_only(x), self.empty((len(x),), np.int32)
        self.split(lambda *span: kernels.find_cells(x, mesh.transform, mesh.sizes, cells, *span), len(x), x.shape[1])
        return cells

    def weigh_cells(self, cells: NDArray, w: NDArray | None, scale: float, size: int) -> NDArray:
        w, copies = weights_or_empty(w), np.zeros((self.copies(size, len(cells) // 16), size))
        self._into_copies(lambda *task: kernels.weigh_cells(cells, w, scale, *task), len(cells), copies)
        return copies.sum(axis=0) if len(copies) > 1 else copies[0]

    def select_cells(self, cells: NDArray, wanted: NDArray) -> NDArray:
        return self._collect(lambda *task: kernels.select_cells(cells, wanted, *task), len(cells), 0.5)
