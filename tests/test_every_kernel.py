"""One small run of every CUDA kernel, at sizes that end in mid-tile. Sanitizers run this file."""

import numpy as np
import pytest

import gpukde
from gpukde.backend.cuda.device import Device
from gpukde.engine import tuning
from tests import shapes
from tests.programs import kernels
from tests.reference import Reference, grid_rows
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

    monkeypatch.setattr(tuning, "LEAST_THINNED", 0)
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
    assert launched == {name for _, name in kernels()}
