"""The accuracy promise for many columns of weights, column by column, by every way of summing them."""

import functools
from collections import Counter

import numpy as np
import pytest
from scipy import sparse

import gpukde
from gpukde.engine import tuning
from gpukde.engine.payload import run, stages
from tests import shapes
from tests.mixture import KERNELS, Mixture
from tests.reference import Reference, grid_rows

pytestmark = pytest.mark.usefixtures("sharing")


@pytest.fixture
def sharing(monkeypatch):
    """Prices single columns so that jobs which are small enough to judge still share a stage. Counts what runs."""
    for name in ("CPU_CHANNELS", "GPU_CHANNELS"):
        monkeypatch.setattr(tuning, name, getattr(tuning, name)._replace(column=1e15))
    monkeypatch.setattr(tuning, "FEW_BLOCKS", 0)
    counts = Counter()

    def count(owner, name, label):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: (counts.update([label]), real(*args))[1])

    count(stages.SharedLattice, "add", "lattice")
    count(stages.SharedPairs, "add", "pairs")
    count(run, "sum_batches", "single")
    return counts


def payload(rng, points):
    """Plain, 10% filled, signed, 30 orders of magnitude apart in and between columns, local, and a single point."""
    n, distances = len(points), np.square(points - points[0]).sum(axis=1)
    columns = [
        rng.random(n),
        rng.poisson(0.1, n) * 1e15,
        np.round(rng.normal(0.5, 1, n), 1) * 1e-15,
        10 ** rng.uniform(-15, 15, n),
        (distances <= np.quantile(distances, 0.1)) * rng.random(n),
        np.arange(n) == n // 2,
    ]
    return np.column_stack(columns)


@functools.cache
def judged(shape, d, n=700, m=90):
    rng = np.random.default_rng(d)
    case = shape(rng, n, d)
    at, weights = shapes.locations(rng, case, m), payload(rng, case.points)
    return case, at, weights, [Reference(case.points, at, case.bw, column) for column in weights.T]


def check(references, values, **options):
    assert values.shape[-1] == len(references)
    for column, reference in enumerate(references):
        reference.check(values[..., column], **options)


def check_both_scales(references, points, at, bw, weights, rtol=1e-5, atol=0.0, **options):
    """Densities from dense weights, and logs from sparse ones."""
    options.update(rtol=rtol, atol=atol)
    check(references, gpukde.evaluate(points, at, bw, weights=weights, **options), rtol=rtol, atol=atol)
    kept = np.flatnonzero((weights >= 0).all(axis=0))
    logs = gpukde.evaluate(points, at, bw, weights=sparse.csr_array(weights[:, kept]), log=True, **options)
    check([references[column] for column in kept], logs, rtol=rtol, log=True)


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_pairs(backend, sharing, shape):
    index = shapes.SHAPES.index(shape)
    for d, method, rtol in ((2, "pruned", 1e-5), ((1, 8, 40)[index % 3], ("direct", "pruned")[index % 2], 1e-12)):
        case, at, weights, references = judged(shape, d)
        check_both_scales(references, case.points, at, case.bw, weights, rtol, method=method, backend=backend)
    assert sharing["pairs"] == 4


@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_lattice(backend, monkeypatch, sharing, shape):
    # Every value that the lattice certifies is kept, and judged.
    monkeypatch.setattr(tuning, "MOST_REDONE", 2)
    for d, rtol in ((1, 1e-9), (2, 1e-5)) if backend == "cpu" else ((1, 1e-5),):
        case, at, weights, references = judged(shape, d)
        check_both_scales(references, case.points, at, case.bw, weights, rtol, method="lattice", backend=backend)
    assert sharing["lattice"]


@pytest.mark.parametrize(("d", "size", "rtol"), [(2, 19, 1e-5), (3, 5, 1e-2)])
@pytest.mark.parametrize("share", [0, 1e-3])
def test_lattice_on_a_grid_and_off_it(backend, sharing, rng, d, size, rtol, share):
    points, grid = rng.random((500, d)), gpukde.Grid(*np.linspace([-0.5] * d, [1.7, 1.2, 1][:d], size).T)
    weights = payload(rng, points)
    references = [Reference(points, grid_rows(grid), 0.4, column) for column in weights.T]
    options = {"rtol": rtol, "atol": share * references[0].density.max()}
    for at in (grid, grid_rows(grid)):
        values = gpukde.evaluate(points, at, 0.4, weights=weights, method="lattice", backend=backend, **options)
        check(references, values, **options)
    assert sharing["lattice"] == 2
    assert not sharing["single"]


