"""Kernels other than the Gaussian in 1-D, where running sums stand in for the pairs."""

import numpy as np
import pytest

import gpukde
from gpukde.backend.cpu import host_tasks
from gpukde.engine import run, tuning
from gpukde.engine.pairs import cumulative
from gpukde.engine.planner import choice as planner
from gpukde.engine.planner import routes, sweep_costs
from gpukde.engine.sweeps import line as sweep
from tests import shapes
from tests.mixture import COMPACT, KERNELS, Mixture, constants
from tests.test_members import check_members, prepared

SWEPT = KERNELS[1:]


@pytest.fixture(autouse=True)
def sweeps(monkeypatch):
    """Sweeps wherever that can serve, in short tasks, and records how many locations each sweep had."""
    recorded = []
    monkeypatch.setattr(tuning, "PROBE_LATENCIES", 0)
    monkeypatch.setattr(tuning, "SORT_ROWS", 700)
    monkeypatch.setattr(host_tasks, "_SWEEP_TARGETS", 1000)
    monkeypatch.setattr(planner, "sweep_cost", lambda *call: sweep_costs.sweep_cost(*call[:-1], np.inf))
    monkeypatch.setattr(run, "add_sweep", lambda *call: recorded.append(call[2].size) or sweep.add_sweep(*call))
    return recorded


@pytest.mark.parametrize("kernel", SWEPT)
def test_every_kernel(backend, sweeps, kernel):
    case, at = prepared(shapes.clusters, 1)
    check_members(case, at, backend, "density others", (1e-1, 1e-5, 1e-11), "pruned", kernel=kernel)
    check_members(case, at, backend, "gradient", (1e-1, 1e-9), "pruned", kernel=kernel)
    assert sweeps == [len(at), len(case.points)] * 6 + [len(at)] * 4
    assert "running" in str(gpukde.explain(case.points, at, case.bw, kernel=kernel, method="pruned", backend=backend))


@pytest.mark.parametrize("kernel", ["tricube", "uniform", "raised-cosine", "exponential"])
@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_awkward_data(shape, kernel):
    case, at = prepared(shape, 1)
    check_members(case, at, "cpu", "density gradient others", (1e-5, 1e-12), "pruned", kernel=kernel)


@pytest.mark.parametrize("kernel", ["epanechnikov", "exponential"])
def test_walls_periods_signs_and_pieces(backend, sweeps, monkeypatch, rng, kernel):
    case = shapes.clusters(rng, 1500, 1)._replace(points=rng.random((1500, 1)), bw=0.03)
    grid = gpukde.Grid(np.linspace(1, 0, 90))
    for domain in ({"bounds": [(0, 1)]}, {"period": [1]}):
        check_members(case, grid, backend, "density gradient others", method="pruned", kernel=kernel, **domain)
    assert min(sweeps) < 90
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 400)
    monkeypatch.setattr(tuning, "BATCH_ROWS", 50)
    signed = case._replace(weights=rng.normal(0.5, 1, 1500))
    check_members(signed, grid, backend, "density gradient", method="pruned", kernel=kernel)
    assert sweeps[-4:] == [50, 50, 40, 40]


@pytest.mark.parametrize("kernel", ["uniform", "biweight", "cosine", "exponential"])
def test_own_points_are_taken_out_of_images_and_chunks(sweeps, monkeypatch, rng, kernel):
    """Heavy and lone points leave sums that are small beside their own terms, and rounded ones lie on rims."""
    points = np.concatenate([rng.exponential(0.1, 680).round(2), 5 + 3 * np.arange(20.0)])[:, None]
    weights = np.where(np.arange(700) % 68, rng.random(700) * (rng.random(700) < 0.9), 1e13)
    case = shapes.padded(points, 0.1 * constants(kernel, 1)[0])._replace(weights=weights)
    monkeypatch.setattr(run, "add_pairs", None)
    for domain in ({"bounds": [(0, None)]}, {"period": [62.03]}):
        check_members(case, points[:1], "cpu", "others", (1e-5, 1e-11), "pruned", kernel=kernel, **domain)
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 400)
    monkeypatch.setattr(tuning, "BATCH_ROWS", 500)
    signed = case._replace(weights=rng.normal(1, 1, 700))
    check_members(signed, points[:1], "cpu", "others", method="pruned", kernel=kernel)
    assert sweeps[-4:] == [500, 500, 200, 200]


