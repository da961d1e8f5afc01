"""Many columns of weights, as a user meets them."""

import pickle
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import gpukde
from gpukde.engine import tuning
from tests.mixture import Mixture
from tests.reference import Reference, grid_rows
from tests.test_against_r import PIMA
from tests.test_column_accuracy import check, sharing  # noqa: F401
from tests.test_files import run  # noqa: F401
from tests.test_gpu import Arrays


@pytest.fixture
def job(rng):
    points, at = rng.normal(size=(300, 2)), rng.normal(size=(40, 2))
    weights = rng.poisson(0.4, (300, 5)).astype(float)
    return points, at, weights, [Reference(points, at, 0.4, column) for column in weights.T]


@pytest.fixture(params=["shared", "alone"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(tuning, "SHARED_GAIN", 1e30 if request.param == "shared" else 0)


def halved_and_doubled(values):
    """A COO matrix that lists each entry twice, in no order."""
    own = sparse.coo_array(values[::-1] / 2)
    return sparse.coo_array(
        (np.tile(own.data, 2), (np.tile(len(values) - 1 - own.row, 2), np.tile(own.col, 2))), own.shape
    )


def unsorted_csc(values):
    own = sparse.csc_array(values[::-1])
    return sparse.csc_array((own.data, len(values) - 1 - own.indices, own.indptr), own.shape)


CONTAINERS = [np.asfortranarray, np.float32, np.ndarray.tolist, pd.DataFrame, sparse.csr_matrix, sparse.csc_array]
CONTAINERS += [sparse.lil_array, halved_and_doubled, unsorted_csc, lambda values: sparse.csr_array(values.astype("u1"))]


@pytest.mark.parametrize("container", CONTAINERS)
def test_containers(either_way, monkeypatch, job, container):
    points, at, weights, references = job
    monkeypatch.setattr(tuning, "BLOCK_ENTRIES", 250)
    given = container(weights)
    before = pickle.dumps(given.tocoo().coords) if sparse.issparse(given) else None
    check(references, gpukde.evaluate(points, at, 0.4, weights=given))
    assert before is None or before == pickle.dumps(given.tocoo().coords)


def test_shapes_of_results(either_way, job):
    points, at, weights, _ = job
    assert gpukde.evaluate(points, at.reshape(4, 10, 2), weights=weights).shape == (4, 10, 5)
    assert gpukde.evaluate(points, gpukde.Grid([0, 1, 2], [0, 1]), weights=weights[:, :1]).shape == (3, 2, 1)
    assert gpukde.evaluate(points[:, 0], 0.5, weights=weights).shape == (5,)
    assert gpukde.evaluate(points, at[:0], weights=weights).shape == (0, 5)
    nothing = gpukde.evaluate(points[:0], at, 1, weights=weights[:0], normalize=False)
    np.testing.assert_array_equal(nothing, np.zeros((40, 5)))
    one = gpukde.evaluate(points, at, 0.4, weights=sparse.coo_array(weights[:, 0]))
    np.testing.assert_array_equal(one, gpukde.evaluate(points, at, 0.4, weights=weights[:, 0]))


@pytest.mark.parametrize("shape", [(5, 300), (299, 5), (300, 5, 2), (300, 0), (299,)])
def test_the_wrong_shape_names_both(job, shape):
    for weights in [np.ones(shape), *([sparse.csr_array(np.ones(shape))] if len(shape) == 2 else [])]:
        with pytest.raises(ValueError, match="weights must have shape") as error:
            gpukde.evaluate(*job[:2], weights=weights)
        assert str(shape) in str(error.value)
        assert "(300, 2)" in str(error.value)


def test_a_selector_sees_the_points_alone(job):
    points, _, weights, _ = job
    for selector in ("scott", "cv-ml"):
        ours, plain = gpukde.KDE(points, selector, weights=weights), gpukde.KDE(points, selector)
        np.testing.assert_array_equal(ours.bandwidth.covariance, plain.bandwidth.covariance)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_columns_without_weight(backend, either_way, job, container):
    points, at, weights, references = job
    weights[:, [1, 3]] = 0
    options = {"weights": container(weights), "backend": backend}
    for log in (False, True):
        with pytest.warns(UserWarning, match="columns 1, 3 of weights") as caught:
            values = gpukde.evaluate(points, at, 0.4, log=log, **options)
        assert len(caught) == 1
        assert np.isnan(values[:, [1, 3]]).all()
        check(references[::2], values[:, ::2], log=log)
        values = gpukde.evaluate(points, at, 0.4, log=log, normalize=False, **options)
        assert (values[:, [1, 3]] == (-np.inf if log else 0)).all()
        Reference(points, at, 0.4, weights[:, 2], normalize=False).check(values[:, 2], log=log)


def test_messages_name_a_frames_columns(job):
    points, at, weights, _ = job
    frame = pd.DataFrame(weights, columns=list("abcde"))
    with pytest.warns(UserWarning, match="column 'c' of weights"):
        gpukde.evaluate(points, at, weights=frame.assign(c=0))
    with pytest.raises(ValueError, match=r"column 'd' of weights .* positive sum"):
        gpukde.evaluate(points, at, weights=frame.assign(d=-1))
    with pytest.raises(ValueError, match=r"column 'e' of weights .* missing.* row 7"):
        gpukde.evaluate(points, at, weights=frame.assign(e=frame.e.mask(frame.index >= 7)))
    with pytest.raises(ValueError, match=r"negative.* has no log"):
        gpukde.evaluate(points, at, weights=frame.assign(b=frame.b - 0.1), log=True)


@pytest.mark.parametrize("container", [np.asarray, sparse.csc_array])
def test_missing_values_are_left_out_column_by_column(backend, either_way, job, container):
    points, at, weights, _ = job
    weights[:20], weights[3, 1], weights[4, 2], points[9, 0] = 1, np.nan, -np.inf, np.nan
    at[0, 0], at[1, 1], factors = np.nan, np.inf, np.ones(300)
    with pytest.raises(ValueError, match="missing"):
        gpukde.evaluate(points, at, 0.4, weights=container(weights), backend=backend)
    for options in ({}, {"bw_factors": factors}):
        values = gpukde.evaluate(
            points, at, 0.4, weights=container(weights), nan_policy="omit", backend=backend, **options
        )
        np.testing.assert_array_equal(values[:2], [[np.nan] * 5, [0] * 5])
        for column, own in enumerate(weights.T):
            kept = np.isfinite(own + points[:, 0])
            Reference(points[kept], at[2:], 0.4, own[kept]).check(values[2:, column])


def test_out(backend, either_way, job, tmp_path):
    points, at, weights, references = job
    mapped = np.lib.format.open_memmap(tmp_path / "out.npy", "w+", np.float32, (4, 10, 5))
    for out in (mapped, np.zeros((5, 10, 4)).T, np.zeros((4, 20, 10))[:, :10, ::2]):
        assert gpukde.evaluate(points, at.reshape(4, 10, 2), 0.4, weights=weights, out=out, backend=backend) is out
        check(references, out)
    with pytest.raises(ValueError, match="shares memory"):
        gpukde.evaluate(points, points, weights=weights, out=weights)


def test_device_weights_and_results_stay_there(gpu, either_way, monkeypatch, rng):
    arrays, points, weights = Arrays(gpu), rng.normal(size=(400, 2)), rng.random((400, 12)).astype(np.float32)
    monkeypatch.setattr("gpukde.interop.tables.DeviceTable._on_host", None)
    x = arrays.put(points)
    kde = gpukde.KDE(x, 0.4, weights=arrays.put(weights)[:, ::2], backend=gpu)
    for values in (kde.pdf(x[:50]), gpukde.evaluate(x, x[:50], 0.4, weights=arrays.put(weights)[:, ::2], backend=gpu)):
        assert type(values) is type(x)
        check([Reference(points, points[:50], 0.4, column) for column in weights.T[::2]], arrays.get(values))


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_a_gpu_with_little_memory(emulator, sharing, rng, container):  # noqa: F811
    emulator.capacity = 1 << 19
    points, weights = rng.normal(size=(300, 1)), rng.poisson(0.2, (300, 400))
    values = gpukde.evaluate(points, points[:200], 0.4, weights=container(weights), backend="cupy")
    check([Reference(points, points[:200], 0.4, column) for column in weights.T[::57]], values[:, ::57])
    assert sharing["pairs"] + sharing["lattice"] > 20


@pytest.mark.parametrize("container", [np.array, sparse.csr_array])
def test_an_estimator_keeps_its_weights_and_pickles(job, container):
    points, at, weights, references = job
    kde = gpukde.KDE(points, 0.4, weights=(given := container(weights)))
    given *= np.linspace(0, 1, 300)[:, None] if container is np.array else 0
    check(references, kde.pdf(at))
    check(references, pickle.loads(pickle.dumps(kde)).logpdf(at), log=True)
    assert "5 columns" in repr(kde)


def test_what_needs_one_column_says_so(job):
    points, at, weights, _ = job
    kde = gpukde.KDE(points, weights=weights)
    members = {"gradient": [at], "leave_one_out": [], "cdf": [at], "probability": [at, at + 1], "quantile": [0.5]}
    for name, arguments in {**members, "levels": [0.5], "sample": [3], "marginal": [0]}.items():
        with pytest.raises(ValueError, match=f"{name} needs one weight for each point"):
            getattr(kde, name)(*arguments)
    calls = {
        "adaptive": lambda: gpukde.KDE(points, weights=weights, adaptive="abramson"),
        "evaluate_groups": lambda: gpukde.evaluate_groups(points, np.arange(300) % 2, at, weights=weights),
        "select_bandwidth": lambda: gpukde.select_bandwidth(points, weights=weights),
        "a plot": lambda: gpukde.plot.density(points, weights=sparse.csr_array(weights)),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=f"{name} needs one weight for each point"):
            call()


def test_explain_names_the_way(rng):
    points, weights = rng.normal(size=(30_000, 8)), sparse.random_array((30_000, 64), density=0.1, random_state=rng)
    options = {"backend": "cpu", "threads": 1}
    plan = gpukde.explain(points[:, :2], points[:, :2], weights=weights, **options)
    assert (plan.method, "64 columns" in str(plan), "share a lattice" in str(plan)) == ("lattice", True, True)
    plan = gpukde.explain(points, points, weights=weights, **options)
    assert (plan.method, plan.precision, "share pairs" in str(plan)) == ("pruned", "float64", True)
    assert "one by one" in str(gpukde.explain(points, points, weights=weights.tocsc()[:, :1], **options))


def test_columns_that_a_lattice_cannot_serve_stop_sharing(sharing, monkeypatch, rng):  # noqa: F811
    monkeypatch.setattr(tuning, "LATTICE_WIDTH", 8)
    points = np.sort(rng.uniform(0, 200, 320))
    weights = sparse.csc_array(np.repeat(np.eye(40), 8, axis=0))
    values = gpukde.evaluate(points, points, 1.0, weights=weights, method="lattice", log=True, backend="cpu")
    check([Reference(points, points, 1.0, column) for column in weights.toarray().T], values, log=True)
    assert (sharing["lattice"], sharing["single"]) == (2, 40)


@pytest.mark.parametrize("container", [sparse.csr_array, sparse.csc_array, sparse.coo_array])
def test_workspace_does_not_grow_with_the_columns(monkeypatch, rng, container):
    monkeypatch.setattr(tuning, "BLOCK_ENTRIES", 1 << 15)
    points, few, peaks = rng.normal(size=(4000, 2)), sparse.random_array((4000, 200), density=0.1, random_state=rng), []
    for weights in (few, few, sparse.hstack([few] * 10)):
        given, out = container(weights), np.empty((30, weights.shape[1]))
        tracemalloc.start()
        gpukde.evaluate(points, points[:30], 0.3, weights=given, out=out, backend="cpu", threads=1)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # A copy of the larger weights would take 10 MB.
    assert peaks[2] < peaks[1] + 1.5e6


@pytest.mark.parametrize("lazy", ["points", "both", "weights", "locations"])
def test_dask(monkeypatch, job, lazy):
    array = pytest.importorskip("dask.array")
    monkeypatch.setattr(tuning, "BATCH_NUMBERS", 100)
    points, at, weights, _ = job
    weights[:150, 1], weights[:, 2], weights[:100, 3], weights[7, 4] = 0, 1e-200 * weights[:, 2], 1e30, np.nan
    references = [Reference(points, at, 0.4, column) for column in np.nan_to_num(weights).T]
    x = array.from_array(points, chunks=(70, 2)) if lazy in ("points", "both") else points
    w = array.from_array(weights, chunks=(100, 2)) if lazy in ("both", "weights") else sparse.csr_array(weights)
    for log in (False, True):
        locations = array.from_array(at, chunks=(25, 2)) if lazy == "locations" else at
        values = gpukde.evaluate(x, locations, 0.4, weights=w, log=log, nan_policy="omit")
        assert isinstance(values, array.Array) == (lazy == "locations")
        check(references, np.asarray(values), log=log)
    with pytest.raises(ValueError, match=r"column 4 of weights .* row 7"):
        gpukde.evaluate(x, at, 0.4, weights=w)


def test_dask_onto_a_grid_with_an_empty_column(job):
    array = pytest.importorskip("dask.array")
    (points, _, weights, _), grid = job, gpukde.Grid([0, 1, 2], [0, 1])
    weights[:, 0] = 0
    with pytest.warns(UserWarning, match="column 0 of weights"):
        values = gpukde.evaluate(array.from_array(points, chunks=(70, 2)), grid, 0.4, weights=weights).compute()
    assert values.shape == (3, 2, 5)
    assert np.isnan(values[..., 0]).all()
    check([Reference(points, grid_rows(grid), 0.4, column) for column in weights.T[1:]], values[..., 1:])


def test_the_example():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "genes.py"))
    axis, counts = example["grid"].axes[0], example["counts"]
    masses = np.trapezoid(np.trapezoid(example["maps"], axis, axis=0), axis, axis=0)
    np.testing.assert_allclose(masses, counts.sum(axis=0), rtol=2e-5)


