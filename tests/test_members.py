"""Densities, gradients and leaving one out, for every kernel and option, where the fast paths run."""

import functools
import itertools

import numpy as np
import pytest

import gpukde
from gpukde.engine import run, tuning
from tests import shapes
from tests.mixture import KERNELS, Mixture
from tests.reference import grid_rows

pytestmark = pytest.mark.usefixtures("fast_loops")
N, M = 2500, 150


def check_members(case, at, backend, members="density gradient others", rtols=(1e-5,), method="auto", **options):
    """`options` are those that shape the estimate. `method` may name several."""
    options, cells = {"weights": case.weights, **options}, options.pop("cells", 3)
    options.pop("cells", None)
    mixture, rows = Mixture(case.points, case.bw, cells=cells, **options), np.arange(0, len(case.points), 17)
    judge = mixture.at(grid_rows(at) if isinstance(at, gpukde.Grid) else at, "gradient" in members)
    others = mixture.at(case.points[rows], own=rows) if "others" in members else None
    signed = options["weights"] is not None and options["weights"].min() < 0
    for rtol, way in itertools.product(rtols, method.split()):
        kde = gpukde.KDE(case.points, case.bw, rtol=rtol, method=way, backend=backend, **options)
        for log in (False,) if signed else (False, True):
            if "density" in members:
                judge.check(kde.logpdf(at) if log else kde.pdf(at), rtol, log=log)
            if "gradient" in members:
                judge.check_gradient(kde.gradient(at, log), rtol, log=log)
            if others:
                others.check(kde.leave_one_out(log)[rows], rtol, log=log)


@functools.cache
def prepared(shape, d, n=N):
    rng = np.random.default_rng(d)
    case = shape(rng, n, d)
    return case, shapes.locations(rng, case, M)


def factors_for(case):
    return np.exp(np.random.default_rng(1).normal(0, 0.7, len(case.points)))


@pytest.mark.parametrize("method", ["direct", "pruned"])
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.sweep
def test_every_kernel(backend, kernel, method):
    case, at = prepared(shapes.clusters, 2)
    check_members(case, at, backend, "density", (1e-2, 1e-5, 1e-12), method, kernel=kernel)
    assert "float32 tiles" in str(
        gpukde.explain(case.points, at, case.bw, kernel=kernel, method=method, backend=backend)
    )
    check_members(case, at, backend, "gradient", (1e-3, 1e-12), method, kernel=kernel)


@pytest.mark.parametrize("weighted", [None, shapes.signed_weights, shapes.wild_weights])
@pytest.mark.parametrize(("kernel", "d"), [("gaussian", 3), ("uniform", 1), ("exponential", 2)])
@pytest.mark.sweep
def test_tied_points_are_merged(backend, monkeypatch, kernel, d, weighted):
    sizes, add_pairs = [], run.add_pairs
    monkeypatch.setattr(tuning, "TIES_GAIN", 0)
    monkeypatch.setattr(run, "add_pairs", lambda *call: sizes.append(call[2].n) or add_pairs(*call))
    case, at = prepared(shapes.ties, d)
    case = case._replace(weights=weighted and prepared(weighted, d)[0].weights)
    check_members(case, at, backend, "density gradient", (1e-5, 1e-12), "pruned", kernel=kernel)
    assert min(sizes) <= len(np.unique(case.points, axis=0)) < N / 10
    # A point that is left out, or has a width of its own, stays apart.
    check_members(case, at, backend, "others", method="pruned", kernel=kernel)
    check_members(case, at, backend, "density", method="pruned", kernel=kernel, bw_factors=factors_for(case))


@pytest.mark.parametrize("d", [1, 3, 20])
@pytest.mark.parametrize("kernel", KERNELS)
def test_every_kernel_in_other_dimensions(kernel, d):
    case, at = prepared(shapes.clusters, d)
    check_members(case, at, "cpu", rtols=(1e-5, 1e-12), method="pruned", kernel=kernel, bw_factors=factors_for(case))


@pytest.mark.parametrize("kernel", KERNELS)
def test_small_jobs(backend, kernel):
    case, at = prepared(shapes.wild_weights, 3, 150)
    options = {"kernel": kernel, "bw_factors": factors_for(case), "normalize": False}
    check_members(case._replace(bw=[[1, 0.5, 0], [0.5, 2, -1], [0, -1, 3]]), at, backend, rtols=(1e-12,), **options)