@pytest.mark.parametrize("kernel", COMPACT)
def test_a_heavy_cluster_at_the_rim_costs_no_accuracy(sweeps, rng, kernel):
    points = np.concatenate([rng.normal(0, 1e-7, 2000), rng.uniform(-3, 3, 30)])
    weights = np.where(np.arange(len(points)) < 2000, 1e20, 1)
    at = np.outer([-1, 1], 1 + np.outer([-1, 1], np.logspace(-7, 0, 40))).ravel()
    bw = constants(kernel, 1)[0]
    values = gpukde.evaluate(points, at, bw, weights=weights, kernel=kernel, rtol=1e-11, method="pruned")
    Mixture(points, bw, kernel, weights).at(at).check(values, 1e-11)
    assert sweeps


@pytest.mark.parametrize("kernel", ["triweight", "exponential"])
def test_rounding_does_not_grow_with_the_number_of_locations(sweeps, monkeypatch, rng, kernel):
    monkeypatch.setattr(host_tasks, "_SWEEP_TARGETS", 1 << 20)
    points, at = np.repeat(rng.random(4), 100_000), np.linspace(-1, 2, 1_000_000)
    values = gpukde.evaluate(points, at, 0.7, kernel=kernel, rtol=1e-12, backend="cpu")
    Mixture(points[::100_000], 0.7, kernel).at(at[::997]).check(values[::997], 1e-13)
    assert sweeps == [len(at)]


@pytest.mark.parametrize("kernel", ["uniform", "biweight", "exponential"])
def test_locations_that_are_far_or_not_finite(backend, sweeps, rng, kernel):
    points, at = rng.normal(size=500), np.array([-np.nan, -np.inf, 0.1, 1.7e308, np.inf, -1.7e308, 1e6, -1e100])
    logs = gpukde.evaluate(points, at, 0.01, kernel=kernel, log=True, method="pruned", backend=backend)
    np.testing.assert_array_equal(logs[[0, 1, 3, 4, 5]], [np.nan, *[-np.inf] * 4])
    Mixture(points, 0.01, kernel).at(at[[2, 6, 7]]).check(logs[[2, 6, 7]], log=True)
    assert np.isnan(gpukde.evaluate(points, [np.nan], 1, kernel=kernel, method="pruned", backend=backend))
    assert sweeps == [8, 1]


def test_weights_that_would_underflow_go_to_pairs(sweeps):
    points, weights = [0, 10], [1e150, 1e-150]
    logs = gpukde.evaluate(points, [12.9], 1, weights=weights, kernel="triweight", log=True, method="pruned")
    Mixture(points, 1, "triweight", weights).at([12.9]).check(logs, log=True)
    assert not sweeps


def test_the_uniform_kernel_leaves_out_its_rim(sweeps):
    counts = gpukde.evaluate(np.arange(9), np.arange(9), radius=2, kernel="uniform", normalize=False, method="pruned")
    np.testing.assert_allclose(counts * 4, [2, 3, 3, 3, 3, 3, 3, 3, 2], rtol=1e-14)
    assert sweeps


@pytest.mark.parametrize("kernel", ["epanechnikov", "tricube", "cosine", "triangular"])
def test_slopes_beside_the_peak_of_a_heavy_cluster(backend, sweeps, rng, kernel):
    points = np.concatenate([rng.normal(0, 1e-13, 300), np.zeros(50), rng.uniform(3, 9, 300)])
    at = np.concatenate([[0], np.logspace(-14, 1, 60)])
    slopes = gpukde.KDE(points, 0.4, kernel=kernel, method="pruned", backend=backend).gradient(at)
    Mixture(points, 0.4, kernel).at(at, True).check_gradient(slopes)
    assert sweeps == [len(at)]


@pytest.mark.parametrize("domain", [{}, {"bounds": [(0, 1)]}, {"period": [1]}])
@pytest.mark.parametrize("kernel", SWEPT)
def test_masses_agree_with_pairs(backend, monkeypatch, rng, kernel, domain):
    calls, call = [], sweep.masses_below
    monkeypatch.setattr(routes, "masses_cost", lambda *job: np.inf)
    monkeypatch.setattr(cumulative, "masses_below", lambda *given: calls.append(1) or call(*given))
    points, at = rng.random(900).round(3), np.append(rng.uniform(-1, 2, 200), [0.5, -np.inf, np.inf, np.nan, 1e308])
    options = {"kernel": kernel, "weights": rng.normal(1, 1, 900), "rtol": 1e-10, "backend": backend, **domain}
    swept, direct = (gpukde.KDE(points, 0.05, method=method, **options) for method in ("auto", "direct"))
    np.testing.assert_allclose(swept.cdf(at), direct.cdf(at), rtol=0, atol=1e-10)
    np.testing.assert_allclose(swept.probability(0.2, at[at > 0.2]), direct.probability(0.2, at[at > 0.2]), 0, 1e-10)
    assert calls
