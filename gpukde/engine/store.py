"""Keeps what was prepared from a set of points, as far as memory allows."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gpukde.backend.base import Backend
from gpukde.engine import tuning

Value = TypeVar("Value")


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, tuple | list) else getattr(value, "nbytes", 0)


def point_bytes(d: int) -> int:
    """About what a point takes in tiles, with its copy and its place in the order."""
    return 28 * d + 40


def location_bytes(d: int) -> int:
    return 28 * d + 64


class Store:
    """A cache for one back end. What it holds never changes a result, and threads may race to fill it."""

    def __init__(self, room: int, d: int) -> None:
        self.room = room
        # How many points, and how many locations, to take at once.
        self.piece_rows = min(tuning.PIECE_ROWS, tuning.PIECE_NUMBERS // (d + 6), room // 4 // point_bytes(d) + 1)
        self.batch_rows = min(tuning.BATCH_ROWS, tuning.BATCH_NUMBERS // (d + 5), room // 4 // location_bytes(d) + 1)
        # Pieces that only point into the caller's arrays, and so take no room.
        self.views: list[Any] | None = None
        self._kept: dict[Hashable, tuple[Any, int]] = {}

    def get(self, backend: Backend, key: Hashable, make: Callable[[], Value]) -> Value:
        if (entry := self._kept.get(key)) is not None:
            return entry[0]
        value = make()
        size = _size(value)
        # Jobs sweep the pieces in order, so evicting the oldest would throw out just what comes next.
        if size + sum(entry[1] for entry in list(self._kept.values())) <= self.room // 2:
            # The next reader may be on another stream.
            backend.synchronize()
            self._kept[key] = value, size
        return value
