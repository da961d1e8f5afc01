"""Back ends for the tests: the CPU, each GPU back end that works, and without one the emulator.

GPUKDE_TEST_BACKENDS, a list with commas, narrows them down.
"""

import functools
import gc
import importlib.util
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gpukde
from gpukde.backend import registry
from gpukde.engine import dispatch, run, tuning
from tests.emulator import cupy as emulated_cupy

os.environ.pop("GPUKDE_BACKEND", None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

REAL_GPUS = [name for name, status in gpukde.backends().items() if status and name != "cpu"]
BACKENDS = ["cpu", *(REAL_GPUS or ["emulator"])]
if chosen := os.environ.get("GPUKDE_TEST_BACKENDS"):
    BACKENDS = chosen.split(",")
GPUS = [name for name in BACKENDS if name != "cpu"]

_RUNTIME = "gpukde.backend.cuda.cupy_runtime"
_emulated_runtimes = {}


def pytest_report_header():
    return f"gpukde back ends: {', '.join(BACKENDS)}"


def pytest_collection_modifyitems(items):
    """The emulator is slow, so it takes every other case of a `sweep`, like one colour of a chessboard.

    With three parameters or more, any two of their values still meet. The CPU and real GPUs take all the cases.
    """
    places = {}

    def is_left_out(item):
        given = dict(item.callspec.params) if item.get_closest_marker("sweep") else {}
        if given.pop("backend", None) != "emulator":
            return False
        seen = [(places.setdefault((item.originalname, name), {}), repr(value)) for name, value in given.items()]
        return sum(values.setdefault(value, len(values)) for values, value in seen) % 2

    items[:] = [item for item in items if not is_left_out(item)]


def pytest_collection_finish():
    """The tests and the libraries that they import stay to the end, so the garbage collector need not walk them."""
    gc.collect()
    gc.freeze()


@functools.cache
def _runtime_on_emulator():
    spec = importlib.util.find_spec(_RUNTIME)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def emulator(monkeypatch):
    """Makes the emulator the machine's CuPy and GPU, and gives its counters."""
    monkeypatch.setitem(sys.modules, "cupy", emulated_cupy)
    monkeypatch.setitem(sys.modules, "cupyx.scipy.special", emulated_cupy.special)
    monkeypatch.setitem(sys.modules, _RUNTIME, _runtime_on_emulator())
    monkeypatch.setattr(registry, "driver_version", lambda: 13)
    monkeypatch.setattr(registry, "_installed", lambda name: name == "cupy")
    monkeypatch.setattr(registry, "_runtimes", _emulated_runtimes)
    monkeypatch.setattr(registry, "_warned", set())
    monkeypatch.setattr(dispatch, "_regret", 0.0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    gpu = emulated_cupy.Gpu
    fresh = dict.fromkeys(["peak", "launches", "calls", "waits", "bytes_in", "bytes_out"], 0)
    fresh.update(capacity=1 << 32, claimed_free=None, failure=None, streams_used=set(), streams_awaited=set())
    for name, value in fresh.items():
        monkeypatch.setattr(gpu, name, value)
    return gpu


def _open(request):
    if request.param != "emulator":
        # Plan as for the emulator: a large GPU would sum the tests' small jobs in the float64 fallback alone.
        request.getfixturevalue("monkeypatch").setattr("gpukde.backend.cuda.backend.power_of", lambda runtime: 2.0)
        return request.param
    request.getfixturevalue("emulator")
    return "cupy"


@pytest.fixture(params=BACKENDS)
def backend(request):
    return _open(request)


@pytest.fixture(params=GPUS)
def gpu(request):
    return _open(request)


@pytest.fixture
def fast_loops(monkeypatch):
    """Prices the float64 fallback so that jobs which are small enough to judge still take the fast loops."""
    for name in ("CPU", "GPU"):
        monkeypatch.setattr(tuning, name, getattr(tuning, name)._replace(fallback=0.2, latency=2e4))
    # In many dimensions a matrix product would stand in for them. It has tests of its own.
    monkeypatch.setattr("gpukde.engine.products.tuning.PRODUCT_LATENCIES", np.inf)


@pytest.fixture
def rng():
    return np.random.default_rng(2027)


@pytest.fixture
def stages(monkeypatch):
    """Records each lattice that runs: its method, its points, its locations, and how many of them it left."""
    recorded, add_lattice = [], run.add_lattice

    def spy(job, method, point_set, targets, *rest):
        failures = add_lattice(job, method, point_set, targets, *rest)
        recorded.append(SimpleNamespace(method=method, n=point_set.n, m=targets.size, left=len(failures)))
        return failures

    monkeypatch.setattr(run, "add_lattice", spy)
    return recorded
