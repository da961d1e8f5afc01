"""The estimate as a distribution: its mass, `cdf`, `probability`, `quantile`, `levels`, `sample` and `marginal`."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import gpukde
from gpukde.queries.cdf_table import CumulativeTable
from tests import shapes
from tests.mixture import COMPACT, KERNELS, Mixture, constants
from tests.reference import grid_rows

OPTIONS = {
    "plain": lambda d, n: {},
    "weights": lambda d, n: {"weights": np.arange(n) % 4},
    "walls": lambda d, n: {"bounds": [(0, 1), (None, 1), (0, None)][:d]},
    "period": lambda d, n: {"period": [1, None, 1][:d]},
    "factors": lambda d, n: {"bw_factors": np.linspace(0.7, 1.5, n)},
    "abramson": lambda d, n: {"adaptive": "abramson", "bounds": [(0, None), *[None] * (d - 1)]},
}


def estimator(rng, kernel, d, option, bw=0.2, n=12, **more):
    return gpukde.KDE(rng.beta(0.8, 1.5, (n, d)), bw, kernel=kernel, **OPTIONS[option](d, n), **more)


def integral(values, grid):
    for axis in grid.axes:
        values = np.trapezoid(values, axis, axis=0)
    return values


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("kernel", KERNELS)
def test_mass_is_one(rng, kernel, d, option):
    kde = estimator(rng, kernel, d, option)
    grid = kde.grid((20_001, 301, 61)[d - 1])
    assert integral(kde.pdf(grid), grid) == pytest.approx(1, abs=(2e-4, 2e-3, 1e-2)[d - 1])


@pytest.mark.parametrize("d", [1, 5, 60, 900])
@pytest.mark.parametrize("kernel", KERNELS)
def test_height_and_spread_in_any_dimension(rng, kernel, d):
    kde = gpukde.KDE(np.zeros((1, d)), 2.0, kernel=kernel)
    draws = kde.sample(100_000 // d + 300, rng)
    assert draws.std() == pytest.approx(2, rel=0.015)
    Mixture(np.zeros((1, d)), 2.0, kernel).at(draws[:3] / 2).check(kde.logpdf(draws[:3] / 2), 1e-9, log=True)


def test_a_tilted_kernel_in_a_corner():
    kde = gpukde.KDE([[0, 0]], [[1, 0.8], [0.8, 1]], bounds=[(0, None), (0, None)])
    assert integral(kde.pdf(grid := kde.grid(400)), grid) == pytest.approx(1, abs=2e-4)
    assert kde.cdf([np.inf, np.inf]) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("kernel", KERNELS)
def test_cdf_quantile_and_sample_in_one_dimension(rng, kernel, option):
    kde = estimator(rng, kernel, 1, option)
    (x,) = kde.grid(40_001).axes
    cdf = kde.cdf(x)
    np.testing.assert_allclose(cdf - cdf[0], integrate.cumulative_trapezoid(kde.pdf(x), x, initial=0), atol=1e-4)
    np.testing.assert_allclose(kde.probability(x[9000], x[9000::999]), cdf[9000::999] - cdf[9000], atol=2e-5)
    np.testing.assert_allclose(kde.cdf([-np.inf, np.inf, np.nan]), [0, 1, np.nan], atol=1e-5)
    p = np.array([0.5, 0, 1e-7, 0.01, 0.9, 1])
    np.testing.assert_allclose(kde.cdf(kde.quantile(p)), p, atol=1e-5)
    assert stats.kstest(kde.sample(20_000, rng)[:, 0], kde.cdf).pvalue > 1e-4


@pytest.mark.parametrize("kernel", COMPACT)
def test_cdf_to_full_accuracy(backend, rng, kernel):
    points, weights, at = rng.normal(size=200) + 1.7e9, rng.normal(1, 1, 200), np.array([-1.5, 0.2, 2]) + 1.7e9
    ends = np.clip((at[:, None] - points) * constants(kernel, 1)[0] / 0.3, -1, 1)
    nodes, shares = special.roots_sh_legendre(20)
    halves = ends * (COMPACT[kernel][0](np.abs(ends)[..., None] * nodes) @ shares) / np.exp(constants(kernel, 1)[1])
    kde = gpukde.KDE(points, 0.3, kernel=kernel, weights=weights, rtol=0, normalize=False, backend=backend)
    np.testing.assert_allclose(kde.cdf(at), (halves + 0.5) @ weights, atol=1e-12 * np.abs(weights).sum(), rtol=0)


@pytest.mark.parametrize("method", ["direct", "lattice"])
@pytest.mark.parametrize("rtol", [1e-2, 1e-5, 1e-11])
@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("shape", [shapes.clusters, shapes.outlier, shapes.offset, shapes.signed_weights, shapes.ties])
def test_gaussian_cdf(rng, shape, d, rtol, method):
    case = shape(rng, 700, d)
    at = np.vstack([shapes.locations(rng, case, 100), np.full((2, d), [[np.inf], [1e8]])])
    weights = np.ones(700) if case.weights is None else case.weights
    exact = special.ndtr((at[:, None] - case.points) / case.bw).prod(axis=2) @ weights / weights.sum()
    kde = gpukde.KDE(case.points, case.bw, weights=case.weights, rtol=rtol, method=method)
    np.testing.assert_allclose(kde.cdf(at), exact, atol=rtol, rtol=0)


def test_large_jobs_take_the_table(monkeypatch, rng):
    built, build = [], CumulativeTable._build
    monkeypatch.setattr(CumulativeTable, "_build", lambda table: built.append(table) or build(table))
    points, options = rng.random((30_000, 2)), {"bounds": [(0, 1), None], "period": [None, 1]}
    options["bw_factors"] = rng.uniform(1, 2, 30_000)
    values = gpukde.KDE(points, 0.05, **options).cdf(points)
    assert len(built) == 1
    np.testing.assert_allclose(
        values[:50], gpukde.KDE(points, 0.05, method="direct", **options).cdf(points[:50]), atol=2e-5
    )


def test_a_box_in_thirty_dimensions(backend, rng):
    points, low, high = rng.normal(size=(300, 30)), rng.uniform(-5, -2, (4, 30)), np.full(30, 3.0)
    exact = (
        (special.ndtr((high - points) / 0.5) - special.ndtr((low[:, None] - points) / 0.5)).prod(axis=2).mean(axis=1)
    )
    np.testing.assert_allclose(gpukde.KDE(points, 0.5, backend=backend).probability(low, high), exact, atol=1e-5)


@pytest.mark.parametrize("rtol", [1e-3, 1e-9])
@pytest.mark.parametrize("correlation", [0.05, -0.7, 0.99999])
def test_a_tilted_cdf(rng, correlation, rtol):
    points, factors, at = rng.normal(size=(3, 2)), np.array([0.5, 1, 2]), rng.normal(size=(9, 2))
    a, b = ((at[:, None] - points) / [2, 0.5] / factors[:, None]).T
    root = np.sqrt(1 - correlation**2)
    owens = special.owens_t(a, (b / a - correlation) / root) + special.owens_t(b, (a / b - correlation) / root)
    exact = ((special.ndtr(a) + special.ndtr(b) - (a * b < 0)) / 2 - owens).mean(axis=0)
    kde = gpukde.KDE(points, [[4, correlation], [correlation, 0.25]], bw_factors=factors, rtol=rtol)
    np.testing.assert_allclose(kde.cdf(at), exact, atol=rtol, rtol=0)


@pytest.mark.parametrize("bw", [0.2, [[0.04, -0.03], [-0.03, 0.06]]])
@pytest.mark.parametrize("option", OPTIONS)
def test_boxes_draws_and_marginals_in_two_dimensions(rng, option, bw):
    kde, low, high = estimator(rng, "gaussian", 2, option, bw), [0.1, -0.2], [0.6, 0.8]
    box = gpukde.Grid(*np.linspace(low, high, 401).T)
    mass, draws = kde.probability(low, high), kde.sample(100_000, rng)
    assert mass == pytest.approx(integral(kde.pdf(box), box), abs=2e-5)
    assert ((low < draws) & (draws < high)).all(axis=1).mean() == pytest.approx(mass, abs=0.007)
    grid = kde.grid(301)
    z = kde.pdf(grid)
    for k in (0, 1):
        summed = np.trapezoid(z, grid.axes[1 - k], axis=1 - k)
        np.testing.assert_allclose(kde.marginal(k).pdf(grid.axes[k]), summed, atol=2e-4)
    np.testing.assert_allclose(kde.marginal([1, 0]).pdf(grid_rows(grid)[::97, ::-1]), z.ravel()[::97], rtol=2e-5)


@pytest.mark.parametrize("unit", [1e-160, 1e155])
def test_a_tilted_cdf_in_extreme_units(rng, unit):
    points = rng.normal(size=(50, 2))
    assert gpukde.KDE(points * unit).cdf([0, 0]) == pytest.approx(gpukde.KDE(points).cdf([0, 0]), abs=2e-5)


def test_arcs():
    kde = gpukde.KDE([359, 720 + 180], 5, period=360)
    near = (special.ndtr(11 / 5) - special.ndtr(-9 / 5)) / 2
    masses = kde.probability([350, 350, -10, 0, 20, -np.inf], [10, 370, 10, 360, 999, 90])
    np.testing.assert_allclose(masses, [near, near, near, 1, 1, special.ndtr(-0.2) / 2], atol=1e-5)
    assert kde.grid().axes[0][[0, -1]].tolist() == [0, 360]
    assert gpukde.KDE([-3, 1], 0.1, period=2 * np.pi).grid().axes[0][0] == -np.pi


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize(("kernel", "d"), [("gaussian", 1), ("gaussian", 2), ("tricube", 2), ("exponential", 2)])
def test_levels_hold_their_mass(rng, kernel, d, option):
    kde, shares = estimator(rng, kernel, d, option), [0.95, 0.2, 0.68, 1]
    grid = kde.grid((5001, 401)[d - 1])
    z = kde.pdf(grid)
    held = [integral(z * (z >= level), grid) for level in kde.levels(shares)]
    np.testing.assert_allclose(held, shares, atol=0.01)


def test_shapes_names_and_pickles(rng):
    frame = pd.DataFrame(rng.normal(size=(50, 3)), columns=["a", "b", "c"])
    kde = pickle.loads(pickle.dumps(gpukde.KDE(frame, adaptive="abramson", normalize=False, period={"b": 9})))
    assert kde.sample(4, 0).shape == (4, 3)
    assert kde.grid(2).axes[1].tolist() == [-4.5, 4.5]
    np.testing.assert_array_equal(kde.sample(4, 0), kde.sample(4, np.random.default_rng(0)))
    assert kde.marginal("b").sample(4).shape == (4,)
    assert kde.marginal(["c", "a"]).cdf(pd.DataFrame({"a": [np.inf], "c": [np.inf]})) == pytest.approx([50])
    assert np.shape(kde.marginal(-1).quantile(0.5)) == np.shape(kde.levels(0.5)) == ()
    assert kde.gradient(gpukde.Grid([0, 1], [0], [1, 2, 3]), out=np.empty((3, 3, 1, 2), "f4").T).shape == (2, 1, 3, 3)


MEMBERS = {
    "gradient": lambda kde, at: kde.gradient(at),
    "leave_one_out": lambda kde, at: kde.leave_one_out(),
    "cdf": lambda kde, at: kde.cdf(at),
    "probability": lambda kde, at: kde.probability(at - 1, at),
    "levels": lambda kde, at: kde.levels([0.5]),
    "sample": lambda kde, at: kde.sample(2, 0),
    "marginal": lambda kde, at: kde.marginal(0).pdf(at[:, 0]),
    "quantile": lambda kde, at: kde.quantile([0.5]),
}


@pytest.mark.parametrize("member", MEMBERS)
def test_only_the_listed_refusals(rng, member):
    extras = [{}, {"adaptive": "balloon"}, {"weights": [3, -1, 1, 1, 1]}]
    for d, kernel, tilt, extra in itertools.product((1, 2, 3), ("gaussian", "cosine"), (0, 0.5), extras):
        kde = gpukde.KDE(rng.random((5, d)), np.eye(d) + tilt, kernel=kernel, bounds=[(0, None)] * d, **extra)
        cumulative = member in ("cdf", "probability")
        refused = "adaptive" in extra or (member == "quantile" and d > 1)
        refused |= "weights" in extra and member in ("levels", "sample", "quantile")
        refused |= d > 1 and kernel != "gaussian" and (cumulative or member == "marginal")
        if refused or (cumulative and d > 2 and tilt):
            with pytest.raises(ValueError, match=member):
                MEMBERS[member](kde, np.ones((2, d)))
        else:
            assert np.isfinite(MEMBERS[member](kde, np.ones((2, d)))).all()
