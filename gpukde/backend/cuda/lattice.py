"""Launches the kernels of the lattice method."""

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import BAND, SIDE
from gpukde.backend.cuda.device import Device, Launches
from gpukde.backend.cuda.source import COLUMNS, WARP, Program, splines
from gpukde.backend.lattice import BandFormula, PageTable, Sieve
from gpukde.backend.records import Band, Buffer, Certificate, Mesh

_NODES, _BANDS = Program("nodes.cu"), Program("bands.cu")
# Copies of a small lattice keep atomics apart. Together they should still fit the L2 cache.
_MOST_COPIES, _COPIED_NODES = 64, 1 << 21


def upload_mesh(gpu: Device, mesh: Mesh, taps: NDArray | None = None) -> tuple[Buffer, Buffer]:
    """The mesh and the taps, in one transfer."""
    both = gpu.upload(np.concatenate([mesh.transform.ravel(), mesh.sizes, () if taps is None else taps.ravel()]))
    return both, both[mesh.transform.size + len(mesh.sizes) :]


def _splines(d: int, taps: NDArray, single: bool, table: PageTable | None) -> Program:
    program, macros = splines(d, len(taps)), [("TAP", "float")] * single + [("PAGED", 1)] * bool(table)
    return program._replace(macros=(*program.macros, *macros))


class CudaLattice(Launches):
    def copies(self, nodes: int, n: int) -> int:
        return max(1, min(_MOST_COPIES, _COPIED_NODES // nodes, n // nodes))

    def spread(
        self,
        x: Buffer,
        w: Buffer | None,
        scale: float,
        mesh: Mesh,
        taps: NDArray,
        single: bool,
        sieve: Sieve | None,
        copies: Buffer,
        table: PageTable | None = None,
    ) -> Buffer:
        (n, d), slots = x.shape, table.slots if table else None
        program = _splines(d, taps, bool(single), table)
        arguments = x, w, n, scale, upload_mesh(self._gpu, mesh)[0], mesh.guard, slots, len(copies), copies
        if sieve:
            return self._gpu.collect(
                program, "kde_spread", n, *arguments, upload_mesh(self._gpu, sieve.mesh)[0], sieve.wanted
            )
        self._gpu.launch(program, "kde_spread", n, *arguments, None, None, None, None)
        return self._gpu.empty((0,), np.int32)

    def add_copies(self, copies: Buffer, lattice: Buffer, carry: Buffer | None) -> None:
        self._gpu.launch(_NODES, "kde_add_copies", len(lattice), copies, *copies.shape, lattice, carry)

    def band_matrices(self, places: NDArray, blocks: NDArray, size: int, formula: BandFormula) -> list[Buffer]:
        step, reach, valid, edge, value, odd, error, weight, blur = formula
        lengths = (blocks[:, 1] - blocks[:, 0]).tolist()
        polynomials = [len(value)], value, [len(error)], error, [len(weight)], weight
        tables = self._gpu.upload(np.concatenate([places.ravel(), blocks.ravel(), *polynomials]))
        matrices, count, longest = [self._gpu.empty((sum(lengths), BAND)) for _ in range(2)], len(blocks), max(lengths)
        inputs = tables, count, longest, size, step, reach, valid, edge, odd, blur
        self._gpu.launch(_BANDS, "kde_fill_bands", count * longest * WARP, *inputs, *matrices)
        return matrices

    def band(self, lattice: Buffer, band: Band) -> Buffer:
        width = lattice.shape[1]
        out, threads = self._gpu.empty((width, band.outputs)), -(-width // COLUMNS) * len(band.blocks) * WARP
        self._gpu.launch(_BANDS, "kde_band", threads, lattice, width, band.blocks, band.matrix, band.outputs, out)
        return out

    def band_pages(self, pages: Buffer, positions: NDArray, tasks: NDArray, band: Band) -> Buffer:
        out, width = self._gpu.empty((len(tasks), pages.shape[1])), pages.shape[1] // SIDE
        inputs = pages, width, self._gpu.upload(positions), self._gpu.upload(tasks), len(tasks)
        self._gpu.launch(_BANDS, "kde_band_pages", len(tasks) * width, *inputs, band.blocks, band.matrix, out)
        return out

    def gather(
        self, x: Buffer, mesh: Mesh, taps: NDArray, value: Buffer, upper: Buffer, table: PageTable | None = None
    ) -> tuple[Buffer, Buffer]:
        m, d = x.shape
        results = self._gpu.empty((m,)), self._gpu.empty((m,))
        inputs = x, m, upload_mesh(self._gpu, mesh)[0], table.slots if table else None, value, upper
        self._gpu.launch(_splines(d, taps, False, table), "kde_gather", m, *inputs, *results)
        return results

    def certify(
        self,
        values: Buffer,
        uppers: Buffer | None,
        certificate: Certificate,
        own: Buffer | None,
        failed: Buffer | None,
        rows: Buffer | None,
        sign: float,
        sums: Buffer,
        shifts: Buffer,
    ) -> Buffer:
        inputs = values, uppers, len(values), *certificate, own, failed
        return self._gpu.collect(_NODES, "kde_certify", len(values), *inputs, rows, sign, sums, shifts)

    def cells(self, x: Buffer, mesh: Mesh) -> Buffer:
        cells = self._gpu.empty((len(x),), np.int32)
        self._gpu.launch(_NODES, "kde_find_cells", len(x), x, *x.shape, upload_mesh(self._gpu, mesh)[0], cells)
        return cells

    def weigh_cells(self, cells: Buffer, w: Buffer | None, scale: float, size: int) -> NDArray:
        n = len(cells)
        copies, masses = self._gpu.zeros((self.copies(size, n), size)), self._gpu.zeros((size,))
        self._gpu.launch(_NODES, "kde_weigh_cells", n, cells, w, n, scale, *copies.shape, copies)
        self.add_copies(copies, masses, None)
        return self._gpu.download(masses)

    def select_cells(self, cells: Buffer, wanted: NDArray) -> Buffer:
        return self._gpu.collect(_NODES, "kde_select_cells", len(cells), cells, len(cells), self._gpu.upload(wanted))
