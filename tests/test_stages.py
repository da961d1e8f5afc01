"""What happens before and between the lattices of one job: merging ties, culling, and planning again."""

import numpy as np
import pytest

import gpukde
from gpukde.engine import run, tuning
from gpukde.engine.planner import choice
from tests.mixture import Mixture
from tests.reference import Reference


@pytest.fixture
def lattices_win(monkeypatch):
    """Any lattice that is priced is taken."""

    def choose(job, point_set, targets, m, method, first):
        found = choice.choose(job, point_set, targets, m, method, first)
        return found._replace(by_lattice=found.lattice is not None)

    monkeypatch.setattr(run, "choose", choose)


@pytest.mark.parametrize("weighted", [False, True])
def test_ties_are_merged_before_a_lattice(backend, stages, monkeypatch, rng, weighted):
    monkeypatch.setattr(tuning, "TIES_GAIN", -np.inf)
    points, at = np.round(rng.normal(size=(3000, 2))), rng.normal(size=(100, 2))
    weights = rng.random(3000) if weighted else None
    values = gpukde.evaluate(points, at, 0.5, weights=weights, method="lattice", backend=backend)
    Reference(points, at, 0.5, weights).check(values)
    assert stages[0].n == len(np.unique(points, axis=0))


def test_outliers_do_not_spoil_a_tight_tolerance_in_the_bulk(stages, rng):
    points = np.vstack([rng.normal(0, 0.1, (20_000, 3)), rng.normal(0, 500, (3, 3))])
    values = gpukde.evaluate(points, points[:2000], 1.0, rtol=1e-10, method="lattice", backend="cpu")
    Reference(points, points[:50], 1.0).check(values[:50], 1e-10)
    assert stages[0].method.guarded
    assert stages[0].left == 0


def test_a_few_locations_are_not_worth_culling_for(stages, monkeypatch, rng):
    monkeypatch.setattr(run, "cull", None)
    points = rng.normal(size=(30_000, 3))
    at = np.vstack([points[:50], [[12, 0, 0]]])
    Reference(points, at, 0.5).check(gpukde.evaluate(points, at, 0.5, method="lattice", backend="cpu"))
    assert stages[0].left


def test_stalled_slopes_get_a_finer_lattice(stages, lattices_win, monkeypatch, rng):
    monkeypatch.setattr(tuning, "PROBE_LATENCIES", 0)
    points = rng.normal(size=(3000, 2)) * [1, 0.03]
    gradient = gpukde.KDE(points, 1.0, backend="cpu").gradient(points)
    Mixture(points, 1.0).at(points[:100], True).check_gradient(gradient[:100])
    assert stages[1].left == stages[1].m > 1000
    assert stages[2].left < stages[2].m / 10
