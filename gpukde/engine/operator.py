"""The engine's one operator. Every feature puts its question to it as a `Request`."""

from typing import cast

from gpukde.backend.protocol import Backend
from gpukde.engine.payload.run import sum_blocks
from gpukde.engine.progress import Progress
from gpukde.engine.request import Request
from gpukde.engine.run import sum_batches
from gpukde.engine.sinks import ColumnSink, Sink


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
