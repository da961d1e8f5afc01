"""Two splines in one pass: a cheap one in the core of the points, and a wide one at their rim."""

import numpy as np
import pytest

import gpukde
from gpukde.backend.cpu.lattice_tasks import CpuLattice
from gpukde.backend.cuda.device import Device
from gpukde.backend.cuda.lattice import CudaLattice
from gpukde.engine import run, tuning
from gpukde.engine.job import Targets
from gpukde.engine.lattice import core, culling
from gpukde.engine.planner import lattice_costs
from gpukde.engine.tables import GridTable
from tests import shapes
from tests.mixture import Mixture
from tests.reference import Reference, grid_rows


@pytest.fixture(autouse=True)
def eager_cores(monkeypatch):
    """A core is priced at nothing, so that even a few points get one."""
    monkeypatch.setattr(tuning, "GPU", tuning.GPU._replace(stage=0))
    monkeypatch.setattr(lattice_costs, "_SEARCH_LATENCIES", {1: np.inf, 2: 0, 3: 0})
    monkeypatch.setattr(lattice_costs, "_best_core", cheapest(lattice_costs._best_core))
    monkeypatch.setattr(tuning, "LATTICE_BYTES", ((1e8, 0),))
    monkeypatch.setattr(tuning, "LEAST_CULLED", 1000)
    monkeypatch.setattr(tuning, "CULLING_TERM", 1e-9)
    monkeypatch.setattr(tuning, "CULLING_CELLS", {1: 192, 2: 40, 3: 20})
    monkeypatch.setattr(culling, "_POINTS_A_CELL", 0)


def cheapest(best_core):
    return lambda *arguments: (found := best_core(*arguments)) and (found[0], 0.0, found[2])


def blobs(rng, n, d):
    points = rng.normal(size=(n, d)) + 3 * rng.integers(2, size=(n, 1))
    return shapes.padded(points, 0.5, pad=14 if d == 2 else 0)


@pytest.mark.parametrize(("d", "rtol", "on_grid"), [(2, 1e-5, True), (2, 1e-9, False), (3, 1e-3, True)])
def test_every_value(backend, stages, monkeypatch, rng, d, rtol, on_grid):
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 2500)
    monkeypatch.setattr(tuning, "SPREAD_ROWS", 1100)
    case, weights = blobs(rng, 4000, d), rng.uniform(0.5, 2, 4000)
    at = gpukde.Grid(*np.linspace(*case.box, (25, 8)[d - 2]).T) if on_grid else shapes.locations(rng, case, 500)
    options = {"weights": weights, "rtol": rtol, "log": True, "method": "lattice", "backend": backend}
    values = gpukde.evaluate(case.points, at, case.bw, **options)
    Reference(case.points, grid_rows(at) if on_grid else at, case.bw, weights).check(values, rtol, log=True)
    assert stages[0].method.core.rim_share < 0.8
    assert stages[0].left < 0.8 * stages[0].m


@pytest.mark.parametrize("shape", [blobs, shapes.ties, shapes.hard_edges, shapes.wild_weights])
def test_a_core_that_is_far_too_large_costs_no_accuracy(stages, monkeypatch, rng, shape):
    monkeypatch.setattr(core, "_SHARE", 1e9)
    case = shape(rng, 4000, 2)
    grid = gpukde.Grid(*np.linspace(*case.box, 30).T)
    values = gpukde.evaluate(case.points, grid, case.bw, weights=case.weights, method="lattice", backend="cpu")
    Reference(case.points, grid_rows(grid), case.bw, case.weights).check(values)
    assert stages[0].method.core.rim_share < 0.05


@pytest.mark.parametrize("options", [{}, {"bounds": [(-1, None), None]}])
def test_other_sums_have_a_core_too(stages, rng, options):
    points = blobs(rng, 3000, 2).points
    points[:, 0] = np.abs(points[:, 0] + 1) - 1
    kde, mixture = gpukde.KDE(points, 0.5, method="lattice", backend="cpu", **options), Mixture(points, 0.5, **options)
    at = np.abs(3 * rng.normal(size=(40, 2)))
    mixture.at(at, slopes=True).check_gradient(kde.gradient(at))
    assert stages[0].method.core
    mixture.at(points[:40], own=np.arange(40)).check(kde.leave_one_out()[:40])


@pytest.mark.parametrize("columns", [(0, 1), (1, 0)])
def test_the_core_weighs_no_more_than_its_bound_in_any_cell(backend, monkeypatch, rng, columns):
    points, ratios = rng.normal(size=(4000, 2)) * [1, 2], []

    def cull(job, point_set, window, targets, rim):
        masses = culling.cell_masses(job, point_set, culling.Cells.over(job, window))[0]
        held = (rim.core > 0) & (masses > 0)
        ratios.extend(rim.weigh_core()[held] / masses[held])
        return culling.cull(job, point_set, window, targets, rim)

    monkeypatch.setattr(run, "cull", lambda *call: (cull if len(call) == 5 else culling.cull)(*call))
    grid = GridTable((np.linspace(-20, 20, 9),) * 2, columns)
    monkeypatch.setattr("gpukde.engine.request.Targets", lambda backend, _: Targets(backend, grid))
    gpukde.evaluate(points, gpukde.Grid(*grid.axes), 0.5, method="lattice", backend=backend)
    assert min(ratios) > 0.999
    assert np.median(ratios) < 60


def test_the_tails_pass_over_the_rim_alone(monkeypatch, rng):
    sizes, cells = [], CpuLattice.cells
    monkeypatch.setattr(CpuLattice, "cells", lambda self, x, mesh: sizes.append(len(x)) or cells(self, x, mesh))
    monkeypatch.setattr(tuning, "CULLING_CELLS", {2: 96})
    points, grid = rng.normal(size=(200_000, 2)), gpukde.Grid([-9, 0, 9], [-9, 0, 9])
    kde = gpukde.KDE(points, 0.2, method="lattice", backend="cpu")
    values = kde.logpdf(grid)
    assert max(sizes) < 0.2 * len(points)
    Reference(points, grid_rows(grid), 0.2).check(values, log=True)
    np.testing.assert_array_equal(kde.logpdf(grid), values)


@pytest.mark.parametrize(("d", "rtol"), [(2, 1e-4), (3, 1e-3)])
def test_a_card_that_is_slow_at_float64_spreads_float32_taps(gpu, stages, monkeypatch, rng, d, rtol):
    singles, spread = [], CudaLattice.spread
    monkeypatch.setattr(CudaLattice, "spread", lambda *call: singles.append(call[6]) or spread(*call))
    monkeypatch.setattr(Device, "float64_cost", property(lambda self: 32.0, lambda self, cost: None), False)
    case = blobs(rng, 1500, d)
    # The lightest is too light to be put together from a float's bits.
    weights, at = np.append(1e-280, rng.uniform(0.5, 2, 1499)), shapes.locations(rng, case, 200)
    options = {"weights": weights, "rtol": rtol, "method": "lattice", "backend": gpu}
    Reference(case.points, at, case.bw, weights).check(gpukde.evaluate(case.points, at, case.bw, **options), rtol)
    assert any(singles)
    assert stages[0].left < 0.6 * stages[0].m
