"""Abramson's widths and the balloon estimate."""

import numpy as np
import pytest
from scipy import optimize

import gpukde
from gpukde.adaptive import widths as adaptive
from gpukde.engine import tuning
from tests import shapes
from tests.mixture import Mixture

pytestmark = pytest.mark.usefixtures("fast_loops")


@pytest.mark.parametrize("options", [{}, {"kernel": "biweight", "period": [9, None]}])
def test_abramson(backend, rng, options):
    points, weights = rng.standard_t(3, (2100, 2)).clip(-4, [4, np.inf]), rng.random(2100)
    kde = gpukde.KDE(points, 0.3, weights=weights, adaptive="abramson", backend=backend, **options)
    logs = np.log(Mixture(points, 0.3, weights=weights, cells=1, **options).pdf(points))
    np.testing.assert_allclose(kde.bw_factors, np.exp((np.average(logs, weights=weights) - logs) / 2), rtol=1e-5)
    mixture = Mixture(points, 0.3, weights=weights, bw_factors=kde.bw_factors, **options)
    mixture.at(points[:500:5]).check(kde.pdf(points[:500])[::5])


def balloon(points, at, neighbors, adjust=1, **options):
    def density(log_width, y):
        return Mixture(points, np.exp(log_width) * np.array([1, 2]), **options).pdf([y])[0]

    def excess(log_width, y):
        alone = Mixture([[0, 0]], np.exp(log_width) * np.array([1, 2]), options.get("kernel", "gaussian"))
        return density(log_width, y) / alone.pdf([[0, 0]])[0] * len(points) - neighbors

    return [density(optimize.brentq(excess, -9, 9, (y,), xtol=1e-13) + np.log(adjust), y) for y in at]


@pytest.mark.parametrize("rtol", [1e-5, 1e-10])
@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov", "exponential"])
def test_balloon(backend, rng, kernel, rtol):
    case = shapes.clusters(rng, 2100, 2)
    at, weights = np.vstack([[300, 0], shapes.locations(rng, case, 99)]), rng.random(2100)
    options = {"kernel": kernel, "weights": weights}
    values = gpukde.evaluate(
        case.points, at, [1, 2], adaptive="balloon", rtol=rtol, method="pruned", backend=backend, **options
    )
    np.testing.assert_allclose(values[:12], balloon(case.points, at[:12], np.sqrt(2100), **options), rtol=rtol)


@pytest.mark.parametrize("rtol", [1e-2, 1e-5, 1e-10])
@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("shape", [shapes.outlier, shapes.correlated, shapes.wild_weights, shapes.offset, shapes.ties])
def test_wide_balloons_on_nodes(monkeypatch, rng, shape, d, rtol):
    sizes, log_sums = [], adaptive._log_sums
    monkeypatch.setattr(tuning, "COARSE_PAIRS", -np.inf)
    monkeypatch.setattr(adaptive, "_log_sums", lambda *call: sizes.append(call[0].sample.points.n) or log_sums(*call))
    (points, bw, box, weights) = case = shape(rng, 25_000, d)
    at = np.vstack([shapes.locations(rng, case, 30), box[0] + np.outer([3, 30], box[1] - box[0])])
    options = {"adaptive": "balloon", "weights": weights, "neighbors": 5000, "log": True}
    found = gpukde.evaluate(points, at, bw, rtol=rtol, **options)
    # Far outliers leave too few digits for nodes at the tightest tolerance, and in 3-D they would be too many.
    assert min(sizes) < len(points) or shape is shapes.outlier or (d, rtol) == (3, 1e-10)
    exact = gpukde.evaluate(points, at, bw, rtol=1e-12, method="direct", **options)
    np.testing.assert_allclose(found, exact, rtol=0, atol=rtol)


@pytest.mark.parametrize("adjust", [1, 1.5])
def test_balloon_between_walls(rng, adjust):
    points, options = rng.random((300, 2)), {"bounds": [(0, 1), None], "period": [None, 1]}
    at = np.array([[0, 0], [0.5, 0.99], [1, 0.3]])
    kde = gpukde.KDE(points, [1, 2], adaptive="balloon", neighbors=9.5, adjust=adjust, **options)
    np.testing.assert_allclose(kde.pdf(at), balloon(points, at, 9.5, adjust, **options), rtol=1e-5)
    np.testing.assert_array_equal(kde.logpdf([[-1, 0], [np.nan, 0], [0, np.inf]]), [-np.inf, np.nan, -np.inf])


def test_a_uniform_balloon_is_the_nearest_neighbour_estimate(rng):
    points, at = rng.normal(size=(3000, 2)), rng.normal(size=(400, 2)) * 2
    radii = np.sort(np.linalg.norm(at[:, None] - points, axis=2))[:, 19]
    values = gpukde.evaluate(points, at, 1.0, kernel="uniform", adaptive="balloon", neighbors=20)
    np.testing.assert_allclose(values, 20 / 3000 / (np.pi * radii**2), rtol=1e-5)


def test_a_balloon_on_more_ties_than_neighbours_is_infinite():
    values = gpukde.evaluate([0, 0, 0, 1, 2], [0, 1], 1.0, adaptive="balloon", neighbors=2)
    assert values[0] == np.inf
    assert 0 < values[1] < 1


@pytest.mark.parametrize("bounds", [None, [(-5, 5)] * 2])
def test_abramson_with_importance_weights(rng, bounds):
    points = rng.uniform(-5, 5, (1500, 2))
    kde = gpukde.KDE(points, weights=np.exp(-np.square(points).sum(axis=1) / 2), adaptive="abramson", bounds=bounds)
    grid = kde.grid(60 if bounds else 500)
    assert kde.pdf(grid).sum() * np.prod([axis[1] - axis[0] for axis in grid.axes]) == pytest.approx(1, abs=0.003)
