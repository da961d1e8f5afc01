"""Finds out which back ends work here, and opens them. Nothing is imported or started before it is asked for."""

import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpukde.backend.base import Backend, BackendError
from gpukde.backend.notices import warn
from gpukde.backend.records import DeviceView
from gpukde.saving import former_names, read_format, stamped

if TYPE_CHECKING:
    from gpukde.backend.cpu.backend import CpuBackend
    from gpukde.backend.cuda.runtime import Runtime

# Each GPU back end's runtime module, the module that its package installs, and its extras.
_GPU = {
    "cupy": ("gpukde.backend.cuda.cupy_runtime", "cupy", "cupy-cuda"),
    "numba-cuda": ("gpukde.backend.cuda.numba_runtime", "numba_cuda", "numba-cuda"),
}
NAMES = (*_GPU, "cpu")

_runtimes: dict[tuple[str, int], "Runtime"] = {}
# Why "auto" no longer tries a back end.
_given_up: dict[str, str] = {}


class BackendStatus(NamedTuple):
    """Whether a back end works. `detail` names its device, or says why it does not and what to install."""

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


@functools.cache
def driver_version() -> int | None:
    """The newest major CUDA version that the NVIDIA driver supports, or None without one."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def _install_hint(name: str) -> str:
    major = 12 if driver_version() == 12 else 13
    return f'install the extra {_GPU[name][2]}{major}: pip install ".[{_GPU[name][2]}{major}]" in the gpukde checkout'


def _installed(name: str) -> bool:
    return _GPU[name][1] in sys.modules or importlib.util.find_spec(_GPU[name][1]) is not None


def gpu(name: str, threads: int, views: Sequence[DeviceView] = ()) -> Backend:
    """A GPU back end on the device and stream of the first of `views`, or else on the current ones."""
    from gpukde.backend.cuda.backend import CudaBackend

    if not _installed(name):
        raise BackendError(f"the {name} back end is not installed; {_install_hint(name)}")
    if driver_version() is None:
        raise BackendError(f"the {name} back end needs an NVIDIA GPU and its driver, and no driver was found")
    try:
        module = importlib.import_module(_GPU[name][0])
        device = views[0].device if views and views[0].device is not None else module.current_device()
        if (name, device) not in _runtimes:
            _runtimes[name, device] = module.open_runtime(device)
    except Exception as error:
        raise BackendError(f"the {name} back end cannot start: {error}") from error
    return CudaBackend(_runtimes[name, device], threads, views)


def gpu_started() -> bool:
    return bool(_runtimes)


def give_up(name: str, error: Exception) -> None:
    """Warn once that a back end is broken, and keep "auto" away from it."""
    if name not in _given_up:
        _given_up[name] = str(error)
        warn(f"gpukde will not use {name} in this process: {error}", RuntimeWarning)


def any_gpu(threads: int, views: Sequence[DeviceView] = ()) -> Backend | None:
    """The first GPU back end that works. With a driver but no GPU package, say once what to install."""
    if driver_version() is None or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    installed = [name for name in _GPU if _installed(name)]
    if not installed:
        give_up("the GPU", BackendError(f"there is an NVIDIA driver but no GPU package; {_install_hint('cupy')}"))
    for name in installed:
        if name not in _given_up:
            try:
                return gpu(name, threads, views)
            except BackendError as error:
                give_up(name, error)
    return None


def backends() -> dict[str, BackendStatus]:
    """Say which back ends work here, and for the others why not and what to install.

    This starts the GPU and runs a kernel on it, if there is one.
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
