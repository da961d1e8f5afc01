"""Pairs on the bricks of a grid, which serve heavy tails, narrow kernels and the nodes that a lattice leaves."""

import numpy as np
import pytest

import gpukde
from gpukde.engine import run, tuning
from gpukde.engine.planner import brick_costs, choice, division, winnow_costs
from tests import shapes
from tests.reference import Reference, grid_rows


def prefer_bricks(monkeypatch):
    monkeypatch.setattr(tuning, "PROBE_LATENCIES", 0)
    monkeypatch.setattr(winnow_costs, "_FAVOUR", 0)

    def cost(*call):
        found = brick_costs.brick_cost(*call[:-1], call[-1]._replace(total=np.inf))
        return found and found._replace(total=0)

    monkeypatch.setattr(choice, "brick_cost", cost)


@pytest.fixture
def bricks(monkeypatch):
    """Bricks win wherever they can serve. Records how many locations each stage of them got, and left."""
    recorded, add_bricks = [], run.add_bricks

    def spy(job, method, point_set, targets, *rest):
        recorded.append((targets.size, len(left := add_bricks(job, method, point_set, targets, *rest))))
        return left

    prefer_bricks(monkeypatch)
    monkeypatch.setattr(run, "add_bricks", spy)
    return recorded


def uneven_grid(rng, box, sizes):
    return gpukde.Grid(*(np.sort(rng.uniform(*ends, size))[::-1] for ends, size in zip(box.T, sizes, strict=True)))


@pytest.mark.sweep
@pytest.mark.parametrize("rtol", [1e-2, 1e-5, 1e-11])
@pytest.mark.parametrize("sizes", [(19, 35), (9, 3, 11)])
@pytest.mark.parametrize(
    "shape", [shapes.cauchy_core, shapes.outlier, shapes.wild_weights, shapes.offset, shapes.signed_weights]
)
def test_every_node(backend, bricks, monkeypatch, rng, shape, sizes, rtol):
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 500)
    points, bw, box, weights = shape(rng, 555, len(sizes))
    grid, bw = uneven_grid(rng, box, sizes), bw / 3
    values = gpukde.evaluate(points, grid, bw, weights=weights, rtol=rtol, method="pruned", backend=backend)
    Reference(points, grid_rows(grid), bw, weights).check(values, rtol)
    assert set(bricks) == {(values.size, 0)}


@pytest.mark.parametrize(("units", "log"), [(1, True), (1e-60, False)])
def test_sums_that_underflow_go_to_tiles(backend, bricks, rng, units, log):
    points, axis = units * rng.normal(size=(70, 2)), units * np.linspace(-3, 45, 25)
    grid = gpukde.Grid(axis, np.append(axis, 1e100 * units))
    values = gpukde.evaluate(points, grid, units, log=log, method="pruned", backend=backend)
    Reference(points, grid_rows(grid), units).check(values, log=log)
    assert 25 < bricks[0][1] < 300


def test_many_points_that_each_add_too_little_still_count(backend, bricks):
    points = np.vstack([[0, 0], np.linspace([5.2, 0], [5.3, 0.1], 3000)])
    grid = gpukde.Grid(np.linspace(-1.5, 0, 7), [0.0])
    values = gpukde.evaluate(points, grid, 1.0, method="pruned", backend=backend)
    Reference(points, grid_rows(grid), 1.0).check(values)
    assert bricks


@pytest.mark.parametrize("columns", [(1, 0), (2, 0, 1)])
def test_the_nodes_of_a_meshgrid_that_a_lattice_leaves(bricks, stages, rng, columns):
    d = len(columns)
    points, bw = rng.standard_t(3, (200, d)), np.arange(2, d + 2) / 5
    axes = [np.linspace(-60, 30, 17 + k + 50 * (d == 2)) for k in columns]
    at = grid_rows(gpukde.Grid(*axes))[:, np.argsort(columns)].copy()
    Reference(points, at, bw).check(gpukde.evaluate(points, at, bw, method="lattice", backend="cpu"))
    assert bricks == [(stages[0].left, 0)]
    assert 0 < stages[0].left < len(at)


@pytest.mark.parametrize(("d", "log"), [(2, True), (3, False)])
def test_crowded_and_lone_points_are_summed_apart(backend, stages, monkeypatch, rng, d, log):
    monkeypatch.setattr(tuning, "DIVIDED_GAIN", np.inf)
    monkeypatch.setattr(division, "_LEAST_SPREADS", -np.inf)
    monkeypatch.setattr(division, "_CROWD", 20)
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 1000)
    points = rng.permutation(np.vstack([rng.normal(0, 0.02, (1500, d)), rng.normal(0, 6, (99, d)), np.full(d, -1e6)]))
    grid, weights = (
        gpukde.Grid(np.linspace(-9, 9, 80), *[np.linspace(-1, 5, 3 * 3 ** (3 - d))] * (d - 1)),
        rng.random(1600),
    )
    values = gpukde.evaluate(points, grid, 1.0, weights=weights, log=log, backend=backend)
    Reference(points, grid_rows(grid), 1.0, weights).check(values, log=log)
    assert stages[-1].method.pages
    assert 1400 < stages[-1].n < 1520
    assert stages[-1].left == 0


@pytest.mark.parametrize(
    ("sizes", "shuffled", "expected"),
    [((50, 50, 50), False, True), ((50, 50, 50), True, False), ((1, 100_000, 1), False, False)],
)
def test_bricks_are_for_grids_that_fill_them(monkeypatch, rng, sizes, shuffled, expected):
    used, add_bricks = [], run.add_bricks
    monkeypatch.setattr(run, "add_bricks", lambda *call: used.append(True) or add_bricks(*call))
    axes = [np.linspace(-20, 20, size) if size > 1 else np.zeros(1) for size in sizes]
    grid = gpukde.Grid(*(map(rng.permutation, axes) if shuffled else axes))
    gpukde.evaluate(rng.standard_t(2, (20_000, 3)), grid, 0.2, backend="cpu", threads=2)
    assert bool(used) == expected
