"""The engine's one operator. Every feature puts its question to it as a `Request`."""

from typing import cast

from gpukde.backend.protocol import Backend
from gpukde.engine.pairs.small_groups import is_tiny, sum_tiny
from gpukde.engine.progress import Progress
from gpukde.engine.request import Request
from gpukde.engine.sinks import ColumnSink, Sink


def kernel_sum(request: Request, backend: Backend, show_progress: bool, sink: Sink | ColumnSink) -> None:
    """Put the densities, or their logs, in the sink. Each is within the request's tolerance.

    With a payload there is a column of them for each column of weights. With moments, those come beside them: with
    `log` they are divided by the densities, and without it the densities that come with a gradient mean nothing.
    """
    if is_tiny(request):
        sum_tiny(request, backend, sink)  # type: ignore[arg-type]
        return
    # The methods and their planner are a third of the package, and a tiny job needs none of it.
    from gpukde.engine.payload.run import sum_blocks
    from gpukde.engine.run import sum_batches

    with Progress(show_progress) as report:
        if request.payload is None:
            sum_batches(request, backend, cast(Sink, sink), report)
        else:
            sum_blocks(request, request.payload, backend, cast(ColumnSink, sink), report)
