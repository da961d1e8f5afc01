"""Winnowing, by which the CPU sums the locations that a lattice leaves."""

import numpy as np
import pytest

import gpukde
from gpukde.backend.cpu import host_tasks
from gpukde.engine import run, tuning
from gpukde.engine.planner import choice, winnow_costs
from tests import shapes
from tests.mixture import Mixture
from tests.reference import Reference, grid_rows


@pytest.fixture
def winnowed(monkeypatch):
    """Records how many locations each stage of winnowing got."""
    recorded, add_winnowed = [], run.add_winnowed

    def spy(job, nanoseconds, point_set, targets, *rest):
        recorded.append(targets.size)
        add_winnowed(job, nanoseconds, point_set, targets, *rest)

    monkeypatch.setattr(run, "add_winnowed", spy)
    return recorded


@pytest.fixture
def evaluate(monkeypatch):
    """Winnows wherever that can serve, even without a lattice before it."""
    monkeypatch.setattr(winnow_costs, "_FAVOUR", np.inf)
    monkeypatch.setattr(run, "choose", lambda *call, first: choice.choose(*call, first=False))
    return lambda *call, **options: gpukde.evaluate(*call, method="pruned", backend="cpu", **options)


@pytest.mark.parametrize("options", [{}, {"log": True}, {"rtol": 1e-1}, {"rtol": 1e-8}, {"atol": 1e-6}], ids=str)
@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("shape", [shapes.clusters, shapes.ties, shapes.wild_weights, shapes.offset])
def test_every_value(evaluate, winnowed, monkeypatch, rng, shape, d, options):
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 400)
    monkeypatch.setattr(host_tasks, "_WINNOWING_TASK", 2e5)
    points, bw, _, weights = shape(rng, 600, d)
    at = points[:333] + bw * rng.normal(size=(333, d)) * rng.choice([1, 15], (333, 1))
    values = evaluate(points, at, bw, weights=weights, **options)
    Reference(points, at, bw, weights).check(values, **options)
    assert set(winnowed) == {len(at)}


def test_both_signs_with_a_tilt(evaluate, winnowed, rng):
    points, at, weights = rng.normal(size=(500, 2)), 3 * rng.normal(size=(300, 2)), rng.normal(0.5, size=500)
    bw = np.array([[1, 0.9], [0.9, 1]]) / 50
    Reference(points, at, bw, weights).check(evaluate(points, at, bw, weights=weights))
    assert len(winnowed) == 2


def test_images_add_to_the_totals(evaluate, winnowed, rng):
    points, at, bounds = rng.uniform(size=(300, 2)) ** 3, rng.uniform(size=(200, 2)), [(0, 1), (0, None)]
    Mixture(points, 0.05, bounds=bounds).at(at).check(evaluate(points, at, 0.05, bounds=bounds))
    assert len(winnowed) > 1


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-9, "atol": 1e-6}], ids=str)
def test_many_points_that_each_add_too_little_still_count(evaluate, winnowed, options):
    points, at = np.append(0, np.linspace(5.2, 5.3, 3000)), np.linspace(-0.5, 0, 7)
    if options:
        points = points[1:] - 0.3
    Reference(points[:, None], at[:, None], 1.0).check(evaluate(points, at, 1.0, **options), **options)
    assert winnowed


def test_locations_that_coincide(evaluate, winnowed, rng):
    points, at = rng.normal(size=(300, 2)), np.repeat([[0.0, 0], [1e-300, 0], [9, 9]], 100, axis=0)
    Reference(points, at, 1.0).check(evaluate(points, at, 1.0))
    assert winnowed


@pytest.mark.parametrize(("far", "rtol"), [(1e7, 1e-5), (30, 1e-12)])
@pytest.mark.parametrize("with_points", [False, True])
def test_exponents_that_would_cancel_go_to_pairs(evaluate, winnowed, rng, far, rtol, with_points):
    points, at = rng.normal(size=(2, 100, 2))
    at[50:] += far
    points[50:] += far if with_points else 0
    Reference(points, at, 1.0).check(evaluate(points, at, 1.0, rtol=rtol), rtol)
    assert not winnowed


def test_locations_that_are_not_finite_go_to_pairs(evaluate, winnowed):
    values = evaluate(np.zeros(1), np.array([np.inf, np.nan, 0]), 1.0)
    np.testing.assert_allclose(values, [0, np.nan, (2 * np.pi) ** -0.5])
    assert not winnowed


def test_the_tails_of_a_plain_grid_need_no_pair_loop(winnowed, stages, rng):
    points, grid = rng.normal(size=(50_000, 2)), gpukde.Grid(*[np.linspace(-7, 7, 200)] * 2)
    values = gpukde.evaluate(points, grid, 0.15, backend="cpu").ravel()
    Reference(points, grid_rows(grid)[::499], 0.15).check(values[::499])
    assert winnowed == [stages[0].left]