def test_widths_for_each_point_go_by_classes_where_that_is_faster(monkeypatch, rng):
    for name, value in {"COARSE_PAIRS": 0, "CLASS_START": 0, "CLASS_ROW": {1: 0.01}}.items():
        monkeypatch.setattr(tuning, name, value)
    points, at, weights = rng.normal(size=4000), rng.normal(size=3000), rng.poisson(1, (4000, 3)) * [1, 0, 1e-30]
    options = {"bw_factors": rng.uniform(1, 2, 4000), "weights": sparse.csr_array(weights), "backend": "cpu"}
    with pytest.warns(UserWarning, match="column 1 of weights"):
        kde, plan = gpukde.KDE(points, 0.3, **options), gpukde.explain(points, at, 0.3, **options)
    assert "regular nodes" in str(plan)
    values = kde.pdf(at)[:50]
    assert np.isnan(values[:, 1]).all()
    for k in (0, 2):
        Mixture(points, 0.3, weights=weights[:, k], bw_factors=options["bw_factors"]).at(at[:50]).check(values[:, k])


def test_a_density_too_large_for_its_type_is_refused(job):
    points, at, weights, _ = job
    options = {"weights": weights * [1, 1, 1e60, 1, 1], "normalize": False}
    Reference(points, at, 0.4, options["weights"][:, 2], False).check(gpukde.evaluate(points, at, 0.4, **options)[:, 2])
    with pytest.raises(ValueError, match="too large for float32"):
        gpukde.evaluate(points, at, 0.4, out=np.empty((40, 5), np.float32), **options)


