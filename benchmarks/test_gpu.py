"""The GPU back ends beside their rivals, with the data already on the device."""

import functools
import itertools

import numpy as np
import pytest

import gpukde
from benchmarks import goals, jobs, rivals
from tests.test_gpu import Arrays

GPUS = [name for name, status in gpukde.backends().items() if status and name != "cpu"]
RIVALS = ["GPU_1D", "GPU_2D"] if GPUS else []
PAIRS = {
    "GPU 1e6 x 1e6, d = 2": (10**6, 10**6, 2, 1e-5),
    "GPU 1e6 x 1e6, d = 3": (10**6, 10**6, 3, 1e-5),
    "GPU 3e5 x 3e5, d = 16, rtol=1e-4": (3 * 10**5, 3 * 10**5, 16, 1e-4),
    "GPU 3e5 x 3e5, d = 64, rtol=1e-4": (3 * 10**5, 3 * 10**5, 64, 1e-4),
    "GPU 1e7 x 1,000, d = 2": (10**7, 1000, 2, 1e-5),
    "GPU 5e5 x 5e5, d = 2, rtol=1e-12": (5 * 10**5, 5 * 10**5, 2, 1e-12),
}


def run(measure, job, who, points, at, bw, rtol=1e-5, **options):
    if who in RIVALS:
        values = measure(job, f"PyKeOps {who}", rivals.pykeops(points, at, bw, who), 0.3)
        jobs.check(values.cpu().numpy(), points, at, bw, rtol=1e-2)
        return
    arrays = Arrays(who)
    x, y = arrays.put(points), at if isinstance(at, gpukde.Grid) else arrays.put(at)
    values = measure(job, who, lambda: gpukde.evaluate(x, y, bw, rtol=rtol, backend=who, **options), 0.3)
    jobs.check(arrays.get(values), points, at, bw, rtol=rtol)


@pytest.mark.parametrize(
    ("job", "who"), [(job, who) for job in PAIRS for who in GPUS + RIVALS * (PAIRS[job][3] > 1e-12)]
)
def test_direct(measure, job, who):
    n, m, d, rtol = PAIRS[job]
    run(measure, job, who, *jobs.normal(n, m, d), rtol, method="direct")


@pytest.mark.parametrize("who", GPUS + RIVALS)
def test_at_themselves(measure, who):
    case = jobs.shaped(10**6, 2)
    run(measure, "GPU 1e6 at themselves", who, case.points, case.points, case.bw)


@pytest.mark.parametrize("who", GPUS)
def test_a_loop_of_small_calls(measure, who):
    """Each call has new points."""
    case, arrays, bw = jobs.shaped(10**6, 2), Arrays(who), jobs.shaped(10**4, 2).bw
    grid, batches = jobs.grid_over(case, 128), itertools.cycle([(x, arrays.put(x)) for x in np.split(case.points, 100)])

    def call():
        on_host, points = next(batches)
        return on_host, gpukde.evaluate(points, grid, bw, backend=who)

    points, values = measure("GPU 1e4 → 128²", who, call, 0.3)
    jobs.check(arrays.get(values), points, grid, bw)


@functools.lru_cache(maxsize=1)
def binned_job():
    """1e8 distinct points on the device, their grid and bandwidth, KDExpress's call, and far more exact values."""
    cupy, case = pytest.importorskip("cupy"), jobs.shaped(10**7, 2)
    bw, grid = case.bw * 10 ** (-1 / 6), jobs.grid_over(case, 2048)
    points = cupy.tile(cupy.asarray(case.points), (10, 1))
    points += cupy.random.default_rng(0).standard_normal(points.shape) * (bw / 4)
    exact = gpukde.evaluate(points, grid, bw, rtol=1e-9).get()
    return points, grid, bw, rivals.kdexpress_on_gpu(points, grid, bw), exact


@pytest.mark.parametrize("who", ["KDExpress", "error of KDExpress"] if GPUS else [])
def test_beside_a_binned_estimator(measure, who):
    (points, grid, bw, rival, exact), job = binned_job(), goals.GPU_BINNED.job
    atol = float(np.abs(np.asarray(rival()) - exact).max())
    measure.notes["peak_error"] = atol / exact.max()
    if who == "KDExpress":
        assert np.asarray(measure(job, who, rival, 0.3)).shape == grid.shape
    else:
        values = measure(job, who, lambda: gpukde.evaluate(points, grid, bw, atol=atol), 0.3)
        np.testing.assert_allclose(values.get(), exact, rtol=1e-5, atol=atol)


@pytest.mark.parametrize("who", GPUS)
@pytest.mark.parametrize("power", [8, 9])
def test_huge(measure, power, who):
    """The points are 1e7 distinct ones repeated on the device, which the host can still check."""
    cupy, case, n = pytest.importorskip("cupy"), jobs.shaped(10**7, 2), 10**power
    cupy.get_default_memory_pool().free_all_blocks()
    if cupy.cuda.runtime.memGetInfo()[0] < 24 * n:
        pytest.skip("the points do not fit the device")
    points, bw, grid = (
        cupy.tile(cupy.asarray(case.points), (n // 10**7, 1)),
        case.bw * (n / 1e7) ** (-1 / 6),
        jobs.grid_over(case, 2048),
    )
    values = measure(f"GPU 1e{power} → 2,048²", who, lambda: gpukde.evaluate(points, grid, bw, backend=who), 0.3)
    jobs.check(np.asarray(values.get()), case.points, grid, bw)


@pytest.mark.parametrize("who", GPUS)
def test_conditional(measure, who):
    (x, y), job = jobs.regression(200_000), "GPU conditional cv-ml, 200,000 rows"
    model = measure(job, who, lambda: gpukde.ConditionalKDE(x, y, backend=who), warm=False)
    assert all(0.02 < width < 0.5 for width in model.bandwidths.values())


@pytest.mark.parametrize("who", [*GPUS[:1], "cpu"] if GPUS else [])
@pytest.mark.parametrize("name", sorted(jobs.FEATURES, key=lambda name: -jobs.FEATURES[name][0]))
def test_feature(measure, name, who):
    """Beside all the cores of the same machine, whose points start on the host. The tests check the values."""
    d, job = jobs.FEATURES[name]
    points, *rest = jobs.feature_arguments(10**7, d)
    points = points if who == "cpu" else Arrays(who).put(points)
    job(points, *rest, backend=who)
    measure(goals.feature_job(name), who, lambda: job(points, *rest, backend=who), warm=False)
