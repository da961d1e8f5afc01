"""The accuracy promise: every value, on every back end, by every method."""

import functools

import numpy as np
import pytest
from scipy.stats import gaussian_kde

import gpukde
from gpukde.engine import tuning
from tests import shapes
from tests.reference import Reference, grid_rows

pytestmark = pytest.mark.usefixtures("fast_loops")
PAIR_METHODS = ["direct", "pruned"]


@functools.cache
def judged(shape, d, n=4500, m=300):
    rng = np.random.default_rng(d)
    case = shape(rng, n, d)
    locations = shapes.locations(rng, case, m)
    return case, locations, Reference(case.points, locations, case.bw, case.weights)


def check_both_scales(reference, points, locations, bw, weights=None, **options):
    tolerances = {name: options[name] for name in ("rtol", "atol") if name in options}
    reference.check(gpukde.evaluate(points, locations, bw, weights=weights, **options), **tolerances)
    if weights is None or (weights >= 0).all():
        logs = gpukde.evaluate(points, locations, bw, weights=weights, log=True, **options)
        reference.check(logs, log=True, **tolerances)


@pytest.mark.parametrize("method", PAIR_METHODS)
@pytest.mark.parametrize("d", [1, 2, 8, 40])
@pytest.mark.parametrize("shape", shapes.SHAPES)
@pytest.mark.sweep
def test_pair_methods(backend, shape, d, method):
    case, locations, reference = judged(shape, d)
    for rtol in (1e-2, 1e-5, 1e-12):
        options = {"rtol": rtol, "method": method, "backend": backend}
        check_both_scales(reference, case.points, locations, case.bw, case.weights, **options)


@pytest.mark.parametrize("method", PAIR_METHODS)
@pytest.mark.parametrize("d", [1, 2, 8, 40])
def test_the_sweep_runs_the_fast_loops(backend, d, method):
    case, locations, _ = judged(shapes.clusters, d)
    for rtol, precision in ((1e-5, "float32"), (1e-12, "float64")):
        plan = gpukde.explain(case.points, locations, case.bw, rtol=rtol, method=method, backend=backend)
        assert f"{precision} tiles" in str(plan)


@pytest.mark.parametrize("method", PAIR_METHODS)
@pytest.mark.parametrize("rtol", [1e-5, 1e-12])
def test_close_pairs_scattered_over_a_billion_bandwidths(backend, rng, method, rtol):
    points = rng.uniform(-1e9, 1e9, (4500, 2))
    locations = points[:300] + rng.normal(size=(300, 2))
    for bw in (0.7, np.array([[0.5, 0.3], [0.3, 0.7]])):
        reference = Reference(points, locations, bw)
        check_both_scales(reference, points, locations, bw, rtol=rtol, method=method, backend=backend)


@pytest.mark.parametrize("method", PAIR_METHODS)
def test_logs_are_finite_however_far_out(backend, rng, method):
    points = rng.normal(size=(4500, 2))
    locations = rng.normal(size=(300, 2)) * np.logspace(0, 140, 300)[:, None]
    reference = Reference(points, locations, 0.2)
    check_both_scales(reference, points, locations, 0.2, method=method, backend=backend)


@pytest.mark.parametrize("unit", [1e-140, 1e140])
@pytest.mark.parametrize("weight", [1e-300, 1e300])
def test_extreme_units_and_weights(backend, unit, weight):
    case, locations, _ = judged(shapes.clusters, 2)
    points, locations, weights = (
        case.points * unit,
        locations * unit,
        weight * np.linspace(1, 9, len(case.points)),
    )
    bw = gpukde.KDE(case.points, weights=weights).bandwidth.covariance * unit * unit
    reference = Reference(points, locations, bw, weights)
    check_both_scales(reference, points, locations, "scott", weights, backend=backend)


def test_a_heavy_point_far_away_and_light_ones_near(backend, rng):
    points = np.append(rng.normal(size=4500), 40)
    weights, locations = np.append(np.full(4500, 1e-200), 1e50), np.linspace(-5, 45, 300)
    reference = Reference(points, locations, 0.5, weights)
    for method in PAIR_METHODS:
        check_both_scales(reference, points, locations, 0.5, weights, method=method, backend=backend)


def test_a_placeholder_value_in_most_rows(backend, rng):
    points, locations = rng.normal(size=(4500, 2)), rng.normal(size=(300, 2))
    points[:3000] = 9.97e36
    for bw in (0.3, np.array([[0.1, 0.07], [0.07, 0.1]])):
        check_both_scales(Reference(points, locations, bw), points, locations, bw, backend=backend)


