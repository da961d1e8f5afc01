"""Runs a job: batch by batch over the locations, and cloud by cloud over the points."""

import itertools
from typing import Protocol

import numpy as np

from gpukde.backend.base import Backend, Buffer, Report
from gpukde.backend.constants import POSITIVE
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY, tilted_limit
from gpukde.engine.job import Cloud, Job, Targets, Totals
from gpukde.engine.lattice import add_lattice
from gpukde.engine.pairs import add_pairs
from gpukde.engine.planner import Choice, choose
from gpukde.engine.progress import Progress, stretch
from gpukde.engine.request import Request
from gpukde.engine.thinning import thin
from gpukde.engine.window import whitened_box


class Sink(Protocol):
    """Where results go."""

    def window(self, backend: Backend, start: int, stop: int) -> Buffer:
        """Zeroed float64 in which to work out those results."""

    def commit(self, backend: Backend, start: int, window: Buffer) -> None:
        """Keep what the window holds."""


def _add_cloud(job: Job, cloud: Cloud, targets: Targets, totals: Totals, choice: Choice, report: Report) -> None:
    """Lattices for as long as they pay, each on what the last one left, and then pairs."""
    for stage in itertools.count(1):
        if choice.lattice is None or not choice.by_lattice:
            add_pairs(job, choice.pairs.method, cloud, targets, totals, report)
            return
        lattice = choice.lattice.method
        failures = add_lattice(job, lattice, cloud, targets, totals, stretch(report, 0, 0.7))
        if len(failures) == 0:
            return
        stalled = stage > 1 and len(failures) > (1 - tuning.LEAST_CERTIFIED) * targets.size
        targets, report = targets.subset(failures), stretch(report, 0.7, 1)
        if cloud.n >= tuning.LEAST_THINNED:
            job, cloud = thin(job, cloud, lattice.window, targets.x())
            if cloud.n == 0:
                return
        method = "pruned" if stalled or stage == tuning.MOST_LATTICES else "auto"
        choice = choose(job, cloud, targets, targets.size, method, first=False)


def _refuse_far_locations(job: Job, targets: Targets, limit: float) -> None:
    backend = job.backend
    x = backend.take(targets.x(), backend.select(targets.x(), None, POSITIVE))
    box = backend.box(x) if len(x) else None
    if box is not None and np.abs(whitened_box(job, box, job.frame.origin)).max() > limit:
        raise ValueError(
            f"points and grid both reach over {limit:.0e} bandwidths from the rest of the data, which is too far for "
            "a tilted bw. Replace placeholder values with NaN and pass nan_policy='omit', or give one width per axis."
        )


def run(request: Request, backend: Backend, show_progress: bool, sink: Sink) -> None:
    job, clouds, m = request.job(backend), request.clouds(backend), request.locations.n
    progress, limit = Progress(show_progress), tilted_limit(job.frame, job.budget.tolerance)
    # Once a cloud is on a lattice, later batches read the same one.
    lattices: dict[int, Choice] = {}
    try:
        for start, targets in request.batches(backend):
            if job.frame.reach > limit:
                _refuse_far_locations(job, targets, limit)
            totals = Totals(sink.window(backend, start, start + targets.size), backend.zeros((targets.size,)))
            done = start / m
            for cloud in clouds:
                report = stretch(progress, done, done := done + targets.size / m * cloud.n / request.points.n)
                choice = lattices.get(cloud.sign) or choose(job, cloud, targets, m, request.method, first=True)
                if choice.by_lattice:
                    lattices[cloud.sign] = choice
                _add_cloud(job, cloud, targets, totals, choice, report)
            x = None if targets.grid else targets.x()
            backend.finish(*totals, x, request.log2_scale, LEAST_DENSITY, request.log)
            sink.commit(backend, start, totals.sums)
    finally:
        progress.close()
