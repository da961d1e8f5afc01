"""Tables over callers' arrays. They convert to float64 a piece at a time, and never write."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.base import Backend, DeviceBackend
from gpukde.backend.records import Buffer, DeviceView
from gpukde.engine.tables import Table
from gpukde.inputs.libraries import interface_view


class CallersTable(Table, Protocol):
    """A table over a caller's array. `views` is that array, if it is on a GPU. A `lazy` one is in Dask's partitions."""

    views: tuple[DeviceView, ...]
    lazy: bool

    def snapshot(self, backend: Backend) -> "CallersTable":
        """A table that later changes to the caller's array do not reach."""


def reaches(backend: Backend, device: int | None) -> bool:
    """Whether a back end can address memory on that GPU."""
    return backend.device is not None and device in (None, backend.device)


class HostTable:
    """Rows in host memory, or if `mapped` in a file."""

    views: tuple[DeviceView, ...] = ()
    lazy = False

    def __init__(self, array: NDArray, mapped: bool = False) -> None:
        self.array, self._mapped, (self.n, self.d) = array, mapped, array.shape
        self._ready = array.dtype == np.float64 and array.flags.c_contiguous and array.flags.aligned

    def __reduce__(self) -> tuple[Any, ...]:
        return HostTable, (self.array,)

    def is_ready(self, backend: Backend) -> bool:
        return self._ready and backend.device is None

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        rows = self.array[start:stop]
        return backend.upload(rows if self._ready else np.array(rows, np.float64, order="C"))

    def snapshot(self, backend: Backend) -> "HostTable":
        """A copy, but a memory map stays in its file."""
        return self if self._mapped else HostTable(np.array(self.array, np.float64, order="C"))


class DeviceTable:
    """Rows on a GPU. `to_host` copies them for a back end that cannot reach them, and keeps their memory alive."""

    views: tuple[DeviceView, ...]
    lazy = False

    def __init__(self, view: DeviceView, to_host: Callable[[], NDArray], n: int, d: int) -> None:
        self.views, self._to_host, self.n, self.d = (view,), to_host, n, d

    def __reduce__(self) -> tuple[Any, ...]:
        return self._on_host.__reduce__()

    @cached_property
    def _on_host(self) -> HostTable:
        return HostTable(self._to_host().reshape(self.n, self.d))

    def is_ready(self, backend: Backend) -> bool:
        return reaches(backend, self.views[0].device) and self.views[0].is_plain

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        if not reaches(backend, self.views[0].device):
            return self._on_host.rows(backend, start, stop)
        values = cast(DeviceBackend, backend).read(self.views[0], start * self.d, stop * self.d)
        return values.reshape(stop - start, self.d)

    def snapshot(self, backend: Backend) -> "HostTable | DeviceTable":
        if not reaches(backend, self.views[0].device):
            return self._on_host
        copy = cast(DeviceBackend, backend).read(self.views[0], 0, self.n * self.d, copy=True)
        view = interface_view(copy, backend.device)
        return DeviceTable(view, partial(cast(DeviceBackend, backend).fetch, copy), self.n, self.d)
