"""The options, `KDE`, `Grid` and `explain`."""

import doctest
import inspect
import pickle

import numpy as np
import pytest

import gpukde
from gpukde.backend import registry
from tests.reference import Reference, grid_rows

pytestmark = pytest.mark.usefixtures("fast_loops")


@pytest.fixture
def points(rng):
    return rng.normal(size=(500, 2)) * [1, 3]


@pytest.mark.parametrize("name", sorted({*gpukde.__all__, *gpukde._ON_USE}))
def test_docstring_examples(name):
    runner, public = doctest.DocTestRunner(), getattr(gpukde, name)
    for examples in doctest.DocTestFinder().find(public, name, module=False, globs={name: public}):
        runner.run(examples)
    assert runner.tries
    assert not runner.failures


def test_the_signatures_agree():
    evaluate = dict(inspect.signature(gpukde.evaluate).parameters)
    assert dict(inspect.signature(gpukde.explain).parameters) == evaluate
    grouped = dict(inspect.signature(gpukde.evaluate_groups).parameters)
    assert all(grouped[name] == parameter for name, parameter in evaluate.items() if name != "grid")
    own = {name: parameter for name, parameter in evaluate.items() if name not in ("grid", "log", "out")}
    assert dict(inspect.signature(gpukde.KDE).parameters) == own


@pytest.mark.parametrize("bw", [0.5, [0.5, 2], [[0.25, 0.4], [0.4, 4]], [[0.25, 0], [0, 4]]])
def test_forms_of_bw_and_adjust(points, bw):
    Reference(points, points[:9], bw).check(gpukde.evaluate(points, points[:9], bw), 1e-12)
    wider = np.multiply(bw, 9 if np.ndim(bw) == 2 else 3)
    kde = gpukde.KDE(points, bw, adjust=3)
    Reference(points, points[:9], wider).check(kde.pdf(points[:9]), 1e-12)
    np.testing.assert_allclose(np.diag(kde.bandwidth.covariance), kde.bandwidth.std**2)
    np.testing.assert_array_equal(gpukde.evaluate(points, points[:9], kde.bandwidth), kde.pdf(points[:9]))


def test_a_one_by_one_matrix_is_a_variance():
    assert gpukde.KDE([0], [[4]]).bandwidth.std == [2]
    assert gpukde.KDE([0], [4]).bandwidth.std == [4]


@pytest.mark.parametrize("rule", ["scott", "silverman"])
def test_rules_follow_units_origin_and_column_order(points, rule):
    covariance = gpukde.KDE(points, rule).bandwidth.covariance
    moved = gpukde.KDE(points[:, ::-1] * 1000 + 1e6, rule, adjust=0.5).bandwidth.covariance
    np.testing.assert_allclose(moved, covariance[::-1, ::-1] * 500**2, rtol=1e-9)


def test_rules_ignore_rows_that_do_not_count(points):
    extra, weights = np.vstack([points, [np.nan, 0], [1e300, 1e300]]), np.append(np.ones(501), 0)
    kde = gpukde.KDE(extra, weights=weights, nan_policy="omit")
    np.testing.assert_allclose(kde.bandwidth.covariance, gpukde.KDE(points).bandwidth.covariance, rtol=1e-12)


def test_without_normalize(backend, points):
    options = {"normalize": False, "backend": backend}
    for weights in (None, -np.arange(500.0)):
        values = gpukde.evaluate(points, points[:9], 1, weights=weights, **options)
        Reference(points, points[:9], 1, weights, normalize=False).check(values, 1e-12)
    assert gpukde.evaluate(np.empty((0, 2)), points[:2], 1, **options).tolist() == [0, 0]
    assert gpukde.evaluate([1, 2], 0, 1, weights=[0, 0], log=True, **options) == -np.inf


