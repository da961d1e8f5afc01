"""Sums many small groups as one job, and a tiny job as one such group."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpukde.backend.protocol import Backend
from gpukde.backend.records import Profile, SmallGroups
from gpukde.engine import tuning
from gpukde.engine.accuracy import LEAST_DENSITY
from gpukde.engine.progress import Progress
from gpukde.engine.request import Request
from gpukde.engine.sinks import Sink

# Float32 exponentials of float64 exponents keep this tolerance for up to tuning.GROUP_ROWS terms.
_SINGLE_RTOL = 8e-6
_NO_WEIGHTS = np.empty((0, 2))


class GroupJob(NamedTuple):
    """The fields of `SmallGroups` on the host, but with plain weights. Group i goes to row `rows[i]` of the result."""

    x: NDArray
    w: NDArray | None
    spans: NDArray
    matrices: NDArray
    locations: NDArray
    profile: Profile
    log2_scales: NDArray
    rows: NDArray
    rtol: float
    log: bool


def run_groups(job: GroupJob, show_progress: bool, out: NDArray, backend: Backend) -> None:
    """Fill those rows of `out`. Locations that are not finite get values that mean nothing."""
    m, shared = job.locations.shape[1], len(job.locations) == 1
    # Batches end after so many rows of points, or of results.
    sizes = np.diff(job.spans[:, 0], append=job.spans[-1, 1]) * max(m // 64, 1) + m
    batches = np.flatnonzero(np.diff(sizes.cumsum() // tuning.GROUP_BATCH, prepend=-1)).tolist()
    with Progress(show_progress) as progress:
        for start, stop in zip(batches, [*batches[1:], len(sizes)], strict=True):
            first, last = job.spans[start, 0], job.spans[stop - 1, 1]
            weights = _NO_WEIGHTS
            if job.w is not None:
                weights = np.column_stack([np.log2(np.abs(job.w[first:last])), np.sign(job.w[first:last])])
            locations = job.locations if shared else job.locations[start:stop]
            arrays = job.x[first:last], weights, job.spans[start:stop] - first, job.matrices[start:stop], locations
            groups = SmallGroups(*map(backend.upload, arrays))
            sums, shifts = backend.sum_groups(groups, job.profile, job.rtol >= _SINGLE_RTOL)
            scaled = backend.download(shifts).reshape(-1, m)
            scaled -= job.log2_scales[start:stop, None]
            backend.finish(sums, backend.upload(scaled.reshape(-1)), None, 0.0, LEAST_DENSITY, job.log)
            out[job.rows[start:stop]] = backend.download(sums).reshape(-1, m)
            progress(stop / len(sizes))


def is_tiny(request: Request) -> bool:
    """Whether planning and packing would cost more than the sum, and the sum is a plain one."""
    points, m = request.points, request.locations.n
    plain = request.spec.is_plain and request.domain is None and points.weights is None and not points.bad_rows
    plain &= request.payload is None and points.d <= tuning.GROUP_DIMENSIONS
    return (
        plain
        and request.method == "auto"
        and m > 0
        and 0 < points.n * max(m, 32) * request.whitening.matrix.size <= tuning.TINY_WORK
    )


def sum_tiny(request: Request, backend: Backend, sink: Sink) -> None:
    """`kernel_sum`, for a request that `is_tiny`."""
    n, upload, x = request.points.n, backend.upload, request.locations.rows(backend, 0, request.locations.n)
    whitenings = upload(_NO_WEIGHTS), upload(np.array([[0, n]])), upload(request.whitening.matrix[None])
    group = SmallGroups(request.points.table.rows(backend, 0, n), *whitenings, x.reshape(1, *x.shape))
    sums, shifts = backend.sum_groups(group, request.spec.profile, False)
    backend.finish(sums, shifts, x, request.log2_scale, LEAST_DENSITY, request.log)
    sink.put(backend, 0, sums)
