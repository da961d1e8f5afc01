"""What a back end provides for sums with many columns of weights, and the records that go with it.

A *channel* is the positive or the negative part of one column. Arrays have their channels last, and a multiple of
CHANNEL_LANES of them. `sums` is (locations, channels), and a sum that could not be certified is NaN there.
"""

from typing import NamedTuple, Protocol

from numpy.typing import NDArray

from gpukde.backend.records import Band, Buffer, Details, Mesh, Report, Tiles


class SparseColumns(NamedTuple):
    """On the host: column j holds `values` in `rows`, each row once, from `starts[j]` up to `starts[j + 1]`."""

    starts: NDArray
    rows: NDArray
    values: NDArray


class Channels(NamedTuple):
    """Positive weights for points in tiles. `masks` and `offsets` are (tiles, channels).

    A mask has a bit for each point of the tile that has a weight. Those weights are in `values`, from the offset on.
    """

    masks: Buffer
    offsets: Buffer
    values: Buffer


class ChannelCertificate(NamedTuple):
    """A sum counts if its error is within `tolerance` of it, plus its channel's floor, plus `share` of what it is
    added to. `tolerance` and `floors` are what rounding, underflow and cut-offs have left of them."""

    tolerance: float
    share: float
    floors: Buffer


class ChannelKernels(Protocol):
    def survey(self, x: Buffer, w: Buffer, scales: Buffer, tallies: Buffer) -> None:
        """Add the (n, k) weights of the finite rows of `x` to (parts, TALLIES, k). Sums are of weights times scales."""

    def pack(self, w: Buffer, rows: Buffer, columns: NDArray, scales: NDArray, values: Buffer) -> Channels:
        """Channel c has those of scales[c] w[rows, columns[c]] that are positive and finite. They fill `values`."""

    def spread(self, x: Buffer, channels: Channels, mesh: Mesh, taps: NDArray, lattice: Buffer, spare: Buffer) -> None:
        """Fill a (nodes, channels) lattice from the points `x`, in the order of the tiles. `spare` is as large."""

    def band(self, lattice: Buffer, band: Band, out: Buffer) -> None:
        """Apply a band to the middle axis of (outer, nodes, inner), which gives (outer, outputs, inner)."""

    def gather(
        self,
        at: tuple[Buffer, Mesh, NDArray] | None,
        value: Buffer,
        upper: Buffer,
        certificate: ChannelCertificate,
        rows: Buffer | None,
        sums: Buffer,
    ) -> None:
        """Add a lattice to `sums` at `rows`: read `at` locations with a spline, or else node by node.

        The error is the distance to the `upper` lattice. With no `share`, what `sums` held is overwritten.
        """

    def sum_tiles(
        self,
        sources: Tiles,
        boxes: Buffer | None,
        details: Details,
        shift: float,
        targets: Tiles,
        channels: Channels,
        weights: Buffer,
        certificate: ChannelCertificate,
        rows: Buffer | None,
        sums: Buffer,
        report: Report,
    ) -> None:
        """As `gather`, for the sums over pairs times 2^shift. No term of weight 1 is over 2^PAIR_SHIFT.

        With `boxes`, tiles are left out where a channel's total in `weights` would be small enough at their distance.
        """

    def finish(
        self,
        sums: Buffer,
        negatives: NDArray,
        factors: NDArray,
        least: float,
        log: bool,
        x: Buffer | None,
        outside: Buffer | None,
        rows: Buffer | None,
        results: Buffer,
    ) -> tuple[Buffer, NDArray]:
        """Put densities, zero under `least`, in (locations, columns). Return the rows of `results` that failed in
        some column, and how many did in each. With `rows`, only failures in those rows are replaced.

        Column j is channel j, less channel `negatives[j]` unless that is -1. It is multiplied by the square of its
        factor, or with `log` that is added to its log. Locations `x` that are infinite or `outside` get zero.
        """
