"""One small run of every CUDA kernel, at sizes that end in mid-tile. Sanitizers run this file."""

import numpy as np
import pytest
from scipy import special

import gpukde
from gpukde.backend.cuda.device import Device
from gpukde.engine import tuning
from gpukde.engine.planner import choice, lattice_costs, strip_costs
from tests import shapes
from tests.mixture import Mixture
from tests.programs import kernels
from tests.reference import Reference, grid_rows
from tests.test_bricks import prefer_bricks
from tests.test_gpu import Arrays

pytestmark = pytest.mark.usefixtures("fast_loops")


def test_every_kernel(gpu, monkeypatch, rng):
    launched, launch, arrays = set(), Device.launch, Arrays(gpu)

    def recorded(self, program, name, *arguments, **options):
        launched.add(name)
        launch(self, program, name, *arguments, **options)

    monkeypatch.setattr(Device, "launch", recorded)
    for d, n, m in ((2, 77, 5), (2, 9001, 131), (40, 2111, 259)):
        case = shapes.outlier(rng, n, d)
        at, weights = shapes.locations(rng, case, m), rng.integers(0, 999, n).astype(np.float32)
        at[-1], weights[3] = 1e6, 0
        reference = Reference(case.points, at, case.bw, weights)
        for rtol in (1e-5, 1e-12):
            kde = gpukde.KDE(
                arrays.put(case.points),
                case.bw,
                weights=arrays.put(weights),
                rtol=rtol,
                method="pruned",
                backend=gpu,
            )
            reference.check(arrays.get(kde.logpdf(arrays.put(at))), rtol, log=True)

    monkeypatch.setattr(tuning, "LEAST_CULLED", 0)
    monkeypatch.setattr(tuning, "CULLING_TERM", 1e-9)
    for d, rtol in ((1, 1e-12), (2, 1e-5), (3, 1e-2)):
        case = shapes.outlier(rng, 3011, d)
        weights, bw = rng.random(3011), 3 * case.bw
        grid = gpukde.Grid(*np.linspace(*case.box * 3, 37 if d < 3 else 7).T)
        reference = Reference(case.points, grid_rows(grid), bw, weights)
        for at in (grid, grid_rows(grid)):
            reference.check(
                gpukde.evaluate(case.points, at, bw, weights=weights, rtol=rtol, method="lattice", backend=gpu), rtol
            )

    points = rng.normal(size=(301, 2))
    kde = gpukde.KDE(arrays.put(points), backend=gpu)
    grid = kde.grid((7, 9))
    Reference(points, grid_rows(grid), kde.bandwidth.covariance).check(arrays.get(kde.pdf(grid)))

    points, at = rng.random((2111, 2)), rng.random((131, 2))
    options = {"kernel": "biweight", "bw_factors": rng.uniform(1, 2, 2111), "bounds": [(0, 1), None]}
    kde, mixture = (
        gpukde.KDE(points, 0.03, method="pruned", backend=gpu, **options),
        Mixture(points, 0.03, cells=1, **options),
    )
    judge = mixture.at(at, slopes=True)
    judge.check(kde.pdf(at))
    judge.check_gradient(kde.gradient(at))
    for method, n in (("pruned", 333), ("lattice", 777)):
        kde, mixture = gpukde.KDE(points[:n], 0.1, method=method, backend=gpu), Mixture(points[:n], 0.1)
        mixture.at(points[:n], own=np.arange(n)).check(kde.leave_one_out())
    mixture.at(at, slopes=True).check_gradient(kde.gradient(at, log=True), log=True)
    exact = special.ndtr((at[:, None] - points) / 0.1).prod(axis=2).mean(axis=1)
    np.testing.assert_allclose(gpukde.KDE(points, 0.1, backend=gpu).cdf(at[:5]), exact[:5], atol=1e-5)
    result = gpukde.evaluate_groups(points[:333], np.arange(333) % 3, at, weights=points[:333, 0], backend=gpu)
    Reference(points[:333:3], at, result.covariances[0], points[:333:3, 0]).check(result.density[0])

    with monkeypatch.context() as patch:
        patch.setattr(tuning, "PROBE_LATENCIES", 0)
        patch.setattr(choice, "strip_cost", lambda *call: (x := strip_costs.strip_cost(*call)) and x._replace(total=0))
        values = gpukde.evaluate(points, points[:555], 0.3, kernel="biweight", backend=gpu)
        Mixture(points, 0.3, "biweight").at(points[:55]).check(values[:55])
        values = gpukde.evaluate(points[:, 0], points[:, 1], 0.3, kernel="triweight", method="pruned", backend=gpu)
        Mixture(points[:, 0], 0.3, "triweight").at(points[:55, 1]).check(values[:55])
        sparse, grid = lattice_costs._sparse, gpukde.Grid(np.linspace(-9, 9, 37), np.arange(3))
        prefer_bricks(patch)
        values = gpukde.evaluate(points[:199], grid, 0.3, method="pruned", backend=gpu)
        Reference(points[:199], grid_rows(grid), 0.3).check(values)
        patch.setattr(lattice_costs, "_sparse", lambda *call: sparse(*call[:-2], np.inf, call[-1]))
        patch.setattr(tuning, "GPU", tuning.GPU._replace(stage=0))
        values = gpukde.evaluate(points[:99], grid, 0.3, method="lattice", backend=gpu)
        Reference(points[:99], grid_rows(grid), 0.3).check(values)

    # Columns that share a lattice, read on a grid and off it, and redone by pairs and alone.
    monkeypatch.setattr(tuning, "GPU_CHANNELS", tuning.GPU_CHANNELS._replace(column=1e15))
    points, weights, grid = points[:333], rng.normal(1, 1, (333, 19)), gpukde.Grid(np.arange(7) / 6, np.arange(5) / 4)
    at[0], at[1] = 4, 40
    for locations, rows, w in ((grid, grid_rows(grid), weights), (at, at, np.abs(weights[:, :3]))):
        log, options = locations is at, {"weights": arrays.put(w), "method": "lattice", "backend": gpu}
        values = gpukde.evaluate(points, locations, 0.4, log=log, **options)
        Reference(points, rows, 0.4, w[:, -1]).check(values[..., -1], log=log)

    # Tensor cores, as a filter and for every pair.
    monkeypatch.setattr("gpukde.engine.products.tuning.PRODUCT_LATENCIES", -1e9)
    points = rng.normal(size=(170, 21)).astype(np.float32)
    for method, bw in (("pruned", 0.3), ("direct", 3.0)):
        kde, mixture = gpukde.KDE(points, bw, method=method, backend=gpu), Mixture(points, bw)
        mixture.at(points, own=np.arange(170)).check(kde.leave_one_out())
        mixture.at(points[:9], slopes=True).check_gradient(kde.gradient(points[:9]))
    assert launched == {name for _, name in kernels()}
