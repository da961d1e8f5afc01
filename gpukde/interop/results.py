"""Makes room for a result in the caller's library, or checks `out`, and lets the engine fill it."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gpukde.backend import registry
from gpukde.backend.memory import describe_bytes, host_memory
from gpukde.backend.protocol import Backend, DeviceBackend
from gpukde.backend.records import Buffer, DeviceView
from gpukde.interop.containers import Array, read
from gpukde.interop.libraries import DASK, Library, is_dask, is_instance
from gpukde.interop.tables import DeviceTable, HostTable, reaches, stored

_LAZY_BATCH = 1 << 26


class ResultTooLargeError(ValueError, MemoryError):
    """The request is bad input, and a lack of memory: callers may catch it as either."""


class _HostSink:
    def __init__(self, array: NDArray) -> None:
        self._array = array
        self._flat = array.reshape(-1) if array.flags.c_contiguous or array.ndim == 1 else array.flat
        self._in_place = array.flags.carray and array.dtype == np.float64

    def workspace(self, backend: Backend, start: int, stop: int) -> Buffer:
        if backend.device is not None or not self._in_place:
            return backend.zeros((stop - start,))
        return backend.clear(self._flat[start:stop])

    def commit(self, backend: Backend, start: int, workspace: Buffer) -> None:
        if backend.device is not None or not self._in_place:
            self.put(backend, start, workspace)

    def put(self, backend: Backend, start: int, values: Buffer) -> None:
        self._flat[start : start + len(values)] = backend.download(values)

    def _rows(self) -> NDArray:
        """With one axis for all the locations, if that needs no copy."""
        return self._array.reshape(-1, self._array.shape[-1]) if self._array.flags.c_contiguous else self._array

    def column(self, column: int) -> "_HostSink":
        return _HostSink(self._rows()[..., column])

    def put_block(self, backend: Backend, start: int, column: int, values: Buffer) -> None:
        block, (m, width) = backend.download(values), values.shape
        if (part := self._rows()[..., column : column + width]).ndim != 2:
            part.flat[start * width : (start + m) * width] = block.reshape(-1)
            return
        part = part[start : start + m]
        registry.host(backend).split(lambda first, last: np.copyto(part[first:last], block[first:last]), m, 5 + width)


class _DeviceSink:
    def __init__(self, view: DeviceView) -> None:
        self._view = view

    def workspace(self, backend: Backend, start: int, stop: int) -> Buffer:
        if not self._view.is_plain:
            return backend.zeros((stop - start,))
        return backend.clear(cast(DeviceBackend, backend).read(self._view, start, stop))

    def commit(self, backend: Backend, start: int, workspace: Buffer) -> None:
        if not self._view.is_plain:
            self.put(backend, start, workspace)

    def put(self, backend: Backend, start: int, values: Buffer) -> None:
        cast(DeviceBackend, backend).write(self._view, start, values)

    def column(self, column: int) -> "_DeviceSink":
        return _DeviceSink(self._view.columns(column, column + 1))

    def put_block(self, backend: Backend, start: int, column: int, values: Buffer) -> None:
        part = _DeviceSink(self._view.columns(column, column + values.shape[1]))
        part.put(backend, start * values.shape[1], values.reshape(values.size))


def _overlap(out: Array, table: Any) -> bool:
    if out.view is None:
        return isinstance(table, HostTable) and np.shares_memory(out.values, table.array)
    if not isinstance(table, DeviceTable):
        return False
    (start, stop), (other_start, other_stop) = out.view.addresses, table.views[0].addresses
    return max(start, other_start) < min(stop, other_stop)


def _read_out(out: Any, shape: tuple[int, ...], inputs: Sequence[Any]) -> Array:
    wrong = TypeError("out must be a writable float64 or float32 array or memory map.")
    if is_instance(out, "numpy.ma", "MaskedArray") or is_instance(out, "jax", "Array"):
        raise wrong
    if str(getattr(out, "dtype", None)).removeprefix("torch.") not in ("float64", "float32"):
        raise wrong
    if is_dask(out):
        raise wrong
    array = read(out, "out")
    on_host = out.flags.writeable if isinstance(out, np.ndarray) else is_instance(out, "torch", "Tensor") and out.is_cpu
    if array.view is None and not on_host:
        raise wrong
    if array.shape != shape:
        raise ValueError(f"out has shape {array.shape}, but the result has shape {shape}.")
    if any(_overlap(array, stored(table)) for table in inputs):
        raise ValueError("out shares memory with points, weights or grid. Pass a separate array.")
    return array


class Result:
    """A result of `shape`, in `out` or else in `library`. It must not overlap the tables in `inputs`."""

    def __init__(self, shape: tuple[int, ...], library: Library, out: Any, inputs: Sequence[Any]) -> None:
        self._shape, self._out = shape, out
        self._target = None if out is None else _read_out(out, shape, inputs)
        self._library = library if self._target is None else self._target.library
        self.views: tuple[DeviceView, ...] = ()
        if self._target is not None and self._target.view is not None:
            self.views = (self._target.view,)
        elif self._library.on_gpu:
            # A new array may take memory that work on its library's current stream still uses.
            self.views = (DeviceView(0, (0,), (8,), np.dtype(float), library.current_stream(), library.device),)
        self.nbytes = 8 * math.prod(shape) if out is None else 0
        if self._library is not DASK:
            self._check_room(host_memory())

    @property
    def dtype(self) -> str:
        """The name of the type: that of `out`, or what the library makes of float64."""
        like = self._library.from_host(np.zeros(1)) if self._out is None else self._out
        return str(like.dtype).removeprefix("torch.")

    def _check_room(self, room: int) -> None:
        if self.nbytes > room:
            raise ResultTooLargeError(
                f"the result, of shape {self._shape}, needs {describe_bytes(self.nbytes)} of memory, and there is "
                f"{describe_bytes(room)}. Use fewer locations in grid, or pass a memory map as out=."
            )

    def fill(self, backend: Backend, compute: Callable[[Any], None]) -> Any:
        """Call `compute` with a sink, and return what the caller should get."""
        library, target = self._library, self._target
        if library.on_gpu and reaches(backend, library.device):
            if target is not None and target.view is not None:
                compute(_DeviceSink(target.view))
                return self._out
            self._check_room(cast(DeviceBackend, backend).total_memory)
            memory = library.empty(self._shape, backend)
            compute(_DeviceSink(library.view(memory)))
            return library.adopt(memory, cast(DeviceBackend, backend))
        array = np.empty(self._shape) if target is None or target.view is not None else target.values
        compute(_HostSink(array))
        return self._deliver(array)

    def fill_on_host(self, compute: Callable[[NDArray], object]) -> Any:
        """Call `compute` with a flat array to fill, and return what the caller should get."""
        target = self._target
        self._check_room(host_memory())
        given = target.values if target is not None and target.view is None else None
        array = given if given is not None and given.flags.c_contiguous else np.empty(self._shape)
        compute(array.reshape(-1))
        if given is not None and given is not array:
            given[...] = array
        return self._deliver(array)

    def fill_array(self, gpu: Backend | None, compute: Callable[[Any], object]) -> Any:
        """As `fill_on_host`, but with a `gpu` the flat array is a float64 one of that back end."""
        if gpu is None:
            return self.fill_on_host(compute)

        def through(sink: Any) -> None:
            workspace = sink.workspace(gpu, 0, math.prod(self._shape))
            compute(gpu.array(workspace))
            sink.commit(gpu, 0, workspace)

        return self.fill(gpu, through)

    def fill_with(self, gpu: Backend | None, values: Any) -> Any:
        """As `fill_array`, for values that are worked out already."""

        def copy(flat: Any) -> None:
            flat[:] = values.ravel()

        return self.fill_array(gpu, copy)

    def from_lazy(self, values: Any) -> Any:
        """What the caller should get for a Dask array with a row for each location: that, if theirs was one."""
        if self._library is DASK:
            return values.reshape(self._shape)

        def compute(flat: NDArray) -> None:
            ends, width = np.cumsum([0, *values.chunks[0]]), math.prod(values.chunksize[1:])
            # A few blocks at a time, since only this process can write to a memory map.
            firsts = ends[np.unique(ends * width // _LAZY_BATCH, return_index=True)[1]].tolist()
            out = flat.reshape(values.shape)
            for start, stop in zip(firsts, [*firsts[1:], len(out)], strict=True):
                for columns in np.ndindex(values.numblocks[1:]):
                    part = (slice(start, stop), *(slice(k * width, (k + 1) * width) for k in columns))
                    out[part] = values[part].compute()

        return self.fill_on_host(compute)

    def _deliver(self, array: NDArray) -> Any:
        if self._target is None:
            return self._library.from_host(array)
        if self._target.view is not None:
            self._library.assign(self._out, array)
        return self._out
