"""Log scales and the sphere, beside the same jobs on a plane."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpukde
from tests.test_sphere import EARTH, nodes, von_mises_fisher

evaluate = functools.partial(gpukde.evaluate, backend="cpu")
N = 10**6
GLOBE = gpukde.Grid(np.arange(-179.875, 180, 0.25), np.arange(-89.875, 90, 0.25))


@pytest.mark.parametrize("who", ["gpukde", "logs first"])
@pytest.mark.parametrize(("d", "size"), [(1, 1024), (2, 512)])
def test_log_transform(measure, d, size, who):
    points, axes = np.random.default_rng(0).lognormal(size=(N, d)), [np.geomspace(1e-3, 1e3, size)] * d
    calls = {
        "gpukde": lambda: evaluate(points, gpukde.Grid(*axes), 0.1, transform="log"),
        "logs first": lambda: evaluate(np.log(points), gpukde.Grid(*np.log(axes)), 0.1),
    }
    found = measure(f'transform="log", 1e6 {d}-D points', who, calls[who], 0.5)
    if who == "gpukde":
        assert_allclose(found, calls["logs first"]() / functools.reduce(np.multiply.outer, axes), 2e-5, 1e-290)


@functools.cache
def events():
    """In 200 clusters over the globe, each of a few hundred km."""
    rng = np.random.default_rng(0)
    centres = np.column_stack([rng.uniform(-180, 180, 200), 0.8 * np.degrees(np.arcsin(rng.uniform(-1, 1, 200)))])
    return (centres[rng.integers(0, 200, N)] + rng.normal(0, 3, (N, 2))).clip([-360, -90], [360, 90])


def check(found, points, grid, bw):
    """Values that are spread evenly by rank."""
    rows = found.ravel().argsort()[np.linspace(0, found.size - 1, 6, dtype=int)]
    for value, at in zip(found.ravel()[rows], nodes(grid)[rows, None], strict=True):
        terms = von_mises_fisher(at, points, bw[0])
        if len(bw) > 1:
            terms *= np.exp(-np.square((at[0, 2] - points[:, 2]) / bw[1]) / 2) / (np.sqrt(2 * np.pi) * bw[1])
        assert_allclose(value, terms.mean(), 1e-5, 1e-300)


@pytest.mark.parametrize("who", ["gpukde", "the flat job", "scikit-learn at 1 node in 10,000"])
def test_globe(measure, who):
    job, points = "1e6 on the sphere → 0.25°", events()
    if who == "gpukde":
        check(measure(job, who, lambda: evaluate(points, GLOBE, 100, sphere="earth")), points, GLOBE, [100])
    elif who == "the flat job":
        measure(job, who, lambda: evaluate(points, GLOBE, np.degrees(100 / EARTH)))
    else:
        from sklearn.neighbors import KernelDensity

        # Building its tree is not timed.
        model = KernelDensity(bandwidth=100 / EARTH, metric="haversine", rtol=1e-5).fit(np.radians(points[:, ::-1]))
        at = np.radians(nodes(GLOBE)[::10_000, ::-1])
        measure(job, who, lambda: model.score_samples(at), warm=False)


@pytest.mark.parametrize("who", ["gpukde", "the flat job"])
@pytest.mark.parametrize("where", ["over the globe", "in one region"])
def test_map_in_time(measure, where, who):
    rng, job = np.random.default_rng(0), f"1e6 events {where} → 256² x 100 days"
    if where == "over the globe":
        places, box, km, degrees = events(), [[-180, -90], [180, 90]], 200, [1.8, 1.8]
    else:
        places, box, km, degrees = rng.normal([10, 50], [2, 1.5], (N, 2)), [[2, 44], [18, 56]], 20, [0.28, 0.18]
    points = np.column_stack([places, rng.uniform(0, 100, N)])
    grid = gpukde.Grid(*np.linspace(*box, 256).T, np.arange(100))
    options = {"bw": [km, 3], "sphere": "earth"} if who == "gpukde" else {"bw": [*degrees, 3]}
    found = measure(job, who, lambda: evaluate(points, grid, **options))
    if who == "gpukde":
        check(found, points, grid, [km, 3])
