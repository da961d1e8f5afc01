"""The little that the launch logic needs from a GPU package, and buffers on top of it."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray


class Parameter(NamedTuple):
    """The type of a kernel's parameter: a value of `dtype`, or a pointer to such values."""

    dtype: np.dtype
    is_pointer: bool


# Launches a kernel, given the blocks, the threads of a block, the stream, and ints and floats as arguments.
Launcher = Callable[[int, int, int, Sequence[Any]], None]


class Runtime(Protocol):
    """One package on one device. Streams are raw handles. A failed allocation raises MemoryError."""

    name: str
    device: int
    description: str
    # The compute capability, such as 75 for 7.5.
    capability: int
    processors: int
    total_memory: int
    # How many float32 operations it does in the time of one in float64.
    float64_ratio: int
    # CuPy, or NumPy for a package whose arrays have no arithmetic.
    xp: Any

    def __hash__(self) -> int: ...

    def activate(self, stream: int | None) -> AbstractContextManager[int]:
        """Make the device current, and give the stream to work on: `stream`, or else the current one."""

    def watching_memory(self) -> AbstractContextManager[None]: ...
    def free_memory(self) -> int: ...
    def release(self, limit: float) -> None: ...
    def is_capturing(self, stream: int) -> bool: ...
    def synchronize(self, stream: int) -> None: ...

    def allocate(self, size: int, stream: int) -> tuple[int, object]:
        """A pointer, and an object that owns the memory. Once that is gone, later work on `stream` may reuse it."""

    def clear(self, pointer: int, size: int, stream: int) -> None: ...

    def copy_in(self, pointer: int, array: NDArray, stream: int) -> None:
        """Queue a copy of a flat array of bytes."""

    def copy_out(self, pointer: int, array: NDArray, stream: int) -> None:
        """Queue a copy into a flat array of bytes."""

    def compile(self, source: str, name: str, parameters: Sequence[Parameter]) -> Launcher: ...


class DeviceBuffer:
    """Contiguous memory on a GPU. `Backend.array` makes it an array that has arithmetic."""

    def __init__(self, pointer: int, shape: tuple[int, ...], dtype: DTypeLike, owner: object) -> None:
        self.pointer, self.shape, self.dtype, self._owner = pointer, shape, np.dtype(dtype), owner
        self.size = math.prod(shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "DeviceBuffer":
        start, stop, _ = rows.indices(len(self))
        pointer = self.pointer + start * math.prod(self.shape[1:]) * self.dtype.itemsize
        return DeviceBuffer(pointer, (stop - start, *self.shape[1:]), self.dtype, self._owner)

    def reshape(self, *shape: int) -> "DeviceBuffer":
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape a buffer of shape {self.shape} to {shape}")
        return DeviceBuffer(self.pointer, shape, self.dtype, self._owner)

    def words(self) -> "DeviceBuffer":
        """The same memory as flat int32."""
        return DeviceBuffer(self.pointer, (self.nbytes // 4,), np.int32, self._owner)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (self.pointer, False), "version": 3}
