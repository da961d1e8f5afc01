"""Dask's tasks share one lattice, its blur and its tails."""

import itertools
import pickle
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from dask.sizeof import sizeof

import gpukde
from gpukde.dask import graphs, sharing
from gpukde.engine import parts
from tests import shapes
from tests.mixture import Mixture
from tests.reference import Reference, grid_rows


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """Counts the steps, and the locations and points of the tails."""
    calls, read_sum, sum_at = Counter(), parts.read_sum, sharing._sum_at

    def read(*arguments):
        values, left = read_sum(*arguments)
        calls.update(blurs=1, left=len(left.rows), cores=sum(bool(method.core) for method in arguments[1].methods))
        calls.update(needs_core=left.needs_core(arguments[1]))
        return values, left

    def add(recipe, locations, rows, points):
        calls["points"] = max(calls["points"], sum(len(x) for x, _ in points))
        calls["tails"] += bool(len(rows) and points)
        return sum_at(recipe, locations, rows, points)

    monkeypatch.setattr(parts, "read_sum", read)
    monkeypatch.setattr(sharing, "_sum_at", add)
    with dask.config.set(scheduler="sync"):
        yield calls


def wide_grid(case, size, bandwidths=25):
    low, high = case.box + np.outer([-1, 1], bandwidths * np.max(case.bw))
    return gpukde.Grid(*np.linspace(low, high, size).T)


@pytest.mark.parametrize("sent", [0, 1 << 21])
@pytest.mark.parametrize(
    ("shape", "d", "log"),
    [(shapes.sorted_input, 1, True), (shapes.wild_weights, 2, True), (shapes.signed_weights, 2, False)],
)
def test_the_tails_are_exact(calls, monkeypatch, rng, shape, d, log, sent):
    monkeypatch.setattr(sharing, "_MOST_SENT", sent)
    case = shape(rng, 11_000, d)
    grid, lazy = wide_grid(case, 400 if d == 1 else 24), da.from_array(case.points, (500, -1))
    values = gpukde.evaluate(lazy, grid, case.bw, weights=case.weights, log=log, method="lattice", backend="cpu")
    Reference(case.points, grid_rows(grid), case.bw, case.weights).check(values.compute(), log=log)
    assert calls["blurs"] == 1
    assert 0 < calls["left"] < np.prod(grid.shape)


@pytest.mark.parametrize("log", [False, True])
def test_images_find_their_points(calls, rng, log):
    points = rng.normal([0.1, 0.2], 0.02, (600, 2)).clip(0, 1)
    at, options = rng.random((100, 2)) * 1.1, {"bounds": [(0, 1), None], "period": [None, 1]}
    at[0] = np.nan
    values = gpukde.evaluate(da.from_array(points, (200, 2)), at, 0.01, log=log, method="lattice", **options)
    assert np.isnan(values[0])
    Mixture(points, 0.01, **options).at(at[1:]).check(values[1:], log=log)
    assert calls["blurs"] == 1
    assert calls["left"] > 1


@pytest.mark.parametrize("period", [None, 9])
def test_locations_that_are_not_finite(calls, rng, period):
    points, at = rng.normal(size=900), np.array([np.nan, 0, 1, np.inf])
    values = gpukde.evaluate(da.from_array(points, 300), at, 0.3, period=period, method="lattice")
    np.testing.assert_allclose(values, gpukde.evaluate(points, at, 0.3, period=period), 1e-5)
    assert calls["blurs"] == 1


@pytest.mark.parametrize(("m", "tasks"), [(10, 1), (3000, 4)])
def test_only_many_locations_in_the_tails_are_shared_out(calls, rng, m, tasks):
    points, at = rng.random(800), np.linspace(0, 30, m)
    values = gpukde.evaluate(da.from_array(points, 200), at, 1, method="lattice", log=True)
    Reference(points[:, None], at[:, None], 1).check(values, log=True)
    assert calls["tails"] == tasks