def test_the_command_line(run):  # noqa: F811
    PIMA.to_csv("p.csv", index=False)
    weights, axis = PIMA[["npreg", "age"]], np.linspace(50, 200, 4)
    table = run("evaluate p.csv -c glu --weights npreg,age --grid 50:200:4").table
    assert list(table) == ["glu", "density_npreg", "density_age"]
    np.testing.assert_allclose(table.iloc[:, 1:], gpukde.evaluate(PIMA.glu, axis, weights=weights))
    table = run("evaluate p.csv -c glu,bmi --weights npreg --weights age --at-points --log").table
    assert list(table) == [*PIMA, "log_density_npreg", "log_density_age"]
    both = PIMA[["glu", "bmi"]]
    np.testing.assert_allclose(table.iloc[:, -2:], gpukde.evaluate(both, both, weights=weights, log=True))
    run("evaluate p.csv -c glu,bmi --weights npreg,age --grid 3,4 -o out.npz")
    with np.load("out.npz") as saved:
        assert (saved["density"].shape, saved["weights"].tolist()) == ((3, 4, 2), ["npreg", "age"])
    for words in ("evaluate --by type", "evaluate --leave-one-out", "evaluate --plot a.png", "bandwidth"):
        assert "needs one weight for each row" in run(f"{words} p.csv -c glu --weights npreg,age", 1).err
