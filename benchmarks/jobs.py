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
