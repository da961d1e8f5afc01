"""What a back end provides."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpukde.backend.arrays import Array
from gpukde.backend.channels import ChannelKernels
from gpukde.backend.lattice import LatticeKernels
from gpukde.backend.pairs import PairKernels
from gpukde.backend.products import ProductKernels
from gpukde.backend.records import Buffer, DeviceView, Line, Profile, SmallGroups
from gpukde.backend.strips import StripKernels
from gpukde.saving import read_format, stamped


class BackendError(RuntimeError):
    """A back end that was asked for by name is missing or broken. The message says why, and what to install.

    Examples
    --------
    >>> from gpukde import evaluate
    >>> try:
    ...     density = evaluate([0.0], [0.0], bw=1.0, backend="cupy")
    ... except BackendError:
    ...     density = evaluate([0.0], [0.0], bw=1.0, backend="cpu")
    """

    __module__ = "gpukde"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, stamped(vars(self))

    def __setstate__(self, saved: Any) -> None:
        super().__setstate__(read_format(saved, type(self))[1])


class Backend(Protocol):
    """Memory, and passes over rows. Each method's kernels are an attribute, which is loaded when it is first used.

    Rows `x` are (n, d) float64, weights `w` are (n,) or None, and indices are int32.
    """

    name: str
    # Equal for back ends that can use each other's buffers.
    key: Hashable
    description: str
    # How many CPU cores it is worth, and how many it may use.
    power: float
    threads: int
    # How many times as long float64 arithmetic takes as on a CPU or a data-centre GPU, beside float32.
    float64_cost: float
    # The bytes that this call may use.
    room: int

    @property
    def device(self) -> int | None:
        """The GPU's index, or None for the CPU."""

    @property
    def xp(self) -> Any:
        """The array namespace: CuPy on its back end, and otherwise NumPy."""

    @property
    def pairs(self) -> PairKernels: ...
    @property
    def strips(self) -> StripKernels: ...
    @property
    def lattice(self) -> LatticeKernels: ...
    @property
    def products(self) -> ProductKernels: ...
    @property
    def channels(self) -> ChannelKernels: ...

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Buffer: ...
    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Buffer: ...
    def clear(self, buffer: Buffer) -> Buffer: ...
    def download(self, buffer: Buffer) -> NDArray: ...

    def upload(self, array: Array) -> Buffer:
        """The values of an array of NumPy or CuPy, in place if they are here already."""

    def array(self, values: Buffer | Array) -> Array:
        """The values as an array of `xp`, in place if possible."""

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

    def outer_sums(self, x: Buffer, w: Buffer | None, centre: NDArray, scale: NDArray, weight_scale: float) -> NDArray:
        """The lower triangle of sum(weight_scale w u u'), where u is ((x - centre) scale, 1)."""

    def near_images(self, x: Buffer, among: Buffer | None, image: NDArray, joined: bool, room: Buffer) -> Buffer:
        """Those rows `among` some or all whose image is at a squared distance under their `room` from a box.

        `image` stacks each axis's sign, offset, low end, high end and scale. Unless `joined`, the farthest axis counts.
        """

    def merge(self, state: Buffer, row: int, mix: NDArray, order: Buffer | None, sums: Buffer, shifts: Buffer) -> None:
        """Add the state's sums to the totals at `order`: every other one from `row` on, each times its `mix`.

        A total is its sum over 2^shift.
        """

    def sum_groups(self, groups: SmallGroups, profile: Profile, single: bool, sums: Buffer) -> Buffer:
        """Fill the flat `sums` of each group at its locations, and return their shifts. `single` allows float32."""

    def sweep(self, profile: Profile, series: NDArray, line: Line, at: Buffer, left: Buffer, right: Buffer) -> Buffer:
        """A state with a part for each side of the sorted targets: the points before `left`, and from `right` on.

        Those two are int64. A compact kernel is the `series` in powers of 1 - r.
        """

    def finish(
        self, sums: Buffer, shifts: Buffer, x: Buffer | None, log2_scale: float, least: float, log: bool
    ) -> None:
        """Scale totals in place into densities, zero under `least`, or their logs. `x` are their locations."""


class DeviceBackend(Backend, Protocol):
    """A back end that can reach callers' arrays on its GPU. Positions count their elements in C order."""

    total_memory: int

    @property
    def device(self) -> int: ...

    def session(self) -> AbstractContextManager[None]:
        """Every other operation runs inside this. It ends with all work done."""

    def hold(self, buffers: object) -> None:
        """Keep buffers alive until the work on them is done, though another thread may drop them from a cache."""

    def synchronize(self) -> None: ...

    def watching_memory(self) -> AbstractContextManager[None]:
        """Raises MemoryError if an allocation within it has failed, even one that the GPU package has hidden."""

    def free_memory(self) -> int:
        """The bytes that are free now, those that lie idle in the package's pool included."""

    def settle(self) -> None:
        """Wait for the queued work, and let go of what was held for it."""

    def release(self, limit: float) -> None:
        """Give the pool's idle memory back to the driver, if there is more of it than `limit`."""

    def read(self, view: DeviceView, start: int, stop: int, copy: bool = False) -> Buffer:
        """Those elements as float64: in place if they are so already, unless `copy`."""

    def write(self, view: DeviceView, start: int, values: Buffer) -> None: ...

    def fetch(self, buffer: Buffer) -> NDArray:
        """`download`, outside any session."""
