"""`bw="isotropic"` is the one width with the best leave-one-out likelihood."""

import numpy as np
import pytest
from scipy import optimize, spatial, special

import gpukde
from gpukde import select_bandwidth
from gpukde.selectors import isotropic
from tests.test_gpu import Arrays


def width(points, **options):
    std = select_bandwidth(points, "isotropic", **options).std
    assert std.min() == std.max()
    return std[0]


def best_width(points, weights, images=()):
    """By brute force. `images` are further copies of the points."""
    squares = np.array([spatial.distance.cdist(points, own, "sqeuclidean") for own in (points, *images)])
    squares[:, np.eye(len(points), dtype=bool)] = np.inf

    def criterion(log_width):
        logs = special.logsumexp(np.log(weights) - squares / 2 / np.exp(2 * log_width), axis=(0, 2))
        return -weights @ (logs - points.shape[1] * log_width)

    return np.exp(optimize.minimize_scalar(criterion, bounds=(-5, 3), options={"xatol": 1e-6}).x)


@pytest.mark.parametrize(("n", "d"), [(2, 1), (200, 1), (150, 3), (30, 40)])
def test_it_is_the_optimum(rng, n, d):
    points, weights = rng.normal(size=(n, d)) + 4 * rng.integers(2, size=(n, 1)), rng.exponential(size=n)
    points[:, 1:2] = 7
    assert width(points, weights=weights) == pytest.approx(best_width(points, weights), rel=1e-3)


def test_walls_and_periods_count(rng):
    points, ones = rng.exponential(size=(150, 1)), np.ones(150)
    assert width(points, bounds=(0, None)) == pytest.approx(best_width(points, ones, [-points]), rel=1e-3)
    angles = rng.vonmises(0, 1, (150, 1)) % (2 * np.pi)
    expected = best_width(angles, ones, [angles - 2 * np.pi, angles + 2 * np.pi])
    assert width(angles, period=2 * np.pi) == pytest.approx(expected, rel=1e-3)


def test_copies_fill_values_and_units_do_not_move_it(rng):
    points = rng.integers(0, 17, (120, 12)).astype(float)
    expected = pytest.approx(width(points), rel=1e-3)
    assert width(np.tile(points, (3, 1))) == expected
    assert width(np.vstack([points, np.full(12, -9999)])) == expected
    assert width(points * 1e200) / 1e200 == expected
    assert width(points * 1e-200) / 1e-200 == expected
    assert width(points + 1e9) == expected
    assert width(points, sample_size=30) / 4 ** (1 / 16) == expected
    assert gpukde.KDE(points, "isotropic").bandwidth.std[5] == expected


def test_a_part_of_the_rows_judges_a_large_job(rng, monkeypatch):
    points = rng.normal(size=(600, 20))
    monkeypatch.setattr(isotropic, "_PRODUCTS", 0)
    monkeypatch.setattr(isotropic, "_LEAST_JUDGED", 300)
    assert width(points) == pytest.approx(best_width(points, np.ones(600)), rel=0.02)


def test_device_points(gpu, rng):
    points = np.tile(rng.normal(size=(60, 2)), (2, 1))
    assert width(Arrays(gpu).put(points), backend=gpu) == pytest.approx(width(points, backend="cpu"), rel=1e-3)


@pytest.mark.parametrize(
    ("points", "weights", "cause"),
    [([[1, 2]] * 5, None, "constant"), ([3], None, "constant"), ([0, 1, 2], [2, -1, 1], "negative"), ([], None, "no")],
)
def test_data_without_a_width(points, weights, cause):
    with pytest.raises(ValueError, match=f"{cause}.*Pass a number"):
        width(points, weights=weights)
