"""The runtime on CuPy."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import cupy
from numpy.typing import NDArray

from gpukde.backend.cuda.runtime import Launcher, Parameter

# The compute capability, major and minor, and the ratio of float32 to float64 speed.
_ATTRIBUTES = 75, 76, 87


class _ForeignStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


def _stream_of(handle: int) -> Any:
    streams = cupy.cuda.Stream
    if not handle:
        return streams.null
    # RAPIDS and hosted notebooks may have brought CuPy 13, which has only the second way.
    modern = hasattr(streams, "from_external")
    return streams.from_external(_ForeignStream(handle)) if modern else cupy.cuda.ExternalStream(handle)


class _WatchedAllocator:
    """The current allocator. Once it has failed, it fails again, so that the work stops soon."""

    def __init__(self) -> None:
        current = cupy.cuda.get_allocator()
        # A job within a job recovers from its own failures.
        self._allocate: Callable[[int], Any] = current._allocate if isinstance(current, _WatchedAllocator) else current
        self._failure: str | None = None

    def check(self) -> None:
        if self._failure is not None:
            raise MemoryError(self._failure)

    def __call__(self, size: int) -> Any:
        self.check()
        try:
            return self._allocate(size)
        except MemoryError as error:
            self._failure = str(error)
            raise


def current_device() -> int:
    return int(cupy.cuda.runtime.getDevice())


def view_in_place(array: Any) -> Any:
    return cupy.asarray(array) if hasattr(array, "__cuda_array_interface__") else cupy.from_dlpack(array)


class CupyRuntime:
    name, xp = "cupy", cupy

    def __init__(self, device: int) -> None:
        properties = cupy.cuda.runtime.getDeviceProperties(device)
        self.device, self.description = device, f"{properties['name'].decode()}, CuPy {cupy.__version__}"
        self.processors, self.total_memory = properties["multiProcessorCount"], properties["totalGlobalMem"]
        major, minor, self.float64_ratio = (cupy.cuda.runtime.deviceGetAttribute(key, device) for key in _ATTRIBUTES)
        self.capability = 10 * major + minor
        self._module = functools.cache(lambda source: cupy.RawModule(code=source, options=("--std=c++17",)))

    @contextmanager
    def activate(self, stream: int | None) -> Iterator[int]:
        # The stream must be current, because CuPy's pool reuses memory in the order of the current stream.
        with cupy.cuda.Device(self.device):
            previous = cupy.cuda.get_current_stream()
            if stream is None or stream == previous.ptr:
                yield previous.ptr
                return
            # On leaving a `with` block, CuPy would forget a stream that the caller chose with `use`.
            _stream_of(stream).use()
            try:
                yield stream
            finally:
                previous.use()

    @contextmanager
    def watching_memory(self) -> Iterator[None]:
        # Before CuPy 14.1, a sort that cannot allocate its workspace gives a wrong order, and raises nothing.
        with cupy.cuda.using_allocator(allocator := _WatchedAllocator()):
            try:
                yield
            except Exception:
                allocator.check()
                raise
        allocator.check()

    def free_memory(self) -> int:
        return int(cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes())

    def release(self, limit: float) -> None:
        if (pool := cupy.get_default_memory_pool()).free_bytes() > limit:
            pool.free_all_blocks()

    def is_capturing(self, stream: int) -> bool:
        return bool(cupy.cuda.runtime.streamIsCapturing(stream))

    def synchronize(self, stream: int) -> None:
        cupy.cuda.runtime.streamSynchronize(stream)

    def allocate(self, size: int, stream: int) -> tuple[int, object]:
        memory = cupy.cuda.alloc(size)
        return memory.ptr, memory

    def clear(self, pointer: int, size: int, stream: int) -> None:
        cupy.cuda.runtime.memsetAsync(pointer, 0, size, stream)

    def copy_in(self, pointer: int, array: NDArray, stream: int) -> None:
        api = cupy.cuda.runtime
        api.memcpyAsync(pointer, array.ctypes.data, array.nbytes, api.memcpyHostToDevice, stream)

    def copy_out(self, pointer: int, array: NDArray, stream: int) -> None:
        api = cupy.cuda.runtime
        api.memcpyAsync(array.ctypes.data, pointer, array.nbytes, api.memcpyDeviceToHost, stream)

    def compile(self, source: str, name: str, parameters: Sequence[Parameter]) -> Launcher:
        kernel = self._module(source).get_function(name)
        # CuPy passes Python's ints and floats in 64 bits, which is what every parameter has.
        return lambda blocks, threads, stream, arguments: kernel((blocks,), (threads,), tuple(arguments))


open_runtime = CupyRuntime
