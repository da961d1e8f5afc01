"""What a back end provides for the lattice method."""

from typing import NamedTuple, Protocol

from numpy.typing import NDArray

from gpukde.backend.constants import SIDE
from gpukde.backend.records import Band, Buffer, Certificate, Mesh


class BandFormula(NamedTuple):
    """The entries of a band, for nodes `step` bandwidths apart and at distances t up to `reach`.

    A value is the Gaussian times `sharpened`, and if `odd` times t. Its upper bound adds `envelope` and what a
    rounding of t by `blur` can do, and is multiplied by `weight`. The polynomials are in t^2, and hold up to `valid`.
    Beyond that, and for a guard, the value is zero and the whole Gaussian counts as error. A guard's points are
    anywhere in the `edge` nodes at its end, or beyond.
    """

    step: float
    reach: float
    valid: float
    edge: float
    sharpened: NDArray
    odd: bool
    envelope: NDArray
    weight: NDArray
    blur: float


class Sieve(NamedTuple):
    """Lets those rows through whose cell of the `mesh` has a 1 in the bytes `wanted`."""

    mesh: Mesh
    wanted: Buffer


class PageTable(NamedTuple):
    """The pages that a sparse lattice holds, one after another, with their indices on each axis as rows of `corners`.

    For each of the `page_cells`, `slots` has the number of its page, counted from 1, or 0 if that is not held.
    """

    slots: Buffer
    corners: NDArray


def page_cells(mesh: Mesh) -> Mesh:
    """A cell for each page. SIDE is a power of two, so positions round just as they do on the mesh."""
    transform = mesh.transform.copy()
    transform[1:] /= SIDE
    return Mesh(transform, tuple(-(-size // SIDE) for size in mesh.sizes))


class LatticeKernels(Protocol):
    def copies(self, nodes: int, n: int) -> int:
        """How many copies of a lattice let `n` points be spread in parallel."""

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
        """Add scale |w| to the (copies, nodes) of a lattice, with the spline whose polynomials are `taps`.

        If `single`, the taps may be float32. Return the indices of the rows that the `sieve` holds back.
        With a `table` there is one copy and no sieve, and stencils that start in no page may be left out.
        """

    def add_copies(self, copies: Buffer, lattice: Buffer, carry: Buffer | None) -> None:
        """Add the copies to the lattice. With a `carry`, do so by Kahan's sum and clear them for more."""

    def band_matrices(self, places: NDArray, blocks: NDArray, size: int, formula: BandFormula) -> list[Buffer]:
        """The matrices of a value and its upper bound, from `size` nodes to (blocks, BAND) places given in nodes.

        A row of `blocks` is that of a `Band`, and then the guard.
        """

    def band(self, lattice: Buffer, band: Band) -> Buffer:
        """Apply a band to the first axis of (nodes, width), and put that axis last: (width, outputs)."""

    def band_pages(self, pages: Buffer, positions: NDArray, tasks: NDArray, band: Band) -> Buffer:
        """`band`, for the (count, nodes) of `pages` whose indices on the first axis are `positions`.

        A task makes one page of the result. It names its index among the outputs' pages, and a run of `pages` to sum.
        """

    def gather(
        self, x: Buffer, mesh: Mesh, taps: NDArray, value: Buffer, upper: Buffer, table: PageTable | None = None
    ) -> tuple[Buffer, Buffer]:
        """Read two lattices with a spline. Off the mesh or its pages, the first gives zero and the second infinity."""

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
        """Add sign times the values that pass, less `own`, to the totals at `rows`. Return the indices of the others.

        Those are also marked in `failed`, and what is marked there fails. With no `uppers`, nothing else does.
        """

    def cells(self, x: Buffer, mesh: Mesh) -> Buffer:
        """Each row's cell, in C order. The outermost cells reach to infinity."""

    def weigh_cells(self, cells: Buffer, w: Buffer | None, scale: float, size: int) -> NDArray:
        """The sum of scale |w| in each of `size` cells, with at least 1e-300 for each row."""

    def select_cells(self, cells: Buffer, wanted: NDArray) -> Buffer:
        """The indices of the rows whose cell has a 1 in the bytes `wanted`."""
