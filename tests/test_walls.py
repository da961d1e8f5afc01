"""Walls and periods that a lattice folds into its bands, on points that fill their box so that every image counts."""

import numpy as np
import pytest

import gpukde
from tests import shapes
from tests.test_members import check_members, small_lattices  # noqa: F401

pytestmark = pytest.mark.usefixtures("fast_loops", "small_lattices")
DOMAINS = {
    "walls": {"bounds": [(0, 1), (0, 1)]},
    "one wall": {"bounds": [(0, None), None]},
    "wall and period": {"bounds": [None, (-0.3, 1)], "period": [1, None]},
}


def filled(rng, n, d, bw, weights=None):
    return shapes.clusters(rng, n, d)._replace(points=rng.random((n, d)), bw=bw, weights=weights)


def around(rng, m, d):
    """Some locations lie on the walls, and some beyond."""
    return rng.uniform(-0.2, 1.2, (m, d)).clip(rng.choice([0, -1], (m, d)), rng.choice([1, 2], (m, d)))


@pytest.mark.parametrize("domain", DOMAINS)
def test_one_lattice_serves_every_image(backend, rng, stages, domain):
    case, grid = filled(rng, 400, 2, 0.08), gpukde.Grid(rng.permutation(np.linspace(-0.1, 1, 12)), np.linspace(1, 0, 7))
    for at in (grid, around(rng, 60, 2)):
        stages.clear()
        check_members(case, at, backend, "density", method="lattice", cells=2, **DOMAINS[domain])
        assert [stage.left for stage in stages] == [0, 0]
    # Leaving one out must not read the lattice that the densities have left in the cache.
    check_members(case, at, backend, method="lattice", cells=2, **DOMAINS[domain])


@pytest.mark.parametrize("options", [{"bounds": [(0, 1)]}, {"period": [1]}], ids=["walls", "period"])
@pytest.mark.parametrize("bw", [0.002, 0.3, 4])
def test_narrow_and_wide_kernels(rng, options, bw):
    case = filled(rng, 60, 1, bw, rng.normal(1, 1, 60))
    check_members(case, around(rng, 60, 1), "cpu", "density gradient", (1e-3, 1e-11), "lattice", cells=40, **options)


def test_tails_get_their_images_afterwards(backend, rng, stages):
    """The points lie in one corner, with one far along the wall, and have an offset."""
    case = filled(rng, 1200, 2, 0.2)
    case.points[0, 0] = 300
    at = np.vstack([around(rng, 40, 2) * [12, 7], [[300, 0]]])
    case, options = case._replace(points=case.points + 1024), {"bounds": [(1024, None), None], "period": [None, 8]}
    check_members(case, at + 1024, backend, "density gradient", method="lattice", cells=2, **options)
    assert 0 < stages[0].left < len(at)
