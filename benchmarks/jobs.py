"""The benchmarks' data, and the check that each result gets."""

import functools

import numpy as np

import gpukde
from tests import shapes
from tests.reference import Reference


@functools.lru_cache(maxsize=1)
def normal(n, m, d):
    """Standard normal points, independent locations, and a bandwidth."""
    rng = np.random.default_rng(d)
    return rng.normal(size=(n, d)), rng.normal(size=(m, d)), n ** (-1 / (d + 4))


@functools.lru_cache(maxsize=1)
def shaped(n, d, shape=shapes.clusters):
    return shape(np.random.default_rng(0), n, d)


def regression(n):
    """Two conditions, and an outcome that depends on both."""
    a, b, noise = np.random.default_rng(0).normal(size=(3, n))
    return np.column_stack([a, b]), np.sin(2 * a) + 0.5 * b + 0.4 * noise


def grid_over(case, size):
    return gpukde.Grid(*np.linspace(*case.box, size).T)


def feature_arguments(n, d):
    """Clusters, their bandwidth, and their box as bounds."""
    case = shaped(n, d)
    return case.points, case.bw, list(zip(case.points.min(axis=0), case.points.max(axis=0), strict=True))


def _grid_around(box):
    return gpukde.Grid(*(np.linspace(low - 1, high + 1, 512) for low, high in box))


# Each feature's dimension and call, which takes `feature_arguments` and then any options.
FEATURES = {
    "1e6 to 512^2": (2, lambda x, bw, box, **on: gpukde.evaluate(x, _grid_around(box), bw, **on)),
    "1e6 at themselves": (2, lambda x, bw, box, **on: gpukde.evaluate(x, x, bw, **on)),
    "epanechnikov, 1-D": (1, lambda x, bw, box, **on: gpukde.evaluate(x, x, bw / 10, kernel="epanechnikov", **on)),
    "walls": (2, lambda x, bw, box, **on: gpukde.evaluate(x, x, bw, bounds=box, **on)),
    "period": (2, lambda x, bw, box, **on: gpukde.evaluate(x, x, bw, period=[b - a for a, b in box], **on)),
    "gradient": (2, lambda x, bw, box, **on: gpukde.KDE(x, bw, **on).gradient(x)),
    "leave_one_out": (2, lambda x, bw, box, **on: gpukde.KDE(x, bw, **on).leave_one_out()),
    "levels": (2, lambda x, bw, box, **on: gpukde.KDE(x, bw, **on).levels([0.5])),
    "cdf": (2, lambda x, bw, box, **on: gpukde.KDE(x, bw, **on).cdf(x)),
    "sample": (2, lambda x, bw, box, **on: gpukde.KDE(x, bw, **on).sample(x.shape[0], 0)),
    "sj": (1, lambda x, bw, box, **on: gpukde.select_bandwidth(x, "sj", **on)),
    "isj": (2, lambda x, bw, box, **on: gpukde.select_bandwidth(x, "isj", **on)),
    "plugin": (2, lambda x, bw, box, **on: gpukde.select_bandwidth(x, "plugin", **on)),
}


def check(values, points, at, bw, weights=None, rtol=1e-5, atol=0.0):
    """Judge values that are spread evenly by rank, from the lowest to the highest."""
    values = np.asarray(values).ravel()
    count = int(np.clip(4e7 // points.size, 5, 100))
    rows = values.argsort()[np.linspace(0, len(values) - 1, count, dtype=int)]
    if isinstance(at, gpukde.Grid):
        at = np.column_stack(
            [axis[index] for axis, index in zip(at.axes, np.unravel_index(rows, at.shape), strict=True)]
        )
    else:
        at = at[rows]
    Reference(points, at, bw, weights).check(values[rows], rtol, atol)
