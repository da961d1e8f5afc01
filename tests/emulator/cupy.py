"""Stands in for the parts of CuPy that gpukde calls, on host memory. NumPy cannot read its arrays."""

import bisect
import ctypes
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np

from tests.emulator.compiler import Kernel

__version__ = "emulated"


class Gpu:
    """What tests set and watch."""

    capacity = 1 << 32
    # What the driver claims is free, if not the truth.
    claimed_free = None
    failure = None
    used = peak = launches = bytes_in = bytes_out = 0
    streams_used: set = set()  # noqa: RUF012
    streams_awaited: set = set()  # noqa: RUF012


_starts, _sizes, _lock, _local = [], {}, threading.RLock(), threading.local()


def _release(pointer, block):
    with _lock:
        Gpu.used -= _sizes.pop(pointer)
        _starts.remove(pointer)


def _is_live(pointer, size=1):
    with _lock:
        index = bisect.bisect_right(_starts, pointer) - 1
        return index >= 0 and pointer + size <= _starts[index] + _sizes[_starts[index]]


class _Memory:
    def __init__(self, size):
        if Gpu.used + size > Gpu.capacity:
            raise MemoryError(f"Out of memory allocating {size} bytes")
        # Fresh memory is NaN, or -1, so that reading it before writing shows.
        self.block = np.full(max(size, 1), 255, np.uint8)
        self.ptr = self.block.ctypes.data
        with _lock:
            bisect.insort(_starts, self.ptr)
            _sizes[self.ptr] = size
            Gpu.used += size
            Gpu.peak = max(Gpu.peak, Gpu.used)
        weakref.finalize(self, _release, self.ptr, self.block)


class _Stream:
    def __init__(self, non_blocking=False, ptr=None):
        self.ptr = id(self) if ptr is None else ptr

    @classmethod
    def from_external(cls, stream):
        return cls(ptr=stream.__cuda_stream__()[1])

    def use(self):
        _local.current = self
        return self

    def __enter__(self):
        _local.streams = [*getattr(_local, "streams", [_Stream.null]), self]
        return self.use()

    def __exit__(self, *error):
        _local.streams.pop()
        _local.streams[-1].use()


_Stream.null = _Stream(ptr=0)


def _current_stream():
    return getattr(_local, "current", _Stream.null)


def _copy(destination, source, size, kind, stream):
    assert _is_live(destination if kind == 1 else source, size), "a copy passed the end of device memory"
    Gpu.bytes_in += size * (kind == 1)
    Gpu.bytes_out += size * (kind == 2)
    Gpu.streams_used.add(stream)
    ctypes.memmove(destination, source, size)


class RawModule:
    def __init__(self, code, options):
        self._code = code

    def get_function(self, name):
        kernel = Kernel(self._code, name, _is_live)

        def launch(grid, block, arguments):
            if Gpu.failure:
                raise Gpu.failure
            Gpu.launches += 1
            Gpu.streams_used.add(_current_stream().ptr)
            # Numba-CUDA's runtime adds spare blocks, so kernels must bear one.
            kernel((grid[0] + 1,), block, arguments)

        return launch


class ndarray:
    device = SimpleNamespace(id=0)

    def __init__(self, values, memory):
        self._values, self._memory, self.shape, self.dtype = values, memory, values.shape, values.dtype

    @property
    def __cuda_array_interface__(self):
        return {**self._values.__array_interface__, "stream": _current_stream().ptr or 1}

    def __dlpack__(self, **options):
        return self._values.__dlpack__()

    def __dlpack_device__(self):
        return 2, 0

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __getitem__(self, index):
        return ndarray(self._values[index], self._memory)

    def __setitem__(self, index, values):
        self._values[index] = values._values if isinstance(values, ndarray) else float(values)

    @property
    def T(self):
        return ndarray(self._values.T, self._memory)

    def astype(self, dtype):
        return asarray(self._values.astype(dtype))

    def get(self):
        Gpu.bytes_out += self._values.nbytes
        return self._values.copy()


def empty(shape, dtype=np.float64):
    memory = _Memory(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return ndarray(np.ndarray(shape, dtype, memory.block), memory)


def asarray(values):
    if interface := getattr(values, "__cuda_array_interface__", None):
        return ndarray(np.asarray(SimpleNamespace(__array_interface__=interface)), values)
    values = np.asarray(values)
    array = empty(values.shape, values.dtype)
    array._values[...] = values
    return array


def from_dlpack(array):
    capsule = SimpleNamespace(__dlpack__=array.__dlpack__)
    return ndarray(np.from_dlpack(capsule), array)


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0, free_all_blocks=lambda: None)


cuda = SimpleNamespace(
    Device=nullcontext,
    Stream=_Stream,
    get_current_stream=_current_stream,
    alloc=_Memory,
    runtime=SimpleNamespace(
        getDevice=lambda: 0,
        getDeviceProperties=lambda device: {
            "name": b"Emulator",
            "multiProcessorCount": 1,
            "totalGlobalMem": 1 << 32,
        },
        memGetInfo=lambda: (Gpu.claimed_free or Gpu.capacity - Gpu.used, Gpu.capacity),
        streamSynchronize=lambda stream: Gpu.streams_awaited.add(stream),
        streamIsCapturing=lambda stream: False,
        memcpyAsync=_copy,
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
    ),
)
