"""Compact kernels in 2-D and 3-D, where strips stand in for most pairs."""

import numpy as np
import pytest

import gpukde
from gpukde.engine import run, tuning
from gpukde.engine.lattice.spline import taps
from gpukde.engine.planner import choice, strip_costs
from gpukde.engine.sweeps import polynomials, remainders, strips
from gpukde.model import kernels
from tests import shapes
from tests.mixture import Mixture, constants
from tests.reference import grid_rows

KERNELS = ["uniform", "epanechnikov", "biweight", "triweight"]
FITTED = ["cosine", "raised-cosine", "tricube", "triangular"]


@pytest.fixture
def left(monkeypatch):
    """Takes strips wherever they can serve, and records the share of the locations that they leave each time."""
    shares = []

    def add_strips(job, method, point_set, targets, *rest):
        failures = strips.add_strips(job, method, point_set, targets, *rest)
        shares.append(len(failures) / targets.size)
        return failures

    def cost(*call):
        return (found := strip_costs.strip_cost(*call)) and found._replace(total=0)

    monkeypatch.setattr(tuning, "PROBE_LATENCIES", 0)
    monkeypatch.setattr(tuning, "LEAST_CULLED", 1000)
    monkeypatch.setattr(tuning, "CULLING_TERM", 1e-9)
    monkeypatch.setattr(tuning, "TINY_WORK", 0)
    monkeypatch.setattr("gpukde.engine.accuracy.SMALL_JOB", 0)
    monkeypatch.setattr(choice, "strip_cost", cost)
    monkeypatch.setattr(run, "add_strips", add_strips)
    return shares


def check(case, at, kernel, backend="cpu", rtol=1e-5, every=1, **options):
    values = gpukde.evaluate(
        case.points, at, case.bw, weights=case.weights, kernel=kernel, rtol=rtol, backend=backend, **options
    )
    rows = grid_rows(at) if isinstance(at, gpukde.Grid) else at
    mixture = Mixture(case.points, case.bw, kernel, case.weights, **options)
    mixture.at(rows[::every]).check(values.ravel()[::every], rtol)


@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel(backend, left, rng, kernel, d):
    case = shapes.padded(rng.normal(size=(3001, d)), 0.8)._replace(weights=rng.uniform(0.1, 1, 3001))
    # Locations that lie close together, so that they reach whole strips.
    at = np.vstack([shapes.locations(rng, case, 60), 0.5 + 0.1 * rng.normal(size=(139, d))])
    for rtol in (1e-5, 1e-8):
        check(case, at, kernel, backend, rtol, every=2)
    assert len(left) == 2
    assert max(left) < 0.1


@pytest.mark.parametrize(
    ("kernel", "d", "rtol"),
    [
        *((kernel, d, 1e-5) for kernel in FITTED[:2] for d in (2, 3)),
        ("raised-cosine", 2, 1e-8),
        ("tricube", 2, 1e-5),
        ("triangular", 2, 2e-4),
    ],
)
def test_kernels_that_are_no_polynomials(backend, left, rng, kernel, d, rtol):
    case = shapes.padded(rng.normal(size=(3001, d)), 0.8)._replace(weights=rng.uniform(0.1, 1, 3001))
    at = np.vstack([shapes.locations(rng, case, 20), case.points[:20], 0.5 + 0.1 * rng.normal(size=(139, d))])
    check(case, at, kernel, backend, rtol, every=2)
    assert len(left) == 1
    assert left[0] < 0.15


@pytest.mark.parametrize("rtol", [1e-2, 1e-5, 1e-8])
@pytest.mark.parametrize("power", [1, 2])
def test_a_cosine_and_its_slope_are_within_the_stated_error(power, rtol):
    fit, r = polynomials.fit(kernels.KERNELS[FITTED[power - 1]], rtol), np.linspace(0.001, 0.999, 999)
    series, cosines = fit.gain * np.polynomial.Polynomial(fit.coefficients), np.cos(np.pi / 2 * r)
    slopes = power * cosines ** (power - 1) * np.sin(np.pi / 2 * r) * np.pi / 4 / r
    np.testing.assert_allclose(
        [series(1 - r * r), series.deriv()(1 - r * r)], [cosines**power, slopes], fit.error + 1e-12
    )
    assert fit.error < rtol / 3
    assert min(fit.series) > 0


