"""Every kernel compiles for real architectures, and links for Numba-CUDA without a warning."""

import importlib.util
import os

import pytest

from gpukde.backend.cuda.device import parameters_of
from gpukde.backend.cuda.source import PRODUCTS, pair_loop
from gpukde.backend.records import Term
from tests.programs import kernels, programs

pytestmark = pytest.mark.filterwarnings("error:NVRTC")
# Linking adds only a call to the kernel, so one architecture and one program for each signature are enough.
LINKED = {(name, *parameters_of(program, name)): (program, name) for program, name in reversed(list(kernels()))}


def label(program):
    return "-".join(
        [program.file, *(str(value) for name, value in program.macros if name in ("REAL", "D", "ORDER", "PROFILE"))]
    )


@pytest.fixture(scope="module")
def sass():
    if importlib.util.find_spec("numba_cuda") is None and not os.environ.get("CI"):
        pytest.skip("needs a numba-cuda extra and test-cuda")
    from tests import sass

    return sass


@pytest.mark.parametrize("arch", [75, 90])
@pytest.mark.parametrize("program", list(programs((1, 2, 16, 17, 4096))), ids=label)
def test_compiles(sass, program, arch):
    assert sass.compile_for_cupy(program, arch).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("program", "name"), list(LINKED.values()), ids=lambda x: x if isinstance(x, str) else label(x)
)
def test_links_for_numba(sass, program, name):
    assert sass.link_for_numba(program, name, 90).startswith(b"\x7fELF")


@pytest.mark.parametrize("arch", [75, 90])
@pytest.mark.parametrize(("d", "most"), [(2, 7), (16, 22)])
def test_the_inner_loop_is_tight(sass, d, most, arch):
    program = pair_loop(Term(d, "float32"))
    for cubin in (sass.compile_for_cupy(program, arch), sass.link_for_numba(program, "kde_pairs", arch)):
        # It reads the sources from shared memory, and takes one exponential for each pair.
        assert sass.instructions_per(cubin, "MUFU.EX2", "LDS") <= most
        assert sass.spilled_bytes(cubin) == 0


@pytest.mark.parametrize("arch", [75, 90])
def test_matrix_instructions_fill_their_loops(sass, arch):
    cubin = sass.compile_for_cupy(PRODUCTS, arch)
    assert max(sass.instructions_per(cubin, kind, "LDG.E.128") for kind in ("HMMA", "IMMA")) <= 2
    assert sass.spilled_bytes(cubin) == 0
