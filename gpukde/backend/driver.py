"""What the NVIDIA driver says of itself and its GPUs. Asking does not start CUDA, so a process may still fork.

The Makefile runs this file before anything is installed, so it imports only the standard library.
"""

import ctypes
import functools
import re
import sys

# CUDA 13 compiles for this compute capability and later ones.
_LEAST_FOR_13 = 7.5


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


def _nvidia_smi(*arguments: str) -> str:
    import subprocess

    try:
        return subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


@functools.cache
def capabilities() -> tuple[float, ...]:
    """The compute capability of each GPU, such as 7.0 for a V100."""
    listed = _nvidia_smi("--query-gpu=compute_cap", "--format=csv,noheader")
    return tuple(map(float, re.findall(r"^\s*(\d+\.\d)\s*$", listed, re.MULTILINE)))


def cuda_major(driver: int | None) -> int:
    """The CUDA version whose packages work with this driver and with every GPU."""
    return 12 if driver is not None and (driver < 13 or min(capabilities(), default=99) < _LEAST_FOR_13) else 13


if __name__ == "__main__" and (found := re.search(r"CUDA[A-Za-z ]*Version: *(\d+)", _nvidia_smi())):
    print(cuda_major(int(found[1])))