@pytest.mark.parametrize("kernel", ["gaussian", "biweight", "uniform", "exponential"])
@pytest.mark.parametrize("shape", shapes.SHAPES)
@pytest.mark.sweep
def test_awkward_data(backend, shape, kernel):
    case, at = prepared(shape, 2)
    members = "density gradient" + " others" * (backend == "cpu" or (kernel == "gaussian" and shape is shapes.narrow))
    check_members(case, at, backend, members, method="pruned", kernel=kernel)


@pytest.mark.parametrize("d", [2, 20])
@pytest.mark.parametrize("kernel", ["gaussian", "triangular"])
def test_factors(backend, kernel, d):
    case, at = prepared(shapes.heavy_tails, d)
    check_members(
        case, at, backend, "density gradient", method="direct pruned", kernel=kernel, bw_factors=factors_for(case)
    )
    extreme = factors_for(case) ** 12
    check_members(case, at, backend, "density", method="pruned", kernel=kernel, bw_factors=extreme)


@pytest.fixture
def small_lattices(monkeypatch):
    monkeypatch.setattr(tuning, "LEAST_CULLED", 1000)
    monkeypatch.setattr(tuning, "CULLING_TERM", 1e-9)
    monkeypatch.setattr(tuning, "CULLING_CELLS", {1: 192, 2: 96, 3: 20})
    monkeypatch.setattr(tuning, "LATTICE_BYTES", ((4e7, 0),))


@pytest.mark.usefixtures("small_lattices")
@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_on_the_lattice(shape, d, stages):
    case, at = prepared(shape, d)
    check_members(case, at, "cpu", rtols=(1e-2, 1e-5, 1e-9), method="lattice")
    grid = gpukde.Grid(*np.linspace(*case.box, round(M ** (1 / d))).T)
    check_members(case, grid, "cpu", "gradient", method="lattice")
    assert stages


@pytest.mark.parametrize("tilt", [0, 0.6])
def test_the_lattice_does_most_of_the_work(backend, stages, tilt):
    case, _ = prepared(shapes.clusters, 2)
    case = case._replace(bw=np.array([[1, tilt], [tilt, 1]]) * case.bw**2)
    check_members(case, case.points[:M], backend, method="lattice")
    assert sum(stage.left for stage in stages) < 0.02 * sum(stage.m for stage in stages)


@pytest.mark.parametrize("rtol", [1e-1, 1e-3, 1e-6, 1e-9])
def test_one_point_on_the_lattice_at_every_distance(rtol):
    """With one term, nothing averages out."""
    case = shapes.Case(np.array([[0.3]]), 1.0, None)
    check_members(case, np.linspace(-14, 14, 5001), "cpu", "gradient", (rtol,), "lattice")


DOMAINS = {
    "one wall": {"bounds": [(0, None), None]},
    "a box": {"bounds": [(0, 1), (0, 1)]},
    "a torus": {"period": [1, 1]},
    "a tube": {"bounds": [None, (-0.01, 1.2)], "period": [1, None]},
}


@pytest.mark.usefixtures("small_lattices")
@pytest.mark.parametrize("bw", [0.02, 0.2, [[0.004, -0.003], [-0.003, 0.005]]])
@pytest.mark.parametrize("domain", DOMAINS)
@pytest.mark.sweep
def test_walls_and_periods(backend, rng, domain, bw):
    n, method = N if backend == "cpu" else 500, "pruned lattice"
    case = shapes.Case(rng.beta([0.7, 2], [3, 0.8], (n, 2)), bw, None, rng.random(n))
    at = np.vstack([rng.uniform(-0.1, 1.1, (40, 2)), [[0, 0], [1, 0], [1, 1]]])
    members = "density gradient" + " others" * (backend == "cpu" and np.ndim(bw) == 2)
    check_members(case, at, backend, members, method=method, **DOMAINS[domain])
    grid = gpukde.Grid(np.linspace(1.1, -0.1, 7), np.linspace(0, 1, 6))
    check_members(case, grid, backend, "density", method=method, **DOMAINS[domain])


@pytest.mark.parametrize("bw", [0.003, 0.1, 1.5])
@pytest.mark.parametrize("domain", [{"bounds": [(0, 1)]}, {"period": [1]}])
@pytest.mark.parametrize("kernel", ["gaussian", "cosine", "exponential"])
def test_wide_and_narrow_kernels_between_walls(rng, kernel, domain, bw):
    case = shapes.Case(rng.beta(0.7, 9, (60, 1)), bw, None, rng.normal(0.5, 1, 60) if bw == 0.1 else None)
    options = {"kernel": kernel, "bw_factors": rng.uniform(0.5, 2, 60), "cells": 90, **domain}
    check_members(case, np.linspace(0, 1, 21), "cpu", rtols=(1e-12,), **options)


