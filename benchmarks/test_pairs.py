"""Every pair on the CPU, and the fixed costs of a call and of a process."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import gpukde
from benchmarks import jobs, rivals

N = 30_000


@pytest.mark.parametrize(
    ("d", "who"),
    [(d, who) for d in (2, 8, 32) for who in ("gpukde", "JAX", "SciPy")] + [(2, 1e-12), (32, 1e-4)],
)
def test_direct(measure, d, who):
    points, at, bw = jobs.normal(N, N, d)
    job = f"30,000 x 30,000, d = {d}"
    if who == "JAX":
        jobs.check(measure(job, who, rivals.jax(points, at, bw)), points, at, bw, rtol=1e-3)
    elif who == "SciPy":
        jobs.check(measure(job, who, rivals.scipy(points, at, bw), warm=False), points, at, np.cov(points.T) * bw**2)
    else:
        rtol, who = (1e-5, who) if who == "gpukde" else (who, f"rtol={who:.0e}")
        values = measure(
            job, who, lambda: gpukde.evaluate(points, at, bw, rtol=rtol, method="direct", backend="cpu"), 2
        )
        jobs.check(values, points, at, bw, rtol=rtol)


@pytest.mark.parametrize("who", ["gpukde", 'bw="scott"', "SciPy"])
def test_small(measure, who):
    points, at, bw = jobs.normal(200, 100, 2)
    calls = {
        "gpukde": lambda: gpukde.evaluate(points, at, bw),
        'bw="scott"': lambda: gpukde.evaluate(points, at),
        "SciPy": rivals.scipy(points, at, bw),
    }
    values = measure("200 points at 100 locations", who, calls[who])
    jobs.check(values, points, at, bw if who == "gpukde" else np.cov(points.T) * bw**2, rtol=1e-12)


def python(code, **environment):
    # Both sides get Python's usual cache of byte code.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", **environment}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)


@pytest.mark.parametrize("who", ["gpukde", "SciPy", "first ever"])
def test_new_process(measure, tmp_path, who):
    code = "import gpukde; print(gpukde.evaluate([0, 1, 3], [0])[0])"
    if who == "SciPy":
        code = "from scipy.stats import gaussian_kde; print(gaussian_kde([0, 1, 3])([0])[0])"
    environment = {"NUMBA_CACHE_DIR": str(tmp_path)} if who == "first ever" else {}
    output = measure("a new process and one small call", who, lambda: python(code, **environment), 5, not environment)
    jobs.check([float(output)], np.array([0.0, 1, 3]), np.zeros(1), np.std([0, 1, 3], ddof=1) * 3**-0.2)


def test_ctrl_c(measure):
    code = """
import signal, numpy as np, gpukde
# A background job inherits an ignored SIGINT.
signal.signal(signal.SIGINT, signal.default_int_handler)
x = np.random.default_rng(0).normal(size=(2_000_000, 8))
gpukde.evaluate(x[:9000], x[:9000], method="direct", backend="cpu")
print(flush=True)
try:
    gpukde.evaluate(x, x, method="direct", backend="cpu")
except KeyboardInterrupt:
    print("stopped", flush=True)
"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) as child:
        child.stdout.readline()
        time.sleep(3)
        answer = measure(
            "Ctrl-C", "gpukde", lambda: child.send_signal(signal.SIGINT) or child.stdout.readline(), warm=False
        )
    assert answer == "stopped\n"