@pytest.mark.parametrize("kernel", KERNELS)
def test_kernels_and_factors(backend, sharing, rng, kernel):
    points, at = rng.normal(size=(400, 2)), 1.5 * rng.normal(size=(70, 2))
    weights = payload(rng, points)
    for factors, method in ((None, "direct"), (rng.uniform(0.2, 3, 400), "pruned")):
        options = {"kernel": kernel, "bw_factors": factors}
        judges = [Mixture(points, 0.3, weights=column, **options).at(at) for column in weights.T]
        check_both_scales(judges, points, at, 0.3, weights, method=method, backend=backend, **options)
    assert sharing["pairs"] == 4


@pytest.mark.parametrize(
    ("kernel", "method"), [("gaussian", "lattice"), ("gaussian", "pruned"), ("biweight", "pruned")]
)
@pytest.mark.parametrize("domain", [{"bounds": [(0, 1), (0, None)]}, {"period": [1, None], "bounds": [None, (0, 1)]}])
def test_walls_and_periods(backend, monkeypatch, sharing, rng, kernel, method, domain):
    monkeypatch.setattr(tuning, "MOST_REDONE", 2)
    points, grid = rng.random((300, 2)), gpukde.Grid(np.linspace(-0.1, 1.1, 9), np.linspace(-0.2, 1, 7))
    weights, options = payload(rng, points), {"kernel": kernel, **domain}
    judges = [Mixture(points, 0.15, weights=column, **options).at(grid_rows(grid)) for column in weights.T]
    for at in (grid, grid_rows(grid)):
        check_both_scales(judges, points, at, 0.15, weights, method=method, backend=backend, **options)
    # Pairs take a pass for each image, and a lattice takes one in all.
    assert sharing["lattice"] == 4 if method == "lattice" else sharing["pairs"] > 4


@pytest.mark.parametrize("method", ["pruned", "lattice"])
def test_weights_beyond_what_a_channel_holds(backend, sharing, rng, method):
    points, at = np.append(rng.normal(size=300), 40), np.linspace(-5, 45, 60)
    plain = np.linspace(1, 9, 301)
    weights = np.column_stack([plain, 1e307 * plain, 1e-305 * plain, np.append(np.full(300, 1e-200), 1e50)])
    references = [Reference(points, at, 0.5, column) for column in weights.T]
    check_both_scales(references, points, at, 0.5, weights, method=method, backend=backend)
    assert sharing["single"] >= 6


@pytest.mark.parametrize("method", ["pruned", "lattice"])
def test_logs_are_finite_however_far_out(backend, sharing, rng, method):
    points, at = rng.normal(size=(300, 1)), rng.normal(size=(100, 1))
    at[:20] *= np.logspace(0, 140, 20)[:, None]
    weights = rng.random((300, 3))
    references = [Reference(points, at, 0.2, column) for column in weights.T]
    check_both_scales(references, points, at, 0.2, weights, method=method, backend=backend)
    assert sharing["single"] >= 3


@pytest.mark.parametrize("method", ["direct", "pruned", "lattice"])
@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array])
def test_blocks_and_batches(backend, monkeypatch, sharing, rng, method, container):
    monkeypatch.setattr(tuning, "BLOCK_ENTRIES", 6000)
    monkeypatch.setattr(tuning, "PAIR_WIDTH", 40)
    points = rng.normal(size=(200, 1))
    weights = np.hstack([payload(rng, points) for _ in range(7)])
    references = [Reference(points, points, 0.5, column) for column in weights.T]
    check(references, gpukde.evaluate(points, points, 0.5, weights=container(weights), method=method, backend=backend))
    assert sharing["lattice" if method == "lattice" else "pairs"] >= 4
