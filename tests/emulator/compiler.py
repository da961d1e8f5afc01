"""Compiles CUDA C++ for the host, and launches it with checked arguments."""

import ctypes
import functools
import hashlib
import os
import random
import re
import subprocess
import threading
from pathlib import Path

import numpy as np
from llvmlite.binding import get_host_cpu_features

HEADER = Path(__file__).with_name("device.h")
BUILD = Path(__file__).parents[2] / "build" / "emulator"
SANITIZED = bool(os.environ.get("GPUKDE_TEST_SANITIZE"))
FLAGS = ["-std=c++20", "-O0" if SANITIZED else "-O1", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]
# Else libraries for different terms would share the arrays that stand in for shared memory.
FLAGS += ["-fno-gnu-unique"]
if get_host_cpu_features().get("fma"):
    # Else each explicit fma is a call into the C library.
    FLAGS += ["-mfma"]
if SANITIZED:
    # The address sanitizer cannot follow fibres from stack to stack; it still guards the heap and shared memory.
    FLAGS += ["-fsanitize=address,undefined,float-cast-overflow", "--param=asan-stack=0"]
    FLAGS += ["--param=asan-instrument-allocas=0", "-fno-sanitize-recover=all"]

_lock = threading.Lock()
_mixer = random.Random(0)


class LaunchError(RuntimeError):
    pass


def _compiled(text, suffix, *options):
    """The compiler's output for a text, which is kept for later runs."""
    path = BUILD / (hashlib.sha256(str((text, FLAGS, options)).encode()).hexdigest()[:20] + suffix)
    if not path.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")
        command = ["g++", *FLAGS, *options, "/dev/stdin", "-o", partial]
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        result = subprocess.run(command, input=text, text=True, capture_output=True, env=environment)
        if result.returncode:
            raise LaunchError(result.stderr)
        partial.replace(path)
    return path


@functools.cache
def build(source):
    exports = "".join(f"\nEXPORT({name})" for name in re.findall(r"^KERNEL (\w+)\(", source, re.MULTILINE))
    # The header takes about as long to compile as a kernel, so it is precompiled.
    header = _compiled(HEADER.read_text(), ".gch", "-x", "c++-header").with_suffix("")
    return ctypes.CDLL(str(_compiled(source + exports, ".so", "-shared", "-include", str(header), "-x", "c++")))


class Kernel:
    """Takes numbers, as CuPy's RawKernel does. Unlike it, checks them against the compiler's signature."""

    def __init__(self, source, name, is_device_pointer=lambda pointer: True):
        library = build(source)
        describe = getattr(library, f"signature_{name}")
        describe.restype = ctypes.c_char_p
        self.name, self.signature = name, describe().decode().split()
        self._launch, self._is_device_pointer = getattr(library, f"launch_{name}"), is_device_pointer

    def __call__(self, grid, block, arguments, mixing=None):
        values = [np.array(value) for value in arguments]
        expected = ["i8" if code.endswith("*") else code for code in self.signature]
        given = [value.dtype.str[1:] for value in values]
        if given != expected:
            raise LaunchError(f"{self.name} takes {self.signature}, not {given}")
        for code, value in zip(self.signature, arguments, strict=True):
            if code.endswith("*") and value and not self._is_device_pointer(int(value)):
                raise LaunchError(f"{self.name} was passed {int(value):#x}, which is not live device memory")
        pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        # Its lowest bit runs lanes and blocks backwards, and the rest picks the first block.
        mixing = _mixer.getrandbits(30) if mixing is None else mixing
        with _lock:
            outcome = self._launch(pointers, *map(ctypes.c_long, (grid[0], block[0], mixing)))
        if outcome:
            raise LaunchError(
                f"{self.name}: " + ("a warp diverged at a warp-wide call", "bad launch shape")[outcome - 1]
            )
