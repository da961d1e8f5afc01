"""Compiles CUDA for a real architecture, and reads the machine code. None of it needs a GPU."""

import functools
import os
import re
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from cuda.core import Linker, LinkerOptions, ObjectCode, Program, ProgramOptions
from numba import cuda

from gpukde.backend.cuda.device import parameters_of
from gpukde.backend.cuda.numba_runtime import entry_point
from gpukde.backend.cuda.source import source


@functools.cache
def compile_for_cupy(program, arch):
    """With the options that CuPy uses."""
    options = ProgramOptions(arch=f"sm_{arch}", std="c++17", ftz=True)
    return bytes(Program(source(program), "c++", options).compile("cubin").code)


@functools.cache
def link_for_numba(program, name, arch):
    entry, signature = entry_point(source(program), name, parameters_of(program, name))
    parts, _ = cuda.compile_all(entry, signature, device=False, abi="numba", cc=divmod(arch, 10), output="ltoir")
    parts = [ObjectCode.from_ltoir(part) if isinstance(part, bytes) else part for part in parts]
    return bytes(
        Linker(*parts, options=LinkerOptions(arch=f"sm_{arch}", link_time_optimization=True)).link("cubin").code
    )


@functools.cache
def _tools():
    return os.pathsep.join(
        str(Path(file.locate()).parent)
        for tool in ("cuobjdump", "nvdisasm")
        for file in metadata.files(f"nvidia-cuda-{tool}")
        if file.stem == tool
    )


def _dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output(["cuobjdump", option, file.name], env={"PATH": _tools()}, text=True)


def spilled_bytes(cubin):
    return sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", _dump(cubin, "-res-usage"))))


def _loops(cubin):
    for function in _dump(cubin, "-sass").split("Function :"):
        code = [(int(address, 16), text) for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", function)]
        for end, text in code:
            if (branch := re.search(r"BRA.*0x([0-9a-f]+)", text)) and int(branch[1], 16) < end:
                yield [text for address, text in code if int(branch[1], 16) <= address <= end]


def instructions_per(cubin, counted, beside):
    """For each `counted` instruction, in the shortest loop that has those and the one `beside` them."""
    loops = [(len(body), sum(counted in text for text in body)) for body in _loops(cubin) if beside in " ".join(body)]
    size, count = min(loop for loop in loops if loop[1])
    return size / count
