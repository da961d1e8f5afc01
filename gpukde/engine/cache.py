"""Shares out a back end's memory: how many rows to take at once, and what to keep for the next call."""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from gpukde.backend.protocol import Backend, DeviceBackend
from gpukde.engine import tuning

Value = TypeVar("Value")

_clock, _lock = itertools.count(), threading.Lock()
# The caches that outlive a call, on each GPU.
_lasting: dict[int, "weakref.WeakSet[Cache]"] = {}


def size_of(value: Any) -> int:
    return sum(map(size_of, value)) if isinstance(value, tuple | list) else getattr(value, "nbytes", 0)


def point_bytes(d: int) -> int:
    """About what a point takes in tiles, with its copy and its place in the order."""
    return 28 * d + 40


def location_bytes(d: int) -> int:
    return 28 * d + 64


def _rows_that_fit(backend: Backend, row_bytes: int) -> int:
    """A power of two, so that what was kept still serves after a small change in free memory."""
    return 1 << (backend.room // 8 // row_bytes).bit_length()


def chunk_rows(backend: Backend, d: int) -> int:
    """How many points to take at once."""
    return min(tuning.CHUNK_ROWS, tuning.CHUNK_NUMBERS // (d + 6), _rows_that_fit(backend, point_bytes(d)))


def batch_rows(backend: Backend, d: int) -> int:
    """How many locations to take at once."""
    return min(tuning.BATCH_ROWS, tuning.BATCH_NUMBERS // (d + 5), _rows_that_fit(backend, location_bytes(d)))


class Cache:
    """A cache on one back end, of up to a `share` of its room.

    What it holds never changes a result, and threads may race to fill it. On a GPU, one that is `lasting` is emptied
    when memory is short.
    """

    def __init__(self, share: float, lasting: bool = False) -> None:
        self._share, self._lasting, self.last_use = share, lasting, 0
        self._kept: dict[Hashable, tuple[Any, int]] = {}

    @property
    def nbytes(self) -> int:
        return sum(size for _, size in list(self._kept.values()))

    def clear(self) -> None:
        self._kept = {}

    def get(self, backend: Backend, key: Hashable, make: Callable[[], Value]) -> Value:
        if (entry := self._kept.get(key)) is None:
            value = make()
            entry = value, size_of(value)
            # Jobs sweep the chunks in order, so evicting the oldest would throw out just what comes next.
            if entry[1] + self.nbytes > self._share * backend.room:
                return value
            if self._lasting and backend.device is not None:
                # The next reader may be on another stream.
                cast(DeviceBackend, backend).synchronize()
                with _lock:
                    _lasting.setdefault(backend.device, weakref.WeakSet()).add(self)
            self._kept[key] = entry
        if self._lasting and backend.device is not None:
            self.last_use = next(_clock)
            cast(DeviceBackend, backend).hold(entry)
        return entry[0]


def _caches_on(device: int) -> list[Cache]:
    with _lock:
        return list(_lasting.get(device, ()))


def kept_bytes(device: int) -> int:
    return sum(cache.nbytes for cache in _caches_on(device))


def trim(device: int, limit: float) -> None:
    """Empty the caches on a GPU, starting with the one that has lain unused the longest, until they fit the limit."""
    for cache in sorted(_caches_on(device), key=lambda cache: -cache.last_use):
        if (size := cache.nbytes) > limit:
            cache.clear()
        else:
            limit -= size
