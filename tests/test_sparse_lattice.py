"""The sparse lattice, which serves grids around islands and curves."""

import numpy as np
import pytest

import gpukde
from gpukde.engine import tuning
from gpukde.engine.planner import lattice_costs
from tests.mixture import Mixture
from tests.reference import Reference, grid_rows


def islands(rng, n):
    """Two specks and a thin arc, many bandwidths of 0.1 apart, and a point that no grid reaches."""
    angles = rng.uniform(0, 0.5, n // 2)
    specks = rng.normal(0, 0.02, (n - n // 2 - 1, 2)) + 6 * rng.integers(2, size=(n - n // 2 - 1, 1))
    return np.vstack([specks, 4 * np.column_stack([np.cos(angles), np.sin(angles)]), [-1e5, 3]])


@pytest.fixture
def eager_pages(monkeypatch):
    sparse = lattice_costs._sparse
    monkeypatch.setattr(lattice_costs, "_sparse", lambda *call: sparse(*call[:-2], np.inf, call[-1]))
    monkeypatch.setattr(tuning, "GPU", tuning.GPU._replace(stage=0))
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 300)


@pytest.mark.usefixtures("eager_pages")
@pytest.mark.parametrize(("offset", "weighted", "log"), [(0, False, False), (1.7e9, True, True)])
def test_every_value(backend, stages, rng, offset, weighted, log):
    points, bw = islands(rng, 700) * [1, 3] + offset, [0.1, 0.3]
    weights = 10 ** rng.uniform(-9, 0, 700) if weighted else None
    grid = gpukde.Grid(offset + np.linspace(7, -4.5, 37), offset + rng.uniform(-3, 4, 9))
    values = gpukde.evaluate(points, grid, bw, weights=weights, log=log, method="lattice", backend=backend)
    Reference(points, grid_rows(grid), bw, weights).check(values, log=log)
    assert 0 < len(stages[0].method.pages.corners) < 40
    assert stages[0].left <= (0.3 * stages[0].m if log else 0)


@pytest.mark.usefixtures("eager_pages")
def test_a_meshgrid_and_a_gradient(stages, rng):
    points = islands(rng, 700)
    at = np.stack(np.meshgrid(np.linspace(-1, 7, 70), np.linspace(-2, 3, 60)), axis=2).reshape(-1, 2)
    kde, judge = gpukde.KDE(points, 0.1, method="lattice", backend="cpu"), Mixture(points, 0.1).at(at[::43], True)
    judge.check(kde.pdf(at)[::43])
    assert stages[0].method.pages
    stages.clear()
    judge.check_gradient(kde.gradient(at)[::43])
    assert stages[0].method.pages


def test_dense_islands_get_one_by_themselves(stages, rng):
    points, grid = islands(rng, 400_000), gpukde.Grid(*[np.linspace(-4, 10, 200)] * 2)
    values = gpukde.evaluate(points, grid, 0.1, backend="cpu")
    assert stages[0].method.pages
    assert stages[0].left == 0
    Reference(points, grid_rows(grid)[::1999], 0.1).check(values.ravel()[::1999])


@pytest.mark.usefixtures("eager_pages")
@pytest.mark.parametrize(("lightest", "zeros_pass"), [(1e-9, True), (1e-320, False)])
def test_zeros_pass_unless_a_weight_may_underflow(stages, rng, lightest, zeros_pass):
    points, weights = 1e-3 * islands(rng, 700), np.append(lightest, np.ones(699))
    grid = gpukde.Grid(np.linspace(7e-3, -7e-3, 20), [0, 1e-3])
    values = gpukde.evaluate(points, grid, 1e-4, weights=weights, method="lattice", backend="cpu")
    Reference(points, grid_rows(grid), 1e-4, weights).check(values)
    assert (stages[0].left == 0) == zeros_pass


def test_a_fill_value_gets_a_lattice_of_its_own(stages, rng):
    points = rng.normal(size=(400_000, 2))
    points[:40_000, 0] = -9999
    values = gpukde.evaluate(points, points, 0.2, backend="cpu")
    assert stages[1].m - stages[1].left > 39_000
    Reference(points, points[::19_999], 0.2).check(values[::19_999])


@pytest.mark.usefixtures("eager_pages")
def test_points_that_only_an_image_of_the_grid_reaches(rng):
    points, grid = islands(rng, 700)[:-1], gpukde.Grid(np.linspace(0, 1, 19), np.linspace(-2, 9, 37))
    values = gpukde.evaluate(points, grid, 0.1, period=[6.2, None], method="lattice", backend="cpu")
    Mixture(points, 0.1, period=[6.2, None], cells=1).at(grid_rows(grid)).check(values.ravel())
