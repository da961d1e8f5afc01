"""Partitions that are in memory share a task."""

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster, wait

import gpukde
from gpukde.backend import registry
from gpukde.dask import graphs
from gpukde.dask.held import JoinedTable, held_together
from tests import shapes
from tests.reference import Reference, grid_rows

pytestmark = pytest.mark.xdist_group("dask")
UNEVEN = (0, 9000, 1, 0, 2999, 8000, 0)


@pytest.fixture(autouse=True)
def _join_any_size(monkeypatch):
    monkeypatch.setattr(graphs, "_LEAST_JOINED", 0)
    monkeypatch.setattr(graphs, "_LEAST_SHARED", 0)


def tasks(values):
    return sum(str(key).startswith(("_spread", "sum_block")) for key in dict(values.dask))


@pytest.mark.parametrize(("shape", "d"), [(shapes.clusters, 1), (shapes.signed_weights, 2), (shapes.wild_weights, 2)])
def test_each_thread_takes_one_task(backend, rng, shape, d):
    case = shape(rng, sum(UNEVEN), d)
    grid, points = gpukde.Grid(*np.linspace(*case.box, 12).T), case.points.squeeze().copy()
    points[5], weights = np.nan, None if case.weights is None else da.from_array(case.weights, 7000)
    with dask.config.set(scheduler="threads", num_workers=2):
        lazy = da.from_array(points, (UNEVEN, -1)[:d])
        values = gpukde.evaluate(lazy, grid, case.bw, weights=weights, nan_policy="omit", backend=backend)
        assert tasks(values) == 2
        values = values.compute(num_workers=1)
    kept = np.arange(len(points)) != 5
    Reference(case.points[kept], grid_rows(grid), case.bw, None if weights is None else case.weights[kept]).check(
        values
    )


def test_partitions_that_are_still_to_be_made_stay_apart():
    with dask.config.set(scheduler="threads", num_workers=2):
        held = da.from_array(np.zeros((40, 2)), (10, 2))
        assert held_together(held) == [[0, 2], [1, 3]]
        assert held_together(held + 1) is None
        assert held_together(da.zeros((40, 2), chunks=(10, 2))) is None
        assert held_together(held[:20]) is None


def test_a_cluster_joins_what_each_worker_holds(rng):
    points = rng.normal(size=(6000, 2))
    settings = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "dashboard_address": None}
    loopback = {"protocol": "tcp://", "host": "127.0.0.1", "silence_logs": 50}
    with LocalCluster(**settings, **loopback) as cluster, Client(cluster) as client:
        wait(lazy := (da.from_array(points, (1000, 2)) + 0).persist())
        holders = client.who_has(lazy)
        groups = held_together(lazy)
        for group in groups:
            assert set.intersection(*(set(holders[lazy.name, k, 0]) for k in group))
        values = gpukde.evaluate(lazy, grid := gpukde.Grid(*points[:7].T), 0.2)
        assert tasks(values) == len(groups) <= 2
        Reference(points, grid_rows(grid), 0.2).check(values.compute())


def test_rows_across_the_parts_of_a_table():
    rows = np.arange(20).reshape(10, 2)
    table = JoinedTable(np.split(rows, [0, 3, 3, 8]))
    for start, stop in (0, 10), (3, 8), (2, 9), (4, 4):
        np.testing.assert_array_equal(table.rows(registry.cpu(1), start, stop), rows[start:stop])
