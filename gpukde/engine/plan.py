"""Plans a job."""

from dataclasses import dataclass
from typing import NamedTuple

from gpukde.backend.base import Backend, DeviceView, Frame, Term
from gpukde.engine import accuracy, tuning
from gpukde.engine.job import Job
from gpukde.engine.pairs import PairMethod
from gpukde.engine.points import Points
from gpukde.engine.tables import Table

METHODS = ("auto", "direct", "pruned")


class Request(NamedTuple):
    """What the caller asked for. The density is 2^log2_scale times the engine's sum."""

    points: Points
    frame: Frame
    log2_scale: float
    locations: Table
    log: bool
    rtol: float
    atol: float
    method: str
    backend: str
    threads: int
    # The caller's arrays that are on a GPU.
    views: tuple[DeviceView, ...]
    # Whether the points will be asked about again.
    lasting: bool
    result_bytes: int


@dataclass(frozen=True)
class Plan:
    backend: str
    method: str
    precision: str


def make_job(request: Request, backend: Backend) -> Job:
    rtol, atol, points = request.rtol, request.atol, request.points
    if request.method == "auto" and points.n * request.locations.n <= accuracy.SMALL_JOB:
        rtol, atol = accuracy.LEAST_RTOL, 0.0
    budget = accuracy.make_budget(rtol, atol, request.log2_scale, request.log, len(points.counts))
    return Job(backend, points, accuracy.fit_frame(request.frame, rtol), budget, request.lasting)


def pair_method(job: Job, n: int, m: int, prune: bool) -> PairMethod:
    if n <= tuning.CAREFUL_POINTS or m <= tuning.CAREFUL_LOCATIONS or n * m <= tuning.CAREFUL_PAIRS:
        return PairMethod(None)
    single = job.budget.tolerance >= tuning.FLOAT32_LEAST_RTOL and n >= tuning.FLOAT32_LEAST_POINTS
    size = (
        tuning.COARSE_SAMPLE
        if m < 8192
        else tuning.WHOLE_SAMPLE
        if job.backend.device is None
        else tuning.FINE_SAMPLE
    )
    return PairMethod(Term(job.points.d, "float32" if single else "float64"), prune, size, size)


def estimate_seconds(request: Request, backend: Backend) -> float:
    return request.points.n * request.locations.n * (request.points.d + 8) * 8e-12 / backend.power


def make_plan(request: Request, backend: Backend) -> Plan:
    method = pair_method(
        make_job(request, backend), request.points.n, request.locations.n, request.method == "pruned"
    )
    return Plan(
        backend.name,
        "pruned" if method.prune else "direct",
        method.term.precision if method.term else "float64",
    )
