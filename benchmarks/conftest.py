"""Every benchmark records a job and a contender. `benchmarks.report` compares them with the goals."""

import math
import os
import time

import pytest

import gpukde

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("GPUKDE_BACKEND", None)


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["backends"] = {name: status.detail for name, status in gpukde.backends().items() if status}


@pytest.fixture
def measure(benchmark):
    """Time `call` for about `seconds`, after a first call that may compile. Return its result."""

    def measure(job, who, call, seconds=1.0, warm=True):
        benchmark.group, benchmark.extra_info["who"] = job, who
        rounds = 1
        if warm:
            call()
            start = time.perf_counter()
            call()
            rounds = min(max(3, math.ceil(seconds / (time.perf_counter() - start))), 5000)
        return benchmark.pedantic(call, rounds=rounds)

    measure.notes = benchmark.extra_info
    return measure
