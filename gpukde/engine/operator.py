"""The engine's one operator. Every feature puts its question to it as a `Request`."""

from typing import cast

from gpukde.backend.protocol import Backend
from gpukde.engine.pairs.small_groups import is_tiny, sum_groups, sum_tiny
from gpukde.engine.progress import Progress
from gpukde.engine.request import Request
from gpukde.engine.sinks import ColumnSink, Sink


def kernel_sum(request: Request, backend: Backend, show_progress: bool, sink: Sink | ColumnSink) -> None:
    """Put the densities, or their logs, in the sink. Each is within the request's tolerance.

    With a payload there is a column of them for each column of weights. With moments, those come beside them: with
    `log` they are divided by the densities, and without it the densities that come with a gradient mean nothing.
    With groups or masses, the results are those that `Groups` and `Masses` describe.
    """
    if is_tiny(request):
        sum_tiny(request, backend, sink)  # type: ignore[arg-type]
        return
    with Progress(show_progress) as report:
        # The methods and their planner are a third of the package, so each is imported only when it is needed.
        if request.spec.groups is not None:
            sum_groups(request, request.spec.groups, backend, cast(Sink, sink), report)
        elif request.spec.masses is not None:
            from gpukde.engine.pairs.cumulative import sum_masses

            sum_masses(request, request.spec.masses, backend, cast(Sink, sink), report)
        elif request.payload is not None:
            from gpukde.engine.payload.run import sum_blocks

            sum_blocks(request, request.payload, backend, cast(ColumnSink, sink), report)
        else:
            from gpukde.engine.run import sum_batches

            sum_batches(request, backend, cast(Sink, sink), report)
