"""The memory that a job needs beyond its inputs, and how time and memory grow."""

import tracemalloc

import pytest

import gpukde
from benchmarks import jobs
from gpukde.backend.cpu import scratch


def measure_both(measure, job, who, call, warm=True):
    values = measure(job, who, call, warm=warm)
    scratch._free.clear()
    tracemalloc.start()
    try:
        call()
        measure.notes["bytes"] = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return values


@pytest.mark.parametrize("method", ["auto", "pruned"])
def test_ten_million_points(measure, method):
    """Pruning packs the same tiles as summing every pair, in a small part of the time."""
    points, at, bw = jobs.normal(10**7, 10**5, 2)
    call = lambda: gpukde.evaluate(points, at, bw, method=method, backend="cpu")  # noqa: E731
    jobs.check(measure_both(measure, "1e7 points at 1e5 locations", method, call, warm=False), points, at, bw)


GROWTH = {
    "1e7 → 4,096": (10**7, 1, 4096),
    "1e7 → 1,024²": (10**7, 2, 1024),
    "1e6 → 512²": (10**6, 2, 512),
    "1e6 → 128³": (10**6, 3, 128),
    "1e6 at themselves": (10**6, 2, None),
}


@pytest.mark.parametrize("factor", [1, 10])
@pytest.mark.parametrize("job", GROWTH)
def test_growth(measure, job, factor):
    """Both the points and the locations are multiplied."""
    n, d, size = GROWTH[job]
    case = jobs.shaped(n * factor, d)
    at = jobs.grid_over(case, round(size * factor ** (1 / d))) if size else case.points
    call = lambda: gpukde.evaluate(case.points, at, case.bw, backend="cpu")  # noqa: E731
    jobs.check(measure_both(measure, f"growth: {job}", f"x{factor}", call), case.points, at, case.bw)
