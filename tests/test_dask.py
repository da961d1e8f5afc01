"""Dask collections, on a real cluster on the loopback address."""

import os
import pickle

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

import gpukde
from gpukde.engine import tuning
from gpukde.inputs.partitions import DaskTable
from tests import shapes
from tests.mixture import Mixture
from tests.reference import Reference, grid_rows

pytestmark = pytest.mark.xdist_group("dask")
UNEVEN = ((0, 9000, 1, 0, 2999, 18_000, 0), (1, 1))


@pytest.fixture(scope="module", autouse=True)
def client():
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**settings, silence_logs=50) as cluster, Client(cluster) as client:
        yield client


@pytest.fixture
def stays_on_the_workers(monkeypatch):
    monkeypatch.setattr(DaskTable, "rows", lambda *_: pytest.fail("rows were brought to the client"))


@pytest.mark.usefixtures("stays_on_the_workers")
@pytest.mark.parametrize("shape", [shapes.sorted_input, shapes.wild_weights, shapes.signed_weights, shapes.offset])
def test_empty_and_uneven_partitions(rng, shape):
    case = shape(rng, 30_000, 2)
    points, grid = da.from_array(case.points, UNEVEN), gpukde.Grid(*np.linspace(*case.box, 23).T)
    weights = None if case.weights is None else da.from_array(case.weights, 7000)
    reference = Reference(case.points, grid_rows(grid), case.bw, case.weights)
    values = gpukde.evaluate(points, grid, case.bw, weights=weights)
    assert isinstance(values, da.Array)
    assert values.shape == grid.shape
    reference.check(values.compute())
    if shape is not shapes.signed_weights:
        logs = gpukde.evaluate(points, grid_rows(grid), case.bw, weights=case.weights, log=True, rtol=1e-11)
        assert isinstance(logs, np.ndarray)
        reference.check(logs, 1e-11, log=True)


@pytest.mark.usefixtures("stays_on_the_workers")
def test_frames_scott_and_missing_rows(rng):
    frame = pd.DataFrame(rng.normal(size=(9000, 3)) * [1, 5, 1] + [1e9, 0, 5], columns=["a", "b", "w"])
    frame.loc[[4000, 8000], "b"] = np.nan
    lazy = dd.from_pandas(frame, npartitions=5)
    with pytest.raises(ValueError, match=r"2 rows.*first is row 4000"):
        gpukde.KDE(lazy[["a", "b"]])
    lazy, frame = lazy.query("index >= 2000"), frame[2000:]
    ours, local = (gpukde.KDE(own[["a", "b"]], weights=own.w, nan_policy="omit") for own in (lazy, frame))
    np.testing.assert_allclose(ours.bandwidth.covariance, local.bandwidth.covariance, rtol=1e-9)
    values = pickle.loads(pickle.dumps(ours)).pdf(lazy[["w", "b", "a"]])
    assert isinstance(values, np.ndarray)
    np.testing.assert_allclose(values, local.pdf(frame), rtol=2e-5)
    with pytest.raises(TypeError, match="column 'w' of points holds text"):
        gpukde.KDE(lazy.astype({"w": str}))


@pytest.mark.usefixtures("stays_on_the_workers")
def test_options_reach_the_workers(rng):
    points, at = rng.random((900, 2)) * [1, 40], rng.random((50, 2))
    options = {"kernel": "tricube", "bounds": [(0, 1), None], "period": [None, 1], "normalize": False}
    options["bw_factors"] = rng.uniform(1, 2, 900)
    values = gpukde.evaluate(da.from_array(points, 200), at, 0.05, **options)
    Mixture(points % 1, 0.05, **options).at(at).check(values)


@pytest.mark.usefixtures("stays_on_the_workers")
def test_lazy_locations(monkeypatch, rng, tmp_path):
    points, at = rng.normal(size=(3000, 2)), rng.normal(size=(40, 30, 2))
    reference, lazy = Reference(points, at, 0.2), da.from_array(at, (17, 9, 1))
    both = gpukde.evaluate(da.from_array(points, 1000), lazy, 0.2)
    values = gpukde.evaluate(changing := points.copy(), lazy, 0.2)
    changing += 1
    for own in (values, both):
        assert (type(own), own.shape) == (da.Array, (40, 30))
        reference.check(own.compute())
    out = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float64, (40, 30))
    assert gpukde.evaluate(points, lazy, 0.2, out=out) is out
    reference.check(out)
    monkeypatch.setattr(tuning, "BATCH_ROWS", 500)
    reference.check(gpukde.evaluate(da.from_array(points, 1000), at, 0.2))


def test_what_needs_all_the_points_collects_them(rng):
    points = rng.normal(size=500)
    lazy = da.from_array(np.append(points, 99), 130)
    ours, local = (gpukde.KDE(own, "sj", adaptive="abramson") for own in (lazy[lazy < 50], points))
    for ask in (lambda kde: kde.pdf(0.5), lambda kde: kde.leave_one_out(), lambda kde: kde.cdf([0, 1])):
        np.testing.assert_allclose(ask(ours), ask(local), rtol=1e-9)
    balloons = (gpukde.evaluate(own, [0, 1], adaptive="balloon") for own in (lazy[:500], points))
    np.testing.assert_allclose(*balloons, rtol=1e-9)


def test_a_worker_is_killed_in_mid_job(client, rng, tmp_path):
    case, armed, fired = shapes.clusters(rng, 40_000, 2), tmp_path / "armed", tmp_path / "fired"

    def dying(block, block_id):
        if block_id[0] == 5 and armed.exists() and not fired.exists():
            fired.touch()
            os._exit(1)
        return block

    points, at = da.from_array(case.points, (5000, 2)).map_blocks(dying, dtype=float), shapes.locations(rng, case, 300)
    kde = gpukde.KDE(points, case.bw)
    armed.touch()
    Reference(case.points, at, case.bw).check(kde.pdf(at))
    assert fired.exists()
    client.wait_for_workers(2)


def test_a_lazy_result_does_not_see_later_changes(rng):
    points, weights, at = rng.normal(size=(50, 1)), rng.random(50), np.linspace(-1, 1, 5)
    lazy, expected = (
        gpukde.evaluate(own, gpukde.Grid(at), 1.0, weights=weights) for own in (da.from_array(points, 20), points)
    )
    weights[:] = 5
    np.testing.assert_allclose(lazy.compute(), expected, rtol=1e-12)
