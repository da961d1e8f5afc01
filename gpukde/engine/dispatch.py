"""Chooses a back end, and recovers when a GPU is out of memory or broken."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar, cast

from gpukde.backend import registry
from gpukde.backend.memory import describe_bytes
from gpukde.backend.protocol import Backend, BackendError, DeviceBackend
from gpukde.backend.records import DeviceView
from gpukde.engine import cache, tuning
from gpukde.engine.request import Request

Value = TypeVar("Value")

# Seconds spent on the CPU that a running GPU would have saved. They count towards the cost of starting one.
_regret = 0.0


def _in_free_memory(action: Callable[[Backend], Value], backend: DeviceBackend, least_room: int) -> Value:
    """Run `action` in the memory that is free now, and in ever less of it if that runs out."""
    with backend.session():
        backend.room = free = backend.free_memory() + cache.kept_bytes(backend.device)
        kept, cause = free * tuning.KEPT_SHARE, f"only {describe_bytes(free)} are free"
        while backend.room >= least_room:
            try:
                cache.trim(backend.device, kept)
                with backend.watching_memory():
                    return action(backend)
            except MemoryError as error:
                # A result that is too large is a ValueError too, and smaller chunks would not help it.
                if isinstance(error, ValueError):
                    raise
                backend.room, kept, cause = backend.room // 4, 0, str(error)
            finally:
                backend.settle()
                cache.trim(backend.device, kept)
                backend.release(free * tuning.IDLE_SHARE)
    raise MemoryError(cause)


def _attempt(action: Callable[[Backend], Value], backend: Backend, named: bool, size: int = 0) -> Value:
    """The CPU takes over from a GPU that fails, unless that is `named`. The job would like `size` bytes."""
    least_room = max(tuning.LEAST_ROOM, 0 if named else min(size, tuning.USEFUL_ROOM))
    try:
        return _in_free_memory(action, cast(DeviceBackend, backend), least_room)
    except (MemoryError, BackendError) as error:
        if named or isinstance(error, ValueError):
            raise
        registry.report_failure(backend.name, error)
    return action(registry.host(backend))


def beside_data(action: Callable[[Backend], Value], name: str, threads: int, views: Sequence[DeviceView]) -> Value:
    """Run a single pass where the data are, since moving them would cost more. A named back end must work."""
    gpu = None
    if name not in ("auto", "cpu"):
        gpu = registry.gpu(name, threads, views)
    elif name == "auto" and views:
        gpu = registry.any_gpu(threads, views)
    if gpu and views:
        # A GPU that has no room for this pass may still take the sums, a chunk at a time.
        with suppress(MemoryError):
            return _attempt(action, gpu, name != "auto")
    return action(registry.cpu(threads))


def _for_host_data(request: Request, dry: bool, seconds: float | None) -> Backend:
    global _regret
    cpu, points, payload = registry.cpu(request.threads), request.points, request.payload
    weights, values = (0, 1) if payload is None else (int(payload.counts.sum()), payload.k)
    values *= request.locations.n
    if points.n * values <= tuning.GPU_LEAST_PAIRS:
        return cpu
    if seconds is None:
        from gpukde.engine.planner.explain import expected_seconds

        seconds = expected_seconds(request, cpu)
    overhead = tuning.GPU_LATENCY + 8 * (points.table.n * points.d + weights + values) / tuning.GPU_BANDWIDTH
    if seconds <= overhead:
        return cpu
    if not registry.gpu_started() and _regret + seconds - overhead < tuning.GPU_START:
        _regret += 0 if dry else seconds - overhead
        return cpu
    gpu = registry.any_gpu(request.threads)
    return gpu if gpu and overhead + seconds * cpu.power / gpu.power < seconds else cpu


def fastest(
    action: Callable[[Backend], Value], request: Request, dry: bool = False, seconds: float | None = None
) -> Value:
    """Run `action` on the back end that the request names, or on the fastest. A `dry` run costs no time.

    An action that is only a step of the request says about how many `seconds` it takes on the CPU.
    """
    name, threads, views, points = request.backend, request.threads, request.views, request.points
    backend: Backend
    if name == "cpu" or (name == "auto" and registry.driver_version() is None):
        backend = registry.cpu(threads)
    elif name != "auto":
        backend = registry.gpu(name, threads, views)
    elif views:
        backend = registry.any_gpu(threads, views) or registry.cpu(threads)
    else:
        backend = _for_host_data(request, dry, seconds)
    if backend.device is None:
        return action(backend)
    size = 4 * (points.n * cache.point_bytes(points.d) + request.locations.n * cache.location_bytes(points.d))
    return _attempt(action, backend, name != "auto", size)
