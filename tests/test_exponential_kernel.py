"""The exponential kernel in 2-D and 3-D, where a mixture of Gaussians stands in for it."""

import numpy as np
import pytest

import gpukde
from gpukde.engine import run, tuning
from gpukde.engine.mixture import sums
from gpukde.engine.mixture.rule import make_rule
from gpukde.engine.planner import choice, mixture_costs
from tests import shapes
from tests.mixture import Mixture
from tests.reference import grid_rows


@pytest.fixture
def left(monkeypatch):
    """Takes a mixture wherever it can serve, and records the share of the locations that it leaves each time."""
    shares = []

    def add_mixture(job, method, point_set, targets, *rest):
        failures = sums.add_mixture(job, method, point_set, targets, *rest)
        shares.append(len(failures) / targets.size)
        return failures

    def cost(job, point_set, m, seen, pairs, price):
        found = mixture_costs.mixture_cost(job, point_set, m, seen, pairs._replace(total=np.inf), lambda term: 0.0)
        return found and found._replace(total=0)

    monkeypatch.setattr(tuning, "PROBE_LATENCIES", 0)
    monkeypatch.setattr(tuning, "TINY_WORK", 0)
    monkeypatch.setattr("gpukde.engine.accuracy.SMALL_JOB", 0)
    monkeypatch.setattr(choice, "mixture_cost", cost)
    monkeypatch.setattr(run, "add_mixture", add_mixture)
    return shares


@pytest.mark.parametrize("slopes", [False, True])
@pytest.mark.parametrize(
    ("cusp", "tolerance", "depth"), [(0.25, 2e-3, 14), (0.06, 2e-6, 36), (1e-4, 2e-6, 690), (0.03, 2e-10, 50)]
)
def test_rule_holds_between_the_distances_that_it_was_fitted_at(cusp, tolerance, depth, slopes):
    _, widths, heights, _ = rule = make_rule(cusp, tolerance, depth, slopes)
    r = np.concatenate([[0], np.geomspace(1e-16, 1, 8000), np.linspace(1, 45, 4000) ** 2])
    allowed, units = tolerance * np.exp(-r) + np.exp(-depth), np.exp(-np.square(r[:, None] / widths) / 2)
    for cusp_height, terms in [(cusp, units * heights), (1, units * heights * r[:, None] / widths**2)][: 1 + slopes]:
        assert (abs(terms.sum(axis=1) + cusp_height * np.exp(-r / cusp) - np.exp(-r)) <= allowed).all()
        for k in range(0, len(widths), 4):
            assert (terms[:, k + 1 :].sum(axis=1) <= rule.after(k, slopes) * units[:, k] * (1 + 1e-12) + 1e-300).all()


def check(case, at, member, backend="cpu", every=1, log=False, rtol=1e-5, atol=0.0, **options):
    options = {"kernel": "exponential", "weights": case.weights, **options}
    kde = gpukde.KDE(case.points, case.bw, backend=backend, rtol=rtol, atol=atol, **options)
    if member == "pdf":
        values = (kde.logpdf if log else kde.pdf)(at)
    else:
        values = kde.leave_one_out(log=log) if at is None else kde.gradient(at, log=log)
    nodes = case.points if at is None else grid_rows(at) if isinstance(at, gpukde.Grid) else at
    rows = np.arange(0, len(nodes), every)
    judge = Mixture(case.points, case.bw, cells=2, **options).at(
        nodes[rows], member == "gradient", rows if at is None else None
    )
    (judge.check_gradient if member == "gradient" else judge.check)(
        values.reshape(len(nodes), -1)[rows], rtol, atol, log
    )


@pytest.mark.parametrize(("d", "member", "log"), [(2, "pdf", False), (3, "pdf", True), (2, "gradient", True)])
def test_locations_on_beside_and_far_from_the_points(backend, left, rng, d, member, log):
    case = shapes.padded(rng.normal(size=(300, d)), 0.4)._replace(weights=rng.uniform(0.1, 1, 300))
    steps = np.append(0, np.geomspace(1e-9, 20, 58))[:, None] * rng.normal(size=(59, d))
    check(case, np.vstack([case.points[:59] + steps, np.full(d, 1e3)]), member, backend, log=log)
    assert 0 < left[0] < 0.2


@pytest.mark.parametrize("shape", [*shapes.SHAPES[::2], *map(shapes.Generated, range(3))])
def test_awkward_data(left, rng, shape):
    case, member = shape(rng, 1500, 2), ("pdf", "gradient")[len(shape.__name__) % 2]
    check(case, gpukde.Grid(*np.linspace(*case.box, 24).T), member, every=13)
    assert left


@pytest.mark.parametrize(("rtol", "atol"), [(0.1, 0), (1e-5, 1e-4), (1e-9, 0)])
def test_tolerances_with_both_signs(left, rng, rtol, atol):
    case = shapes.padded(rng.normal(size=(1000, 2)), 0.3)._replace(weights=rng.uniform(-0.5, 1, 1000))
    check(case, shapes.locations(rng, case, 60), "pdf", rtol=rtol, atol=atol)
    assert len(left) == 2


@pytest.mark.parametrize("member", ["pdf", "gradient", "leave_one_out"])
def test_walls_and_periods(left, rng, member):
    case = shapes.padded(rng.uniform(size=(400, 2)), 0.06)
    at = None if member == "leave_one_out" else gpukde.Grid(*np.linspace([-0.1, -1], [1, 2], 12).T)
    check(case, at, member, every=7, bounds=[(0, None), None], period=[None, 1.0])
    assert left[0] < 0.1


def test_locations_out_to_where_the_density_underflows(left, rng):
    case = shapes.padded(rng.normal(size=(20_000, 2)), 1.0)
    check(case, gpukde.Grid(np.linspace(0, 500, 300), np.linspace(0, 9, 300)), "pdf", every=1501, log=True)
    assert 0.1 < left[0] < 0.3


def test_ties_are_merged_first(left, monkeypatch, rng):
    sizes, add_mixture = [], run.add_mixture
    monkeypatch.setattr(run, "add_mixture", lambda *call: sizes.append(call[2].n) or add_mixture(*call))
    monkeypatch.setattr(tuning, "TIES_GAIN", 0)
    case = shapes.padded(rng.normal(size=(8000, 2)).round(1).clip(-1, 1), 0.5)
    check(case, gpukde.Grid(*np.linspace(*case.box, 100).T), "pdf", every=203)
    assert sizes == [21 * 21]


def test_gradient_with_a_tilt(left, monkeypatch, rng):
    monkeypatch.setattr(tuning, "LEAST_SLOPE_LATTICE", 0)
    case = shapes.padded(rng.normal(size=(500, 2)), 0.3)._replace(bw=np.array([[0.1, 0.07], [0.07, 0.2]]))
    check(case, case.points[:40] + 0.01, "gradient")
    assert left == [0, 0]


@pytest.mark.parametrize("member", ["pdf", "gradient", "leave_one_out"])
def test_large_job_takes_lattices_by_itself(stages, rng, member):
    case = shapes.padded(rng.normal(size=(40_000, 2)), 0.5)
    check(case, None if member == "leave_one_out" else case.points, member, every=3001, log=member != "pdf")
    assert len(stages) > 10


def test_plan_names_the_mixture_only_for_large_jobs(rng):
    points = rng.normal(size=(100_000, 2))
    plans = [gpukde.explain(x, x, 0.3, kernel="exponential", backend="cpu") for x in (points, points[:3000])]
    assert [(plan.method, "Mixture" in repr(plan)) for plan in plans] == [("lattice", True), ("pruned", False)]
