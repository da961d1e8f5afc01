"""The lattice method: its bound, and every value that comes of it."""

import functools

import numpy as np
import pytest

import gpukde
from gpukde.backend import registry
from gpukde.backend.cpu.lattice_tasks import CpuLattice
from gpukde.backend.records import Budget
from gpukde.engine import run, tuning
from gpukde.engine.accuracy import make_whitening
from gpukde.engine.job import Job, PointSet, Targets
from gpukde.engine.lattice import bands, culling, spline
from gpukde.engine.lattice import sums as lattice
from gpukde.engine.lattice.core import Core
from gpukde.engine.lattice.window import Window
from gpukde.engine.planner import candidates, lattice_costs
from gpukde.engine.points import Points
from gpukde.engine.tables import GridTable
from gpukde.interop.tables import HostTable
from tests import shapes
from tests.reference import Reference, grid_rows
from tests.test_accuracy import check_both_scales


@pytest.fixture(autouse=True)
def small_lattices(monkeypatch):
    """Small inputs are culled too, and lattices stay of a size that the emulator gets through."""
    monkeypatch.setattr(tuning, "LEAST_CULLED", 1000)
    monkeypatch.setattr(tuning, "CULLING_TERM", 1e-9)
    monkeypatch.setattr(tuning, "CULLING_CELLS", {1: 192, 2: 96, 3: 20})
    monkeypatch.setattr(tuning, "LATTICE_BYTES", ((4e7, 0),))


@functools.cache
def judged(shape, d, on_grid):
    rng = np.random.default_rng(d)
    case = shape(rng, 4000, d)
    if on_grid:
        at = gpukde.Grid(
            *(
                np.linspace(*ends, size)
                for ends, size in zip(case.box.T, ([900], [37, 33], [9, 11, 8])[d - 1], strict=True)
            )
        )
    else:
        at = shapes.locations(rng, case, 600)
    return case, at, Reference(case.points, grid_rows(at) if on_grid else at, case.bw, case.weights)


def sweep(backend, shape, d, on_grid):
    case, at, reference = judged(shape, d, on_grid)
    for rtol in (1e-2, 1e-5, 1e-9, 1e-12):
        options = {"rtol": rtol, "method": "lattice", "backend": backend}
        if backend == "cpu" or d < 3:
            check_both_scales(reference, case.points, at, case.bw, case.weights, **options)
        elif rtol in (1e-2, 1e-5):
            reference.check(gpukde.evaluate(case.points, at, case.bw, weights=case.weights, **options), rtol)


@pytest.mark.parametrize("on_grid", [True, False])
@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("shape", [*shapes.SHAPES, *map(shapes.Generated, (8, 9))])
@pytest.mark.sweep
def test_every_value(backend, stages, shape, d, on_grid):
    sweep(backend, shape, d, on_grid)
    assert stages


@pytest.mark.parametrize("on_grid", [True, False])
@pytest.mark.parametrize("d", [1, 2, 3])
def test_the_lattice_does_most_of_the_work(backend, stages, monkeypatch, d, on_grid):
    monkeypatch.setattr(tuning, "LATTICE_BYTES", ((2e8, 0),))
    case, at, _ = judged(shapes.clusters, d, on_grid)
    gpukde.evaluate(case.points, at, case.bw, method="lattice", backend=backend)
    assert stages[0].left < 0.5 * stages[0].m


def test_the_sweep_fails_with_a_bound_ten_times_too_small(backend, monkeypatch):
    monkeypatch.setattr(spline, "ALIASES", spline.ALIASES / 10)
    monkeypatch.setattr(bands, "envelope", spline.envelope.__wrapped__)
    monkeypatch.setattr(candidates, "_menu", candidates._menu.__wrapped__)
    with pytest.raises(AssertionError, match="times what is allowed"):  # noqa: PT012
        for shape in shapes.SHAPES:
            sweep(backend, shape, 2, on_grid=True)


