"""Generated shapes beside plain clusters, compact kernels beside the Gaussian, and the first call of a new install."""

import functools
import time

import numpy as np
import pytest

import gpukde
from benchmarks import jobs
from benchmarks.test_pairs import python
from tests import shapes
from tests.mixture import Mixture

# The planner was tuned on seeds under 10,000.
SEEDS = {2: range(10_000, 10_016), 3: range(10_000, 10_006)}
evaluate = functools.partial(gpukde.evaluate, backend="cpu")


def prepared(shape, d, size):
    case = jobs.shaped(10**6, d, shape)
    at = jobs.grid_over(case, size) if size else case.points
    return case, at, lambda: evaluate(case.points, at, case.bw, weights=case.weights)


def seconds(call):
    call()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


@pytest.mark.parametrize("who", ["clusters", "the slowest"])
@pytest.mark.parametrize(("d", "size"), [(2, 512), (2, None), (3, 128), (3, None)])
def test_generated(measure, d, size, who):
    shape = shapes.clusters
    if who != "clusters":
        shape = max(map(shapes.Generated, SEEDS[d]), key=lambda shape: seconds(prepared(shape, d, size)[2]))
    case, at, call = prepared(shape, d, size)
    measure.notes["shape"] = shape.__name__
    where = f"→ {size}{'²' if d == 2 else '³'}" if size else "at themselves" if d == 2 else "3-D at themselves"
    values = measure(f"{len(SEEDS[d])} generated shapes, 1e6 {where}", who, call, 0.3)
    jobs.check(values, case.points, at, case.bw, case.weights)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "quartic"])
def test_compact(measure, kernel):
    points, bw, *_ = jobs.shaped(10**6, 2)
    values = measure("kernels, 1e6 2-D at themselves", kernel, lambda: evaluate(points, points, bw, kernel=kernel), 0.5)
    rows = values.argsort()[::100_000]
    Mixture(points, bw, kernel.replace("quartic", "biweight")).at(points[rows]).check(values[rows])


@pytest.mark.parametrize("who", ["first ever, clusters", "first ever, one blob"])
def test_first_call(measure, tmp_path, who):
    """Clusters leave tails between them, for which the pair loop must be compiled too."""
    blob = shapes.Case(np.random.default_rng(0).normal(size=(10**6, 2)), 0.1, np.array([[-6, -6], [6, 6]]))
    case = jobs.shaped(10**6, 2) if "clusters" in who else blob
    np.save(tmp_path / "points.npy", case.points)
    code = f"""
import numpy as np, gpukde
points, axes = np.load({str(tmp_path / "points.npy")!r}), np.linspace(*{case.box.tolist()}, 512).T
print(gpukde.evaluate(points, gpukde.Grid(*axes), {case.bw}, backend="cpu").sum() * np.prod(axes[:, 1] - axes[:, 0]))
"""
    job = "a new process and 1e6 → 512²"
    mass = measure(job, who, lambda: python(code, NUMBA_CACHE_DIR=str(tmp_path)), warm=False)
    assert float(mass) == pytest.approx(1, 1e-4)
