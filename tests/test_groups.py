"""`evaluate_groups` gives what one call for each group gives."""

import numpy as np
import pandas as pd
import pytest

import gpukde
from gpukde.api.by_group import Grouping
from gpukde.engine import tuning
from tests.mixture import KERNELS


def grouped(rng, d, count=12):
    labels = rng.permutation(np.repeat(np.arange(count) * 3 - 5, rng.integers(8, 150, count)))
    units, offsets = 10.0 ** (labels % 4 - 2), labels % 2 * 1.7e9
    return rng.standard_t(4, (len(labels), d)) @ (np.eye(d) + 0.3) * units[:, None] + offsets[:, None], labels


def assert_like_a_loop(result, points, labels, bw, grid=None, tolerance=1e-9, **options):
    assert result.labels.tolist() == sorted(set(labels.tolist()))
    for k, label in enumerate(result.labels):
        rows = labels == label
        own = {name: value[rows] if isinstance(value, np.ndarray) else value for name, value in options.items()}
        log = own.pop("log", False)
        kde = gpukde.KDE(points[rows], bw, **own)
        np.testing.assert_allclose(result.covariances[k], kde.bandwidth.covariance, rtol=1e-9)
        np.testing.assert_allclose(result.bandwidths[k], kde.bandwidth.std, rtol=1e-9)
        if grid is None:
            np.testing.assert_allclose(
                result.locations[k], kde.grid(result.density.shape[1]).axes[0], rtol=1e-12, atol=1e-9
            )
        at = result.locations[k] if grid is None else grid
        expected = kde.logpdf(at) if log else kde.pdf(at)
        np.testing.assert_allclose(result.density[k], expected, rtol=tolerance, atol=tolerance * log + 1e-25)


@pytest.fixture
def one_job(monkeypatch):
    monkeypatch.setattr(Grouping, "model", lambda *_: pytest.fail("a group was done by itself"))


@pytest.mark.usefixtures("one_job")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("d", "bw"), [(1, "scott"), (1, "nrd0"), (1, "nrd"), (2, "silverman"), (3, [1, 2, 3]), (3, "scott")]
)
def test_rules_of_thumb(backend, monkeypatch, rng, d, bw, weighted):
    monkeypatch.setattr(tuning, "GROUP_BATCH", 500)
    points, labels = grouped(rng, d)
    at, options = points[::9] * (1 + 1e-12), {"weights": rng.random(len(labels)) * 1e200} if weighted else {}
    for log in (False, True):
        result = gpukde.evaluate_groups(points, labels, at, bw, log=log, backend=backend, **options)
        assert_like_a_loop(result, points, labels, bw, at, log=log, **options)
    assert result.counts.tolist() == np.unique(labels, return_counts=True)[1].tolist()


@pytest.mark.usefixtures("one_job")
@pytest.mark.parametrize("kernel", KERNELS)
def test_violins(backend, rng, kernel):
    points, labels = grouped(rng, 1)
    options = {"kernel": kernel, "adjust": 0.7, "normalize": False}
    result = gpukde.evaluate_groups(points[:, 0], labels, size=50, backend=backend, **options)
    # The ends are on the rims of compact kernels, where a rounding decides.
    inner = gpukde.GroupEstimates(**{**vars(result), "density": result.density.copy()})
    for k, label in enumerate(result.labels):
        inner.density[k, [0, -1]] = gpukde.evaluate(points[labels == label], result.locations[k, [0, -1]], **options)
    assert_like_a_loop(inner, points, labels, None, **options)
    assert (result.density[:, [0, -1]].max(axis=1) < 0.1 * result.density.max(axis=1)).all() or kernel == "uniform"


@pytest.mark.usefixtures("one_job")
@pytest.mark.parametrize("rtol", [1e-5, 1e-11])
def test_many_pairs_keep_the_promise(rng, rtol):
    points, labels, at = rng.normal(size=30_000).round(1), rng.integers(3, size=30_000), np.linspace(-9, 9, 301)
    result = gpukde.evaluate_groups(points, labels, at, 0.2, rtol=rtol)
    for k in range(3):
        np.testing.assert_allclose(result.density[k], gpukde.evaluate(points[labels == k], at, 0.2, rtol=0), rtol=rtol)


@pytest.mark.parametrize(
    "options",
    [{"bw": "sj"}, {"bounds": (-1e4, 2e9)}, {"adaptive": "abramson"}, {"adaptive": "balloon"}, {"method": "lattice"}],
)
def test_other_options(rng, options):
    (points, labels), options = grouped(rng, 1, 4), {"bw": None, **options}
    assert_like_a_loop(gpukde.evaluate_groups(points, labels, size=30, **options), points, labels, **options)


def test_large_and_small_groups_with_factors_and_signs(monkeypatch, rng):
    monkeypatch.setattr(tuning, "GROUP_ROWS", 70)
    points, labels = grouped(rng, 2)
    grid, n = gpukde.Grid([0, 0.1, np.nan], [-0.2, 0.3, np.inf, 1]), len(labels)
    for options in ({"weights": rng.normal(2, 1.5, n)}, {"bw_factors": rng.uniform(1, 2, n)}):
        result = gpukde.evaluate_groups(points, labels, grid, [[1, 0.5], [0.5, 1]], **options)
        assert result.locations is grid
        assert_like_a_loop(result, points, labels, [[1, 0.5], [0.5, 1]], grid, **options)


