"""Large jobs on the CPU beside the binned estimators, and the data that strain them."""

import functools

import numpy as np
import pytest
from scipy import stats

import gpukde
from benchmarks import jobs, rivals
from tests import shapes
from tests.reference import grid_rows

GRIDS = {
    "1e7 → 4,096": (10**7, 1, 4096),
    "1e7 → 1,024²": (10**7, 2, 1024),
    "1e6 → 512²": (10**6, 2, 512),
    "1e6 → 128³": (10**6, 3, 128),
}
BINNED = {"KDEpy": rivals.kdepy, "KDExpress": rivals.kdexpress}
evaluate = functools.partial(gpukde.evaluate, backend="cpu")


@functools.lru_cache(maxsize=1)
def prepared(job):
    """The case, its grid, and values at every node that are far more exact than any being judged."""
    n, d, size = GRIDS[job]
    case = jobs.shaped(n, d)
    grid, rtol = jobs.grid_over(case, size), 1e-12 if job == "1e6 → 512²" else 1e-10
    exact = evaluate(case.points, grid, case.bw, rtol=rtol)
    jobs.check(exact, case.points, grid, case.bw, rtol=rtol)
    return case, grid, exact


def note_errors(measure, values, exact):
    error, visible = np.abs(values - exact), exact > 1e-30 * exact.max()
    measure.notes.update(peak_error=error.max() / exact.max(), relative_error=(error[visible] / exact[visible]).max())


@pytest.mark.parametrize("who", ["gpukde", "meshgrid", *BINNED, *(f"error of {name}" for name in BINNED)])
@pytest.mark.parametrize("job", GRIDS)
def test_grid(measure, job, who):
    case, grid, exact = prepared(job)
    if who in BINNED:
        note_errors(measure, measure(job, who, BINNED[who](case.points, grid, case.bw)), exact)
        assert measure.notes["peak_error"] < 0.05
        return
    rival = BINNED.get(who.removeprefix("error of "))
    atol = float(np.abs(rival(case.points, grid, case.bw)() - exact).max()) if rival else 0.0
    at = grid_rows(grid) if who == "meshgrid" else grid
    values = measure(job, who, lambda: evaluate(case.points, at, case.bw, atol=atol), 2).reshape(grid.shape)
    note_errors(measure, values, exact)
    np.testing.assert_allclose(values, exact, rtol=1e-5, atol=max(atol, 1e-300))


@pytest.mark.parametrize("rtol", [1e-1, 1e-3, 1e-7, 1e-9, 1e-11])
def test_tolerance(measure, rtol):
    case, grid, exact = prepared("1e6 → 512²")
    values = measure("1e6 → 512²", f"rtol={rtol:.0e}", lambda: evaluate(case.points, grid, case.bw, rtol=rtol))
    note_errors(measure, values, exact)
    np.testing.assert_allclose(values, exact, rtol=rtol, atol=1e-300)


@pytest.mark.parametrize(
    ("d", "who"), [(2, "gpukde"), (2, "KDEpy"), *((d, who) for d in (4, 8) for who in ("gpukde", "JAX"))]
)
def test_at_themselves(measure, d, who):
    case = jobs.shaped(10**6 if d == 2 else 10**5, d)
    points, bw, job = case.points, case.bw, f"{'1e6' if d == 2 else '1e5'} at themselves, d = {d}"
    if who == "gpukde":
        jobs.check(measure(job, who, lambda: evaluate(points, points, bw)), points, points, bw)
    else:
        call = (
            rivals.jax(points, points, bw)
            if d > 2
            else rivals.kdepy_interpolated(points, jobs.grid_over(case, 512), bw)
        )
        jobs.check(measure(job, who, call), points, points, bw, rtol=0.1)


@pytest.mark.parametrize("who", ["gpukde", "SciPy"])
def test_drop_in(measure, monkeypatch, who):
    monkeypatch.setenv("GPUKDE_BACKEND", "cpu")
    points, estimator = jobs.shaped(10**5, 2).points, (gpukde if who == "gpukde" else stats).gaussian_kde
    values = measure(
        "gaussian_kde, 1e5 at themselves", who, lambda: estimator(points.T)(points.T), warm=who == "gpukde"
    )
    jobs.check(values, points, points, stats.gaussian_kde(points.T).covariance, rtol=1e-10)


@pytest.mark.parametrize(("d", "size"), [(1, 4096), (2, 512), (3, 128), (2, None), (3, None)])
@pytest.mark.parametrize("shape", [shapes.clusters, *shapes.CLIFFS])
def test_cliffs(measure, shape, d, size):
    case = jobs.shaped(10**6, d, shape)
    at = jobs.grid_over(case, size) if size else case.points
    job = f"cliffs: {d}-D {'grid' if size else 'at themselves'}"
    values = measure(job, shape.__name__, lambda: evaluate(case.points, at, case.bw, weights=case.weights), 0.3)
    jobs.check(values, case.points, at, case.bw, case.weights)


def affordable(n, m, method):
    return method in ("auto", "lattice") or (n * m <= {"direct": 1e10, "pruned": 2e11}[method] and n <= 10**7)


PLANS = [(n, m, d) for n in (10**2, 10**4, 10**6) for m in (10**2, 10**4, 10**6) for d in (1, 2, 3)]
PLANS += [(10**4, 10**4, 8), (10**5, 10**5, 8), (10**8, 10**4, 2)]


@pytest.mark.parametrize(
    ("n", "m", "d", "method"),
    [
        (*plan, method)
        for plan in PLANS
        for method in ("auto", "direct", "pruned", "lattice")[: 3 + (plan[2] <= 3)]
        if affordable(*plan[:2], method)
    ],
)
def test_planner(measure, n, m, d, method):
    case = jobs.shaped(n, d)
    at = shapes.locations(np.random.default_rng(1), case, m)
    values = measure(
        f"planner: {n:,} x {m:,}, d = {d}", method, lambda: evaluate(case.points, at, case.bw, method=method), 0.1
    )
    jobs.check(values, case.points, at, case.bw)
