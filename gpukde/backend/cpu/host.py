"""Memory on the host, and how work is split into short tasks."""

import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gpukde.backend.arrays import to_host
from gpukde.backend.cpu import pool, scratch
from gpukde.backend.cpu.lowering import INSTRUCTIONS
from gpukde.backend.memory import host_memory

# Rough nanoseconds: under the first, waking a thread does not pay; the second keeps Ctrl-C prompt.
_SHORTEST_TASK, _LONGEST_TASK = 1.5e5, 2e7
_TASKS_PER_THREAD = 8
# Buffers of fewer elements come straight from NumPy.
_SMALL = 1 << 13


def read_only(array: NDArray) -> NDArray:
    """Callers' arrays may be read-only. Passing all of them so keeps to one compiled version of a kernel."""
    view = array.view()
    view.setflags(write=False)
    return view


NO_WEIGHTS, NO_LOCATIONS = read_only(np.empty(0)), read_only(np.empty((0, 0)))
NO_VALUES, NO_ROWS = np.empty(0), np.empty(0, np.int32)


def weights_or_empty(w: NDArray | None) -> NDArray:
    return NO_WEIGHTS if w is None else read_only(w)


class Host:
    name = "cpu"
    key: Hashable = "cpu"
    device: int | None = None
    xp: Any = np
    float64_cost = 1.0

    def __init__(self, threads: int) -> None:
        self.threads, self.power, self.room = threads, float(threads), host_memory() // 2
        self.description = f"{threads} thread{'s' * (threads > 1)}, {INSTRUCTIONS}"

    def _is_short(self, nanoseconds: float) -> bool:
        return nanoseconds < 2 * _SHORTEST_TASK

    def _spans(self, count: int, nanoseconds: float, multiple: int = 1) -> list[tuple[int, int]]:
        """Cut `count` items, each of which takes about `nanoseconds`, into tasks."""
        length = min(max(count * nanoseconds / (_TASKS_PER_THREAD * self.threads), _SHORTEST_TASK), _LONGEST_TASK)
        size = math.ceil(length / nanoseconds / multiple) * multiple
        return [(start, min(start + size, count)) for start in range(0, count, size)]

    def split(self, work: Callable[[int, int], Any], count: int, nanoseconds: float) -> list[Any]:
        """Run `work(start, stop)` over `count` items, each of which takes about `nanoseconds`."""
        if self._is_short(count * nanoseconds):
            return [work(0, count)]
        return pool.run(lambda span: work(*span), self._spans(count, nanoseconds), self.threads)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray:
        size = math.prod(shape)
        if size < _SMALL:
            return np.empty(shape, dtype)
        return scratch.allocate(size * np.dtype(dtype).itemsize).view(dtype).reshape(shape)

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> NDArray:
        if math.prod(shape) < _SMALL:
            return np.zeros(shape, dtype)
        return self.clear(self.empty(shape, dtype))

    def clear(self, buffer: NDArray) -> NDArray:
        if buffer.size < _SMALL:
            buffer.fill(0)
            return buffer
        flat = buffer.reshape(-1)
        self.split(lambda start, stop: flat[start:stop].fill(0), len(flat), 0.3)
        return buffer

    upload = array = staticmethod(to_host)

    def download(self, buffer: NDArray) -> NDArray:
        return buffer

    def take(self, x: NDArray, rows: NDArray) -> NDArray:
        taken = self.empty((len(rows), *x.shape[1:]), x.dtype)
        # Only "clip" spares NumPy a buffered copy. The rows are in range.
        self.split(lambda start, stop: x.take(rows[start:stop], 0, taken[start:stop], "clip"), len(rows), 3)
        return taken

    def _collect(self, find: Callable[[int, int, NDArray], int], count: int, nanoseconds: float) -> NDArray:
        """Join the indices that `find(start, stop, found)` lists."""

        found = self.empty((count,), np.int32)

        def work(start: int, stop: int) -> NDArray:
            return found[start : start + find(start, stop, found[start:stop])]

        return np.concatenate(self.split(work, count, nanoseconds))
