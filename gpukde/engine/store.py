"""Keeps what was prepared from a set of points, as far as memory allows."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from gpukde.backend.base import Backend
from gpukde.engine import tuning

Value = TypeVar("Value")


def _size(value: Any) -> int:
    return sum(map(_size, value)) if isinstance(value, tuple | list) else getattr(value, "nbytes", 0)


class Store:
    """A cache for one back end. What it holds never changes a result, and threads may race to fill it."""

    def __init__(self, room: int) -> None:
        self.room = room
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

    def piece_rows(self, d: int) -> int:
        """How many points to take at once."""
        return max(
            1, min(tuning.PIECE_ROWS, tuning.PIECE_NUMBERS // (d + 6), self.room // 4 // (32 * d + 56))
        )

    def batch_rows(self, d: int) -> int:
        """How many locations to take at once."""
        return max(
            1, min(tuning.BATCH_ROWS, tuning.BATCH_NUMBERS // (d + 5), self.room // 4 // (32 * d + 72))
        )
