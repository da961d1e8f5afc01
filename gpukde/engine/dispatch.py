"""Chooses a back end, and recovers when a GPU is out of memory or broken."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from gpukde.backend import registry
from gpukde.backend.base import Backend, BackendError
from gpukde.backend.records import DeviceView
from gpukde.engine import tuning
from gpukde.engine.plan import make_plan
from gpukde.engine.points import Points
from gpukde.engine.request import Request

Value = TypeVar("Value")

# Seconds spent on the CPU that a running GPU would have saved. They count towards the cost of starting one.
_regret = 0.0


def _attempt(action: Callable[[Backend], Value], backend: Backend, named: bool, points: Points | None) -> Value:
    while backend.device is not None:
        try:
            with backend.session():
                return action(backend)
        except ValueError:
            # A result that is too large is a MemoryError too, and smaller pieces would not help it.
            raise
        except MemoryError:
            if points is not None and points.shrink_store(backend) >= tuning.LEAST_ROOM:
                continue
            if named and points is not None:
                raise
        except BackendError as error:
            if named:
                raise
            registry.give_up(backend.name, error)
        backend = registry.host(backend)
    return action(backend)


def beside_data(action: Callable[[Backend], Value], name: str, threads: int, views: Sequence[DeviceView]) -> Value:
    """Run a single pass where the data are, since moving them would cost more. A named back end must work."""
    gpu = None
    if name not in ("auto", "cpu"):
        gpu = registry.gpu(name, threads, views)
    elif name == "auto" and views:
        gpu = registry.any_gpu(threads, views)
    return _attempt(action, gpu if gpu and views else registry.cpu(threads), name != "auto", None)


def _automatic(request: Request, dry: bool) -> Backend:
    global _regret
    cpu = registry.cpu(request.threads)
    if request.views:
        return registry.any_gpu(request.threads, request.views) or cpu
    if registry.driver_version() is None or request.points.n * request.locations.n <= tuning.GPU_LEAST_PAIRS:
        return cpu
    seconds = make_plan(request, cpu).seconds
    moved = 8 * (request.points.n * request.points.d + request.locations.n)
    overhead = tuning.GPU_LATENCY + moved / tuning.GPU_BANDWIDTH
    if seconds <= overhead:
        return cpu
    if not registry.gpu_started() and _regret + seconds - overhead < tuning.GPU_START:
        _regret += 0 if dry else seconds - overhead
        return cpu
    gpu = registry.any_gpu(request.threads)
    return gpu if gpu and overhead + seconds * cpu.power / gpu.power < seconds else cpu


def fastest(action: Callable[[Backend], Value], request: Request, dry: bool = False) -> Value:
    """Run `action` on the back end that the request names, or on the fastest. A `dry` run costs no time."""
    if request.backend == "auto":
        backend = _automatic(request, dry)
    elif request.backend == "cpu":
        backend = registry.cpu(request.threads)
    else:
        backend = registry.gpu(request.backend, request.threads, request.views)
    return _attempt(action, backend, request.backend != "auto", request.points)
