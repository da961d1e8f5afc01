"""What a back end provides for sums over pairs.

A `state` is (parts, rows, targets) float64: SUM, SHIFT, SLACK and any MOMENTS, for each part that the tiles are split
in. Moments start at zero.
"""

from typing import Any, Protocol

from numpy.typing import NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.records import (
    Budget,
    Buffer,
    Details,
    FastTiles,
    Report,
    Term,
    Tiles,
    Whitening,
)


class PairKernels(Protocol):
    def order(self, x: Buffer, whitening: Whitening, guide: Any) -> Buffer:
        """The rows, sorted by their leaf in a k-d tree. The CPU takes that `Tree` as a guide. A GPU grows its own."""

    def whiten(
        self,
        x: Buffer,
        w: Buffer | None,
        order: Buffer | None,
        whitening: Whitening,
        weight_exponent: int,
        gains: Buffer | None,
        tiles: Tiles,
    ) -> None:
        """Fill `tiles`, with weights of |w| 2^(gain - weight_exponent). `gains` are in the order of the tiles."""

    def localise(self, term: Term, tiles: Tiles, scales: Buffer | None, fast: FastTiles) -> None:
        """Fill `fast`."""

    def parts(self, term: Term | None, tiles: int, targets: int) -> int:
        """How many parts keep the back end busy in the pair loop, or with no `term` in `fallback`."""

    def fallback(
        self, sources: Tiles, targets: Tiles, details: Details | None, budget: Budget, state: Buffer, report: Report
    ) -> None:
        """Fill `state` with sums of every pair in the float64 fallback."""

    def sum_tiles(
        self,
        term: Term,
        sources: Tiles,
        fast: FastTiles,
        targets: Tiles,
        details: Details | None,
        budget: Budget,
        share: float,
        prune: bool,
        state: Buffer,
        report: Report,
    ) -> None:
        """Fill `state` with sums that are within the budget.

        The parts together may spend `share` of a near tile's sum before they have summed anything.
        """

    def sum_bricks(
        self,
        sources: Tiles,
        boxes: Buffer,
        axes: Tiles,
        layout: NDArray,
        tolerance: float,
        floor: float,
        sums: Buffer,
        report: Report,
    ) -> None:
        """Add Gaussians, times 2^LATTICE_SHIFT for each axis, to those of a grid's `sums` that are not negative.

        Each may fall short by `tolerance` times itself, and the `floor`. The `boxes` are float64. The rows of `layout`
        give the size of each axis, the column of the points and of `axes` that it is, and the side of a brick.
        """

    def cumulate(
        self, columns: Buffer, extents: Buffer, edges: Buffer, layout: NDArray, series: NDArray, report: Report
    ) -> Array:
        """For each row of `edges`, the sum over points of their weight times their mass between those edges.

        `columns` is (tiles, d + 2, TILE): raw coordinates, weights and scales. `extents` is (tiles, 2 d + 1): where
        a tile's kernels start and stop, and its weight. The rows of `layout` give each edge's axis, in order, its
        sign, and 1 / reach. From a kernel's centre to u times its reach, its mass is the Chebyshev `series` in 2u - 1.
        """
