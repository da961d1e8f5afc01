"""Tables over callers' arrays. They convert to float64 a piece at a time, and never write."""

import mmap
import zlib
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.arrays import Array, namespace
from gpukde.backend.cuda.runtime import DeviceBuffer
from gpukde.backend.protocol import Backend, DeviceBackend
from gpukde.backend.records import Buffer, DeviceView
from gpukde.engine.tables import GridTable, Table, stays_narrow
from gpukde.interop.libraries import interface_view

# A memory map of up to this size is copied like any array, and a larger one is checked in blocks of this size.
COPIED_BYTES, _CHECKED_BYTES = 1 << 24, 1 << 20
# Rows are changed in blocks of so many numbers, whose steps stay in a cache.
_CHANGED_NUMBERS = 1 << 16
# So many of a file's rows are held at a time, once they are changed.
_CHANGED_ROWS = 1 << 20


class CallersTable(Table, Protocol):
    """A table over a caller's array. `views` is that array, if it is on a GPU. A `lazy` one is in Dask's partitions."""

    views: tuple[DeviceView, ...]
    lazy: bool

    def snapshot(self, backend: Backend) -> "CallersTable":
        """A table that later changes to the caller's array do not reach, or else a `MappedTable`."""


def reaches(backend: Backend, device: int | None) -> bool:
    """Whether a back end can address memory on that GPU."""
    return backend.device is not None and device in (None, backend.device)


class HostTable:
    """Rows in host memory, or in a memory map."""

    views: tuple[DeviceView, ...] = ()
    lazy = False

    def __init__(self, array: NDArray) -> None:
        self.array, (self.n, self.d) = array, array.shape
        self._ready = array.dtype == np.float64 and array.flags.c_contiguous and array.flags.aligned

    def __reduce__(self) -> tuple[Any, ...]:
        return HostTable, (self.array,)

    def is_ready(self, backend: Backend) -> bool:
        return self._ready and backend.device is None

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        rows = self.array[start:stop]
        return backend.upload(rows if self._ready else np.array(rows, np.float64, order="C"))

    @property
    def is_narrow(self) -> bool:
        return bool(np.can_cast(self.array.dtype, np.float32))

    def narrow_rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        if self.array.dtype == np.float16:
            return backend.upload(registry.host(backend).products.from_halves(self.array[start:stop]))
        return backend.upload(np.require(self.array[start:stop], np.float32, ["C", "A", "E"]))

    def columns(self, start: int, stop: int) -> "HostTable":
        return HostTable(self.array[:, start:stop])

    @property
    def stays_in_file(self) -> bool:
        return self.array.nbytes > COPIED_BYTES and _memory_map_of(self.array) is not None

    def snapshot(self, backend: Backend) -> "HostTable":
        """A copy, but a large memory map stays in its file."""
        if self.stays_in_file:
            return MappedTable(self.array, backend.threads)
        return HostTable(np.array(self.array, np.float32 if stays_narrow(self) else np.float64, order="C"))


def _memory_map_of(array: Any) -> mmap.mmap | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if isinstance(array, mmap.mmap) else None