def tables_at(tables, x, y):
    """What spreading a point at each x, convolving and gathering make of each table at its y."""
    first, second = (np.polyval(taps(4), z[..., None] % 1 - 0.5) for z in (x, y))
    offsets = np.floor(y)[..., None, None] + np.arange(4) - np.arange(4)[:, None]
    rows, columns = (offsets + len(tables[0]) // 2 + 1).clip(0, len(tables[0]) + 1).astype(int).reshape(2, -1, 16)
    across, along = (first[..., None] * second[..., None, :]).reshape(2, -1, 16)
    entries = np.pad(tables, [(0, 0), (1, 1), (1, 1)])[:, rows[:, :, None], columns[:, None]]
    return np.einsum("tnij,ni,nj->tn", entries, across, along)


@pytest.mark.parametrize("fineness", [*remainders.FINENESSES[:3], 40, 104])
@pytest.mark.parametrize(("kernel", "direction"), [("triangular", None), ("tricube", None), ("tricube", (0.6, -0.8))])
def test_a_remainder_is_within_its_bound_wherever_a_point_lies(rng, kernel, direction, fineness):
    profile, x, n = kernels.KERNELS[kernel], rng.random((2, 3000)), 1000
    near_cusp, near_rim = rng.exponential(2, n) * (rng.random(n) < 0.8), np.abs(fineness + rng.normal(0, 4, n))
    r = np.concatenate([near_cusp, near_rim, rng.uniform(0, 1.6 * fineness, n)])
    angles = rng.uniform(0, 2 * np.pi, 3 * n) * rng.choice([1, 0.01], 3 * n)
    gaps = r * [np.cos(angles), np.sin(angles)]
    tolerance = 1e-3 if fineness >= 32 else 0.0
    values, uppers = tables_at(remainders.tables(profile, fineness, direction, tolerance), x, x + gaps)
    r = np.minimum(r / fineness, 1)
    v = 1 - r * r
    if direction:
        along = -(direction @ gaps) / fineness
        slopes = r * (1 - r**3) ** 2 * along * 4 / 9
        assert (np.abs(values + v * v * along - slopes) <= uppers + tolerance * np.abs(slopes)).all()
    else:
        wanted = 2 * (1 - r) - v - v**2 / 4 - v**3 / 8 if kernel == "triangular" else (1 - r**3) ** 3 * 8 / 27 - v**3
        assert (np.abs(values - wanted) <= uppers - values).all()


@pytest.mark.parametrize("shape", [*shapes.SHAPES, *map(shapes.Generated, range(6))])
def test_awkward_data_with_kernels_that_are_no_polynomials(left, rng, shape):
    case, kernel = shape(rng, 3000, 2), FITTED[len(shape.__name__) % 4]
    at = np.vstack([case.points[:40], shapes.locations(rng, case, 40)])
    check(case, at, kernel, rtol=1e-5 if "cos" in kernel else 1e-2)
    assert left or shape is shapes.narrow, "only its lattice is too large"


@pytest.mark.parametrize("shape", [*shapes.SHAPES, *map(shapes.Generated, range(6))])
def test_awkward_data(left, rng, shape):
    case, kernel = shape(rng, 3000, 2), KERNELS[len(shape.__name__) % 4]
    check(case, gpukde.Grid(*np.linspace(*case.box, 40).T), kernel, every=23)
    check(case, case.points, kernel, every=41)
    assert left


def test_points_beyond_the_window(backend, left, monkeypatch, rng):
    monkeypatch.setattr(strip_costs, "_MOST_BLOCKS", 50)
    case = shapes.padded(rng.normal(size=(3000, 2)), 0.25)
    check(case, shapes.locations(rng, case, 150), "epanechnikov", backend)
    assert 0.1 < left[0] < 0.9


@pytest.mark.parametrize(("kernel", "rtol"), [("tricube", 1e-3), ("triangular", 1e-2)])
def test_points_beyond_the_lattice_of_a_remainder(backend, left, monkeypatch, rng, kernel, rtol):
    monkeypatch.setattr(strip_costs, "_BEYOND", [200])
    case = shapes.padded(rng.uniform(-5, 5, (3000, 2)), 0.25)
    check(case, rng.uniform(-6, 6, (200, 2)), kernel, backend, rtol)
    assert 0.1 < left[0] < 0.7


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_heavy_cluster_at_the_rim_costs_no_accuracy(backend, left, rng, kernel):
    points = np.vstack([rng.normal(0, 1e-7, (300, 2)), rng.uniform(-3, 3, (30, 2))])
    weights = np.where(np.arange(len(points)) < 300, 1e20, 1)
    radii, angles = 1 + np.outer([-1, 1], np.logspace(-7, 0, 30)).ravel(), rng.uniform(0, 7, 60)
    at = np.column_stack([np.cos(angles), np.sin(angles)]) * radii[:, None]
    check(shapes.Case(points, constants(kernel, 2)[0], None, weights), at, kernel, backend)
    assert left


def test_walls_signs_chunks_and_leaving_one_out(left, monkeypatch, rng):
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 700)
    monkeypatch.setattr(tuning, "BATCH_ROWS", 900)
    case = shapes.Case(rng.random((2000, 2)), 0.1, None, rng.normal(1, 1, 2000))
    check(case, case.points, "biweight", every=40, bounds=[(0, 1), None], period=[None, 1])
    left.clear()
    points = np.vstack([[9, 9], case.points])
    values = gpukde.KDE(points, 0.1, kernel="epanechnikov", backend="cpu").leave_one_out()
    Mixture(points, 0.1, "epanechnikov").at(points[::40], own=np.arange(0, 2001, 40)).check(values[::40])
    assert values[0] == 0
    assert 0 < max(left) < 0.01


