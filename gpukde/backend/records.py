"""The records that the engine hands to a back end."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.constants import DECAY, UNSCALED
from gpukde.saving import former_names

# Pickles of format 0 look for `Frame` here.
__getattr__ = former_names(__name__)

# Contiguous memory on a back end. It has `shape`, `dtype`, `nbytes`, `len`, `reshape` and slices of rows.
Buffer = Any
# Hears what share of an operation is done.
Report = Callable[[float], None]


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
    # Whether it has moments or caps, which only the float64 fallback works out.
    fallback: bool = False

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


class Whitening(NamedTuple):
    """Whitened coordinates z = matrix (x - origin), in which a term is its profile at |z - z'|.

    `matrix` is one column that holds a diagonal, or square, and then above FULL_AXES lower triangular. No point
    has |z| over `reach`. If `wide`, one float64 is too coarse for z, and tiles carry its remainder too.
    """

    origin: NDArray
    matrix: NDArray
    reach: float
    wide: bool

    @property
    def is_diagonal(self) -> bool:
        return self.matrix.shape[1] == 1


class Tree(NamedTuple):
    """A complete k-d tree. Node i sends z to child 2i + 1 if z[axes[i]] >= cuts[i], and else to child 2i."""

    axes: NDArray
    cuts: NDArray


class Tiles(NamedTuple):
    """`size` whitened rows in tiles. The last tile is filled up with copies of the last row, which weigh nothing.

    `exact` is (tiles, d, TILE) float64. Sources have two more rows, the weight's exponent and its mantissa.
    `low` is (tiles, d, TILE) of remainders in a wide whitening, and otherwise has no tiles.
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
    """Groups of raw points `x`, each from row `spans[g, 0]` up to row `spans[g, 1]`, and with a whitening's matrix.

    A row of `weights` is a weight's log2 and its sign; none means weights of 1. `locations` is (groups, m, d), or
    (1, m, d) if they share them.
    """

    x: Buffer
    weights: Buffer
    spans: Buffer
    matrices: Buffer
    locations: Buffer


class Line(NamedTuple):
    """Sorted 1-D points, their weights or None, and the scale that whitens their distances."""

    x: Buffer
    w: Buffer | None
    scale: float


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


class Nearness(NamedTuple):
    """For each of some locations, what a sample of points shows. Lengths are in bandwidths.

    The `near` points are those whose squared distance is within a margin of the least: they are counted among all,
    and among the first eighth alone.
    """

    least_square: NDArray
    near: NDArray
    near_of_few: NDArray
    gaussian_sum: NDArray
    # The NEIGHBOURS-th least squared distance.
    farther_square: NDArray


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

    def columns(self, start: int, stop: int) -> "DeviceView":
        """That slice of its last axis."""
        return self._replace(pointer=self.pointer + start * self.strides[-1], shape=(*self.shape[:-1], stop - start))

    @property
    def addresses(self) -> tuple[int, int]:
        """Where its memory starts and stops."""
        spans = [(length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True)]
        start = self.pointer + sum(span for span in spans if span < 0)
        return start, start + (sum(map(abs, spans)) + self.dtype.itemsize if all(self.shape) else 0)