def test_only_a_few_points_of_the_rim_travel(calls, monkeypatch, rng):
    points, grid = rng.normal(size=(3_000_000, 2)), gpukde.Grid(*[np.linspace(-7, 7, 300)] * 2)
    lazy, sent, spread = da.from_array(points, (10**6, 2)) + 0, [], sharing._spread

    def spread_and_send_the_first(*arguments):
        """One that has been sent has lost its rim, so its block is searched again."""
        kept = spread(*arguments)
        sent.append(pickle.loads(pickle.dumps(kept)))
        assert kept.rim
        assert sizeof(kept) > sizeof(sent[-1]) > kept.lattices[0].lattices[0].nbytes
        return kept if sent[1:] else sent[0]

    monkeypatch.setattr(sharing, "_spread", spread_and_send_the_first)
    values = gpukde.evaluate(lazy, grid, 0.08, log=True, backend="cpu").compute()
    np.testing.assert_allclose(values, gpukde.evaluate(points, grid, 0.08, log=True, backend="cpu"), 0, 2e-5)
    assert (calls["blurs"], calls["cores"], calls["needs_core"]) == (1, 1, 0)
    assert 0 < calls["points"] < len(points) / 100


@pytest.mark.parametrize("threads", [None, 2])
def test_a_task_takes_one_thread_unless_it_is_told(monkeypatch, rng, threads):
    used, spread = set(), parts.spread_part
    monkeypatch.setattr("gpukde.backend.registry.default_threads", lambda: 3)
    monkeypatch.setattr(parts, "spread_part", lambda *call: used.add(call[-1].threads) or spread(*call))
    gpukde.evaluate(da.from_array(rng.random(600), 300), [0.5], 0.1, method="lattice", threads=threads).compute()
    assert used == {threads or 1}


def test_each_step_may_take_another_back_end(gpu, calls, monkeypatch, rng):
    names, fastest = itertools.cycle([gpu, "cpu", gpu]), sharing.dispatch.fastest
    monkeypatch.setattr(
        sharing.dispatch,
        "fastest",
        lambda step, request, *_, **__: fastest(step, request._replace(backend=next(names))),
    )
    case = shapes.wild_weights(rng, 2000, 2)
    grid, lazy = wide_grid(case, 12), da.from_array(case.points, (1000, 2))
    for _ in range(2):
        values = gpukde.evaluate(lazy, grid, case.bw, weights=case.weights, log=True, method="lattice").compute()
        Reference(case.points, grid_rows(grid), case.bw, case.weights).check(values, log=True)
    assert calls["blurs"] == 2
    assert calls["left"]


def test_partitions_that_must_be_read_share_in_small_teams(calls, monkeypatch, rng):
    monkeypatch.setattr(graphs, "_TEAM_ROWS", 2000)
    points, at = rng.normal(size=5000), np.linspace(-9, 9, 300)
    values = gpukde.evaluate(da.from_array(points, 1000) + 0, at, 0.1, method="lattice")
    Reference(points[:, None], at[:, None], 0.1).check(values)
    assert calls["blurs"] == 2


def test_a_partition_in_memory_that_was_made_anew(monkeypatch, rng):
    monkeypatch.setattr(graphs, "_LEAST_JOINED", 0)
    with dask.config.set(scheduler="threads", num_workers=2):
        lazy = da.from_array(rng.normal(size=(2000, 2)), (1000, 2))
        values = gpukde.evaluate(lazy, gpukde.Grid([0, 1], [0, 1]), 0.3, method="lattice")
        lazy.dask[lazy.name, 1, 0][:] *= 3
        with pytest.raises(ValueError, match="other rows when it was read again"):
            values.compute()


@pytest.mark.parametrize("options", [{"bw": [[1, 0.5], [0.5, 1]], "bounds": [(-9, 9), None]}, {"bw": 1e-4}])
def test_without_a_lattice_each_block_is_summed_alone(calls, monkeypatch, rng, options):
    monkeypatch.setattr(graphs, "_LEAST_SHARED", 0)
    points, at = rng.normal(size=(400, 2)), rng.normal(size=(30, 2))
    values = gpukde.evaluate(da.from_array(points, (40, 2)), at, log=True, **options)
    np.testing.assert_allclose(values, gpukde.evaluate(points, at, log=True, **options), 1e-10)
    assert not calls["blurs"]


def test_a_sparse_lattice_is_not_shared(calls):
    case = shapes.Generated(26)(np.random.default_rng(26), 400_000, 2)
    grid, options = gpukde.Grid(*np.linspace(*case.box, 512).T), {"weights": case.weights, "backend": "cpu"}
    values = gpukde.evaluate(da.from_array(case.points, (100_000, 2)), grid, case.bw, **options).compute()
    np.testing.assert_allclose(values, gpukde.evaluate(case.points, grid, case.bw, **options), 2e-5, 2e-300)
    assert not calls["blurs"]
