"""The data-driven selectors on counts, rounded values, point masses, outliers, flat circular data and walls."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import gpukde
from gpukde import select_bandwidth
from gpukde.selectors import SELECTORS
from tests.emulator import cupy

DATA_DRIVEN = [name for name, (search, _) in SELECTORS.items() if search]
CASES = [(name, d) for name in DATA_DRIVEN for d in (1, 2, 3) if d <= SELECTORS[name][1]]
FILLS = [9999, -9999, 999_999, 1e20, -3.4e38]


def width(points, selector, **options):
    return select_bandwidth(points, selector, **options).std


def awkward_column(rng, n):
    """Values with a spread near 1 that may be rounded, their step, and their walls."""
    values, walls = [
        (rng.normal(size=n), (-np.inf, np.inf)),
        (rng.normal(size=n) / 2 + 2 * rng.integers(2, size=n), (-np.inf, np.inf)),
        (rng.exponential(size=n), (0, np.inf)),
        (rng.uniform(0, 3, n), (0.0, 3.0)),
    ][rng.integers(4)]
    step = rng.choice([0, 0.01, 0.25, 1])
    return (values / step).round() * step if step else values, step, walls


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("selector", "d"), CASES)
def test_properties(selector, d, seed):
    rng, n = np.random.default_rng([seed, d]), 250
    points, steps, walls = map(np.array, zip(*(awkward_column(rng, n) for _ in range(d)), strict=True))
    points, weights = points.T, rng.uniform(0.5, 1.5, n + 5) if seed % 2 else None
    options = {"weights": None if weights is None else weights[:n]}
    found = width(points, selector, bounds=walls, **options)
    assert (found >= steps / 2 * (1 - 1e-12)).all()
    assert ((found > 0.04) & (found <= 1.5 + 1e-9)).all()

    units, origin = rng.choice([-1, 1], d) * 10 ** rng.uniform(-6, 6, d), rng.uniform(-1000, 1000, d)
    moved = np.sort((walls + origin[:, None]) * units[:, None])
    np.testing.assert_allclose(
        width((points + origin) * units, selector, bounds=moved, **options), found * np.abs(units), rtol=1e-3
    )

    k, fill, count = rng.integers(d), abs(rng.choice(FILLS)), rng.choice([1, 5])
    walls[k, 1], filled = np.inf, np.vstack([points, points[:count]])
    filled[n:, k] = fill
    np.testing.assert_allclose(
        width(filled, selector, bounds=walls, weights=None if weights is None else weights[: n + count]),
        width(points, selector, bounds=walls, **options),
        rtol=1e-4,
    )


@pytest.mark.parametrize("selector", DATA_DRIVEN)
def test_counts_get_half_their_spacing(rng, selector):
    counts = rng.poisson(0.3, 5000)
    values, times = np.unique(counts, return_counts=True)
    assert 0.5 <= width(counts, selector) < 0.5001
    assert 0.5 <= width(np.append(counts, [9999] * 200), selector) < 0.5001
    assert 0.5 <= width(values, selector, weights=times, sample_size=5000) < 0.5001
    # Without `sample_size`, these weights stand for under two points, which is too few for isj.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert width(values, selector, weights=times) >= 0.5


@pytest.mark.parametrize("selector", ["sj", "isj", "plugin", "cv-ls"])
def test_curves_of_whole_minutes_have_a_mass_of_one(rng, selector):
    delays, minutes = rng.lognormal(1.5, 1, 5000).round(), np.arange(-20.0, 1000)
    assert gpukde.evaluate(delays, minutes, selector).sum() == pytest.approx(1, abs=0.02)
    # Differences of rounded readings are tied but for their last digits.
    starts = rng.integers(10_000, size=5000) / 10
    assert width((starts + delays / 10) - starts, selector) == pytest.approx(width(delays, selector) / 10, rel=1e-3)


@pytest.mark.parametrize("selector", DATA_DRIVEN[1:])
def test_a_column_of_codes_leaves_the_others_their_width(rng, selector):
    points = np.column_stack([rng.normal(size=600), rng.poisson(0.3, 600)])
    assert width(points, selector) == pytest.approx([0.3, 0.5], rel=0.4)


@pytest.mark.parametrize(("selector", "d"), CASES)
def test_point_masses_and_fill_values_are_left_out(rng, selector, d):
    clean = rng.normal(size=(300, d))
    expected = select_bandwidth(clean, selector).covariance
    for values in ([0] * 130, [0] * 900 + [1e20], [-9999] * 400, FILLS * 3, rng.uniform(-1e6, 1e6, 15)):
        more = np.column_stack([values, rng.normal(size=(len(values), d - 1))])
        np.testing.assert_allclose(select_bandwidth(np.vstack([more, clean]), selector).covariance, expected, rtol=1e-6)
    table, counts = np.vstack([np.zeros(d), clean]), np.append(130, np.ones(300))
    np.testing.assert_allclose(
        select_bandwidth(table, selector, weights=counts, sample_size=430).covariance, expected, rtol=1e-3
    )


@pytest.mark.parametrize("selector", ["sj", "isj", "plugin"])
def test_masses_among_rounded_values_and_partly_rounded_values(rng, selector):
    points = rng.normal(size=30_000)
    expected = width(points, selector)
    assert width(np.append(points.round(2), np.zeros(10_000)), selector) == pytest.approx(expected, rel=0.05)
    assert width(np.append(points, rng.normal(size=10_000).round()), selector) == pytest.approx(expected, rel=0.05)


def test_the_rules_of_thumb_see_every_row(rng):
    points = np.append(rng.poisson(0.3, 1000), 9999.0)
    assert width(points, "scott") == pytest.approx(stats.gaussian_kde(points).covariance[0] ** 0.5)
    assert width(points[:-1], "nrd0") < 0.5


@pytest.mark.parametrize(("selector", "d"), CASES)
def test_far_clusters_are_kept(rng, selector, d):
    """The narrow cluster decides the width, although it is the smaller one."""
    wide, narrow = rng.normal(size=(400, d)), rng.normal(size=(200, d)) / 10
    near, far = (width(np.vstack([wide, narrow + gap]), selector) for gap in (1e3, 1e5))
    np.testing.assert_allclose(far, near, rtol=0.02)
    assert (far < 0.85 * width(wide, selector)).all()
    assert (far > 0.02).all()


@pytest.mark.parametrize("selector", ["sj", "isj", "plugin", "cv-ls"])
def test_heavy_tails(rng, selector):
    """The best width for a Cauchy density follows from its roughness, which is 3 / (4 pi)."""
    best = (4 * np.pi / 3 / (2 * np.sqrt(np.pi)) / 3000) ** 0.2
    assert width(rng.standard_cauchy(3000), selector) == pytest.approx(best, rel=0.35)
    assert 0.04 < width(rng.lognormal(size=3000), selector) < 0.13


@pytest.mark.parametrize("selector", DATA_DRIVEN)
def test_flat_circular_data(selector):
    hours = np.arange(24).repeat(50)
    np.testing.assert_allclose(gpukde.evaluate(hours, np.arange(0, 24, 0.25), selector, period=24), 1 / 24, rtol=1e-4)
    for seed in range(20):
        angles = np.random.default_rng(seed).uniform(0, 360, 300)
        density = gpukde.evaluate(angles, np.arange(0, 360, 5), selector, period=360)
        assert np.abs(density * 360 - 1).mean() < 0.3


@pytest.mark.parametrize(("selector", "d"), [("isj", 2), ("plugin", 2), ("plugin", 3), ("cv-ml", 4), ("cv-ls", 2)])
def test_a_flat_torus(selector, d):
    points = np.indices((4,) * d).reshape(d, -1).T
    np.testing.assert_allclose(gpukde.evaluate(points, points + 0.3, selector, period=4), 4.0**-d, rtol=0.02)


@pytest.mark.parametrize("selector", ["sj", "isj", "plugin", "cv-ls"])
def test_a_wall_is_not_a_cliff(rng, selector):
    waits = rng.exponential(size=1000)
    found = gpukde.KDE(waits, selector, bounds=(0, None)).bandwidth.std
    assert found == pytest.approx(0.2, rel=0.35)
    assert found > 1.5 * width(waits, selector)
    assert width(waits, selector, bounds=(-100, 1e300)) == width(waits, selector)


@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("selector", ["cv-ml", "cv-ls"])
def test_cross_validation_judges_the_reflected_estimate(backend, rng, selector, counted):
    points, nodes = rng.beta(1, 3, 80), (np.arange(400) + 0.5) / 400
    counts = 1 + counted * (rng.random(80) < 0.1)
    rows = points.repeat(counts)

    def kernels(at, h):
        return sum(stats.norm.pdf(sign * at[:, None] + shift, rows, h) for sign in (1, -1) for shift in (-2, 0, 2))

    def criterion(h):
        others = (kernels(rows, h) * (1 - np.eye(len(rows)))).sum(axis=1) / (len(rows) - 1)
        if selector == "cv-ml":
            return -np.log(others).mean()
        return np.square(kernels(nodes, h).mean(axis=1)).mean() - 2 * others.mean()

    (found,) = width(points, selector, bounds=(0, 1), weights=counts, sample_size=len(rows), backend=backend)
    best = optimize.minimize_scalar(criterion, bounds=(found / 1.5, found * 1.5), options={"xatol": 1e-7})
    assert found == pytest.approx(best.x, rel=1e-3)


def test_errors_say_what_was_left_out(rng):
    values, first = rng.normal(size=200), np.arange(200) < 100
    with pytest.raises(ValueError, match=r"columns 'a', 'b' of points are cleared of .* too few rows are left"):
        select_bandwidth(pd.DataFrame({"a": values * first, "b": values * ~first}), "plugin")
    with pytest.raises(ValueError, match=r"column 'rain' of points is cleared of .* 'wet' of points is constant"):
        select_bandwidth(pd.DataFrame({"rain": values * first, "wet": first * 1.0}), "cv-ml")


def test_each_class_is_screened(rng):
    pytest.importorskip("sklearn")
    points, labels = rng.normal(size=(400, 2)), np.arange(400) % 2
    clean = gpukde.KDEClassifier("plugin").fit(points, labels)
    filled = gpukde.KDEClassifier("plugin").fit(np.vstack([points, [9999, 0]]), np.append(labels, 0))
    np.testing.assert_allclose(filled.predict_proba(points), clean.predict_proba(points), atol=1e-4)


@pytest.mark.parametrize("selector", ["sj", "plugin", "cv-ml", "cv-ls"])
def test_trials_run_where_the_points_are(emulator, monkeypatch, rng, selector):
    points, devices, kernel_sum = np.append(rng.normal(size=100), 9999), set(), gpukde.model.estimate.kernel_sum

    def spy(request, backend, *rest):
        devices.add(backend.name)
        return kernel_sum(request, backend, *rest)

    expected = width(points, selector, backend="cpu")
    monkeypatch.setattr("gpukde.model.estimate.kernel_sum", spy)
    assert width(cupy.asarray(points), selector) == pytest.approx(expected, rel=1e-4)
    assert devices == {"cupy"}
