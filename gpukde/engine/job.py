"""The records that the methods share while they work on one job."""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.base import Backend, Budget, Buffer, Frame
from gpukde.engine.accuracy import UNITS
from gpukde.engine.points import Piece, Points
from gpukde.engine.tables import GridTable, sample, scattered_rows

Value = TypeVar("Value")


class Cloud(NamedTuple):
    """`n` points whose weights have one sign, and add up to at most `weight`.

    Sums over clouds add up, and so do their errors. `key` names it in a store; None keeps it out.
    """

    n: int
    weight: float
    sign: int
    key: Hashable
    pieces: Callable[[], Iterable[Piece]]


class Totals(NamedTuple):
    """For each location of a batch, sum(w 2^-|z - z'|^2) is sums / 2^shifts."""

    sums: Buffer
    shifts: Buffer


class Targets:
    """Locations that belong to the totals at `rows`, or to all of them. A `grid` is written out only if need be."""

    def __init__(self, backend: Backend, locations: Buffer | GridTable, rows: Buffer | None = None) -> None:
        self._backend, self.rows = backend, rows
        self.grid = locations if isinstance(locations, GridTable) else None
        self._x: Buffer = None if isinstance(locations, GridTable) else locations
        self.size: int = locations.n if isinstance(locations, GridTable) else len(locations)

    def x(self) -> Buffer:
        if self._x is None and self.grid:
            self._x = self.grid.rows(self._backend, 0, self.size)
        return self._x

    def subset(self, indices: Buffer) -> "Targets":
        backend = self._backend
        x = self.grid.nodes(backend, 0, indices) if self.grid else backend.take(self._x, indices)
        return Targets(backend, x, indices if self.rows is None else backend.take(self.rows, indices))

    def sample(self, count: int) -> NDArray:
        return (
            self.grid.sample(scattered_rows(self.size, count)) if self.grid else sample(self._backend, self._x, count)
        )


class Job(NamedTuple):
    """`reused` says whether anything prepared from the points can be needed twice."""

    backend: Backend
    points: Points
    frame: Frame
    budget: Budget
    reused: bool

    @property
    def to_bandwidths(self) -> NDArray:
        """The (d, d) matrix from raw differences to whitened ones, in bandwidths."""
        matrix = self.frame.matrix
        return (np.diag(matrix[:, 0]) if matrix.shape[1] == 1 else matrix) / UNITS

    def prepared(self, key: Hashable, details: Hashable, make: Callable[[], Value]) -> Value:
        """What `make` prepares from the points named by `key`, kept if it may serve again."""
        if key is None or not self.reused:
            return make()
        key = key, self.frame.wide, self.backend.threads, details
        return self.points.store(self.backend).get(self.backend, key, make)
