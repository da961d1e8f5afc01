"""`KDE.intervals` against closed forms, and against its definition."""

import numpy as np
import pytest
from scipy import optimize, stats

from gpukde import KDE
from gpukde.model.kernels import KERNELS
from tests.test_gpu import Arrays

Z = stats.norm.ppf(0.95)


def mass(kde, ends):
    return kde.probability(ends[:, 0], ends[:, 1]).sum()


@pytest.mark.parametrize(
    ("points", "options", "probability", "expected"),
    [
        ([3], {}, 0.9, [[3 - Z, 3 + Z]]),
        ([0], {}, 1e-3, [stats.norm.interval(1e-3)]),
        ([0], {}, 1 - 1e-7, [stats.norm.interval(1 - 1e-7)]),
        ([0, 1e6], {}, 0.9, [[-Z, Z], [1e6 - Z, 1e6 + Z]]),
        ([0, 50], {"weights": [9, 1]}, 0.45, [stats.norm.interval(0.5)]),
        ([0, 500], {"weights": [1, 20], "bw_factors": [1, 20]}, 0.9, [[-Z, Z], [500 - 20 * Z, 500 + 20 * Z]]),
        ([0], {"bounds": (0, None)}, 0.9, [[0, Z]]),
        ([0], {"period": 360}, 0.9, [[0, Z], [360 - Z, 360]]),
        ([0], {"kernel": "exponential"}, 0.9, [stats.laplace(scale=0.5**0.5).interval(0.9)]),
        ([0], {"kernel": "triangular", "radius": 2}, 0.75, [[-1, 1]]),
        ([0], {"kernel": "epanechnikov", "radius": 1}, 11 / 16, [[-0.5, 0.5]]),
        ([0, 1], {"kernel": "uniform", "radius": 1}, 0.5, [[0, 1]]),
        ([0, 1.99], {"kernel": "uniform", "radius": 1}, 0.005, [[0.99, 1]]),
        ([0, 0.5, 2.51], {"kernel": "biweight", "radius": 1}, 1, [[-1, 1.5], [1.51, 3.51]]),
        ([0], {}, 1, [[-np.inf, np.inf]]),
        ([1], {"bounds": (0, None), "normalize": False}, 1, [[0, np.inf]]),
        ([0], {}, 0, np.empty((0, 2))),
    ],
)
def test_closed_forms(points, options, probability, expected):
    ends = KDE(points, None if "radius" in options else 1.0, **options).intervals(probability)
    assert ends.shape == np.shape(expected)
    np.testing.assert_allclose(ends, expected, rtol=0, atol=4e-4 if "bw_factors" in options else 2e-5)


@pytest.mark.parametrize(
    ("points", "options", "probability"),
    [
        ([0], {"kernel": "uniform", "radius": 1}, 0.3),
        ([0, 1], {"kernel": "uniform", "radius": 1}, 0.8),
        (np.arange(20) / 10, {"kernel": "uniform", "radius": 0.05}, 0.62),
        (np.arange(9), {"kernel": "triangular", "radius": 1}, 0.5),
        (np.arange(24), {"bw": 2, "period": 24}, 0.4),
    ],
)
def test_a_plateau_is_cut_in_one_piece(points, options, probability):
    kde = KDE(points, **options)
    assert (ends := kde.intervals(probability)).shape == (1, 2)
    assert mass(kde, ends) == pytest.approx(probability, abs=1e-5)


def assert_highest(kde, ends, probability, at, rtol):
    assert mass(kde, ends) == pytest.approx(probability, abs=rtol)
    assert (np.diff(ends.ravel()) > 0).all()
    clear = np.abs(at[:, None] - ends.ravel()).min(axis=1) > rtol
    inside, values = ends.ravel().searchsorted(at[clear]) % 2 == 1, kde.pdf(at[clear])
    assert values[inside].min() >= values[~inside].max() * (1 - 1e-8)


@pytest.mark.parametrize("kernel", KERNELS)
def test_it_holds_the_mass_where_the_density_is_highest(rng, kernel):
    points, weights, at = rng.uniform(0, 10, 40), rng.exponential(size=40), np.linspace(0, 10, 4001)
    for options, rtol in (({"bounds": (0, 10)}, 1e-5), ({"period": 10, "adaptive": "abramson"}, 1e-9)):
        kde, exact = (KDE(points, 0.2, weights=weights, kernel=kernel, rtol=own, **options) for own in (rtol, 1e-12))
        for probability in rng.uniform(0, 1, 2):
            assert_highest(exact, kde.intervals(probability), probability, at, rtol)


@pytest.mark.parametrize(("bw", "probability"), [(0.2, 0.9), (1, 0.5), (3, 0.01), (3, 0.95)])
def test_a_log_normal(bw, probability):
    """Its density is the same at the two values whose logs lie evenly around that of its mode."""
    half = optimize.brentq(lambda z: stats.norm.cdf(z - bw) - stats.norm.cdf(-z - bw) - probability, 0, 20)
    found = KDE([50.0], bw, transform="log").intervals(probability)
    np.testing.assert_allclose(found, [50 * np.exp(bw * (np.array([-half, half]) - bw))], rtol=1e-4)


def test_a_peak_that_barely_passes_the_level():
    kde = KDE([0, 20.1], 1.0, weights=[1, np.exp(-(Z**2) / 2 + 1e-4)], rtol=1e-7)
    ends = kde.intervals(probability := mass(kde, np.array([[-Z, Z], 20.1 + np.sqrt(2e-4) * np.array([-1, 1])])))
    np.testing.assert_allclose(ends[1], 20.1 + np.sqrt(2e-4) * np.array([-1, 1]), rtol=0, atol=1e-5)
    assert mass(kde, ends) == pytest.approx(probability, abs=1e-7)


def test_on_a_gpu(gpu, rng):
    points, options = rng.normal(size=50), {"bw": 0.3, "kernel": "biweight", "bounds": (-4, None)}
    found = KDE(Arrays(gpu).put(points), backend=gpu, **options).intervals(0.8)
    np.testing.assert_allclose(found, KDE(points, backend="cpu", **options).intervals(0.8), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "probability", "message"),
    [
        ({}, 95, "0.95 for 95%"),
        ({}, [0.5, 0.9], "one number"),
        ({"points": np.eye(3)[:, :2]}, 0.5, "marginal"),
        ({"weights": [1, -1, 1]}, 0.5, "negative"),
        ({"adaptive": "balloon"}, 0.5, "balloon"),
        ({"points": [1e30]}, 0.5, "too narrow"),
    ],
)
def test_what_is_refused(options, probability, message):
    with pytest.raises(ValueError, match=message):
        KDE(**{"points": [0, 1, 2], "bw": 1.0, **options}).intervals(probability)
