"""The sparse lattice, which serves islands, curves and heavy tails."""

import numpy as np
import pytest

import gpukde
from gpukde.engine import tuning
from gpukde.engine.planner import lattice_costs, page_costs
from tests.mixture import Mixture
from tests.reference import Reference, grid_rows


def islands(rng, n, d=2):
    """Two specks and a thin arc, many bandwidths of 0.1 apart, and a point that no grid reaches."""
    angles = rng.uniform(0, 0.5, n // 2)
    specks = rng.normal(0, 0.02, (n - n // 2 - 1, d)) + 6 * rng.integers(2, size=(n - n // 2 - 1, 1))
    arc = 4 * np.column_stack([np.cos(angles), np.sin(angles), angles / 2])
    return np.vstack([specks, arc[:, :d], [-1e5, 3, 0][:d]])


def slow_tails(monkeypatch):
    """On a grid, whatever a sparse lattice leaves looks very slow."""
    on_grid = page_costs.Sparse.on_grid
    monkeypatch.setattr(
        page_costs.Sparse,
        "on_grid",
        lambda self, grid, pairs, limit: on_grid(self, grid, pairs._replace(each=1e6 * pairs.each), limit),
    )


@pytest.fixture
def eager_pages(monkeypatch):
    """A sparse lattice wins wherever one is asked for by name, and then leaves as little as it can."""
    sparse, cost = lattice_costs._sparse, lattice_costs.lattice_cost

    def first_only(job, point_set, targets, m, seen, pairs, first, forced):
        limit = np.inf if forced else 0
        monkeypatch.setattr(lattice_costs, "_sparse", lambda *call: sparse(*call[:-2], limit, call[-1]))
        return cost(job, point_set, targets, m, seen, pairs, first, forced)

    monkeypatch.setattr("gpukde.engine.planner.choice.lattice_cost", first_only)
    slow_tails(monkeypatch)
    for name, value in {"_NEAR_PAIRS": 1e9, "_LEAST_BLOCK": 3}.items():
        monkeypatch.setattr(page_costs, name, value)
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 300)


@pytest.mark.usefixtures("eager_pages")
@pytest.mark.parametrize(("offset", "weighted", "log"), [(0, False, False), (1.7e9, True, True)])
def test_every_node(backend, stages, rng, offset, weighted, log):
    points, bw = islands(rng, 700) * [1, 3] + offset, [0.1, 0.3]
    weights = 10 ** rng.uniform(-9, 0, 700) if weighted else None
    grid = gpukde.Grid(offset + np.linspace(7, -4.5, 37), offset + rng.uniform(-3, 4, 9))
    values = gpukde.evaluate(points, grid, bw, weights=weights, log=log, method="lattice", backend=backend)
    Reference(points, grid_rows(grid), bw, weights).check(values, log=log)
    assert 0 < len(stages[0].method.pages.sources) < 500
    assert stages[0].left <= (0.3 * stages[0].m if log else 0)


@pytest.mark.usefixtures("eager_pages")
@pytest.mark.parametrize(("d", "tilt", "rtol"), [(2, 0.6, 1e-9), (3, 0, 1e-5)])
def test_crowded_locations_pass_and_lonely_ones_are_left(backend, stages, rng, d, tilt, rtol):
    points, weights, bw = islands(rng, 400, d), rng.uniform(0.1, 1, 400), 0.01 * (tilt + (1 - tilt) * np.eye(d))
    at = np.vstack([points[::2] + rng.normal(0, 0.03, (200, d)), rng.uniform(-3, 9, (19, d)), np.full(d, 1e7)])
    values = gpukde.evaluate(points, at, bw, weights=weights, rtol=rtol, log=True, method="lattice", backend=backend)
    Reference(points, at, bw, weights).check(values, rtol, log=True)
    assert stages[0].method.pages
    assert 15 < stages[0].left < 70


@pytest.mark.usefixtures("eager_pages")
def test_a_gpu_sends_back_its_pages_and_not_their_table(emulator, stages, rng):
    points = rng.normal(0, 0.02, (300, 2)) + 50 * rng.integers(2, size=(300, 1))
    gpukde.evaluate(points, points, 0.1, method="lattice", backend="cupy")
    assert (bool(stages[0].method.pages), stages[0].left) == (True, 0)
    assert emulator.bytes_out < 30_000


@pytest.mark.usefixtures("eager_pages")
@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize("on_grid", [False, True])
def test_walls_periods_and_gradients(stages, rng, d, on_grid):
    """The specks lie at the walls, and meet across the period."""
    points, grid = islands(rng, 500, d)[:-1] / 3, gpukde.Grid(*[np.linspace(-0.04, 2.04, 11)] * d)
    options = {"period": [2.2, None, None][:d], "bounds": [None, (-0.05, 2.05), None][:d]}
    kde, at = gpukde.KDE(points, 0.1, method="lattice", backend="cpu", **options), grid if on_grid else points[::2]
    judge = Mixture(points, 0.1, cells=1, **options).at((grid_rows(grid) if on_grid else at)[::7], True)
    judge.check(kde.pdf(at).ravel()[::7])
    assert stages[0].method.pages
    assert stages[0].left < 0.3 * stages[0].m
    stages.clear()
    judge.check_gradient(kde.gradient(at).reshape(-1, d)[::7])
    assert stages[0].method.pages


@pytest.mark.usefixtures("eager_pages")
def test_a_meshgrid_in_batches(monkeypatch, stages, rng):
    monkeypatch.setattr(tuning, "BATCH_ROWS", 2100)
    points = islands(rng, 700)
    at = np.stack(np.meshgrid(np.linspace(-1, 7, 70), np.linspace(-2, 3, 60)), axis=2).reshape(-1, 2)
    Reference(points, at, 0.1).check(gpukde.evaluate(points, at, 0.1, method="lattice", backend="cpu"))
    assert sum(stage.m - stage.left for stage in stages if stage.method.pages) > 0.99 * len(at)


@pytest.mark.usefixtures("eager_pages")
def test_points_that_only_an_image_of_the_grid_reaches(stages, rng):
    points, grid = islands(rng, 700)[:-1], gpukde.Grid(np.linspace(0, 1, 19), np.linspace(-2, 9, 37))
    values = gpukde.evaluate(points, grid, 0.1, period=[6.2, None], method="lattice", backend="cpu")
    Mixture(points, 0.1, period=[6.2, None], cells=1).at(grid_rows(grid)).check(values.ravel())
    assert stages[0].method.pages


@pytest.mark.usefixtures("eager_pages")
def test_points_beyond_the_table_of_pages_spoil_only_its_edge(monkeypatch, stages, rng):
    monkeypatch.setattr(page_costs, "_LONGEST_SIDE", 24)
    points = rng.uniform(-1, 1, (3000, 2)) * [5, 0.2]
    values = gpukde.KDE(points, 0.1, method="lattice", backend="cpu").leave_one_out()
    Mixture(points, 0.1).at(points[::5], own=np.arange(0, 3000, 5)).check(values[::5])
    assert stages[0].method.pages
    assert stages[0].method.guarded
    assert 1000 < stages[0].left < 2900


@pytest.mark.usefixtures("eager_pages")
def test_an_image_beyond_all_the_points_does_not_read_their_guard(stages, rng):
    """The crowd is near one end of the period. Its image lies past the lone points at the other."""
    crowd, lone = rng.normal([0.9, 0], 0.03, (300, 2)), np.column_stack([np.linspace(20, 99.9, 9), np.zeros(9)])
    points = np.vstack([crowd, crowd + np.array([3, 0]), lone])
    values = gpukde.evaluate(points, points, 0.1, period=[100, None], method="lattice", backend="cpu")
    Mixture(points, 0.1, period=[100, None], cells=1).at(points[::4]).check(values[::4])
    assert stages[0].method.pages
    assert stages[0].method.guarded
    assert stages[0].left < 400


@pytest.mark.usefixtures("eager_pages")
@pytest.mark.parametrize(("lightest", "zeros_pass"), [(1e-9, True), (1e-320, False)])
def test_zeros_pass_unless_a_weight_may_underflow(stages, rng, lightest, zeros_pass):
    points, weights = 1e-3 * islands(rng, 700), np.append(lightest, np.ones(699))
    grid = gpukde.Grid(np.linspace(7e-3, -7e-3, 20), [0, 1e-3])
    values = gpukde.evaluate(points, grid, 1e-4, weights=weights, method="lattice", backend="cpu")
    Reference(points, grid_rows(grid), 1e-4, weights).check(values)
    assert (stages[0].left == 0) == zeros_pass


def test_the_nodes_that_a_dense_lattice_leaves(monkeypatch, backend, stages, rng):
    sparse = lattice_costs._sparse

    def later_only(job, point_set, targets, *call):
        plan = None if targets.grid else sparse(job, point_set, targets, *call[:-2], np.inf, call[-1])
        return plan and plan._replace(total=0)

    monkeypatch.setattr(lattice_costs, "_sparse", later_only)
    slow_tails(monkeypatch)
    monkeypatch.setattr(tuning, "PROBE_LATENCIES", 0)
    monkeypatch.setattr(tuning, "GPU", tuning.GPU._replace(stage=0))
    points, grid = islands(rng, 300)[:-1], gpukde.Grid(np.linspace(-2, 7, 21), np.linspace(-2, 3, 19))
    values = gpukde.evaluate(points, grid, 0.1, method="lattice", backend=backend)
    Reference(points, grid_rows(grid), 0.1).check(values)
    assert stages[1].method.pages
    assert (stages[1].m, stages[1].left) == (stages[0].left, 0)


@pytest.mark.parametrize("d", [2, 3])
def test_dense_islands_get_one_by_themselves(stages, rng, d):
    points, grid = islands(rng, 400_000, d), gpukde.Grid(*[np.linspace(-4, 10, 200)] * 2)
    values = gpukde.evaluate(points, grid if d == 2 else points, 0.1 if d == 2 else 0.03, backend="cpu").ravel()
    assert stages[0].method.pages
    assert stages[0].left < 0.1 * stages[0].m
    at, step = (grid_rows(grid), 1999) if d == 2 else (points, 39_999)
    Reference(points, at[::step], 0.1 if d == 2 else 0.03).check(values[::step])


def test_a_fill_value_gets_a_lattice_of_its_own(stages, rng):
    points = rng.normal(size=(400_000, 2))
    points[:40_000, 0] = -9999
    values = gpukde.evaluate(points, points, 0.2, backend="cpu")
    assert stages[1].m - stages[1].left > 39_000
    Reference(points, points[::19_999], 0.2).check(values[::19_999])
