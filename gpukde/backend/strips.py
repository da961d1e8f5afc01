"""What a back end provides for summing a compact kernel strip by strip. Lengths are in the kernel's radii."""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.records import Buffer, Mesh

# Targets that share one walk over the strips, and the multiple that moments come in.
GROUP, MOMENT_LANES = 32, 8
# Lighter weights are raised to these, in float32 and in float64, so that no term inside the rim underflows.
LIGHTEST_SINGLE, LIGHTEST_DOUBLE = 2.0**-40, 2.0**-800


class Layout(NamedTuple):
    """The cells of a `mesh` are blocks, 2 long on each axis. The outermost also take all that lies beyond.

    A row of `blocks` holds a block's first cell and a number k. The block has k strips across each axis but the last.
    A strip runs along that axis, and has an empty cell and then `fineness` k others. `strips` holds each strip's
    first cell, and then the count of cells. Targets have a `winding` layout, in which every other strip runs backwards.
    """

    mesh: Mesh
    blocks: NDArray
    strips: NDArray
    fineness: int
    winding: bool
    # Whether any rows lie in the outermost blocks, or next to them.
    has_outliers: bool


class Sorted(NamedTuple):
    """Rows in the `order` of their cells, and where each cell `ends` in it.

    `columns` has their positions on each axis and their weights, and then some padding. The CPU also keeps those of
    sources as float32 `singles`, and notes whether their weights are all `ones`.
    """

    layout: Layout
    blocks: Buffer
    order: Buffer
    ends: Buffer
    columns: Buffer
    singles: Buffer = None
    ones: bool = False


class Polynomial(NamedTuple):
    """P(1 - |x - y|^2) as a sum of terms, each a function of x times one of y. P(v) starts with v^power, and has no
    negative coefficient.

    The terms are those of Taylor's series about 1 - |y|^2, in the dot product of (1, x, |x|^2) and (0, 2 y, -1). A row
    of `terms` holds its order n, its multinomial coefficient, and the indices of n of those entries, filled up with
    zeros. The first has order 0. Row n of `taylor` is P's nth derivative over n!, lowest power first; the last is zero.
    """

    power: int
    terms: NDArray
    taylor: NDArray

    def at_rim(self, is_slope: bool) -> tuple[int, NDArray, float]:
        """P, or its derivative over `power`, as a power of v times a series, highest power first. The series makes
        the errors of that power at most so many times as large."""
        lower = self.power - is_slope
        series = self.taylor[int(is_slope), lower : self.taylor.shape[1] - is_slope] / (self.power if is_slope else 1)
        return lower, series[::-1].copy(), float(series @ np.arange(1, len(series) + 1))


class Rounding(NamedTuple):
    """Pairs at the rim are summed in `precision`, with weights of at least `lightest`. Positions move a squared
    distance by at most `blur`."""

    precision: str
    lightest: float
    blur: float


class Slope(NamedTuple):
    """Asks for the kernels' slopes along a unit `direction`, over twice their power, which is at least 1."""

    direction: NDArray
    tolerance: float


class StripKernels(Protocol):
    def sort_into_strips(self, x: Buffer, w: Buffer | None, scale: float, layout: Layout) -> Sorted:
        """The rows, with weights of scale |w|."""

    def strip_moments(self, sources: Sorted, polynomial: Polynomial) -> Buffer:
        """For each cell, the weighted sum of each term's function of x over its strip, up to the cell's end.

        x is measured from the middle of its block.
        """

    def sum_strips(
        self,
        sources: Sorted,
        moments: Buffer,
        targets: Sorted,
        polynomial: Polynomial,
        rounding: Rounding,
        slope: Slope | None,
        values: Buffer,
        uppers: Buffer,
    ) -> None:
        """Add the sums to `values`, and the same plus a bound on their error to `uppers`.

        That bound is infinite where sources in the outermost blocks may count. With a `slope`, `uppers` gets the
        bound less the tolerance's share of the terms' sizes.
        """
