"""Gaussians with a width for each point, summed through nodes."""

import numpy as np
import pytest
from scipy.special import ndtr

import gpukde
from gpukde.engine import tuning
from gpukde.engine.planner import routes
from gpukde.queries import cdf, detours, gradient, leave_one_out
from tests import shapes
from tests.mixture import Mixture
from tests.reference import grid_rows
from tests.test_gpu import Arrays
from tests.test_members import check_members, factors_for, prepared
from tests.test_residency import assert_close, both, untidy


@pytest.fixture(autouse=True)
def classes(monkeypatch):
    """Prices nodes so that small jobs use them, and records how many points each job sent through them."""
    recorded, by_classes = [], detours.by_classes

    def spy(model, request, classes, out):
        recorded.append(sum(len(rows) for rows, _ in classes.members))
        by_classes(model, request, classes, out)

    monkeypatch.setattr(tuning, "COARSE_PAIRS", 0)
    monkeypatch.setattr(tuning, "CLASS_NODES", 2e5)
    monkeypatch.setattr(routes, "class_cost", lambda d, rows, m, speed: -1e12)
    monkeypatch.setattr(detours, "by_classes", spy)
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


@pytest.fixture
def left(monkeypatch):
    """Records the share of the locations that classes leave to pairs in each gradient, and None for leaving one out."""
    shares, slopes, others = [], gradient.slopes_by_classes, leave_one_out.others_by_classes

    def spy(model, request, *rest):
        rows = slopes(model, request, *rest)
        shares.append(len(rows) / request.locations.n)
        return rows

    monkeypatch.setattr(gradient, "slopes_by_classes", spy)
    monkeypatch.setattr(leave_one_out, "others_by_classes", lambda *call: shares.append(None) or others(*call))
    return shares


@pytest.mark.parametrize(
    ("bw", "options"),
    [
        ([0.1], {}),
        ([0.1], {"period": [1]}),
        ([0.1, 0.2], {"bounds": [(0, 1), (0, None)]}),
        ([[0.02, -0.015], [-0.015, 0.02]], {}),
    ],
)
def test_gradients_and_leaving_one_out(backend, left, monkeypatch, rng, bw, options):
    monkeypatch.setattr(tuning, "BATCH_ROWS", 400)
    points, bw = rng.random((500, len(bw))), np.array(bw)
    if backend != "cpu" and len(bw) > 1:
        pytest.skip("the nodes of two dimensions are too many for the emulator")
    case, at = shapes.Case(points, bw, None, rng.uniform(0, 2, 500)), np.vstack([points[:90], points[:10] * 2.5])
    check_members(case, at, backend, "gradient others", bw_factors=rng.uniform(0.5, 1.5, 500), **options)
    assert left[1::2] == [None] * 2
    assert max(left[::2]) < 0.2


@pytest.mark.parametrize("shape", [shape for shape in shapes.SHAPES if shape is not shapes.signed_weights])
def test_gradients_and_leaving_one_out_of_awkward_data(shape):
    case, at = prepared(shape, 1)
    check_members(case, np.vstack([at, case.points[:99]]), "cpu", "gradient others", bw_factors=factors_for(case))


def test_slopes_across_a_line_of_points_keep_their_digits(left, rng):
    points, factors = np.column_stack([rng.random(800), np.zeros(800)]), rng.uniform(1, 2, 800)
    at = np.column_stack([np.full(40, 0.5), np.logspace(-12, -1, 40)])
    slopes = gpukde.KDE(points, 0.05, bw_factors=factors).gradient(at)
    Mixture(points, 0.05, bw_factors=factors).at(at, True).check_gradient(slopes)
    assert 0.5 < left[0] < 1


def test_leaving_one_out_beside_missing_and_lonely_rows(left, rng):
    points, factors = np.append([np.nan, 0.0, 30.0], rng.normal(size=600)), rng.uniform(1, 2, 603)
    weights, rows = np.append([1, 0, 1], rng.uniform(1, 2, 600)), np.arange(602)
    logs = gpukde.KDE(points, 0.2, bw_factors=factors, weights=weights, nan_policy="omit").leave_one_out(log=True)
    Mixture(points[1:], 0.2, weights=weights[1:], bw_factors=factors[1:]).at(points[1:], own=rows).check(
        logs[1:], log=True
    )
    assert np.isnan(logs[0])
    assert left == [None]


def test_widths_far_apart_get_a_table_each_or_pairs(monkeypatch, rng):
    calls, call = set(), cdf.CumulativeTable.__call__
    monkeypatch.setattr(cdf.CumulativeTable, "__call__", lambda table, x: calls.add(table) or call(table, x))
    factors = rng.choice([1e-5, 1, 40], 600) * rng.uniform(1, 1.5, 600)
    points, at = rng.normal(size=(600, 2)) * factors[:, None].clip(1), rng.normal(0, 3, (50, 2))
    monkeypatch.setattr(tuning, "MASS_NODES", 1e5)
    monkeypatch.setattr(routes, "masses_cost", lambda *job: np.inf)
    values = gpukde.KDE(points, 0.3, bw_factors=factors).cdf(at)
    exact = ndtr((at[:, None] - points) / (0.3 * factors[:, None])).prod(axis=2).mean(axis=1)
    np.testing.assert_allclose(values, exact, rtol=0, atol=1e-5)
    assert len(calls) == 2


def test_the_outermost_points_are_left_out_of_a_table(backend, monkeypatch, rng):
    sizes, build = [], cdf.CumulativeTable._build
    monkeypatch.setattr(cdf.CumulativeTable, "_build", lambda table: sizes.append(len(table._x)) or build(table))
    monkeypatch.setattr(routes, "most_table_nodes", lambda *job: 500)
    points, at = rng.standard_cauchy(1000), rng.normal(0, 9, 50)
    values = gpukde.KDE(points, 0.3, method="lattice", backend=backend).cdf(at)
    np.testing.assert_allclose(values, ndtr((at[:, None] - points) / 0.3).mean(axis=1), rtol=0, atol=1e-5)
    assert 700 < sizes[0] < 1000


@pytest.mark.parametrize("options", [{"bounds": (-4, 4)}, {"kernel": "biweight", "bw_factors": None}])
def test_members_of_data_on_a_gpu(gpu, left, monkeypatch, rng, options):
    monkeypatch.setattr(routes, "masses_cost", lambda *job: np.inf)
    (points, weights), arrays = untidy(rng, 300, 1), Arrays(gpu)
    options = {"bw_factors": rng.uniform(1, 3, 300), "weights": weights, **options}
    device, host = both(gpu, arrays, points, 0.2, **{name: own for name, own in options.items() if own is not None})
    assert_close(arrays.get(device.gradient(arrays.put(points), log=True)), host.gradient(points, log=True), atol=1e-4)
    assert_close(arrays.get(device.leave_one_out()), host.leave_one_out())
    assert_close(arrays.get(device.cdf(arrays.put(points))), host.cdf(points), atol=2e-5)
    assert len(left) == (0 if "kernel" in options else 4)


def test_members_on_a_sphere(left, rng):
    points, factors = rng.normal([10, 50], 3, (500, 2)), rng.uniform(1, 1.5, 500)
    fast, direct = (gpukde.KDE(points, 300, bw_factors=factors, sphere=6371, method=way) for way in ("auto", "direct"))
    assert_close(fast.leave_one_out(), direct.leave_one_out())
    slopes = direct.gradient(points[:50])
    assert_close(fast.gradient(points[:50]), slopes, atol=1e-5 * abs(slopes).max())
    assert len(left) == 2
