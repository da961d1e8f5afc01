"""Finds out which back ends work here, and opens them. Nothing is imported or started before it is asked for."""

import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpukde.backend.driver import cuda_major, driver_version
from gpukde.backend.notices import warn
from gpukde.backend.protocol import Backend, BackendError
from gpukde.backend.records import DeviceView
from gpukde.saving import former_names, read_format, stamped

if TYPE_CHECKING:
    from gpukde.backend.cpu.backend import CpuBackend
    from gpukde.backend.cuda.backend import CudaBackend
    from gpukde.backend.cuda.runtime import Runtime

# Each GPU back end's runtime module, the module that its package installs, and its extras.
_GPU = {
    "cupy": ("gpukde.backend.cuda.cupy_runtime", "cupy", "cupy-cuda"),
    "numba-cuda": ("gpukde.backend.cuda.numba_runtime", "numba_cuda", "numba-cuda"),
}
NAMES = (*_GPU, "cpu")

_runtimes: dict[tuple[str, int], "Runtime"] = {}
# Why a package cannot be imported. That alone is not tried again.
_unimportable: dict[str, str] = {}
# What there has been a warning about.
_warned: set[str] = set()


class BackendStatus(NamedTuple):
    """Whether a back end works. `detail` names its device, or says why it does not and what to install.

    Examples
    --------
    >>> from gpukde import backends
    >>> backends()["cpu"].available
    True
    """

    available: bool
    detail: str

    def __bool__(self) -> bool:
        return self.available

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self), stamped({})

    def __setstate__(self, saved: Any) -> None:
        read_format(saved, type(self))


BackendStatus.__module__ = "gpukde"
__getattr__ = former_names(__name__)


def default_threads() -> int:
    """The cores that this process may use, lowered by NUMBA_NUM_THREADS or OMP_NUM_THREADS."""
    threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for name in ("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"):
        if (text := os.environ.get(name)) and (limit := text.partition(",")[0].strip()).isdecimal():
            threads = min(threads, int(limit) or threads)
    return threads


@functools.cache
def cpu(threads: int) -> "CpuBackend":
    from gpukde.backend.cpu.backend import CpuBackend

    return CpuBackend(threads)


def host(backend: Backend) -> "CpuBackend":
    """The CPU back end that does a job's work on samples."""
    return cpu(backend.threads)


def extra_of(name: str) -> str:
    """The extra that brings a GPU back end for this machine's driver and GPUs."""
    return f"{_GPU[name][2]}{cuda_major(driver_version())}"


def install_hint(name: str) -> str:
    return f'install the extra {extra_of(name)}: pip install ".[{extra_of(name)}]" in the gpukde checkout'


def _installed(name: str) -> bool:
    return _GPU[name][1] in sys.modules or importlib.util.find_spec(_GPU[name][1]) is not None


def _runtime_module(name: str) -> ModuleType:
    if not _installed(name):
        raise BackendError(f"the {name} back end is not installed; {install_hint(name)}")
    if driver_version() is None:
        raise BackendError(f"the {name} back end needs an NVIDIA GPU and its driver, and no driver was found")
    if name not in _unimportable:
        try:
            return importlib.import_module(_GPU[name][0])
        except Exception as error:
            _unimportable[name] = f"{type(error).__name__}: {error}"
    raise BackendError(f"the {name} back end cannot be imported ({_unimportable[name]}); {install_hint(name)}")


def gpu(name: str, threads: int, views: Sequence[DeviceView] = ()) -> "CudaBackend":
    """A GPU back end on the device and stream of the first of `views`, or else on the current ones."""
    from gpukde.backend.cuda.backend import CudaBackend

    module = _runtime_module(name)
    try:
        device = views[0].device if views and views[0].device is not None else module.current_device()
        if (name, device) not in _runtimes:
            _runtimes[name, device] = module.open_runtime(device)
    except Exception as error:
        raise BackendError(f"the {name} back end cannot start: {type(error).__name__}: {error}") from error
    return CudaBackend(_runtimes[name, device], threads, views)


def gpu_started() -> bool:
    return bool(_runtimes)


def warn_once(topic: str, message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warn(message, RuntimeWarning)


def report_failure(name: str, error: Exception) -> None:
    """Warn, once for each kind of error, that a job has had to do without a back end."""
    cause = f"the GPU is out of memory ({error})" if isinstance(error, MemoryError) else str(error)
    warn_once(f"{name} {type(error).__name__}", f"gpukde did without {name} for this call: {cause}")


def any_gpu(threads: int, views: Sequence[DeviceView] = ()) -> "CudaBackend | None":
    """The first GPU back end that starts. With a driver but no GPU package, say once what to install."""
    if driver_version() is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    installed = [name for name in _GPU if _installed(name)]
    if not installed:
        warn_once("install", f"there is an NVIDIA driver but no GPU package for gpukde; {install_hint('cupy')}")
    for name in installed:
        try:
            return gpu(name, threads, views)
        except BackendError as error:
            report_failure(name, error)
    return None


def view_in_place(array: object) -> object | None:
    """An array of a GPU package, over the memory of one that has the CUDA array interface or DLPack."""
    backend = any_gpu(1)
    return None if backend is None else _runtime_module(backend.name).view_in_place(array)


def backends() -> dict[str, BackendStatus]:
    """Say which back ends work here, and for the others why not and what to install.

    This starts the GPU and runs a kernel on it, if there is one.

    Returns
    -------
    dict from each back end's name to its `BackendStatus`

    Examples
    --------
    >>> sorted(backends())
    ['cpu', 'cupy', 'numba-cuda']
    """
    found = {}
    for name in _GPU:
        try:
            backend = gpu(name, 1)
            with backend.session():
                backend.box(backend.upload(np.zeros((1, 1))))
            found[name] = BackendStatus(True, backend.description)
        except (BackendError, MemoryError) as error:
            found[name] = BackendStatus(False, str(error))
    return {**found, "cpu": BackendStatus(True, cpu(default_threads()).description)}