@pytest.mark.parametrize("kernel", FITTED)
def test_walls_and_leaving_out_with_kernels_that_are_no_polynomials(left, rng, kernel):
    points, rows = np.vstack([[1.99, 0.01], rng.random((1200, 2))]), np.arange(0, 1201, 15)
    options = {"weights": rng.lognormal(0, 1, 1201), "bounds": [(0, 2), None], "period": [None, 1]}
    values = gpukde.KDE(points, 0.1, kernel=kernel, rtol=1e-3, backend="cpu", **options).leave_one_out()
    Mixture(points, 0.1, kernel, cells=1, **options).at(points[rows], own=rows).check(values[rows], 1e-3)
    assert values[0] == 0
    assert left[0] < 0.5


@pytest.mark.parametrize("kernel", KERNELS)
def test_leaving_out_a_point_and_its_images(backend, left, rng, kernel):
    # The first is alone in its corner, with its own images in reach.
    points, rows = np.vstack([[1.99, 0.01], rng.random((1200, 2))]), np.arange(0, 1201, 15)
    options = {"weights": rng.lognormal(0, 3, 1201), "bounds": [(0, 2), None], "period": [None, 1]}
    values = gpukde.KDE(points, 0.1, kernel=kernel, backend=backend, **options).leave_one_out()
    Mixture(points, 0.1, kernel, cells=1, **options).at(points[rows], own=rows).check(values[rows])
    assert values[0] == 0
    assert len(left) > 3
    assert max(left[:3]) < 0.01


def test_locations_that_are_not_finite(backend, left, rng):
    at = [[np.nan, 0], [0, np.inf], [1e308, -1e308], [0, 0]]
    values = gpukde.evaluate(rng.normal(size=(500, 2)), at, 0.5, kernel="biweight", backend=backend)
    np.testing.assert_array_equal(values[:3], [np.nan, 0, 0])
    assert values[3] > 0
    assert left == [0]


def check_gradient(case, at, kernel, backend="cpu", rtol=1e-5, logs=(False, True), **options):
    kde = gpukde.KDE(case.points, case.bw, weights=case.weights, kernel=kernel, rtol=rtol, backend=backend, **options)
    judge = Mixture(case.points, case.bw, kernel, case.weights, cells=1, **options).at(at, slopes=True)
    for log in logs:
        judge.check_gradient(kde.gradient(at, log), rtol, log=log)


@pytest.mark.parametrize("bw", [0.8, [[1, -0.4], [-0.4, 0.5]], [0.7, 0.9, 1.1]])
@pytest.mark.parametrize("kernel", KERNELS)
def test_gradients(backend, left, rng, kernel, bw):
    d = len(bw) if np.ndim(bw) else 2
    case = shapes.Case(rng.normal(size=(2001, d)), np.array(bw), None, rng.uniform(0.1, 1, 2001))
    at = np.vstack([rng.normal(0, 2, (30, d)), 0.5 + 0.1 * rng.normal(size=(69, d))])
    check_gradient(case, at, kernel, backend, logs=[False])
    check_gradient(case, at, kernel, backend, 1e-7, logs=[True])
    assert len(left) == 2
    assert max(left) < 0.1


@pytest.mark.parametrize("kernel", FITTED[:3])
def test_gradients_of_kernels_that_are_no_polynomials(backend, left, rng, kernel):
    case = shapes.Case(rng.normal(size=(2001, 2)), np.array([[1, -0.4], [-0.4, 0.5]]), None, rng.uniform(0.1, 1, 2001))
    at = np.vstack([rng.normal(0, 2, (10, 2)), case.points[:10], 0.5 + 0.1 * rng.normal(size=(69, 2))])
    check_gradient(case, at, kernel, backend, 1e-5 if "cos" in kernel else 3e-4)
    assert len(left) == 2
    assert max(left) < 0.2


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_gradients_of_awkward_data(left, rng, shape):
    case, kernel = shape(rng, 2000, 2), KERNELS[1 + len(shape.__name__) % 3]
    check_gradient(case, np.vstack([case.points[:100], shapes.locations(rng, case, 50)]), kernel, logs=[False])
    assert left


def test_gradients_with_walls_and_across_a_line(backend, left, rng):
    case = shapes.Case(rng.random((900, 2)), 0.1, None, None)
    check_gradient(case, case.points[:64], "biweight", backend, bounds=[(0, 1), None], period=[None, 1])
    at = np.column_stack([np.full(40, 0.5), np.logspace(-12, -1, 40)])
    check_gradient(case._replace(points=case.points * [1, 0]), at, "epanechnikov", backend)
    assert 0.2 < left[-1] < 0.9


def test_large_jobs_take_strips_by_themselves(rng):
    case = shapes.clusters(rng, 300_000, 2)
    plan = gpukde.explain(case.points, case.points, case.bw, kernel="quartic", backend="cpu")
    assert plan.method == "pruned"
    assert "Strips:" in str(plan)
