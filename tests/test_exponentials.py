"""The vector exponentials keep to the roundings that the error bounds allow them, with each kind of instruction."""

import os
import subprocess
import sys

import numpy as np
import pytest

import gpukde
from gpukde.backend.cpu import exponentials
from gpukde.backend.cpu.exponentials import add_exp2, add_term, exp2, term_factor
from gpukde.backend.cpu.jit import kernel
from gpukde.backend.cpu.lowering import INSTRUCTIONS
from gpukde.backend.cpu.vectors import group_lanes, load_group, store
from tests.reference import Reference

pytestmark = pytest.mark.skipif(np.finfo(np.longdouble).nmant < 63, reason="needs a wider float to judge by")


@pytest.mark.parametrize("real", [np.float32, np.float64])
def test_roundings(real, tmp_path, monkeypatch):
    def powers(x, offsets, out):
        for start in range(0, len(x), group_lanes(x)):
            some, offset = load_group(x, start), load_group(offsets, start)
            store(out, start, exp2(some + offset))
            store(out, len(x) + start, add_exp2(some + offset, 0))
            store(out, 2 * len(x) + start, add_term(some, offset, 0) * term_factor(offset))

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    rng, n = np.random.default_rng(0), 1 << 17
    offsets = (rng.uniform(-1, 1, n) * rng.choice([0, 1, 100, exponentials.LARGEST_OFFSET], n)).astype(real)
    wanted = rng.uniform(exponentials.LEAST_TERM, exponentials.LARGEST_TERM, n) * rng.choice([0.01, 1], n)
    x, out = (wanted - offsets).astype(real), np.empty((3, n), real)
    kernel(powers)(x, offsets, out)
    whole = np.floor(offsets).astype(np.longdouble)
    exact = [np.exp2((x + offsets).astype(np.longdouble))] * 2 + [np.exp2(x + whole) * np.exp2(offsets - whole)]
    roundings = np.abs(out / np.array(exact) - 1).max(axis=1) / np.finfo(real).epsneg
    assert (roundings < [7, 10, 10]).all(), roundings


@pytest.mark.parametrize(
    ("d", "bw"), [(5, 0.3), (5, 0.02), (1, 0.0005)], ids=["plain", "terms that overflow", "far offsets"]
)
def test_tiles_that_are_wide_beside_the_kernel(d, bw):
    points, at = np.split(np.random.default_rng(1).normal(size=(8001, d)), [6001])
    options = {"log": True, "method": "direct", "backend": "cpu"}
    assert "in float32" in str(gpukde.explain(points, at, bw, **options))
    Reference(points, at[::5], bw).check(gpukde.evaluate(points, at, bw, **options)[::5], log=True)


@pytest.mark.skipif(INSTRUCTIONS == "generic vectors", reason="stands in for other processors")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma"), ("x86-64", "+sse4.1")])
def test_other_instructions(name, features):
    """The second takes the code that Arm does."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not other_instructions"]
    environment = {**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "GPUKDE_TEST_BACKENDS": "cpu"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "5 passed" in result.stdout, result.stdout
