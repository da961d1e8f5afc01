"""What a back end provides for the product method, which takes squared distances from one matrix product.

With whitened rows z and y about one centre, a term is w 2^-|z - y|^2 = 2^(2 z.y + log2 w - |z|^2) / 2^|y|^2. Both sides
are rounded to a `Format` and packed, so the product gives that first exponent only to within a margin.

A `state` is (parts, STATE_ROWS, targets) float64. Each part takes its own share of the sources, and calls add to it.
"""

from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.records import Buffer, Report

# Rows whose squared length is not under this are not packed. An int16 row has this length, so that no sum overflows.
WILD, INT16_LENGTH = 2.0**60, 32000
# Roundings in a term that comes from a product: the exponential, and additions before the sum is widened.
PRODUCT_ROUNDINGS = 16
# Carried values are added up in runs of so many sources.
CARRIED_RUN = 240
# After SUM, SHIFT and SLACK, a filter notes which row last set the shift. Targets that agree in it are near each other.
# It also keeps what rounding has taken from the SUM.
HOME, REMAINDER, STATE_ROWS = 3, 4, 5


class Format(NamedTuple):
    """How a number is stored: as so many `digits` of a NumPy type, each 256 times as fine as the one before.

    A format that `sums` is fine enough to give the terms themselves. The others only filter.
    """

    name: str
    dtype: str
    sums: bool
    digits: int = 1

    @property
    def itemsize(self) -> int:
        return self.digits * np.dtype(self.dtype).itemsize

    @property
    def real(self) -> str:
        """The type in which its exponents are put together."""
        return "float64" if self.dtype == "float64" else "float32"


INT8, INT16, FLOAT16 = (Format(name, name, False) for name in ("int8", "int16", "float16"))
INT24, FLOAT32, FLOAT64 = (
    Format("int24", "int8", True, 3),
    *(Format(name, name, True) for name in ("float32", "float64")),
)


class Packed(NamedTuple):
    """Rows that are rounded to `steps` times their `digits`, in the back end's layout. Rows of zeros fill it up."""

    format: Format
    digits: Buffer
    steps: Buffer


class Sources(NamedTuple):
    """Packed points, which are the `rows` of `x`. The other buffers have a value for each packed row.

    A product plus the source's `bias` is at least the exponent, if the target's margin is added too. The term that
    this gives, times the source's `doubt`, is half of what it may be too large by.
    """

    packed: Packed
    x: Buffer
    rows: Buffer
    log2_weights: Buffer
    biases: Buffer
    doubts: Buffer


class Locations(NamedTuple):
    """Packed targets, and the float64 rows `y` that they were made from. The other buffers are as in `Sources`.

    A pair's term is at most 2^(product + bias - offset). Each target leaves out its `own` row of the sources' `x`,
    unless that buffer is empty.
    """

    packed: Packed
    y: Buffer
    offsets: Buffer
    own: Buffer


class Refinement(NamedTuple):
    """How the pairs that pass a filter are summed: from the gaps (x - y) `scales[0]`. A pair may be left out if it
    adds under 2^-bits of what each output holds.

    With an `order` of 1 or 2, a pair also has k features: (`values` - `origins`) `axes[0]`, from the source's row and
    the target's. The values lie between `axes[1]` and `axes[2]`. `moments` is (parts, targets, 2, k): the sums of the
    terms times their features, and times their sizes to that power. In order 1 those count as outputs.
    """

    scales: Buffer
    bits: float
    order: int
    values: Buffer
    origins: Buffer
    axes: Buffer
    moments: Buffer


class ProductKernels(Protocol):
    @property
    def formats(self) -> tuple[Format, ...]:
        """Those that the processor has fast instructions for."""

    def pack_rows(self, x: Buffer, rows: Buffer | None, axes: NDArray, format: Format) -> tuple[Packed, Buffer]:
        """Pack z = (x - axes[1]) axes[0]: some `rows` of float32 or float64 as sources, or else all as targets.

        Also return three measures of each packed row: |z|^2, the squared length of what rounding took from it, and
        its share of the error of the product's own arithmetic. If |z|^2 is not under WILD, the row is packed as zeros.
        """

    def sum_products(
        self, sources: Sources, targets: Locations, carries: tuple[Buffer, Buffer] | None, state: Buffer, report: Report
    ) -> None:
        """Add each 2^(product + bias) to the SUM, to within PRODUCT_ROUNDINGS, and times its doubt to the SLACK.

        Only FLOAT64 `carries` values: (sources, k) of them, which are added times the terms to (targets, k).
        """

    def filter_products(
        self, sources: Sources, targets: Locations, refinement: Refinement, state: Buffer, report: Report
    ) -> None:
        """Add the terms that may be over 2^SLACK to the SUM, in float64, and raise the SLACK as the outputs grow."""
