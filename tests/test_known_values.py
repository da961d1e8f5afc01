"""Inputs that other estimators get wrong, small and again with every row repeated until the fast paths run."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import gpukde
from gpukde.engine.request import METHODS
from tests.test_against_r import R

pytestmark = pytest.mark.usefixtures("fast_loops")
LATTICE = np.stack(np.meshgrid(range(10), range(10)), axis=-1).reshape(-1, 2)
KNOWN = {
    "collinear": ([[0, 0], [1, 1], [2, 2]], [1, 1], {}, 0.092085),
    "fewer points than dimensions": ([[1, 0, 0], [0, 1, 0]], [0, 0, 0], {}, 0.038511),
    "one point": ([3], 3, {}, 0.398942),
    "underflow in the tail": ([0, 1], 100, {"log": True}, -4902.112086),
    "integer weights": ([0, 1], 0, {"weights": [1, 3]}, 0.281214),
    "zero weights": ([0, 1, 2, 3, 4], 2, {"weights": [0, 0, 3, 0, 0]}, 0.398942),
    "negative weights": ([0, 1], 0, {"weights": [2, -1]}, 0.555914),
    "integer data": ([0, 1], 0, {}, 0.320457),
    "a large offset": ([1.7e9], 1.7e9 + 1, {}, 0.241971),
    "between the points of a lattice": (LATTICE, [4.5, 4.5], {"bw": 0.05, "log": True}, -99.065288),
    "an omitted row": ([0, 1, np.nan], 0, {"nan_policy": "omit"}, 0.320457),
    "a kernel by its deviation": ([0], 0, {"kernel": "epanechnikov"}, 0.335410),
    "a kernel by its radius": ([0], 0, {"kernel": "epanechnikov", "bw": None, "radius": 1}, 0.75),
    "a point on the rim": ([0, 49], 49, {"kernel": "uniform", "bw": None, "radius": 49}, 1 / 196),
    "widths per point": ([0, 10], 0, {"bw_factors": [0.1, 2]}, 1.994712),
    "a wall": ((np.arange(1000) + 0.5) / 1000, 0, {"bw": 0.05, "bounds": (0, 1)}, 1),
    "wrapping around": ([359], 1, {"bw": 5, "period": 360}, 0.073654),
    "many periods away": ([359 + 360e9], 1 - 720, {"bw": 5, "period": 360}, 0.073654),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("name", KNOWN)
def test_known_value(backend, name, large, method):
    points, location, options, expected = KNOWN[name]
    options = {"bw": 1, **options}
    if method == "lattice" and {"kernel", "bw_factors"} & set(options):
        with pytest.raises(ValueError, match="only the gaussian kernel"):
            gpukde.evaluate(points, location, method=method, **options)
        return
    if large:
        copies = 12_000 // len(points)
        points, location = np.repeat(points, copies, axis=0), np.repeat([location], 200, axis=0)
        for name in {"weights", "bw_factors"} & set(options):
            options[name] = np.repeat(options[name], copies)
    values = gpukde.evaluate(points, location, method=method, backend=backend, rtol=1e-7, **options)
    np.testing.assert_allclose(values, expected, rtol=0, atol=7e-7)


def test_a_determinant_that_overflows(backend):
    point = np.zeros((1, 2000))
    assert gpukde.evaluate(point, point[0], 1, log=True, backend=backend) == pytest.approx(-1837.877066, abs=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_a_grid_that_does_not_cover_the_data(backend, method):
    grid = gpukde.Grid(np.linspace(-1, 1, 201))
    values = gpukde.evaluate(np.repeat([-10, 0, 10], 4000), grid, 1, method=method, backend=backend)
    assert values[100] == pytest.approx(0.132981, rel=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_never_negative(backend, method):
    grid = gpukde.Grid(np.linspace(-1, 2, 1024))
    values = gpukde.evaluate(np.repeat([0, 0, 0, 1], 3000), grid, 0.01, method=method, backend=backend)
    assert values.min() == 0
    assert values.max() == pytest.approx(0.75 * 39.894, rel=1e-2)


def test_faithful_example_agrees_with_r():
    at, expected = R["estimates"]["at"], R["estimates"]["pdf"]
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "faithful.py"))
    np.testing.assert_allclose(example["kde"].pdf(at), expected, rtol=1e-12)
    cell = np.prod([axis[1] - axis[0] for axis in example["grid"].axes])
    assert example["density"].sum() * cell == pytest.approx(1, abs=1e-4)
