"""The emulated GPU's memory, streams and launches, under the names that CuPy gives them."""

import bisect
import ctypes
import threading
import time
import weakref
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np

from tests.emulator.compiler import Kernel


class Gpu:
    """What tests set and watch."""

    capacity, processors, float64_ratio = 1 << 32, 1, 2
    # What the driver claims is free, if not the truth.
    claimed_free = None
    failure = None
    used = peak = launches = calls = waits = copies = bytes_in = bytes_out = 0
    # The time spent in emulating, which a real GPU would not take from the host.
    seconds = 0.0
    streams_used: set = set()  # noqa: RUF012
    streams_awaited: set = set()  # noqa: RUF012


_starts, _sizes, _lock, _local = [], {}, threading.RLock(), threading.local()


@contextmanager
def off_the_clock():
    start, before = time.perf_counter(), Gpu.seconds
    try:
        yield
    finally:
        Gpu.seconds = before + time.perf_counter() - start


@off_the_clock()
def _release(pointer, blocks):
    blocks.clear()
    with _lock:
        Gpu.used -= _sizes.pop(pointer)
        _starts.remove(pointer)


def is_live(pointer, size=1):
    with _lock:
        index = bisect.bisect_right(_starts, pointer) - 1
        return index >= 0 and pointer + size <= _starts[index] + _sizes[_starts[index]]


class Memory:
    @off_the_clock()
    def __init__(self, size):
        if Gpu.used + size > Gpu.capacity:
            raise MemoryError(f"Out of memory allocating {size} bytes")
        # Fresh memory is NaN, or -1, so that reading it before writing shows.
        self._blocks = [np.full(max(size, 1), 255, np.uint8)]
        self.ptr = self.block.ctypes.data
        with _lock:
            bisect.insort(_starts, self.ptr)
            _sizes[self.ptr] = size
            Gpu.used += size
            Gpu.peak = max(Gpu.peak, Gpu.used)
        weakref.finalize(self, _release, self.ptr, self._blocks)

    @property
    def block(self):
        return self._blocks[0]


def get_allocator():
    return getattr(_local, "allocator", Memory)


def alloc(size):
    return get_allocator()(size)


@contextmanager
def using_allocator(allocator):
    previous, _local.allocator = get_allocator(), allocator
    try:
        yield
    finally:
        _local.allocator = previous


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


def current_stream():
    return getattr(_local, "current", _Stream.null)


@off_the_clock()
def _copy(destination, source, size, kind, stream):
    assert is_live(destination if kind == 1 else source, size), "a copy passed the end of device memory"
    Gpu.copies += 1
    Gpu.bytes_in += size * (kind == 1)
    Gpu.bytes_out += size * (kind == 2)
    Gpu.streams_used.add(stream)
    ctypes.memmove(destination, source, size)


@off_the_clock()
def _fill(pointer, value, size, stream):
    assert is_live(pointer, size), "a fill passed the end of device memory"
    Gpu.launches += 1
    Gpu.streams_used.add(stream)
    ctypes.memset(pointer, value, size)


def _synchronize(stream):
    Gpu.waits += 1
    Gpu.streams_awaited.add(stream)


class RawModule:
    def __init__(self, code, options):
        self._code = code

    def get_function(self, name):
        kernel = Kernel(self._code, name, is_live)

        @off_the_clock()
        def launch(grid, block, arguments):
            if Gpu.failure:
                raise Gpu.failure
            Gpu.launches += 1
            Gpu.streams_used.add(current_stream().ptr)
            # Numba-CUDA's runtime adds spare blocks, so kernels must bear one.
            kernel((grid[0] + 1,), block, arguments)

        return launch


def get_default_memory_pool():
    return SimpleNamespace(free_bytes=lambda: 0, free_all_blocks=lambda: None)


cuda = SimpleNamespace(
    Device=nullcontext,
    Stream=_Stream,
    get_current_stream=current_stream,
    alloc=alloc,
    get_allocator=get_allocator,
    using_allocator=using_allocator,
    UnownedMemory=lambda ptr, size, owner, device: SimpleNamespace(ptr=ptr, size=size, owner=owner),
    MemoryPointer=lambda memory, offset: memory,
    runtime=SimpleNamespace(
        getDevice=lambda: 0,
        getDeviceProperties=lambda device: {
            "name": b"Emulator",
            "multiProcessorCount": Gpu.processors,
            "totalGlobalMem": 1 << 32,
        },
        deviceGetAttribute=lambda attribute, device: {75: 7, 76: 5, 87: Gpu.float64_ratio}[attribute],
        memGetInfo=lambda: (Gpu.claimed_free or Gpu.capacity - Gpu.used, Gpu.capacity),
        streamSynchronize=_synchronize,
        streamIsCapturing=lambda stream: False,
        memcpyAsync=_copy,
        memsetAsync=_fill,
        memcpyHostToDevice=1,
        memcpyDeviceToHost=2,
    ),
)
