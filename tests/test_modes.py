"""Modes beside plain mean shift, and beside the plain density around them."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import gpukde
from gpukde.queries import modes as search
from tests.mixture import Mixture


def mean_shift(points, weights, covariance, starts):
    """Run to the end, one plain step at a time."""
    root = np.linalg.cholesky(covariance)
    z, at = (np.linalg.solve(root, rows.T).T for rows in (points, starts))
    going = np.arange(len(at))
    while len(going):
        exponents = at[going] @ z.T - np.square(z).sum(axis=1) / 2
        terms = weights * np.exp(exponents - exponents.max(axis=1, keepdims=True))
        steps = terms @ z / terms.sum(axis=1, keepdims=True) - at[going]
        at[going] += steps
        going = going[np.abs(steps).max(axis=1) > 1e-9]
    return at @ root.T


def assert_maxima(pdf, modes, step):
    """Nothing is higher a `step` away, in 40 directions."""
    np.testing.assert_allclose(modes.density, pdf(modes.locations), 1e-5)
    assert (np.diff(modes.density) <= 0).all()
    assert set(modes.labels.ravel()) == set(range(len(modes.density)))
    for direction in np.random.default_rng(0).normal(size=(40, modes.locations.shape[1])):
        assert (pdf(modes.locations + step * direction) <= pdf(modes.locations)).all()


def clusters(rng, n, d):
    return 2.5 * rng.normal(size=(4, d))[rng.integers(4, size=n)] + rng.normal(size=(n, d))


@pytest.mark.parametrize(
    ("d", "bw"), [(1, [[0.04]]), (2, np.diag([0.2, 0.4])), (2, [[0.4, 0.25], [0.25, 0.3]]), (6, np.eye(6))]
)
def test_beside_plain_mean_shift(backend, rng, d, bw):
    n = 300 if backend == "cpu" else 60
    points, weights = clusters(rng, n, d), rng.uniform(0.2, 2, n)
    modes = gpukde.KDE(points + 1e6, bw, weights=weights, backend=backend).modes()
    ends = mean_shift(points, weights, np.array(bw), points)
    assert np.mean(np.abs(modes.locations[modes.labels] - 1e6 - ends).max(axis=1) < 1e-5) >= 0.99
    assert len(modes.density) == len(np.unique(ends.round(3), axis=0))
    assert_maxima(Mixture(points + 1e6, bw, weights=weights).pdf, modes, 1e-3)


def test_crowded_starts_take_the_labels_that_their_own_climbs_would_give(monkeypatch, rng):
    kde = gpukde.KDE(clusters(rng, 12_000, 2), 0.4)
    crowded = kde.modes()
    monkeypatch.setattr(search, "_MANY_STARTS", np.inf)
    each = kde.modes()
    np.testing.assert_allclose(crowded.locations, each.locations, atol=1e-6)
    assert np.mean(crowded.labels == each.labels) > 0.999


@pytest.mark.parametrize("d", [1, 2, 12])
def test_starts_on_a_saddle_and_far_out(d):
    points, across = np.outer([-1.5, 1.5], np.eye(d)[0]), np.eye(d)[-1]
    modes = gpukde.KDE(points, 1).modes([0 * across, 300 * across, -1e12 * across, np.nan * across])
    np.testing.assert_allclose(
        np.abs(modes.locations), np.outer(np.ones(len(modes.density)), 1.4632437 * np.eye(d)[0]), atol=1e-6
    )
    assert modes.labels[3] == -1
    assert (modes.labels[:3] >= 0).all()


def test_a_top_without_curvature_is_one_mode():
    np.testing.assert_allclose(gpukde.KDE([-1, 1], 1).modes().locations, [[0]], atol=2e-3)


@pytest.mark.parametrize("slope", [0, 1e-5])
def test_a_ring(slope):
    angles = np.arange(90) * np.pi / 45
    kde = gpukde.KDE(5 * np.column_stack([np.cos(angles), np.sin(angles)]), 1, weights=1 + slope * np.cos(angles))
    modes = kde.modes()
    np.testing.assert_allclose(np.hypot(*modes.locations.T), 4.897, atol=1e-3)
    np.testing.assert_allclose(modes.density, modes.density[0], 1e-9)
    if slope:
        np.testing.assert_allclose(modes.locations, [[4.897, 0]], atol=1e-3)


@pytest.mark.parametrize("bw", [[0.25, 0.3], [[0.09, 0.08], [0.08, 0.09]]])
def test_walls_and_periods(rng, bw):
    points = np.column_stack([np.minimum(rng.exponential(0.6, 120), 3), rng.normal(0, 0.7, 120) % 4])
    domain = {"bounds": [(0, 3), None], "period": [None, 4]}
    modes, mixture = gpukde.KDE(points, bw, **domain).modes(), Mixture(points, bw, cells=1, **domain)
    assert_maxima(mixture.pdf, modes, 1e-3)
    assert len(modes.density) == len(np.unique(np.round(modes.locations, 2) % 4, axis=0))


def test_modes_on_a_seam_and_on_a_wall():
    seam = gpukde.KDE([0.3, 9.7, 5.0], 1, period=10).modes([1, 9, -19, 24])
    assert seam.labels.tolist() == [0, 0, 0, 1]
    np.testing.assert_allclose(gpukde.KDE([0.5], 1, bounds=(0, None)).modes([-3, 2]).locations, [[0]], atol=1e-6)
    # On the wall, the slope is zero, but the density is at its lowest.
    np.testing.assert_allclose(gpukde.KDE([4.0], 1, bounds=(0, None)).modes([0]).locations, [[4]], atol=1e-6)


def test_a_log_scale_moves_the_mode():
    np.testing.assert_allclose(gpukde.KDE([10.0], 0.5, transform="log").modes().locations, [[10 * np.exp(-0.25)]], 1e-7)
    assert gpukde.KDE([10.0], 0.5, transform="log").modes([-1, 3]).labels.tolist() == [-1, 0]


@pytest.mark.parametrize("bw", [0.4, [[0.2, 0.12], [0.12, 0.2]]])
@pytest.mark.parametrize("bounds", [None, [(1, None), (0.01, 50)], [(1, None), (None, None)]])
def test_a_log_scale_with_walls(rng, bw, bounds):
    points = np.exp(np.column_stack([rng.exponential(0.5, 60), rng.normal(size=60)]))
    kde = gpukde.KDE(points, bw, transform="log", bounds=bounds)
    assert_maxima(kde.pdf, kde.modes(), 1e-5)


def test_on_a_sphere(rng):
    points = np.vstack(
        [rng.normal([180, 10], 3, (50, 2)), np.column_stack([rng.uniform(-180, 180, 30), np.full(30, 86)])]
    )
    kde = gpukde.KDE(points, 600, sphere="earth")
    modes = kde.modes()
    assert modes.labels.tolist() == [0] * 50 + [1] * 30
    assert_maxima(kde.pdf, modes, 1e-3)


def test_dates():
    days = np.array(["2024-03-01", "2024-03-03", "2024-09-01"], "datetime64[D]")
    gaps = gpukde.KDE(days, "5d").modes().locations[:, 0] - np.array(["2024-03-02", "2024-09-01"], "datetime64[D]")
    assert (abs(gaps) < np.timedelta64(1, "s")).all()


def test_shapes_and_rows_that_do_not_count():
    kde = gpukde.KDE([[0, 0], [np.nan, 0], [9, 0], [1, 0], [8, 0]], 1, weights=[1, 1, 3, 0, np.nan], nan_policy="omit")
    assert pickle.loads(pickle.dumps(kde.modes())).labels.tolist() == [1, -1, 0, 1, -1]
    assert kde.modes(gpukde.Grid([1, 8], [-1, 0, 1])).labels.tolist() == [[1, 1, 1], [0, 0, 0]]
    assert [own.shape for own in kde.modes(np.empty((0, 2)))] == [(0, 2), (0,), (0,)]


def test_many_dimensions_need_the_log(rng):
    kde = gpukde.KDE(rng.normal(size=(5, 300)), 0.01, backend="cpu")
    np.testing.assert_allclose(kde.modes(log=True).density, -150 * np.log(2e-4 * np.pi) - np.log(5))
    with pytest.raises(ValueError, match="log=True"):
        kde.modes()


def test_data_on_a_gpu_stay_there(emulator, monkeypatch, rng):
    from tests.emulator import cupy

    monkeypatch.setattr(search, "_MANY_STARTS", 100)
    points, options = clusters(rng, 200, 2), {"bw": 1.5, "bounds": [(-20, 20), None]}
    found, expected = (
        gpukde.KDE(cupy.asarray(points), **options).modes(),
        gpukde.KDE(points, backend="cpu", **options).modes(),
    )
    for own, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(own.get(), other, atol=1e-6)


def test_the_example():
    modes = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "clusters.py"))["modes"]
    assert np.bincount(modes.labels).tolist() == [175, 97]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "biweight"}, "gaussian"),
        ({"adaptive": "abramson"}, "adaptive"),
        ({"adaptive": "balloon"}, "balloon"),
        ({"weights": [1, -1, 2]}, "negative"),
        ({"weights": np.ones((3, 2))}, "one weight"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        gpukde.KDE([0, 1, 2], 1, **options).modes()


def test_a_ramp_is_climbed_however_many_steps_it_takes(monkeypatch):
    monkeypatch.setattr("gpukde.queries.modes._MOST_STEPS", 100)
    kde = gpukde.KDE(np.arange(0, 400, 0.5), 1, weights=np.linspace(1, 2, 800), backend="cpu")
    np.testing.assert_allclose(kde.modes([5.0]).locations, kde.modes([397.0]).locations, atol=1e-5)
