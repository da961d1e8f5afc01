"""Many columns of weights in one call, beside a loop over them."""

import functools

import numpy as np
import pytest
from scipy import ndimage, sparse

import gpukde
from benchmarks import jobs
from benchmarks.test_memory import measure_both

evaluate = functools.partial(gpukde.evaluate, backend="cpu")


def counts(points, k, filled, local=False, background=0.0):
    """Sparse counts in that share of the points: anywhere, or in half of those nearest to one of them."""
    rng, n, columns = np.random.default_rng(k), len(points), []
    for _ in range(k):
        kept = rng.random(n) < (0.5 if local else filled)
        if local:
            distances = np.square(points - points[rng.integers(n)]).sum(axis=1)
            kept = kept & (distances <= np.quantile(distances, 2 * filled)) | (rng.random(n) < background)
        columns.append(np.flatnonzero(kept).astype(np.int32))
    starts = np.cumsum([0, *map(len, columns)], dtype=np.int32)
    return sparse.csc_array((1.0 + rng.poisson(2, starts[-1]), np.concatenate(columns), starts), shape=(n, k))


def column(weights, j):
    return weights[:, [j]].toarray()[:, 0] if sparse.issparse(weights) else weights[:, j]


def check(values, points, at, bw, weights, **options):
    for j in (0, weights.shape[1] - 1):
        jobs.check(values[..., j], points, at, bw, column(weights, j), **options)


# The points, their dimension, and the arguments of `counts`.
AT_THEMSELVES = {
    "500 columns at 1e5 points": (10**5, 2, 500, 0.1),
    "columns: 3": (10**5, 2, 3, 0.1),
    "columns: 8": (10**5, 2, 8, 0.1),
    "columns: 64, dense": (10**5, 2, 64, 1),
    "columns: 64, local with a background": (10**5, 2, 64, 0.1, True, 0.005),
    "columns: 64, local": (10**5, 2, 64, 0.1, True),
    "columns: 64, biweight": (10**5, 2, 64, 0.1),
    "columns: 32, d = 3": (10**5, 3, 32, 0.1),
    "columns: 128, d = 8": (20_000, 8, 128, 0.1),
    "columns: 128, d = 50": (10_000, 50, 128, 0.1),
}


@pytest.mark.parametrize("who", ["gpukde", "a loop"])
@pytest.mark.parametrize("job", AT_THEMSELVES)
def test_at_themselves(measure, job, who):
    n, d, *shape = AT_THEMSELVES[job]
    points, _, bw = jobs.normal(n, 1, d)
    weights = counts(points, *shape).toarray() if "dense" in job else counts(points, *shape)
    call = functools.partial(evaluate, points, points, bw, kernel="biweight" if "biweight" in job else "gaussian")
    if who == "gpukde":
        values = measure(job, who, lambda: call(weights=weights))
    else:
        columns = [np.ascontiguousarray(column(weights, j)) for j in range(weights.shape[1])]
        values = measure(job, who, lambda: np.array([call(weights=own) for own in columns]).T)
    if "biweight" in job:
        np.testing.assert_allclose(values[:, -1], call(weights=column(weights, 63), rtol=1e-10), rtol=1e-5)
    else:
        check(values, points, points, bw, weights)


def bin_and_blur(points, axis, bw, weights):
    """The nearest node takes each weight. Finding those nodes is done once for all columns."""
    step, size = axis[1] - axis[0], len(axis)
    nodes = np.clip(np.rint((points - axis[0]) / step).astype(int), 0, size - 1).dot([size, 1])
    maps = np.empty((weights.shape[1], size, size))
    for j, own in enumerate(map(slice, weights.indptr[:-1], weights.indptr[1:])):
        masses = weights.data[own] / (weights.data[own].sum() * step**2)
        binned = np.bincount(nodes[weights.indices[own]], masses, size * size).reshape(size, size)
        ndimage.gaussian_filter(binned, bw / step, mode="constant", output=maps[j])
    return np.moveaxis(maps, 0, -1)


@pytest.mark.parametrize("who", ["gpukde", "binning", "error of binning"])
def test_onto_a_grid(measure, who):
    points, _, bw = jobs.normal(10**5, 1, 2)
    job, axis, weights = "500 columns → 512²", np.linspace(-5, 5, 512), counts(points, 500, 0.1)
    grid, atol = gpukde.Grid(axis, axis), 0.0
    if who == "binning":
        measure(job, who, lambda: bin_and_blur(points, axis, bw, weights))
        return
    if who == "error of binning":
        # The least of some columns' worst errors.
        errors = bin_and_blur(points, axis, bw, weights[:, :16]) - evaluate(points, grid, bw, weights=weights[:, :16])
        atol = float(np.abs(errors).max(axis=(0, 1)).min())
    values = measure(job, who, lambda: evaluate(points, grid, bw, weights=weights, atol=atol))
    check(values, points, grid, bw, weights, atol=atol)


def test_memory_of_20000_columns(measure):
    points, at, bw = jobs.normal(10**5, 1000, 2)
    weights, out = sparse.hstack([counts(points, 200, 0.05)] * 100).tocsr(), np.zeros((1000, 20_000))
    call = lambda: evaluate(points, at, bw, weights=weights, out=out)  # noqa: E731
    check(
        measure_both(measure, "20,000 sparse columns at 1,000 locations", "auto", call, False), points, at, bw, weights
    )