class MappedTable(HostTable):
    """Rows in a memory map that is too large to copy. It remembers their checksums, and so can tell if they change.

    A file's time of change would not do: writes through a map reach it late, or never.
    """

    def __init__(self, array: NDArray, threads: int) -> None:
        super().__init__(array)
        self._threads, self._size, self._checksums = threads, self._file_size(), self._read_checksums(threads)

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_unchanged()
        return super().__reduce__()

    def _file_size(self) -> int:
        try:
            return cast(mmap.mmap, _memory_map_of(self.array)).size()
        except OSError:
            # The memory has no file.
            return 0

    def _read_checksums(self, threads: int) -> list[int]:
        step = max(1, _CHECKED_BYTES // self.array[0].nbytes)

        def work(first: int, last: int) -> list[int]:
            blocks = (self.array[k * step : (k + 1) * step] for k in range(first, last))
            return [zlib.crc32(np.ascontiguousarray(block).view(np.uint8).data) for block in blocks]

        parts = registry.cpu(threads).split(work, -(-self.n // step), _CHECKED_BYTES / 4)
        return [checksum for part in parts for checksum in part]

    def check_unchanged(self) -> None:
        # Reading beyond the end of a file that was cut short would kill the process.
        if self._file_size() < self._size or self._read_checksums(self._threads) != self._checksums:
            raise ValueError(
                "a memory map of points or weights has changed since the estimate was made from it. Make the "
                "estimate again, or make it from np.array(memory_map), which is a copy."
            )

    def snapshot(self, backend: Backend) -> "MappedTable":
        return self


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

    @property
    def is_narrow(self) -> bool:
        return bool(np.can_cast(self.views[0].dtype, np.float32))

    def _in_place(self) -> Buffer | None:
        """Its memory, if that is whole rows of whole words."""
        view, row = self.views[0], self.d * self.views[0].dtype.itemsize
        plain = view.strides == (row, view.dtype.itemsize) and row % 4 == view.pointer % 4 == 0
        return DeviceBuffer(view.pointer, (self.n, self.d), view.dtype, self) if plain else None

    def narrow_rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        if not reaches(backend, self.views[0].device):
            return self._on_host.narrow_rows(backend, start, stop)
        rows = self._in_place() if self.views[0].dtype == np.float32 else None
        return self.rows(backend, start, stop) if rows is None else rows[start:stop]

    def columns(self, start: int, stop: int) -> "DeviceTable":
        view = self.views[0].columns(start, stop)
        return DeviceTable(view, lambda: self._on_host.array[:, start:stop], self.n, stop - start)

    def snapshot(self, backend: Backend) -> "HostTable | DeviceTable":
        if not reaches(backend, self.views[0].device):
            return self._on_host
        if stays_narrow(self) and (rows := self._in_place()) is not None:
            copy = backend.take(rows, backend.upload(backend.xp.arange(self.n, dtype=np.int32)))
        else:
            copy = cast(DeviceBackend, backend).read(self.views[0], 0, self.n * self.d, copy=True)
        view = interface_view(copy.reshape(self.n, self.d), backend.device)
        return DeviceTable(view, partial(cast(DeviceBackend, backend).fetch, copy), self.n, self.d)


class _CupyTable(DeviceTable):
    """Its view names no stream, because it may outlive the one that filled it."""

    def __init__(self, array: Array) -> None:
        view = DeviceView(array.data.ptr, array.shape, array.strides, array.dtype, None, array.device.id)
        super().__init__(view, array.get, *array.shape)
        self._array = array

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        if not reaches(backend, self.views[0].device):
            return super().rows(backend, start, stop)
        # This buffer keeps the memory alive after the table has gone.
        return backend.upload(self._array[start:stop])


class ChangedTable:
    """The rows of `source`, which `change` turns into rows of `d` numbers. They are changed where they are stored."""

    lazy = False

    def __init__(self, source: Any, change: Callable[[Array], Array], d: int) -> None:
        self.source, self._change, self.n, self.d = source, change, source.n, d
        self.views: tuple[DeviceView, ...] = getattr(source, "views", ())

    @property
    def stays_in_file(self) -> bool:
        return getattr(self.source, "stays_in_file", False)

    @property
    def breaks(self) -> list[int]:
        """Where chunks of points must start and end."""
        return [0, *range(_CHANGED_ROWS, self.n * self.stays_in_file, _CHANGED_ROWS), self.n]

    def is_ready(self, backend: Backend) -> bool:
        return False

    def rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        if backend.device is not None and (self.views or isinstance(self.source, GridTable)):
            return backend.upload(self._change(backend.array(self.source.rows(backend, start, stop))))
        rows, one = registry.host(backend).empty((stop - start, self.d)), registry.cpu(1)

        def work(first: int, last: int) -> None:
            for at in range(first, last, step := max(1, _CHANGED_NUMBERS // self.d)):
                end = min(at + step, last)
                rows[at:end] = self._change(self.source.rows(one, start + at, start + end))

        if self.views:
            # The threads must not each fetch a copy from the GPU.
            self.source.rows(one, 0, 0)
        registry.host(backend).split(work, len(rows), 5.0 * self.d)
        return backend.upload(rows)

    def snapshot(self, backend: Backend) -> "HostTable | ChangedTable":
        """The changed rows, unless those of the source are on a GPU or stay in their file."""
        if self.views or self.stays_in_file:
            return ChangedTable(self.source.snapshot(backend), self._change, self.d)
        return HostTable(self.rows(registry.host(backend), 0, self.n))


def _from_bfloat16(bits: Array) -> Array:
    wide = bits.astype(np.int32, order="C")
    wide *= 1 << 16
    return wide.view(np.float32)


class Bfloat16Table(ChangedTable):
    """Over a table of their bits as int16, because NumPy has no such type."""

    is_narrow = True

    def __init__(self, bits: HostTable | DeviceTable) -> None:
        super().__init__(bits, lambda rows: _from_bfloat16(rows).astype(np.float64), bits.d)

    def __reduce__(self) -> tuple[Any, ...]:
        return Bfloat16Table, (self.source,)

    def narrow_rows(self, backend: Backend, start: int, stop: int) -> Buffer:
        if self.views:
            return self.rows(backend, start, stop)
        return backend.upload(registry.host(backend).products.from_halves(self.source.array[start:stop]))

    def snapshot(self, backend: Backend) -> "HostTable | ChangedTable":
        if self.views or self.source.stays_in_file:
            return Bfloat16Table(self.source.snapshot(backend))
        return HostTable(_from_bfloat16(self.source.array))


def changed(table: Any, change: Callable[[Array], Array], d: int) -> Any:
    """A `ChangedTable`, or the same for Dask's partitions."""
    return table.mapped(change, d) if getattr(table, "lazy", False) else ChangedTable(table, change, d)


def stored(table: Any) -> Any:
    """The table that holds the caller's memory."""
    return table.source if isinstance(table, ChangedTable) else table


def worked_out(table: Any, backend: Backend) -> Any:
    """The same rows, for reading more than once: a change is made now if its result may be kept in memory."""
    in_memory = type(table) is ChangedTable and isinstance(table.source, HostTable)
    return table.snapshot(backend) if in_memory and not table.source.stays_in_file else table


def table_of(array: Array) -> HostTable | DeviceTable:
    """Over float64 rows, of NumPy or CuPy, that gpukde made itself."""
    xp = namespace(array)
    return HostTable(array) if xp is np else _CupyTable(xp.ascontiguousarray(array))
