"""The records that the methods share while they work on one job."""

from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple, TypeVar

from gpukde.backend.base import Backend, Budget, Buffer, Frame
from gpukde.engine.points import Piece, Points

Value = TypeVar("Value")


class Cloud(NamedTuple):
    """`n` points whose weights have one sign. Sums over clouds add up, and so do their errors."""

    n: int
    sign: int
    pieces: Callable[[], Iterator[Piece]]


class Totals(NamedTuple):
    """For each location of a batch, sum(w 2^-|z - z'|^2) is sums / 2^shifts."""

    sums: Buffer
    shifts: Buffer


class Job(NamedTuple):
    """`reused` says whether anything prepared from the points can be needed twice."""

    backend: Backend
    points: Points
    frame: Frame
    budget: Budget
    reused: bool

    def prepared(self, key: Hashable, details: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` prepares from the points named by `key`, kept if it may serve again."""
        if key is None or not self.reused:
            return make()
        return self.points.store(self.backend).get(self.backend, (key, self.frame.wide, details), make)
