"""Where the operator puts its results."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from gpukde.backend.arrays import Array
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer


class Sink(Protocol):
    """Where results go."""

    def workspace(self, backend: Backend, start: int, stop: int) -> Buffer:
        """Zeroed float64 in which to work out those results."""

    def commit(self, backend: Backend, start: int, workspace: Buffer, *moments: Buffer) -> None:
        """Keep what the workspace holds, and the request's moments if it has any."""

    def put(self, backend: Backend, start: int, values: Buffer) -> None:
        """Keep results that were worked out elsewhere."""


class ColumnSink(Protocol):
    """Where a result of (locations, columns) goes."""

    def column(self, column: int) -> Sink: ...

    def put_block(self, backend: Backend, start: int, column: int, values: Buffer) -> None:
        """Keep (locations, columns) of results, from that location and that column on."""


class Listener(NamedTuple):
    """A sink that hands each batch's rows to `hear`, with its densities and each moment as the back end's arrays."""

    hear: Callable[[slice, list[Array]], object]

    def workspace(self, backend: Backend, start: int, stop: int) -> Buffer:
        return backend.zeros((stop - start,))

    def commit(self, backend: Backend, start: int, workspace: Buffer, *moments: Buffer) -> None:
        self.hear(slice(start, start + len(workspace)), list(map(backend.array, (workspace, *moments))))

    def put(self, backend: Backend, start: int, values: Buffer) -> None:
        self.commit(backend, start, values)