def test_groups_without_an_estimate():
    points, labels = [1, 2, 4, 5, 5, 5, 7, np.nan, 3], ["a"] * 3 + ["=1+1"] * 3 + ["lone", "void", None]
    with pytest.warns(UserWarning, match=r"3 of 4 groups got NaN: '=1\+1', 'lone', 'void'.*constant") as caught:
        result = gpukde.evaluate_groups(points, labels, [2.0], nan_policy="omit")
    assert (len(caught), caught[0].filename) == (1, __file__)
    np.testing.assert_allclose(result.density[:, 0], [np.nan, gpukde.evaluate([1, 2, 4], 2), np.nan, np.nan])
    assert result.counts.tolist() == [3, 3, 1, 0]
    with pytest.raises(ValueError, match="row 7"):
        gpukde.evaluate_groups(points, labels, [2.0])
    with pytest.raises(ValueError, match="groups is missing in row 8"):
        gpukde.evaluate_groups(np.nan_to_num(points), labels, [2.0])


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "b", "a"],
        np.array([7.5, -1, 7.5, -1]),
        np.array([2**60, -(2**60), 2**60, -(2**60)]),
        np.array([127, -128, 127, -128], "i1"),
        np.array([True, False, True, False]),
        pd.Series(["b", "a", "b", "a"], dtype="category"),
        lambda: pytest.importorskip("polars").Series(["b", "a", "b", "a"]),
        pd.Series(pd.to_datetime(["2021", "2020", "2021", "2020"])),
        [(1, "b"), (1, "a"), (1, "b"), (1, "a")],
    ],
)
def test_labels_of_any_kind(labels):
    result = gpukde.evaluate_groups([0, 10, 1, 12], labels() if callable(labels) else labels, [0.5, 11], 1)
    assert result.density.argmax(axis=1).tolist() == [1, 0]


def test_long_numbers_as_labels_beside_a_missing_one():
    labels = pd.Series([2**60, 2**60 + 1, None], dtype="Int64")
    assert gpukde.evaluate_groups([0, 1, 2], labels, [0], 1, nan_policy="omit").labels.tolist() == [2**60, 2**60 + 1]


def test_no_points_and_errors():
    assert gpukde.evaluate_groups([], [], [0, 1]).density.shape == (0, 2)
    for options, message in (({}, "either grid"), ({"size": 1}, "at least 2"), ({"size": 9, "bw": -1}, "bw must be")):
        with pytest.raises(ValueError, match=message):
            gpukde.evaluate_groups([0, 1], [0, 0], **options)
    with pytest.raises(ValueError, match=r"shape \(2,\)"):
        gpukde.evaluate_groups([0, 1], [0], size=9)


@pytest.mark.parametrize("bw", ["scott", "sj"])
def test_groups_whose_weights_are_far_apart(rng, bw):
    points, weights, at = rng.normal(size=40), rng.random(40), np.linspace(-2, 2, 7)
    both = np.append(weights * 1e30, weights * 1e-300)
    found = gpukde.evaluate_groups(np.tile(points, 2), np.repeat([0, 1], 40), at, bw, weights=both).density
    np.testing.assert_allclose(found, [gpukde.evaluate(points, at, bw, weights=weights)] * 2, rtol=1e-9)


def test_groups_at_the_ends_of_float64():
    found = gpukde.evaluate_groups([-1e308, 1e308], ["a", "b"], [1e308], 1e50).density
    np.testing.assert_allclose(found, [[0], [1e-50 / np.sqrt(2 * np.pi)]], rtol=1e-12)


def test_a_group_without_a_range_is_named():
    with pytest.warns(UserWarning, match="'b'.*no points") as caught:
        found = gpukde.evaluate_groups([0, 1, 2], list("aab"), None, 1.0, size=4, weights=[1, 1, 0], normalize=False)
    assert np.isnan(found.density).all(axis=1).tolist() == [False, True]
    assert caught[0].filename == __file__


@pytest.mark.parametrize("options", [{"bounds": [(0, 1), None]}, {"period": 1, "kernel": "biweight"}])
def test_groups_of_one_width_are_columns(backend, monkeypatch, rng, options):
    points, labels, weights, at = rng.random((300, 2)), rng.integers(7, size=300), rng.random(300), rng.random((9, 2))
    alone, model = [], Grouping.model
    monkeypatch.setattr(Grouping, "model", lambda self, group: alone.append(group) or model(self, group))
    monkeypatch.setattr(tuning, "GROUP_COLUMNS", 4)
    weights[labels.tolist().index(3)] = -0.01
    result = gpukde.evaluate_groups(points, labels, at, [0.2, 0.1], weights=weights, backend=backend, **options)
    assert alone == [3]
    assert_like_a_loop(result, points, labels, [0.2, 0.1], at, weights=weights, **options)
