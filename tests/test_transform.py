"""`transform="log"`, `sample_size` and widths by name. The reference is a mixture of lognormal densities."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import gpukde
from gpukde import KDE, Grid, evaluate
from gpukde.interop import tables
from tests.emulator import cupy


def lognormal_logs(x, at, bw, w=None):
    terms = stats.lognorm.logpdf(np.asarray(at)[..., None], bw, scale=x)
    return special.logsumexp(terms, axis=-1, b=np.full(len(x), 1 / len(x)) if w is None else w / w.sum())


@pytest.fixture
def incomes(rng):
    return rng.lognormal(10, 1, 200)


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_the_density_is_in_the_units_of_the_data_into_the_tails(backend, incomes, rng, unit):
    x, at, w = incomes * unit, np.geomspace(1e-3, 1e12, 60) * unit, rng.random(200)
    expected, options = lognormal_logs(x, at, 0.3, w), {"weights": w, "transform": "log", "backend": backend}
    assert_allclose(evaluate(x, at, 0.3, log=True, **options), expected, rtol=1e-11, atol=1e-9)
    assert_allclose(evaluate(x, at, 0.3, **options), np.exp(expected), rtol=1e-9, atol=1e-300)


def test_atol_and_float32_are_in_the_units_of_the_data(rng):
    x, at = rng.lognormal(-30, 1, 3000), np.geomspace(1e-18, 1e-9, 500)
    found = evaluate(x, at, 0.2, transform="log", atol=1.0, out=np.empty(500, np.float32))
    assert_allclose(found, np.exp(lognormal_logs(x, at, 0.2)), rtol=1e-5, atol=1.0)


def test_locations_that_are_not_positive_give_zero_and_such_points_an_error(incomes):
    kde, at = KDE(incomes, 0.3, transform="log"), [-1, 0, 5e-324, np.inf, np.nan]
    assert_allclose(kde.pdf(at), [0, 0, 0, 0, np.nan])
    assert_allclose(kde.logpdf(Grid([-1, 0])), -np.inf)
    assert_allclose(kde.cdf([-1, 0, np.inf]), [0, 0, 1])
    assert_allclose(kde.gradient([-1, 0]), 0)
    for bad in 0, -2.5:
        with pytest.raises(ValueError, match=f"needs positive points, and column 0 holds {bad}"):
            KDE([1, np.nan, bad], 0.3, transform="log", nan_policy="omit")


@pytest.mark.parametrize(
    "options", [{}, {"kernel": "biweight"}, {"adaptive": "abramson"}, {"bounds": (900, 6e5)}], ids=str
)
def test_every_member_agrees_with_the_density(incomes, options):
    kde = pickle.loads(pickle.dumps(KDE(incomes, 0.3, transform="log", **options)))
    (x,) = kde.grid(4001).axes
    assert "bounds" not in options or (x[0], x[-1]) == options["bounds"]
    f = kde.pdf(x)
    assert_allclose(f, evaluate(np.log(incomes), np.log(x), 0.3, **_in_logs(options)) / x, rtol=1e-4, atol=1e-18)
    assert np.trapezoid(f, x) == pytest.approx(1, abs=3e-4)
    assert kde.probability(x[1000], x[2000]) == pytest.approx(np.trapezoid(f[1000:2001], x[1000:2001]), abs=1e-5)
    assert_allclose(kde.cdf(kde.quantile([0.1, 0.9])), [0.1, 0.9], atol=1e-5)
    at = x[1500:3000:300]
    slopes = (kde.pdf(at * (1 + 1e-6)) - kde.pdf(at * (1 - 1e-6))) / (2e-6 * at)
    assert_allclose(kde.gradient(at)[:, 0], slopes, rtol=1e-4)
    assert_allclose(kde.gradient(at, log=True)[:, 0], slopes / kde.pdf(at), rtol=1e-4)
    assert np.trapezoid(f * (f >= kde.levels(0.5)), x) == pytest.approx(0.5, abs=0.01)
    assert stats.kstest(kde.sample(2000, 0), kde.cdf).pvalue > 0.01
    ends = kde.intervals(0.5)
    assert_allclose(kde.pdf(ends[1:, 0]), kde.pdf(ends[-1, 1]), rtol=1e-3)
    assert kde.pdf(ends[-1, 1]) == pytest.approx(kde.levels(0.5), rel=0.03)
    assert kde.probability(*ends.T).sum() == pytest.approx(0.5, abs=2e-5)
    plain = KDE(np.log(incomes), 0.3, **_in_logs(options))
    assert_allclose(kde.leave_one_out(), plain.leave_one_out() / incomes, rtol=1e-9)
    assert_allclose(np.diff(kde.grid(step=500).axes[0]), 500)


def _in_logs(options):
    return options | ({"bounds": np.log(options["bounds"]) + np.array([-1e-14, 1e-14])} if "bounds" in options else {})


def test_columns_by_name_with_grids_marginals_and_columns_of_weights(backend, incomes, rng):
    frame, w = pd.DataFrame({"age": rng.normal(size=200), "income": incomes}), rng.random((200, 3))
    options = {"bw": {"income": 0.3, "age": 0.5}, "transform": {"income": "log"}, "backend": backend}
    age, income = np.linspace(-2, 2, 5), np.linspace(0, 1e5, 7)
    terms = stats.norm.pdf(age[:, None, None], frame.age, 0.5) * stats.lognorm.pdf(income[:, None], 0.3, scale=incomes)
    assert_allclose(evaluate(frame, Grid(age, income), weights=w, **options), terms @ w / w.sum(axis=0), rtol=1e-5)
    marginal = KDE(frame, **options).marginal("income")
    assert_allclose(marginal.logpdf(income[1:]), lognormal_logs(incomes, income[1:], 0.3), rtol=1e-9)
    with pytest.raises(ValueError, match=r"has none for \['age'\]"):
        KDE(frame, {"income": 0.3})


def test_device_points_stay_on_the_device(emulator, incomes):
    at = np.geomspace(1e3, 1e6, 9)
    kde = KDE(cupy.asarray(incomes), 0.3, transform="log")
    assert_allclose(kde.pdf(cupy.asarray(at)).get(), np.exp(lognormal_logs(incomes, at, 0.3)), rtol=1e-9)
    assert kde.gradient(cupy.asarray(at)).shape == (9, 1)
    assert kde.sample(5, 0).get().min() > 0
    assert emulator.bytes_out < incomes.nbytes


@pytest.mark.parametrize("log", [False, True])
def test_dask_points_and_locations(incomes, log):
    at = np.geomspace(1e2, 1e7, 20)
    expected = lognormal_logs(incomes, at, 0.3)
    for x, grid in (da.from_array(incomes, 70), Grid(at)), (incomes, da.from_array(at, 8)):
        found = evaluate(x, grid, 0.3, transform="log", log=log).compute()
        assert_allclose(found, expected if log else np.exp(expected), rtol=1e-9)


def test_a_large_memory_map_stays_in_its_file(incomes, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "COPIED_BYTES", 100)
    mapped = np.memmap(tmp_path / "x", np.float64, "w+", shape=200)
    mapped[:] = incomes
    kde = KDE(mapped, 0.3, transform="log")
    assert kde.logpdf(2e4) == pytest.approx(lognormal_logs(incomes, 2e4, 0.3))
    mapped[0] = 1
    with pytest.raises(ValueError, match="has changed"):
        kde.pdf(2e4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": "sqrt"}, "transform must be one of 'log'"),
        ({"transform": ["log"] * 2}, "or 1 values"),
        ({"transform": "log", "period": 9}, "both a transform and a period"),
        ({"transform": "log", "bounds": (None, 0)}, "upper bound must be positive"),
        ({"transform": "log", "bounds": (2, None)}, r"from 1.0 to .* outside its bounds \(2"),
        ({"sample_size": 10}, "sample_size is for a selector"),
    ],
)
def test_what_makes_no_sense_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        evaluate([1, 3], [2], 1.0, **options)


@pytest.mark.parametrize("selector", ["scott", "sj", "cv-ml"])
def test_selectors_see_the_logs_and_the_sample_size(incomes, selector):
    expected = gpukde.select_bandwidth(np.log(incomes), selector, sample_size=40)
    assert expected.std > gpukde.select_bandwidth(np.log(incomes), selector).std
    options = {"transform": "log", "sample_size": 40}
    assert_allclose(gpukde.select_bandwidth(incomes, selector, **options).std, expected.std)
    assert_allclose(KDE(incomes, selector, **options).bandwidth.std, expected.std)
    assert_allclose(evaluate(incomes, [2e4], selector, **options), evaluate(incomes, [2e4], expected, transform="log"))


@pytest.mark.parametrize("options", [{}, {"log": True}, {"bounds": (1, None)}], ids=str)
def test_groups_are_in_the_units_of_the_data(backend, incomes, options):
    labels, at, options = np.arange(200) % 4, [-1, 0, 3e3, 2e4, 1e8], options | {"transform": "log", "backend": backend}
    shared = gpukde.evaluate_groups(incomes, labels, at, **options)
    own = gpukde.evaluate_groups(incomes, labels, size=9, **options)
    for k in range(4):
        assert_allclose(shared.density[k], evaluate(incomes[k::4], at, **options), rtol=1e-9)
        assert_allclose(own.density[k], evaluate(incomes[k::4], own.locations[k], **options), rtol=1e-9)
        assert 0 < own.locations[k, 0] < incomes[k::4].min()


def test_groups_share_the_sample_size_by_weight(rng):
    x, counts, labels = rng.normal(size=60), rng.integers(1, 9, 60), np.arange(60) % 2
    found = gpukde.evaluate_groups(x, labels, [0], weights=counts, sample_size=counts.sum())
    repeated = gpukde.evaluate_groups(x.repeat(counts), labels.repeat(counts), [0])
    assert_allclose(found.bandwidths, repeated.bandwidths)


def test_a_series_of_widths_is_matched_by_its_labels(rng):
    frame = pd.DataFrame(rng.random((9, 2)), columns=["a", "b"])
    assert KDE(frame, pd.Series({"b": 1.0, "a": 2.0})).bandwidth.std.tolist() == [2, 1]
    assert KDE(frame, pd.Series([1.0, 2.0])).bandwidth.std.tolist() == [1, 2]
    with pytest.raises(ValueError, match="all the columns at once"):
        KDE(frame, {"a": "scott", "b": 1})
