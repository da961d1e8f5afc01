"""Bandwidth selectors: their criteria, their symmetries, and data that break them elsewhere."""

import threading
import warnings

import numpy as np
import pytest
from scipy import optimize, special, stats
from threadpoolctl import threadpool_info, threadpool_limits

import gpukde
from gpukde import select_bandwidth
from gpukde.engine.planner import routes
from gpukde.selectors import SELECTORS, descent
from tests import shapes

# Those that follow each column's own units.
BY_COLUMN = [name for name in SELECTORS if name != "isotropic"]
CASES = [(name, d) for name in BY_COLUMN for d in (1, 2, 3) if d <= SELECTORS[name][1]]
CLOSED = ("scott", "silverman", "nrd0", "nrd")


def assert_same(first, second, selector):
    tolerance = 1e-9 if selector in CLOSED else 1e-4
    np.testing.assert_allclose(first.std, second.std, rtol=tolerance)
    correlations = [own.covariance / np.outer(own.std, own.std) for own in (first, second)]
    np.testing.assert_allclose(*correlations, atol=tolerance)


@pytest.mark.parametrize("n", [400, 6000])
@pytest.mark.parametrize(("selector", "d"), CASES)
def test_units_origin_and_column_order(rng, selector, d, n):
    points, units = shapes.clusters(rng, n, d).points, np.array([1000, -0.001, 7])[:d]
    plain, moved = (select_bandwidth(x, selector) for x in (points, ((points + 500) * units)[:, ::-1]))
    back = gpukde.KDE(points, moved.covariance[::-1, ::-1] / np.outer(units, units)).bandwidth
    assert_same(plain, back, selector)
    assert_same(plain, gpukde.KDE(points, selector, kernel="biweight").bandwidth, selector)


@pytest.mark.parametrize(("selector", "d"), CASES)
def test_counts_are_repeated_rows(rng, selector, d):
    points, counts = shapes.clusters(rng, 500, d).points, rng.choice([0, 1, 2], 500, p=[0.1, 0.85, 0.05])
    counted = select_bandwidth(points, selector, weights=counts, sample_size=counts.sum())
    assert_same(counted, select_bandwidth(points.repeat(counts, axis=0), selector), selector)
    assert_same(
        select_bandwidth(points, selector, weights=np.full(500, 1e-7)), select_bandwidth(points, selector), selector
    )


@pytest.mark.parametrize("selector", BY_COLUMN)
def test_angles_around_zero(rng, selector):
    angles = rng.normal(0, 10, 3000)
    wrapped, plain = select_bandwidth(angles % 360, selector, period=360), select_bandwidth(angles, selector)
    np.testing.assert_allclose(wrapped.std, plain.std, rtol=0.01 if selector == "isj" else 1e-4)
    spread = np.degrees(rng.vonmises(0, 0.7, 500))
    turned = [select_bandwidth((spread + turn) % 360, selector, period=360) for turn in (0, 123)]
    np.testing.assert_allclose(turned[0].std, turned[1].std, rtol=1e-4)


def criterion(selector, points, weights, widths):
    shares = weights / weights.sum()
    gaps = points[:, None] - points

    def kernels(widths):
        return np.exp(stats.norm.logpdf(gaps, scale=widths).sum(axis=2))

    others = (kernels(widths) * (1 - np.eye(len(points)))) @ shares / (1 - shares)
    if selector == "cv-ml":
        return -shares @ np.log(others)
    return shares @ kernels(widths * np.sqrt(2)) @ shares - 2 * shares @ others


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("selector", ["cv-ml", "cv-ls"])
def test_cross_validation_finds_the_optimum(backend, rng, selector, d):
    points, weights = shapes.clusters(rng, 120, d).points, rng.uniform(0.5, 1.5, 120)
    found = select_bandwidth(points, selector, weights=weights, backend=backend).std
    best = min(
        (
            optimize.minimize(
                lambda logs: criterion(selector, points, weights, np.exp(logs)),
                np.full(d, start),
                method="Nelder-Mead",
                options={"xatol": 1e-6, "fatol": 1e-13},
            )
            for start in (-2.0, -1.0, 0.1)
        ),
        key=lambda result: result.fun,
    )
    np.testing.assert_allclose(found, np.exp(best.x), rtol=1e-3)


