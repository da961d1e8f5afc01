"""Threads, forks, signals, imports and caches."""

import io
import os
import signal
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpukde
from gpukde.engine import progress
from gpukde.engine.request import METHODS
from tests import shapes
from tests.reference import Reference


def python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def test_importing_starts_nothing():
    heavy = "{'numba', 'cupy', 'cuda', 'scipy', 'narwhals', 'tqdm', 'matplotlib'}"
    assert python(f"import sys, gpukde; print(sorted({heavy} & set(sys.modules)))") == "[]"


@pytest.mark.parametrize("method", METHODS)
def test_the_same_bits_whatever_ran_before(rng, method):
    case = shapes.clusters(rng, 30_000, 2)
    at, options = shapes.locations(rng, case, 9000), {"method": method, "backend": "cpu", "threads": 3}
    first = gpukde.evaluate(case.points, at, **options)
    kde = gpukde.KDE(case.points, **options)
    for earlier in (at[:5], at[:700], at * 3, kde.grid(40)):
        kde.logpdf(earlier)
    np.testing.assert_array_equal(kde.pdf(at), first)


def test_calls_from_several_threads(backend, rng):
    points, batches = rng.normal(size=(5000, 2)), list(rng.normal(size=(8, 300, 2)))
    kde = gpukde.KDE(points, backend=backend)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(kde.pdf, batches))
    alone = [gpukde.evaluate(points, batch, backend="cpu") for batch in batches]
    np.testing.assert_allclose(together, alone, rtol=0 if backend == "cpu" else 2e-5)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_after_fork():
    code = """
import multiprocessing, numpy as np, gpukde
x = np.random.default_rng(0).normal(size=(9000, 2))
def job(_):
    return gpukde.evaluate(x, x, method="direct", backend="cpu", threads=2).sum()
before = job(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map(job, range(2)) == [before] * 2)
"""
    assert python(code) == "True"


def test_a_thread_that_outlives_the_main_script():
    code = """
import threading, numpy as np, gpukde
x = np.random.default_rng(0).normal(size=(9000, 2))
def job():
    return gpukde.evaluate(x, x, method="direct", backend="cpu", threads=2).sum()
before = job()
threading.Thread(target=lambda: (threading.main_thread().join(), print(job() == before))).start()
"""
    assert python(code) == "True"


def test_without_a_writable_cache():
    # Numba may only use the folder that the environment names, and that cannot be made.
    environment = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": os.devnull + "/cache",
    }
    code = "import gpukde; print(f'{gpukde.evaluate([0, 1], 0, 1):.6f}')"
    assert python(code, **environment) == "0.320457"


def test_a_second_process_neither_compiles_nor_loads_the_compiler():
    code = """
import sys, numpy as np, gpukde
from numba.core import event
x = np.random.default_rng(0).normal(size=(9000, 2))
with event.install_recorder("numba:compile") as compiled:
    gpukde.evaluate(x, x, backend="cpu"), gpukde.evaluate(x, x, method="direct", backend="cpu")
print(len(compiled.buffer), "numba.np.arraymath" in sys.modules)
"""
    python(code)
    assert python(code) == "0 False"


@pytest.mark.skipif(
    "AVX-512" not in gpukde.backends()["cpu"].detail, reason="the other tests already run without AVX-512"
)
def test_without_avx512():
    """Most machines take the generic exponential and narrower groups, so the sweeps run once more with those."""
    chosen = "(cpu and (test_pair_methods or test_every_value) and (clusters or wild or outlier)) or any_distance"
    chosen += " or (cpu and (far_out or most_of_the_work or billion or test_factors or (test_every_kernel and pruned)))"
    arguments = ["-q", "-x", "tests/test_accuracy.py", "tests/test_lattice.py", "tests/test_members.py", "-k", chosen]
    code = f"import sys, pytest, gpukde; print(gpukde.backends()['cpu'].detail); sys.exit(pytest.main({arguments}))"
    assert "AVX2" in python(code, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx2,+fma")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_ctrl_c_stops_a_long_job():
    code = """
import signal, numpy as np, gpukde
# A background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.random.default_rng(0).normal(size=(2_000_000, 2))
gpukde.evaluate(x[:9000], x[:9000], method="direct", backend="cpu")
print("ready", flush=True)
try:
    gpukde.evaluate(x, x, method="direct", backend="cpu", threads=2)
except KeyboardInterrupt:
    print("stopped", f"{gpukde.evaluate([0, 1], 0, 1, backend='cpu'):.6f}", flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            time.sleep(1.5)
            child.send_signal(signal.SIGINT)
            # The whole job takes minutes. The benchmarks hold the stop to one second.
            assert child.communicate(timeout=30)[0] == "stopped 0.320457\n"
        finally:
            child.kill()


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "enabled", "delay", "shown"),
    [
        (Terminal, True, 0, True),
        (Terminal, False, 0, False),
        (Terminal, True, 1e9, False),
        (io.StringIO, True, 0, False),
    ],
)
def test_progress_bar(monkeypatch, rng, stream, enabled, delay, shown):
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr(sys, "stderr", stream())
    points = rng.normal(size=(20_000, 2))
    gpukde.evaluate(points, points, method="direct", backend="cpu", progress=enabled)
    assert ("%" in sys.stderr.getvalue()) == shown


@pytest.mark.parametrize("method", ["auto", "direct"])
def test_workspace_is_linear_whatever_the_range(rng, method):
    points = rng.uniform(0, 1e9, (40_000, 2))
    gpukde.evaluate(points[:9000], points[:9000], 1.0, method=method, backend="cpu")
    tracemalloc.start()
    try:
        gpukde.evaluate(points, points, 1.0, method=method, backend="cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 20 * points.nbytes


def test_where_subnormal_numbers_are_flushed(rng):
    torch = pytest.importorskip("torch")
    points, at = rng.normal(size=(3000, 2)), rng.normal(0, 5, size=(400, 2))
    reference = Reference(points, at, 0.3)
    torch.set_flush_denormal(True)
    try:
        results = [gpukde.evaluate(points, at, 0.3, method=way, threads=1) for way in ("pruned", "lattice")]
    finally:
        torch.set_flush_denormal(False)
    for values in results:
        reference.check(values)
