"""What `method="auto"` picks, what an estimator keeps, and the promise at sizes where the planner has a choice."""

import itertools

import numpy as np
import pytest

import gpukde
from gpukde.backend.cpu.lattice_tasks import CpuLattice
from gpukde.backend.cpu.pair_tasks import CpuPairs
from gpukde.engine.tables import as_grid
from tests import shapes
from tests.reference import Reference, grid_rows


@pytest.mark.parametrize(
    ("n", "m", "d", "widen", "method"),
    [
        (200, 100, 2, 1, "direct"),
        (1_000_000, 3, 3, 1, "direct"),
        (200_000, 200_000, 2, 1, "lattice"),
        (200_000, 200_000, 2, 1e-3, "pruned"),
        (50_000, 50_000, 5, 1, "pruned"),
        (50_000, 50_000, 5, 30, "direct"),
    ],
)
def test_the_method_fits_the_job(rng, n, m, d, widen, method):
    case = shapes.clusters(rng, n, d)
    plan = gpukde.explain(case.points, case.points[:m], case.bw * widen, backend="cpu")
    assert plan.method == method
    assert str(plan).startswith(method)
    assert "Method:" in str(plan)


@pytest.mark.parametrize("on_grid", [True, False])
@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("shape", [*shapes.SHAPES, *map(shapes.Generated, range(8))])
def test_large_jobs_keep_the_promise(rng, shape, d, on_grid):
    case = shape(rng, 60_000, d)
    at = (
        gpukde.Grid(*np.linspace(*case.box, (4096, 160, 40)[d - 1]).T)
        if on_grid
        else shapes.locations(rng, case, 60_000)
    )
    log = on_grid and shape is not shapes.signed_weights
    values = gpukde.evaluate(case.points, at, case.bw, weights=case.weights, log=log, backend="cpu").ravel()
    rows = np.argsort(values)[:: len(values) // 150]
    Reference(case.points, (grid_rows(at) if on_grid else at)[rows], case.bw, case.weights).check(values[rows], log=log)


@pytest.mark.parametrize("columns", [*itertools.permutations(range(2)), *itertools.permutations(range(3))])
def test_a_flattened_meshgrid_is_read_as_a_grid(stages, rng, columns):
    d = len(columns)
    case = shapes.clusters(rng, 2000, d)
    axes = [np.linspace(*case.box[:, k], 15 + 2 * k + 50 * (d == 2)) for k in columns]
    at = grid_rows(gpukde.Grid(*axes))[:, np.argsort(columns)].copy()
    bw = case.bw * np.arange(2, d + 2) / 2
    Reference(case.points, at, bw).check(gpukde.evaluate(case.points, at, bw, method="lattice", backend="cpu"))
    assert stages[0].method.reader is None
    assert as_grid(at).columns == columns
    at[len(at) // 2 + 5, 0] += 1e-9
    assert as_grid(at) is None


@pytest.mark.parametrize(("d", "method", "work"), [(2, "lattice", "spread"), (5, "pruned", "localise")])
def test_a_second_call_does_not_pay_for_the_points_again(monkeypatch, rng, d, method, work):
    kernels = CpuLattice if method == "lattice" else CpuPairs
    points, calls, original = rng.normal(size=(200_000, d)), [], getattr(kernels, work)
    monkeypatch.setattr(kernels, work, lambda *arguments: calls.append(work) or original(*arguments))
    kde, first, second = gpukde.KDE(points, backend="cpu"), points[:5000], 0.3 * rng.normal(size=(4000, d)) + 1
    assert gpukde.explain(points, first, backend="cpu").method == method
    kde.pdf(first)
    assert calls
    calls.clear()
    values = kde.pdf(second)
    assert not calls
    Reference(points, second[:50], kde.bandwidth.covariance).check(values[:50])
