"""Dask collections, on a real cluster on the loopback address."""

import os
import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from matplotlib.figure import Figure

import gpukde
from gpukde.engine import tuning
from gpukde.interop.dask_tables import DaskTable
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
def test_a_default_grid_leaves_out_a_far_value(rng):
    points = da.from_array(np.append(rng.normal(size=1000), 999_999), 300)
    assert 3 < gpukde.KDE(points, 0.25, weights=da.ones(1001)).grid().extent[1] < 6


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


# Real frames: read from Parquet, filtered, merged, shuffled and sorted.

AT = np.linspace(-3, 3, 13)
# Each makes a frame from two tables, alike in Dask and in pandas but for the order of its rows.
GRAPHS = {
    "read": lambda rows, keys: rows,
    "filtered": lambda rows, keys: rows[rows.y > -0.5],
    "merged": lambda rows, keys: rows.drop(columns="w").merge(keys, on="k"),
    "sorted with ties": lambda rows, keys: rows.sort_values("k"),
    "merged and indexed": lambda rows, keys: rows.drop(columns="w").merge(keys, on="k").set_index("k"),
    "all at once": lambda rows, keys: (
        in_dask(in_dask(rows.drop(columns="w").merge(keys, on="k"), "shuffle", "label"), "repartition", npartitions=5)
    ).query("y > -0.5"),
}


def in_dask(frame, method, *arguments, **options):
    return getattr(frame, method)(*arguments, **options) if isinstance(frame, dd.DataFrame) else frame


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Weights, labels and factors all follow x, so that any rows that part show in the density."""
    rng, folder = np.random.default_rng(1), tmp_path_factory.mktemp("parquet")
    k = rng.integers(200, size=3000)
    rows = pd.DataFrame({"k": k, "x": k / 40 - 2.5 + rng.normal(0, 0.1, 3000), "y": rng.normal(size=3000)})
    rows = rows.assign(w=np.exp(k / 40), factor=0.5 + k / 100, label=np.where(k < 80, "low", "high"))
    rows = rows.assign(**{f"unused{column}": rng.random(3000) for column in range(4)})
    keys = pd.DataFrame({"k": np.arange(200), "w": np.exp(np.arange(200) / 40)})
    dd.from_pandas(rows, npartitions=6).to_parquet(folder, compute_kwargs={"scheduler": "sync"})
    return folder, rows, keys


@pytest.fixture(params=["cluster", "threads"])
def frames(request, tables):
    """Makes a graph's frame in Dask and in pandas. Threads shuffle through the disk, and a cluster peer to peer."""
    folder, rows, keys = tables
    settings = {"scheduler": "threads", "dataframe.shuffle.method": "disk"} if request.param == "threads" else {}
    with dask.config.set(settings):
        yield lambda name: (GRAPHS[name](dd.read_parquet(folder), dd.from_pandas(keys, 3)), GRAPHS[name](rows, keys))


def assert_alike(ask, lazy, local):
    np.testing.assert_allclose(ask(lazy), ask(local), rtol=3e-5)


@pytest.mark.usefixtures("stays_on_the_workers")
@pytest.mark.parametrize("graph", GRAPHS)
def test_points_keep_their_weights(frames, graph):
    grid = gpukde.Grid(AT, AT)
    assert_alike(lambda frame: gpukde.evaluate(frame[["x", "y"]], grid, weights=frame.w * 2), *frames(graph))


@pytest.mark.usefixtures("stays_on_the_workers")
def test_joined_parquet_reads(frames):
    lazy, local = frames("read")
    assert lazy[["x", "y"]].abs().optimize().npartitions < lazy.npartitions
    assert_alike(lambda frame: gpukde.evaluate(frame[["x", "y"]], frame[["y", "x"]], 0.3), lazy, local)
    for weights in (local.w, lazy.w.values, lazy.w.repartition(npartitions=2)):
        np.testing.assert_allclose(
            gpukde.evaluate(lazy.x, AT, 0.3, weights=weights), gpukde.evaluate(local.x, AT, 0.3, weights=local.w), 3e-5
        )


def reloaded(kde):
    return pickle.loads(pickle.dumps(kde))


def curves(frame):
    ax = gpukde.plot.density(frame.x, 0.3, by=frame.label, weights=frame.w, grid=gpukde.Grid(AT), ax=Figure().gca())
    return [line.get_ydata() for line in ax.lines]


COLLECTING = {
    "selector": lambda m: gpukde.select_bandwidth(m.x, "nrd0", weights=m.w).std,
    "cdf": lambda m: gpukde.KDE(m.x, 0.3, weights=m.w, period=4).cdf(AT[7:]),
    "marginal": lambda m: reloaded(gpukde.KDE(m[["x", "y"]], 0.3, weights=m.w).marginal("x")).pdf(AT),
    "abramson": lambda m: reloaded(gpukde.KDE(m.x, 0.3, weights=m.w, adaptive="abramson")).pdf(AT),
    "factors": lambda m: gpukde.evaluate(m.x, AT, 0.3, weights=m.w, bw_factors=m.factor),
    "groups": lambda m: gpukde.evaluate_groups(m.x, m.label, AT, 0.3, weights=m.w).density,
    "classifier": lambda m: gpukde.KDEClassifier().fit(m[["x"]], m.label).score(m[["x"]], m.label),
    "conditional": lambda m: gpukde.ConditionalKDE({"x": m.x}, m.label, {"x": 0.3, "label": 0.1}).predict_proba(AT),
    "scipy": lambda m: gpukde.gaussian_kde(m.x, weights=m.w)(AT),
    "sklearn": lambda m: gpukde.KernelDensity().fit(m[["x"]], sample_weight=m.w).score(m[["x"]]),
    "picture": curves,
}