@pytest.mark.parametrize(("selector", "d"), [("sj", 1), ("plugin", 2), ("cv-ml", 2), ("cv-ls", 1), ("cv-ml", 1)])
def test_lattices_give_what_pairs_give(monkeypatch, rng, stages, selector, d):
    points = shapes.heavy_tails(rng, 8000, d).points if selector == "sj" else shapes.clusters(rng, 8000, d).points
    fast = select_bandwidth(points, selector)
    assert stages
    monkeypatch.setattr("gpukde.engine.planner.choice.LATTICE_DIMENSIONS", 0)
    assert_same(fast, select_bandwidth(points, selector), selector)


@pytest.mark.parametrize("d", [1, 2, 3, 4])
def test_the_plugin_nears_the_normal_optimum(rng, d):
    points = rng.normal(size=(4000, d)) @ (np.eye(d) + 0.5)
    found, best = (select_bandwidth(points, selector).covariance for selector in ("plugin", "silverman"))
    np.testing.assert_allclose(np.linalg.eigvals(np.linalg.solve(best, found)).real, 0.9, atol=0.2)


@pytest.mark.parametrize("n", [500, 10_000, 200_000])
def test_isj_against_kde_diffusion(rng, n):
    kde_diffusion = pytest.importorskip("kde_diffusion")
    points = rng.normal(size=(n, 2)) * [1, 30]
    np.testing.assert_allclose(
        select_bandwidth(points[:, 0], "isj").std, kde_diffusion.kde1d(points[:, 0], 4096)[2], rtol=0.02
    )
    np.testing.assert_allclose(select_bandwidth(points, "isj").std, kde_diffusion.kde2d(*points.T, 1024)[2], rtol=0.02)


@pytest.mark.parametrize("d", [1, 2])
def test_isj_on_rounded_data_outliers_and_far_clusters(rng, d):
    points = rng.normal(size=(10_000, d))
    clean = select_bandwidth(points, "isj").std
    np.testing.assert_allclose(clean, 0.17 if d == 1 else 0.22, rtol=0.15)
    np.testing.assert_allclose(select_bandwidth(points.round(1), "isj").std, clean, rtol=0.03)
    np.testing.assert_allclose(select_bandwidth(np.vstack([points, [1e6, 1e3][:d]]), "isj").std, clean, rtol=0.15)
    points[::2, 0] += 1e5
    np.testing.assert_allclose(select_bandwidth(points, "isj").std, clean * 1.1, rtol=0.25)


def test_isj_falls_back_with_a_warning():
    points = [0.0, 1.0, 3.0]
    with pytest.warns(UserWarning, match="Scott's rule"):
        assert_same(select_bandwidth(points, "isj"), select_bandwidth(points), "scott")


@pytest.mark.parametrize("selector", ["cv-ml", "cv-ls"])
def test_ties_do_not_collapse_cross_validation(rng, selector):
    points = rng.normal(size=2000)
    once, thrice = (select_bandwidth(points.repeat(copies), selector).std for copies in (1, 3))
    assert thrice == pytest.approx(once * 3**-0.2, rel=1e-3)
    chain, log_prices = points.repeat(rng.geometric(0.25, 2000)), np.log1p(rng.lognormal(4, 1, 20_000).round())
    assert all(0.05 < select_bandwidth(tied, selector).std[0] < 0.5 for tied in (chain, log_prices))
    assert select_bandwidth([0, 1, 2] * 40, selector).std == pytest.approx(0.5)
    assert select_bandwidth(rng.normal(0, 10, 400).round(), selector).std > 1.5


