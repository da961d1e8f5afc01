"""The emulator catches planted faults, and the real kernels pass it under sanitizers."""

import os
import subprocess
import sys

import numpy as np
import pytest

from gpukde.backend.cuda import device
from tests.emulator.compiler import Kernel, LaunchError
from tests.programs import kernels

PLANTED = """
#define KERNEL extern "C" __global__ void
KERNEL unsynchronised(double* out) {
  __shared__ double shared[32];
  shared[threadIdx.x] = 0;
  __syncwarp();
  shared[threadIdx.x] = 1;
  out[threadIdx.x] = shared[0];
}
KERNEL diverging(double* out) {
  if (threadIdx.x < 16) out[0] = __shfl_sync(0xffffffffu, 1.0, 0);
}
KERNEL overrunning(double* out) { out[threadIdx.x + 1] = 0; }
"""


def run_planted(name, backwards=False):
    out = np.zeros(32)
    Kernel(PLANTED, name)((1,), (32,), (out.ctypes.data,), backwards)
    return out


def test_a_wrong_argument_type_is_caught():
    with pytest.raises(LaunchError, match="takes"):
        Kernel(PLANTED, "overrunning")((1,), (32,), (np.int32(0),))


def test_a_diverging_warp_is_caught():
    with pytest.raises(LaunchError, match="diverged"):
        run_planted("diverging")


def test_a_missing_barrier_shows_in_one_order():
    assert run_planted("unsynchronised").all()
    assert not run_planted("unsynchronised", backwards=True).all()


def test_the_launcher_reads_the_types_that_the_compiler_does():
    for program, name in kernels():
        read = [p.dtype.str[1:] + "*" * p.is_pointer for p in device.parameters_of(program, name)]
        assert read == Kernel(device.source(program), name).signature


def sanitized(*arguments):
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True)
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "LD_PRELOAD": " ".join(map(str.strip, libraries)),
        "ASAN_OPTIONS": "detect_leaks=0:verify_asan_link_order=0:quarantine_size_mb=16:malloc_context_size=0",
        "GPUKDE_TEST_SANITIZE": "1",
        "GPUKDE_TEST_BACKENDS": "emulator",
    }
    return subprocess.run(
        [sys.executable, *arguments], env={**os.environ, **environment}, capture_output=True, text=True
    )


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer")
def test_an_overrun_is_caught_under_sanitizers():
    result = sanitized("-c", "from tests.test_emulator import run_planted; run_planted('overrunning')")
    assert "heap-buffer-overflow" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="preloads the sanitizer")
def test_every_kernel_under_sanitizers():
    result = sanitized("-m", "pytest", "-q", "-x", "-s", "tests/test_every_kernel.py")
    assert result.returncode == 0, result.stdout + result.stderr