@pytest.mark.parametrize("n", [20, 6000])
def test_locations_that_are_not_finite(backend, rng, n):
    points, at = rng.normal(size=(n, 2)), rng.normal(size=(400, 2))
    at[:5] = [np.nan, 0], [np.inf, 0], [-np.inf, np.nan], [np.inf, -np.inf], [1.7e308, -1.7e308]
    kde = gpukde.KDE(points, adjust=0.5, backend=backend)
    values, logs = kde.pdf(at), kde.logpdf(at)
    np.testing.assert_array_equal(values[:5], [np.nan, 0, np.nan, 0, 0])
    np.testing.assert_array_equal(logs[:4], [np.nan, -np.inf, np.nan, -np.inf])
    assert logs[4] < -1e300
    np.testing.assert_array_equal(kde.pdf(gpukde.Grid([np.nan, np.inf], at[:, 1]))[:, 9], [np.nan, 0])
    Reference(points, at[5:], kde.bandwidth.covariance).check(values[5:])


def test_a_kde_keeps_its_own_points_and_can_be_pickled(backend, rng):
    points, weights, at = rng.normal(size=(5000, 2)), rng.random(5000), rng.normal(size=(300, 2))
    reference = Reference(points, at, 0.3, weights)
    kde = gpukde.KDE(points, 0.3, weights=weights, backend=backend)
    points[:], weights[:] = 0, 1
    kde.bandwidth.std[:] = 9
    reference.check(kde.pdf(at))
    stored = pickle.dumps(kde)
    assert len(stored) < 1.1 * (points.nbytes + weights.nbytes)
    reference.check(pickle.loads(stored).logpdf(at), log=True)


def test_a_grid_in_any_order_and_spacing(backend, points):
    grid = gpukde.Grid([3, -1, 0.5], np.geomspace(9, 0.1, 4))
    values = gpukde.evaluate(points, grid, 0.5, backend=backend)
    assert values.shape == grid.shape == (3, 4)
    Reference(points, grid_rows(grid), 0.5).check(values, 1e-12)


def test_a_covering_grid(points):
    kde = gpukde.KDE(points)
    for grid in (kde.grid(), kde.grid(90), kde.grid((80, 100)), kde.grid(step=[0.1, 0.25])):
        steps = [axis[1] - axis[0] for axis in grid.axes]
        assert kde.pdf(grid).sum() * np.prod(steps) == pytest.approx(1, abs=1e-4)
    assert steps == pytest.approx([0.1, 0.25])
    assert kde.grid((80, 100)).shape == (80, 100)


def test_explain(backend, rng):
    points = rng.normal(size=(20_000, 2))
    plan = gpukde.explain(points, points, 0.1, method="direct", backend=backend)
    assert (plan.backend, plan.method, plan.precision) == (backend, "direct", "float32")
    assert points.nbytes < plan.memory < 40 * points.nbytes
    assert all(word in str(plan) for word in (backend, "direct", "float32", "20,000"))


def test_the_environment_sets_defaults(monkeypatch):
    monkeypatch.setenv("GPUKDE_BACKEND", "cpu")
    assert gpukde.explain([0], [0], 1).backend == "cpu"
    monkeypatch.setenv("GPUKDE_BACKEND", "tpu")
    with pytest.raises(ValueError, match="GPUKDE_BACKEND must be one of"):
        gpukde.evaluate([0], [0], 1)
    assert gpukde.explain([0], [0], 1, backend="cpu").backend == "cpu"
    monkeypatch.setenv("OMP_NUM_THREADS", "1,4")
    assert registry.default_threads() == 1


def test_backends_says_why_not():
    found = gpukde.backends()
    assert list(found) == ["cupy", "numba-cuda", "cpu"]
    assert found["cpu"].available
    for name, status in found.items():
        if not status:
            assert name in status.detail
            with pytest.raises(gpukde.BackendError):
                gpukde.evaluate([0], [0], 1, backend=name)


def test_a_small_estimate_keeps_its_bits_when_pickled(rng):
    kde, at = gpukde.KDE(rng.normal(size=(50, 2))), rng.normal(size=(40, 2))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kde)).pdf(at), kde.pdf(at))


def test_names_that_load_on_use_are_listed():
    assert {*gpukde.__all__, "plot", "KDEClassifier"} <= set(dir(gpukde))