def check_one_point(method, place):
    """Errors add up over points and multiply over axes, so this is all that the bound rests on."""
    backend, distances = registry.cpu(1), np.linspace(-42, 42, 2001)
    points = Points(HostTable(np.array([[place]])), None, backend)
    job = Job(backend, points, make_whitening(points.box, np.ones(1), None), Budget(1e-5, -np.inf), None)
    point_set = PointSet(1, 1.0, 1, None, functools.partial(points.chunks, backend, 1))
    targets = Targets(backend, GridTable((distances,), (0,)))
    values, uppers = lattice._read(job, method, point_set, targets, lambda done: None, [], None)
    exact, cut_off = (np.exp(200 * np.log(2) - t**2 / 2) for t in (distances - place, method.reach))
    allowed = np.abs(uppers - values) + 3 * cut_off + 2e-16 * ((distances - place) ** 2 + 300) * exact
    assert not distances[~(np.abs(values - exact) <= allowed)].tolist(), (method[:5], place)


@pytest.mark.parametrize("ratio", [None, 1, 2, 16, "finest"])
@pytest.mark.parametrize("order", spline.ORDERS)
def test_the_bound_holds_for_one_point_at_any_distance(order, ratio):
    for step in spline.STEPS:
        if ratio == "finest":
            reader = spline.Spline(12, step)
        else:
            reader = ratio and spline.Spline(order if ratio == 1 else 8 if order < 8 else 12, step * ratio)
        reach = min(spline.MOST_PHASE / (reader.step if reader else step), 39.5)
        if reach < 4:
            continue
        for guarded, place in [(False, step * u) for u in np.linspace(0, 1, 9)] + [(True, 1 + 2 * step), (True, -7.3)]:
            window = Window((0.0,), (0.0,), (1.0,))
            check_one_point(
                lattice.LatticeMethod(spline.Spline(order, step), window, guarded, reach, reader, 43), place
            )


@pytest.mark.parametrize("gathers", [False, True])
@pytest.mark.parametrize("order", spline.ORDERS[:-1])
def test_the_bound_holds_for_a_core_beyond_its_own_reach(order, gathers):
    rim, cells = spline.Spline(12, 1 / 8), b"\1" * tuning.CULLING_CELLS[1]
    for step in spline.STEPS[:15]:
        core = Core(spline.Spline(order, step), Window((0.0,), (0.0,), (1.0,)), cells, 0.01)
        method = lattice.LatticeMethod(
            rim, Window((0.0,), (-0.7,), (2.0,)), False, 24, rim if gathers else None, 43, core
        )
        for place in step * np.linspace(0, 1, 5):
            check_one_point(method, place)


@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("shape", [shapes.clusters, shapes.ties, shapes.hard_edges, shapes.wild_weights])
def test_atol_buys_a_cheaper_spline(backend, stages, shape, d):
    case, at, reference = judged(shape, d, True)
    options = {"weights": case.weights, "method": "lattice", "backend": backend}
    for share in (1e-2, 1e-4, 1e-12):
        atol = share * reference.density.max()
        reference.check(gpukde.evaluate(case.points, at, case.bw, rtol=1e-9, atol=atol, **options), 1e-9, atol)
    rough, fine = stages[0].method.spline, stages[-1].method.spline
    assert rough.step > fine.step or rough.order < fine.order


def test_a_grid_in_any_order_and_spacing(backend, stages, rng):
    case = shapes.clusters(rng, 4000, 2)
    grid = gpukde.Grid(rng.uniform(*case.box[:, 0], 45), np.append(np.linspace(*case.box[::-1, 1], 33), [1e300, -1e9]))
    values = gpukde.evaluate(case.points, grid, case.bw, method="lattice", backend=backend)
    assert stages[0].method.reader is None
    assert not values[:, -2:].any()
    Reference(case.points, grid_rows(grid).reshape(45, 35, 2)[:, :-2], case.bw).check(values[:, :-2])


