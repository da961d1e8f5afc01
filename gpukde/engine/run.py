"""Runs a plan: batch by batch over the locations, and cloud by cloud over the points."""

from functools import partial
from typing import Protocol

from gpukde.backend.base import Backend, Buffer, Report
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.job import Cloud, Job, Totals
from gpukde.engine.pairs import PairMethod, add_pairs
from gpukde.engine.progress import Progress, stretch
from gpukde.engine.plan import Request, make_job, pair_method


class Sink(Protocol):
    """Where results go."""

    def window(self, backend: Backend, start: int, stop: int) -> Buffer:
        """Zeroed float64 in which to work out those results."""

    def commit(self, backend: Backend, start: int, window: Buffer) -> None:
        """Keep what the window holds."""


def run(request: Request, backend: Backend, show_progress: bool, sink: Sink) -> None:
    progress = Progress(show_progress)
    try:
        _run(request, backend, sink, progress)
    finally:
        progress.close()


def _run(request: Request, backend: Backend, sink: Sink, report: Report) -> None:
    points, locations, m, log2_scale, log = (
        request.points,
        request.locations,
        request.locations.n,
        request.log2_scale,
        request.log,
    )
    job = make_job(request, backend)
    method = pair_method(job, points.n, m, request.method == "pruned")
    step = points.store(backend).batch_rows(points.d)
    if m > step:
        job = job._replace(reused=True)
    for start in range(0, m, step):
        stop = min(start + step, m)
        x = locations.rows(backend, start, stop)
        totals = Totals(sink.window(backend, start, stop), backend.zeros((stop - start,)))
        done = start / m
        for sign, count in points.counts.items():
            progress = stretch(report, done, done := done + (stop - start) / m * count / points.n)
            add_pairs(
                job,
                method,
                Cloud(count, sign, partial(points.pieces, backend, sign)),
                x,
                None,
                totals,
                progress,
            )
        backend.finish(*totals, x, log2_scale, LEAST_DENSITY, log)
        sink.commit(backend, start, totals.sums)
