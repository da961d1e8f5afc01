"""Gaussians with a width for each point, summed through nodes."""

import numpy as np
import pytest

import gpukde
from gpukde.engine import tuning
from gpukde.engine.planner import routes
from gpukde.queries import density
from tests import shapes
from tests.mixture import Mixture
from tests.reference import grid_rows
from tests.test_members import factors_for, prepared


@pytest.fixture(autouse=True)
def classes(monkeypatch):
    """Prices nodes so that small jobs use them, and records how many points each job sent through them."""
    recorded, by_classes = [], density.by_classes

    def spy(model, request, classes, out):
        recorded.append(sum(len(rows) for rows, _ in classes.members))
        by_classes(model, request, classes, out)

    monkeypatch.setattr(tuning, "COARSE_PAIRS", 0)
    monkeypatch.setattr(tuning, "CLASS_NODES", 2e5)
    monkeypatch.setattr(routes, "class_cost", lambda d, rows, m, speed: -1e12)
    monkeypatch.setattr(density, "by_classes", spy)
    return recorded


def check(case, at, factors, rtol=1e-5, **options):
    shape = {"weights": case.weights, "bw_factors": factors, "normalize": options.pop("normalize", True)}
    judge = Mixture(case.points, case.bw, **shape).at(grid_rows(at) if isinstance(at, gpukde.Grid) else at)
    for log in (False, True):
        judge.check(gpukde.evaluate(case.points, at, case.bw, log=log, rtol=rtol, **shape, **options), rtol, log=log)


@pytest.mark.parametrize("rtol", [1e-1, 1e-5, 1e-9])
@pytest.mark.parametrize("d", [1, 2])
def test_tolerances_into_the_tails(classes, rng, d, rtol):
    case, _ = prepared(shapes.clusters, d)
    at = case.points[:700] * np.geomspace(1, 30, 700)[:, None]
    check(case, at, rng.uniform(1, 5, len(case.points)), rtol)
    assert classes == [len(case.points)] * 2


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("shape", [shape for shape in shapes.SHAPES if shape is not shapes.signed_weights])
def test_awkward_data(shape, d):
    case, at = prepared(shape, d)
    check(case, np.vstack([at, case.points[:300]]), factors_for(case))


def test_a_tilted_kernel_in_3d_on_a_grid(classes, rng):
    case = shapes.Case(rng.normal(size=(1500, 3)), np.array([[2, 1, 0], [1, 2, -1], [0, -1, 3]]) / 2, None, None)
    check(case, gpukde.Grid(*[np.linspace(-9, 9, 10)] * 3), rng.uniform(1, 2, 1500), normalize=False)
    assert classes == [1500] * 2


@pytest.mark.parametrize("bw", [0.02, 0.3])
@pytest.mark.parametrize(
    "domain",
    [
        {"bounds": [(5, 6), (5, None)]},
        {"bounds": [(-1e3, 6), None]},
        {"period": [1, None], "bounds": [None, (5, 6)]},
        {"period": [1, 1.5]},
    ],
)
def test_walls_and_periods(classes, rng, domain, bw):
    points, factors = 5 + rng.random((600, 2)) ** 2, rng.uniform(0.5, 1.5, 600)
    at = np.vstack([points[:20], rng.uniform(4.8, 6.2, (30, 2)), [[5, 5], [6, 6], [np.nextafter(6, 7), 5.5]]])
    kde = gpukde.KDE(points, bw, bw_factors=factors, **domain)
    mixture = Mixture(points, bw, bw_factors=factors, cells=4 if bw > 0.1 else 1, **domain)
    mixture.at(at).check(kde.pdf(at))
    assert np.isnan(kde.pdf([[np.nan, 5.5], [5.5, 5.5]])).tolist() == [True, False]
    assert classes == [600] * 2


def test_every_back_end_in_batches(backend, classes, monkeypatch, rng):
    monkeypatch.setattr(tuning, "BATCH_ROWS", 100)
    case, at = prepared(shapes.wild_weights, 1)
    check(case, at, factors_for(case), backend=backend)
    assert classes


@pytest.mark.parametrize("scale", [1e-90, 1e90])
def test_extreme_factors_missing_rows_and_far_locations(classes, rng, scale):
    points, factors = rng.normal(size=900), rng.uniform(1, 3, 900) * scale
    at, weights = np.append(rng.normal(size=50), [np.nan, np.inf, -1e308]), np.where(np.arange(900) < 9, 0, 2.0)
    options = {"bw_factors": np.append(factors, 9 * scale), "weights": np.append(weights, 1), "nan_policy": "omit"}
    values = gpukde.evaluate(np.append(points, np.nan), at, 0.1 / scale, **options)
    Mixture(points[9:], 0.1, bw_factors=factors[9:] / scale).at(at[:50]).check(values[:50])
    np.testing.assert_array_equal(values[50:], [np.nan, 0, 0])
    assert classes == [891]


@pytest.mark.parametrize("options", [{"method": "pruned"}, {"kernel": "biweight"}, {"rtol": 1e-12}])
def test_what_keeps_to_pairs(options):
    case, at = prepared(shapes.clusters, 1)
    plans = [gpukde.explain(case.points, at, case.bw, bw_factors=factors_for(case), **own) for own in ({}, options)]
    assert [plan.method == "lattice" for plan in plans] == [True, False]
    assert ["regular nodes" in str(plan) for plan in plans] == [True, False]
