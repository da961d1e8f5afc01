"""What a back end provides, and the records that the engine hands to it."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpukde.backend.constants import DECAY, UNSCALED

# Contiguous memory on a back end. It has `shape`, `dtype`, `nbytes`, `len`, `reshape` and slices of rows.
Buffer = Any
# Hears what share of an operation is done.
Report = Callable[[float], None]


class BackendError(RuntimeError):
    """A back end is missing or broken."""


class Profile(NamedTuple):
    """A kernel against the whitened distance r. By `family`: 2^-r^a, or up to r = 1, (1 - r^a)^b or cos^b(pi r / 2)."""

    family: int
    a: int
    b: int


GAUSSIAN = Profile(DECAY, 2, 1)


class Term(NamedTuple):
    """What the pair loop is compiled for: weighted terms in `d` dimensions, summed in `precision`.

    The other fields say which `Details` come with it.
    """

    d: int
    precision: str
    profile: Profile = GAUSSIAN
    scaling: int = UNSCALED
    skips: bool = False
    # Whether it has moments or caps, which only careful arithmetic works out.
    careful: bool = False

    @property
    def folded(self) -> bool:
        """Whether the weight goes into the dot product, as it can for Gaussians of one width."""
        return self.profile == GAUSSIAN and self.scaling == UNSCALED

    @property
    def unit(self) -> float:
        """The largest relative error of one rounding."""
        return 2.0**-24 if self.precision == "float32" else 2.0**-53


class Details(NamedTuple):
    """What sets a sum apart from one of plain Gaussians. Buffers that do not apply are empty."""

    profile: Profile
    # Factors on the squared distances: for each source, with their least and largest in each box, or for each target.
    source_scales: Buffer
    scale_ranges: Buffer
    target_scales: Buffer
    # For each target, the place of the source that it leaves out, or -1.
    own: Buffer
    # For each axis: 0 if it adds its squared difference to the squared distance. Otherwise it adds its gap, which is
    # the size of its difference up to this cap, and a moment takes that gap in place of a polynomial.
    caps: Buffer
    # (moments, factors, 2): an axis and an order. A moment sums the terms' slopes times the Hermite polynomials of
    # those orders in (source - target) / UNITS. A slope is -d(term)/d(distance^2) / ln 2: for a Gaussian, the term.
    hermites: Buffer
    # If positive, each moment is held to the tolerance, and 2^steepness times a box's bound covers its moments.
    steepness: float


class Frame(NamedTuple):
    """Whitened coordinates z = matrix (x - origin), in which a term is its profile at |z - z'|.

    `matrix` is one column that holds a diagonal, or square, and then above FULL_AXES lower triangular. No point
    has |z| over `reach`. If `wide`, one float64 is too coarse for z, and tiles carry its remainder too.
    """

    origin: NDArray
    matrix: NDArray
    reach: float
    wide: bool


class Tree(NamedTuple):
    """A complete k-d tree. Node i sends z to child 2i + 1 if z[axes[i]] >= cuts[i], and else to child 2i."""

    axes: NDArray
    cuts: NDArray


class Tiles(NamedTuple):
    """`size` whitened rows in tiles. The last tile is filled up with copies of the last row, which weigh nothing.

    `exact` is (tiles, d, TILE) float64. Sources have two more rows, the weight's exponent and its mantissa.
    `low` is (tiles, d, TILE) of remainders in a wide frame, and otherwise has no tiles.
    """

    size: int
    exact: Buffer
    low: Buffer


class FastTiles(NamedTuple):
    """Source tiles relative to their centres, in a term's precision.

    `local` is (tiles, d + 1, TILE): twice the offsets, and the constant part of the exponent, weight included.
    For a term that is not folded, two more rows hold the weight (for DECAY, its log2) and the scale.
    `info` is (tiles, d + 3): the centre, RADIUS, the TOP weight exponent and the SPREAD of those exponents.
    `boxes` is a heap whose last nodes are the tiles. A node holds d minima, d maxima and log2 of its weight.
    """

    local: Buffer
    info: Buffer
    boxes: Buffer


class SmallGroups(NamedTuple):
    """Groups of raw points `x`, each from row `spans[g, 0]` up to row `spans[g, 1]`, and with a frame's matrix.

    A row of `weights` is a weight's log2 and its sign; none means weights of 1. `locations` is (groups, m, d), or
    (1, m, d) if they share them.
    """

    x: Buffer
    weights: Buffer
    spans: Buffer
    matrices: Buffer
    locations: Buffer


class Mesh(NamedTuple):
    """Regular nodes or cells, `sizes` of them, among which x is at matrix (x - anchor) + offset.

    `transform` stacks the anchor, the offset and the matrix. On a lattice, a position touches the node that it
    rounds down to and the next ones, and the `guard` nodes at each end of an axis take every point beyond.
    """

    transform: NDArray
    sizes: tuple[int, ...]
    guard: int = 0


class Band(NamedTuple):
    """A matrix from the nodes on one axis to `outputs` places, in blocks of BAND outputs.

    A row of `blocks` holds a block's first node, the node after its last, and its first row in `matrix`.
    """

    outputs: int
    blocks: Buffer
    matrix: Buffer


class Certificate(NamedTuple):
    """A value, stored times 2^shift, counts if its error is within `tolerance` of it, plus `floor`, plus `share`
    of the total that it is added to.

    Its error is the distance to its upper bound, plus `rounding` of itself. A `signed` value comes with its error's
    excess over the tolerance instead.
    """

    tolerance: float
    rounding: float
    floor: float
    share: float
    shift: float
    signed: bool


class Budget(NamedTuple):
    """A sum may be off by `tolerance` times itself, plus 2^log2_floor."""

    tolerance: float
    log2_floor: float

    @property
    def highest_shift(self) -> float:
        """Terms far below the floor need not be brought into range."""
        return float(math.ceil(20 - self.log2_floor)) if self.log2_floor > -math.inf else 1e308


class DeviceView(NamedTuple):
    """A caller's array on a GPU. Strides are in bytes, and a `device` of None is the current one."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    stream: int | None
    device: int | None

    @property
    def is_plain(self) -> bool:
        """Whether it is float64 in C order."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.dtype == np.float64 and all(
            length <= 1 or stride == 8 * math.prod(self.shape[axis + 1 :])
            for axis, (length, stride) in enumerate(steps)
        )

    @property
    def addresses(self) -> tuple[int, int]:
        """Where its memory starts and stops."""
        spans = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        start = self.pointer + sum(span for span in spans if span < 0)
        return start, start + (sum(map(abs, spans)) + self.dtype.itemsize if all(self.shape) else 0)


class Backend(Protocol):
    """Operations on buffers. Rows `x` are (n, d) float64, weights `w` are (n,) or None, and indices are int32.

    A `state` is (parts, rows, targets) float64: SUM, SHIFT, SLACK and any MOMENTS, for each part that the tiles are
    split in. Moments start at zero.
    """

    name: str
    # The GPU's index, or None for the CPU.
    device: int | None
    # Equal for back ends that can use each other's buffers.
    key: Hashable
    description: str
    # How many CPU cores it is worth, and how many it may use.
    power: float
    threads: int

    def session(self) -> AbstractContextManager[None]:
        """Every other operation runs inside this. It ends with all work done."""

    def free_memory(self) -> int: ...
    def synchronize(self) -> None: ...
    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Buffer: ...
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Buffer: ...
    def clear(self, buffer: Buffer) -> Buffer: ...
    def upload(self, array: NDArray) -> Buffer: ...
    def download(self, buffer: Buffer) -> NDArray: ...

    def box(self, x: Buffer) -> NDArray | None:
        """Each column's minimum and maximum as (2, d), or None if a value is not finite."""

    def select(self, x: Buffer, w: Buffer | None, which: int) -> Buffer:
        """The indices of the BAD rows, or of the good ones whose weight is POSITIVE or NEGATIVE."""

    def take(self, x: Buffer, rows: Buffer) -> Buffer:
        """Those rows of points or weights."""

    def expand(self, axes: Sequence[NDArray], columns: tuple[int, ...], start: int, nodes: Buffer | int) -> Buffer:
        """Nodes of a grid, counted from node `start`: so many, or those listed. Axis i fills `columns[i]`."""

    def weight_sums(self, w: Buffer, scale: float) -> NDArray:
        """Rows of (part of the sum of scale w, its remainder, part of the sum of its squares)."""

    def moments(self, x: Buffer, w: Buffer | None, centre: NDArray, scale: NDArray, weight_scale: float) -> NDArray:
        """The lower triangle of sum(weight_scale w u u'), where u is ((x - centre) scale, 1)."""

    def order(self, x: Buffer, frame: Frame, guide: Tree) -> Buffer:
        """The rows, sorted by their leaf."""

    def whiten(
        self,
        x: Buffer,
        w: Buffer | None,
        order: Buffer | None,
        frame: Frame,
        weight_exponent: int,
        gains: Buffer | None,
        tiles: Tiles,
    ) -> None:
        """Fill `tiles`, with weights of |w| 2^(gain - weight_exponent). `gains` are in the order of the tiles."""

    def localise(self, term: Term, tiles: Tiles, scales: Buffer | None, fast: FastTiles) -> None:
        """Fill `fast`."""

    def parts(self, term: Term | None, tiles: int, targets: int) -> int:
        """How many parts keep the back end busy in the pair loop, or with no `term` in `careful`."""

    def careful(
        self, sources: Tiles, targets: Tiles, details: Details | None, budget: Budget, state: Buffer, report: Report
    ) -> None:
        """Fill `state` with sums of every pair in careful arithmetic."""

    def seed(
        self,
        term: Term,
        sources: Tiles,
        fast: FastTiles,
        targets: Tiles,
        details: Details | None,
        budget: Budget,
        share: float,
        state: Buffer,
    ) -> Buffer:
        """Start `state`, with `share` of a near tile's sum and the floor as slack. Return those tiles' indices."""

    def pairs(
        self,
        term: Term,
        sources: Tiles,
        fast: FastTiles,
        tiles: range,
        targets: Tiles,
        details: Details | None,
        homes: Buffer,
        tolerance: float,
        prune: bool,
        state: Buffer,
        report: Report,
    ) -> None:
        """Sum a range of source tiles into a seeded `state`, off by at most its slack plus `tolerance` of the sum."""

    def copies(self, nodes: int, n: int) -> int:
        """How many copies of a lattice let `n` points be spread in parallel."""

    def spread(self, x: Buffer, w: Buffer | None, scale: float, mesh: Mesh, taps: NDArray, copies: Buffer) -> None:
        """Add scale |w| to the (copies, nodes) of a lattice, with the spline whose polynomials are `taps`."""

    def fold(self, copies: Buffer, lattice: Buffer, carry: Buffer | None) -> None:
        """Add the copies to the lattice. With a `carry`, do so by Kahan's sum and clear them for more."""

    def band(self, lattice: Buffer, band: Band) -> Buffer:
        """Apply a band to the first axis of (nodes, width), and put that axis last: (width, outputs)."""

    def gather(self, x: Buffer, mesh: Mesh, taps: NDArray, value: Buffer, upper: Buffer) -> tuple[Buffer, Buffer]:
        """Read two lattices with a spline. Off the mesh, the first gives zero and the second infinity."""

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

    def merge(self, state: Buffer, row: int, mix: NDArray, order: Buffer | None, sums: Buffer, shifts: Buffer) -> None:
        """Add the state's sums to the totals at `order`: every other one from `row` on, each times its `mix`.

        A total is its sum over 2^shift.
        """

    def sum_groups(self, groups: SmallGroups, profile: Profile, single: bool) -> tuple[Buffer, Buffer]:
        """The flat totals of each group at each of its locations. If `single`, exponentials may be float32."""

    def cumulate(
        self, columns: Buffer, extents: Buffer, edges: Buffer, layout: NDArray, series: NDArray, report: Report
    ) -> NDArray:
        """For each row of `edges`, the sum over points of their weight times their mass between those edges.

        `columns` is (tiles, d + 2, TILE): raw coordinates, weights and scales. `extents` is (tiles, 2 d + 1): where
        a tile's kernels start and stop, and its weight. The rows of `layout` give each edge's axis, in order, its
        sign, and 1 / reach. From a kernel's centre to u times its reach, its mass is the Chebyshev `series` in 2u - 1.
        """

    def finish(
        self, sums: Buffer, shifts: Buffer, x: Buffer | None, log2_scale: float, least: float, log: bool
    ) -> None:
        """Scale totals in place into densities, zero under `least`, or their logs. `x` are their locations."""


class DeviceBackend(Backend, Protocol):
    """A back end that can reach callers' arrays on its GPU. Positions count their elements in C order."""

    total_memory: int

    def read(self, view: DeviceView, start: int, stop: int, copy: bool = False) -> Buffer:
        """Those elements as float64: in place if they are so already, unless `copy`."""

    def write(self, view: DeviceView, start: int, values: Buffer) -> None: ...

    def fetch(self, buffer: Buffer) -> NDArray:
        """`download`, outside any session."""