@pytest.mark.parametrize(("d", "sizes"), [(2, (333, 270)), (3, (50, 45, 70))])
def test_a_fine_grid_is_read_off_a_second_lattice_by_bands(stages, monkeypatch, rng, d, sizes):
    monkeypatch.setattr(lattice_costs, "_READER_LATENCIES", -1000)
    monkeypatch.setattr(CpuLattice, "gather", None)
    points, grid = rng.normal(size=(500, d)), gpukde.Grid(*(rng.permutation(np.linspace(-5, 5, k)) for k in sizes))
    values = gpukde.evaluate(points, grid, 2.0, method="lattice", backend="cpu")
    assert stages[0].method.reader
    assert stages[0].left == 0
    Reference(points, grid_rows(grid)[::97], 2.0).check(values.ravel()[::97])


def test_locations_that_are_not_finite(backend):
    case, at, reference = judged(shapes.clusters, 2, False)
    strange = np.vstack([at, [np.nan, 0], [0, np.inf], [1e308, -1e308]])
    values = gpukde.evaluate(case.points, strange, case.bw, method="lattice", backend=backend)
    np.testing.assert_array_equal(values[-3:], [np.nan, 0, 0])
    reference.check(values[:-3])


@pytest.mark.parametrize("on_grid", [True, False])
def test_pieces_and_batches(backend, monkeypatch, on_grid):
    monkeypatch.setattr(tuning, "CHUNK_ROWS", 1500)
    monkeypatch.setattr(tuning, "BATCH_ROWS", 250)
    monkeypatch.setattr(tuning, "SPREAD_ROWS", 700)
    for shape in (shapes.far_wider, shapes.signed_weights):
        case, at, reference = judged(shape, 2, on_grid)
        check_both_scales(reference, case.points, at, case.bw, case.weights, method="lattice", backend=backend)


@pytest.mark.parametrize("rtol", [1e-9, 1e-12])
def test_many_equal_points_do_not_pile_up_rounding(backend, stages, rtol):
    at = np.linspace(-3, 3, 64)
    values = gpukde.evaluate(np.full(1_000_000, 0.1), at, 1.0, rtol=rtol, method="lattice", backend=backend)
    Reference([0.1], at, 1.0).check(values, rtol)
    assert stages[0].left == 0


@pytest.mark.parametrize(("d", "bw"), [(1, 2e-5), (2, 0.03), (3, 0.3)])
def test_threads_share_a_large_lattice(monkeypatch, rng, d, bw):
    monkeypatch.setattr("gpukde.backend.cpu.lattice_tasks._COPIED_NODES", 1000)
    points = np.vstack([rng.normal(size=(60_000, d)), 40 * rng.normal(size=(500, d))])
    results = [gpukde.evaluate(points, points, bw, method="lattice", backend="cpu", threads=8) for _ in range(2)]
    np.testing.assert_array_equal(*results)
    Reference(points, points[::200], bw).check(results[0][::200])


def test_a_hard_edge_gets_a_second_lattice_on_fewer_points(backend, stages, rng):
    points, at = rng.uniform(size=200_000), np.linspace(-0.3, 1.3, 40_000)
    values = gpukde.evaluate(points, at, 0.01, rtol=1e-7, method="lattice", backend=backend)
    assert stages[1].n < 0.5 * len(points)
    Reference(points, at[::200], 0.01).check(values[::200], 1e-7)


@pytest.mark.parametrize("log", [False, True])
def test_tails_need_few_points(backend, monkeypatch, rng, log):
    kept = []

    def cull(*arguments):
        job, point_set = culling.cull(*arguments)
        kept.append(point_set.n)
        return job, point_set

    monkeypatch.setattr(run, "cull", cull)
    points, grid = rng.normal(size=(100_000, 2)), gpukde.Grid(*[np.linspace(-9, 9, 24)] * 2)
    values = gpukde.evaluate(points, grid, 0.15, log=log, method="lattice", backend=backend)
    assert 0 < kept[0] < 0.05 * len(points)
    Reference(points, grid_rows(grid), 0.15).check(values, log=log)


def test_more_than_three_dimensions_are_refused():
    with pytest.raises(ValueError, match="lattice.*up to 3 dimensions"):  # noqa: RUF043
        gpukde.KDE(np.eye(4), 1, method="lattice")
