"""`KDE.band` has the bootstrap's distribution, and covers at its stated rate."""

import numpy as np
import pytest
from scipy import stats

from gpukde import KDE, Grid
from gpukde.engine import tuning
from gpukde.queries import band
from gpukde.queries.condensing import condensed
from tests.test_gpu import Arrays

PEAK = stats.norm.pdf(0)


def test_it_covers_at_its_stated_rate(rng):
    at, bw = np.array([-1.2, 0, 1.2]), 0.3
    smoothed = stats.norm.pdf(at, scale=np.hypot(1, bw))
    bands = np.array([KDE(rng.normal(size=200), bw).band(at, 0.8, 150, rng) for _ in range(150)])
    # Its standard error is 0.019.
    assert np.mean((bands[:, 0] <= smoothed) & (smoothed <= bands[:, 1])) == pytest.approx(0.8, abs=0.05)


SHAPES = [
    {"bw_factors": np.linspace(0.5, 2, 60)},
    {"bounds": [(0, 8), None], "kernel": "biweight"},
    {"period": [None, 8], "transform": ["log", None]},
    {"sphere": 60},
]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("normalize", [True, False])
def test_it_is_the_percentiles_of_the_resamples(rng, monkeypatch, shape, normalize):
    points, weights = rng.normal([2, 0], size=(60, 2)).clip([0.1, -4], 8), rng.exponential(size=60)
    grid, columns, column = Grid(np.linspace(-4, 9, 7), [0, 1, np.nan]), [], band._Resamples._column
    monkeypatch.setattr(band._Resamples, "_column", lambda *own: columns.append(column(*own)) or columns[-1])
    monkeypatch.setattr(tuning, "BLOCK_ENTRIES", 60 * 8)
    options = {"normalize": normalize, **shape}
    found = KDE(points, 0.5, weights=weights, **options).band(grid, 0.9, 50, rng=1)
    counts = np.array(columns) / weights
    counts *= 60 / counts[0].sum()
    np.testing.assert_allclose(counts, counts.round(), atol=1e-9)
    assert (counts.round().sum(axis=1) == 60).all()
    each = [KDE(points, 0.5, weights=own * weights, **options).pdf(grid) for own in counts.round()]
    np.testing.assert_allclose(found, np.quantile(each, [0.05, 0.95], axis=0), rtol=2e-5)


@pytest.mark.parametrize(("n", "size"), [(100, None), (5000, None), (500, 100), (50, 100), (10, 1e12)])
def test_two_heaps_give_a_binomial(backend, n, size):
    """The sizes reach each way of drawing. With one, the heap at 0 has half of the rows, and 30% of the weight."""
    points = np.where(np.arange(n) < (0.5 if size else 0.3) * n, 0.0, 100.0)
    options = {"weights": np.where(points, 7, 3), "sample_size": size, "kernel": "biweight"} if size else {}
    put = np.asarray if backend == "cpu" else Arrays(backend).put
    kde = KDE(put(points), 1.0, backend=backend, rtol=1e-9, **options)
    found = kde.band([0], 0.9, 300, rng=0)
    found = np.ravel([edge if backend == "cpu" else Arrays(backend).get(edge) for edge in found])
    draws = int(size or n)
    expected = (
        np.array(stats.binom.interval(0.9, draws, 0.3))
        / draws
        * KDE([0], 1.0, kernel=options.get("kernel", "gaussian")).pdf(0)
    )
    np.testing.assert_allclose(found, expected, atol=0.12 * np.ptp(expected))


@pytest.mark.parametrize("domain", [{}, {"bounds": (0, None)}, {"period": 9}])
def test_condensed_rows_keep_the_moments_everywhere(rng, domain):
    values = np.append(rng.exponential(size=15_000), rng.uniform(3, 4, 5000)) % 9
    shares, at, bw = np.full(20_000, 1 / 20_000), np.linspace(-4, 14, 400), 0.15
    nodes, weights = condensed(KDE(values, bw, **domain)._model, values, shares, 20_000)
    assert len(nodes) < len(values) / 4
    # The square of a kernel is a narrower kernel.
    for width, rtol in ((bw, 1e-5), (bw / 2**0.5, 4e-5)):
        options = {"rtol": 1e-9, "normalize": False, **domain}
        found, expected = (
            KDE(x, width, weights=w, **options).logpdf(at) for x, w in ((nodes, weights), (values, shares))
        )
        np.testing.assert_allclose(found, expected, rtol=0, atol=rtol)


def test_many_points_give_the_normal_limit(rng):
    points, at = rng.normal(size=30_000), np.linspace(-2, 2, 21)
    terms = stats.norm.pdf(at, points[:, None], 0.2)
    errors = (np.array(KDE(points, 0.2).band(at, rng=0)) - terms.mean(axis=0)) / stats.sem(terms)
    np.testing.assert_allclose(errors.mean(axis=1), [-1.96, 1.96], atol=0.1)


def test_a_marginal_keeps_what_shapes_the_band(rng):
    points = rng.lognormal(size=(200, 2))
    whole, part = (KDE(x, 0.3, transform="log", sample_size=40, normalize=False) for x in (points, points[:, 1]))
    np.testing.assert_allclose(whole.marginal(1).band([1, 2], rng=0), edges := part.band([1, 2], rng=0))
    np.testing.assert_allclose(np.mean(edges, axis=0), part.pdf([1, 2]), rtol=0.15)
    with pytest.raises(ValueError, match="adaptive"):
        KDE(points, adaptive="abramson").marginal(0).band([1])


def test_seeds_and_shapes(rng):
    points = rng.normal(size=300)
    first, again, other = (
        KDE(points, threads=k).band([0, 1], n_resamples=20, rng=seed) for k, seed in ((1, 5), (2, 5), (2, 6))
    )
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)
    assert [np.shape(edge) for at in (0.0, []) for edge in KDE(points).band(at, n_resamples=2)] == [(), (), (0,), (0,)]
    np.testing.assert_allclose(KDE([0], 1.0).band(0, n_resamples=5), PEAK)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"weights": [1, -1, 1]}, {}, "negative"),
        ({"adaptive": "balloon"}, {}, "adaptive"),
        ({"adaptive": "abramson"}, {}, "adaptive"),
        ({"weights": np.ones((3, 2))}, {}, "one weight for each point"),
        ({}, {"confidence_level": 95}, "0.95 for 95%"),
        ({}, {"n_resamples": 1}, "at least 2"),
        ({}, {"grid": np.zeros(10**5), "n_resamples": 10**9}, "part of the locations"),
    ],
)
def test_what_is_refused(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        KDE([0, 1, 2], 1.0, **options).band(**{"grid": [0], **arguments})