@pytest.mark.parametrize("selector", BY_COLUMN)
def test_data_without_a_width(selector):
    for points, options, cause in (([0.1] * 7, {}, "constant"), ([0, 1, 2], {"weights": [2, -1, 1]}, "negative")):
        with pytest.raises(ValueError, match=f"{cause}.*Pass a number"):
            select_bandwidth(points, selector, **options)
    with warnings.catch_warnings(action="ignore"):
        assert 0.1 < select_bandwidth([0.0, 1.0], selector).std[0] < 4
    if SELECTORS[selector][1] > 1:
        with pytest.raises(ValueError, match="collinear"):
            select_bandwidth(np.outer(special.ndtri(np.arange(1, 50) / 50), [1, 2]), selector)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((np.eye(3), "sj"), {}, "one dimension, and points has 3"),
        ((np.ones((2, 50)), "plugin"), {}, "transposed"),
        (([0, 1], "ucv"), {}, "selector must be one of"),
        (([0, 1], "scott"), {"sample_size": 1}, "sample_size"),
        (([0, 1, np.nan], "scott"), {}, "row 2"),
    ],
)
def test_errors(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        select_bandwidth(*arguments, **options)


@pytest.mark.parametrize("selector", ["sj", "isj", "cv-ml"])
def test_a_table_of_counts(rng, selector):
    ages = rng.normal(40, 10, 4000).round()
    values, counts = np.unique(ages, return_counts=True)
    assert_same(
        select_bandwidth(values, selector, weights=counts, sample_size=4000), select_bandwidth(ages, selector), selector
    )


@pytest.mark.filterwarnings("ignore:bw='isj' finds no width")
def test_isj_does_not_collapse_on_a_bootstrap_sample(rng):
    points = rng.normal(size=(20_000, 2))
    ratios = (
        select_bandwidth(points[rng.integers(20_000, size=20_000)], "isj").std / select_bandwidth(points, "isj").std
    )
    assert ((ratios > 0.5) & (ratios < 1.1)).all()


def test_cross_validation_of_far_clusters(rng):
    points = rng.normal(size=(6000, 2))
    points[::2, 0] += 1e6
    np.testing.assert_allclose(select_bandwidth(points, "cv-ml").std, 0.28, rtol=0.3)


@pytest.mark.parametrize(
    ("selector", "d", "options"),
    [("sj", 1, {}), ("sj", 1, {"bounds": (0, None)}), ("plugin", 1, {"period": 5}), ("plugin", 2, {})],
)
def test_nodes_give_the_points_own_width(monkeypatch, rng, selector, d, options):
    points, options = abs(rng.normal(size=(400, d))) @ np.tri(d), {"weights": rng.random(400), **options}
    expected, asked = select_bandwidth(points, selector, **options), []
    monkeypatch.setattr(routes, "selector_nodes_pay", lambda *sizes: not asked.append(sizes))
    found = select_bandwidth(points, selector, **options)
    assert asked
    np.testing.assert_allclose(found.covariance, expected.covariance, rtol=1e-6)
    assert (found.covariance != expected.covariance).any()


@pytest.fixture
def two_blas_threads():
    with threadpool_limits(2, "blas"):
        yield


def test_searches_that_overlap_or_fail_give_blas_its_threads_back(two_blas_threads):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}

    def first(x):
        seen.update(threads())
        other.start()
        second_is_in.wait()
        raise ZeroDivisionError

    def second(x):
        second_is_in.set()
        first_is_out.wait()
        return x @ x, 2 * x

    second_is_in, first_is_out, seen, before = threading.Event(), threading.Event(), set(), threads()
    other = threading.Thread(target=descent.minimise, args=(second, np.ones(1), [(-1, 2)]))
    descent._blas.cache_clear()
    with pytest.raises(ZeroDivisionError):
        descent.minimise(first, np.ones(1), [(-1, 2)])
    first_is_out.set()
    other.join()
    assert seen == ({1} if before else set())
    assert threads() == before != {1}