def test_pieces_batches_and_rows_that_do_not_count(backend, monkeypatch, rng):
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 300)
    monkeypatch.setattr(tuning, "BATCH_ROWS", 410)
    case, at = prepared(shapes.signed_weights, 2, 900)
    for method, factors in (("pruned", factors_for(case)), ("lattice", None)):
        check_members(case, at, backend, method=method, bw_factors=factors, bounds=[(None, case.box[1, 0] - 1), None])


def test_omitted_rows_keep_their_place(backend, rng):
    points, weights, factors = rng.normal(size=(200, 2)), rng.random(200), rng.uniform(1, 2, 200)
    points[3, 0], points[7, 1], weights[9], weights[11], factors[3] = np.nan, np.inf, np.nan, 0, np.nan
    kde = gpukde.KDE(points, 0.3, weights=weights, bw_factors=factors, nan_policy="omit", backend=backend)
    others, good = kde.leave_one_out(), np.setdiff1d(np.arange(200), [3, 7, 9])
    assert np.flatnonzero(np.isnan(others)).tolist() == [3, 7, 9]
    mixture = Mixture(points[good], 0.3, weights=weights[good], bw_factors=factors[good])
    mixture.at(points[good], own=np.arange(len(good))).check(others[good], 1e-12)
    slopes = kde.gradient([[np.nan, 0], [np.inf, 0]])
    np.testing.assert_array_equal(slopes, [[np.nan, np.nan], [0, 0]])


def test_an_outlier_in_twenty_dimensions(backend, rng):
    points = rng.normal(size=(N if backend == "cpu" else 300, 20))
    points[-1] += 30
    logs = gpukde.KDE(points, 0.5, backend=backend).leave_one_out(log=True)
    assert logs.argmin() == len(points) - 1
    rows = np.arange(len(points))[-40:]
    Mixture(points, 0.5).at(points[rows], own=rows).check(logs[rows], log=True)


def test_the_log_gradient_far_out(backend):
    slopes = gpukde.KDE([[0, 0], [1, 1]], [[1, 0.5], [0.5, 1]], backend=backend).gradient([[1e9, 0], [0, -1e120]], True)
    np.testing.assert_allclose(slopes, np.array([[-4e9, 2e9], [-2e120, 4e120]]) / 3, rtol=1e-8)


def test_a_flat_log_beside_a_location_beyond_the_wall(backend):
    slopes = gpukde.KDE([1.0], 1, bounds=(0, None), backend=backend).gradient([-1, 0], log=True)
    np.testing.assert_array_equal(slopes, [[np.nan], [0]])


def test_one_wall_and_a_density_of_zero():
    assert gpukde.KDE([1.0], 1, bounds=(0, None), normalize=False).leave_one_out(log=True) == -np.inf


def test_scotts_width_in_a_cube_of_five_dimensions(rng):
    points, walls = rng.random((300, 5)), [(0, 1)] * 5
    kde = gpukde.KDE(points, 0.15, bounds=walls)
    Mixture(points, 0.15, bounds=walls, cells=2).at(points[:2]).check(kde.pdf(points[:2]))


def test_rows_that_do_not_count_have_no_factor(rng):
    kde = gpukde.KDE(rng.normal(size=50), 1e3, weights=np.arange(50), bw_factors=np.full(50, 1e-4))
    assert np.isnan(kde.bw_factors[0])
    assert kde.grid().extent[1] < 5


@pytest.mark.parametrize("kernel", ["gaussian", "biweight"])
def test_leaving_one_out_of_points_that_span_exactly_one_period(rng, kernel):
    # The middle of these ends rounds, so that one of them seems over half a period from it.
    low, high = -0.1, 0.5
    points, weights = np.append([low, high], rng.uniform(low, high, 20_000)), rng.random(20_002)
    assert np.abs(points[:2] - points[:2].mean()).max() > (high - low) / 2
    options, rows = {"kernel": kernel, "weights": weights, "period": [high - low]}, np.arange(30)
    values = gpukde.KDE(points, 0.03, **options).leave_one_out()
    Mixture(points, 0.03, cells=1, **options).at(points[rows], own=rows).check(values[rows])
