"""The short ways that kernels take through Numba give what Python gives."""

import gc
import itertools
import math
import os
import resource
import subprocess
import sys

import numba
import numpy as np
import pytest

from gpukde.backend.cpu import compiler, jit


@pytest.fixture(autouse=True)
def no_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def test_ranges():
    def digits(start, stop, step):
        numbers, total = range(start, stop, step), 0
        for _ in range(2):
            for number in numbers:
                total = (total * 31 + number) % 1_000_003
        for number in range(start, stop):
            total += number
        return total

    compiled = jit.kernel(digits)
    for case in itertools.product((-3, 0, 7), (-4, 0, 7, 8), (-2, -1, 1, 3)):
        assert compiled(*case) == digits(*case)


def test_min_max_int_and_len():
    def measures(a, b, pair):
        return min(a, b), max(a, b), max(0, a, b), int(pair[0]), len(pair), len(pair[1])

    compiled = jit.kernel(measures)
    for a, b in itertools.product((-1.5, 2.0, math.nan), repeat=2):
        args = a, b, (-2.75, np.zeros((5, 2)))
        np.testing.assert_equal(compiled(*args), measures(*args))


@pytest.mark.parametrize("step", [1, 2], ids=["plain", "strided"])
def test_elements_from_either_end(step):
    def move(x, i, j, k):
        x[i, j, k] += 2.5 * x[-1, 0, np.uint64(1)]

    compiled, ours, theirs = jit.kernel(move), *(np.arange(120).reshape(3, 4, 10)[..., ::step] for _ in range(2))
    for index in (0, 1, 2), (-1, -4, 3), (2, -1, -5):
        compiled(ours, *index)
        theirs[index] = theirs[index] + 2.5 * theirs[-1, 0, 1]
    assert (ours == theirs).all()


def test_new_arrays_are_filled_aligned_and_freed():
    def fill(n, early):
        ones, zeros, empty = np.ones((n, 3), np.float32), np.zeros(n, np.int32), np.empty(1)
        if early:
            return -1.0
        return ones[-1, 2] + zeros[n // 2] + len(ones) + ones.ctypes.data % 64 + empty.ctypes.data % 64

    compiled = jit.kernel(fill)
    assert compiled(5, False) == 6
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for turn in range(2000):
        compiled(4000, turn % 2 == 0)
    # A leak would touch 16 new pages in each call.
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 2000
    with pytest.raises(MemoryError):
        compiled(2**55, False)


def test_a_numba_with_other_modules_still_compiles(monkeypatch):
    monkeypatch.setattr(compiler, "import_module", lambda name: __import__(f"{name}_moved"))
    assert jit.kernel(lambda x: math.sqrt(x))(9.0) == 3
    assert gc.isenabled()


def test_compiling_loads_little_and_leaves_numba_whole(tmp_path):
    code = """
import gc, sys, numba, gpukde
gpukde.evaluate([0, 1, 3], [0], 1.0, backend="cpu")
print("numba.np.arraymath" in sys.modules, gc.isenabled(), numba.njit(lambda text: len(text + text))("abc"))
"""
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment, text=True) == "False True 6\n"