@pytest.mark.parametrize("rtol", [1e-5, 1e-12])
def test_many_equal_terms_do_not_pile_up_rounding(backend, rtol):
    n = 1_000_000 if backend == "cpu" else 100_000
    locations = np.linspace(-3, 3, 64)
    values = gpukde.evaluate(np.full(n, 0.1), locations, 1.0, rtol=rtol, method="direct", backend=backend)
    Reference([0.1], locations, 1.0).check(values, rtol)


@pytest.mark.parametrize("method", PAIR_METHODS)
@pytest.mark.parametrize("share", [1e-9, 1e-3, 1e200])
def test_atol(backend, method, share):
    case, locations, reference = judged(shapes.clusters, 2)
    options = {"rtol": 1e-12, "atol": share * reference.density.max(), "method": method, "backend": backend}
    check_both_scales(reference, case.points, locations, case.bw, **options)


def test_small_jobs_are_done_to_full_accuracy(backend):
    case, locations, reference = judged(shapes.clusters, 2, n=4000, m=250)
    reference.check(gpukde.evaluate(case.points, locations, case.bw, rtol=0.1, atol=1, backend=backend), 1e-12)


@pytest.mark.parametrize("method", PAIR_METHODS)
def test_pieces_batches_and_parts(backend, monkeypatch, rng, method):
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 33_000)
    monkeypatch.setattr(tuning, "BATCH_ROWS", 70)
    case = shapes.signed_weights(rng, 80_000, 2)
    grid = gpukde.Grid(*np.linspace(*case.box, 13).T)
    for weights in (None, case.weights):
        values = gpukde.evaluate(case.points, grid, case.bw, weights=weights, method=method, backend=backend)
        Reference(case.points, grid_rows(grid), case.bw, weights).check(values)


@pytest.mark.parametrize("rule", ["scott", "silverman"])
@pytest.mark.parametrize("d", [1, 2, 5, 40])
@pytest.mark.parametrize("weighted", [False, True])
def test_agrees_with_scipy(backend, rng, rule, d, weighted):
    points = rng.normal(size=(3000, d)) @ (np.eye(d) + rng.normal(size=(d, d)) / (2 * d)) + 5
    weights = rng.exponential(size=3000) if weighted else None
    theirs, ours = (
        gaussian_kde(points.T, rule, weights),
        gpukde.KDE(points, rule, weights=weights, backend=backend),
    )
    np.testing.assert_allclose(ours.bandwidth.covariance, theirs.covariance, rtol=1e-12, atol=1e-14)
    locations = points[:400] + 0.1
    np.testing.assert_allclose(ours.pdf(locations), theirs.pdf(locations.T), rtol=1e-5)


@pytest.mark.parametrize("seed", range(60))
def test_random_jobs(backend, seed):
    rng = np.random.default_rng(seed)
    n = rng.choice([rng.integers(1, 300), rng.integers(2000, 6000)], p=[0.3, 0.7])
    m = rng.choice([rng.integers(1, 70), rng.integers(250, 400)], p=[0.3, 0.7])
    d, shape, widen, digits = (
        rng.choice([1, 2, 3, 8]),
        rng.choice(shapes.SHAPES),
        rng.uniform(-1.5, 1.5),
        rng.integers(1, 13),
    )
    tilted, normalize = rng.random(2) < 0.5
    case = shape(rng, max(n, 50), d)
    locations, points = shapes.locations(rng, case, m), case.points[:n]
    weights = None if case.weights is None else np.append(1 + np.abs(case.weights[1:n]).sum(), case.weights[1:n])
    bw = np.asarray(case.bw) * 10**widen
    if tilted and bw.ndim < 2:
        mixing = (np.eye(d) + rng.normal(size=(d, d)) / 3) * np.full(d, bw)[:, None]
        bw = mixing @ mixing.T
    reference = Reference(points, locations, bw, weights, normalize)
    options = {"rtol": 10.0**-digits, "normalize": normalize, "backend": backend}
    for method in ("auto", "direct", "lattice")[: 2 + (d <= 3 and backend == "cpu")]:
        check_both_scales(reference, points, locations, bw, weights, method=method, **options)


@pytest.mark.parametrize("d", [1, 2, 8])
@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_tiny_jobs(backend, shape, d):
    case, locations, reference = judged(shape, d, n=50, m=40)
    check_both_scales(reference, case.points, locations, case.bw, case.weights, rtol=1e-12, backend=backend)
