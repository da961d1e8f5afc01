"""The engine's one operator. Every feature puts its question to it as a `Request`."""

from collections.abc import Callable
from typing import NamedTuple, cast

from gpukde.backend.arrays import Array
from gpukde.backend.protocol import Backend
from gpukde.backend.records import Buffer
from gpukde.engine.payload.run import ColumnSink, sum_blocks
from gpukde.engine.progress import Progress
from gpukde.engine.request import Request
from gpukde.engine.run import Sink, sum_batches


class Listener(NamedTuple):
    """A sink that hands each batch's rows to `hear`, with its densities and each moment as the back end's arrays."""

    hear: Callable[[slice, list[Array]], object]

    def workspace(self, backend: Backend, start: int, stop: int) -> Buffer:
        return backend.zeros((stop - start,))

    def commit(self, backend: Backend, start: int, workspace: Buffer, *moments: Buffer) -> None:
        self.hear(slice(start, start + len(workspace)), list(map(backend.array, (workspace, *moments))))

    put = commit


def kernel_sum(request: Request, backend: Backend, show_progress: bool, sink: Sink | ColumnSink) -> None:
    """Put the densities, or their logs, in the sink. Each is within the request's tolerance.

    With a payload there is a column of them for each column of weights. With moments, those come beside them: with
    `log` they are divided by the densities, and without it the densities that come with a gradient mean nothing.
    """
    with Progress(show_progress) as report:
        if request.payload is None:
            sum_batches(request, backend, cast(Sink, sink), report)
        else:
            sum_blocks(request, request.payload, backend, cast(ColumnSink, sink), report)