@pytest.mark.parametrize(
    ("frames", "feature"),
    [*(("threads", feature) for feature in COLLECTING), ("cluster", "cdf"), ("cluster", "groups")],
    indirect=["frames"],
)
def test_collected_rows_stay_together(frames, feature):
    assert_alike(COLLECTING[feature], *frames("merged"))


def test_slices_of_one_array_share_its_shuffle(frames):
    lazy, local = frames("merged")
    array, kde = lazy[["x", "w"]].to_dask_array(), gpukde.KDE(local.x, 0.3, weights=local.w)
    np.testing.assert_allclose(gpukde.evaluate(array[:, 0], AT, 0.3, weights=array[:, 1]), kde.pdf(AT), 3e-5)
    rows, values = dask.compute(array, kde.pdf(array[:, 0]))
    np.testing.assert_allclose(values, kde.pdf(rows[:, 0]), rtol=3e-5)


@pytest.mark.parametrize("frames", ["threads"], indirect=True)
def test_a_fixed_order_can_be_matched(frames):
    lazy, local = frames("merged")
    kde, kept, by_x = gpukde.KDE(local.x, 0.3, weights=local.w), lazy.persist(), local.sort_values("x")
    np.testing.assert_allclose(kde.pdf(kept.x), kde.pdf(kept.compute().x), rtol=3e-5)
    np.testing.assert_allclose(gpukde.evaluate(kept.x.values, AT, 0.3, weights=kept.w.values), kde.pdf(AT), rtol=3e-5)
    np.testing.assert_allclose(kde.pdf(lazy.set_index("x").y), kde.pdf(by_x.y), rtol=3e-5)
    ours = gpukde.KDE(lazy.sort_values("x").x, 0.3, weights=by_x.w)
    np.testing.assert_allclose(ours.leave_one_out(), gpukde.KDE(by_x.x, 0.3, weights=by_x.w).leave_one_out(), 3e-5)


UNMATCHED = {
    "weights in memory": lambda m, local: gpukde.KDE(m.x, weights=local.w),
    "factors in memory": lambda m, local: gpukde.KDE(m.x, 1, bw_factors=local.factor),
    "labels in memory": lambda m, local: gpukde.evaluate_groups(m.x, local.label, AT),
    "two arrays": lambda m, local: gpukde.KDE(m.x.values, weights=m.w.values),
    "two shuffles": lambda m, local: gpukde.KDE(m.x, weights=m.shuffle("label").w),
    "locations": lambda m, local: gpukde.evaluate(local.x, m.x),
    "delayed locations": lambda m, local: gpukde.evaluate(local.x, dd.from_delayed(m.to_delayed(), m._meta).x),
    "locations with ties": lambda m, local: gpukde.evaluate(local.x, m.sort_values("k").x),
    "locations and out": lambda m, local: gpukde.evaluate(local.x, m.x.values, out=np.empty(len(local))),
    "predictions": lambda m, local: gpukde.KDEClassifier().fit(local[["x"]], local.label).predict(m[["x"]]),
    "leaving out": lambda m, local: gpukde.KDE(m.x, 1).leave_one_out(),
    "leaving out after saving": lambda m, local: reloaded(gpukde.KDE(m.x, 1)).leave_one_out(),
    "leaving out of a marginal": lambda m, local: gpukde.KDE(m[["x", "y"]], 1).marginal(0).leave_one_out(),
    "leaving out with adaptive widths": lambda m, local: gpukde.KDE(m.x, 1, adaptive="abramson").leave_one_out(),
}


@pytest.mark.parametrize("frames", ["threads"], indirect=True)
@pytest.mark.parametrize("case", UNMATCHED)
def test_rows_that_cannot_be_matched(frames, case):
    with pytest.raises(ValueError, match=r"Dask shuffle.*no fixed order.*persist"):
        UNMATCHED[case](*frames("merged"))


@pytest.mark.parametrize("method", ["p2p", "tasks"])
def test_arrays_from_a_clusters_shuffles(tables, method):
    frame = dd.read_parquet(tables[0]).shuffle("k", shuffle_method=method)
    with pytest.raises(ValueError, match="points and weights cannot be matched"):
        gpukde.KDE(frame.x.values, weights=frame.w.values)


@pytest.mark.parametrize("ask", [lambda kde: kde.pdf(AT), lambda kde: kde.cdf(AT)])
def test_rows_that_change_between_readings(rng, ask):
    x, w = rng.normal(size=100), rng.random(100)
    weights = da.from_array(np.arange(100), 30).map_blocks(lambda rows: w[rows], dtype=float)
    with dask.config.set(scheduler="threads"):
        kde = gpukde.KDE(da.from_array(x, 30), 0.3, weights=weights)
        w[0] += 1
        with pytest.raises(ValueError, match="other rows when it was read again"):
            ask(kde)
